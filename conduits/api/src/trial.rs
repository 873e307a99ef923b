//! Tries a network at the start, so that one which does not work is left out or named then.
//!
//! Each rank tries a few [`partners`] on other hosts. That finds a host whose link is dead or which
//! is behind NAT, and any split of the hosts, at a cost that does not grow with the job.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use nix::errno::Errno;

use crate::{Rank, Result, Setup};

/// How far a host's partners lie from it, each way round the ring of hosts.
const REACH: usize = 4;
/// Rounds begin this short, and double.
pub const FIRST_ROUND: Duration = Duration::from_millis(20);
const LONGEST_ROUND: Duration = Duration::from_millis(500);

/// One direction between two ranks that has not worked.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Failure {
    /// The sender.
    pub from: Rank,
    /// The rank that it did not reach.
    pub to: Rank,
    /// Which of the networks that were tried together.
    pub network: u32,
    /// What the kernel said, or 0 if there was only silence.
    pub errno: i32,
}

impl Failure {
    /// What was seen, and its likely cause in the light of `all` the failures.
    pub fn explain(&self, all: &[Self]) -> String {
        let seen = match self.errno {
            0 => "no answer",
            errno => Errno::from_raw(errno).desc(),
        };
        let is_reverse =
            |it: &Self| it.from == self.to && it.to == self.from && it.network == self.network;
        match all.iter().any(is_reverse) {
            true => format!("{seen}; a link is down, or a firewall or NAT is between them"),
            false => format!("{seen}; the other direction works, so look for NAT or a firewall"),
        }
    }
}

/// The ranks that `rank` is to try. Each of them tries `rank` too, as a stateful firewall needs.
pub fn partners(rank: Rank, hosts: &[u32]) -> Vec<Rank> {
    let mut members = BTreeMap::<u32, Vec<Rank>>::new();
    for (member, host) in (0..).zip(hosts) {
        members.entry(*host).or_default().push(member);
    }
    let ring = Vec::from_iter(members.into_values());
    let locate =
        |(host, ranks): (usize, &Vec<Rank>)| Some((host, ranks.binary_search(&rank).ok()?));
    let (here, place) = ring.iter().enumerate().find_map(locate).expect("it is on some host");
    let mut partners = BTreeSet::new();
    for step in (1..ring.len()).take(REACH) {
        for there in [here + step, here + ring.len() - step] {
            let others = &ring[there % ring.len()];
            let fewest = others.len().min(ring[here].len());
            partners.extend(others.iter().skip(place % fewest).step_by(fewest));
        }
    }
    partners.into_iter().collect()
}

/// Collective: repeats `round` until nothing fails on any rank, or some rank's `patience` is spent.
/// All ranks get the same failures.
///
/// `round` tries for up to the time that it is given, and returns what has not worked yet. Ranks
/// meet between rounds, so one that is slow or stopped is not taken for unreachable.
pub fn run(
    setup: &mut Setup<'_>,
    mut patience: Duration,
    mut round: impl FnMut(Duration) -> Result<Vec<Failure>>,
) -> Result<Vec<Failure>> {
    let mut length = FIRST_ROUND;
    loop {
        let mine = round(length)?;
        patience = patience.saturating_sub(length);
        let report = [&[u8::from(patience.is_zero())], bytemuck::cast_slice(&mine)].concat();
        let mut failures = Vec::new();
        let mut is_over = false;
        for report in (setup.allgather)(&report)? {
            let Some((is_spent, theirs)) = report.split_first() else { continue };
            is_over |= *is_spent != 0;
            let theirs = theirs.chunks_exact(size_of::<Failure>());
            failures.extend(theirs.map(bytemuck::pod_read_unaligned::<Failure>));
        }
        if is_over || failures.is_empty() {
            return Ok(failures);
        }
        length = LONGEST_ROUND.min(2 * length);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_rank_has_a_few_partners_on_other_hosts_that_have_it_too() {
        for seed in 0..100 {
            let mut random = fastrand::Rng::with_seed(seed);
            let count = random.u32(2..20);
            let mut hosts = Vec::from_iter(0..count);
            hosts.extend((0..random.usize(..40)).map(|_| random.u32(..count)));
            for rank in 0..hosts.len() as Rank {
                let mine = partners(rank, &hosts);
                let reached = BTreeSet::from_iter(mine.iter().map(|it| hosts[*it as usize]));
                assert!(!reached.contains(&hosts[rank as usize]), "seed {seed}");
                assert_eq!(reached.len(), (count as usize - 1).min(2 * REACH), "seed {seed}");
                assert!(mine.iter().all(|it| partners(*it, &hosts).contains(&rank)), "seed {seed}");
            }
        }
        assert_eq!(partners(1, &[7, 7]), []);
    }
}
