//! Keeps a channel's connections under a bound, by closing the least used when another is needed.
//! Most traffic needs none (see [`unconnected`](super::unconnected)).
//!
//! Closing takes both ranks, since either may have work under way that the other cannot see. Each
//! stops posting, lets its work complete, and sends a last message. It destroys its end once that
//! has been delivered and the peer's has come, so no message is left in a queue pair.
//!
//! Ranks cannot deadlock over places. At most half of a rank's wait for a peer to find one, and
//! the others open and close with no further place. A connection is not closed before the work that
//! it was made for has started, so every wait ends.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use gasline_conduit::Result;

use super::Ibv;
use super::connect::{Attempt, FIRST_WAIT, Wish};
use super::link::{LinkId, State, Use};
use super::listener::Kind;

/// The connections of a host, which its ranks and their channels divide: 2 GiB of queue pairs.
const PER_HOST: usize = 32 << 10;
/// The least that a channel gets by default.
const FEWEST: usize = 32;

/// How long a connection is kept for work that does not come, and how long a peer may take to
/// close one before another is tried.
const PATIENCE: Duration = Duration::from_millis(100);

/// The default bound of one channel, on a host whose ranks have `channels` in all.
pub fn default_bound(channels: usize) -> usize {
    (PER_HOST / channels).max(FEWEST)
}

/// Every connection that has a place, or waits for one.
pub struct Connections {
    /// The number of places.
    pub bound: usize,
    /// The most that have been taken at once.
    pub peak: usize,
    /// Those that are being made.
    pub attempts: HashMap<LinkId, Attempt>,
    /// How many of those began before the peer had a place.
    pub outgoing: usize,
    /// Those in use. The next to be considered for closing is first.
    open: VecDeque<LinkId>,
    /// Those that are being closed, and since when.
    closing: Vec<(LinkId, Instant)>,
    /// Those that have no place.
    wishes: HashMap<LinkId, Wish>,
    /// Their order, for this rank's wishes and for its peers'. One may be in both.
    queues: [VecDeque<LinkId>; 2],
    /// Which queue is served next.
    turn: usize,
    timers_due: Instant,
}

impl Connections {
    /// No connections, and room for `bound`.
    pub fn new(bound: usize) -> Self {
        let timers_due = Instant::now();
        Self {
            bound,
            peak: Default::default(),
            attempts: Default::default(),
            outgoing: Default::default(),
            open: Default::default(),
            closing: Default::default(),
            wishes: Default::default(),
            queues: Default::default(),
            turn: Default::default(),
            timers_due,
        }
    }

    /// The places that are taken.
    pub fn count(&self) -> usize {
        self.attempts.len() + self.open.len() + self.closing.len()
    }

    /// The places that are neither taken nor wished for.
    pub fn free(&self) -> usize {
        self.bound.saturating_sub(self.count() + self.wishes.len())
    }

    /// Those in use.
    pub fn open(&self) -> impl Iterator<Item = LinkId> {
        self.open.iter().copied()
    }

    /// Whether any connection is being waited for, made or closed.
    #[inline]
    pub fn is_changing(&self) -> bool {
        !(self.attempts.is_empty() && self.closing.is_empty() && self.wishes.is_empty())
    }

    /// Whether `id` waits for a place.
    pub fn is_waiting(&self, id: LinkId) -> bool {
        self.wishes.contains_key(&id)
    }

    /// Queues a wish: the peer's if its end is given, else this rank's. Returns whether it is new.
    pub fn wish(&mut self, id: LinkId, theirs: Option<u32>) -> bool {
        let wish = self.wishes.entry(id).or_default();
        let is_new = match theirs {
            Some(number) => wish.theirs.replace(number).is_none(),
            None => !std::mem::replace(&mut wish.is_ours, true),
        };
        self.queues[usize::from(theirs.is_some())].extend(is_new.then_some(id));
        is_new
    }

    /// How many more of this rank's own wishes may be started.
    fn outgoing_room(&self) -> usize {
        (self.bound / 2).saturating_sub(self.outgoing)
    }

    /// Takes the next wish that may have a free place.
    fn next_wish(&mut self) -> Option<(LinkId, Wish)> {
        for queue in [self.turn, 1 - self.turn] {
            while (queue == 1 || self.outgoing_room() > 0)
                && let Some(id) = self.queues[queue].pop_front()
            {
                // A peer's entry can outlast its wish, and must not start a later one of ours.
                if let Entry::Occupied(wish) = self.wishes.entry(id)
                    && (queue == 0 || wish.get().theirs.is_some())
                {
                    self.turn = 1 - queue;
                    return Some((id, wish.remove()));
                }
            }
        }
        None
    }

    /// How many connections should be closing, so that the wishes get places.
    fn shortfall(&mut self) -> usize {
        for queue in &mut self.queues {
            while queue.pop_front_if(|id| !self.wishes.contains_key(id)).is_some() {}
        }
        let startable = self.queues[0].len().min(self.outgoing_room()) + self.queues[1].len();
        startable.min(self.bound.div_ceil(4))
    }

    /// Ends an attempt that has failed, and frees its place.
    pub fn abandon(&mut self, id: LinkId) -> Wish {
        let Some(attempt) = self.attempts.remove(&id) else { return Wish::default() };
        self.outgoing -= usize::from(attempt.is_outgoing);
        attempt.wish
    }

    /// Ends an attempt that has succeeded.
    pub fn complete(&mut self, id: LinkId) -> Wish {
        self.open.push_back(id);
        self.abandon(id)
    }

    /// Starts to close a connection, unless it is closing.
    pub fn close(&mut self, id: LinkId) {
        if let Some(at) = self.open.iter().position(|open| *open == id) {
            self.open.remove(at);
            self.closing.push((id, Instant::now()));
        }
    }

    /// Frees the place of a connection that has been closed, or has broken.
    pub fn forget(&mut self, id: LinkId) {
        self.close(id);
        self.closing.retain(|(closing, _)| *closing != id);
    }
}

impl Ibv {
    /// Advances whatever is being waited for, made or closed. It follows a poll, and `is_idle` says
    /// whether that found nothing.
    #[cold]
    pub(super) fn tend_connections(&mut self, is_idle: bool) -> Result<()> {
        let now = Instant::now();
        if now >= self.connections.timers_due {
            self.connections.timers_due = now + FIRST_WAIT / 2;
            self.repeat_requests(now, is_idle)?;
        }
        for at in (0..self.connections.closing.len()).rev() {
            let (id, since) = self.connections.closing[at];
            self.advance_closing(id, now - since >= PATIENCE)?;
        }
        self.make_room()
    }

    /// Gives the free places to wishes, and starts to free more if any are left waiting.
    pub(super) fn make_room(&mut self) -> Result<()> {
        while self.connections.count() < self.connections.bound {
            let Some((id, wish)) = self.connections.next_wish() else { return Ok(()) };
            self.begin(id, wish);
            self.connections.peak = self.connections.peak.max(self.connections.count());
        }
        let now = Instant::now();
        let closing = self.connections.closing.iter().filter(|(_, since)| now - *since < PATIENCE);
        for _ in closing.count()..self.connections.shortfall() {
            let Some(id) = self.least_used() else { break };
            self.connections.close(id);
            self.advance_closing(id, false)?;
        }
        Ok(())
    }

    /// The first open connection that has been idle since it was last considered, or else the first.
    fn least_used(&mut self) -> Option<LinkId> {
        let open = &mut self.connections.open;
        for _ in 0..open.len() {
            let link = self.peers[open[0].peer as usize].link(open[0].rail);
            match link.last_use {
                Use::Old if link.pending.is_empty() => break,
                Use::Recent => link.last_use = Use::Old,
                _ => {}
            }
            open.rotate_left(1);
        }
        open.front().copied()
    }

    fn advance_closing(
        &mut self,
        id @ LinkId { peer, rail }: LinkId,
        is_overdue: bool,
    ) -> Result<()> {
        let link = self.peers[peer as usize].link(rail);
        if matches!(link.state, State::Ready) && (link.last_use != Use::Awaited || is_overdue) {
            link.state = State::Draining;
        }
        match link.state {
            State::Draining
                if link.pending.is_empty() && self.rails[rail].requests.admits(peer) =>
            {
                link.state = State::Closing;
                self.send_last_message(id)
            }
            State::Closing if link.has_last_message && link.pending.is_empty() => self.destroy(id),
            _ => Ok(()),
        }
    }

    /// Acts on the news that the peer has destroyed its end, which may have taken with it the
    /// acknowledgement of this rank's last message.
    pub(super) fn note_peer_end_gone(&mut self, id @ LinkId { peer, rail }: LinkId) -> Result<()> {
        let link = self.peers[peer as usize].links[rail].as_deref();
        match link.is_some_and(|link| link.is_finished()) {
            true => self.destroy(id),
            false => Ok(()),
        }
    }

    /// Destroys a link that [is finished](super::link::Link::is_finished).
    pub(super) fn destroy(&mut self, id @ LinkId { peer: rank, rail }: LinkId) -> Result<()> {
        self.send_handshake(id, Kind::Closed)?;
        let peer = &mut self.peers[rank as usize];
        let unacknowledged = peer.links[rail].take().map_or(0, |link| link.pending.len());
        self.rails[rail].requests.give(rank, unacknowledged as u32);
        peer.generations[rail] = peer.generations[rail].wrapping_add(1);
        if rail == peer.primary() {
            // Every message has been read in both directions, and the peer does the same.
            peer.credits = self.sizes.window as u8;
            peer.owed = 0;
            if let Some(unconnected) = &mut self.unconnected {
                unconnected.note_closed(rank, peer.generations[rail]);
            }
        }
        self.connections.forget(id);
        self.counts.closed_connections += 1;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(peer: u32) -> LinkId {
        LinkId { peer, rail: 0 }
    }

    #[test]
    fn the_default_bound_depends_on_the_host_and_not_on_the_job() {
        for channels in [1, 2, 128, 128 * 4, 256 * 4] {
            assert!(channels * default_bound(channels) <= 32_768);
        }
        assert_eq!(default_bound(128), 256);
    }

    #[test]
    fn own_wishes_take_half_of_the_places_and_turns_with_those_of_peers() {
        let mut connections = Connections::new(4);
        for peer in 0..4 {
            assert!(connections.wish(id(peer), None) && !connections.wish(id(peer), None));
        }
        assert!(connections.wish(id(9), Some(1)) && connections.wish(id(3), Some(1)));
        let order = std::iter::from_fn(|| {
            let (LinkId { peer, .. }, wish) = connections.next_wish()?;
            connections.outgoing += usize::from(wish.theirs.is_none());
            Some(peer)
        });
        assert_eq!(Vec::from_iter(order), [0, 9, 1, 3]);
        assert_eq!(connections.shortfall(), 0);
    }

    #[test]
    fn a_wish_that_was_shared_leaves_no_way_past_the_limit_on_own_wishes() {
        let mut connections = Connections::new(2);
        let id = id(1);
        assert!(connections.wish(id, None) && connections.wish(id, Some(7)));
        assert!(connections.next_wish().is_some());
        // That connection is closed and wanted again, while another waits for its answer.
        connections.outgoing = 1;
        assert!(connections.wish(id, None) && connections.next_wish().is_none());
        connections.outgoing = 0;
        assert!(connections.next_wish().is_some());
    }
}
