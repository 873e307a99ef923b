//! Moves the streams' bytes through the conduit, and decides when.
//!
//! A lone operation leaves at once. Those that follow it closely are packed, and leave when a
//! message is full, at the next poll, or at the progress thread's next look.

use std::time::{Duration, Instant};

use gasline_conduit::{Conduit, Error, Result, Sink, Sleep, Ticket};
use gasline_pshm::{Class, MAX_RECORD};

use super::outbox::{Bulk, Item};
use super::serve::Refusal;
use super::streams::{Limits, Streams};
use super::wire::Op;
use super::{Region, UNSENT};
use crate::Rank;
use crate::runtime::Runtime;
use crate::topology::Topology;

/// The first word of a system record that holds a neighbour's message. The second is its rank.
pub(crate) const FRAME: u32 = 0;

/// Operations further apart than this are no burst.
const BURST_GAP: Duration = Duration::from_micros(20);

/// After this many empty polls in a row, the network counts as quiet.
const QUIET_POLLS: u32 = 1000;

pub struct Link {
    pub conduit: Box<dyn Conduit>,
    pub streams: Streams,
    /// Counts polls, from 1.
    epoch: u64,
    last_flush: Instant,
    /// Whether anything is being kept back for packing.
    holding: bool,
    /// Whether the conduit has taken something since its last flush.
    unflushed: bool,
    empty_polls: u32,
    closed: bool,
    /// Messages and bytes through the conduit.
    sent: (u64, u64),
    received: (u64, u64),
}

struct Receiver<'a> {
    streams: &'a mut Streams,
    received: &'a mut (u64, u64),
    worked: bool,
    refusal: Option<(Rank, Refusal)>,
}

impl Sink for Receiver<'_> {
    fn message(&mut self, source: Rank, bytes: &[u8]) {
        self.worked = true;
        *self.received = (self.received.0 + 1, self.received.1 + bytes.len() as u64);
        if let Err(refusal) = self.streams.receive(source, bytes) {
            self.refusal.get_or_insert((source, refusal));
        }
    }

    fn completed(&mut self, ticket: Ticket) {
        self.worked = true;
        self.streams.complete(ticket);
    }

    fn served(&mut self) {
        self.worked = true;
    }
}

pub fn refused(source: Rank, refusal: Refusal) -> Error {
    Error::Local(format!("a message from rank {source} {refusal}"))
}

/// The way to one peer.
struct Wire<'a> {
    runtime: &'a Runtime,
    conduit: &'a mut dyn Conduit,
    sent: &'a mut (u64, u64),
    rank: Rank,
    moved: bool,
}

impl Wire<'_> {
    /// # Safety
    /// If `lend`, as for [`Conduit::try_lend`].
    unsafe fn try_send(&mut self, head: &[u8], body: &[u8], lend: bool) -> Result<bool> {
        let len = head.len() + body.len();
        let taken = match self.runtime.topology.neighbour(self.rank) {
            Some(place) => {
                self.runtime.pshm.try_send_in_order(place, Class::System, 8 + len, |to| {
                    // SAFETY: the inbox gives aligned room for the length asked.
                    unsafe {
                        to.cast::<[u32; 2]>().write([FRAME, self.runtime.rank]);
                        to.add(8).copy_from_nonoverlapping(head.as_ptr(), head.len());
                        gasline_pshm::copy(to.add(8 + head.len()), body.as_ptr(), body.len());
                    }
                })
            }
            None => {
                let taken = match lend {
                    // SAFETY: the caller's promise.
                    true => unsafe { self.conduit.try_lend(self.rank, head, body) },
                    false => self.conduit.try_send(self.rank, head, body),
                }?;
                if taken {
                    *self.sent = (self.sent.0 + 1, self.sent.1 + len as u64);
                }
                taken
            }
        };
        self.moved |= taken;
        Ok(taken)
    }

    /// Sends as much as there is room for, in full messages. Returns whether that was all.
    fn try_send_bulk(&mut self, bulk: &mut Bulk, max_message: usize) -> Result<bool> {
        let lend = bulk.to.is_none() || (bulk.acknowledge && bulk.local.is_none());
        while bulk.len > 0 {
            let op = bulk.to.map_or(Op::Data, Op::Put);
            let len = bulk.len.min(max_message - op.head(false, 0).len());
            // SAFETY: the source lasts until the item is dropped: a put's caller vouched for it,
            // and a region stays open while a peer reads it.
            let data = unsafe { std::slice::from_raw_parts(bulk.source as *const u8, len) };
            let head = op.head(bulk.acknowledge && len == bulk.len, len);
            // SAFETY: a region is recalled as it closes, and a put that has no earlier local
            // completion keeps its source until the peer's acknowledgement.
            if !unsafe { self.try_send(&head, data, lend) }? {
                return Ok(false);
            }
            (bulk.source, bulk.len) = (bulk.source + len, bulk.len - len);
            bulk.to.iter_mut().for_each(|at| at.offset += len as u64);
        }
        Ok(true)
    }
}

impl Link {
    pub fn new(conduit: Box<dyn Conduit>, topology: &Topology, small_buffers: bool) -> Self {
        let size = topology.hosts.len();
        let max_message = |rank| match topology.neighbour(rank) {
            _ if small_buffers => gasline_conduit::MIN_MESSAGE as u32,
            Some(_) => (MAX_RECORD - 8) as u32,
            None => conduit.max_message(rank).min(1 << 20) as u32,
        };
        let limits = if small_buffers {
            Limits { credit: 256, queued: 256, all_queued: 1024 }
        } else {
            // So the requests that wait on one rank are bounded, even if every rank floods it.
            let credit = ((64 << 20) / size).clamp(4 << 10, 512 << 10);
            Limits { credit, queued: 512 << 10, all_queued: 16 << 20 }
        };
        Self {
            streams: Streams::new((0..size as Rank).map(max_message).collect(), limits),
            conduit,
            epoch: 1,
            last_flush: Instant::now(),
            holding: false,
            unflushed: false,
            empty_polls: 0,
            closed: false,
            sent: (0, 0),
            received: (0, 0),
        }
    }

    /// The value for [`Net::chores`](super::Net).
    #[inline]
    pub fn chores(&self) -> u8 {
        let arrivals = self.streams.arrivals.iter().enumerate();
        let arrivals =
            arrivals.fold(0, |bits, (class, queue)| bits | u8::from(!queue.is_empty()) << class);
        arrivals | if self.unflushed || !self.streams.unsettled.is_empty() { UNSENT } else { 0 }
    }

    pub fn is_quiet(&self) -> bool {
        self.empty_polls >= QUIET_POLLS
    }

    /// Sends or holds what has just been queued for `rank`.
    #[inline]
    pub fn start(&mut self, runtime: &Runtime, rank: Rank, may_hold: bool) -> Result<()> {
        let (peer, _) = self.streams.peer(rank);
        let is_repeat = std::mem::replace(&mut peer.epoch, self.epoch) == self.epoch;
        if may_hold && is_repeat && (self.holding || self.last_flush.elapsed() < BURST_GAP) {
            self.holding = true;
            let items = &peer.outbox.items;
            if items.len() > 1 || !matches!(items.front(), Some(Item::Frame(_))) {
                self.pump(runtime, rank, true)?;
            }
            return Ok(());
        }
        self.flush(runtime).map(drop)
    }

    /// Sends all that there is room for. Returns whether anything left.
    pub fn flush(&mut self, runtime: &Runtime) -> Result<bool> {
        let (mut moved, mut index) = (false, 0);
        while let Some(&rank) = self.streams.unsettled.get(index) {
            let (peer, pool) = self.streams.peer(rank);
            if peer.acknowledgements_owed > 0 {
                let op = Op::Acknowledge(std::mem::take(&mut peer.acknowledgements_owed));
                peer.outbox.pack(pool, op, false, [&[]; 2]);
            }
            moved |= self.pump(runtime, rank, false)?;
            let (peer, _) = self.streams.peer(rank);
            if peer.outbox.items.is_empty() {
                peer.is_listed = false;
                peer.trim();
                self.streams.unsettled.swap_remove(index);
            } else {
                index += 1;
            }
        }
        self.holding = false;
        if std::mem::take(&mut self.unflushed) {
            self.conduit.flush()?;
            self.last_flush = Instant::now();
        }
        Ok(moved)
    }

    /// Gives the conduit a peer's items in order, but for a last frame that is to `keep_filling`.
    fn pump(&mut self, runtime: &Runtime, rank: Rank, keep_filling: bool) -> Result<bool> {
        if self.closed {
            return Err(Error::Local("a message was sent after the job had finished".into()));
        }
        let Streams { peers, pool, tickets, .. } = &mut self.streams;
        let Some(peer) = &mut peers[rank as usize] else { return Ok(false) };
        let outbox = &mut peer.outbox;
        let (conduit, sent) = (&mut *self.conduit, &mut self.sent);
        let mut wire = Wire { runtime, conduit, sent, rank, moved: false };
        loop {
            let is_last = outbox.items.len() == 1;
            let gone = match outbox.items.front_mut() {
                None => false,
                Some(Item::Frame(frame)) => {
                    // SAFETY: nothing is lent.
                    !(keep_filling && is_last) && unsafe { wire.try_send(frame, &[], false) }?
                }
                Some(Item::Bulk(bulk)) => wire.try_send_bulk(bulk, outbox.max_message)?,
                Some(Item::Rdma(ticket)) => {
                    let rdma = wire.conduit.rdma().expect("only RDMA gives a region a key");
                    let taken = tickets[*ticket as usize].post(rdma, *ticket)?;
                    wire.moved |= taken;
                    taken
                }
            };
            if !gone {
                break;
            }
            outbox.pop(pool);
        }
        if wire.moved {
            self.unflushed = true;
            self.empty_polls = 0;
        }
        Ok(wire.moved)
    }

    /// Returns whether an operation advanced, and whether the conduit saw anything at all.
    pub fn poll(&mut self, runtime: &Runtime) -> Result<(bool, bool)> {
        if self.closed {
            return Ok((false, false));
        }
        let flushed = self.holding && self.flush(runtime)?;
        self.epoch += 1;
        let (streams, received) = (&mut self.streams, &mut self.received);
        let mut receiver = Receiver { streams, received, worked: flushed, refusal: None };
        let stirred = self.conduit.poll(&mut receiver)?;
        let Receiver { worked, refusal, .. } = receiver;
        if let Some((source, refusal)) = refusal {
            return Err(refused(source, refusal));
        }
        self.empty_polls = if worked { 0 } else { self.empty_polls.saturating_add(1) };
        let worked = self.flush(runtime)? | worked;
        Ok((worked, stirred | worked))
    }

    pub fn prepare_sleep(&mut self) -> Result<Sleep> {
        if self.closed {
            return Ok(Sleep::Until { readable: Vec::new(), timeout: None });
        }
        self.conduit.prepare_sleep()
    }

    pub fn close_region(&mut self, region: Region) {
        if let Some((base, len)) = self.streams.regions.close(region).filter(|_| !self.closed) {
            self.conduit.recall(base..base + len);
        }
    }

    pub fn close(&mut self) {
        if !std::mem::replace(&mut self.closed, true) {
            self.conduit.close();
        }
    }

    pub fn counters(&self) -> Vec<(&'static str, u64)> {
        let counts = &self.streams.counts;
        let mut counters = vec![
            ("messages", self.sent.0),
            ("bytes", self.sent.1),
            ("received_messages", self.received.0),
            ("received_bytes", self.received.1),
            ("requests", counts.requests),
            ("replies", counts.replies),
            ("emulated_ops", counts.emulated),
            ("rdma_ops", counts.rdma),
        ];
        counters.extend(self.conduit.counters());
        counters
    }

    pub fn waiting_for(&self) -> Vec<String> {
        let mut lines = self.conduit.waiting_for();
        for (rank, peer) in self.streams.peers.iter().enumerate() {
            let Some(peer) = peer else { continue };
            let debts = [
                (peer.credit_used >= self.streams.limits.credit, "request credits"),
                (!peer.unacknowledged.is_empty(), "completion of puts or atomics"),
                (!peer.awaited.is_empty(), "data of gets or atomics"),
                (!peer.outbox.items.is_empty(), "room to send"),
            ];
            let owed = debts.iter().filter(|(owed, _)| *owed);
            lines.extend(owed.map(|(_, what)| format!("waiting for {what} from rank {rank}")));
        }
        if !self.streams.tickets.is_empty() {
            lines.push("waiting for the network to complete RDMA operations".into());
        }
        lines
    }
}
