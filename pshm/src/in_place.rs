//! A small reply that is written over its request, so that a round trip moves one cache line.
//!
//! The requester marks a one-line request as *open*, and names the line in a *watch*
//! ([`ReplyWatch`]) that any of its threads can poll. The responder then writes its reply in the
//! line, or *closes* it to say that none will be there. The line is not reused while a watch names
//! it. A watch is in the requester's mailbox, so that a later holder of the lane can see it too.
//!
//! | Its request goes from | To | By |
//! |---|---|---|
//! | free | waiting | the holder of its lease |
//! | waiting, line closed | free | any thread, by compare-and-swap |
//! | waiting, reply written | taken | any thread, by compare-and-swap |
//! | taken | free, or waiting again | the thread that took it |

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crate::lease::{Lease, Leased};
use crate::line::{Line, Record, body};
use crate::padded::CachePadded;
use crate::sync::AtomicU64;

/// The longest record that fits the smallest line.
pub const MAX_IN_PLACE_REPLY: usize = 56;

// The states of such a line, above the length in its header.
pub const OPEN: u64 = 1 << 63;
const REPLIED: u64 = 1 << 62;
const CLOSED: u64 = 1 << 61;

/// The length in a lane's header.
#[inline]
pub fn len_in(header: u64) -> usize {
    usize::from((header >> 32) as u16)
}

/// The right to reply in a request's line. Dropping it tells the requester that no reply is there.
#[derive(Debug)]
pub struct InPlaceReply {
    line: &'static Line,
    stamp: u32,
}

impl InPlaceReply {
    #[inline]
    pub(crate) fn new(line: &'static Line, stamp: u32) -> Self {
        Self { line, stamp }
    }

    /// Sends the `len` bytes, at most [`MAX_IN_PLACE_REPLY`], that `fill` writes. The caller then
    /// wakes the requester.
    #[inline(always)]
    pub fn send(self, len: usize, fill: impl FnOnce(*mut u8)) {
        assert!(len <= MAX_IN_PLACE_REPLY, "a reply is longer than its line");
        fill(body(std::slice::from_ref(self.line), 0));
        self.line.header.store(REPLIED | (len as u64) << 32 | u64::from(self.stamp), Release);
        std::mem::forget(self);
    }
}

impl Drop for InPlaceReply {
    #[inline]
    fn drop(&mut self) {
        self.line.header.store(CLOSED | u64::from(self.stamp), Release);
    }
}

/// Every stamp has this bit. A watch's copy of the stamp loses it when the reply is taken.
pub const WAITING: u64 = 1 << 31;

/// Valid, and free, when all zero.
#[repr(C)]
#[cfg_attr(test, derive(Default))]
pub struct ReplyWatch {
    /// It starts on a line, and shares none.
    alignment: [CachePadded<()>; 0],
    /// Zero, or an open request: the distance in lines from here to its line, and its stamp.
    request: AtomicU64,
    lease: Lease,
    /// The replies handled, and their bytes. Only a thread that has taken one writes these.
    totals: [std::sync::atomic::AtomicU64; 2],
}

impl Leased for ReplyWatch {
    #[inline]
    fn lease(&self) -> &Lease {
        &self.lease
    }
}

/// A reply that one thread has to itself.
pub struct Taken<'a> {
    watch: &'a ReplyWatch,
    request: u64,
    pub record: Record,
}

impl ReplyWatch {
    #[inline]
    fn address(&self) -> usize {
        std::ptr::from_ref(self).expose_provenance()
    }

    #[inline]
    fn name(&self, line: &Line, stamp: u32) -> u64 {
        let distance = std::ptr::from_ref(line).expose_provenance().wrapping_sub(self.address());
        ((distance / size_of::<Line>()) as u64) << 32 | u64::from(stamp)
    }

    /// The line that `request` names, and its header if that has the request's stamp, or else zero.
    #[inline(always)]
    fn look(&self, request: u64) -> (&Line, u64) {
        let distance = (request as i64 >> 32) as isize * size_of::<Line>() as isize;
        let address = self.address().wrapping_add_signed(distance);
        // SAFETY: `set` made the number from a line of the same mapping, which is never unmapped.
        let line: &Line = unsafe { &*std::ptr::with_exposed_provenance(address) };
        let header = line.header.load(Acquire);
        (line, if header as u32 == request as u32 { header } else { 0 })
    }

    #[inline]
    pub fn is_free(&self) -> bool {
        self.request.load(Acquire) == 0
    }

    /// For the holder of its lease, while it is free.
    #[inline]
    pub fn set(&self, line: &Line, stamp: u32) {
        self.lease.progress.store(self.lease.progress.load(Relaxed) + 1, Relaxed);
        self.request.store(self.name(line, stamp), Release);
    }

    pub fn is_on(&self, line: &Line, stamp: u32) -> bool {
        self.request.load(Acquire) | WAITING == self.name(line, stamp)
    }

    pub fn clear_if_closed(&self) {
        let request = self.request.load(Acquire);
        if request & WAITING != 0 && self.look(request).1 & CLOSED != 0 {
            let _ = self.request.compare_exchange(request, 0, AcqRel, Relaxed);
        }
    }

    /// The line may have been reused since the request was read, so the caller checks that again.
    #[inline(always)]
    fn reply(&self) -> Option<(u64, Record)> {
        let request = self.request.load(Acquire);
        if request & WAITING == 0 {
            return None;
        }
        let (line, header) = self.look(request);
        let record = Record { bytes: body(std::slice::from_ref(line), 0), len: len_in(header) };
        (header & REPLIED != 0).then_some((request, record))
    }

    /// Whether a reply has come that no thread has taken.
    #[inline]
    pub fn has_reply(&self) -> bool {
        self.reply().is_some_and(|(request, _)| self.request.load(Acquire) == request)
    }

    /// Whether no reply waits or is being handled or moved.
    pub fn is_drained(&self) -> bool {
        let request = self.request.load(Acquire);
        request == 0
            || (request & WAITING != 0
                && self.look(request).1 & REPLIED == 0
                && self.request.load(Acquire) == request)
    }

    /// The reply, if it has come and no other thread has it.
    #[inline(always)]
    pub fn take(&self) -> Option<Taken<'_>> {
        let (request, record) = self.reply()?;
        self.request.compare_exchange(request, request & !WAITING, Acquire, Relaxed).ok()?;
        Some(Taken { watch: self, request, record })
    }

    /// The replies that have been given to handlers, and their bytes.
    pub fn totals(&self) -> (u64, u64) {
        (self.totals[0].load(Relaxed), self.totals[1].load(Relaxed))
    }
}

impl Taken<'_> {
    #[inline(always)]
    pub fn count(&self) {
        for (total, amount) in self.watch.totals.iter().zip([1, self.record.len as u64]) {
            total.store(total.load(Relaxed) + amount, Relaxed);
        }
    }

    /// Frees the watch and the line.
    #[inline]
    pub fn finish(self) {
        self.watch.request.store(0, Release);
    }

    /// Leaves the reply for another thread.
    pub fn put_back(self) {
        self.watch.request.store(self.request, Release);
    }
}
