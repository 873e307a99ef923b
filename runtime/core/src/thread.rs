//! What each thread keeps for itself, so that the fast paths take no lock.
//!
//! It is one thread-local with no destructor, which makes it the cheapest kind to reach. Each group
//! of fields belongs to the layer that is named above it.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::LazyLock;

use gasline_pshm::{Armed, Sender};

use gasline_boot::threads::{as_library, as_own_thread};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::unistd::Pid;

use crate::policy::Client;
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
    pub(crate) is_progress_thread: Cell<bool>,
    pub(crate) client: Client,
    /// Where its rank's sentinel is, once it has rested.
    pub(crate) armed: Cell<Option<&'static Armed>>,

    // `event`
    pub(crate) locks_held: Cell<u8>,
    pub(crate) has_deferred_wakers: Cell<bool>,

    // `transport`
    /// Owned, or null until the thread first sends to a neighbour.
    pub(crate) sender: Cell<*mut Sender>,
    /// Whether it has arranged to hand its sender on when it ends.
    pub(crate) hands_on_sender: Cell<bool>,
    /// The channel that it sends on, once it has one.
    pub(crate) home_channel: Cell<Option<u8>>,
    /// A bit for each other channel that it polls as often as its own.
    pub(crate) adopted_channels: Cell<u64>,
    /// A bit for each other channel on which no thread was spinning at the last tick.
    pub(crate) unattended_channels: Cell<u64>,

    // `am`
    /// Its buffers for messages that are in no ring, or null until it first needs them.
    pub(crate) buffers: Cell<*const ()>,
}

thread_local! {
    static THREAD: Thread = const {
        Thread {
            context: Cell::new(Context::Client),
            is_progress_thread: Cell::new(false),
            client: Client::new(),
            armed: Cell::new(None),
            locks_held: Cell::new(0),
            has_deferred_wakers: Cell::new(false),
            sender: Cell::new(std::ptr::null_mut()),
            hands_on_sender: Cell::new(false),
            home_channel: Cell::new(None),
            adopted_channels: Cell::new(0),
            unattended_channels: Cell::new(0),
            buffers: Cell::new(std::ptr::null()),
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
            Context::Handler => Err(Error::InHandler { call: call.into() }),
            Context::Prepared => Err(Error::WhilePrepared { call: call.into() }),
        }
    }

    /// Whether a poll would be allowed and is known to find nothing, in which case this counts as one.
    /// Whatever gives a rank work offers to wake it, and that clears its sentinel.
    #[inline]
    pub fn rests(&self) -> bool {
        self.context.get() == Context::Client
            && self.armed.get().is_some_and(|armed| self.client.rests(armed.sentinel()))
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

/// The name of the only threads of the runtime's own whose work is the client's.
const TASK_THREAD: &str = "gasline-task";

/// Starts a thread of the runtime's own. `body` is told whether it could be put on `cpus`.
pub fn spawn_own(
    name: &str,
    cpus: &[usize],
    body: impl FnOnce(nix::Result<()>) + Send + 'static,
) -> std::io::Result<()> {
    let mut set = CpuSet::new();
    // A number that is too large leaves the set empty, which the kernel refuses.
    cpus.iter().for_each(|cpu| _ = set.set(*cpu));
    // Signals meant for the program must go to its own threads. A fault goes where it happens.
    let mut blocked = SigSet::all();
    let faults = [Signal::SIGSEGV, Signal::SIGBUS, Signal::SIGFPE, Signal::SIGILL, Signal::SIGABRT];
    faults.into_iter().for_each(|signal| blocked.remove(signal));
    let mask = blocked.thread_swap_mask(SigmaskHow::SIG_BLOCK);
    // The client's code may expect as much stack as a main thread has.
    let builder = std::thread::Builder::new().name(name.into()).stack_size(8 << 20);
    let run = move || as_library(|| body(sched_setaffinity(Pid::from_raw(0), &set)));
    let runs_tasks = name == TASK_THREAD;
    let spawned = builder.spawn(move || if runs_tasks { run() } else { as_own_thread(run) });
    let _ = mask.and_then(|mask| mask.thread_set_mask());
    spawned.map(drop)
}
