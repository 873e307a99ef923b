//! Which ranks test each other, and when.

use std::collections::BTreeMap;

use gasline::Rank;

/// Up to this many hosts, every pair is tested. Beyond it, each host tests this many others.
const MOST_PARTNERS: usize = 63;
/// The same for the ranks of a job on one host.
const MOST_LOCAL_PARTNERS: usize = 4;
/// The most ranks of a host that are timed, which is enough for one on each NIC.
const MOST_TURNS: usize = 8;

/// The hosts' ranks; or in a job on one host, each rank by itself.
pub struct Schedule {
    units: Vec<Vec<Rank>>,
    own: usize,
    /// In round `n`, each unit tests the one that is `shifts[n]` after it.
    shifts: Vec<usize>,
}

impl Schedule {
    /// `hosts` has a number for each rank's host.
    pub fn new(hosts: &[u32], rank: Rank) -> Self {
        let is_local = hosts.iter().all(|host| *host == hosts[0]);
        let mut units = BTreeMap::<u32, Vec<Rank>>::new();
        for (rank, host) in (0..).zip(hosts) {
            units.entry(if is_local { rank } else { *host }).or_default().push(rank);
        }
        let units = Vec::from_iter(units.into_values());
        let own = units.iter().position(|unit| unit.contains(&rank)).expect("it has a host");
        let others = (units.len() - 1).max(1);
        let partners = others.min(if is_local { MOST_LOCAL_PARTNERS } else { MOST_PARTNERS });
        let turns = units.iter().map(Vec::len).max().unwrap_or(1).min(MOST_TURNS);
        let shifts = (0..partners).map(|partner| 1 + partner * others / partners);
        Self { shifts: shifts.cycle().take(partners.max(turns)).collect(), units, own }
    }

    pub fn rounds(&self) -> usize {
        self.shifts.len()
    }

    /// The rank that stands for a unit in a round. One at a time has the NICs to itself.
    fn member(&self, unit: usize, round: usize) -> Rank {
        let ranks = &self.units[unit % self.units.len()];
        let turns = ranks.len().min(MOST_TURNS);
        ranks[round % turns * ranks.len() / turns]
    }

    /// The rank that `rank` tests in a round, if it takes part. It is then tested by one itself.
    pub fn target(&self, rank: Rank, round: usize) -> Option<Rank> {
        let takes_part = self.member(self.own, round) == rank;
        takes_part.then(|| self.member(self.own + self.shifts[round], round))
    }

    /// The ranks of the unit before this rank's, of its own, and of the next.
    pub fn around(&self) -> [&[Rank]; 3] {
        let count = self.units.len();
        [count - 1, 0, 1].map(|step| &self.units[(self.own + step) % count][..])
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// Each round's pairs.
    fn rounds(hosts: &[u32]) -> Vec<Vec<(Rank, Rank)>> {
        let all = Vec::from_iter((0..hosts.len() as Rank).map(|rank| Schedule::new(hosts, rank)));
        let pairs = |round| {
            (0..).zip(&all).filter_map(move |(rank, it)| Some((rank, it.target(rank, round)?)))
        };
        (0..all[0].rounds()).map(|round| pairs(round).collect()).collect()
    }

    #[test]
    fn every_pair_of_hosts_is_tested_and_nobody_by_two_at_once() {
        for hosts in [
            vec![0, 1],
            vec![0, 1, 2, 0, 1, 0],
            (0..64).collect(),
            (0..60).map(|it| it / 20).collect(),
        ] {
            let (rounds, count) = (rounds(&hosts), BTreeSet::from_iter(&hosts).len());
            let of_hosts = |&(from, to): &(Rank, Rank)| (hosts[from as usize], hosts[to as usize]);
            assert_eq!(
                BTreeSet::from_iter(rounds.concat().iter().map(of_hosts)).len(),
                count * (count - 1)
            );
            for pairs in rounds {
                let (testers, tested): (BTreeSet<_>, BTreeSet<_>) = pairs.into_iter().unzip();
                assert!(testers == tested && tested.len() == count);
            }
        }
    }

    #[test]
    fn a_large_job_is_sampled_and_a_lone_rank_tests_itself() {
        let schedule = Schedule::new(&Vec::from_iter((0..128_000).map(|rank| rank / 128)), 0);
        assert_eq!(BTreeSet::from_iter(&schedule.shifts).len(), MOST_PARTNERS);
        assert_eq!(rounds(&[0]), [[(0, 0)]]);
    }
}
