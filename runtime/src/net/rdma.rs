//! Operations that the conduit performs itself. They wait their turn in the peer's outbox.

use gasline_conduit::{Atomic, Posted, Rdma, RegionKey, Remote, Ticket};

use super::Target;
use super::outbox::Item;
use super::run::{MAX_PACKED_ELEMENT, Run};
use super::streams::{Notice, Streams};
use crate::event::{Event, Pending};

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
    key: RegionKey,
    run: Run,
    local: Option<Pending>,
    _done: Option<Pending>,
    /// To be sent on completion, with the event that it must hold open.
    notice: Option<(Notice, Option<Event>)>,
}

impl Target {
    /// The key, if `run` is to go by RDMA.
    #[inline]
    pub(super) fn key_for(&self, run: &Run) -> Option<RegionKey> {
        self.key.filter(|_| run.count == 1 && !(self.packed && run.len() <= MAX_PACKED_ELEMENT))
    }
}

impl Streams {
    /// # Safety
    /// The run's local side is the conduit's until `local`, or failing that `done`, is done.
    pub unsafe fn start_rdma(
        &mut self,
        verb: Verb,
        (target, key): (Target, RegionKey),
        run: Run,
        local: Option<&mut Event>,
        done: Option<&mut Event>,
    ) -> Ticket {
        self.counts.rdma += 1;
        let (local, _done) = (local.map(Event::hold), done.map(Event::hold));
        let op = RdmaOp { verb, target, key, run, local, _done, notice: None };
        let ticket = self.tickets.insert(op) as Ticket;
        let (peer, pool) = self.peer(target.rank);
        peer.outbox.push(pool, Item::Rdma(ticket));
        ticket
    }

    /// Sends `notice` when a put is complete. `done` is the event that the put holds.
    pub fn notify_after(&mut self, ticket: Ticket, notice: Notice, done: Option<Event>) {
        self.tickets[ticket as usize].notice = Some((notice, done));
    }

    pub fn complete(&mut self, ticket: Ticket) {
        let mut op = self.tickets.remove(ticket as usize);
        if let Some((notice, mut done)) = op.notice.take() {
            self.notify(op.target, notice, done.as_mut());
        }
    }
}

impl RdmaOp {
    /// Returns whether the conduit took it.
    pub fn post(&mut self, rdma: &mut dyn Rdma, ticket: Ticket) -> gasline_conduit::Result<bool> {
        let Run { local, offset, element: len, .. } = self.run;
        let remote = Remote { rank: self.target.rank, key: self.key, offset };
        // SAFETY: `start_rdma`'s caller vouched for the local side.
        let posted = unsafe {
            match self.verb {
                Verb::Put => rdma.try_put(remote, local, len, ticket),
                Verb::Get => rdma.try_get(remote, local, len, ticket),
                Verb::Atomic(atomic) => rdma.try_atomic(remote, atomic, local, ticket),
            }
        }?;
        if posted == Posted::Copied {
            self.local = None;
        }
        Ok(posted != Posted::Retry)
    }
}
