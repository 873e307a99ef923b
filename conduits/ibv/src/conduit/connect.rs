//! Connects to a peer on first use.
//!
//! A rank that has work for a peer makes its end of the connection, and sends a request to connect
//! until it gets an answer. Whoever gets either of these handshakes joins its own end to the
//! sender's. A rank posts work only when it knows that the other end is joined, from an answer or a
//! message. Every step can be repeated, so handshakes may be lost, doubled or crossed.
//!
//! Both ranks count the connections that they have closed between them. A handshake carries that
//! *generation*, so a late one is not taken for the next connection's.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use gasline_conduit::nics::digest;
use gasline_conduit::{Error, Rank, Result, TICK, Transit};

use super::Ibv;
use super::connector::{End, Goal, Outcome, Partner, Product, Task};
use super::link::{Link, LinkId, State, Use};
use super::listener::{Handshake, Kind};
use super::rail::Rail;
use super::socket::Destination;
use super::verbs::sys;

/// The wait before a request is first repeated, and between two looks at the timers.
pub const FIRST_WAIT: Duration = Duration::from_millis(10);
/// Well under the least time in which the watchdog gives up.
const LONGEST_WAIT: Duration = TICK.saturating_mul(4);

/// A sender that finds the receive queue empty waits 0.64 ms.
const NOT_READY_WAIT: u8 = 12;
/// And tries for as long as the peer keeps saying so, which shows that it is alive.
const NOT_READY_RETRIES: u8 = 7;

/// Who wants a connection.
#[derive(Clone, Copy, Default)]
pub struct Wish {
    /// Whether this rank has work for it.
    pub is_ours: bool,
    /// The peer's end, once it has sent a handshake.
    pub theirs: Option<u32>,
}

enum Stage {
    /// The connector has the end.
    Working,
    Made(End),
    /// The end is joined, and so is in a link.
    Joined,
}

/// A connection that has its place under the bound, and is not ready yet.
pub struct Attempt {
    /// Who wants it.
    pub wish: Wish,
    /// Whether it began before the peer had an end.
    pub is_outgoing: bool,
    /// Whether the peer's end is known to be joined.
    is_answered: bool,
    stage: Stage,
    /// When to ask again.
    due: Instant,
    wait: Duration,
}

impl Ibv {
    /// Asks for a connection, unless that has been done.
    #[cold]
    pub(super) fn connect(&mut self, id: LinkId) -> Result<()> {
        if let Some(attempt) = self.connections.attempts.get_mut(&id) {
            attempt.wish.is_ours = true;
        } else if self.connections.wish(id, None) {
            self.make_room()?;
        }
        Ok(())
    }

    /// Starts on a connection that has been given a place.
    pub(super) fn begin(&mut self, id: LinkId, wish: Wish) {
        let is_outgoing = wish.theirs.is_none();
        let is_answered = id.peer == self.rank;
        let stage = Stage::Working;
        let due = Instant::now();
        let wait = FIRST_WAIT;
        self.connections
            .attempts
            .insert(id, Attempt { wish, is_outgoing, is_answered, stage, due, wait });
        self.connections.outgoing += usize::from(is_outgoing);
        self.start_task(id, None, wish.theirs);
    }

    fn start_task(&self, id: LinkId, end: Option<End>, theirs: Option<u32>) {
        let partner = match theirs {
            _ if id.peer == self.rank => Partner::Itself,
            Some(number) => Partner::Number(number),
            None => Partner::Unknown,
        };
        self.start_connector(id, Goal::End { end, partner });
    }

    /// Starts to find the way for datagrams to a peer.
    #[cold]
    pub(super) fn look_up(&self, id: LinkId) {
        self.start_connector(id, Goal::Address);
    }

    fn start_connector(&self, id @ LinkId { peer, rail }: LinkId, goal: Goal) {
        let [here, there] =
            [self.rank, peer].map(|at| &self.plan.ranks[at as usize].addresses[rail]);
        let maker = self.rails[rail].maker.clone();
        let reads = here.reads.min(there.reads);
        // Numbers of queue pairs are reused. A stray packet of any other connection, be it of
        // another job, pair of ranks or generation, is then out of sequence and has no effect.
        let generation = self.peers[peer as usize].generations[rail];
        let pair = [self.rank.min(peer), self.rank.max(peer)];
        let first_packet = digest((self.job, pair, rail, generation)) as u32 & 0xff_ffff;
        let attributes = sys::ibv_qp_attr {
            port_num: maker.port.number,
            pkey_index: maker.port.site.pkey_index,
            qp_access_flags: Rail::remote_access(self.plan.atomics),
            ah_attr: maker.port.path(here, there),
            path_mtu: here.mtu.min(there.mtu).into(),
            rq_psn: first_packet,
            sq_psn: first_packet,
            max_dest_rd_atomic: reads,
            max_rd_atomic: reads,
            min_rnr_timer: NOT_READY_WAIT,
            rnr_retry: NOT_READY_RETRIES,
            timeout: self.settings.ack_timeout,
            retry_cnt: self.settings.retries,
            ..Default::default()
        };
        self.connector.start(Task { id, maker, goal, attributes });
    }

    /// Goes on with what the connector has made.
    #[cold]
    pub(super) fn take_outcomes(&mut self) -> Result<()> {
        for Outcome { id, product, retries } in self.connector.outcomes() {
            self.counts.connect_retries += retries;
            match product.inspect_err(|_| _ = self.connections.abandon(id))? {
                Product::End(end) => self.resume(id, end)?,
                Product::Address(address) => {
                    if let Some(unconnected) = &mut self.unconnected {
                        unconnected.learn_address(id.peer, address);
                    }
                }
            }
        }
        Ok(())
    }

    /// Goes on with an attempt whose end the connector has given back.
    fn resume(&mut self, id: LinkId, end: End) -> Result<()> {
        let Some(attempt) = self.connections.attempts.get_mut(&id) else { return Ok(()) };
        attempt.due = Instant::now() + attempt.wait;
        match (end.is_joined, attempt.wish.theirs) {
            (false, None) => {
                attempt.stage = Stage::Made(end);
                return self.send_handshake(id, Kind::Request);
            }
            (false, theirs) => {
                self.start_task(id, Some(end), theirs);
                return Ok(());
            }
            (true, _) => attempt.stage = Stage::Joined,
        }
        let is_answered = attempt.is_answered;
        let LinkId { peer, rail } = id;
        let pending = VecDeque::with_capacity(self.sizes.link_depth as usize);
        self.peers[peer as usize].links[rail] = Some(Box::new(Link::new(end, pending)));
        self.counts.connections += 1;
        self.log.push(format!("connected to rank {peer} on {}", self.rails[rail].port));
        if is_answered {
            self.confirm(id);
        }
        // An answer is answered too, which saves the peer a request of its own.
        self.send_handshake(id, Kind::Answer)
    }

    /// Acts on a datagram of `len` bytes in a listener's buffer.
    #[cold]
    pub(super) fn receive_handshake(&mut self, rail: usize, index: u32, len: u32) -> Result<()> {
        let handshake = self.listeners[rail].receive(index, len);
        let handshake =
            handshake.map_err(|cause| self.rails[rail].port.failure("post a receive", cause))?;
        let Some((handshake, kind)) =
            handshake.filter(|it| (it.0.rank as usize) < self.peers.len())
        else {
            self.counts.drops += 1;
            return Ok(());
        };
        let id = LinkId { peer: handshake.rank, rail };
        let peer = handshake.rank as usize;
        let ahead = handshake.generation.wrapping_sub(self.peers[peer].generations[rail]);
        if (ahead, kind) == (0, Kind::Closed) || ahead == 1 {
            self.note_peer_end_gone(id)?;
        }
        if kind == Kind::Closed || { handshake.generation } != self.peers[peer].generations[rail] {
            return Ok(());
        }
        if self.peers[peer].links[rail].is_some() {
            if kind == Kind::Answer {
                self.confirm(id);
                return Ok(());
            }
            return self.send_handshake(id, Kind::Answer);
        }
        let theirs = Some(handshake.queue_pair);
        let Some(attempt) = self.connections.attempts.get_mut(&id) else {
            return if self.connections.wish(id, theirs) { self.make_room() } else { Ok(()) };
        };
        attempt.wish.theirs = theirs;
        attempt.is_answered |= kind == Kind::Answer;
        if let Stage::Made(end) = std::mem::replace(&mut attempt.stage, Stage::Working) {
            self.start_task(id, Some(end), theirs);
        }
        Ok(())
    }

    /// Notes that the peer's end of a link is joined.
    #[inline]
    pub(super) fn confirm(&mut self, id @ LinkId { peer, rail }: LinkId) {
        let link = self.peers[peer as usize].link(rail);
        if matches!(link.state, State::Opening) {
            link.state = State::Ready;
            if self.connections.complete(id).is_ours {
                link.last_use = Use::Awaited;
            }
            self.watchdog.forget(peer);
        }
    }

    /// Asks again where an answer is overdue, or gives up. It follows a poll, and `is_idle` says
    /// whether that found nothing.
    pub(super) fn repeat_requests(&mut self, now: Instant, is_idle: bool) -> Result<()> {
        let is_sent = |attempt: &Attempt| !matches!(attempt.stage, Stage::Working);
        if now >= self.watchdog.due() {
            let awaited =
                self.connections.attempts.iter().filter(|(_, it)| it.wish.is_ours && is_sent(it));
            let awaited = awaited.map(|(id, _)| id.peer);
            let probe = |peer| self.directory.probe(peer);
            let verdict = self.watchdog.tick(now, awaited, is_idle, |_| Transit::NONE, probe);
            verdict.map_err(|error| self.give_up(error))?;
        }
        let mut overdue = Vec::new();
        for (id, attempt) in &mut self.connections.attempts {
            if is_sent(attempt) && attempt.due <= now {
                attempt.wait = (attempt.wait * 2).min(LONGEST_WAIT);
                attempt.due = now + attempt.wait;
                overdue.push(*id);
            }
        }
        self.counts.retransmits += overdue.len() as u64;
        overdue.into_iter().try_for_each(|id| self.send_handshake(id, Kind::Request))
    }

    /// Drops an attempt on the peer that the watchdog's `error` names.
    fn give_up(&mut self, error: Error) -> Error {
        let Error::Peer { rank, cause } = error else { return error };
        let id = self.connections.attempts.keys().find(|id| id.peer == rank);
        let id @ LinkId { rail, .. } = *id.expect("only awaited peers are given up");
        self.connections.abandon(id);
        let port = &self.rails[rail].port;
        let cause = format!("a request to connect on {port} (see GASLINE_IBV_PORTS) had {cause}");
        let error = port.fault().map_or(Error::Peer { rank, cause }, Error::Local);
        if let Some(link) = &mut self.peers[rank as usize].links[rail] {
            link.state = State::Failed(error.clone());
        }
        error
    }

    /// Tells the peer about this rank's end, which is in a link or has been made.
    pub(super) fn send_handshake(
        &mut self,
        id @ LinkId { peer, rail }: LinkId,
        kind: Kind,
    ) -> Result<()> {
        let to = &self.peers[peer as usize];
        let end = match (&to.links[rail], self.connections.attempts.get(&id)) {
            _ if peer == self.rank => return Ok(()),
            (Some(link), _) => &link.end,
            (None, Some(Attempt { stage: Stage::Made(end), .. })) => end,
            _ => return Ok(()),
        };
        let handshake = Handshake {
            job: self.job,
            rank: self.rank,
            queue_pair: end.queue_pair.number(),
            generation: to.generations[rail],
            kind: kind as u8,
        };
        let number = self.plan.ranks[peer as usize].addresses[rail].listener;
        let sent =
            self.listeners[rail].send(Destination { address: &end.address, number }, handshake);
        sent.map_err(|cause| self.rails[rail].port.failure("send a datagram", cause))
    }

    /// What this rank awaits in order to connect to `peer`, for a hang report.
    pub(super) fn describe_connecting(&self, peer: Rank) -> Option<String> {
        (0..self.rails.len()).find_map(|rail| {
            match self.connections.attempts.get(&LinkId { peer, rail }) {
                Some(Attempt { stage: Stage::Working, .. }) => {
                    Some("the kernel to find a route".into())
                }
                Some(_) => Some(format!(
                    "an answer to a request to connect ({})",
                    self.watchdog.describe(peer)
                )),
                None => (self.connections.is_waiting(LinkId { peer, rail }))
                    .then(|| "another connection to close (GASLINE_IBV_MAX_CONNECTIONS)".into()),
            }
        })
    }
}
