//! Decides when a silent peer ends the job.
//!
//! Silence is held against a peer only if neither end is behind with its socket. A rank that has
//! unread datagrams, or whose socket has just overflowed, judges no peer, since the reply may be
//! among them. It also leaves its peers' probes open, so that they see it as paused.

use std::net::SocketAddr;
use std::os::fd::RawFd;

use gasline_conduit::liveness::{
    CHECK_INTERVAL, Listener, PeerState, Signature, Signatures, TcpProbe,
};
use gasline_conduit::{Error, Rank, Result};

use crate::link::Link;
use crate::proto::{Endpoint, MILLISECOND, NEVER, Network, SECOND, Time};

const CHECK_EVERY: Time = CHECK_INTERVAL.as_nanos() as Time;
const RUN_EVERY: Time = 10 * MILLISECOND;
const PING_SUCCESSOR_EVERY: Time = 3 * SECOND;
/// A peer gets this long whatever the setting, so that it has had time to answer two pings.
pub const LEAST_TIMEOUT: Time = 3 * CHECK_EVERY;
/// How long a rank counts as behind after an overflow. Every probe sees a pause of this length.
const OVERFLOW_PAUSE: Time = 3 * CHECK_EVERY;
/// Bounds the descriptors in use. Other silent peers wait their turn.
pub const MAX_PROBES: usize = 32;
/// Bounds the work of one check on a crowded host, where every peer is late.
const MAX_NEW_PROBES: usize = 4;

/// A peer that has been silent for a while.
struct Suspect {
    rank: Rank,
    silent_since: Option<Time>,
    probe: TcpProbe,
    state: PeerState,
    /// Counted in checks, which leaves out time in which this rank did not poll.
    unreachable_for: Time,
}

/// Probes silent peers, and serves the probes of others.
pub struct Liveness {
    listener: Listener,
    signatures: Signatures,
    /// How long a peer may be unreachable.
    timeout: Time,
    /// The next rank, if it is on another host. Any partition cuts the ring that these form, so
    /// it is noticed even if no message is outstanding.
    successor: Option<Rank>,
    suspects: Vec<Suspect>,
    /// The socket's count of datagrams that it had no room for, and whether that rose lately.
    overflows: u32,
    overflowed: bool,
    run_at: Time,
    check_at: Time,
    ping_successor_at: Time,
}

impl Liveness {
    pub fn new(
        listener: Listener,
        signatures: Signatures,
        timeout: Time,
        successor: Option<Rank>,
    ) -> Self {
        Self {
            listener,
            signatures,
            timeout: timeout.max(LEAST_TIMEOUT),
            successor,
            suspects: Vec::new(),
            overflows: 0,
            overflowed: false,
            run_at: 0,
            check_at: 0,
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
        let check_at = if idle { NEVER } else { self.check_at };
        check_at.min(self.ping_successor_at).max(self.run_at)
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
            self.suspects.iter_mut().for_each(|suspect| suspect.unreachable_for = 0);
            return Ok(());
        }
        self.run_at = now + RUN_EVERY;
        self.listener.close_probes();
        if now >= self.ping_successor_at {
            self.ping_successor_at = self.successor.map_or(NEVER, |_| now + PING_SUCCESSOR_EVERY);
            self.successor.into_iter().for_each(|rank| endpoint.ping(rank));
        }
        if now >= self.check_at {
            self.check_at = now + CHECK_EVERY;
            self.check_suspects(endpoint, now)?;
            self.add_suspects(endpoint);
        }
        Ok(())
    }

    fn check_suspects(&mut self, endpoint: &mut Endpoint<Link>, now: Time) -> Result<()> {
        for suspect in &mut self.suspects {
            suspect.check(endpoint);
            let (rank, ended) = (suspect.rank, suspect.state == PeerState::Ended);
            if suspect.silent_since.is_none() || suspect.state == PeerState::Paused {
                continue;
            }
            if ended && endpoint.backlog(rank) == 0 {
                // It owes this rank nothing, so whether it ended well is for the launcher to say.
                endpoint.forget(rank);
                suspect.silent_since = None;
                self.successor.take_if(|successor| *successor == rank);
            } else if ended && endpoint.route(rank).is_some()
                || suspect.unreachable_for >= self.timeout
            {
                return Err(Error::Peer { rank, cause: suspect.explain(endpoint, now) });
            } else {
                endpoint.ping(rank);
            }
        }
        // A peer may send without ever polling. Its probe is kept, since each new one would take
        // another place in its listener's backlog.
        self.suspects.retain(|peer| peer.silent_since.is_some() || peer.state == PeerState::Paused);
        Ok(())
    }

    fn add_suspects(&mut self, endpoint: &mut Endpoint<Link>) {
        let most = MAX_PROBES.min(self.suspects.len() + MAX_NEW_PROBES);
        for rank in endpoint.take_suspects() {
            let is_new = self.suspects.len() < most && self.find(rank).is_none();
            if is_new && endpoint.silent_since(rank).is_some() {
                self.suspects.push(Suspect::new(endpoint, rank, self.signatures.of(rank)));
                endpoint.ping(rank);
            }
        }
    }

    fn find(&self, rank: Rank) -> Option<&Suspect> {
        self.suspects.iter().find(|suspect| suspect.rank == rank)
    }

    /// What is known of the silence of `rank`, for a hang report.
    pub fn remark(&self, rank: Rank) -> &'static str {
        self.find(rank).map_or("", Suspect::remark)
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

impl Suspect {
    fn new(endpoint: &Endpoint<Link>, rank: Rank, signature: Signature) -> Self {
        let mut addresses = addresses(endpoint, rank);
        let port = endpoint.network.directory.endpoint(rank).tcp_port;
        addresses.iter_mut().for_each(|address| address.set_port(port));
        let silent_since = endpoint.silent_since(rank);
        let probe = TcpProbe::new(addresses, signature);
        Self { rank, silent_since, probe, state: PeerState::CutOff, unreachable_for: 0 }
    }

    fn check(&mut self, endpoint: &mut Endpoint<Link>) {
        let (before, since) = (self.remark(), endpoint.silent_since(self.rank));
        self.state = self.probe.check();
        let heard = since != self.silent_since;
        if heard {
            self.silent_since = since.filter(|_| self.state == PeerState::Paused);
        }
        let excused = heard || self.state == PeerState::Paused;
        self.unreachable_for = if excused { 0 } else { self.unreachable_for + CHECK_EVERY };
        if self.silent_since.is_some() && self.remark() != before {
            endpoint.network.log.push(format!(
                "udp: rank {} is silent{}",
                self.rank,
                self.remark()
            ));
        }
    }

    fn remark(&self) -> &'static str {
        match self.state {
            PeerState::Paused => "; it is stopped, behind with its messages, or not polling",
            _ if self.unreachable_for == 0 => "",
            PeerState::Polling => "; it is running, but UDP does not get through",
            PeerState::Ended => "; it has ended",
            PeerState::CutOff => "; its host does not answer",
        }
    }

    fn explain(&self, endpoint: &Endpoint<Link>, now: Time) -> String {
        let addresses = addresses(endpoint, self.rank);
        let list: Vec<_> = addresses.iter().map(ToString::to_string).collect();
        let failure = match endpoint.network.socket.last_error {
            Some((to, errno)) if addresses.contains(&to) => format!(" ({})", errno.desc()),
            _ => String::new(),
        };
        let reason = match self.state {
            PeerState::Ended => "its process has ended",
            PeerState::Polling => "it is running and TCP reaches it, so look for a firewall on UDP",
            PeerState::CutOff | PeerState::Paused => {
                "check the network and GASLINE_IFACE, or raise GASLINE_PEER_TIMEOUT"
            }
        };
        let seconds = self.silent_since.map_or(0, |since| (now - since) / SECOND);
        format!("no answer from {} for {seconds} s{failure}; {reason}", list.join(" or "))
    }
}
