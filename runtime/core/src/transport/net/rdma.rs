//! Operations that the conduit performs itself.
//!
//! The first of a peer's queue starts once it has the [`keys`](super::keys) for both its sides. If they
//! cover only its start, that is cut off as an operation of its own. With no key to be had for the remote
//! side, it goes in messages.

use gasline_conduit::transfer::Span;
use gasline_conduit::{Atomic, Posted, Rdma, Result, Ticket};

use super::keys::{Side, Surroundings};
use super::limits::MAX_COPIED;
use super::streams::{RemoteCompletion, Streams, Tracking};
use super::{Means, Target};
use crate::Rank;
use crate::event::{Event, Pending};
use crate::layout::{MAX_PACKED_ELEMENT, Run};

#[derive(Clone, Copy)]
pub enum Verb {
    Put,
    Get,
    /// The run's local side takes the old value, unless it is null.
    Atomic(Atomic),
}

pub struct RdmaOp {
    pub verb: Verb,
    pub target: Target,
    pub run: Run,
    pub near: Side,
    pub far: Side,
    local: Option<Pending>,
    done: Option<Pending>,
    /// The operation that it was cut from, if that has something to send after all its data.
    whole: Option<u32>,
    /// Its pieces that are not complete, and itself if it is not.
    unfinished: u32,
    /// To be sent once it cannot overtake the data, with the event that it must hold open.
    pub then: Option<(RemoteCompletion, Option<Event>)>,
}

impl RdmaOp {
    /// Whether messages cannot take its place.
    pub fn insists(&self) -> bool {
        matches!(self.verb, Verb::Atomic(_)) || self.target.means == Means::Device
    }
}

impl Streams {
    /// Whether `run` is to go by RDMA. If `packed`, the smallest do not.
    #[inline]
    pub fn uses_rdma(&self, target: &Target, run: &Run, packed: bool) -> bool {
        let peer = || self.peers[target.rank as usize].as_ref();
        // The pieces of a strided or vector transfer are a burst in themselves.
        let is_in_burst = || target.packed || peer().is_some_and(|it| it.epoch == self.epoch);
        if target.means != Means::Rdma {
            return target.means == Means::Device
                || (target.means == Means::RdmaIfLarge && run.len() >= MAX_COPIED);
        }
        let is_tiny = packed && run.len() <= MAX_PACKED_ELEMENT;
        !(is_tiny || (self.is_rdma_emulated && self.is_small(target, run.len()) && is_in_burst()))
    }

    /// # Safety
    /// The run's local side is the conduit's until `local`, or failing that `done`, is done.
    pub unsafe fn start_rdma(
        &mut self,
        verb: Verb,
        &target: &Target,
        run: Run,
        local: Option<&mut Event>,
        done: Option<&mut Event>,
    ) -> Ticket {
        let ticket = self.tickets.insert(RdmaOp {
            verb,
            target,
            run,
            near: Side::Open,
            far: Side::Open,
            local: local.map(Event::hold),
            done: done.map(Event::hold),
            whole: None,
            unfinished: 1,
            then: None,
        }) as Ticket;
        let (peer, pool) = self.peer(target.rank);
        peer.outbox.push_rdma(pool, ticket);
        // It would have to ask at its turn, so the answer comes while those before it move.
        if target.has_fleeting_keys() {
            self.ask_peer(ticket);
        }
        ticket
    }

    /// What an operation adds to [`Peer::posted`](super::peer::Peer::posted). However large, a few
    /// may overlap.
    fn weight(&self, len: usize) -> usize {
        len.min(self.limits.queued / 4)
    }

    /// Gives the conduit as many of a peer's operations as it takes. Returns whether it took any.
    ///
    /// RDMA that is emulated is copied into a socket's queue. A deep queue leaves the cache and needs
    /// fresh pages, so the rest wait here, where they take no room.
    pub fn post_rdma(
        &mut self,
        rank: Rank,
        rdma: &mut dyn Rdma,
        around: Surroundings,
    ) -> Result<bool> {
        let most = if self.is_rdma_emulated { self.limits.queued } else { usize::MAX };
        // They go in batches, which the conduit can merge.
        if self.peer(rank).0.posted > most / 2 {
            return Ok(false);
        }
        let mut moved = false;
        loop {
            let (peer, _) = self.peer(rank);
            let Some(ticket) = peer.outbox.next_rdma().filter(|_| peer.posted < most) else {
                break;
            };
            let Some(far) = self.far_key(ticket) else {
                moved |= self.tickets[ticket as usize].far != Side::Asked;
                if self.seek_far_key(ticket, rdma, around) {
                    break;
                }
                self.move_to_stream(rank, ticket);
                continue;
            };
            let Some(near) = self.near_key(ticket, far.len, around) else { break };
            let op = &mut self.tickets[ticket as usize];
            let Run { local, element: len, .. } = op.run;
            if near.len < len {
                self.cut(rank, ticket, near.len);
                continue;
            }
            // SAFETY: `start_rdma`'s caller vouched for the local side.
            let posted = unsafe {
                match op.verb {
                    verb if op.target.means == Means::Device => {
                        let is_put = matches!(verb, Verb::Put);
                        let span = Span { is_put, remote: far.key, local, len, has_device: true };
                        rdma.try_device(span, near.key, ticket)
                    }
                    Verb::Put => rdma.try_put(far.key, local, len, near.key, ticket),
                    Verb::Get => rdma.try_get(far.key, local, len, near.key, ticket),
                    Verb::Atomic(atomic) => rdma.try_atomic(far.key, atomic, local, ticket),
                }
            }?;
            match posted {
                Posted::Retry => break,
                Posted::Declined => {
                    self.move_to_stream(rank, ticket);
                    moved = true;
                    continue;
                }
                Posted::Copied => op.local = None,
                Posted::Borrowed => {}
            }
            let is_ordered = |_: &mut _| op.unfinished == 1 && rdma.orders_message_after_put(len);
            if let Some((then, mut done)) = op.then.take_if(is_ordered) {
                let target = op.target;
                self.complete_remotely(&target, then, done.as_mut());
            }
            self.counts.rdma += 1;
            let weight = self.weight(len);
            let (peer, pool) = self.peer(rank);
            peer.posted += weight;
            peer.outbox.pop_rdma(pool);
            moved = true;
        }
        Ok(moved)
    }

    /// Puts the first `len` bytes of the operation at the head of a peer's queue ahead of it.
    #[cold]
    fn cut(&mut self, rank: Rank, ticket: Ticket, len: usize) {
        let op = &mut self.tickets[ticket as usize];
        let Run { local, offset, element, .. } = op.run;
        op.run = Run::contiguous(local.wrapping_add(len), offset + len, element - len);
        // A lease that ends with the piece passes to it.
        let mut share = |side: &mut Side, offset: usize| match *side {
            Side::Held(index) if self.leases[index].left(offset) == len => {
                std::mem::replace(side, Side::Open)
            }
            Side::Held(index) => {
                self.leases.hold_again(index);
                *side
            }
            _ => *side,
        };
        let whole = if op.then.is_some() { Some(ticket as u32) } else { op.whole };
        let piece = RdmaOp {
            verb: op.verb,
            target: op.target,
            run: Run::contiguous(local, offset, len),
            near: share(&mut op.near, local as usize),
            far: share(&mut op.far, offset),
            local: op.local.as_ref().map(|held| held.event().hold()),
            done: op.done.as_ref().map(|held| held.event().hold()),
            whole,
            unfinished: 1,
            then: None,
        };
        let asks_ahead = op.far == Side::Open && op.target.has_fleeting_keys();
        whole.into_iter().for_each(|whole| self.tickets[whole as usize].unfinished += 1);
        let piece = self.tickets.insert(piece) as Ticket;
        let (peer, pool) = self.peer(rank);
        peer.outbox.push_rdma_first(pool, piece);
        if asks_ahead {
            self.ask_peer(ticket);
        }
    }

    /// Has the put or get at the head of a peer's queue go in messages instead.
    #[inline(never)]
    fn move_to_stream(&mut self, rank: Rank, ticket: Ticket) {
        let (peer, pool) = self.peer(rank);
        peer.outbox.pop_rdma(pool);
        // Its holds last until the stream has taken its own.
        let op = &self.tickets[ticket as usize];
        let RdmaOp { verb, target, run, .. } = *op;
        let mut local = op.local.as_ref().map(Pending::event);
        let mut done = op.done.as_ref().map(Pending::event);
        self.counts.diverted += 1;
        match verb {
            Verb::Put => {
                let mut tracking =
                    Tracking { done: done.as_mut(), local: local.as_mut(), copy: false };
                // SAFETY: `start_rdma`'s caller vouched for the local side.
                unsafe { self.put(&target, run, &mut tracking) };
            }
            // SAFETY: as above.
            Verb::Get => unsafe { self.get(&target, run, done.get_or_insert_default()) },
            Verb::Atomic(_) => unreachable!("no word gets the adapter's atomics and a processor's"),
        }
        // Whatever is to follow it goes in the same queue.
        self.finish(ticket);
    }

    pub fn complete(&mut self, ticket: Ticket) {
        let RdmaOp { target, run, near, .. } = self.tickets[ticket as usize];
        let weight = self.weight(run.element);
        self.peers[target.rank as usize].iter_mut().for_each(|peer| peer.posted -= weight);
        if let Side::Held(index) = near
            && self.leases[index].start.region == super::leases::OUTSIDE
        {
            self.counts.pinned_bytes += run.element as u64;
        }
        self.finish(ticket);
    }

    /// For an operation that has no more use for its keys.
    #[inline(always)]
    fn finish(&mut self, ticket: Ticket) {
        let RdmaOp { near, far, whole, .. } = self.tickets[ticket as usize];
        self.release_side(near);
        self.release_side(far);
        self.count_finished(ticket as usize);
        if let Some(whole) = whole {
            self.finish_piece_of(whole);
        }
    }

    #[cold]
    fn finish_piece_of(&mut self, whole: u32) {
        self.count_finished(whole as usize);
    }

    #[inline(always)]
    fn count_finished(&mut self, ticket: usize) {
        let op = &mut self.tickets[ticket];
        op.unfinished -= 1;
        if op.unfinished == 0 {
            let mut op = self.tickets.remove(ticket);
            if let Some((then, mut done)) = op.then.take() {
                self.complete_remotely(&op.target, then, done.as_mut());
            }
        }
    }
}
