//! Which ranks share a host and which share memory: the one place that decides between them.

use std::collections::HashMap;

use crate::{Error, Rank, Result};

const FAR: u32 = u32::MAX;

/// For each rank, its place in the neighbourhood. A fast path keeps a copy, which spares it loads.
#[derive(Clone, Copy)]
pub struct Places<'a>(&'a [u32]);

impl Places<'_> {
    #[inline]
    pub fn check(self, call: &'static str, rank: Rank) -> Result<()> {
        if rank as usize >= self.0.len() {
            return Err(Error::RankOutOfRange {
                call: call.into(),
                rank,
                size: self.0.len() as Rank,
            });
        }
        Ok(())
    }

    #[inline(always)]
    pub fn of(self, rank: Rank) -> Option<usize> {
        self.0.get(rank as usize).filter(|place| **place != FAR).map(|place| *place as usize)
    }
}

pub struct Topology {
    pub rank: Rank,
    /// For each rank, its host. Hosts are numbered in order of their first ranks.
    pub hosts: Vec<u32>,
    /// For each rank, its neighbourhood, numbered likewise.
    pub neighbourhoods: Vec<u32>,
    pub neighbourhood_count: u32,
    /// For each host, its name.
    host_names: Vec<String>,
    pub host_ranks: Vec<Rank>,
    pub neighbours: Vec<Rank>,
    /// For each rank, its place in `neighbours`, or `FAR`.
    places: Box<[u32]>,
}

impl Topology {
    /// Groups the ranks that have equal `identities`, at most `limit` to a neighbourhood.
    pub fn new(rank: Rank, identities: &[&str], limit: u32) -> Self {
        struct Host {
            number: u32,
            ranks: u32,
            neighbourhood: u32,
        }
        let mut seen = HashMap::new();
        let mut hosts = Vec::new();
        let mut neighbourhoods = Vec::new();
        let mut neighbourhood_count = 0;
        for identity in identities {
            let number = seen.len() as u32;
            let host = seen.entry(identity).or_insert(Host { number, ranks: 0, neighbourhood: 0 });
            if host.ranks.is_multiple_of(limit) {
                host.neighbourhood = neighbourhood_count;
                neighbourhood_count += 1;
            }
            host.ranks += 1;
            hosts.push(host.number);
            neighbourhoods.push(host.neighbourhood);
        }
        let sharing = |groups: &[u32]| -> Vec<Rank> {
            let ranks = 0..groups.len() as Rank;
            ranks.filter(|other| groups[*other as usize] == groups[rank as usize]).collect()
        };
        let host_ranks = sharing(&hosts);
        let neighbours = sharing(&neighbourhoods);
        let mut places = vec![FAR; identities.len()].into_boxed_slice();
        for (place, neighbour) in neighbours.iter().enumerate() {
            places[*neighbour as usize] = place as u32;
        }
        let host_names = Vec::new();
        Self {
            rank,
            hosts,
            neighbourhoods,
            neighbourhood_count,
            host_names,
            host_ranks,
            neighbours,
            places,
        }
    }

    /// Takes each rank's name for its host.
    pub fn name_hosts<'a>(&mut self, names: impl Iterator<Item = &'a str>) {
        for (name, host) in names.zip(&self.hosts) {
            if *host as usize == self.host_names.len() {
                self.host_names.push(name.to_owned());
            }
        }
    }

    pub fn host_name(&self, rank: Rank) -> Option<&str> {
        Some(self.host_names.get(*self.hosts.get(rank as usize)? as usize)?)
    }

    #[inline(always)]
    pub fn size(&self) -> Rank {
        self.places.len() as Rank
    }

    #[inline]
    pub fn check_rank(&self, call: &'static str, rank: Rank) -> Result<()> {
        self.places().check(call, rank)
    }

    /// The place of `rank` in this neighbourhood, if it has one.
    #[inline(always)]
    pub fn neighbour(&self, rank: Rank) -> Option<usize> {
        self.places().of(rank)
    }

    #[inline(always)]
    pub fn places(&self) -> Places<'_> {
        Places(&self.places)
    }
}

/// Equal for processes that can reach each other's abstract sockets. A host's name proves nothing:
/// containers share names, and one kernel can have many.
pub fn host_identity(host_name: &str) -> String {
    let kernel = std::fs::read_to_string("/proc/sys/kernel/random/boot_id");
    match (kernel, std::fs::read_link("/proc/self/ns/net")) {
        (Ok(kernel), Ok(network)) => format!("{} {}", kernel.trim(), network.display()),
        _ => host_name.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbourhoods_are_cut_from_hosts_in_rank_order() {
        let topology = Topology::new(4, &["a", "b", "a", "b", "a", "a"], 2);
        assert_eq!(topology.hosts, [0, 1, 0, 1, 0, 0]);
        assert_eq!(topology.neighbourhoods, [0, 1, 0, 1, 2, 2]);
        assert_eq!(topology.host_ranks, [0, 2, 4, 5]);
        assert_eq!((topology.neighbour(5), topology.neighbour(2)), (Some(1), None));
        assert!(topology.check_rank("put", 6).is_err());
    }
}
