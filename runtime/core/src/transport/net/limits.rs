//! The sizes of operations on a stream, and how many of them may wait.

use gasline_conduit::MIN_MESSAGE;
use gasline_pshm::Class;

use super::credit::Bounds;
use super::streams::Streams;
use super::wire::Queue;
use crate::Rank;

/// A longer transfer is copied into a frame only in a burst, where it can share a message.
pub const MAX_PACKED: usize = 8 << 10;

/// The most that is copied even then.
pub const MAX_SHARED: usize = 32 << 10;

/// Unless its source must be free at once, which takes a copy in any case.
pub const MAX_COPIED: usize = 64 << 10;

/// The longest message on any conduit.
const MAX_MESSAGE: usize = 1 << 20;

/// The bytes of transfers that may be queued for a peer, and of data that may be asked of it.
const MAX_QUEUED: usize = 512 << 10;

/// A rank asks for more data only while it awaits less than [`MAX_QUEUED`], and then for no more than
/// that again. So one that is owed this much is not keeping to the protocol.
pub const MAX_OWED: usize = 4 * MAX_QUEUED;

/// The events that may wait for one peer's acknowledgements.
const MAX_UNACKNOWLEDGED: usize = 1 << 16;

/// The bounds of one channel, in bytes. One operation of any size may start while it is under them.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Limits {
    /// For requests and for replies.
    pub credit: [Bounds; 2],
    /// Transfers that are unsent to one peer; and likewise the data asked of it.
    pub queued: usize,
    /// Unsent to all peers. A queue that is empty takes one operation even so, or stalled peers
    /// could use up the room of the others.
    pub all_queued: usize,
    /// One message of the conduit.
    pub message: usize,
}

impl Limits {
    /// The least that works, so that tests reach every limit.
    pub const SMALL: Self =
        Self { credit: [Bounds::SMALL; 2], queued: 256, all_queued: 1024, message: MIN_MESSAGE };

    pub fn new(ranks: usize, channels: usize) -> Self {
        let credit =
            [512 << 10, 2 << 20].map(|most| Bounds::new((64 << 20) / channels, most, ranks));
        Self { credit, queued: MAX_QUEUED, all_queued: (16 << 20) / channels, message: MAX_MESSAGE }
    }
}

/// The room that an operation takes.
#[derive(Clone, Copy)]
pub struct Need {
    pub transfer: bool,
    pub credit: Option<Class>,
}

impl Streams {
    #[inline(always)]
    pub fn has_room(&self, rank: Rank, Need { transfer, credit }: Need) -> bool {
        let Some(peer) = &self.peers[rank as usize] else { return true };
        let queued = |queue: Queue| peer.outbox.queued[queue as usize];
        let fits = |queue| self.pool.queued < self.limits.all_queued || queued(queue) == 0;
        let fits_transfer = || {
            fits(Queue::Transfers)
                && queued(Queue::Transfers).max(peer.awaited_cost) < self.limits.queued
                && peer.unacknowledged.len() < MAX_UNACKNOWLEDGED
                && peer.remainder.is_none()
        };
        let fits_message =
            |class| self.credits[class as usize].may_send(rank) && fits(Queue::Messages);
        (!transfer || fits_transfer()) && credit.is_none_or(fits_message)
    }
}
