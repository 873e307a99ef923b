//! Requests that wait because their sender is not taking its replies.
//!
//! A handler never waits for room to reply. Instead, the reply that uses up the room pauses its
//! peer: that peer's later requests are set aside until there is room again, while all others run.
//! A paused peer soon stops sending, as it gets no credit back or, if it is a neighbour, is told to.
//! Only a barrier can have a paused peer's requests run, and their replies queued.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU8, AtomicUsize};

use rustc_hash::FxHashMap;

use super::record::OwnedRecord;
use crate::Rank;
use crate::sync::{lock, try_lock};

/// The paused peers that one poll looks at, so that its cost does not grow with their number.
const PEERS_PER_POLL: usize = 16;

// The bits of `Deferred::summary`.
const PAUSED: u8 = 1;
const RUNNABLE: u8 = 2;

pub struct Request {
    pub record: OwnedRecord,
    /// The channel that it came on, unless it came through a ring.
    pub channel: Option<usize>,
}

#[derive(Default)]
struct Peer {
    is_paused: bool,
    /// A bit for each channel on which it lacks room for replies.
    channels: u64,
    /// Each with its number.
    requests: VecDeque<(u64, Request)>,
}

impl Peer {
    fn count_before(&self, mark: u64) -> usize {
        self.requests.partition_point(|(number, _)| *number < mark)
    }
}

#[derive(Default)]
struct State {
    /// Each is on exactly one of the two lists.
    peers: FxHashMap<Rank, Peer>,
    paused: VecDeque<Rank>,
    runnable: VecDeque<Rank>,
    /// Requests that are to run although their senders are paused.
    forced: VecDeque<(u64, Request)>,
    /// The numbers of requests that have been taken, and whose handlers have not returned.
    running: Vec<u64>,
    next_number: u64,
}

/// Its methods take `tell`, which is called under the lock when a peer is to stop or start sending.
#[derive(Default)]
pub struct Deferred {
    /// Written under the lock.
    summary: AtomicU8,
    /// The requests that have been set aside and not handled.
    unhandled: AtomicUsize,
    state: Mutex<State>,
}

impl Deferred {
    #[inline]
    pub fn is_active(&self) -> bool {
        self.summary.load(Acquire) != 0
    }

    pub fn has_runnable(&self) -> bool {
        self.summary.load(Acquire) & RUNNABLE != 0
    }

    fn publish(&self, state: &State) {
        let paused = if state.paused.is_empty() { 0 } else { PAUSED };
        let is_runnable = !state.runnable.is_empty() || !state.forced.is_empty();
        self.summary.store(paused | if is_runnable { RUNNABLE } else { 0 }, Release);
    }

    pub fn pause(&self, rank: Rank, channels: u64, tell: impl FnOnce(Rank, bool)) {
        let state = &mut *lock(&self.state);
        let peer = state.peers.entry(rank).or_insert_with(|| {
            state.paused.push_back(rank);
            tell(rank, true);
            Peer::default()
        });
        peer.is_paused = true;
        peer.channels |= channels;
        self.publish(state);
    }

    /// Sets a request aside if `rank` is paused, and returns whether it did.
    pub fn defer(&self, rank: Rank, request: impl FnOnce() -> Request) -> bool {
        let State { peers, next_number, .. } = &mut *lock(&self.state);
        let Some(peer) = peers.get_mut(&rank).filter(|peer| peer.is_paused) else { return false };
        peer.requests.push_back((*next_number, request()));
        *next_number += 1;
        self.unhandled.fetch_add(1, Release);
        true
    }

    /// Resumes the peers that have room again. Returns whether there were any.
    pub fn resume(&self, has_room: impl Fn(Rank, u64) -> bool, tell: impl Fn(Rank, bool)) -> bool {
        let Some(mut state) = try_lock(&self.state) else { return false };
        let State { peers, paused, runnable, .. } = &mut *state;
        let mut resumed = false;
        for _ in 0..paused.len().min(PEERS_PER_POLL) {
            let rank = paused.pop_front().expect("the loop is no longer than the list");
            let peer = peers.get_mut(&rank).expect("a listed peer is in the map");
            if !has_room(rank, peer.channels) {
                paused.push_back(rank);
                continue;
            }
            resumed = true;
            peer.is_paused = false;
            if peer.requests.is_empty() {
                peers.remove(&rank);
                tell(rank, false);
            } else {
                runnable.push_back(rank);
            }
        }
        self.publish(&state);
        resumed
    }

    /// Gives `run` a request of a peer that has been resumed. Returns whether there was one.
    pub fn run_one(&self, tell: impl Fn(Rank, bool), run: impl FnOnce(Request)) -> bool {
        let mut state = lock(&self.state);
        let State { peers, paused, runnable, forced, running, .. } = &mut *state;
        let mut request = forced.pop_front();
        while request.is_none()
            && let Some(rank) = runnable.pop_front()
        {
            let peer = peers.get_mut(&rank).expect("a listed peer is in the map");
            if peer.is_paused {
                paused.push_back(rank);
                continue;
            }
            request = peer.requests.pop_front();
            if peer.requests.is_empty() {
                peers.remove(&rank);
                tell(rank, false);
            } else {
                runnable.push_back(rank);
            }
        }
        running.extend(request.as_ref().map(|(number, _)| *number));
        self.publish(&state);
        drop(state);
        let Some((number, request)) = request else { return false };
        run(request);
        lock(&self.state).running.retain(|other| *other != number);
        self.unhandled.fetch_sub(1, Release);
        true
    }

    /// Whether every request that was set aside has been handled.
    #[inline]
    pub fn is_drained(&self) -> bool {
        self.unhandled.load(Acquire) == 0
    }

    /// A number that follows those of the requests which have been set aside so far.
    pub fn mark(&self) -> u64 {
        lock(&self.state).next_number
    }

    /// How many of the members' requests from before the mark have yet to be handled.
    pub fn count_before(&self, mark: u64, is_member: impl Fn(Rank) -> bool) -> usize {
        let state = lock(&self.state);
        let members = state.peers.iter().filter(|(rank, _)| is_member(**rank));
        let waiting = members.map(|(_, peer)| peer.count_before(mark)).sum::<usize>();
        let taken = state.forced.iter().map(|(number, _)| number).chain(&state.running);
        waiting + taken.filter(|number| **number < mark).count()
    }

    /// Lets those run.
    pub fn force(&self, mark: u64, is_member: impl Fn(Rank) -> bool) {
        let state = &mut *lock(&self.state);
        for (_, peer) in state.peers.iter_mut().filter(|(rank, _)| is_member(**rank)) {
            state.forced.extend(peer.requests.drain(..peer.count_before(mark)));
        }
        self.publish(state);
    }

    /// For a hang report.
    pub fn paused(&self) -> Vec<Rank> {
        try_lock(&self.state).map(|state| state.paused.clone().into()).unwrap_or_default()
    }
}
