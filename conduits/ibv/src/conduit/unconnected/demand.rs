//! Scores each possible connection by its recent traffic, to tell which deserve a place.
//!
//! A score counts about one for each message, sent or saved. All are halved now and then: after so
//! much traffic, which makes them shares that two ranks can compare, and with time.

use std::time::{Duration, Instant};

use super::super::link::LinkId;

/// The least score that displaces another connection. Chance does not reach it where traffic is
/// spread evenly over more peers than there are places.
pub const BUSY: u32 = 64;
/// A connection displaces only one that has less than this part of its traffic.
const ADVANTAGE: u32 = 4;
const HALF_LIFE: Duration = Duration::from_secs(1);

/// Whether a connection with the score `newcomer` should have the place of one with `holder`.
pub fn displaces(newcomer: u32, holder: u32) -> bool {
    newcomer >= holder.saturating_mul(ADVANTAGE).saturating_add(BUSY)
}

/// The scores of one channel.
pub struct Demand {
    scores: Vec<u32>,
    rails: usize,
    /// The traffic between two halvings, and since the last.
    period: u64,
    traffic: u64,
    halved_at: Instant,
}

impl Demand {
    /// For a channel that has `bound` places.
    pub fn new(ranks: usize, rails: usize, bound: usize, now: Instant) -> Self {
        let period = u64::from(BUSY) * bound as u64;
        Self { scores: vec![0; ranks * rails], rails, period, traffic: 0, halved_at: now }
    }

    #[inline]
    fn index(&self, id: LinkId) -> usize {
        id.peer as usize * self.rails + id.rail
    }

    pub fn score(&self, id: LinkId) -> u32 {
        self.scores[self.index(id)]
    }

    /// Counts traffic. Returns true each time that a score has grown by [`BUSY`].
    #[inline]
    pub fn add(&mut self, id: LinkId, amount: u32) -> bool {
        let index = self.index(id);
        let before = self.scores[index];
        let after = before.saturating_add(amount);
        self.scores[index] = after;
        self.traffic += u64::from(amount);
        if self.traffic >= self.period {
            self.halve(1);
        }
        after / BUSY != before / BUSY
    }

    /// Takes it that `id` holds its own against `newcomer`, until scores are next halved.
    pub fn presume_busy(&mut self, id: LinkId, newcomer: u32) {
        let index = self.index(id);
        self.scores[index] = self.scores[index].max(newcomer / ADVANTAGE);
    }

    /// Forgets as much as the time calls for. It comes before scores are compared.
    pub fn age(&mut self, now: Instant) {
        let times = now.duration_since(self.halved_at).div_duration_f32(HALF_LIFE) as u32;
        if times > 0 {
            self.halved_at = now;
            self.halve(times.min(u32::BITS - 1));
        }
    }

    #[cold]
    fn halve(&mut self, times: u32) {
        self.traffic = 0;
        self.scores.iter_mut().for_each(|score| *score >>= times);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(peer: usize) -> LinkId {
        LinkId { peer: peer as u32, rail: 0 }
    }

    /// The first `bound` peers are connected. Returns whether `peer` would displace one of them.
    fn send(demand: &mut Demand, bound: usize, peer: usize) -> bool {
        let is_due = demand.add(id(peer), 1) && peer >= bound;
        is_due && (0..bound).any(|it| displaces(demand.score(id(peer)), demand.score(id(it))))
    }

    #[test]
    fn even_traffic_displaces_nobody_and_a_busy_peer_soon_does() {
        let mut random = fastrand::Rng::with_seed(1);
        for (peers, bound) in [(3, 2), (7, 2), (4, 3), (40, 32), (300, 256), (1000, 256)] {
            let mut demand = Demand::new(peers, 1, bound, Instant::now());
            let mut even = std::iter::repeat_with(|| random.usize(..peers)).take(500_000);
            assert!(!even.any(|peer| send(&mut demand, bound, peer)), "{peers} for {bound}");
            assert!((0..400).any(|_| send(&mut demand, bound, peers - 1)), "{peers} for {bound}");
        }
    }

    #[test]
    fn old_traffic_and_a_trickle_are_forgotten() {
        let start = Instant::now();
        let mut demand = Demand::new(2, 1, 256, start);
        demand.add(id(0), 10_000);
        demand.age(start + HALF_LIFE / 2);
        assert_eq!(demand.score(id(0)), 10_000);
        demand.age(start + 100 * HALF_LIFE);
        assert_eq!(demand.score(id(0)), 0);
    }
}
