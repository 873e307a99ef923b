//! What each thread is doing, where other threads can see it; and whether the job is still open.
//!
//! A sender marks itself and then looks whether it may send. Whoever forbids sending does the
//! reverse, with [`fence_all_threads`] between. So a message is either refused or waited for, and
//! the sender pays for no fence.

use std::cell::Cell;
use std::cell::UnsafeCell;
use std::panic::Location;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicU32, AtomicUsize};
use std::sync::atomic::{compiler_fence, fence};

use crossbeam_utils::CachePadded;
use gasline_core::extension::{Context, Locate, Thread, at_thread_end, lock};
use gasline_pshm::copy;

use crate::raw::Runtime;
use crate::{Error, Rank, Result};

thread_local! {
    // These have no destructors, so the destructors of a program's own values may still use them.
    /// The thread's record of what it is doing, or null until it first needs one.
    static ACTIVITY: Cell<*const Activity> = const { Cell::new(std::ptr::null()) };
    /// Whether the thread is one of those that run tasks.
    pub static IS_WORKER: Cell<bool> = const { Cell::new(false) };
    /// Whether it has taken the result of a call, for which another thread may be waiting.
    pub static HAS_TAKEN_RESULT: Cell<bool> = const { Cell::new(false) };
}

pub type Place = &'static Location<'static>;

/// The longest reply that a thread takes without a lock.
pub const SHORT_REPLY: usize = 64;

pub enum Phase {
    Open,
    /// Every rank has returned. Only the threads that finish what was accepted may communicate.
    Closing,
    Left,
}

static PHASE: AtomicU8 = AtomicU8::new(Phase::Open as u8);
static ALL: boxcar::Vec<CachePadded<Activity>> = boxcar::Vec::new();
/// Those whose threads have ended.
static IDLE: Mutex<Vec<&'static Activity>> = Mutex::new(Vec::new());

pub fn set_phase(phase: Phase) {
    PHASE.store(phase as u8, SeqCst);
}

#[inline(always)]
pub fn is_open() -> bool {
    PHASE.load(Relaxed) == Phase::Open as u8
}

pub fn has_left() -> bool {
    PHASE.load(Relaxed) == Phase::Left as u8
}

/// Whether this thread is outside any handler.
#[inline(always)]
pub fn is_client() -> bool {
    Thread::current().context.get() == Context::Client
}

/// Refuses a thread that may not communicate.
#[inline(always)]
#[track_caller]
pub fn client(call: &'static str) -> Result<()> {
    #[cold]
    #[track_caller]
    fn check(call: &'static str) -> Result<()> {
        Thread::client(call).here()?;
        let may = !has_left() && Activity::current().finishes_work.load(Relaxed);
        if may { Ok(()) } else { Err(Error::Ended { call }).here() }
    }
    if is_client() && is_open() { Ok(()) } else { check(call) }
}

/// Has the effect of a full fence in every thread. Shared memory has registered the process for
/// this. Where the kernel refuses, the call itself outlasts any store buffer.
pub fn fence_all_threads() {
    fence(SeqCst);
    // SAFETY: the call takes no pointer.
    unsafe { libc::syscall(libc::SYS_membarrier, libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0) };
}

/// Waits until the sends that other threads have begun are with the transport.
pub fn await_senders(runtime: &'static Runtime) -> Result<()> {
    let own = Activity::current();
    for (_, activity) in ALL.iter().filter(|(_, it)| it.ticket != own.ticket) {
        let seen = activity.sends.load(Acquire);
        runtime.wait_until(|| seen % 2 == 0 || activity.sends.load(Acquire) != seen)?;
    }
    Ok(())
}

pub fn is_any_in_handler() -> bool {
    ALL.iter().any(|(_, activity)| activity.handler().is_some())
}

/// The lines of a hang report.
pub fn waiting_for() -> Vec<String> {
    let line = |activity: &Activity| match (activity.handler(), activity.callee.load(Relaxed)) {
        (Some(place), _) => Some(format!("in the handler at {place}, which has not returned")),
        (None, 0) => None,
        (None, callee) => Some(format!("waiting for the result of a call to rank {}", callee - 1)),
    };
    let mut lines = Vec::from_iter(ALL.iter().filter_map(|(_, activity)| line(activity)));
    lines.sort_unstable();
    lines.dedup();
    lines
}

/// One thread's. Others only read it, but for the reply.
pub struct Activity {
    /// Names it in a blocking call, of which a thread makes one at a time.
    pub ticket: u32,
    /// Odd while the thread sends.
    sends: AtomicU32,
    /// Whether it may go on communicating while the job closes.
    pub finishes_work: AtomicBool,
    /// Where the handler that it is running was registered, or null.
    handler: AtomicPtr<Location<'static>>,
    /// One more than the rank whose reply it waits for, or 0.
    callee: AtomicU32,
    /// 0 until the reply is here, and then one more than its length.
    reply: AtomicUsize,
    short: UnsafeCell<[u8; SHORT_REPLY]>,
    long: Mutex<Vec<u8>>,
}

// SAFETY: `short` is used through `copy` alone, which tolerates races.
unsafe impl Sync for Activity {}

/// Marks its thread as sending, until it is dropped. It holds the count to leave behind.
pub struct Sending(pub &'static Activity, u32);

impl Sending {
    /// Refuses a thread that may not communicate.
    #[inline(always)]
    #[track_caller]
    pub fn begin(call: &'static str) -> Result<Self> {
        let activity = Activity::current();
        let before = activity.sends.load(Relaxed);
        activity.sends.store(before | 1, Relaxed);
        compiler_fence(SeqCst);
        // A send inside another, as from a handler, leaves the count odd.
        let sending =
            Self(activity, if before.is_multiple_of(2) { before.wrapping_add(2) } else { before });
        client(call)?;
        Ok(sending)
    }
}

impl Drop for Sending {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.sends.store(self.1, Release);
    }
}

impl Activity {
    #[inline(always)]
    pub fn current() -> &'static Self {
        // SAFETY: `lease` alone sets the pointer, to an activity that is never freed.
        unsafe { ACTIVITY.get().as_ref() }.unwrap_or_else(Self::lease)
    }

    #[cold]
    fn lease() -> &'static Self {
        let activity = lock(&IDLE).pop().unwrap_or_else(|| {
            let new = |ticket| {
                let (sends, finishes_work, handler, callee, reply, long) = Default::default();
                let (ticket, short) = (ticket as u32, [0; SHORT_REPLY].into());
                Self { ticket, sends, finishes_work, handler, callee, reply, short, long }.into()
            };
            &ALL[ALL.push_with(new)]
        });
        at_thread_end(move || {
            ACTIVITY.set(std::ptr::null());
            activity.finishes_work.store(false, Relaxed);
            lock(&IDLE).push(activity);
        });
        ACTIVITY.set(activity);
        activity
    }

    #[inline(always)]
    pub fn of(ticket: u32) -> Option<&'static Self> {
        ALL.get(ticket as usize).map(|activity| &**activity)
    }

    pub fn handler(&self) -> Option<Place> {
        // SAFETY: `in_handler` alone sets it, from a static reference.
        unsafe { self.handler.load(Relaxed).as_ref() }
    }

    /// A panic in `body` ends the job.
    #[inline(always)]
    pub fn in_handler<T>(&self, place: Place, body: impl FnOnce() -> T) -> T {
        self.handler.store(std::ptr::from_ref(place).cast_mut(), Relaxed);
        let result = body();
        self.handler.store(std::ptr::null_mut(), Relaxed);
        result
    }

    /// Takes a reply of at most [`SHORT_REPLY`] bytes.
    #[inline(always)]
    pub fn put_short_reply(&self, bytes: &[u8]) {
        // SAFETY: the length is cut to fit.
        unsafe { copy(self.short.get().cast(), bytes.as_ptr(), bytes.len().min(SHORT_REPLY)) };
        self.reply.store(bytes.len() + 1, Release);
    }

    pub fn put_long_reply(&self, bytes: Vec<u8>) {
        *lock(&self.long) = bytes;
        self.reply.store(usize::MAX, Release);
    }

    /// Runs `send`, which makes a request with this ticket to `rank`, and gives `read` the reply.
    #[inline(always)]
    pub fn call<R>(
        &self,
        (runtime, rank): (&'static Runtime, Rank),
        send: impl FnOnce() -> Result<()>,
        read: impl FnOnce(&[u8]) -> Result<R>,
    ) -> Result<R> {
        self.reply.store(0, Relaxed);
        send()?;
        self.callee.store(rank + 1, Relaxed);
        let mut state = 0;
        runtime.wait_until(|| {
            state = self.reply.load(Acquire);
            state != 0
        })?;
        self.callee.store(0, Relaxed);
        let mut short = [0; SHORT_REPLY];
        let Some(reply) = short.get_mut(..state - 1) else {
            let reply = std::mem::take(&mut *lock(&self.long));
            return read(&reply);
        };
        // SAFETY: the reply is no longer than its place.
        unsafe { copy(reply.as_mut_ptr(), self.short.get().cast(), reply.len()) };
        read(reply)
    }
}
