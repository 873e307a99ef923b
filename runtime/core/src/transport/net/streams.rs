//! The state of a channel's streams, and the operations that this rank starts on them. There is no
//! I/O here.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;

use gasline_conduit::{Atomic, Ticket};
use gasline_pshm::CachePadded;
use gasline_pshm::Class;
use slab::Slab;

use super::arrivals::{Arrivals, Batch};
use super::credit::{Credits, Notice, cost};
use super::fence::{Outstanding, Receipts};
use super::keys::Asking;
use super::leases::Leases;
use super::limits::{Limits, MAX_PACKED, Need};
use super::outbox::{Bulk, Pool};
use super::peer::Peer;
use super::rdma::RdmaOp;
use super::wire::{At, Op, Queue};
use super::{Means, Target};
use crate::Rank;
use crate::event::Event;
use crate::layout::Run;
use crate::memory::{RegionId, Regions};
use crate::transport::record::{Encoded, Header};

/// What the target of a put is given after its data.
pub(crate) enum RemoteCompletion {
    /// The record of an active message. A request is given a number when it is accepted.
    Message { class: Class, record: Vec<u8>, number: Option<u64> },
    /// An atomic on a word of the same rank.
    Signal { region: RegionId, offset: usize, atomic: Atomic },
}

impl RemoteCompletion {
    pub fn message(class: Class, record: Vec<u8>) -> Self {
        Self::Message { class, record, number: None }
    }

    pub fn class(&self) -> Option<Class> {
        if let Self::Message { class, .. } = self { Some(*class) } else { None }
    }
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
    /// Those that were meant for RDMA, and went in messages after all.
    pub diverted: u64,
    /// What RDMA has moved to or from registered memory outside the segments.
    pub pinned_bytes: u64,
}

pub struct Streams {
    /// Made on first use.
    pub peers: Box<[Option<Box<Peer>>]>,
    max_messages: Box<[u32]>,
    pub neighbours: &'static [Rank],
    /// The peers for which something has been queued since the last flush.
    pub ready: Vec<Rank>,
    /// The peers for which the conduit had no room, in the order in which they are tried again.
    pub blocked: VecDeque<Rank>,
    /// Counts the polls that end a burst, from 1.
    pub epoch: u64,
    pub has_rdma: bool,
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
    pub leases: Leases,
    pub asking: Asking,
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
            neighbours: &[],
            ready: Vec::new(),
            blocked: VecDeque::new(),
            epoch: 1,
            has_rdma: false,
            is_rdma_emulated: false,
            rdma_serves_gets: false,
            pool: Pool::default(),
            limits,
            regions,
            arrivals: Default::default(),
            tickets: Slab::new(),
            leases: Leases::default(),
            asking: Asking::default(),
            scratch: Vec::new(),
            counts: Counts::default(),
        }
    }

    /// The state for `rank`, which is noted as having something to be sent.
    #[inline(always)]
    pub fn peer(&mut self, rank: Rank) -> (&mut Peer, &mut Pool) {
        let peer = match &mut self.peers[rank as usize] {
            Some(peer) => peer,
            none => {
                let max_message = self.max_messages[rank as usize] as usize;
                none.insert(Peer::new(max_message, self.neighbours, rank))
            }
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

    /// Whether a transfer of `len` bytes is best packed with others, if it goes in messages.
    #[inline]
    pub fn is_small(&self, target: &Target, len: usize) -> bool {
        let shares = |peer: &Peer| peer.epoch == self.epoch && len <= peer.max_shared;
        len <= MAX_PACKED
            || ((target.means != Means::Rdma || self.is_rdma_emulated)
                && self.peers[target.rank as usize].as_deref().is_some_and(shares))
    }

    #[inline(always)]
    pub fn tell(&mut self, class: Class, notice: Option<Notice>) {
        notice.into_iter().for_each(|notice| self.send_credit(class, notice));
    }

    #[inline(never)]
    fn send_credit(&mut self, class: Class, Notice { rank, flow, amount }: Notice) {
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

    pub fn control(&mut self, rank: Rank, queue: Queue, parts: [&[u8]; 3]) {
        let (peer, pool) = self.peer(rank);
        peer.outbox.pack_record(pool, queue, Class::System, &parts);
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
            RemoteCompletion::Signal { region, offset, atomic } => {
                let word = Run::contiguous(std::ptr::null_mut(), offset, atomic.ty.size());
                // SAFETY: nothing is fetched.
                unsafe { self.atomic(&Target { region, ..*target }, word, atomic, done) }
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
        let is_small = self.is_small(target, run.len());
        let (peer, pool) = self.peer_to_fence(target.rank);
        let acknowledge = peer.expect_acknowledgement(tracking.done.as_deref_mut());
        let most = peer.outbox.max_data();
        let mut left = run.len();
        let mut is_last = |run: &Run| {
            left -= run.len();
            left == 0
        };
        if is_small || tracking.copy {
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
            let may_pass = peer.epoch == epoch && !target.is_fenced;
            if may_pass && (1..=most / 8).contains(&end) && len > most {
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
                self.follow_transfers(rank as Rank, done);
            }
        }
    }

    pub fn follow_transfers(&mut self, rank: Rank, done: &mut Event) {
        let (peer, pool) = self.peer(rank);
        peer.expect_acknowledgement(Some(done));
        peer.outbox.pack(pool, Queue::Transfers, Op::Nothing, true, &[]);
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
