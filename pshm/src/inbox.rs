//! A multi-producer ring, which delivers records in the order in which they were claimed.
//!
//! Headers have an array of their own: a writer cannot clear the line after its record, as in a
//! lane, because another writer may have claimed it.
//!
//! The reader polls only the next header, since each look at `claimed` would cost a writer a cache miss.
//! So that it still notices a writer that has stalled, whoever may be held up by one says so in `wanted`.
//!
//! A claim cannot be undone. So the lines of one that its writer leaves unused are published as
//! *padding*, a record that the reader passes over.
//!
//! | Field | Touched by |
//! |---|---|
//! | `claimed` | any writer, and a reader that skips a pinned record, by compare-and-swap |
//! | `last_published` | any writer |
//! | `wanted` | any thread, atomically; the reader polls it |
//! | `is_lent` | any writer, by a swap, and then the one that set it |
//! | `released` | the [reader](crate::reader) with the turn or the lock; writers only read it |
//! | a record's lines | the writer until it stores the header, then the reader until it releases |

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::line::{LINE, Line, Record, body, lines_for, room_in};
use crate::padded::CachePadded;
use crate::sync::{AtomicBool, AtomicU64};

pub const LINES: u64 = if cfg!(test) { 4 } else { (512 << 10) / LINE as u64 };

/// The longest record: 64 KiB of payload with its headers.
pub const MAX_RECORD: usize = if cfg!(test) { 100 } else { (64 << 10) + 248 };

const SPARE_LINES: u64 = lines_for(MAX_RECORD) - 1;

/// A header holds the length, then this bit, and then a stamp of the position.
const PADDING: u64 = 1 << 17;
const STAMP_SHIFT: u32 = 18;
const _: () = assert!(room_in(lines_for(MAX_RECORD)) < PADDING as usize);

/// Valid when all zero.
#[repr(C)]
#[cfg_attr(test, derive(Default))]
pub struct Inbox {
    writing: CachePadded<Writing>,
    /// The reader is to get this far even if it must pass a claim that is unwritten.
    wanted: CachePadded<AtomicU64>,
    /// Writers may claim up to a whole ring past this.
    released: CachePadded<AtomicU64>,
    headers: [AtomicU64; LINES as usize],
    lines: [Line; (LINES + SPARE_LINES) as usize],
}

/// What the writers share.
#[cfg_attr(test, derive(Default))]
struct Writing {
    claimed: AtomicU64,
    /// The end of some record that has been published, and nearly always of the latest.
    last_published: AtomicU64,
    /// Whether a writer holds a claim that it may keep for long.
    is_lent: AtomicBool,
}

/// Room in an inbox, at which its reader waits briefly. Dropping it sends nothing.
pub struct Claim<'a> {
    inbox: &'a Inbox,
    position: u64,
    lines: u32,
    is_lent: bool,
}

impl Claim<'_> {
    /// Where the record goes.
    #[inline]
    pub fn record(&self) -> *mut u8 {
        body(&self.inbox.lines, (self.position % LINES) as usize)
    }

    /// Publishes the first `len` bytes.
    pub fn commit(mut self, len: usize) {
        self.inbox.publish(self.position, len as u64);
        self.position += lines_for(len);
        self.lines -= lines_for(len) as u32;
    }
}

impl Drop for Claim<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.lines > 0 {
            self.inbox.publish(self.position, PADDING | room_in(self.lines.into()) as u64);
        }
        if self.is_lent {
            self.inbox.writing.is_lent.store(false, Relaxed);
        }
    }
}

#[inline]
fn stamp(position: u64) -> u64 {
    (position + 1) << STAMP_SHIFT
}

impl Inbox {
    /// Claims `len` bytes, at most [`MAX_RECORD`], for a writer that fills them at once.
    #[inline]
    pub fn claim(&self, len: usize) -> Option<Claim<'_>> {
        assert!(len <= MAX_RECORD, "a record is longer than the inbox takes");
        let limit = self.released.load(Acquire) + LINES;
        let lines = lines_for(len);
        let advance = |position| Some(position + lines).filter(|end| *end <= limit);
        let claimed = self.writing.claimed.fetch_update(Relaxed, Relaxed, advance);
        let position = claimed.inspect_err(|end| self.want(*end)).ok()?;
        Some(Claim { inbox: self, position, lines: lines as u32, is_lent: false })
    }

    /// The same for a writer that may take any time. There is only one such claim at once, so that the
    /// other writers always have room to pass it.
    pub fn lend(&self, len: usize) -> Option<Claim<'_>> {
        if self.writing.is_lent.swap(true, Relaxed) {
            return None;
        }
        let Some(mut claim) = self.claim(len) else {
            self.writing.is_lent.store(false, Relaxed);
            return None;
        };
        claim.is_lent = true;
        Some(claim)
    }

    /// Whether a claim of `len` bytes would succeed now.
    pub fn has_room(&self, len: usize) -> bool {
        let claimed = self.claimed();
        let has_room = claimed + lines_for(len) <= self.released.load(Relaxed) + LINES;
        if !has_room {
            self.want(claimed);
        }
        has_room
    }

    /// Asks the reader to reach `end`, which has been claimed, whatever writers stall before it.
    #[inline]
    pub fn want(&self, end: u64) {
        if self.wanted() < end {
            self.wanted.fetch_max(end, Relaxed);
        }
    }

    /// The furthest that the reader has been asked to reach.
    #[inline]
    pub fn wanted(&self) -> u64 {
        self.wanted.load(Relaxed)
    }

    #[inline]
    fn header(&self, position: u64) -> &AtomicU64 {
        &self.headers[(position % LINES) as usize]
    }

    #[inline]
    fn publish(&self, position: u64, contents: u64) {
        let end = position + lines_for((contents % PADDING) as usize);
        // Of the records that follow an unwritten claim, at least the first takes this branch.
        if self.writing.last_published.load(Acquire) != position {
            self.want(end);
        }
        self.header(position).store(stamp(position) | contents, Release);
        self.writing.last_published.store(end, Release);
    }

    /// The record at `position`, if it has been written.
    #[inline]
    pub fn peek(&self, position: u64) -> Option<Record> {
        let contents = self.header(position).load(Acquire) ^ stamp(position);
        let bytes = body(&self.lines, (position % LINES) as usize);
        let len = (contents % PADDING) as usize;
        (contents >> STAMP_SHIFT == 0).then_some(Record { bytes, len })
    }

    /// Whether the record that [`peek`](Self::peek) has found at `position` is only padding.
    #[inline]
    pub fn is_padding(&self, position: u64) -> bool {
        self.header(position).load(Relaxed) & PADDING != 0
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
    #[inline]
    pub fn claimed(&self) -> u64 {
        self.writing.claimed.load(Relaxed)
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
            && self.writing.claimed.compare_exchange(next, widest, Relaxed, Relaxed).is_ok()
        {
            skip_to(widest);
            next = widest;
        }
        self.released.store(next + room(next) - LINES, Release);
        next
    }
}

#[cfg(test)]
impl Claim<'_> {
    pub fn position(&self) -> u64 {
        self.position
    }
}
