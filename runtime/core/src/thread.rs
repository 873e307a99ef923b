//! What each thread keeps for itself, so that the fast paths take no lock.
//!
//! It is one thread-local with no destructor, which makes it the cheapest kind to reach. Each group
//! of fields belongs to the layer that is named above it.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::LazyLock;

use gasline_pshm::Sender;

use crate::platform::Nanos;
use crate::{Error, Result};

/// What a thread is in the middle of.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[doc(hidden)]
pub enum Context {
    Client,
    /// Running a handler, a waker or a reduction operator.
    Handler,
    /// Holding a prepared message.
    Prepared,
}

#[doc(hidden)]
pub struct Thread {
    pub context: Cell<Context>,
    pub is_progress_thread: Cell<bool>,

    // `event`
    pub locks_held: Cell<u8>,
    pub has_deferred_wakers: Cell<bool>,

    // `transport`
    /// Owned, or null until the thread first sends to a neighbour.
    pub sender: Cell<*mut Sender>,
    /// Whether it has arranged to hand its sender on when it ends.
    pub hands_on_sender: Cell<bool>,
    /// The channel that it sends on, once it has one.
    pub home_channel: Cell<Option<u8>>,
    /// A bit for each other channel that it polls as often as its own.
    pub adopted_channels: Cell<u64>,
    /// A bit for each other channel on which no thread was spinning at the last tick.
    pub unattended_channels: Cell<u64>,

    // `am`
    /// Where replies go while it handles a request of its own, and otherwise null.
    pub own_replies: Cell<*mut ()>,

    // `progress`
    pub requests: Cell<u8>,
    /// The polls that sending has made since the client itself last polled or waited.
    pub sending_polls: Cell<u8>,
    /// The steps of a wait for which it leaves a neighbour's stream to get ahead.
    pub steps_behind: Cell<u8>,
    /// Polls in a row that found nothing.
    pub empty_polls: Cell<u32>,
    /// Counts polls of the network.
    pub polls: Cell<u8>,
    /// Falls by the cost of each poll. A tick, which reads the clock, comes when it runs out.
    pub until_tick: Cell<i32>,
    /// Whether it has spun for a while and found nothing.
    pub is_idle: Cell<bool>,
    pub last_tick: Cell<Nanos>,
    /// When it last polled the channels that are quiet.
    pub last_full_poll: Cell<Nanos>,
    /// Whether polls come so far apart that each can afford to visit every channel.
    pub polls_rarely: Cell<bool>,
    /// Whether spinning would keep another rank from running.
    pub shares_processor: Cell<bool>,
    /// The earliest time at which it yields.
    pub next_yield: Cell<Nanos>,
    /// When a yield last came back from giving a whole time slice away.
    pub last_lost_slice: Cell<Nanos>,
    /// Until this time, its processor counts as wanted by a thread that computes.
    pub contended_until: Cell<Nanos>,
    /// The earliest time at which a future may spin.
    pub next_spin: Cell<Nanos>,
}

thread_local! {
    static THREAD: Thread = const {
        Thread {
            context: Cell::new(Context::Client),
            is_progress_thread: Cell::new(false),
            locks_held: Cell::new(0),
            has_deferred_wakers: Cell::new(false),
            sender: Cell::new(std::ptr::null_mut()),
            hands_on_sender: Cell::new(false),
            home_channel: Cell::new(None),
            adopted_channels: Cell::new(0),
            unattended_channels: Cell::new(0),
            own_replies: Cell::new(std::ptr::null_mut()),
            requests: Cell::new(0),
            sending_polls: Cell::new(0),
            steps_behind: Cell::new(0),
            empty_polls: Cell::new(0),
            polls: Cell::new(0),
            until_tick: Cell::new(0),
            is_idle: Cell::new(false),
            last_tick: Cell::new(0),
            last_full_poll: Cell::new(0),
            polls_rarely: Cell::new(true),
            shares_processor: Cell::new(false),
            next_yield: Cell::new(0),
            last_lost_slice: Cell::new(0),
            contended_until: Cell::new(0),
            next_spin: Cell::new(0),
        }
    };
}

impl Thread {
    #[inline(always)]
    pub fn current() -> &'static Self {
        // SAFETY: it has no destructor, so it lasts as long as its thread, and as it is not `Sync`
        // the reference cannot reach another.
        THREAD.with(|thread| unsafe { &*std::ptr::from_ref(thread) })
    }

    /// The current thread, if it may communicate and wait.
    #[inline(always)]
    pub fn client(call: &'static str) -> Result<&'static Self> {
        let thread = Self::current();
        match thread.context.get() {
            Context::Client => Ok(thread),
            Context::Handler => Err(Error::InHandler { call }),
            Context::Prepared => Err(Error::WhilePrepared { call }),
        }
    }

    /// Runs code that may call a handler or a reduction operator.
    #[inline(always)]
    pub fn as_handler<T>(&self, body: impl FnOnce() -> T) -> T {
        let outer = self.context.replace(Context::Handler);
        let result = body();
        self.context.set(outer);
        result
    }
}

/// Has `hook` run as this thread ends, but not as the process does.
///
/// A client may communicate from the destructors of its own thread-local values. A Rust destructor
/// that is registered that late never runs, whereas the C library goes over its keys up to four times.
pub fn at_thread_end(hook: impl FnOnce() + 'static) {
    type Hooks = Vec<Box<dyn FnOnce()>>;

    unsafe extern "C" fn run(hooks: *mut c_void) {
        // SAFETY: the key's value is leaked below, and the C library has cleared it.
        unsafe { Box::from_raw(hooks.cast::<Hooks>()) }.into_iter().for_each(|hook| hook());
    }

    static KEY: LazyLock<Option<libc::pthread_key_t>> = LazyLock::new(|| {
        let mut key = 0;
        // SAFETY: the key has a place, and the destructor lasts as long as the library.
        (unsafe { libc::pthread_key_create(&raw mut key, Some(run)) } == 0).then_some(key)
    });
    let Some(key) = *KEY else { return };
    // SAFETY: the key's value is null or this thread's own hooks.
    unsafe {
        let mut hooks = libc::pthread_getspecific(key).cast::<Hooks>();
        if hooks.is_null() {
            hooks = Box::into_raw(Box::default());
            libc::pthread_setspecific(key, hooks.cast());
        }
        (*hooks).push(Box::new(hook));
    }
}
