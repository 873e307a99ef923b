//! Lists of hosts, and the placing of ranks on them.

mod allocation;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod gasnet;
mod syntax;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::io::Read;
use std::path::Path;

use super::MAX_RANKS;
use super::protocol::Place;
use crate::{Result, error, local_host_name};
pub(super) use gasnet::Layout;
use syntax::Entry;

const MAX_FILE: u64 = 16 << 20;

/// Hosts in the order of their first mention, each with its slots. A bare name is one slot.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Hosts {
    list: Vec<Host>,
    /// The user asked a batch system for every host, so even a small job uses them all.
    is_allocation: bool,
    /// The user said how many ranks go on each host, which beats that.
    has_chosen_slots: bool,
    /// For each entry as it was written, its place in `list`.
    mentions: Vec<usize>,
    /// An entry was written as `HOST:SLOTS`, which GASNet cannot read.
    has_colon: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
struct Host {
    name: String,
    slots: u32,
    max_slots: u32,
}

impl Hosts {
    /// Reads a list such as `a,b:4` or `node[01-04]`. Spaces may stand for the commas.
    pub fn from_list(list: &str) -> Result<Self> {
        Self::merge(&syntax::list(list)?, "the list of hosts")
    }

    /// Reads a host file: a host and its slots on each line, and `#` comments.
    pub fn from_file(path: &Path) -> Result<Self> {
        let name = path.display().to_string();
        let mut bytes = Vec::new();
        std::fs::File::open(path)
            .and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut bytes))
            .map_err(|cause| error!("cannot read the host file {name}: {cause}"))?;
        if bytes.len() as u64 > MAX_FILE {
            return Err(error!("the host file {name} is over the limit of 16 MiB"));
        }
        Self::from_bytes(&bytes, &name)
    }

    fn from_bytes(bytes: &[u8], name: &str) -> Result<Self> {
        let text = syntax::decode(bytes).replace("\r\n", "\n");
        let mut entries = Vec::new();
        for (line, number) in text.split(['\n', '\r']).zip(1..) {
            // Files that were joined end to end have a byte-order mark in the middle too.
            let line = line.split('#').next().unwrap_or("").trim_start_matches('\u{feff}').trim();
            entries
                .extend(syntax::line(line).map_err(|why| error!("{name}, line {number}: {why}"))?);
        }
        Self::merge(&entries, name)
    }

    fn merge(entries: &[Entry<'_>], name: &str) -> Result<Self> {
        if entries.iter().map(Entry::range_slots).fold(0, u64::saturating_add) > MAX_RANKS.into() {
            return Err(error!("the ranges in {name} expand past the limit of {MAX_RANKS} ranks"));
        }
        let (mut list, mut places) = (Vec::<Host>::new(), HashMap::new());
        let mut mentions = Vec::new();
        for host in entries.iter().flat_map(Entry::hosts) {
            let place = *places.entry(host.name.to_ascii_lowercase()).or_insert(list.len());
            mentions.push(place);
            match list.get_mut(place) {
                Some(known) => {
                    known.slots = (known.slots + host.slots).min(MAX_RANKS);
                    known.max_slots = (known.max_slots + host.max_slots).min(MAX_RANKS);
                }
                None => list.push(host),
            }
        }
        if list.is_empty() {
            return Err(error!("{name} names no host"));
        }
        Ok(Self {
            list,
            mentions,
            has_colon: entries.iter().any(|it| it.has_colon),
            ..Self::default()
        })
    }

    /// How many hosts a job could use. With none listed, that is this one.
    pub fn count(&self) -> u32 {
        self.list.len().max(1) as u32
    }

    /// Whether none is listed, so that the job runs here.
    pub fn is_empty(&self) -> bool {
        self.list.is_empty()
    }

    /// Gives every host `slots`, which are filled in order.
    pub fn set_slots(&mut self, slots: u32) {
        self.list.iter_mut().for_each(|host| host.slots = slots);
        self.has_chosen_slots = true;
    }

    /// Whether `listed` is the host called `own`. A batch system may add or drop the domain.
    pub(super) fn is_own(&self, listed: &str, own: &str) -> bool {
        let is_short_for = |short, long: &str| long.split('.').next() == Some(short);
        listed == "localhost"
            || listed == own
            || self.is_allocation && (is_short_for(listed, own) || is_short_for(own, listed))
    }

    fn is_spread(&self) -> bool {
        self.is_allocation && !self.has_chosen_slots
    }

    /// How many hosts `ranks` must be spread over, if filling slots in order might use fewer.
    pub(super) fn spread(&self, ranks: u32) -> Option<u32> {
        let slots: u64 = self.list.iter().map(|host| u64::from(host.slots)).sum();
        Some(self.count().min(ranks))
            .filter(|&hosts| self.is_spread() && hosts > 1 && slots > ranks.into())
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.list.iter().map(|host| host.name.as_str())
    }

    /// Gives each host consecutive ranks. Slots are filled in order, or evenly in an allocation,
    /// and more ranks than slots are shared out in proportion. With `host_count`, the first that
    /// many hosts get equal shares.
    pub(super) fn place(&self, ranks: Option<u32>, host_count: Option<u32>) -> Result<Vec<Place>> {
        let here = [Host { name: local_host_name(), slots: 1, max_slots: MAX_RANKS }];
        let mut hosts = if self.is_empty() { &here } else { &self.list[..] };
        if let Some(count) = host_count {
            let known = hosts.len();
            if count == 0 || count as usize > known {
                let advice = match self.is_allocation {
                    true => "ask for a larger allocation",
                    false => "list the hosts with --hosts or --hostfile",
                };
                return Err(error!("-N {count} is not within the {known} known; {advice}"));
            }
            if let Some(ranks) = ranks.filter(|&ranks| ranks < count) {
                return Err(error!(
                    "-N {count} asks for more hosts than the {ranks} ranks can use"
                ));
            }
            hosts = &hosts[..count as usize];
        }
        let is_even = host_count.is_some() && ranks.is_some();
        let slots: Vec<u64> =
            hosts.iter().map(|h| if is_even { 1 } else { h.slots.into() }).collect();
        let total = slots.iter().sum();
        let ranks = ranks.map_or(total, u64::from);
        if ranks == 0 || ranks > u64::from(MAX_RANKS) {
            return Err(error!("a job has from 1 to {MAX_RANKS} ranks, not {ranks}"));
        }
        let most: u64 = hosts.iter().map(|host| u64::from(host.max_slots)).sum();
        if ranks > most {
            return Err(error!("{ranks} ranks are more than the {most} that max-slots allows"));
        }

        let share = if self.is_spread() { share_evenly } else { share_in_order };
        let wanted = slots.iter().zip(share(ranks % total, &slots));
        let wanted = wanted.map(|(slots, extra)| ranks / total * slots + extra);
        let counts: Vec<_> =
            wanted.zip(hosts).map(|(n, host)| n.min(host.max_slots.into())).collect();
        let room: Vec<_> =
            hosts.iter().zip(&counts).map(|(h, n)| u64::from(h.max_slots) - n).collect();
        let displaced = share_evenly(ranks - counts.iter().sum::<u64>(), &room);

        let mut next = 0;
        let places = hosts.iter().zip(counts).zip(displaced).map(|((host, count), more)| {
            let (first_rank, rank_count) = (next, (count + more) as u32);
            next += rank_count;
            Place { host: host.name.clone(), first_rank, rank_count }
        });
        Ok(places.filter(|place| place.rank_count > 0).collect())
    }
}

/// Divides `ranks` by filling each host's `room` in turn.
fn share_in_order(mut ranks: u64, room: &[u64]) -> Vec<u64> {
    let take = |&room: &u64| {
        let taken = room.min(ranks);
        ranks -= taken;
        taken
    };
    room.iter().map(take).collect()
}

/// Divides `ranks` as evenly as each host's `room` allows.
fn share_evenly(ranks: u64, room: &[u64]) -> Vec<u64> {
    let held = |level: u64| room.iter().map(|&room| room.min(level)).sum::<u64>();
    // The highest level to which every host can be filled, found a bit at a time.
    let bits = (0..=MAX_RANKS.ilog2()).rev();
    let level =
        bits.fold(
            0,
            |level, bit| if held(level | 1 << bit) <= ranks { level | 1 << bit } else { level },
        );
    let spare: Vec<_> = room.iter().map(|&room| u64::from(room > level)).collect();
    let extra = share_in_order(ranks - held(level), &spare);
    room.iter().zip(extra).map(|(&room, extra)| room.min(level) + extra).collect()
}
