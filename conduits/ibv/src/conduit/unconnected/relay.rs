//! Atomics for a peer that is not connected.
//!
//! The processor's atomics are not atomic with the adapter's. So the word's owner is asked to post
//! the work request itself, on its connection to itself, and sends the old value back.

use std::collections::VecDeque;

use gasline_conduit::transfer::Pending;
use gasline_conduit::{Rank, Result, Sink};
use slab::Slab;

use super::super::Ibv;
use super::super::batch::Local;
use super::super::link::LinkId;
use super::super::memory::RailPool;
use super::super::verbs::sys;
use super::note::{Kind, Note};

/// An atomic that this rank has asked for.
struct Asked {
    id: LinkId,
    /// The registered word that takes the old value.
    fetched: *mut u64,
    pending: Pending,
}

/// An atomic that a peer has asked for.
struct Request {
    source: Rank,
    note: Note,
}

/// The atomics of both kinds that are under way.
pub struct Relays {
    asked: Slab<Asked>,
    /// Those of peers that wait for room on this rank's connection to itself.
    waiting: VecDeque<Request>,
    /// Those that are on it, each with the sequence number of its work request.
    posted: VecDeque<(u16, Request)>,
    /// A word for each work request that the connection can hold.
    results: RailPool,
}

impl Relays {
    pub fn new(results: RailPool) -> Self {
        Self { asked: Slab::new(), waiting: VecDeque::new(), posted: VecDeque::new(), results }
    }

    /// Queues a peer's request.
    pub fn accept(&mut self, source: Rank, note: Note) {
        self.waiting.push_back(Request { source, note });
    }

    /// Whether any has yet to complete.
    pub fn is_busy(&self) -> bool {
        !(self.asked.is_empty() && self.waiting.is_empty() && self.posted.is_empty())
    }
}

impl Ibv {
    /// Has the peer of `id` do the atomic `request`. The rail admits another request to it.
    ///
    /// # Safety
    /// `local` names an aligned word, which is writable until `pending` is completed.
    pub(in super::super) unsafe fn relay(
        &mut self,
        id: LinkId,
        request: sys::ibv_send_wr,
        local: sys::ibv_sge,
        pending: Pending,
    ) {
        let fetched = std::ptr::with_exposed_provenance_mut(local.addr as usize);
        let number = self.unconnected().relays.asked.insert(Asked { id, fetched, pending }) as u32;
        let is_add = request.opcode == sys::IBV_WR_ATOMIC_FETCH_AND_ADD;
        // SAFETY: the members of the union are plain words.
        let atomic = unsafe { request.wr.atomic };
        let note = Note {
            key: atomic.rkey,
            address: atomic.remote_addr,
            operands: [atomic.compare_add, atomic.swap],
            ..Note::new(if is_add { Kind::Add } else { Kind::CompareSwap }, id.rail, number)
        };
        self.rails[id.rail].requests.take(id.peer);
        self.counts.relayed_atomics += 1;
        self.tell(id.peer, note);
        self.note_lack(id);
    }

    /// Completes the atomic that `note` answers.
    pub(super) fn take_fetched(&mut self, note: Note, sink: &mut dyn Sink) {
        let asked = self.unconnected().relays.asked.try_remove(note.number as usize);
        let Some(Asked { id, fetched, pending }) = asked else { return };
        self.rails[id.rail].requests.give(id.peer, 1);
        // SAFETY: as promised to `relay`, and the atomic has left the table. The write is volatile
        // because the adapter also writes to the word that takes the values which nobody wants.
        unsafe {
            fetched.write_volatile(note.operands[0]);
            self.transfers.complete(pending, sink);
        }
    }

    /// Posts peers' atomics, as far as there is room.
    pub(super) fn post_relayed(&mut self) -> Result<()> {
        let id = LinkId { peer: self.rank, rail: self.plan.home(self.rank) };
        while !self.unconnected().relays.waiting.is_empty()
            && self.can_start(id.peer, id.rail, 1)?
            && let Some(relayed) = self.unconnected().relays.waiting.pop_front()
        {
            let Note { key, address, operands: [compare_add, swap], .. } = relayed.note;
            let opcode = match relayed.note.kind() {
                Some(Kind::Add) => sys::IBV_WR_ATOMIC_FETCH_AND_ADD,
                _ => sys::IBV_WR_ATOMIC_CMP_AND_SWP,
            };
            let mut request = sys::ibv_send_wr { opcode, ..Default::default() };
            request.wr.atomic.remote_addr = address;
            request.wr.atomic.rkey = key;
            request.wr.atomic.compare_add = compare_add;
            request.wr.atomic.swap = swap;
            let sequence = self.peers[id.peer as usize].link(id.rail).next_sequence();
            let place = self.result_place(sequence);
            let relays = &mut self.unconnected().relays;
            let local = Local::Registered(relays.results.part(place, 8));
            relays.posted.push_back((sequence, relayed));
            // SAFETY: no other request on the connection has that word, which outlives it.
            unsafe { self.start(id, request, local, Some(Pending::default())) }?;
        }
        Ok(())
    }

    fn result_place(&self, sequence: u16) -> u32 {
        debug_assert!(self.sizes.link_depth.is_power_of_two());
        u32::from(sequence) % self.sizes.link_depth
    }

    /// Answers the peers whose atomics are among the `count` work requests from `first` that have
    /// completed on this rank's connection to itself.
    pub(in super::super) fn answer_relayed(&mut self, rail: usize, first: u16, count: u16) {
        if self.unconnected.is_none() || rail != self.plan.home(self.rank) {
            return;
        }
        let is_complete = |(sequence, _): &mut (u16, _)| sequence.wrapping_sub(first) < count;
        while let Some((sequence, Request { source, note })) =
            self.unconnected().relays.posted.pop_front_if(is_complete)
        {
            let place = self.result_place(sequence);
            let word = self.unconnected().relays.results.pool.buffer(place);
            // SAFETY: the buffer is aligned, and the adapter has finished with it.
            let operands = [unsafe { word.cast::<u64>().read_volatile() }, 0];
            self.tell(source, Note { operands, ..Note::new(Kind::Fetched, rail, note.number) });
        }
    }
}
