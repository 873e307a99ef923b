//! A single-producer ring that moves one cache line for a small record, with no locked instruction.
//!
//! Positions count lines and never wrap. The writer fills a record and then stores its header,
//! which holds a stamp of the position and the length. The reader polls that header, clears it or
//! [answers](crate::answer) in it, and gives lines back a quarter of a ring at a time.
//!
//! A large record goes in one of two bays if one is free, and only its header in the ring. Requests
//! that wait for their replies then reuse memory that is still in the nearest cache.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crossbeam_utils::CachePadded;

use crate::answer::{Answer, MAX_ANSWER, OPEN, Watch, len_in};
use crate::line::{Line, Record, body, lines_for, prefetch, prefetch_for_write};
use crate::sync::AtomicU64;

pub const LINES: u64 = if cfg!(test) { 4 } else { 1024 };

/// The longest record: 16 KiB of payload with its headers.
pub const MAX_RECORD: usize = if cfg!(test) { 100 } else { (16 << 10) + 120 };

/// A record that reaches the end of the ring runs on into these, so that it is contiguous.
const SPARE_LINES: u64 = lines_for(MAX_RECORD) - 1;

/// The lengths that go in a bay: up to a page of payload, for which a mailbox has room.
const BAY_FROM: usize = if cfg!(test) { 70 } else { 1 << 10 };
const BAY_UP_TO: usize = if cfg!(test) { 90 } else { (4 << 10) + 120 };

/// How many lines ahead of need the writer fetches.
const AHEAD: u64 = 8;

/// The lines by which a reader should trail a stream, and how long it waits if it does not: a
/// microsecond or two.
const DISTANCE: u64 = 64;
const PAUSES: u32 = 96;

/// In a header, above the length: the record is in the first or the second bay.
const IN_BAY: [u64; 2] = [1 << 60, 1 << 59];
const IN_EITHER_BAY: u64 = IN_BAY[0] | IN_BAY[1];

/// Valid when all zero.
#[repr(C)]
#[cfg_attr(test, derive(Default))]
pub struct Lane {
    released: CachePadded<AtomicU64>,
    lines: [Line; (LINES + SPARE_LINES) as usize],
    bays: [[Line; lines_for(BAY_UP_TO) as usize]; 2],
}

/// A record that has been written, as its header describes it.
#[derive(Clone, Copy)]
pub struct Entry<'a> {
    lines: &'a [Line],
    header: u64,
    next: u64,
}

impl Entry<'_> {
    #[inline(always)]
    pub fn record(self) -> Record {
        Record { bytes: body(self.lines, 0), len: len_in(self.header) }
    }

    /// Whether it may be answered in its line.
    #[inline(always)]
    pub fn is_open(self) -> bool {
        self.header & OPEN != 0
    }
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

    /// Whether the record at `position` has been written.
    #[inline(always)]
    pub fn has(&self, position: u64) -> bool {
        self.header(position).load(Acquire) as u32 == stamp(position)
    }

    /// The record at `position`, if it has been written.
    #[inline(always)]
    pub fn peek(&self, position: u64) -> Option<Entry<'_>> {
        let header = self.header(position).load(Acquire);
        if header as u32 != stamp(position) {
            return None;
        }
        let count = lines_for(len_in(header)) as usize;
        if header & IN_EITHER_BAY == 0 {
            let lines = &self.lines[(position % LINES) as usize..][..count];
            return Some(Entry { lines, header, next: position + count as u64 });
        }
        let lines = &self.bays[usize::from(header & IN_BAY[1] != 0)][..count];
        lines.iter().for_each(|line| prefetch(line));
        Some(Entry { lines, header, next: position + 1 })
    }

    /// For the reader of an open record, once.
    #[inline(always)]
    pub fn answer(&'static self, position: u64) -> Answer {
        Answer::new(self.line(position), stamp(position))
    }

    /// Finishes with the record at `position`, and returns the next position.
    #[inline(always)]
    pub fn consume(&self, position: u64, entry: Entry<'_>) -> u64 {
        // A store takes each line out of the writer's cache. The writer can then fetch many ahead
        // of need, whereas lines that it still shares it must win back one at a time.
        if !entry.is_open() {
            entry.lines.iter().for_each(|line| line.header.store(0, Relaxed));
        }
        if entry.header & IN_EITHER_BAY != 0 || entry.next ^ position >= LINES / 4 {
            self.released.store(entry.next, Release);
        }
        entry.next
    }

    /// For a reader that has reached `position` in a stream of one-line records. Close behind the
    /// writer it would keep taking lines that are about to be written, so it drops back.
    #[inline(never)]
    pub fn keep_distance(&self, position: u64) {
        if !self.has(position + DISTANCE) {
            (0..PAUSES).for_each(|_| std::hint::spin_loop());
        }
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
    /// For each bay, the position after the last record that it held.
    bays_until: [u64; 2],
    /// The bay that is reserved, if one is.
    bay: Option<u8>,
}

impl LaneWriter {
    pub fn new(lane: &'static Lane) -> Self {
        Self {
            lane,
            next: 0,
            limit: LINES,
            payload_until: 0,
            open: None,
            bays_until: [0; 2],
            bay: None,
        }
    }

    /// Room for up to `len` bytes, at most [`MAX_RECORD`]. Not to commit is to cancel.
    #[inline(always)]
    pub fn reserve(&mut self, len: usize) -> Option<*mut u8> {
        let is_free = |bay: &u8| self.is_free(usize::from(*bay));
        self.bay = if (BAY_FROM..=BAY_UP_TO).contains(&len) { (0..2).find(is_free) } else { None };
        let lines = if self.bay.is_some() { 1 } else { lines_for(len) };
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
        Some(match self.bay {
            Some(bay) => body(&self.lane.bays[usize::from(bay)], 0),
            None => body(&self.lane.lines, (self.next % LINES) as usize),
        })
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
        if let Some(bay) = self.bay {
            return self.commit_bay(bay.into(), len);
        }
        self.publish(len, lines_for(len), 0);
        if self.next + AHEAD < self.limit {
            prefetch_for_write(self.lane.line(self.next + AHEAD));
        }
    }

    fn commit_bay(&mut self, bay: usize, len: usize) {
        self.publish(len, 1, IN_BAY[bay]);
        self.bays_until[bay] = self.next;
        // Get ready for another such record now, while cache misses delay nothing.
        self.limit = self.released() + LINES;
        if self.is_free(1 - bay) {
            let lines = &self.lane.bays[1 - bay][..lines_for(len) as usize];
            lines.iter().for_each(|line| prefetch_for_write(line));
        }
    }

    #[inline(always)]
    fn is_free(&self, bay: usize) -> bool {
        self.bays_until[bay] + LINES <= self.limit
    }

    /// The same for a record of one line that may be answered there. The watch is the caller's own,
    /// the only one that it uses, and free.
    #[inline(always)]
    pub fn commit_open(&mut self, len: usize, watch: &'static Watch) {
        debug_assert!(len <= MAX_ANSWER && watch.is_free());
        // Set first, or a rank that the answer wakes could find nothing and sleep again.
        watch.set(self.lane.line(self.next), stamp(self.next));
        self.open = Some((self.next, watch));
        self.publish(len, 1, OPEN);
    }

    #[inline(always)]
    fn publish(&mut self, len: usize, lines: u64, state: u64) {
        let position = self.next;
        self.next += lines;
        if self.next < self.payload_until {
            self.lane.header(self.next).store(0, Relaxed);
        }
        let header = state | (len as u64) << 32 | u64::from(stamp(position));
        self.lane.header(position).store(header, Release);
    }
}

#[cfg(test)]
impl Lane {
    pub fn bay_of(&self, record: *mut u8) -> Option<usize> {
        self.bays.iter().position(|bay| body(bay, 0) == record)
    }

    /// Writes payload that looks like the header that the next lap will have at `position`.
    pub fn forge(&self, position: u64) {
        self.header(position).store(u64::from(stamp(position + LINES)), Relaxed);
    }
}
