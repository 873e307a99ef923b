//! A single-producer ring that moves one cache line for a small record, with no locked instruction.
//!
//! Positions count lines and never wrap. The writer fills a record and then stores its header,
//! which holds the length and a *stamp*: the low bits of the position. The reader polls that
//! header, clears it or [replies](crate::in_place) in it, and gives lines back a quarter of a ring
//! at a time.
//!
//! A record of a few KiB goes in one of two *payload slots* if one is free, and only its header in
//! the ring. Requests that wait for their replies then reuse memory that is still in cache.
//!
//! A reader at the heels of a busy writer keeps taking lines that are about to be written, which
//! slows both severalfold. So a writer marks the short records of a *stream*, in which no reply is
//! awaited, and a reader that catches up with one can drop back.
//!
//! The writer is whichever thread holds the lane's [lease](crate::lease). Its state is in the lane,
//! so the next holder goes on where the last stopped, and the reader sees no change.
//!
//! | Field | Touched by |
//! |---|---|
//! | `writing` | the holder of the lease, inside a [`LaneWriter`] |
//! | `reading` | the [reader](crate::reader) with the turn or the lock; senders only read it |
//! | a record's lines | the writer until it stores the header, then the reader until it releases |
//! | an open record's line | after the reply, the thread that takes it from the watch |

use std::cell::Cell;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::in_place::{InPlaceReply, MAX_IN_PLACE_REPLY, OPEN, ReplyWatch, WAITING, len_in};
use crate::lease::{Flag, InUse, Lease, Leased, Ticket};
use crate::line::{LINE, Line, Record, body, body_at, lines_for, prefetch_for_write, room_in};
use crate::padded::CachePadded;
use crate::sync::{AtomicBool, AtomicU64};

pub const LINES: u64 = if cfg!(test) { 4 } else { (64 << 10) / LINE as u64 };

/// The longest record: 16 KiB of payload with its headers.
pub const MAX_RECORD: usize = if cfg!(test) { 100 } else { (16 << 10) + 120 };

/// A record that reaches the end of the ring runs on into these, so that it is contiguous.
const SPARE_LINES: u64 = lines_for(MAX_RECORD) - 1;

/// The lengths that go in a payload slot: up to a page of payload, for which a mailbox has room.
const PAYLOAD_SLOT_FROM: usize = if cfg!(test) { 70 } else { 1 << 10 };
const PAYLOAD_SLOT_UP_TO: usize = if cfg!(test) { 90 } else { (4 << 10) + 120 };

/// The writer fetches the lines for its next records ahead of need, but leaves alone this many, which
/// the reader is polling or its processor is fetching too.
const AHEAD: u64 = 8;

/// The most lines of a record that is marked as part of a stream. The ring holds too few longer ones
/// for a reader to drop back.
const LONGEST_IN_STREAM: u64 = 2048 / LINE as u64;

/// In a header, above the length: the record is in the first or the second payload slot.
const IN_PAYLOAD_SLOT: [u64; 2] = [1 << 60, 1 << 59];
const IN_EITHER_SLOT: u64 = IN_PAYLOAD_SLOT[0] | IN_PAYLOAD_SLOT[1];

/// Likewise: it is part of a stream.
const IN_STREAM: u64 = 1 << 58;

/// Valid when all zero.
#[repr(C)]
#[cfg_attr(test, derive(Default))]
pub struct Lane {
    writing: CachePadded<Writing>,
    reading: CachePadded<Reading>,
    lines: [Line; (LINES + SPARE_LINES) as usize],
    payload_slots: [[Line; lines_for(PAYLOAD_SLOT_UP_TO) as usize]; 2],
}

/// The writing end. Its cells are touched only inside a use of the lease.
#[repr(C)]
#[cfg_attr(test, derive(Default))]
struct Writing {
    /// Its progress is the position of the next record.
    lease: Lease,
    /// The first position that the reader is not known to have released.
    limit: Cell<u64>,
    /// Headers before this position may hold old payload, which could look like a stamp.
    payload_until: Cell<u64>,
    /// The position of the last open record.
    open: Cell<u64>,
    /// The distance in bytes from the lane to the watch on that record, or zero if there is none.
    watch: Cell<usize>,
    /// One more than the payload slot that the last reservation of several lines was given, or zero.
    payload_slot: Cell<usize>,
    /// For each payload slot, the position after the last record that it held.
    payload_slots_until: [Cell<u64>; 2],
}

// SAFETY: the lease gives the cells to one thread at a time, by release and acquire.
unsafe impl Sync for Writing {}

/// What the reader tells the writer.
#[cfg_attr(test, derive(Default))]
struct Reading {
    /// The first position that the reader still needs.
    released: AtomicU64,
    /// Whether a slow handler holds `released` back, while later records are being read.
    is_pinned: AtomicBool,
}

impl Leased for Lane {
    fn lease(&self) -> &Lease {
        &self.writing.lease
    }

    fn is_worth_taking(&self) -> bool {
        self.lease().progress.load(Relaxed) <= self.reading.released.load(Relaxed) + LINES / 2
            && !self.reading.is_pinned.load(Relaxed)
    }
}

/// A record that has been written, as its header describes it.
#[derive(Clone, Copy)]
pub struct Entry {
    /// The first of its lines, with the right to reach the rest.
    first: *const Line,
    header: u64,
    next: u64,
}

impl Entry {
    #[inline]
    pub fn record(self) -> Record {
        Record { bytes: body_at(self.first), len: len_in(self.header) }
    }

    /// Whether its reply may be written over it.
    #[inline]
    pub fn is_open(self) -> bool {
        self.header & OPEN != 0
    }

    #[inline]
    pub fn is_in_stream(self) -> bool {
        self.header & IN_STREAM != 0
    }

    /// The position after it.
    #[inline]
    pub fn next(self) -> u64 {
        self.next
    }

    /// For its reader, after the handler. A store to a line takes it out of the writer's cache, which
    /// lets the writer of a stream fetch it ahead of need. A record of several lines in the ring gets
    /// those stores only if `is_wanted`, given their number.
    #[inline(always)]
    pub fn clear(self, is_wanted: impl FnOnce(u64) -> bool) {
        // SAFETY: `peek` found the record's lines inside the lane, which is never unmapped.
        let clear = |index| unsafe { &*self.first.add(index) }.header.store(0, Relaxed);
        if (self.header & !IN_STREAM) >> 32 <= MAX_IN_PLACE_REPLY as u64 {
            clear(0);
        } else if self.header & (OPEN | IN_EITHER_SLOT) == 0 {
            let lines = lines_for(len_in(self.header));
            if is_wanted(lines) {
                (0..lines as usize).for_each(clear);
            }
        }
    }
}

/// Never zero, so that a cleared header is never taken for a record.
#[inline]
fn stamp(position: u64) -> u32 {
    (position | WAITING) as u32
}

impl Lane {
    #[inline]
    fn line(&self, position: u64) -> &Line {
        &self.lines[(position % LINES) as usize]
    }

    #[inline]
    fn header(&self, position: u64) -> &AtomicU64 {
        &self.line(position).header
    }

    /// Whether the record at `position` has been written.
    #[inline]
    pub fn has(&self, position: u64) -> bool {
        self.header(position).load(Acquire) as u32 == stamp(position)
    }

    /// The record at `position`, if it has been written.
    #[inline(always)]
    pub fn peek(&'static self, position: u64) -> Option<Entry> {
        let header = self.header(position).load(Acquire);
        if header as u32 != stamp(position) {
            return None;
        }
        let ring = &self.lines[(position % LINES) as usize..];
        if (header & !(OPEN | IN_STREAM)) >> 32 <= MAX_IN_PLACE_REPLY as u64 {
            return Some(Entry { first: ring.as_ptr(), header, next: position + 1 });
        }
        let count = lines_for(len_in(header)) as usize;
        if header & IN_EITHER_SLOT == 0 {
            let first = ring[..count].as_ptr();
            return Some(Entry { first, header, next: position + count as u64 });
        }
        let lines = &self.payload_slots[usize::from(header & IN_PAYLOAD_SLOT[1] != 0)][..count];
        Some(Entry { first: lines.as_ptr(), header, next: position + 1 })
    }

    /// For the reader of an open record, once.
    #[inline]
    pub fn in_place_reply(&'static self, position: u64) -> InPlaceReply {
        InPlaceReply::new(self.line(position), stamp(position))
    }

    /// Finishes with the cleared record at `position`, and all before it.
    #[inline(always)]
    pub fn consume(&self, position: u64, entry: Entry) {
        if entry.header & IN_EITHER_SLOT != 0 || entry.next ^ position >= LINES / 4 {
            self.reading.released.store(entry.next, Release);
        }
    }

    /// Finishes with all before `next`, or only with all before the first record that is `pinned`.
    pub fn release_before(&self, next: u64, pinned: Option<u64>) {
        self.reading.released.store(pinned.unwrap_or(next), Release);
        self.reading.is_pinned.store(pinned.is_some(), Relaxed);
    }

    /// The writing end, if `ticket` is still good.
    #[inline(always)]
    pub fn writer<'a>(&'static self, ticket: Ticket, flag: &'a Flag) -> Option<LaneWriter<'a>> {
        Some(LaneWriter { lane: self, _in_use: self.writing.lease.enter(ticket, flag)? })
    }
}

/// One use of the writing end of a lane.
pub struct LaneWriter<'a> {
    lane: &'static Lane,
    _in_use: InUse<'a>,
}

/// These are for a [`LaneWriter`] alone. They take the lane, so that a writer stays in registers.
impl Lane {
    /// The position of the next record.
    #[inline]
    fn next(&self) -> u64 {
        self.writing.lease.progress.load(Relaxed)
    }

    /// The next record's place in the ring, if there is room for this many lines. The line after them
    /// must be free too, since [`publish`](Self::publish) may clear its header.
    #[inline]
    fn room_in_ring(&self, lines: u64) -> Option<NonNull<u8>> {
        let next = self.next();
        let end = next + lines;
        // SAFETY: it points into the lane.
        let record = unsafe { NonNull::new_unchecked(body(&self.lines, (next % LINES) as usize)) };
        (end < self.writing.limit.get() || end < self.update_limit()).then_some(record)
    }

    #[inline]
    fn is_free(&self, slot: usize) -> bool {
        self.writing.payload_slots_until[slot].get() + LINES <= self.writing.limit.get()
    }

    /// Room for a record of several lines.
    #[inline(never)]
    fn reserve_lines(&self, len: usize, is_streaming: bool) -> Option<NonNull<u8>> {
        let wants_slot = (PAYLOAD_SLOT_FROM..=PAYLOAD_SLOT_UP_TO).contains(&len) && !is_streaming;
        if wants_slot && let Some(slot) = (0..2).find(|slot| self.is_free(*slot)) {
            self.writing.payload_slot.set(slot + 1);
            return self.room_in_ring(1).and(NonNull::new(body(&self.payload_slots[slot], 0)));
        }
        if len > MAX_RECORD {
            return None;
        }
        self.writing.payload_slot.set(0);
        let until = &self.writing.payload_until;
        until.set(until.get().max(self.next() + lines_for(len) + LINES));
        self.room_in_ring(lines_for(len))
    }

    /// Publishes the first `len` bytes of that.
    #[inline(never)]
    fn commit_lines(&self, len: usize, is_streaming: bool) {
        let Some(slot) = self.writing.payload_slot.get().checked_sub(1) else {
            return self.commit_in_ring(len, lines_for(len), is_streaming);
        };
        let next = self.publish(len, 1, IN_PAYLOAD_SLOT[slot]);
        self.writing.payload_slots_until[slot].set(next);
        // Gets ready for another record like it, while cache misses delay nothing.
        self.update_limit();
        if self.is_free(1 - slot) {
            let lines = &self.payload_slots[1 - slot][..lines_for(len) as usize];
            lines.iter().for_each(|line| prefetch_for_write(line));
        }
    }

    #[inline(always)]
    fn commit_in_ring(&self, len: usize, lines: u64, is_streaming: bool) {
        let is_marked = is_streaming && lines <= LONGEST_IN_STREAM;
        let first = self.publish(len, lines, if is_marked { IN_STREAM } else { 0 }) + AHEAD;
        // Gets ready for another record like it.
        if first + lines <= self.writing.limit.get() {
            (0..lines).for_each(|index| prefetch_for_write(self.line(first + index)));
        }
    }

    /// Returns the position of the next record.
    #[inline(always)]
    fn publish(&self, len: usize, lines: u64, state: u64) -> u64 {
        let position = self.next();
        let next = position + lines;
        if next < self.writing.payload_until.get() {
            self.header(next).store(0, Relaxed);
        }
        let header = state | (len as u64) << 32 | u64::from(stamp(position));
        self.header(position).store(header, Release);
        self.writing.lease.progress.store(next, Relaxed);
        next
    }

    #[inline]
    fn distance_to(&self, watch: &ReplyWatch) -> usize {
        std::ptr::from_ref(watch).expose_provenance().wrapping_sub(std::ptr::from_ref(self).addr())
    }

    fn watch(&self) -> Option<&'static ReplyWatch> {
        let distance = self.writing.watch.get();
        let address = std::ptr::from_ref(self).addr().wrapping_add(distance);
        // SAFETY: a writer made the number from a watch of the same mapping, which is permanent.
        (distance != 0).then(|| unsafe { &*std::ptr::with_exposed_provenance(address) })
    }

    /// Learns how much the reader and the watch have given back. Returns the new limit.
    #[cold]
    #[inline(never)]
    fn update_limit(&self) -> u64 {
        let mut released = self.reading.released.load(Acquire);
        if let Some(watch) = self.watch() {
            let open = self.writing.open.get();
            watch.clear_if_closed();
            if watch.is_on(self.line(open), stamp(open)) {
                released = released.min(open);
            } else {
                self.writing.watch.set(0);
            }
        }
        self.writing.limit.set(released + LINES);
        released + LINES
    }
}

impl LaneWriter<'_> {
    /// Room for up to `len` bytes, if the lane has it. Not to commit is to cancel. A record that
    /// `is_streaming` gains nothing by a payload slot.
    #[inline(always)]
    pub fn reserve(&mut self, len: usize, is_streaming: bool) -> Option<*mut u8> {
        let record = if len <= room_in(1) {
            self.lane.room_in_ring(1)
        } else {
            self.lane.reserve_lines(len, is_streaming)
        };
        record.map(NonNull::as_ptr)
    }

    /// Whether the lane will stay full until a slow handler returns.
    pub fn is_pinned(&self) -> bool {
        self.lane.reading.is_pinned.load(Relaxed)
    }

    /// The watch that, when room was last sought, kept a line that the reader has given back.
    pub fn blocking_watch(&self) -> Option<&'static ReplyWatch> {
        let is_read = || self.lane.writing.open.get() < self.lane.reading.released.load(Relaxed);
        self.lane.watch().filter(|_| is_read())
    }

    /// Publishes the first `len` of the bytes that were `reserved`.
    #[inline(always)]
    pub fn commit(&mut self, len: usize, reserved: usize, is_streaming: bool) {
        if reserved <= room_in(1) {
            self.lane.commit_in_ring(len, 1, is_streaming);
        } else {
            self.lane.commit_lines(len, is_streaming);
        }
    }

    /// Whether a record may be opened under `watch`, which is free. A lane remembers one open
    /// record, and that of an earlier holder may still be watched.
    #[inline(always)]
    pub fn may_open(&mut self, watch: &ReplyWatch) -> bool {
        self.lane.writing.watch.get() == self.lane.distance_to(watch) || {
            self.lane.update_limit();
            self.lane.writing.watch.get() == 0
        }
    }

    /// Publishes a record of one line whose reply may be written over it. The caller is using the
    /// lease on the watch, and has asked [`may_open`](Self::may_open).
    #[inline(always)]
    pub fn commit_open(&mut self, len: usize, watch: &'static ReplyWatch) {
        debug_assert!(len <= MAX_IN_PLACE_REPLY && watch.is_free());
        // Set first, or a rank that the reply wakes could find nothing and sleep again.
        let position = self.lane.next();
        watch.set(self.lane.line(position), stamp(position));
        self.lane.writing.open.set(position);
        self.lane.writing.watch.set(self.lane.distance_to(watch));
        self.lane.publish(len, 1, OPEN);
    }
}

#[cfg(test)]
impl Lane {
    pub fn payload_slot_of(&self, record: *mut u8) -> Option<usize> {
        self.payload_slots.iter().position(|slot| body(slot, 0) == record)
    }

    /// Writes payload that looks like the header that the next lap will have at `position`.
    pub fn forge(&self, position: u64) {
        self.header(position).store(u64::from(stamp(position + LINES)), Relaxed);
    }
}
