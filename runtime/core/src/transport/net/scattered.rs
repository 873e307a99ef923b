//! Transfers of many small pieces, as one operation for each message.
//!
//! An operation describes some of the remote pieces, as a [`list`](super::list) or a
//! [`block`](super::block). Their data travels end to end: after the description in a put, and in the
//! answer to a get. So the two sides need not be cut alike, and a side that is contiguous costs one copy.

use gasline_pshm::copy;

use super::limits::{MAX_OWED, MAX_PACKED, Need};
use super::peer::Destination;
use super::serve::{MALFORMED, Refusal};
use super::streams::{RemoteCompletion, Streams};
use super::submit::TRANSFER;
use super::wire::{At, Op, Queue};
use super::{Means, Net, Target};
use crate::Rank;
use crate::event::{Event, WhenFull};
use crate::layout::{Direction, MAX_PACKED_ELEMENT};
use crate::policy::Traffic;

/// A long transfer leaves after about this much data at a time, so that its target serves one part
/// while the next is written. It is enough to pay for a system call.
const BATCH: usize = 32 << 10;

/// The most data in one operation.
const MAX_DATA: usize = 2 * BATCH;

/// A larger piece is worth an operation of its own, which spares the answer to a get one copy.
const LARGEST_PIECE: usize = 4 << 10;

/// What is still to be queued of such a transfer.
pub(crate) trait Scattered {
    /// The bytes that are left.
    fn left(&self) -> usize;

    /// Takes as many remote pieces as fit in `room`, and writes their `description`. Returns the
    /// operation and the bytes in those pieces. Offsets count from `at`.
    fn describe(
        &mut self,
        direction: Direction,
        at: At,
        room: usize,
        description: &mut Vec<u8>,
    ) -> (Op, usize);

    /// Copies the local side of the `len` bytes just described, end to end.
    ///
    /// # Safety
    /// It is readable, and `to` has room.
    unsafe fn collect(&mut self, to: *mut u8, len: usize);

    /// The local side of the `len` bytes just described, and the memory that it takes to keep.
    fn destination(&mut self, len: usize) -> (Destination, usize);
}

impl Net {
    /// The largest pieces that gain by sharing an operation. An adapter moves larger ones with no copy.
    pub fn largest_scattered_piece(&self, target: &Target) -> usize {
        let has_adapter = target.means == Means::Rdma && !self.is_rdma_emulated;
        if has_adapter { MAX_PACKED_ELEMENT } else { LARGEST_PIECE }
    }

    /// Starts the transfer, and sends `then` after a put. The source of a put is free on return.
    ///
    /// # Safety
    /// As for [`put`](Self::put) or [`get`](Self::get).
    pub unsafe fn start_scattered(
        &self,
        direction: Direction,
        target: &Target,
        pieces: &mut dyn Scattered,
        then: Option<RemoteCompletion>,
        done: &mut Event,
        when_full: WhenFull<'_>,
    ) -> crate::Result<()> {
        let Target { rank, channel, .. } = *target;
        let credit = then.as_ref().and_then(RemoteCompletion::class);
        let traffic = if credit.is_some() { Traffic::Requests } else { Traffic::Transfers };
        let is_small = pieces.left() <= MAX_PACKED;
        let may_wait = matches!(when_full, WhenFull::Wait(_));
        let mut link = self.admit(rank, channel, Need { transfer: true, credit }, when_full)?;
        let mut left_when_sent = pieces.left();
        // SAFETY: the caller's promise.
        while unsafe { link.streams.queue_scattered(direction, target, pieces, done) } {
            let is_batch = left_when_sent - pieces.left() >= BATCH;
            if may_wait && (is_batch || !link.streams.has_room(rank, TRANSFER)) {
                self.launch(link, rank, channel, None);
                link = self.admit(rank, channel, TRANSFER, when_full)?;
                left_when_sent = pieces.left();
            }
        }
        if let Some(then) = then {
            link.streams.follow(target, None, then, Some(done));
        }
        self.launch(link, rank, channel, is_small.then_some(traffic));
        Ok(())
    }
}

impl Streams {
    fn take_scratch(&mut self) -> Vec<u8> {
        self.scratch.clear();
        std::mem::take(&mut self.scratch)
    }

    /// Queues as much as one message holds. Returns whether any is left.
    ///
    /// # Safety
    /// The local side is readable for a put, or writable until `done` is done for a get.
    pub(super) unsafe fn queue_scattered(
        &mut self,
        direction: Direction,
        target: &Target,
        pieces: &mut dyn Scattered,
        done: &mut Event,
    ) -> bool {
        self.counts.emulated += 1;
        let mut description = self.take_scratch();
        let (peer, pool) = self.peer_to_fence(target.rank);
        let at = At { region: target.region, offset: target.offset as u64 };
        let room = peer.outbox.max_data().min(MAX_DATA);
        let (op, len) = pieces.describe(direction, at, room, &mut description);
        if direction == Direction::Put {
            let acknowledge = peer.expect_acknowledgement(Some(done));
            let total = description.len() + len;
            // SAFETY: the caller's promise; and the description and the data fill the total.
            unsafe {
                peer.outbox.pack_with(pool, Queue::Transfers, op, acknowledge, total, |to| {
                    copy(to, description.as_ptr(), description.len());
                    pieces.collect(to.add(description.len()), len);
                });
            }
        } else {
            peer.outbox.pack(pool, Queue::Transfers, op, false, &[&description]);
            let (to, size) = pieces.destination(len);
            peer.expect(to, size_of::<Destination>() + size + len, done);
        }
        self.scratch = description;
        pieces.left() > 0
    }

    /// Answers a get from `rank` with the `len` bytes that `fill` writes.
    ///
    /// # Safety
    /// It writes them all, unless it fails.
    pub(super) unsafe fn answer(
        &mut self,
        rank: Rank,
        len: usize,
        fill: impl FnOnce(*mut u8) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        // A few bytes can describe much data, all of which is copied here until it leaves.
        if len > MAX_DATA || self.peer(rank).0.outbox.count_answer(len) > MAX_OWED {
            return Err(MALFORMED);
        }
        let mut data = self.take_scratch();
        data.reserve(len);
        fill(data.as_mut_ptr())?;
        // SAFETY: the caller's promise.
        unsafe { data.set_len(len) };
        // The get was cut to fit its sender's messages, which may be longer than this rank's.
        let (peer, pool) = self.peer(rank);
        for part in data.chunks(peer.outbox.max_data()) {
            peer.outbox.pack(pool, Queue::Transfers, Op::Data, false, &[part]);
        }
        self.scratch = data;
        Ok(())
    }
}
