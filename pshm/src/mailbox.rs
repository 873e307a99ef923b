//! The layout of one rank's shared memory.
//!
//! | Field | Written by | Read by |
//! |---|---|---|
//! | `armed` | the owner to set it, and the sender that wakes it to clear it | senders |
//! | its sentinel | the owner to set it, and any sender to clear it | senders, and the owner while it rests |
//! | `processor`, `paused` | the owner | neighbours |
//! | `registry`, `lanes_used`, `lanes_granted` | any sender, atomically | any thread |
//! | `flags` | each of the owner's senders, its own pair | contenders for a [lease](crate::lease) |
//!
//! The watches and the rings have their rules in their own modules.

use std::cell::UnsafeCell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use crate::barrier::Barriers;
use crate::doorbell::Armed;
use crate::in_place::ReplyWatch;
use crate::inbox::Inbox;
use crate::lane::Lane;
use crate::lease::{Flag, MAX_LEASES, Registry};
use crate::padded::CachePadded;

pub use crate::inbox::MAX_RECORD;

pub const LANES: usize = if cfg!(test) { 1 } else { MAX_LEASES };

/// The number of a rank's threads at a time whose requests can get their replies in place.
const WATCHES: usize = 4;

/// A rank has two flags for each sender. The first 128 senders share no cache line.
const FLAG_ROWS: usize = 128;
const FLAGS_IN_ROW: usize = 16;
pub const FLAGS: usize = FLAG_ROWS * FLAGS_IN_ROW;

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
    /// The processor on which the owner last yielded.
    pub processor: CachePadded<AtomicU32>,
    /// Only the first rank's is used.
    pub registry: CachePadded<Registry>,
    /// A bit for each neighbour that the owner has asked to send no requests.
    paused: CachePadded<[AtomicU64; 64]>,
    pub watches: [ReplyWatch; WATCHES],
    flags: [CachePadded<[Flag; FLAGS_IN_ROW]>; FLAG_ROWS],
    queues: [Queue; 3],
}

/// The room in which a rank can leave copies of its private memory for neighbours to read.
pub const STAGING_BYTES: usize = 3 << 20;

/// What a rank shares for collectives. Valid when all zero.
#[repr(C, align(4096))]
pub struct Workspace {
    pub staging: UnsafeCell<[u8; STAGING_BYTES]>,
    pub barriers: Barriers,
}
const _: () = assert!(size_of::<Workspace>() <= 4 << 20);

// SAFETY: the staging area is reached only by raw pointers.
unsafe impl Sync for Workspace {}

/// The rings of one class.
#[repr(C)]
#[cfg_attr(test, derive(Default))]
pub struct Queue {
    /// How many of the lanes have ever had a sender. Only those are polled.
    pub lanes_used: AtomicU32,
    /// How many times a lane has gone to a sender.
    pub lanes_granted: AtomicU64,
    pub inbox: Inbox,
    pub lanes: [Lane; LANES],
}

impl Queue {
    #[inline]
    pub fn lanes_in_use(&self) -> &[Lane] {
        &self.lanes[..(self.lanes_used.load(Relaxed) as usize).min(LANES)]
    }
}

/// Where a mailbox says whether one neighbour is paused. Past 4,096 ranks, some share a bit.
#[derive(Clone, Copy)]
pub struct PauseBit {
    word: usize,
    mask: u64,
}

impl PauseBit {
    pub fn of(neighbour: usize) -> Self {
        Self { word: neighbour / 64, mask: 1 << (neighbour % 64) }
    }
}

impl Mailbox {
    pub fn set_paused(&self, PauseBit { word, mask }: PauseBit, is_paused: bool) {
        let word = &self.paused[word % self.paused.len()];
        if is_paused {
            word.fetch_or(mask, Relaxed);
        } else {
            word.fetch_and(!mask, Relaxed);
        }
    }

    #[inline]
    pub fn has_paused(&self, PauseBit { word, mask }: PauseBit) -> bool {
        self.paused[word % self.paused.len()].load(Relaxed) & mask != 0
    }

    #[inline]
    pub fn queue(&self, class: Class) -> &Queue {
        &self.queues[class as usize]
    }

    /// One of the [`FLAGS`]. An even one shares its cache line with the next.
    pub fn flag(&self, index: usize) -> &Flag {
        let sender = index / 2;
        &self.flags[sender % FLAG_ROWS][sender / FLAG_ROWS * 2 + index % 2]
    }
}
