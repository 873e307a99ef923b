//! The state of a channel's streams, and the operations that this rank starts on them. There is no
//! I/O here.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;

use crossbeam_utils::CachePadded;
use gasline_conduit::{Atomic, MIN_MESSAGE, Ticket};
use gasline_pshm::{Class, copy};
use slab::Slab;

use super::Target;
use super::arrivals::{Arrivals, Batch};
use super::block::Landing;
use super::credit::{Bounds, Credits, Notice, cost};
use super::fence::{Delivery, Outstanding, Receipts};
use super::outbox::{Bulk, Outbox, Pool};
use super::rdma::RdmaOp;
use super::remainder::Remainder;
use super::wire::{At, Op, Queue};
use crate::Rank;
use crate::event::{Event, Pending};
use crate::layout::{Piece, Run};
use crate::memory::Regions;
use crate::transport::record::{Encoded, Header};

/// A longer transfer is not copied into a frame.
pub const MAX_PACKED: usize = 8 << 10;

/// Unless its source must be free at once, which takes a copy in any case.
pub const MAX_COPIED: usize = 64 << 10;

/// The longest message on any conduit.
pub const MAX_MESSAGE: usize = 1 << 20;

/// The events that may wait for one peer's acknowledgements.
const MAX_UNACKNOWLEDGED: usize = 1 << 16;

/// What the target of a put is given after its data.
pub(crate) enum RemoteCompletion {
    /// The record of an active message. A request is given a number when it is accepted.
    Message { class: Class, record: Vec<u8>, number: Option<u64> },
    /// An atomic in the same region.
    Signal { offset: usize, atomic: Atomic },
}

impl RemoteCompletion {
    pub fn message(class: Class, record: Vec<u8>) -> Self {
        Self::Message { class, record, number: None }
    }

    pub fn class(&self) -> Option<Class> {
        if let Self::Message { class, .. } = self { Some(*class) } else { None }
    }
}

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
        Self { credit, queued: 512 << 10, all_queued: (16 << 20) / channels, message: MAX_MESSAGE }
    }
}

/// The room that an operation takes.
#[derive(Clone, Copy)]
pub struct Need {
    pub transfer: bool,
    pub credit: Option<Class>,
}

/// A get or fetching atomic whose data has not all come.
#[doc(hidden)]
pub struct Awaited {
    pub to: Destination,
    pub cost: usize,
    /// Gets end in order, so of several in a row with one event, only the last holds it.
    done: Option<Pending>,
}

pub enum Destination {
    /// What is still to come.
    Run(Run),
    List(VecDeque<Piece>),
    Block(Box<Landing>),
}

pub struct Peer {
    pub outbox: Outbox,
    /// Whether it is in [`Streams::ready`], and in [`Streams::blocked`].
    pub is_ready: bool,
    pub is_blocked: bool,
    /// The poll after which something was last sent to it.
    pub epoch: u64,
    /// Whether a client has sent it anything since the last fence.
    needs_fence: bool,
    /// Events, each with the number of acknowledgements in a row that it waits for.
    pub unacknowledged: VecDeque<(Pending, u32)>,
    pub acknowledgements_owed: u32,
    pub awaited: VecDeque<Awaited>,
    pub awaited_cost: usize,
    /// About the bytes of RDMA that the conduit has taken and not completed.
    pub posted: usize,
    /// For each of its queues, the parts of a record that is arriving.
    pub partial: [Vec<u8>; 3],
    pub delivery: Delivery,
    pub remainder: Option<Box<Remainder>>,
}

/// For `--stats`.
#[derive(Default)]
pub struct Counts {
    pub messages: u64,
    pub bytes: u64,
    pub received_messages: u64,
    pub received_bytes: u64,
    pub requests: u64,
    pub replies: u64,
    pub emulated: u64,
    pub rdma: u64,
}

pub struct Streams {
    /// Made on first use.
    pub peers: Box<[Option<Box<Peer>>]>,
    max_messages: Box<[u32]>,
    /// The peers for which something has been queued since the last flush.
    pub ready: Vec<Rank>,
    /// The peers for which the conduit had no room, in the order in which they are tried again.
    pub blocked: VecDeque<Rank>,
    /// Counts the polls that end a burst, from 1.
    pub epoch: u64,
    /// Whether the conduit's RDMA is itself messages. A burst of small transfers is then packed.
    pub is_rdma_emulated: bool,
    pub rdma_serves_gets: bool,
    pub pool: Pool,
    pub limits: Limits,
    pub credits: [Credits; 2],
    pub regions: &'static Regions,
    pub arrivals: [Arrivals; 3],
    /// The peers that may not have received all their requests.
    pub undelivered: Vec<Rank>,
    /// By rank.
    pub receipts: Box<[Receipts]>,
    pub outstanding: Arc<CachePadded<Outstanding>>,
    pub tickets: Slab<RdmaOp>,
    /// Where a scattered operation, or the data for one, is put together.
    pub scratch: Vec<u8>,
    pub counts: Counts,
}

/// The events of a put.
pub(crate) struct Tracking<'a> {
    /// None if nobody will ask, as for a Long.
    pub done: Option<&'a mut Event>,
    pub local: Option<&'a mut Event>,
    /// Whether the source must be copied at once, however large.
    pub copy: bool,
}

impl Peer {
    #[cold]
    fn new(max_message: usize) -> Box<Self> {
        Box::new(Self {
            outbox: Outbox::new(max_message),
            is_ready: false,
            is_blocked: false,
            epoch: 0,
            needs_fence: false,
            unacknowledged: VecDeque::new(),
            acknowledgements_owed: 0,
            awaited: VecDeque::new(),
            awaited_cost: 0,
            posted: 0,
            partial: Default::default(),
            delivery: Delivery::default(),
            remainder: None,
        })
    }

    /// Returns whether to ask for an acknowledgement.
    pub fn expect_acknowledgement(&mut self, done: Option<&mut Event>) -> bool {
        let Some(done) = done else { return false };
        match self.unacknowledged.back_mut() {
            Some((pending, count)) if done.is_held_by(pending) && *count < u32::MAX => *count += 1,
            _ => self.unacknowledged.push_back((done.hold(), 1)),
        }
        true
    }

    fn expect_data(&mut self, run: Run, done: &mut Event) {
        // The peer holds packed data in memory, but bulk data only by reference.
        let cost = 64 + if run.len() <= MAX_PACKED { run.len() } else { 1024 };
        self.expect(Destination::Run(run), cost, done);
    }

    #[inline]
    pub fn expect(&mut self, to: Destination, cost: usize, done: &mut Event) {
        let held = self.awaited.back_mut().and_then(|it| it.done.take_if(|it| done.is_held_by(it)));
        self.awaited_cost += cost;
        self.awaited.push_back(Awaited { to, cost, done: held.or_else(|| Some(done.hold())) });
    }

    /// Packs an operation whose data is the local side of a contiguous `run`.
    ///
    /// # Safety
    /// The run's local side is readable.
    #[inline(always)]
    pub unsafe fn pack_run(&mut self, pool: &mut Pool, op: Op, acknowledge: bool, run: Run) {
        // SAFETY: the copy fills the run's length.
        unsafe {
            self.outbox.pack_with(
                pool,
                Queue::Transfers,
                op,
                acknowledge,
                run.len(),
                #[inline(always)]
                |to| copy(to, run.local, run.len()),
            );
        }
    }
}

fn at(target: &Target, run: &Run) -> At {
    At { region: target.region, offset: run.offset as u64 }
}

impl Streams {
    pub fn new(regions: &'static Regions, max_messages: Box<[u32]>, limits: Limits) -> Self {
        Self {
            peers: max_messages.iter().map(|_| None).collect(),
            credits: limits.credit.map(|bounds| Credits::new(bounds, max_messages.len())),
            undelivered: Vec::new(),
            receipts: vec![Receipts::default(); max_messages.len()].into(),
            outstanding: Arc::default(),
            max_messages,
            ready: Vec::new(),
            blocked: VecDeque::new(),
            epoch: 1,
            is_rdma_emulated: false,
            rdma_serves_gets: false,
            pool: Pool::default(),
            limits,
            regions,
            arrivals: Default::default(),
            tickets: Slab::new(),
            scratch: Vec::new(),
            counts: Counts::default(),
        }
    }

    /// The state for `rank`, which is noted as having something to be sent.
    #[inline(always)]
    pub fn peer(&mut self, rank: Rank) -> (&mut Peer, &mut Pool) {
        let peer = match &mut self.peers[rank as usize] {
            Some(peer) => peer,
            none => none.insert(Peer::new(self.max_messages[rank as usize] as usize)),
        };
        if !std::mem::replace(&mut peer.is_ready, true) {
            self.ready.push(rank);
        }
        (peer, &mut self.pool)
    }

    /// The same, for an operation of a client's that the next fence must follow.
    #[inline(always)]
    pub fn peer_to_fence(&mut self, rank: Rank) -> (&mut Peer, &mut Pool) {
        let (peer, pool) = self.peer(rank);
        peer.needs_fence = true;
        (peer, pool)
    }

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

    #[inline(always)]
    pub fn tell(&mut self, class: Class, notice: Option<Notice>) {
        notice.into_iter().for_each(|notice| self.send_credit(class, notice));
    }

    #[inline(never)]
    fn send_credit(&mut self, class: Class, (rank, flow, amount): Notice) {
        let (peer, pool) = self.peer(rank);
        peer.outbox.pack(pool, Queue::Control, Op::Credit(class, flow, amount), false, &[]);
    }

    /// Pays for a message. Returns false for a reply that leaves no room for another.
    #[inline(always)]
    fn spend(&mut self, rank: Rank, class: Class, cost: usize) -> bool {
        let notice = self.credits[class as usize].spend(rank, cost);
        self.tell(class, notice);
        if class == Class::Request {
            self.counts.requests += 1;
            return true;
        }
        self.counts.replies += 1;
        let is_short = self.pool.queued < self.limits.all_queued;
        self.credits[class as usize].may_send(rank)
            && (is_short || self.has_room(rank, Need { transfer: false, credit: Some(class) }))
    }

    /// Queues an active message, and returns what [`spend`](Self::spend) does.
    #[inline(always)]
    pub fn message(&mut self, rank: Rank, class: Class, message: &Encoded<'_>) -> bool {
        let (peer, pool) = self.peer_to_fence(rank);
        let len = message.len();
        if len <= peer.outbox.max_data() {
            let op = Op::Record(class);
            // SAFETY: the message fills its length.
            unsafe {
                peer.outbox
                    .pack_with(pool, Queue::Messages, op, false, len, |to| message.write_padded(to))
            };
        } else {
            peer.outbox.pack_record(
                pool,
                Queue::Messages,
                class,
                &[&message.head(), message.payload],
            );
        }
        if class == Class::Request && peer.delivery.note_request() {
            self.list_undelivered(rank);
        }
        self.report_arrivals(rank, Queue::Messages);
        self.spend(rank, class, cost(class, message.header, len, message.payload))
    }

    pub fn control(&mut self, rank: Rank, parts: [&[u8]; 3]) {
        let (peer, pool) = self.peer(rank);
        peer.outbox.pack_record(pool, Queue::Control, Class::System, &parts);
    }

    /// From now on, barriers wait for `then` if it is a request.
    pub fn accept(&mut self, rank: Rank, then: &mut RemoteCompletion) {
        if let RemoteCompletion::Message { class: Class::Request, number: number @ None, .. } = then
        {
            *number = Some(self.hold_request(rank));
        }
    }

    /// Has `then` follow the put that was just queued, which has a `ticket` if it goes by RDMA.
    /// Returns what [`spend`](Self::spend) does.
    pub fn follow(
        &mut self,
        target: &Target,
        ticket: Option<Ticket>,
        mut then: RemoteCompletion,
        done: Option<&mut Event>,
    ) -> bool {
        self.accept(target.rank, &mut then);
        let price = match &then {
            RemoteCompletion::Message { class, record, .. } => {
                Some((*class, cost(*class, Header::of(record), record.len(), record)))
            }
            RemoteCompletion::Signal { .. } => None,
        };
        match ticket {
            Some(ticket) => self.tickets[ticket as usize].then = Some((then, done.cloned())),
            None => self.complete_remotely(target, then, done),
        }
        price.is_none_or(|(class, cost)| self.spend(target.rank, class, cost))
    }

    pub fn complete_remotely(
        &mut self,
        target: &Target,
        then: RemoteCompletion,
        done: Option<&mut Event>,
    ) {
        match then {
            RemoteCompletion::Message { class, record, number } => {
                let (peer, pool) = self.peer_to_fence(target.rank);
                peer.outbox.pack_record(pool, Queue::Transfers, class, &[&record]);
                self.report_arrivals(target.rank, Queue::Transfers);
                number.into_iter().for_each(|number| self.release_request(target.rank, number));
            }
            RemoteCompletion::Signal { offset, atomic } => {
                let word = Run::contiguous(std::ptr::null_mut(), offset, atomic.ty.size());
                // SAFETY: nothing is fetched.
                unsafe { self.atomic(target, word, atomic, done) }
            }
        }
    }

    /// Returns whether it is large, but its end may gain by waiting to be packed.
    ///
    /// # Safety
    /// The run's local side is readable until local completion.
    #[inline(always)]
    pub unsafe fn put(&mut self, target: &Target, run: Run, tracking: &mut Tracking<'_>) -> bool {
        self.counts.emulated += 1;
        let epoch = self.epoch;
        let (peer, pool) = self.peer_to_fence(target.rank);
        let acknowledge = peer.expect_acknowledgement(tracking.done.as_deref_mut());
        let most = peer.outbox.max_data();
        let mut left = run.len();
        let mut is_last = |run: &Run| {
            left -= run.len();
            left == 0
        };
        if run.len() <= MAX_PACKED || tracking.copy {
            let mut start = 0;
            while start < run.len() {
                let len = peer.outbox.next_piece(Queue::Transfers, run.len() - start);
                let run = Run::contiguous(run.local.wrapping_add(start), run.offset + start, len);
                // SAFETY: the caller's promise.
                unsafe {
                    peer.pack_run(
                        pool,
                        Op::Put(at(target, &run)),
                        is_last(&run) && acknowledge,
                        run,
                    )
                };
                start += len;
            }
        } else {
            let source = run.local as usize;
            let len = run.len();
            let to = Some(at(target, &run));
            let local = tracking.local.as_deref_mut().map(Event::hold);
            let may_lend = acknowledge && local.is_none();
            let bulk = Bulk { source, len, to, acknowledge, may_lend, _local: local };
            // A power of two often just overfills its messages. In a burst, such ends share one.
            let end = len % most;
            if peer.epoch == epoch && (1..=most / 8).contains(&end) && len > most {
                let start = len - end;
                peer.outbox.push_bulk_ahead(pool, Bulk { len: start, acknowledge: false, ..bulk });
                let end = Run::contiguous(run.local.wrapping_add(start), run.offset + start, end);
                // SAFETY: the caller's promise.
                unsafe { peer.pack_run(pool, Op::Put(at(target, &end)), acknowledge, end) };
                peer.outbox.note_end();
                return true;
            }
            peer.outbox.push_bulk(pool, bulk);
        }
        false
    }

    /// # Safety
    /// The run's local side is writable until `done` is done.
    pub unsafe fn get(&mut self, target: &Target, run: Run, done: &mut Event) {
        self.counts.emulated += 1;
        let (peer, pool) = self.peer_to_fence(target.rank);
        let op = Op::Get(at(target, &run), run.len() as u64);
        peer.outbox.pack(pool, Queue::Transfers, op, false, &[]);
        peer.expect_data(run, done);
    }

    /// # Safety
    /// The local side of `word` is null, or takes the old value and is writable until `done` is done.
    pub unsafe fn atomic(
        &mut self,
        target: &Target,
        word: Run,
        atomic: Atomic,
        done: Option<&mut Event>,
    ) {
        self.counts.emulated += 1;
        let (peer, pool) = self.peer_to_fence(target.rank);
        let (fetch, acknowledge) = match done {
            Some(done) if !word.local.is_null() => {
                peer.expect_data(word, done);
                (true, false)
            }
            done => (false, peer.expect_acknowledgement(done)),
        };
        let op = Op::Atomic(at(target, &word), atomic, fetch);
        peer.outbox.pack(pool, Queue::Transfers, op, acknowledge, &[]);
    }

    /// Holds `done` until every peer has received all that the conduit has been given for clients.
    pub fn fence(&mut self, done: &mut Event) {
        for rank in 0..self.peers.len() {
            if self.peers[rank].as_mut().is_some_and(|peer| std::mem::take(&mut peer.needs_fence)) {
                let (peer, pool) = self.peer(rank as Rank);
                peer.expect_acknowledgement(Some(done));
                peer.outbox.pack(pool, Queue::Transfers, Op::Nothing, true, &[]);
            }
        }
    }

    fn repay(&mut self, rank: Rank, class: Class, cost: i64) {
        if let Some(credits) = self.credits.get_mut(class as usize) {
            let notice = credits.repay(rank, cost);
            self.tell(class, notice);
        }
    }

    /// Repays the cost of a request `times` more.
    pub fn adjust_credit(&mut self, request: &[u8], times: i64) {
        let header = Header::of(request);
        let class = Class::Request;
        self.repay(
            header.source(),
            class,
            times * cost(class, header, request.len(), request) as i64,
        );
    }

    fn repay_batch(&mut self, class: Class) {
        while let Some((rank, cost)) = self.arrivals[class as usize].pop_cost() {
            self.repay(rank, class, cost as i64);
        }
    }

    pub fn start_batch(&mut self, class: Class) -> Option<Arc<Batch>> {
        self.repay_batch(class);
        self.arrivals[class as usize].start()
    }

    pub fn end_batch(&mut self, class: Class, number: u64) {
        self.repay_batch(class);
        self.arrivals[class as usize].end(number);
        if class == Class::Request && self.requests().is_drained() {
            self.outstanding.received.store(false, Release);
        }
    }

    pub fn requests(&self) -> &Arrivals {
        &self.arrivals[Class::Request as usize]
    }
}
