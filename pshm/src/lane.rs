//! A single-producer ring that moves one cache line for a small record, with no locked instruction.
//!
//! Positions count lines and never wrap. The writer fills a record and then stores its header,
//! which holds a stamp of the position and the length. The reader polls that header, never writes
//! it, and gives lines back a quarter of a ring at a time.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crossbeam_utils::CachePadded;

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
    fn header(&self, position: u64) -> &AtomicU64 {
        &self.lines[(position % LINES) as usize].header
    }

    /// The record at `position`, if it has been written.
    #[inline(always)]
    pub fn peek(&self, position: u64) -> Option<Record> {
        let header = self.header(position).load(Acquire);
        (header as u32 == stamp(position)).then(|| Record {
            bytes: body(&self.lines, (position % LINES) as usize),
            len: (header >> 32) as usize,
        })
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
}

impl LaneWriter {
    pub fn new(lane: &'static Lane) -> Self {
        Self { lane, next: 0, limit: LINES, payload_until: 0 }
    }

    /// Room for up to `len` bytes, at most [`MAX_RECORD`]. Not to commit is to cancel.
    #[inline(always)]
    pub fn reserve(&mut self, len: usize) -> Option<*mut u8> {
        let lines = lines_for(len);
        let end = self.next + lines;
        // The line after the record must be ours too, since `commit` may clear its header.
        if end >= self.limit {
            self.limit = self.lane.released.load(Acquire) + LINES;
            if end >= self.limit {
                return None;
            }
        }
        if lines > 1 {
            self.payload_until = self.payload_until.max(end + LINES);
        }
        Some(body(&self.lane.lines, (self.next % LINES) as usize))
    }

    /// Publishes the first `len` bytes of what was reserved.
    #[inline(always)]
    pub fn commit(&mut self, len: usize) {
        let position = self.next;
        self.next += lines_for(len);
        if self.next < self.payload_until {
            self.lane.header(self.next).store(0, Relaxed);
        }
        self.lane.header(position).store((len as u64) << 32 | u64::from(stamp(position)), Release);
        // The reader will poll the next line, but the one after can be won ahead of need.
        if self.next + 1 < self.limit {
            prefetch_for_write(self.lane.header(self.next + 1));
        }
    }
}

#[cfg(test)]
impl Lane {
    /// Writes payload that looks like the header that the next lap will have at `position`.
    pub fn forge(&self, position: u64) {
        self.header(position).store(u64::from(stamp(position + LINES)), Relaxed);
    }
}
