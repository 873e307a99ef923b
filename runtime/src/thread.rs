//! What each thread keeps for itself, so that the fast paths take no lock.

use std::cell::{Cell, UnsafeCell};
use std::marker::PhantomData;

use gasline_pshm::Sender;

use crate::runtime::Runtime;
use crate::sync::lock;
use crate::{Error, Result};

/// What a thread is in the middle of.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Context {
    Client,
    /// Running a handler or a reduction operator.
    Handler,
    /// Holding a prepared message, and perhaps with it a lane.
    Prepared,
}

pub struct Thread {
    pub context: Cell<Context>,
    /// Requests sent, which now and then make the thread poll.
    pub requests: Cell<u8>,
    /// Polls in a row that found nothing.
    pub empty_polls: Cell<u32>,
    /// Counts polls, so that the clock is read once in 256.
    pub polls: Cell<u8>,
    /// When the count last wrapped, and when a quiet network was last polled, in nanoseconds.
    pub last_tick: Cell<u64>,
    pub last_network_poll: Cell<u64>,
    /// Whether polls come so far apart that each can afford a system call.
    pub polls_rarely: Cell<bool>,
    /// Whether spinning would keep another rank from running.
    pub shares_processor: Cell<bool>,
    /// The earliest time at which it yields, in nanoseconds.
    pub next_yield: Cell<u64>,
    pub is_progress_thread: Cell<bool>,
    /// Dropped by [`Farewell`]: a thread-local with a destructor costs a check on every use.
    sender: UnsafeCell<std::mem::ManuallyDrop<Option<Box<Sender>>>>,
    not_sync: PhantomData<*const ()>,
}

/// Hands the thread's lanes to a later thread.
struct Farewell;

thread_local! {
    static THREAD: Thread = const {
        Thread {
            context: Cell::new(Context::Client),
            requests: Cell::new(0),
            empty_polls: Cell::new(0),
            polls: Cell::new(0),
            last_tick: Cell::new(0),
            last_network_poll: Cell::new(0),
            polls_rarely: Cell::new(true),
            shares_processor: Cell::new(false),
            next_yield: Cell::new(0),
            is_progress_thread: Cell::new(false),
            sender: UnsafeCell::new(std::mem::ManuallyDrop::new(None)),
            not_sync: PhantomData,
        }
    };
    static FAREWELL: Farewell = const { Farewell };
}

impl Drop for Farewell {
    fn drop(&mut self) {
        let thread = Thread::current();
        // `exit` runs this too, perhaps from a handler or with a lane held.
        if thread.context.get() == Context::Client
            // SAFETY: in client context no call of this thread has the sender borrowed.
            && let Some(sender) = unsafe { (*thread.sender.get()).take() }
            && let Some(runtime) = Runtime::current()
            && runtime.is_this_process()
        {
            lock(&runtime.idle_senders).push(*sender);
        }
    }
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

    /// # Safety
    /// The caller stops using the result before this thread calls this again.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "the caller promises exclusion")]
    pub unsafe fn sender(&self, runtime: &'static Runtime) -> &mut Sender {
        // SAFETY: only this thread reaches the cell, and the caller holds no earlier borrow.
        unsafe { &mut *self.sender.get() }.get_or_insert_with(|| adopt_sender(runtime))
    }

    /// Sends the `len` bytes that `fill` writes to a neighbour, or returns false if there is no room.
    #[inline(always)]
    pub fn try_send(
        &self,
        runtime: &'static Runtime,
        (neighbour, class): (usize, gasline_pshm::Class),
        len: usize,
        fill: impl FnOnce(*mut u8),
    ) -> bool {
        // SAFETY: `fill` only copies, and a thread that holds a prepared slot sends nothing else.
        unsafe { self.sender(runtime) }.try_send(neighbour, class, len, fill)
    }
}

#[cold]
fn adopt_sender(runtime: &'static Runtime) -> Box<Sender> {
    // This fails only in a thread that is ending, whose lanes then go unused.
    let _ = FAREWELL.try_with(|_| ());
    let idle = lock(&runtime.idle_senders).pop();
    Box::new(idle.unwrap_or_else(|| Sender::new(&runtime.pshm)))
}
