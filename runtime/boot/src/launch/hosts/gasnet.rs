//! How GASNet's launchers read a list of hosts, and lay ranks out on it.

use super::syntax::{is_ipv6, is_number};
use super::{Host, Hosts, MAX_RANKS};
use crate::Result;

/// What a name that is listed several times means.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    /// Nothing: the hosts get equal blocks of ranks. This is the ssh spawner's.
    OverHosts,
    /// Every entry counts as a host. This is the ssh spawner's with `GASNET_SSH_KEEPDUP`.
    OverEntries,
    /// Every entry takes one rank, and those of a host are numbered together. This is `amudprun`'s.
    RankForEach,
}

impl Hosts {
    /// Reads `GASNET_SSH_SERVERS`, in which `/`, `;` and `:` may divide the names too.
    pub(in crate::launch) fn from_servers(list: &str) -> Result<Self> {
        const DIVIDERS: [char; 6] = [',', '/', ';', ' ', '\t', '\n'];
        let divide = |piece: &str| {
            let word = piece.trim_end_matches(DIVIDERS);
            let has_slots = word.split_once(':').is_some_and(|(_, slots)| is_number(slots));
            let is_whole = has_slots || is_ipv6(word) || word.contains(']');
            piece.replace(|it| "/;".contains(it) || it == ':' && !is_whole, ",")
        };
        Self::from_list(&String::from_iter(list.split_inclusive(DIVIDERS).map(divide)))
    }

    /// The most that `-N` may ask for.
    pub(in crate::launch) fn count_for(&self, layout: Layout) -> u32 {
        match layout {
            Layout::OverEntries if !self.has_colon => self.mentions.len().max(1) as u32,
            _ => self.count(),
        }
    }

    /// The hosts with a slot for each of `ranks`, in order of rank, so that one may come twice.
    /// It is `None` for what GASNet has no layout for, which is placed as `gasline run` places it.
    pub(in crate::launch) fn laid_out(
        &self,
        layout: Layout,
        ranks: u32,
        host_count: Option<u32>,
    ) -> Result<Option<Self>> {
        if self.is_empty() || self.has_colon {
            return Ok(None);
        }
        let mut entries: Vec<usize> = match layout {
            Layout::OverHosts => (0..self.list.len()).collect(),
            Layout::OverEntries => self.mentions.clone(),
            Layout::RankForEach => {
                let first = self.mentions.get(..ranks as usize);
                let first = first.filter(|_| !self.is_allocation && host_count.is_none());
                let Some(mut first) = first.map(<[usize]>::to_vec) else { return Ok(None) };
                first.sort_unstable();
                first
            }
        };
        entries.truncate(host_count.unwrap_or(MAX_RANKS) as usize);
        let single = |&place: &usize| Host { slots: 1, ..self.list[place].clone() };
        let singles = Self { list: entries.iter().map(single).collect(), ..Self::default() };
        let mut list = Vec::<Host>::new();
        for place in singles.place(Some(ranks), host_count)? {
            match list.last_mut() {
                Some(last) if last.name == place.host => last.slots += place.rank_count,
                _ => list.push(Host {
                    name: place.host,
                    slots: place.rank_count,
                    max_slots: MAX_RANKS,
                }),
            }
        }
        Ok(Some(Self { list, is_allocation: self.is_allocation, ..Self::default() }))
    }
}

#[cfg(test)]
mod tests {
    use super::Layout::*;
    use super::*;

    /// The host of each rank.
    fn placed(servers: &str, layout: Layout, ranks: u32, host_count: Option<u32>) -> String {
        let hosts = Hosts::from_servers(servers).unwrap();
        let places = match hosts.laid_out(layout, ranks, host_count).unwrap() {
            Some(hosts) => hosts.place(Some(ranks), None),
            None => hosts.place(Some(ranks), host_count),
        };
        places.unwrap().iter().map(|place| place.host.repeat(place.rank_count as usize)).collect()
    }

    #[test]
    fn the_ssh_spawner_gives_equal_blocks_to_hosts_or_to_entries() {
        for (servers, ranks, host_count, by_host, by_entry) in [
            ("a a b b", 2, None, "ab", "aa"),
            ("a a b b", 3, None, "aab", "aab"),
            ("a a b b", 6, None, "aaabbb", "aaaabb"),
            ("a a b b", 4, Some(2), "aabb", "aaaa"),
            ("a a a b", 4, None, "aabb", "aaab"),
            ("a b a b", 8, None, "aaaabbbb", "aabbaabb"),
            ("a b a c", 4, Some(3), "aabc", "aaba"),
            ("a;b/c:a", 4, None, "aabc", "abca"),
            ("a:1 b:3", 4, None, "abbb", "abbb"),
        ] {
            assert_eq!(placed(servers, OverHosts, ranks, host_count), by_host, "{servers}");
            assert_eq!(placed(servers, OverEntries, ranks, host_count), by_entry, "{servers}");
        }
    }

    #[test]
    fn amudprun_takes_an_entry_for_each_rank() {
        for (servers, ranks, wanted) in
            [("a a b b", 2, "aa"), ("a b a b", 2, "ab"), ("b a b a", 3, "bba"), ("a b", 4, "aabb")]
        {
            assert_eq!(placed(servers, RankForEach, ranks, None), wanted, "{servers}");
        }
    }
}
