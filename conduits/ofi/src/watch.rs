//! Finds dead peers. A provider may refuse an operation for ever, or never complete it, so the only
//! sure sign is a long silence from a peer that owes an answer.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use gasline_conduit::{Error, Rank, Result};

/// How often silences are measured and receipts are asked for.
pub const TICK: Duration = Duration::from_millis(100);

pub struct Watch {
    limit: Duration,
    last_tick: Instant,
    /// For each rank, whether it has answered since a tick last looked.
    heard: Vec<bool>,
    silences: HashMap<Rank, Duration>,
}

impl Watch {
    pub fn new(ranks: usize, limit: Duration, now: Instant) -> Self {
        Self { limit, last_tick: now, heard: vec![false; ranks], silences: HashMap::new() }
    }

    #[inline]
    pub fn heard(&mut self, peer: Rank) {
        self.heard[peer as usize] = true;
    }

    #[inline]
    pub fn is_due(&self, now: Instant) -> bool {
        now >= self.last_tick + TICK
    }

    /// Adds the time since the last tick to the silence of each peer in `awaited`.
    pub fn tick(&mut self, now: Instant, awaited: impl Iterator<Item = Rank>) -> Result<()> {
        // Time that this rank spent stopped, or not polling, is not the peer's fault.
        let elapsed = (now - std::mem::replace(&mut self.last_tick, now)).min(5 * TICK);
        let before = std::mem::take(&mut self.silences);
        for rank in awaited {
            let heard = &mut self.heard[rank as usize];
            let silence = *self.silences.entry(rank).or_insert_with(|| {
                let earlier = before.get(&rank).filter(|_| !*heard);
                *heard = false;
                earlier.map_or(Duration::ZERO, |earlier| *earlier + elapsed)
            });
            if silence >= self.limit {
                let cause = format!(
                    "no answer through libfabric for {:.0?}; if it is only slow or stopped, raise \
                     GASLINE_PEER_TIMEOUT",
                    self.limit
                );
                return Err(Error::Peer { rank, cause });
            }
        }
        Ok(())
    }

    /// How long `peer` has owed an answer.
    pub fn silence(&self, peer: Rank) -> Duration {
        self.silences.get(&peer).copied().unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_peer_that_is_awaited_and_silent_is_given_up() {
        let start = Instant::now();
        let mut watch = Watch::new(3, 10 * TICK, start);
        let failure = (1..=20).find_map(|ticks| {
            watch.heard(0);
            let outcome = watch.tick(start + ticks * TICK, [0, 2, 2].into_iter());
            outcome.err().map(|error| (ticks, error))
        });
        assert!(matches!(failure, Some((11, Error::Peer { rank: 2, .. }))), "{failure:?}");
    }

    #[test]
    fn a_stop_of_this_rank_is_not_held_against_a_peer() {
        let start = Instant::now();
        let mut watch = Watch::new(1, 10 * TICK, start);
        watch.tick(start + TICK, [0].into_iter()).unwrap();
        watch.tick(start + 1000 * TICK, [0].into_iter()).unwrap();
        assert_eq!(watch.silence(0), 5 * TICK);
    }
}
