//! The calls that are waiting for a response.

use std::sync::{Arc, Mutex};

use slab::Slab;

use crate::Rank;
use crate::event::Pending;
use crate::hot_lock::HotLock;
use crate::sync::lock;

/// Where the bytes of a response go.
pub type Response = Arc<Mutex<Vec<u8>>>;

struct Call {
    rank: Rank,
    response: Option<Response>,
    _done: Pending,
}

#[derive(Default)]
#[doc(hidden)]
pub struct Calls(HotLock<Slab<Call>>);

impl Calls {
    /// Returns the ticket that `rank` must name in its response, until which `done` is held.
    pub fn open(&self, rank: Rank, done: Pending, response: Option<Response>) -> u32 {
        self.0.lock().insert(Call { rank, response, _done: done }) as u32
    }

    /// Returns whether the response was expected.
    pub fn complete(&self, ticket: u32, source: Rank, bytes: Vec<u8>) -> bool {
        let mut calls = self.0.lock();
        if calls.get(ticket as usize).is_none_or(|call| call.rank != source) {
            return false;
        }
        let call = calls.remove(ticket as usize);
        drop(calls);
        if let Some(response) = &call.response {
            *lock(response) = bytes;
        }
        true
    }

    /// The ranks that owe a response with bytes in it, for a hang report. It waits for no lock.
    pub fn awaited(&self) -> std::collections::BTreeSet<Rank> {
        let calls = self.0.try_lock();
        let all = calls.iter().flat_map(|calls| calls.iter());
        all.filter(|(_, call)| call.response.is_some()).map(|(_, call)| call.rank).collect()
    }
}
