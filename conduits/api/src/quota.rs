//! Shares out something of which there is a fixed amount, such as buffers or queue entries, so that
//! peers that have stopped cannot use it up.

use std::time::{Duration, Instant};

use crate::Rank;

/// How often an exhausted quota looks for stalled peers. It takes two looks to find one.
const REVIEW_EVERY: Duration = Duration::from_millis(2);

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum Activity {
    /// It has given something back, or begun to hold something, since the last review.
    #[default]
    Active,
    Quiet,
    Stalled,
}

#[derive(Debug, Clone, Copy, Default)]
struct Share {
    held: u16,
    activity: Activity,
}

/// Counts the units that each peer holds.
///
/// A peer may take more while it holds fewer than are free, so it gets at most half. It may also
/// take its first few, the *floor*, while the peers that are not stalled hold less than the whole.
/// So the total exceeds the shared amount only by a floor for each stalled peer.
#[derive(Debug)]
pub struct Quota {
    shares: Vec<Share>,
    shared: u32,
    floor: u32,
    most: u32,
    used: u32,
    /// The part of `used` that stalled peers hold.
    stalled: u32,
    review_at: Instant,
}

impl Quota {
    /// Shares `shared` units among `ranks` peers.
    pub fn new(ranks: usize, shared: u16, floor: u16) -> Self {
        let shared = u32::from(shared.max(1));
        let floor = u32::from(floor);
        let most = shared.saturating_add(floor.saturating_mul(ranks as u32));
        let shares = vec![Share::default(); ranks];
        let review_at = Instant::now();
        Self { shares, shared, floor, most, used: 0, stalled: 0, review_at }
    }

    /// Keeps the total to `most` however many peers stall, though never below the shared amount.
    pub fn limit(&mut self, most: usize) {
        self.most = most.clamp(self.shared as usize, self.most as usize) as u32;
    }

    /// The amount that suffices while no peer is stalled.
    pub fn shared(&self) -> u32 {
        self.shared
    }

    /// The total at which it admits nobody.
    pub fn most(&self) -> u32 {
        self.most
    }

    /// The units that all peers hold.
    #[inline]
    pub fn used(&self) -> u32 {
        self.used
    }

    /// Whether `peer` may take a unit.
    #[inline]
    pub fn admits(&mut self, peer: Rank) -> bool {
        let held = u32::from(self.shares[peer as usize].held);
        if held + self.used < self.shared {
            return true;
        }
        if held >= self.floor {
            return false;
        }
        self.review();
        self.used < self.most.min(self.shared + self.stalled)
    }

    /// Counts a unit against a peer that was admitted.
    #[inline]
    pub fn take(&mut self, peer: Rank) {
        let share = &mut self.shares[peer as usize];
        share.held += 1;
        self.used += 1;
        self.stalled += u32::from(share.activity == Activity::Stalled);
    }

    /// Takes back `count` units from `peer`, which shows that it is not stalled.
    #[inline]
    pub fn give(&mut self, peer: Rank, count: u32) {
        let share = &mut self.shares[peer as usize];
        if std::mem::take(&mut share.activity) == Activity::Stalled {
            self.stalled -= u32::from(share.held);
        }
        share.held -= count as u16;
        self.used -= count;
    }

    /// Looks for stalled peers if the quota is exhausted. If it was, a refused peer may be admitted
    /// after the time returned though nothing has come back, so no sleep should be longer.
    #[inline]
    pub fn review(&mut self) -> Option<Duration> {
        let exhausted = self.used >= self.shared + self.stalled;
        exhausted.then(|| self.review_if_due(Instant::now()))
    }

    #[cold]
    fn review_if_due(&mut self, now: Instant) -> Duration {
        if now >= self.review_at {
            self.review_at = now + REVIEW_EVERY;
            for share in self.shares.iter_mut().filter(|share| share.held > 0) {
                match share.activity {
                    Activity::Active => share.activity = Activity::Quiet,
                    Activity::Quiet => {
                        share.activity = Activity::Stalled;
                        self.stalled += u32::from(share.held);
                    }
                    Activity::Stalled => {}
                }
            }
        }
        REVIEW_EVERY
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A quota that is reviewed only by [`pass_time`].
    fn timeless(ranks: usize, shared: u16, floor: u16) -> Quota {
        let review_at = Instant::now() + Duration::from_secs(3600);
        Quota { review_at, ..Quota::new(ranks, shared, floor) }
    }

    fn pass_time(quota: &mut Quota) {
        quota.review_if_due(quota.review_at);
    }

    fn take_all(quota: &mut Quota, peer: Rank) -> u32 {
        let before = quota.used();
        while quota.admits(peer) {
            quota.take(peer);
        }
        quota.used() - before
    }

    #[test]
    fn busy_peers_keep_to_the_shared_amount_and_stalled_ones_are_left_out_of_it() {
        let mut quota = timeless(6, 16, 2);
        assert_eq!([0, 1, 2, 3, 4].map(|peer| take_all(&mut quota, peer)), [8, 4, 2, 2, 0]);
        for _ in 0..3 {
            pass_time(&mut quota);
            for peer in 0..4 {
                quota.give(peer, 1);
                quota.take(peer);
            }
            assert!(!quota.admits(4) && quota.review().is_some());
        }
        pass_time(&mut quota);
        pass_time(&mut quota);
        assert_eq!(quota.review(), None);
        quota.limit(19);
        assert_eq!([0, 4, 5].map(|peer| take_all(&mut quota, peer)), [0, 2, 1]);
    }

    #[test]
    fn any_number_of_stopped_peers_leave_a_floor_for_a_live_one_within_the_bound() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let ranks = random.u32(2..200);
            let shared = random.u16(2..64);
            let floor = random.u16(1..3);
            let mut quota = timeless(ranks as usize, shared, floor);
            for _ in 0..500 {
                let peer = random.u32(1..ranks);
                let held = u32::from(quota.shares[peer as usize].held);
                match random.u8(..10) {
                    0 => pass_time(&mut quota),
                    1 if held > 0 => quota.give(peer, random.u32(1..=held)),
                    _ => _ = take_all(&mut quota, peer),
                }
                let holders = quota.shares.iter().filter(|share| share.held > 0).count() as u32;
                assert!(quota.used() <= quota.shared + quota.floor * holders, "seed {seed}");
            }
            pass_time(&mut quota);
            pass_time(&mut quota);
            assert_eq!(quota.stalled, quota.used, "seed {seed}");
            assert!(take_all(&mut quota, 0) >= floor.into(), "seed {seed}");
        }
    }
}
