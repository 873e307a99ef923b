//! What a channel keeps for one peer: what waits to go to it, and what it owes in return.

use std::collections::VecDeque;

use gasline_pshm::copy;

use super::block::Landing;
use super::fence::Delivery;
use super::limits::MAX_SHARED;
use super::outbox::{Outbox, Pool};
use super::remainder::Remainder;
use super::wire::{Op, Queue};
use crate::Rank;
use crate::event::{Event, Pending};
use crate::layout::{Piece, Run};
use crate::platform::Nanos;

/// A get or fetching atomic whose data has not all come.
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
    /// The longest transfer that gains by sharing a message with others.
    pub max_shared: usize,
    /// Whether it is in the channel's list of ready peers, and in that of blocked ones.
    pub is_ready: bool,
    pub is_blocked: bool,
    /// The poll after which something was last sent to it.
    pub epoch: u64,
    /// Whether a client has sent it anything since the last fence.
    pub needs_fence: bool,
    /// Events, each with the number of acknowledgements in a row that it waits for.
    pub unacknowledged: VecDeque<(Pending, u32)>,
    pub acknowledgements_owed: u32,
    pub awaited: VecDeque<Awaited>,
    pub awaited_cost: usize,
    /// About the bytes of RDMA that the conduit has taken and not completed.
    pub posted: usize,
    /// It has refused a key, and is not asked for another before this.
    pub asks_from: Nanos,
    /// For each of its queues, the parts of a record that is arriving.
    pub partial: [Vec<u8>; 3],
    pub delivery: Delivery,
    pub remainder: Option<Box<Remainder>>,
}

impl Peer {
    #[cold]
    pub fn new(max_message: usize, neighbours: &[Rank], rank: Rank) -> Box<Self> {
        let is_neighbour = neighbours.contains(&rank);
        // A message to a neighbour needs no system call, and so costs less than a long copy.
        let max_shared = if is_neighbour { 0 } else { (max_message / 2).min(MAX_SHARED) };
        Box::new(Self {
            outbox: Outbox::new(max_message),
            max_shared,
            is_ready: false,
            is_blocked: false,
            epoch: 0,
            needs_fence: false,
            unacknowledged: VecDeque::new(),
            acknowledgements_owed: 0,
            awaited: VecDeque::new(),
            awaited_cost: 0,
            posted: 0,
            asks_from: 0,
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

    pub fn expect_data(&mut self, run: Run, done: &mut Event) {
        // The peer holds packed data in memory, but bulk data only by reference.
        let cost = 64 + if run.len() <= MAX_SHARED { run.len() } else { 1024 };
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
