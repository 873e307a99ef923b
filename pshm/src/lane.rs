//! A single-producer ring that moves one cache line for a small record, with no locked instruction.
//!
//! Positions count lines and never wrap. The writer fills a record and then stores its header,
//! which holds a stamp of the position and the length. The reader polls that header, writes it only
//! to [answer](crate::answer), and gives lines back a quarter of a ring at a time.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crossbeam_utils::CachePadded;

use crate::answer::{Answer, MAX_ANSWER, OPEN, Watch, len_in};
use crate::line::{Line, Record, body, lines_for, prefetch_for_write};
use crate::sync::AtomicU64;

pub const LINES: u64 = if cfg!(test) { 4 } else { 1024 };

/// The longest record: 16 KiB of payload with its headers.
pub const MAX_RECORD: usize = if cfg!(test) { 100 } else { (16 << 10) + 120 };

/// A record that reaches the end of the ring runs on into these, so that it is contiguous.
const SPARE_LINES: u64 = lines_for(MAX_RECORD) - 1;

/// Valid when all zero.
#[repr(C)]
#[cfg_attr(test, derive(Default))]
pub struct Lane {
    released: CachePadded<AtomicU64>,
    lines: [Line; (LINES + SPARE_LINES) as usize],
}

/// Never zero, so that a cleared header is never taken for a record.
#[inline(always)]
fn stamp(position: u64) -> u32 {
    position as u32 | 1 << 31
}

impl Lane {
    #[inline(always)]
    fn line(&self, position: u64) -> &Line {
        &self.lines[(position % LINES) as usize]
    }

    #[inline(always)]
    fn header(&self, position: u64) -> &AtomicU64 {
        &self.line(position).header
    }

    /// The record at `position`, if it has been written, and whether it is open to an answer.
    #[inline(always)]
    pub fn peek(&self, position: u64) -> Option<(Record, bool)> {
        let header = self.header(position).load(Acquire);
        let bytes = body(&self.lines, (position % LINES) as usize);
        (header as u32 == stamp(position))
            .then(|| (Record { bytes, len: len_in(header) }, header & OPEN != 0))
    }

    /// For the reader of an open record, once.
    #[inline(always)]
    pub fn answer(&'static self, position: u64) -> Answer {
        Answer::new(self.line(position), stamp(position))
    }

    /// Finishes with the record of `len` bytes at `position`, and returns the next position.
    #[inline(always)]
    pub fn consume(&self, position: u64, len: usize) -> u64 {
        let next = position + lines_for(len);
        if next ^ position >= LINES / 4 {
            self.released.store(next, Release);
        }
        next
    }
}

/// The writing end of a lane. There is one for each lane in the whole neighbourhood.
pub struct LaneWriter {
    lane: &'static Lane,
    next: u64,
    /// The first position that the reader is not known to have released.
    limit: u64,
    /// Headers before this position may hold old payload, which could look like a stamp.
    payload_until: u64,
    /// The last open record, and the watch that was set on it.
    open: Option<(u64, &'static Watch)>,
}

impl LaneWriter {
    pub fn new(lane: &'static Lane) -> Self {
        Self { lane, next: 0, limit: LINES, payload_until: 0, open: None }
    }

    /// Room for up to `len` bytes, at most [`MAX_RECORD`]. Not to commit is to cancel.
    #[inline(always)]
    pub fn reserve(&mut self, len: usize) -> Option<*mut u8> {
        let lines = lines_for(len);
        let end = self.next + lines;
        // The line after the record must be ours too, since `commit` may clear its header.
        if end >= self.limit {
            self.limit = self.released() + LINES;
            if end >= self.limit {
                return None;
            }
        }
        if lines > 1 {
            self.payload_until = self.payload_until.max(end + LINES);
        }
        Some(body(&self.lane.lines, (self.next % LINES) as usize))
    }

    /// The first position that the reader or a watch still needs.
    #[inline(never)]
    fn released(&mut self) -> u64 {
        let released = self.lane.released.load(Acquire);
        self.open = self.open.filter(|&(position, watch)| {
            watch.clear_if_closed();
            watch.is_on(self.lane.line(position), stamp(position))
        });
        self.open.map_or(released, |(position, _)| released.min(position))
    }

    /// Publishes the first `len` bytes of what was reserved.
    #[inline(always)]
    pub fn commit(&mut self, len: usize) {
        self.publish(len, 0);
        // The reader will poll the next line, but the one after can be won ahead of need.
        if self.next + 1 < self.limit {
            prefetch_for_write(self.lane.line(self.next + 1));
        }
    }

    /// The same for a record of one line that may be answered there. The watch is the caller's own,
    /// the only one that it uses, and free.
    #[inline(always)]
    pub fn commit_open(&mut self, len: usize, watch: &'static Watch) {
        debug_assert!(len <= MAX_ANSWER && watch.is_free());
        // Set first, or a rank that the answer wakes could find nothing and sleep again.
        watch.set(self.lane.line(self.next), stamp(self.next));
        self.open = Some((self.next, watch));
        self.publish(len, OPEN);
    }

    #[inline(always)]
    fn publish(&mut self, len: usize, state: u64) {
        let position = self.next;
        self.next += lines_for(len);
        if self.next < self.payload_until {
            self.lane.header(self.next).store(0, Relaxed);
        }
        let header = state | (len as u64) << 32 | u64::from(stamp(position));
        self.lane.header(position).store(header, Release);
    }
}

#[cfg(test)]
impl Lane {
    /// Writes payload that looks like the header that the next lap will have at `position`.
    pub fn forge(&self, position: u64) {
        self.header(position).store(u64::from(stamp(position + LINES)), Relaxed);
    }
}
