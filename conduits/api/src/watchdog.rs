//! Gives up on a peer that owes an answer, where the network itself would wait for ever.
//!
//! Silence proves nothing, so a silent peer is probed over TCP ([`crate::liveness`]). A conduit
//! closes probes only when it has polled and found nothing. So a peer that is stopped, computing or
//! behind with its messages counts as paused, and is waited for without limit.
//!
//! A slow link also makes a peer silent, for as long as one large operation takes to cross it. So
//! before it gives up, the watchdog asks the conduit what is in [`Transit`].

use std::collections::HashMap;
use std::time::{Duration, Instant};

use crate::liveness::{Check, PeerState, TIME_TO_CONNECT, TcpProbe};
use crate::{Error, Rank, Result};

/// How often silences are measured.
pub const TICK: Duration = Duration::from_millis(100);
/// The checks in a row that must go against a peer. Each follows a poll, so however rarely this
/// rank polls, it has had the chance to make a connection and read an answer.
const CHECKS: u32 = 8;
/// Bounds the descriptors in use. Other silent peers wait their turn.
pub const MAX_PROBES: usize = 16;

/// The bytes a second at which a running peer must get what is under way, where that cannot be seen.
const SLOWEST: f64 = 32_768.0;

/// What a conduit knows of its traffic with a silent peer.
#[derive(Debug, Clone, Copy)]
pub enum Transit {
    /// The network under the conduit last heard from the peer this long ago.
    HeardAgo(Duration),
    /// Up to this many bytes may have to cross before the peer can answer.
    Bytes(usize),
}

impl Transit {
    /// Nothing excuses the silence.
    pub const NONE: Self = Self::Bytes(0);
}

struct Silence<P> {
    /// Since the peer was last heard from, or found to be paused.
    time: Duration,
    checks: u32,
    probe: Option<P>,
    /// What the probe last showed.
    finding: Option<PeerState>,
    /// What `time` was when the peer was last found to be polling.
    polled_at: Duration,
}

impl<P> Silence<P> {
    const NEW: Self = Self {
        time: Duration::ZERO,
        checks: 0,
        probe: None,
        finding: None,
        polled_at: Duration::ZERO,
    };

    fn restart(&mut self, time: Duration) {
        self.time = time;
        self.checks = 0;
        self.polled_at = time;
    }

    /// Whether a slow link explains a silence that has passed `limit`.
    fn is_excused(&mut self, transit: Transit, limit: Duration) -> bool {
        match transit {
            Transit::HeardAgo(time) if time < limit.max(CHECKS * TICK) => {
                self.restart(time);
                true
            }
            Transit::HeardAgo(_) => false,
            Transit::Bytes(bytes) => {
                // A link that is full loses probes too.
                let is_running = self.time - self.polled_at < limit + 2 * TIME_TO_CONNECT;
                is_running && self.time < limit + Duration::from_secs_f64(bytes as f64 / SLOWEST)
            }
        }
    }
}

/// Measures the silence of peers.
pub struct Watchdog<P = TcpProbe> {
    limit: Duration,
    last_tick: Instant,
    /// For each rank, whether it has been heard from since a tick last looked.
    heard: Vec<bool>,
    silences: HashMap<Rank, Silence<P>>,
}

impl<P: Check> Watchdog<P> {
    /// For a job of this many `ranks`, any of which may be silent without excuse for `limit`.
    pub fn new(ranks: usize, limit: Duration) -> Self {
        Self {
            limit,
            last_tick: Instant::now(),
            heard: vec![false; ranks],
            silences: HashMap::new(),
        }
    }

    /// Notes a sign of life.
    #[inline]
    pub fn heard(&mut self, peer: Rank) {
        self.heard[peer as usize] = true;
    }

    /// Stops watching `peer` at once, for a conduit that may not tick again.
    pub fn forget(&mut self, peer: Rank) {
        self.silences.remove(&peer);
    }

    /// Measures the silence of `peer` anew, since this rank may have lost its answer.
    pub fn excuse(&mut self, peer: Rank) {
        self.silences.entry(peer).and_modify(|silence| silence.restart(Duration::ZERO));
    }

    /// What the probe of a silent `peer` last showed, once it has one.
    pub fn finding(&self, peer: Rank) -> Option<PeerState> {
        self.silences.get(&peer)?.finding
    }

    /// Whether any peer has been silent for long enough to be probed.
    pub fn is_probing(&self) -> bool {
        self.silences.values().any(|silence| silence.probe.is_some())
    }

    /// When to [`tick`](Self::tick) next.
    #[inline]
    pub fn due(&self) -> Instant {
        self.last_tick + TICK
    }

    /// Adds the time since the last tick to the silence of each peer in `awaited`. It follows a
    /// poll, and `is_idle` says whether that found nothing, so that no answer can be waiting here.
    /// `transit` is asked only about a peer that is about to be given up.
    pub fn tick(
        &mut self,
        now: Instant,
        awaited: impl Iterator<Item = Rank>,
        is_idle: bool,
        transit: impl Fn(Rank) -> Transit,
        start_probe: impl Fn(Rank) -> P,
    ) -> Result<()> {
        // Time that this rank spent stopped, or not polling, is not the peer's fault.
        let elapsed = (now - std::mem::replace(&mut self.last_tick, now)).min(5 * TICK);
        let mut before = std::mem::take(&mut self.silences);
        for rank in awaited {
            let heard = std::mem::take(&mut self.heard[rank as usize]);
            self.silences.entry(rank).or_insert_with(|| match before.remove(&rank) {
                Some(silence) if !heard => Silence { time: silence.time + elapsed, ..silence },
                _ => Silence::NEW,
            });
        }
        let probe_after = self.limit.saturating_sub(CHECKS * TICK).clamp(TICK, 10 * TICK);
        let mut probes = self.silences.values().filter(|it| it.probe.is_some()).count();
        for (&rank, silence) in &mut self.silences {
            let Some(probe) = &mut silence.probe else {
                if silence.time >= probe_after && probes < MAX_PROBES {
                    silence.probe = Some(start_probe(rank));
                    probes += 1;
                }
                continue;
            };
            let state = probe.check();
            silence.checks += 1;
            silence.finding = Some(state);
            if state == PeerState::Polling {
                silence.polled_at = silence.time;
            }
            if state == PeerState::Paused || state == PeerState::Polling && !is_idle {
                silence.restart(Duration::ZERO);
            } else if silence.time >= self.limit
                && silence.checks >= CHECKS
                && (state == PeerState::Ended || !silence.is_excused(transit(rank), self.limit))
            {
                return Err(Error::Peer { rank, cause: explain(self.limit, state) });
            }
        }
        Ok(())
    }

    /// How long `peer` has owed an answer with no excuse.
    fn silence(&self, peer: Rank) -> Duration {
        self.silences.get(&peer).map_or(Duration::ZERO, |silence| silence.time)
    }

    /// What is known of the silence of `peer`, for a hang report.
    pub fn describe(&self, peer: Rank) -> String {
        match self.finding(peer) == Some(PeerState::Paused) {
            true => "stopped, busy or behind with its messages".into(),
            false => format!("silent for {} s", self.silence(peer).as_secs()),
        }
    }
}

fn explain(limit: Duration, state: PeerState) -> String {
    let reason = match state {
        PeerState::Ended => "its process has ended",
        PeerState::Polling => "it is running and TCP reaches it, so check the conduit's network",
        PeerState::CutOff | PeerState::Paused => {
            "its host does not answer TCP either, so check the network, or raise the timeout if \
             a firewall hides a rank that is only stopped"
        }
    };
    format!("no answer in {limit:?} (GASLINE_PEER_TIMEOUT); {reason}")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A probe whose `n`th check finds `state(n)`.
    struct Script {
        state: fn(u32) -> PeerState,
        checks: u32,
    }

    impl Check for Script {
        fn check(&mut self) -> PeerState {
            self.checks += 1;
            (self.state)(self.checks - 1)
        }
    }

    fn script(state: fn(u32) -> PeerState) -> impl Fn(Rank) -> Script {
        move |_| Script { state, checks: 0 }
    }

    fn cut_off(rank: Rank) -> Script {
        script(|_| PeerState::CutOff)(rank)
    }

    /// A watchdog with a `limit` in ticks, and the time at which it began.
    fn watchdog(ranks: usize, limit: u32) -> (Watchdog<Script>, Instant) {
        let watch = Watchdog::new(ranks, limit * TICK);
        let start = watch.last_tick;
        (watch, start)
    }

    /// The tick, of the first thousand, at which one of 40 silent peers is given up.
    fn given_up(step: u32, is_idle: bool, state: fn(u32) -> PeerState) -> Option<u32> {
        let (mut watch, start) = watchdog(40, 1);
        (1..1000).find(|tick| {
            watch
                .tick(start + tick * step * TICK, 0..40, is_idle, |_| Transit::NONE, script(state))
                .is_err()
        })
    }

    #[test]
    fn only_a_peer_that_is_awaited_and_silent_is_given_up() {
        let (mut watch, start) = watchdog(3, 10);
        let failure = (1..=20).find_map(|ticks| {
            watch.heard(0);
            let outcome = watch.tick(
                start + ticks * TICK,
                [0, 2, 2].into_iter(),
                true,
                |_| Transit::NONE,
                cut_off,
            );
            outcome.err().map(|error| (ticks, error))
        });
        assert!(matches!(failure, Some((11, Error::Peer { rank: 2, .. }))), "{failure:?}");
    }

    #[test]
    fn a_stop_of_this_rank_is_not_held_against_a_peer() {
        let (mut watch, start) = watchdog(1, 10);
        watch.tick(start + TICK, [0].into_iter(), true, |_| Transit::NONE, cut_off).unwrap();
        watch.tick(start + 1000 * TICK, [0].into_iter(), true, |_| Transit::NONE, cut_off).unwrap();
        assert_eq!(watch.silence(0), 5 * TICK);
    }

    #[test]
    fn a_peer_that_is_paused_or_polls_rarely_is_waited_for_until_it_ends() {
        use PeerState::*;
        assert_eq!(given_up(1, true, |_| Paused), None);
        assert_eq!(given_up(1, true, |check| if check % 3 == 0 { Polling } else { Paused }), None);
        assert_eq!(given_up(1, true, |check| if check < 100 { Paused } else { Ended }), Some(110));
    }

    #[test]
    fn a_running_peer_is_given_up_only_after_many_polls_that_found_nothing() {
        assert_eq!(given_up(1000, true, |_| PeerState::Polling), Some(2 + CHECKS));
        assert_eq!(given_up(1, false, |_| PeerState::Polling), None);
        assert_eq!(given_up(1, false, |_| PeerState::CutOff), Some(2 + CHECKS));
    }

    /// The tick, of the first thousand, at which a peer is given up under a limit of one second.
    fn given_up_despite(state: fn(u32) -> PeerState, transit: fn(u32) -> Transit) -> Option<u32> {
        let (mut watch, start) = watchdog(1, 10);
        (1..1000).find(|&tick| {
            watch.tick(start + tick * TICK, 0..1, true, |_| transit(tick), script(state)).is_err()
        })
    }

    #[test]
    fn a_peer_is_waited_for_while_the_network_hears_from_it_unless_it_has_ended() {
        use PeerState::*;
        let until_500 = |tick: u32| Transit::HeardAgo(tick.saturating_sub(500) * TICK);
        for state in [|_| Polling, |_| CutOff] {
            let tick = given_up_despite(state, until_500).unwrap();
            assert!((510..520).contains(&tick), "{tick}");
        }
        assert_eq!(given_up_despite(|_| Ended, until_500), Some(11));
    }

    #[test]
    fn bytes_under_way_earn_all_their_time_only_for_a_peer_that_goes_on_polling() {
        use PeerState::*;
        let a_minute = |_| Transit::Bytes(60 * SLOWEST as usize);
        // On a slow link, most checks find a probe still connecting.
        let slow = |check| if check % 5 == 0 { Polling } else { CutOff };
        assert_eq!(given_up_despite(slow, a_minute), Some(611));
        assert_eq!(given_up_despite(|_| CutOff, a_minute), Some(91));
        let cut_later = |check| if check < 30 { Polling } else { CutOff };
        assert_eq!(given_up_despite(cut_later, a_minute), Some(123));
    }
}
