//! Decides when a silent peer ends the job.

use gasline_conduit::liveness::{Listener, PeerState, TcpProbe};
use gasline_conduit::{Error, Rank, Result};

use crate::link::Link;
use crate::proto::{Endpoint, MILLISECOND, NEVER, Network, SECOND, Time};

const LOOK_EVERY: Time = 500 * MILLISECOND;
const ANSWER_EVERY: Time = 10 * MILLISECOND;
const HAIL_EVERY: Time = 3 * SECOND;
/// Bounds the descriptors in use. Other silent peers wait their turn.
const MAX_CASES: usize = 4;

/// A peer that has been silent for a while.
struct Case {
    rank: Rank,
    since: Time,
    probe: TcpProbe,
    finding: PeerState,
    /// Counted in looks, so that time in which this rank was itself stopped is left out.
    unexcused: Time,
}

/// Watches silent peers, and lets others watch this rank.
pub struct Liveness {
    pub listener: Listener,
    /// How long a peer may be unreachable.
    patience: Time,
    /// The next rank, if it is on another host. Any partition cuts the ring that these form, so
    /// it is noticed even if no message is outstanding.
    successor: Option<Rank>,
    cases: Vec<Case>,
    answer_at: Time,
    look_at: Time,
    hail_at: Time,
}

impl Liveness {
    pub fn new(listener: Listener, patience: Time, successor: Option<Rank>) -> Self {
        let hail_at = successor.map_or(NEVER, |_| HAIL_EVERY);
        Self { listener, patience, successor, cases: Vec::new(), answer_at: 0, look_at: 0, hail_at }
    }

    /// When [`run`](Self::run) next has work that no descriptor announces.
    pub fn deadline(&self, endpoint: &Endpoint<Link>) -> Time {
        let idle = self.cases.is_empty() && !endpoint.has_suspects();
        let look_at = if idle { NEVER } else { self.look_at };
        look_at.min(self.hail_at).max(self.answer_at)
    }

    /// Does what is due. Fails if a peer is dead or has been unreachable for too long.
    #[inline]
    pub fn run(&mut self, endpoint: &mut Endpoint<Link>, now: Time) -> Result<()> {
        if now >= self.answer_at {
            self.run_due(endpoint, now)?;
            endpoint.flush(now);
        }
        Ok(())
    }

    #[cold]
    fn run_due(&mut self, endpoint: &mut Endpoint<Link>, now: Time) -> Result<()> {
        self.answer_at = now + ANSWER_EVERY;
        self.listener.close_probes();
        if now >= self.hail_at {
            self.hail_at = self.successor.map_or(NEVER, |_| now + HAIL_EVERY);
            self.successor.into_iter().for_each(|rank| endpoint.hail(rank));
        }
        if now < self.look_at {
            return Ok(());
        }
        self.look_at = now + LOOK_EVERY;
        self.cases.retain(|case| endpoint.silent_since(case.rank) == Some(case.since));
        for rank in endpoint.take_suspects() {
            if self.cases.len() < MAX_CASES && self.cases.iter().all(|case| case.rank != rank) {
                self.cases.extend(Case::open(endpoint, rank));
            }
        }
        for case in &mut self.cases {
            case.look();
            if case.finding != PeerState::Paused {
                endpoint.hail(case.rank);
            }
            let ended = case.finding == PeerState::Ended;
            if ended && endpoint.backlog(case.rank) == 0 {
                // It owes this rank nothing, so whether it ended well is for the launcher to say.
                endpoint.forget(case.rank);
                self.successor.take_if(|rank| *rank == case.rank);
            } else if ended && endpoint.route(case.rank).is_some()
                || case.unexcused >= self.patience
            {
                return Err(Error::Peer { rank: case.rank, cause: case.explain(endpoint, now) });
            }
        }
        Ok(())
    }

    /// What is known of the silence of `rank`, for a hang report.
    pub fn remark(&self, rank: Rank) -> &'static str {
        match self.cases.iter().find(|case| case.rank == rank).map(|case| case.finding) {
            None => "",
            Some(PeerState::Paused) => "; it is stopped, or busy without a progress thread",
            Some(PeerState::Polling) => "; it is running, but UDP does not get through",
            Some(PeerState::Ended) => "; it has ended",
            Some(PeerState::CutOff) => "; its host does not answer",
        }
    }
}

/// The addresses at which `rank` is, or may be.
fn addresses(endpoint: &Endpoint<Link>, rank: Rank) -> Vec<std::net::SocketAddr> {
    let known = endpoint.route(rank).map(|route| vec![route]);
    let routes = known.unwrap_or_else(|| endpoint.network.routes(rank));
    let mut addresses: Vec<_> = routes.iter().map(|route| route.to).collect();
    addresses.sort_unstable();
    addresses.dedup();
    addresses
}

impl Case {
    fn open(endpoint: &Endpoint<Link>, rank: Rank) -> Option<Self> {
        let since = endpoint.silent_since(rank)?;
        let mut addresses = addresses(endpoint, rank);
        let port = endpoint.network.directory.card(rank).tcp_port;
        addresses.iter_mut().for_each(|address| address.set_port(port));
        let probe = TcpProbe::new(addresses);
        Some(Self { rank, since, probe, finding: PeerState::CutOff, unexcused: 0 })
    }

    fn look(&mut self) {
        self.finding = self.probe.check();
        let excused = self.finding == PeerState::Paused;
        self.unexcused = if excused { 0 } else { self.unexcused + LOOK_EVERY };
        tracing::debug!(rank = self.rank, finding = ?self.finding, "a peer is silent");
    }

    fn explain(&self, endpoint: &Endpoint<Link>, now: Time) -> String {
        let addresses = addresses(endpoint, self.rank);
        let list: Vec<_> = addresses.iter().map(ToString::to_string).collect();
        let failure = match endpoint.network.socket.last_error {
            Some((to, errno)) if addresses.contains(&to) => format!(" ({})", errno.desc()),
            _ => String::new(),
        };
        let reason = match self.finding {
            PeerState::Ended => "its process has ended",
            PeerState::Polling => "it is running and TCP reaches it, so look for a firewall on UDP",
            PeerState::CutOff | PeerState::Paused => {
                "check the network and GASLINE_IFACE, or raise GASLINE_PEER_TIMEOUT"
            }
        };
        let seconds = (now - self.since) / SECOND;
        format!("no answer from {} for {seconds} s{failure}; {reason}", list.join(" or "))
    }
}
