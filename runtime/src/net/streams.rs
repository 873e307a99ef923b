//! The state of every stream, and the operations that this rank starts on them. There is no I/O here.

use std::collections::VecDeque;

use gasline_conduit::Atomic;
use gasline_pshm::{Class, copy_strided};
use slab::Slab;

use super::arrivals::Arrivals;
use super::outbox::{Bulk, Item, Outbox, Pool};
use super::rdma::RdmaOp;
use super::run::Run;
use super::serve::Regions;
use super::wire::{At, Op, Spacing};
use super::{Region, Target};
use crate::Rank;
use crate::event::{Event, Pending};

/// A longer transfer is not copied into a frame.
pub const MAX_PACKED: usize = 8 << 10;

/// What follows a put's data.
pub(crate) enum Notice {
    Message(Class, Vec<u8>),
    /// An atomic in the same region.
    Signal {
        offset: usize,
        atomic: Atomic,
    },
}

/// What one rank may ask of another, in bytes.
#[derive(Clone, Copy)]
pub struct Limits {
    /// Requests that the peer has yet to handle.
    pub credit: usize,
    /// Unsent to one peer; and likewise asked of it and not yet answered.
    pub queued: usize,
    /// Unsent to all peers.
    pub all_queued: usize,
}

/// A get or fetching atomic that has not been answered in full.
pub struct Awaited {
    /// What is still to come.
    pub run: Run,
    pub cost: usize,
    pub _done: Pending,
}

pub struct Peer {
    pub outbox: Outbox,
    /// Whether it is in [`Streams::unsettled`].
    pub is_listed: bool,
    /// The poll after which something was last sent to it.
    pub epoch: u64,
    /// Whether it has been sent anything since the last fence.
    pub needs_fence: bool,
    pub credit_used: usize,
    pub credit_owed: usize,
    /// Events, each with the number of acknowledgements in a row that it waits for.
    pub unacknowledged: VecDeque<(Pending, u32)>,
    pub acknowledgements_owed: u32,
    pub awaited: VecDeque<Awaited>,
    pub awaited_cost: usize,
    /// The parts of a record that is arriving.
    pub partial: Vec<u8>,
}

/// The operations that this rank has started, for `--stats`.
#[derive(Default)]
pub struct Counts {
    pub requests: u64,
    pub replies: u64,
    pub emulated: u64,
    pub rdma: u64,
}

pub struct Streams {
    /// Made on first use.
    pub peers: Box<[Option<Box<Peer>>]>,
    max_messages: Box<[u32]>,
    /// The peers that have something to be sent.
    pub unsettled: Vec<Rank>,
    pub pool: Pool,
    pub limits: Limits,
    pub regions: Regions,
    pub arrivals: [Arrivals; 3],
    pub tickets: Slab<RdmaOp>,
    pub counts: Counts,
}

/// What a request's record costs. The fixed part bounds the replies that small ones can draw.
pub fn credit_cost(len: usize) -> usize {
    len + 248
}

/// The events of a put.
pub struct Tracking<'a> {
    /// None if nobody will ask, as for a Long.
    pub done: Option<&'a mut Event>,
    pub local: Option<&'a mut Event>,
    /// Whether the source must be copied at once, however large.
    pub copy: bool,
}

impl Peer {
    /// Gives back what a burst has left in its queues, so that an idle peer stays small.
    pub fn trim(&mut self) {
        fn trim<T>(queue: &mut VecDeque<T>) {
            if queue.is_empty() {
                queue.shrink_to(4);
            }
        }
        trim(&mut self.outbox.items);
        trim(&mut self.unacknowledged);
        trim(&mut self.awaited);
    }

    /// Returns whether to ask for an acknowledgement.
    fn expect_acknowledgement(&mut self, done: Option<&mut Event>) -> bool {
        let Some(done) = done else { return false };
        match self.unacknowledged.back_mut() {
            Some((pending, count)) if done.is_held_by(pending) && *count < u32::MAX => *count += 1,
            _ => self.unacknowledged.push_back((done.hold(), 1)),
        }
        true
    }

    fn expect_data(&mut self, run: Run, done: &mut Event) {
        // The peer holds a packed answer in memory, but a bulk one only by reference.
        let cost = 64 + if run.count > 1 || run.len() <= MAX_PACKED { run.len() } else { 1024 };
        self.awaited_cost += cost;
        self.awaited.push_back(Awaited { run, cost, _done: done.hold() });
    }

    /// Packs the elements that start at `source`, side by side.
    ///
    /// # Safety
    /// Each element is readable.
    pub unsafe fn pack_elements(
        &mut self,
        pool: &mut Pool,
        (op, acknowledge): (Op, bool),
        source: (*const u8, isize),
        (element, count): (usize, usize),
    ) {
        let len = element * count;
        let head = op.head(acknowledge, len);
        let frame = self.outbox.frame(pool, head.len() + len);
        frame.extend_from_slice(&head);
        frame.reserve(len);
        // SAFETY: the copy fills the `len` bytes just reserved.
        unsafe {
            copy_strided(
                (frame.as_mut_ptr().add(frame.len()), element as isize),
                source,
                element,
                count,
            );
            frame.set_len(frame.len() + len);
        }
    }
}

fn at(region: Region, offset: usize) -> At {
    At { region, offset: offset as u64 }
}

fn spacing(run: &Run) -> Spacing {
    Spacing {
        stride: run.remote_stride as i64,
        element: run.element as u32,
        count: run.count as u32,
    }
}

impl Streams {
    pub fn new(max_messages: Box<[u32]>, limits: Limits) -> Self {
        Self {
            peers: max_messages.iter().map(|_| None).collect(),
            max_messages,
            unsettled: Vec::new(),
            pool: Pool::default(),
            limits,
            regions: Regions::default(),
            arrivals: Default::default(),
            tickets: Slab::new(),
            counts: Counts::default(),
        }
    }

    /// The state for `rank`, which is noted as having something to be sent.
    #[inline(always)]
    pub fn peer(&mut self, rank: Rank) -> (&mut Peer, &mut Pool) {
        let peer = self.peers[rank as usize].get_or_insert_with(|| {
            Box::new(Peer {
                outbox: Outbox::new(self.max_messages[rank as usize] as usize),
                is_listed: false,
                epoch: 0,
                needs_fence: false,
                credit_used: 0,
                credit_owed: 0,
                unacknowledged: VecDeque::new(),
                acknowledgements_owed: 0,
                awaited: VecDeque::new(),
                awaited_cost: 0,
                partial: Vec::new(),
            })
        });
        if !std::mem::replace(&mut peer.is_listed, true) {
            self.unsettled.push(rank);
        }
        (peer, &mut self.pool)
    }

    /// Whether one more operation, of any size, may start.
    #[inline]
    pub fn has_room(&self, rank: Rank, needs_credit: bool) -> bool {
        let Limits { credit, queued, all_queued } = self.limits;
        self.peers[rank as usize].as_ref().is_none_or(|peer| {
            (peer.outbox.queued == 0 || self.pool.queued < all_queued)
                && peer.outbox.queued < queued
                && peer.awaited_cost < queued
                && !(needs_credit && peer.credit_used >= credit)
        })
    }

    #[inline]
    pub fn record(&mut self, rank: Rank, class: Class, parts: [&[u8]; 2]) {
        self.counts.requests += u64::from(class == Class::Request);
        self.counts.replies += u64::from(class == Class::Reply);
        let (peer, pool) = self.peer(rank);
        if class == Class::Request {
            peer.credit_used += credit_cost(parts[0].len() + parts[1].len());
        }
        peer.needs_fence |= class != Class::System;
        peer.outbox.pack_record(pool, class, parts);
    }

    pub fn notify(&mut self, target: Target, notice: Notice, done: Option<&mut Event>) {
        match notice {
            Notice::Message(class, record) => self.record(target.rank, class, [&[], &record]),
            Notice::Signal { offset, atomic } => self.atomic(target, offset, atomic, done),
        }
    }

    /// # Safety
    /// The run's local side is readable until local completion.
    #[inline]
    pub unsafe fn put(&mut self, target: Target, run: Run, tracking: &mut Tracking<'_>) {
        self.counts.emulated += 1;
        let (peer, pool) = self.peer(target.rank);
        peer.needs_fence = true;
        let acknowledge = peer.expect_acknowledgement(tracking.done.as_deref_mut());
        let most = peer.outbox.max_data();
        if run.count > 1 {
            let mut left = run.count;
            for run in run.chunks(most / run.element) {
                left -= run.count;
                let op = Op::PutStrided(at(target.region, run.offset), spacing(&run));
                let (source, shape) =
                    ((run.local.cast_const(), run.local_stride), (run.element, run.count));
                // SAFETY: the caller's promise.
                unsafe { peer.pack_elements(pool, (op, acknowledge && left == 0), source, shape) };
            }
        } else if run.len() <= MAX_PACKED || tracking.copy {
            for start in (0..run.len()).step_by(most) {
                let len = most.min(run.len() - start);
                let op = Op::Put(at(target.region, run.offset + start));
                let last = start + len == run.len();
                let source = (run.local.wrapping_add(start).cast_const(), 0);
                // SAFETY: the caller's promise.
                unsafe { peer.pack_elements(pool, (op, acknowledge && last), source, (len, 1)) };
            }
        } else {
            let bulk = Bulk {
                source: run.local as usize,
                len: run.len(),
                to: Some(at(target.region, run.offset)),
                acknowledge,
                local: tracking.local.as_deref_mut().map(Event::hold),
            };
            peer.outbox.push(pool, Item::Bulk(bulk));
        }
    }

    /// # Safety
    /// The run's local side is writable until `done` is done.
    pub unsafe fn get(&mut self, target: Target, run: Run, done: &mut Event) {
        self.counts.emulated += 1;
        let (peer, pool) = self.peer(target.rank);
        let at = at(target.region, run.offset);
        let op = match run.count {
            1 => Op::Get(at, run.len() as u64),
            _ => Op::GetStrided(at, spacing(&run)),
        };
        peer.needs_fence = true;
        peer.outbox.pack(pool, op, false, [&[]; 2]);
        peer.expect_data(run, done);
    }

    pub fn atomic(
        &mut self,
        target: Target,
        offset: usize,
        atomic: Atomic,
        done: Option<&mut Event>,
    ) {
        self.counts.emulated += 1;
        let (peer, pool) = self.peer(target.rank);
        let acknowledge = peer.expect_acknowledgement(done);
        peer.needs_fence = true;
        let op = Op::Atomic(at(target.region, offset), atomic, false);
        peer.outbox.pack(pool, op, acknowledge, [&[]; 2]);
    }

    /// # Safety
    /// `word` is a run of one word, whose local side is writable until `done` is done.
    pub unsafe fn fetch_atomic(
        &mut self,
        target: Target,
        word: Run,
        atomic: Atomic,
        done: &mut Event,
    ) {
        self.counts.emulated += 1;
        let (peer, pool) = self.peer(target.rank);
        peer.needs_fence = true;
        let op = Op::Atomic(at(target.region, word.offset), atomic, true);
        peer.outbox.pack(pool, op, false, [&[]; 2]);
        peer.expect_data(word, done);
    }

    /// Holds `done` until every peer has received all that a client has sent it by messages.
    pub fn fence(&mut self, done: &mut Event) {
        for rank in 0..self.peers.len() {
            if self.peers[rank].as_mut().is_some_and(|peer| std::mem::take(&mut peer.needs_fence)) {
                let (peer, pool) = self.peer(rank as Rank);
                peer.expect_acknowledgement(Some(done));
                peer.outbox.pack(pool, Op::Nothing, true, [&[]; 2]);
            }
        }
    }

    /// Notes that a request of `len` bytes from `rank` has been handled.
    pub fn repay(&mut self, rank: Rank, len: usize) {
        let Some(peer) = &mut self.peers[rank as usize] else { return };
        peer.credit_owed += credit_cost(len);
        if peer.credit_owed >= self.limits.credit / 4 {
            let (peer, pool) = self.peer(rank);
            let credit = Op::Credit(std::mem::take(&mut peer.credit_owed) as u32);
            peer.outbox.pack(pool, credit, false, [&[]; 2]);
        }
    }
}
