//! Knowing that requests have reached their targets, which a barrier must before it is entered.
//!
//! A request has no acknowledgement of its own. Instead a sender that wants to know puts a *fence*
//! after it in the same queue, and the target answers that. It need not if the target has already
//! said how many requests it has received, as it does along with any message of its own. So requests
//! that have had their replies cost a barrier nothing.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use super::Net;
use super::serve::{MALFORMED, Refusal};
use super::streams::Streams;
use super::wire::{Op, Queue};
use crate::Rank;
use crate::event::{Event, Pending};

/// What a barrier reads of a channel with no lock. Both are written under the lock.
#[derive(Default)]
pub struct Outstanding {
    /// Whether some request that was sent may not have arrived.
    pub sent: AtomicBool,
    /// Whether some request that has arrived may not have been handled. It is set before the sender
    /// can learn of the arrival.
    pub received: AtomicBool,
}

/// The requests to one peer.
#[derive(Default)]
pub struct Delivery {
    /// How many have been accepted, and how many had been at the last fence.
    accepted: u64,
    fenced: u64,
    /// The later ones: a bit for each queue that has any, and how many still wait for their data.
    queues: u8,
    held: u32,
    /// The fences that have not been answered, or that have yet to follow a request that is held.
    open: u32,
    /// The barriers that wait for all of those.
    waiters: Vec<Pending>,
    /// Whether the peer is in [`Streams::undelivered`].
    is_listed: bool,
}

/// The requests from one peer: how many have come, and how many it has been told of.
#[derive(Default, Clone, Copy)]
pub struct Receipts {
    count: u32,
    told: u32,
}

impl Delivery {
    pub fn is_awaited(&self) -> bool {
        !self.waiters.is_empty()
    }

    /// Notes a request that has been packed with the other active messages. Returns whether the peer
    /// must now be [listed](Streams::list_undelivered).
    #[inline]
    pub(super) fn note_request(&mut self) -> bool {
        self.accepted += 1;
        self.queues |= 1 << Queue::Messages as u8;
        !self.is_listed
    }
}

impl Streams {
    pub(super) fn list_undelivered(&mut self, rank: Rank) {
        if !std::mem::replace(&mut self.peer(rank).0.delivery.is_listed, true) {
            self.undelivered.push(rank);
            self.outstanding.sent.store(true, Relaxed);
        }
    }

    /// Notes a request that is to follow some data, and returns its number.
    pub(super) fn hold_request(&mut self, rank: Rank) -> u64 {
        self.list_undelivered(rank);
        let delivery = &mut self.peer(rank).0.delivery;
        delivery.accepted += 1;
        delivery.held += 1;
        delivery.accepted
    }

    /// Notes that such a request has now been packed with the transfers.
    pub(super) fn release_request(&mut self, rank: Rank, number: u64) {
        let (peer, pool) = self.peer(rank);
        if number <= peer.delivery.fenced {
            peer.outbox.pack(pool, Queue::Transfers, Op::Fence, false, &[]);
        } else {
            peer.delivery.held -= 1;
            peer.delivery.queues |= 1 << Queue::Transfers as u8;
        }
    }

    /// Holds `done` until the members have received every request so far. The others' are fenced too,
    /// so that later barriers need not look at them again. Returns a rank for which there is now
    /// something to send.
    fn fence_requests(
        &mut self,
        is_member: &dyn Fn(Rank) -> bool,
        done: &mut Event,
    ) -> Option<Rank> {
        let mut undelivered = std::mem::take(&mut self.undelivered);
        undelivered.retain(|&rank| {
            // Another team's barrier would never see its fences all answered if more kept coming.
            let is_awaited = self.peers[rank as usize].as_ref().map(|it| it.delivery.is_awaited());
            if is_member(rank) || is_awaited != Some(true) {
                self.fence_peer(rank);
            }
            let Some(peer) = &mut self.peers[rank as usize] else { return false };
            let delivery = &mut peer.delivery;
            delivery.is_listed = delivery.open > 0;
            if delivery.is_listed && is_member(rank) {
                delivery.waiters.push(done.hold());
            }
            delivery.is_listed
        });
        self.outstanding.sent.store(!undelivered.is_empty(), Relaxed);
        self.undelivered = undelivered;
        self.ready.first().copied()
    }

    fn fence_peer(&mut self, rank: Rank) {
        let Some(peer) = &mut self.peers[rank as usize] else { return };
        let delivery = &mut peer.delivery;
        let queues = std::mem::take(&mut delivery.queues);
        delivery.open += std::mem::take(&mut delivery.held) + queues.count_ones();
        delivery.fenced = delivery.accepted;
        for queue in Queue::ALL.into_iter().filter(|queue| queues & 1 << *queue as u8 != 0) {
            let (peer, pool) = self.peer(rank);
            peer.outbox.pack(pool, queue, Op::Fence, false, &[]);
        }
    }

    pub(super) fn serve_fence(&mut self, source: Rank) {
        let (peer, pool) = self.peer(source);
        peer.outbox.pack(pool, Queue::Control, Op::Fenced, false, &[]);
    }

    pub(super) fn receive_fenced(&mut self, source: Rank) -> Result<(), Refusal> {
        let delivery = &mut self.answerer(source)?.delivery;
        delivery.open = delivery.open.checked_sub(1).ok_or(MALFORMED)?;
        if delivery.open == 0 {
            delivery.waiters = Vec::new();
        }
        Ok(())
    }

    #[inline]
    pub(super) fn count_arrival(&mut self, source: Rank) {
        let receipts = &mut self.receipts[source as usize];
        receipts.count = receipts.count.wrapping_add(1);
        self.outstanding.received.store(true, Relaxed);
    }

    /// Adds the count of the peer's requests, if it is news, to a queue that has just been given a
    /// message for it.
    #[inline]
    pub(super) fn report_arrivals(&mut self, rank: Rank, queue: Queue) {
        let Receipts { count, told } = &mut self.receipts[rank as usize];
        if std::mem::replace(told, *count) != *count {
            let op = Op::Received(*count);
            let (peer, pool) = self.peer(rank);
            peer.outbox.pack(pool, queue, op, false, &[]);
        }
    }

    /// Requests in different queues overtake each other, so only a count of all of them says anything.
    #[inline]
    pub(super) fn receive_count(&mut self, source: Rank, count: u32) -> Result<(), Refusal> {
        let delivery = &mut self.answerer(source)?.delivery;
        if count == delivery.accepted as u32 {
            delivery.queues = 0;
        }
        Ok(())
    }
}

impl Net {
    /// Holds `done` until each member has received the requests that this rank has sent it.
    #[inline]
    pub fn fence_requests(&self, is_member: &dyn Fn(Rank) -> bool, done: &mut Event) {
        for (index, channel) in self.channels.iter().enumerate() {
            if channel.outstanding.sent.load(Acquire) {
                self.fence_channel(index, is_member, done);
            }
        }
    }

    #[inline(never)]
    fn fence_channel(&self, channel: usize, is_member: &dyn Fn(Rank) -> bool, done: &mut Event) {
        let mut link = self.channels[channel].lock();
        if let Some(rank) = link.streams.fence_requests(is_member, done) {
            self.launch(link, rank, channel, None);
        }
    }

    /// Each channel that has requests whose handlers have not returned, with a mark after those.
    #[inline]
    pub fn mark_requests(&self) -> Vec<(usize, u64)> {
        let mut marks = Vec::new();
        for (index, channel) in self.channels.iter().enumerate() {
            if channel.outstanding.received.load(Acquire) {
                self.mark_channel(index, &mut marks);
            }
        }
        marks
    }

    #[inline(never)]
    fn mark_channel(&self, channel: usize, marks: &mut Vec<(usize, u64)>) {
        let mark = self.channels[channel].lock().streams.requests().mark();
        marks.extend(mark.map(|mark| (channel, mark)));
    }

    pub fn has_handled_requests(&self, channel: usize, mark: u64) -> bool {
        self.channels[channel].lock().streams.requests().has_handled(mark)
    }
}
