//! A conduit in memory, with seeded delays and little room.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use gasline_conduit::{
    Atomic, AtomicOp, AtomicType, Body, Conduit, Domain, LocalKey, Posted, Rdma, Remote, Result,
    Sink, Sleep, Ticket,
};

use super::adapter::{Adapter, Uses};
use super::scheduler::Scheduler;
use crate::Rank;
use crate::platform::Nanos;

/// The messages, and likewise the RDMA operations, that can be under way to one peer.
const ROOM: usize = 8;

enum Item {
    Message(Vec<u8>),
    /// The destination, source and length of a copy, which is made as it completes.
    Rdma(Ticket, [usize; 3], Uses),
}

/// The rank and channel that will be given some items, the peer, and whether they are RDMA.
type Wire = (Rank, usize, Rank, bool);

#[derive(Default)]
pub struct Wires {
    /// Each item has the time at which it is due.
    queues: BTreeMap<Wire, VecDeque<(Nanos, Item)>>,
    /// The ranks whose next sleep an arrival ends.
    armed: BTreeSet<Rank>,
}

impl Wires {
    pub fn due_times(&self) -> impl Iterator<Item = Nanos> {
        self.queues.values().filter_map(|queue| Some(queue.front()?.0))
    }

    pub fn has_due(&self, rank: Rank, now: Nanos) -> bool {
        let mut own = self.queues.iter().filter(|(wire, _)| wire.0 == rank);
        own.any(|(_, queue)| queue.front().is_some_and(|(due, _)| *due <= now))
    }

    pub fn take_armed(&mut self, rank: Rank) -> bool {
        self.armed.remove(&rank)
    }
}

pub struct MemoryConduit {
    scheduler: &'static Scheduler,
    rank: Rank,
    channel: usize,
    has_rdma: bool,
    is_emulated: bool,
    declines: bool,
    max_message: usize,
    copies: u64,
    adapter: Arc<Adapter>,
}

impl MemoryConduit {
    pub fn new(
        scheduler: &'static Scheduler,
        rank: Rank,
        channel: usize,
        job: super::Job,
        adapter: Arc<Adapter>,
    ) -> Self {
        let has_rdma = job.rdma;
        let is_emulated = job.is_rdma_emulated;
        let max_message = if job.narrow_rank == Some(rank) { 2 << 10 } else { job.max_message };
        let declines = job.declines_rdma;
        Self {
            scheduler,
            rank,
            channel,
            has_rdma,
            is_emulated,
            declines,
            max_message,
            copies: 0,
            adapter,
        }
    }

    /// An item takes a few microseconds, and a nanosecond for each byte.
    fn try_push(&self, wire: Wire, len: usize, item: impl FnOnce() -> Item) -> bool {
        let state = &mut *self.scheduler.state();
        let queue = state.wires.queues.entry(wire).or_default();
        let start =
            queue.back().map_or(0, |(due, _)| *due).max(state.now + state.random.u64(500..5000));
        let has_room = queue.len() < ROOM;
        queue.extend(has_room.then(|| (start + len as Nanos, item())));
        has_room
    }

    fn try_copy(
        &mut self,
        peer: Rank,
        copy: [usize; 3],
        uses: Uses,
        ticket: Ticket,
    ) -> Result<Posted> {
        if self.declines && self.scheduler.state().random.u8(..3) == 0 {
            return Ok(Posted::Declined);
        }
        let taken = self.try_push((self.rank, self.channel, peer, true), copy[2], || {
            Item::Rdma(ticket, copy, uses)
        });
        self.copies += u64::from(taken);
        Ok(if taken { Posted::Borrowed } else { Posted::Retry })
    }
}

impl Conduit for MemoryConduit {
    fn max_message(&self, _: Rank) -> usize {
        self.max_message
    }

    fn try_send(&mut self, peer: Rank, head: &[u8], body: Body<'_>) -> Result<bool> {
        assert!(head.len() + body.len() <= self.max_message(peer));
        let message = || Item::Message(Body::concat(&[head.into(), body]));
        Ok(self.try_push((peer, self.channel, self.rank, false), head.len() + body.len(), message))
    }

    fn flush(&mut self) -> Result<()> {
        Ok(())
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool> {
        let mut state = self.scheduler.state();
        let mut arrived = Vec::new();
        state.now += 100;
        let now = state.now;
        let own = (self.rank, self.channel, 0, false)..(self.rank, self.channel + 1, 0, false);
        for (wire, queue) in state.wires.queues.range_mut(own) {
            while let Some((_, item)) = queue.pop_front_if(|(due, _)| *due <= now) {
                arrived.push((wire.2, item));
            }
        }
        drop(state);
        for (peer, item) in &arrived {
            match *item {
                Item::Message(ref bytes) => sink.message(*peer, bytes),
                Item::Rdma(ticket, [to, from, len], uses) => {
                    uses.check();
                    // SAFETY: all ranks share this address space, and the runtime vouched for both ends.
                    unsafe { gasline_pshm::copy(to as *mut u8, from as *const u8, len) };
                    sink.completed(ticket);
                }
            }
        }
        Ok(!arrived.is_empty())
    }

    /// Adapters with RDMA of their own are polled in memory.
    fn is_poll_cheap(&self) -> bool {
        self.has_rdma && !self.is_emulated
    }

    fn prepare_sleep(&mut self) -> Result<Sleep> {
        self.scheduler.state().wires.armed.insert(self.rank);
        Ok(Sleep::Until { readable: Vec::new(), timeout: None })
    }

    fn is_drained(&self) -> bool {
        true
    }

    fn rdma(&mut self) -> Option<&mut dyn Rdma> {
        self.has_rdma.then_some(self)
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        vec![("copies", self.copies)]
    }
}

impl Rdma for MemoryConduit {
    fn domain(&self) -> Arc<dyn Domain> {
        self.adapter.clone()
    }

    unsafe fn try_put(
        &mut self,
        to: Remote,
        source: *const u8,
        len: usize,
        key: Option<LocalKey>,
        ticket: Ticket,
    ) -> Result<Posted> {
        let uses = self.adapter.uses(to, source as usize, key, len);
        self.try_copy(to.rank, [uses.remote_address, source as usize, len], uses, ticket)
    }

    unsafe fn try_get(
        &mut self,
        from: Remote,
        destination: *mut u8,
        len: usize,
        key: Option<LocalKey>,
        ticket: Ticket,
    ) -> Result<Posted> {
        let uses = self.adapter.uses(from, destination as usize, key, len);
        self.try_copy(from.rank, [destination as usize, uses.remote_address, len], uses, ticket)
    }

    fn is_emulated(&self) -> bool {
        self.is_emulated
    }

    fn orders_message_after_put(&self, _: usize) -> bool {
        false
    }

    fn has_atomic(&self, _: AtomicType, _: AtomicOp) -> bool {
        false
    }

    unsafe fn try_atomic(&mut self, _: Remote, _: Atomic, _: *mut u8, _: Ticket) -> Result<Posted> {
        unreachable!("it has no atomics")
    }
}
