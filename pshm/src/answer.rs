//! A small reply that is written over its request, so that a round trip moves one cache line.
//!
//! The requester marks a one-line request as open, and names the line in a [`Watch`] that any of
//! its threads can poll. The responder then answers in the line or closes it. The line is not
//! reused while the watch names it. A watch is set by the thread that owns it, and cleared either
//! by whoever handles the answer or, if the line was closed, by its owner.

use std::sync::atomic::Ordering::{Acquire, Release};

use crate::line::{Line, Record, body};
use crate::sync::AtomicU64;

/// The longest record that fits one line.
pub const MAX_ANSWER: usize = 56;

// The states of such a line, above the length in its header.
pub const OPEN: u64 = 1 << 63;
const ANSWERED: u64 = 1 << 62;
const CLOSED: u64 = 1 << 61;

/// The length in a lane's header.
#[inline(always)]
pub fn len_in(header: u64) -> usize {
    usize::from((header >> 32) as u16)
}

/// The right to reply in a request's line. Dropping it tells the requester that no reply is there.
#[derive(Debug)]
pub struct Answer {
    line: &'static Line,
    stamp: u32,
}

impl Answer {
    #[inline(always)]
    pub(crate) fn new(line: &'static Line, stamp: u32) -> Self {
        Self { line, stamp }
    }

    /// Sends the `len` bytes, at most [`MAX_ANSWER`], that `fill` writes. The caller then wakes the
    /// requester.
    #[inline(always)]
    pub fn send(self, len: usize, fill: impl FnOnce(*mut u8)) {
        assert!(len <= MAX_ANSWER, "an answer is longer than its line");
        fill(body(std::slice::from_ref(self.line), 0));
        self.line.header.store(ANSWERED | (len as u64) << 32 | u64::from(self.stamp), Release);
        std::mem::forget(self);
    }
}

impl Drop for Answer {
    #[inline(always)]
    fn drop(&mut self) {
        self.line.header.store(CLOSED | u64::from(self.stamp), Release);
    }
}

/// Zero, or an open request: its line's distance from the first mailbox, and its stamp.
pub struct Watch {
    request: AtomicU64,
    origin: usize,
}

impl Watch {
    /// `origin` is aligned, and at or before every lane.
    pub fn new(origin: usize) -> Self {
        Self { request: AtomicU64::new(0), origin }
    }

    #[inline(always)]
    fn name(&self, line: &Line, stamp: u32) -> u64 {
        let index =
            (std::ptr::from_ref(line).expose_provenance() - self.origin) / size_of::<Line>();
        (index as u64) << 32 | u64::from(stamp)
    }

    /// The request, with its line and that line's header.
    #[inline(always)]
    fn look(&self) -> Option<(u64, &'static Line, u64)> {
        let request = self.request.load(Acquire);
        if request == 0 {
            return None;
        }
        let address = self.origin + (request >> 32) as usize * size_of::<Line>();
        // SAFETY: `set` made the number from a line, and lanes are never unmapped.
        let line: &Line = unsafe { &*std::ptr::with_exposed_provenance(address) };
        Some((request, line, line.header.load(Acquire)))
    }

    #[inline(always)]
    pub fn is_free(&self) -> bool {
        self.request.load(Acquire) == 0
    }

    /// For its owner, while it is free.
    #[inline(always)]
    pub fn set(&self, line: &'static Line, stamp: u32) {
        self.request.store(self.name(line, stamp), Release);
    }

    pub fn is_on(&self, line: &Line, stamp: u32) -> bool {
        self.request.load(Acquire) == self.name(line, stamp)
    }

    /// For its owner.
    pub fn clear_if_closed(&self) {
        if self.look().is_some_and(|(.., header)| header & CLOSED != 0) {
            self.clear();
        }
    }

    /// The reply, if it has come.
    #[inline(always)]
    pub fn answer(&self) -> Option<Record> {
        let (request, line, header) = self.look()?;
        let is_answered = header & ANSWERED != 0 && header as u32 == request as u32;
        // Between the two loads the owner may have found the line closed and filled it again.
        (is_answered && self.request.load(Acquire) == request)
            .then(|| Record { bytes: body(std::slice::from_ref(line), 0), len: len_in(header) })
    }

    /// For the one thread that has handled the reply.
    #[inline(always)]
    pub fn clear(&self) {
        self.request.store(0, Release);
    }
}
