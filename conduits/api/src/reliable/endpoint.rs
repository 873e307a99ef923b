//! One rank's end of every stream: routes frames to peers and runs their timers.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use crate::Rank;

use super::congestion::PingBudget;
use super::peer::Peer;
use super::pool::Pool;
use super::sender::Sender;
use super::wire::{Codec, Frame, HEADER, Header, Kind};
use super::{Counters, Message, NEVER, Network, Output, SECOND, Time};

/// The silence after which a peer is handed to [`Endpoint::take_suspects`].
const SUSPICION: Time = 2 * SECOND;

/// The protocol's state on one rank. No call costs more for having more idle peers.
pub struct Endpoint<N: Network> {
    /// What carries its datagrams.
    pub network: N,
    /// What it has done.
    pub counters: Counters,
    codec: Codec,
    /// Made on first contact.
    peers: Vec<Option<Box<Peer<N::Route>>>>,
    /// Peers that may have something to send.
    listed: Vec<Rank>,
    /// An entry may be early, and is dead unless it matches the peer's `scheduled`.
    timers: BinaryHeap<Reverse<(Time, Rank)>>,
    suspects: Vec<Rank>,
    /// Peers whose messages may hold loans.
    borrowers: Vec<Rank>,
    pub(super) ping_budget: PingBudget,
    /// Separate, so that unacknowledged messages and early arrivals cannot starve each other.
    pub(super) outgoing: Pool,
    pub(super) incoming: Pool,
}

impl<N: Network> Endpoint<N> {
    /// `budget` bounds the bytes buffered in each direction, beyond one message for each peer.
    pub fn new(rank: Rank, ranks: usize, secret: &[u8; 16], budget: usize, network: N) -> Self {
        Self {
            network,
            counters: Counters::default(),
            codec: Codec::new(rank, secret),
            peers: std::iter::repeat_with(|| None).take(ranks).collect(),
            listed: Vec::new(),
            timers: BinaryHeap::new(),
            suspects: Vec::new(),
            borrowers: Vec::new(),
            ping_budget: PingBudget::default(),
            outgoing: Pool::new(budget),
            incoming: Pool::new(budget),
        }
    }

    /// Makes sure that `rank` has state, and that the next flush serves it.
    fn touch(&mut self, rank: Rank) {
        let peer =
            self.peers[rank as usize].get_or_insert_with(|| new_peer(&mut self.network, rank));
        if !std::mem::replace(&mut peer.listed, true) {
            self.listed.push(rank);
        }
    }

    fn peer(&self, rank: Rank) -> Option<&Peer<N::Route>> {
        self.peers[rank as usize].as_deref()
    }

    /// Queues a message, or returns false if there is no room. `clock` is read only when enough
    /// has been queued to fill a system call, which then need not wait for the flush.
    pub fn send(&mut self, to: Rank, message: Message<'_>, clock: impl Fn() -> Time) -> bool {
        self.touch(to);
        let Some(peer) = &mut self.peers[to as usize] else { return false };
        let len = message.len();
        let is_loan = matches!(message, Message::Parts(.., loan) if !loan.is_empty());
        let accepted = peer.sender.push(message, &mut self.outgoing);
        if is_loan && !std::mem::replace(&mut peer.borrows, true) {
            self.borrowers.push(to);
        }
        if accepted && peer.sender.has_burst(HEADER + len) {
            let now = clock();
            self.serve(to, now, now);
        }
        accepted
    }

    /// Replaces the loans among `addresses` by copies.
    pub fn recall(&mut self, addresses: &Range<usize>) {
        self.borrowers.retain(|rank| {
            self.peers[*rank as usize].as_mut().is_some_and(|peer| {
                peer.sender.recall(addresses, &mut self.outgoing);
                peer.borrows = peer.sender.backlog() > 0;
                peer.borrows
            })
        });
    }

    /// Asks `rank` for a sign of life, even if pings are scarce, so that its silence has a meaning.
    pub fn ping(&mut self, rank: Rank) {
        self.touch(rank);
        self.peers[rank as usize].iter_mut().for_each(|peer| peer.ping_now());
    }

    /// Stops pinging and acknowledging `rank`, which has left.
    pub fn forget(&mut self, rank: Rank) {
        if let Some(peer) = &mut self.peers[rank as usize] {
            peer.reply_wanted = false;
            peer.silent_since = None;
            peer.receiver.take_ack();
        }
    }

    /// Takes one datagram, or several that the kernel merged. A flush should follow.
    pub fn receive(&mut self, mut bytes: &[u8], now: Time, mut deliver: impl FnMut(Rank, &[u8])) {
        loop {
            let opened = self.codec.open(bytes);
            let known = |(frame, _): &(Frame, _)| (frame.header.source as usize) < self.peers.len();
            let Some((frame, rest)) = opened.filter(known) else {
                self.counters.drops += 1;
                return;
            };
            self.counters.drops += u64::from(!self.take(&frame, now, &mut deliver));
            if rest.is_empty() {
                return;
            }
            bytes = rest;
        }
    }

    /// Acts on a frame, and returns whether it was of use.
    fn take(&mut self, frame: &Frame<'_>, now: Time, mut deliver: impl FnMut(Rank, &[u8])) -> bool {
        let Header { source, number, .. } = frame.header;
        self.touch(source);
        let Some(peer) = &mut self.peers[source as usize] else { return false };
        // Any frame shows that the peer is alive, and if this rank's frames do not reach it, the
        // peer is the one to report that. But one that is still asking to connect cannot yet
        // acknowledge anything, and counting its requests would hide that from both ends.
        if frame.kind != Kind::Connect {
            peer.reply_wanted = false;
            peer.silent_since = None;
        }
        let mut reply = |kind| {
            self.network.reply(source, &self.codec.seal(source, Header::new(kind, number), &[]));
            self.counters.datagrams += 1;
        };
        peer.take_deferred_ack(&mut self.outgoing, &mut self.ping_budget);
        let header = &frame.header;
        let pool = &mut self.outgoing;
        let pings = &mut self.ping_budget;
        match frame.kind {
            Kind::Data => {
                let deliver = |message: &[u8]| deliver(source, message);
                return (peer.try_defer_ack(header, now)
                    || peer.acknowledge(header, None, now, pool, pings))
                    && peer.receiver.data(frame, now + N::ACK_DELAY, &mut self.incoming, deliver);
            }
            Kind::Ack => return peer.acknowledge(header, Some(frame.body), now, pool, pings),
            Kind::Ping => peer.receiver.ping(frame.header.serial),
            Kind::Connect => reply(Kind::Accept),
            Kind::Accept if peer.path.is_improved_by(number as usize) => {
                let routes = self.network.routes(source);
                let Some(route) = routes.get(number as usize) else { return false };
                peer.path.adopt(number as usize, *route, self.network.datagram_size(route));
            }
            Kind::Accept => {}
            Kind::Measure => reply(Kind::Measured),
            Kind::Measured => peer.path.measured(number as usize),
        }
        true
    }

    /// A [`flush`](Self::flush) for a caller that has not read the `clock`. Somebody usually waits for
    /// a lone message, so that leaves before any other work is done.
    pub fn flush_promptly(&mut self, clock: impl Fn() -> Time) {
        let Self { codec, network, counters, ping_budget, peers, listed, .. } = self;
        let Some(&rank) = listed.first() else { return };
        let mut out = Output { peer: rank, now: 0, codec, network, counters, ping_budget };
        let peer = peers[rank as usize].as_mut();
        let has_sent = peer.is_some_and(|peer| peer.send_lone(&mut out, &clock));
        let now = if has_sent { out.now } else { clock() };
        self.flush(now);
    }

    /// Whether a [`flush`](Self::flush) would send something that should not wait for the next.
    pub fn is_flush_urgent(&self) -> bool {
        let is_urgent = |peer: &Peer<_>| peer.sender.has_work() || peer.receiver.deadline() == 0;
        self.listed.iter().filter_map(|rank| self.peer(*rank)).any(is_urgent)
    }

    /// Sends what earlier calls made ready.
    pub fn flush(&mut self, now: Time) {
        for at in 0..self.listed.len() {
            let rank = self.listed[at];
            self.peers[rank as usize].iter_mut().for_each(|peer| peer.listed = false);
            self.serve(rank, now, now);
        }
        self.listed.clear();
    }

    /// Runs the timers that have expired.
    pub fn expire(&mut self, now: Time) {
        if self.next_timer() <= now {
            self.run_timers(now, now);
        }
    }

    /// Sends the acknowledgements that are being delayed, since waking for them would cost
    /// more, and returns when [`expire`](Self::expire) next has work.
    pub fn settle(&mut self, now: Time) -> Time {
        self.flush(now);
        self.run_timers(now, now + N::ACK_DELAY);
        self.next_timer()
    }

    /// When [`expire`](Self::expire) may next have work.
    pub fn next_timer(&self) -> Time {
        self.timers.peek().map_or(NEVER, |Reverse((at, _))| *at)
    }

    /// Serves each peer that has a timer up to `horizon`, once.
    fn run_timers(&mut self, now: Time, horizon: Time) {
        let mut due = Vec::new();
        while let Some(&Reverse((at, rank))) = self.timers.peek() {
            let Some(peer) = &mut self.peers[rank as usize] else { break };
            let live = peer.scheduled == at;
            // Looking ahead, also drop timers that were cancelled, to save a wake-up.
            if at > horizon && (horizon == now || live && peer.deadline() <= at) {
                break;
            }
            self.timers.pop();
            if live {
                peer.scheduled = NEVER;
                peer.sender.shrink_if_idle();
                let silent = peer.silent_since.is_some_and(|since| now - since >= SUSPICION);
                if silent && !std::mem::replace(&mut peer.suspected, true) {
                    self.suspects.push(rank);
                }
                due.push(rank);
            }
        }
        due.into_iter().for_each(|rank| self.serve(rank, now, horizon));
    }

    fn serve(&mut self, rank: Rank, now: Time, ack_by: Time) {
        let Self { codec, network, counters, ping_budget, peers, outgoing, .. } = self;
        let Some(peer) = &mut peers[rank as usize] else { return };
        peer.take_deferred_ack(outgoing, ping_budget);
        peer.serve(ack_by, &mut Output { peer: rank, now, codec, network, counters, ping_budget });
        let deadline = peer.deadline();
        if deadline < peer.scheduled {
            peer.scheduled = deadline;
            self.timers.push(Reverse((deadline, rank)));
        }
    }

    /// Peers that have not answered for a while. One that stays silent is returned again.
    pub fn take_suspects(&mut self) -> Vec<Rank> {
        for rank in &self.suspects {
            self.peers[*rank as usize].iter_mut().for_each(|peer| peer.suspected = false);
        }
        std::mem::take(&mut self.suspects)
    }

    /// Whether [`take_suspects`](Self::take_suspects) would return any.
    pub fn has_suspects(&self) -> bool {
        !self.suspects.is_empty()
    }

    /// Since when `rank` has owed an answer and said nothing.
    pub fn silent_since(&self, rank: Rank) -> Option<Time> {
        self.peer(rank)?.silent_since
    }

    /// The route that is known to lead to `rank`.
    pub fn route(&self, rank: Rank) -> Option<N::Route> {
        self.peer(rank)?.path.route()
    }

    /// The messages to `rank` that are not known to have arrived.
    pub fn backlog(&self, rank: Rank) -> usize {
        self.peer(rank).map_or(0, |peer| peer.sender.backlog())
    }

    /// Whether every message is known to have arrived.
    pub fn is_drained(&self) -> bool {
        self.outgoing.lent() == 0
    }
}

#[cold]
fn new_peer<N: Network>(network: &mut N, rank: Rank) -> Box<Peer<N::Route>> {
    let profile = network.profile(rank);
    let sender = Sender::new(profile.max_message, profile.window, N::ACK_DELAY);
    let mut peer = Box::new(Peer::new(sender));
    if let Some(route) = profile.certain {
        peer.path.adopt(0, route, network.datagram_size(&route));
    }
    peer
}
