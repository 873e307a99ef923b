//! The layout of one rank's shared memory, and the reading of it.

use std::mem::MaybeUninit;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use crossbeam_utils::CachePadded;

use crate::answer::{Answer, MAX_ANSWER, Watch};
use crate::board::Board;
use crate::doorbell::Armed;
use crate::inbox::Inbox;
use crate::lane::{Lane, LaneWriter};
use crate::line::{Record, prefetch_for_write};

pub use crate::inbox::MAX_RECORD;

const LANES: usize = 8;

/// The records taken from one ring before the next gets its turn.
const BATCH: u64 = 64;

/// The shared memory that one rank's queues take, if all of it is used.
pub const MAILBOX_BYTES: usize = size_of::<Mailbox>();
const _: () = assert!(MAILBOX_BYTES <= 4 << 20);

/// Kinds of traffic that share no ring, so that none can block another.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Class {
    /// A client's requests.
    Request,
    /// A client's replies.
    Reply,
    /// The runtime's own messages.
    System,
}

impl Class {
    /// Every class, in the order of the discriminants.
    pub const ALL: [Self; 3] = [Self::Request, Self::Reply, Self::System];
}

/// Valid when all zero.
#[repr(C)]
pub struct Mailbox {
    pub armed: CachePadded<Armed>,
    /// The processor on which the owner last gave way to another rank.
    pub processor: CachePadded<AtomicU32>,
    /// Only the first rank's is used.
    pub board: Board,
    /// A bit for each neighbour that the owner has asked to send no requests.
    paused: CachePadded<[AtomicU64; 64]>,
    lanes_claimed: CachePadded<[AtomicU32; 3]>,
    queues: [Queue; 3],
}

#[repr(C)]
struct Queue {
    inbox: Inbox,
    lanes: [Lane; LANES],
}

impl Mailbox {
    /// The word and bit that say whether `neighbour` is paused. Past 4,096 ranks, some share one.
    #[inline(always)]
    pub fn paused(&self, neighbour: usize) -> (&AtomicU64, u64) {
        (&self.paused[neighbour / 64 % 64], 1 << (neighbour % 64))
    }

    #[inline(always)]
    pub fn inbox(&self, class: Class) -> &Inbox {
        &self.queues[class as usize].inbox
    }

    #[inline(always)]
    fn lanes(&self, class: Class) -> &[Lane] {
        let claimed = self.lanes_claimed[class as usize].load(Relaxed) as usize;
        &self.queues[class as usize].lanes[..claimed.min(LANES)]
    }

    /// Takes a lane for good, if one is left.
    pub fn claim_lane(&'static self, class: Class) -> Option<LaneWriter> {
        let next = |claimed| (claimed < LANES as u32).then_some(claimed + 1);
        let index = self.lanes_claimed[class as usize].fetch_update(Relaxed, Relaxed, next).ok()?;
        Some(LaneWriter::new(&self.queues[class as usize].lanes[index as usize]))
    }
}

/// The owner's private state for one class. Only the holder of `busy` writes the other fields.
#[derive(Default)]
pub struct Reader {
    busy: AtomicBool,
    inbox: AtomicU64,
    lanes: [AtomicU64; LANES],
    records: AtomicU64,
    bytes: AtomicU64,
}

impl Reader {
    #[inline(always)]
    pub fn has_records(&self, mailbox: &Mailbox, class: Class) -> bool {
        // Every ring is looked at, so that the cache misses of several arrivals overlap.
        let in_inbox = mailbox.inbox(class).peek(self.inbox.load(Relaxed)).is_some();
        let lanes = mailbox.lanes(class).iter().zip(&self.lanes);
        lanes.fold(in_inbox, |any, (lane, next)| any | lane.has(next.load(Relaxed)))
    }

    pub fn is_busy(&self) -> bool {
        self.busy.load(Acquire)
    }

    /// Runs `look` while no thread is receiving, unless one is.
    pub fn while_idle<T>(&self, look: impl FnOnce() -> T) -> Option<T> {
        (!self.busy.swap(true, Acquire)).then(|| {
            let seen = look();
            self.busy.store(false, Release);
            seen
        })
    }

    pub fn totals(&self) -> (u64, u64) {
        (self.records.load(Relaxed), self.bytes.load(Relaxed))
    }

    #[inline(always)]
    pub fn receive(
        &self,
        mailbox: &'static Mailbox,
        (class, watches): (Class, &[Watch]),
        mut take: impl FnMut(Record, Option<Answer>) -> bool,
    ) -> bool {
        if self.busy.swap(true, Acquire) {
            return false;
        }
        let before = self.records.load(Relaxed);
        for watch in watches {
            if let Some(record) = watch.answer() {
                // Another request will likely follow, in the next line: win it during the handler.
                prefetch_for_write(record.bytes.wrapping_add(MAX_ANSWER).cast());
                take(record, None);
                watch.clear();
                self.count(record);
            }
        }
        for (lane, next) in mailbox.lanes(class).iter().zip(&self.lanes) {
            let start = next.load(Relaxed);
            let taken = self.drain(next, |position| {
                let entry = lane.peek(position)?;
                let (record, is_open) = (entry.record(), entry.is_open());
                let mut copy = MaybeUninit::<[u128; 4]>::uninit();
                let mut given = record;
                // The handler may still read its request after it has replied.
                if is_open && class == Class::Request {
                    given.bytes = copy.as_mut_ptr().cast::<u8>().wrapping_add(8);
                    // SAFETY: both are the body of a line, and the lane's is ours until the answer.
                    unsafe { given.bytes.copy_from_nonoverlapping(record.bytes, MAX_ANSWER) };
                }
                let go_on = take(given, is_open.then(|| lane.answer(position)));
                Some((record, lane.consume(position, entry), go_on))
            });
            if taken == BATCH && next.load(Relaxed) == start + BATCH {
                lane.keep_distance(start + BATCH);
            }
        }
        let inbox = mailbox.inbox(class);
        self.drain(&self.inbox, |position| {
            let record = inbox.peek(position)?;
            let go_on = take(record, None);
            Some((record, inbox.consume(position, record.len), go_on))
        });
        let took = self.records.load(Relaxed) != before;
        self.busy.store(false, Release);
        took
    }

    /// `step` handles the record at a position, and gives it with the next and whether to go on.
    /// Returns how many there were.
    #[inline(always)]
    fn drain(
        &self,
        next: &AtomicU64,
        mut step: impl FnMut(u64) -> Option<(Record, u64, bool)>,
    ) -> u64 {
        for taken in 0..BATCH {
            let Some((record, position, go_on)) = step(next.load(Relaxed)) else { return taken };
            next.store(position, Relaxed);
            self.count(record);
            if !go_on {
                return taken + 1;
            }
        }
        BATCH
    }

    #[inline(always)]
    fn count(&self, record: Record) {
        self.records.store(self.records.load(Relaxed) + 1, Relaxed);
        self.bytes.store(self.bytes.load(Relaxed) + record.len as u64, Relaxed);
    }
}
