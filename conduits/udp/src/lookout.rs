//! Gives the peers that the protocol finds silent to the [`Watchdog`], and answers the probes of others.
//!
//! Silence is held against a peer only if neither end is behind with its socket. A rank that has
//! unread datagrams, or whose socket has just overflowed, judges no peer, since the reply may be
//! among them. It also leaves its peers' probes open, so that they see it as paused.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::time::Instant;

use gasline_conduit::liveness::{Listener, PeerState, Signatures, TcpProbe};
use gasline_conduit::{Error, Rank, Result, TICK, Transit, Watchdog};

use crate::link::Link;
use gasline_conduit::reliable::{Endpoint, MILLISECOND, NEVER, Network, SECOND, Time};

const ANSWER_PROBES_EVERY: Time = 10 * MILLISECOND;
const PING_SUCCESSOR_EVERY: Time = 3 * SECOND;
/// How long a rank counts as behind after an overflow. Every probe sees a pause of this length.
const OVERFLOW_PAUSE: Time = 1500 * MILLISECOND;

pub struct Lookout {
    watchdog: Watchdog,
    listener: Listener,
    signatures: Signatures,
    /// The next rank, if it is on another host. Any partition cuts the ring that these form, so
    /// it is noticed even if no message is outstanding.
    successor: Option<Rank>,
    /// The peers that the watchdog has, each with the time at which it fell silent.
    suspects: BTreeMap<Rank, Time>,
    /// The socket's count of datagrams that it had no room for, and whether that rose lately.
    overflows: u32,
    overflowed: bool,
    run_at: Time,
    tick_at: Time,
    ping_successor_at: Time,
}

impl Lookout {
    pub fn new(
        watchdog: Watchdog,
        listener: Listener,
        signatures: Signatures,
        successor: Option<Rank>,
    ) -> Self {
        Self {
            watchdog,
            listener,
            signatures,
            successor,
            suspects: BTreeMap::new(),
            overflows: 0,
            overflowed: false,
            run_at: 0,
            tick_at: 0,
            ping_successor_at: successor.map_or(NEVER, |_| PING_SUCCESSOR_EVERY),
        }
    }

    /// The descriptor that announces a probe, unless probes are being left open.
    pub fn fd(&self) -> Option<RawFd> {
        self.listener.fd().filter(|_| !self.overflowed)
    }

    /// When [`run`](Self::run) next has work that no descriptor announces.
    pub fn deadline(&self, endpoint: &Endpoint<Link>) -> Time {
        let idle = self.suspects.is_empty() && !endpoint.has_suspects() && !self.overflowed;
        let tick_at = if idle { NEVER } else { self.tick_at };
        tick_at.min(self.ping_successor_at).max(self.run_at)
    }

    /// Does what is due. Fails if a peer is dead or has been unreachable for too long.
    ///
    /// The caller has just read the socket until it was empty, and has flushed the replies.
    #[inline]
    pub fn run(&mut self, endpoint: &mut Endpoint<Link>, now: Time) -> Result<()> {
        if now >= self.run_at {
            self.run_due(endpoint, now)?;
            endpoint.flush(now);
        }
        Ok(())
    }

    #[cold]
    fn run_due(&mut self, endpoint: &mut Endpoint<Link>, now: Time) -> Result<()> {
        let overflows = endpoint.network.socket.overflows();
        self.overflowed = std::mem::replace(&mut self.overflows, overflows) != overflows;
        if self.overflowed {
            self.run_at = now + OVERFLOW_PAUSE;
            self.suspects.keys().for_each(|rank| self.watchdog.excuse(*rank));
            return Ok(());
        }
        self.run_at = now + ANSWER_PROBES_EVERY;
        self.listener.close_probes();
        if now >= self.ping_successor_at {
            self.ping_successor_at = self.successor.map_or(NEVER, |_| now + PING_SUCCESSOR_EVERY);
            self.successor.into_iter().for_each(|rank| endpoint.ping(rank));
        }
        if now >= self.tick_at {
            self.tick_at = now + TICK.as_nanos() as Time;
            self.tick(endpoint, now)?;
        }
        Ok(())
    }

    fn tick(&mut self, endpoint: &mut Endpoint<Link>, now: Time) -> Result<()> {
        // A peer may send without ever polling. Its probe is kept, since each new one would take
        // another place in its listener's backlog.
        self.suspects.retain(|&rank, since| {
            endpoint.silent_since(rank) == Some(*since)
                || self.watchdog.finding(rank) == Some(PeerState::Paused)
        });
        for rank in endpoint.take_suspects() {
            self.suspects.extend(endpoint.silent_since(rank).map(|since| (rank, since)));
        }
        let awaited = self.suspects.keys().copied();
        let probe = |rank| {
            let mut addresses = addresses(endpoint, rank);
            let port = endpoint.network.directory.endpoint(rank).tcp_port;
            addresses.iter_mut().for_each(|address| address.set_port(port));
            TcpProbe::new(addresses, self.signatures.of(rank))
        };
        match self.watchdog.tick(Instant::now(), awaited, true, |_| Transit::NONE, probe) {
            Err(Error::Peer { rank, .. }) => return Err(self.give_up(endpoint, rank, now)),
            other => other?,
        }
        for &rank in self.suspects.keys() {
            match self.watchdog.finding(rank) {
                None | Some(PeerState::Paused) => {}
                // It owes this rank nothing, so whether it ended well is for the launcher to say.
                Some(PeerState::Ended) if endpoint.backlog(rank) == 0 => {
                    endpoint.forget(rank);
                    self.successor.take_if(|successor| *successor == rank);
                }
                Some(PeerState::Ended) if endpoint.route(rank).is_some() => {
                    return Err(self.give_up(endpoint, rank, now));
                }
                Some(_) => endpoint.ping(rank),
            }
        }
        Ok(())
    }

    /// What is known of the silence of `rank`.
    pub fn remark(&self, rank: Rank) -> &'static str {
        match self.watchdog.finding(rank) {
            None => "",
            Some(PeerState::Paused) => "; it is stopped, behind with its messages, or not polling",
            Some(PeerState::Ended) => "; its process has ended",
            Some(PeerState::Polling) => {
                "; it is running and TCP reaches it, so look for a firewall on UDP"
            }
            Some(PeerState::CutOff) => {
                "; check the network and GASLINE_IFACE, or raise GASLINE_PEER_TIMEOUT"
            }
        }
    }

    fn give_up(&self, endpoint: &Endpoint<Link>, rank: Rank, now: Time) -> Error {
        let addresses = addresses(endpoint, rank);
        let list = Vec::from_iter(addresses.iter().map(ToString::to_string)).join(" or ");
        let failure = match endpoint.network.socket.last_error {
            Some((to, errno)) if addresses.contains(&to) => format!(" ({})", errno.desc()),
            _ => String::new(),
        };
        let seconds = (now - self.suspects[&rank]) / SECOND;
        let cause = format!("no answer from {list} for {seconds} s{failure}{}", self.remark(rank));
        Error::Peer { rank, cause }
    }
}

/// The addresses at which `rank` is, or may be.
fn addresses(endpoint: &Endpoint<Link>, rank: Rank) -> Vec<SocketAddr> {
    let known = endpoint.route(rank).map(|route| vec![route]);
    let routes = known.unwrap_or_else(|| endpoint.network.routes(rank));
    let mut addresses: Vec<_> = routes.iter().map(|route| route.to).collect();
    addresses.sort_unstable();
    addresses.dedup();
    addresses
}
