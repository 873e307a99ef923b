//! What each thread is doing, where other threads can see it; and whether the job is still open.

use std::cell::Cell;
use std::panic::Location;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicU32};

use gasline_core::extension::{Context, Locate, Thread, at_thread_end, lock, placed, profile};
use gasline_pshm::CachePadded;

use crate::lock_free::{InSend, ReplySlot, SHORT_REPLY, SendCount};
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

pub enum Phase {
    Open,
    /// Every rank has returned. Only the threads that finish what was accepted may communicate.
    Closing,
    Left,
}

/// Set beside the phase, so that a transfer which is done inline has only one thing to test.
const RECORDING: u8 = 0x80;

static PHASE: AtomicU8 = AtomicU8::new(Phase::Open as u8);
static ALL: boxcar::Vec<CachePadded<Activity>> = boxcar::Vec::new();
/// Those whose threads have ended.
static IDLE: Mutex<Vec<&'static Activity>> = Mutex::new(Vec::new());

pub fn set_phase(phase: Phase) {
    PHASE.store(phase as u8 | if profile::is_recording() { RECORDING } else { 0 }, SeqCst);
}

#[inline]
pub fn is_open() -> bool {
    PHASE.load(Relaxed) & !RECORDING == Phase::Open as u8
}

/// Whether the job is open, and calls are not recorded.
#[inline]
pub fn is_plainly_open() -> bool {
    PHASE.load(Relaxed) == Phase::Open as u8
}

pub fn has_left() -> bool {
    PHASE.load(Relaxed) & !RECORDING == Phase::Left as u8
}

/// Whether this thread is outside any handler.
#[inline]
pub fn is_client() -> bool {
    Thread::current().context.get() == Context::Client
}

/// Refuses a thread that may not communicate.
#[inline]
#[track_caller]
pub fn client(call: &'static str) -> Result<()> {
    #[cold]
    #[track_caller]
    fn check(call: &'static str) -> Result<()> {
        Thread::client(call).here()?;
        let may = !has_left() && Activity::current().finishes_work.load(Relaxed);
        if may { Ok(()) } else { Err(Error::Ended { call: placed(call) }) }
    }
    if is_client() && is_open() { Ok(()) } else { check(call) }
}

/// Refuses a task, for a call that waits for tasks to end.
#[track_caller]
pub fn refuse_task(call: &'static str) -> Result<()> {
    if IS_WORKER.get() {
        return Err(Error::invalid(format!(
            "{call}: a task cannot wait for all tasks to end; use task_scope"
        )));
    }
    Ok(())
}

/// Waits until the sends that other threads have begun are with the transport.
pub fn await_senders(runtime: &'static Runtime) -> Result<()> {
    let own = Activity::current();
    for (_, activity) in ALL.iter().filter(|(_, it)| it.ticket != own.ticket) {
        runtime.wait_until(activity.sends.end_of_send())?;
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

/// What one thread is doing. Others only read it, except to leave a reply.
#[derive(Default)]
pub struct Activity {
    /// Names it in a blocking call, of which a thread makes one at a time.
    pub ticket: u32,
    sends: SendCount,
    /// Whether it may go on communicating while the job closes.
    pub finishes_work: AtomicBool,
    /// Where the handler that it is running was registered, or null.
    handler: AtomicPtr<Location<'static>>,
    /// One more than the rank whose reply it waits for, or 0.
    callee: AtomicU32,
    reply: ReplySlot,
    long_reply: Mutex<Vec<u8>>,
}

/// Marks its thread as sending, until it is dropped.
pub struct Sending {
    pub activity: &'static Activity,
    _send: InSend<'static>,
}

impl Sending {
    /// Refuses a thread that may not communicate.
    #[inline]
    #[track_caller]
    pub fn begin(call: &'static str) -> Result<Self> {
        let activity = Activity::current();
        let sending = Self { activity, _send: activity.sends.begin() };
        client(call)?;
        Ok(sending)
    }
}

impl Activity {
    #[inline]
    pub fn current() -> &'static Self {
        // SAFETY: `lease` alone sets the pointer, to an activity that is never freed.
        unsafe { ACTIVITY.get().as_ref() }.unwrap_or_else(Self::lease)
    }

    #[cold]
    fn lease() -> &'static Self {
        let activity = lock(&IDLE).pop().unwrap_or_else(|| {
            let new = |ticket| CachePadded::new(Self { ticket: ticket as u32, ..Self::default() });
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

    #[inline]
    pub fn of(ticket: u32) -> Option<&'static Self> {
        ALL.get(ticket as usize).map(|activity| &**activity)
    }

    pub fn handler(&self) -> Option<Place> {
        // SAFETY: `in_handler` alone sets it, from a static reference.
        unsafe { self.handler.load(Relaxed).as_ref() }
    }

    /// A panic in `body` ends the job.
    #[inline]
    pub fn in_handler<T>(&self, place: Place, body: impl FnOnce() -> T) -> T {
        self.handler.store(std::ptr::from_ref(place).cast_mut(), Relaxed);
        let result = body();
        self.handler.store(std::ptr::null_mut(), Relaxed);
        result
    }

    /// Takes a reply of at most [`SHORT_REPLY`] bytes.
    #[inline]
    pub fn put_short_reply(&self, bytes: &[u8]) {
        self.reply.put(bytes);
    }

    pub fn put_long_reply(&self, bytes: Vec<u8>) {
        *lock(&self.long_reply) = bytes;
        self.reply.announce(SHORT_REPLY + 1);
    }

    /// Runs `send`, which makes a request with this ticket to `rank`, and gives `read` the reply.
    #[inline]
    pub fn call<R>(
        &self,
        runtime: &'static Runtime,
        rank: Rank,
        send: impl FnOnce() -> Result<()>,
        read: impl FnOnce(&[u8]) -> Result<R>,
    ) -> Result<R> {
        self.reply.clear();
        send()?;
        self.callee.store(rank + 1, Relaxed);
        runtime.wait_until(|| self.reply.arrived().is_some())?;
        self.callee.store(0, Relaxed);
        let mut short = [0; SHORT_REPLY];
        let Some(reply) = self.reply.arrived().and_then(|len| short.get_mut(..len)) else {
            let reply = std::mem::take(&mut *lock(&self.long_reply));
            return read(&reply);
        };
        self.reply.read(reply);
        read(reply)
    }
}
