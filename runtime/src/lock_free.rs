//! Everything by which the safe API orders its threads without a lock, so that loom can check it.
//!
//! | Type | Who changes it | Who reads it |
//! |---|---|---|
//! | [`SendCount`] | a thread, around each send | whoever forbids sending |
//! | [`ReplySlot`] | the handler of a reply | the thread that made the call |
//! | [`Cursor`] | the writer of a batch | any thread that flushes it |
//! | [`Errand`] | threads that want a flush | the task that flushes |
//! | [`TaskCounts`] | those that start and finish tasks | whoever waits for all tasks |
//! | [`Removable`] | whoever releases a closure | its handlers |
//!
//! A sender shows what it is doing, and then looks whether it may. Whoever forbids sending does the
//! reverse, with [`fence_all_threads`] between. So a message is either refused or waited for, and the
//! sender pays for no fence.

#[cfg(test)]
mod models;

use std::cell::UnsafeCell;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
#[cfg(not(test))]
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64, AtomicUsize};

use gasline_pshm::copy;
#[cfg(not(test))]
use gasline_pshm::fence;
#[cfg(test)]
use loom::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64, AtomicUsize};
#[cfg(test)]
use models::fence;

use crate::{Error, Result};

/// The longest reply that a [`ReplySlot`] holds.
pub const SHORT_REPLY: usize = 64;

/// Has the effect of a full fence in every thread.
pub fn fence_all_threads() -> Result<()> {
    if fence::heavy(fence::Scope::Process) {
        return Ok(());
    }
    Err(Error::resource(
        "cannot synchronise this rank's threads: the kernel refuses membarrier, and also \
         sched_setaffinity or /proc; allow membarrier in the sandbox",
    ))
}

/// Counts the sends of one thread. It is odd during a send.
#[derive(Default)]
pub struct SendCount(AtomicU32);

/// A send that is under way until this is dropped.
pub struct InSend<'a> {
    count: &'a SendCount,
    count_after: u32,
}

impl SendCount {
    /// For its own thread, which then looks whether it may send.
    #[inline]
    pub fn begin(&self) -> InSend<'_> {
        let before = self.0.load(Relaxed);
        self.0.store(before | 1, Release);
        fence::light();
        // A send inside another, as from a handler, leaves the count odd.
        let count_after = if before.is_multiple_of(2) { before.wrapping_add(2) } else { before };
        InSend { count: self, count_after }
    }

    /// A condition that holds once the send that is now under way, if any, has ended.
    pub fn end_of_send(&self) -> impl Fn() -> bool {
        let seen = self.0.load(Acquire);
        move || seen.is_multiple_of(2) || self.0.load(Acquire) != seen
    }
}

impl Drop for InSend<'_> {
    #[inline]
    fn drop(&mut self) {
        self.count.0.store(self.count_after, Release);
    }
}

/// Where a handler leaves the reply to a thread's blocking call.
pub struct ReplySlot {
    /// 0 until the reply is here, and then one more than its length.
    state: AtomicUsize,
    bytes: UnsafeCell<[u8; SHORT_REPLY]>,
}

// SAFETY: `bytes` is used through `copy` alone, which tolerates races.
unsafe impl Sync for ReplySlot {}

impl Default for ReplySlot {
    fn default() -> Self {
        Self { state: AtomicUsize::new(0), bytes: UnsafeCell::new([0; SHORT_REPLY]) }
    }
}

impl ReplySlot {
    /// For the caller, before it sends its request.
    #[inline]
    pub fn clear(&self) {
        self.state.store(0, Relaxed);
    }

    /// Takes a reply of at most [`SHORT_REPLY`] bytes.
    #[inline]
    pub fn put(&self, reply: &[u8]) {
        // SAFETY: the length is cut to fit.
        unsafe { copy(self.bytes.get().cast(), reply.as_ptr(), reply.len().min(SHORT_REPLY)) };
        self.announce(reply.len());
    }

    /// Says that a reply has come. One that is too long for the slot has been left elsewhere.
    #[inline]
    pub fn announce(&self, len: usize) {
        self.state.store(len + 1, Release);
    }

    /// The length of the reply, once it has come.
    #[inline]
    pub fn arrived(&self) -> Option<usize> {
        self.state.load(Acquire).checked_sub(1)
    }

    /// Copies the reply that has arrived.
    #[inline]
    pub fn read(&self, to: &mut [u8]) {
        // SAFETY: the length is cut to fit.
        unsafe { copy(to.as_mut_ptr(), self.bytes.get().cast(), to.len().min(SHORT_REPLY)) };
    }
}

/// The end of a [`Buffer`], at which its one writer adds bytes with no lock. For any other change
/// the writer takes the buffer's lock.
#[derive(Default)]
pub struct Cursor {
    start: AtomicPtr<u8>,
    capacity: AtomicUsize,
    len: AtomicUsize,
}

/// The part of a batch's buffer that is under a lock.
#[derive(Default)]
pub struct Buffer {
    /// Only its spare capacity is used, through the cursor.
    memory: Vec<u8>,
    /// How many of the cursor's bytes have been taken to be sent.
    pub taken: usize,
}

impl Cursor {
    /// For the writer: where the next message goes, if `len` bytes fit there.
    #[inline]
    pub fn room_for(&self, len: usize) -> Option<usize> {
        let at = self.len.load(Relaxed);
        (at + len <= self.capacity.load(Relaxed)).then_some(at)
    }

    /// Adds a message that is in `parts`. The writer then looks whether its batch has been closed.
    ///
    /// # Safety
    /// The caller is the writer, and has just found or made room at `at`.
    #[inline(always)]
    pub unsafe fn append<const N: usize>(&self, mut at: usize, parts: [&[u8]; N]) {
        let start = self.start.load(Relaxed);
        for part in parts {
            // SAFETY: there is room, and others read only the bytes that are published.
            unsafe { start.add(at).copy_from_nonoverlapping(part.as_ptr(), part.len()) };
            at += part.len();
        }
        self.len.store(at, Release);
        fence::light();
    }

    /// The bytes of its own `buffer` that have not been taken.
    pub fn held<'a>(&self, buffer: &'a Buffer) -> &'a [u8] {
        let len = self.len.load(Acquire) - buffer.taken;
        if len == 0 {
            return &[];
        }
        // SAFETY: the writer has published them, and changes them only under the lock.
        unsafe { std::slice::from_raw_parts(self.start.load(Relaxed).add(buffer.taken), len) }
    }

    /// For the writer: drops what has been taken, and makes room for `wanted` more bytes in a buffer
    /// of at least `least`. Returns where that room is.
    pub fn make_room(&self, buffer: &mut Buffer, wanted: usize, least: usize) -> usize {
        let held = self.held(buffer);
        let len = held.len();
        let capacity = least.max(2 * len + wanted);
        if len > 0 || capacity != self.capacity.load(Relaxed) {
            let mut memory = Vec::with_capacity(capacity);
            memory.extend_from_slice(held);
            buffer.memory = memory;
            self.start.store(buffer.memory.as_mut_ptr(), Relaxed);
            self.capacity.store(capacity, Relaxed);
        }
        self.len.store(len, Relaxed);
        buffer.taken = 0;
        len
    }

    /// For the writer: withdraws the message that it added at `at`, unless that has been taken.
    /// Returns whether it did.
    pub fn withdraw(&self, buffer: &mut Buffer, at: usize) -> bool {
        let is_held = buffer.taken <= at;
        if is_held {
            self.len.store(at, Relaxed);
        }
        is_held
    }
}

/// Work that any thread may ask for, and that one task does for all who have asked by then.
#[derive(Default)]
pub struct Errand(AtomicBool);

impl Errand {
    /// Returns whether the caller must start the task.
    pub fn ask(&self) -> bool {
        !self.0.swap(true, AcqRel)
    }

    /// For the task, which then sees all that was done before each [`ask`](Self::ask) so far.
    pub fn begin(&self) {
        self.0.swap(false, AcqRel);
    }
}

/// How many tasks have ever been started and finished on a rank.
#[derive(Debug, Default)]
pub struct TaskCounts {
    started: AtomicU64,
    finished: AtomicU64,
}

impl TaskCounts {
    #[inline]
    pub fn start(&self) {
        self.started.fetch_add(1, SeqCst);
    }

    #[inline]
    pub fn finish(&self) {
        self.finished.fetch_add(1, Release);
    }

    pub fn started(&self) -> u64 {
        self.started.load(SeqCst)
    }

    /// The numbers of the tasks that are unfinished, as if they finished in order. A task is counted
    /// before the one that started it finishes, so this is empty only if the rank has been idle.
    pub fn unfinished(&self) -> std::ops::Range<u64> {
        let finished = self.finished.load(Acquire);
        finished..self.started()
    }
}

/// A value that handlers find with one load, until it is removed.
pub struct Removable<T>(AtomicPtr<T>);

impl<T: Send + Sync> Removable<T> {
    pub fn new(value: T) -> Self {
        Self(AtomicPtr::new(Box::into_raw(Box::new(value))))
    }

    /// Fills the place of a value that has been removed.
    pub fn put(&self, value: T) {
        self.0.store(Box::into_raw(Box::new(value)), Release);
    }

    /// # Safety
    /// The caller has already shown that it is running, in a way that the `wait` of
    /// [`remove`](Self::remove) sees, and does so for as long as it uses the value.
    #[inline]
    pub unsafe fn get(&self) -> Option<&T> {
        fence::light();
        // SAFETY: `remove` frees it only after waiting for the caller.
        unsafe { self.0.load(Acquire).as_ref() }
    }

    /// Drops the value, after a `wait` for all who may have found it. On an error it is leaked.
    pub fn remove(&self, wait: impl FnOnce() -> Result<()>) -> Result<()> {
        let value = self.0.swap(std::ptr::null_mut(), AcqRel);
        fence_all_threads()?;
        wait()?;
        if !value.is_null() {
            // SAFETY: `new` leaked it, and nobody uses it any more.
            drop(unsafe { Box::from_raw(value) });
        }
        Ok(())
    }
}
