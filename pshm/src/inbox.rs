//! A multi-producer ring, which delivers records in the order in which they were claimed.
//!
//! Headers have an array of their own: a writer cannot clear the line after its record, as in a
//! lane, because another writer may have claimed it.
//!
//! | Field | Touched by |
//! |---|---|
//! | `claimed` | any writer, and a reader that skips a pinned record, by compare-and-swap |
//! | `released` | the [reader](crate::reader) with the turn or the lock; writers only read it |
//! | a record's lines | the writer until it stores the header, then the reader until it releases |

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crossbeam_utils::CachePadded;

use crate::line::{Line, Record, body, lines_for};
use crate::sync::AtomicU64;

pub const LINES: u64 = if cfg!(test) { 4 } else { 8192 };

/// The longest record: 64 KiB of payload with its headers.
pub const MAX_RECORD: usize = if cfg!(test) { 100 } else { (64 << 10) + 248 };

const SPARE_LINES: u64 = lines_for(MAX_RECORD) - 1;
const LEN_BITS: u32 = 17;
const _: () = assert!(MAX_RECORD < 1 << LEN_BITS);

/// Valid when all zero.
#[repr(C)]
#[cfg_attr(test, derive(Default))]
pub struct Inbox {
    claimed: CachePadded<AtomicU64>,
    /// Writers may claim up to a whole ring past this.
    released: CachePadded<AtomicU64>,
    headers: [AtomicU64; LINES as usize],
    lines: [Line; (LINES + SPARE_LINES) as usize],
}

#[inline(always)]
fn stamp(position: u64) -> u64 {
    (position + 1) << LEN_BITS
}

impl Inbox {
    /// Claims `len` bytes, at most [`MAX_RECORD`]. The reader waits there briefly for the commit.
    pub fn reserve(&self, len: usize) -> Option<(u64, *mut u8)> {
        let limit = self.released.load(Acquire) + LINES;
        let advance = |position| Some(position + lines_for(len)).filter(|end| *end <= limit);
        let position = self.claimed.fetch_update(Relaxed, Relaxed, advance).ok()?;
        Some((position, body(&self.lines, (position % LINES) as usize)))
    }

    /// Whether a claim of `len` bytes would succeed now.
    pub fn has_room(&self, len: usize) -> bool {
        self.claimed.load(Relaxed) + lines_for(len) <= self.released.load(Relaxed) + LINES
    }

    /// Publishes a claim, whole.
    pub fn commit(&self, position: u64, len: usize) {
        self.headers[(position % LINES) as usize].store(stamp(position) | len as u64, Release);
    }

    /// The record at `position`, if it has been written.
    #[inline(always)]
    pub fn peek(&self, position: u64) -> Option<Record> {
        let index = (position % LINES) as usize;
        let len = self.headers[index].load(Acquire) ^ stamp(position);
        (len < 1 << LEN_BITS).then(|| Record { bytes: body(&self.lines, index), len: len as usize })
    }

    /// Finishes with the record of `len` bytes at `position`, and returns the next position.
    pub fn consume(&self, position: u64, len: usize) -> u64 {
        let next = position + lines_for(len);
        if next ^ position >= LINES / 4 {
            self.released.store(next, Release);
        }
        next
    }

    /// The position after the last claim.
    #[inline(always)]
    pub fn claimed(&self) -> u64 {
        self.claimed.load(Relaxed)
    }

    /// Finishes with all before `next` but the `pinned` records, whose lines the writers may not
    /// reach in any later lap. If one is in their way and the inbox is empty, the writers and the
    /// reader (by `skip_to`) move on to the widest gap. Returns the reader's next position.
    pub fn release_around(
        &self,
        mut next: u64,
        pinned: impl Iterator<Item = Range<u64>> + Clone,
        skip_to: impl FnOnce(u64),
    ) -> u64 {
        let ahead = |from: u64, to: u64| to.wrapping_sub(from) % LINES;
        let room = |at| pinned.clone().map(|lines| ahead(at, lines.start)).min().unwrap_or(LINES);
        let gaps = pinned.clone().map(|lines| next + ahead(next, lines.end));
        if room(next) < lines_for(MAX_RECORD)
            && let Some(widest) = gaps.max_by_key(|gap| room(*gap))
            && room(widest) > room(next)
            && self.claimed.compare_exchange(next, widest, Relaxed, Relaxed).is_ok()
        {
            skip_to(widest);
            next = widest;
        }
        self.released.store(next + room(next) - LINES, Release);
        next
    }
}
