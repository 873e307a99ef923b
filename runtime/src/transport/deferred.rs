//! Requests that wait because their sender is not taking its replies.
//!
//! A handler never waits for room to reply. Instead, the reply that uses up the room pauses its
//! peer: that peer's later requests are set aside until there is room again, while all others run.
//! A paused peer soon stops sending, as it gets no credit back or, if it is a neighbour, is told to.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, Release};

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
    requests: VecDeque<Request>,
}

#[derive(Default)]
struct State {
    /// Each is on exactly one of the two lists.
    peers: FxHashMap<Rank, Peer>,
    paused: VecDeque<Rank>,
    runnable: VecDeque<Rank>,
    /// Requests that have been taken, and whose handlers have not returned.
    running: usize,
}

/// Its methods take `tell`, which is called under the lock when a peer is to stop or start sending.
#[derive(Default)]
pub struct Deferred {
    /// Written under the lock.
    summary: AtomicU8,
    state: Mutex<State>,
}

impl Deferred {
    #[inline(always)]
    pub fn is_active(&self) -> bool {
        self.summary.load(Acquire) != 0
    }

    pub fn has_runnable(&self) -> bool {
        self.summary.load(Acquire) & RUNNABLE != 0
    }

    fn publish(&self, state: &State) {
        let bit = |list: &VecDeque<Rank>, bit| if list.is_empty() { 0 } else { bit };
        self.summary.store(bit(&state.paused, PAUSED) | bit(&state.runnable, RUNNABLE), Release);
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
        let mut state = lock(&self.state);
        let peer = state.peers.get_mut(&rank).filter(|peer| peer.is_paused);
        peer.map(|peer| peer.requests.push_back(request())).is_some()
    }

    /// Resumes the peers that have room again. Returns whether there were any.
    pub fn resume(&self, has_room: impl Fn(Rank, u64) -> bool, tell: impl Fn(Rank, bool)) -> bool {
        let Some(mut state) = try_lock(&self.state) else { return false };
        let (State { peers, paused, runnable, .. }, mut resumed) = (&mut *state, false);
        for _ in 0..paused.len().min(PEERS_PER_POLL) {
            let rank = paused.pop_front().expect("the loop is no longer than the list");
            let peer = peers.get_mut(&rank).expect("a listed peer is in the map");
            if !has_room(rank, peer.channels) {
                paused.push_back(rank);
                continue;
            }
            (resumed, peer.is_paused) = (true, false);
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
        let (State { peers, paused, runnable, running }, mut request) = (&mut *state, None);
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
        *running += usize::from(request.is_some());
        self.publish(&state);
        drop(state);
        request.map(run).map(|()| lock(&self.state).running -= 1).is_some()
    }

    /// Whether every request that was set aside has been handled.
    pub fn is_drained(&self) -> bool {
        let state = lock(&self.state);
        state.running == 0 && state.peers.values().all(|peer| peer.requests.is_empty())
    }

    /// For a hang report.
    pub fn paused(&self) -> Vec<Rank> {
        try_lock(&self.state).map(|state| state.paused.clone().into()).unwrap_or_default()
    }
}
