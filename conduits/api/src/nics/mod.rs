//! Chooses NICs: which of them reach each other, and which each rank of a host is to use.
//!
//! Every rank publishes its NICs in a [`Survey`], and all derive the same answer from it.

mod sysfs;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::IpAddr;

use bytemuck::{Pod, Zeroable};

pub use self::sysfs::{Sysfs, megabits, subnet};
use crate::{Result, Setup};

/// One way onto a network. Names are digests, so that a large job's survey stays small.
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Nic {
    name: u64,
    network: u64,
    /// 0 if it has no IP address.
    address: u64,
    grade: u32,
    distance: u32,
}

/// A digest that every rank of a job computes alike.
pub fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl Nic {
    /// NICs with equal `network`s reach each other. A higher `grade` is a better kind or speed, and
    /// `distance` is from [`Sysfs::distance`].
    pub fn new(name: &str, network: &str, ip: Option<IpAddr>, grade: u32, distance: u32) -> Self {
        let address = ip.map_or(0, digest);
        Self { name: digest(name), network: digest(network), address, grade, distance }
    }
}

/// NICs that all reach each other: for each rank, their places in its list. No rank has none.
type Group = Vec<Vec<usize>>;

/// Every rank's NICs, sorted into the groups that the job will use.
pub struct Survey<'a> {
    rank: usize,
    hosts: &'a [u32],
    nics: Vec<Vec<Nic>>,
    /// Never empty.
    groups: Vec<Group>,
}

/// The NICs of a rank's channels, where each channel has one.
#[derive(Debug, PartialEq, Eq)]
pub struct Spread {
    /// The channels that it takes to use every NIC. All ranks get the same number.
    pub channels: usize,
    /// The channel that this rank's first thread should send on.
    pub home: usize,
    /// For each of those channels, the NICs that it and its later repeats take in turn.
    turns: Vec<Vec<usize>>,
}

impl Spread {
    /// The place of a channel's NIC in this rank's list.
    pub fn nic(&self, channel: usize) -> usize {
        let turns = &self.turns[channel % self.channels];
        turns[channel / self.channels % turns.len()]
    }
}

impl<'a> Survey<'a> {
    /// Collective. `mine` is not empty. Adapters may be taken to be routed to each other
    /// although slower ones share a network; interfaces that the kernel drives are not.
    pub fn take(setup: &mut Setup<'a>, mine: &[Nic], are_adapters: bool) -> Result<Self> {
        let all = (setup.allgather)(bytemuck::cast_slice(mine))?;
        let read = |bytes: &Vec<u8>| {
            bytes.chunks_exact(size_of::<Nic>()).map(bytemuck::pod_read_unaligned).collect()
        };
        Ok(Self::new(
            setup.rank as usize,
            setup.hosts,
            all.iter().map(read).collect(),
            are_adapters,
        ))
    }

    fn new(rank: usize, hosts: &'a [u32], nics: Vec<Vec<Nic>>, are_adapters: bool) -> Self {
        let mut survey = Self { rank, hosts, nics, groups: Vec::new() };
        survey.demote_repeated_addresses();
        let (grade, shared) = survey.shared_networks(are_adapters);
        let routed = are_adapters.then(|| survey.namesakes()).flatten();
        survey.groups = match routed {
            Some(group) if shared.is_empty() || survey.grade(&group) > grade => vec![group],
            _ if shared.is_empty() => vec![survey.most_widely_shared()],
            _ => shared,
        };
        survey
    }

    /// An address that two hosts have, as container bridges do, leads nowhere. Its grade becomes 0.
    fn demote_repeated_addresses(&mut self) {
        let mut owners = HashMap::new();
        for (host, nics) in self.hosts.iter().zip(&self.nics) {
            for nic in nics.iter().filter(|nic| nic.address != 0) {
                let owner = owners.entry(nic.address).or_insert(Some(host));
                *owner = owner.filter(|owner| *owner == host);
            }
        }
        for nic in self.nics.iter_mut().flatten() {
            let is_repeated = owners.get(&nic.address) == Some(&None);
            nic.grade = if is_repeated { 0 } else { nic.grade.saturating_add(1) };
        }
    }

    /// Each rank's best NICs among those that pass `test`, if every rank has one.
    fn group(&self, test: impl Fn(&Nic) -> bool) -> Option<Group> {
        let best = |nics: &Vec<Nic>| {
            let grade = nics.iter().filter(|nic| test(nic)).map(|nic| nic.grade).max()?;
            Some(
                (0..nics.len()).filter(|at| test(&nics[*at]) && nics[*at].grade == grade).collect(),
            )
        };
        self.nics.iter().map(best).collect()
    }

    fn grade(&self, group: &Group) -> u32 {
        self.nics.iter().zip(group).map(|(nics, places)| nics[places[0]].grade).min().unwrap_or(0)
    }

    /// The best of the networks that every rank is on, and their grade.
    fn shared_networks(&self, are_adapters: bool) -> (u32, Vec<Group>) {
        let mut groups: Vec<Group> = Vec::new();
        for &Nic { network, .. } in &self.nics[0] {
            groups.extend(self.group(|nic| nic.network == network && nic.grade > 0));
        }
        let grade = groups.iter().map(|group| self.grade(group)).max().unwrap_or(0);
        let mut used = Vec::new();
        groups.retain(|group| {
            // An interface with two addresses is still one NIC.
            let name = self.nics[0][group[0][0]].name;
            let is_kept = self.grade(group) == grade && !used.contains(&name);
            used.extend(is_kept.then_some(name));
            is_kept
        });
        if !are_adapters {
            // Within a subnet the kernel's routes choose the interface, whatever address is bound.
            groups.iter_mut().flatten().for_each(|places| places.truncate(1));
        }
        (grade, groups)
    }

    /// The NICs that have the same name, and their host's best grade, on every rank.
    fn namesakes(&self) -> Option<Group> {
        let best = self.group(|_| true)?;
        let names = self.common_names(&best);
        self.group(|nic| names.contains(&nic.name))
    }

    fn common_names(&self, group: &Group) -> Vec<u64> {
        let names = |rank: usize| group[rank].iter().map(move |at| self.nics[rank][*at].name);
        let is_common = |name: &u64| (0..group.len()).all(|rank| names(rank).any(|it| it == *name));
        names(0).filter(is_common).collect()
    }

    /// For each rank, one NIC: on the network that the most ranks are on.
    fn most_widely_shared(&self) -> Group {
        let mut members = HashMap::<u64, usize>::new();
        self.nics.iter().flatten().for_each(|nic| *members.entry(nic.network).or_default() += 1);
        let merit = |nic: &Nic| (nic.grade > 0, members[&nic.network], nic.grade);
        // Of equals, `max_by_key` takes the last.
        let best = |nics: &Vec<Nic>| (0..nics.len()).rev().max_by_key(|at| merit(&nics[*at]));
        self.nics.iter().map(|nics| best(nics).into_iter().collect()).collect()
    }

    /// This rank's rails: NIC `n` of the result reaches NIC `n` of every rank's. Within a network,
    /// namesakes are paired first, since separate InfiniBand fabrics can look like one.
    pub fn rails(&self) -> Vec<usize> {
        let mut rails = Vec::new();
        for group in &self.groups {
            let names = self.common_names(group);
            let mut mine = group[self.rank].clone();
            let place =
                |at: &usize| names.iter().position(|it| *it == self.nics[self.rank][*at].name);
            mine.sort_by_key(|at| place(at).unwrap_or(usize::MAX));
            rails.extend(mine.into_iter().take(group.iter().map(Vec::len).min().unwrap_or(0)));
        }
        rails
    }

    /// A NIC for each channel. Channels with one number are in one group on all ranks.
    pub fn spread(&self) -> Spread {
        let mut ranks_on = HashMap::<u32, usize>::new();
        self.hosts.iter().for_each(|host| *ranks_on.entry(*host).or_default() += 1);
        let mut slots = Vec::new();
        for (index, group) in self.groups.iter().enumerate() {
            let each = |(places, host): (&Vec<usize>, &u32)| places.len().div_ceil(ranks_on[host]);
            let each = group.iter().zip(self.hosts).map(each).min().unwrap_or(1);
            let share = self.share(|rank| group[rank].clone());
            let turns = |first| share.iter().copied().skip(first).step_by(each).collect::<Vec<_>>();
            slots.extend((0..each).map(|first| ((first, index), turns(first))));
        }
        slots.sort();
        let own = self.own_share()[0];
        let home =
            self.groups.iter().position(|group| group[self.rank].contains(&own)).unwrap_or(0);
        let turns = Vec::from_iter(slots.into_iter().map(|(_, turns)| turns));
        Spread { channels: turns.len(), home, turns }
    }

    /// The NICs of any group that this rank should prefer, the best first. There is at least one.
    pub fn own_share(&self) -> Vec<usize> {
        self.share(|rank| self.groups.iter().flat_map(|group| group[rank].clone()).collect())
    }

    /// Deals the NICs at `places` to the ranks of this host, so that all are used and each has
    /// about as many ranks. Returns this rank's, and then any others that are as near as its first.
    fn share(&self, places: impl Fn(usize) -> Vec<usize>) -> Vec<usize> {
        let is_here = |rank: &usize| self.hosts[*rank] == self.hosts[self.rank];
        let mut ranks: Vec<_> = (0..self.nics.len())
            .filter(is_here)
            .map(|rank| (rank, places(rank), Vec::new()))
            .collect();
        // A rank that has a NIC of its own must not lose it to one for which all are far.
        let nearest =
            |rank: usize, left: &[usize]| left.iter().map(|at| self.nics[rank][*at].distance).min();
        ranks.sort_by_key(|(rank, left, _)| nearest(*rank, left));
        let count = ranks.iter().map(|(_, left, _)| left.len()).max().unwrap_or(1);
        let most = ranks.len().div_ceil(count);
        let mut loads = HashMap::<u64, usize>::new();
        for _ in 0..count.div_ceil(ranks.len()) {
            for (rank, left, dealt) in &mut ranks {
                let cost = |at: &usize| {
                    let nic = &self.nics[*rank][left[*at]];
                    let load = loads.get(&nic.name).copied().unwrap_or(0);
                    (load / most, nic.distance, load)
                };
                let Some(best) = (0..left.len()).min_by_key(cost) else { continue };
                *loads.entry(self.nics[*rank][left[best]].name).or_default() += 1;
                dealt.push(left.remove(best));
            }
        }
        let (_, left, mut dealt) =
            ranks.into_iter().find(|(rank, ..)| *rank == self.rank).expect("it is on its own host");
        let distance = |at: usize| self.nics[self.rank][at].distance;
        let near = distance(dealt[0]);
        dealt.extend(left.into_iter().filter(|at| distance(*at) <= near));
        dealt
    }
}
