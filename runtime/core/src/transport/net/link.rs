//! Moves the streams of one channel through its conduit, and decides when.
//!
//! What the [`Packer`] holds back leaves when a message is full, at its next poll, or at the progress
//! thread's next look.

use std::ops::Range;

use gasline_conduit::{Body, Conduit, Error, Result, Sink, Sleep, Ticket};
use gasline_pshm::{Class, MAX_RECORD};

use super::Context;
use super::keys::{Chore, Side, Surroundings};
use super::limits::Limits;
use super::outbox::{Bulk, Item};
use super::serve::Refusal;
use super::streams::Streams;
use super::wire::{Op, Queue};
use crate::Rank;
use crate::policy::tuning::QUIET_POLLS;
use crate::policy::{Packer, Traffic};
use crate::thread::Thread;
use crate::transport::record::{Envelope, Topic};

/// The peers without room that one poll tries again, so that its cost does not grow with their number.
const RETRIES_PER_POLL: usize = 32;

pub struct Link {
    pub conduit: Box<dyn Conduit>,
    pub streams: Streams,
    /// The conduit's lines for the log, to be written once the lock is released.
    pub log: Vec<String>,
    context: Context,
    packer: Packer,
    /// Whether the conduit has taken something since its last flush.
    unflushed: bool,
    empty_polls: u64,
    closed: bool,
}

struct Receiver<'a> {
    streams: &'a mut Streams,
    log: &'a mut Vec<String>,
    worked: bool,
    refusal: Option<(Rank, Refusal)>,
}

impl Sink for Receiver<'_> {
    fn message(&mut self, source: Rank, bytes: &[u8]) {
        self.worked = true;
        self.streams.counts.received_messages += 1;
        self.streams.counts.received_bytes += bytes.len() as u64;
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

    fn log(&mut self, line: String) {
        self.log.push(line);
    }
}

pub fn refused(source: Rank, refusal: Refusal) -> Error {
    Error::Local(format!("a message from rank {source} {refusal}"))
}

/// The way to one peer: the conduit, or a neighbour's inbox.
struct Wire<'a> {
    context: &'a Context,
    conduit: &'a mut dyn Conduit,
    rank: Rank,
    neighbour: Option<usize>,
}

impl Wire<'_> {
    /// Returns the length of the message, if there was room for it.
    ///
    /// # Safety
    /// If `lend`, as for [`Conduit::try_lend`].
    unsafe fn try_send(
        &mut self,
        head: &[u8],
        body: Body<'_>,
        lend: bool,
    ) -> Result<Option<usize>> {
        let len = head.len() + body.len();
        // SAFETY: the inbox gives aligned room for the length asked.
        let fill = |to: *mut u8| unsafe {
            to.cast::<Envelope>().write(Envelope::new(Topic::Stream, self.context.topology.rank));
            to.add(8).copy_from_nonoverlapping(head.as_ptr(), head.len());
            gasline_pshm::copy(to.add(8 + head.len()), body.as_ptr(), body.len());
        };
        let taken = match self.neighbour {
            Some(place) => self.context.pshm.try_send_in_order(place, Class::System, 8 + len, fill),
            // SAFETY: the caller's promise.
            None if lend => unsafe { self.conduit.try_lend(self.rank, head, body) }?,
            None => self.conduit.try_send(self.rank, head, body)?,
        };
        Ok(taken.then_some(len))
    }

    /// The same for a frame, which may be exchanged for another buffer.
    fn try_send_frame(&mut self, frame: &mut Vec<u8>) -> Result<Option<usize>> {
        let len = frame.len();
        match self.neighbour {
            // SAFETY: nothing is lent.
            Some(_) => unsafe { self.try_send(frame, Body::EMPTY, false) },
            None => Ok(self.conduit.try_give(self.rank, frame)?.then_some(len)),
        }
    }

    /// The same for the next message of a bulk transfer.
    fn try_send_bulk(&mut self, bulk: &mut Bulk, max_message: usize) -> Result<Option<usize>> {
        let op = bulk.to.map_or(Op::Data, Op::Put);
        let len = bulk.len.min(max_message - op.head(false, 0).len());
        // SAFETY: the source lasts until the item is dropped: a put's caller vouched for it, and a
        // region stays open while a peer reads it.
        let data = unsafe { Body::new(bulk.source as *const u8, len) };
        let head = op.head(bulk.acknowledge && len == bulk.len, len);
        // SAFETY: a segment is recalled as it is released. A window, and the source of a put with no
        // earlier local completion, are kept until the peer says that it has the data.
        let sent = unsafe { self.try_send(&head, data, bulk.may_lend) }?;
        if sent.is_some() {
            bulk.source += len;
            bulk.len -= len;
            bulk.to.iter_mut().for_each(|at| at.offset += len as u64);
        }
        Ok(sent)
    }
}

impl Link {
    pub fn new(
        mut conduit: Box<dyn Conduit>,
        channel: usize,
        limits: Limits,
        context: Context,
    ) -> Self {
        let max_message = |rank| {
            let near = context.topology.neighbour(rank).map(|_| MAX_RECORD - size_of::<Envelope>());
            near.unwrap_or_else(|| conduit.max_message(rank)).min(limits.message) as u32
        };
        let max_messages = (0..context.topology.size()).map(max_message).collect();
        let mut streams = Streams::new(context.regions, max_messages, limits);
        streams.neighbours = &context.topology.neighbours;
        streams.has_rdma = conduit.rdma().is_some();
        streams.asking.channel = channel;
        streams.asking.needs_local_keys =
            conduit.rdma().is_some_and(|rdma| rdma.domain().terms().needs_local_keys);
        streams.is_rdma_emulated = conduit.rdma().is_some_and(|rdma| rdma.is_emulated());
        streams.rdma_serves_gets = conduit.rdma().is_some_and(|rdma| rdma.serves_gets());
        Self {
            streams,
            conduit,
            log: Vec::new(),
            context,
            packer: Packer::new(),
            unflushed: false,
            empty_polls: QUIET_POLLS.get(),
            closed: false,
        }
    }

    #[inline]
    pub fn has_unsent(&self) -> bool {
        self.unflushed
            || !self.streams.ready.is_empty()
            || !self.streams.blocked.is_empty()
            || self.has_chores()
    }

    /// Whether it has something for the registry to do.
    #[inline]
    pub fn has_chores(&self) -> bool {
        !self.streams.asking.chores.is_empty()
    }

    pub fn take_chores(&mut self) -> Vec<Chore> {
        let mut chores = std::mem::take(&mut self.streams.asking.chores);
        chores.retain(|chore| !self.closed || matches!(chore, Chore::GiveBack { .. }));
        chores
    }

    /// Sends what the registry has left, unless the job has finished.
    pub fn flush_if_open(&mut self) -> Result<()> {
        if self.closed { Ok(()) } else { self.flush().map(drop) }
    }

    #[inline]
    pub fn is_quiet(&self) -> bool {
        self.empty_polls >= QUIET_POLLS.get()
    }

    /// Sends what has just been queued for `rank`, or if it is `packable` may keep it for more.
    #[inline(always)]
    pub fn start(&mut self, rank: Rank, packable: Option<Traffic>) -> Result<()> {
        let epoch = self.streams.epoch;
        let Some(peer) = &mut self.streams.peers[rank as usize] else { return Ok(()) };
        let is_repeat = std::mem::replace(&mut peer.epoch, epoch) == epoch;
        let platform = self.context.platform;
        let is_due = std::mem::take(&mut peer.outbox.is_due);
        let now = || platform.now();
        if !(is_repeat && packable.is_some_and(|traffic| self.packer.holds(traffic, now))) {
            return self.flush().map(drop);
        }
        if is_due {
            self.packer.note_sending(now);
            self.pump(rank, true)?;
            self.packer.note_sent(self.context.platform.now(), true);
        }
        Ok(())
    }

    /// Like [`flush`](Self::flush), and tries some of the peers that had no room again.
    pub fn retry_and_flush(&mut self) -> Result<bool> {
        for _ in 0..self.streams.blocked.len().min(RETRIES_PER_POLL) {
            let rank =
                self.streams.blocked.pop_front().expect("the loop is no longer than the list");
            self.streams.peer(rank).0.is_blocked = false;
        }
        self.flush()
    }

    /// Sends what has been queued since the last flush. Returns whether anything left.
    fn flush(&mut self) -> Result<bool> {
        let mut moved = false;
        let mut index = 0;
        self.packer.note_sending(|| self.context.platform.now());
        while let Some(&rank) = self.streams.ready.get(index) {
            index += 1;
            self.streams.continue_remainder(rank);
            let (peer, pool) = self.streams.peer(rank);
            if peer.acknowledgements_owed > 0 {
                let op = Op::Acknowledge(std::mem::take(&mut peer.acknowledgements_owed));
                peer.outbox.pack(pool, Queue::Control, op, false, &[]);
            }
            moved |= self.pump(rank, false)?;
            let (peer, _) = self.streams.peer(rank);
            peer.is_ready = false;
            if peer.outbox.is_empty() && peer.remainder.is_none() {
                peer.outbox.reset();
            } else if !std::mem::replace(&mut peer.is_blocked, true) {
                self.streams.blocked.push_back(rank);
            }
        }
        self.streams.ready.clear();
        if std::mem::take(&mut self.unflushed) {
            self.conduit.flush()?;
            self.packer.note_sent(self.context.platform.now(), false);
        }
        Ok(moved)
    }

    /// Gives the conduit what it takes of a peer's outbox, but for frames that are to `keep_filling`.
    fn pump(&mut self, rank: Rank, keep_filling: bool) -> Result<bool> {
        if self.closed {
            return Err(Error::Local("a message was sent after the job had finished".into()));
        }
        let mut moved = self.send_messages(rank, keep_filling)?;
        if self.streams.peer(rank).0.outbox.next_rdma().is_some() {
            let rdma = self.conduit.rdma().expect("only RDMA is queued for it");
            let around =
                Surroundings { platform: self.context.platform, unmaps: self.context.unmaps };
            // A put may release a message that follows it, or ask for a key.
            if self.streams.post_rdma(rank, rdma, around)? {
                self.send_messages(rank, keep_filling)?;
                moved = true;
            }
        }
        if moved {
            self.unflushed = true;
            self.empty_polls = 0;
        }
        Ok(moved)
    }

    fn send_messages(&mut self, rank: Rank, keep_filling: bool) -> Result<bool> {
        let Streams { peers, pool, counts, .. } = &mut self.streams;
        let Some(peer) = &mut peers[rank as usize] else { return Ok(false) };
        let context = &self.context;
        let conduit = &mut *self.conduit;
        let mut wire = Wire { context, conduit, rank, neighbour: context.topology.neighbour(rank) };
        let max_message = peer.outbox.max_message;
        let mut moved = false;
        while let Some(queue) = peer.outbox.next_queue(keep_filling) {
            let sent = match peer.outbox.front(queue) {
                Item::Frame(frame) => wire.try_send_frame(frame),
                Item::Bulk(bulk) => wire.try_send_bulk(bulk, max_message),
            };
            let Some(len) = sent? else { break };
            // The channel's last message need not wait for the accounts to be done.
            if pool.queued == len {
                wire.conduit.flush()?;
            }
            if wire.neighbour.is_none() {
                counts.messages += 1;
                counts.bytes += len as u64;
            }
            peer.outbox.sent(pool, queue, len);
            moved = true;
        }
        Ok(moved)
    }

    /// Returns whether an operation advanced, and whether the conduit saw any traffic at all.
    pub fn poll(&mut self, thread: &Thread) -> Result<(bool, bool)> {
        if self.closed {
            return Ok((false, false));
        }
        let flushed = self.packer.is_holding() && self.flush()?;
        let now = || self.context.platform.now();
        if thread.is_progress_thread.get() {
            self.packer.note_poll_by_thread(now);
        } else {
            self.packer.note_poll(now);
        }
        self.streams.epoch += u64::from(!thread.client.polls_in_stream());
        let streams = &mut self.streams;
        let log = &mut self.log;
        let mut receiver = Receiver { streams, log, worked: flushed, refusal: None };
        let saw_traffic = self.conduit.poll(&mut receiver)?;
        let Receiver { worked, refusal, .. } = receiver;
        if let Some((source, refusal)) = refusal {
            return Err(refused(source, refusal));
        }
        self.empty_polls = if worked { 0 } else { self.empty_polls.saturating_add(1) };
        let worked = (self.has_unsent() && self.retry_and_flush()?) | worked;
        Ok((worked, saw_traffic | worked))
    }

    pub fn prepare_sleep(&mut self) -> Result<Sleep> {
        if self.closed {
            return Ok(Sleep::Until { readable: Vec::new(), timeout: None });
        }
        self.conduit.prepare_sleep()
    }

    /// Has the conduit stop reading what it was lent from these addresses.
    pub fn stop_reading(&mut self, addresses: Range<usize>) {
        if !self.closed {
            self.conduit.recall(addresses);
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
            ("messages", counts.messages),
            ("bytes", counts.bytes),
            ("received_messages", counts.received_messages),
            ("received_bytes", counts.received_bytes),
            ("requests", counts.requests),
            ("replies", counts.replies),
            ("emulated_ops", counts.emulated),
            ("rdma_ops", counts.rdma),
        ];
        if self.streams.has_rdma {
            counters
                .extend([("diverted_ops", counts.diverted), ("pinned_bytes", counts.pinned_bytes)]);
        }
        counters.extend(self.conduit.counters());
        counters
    }

    pub fn waiting_for(&self) -> Vec<String> {
        let mut lines = self.conduit.waiting_for();
        for (rank, peer) in (0..).zip(&self.streams.peers) {
            let Some(peer) = peer else { continue };
            let is_asking = |ticket| self.streams.tickets[ticket as usize].far == Side::Asked;
            let debts = [
                (!self.streams.credits[Class::Request as usize].may_send(rank), "request credits"),
                (!peer.unacknowledged.is_empty(), "completion of puts or atomics"),
                (!peer.awaited.is_empty(), "data of gets or atomics"),
                (peer.outbox.next_rdma().is_some_and(is_asking), "the key to its memory"),
                (!peer.outbox.is_empty(), "room to send"),
                (
                    peer.delivery.is_awaited(),
                    "word that requests have arrived, to enter a barrier,",
                ),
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
