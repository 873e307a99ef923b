//! Operations that the conduit performs itself.

use gasline_conduit::{Atomic, Posted, Rdma, Remote, Result, Ticket};

use super::Target;
use super::streams::{RemoteCompletion, Streams, Tracking};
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
    verb: Verb,
    target: Target,
    run: Run,
    local: Option<Pending>,
    done: Option<Pending>,
    /// To be sent once it cannot overtake the data, with the event that it must hold open.
    pub then: Option<(RemoteCompletion, Option<Event>)>,
}

impl Streams {
    /// Whether `run` is to go by RDMA. If `packed`, the smallest do not.
    #[inline]
    pub fn uses_rdma(&self, target: &Target, run: &Run, packed: bool) -> bool {
        let peer = || self.peers[target.rank as usize].as_ref();
        // The pieces of a strided or vector transfer are a burst in themselves.
        let is_in_burst = || target.packed || peer().is_some_and(|it| it.epoch == self.epoch);
        target.key.is_some()
            && !(packed && run.len() <= MAX_PACKED_ELEMENT)
            && !(self.is_rdma_emulated && self.is_small(target, run.len()) && is_in_burst())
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
        self.counts.rdma += 1;
        let local = local.map(Event::hold);
        let done = done.map(Event::hold);
        let op = RdmaOp { verb, target, run, local, done, then: None };
        let ticket = self.tickets.insert(op) as Ticket;
        let (peer, pool) = self.peer(target.rank);
        peer.outbox.push_rdma(pool, ticket);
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
    pub fn post_rdma(&mut self, rank: Rank, rdma: &mut dyn Rdma) -> Result<bool> {
        let most = if self.is_rdma_emulated { self.limits.queued } else { usize::MAX };
        // They go in batches, which the conduit can merge.
        if self.peer(rank).0.posted > most / 2 {
            return Ok(false);
        }
        let mut moved = false;
        while let Some(ticket) = self.peer(rank).0.outbox.next_rdma() {
            if self.peer(rank).0.posted >= most {
                break;
            }
            let op = &mut self.tickets[ticket as usize];
            let Run { local, offset, element: len, .. } = op.run;
            let target = op.target;
            let remote = Remote { rank, key: target.key.expect("RDMA needs a key"), offset };
            // SAFETY: `start_rdma`'s caller vouched for the local side.
            let posted = unsafe {
                match op.verb {
                    Verb::Put => rdma.try_put(remote, local, len, ticket),
                    Verb::Get => rdma.try_get(remote, local, len, ticket),
                    Verb::Atomic(atomic) => rdma.try_atomic(remote, atomic, local, ticket),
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
            if let Some((then, mut done)) = op.then.take_if(|_| rdma.orders_message_after_put(len))
            {
                self.complete_remotely(&target, then, done.as_mut());
            }
            let weight = self.weight(len);
            let (peer, pool) = self.peer(rank);
            peer.posted += weight;
            peer.outbox.pop_rdma(pool);
            moved = true;
        }
        Ok(moved)
    }

    /// Has the put or get at the head of a peer's queue go in messages instead.
    #[inline(never)]
    fn move_to_stream(&mut self, rank: Rank, ticket: Ticket) {
        let (peer, pool) = self.peer(rank);
        peer.outbox.pop_rdma(pool);
        self.counts.rdma -= 1;
        // Its holds last until the stream has taken its own.
        let op = self.tickets.remove(ticket as usize);
        let mut local = op.local.as_ref().map(Pending::event);
        let mut done = op.done.as_ref().map(Pending::event);
        match op.verb {
            Verb::Put => {
                let mut tracking =
                    Tracking { done: done.as_mut(), local: local.as_mut(), copy: false };
                // SAFETY: `start_rdma`'s caller vouched for the local side.
                unsafe { self.put(&op.target, op.run, &mut tracking) };
            }
            // SAFETY: as above.
            Verb::Get => unsafe { self.get(&op.target, op.run, done.get_or_insert_default()) },
            Verb::Atomic(_) => unreachable!("no word gets the adapter's atomics and a processor's"),
        }
        if let Some((then, mut done)) = op.then {
            self.complete_remotely(&op.target, then, done.as_mut());
        }
    }

    pub fn complete(&mut self, ticket: Ticket) {
        let mut op = self.tickets.remove(ticket as usize);
        let weight = self.weight(op.run.element);
        self.peers[op.target.rank as usize].iter_mut().for_each(|peer| peer.posted -= weight);
        if let Some((then, mut done)) = op.then.take() {
            self.complete_remotely(&op.target, then, done.as_mut());
        }
    }
}
