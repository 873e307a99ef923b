//! Gives the places under the bound to the first peers that are used, and later to the busy ones.
//!
//! No traffic waits for any of this. A rank with a free place *offers* it, and the two connect if
//! the peer has one too. A rank with none finds its least used connection, and if a newcomer is far
//! busier, asks the other end to *yield*. That end decides, since only it sees its puts and gets.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use gasline_conduit::Result;

use super::super::Ibv;
use super::super::link::LinkId;
use super::demand::{BUSY, Demand, displaces};
use super::note::{Kind, Note};

/// Making a connection takes about a millisecond of system calls. However traffic shifts, this
/// keeps them to a small part of the time.
const YIELD_GAP: Duration = Duration::from_millis(20);
/// How long after a busy peer has wanted a place the free ones are kept from rare peers.
const KEPT_FOR_BUSY: Duration = Duration::from_secs(1);

/// Who should be connected.
pub struct Places {
    pub demand: Demand,
    /// Offers that have had no answer. Each keeps a place.
    offered: HashSet<LinkId>,
    /// Connections that the peer had no place for. They are offered again only if they are busy.
    declined: HashSet<LinkId>,
    kept_until: Instant,
    next_yield: Instant,
}

impl Places {
    pub fn new(demand: Demand, now: Instant) -> Self {
        let offered = HashSet::new();
        let declined = HashSet::new();
        Self { demand, offered, declined, kept_until: now, next_yield: now }
    }
}

impl Ibv {
    fn places(&mut self) -> &mut Places {
        &mut self.unconnected().places
    }

    /// Whether connection `id` exists, or is on its way.
    fn has_place(&self, id: LinkId) -> bool {
        self.peers[id.peer as usize].links[id.rail].is_some()
            || self.connections.attempts.contains_key(&id)
            || self.connections.is_waiting(id)
    }

    /// Counts an operation that went in datagrams for want of connection `id`, and seeks a place
    /// for that if it is due.
    pub(super) fn note_lack(&mut self, id: LinkId) {
        let free = self.connections.free();
        let places = self.places();
        let has_grown = places.demand.add(id, 1);
        let is_free = free > places.offered.len();
        let is_due = has_grown || is_free && !places.declined.contains(&id);
        if !is_due || places.offered.contains(&id) || self.has_place(id) {
            return;
        }
        let now = Instant::now();
        let places = self.places();
        let score = places.demand.score(id);
        if is_free && (has_grown || now >= places.kept_until) {
            places.offered.insert(id);
            self.tell(id.peer, Note::new(Kind::Offer, id.rail, score));
        } else if has_grown {
            places.demand.age(now);
            let score = places.demand.score(id);
            self.seek_place(score, now);
        }
    }

    /// Asks for the place of the least used connection, if one with `score` displaces that.
    fn seek_place(&mut self, score: u32, now: Instant) {
        let Some(unconnected) = &mut self.unconnected else { return };
        let places = &mut unconnected.places;
        if now < places.next_yield {
            return;
        }
        let least = self.connections.open().min_by_key(|id| places.demand.score(*id));
        let Some(id) = least.filter(|id| displaces(score, places.demand.score(*id))) else {
            return;
        };
        places.next_yield = now + YIELD_GAP;
        places.kept_until = now + KEPT_FOR_BUSY;
        // If it stays open, another is asked next.
        places.demand.presume_busy(id, score);
        self.tell(id.peer, Note::new(Kind::Yield, id.rail, score));
    }

    /// Answers the offer of connection `id`, which has `score` at the peer.
    pub(super) fn take_offer(&mut self, id: LinkId, score: u32) -> Result<()> {
        let now = Instant::now();
        let free = self.connections.free();
        let places = self.places();
        places.demand.age(now);
        let is_kept = score < BUSY && now < places.kept_until;
        let is_crossed = places.offered.contains(&id);
        let is_free = free > places.offered.len();
        let answer = if is_crossed || self.has_place(id) || is_free && !is_kept {
            self.connect_unless_placed(id)?;
            Kind::Accept
        } else if free > 0 && !is_kept {
            Kind::Later
        } else {
            self.seek_place(score, now);
            Kind::Decline
        };
        self.tell(id.peer, Note::new(answer, id.rail, 0));
        Ok(())
    }

    /// Acts on the answer to this rank's offer of connection `id`.
    pub(super) fn take_answer(&mut self, id: LinkId, answer: Kind) -> Result<()> {
        let places = self.places();
        places.offered.remove(&id);
        if answer == Kind::Decline {
            places.declined.insert(id);
            if places.demand.score(id) >= BUSY {
                // The peer may be making room.
                places.kept_until = Instant::now() + KEPT_FOR_BUSY;
            }
        }
        if answer == Kind::Accept { self.connect_unless_placed(id) } else { Ok(()) }
    }

    fn connect_unless_placed(&mut self, id: LinkId) -> Result<()> {
        if self.has_place(id) { Ok(()) } else { self.connect(id) }
    }

    /// Closes connection `id` if one with `score` displaces it here too.
    pub(super) fn consider_yielding(&mut self, id: LinkId, score: u32) {
        let places = self.places();
        places.demand.age(Instant::now());
        if displaces(score, places.demand.score(id)) {
            places.declined.insert(id);
            self.connections.close(id);
        }
    }
}
