//! What ranks tell each other at the start, and the routes that follow from it.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use bytemuck::{Pod, Zeroable};
use gasline_conduit::{Error, MIN_MESSAGE, Rank, Result};

use crate::nic::{Address, MAX_ADDRESSES};
use crate::sys;
use gasline_conduit::reliable::{HEADER, SMALLEST_DATAGRAM};

/// The start of what a rank publishes. Its IP addresses follow.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct EndpointAddress {
    pub udp_port: u16,
    pub tcp_port: u16,
    /// The bytes that one peer may have in flight to this rank.
    pub window: u32,
}

impl EndpointAddress {
    pub fn encode(&self, addresses: &[Address]) -> Vec<u8> {
        [bytemuck::bytes_of(self), bytemuck::cast_slice(addresses)].concat()
    }

    /// The endpoint, and its IP addresses still encoded.
    fn decode(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (endpoint, rest) = bytes.split_at_checked(size_of::<Self>())?;
        let count = rest.len() / size_of::<Address>();
        let odd = rest.len() % size_of::<Address>();
        (odd == 0 && count <= MAX_ADDRESSES).then(|| (bytemuck::pod_read_unaligned(endpoint), rest))
    }
}

fn read_addresses(encoded: &[u8]) -> Vec<Address> {
    encoded.chunks(size_of::<Address>()).map(bytemuck::pod_read_unaligned).collect()
}

fn list(addresses: &[Address]) -> String {
    let each: Vec<_> = addresses.iter().map(|address| address.ip().to_string()).collect();
    if each.is_empty() { "only loopback".into() } else { each.join(", ") }
}

/// The IP addresses in what a rank published, for people to read.
pub fn published_addresses(published: &[u8]) -> String {
    list(&read_addresses(EndpointAddress::decode(published).map_or(&[], |(_, rest)| rest)))
}

/// A way that may lead to a peer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Route {
    pub to: SocketAddr,
    /// The address whose interface to leave by, whatever the routing table prefers.
    pub from: Option<Address>,
    /// The smaller MTU of the interfaces at the two ends.
    pub mtu: u16,
}

impl Route {
    /// The largest UDP payload that needs no IP fragments, as far as this host knows.
    pub fn datagram_size(&self) -> usize {
        let known = if self.to.ip().is_loopback() { None } else { sys::route_mtu(self.to) };
        let mtu = known.unwrap_or(usize::MAX).min(self.mtu.into());
        mtu.saturating_sub(if self.to.is_ipv4() { 28 } else { 48 }).max(SMALLEST_DATAGRAM)
    }
}

struct Entry {
    endpoint: EndpointAddress,
    /// Its place among the ranks of its host, plus the channel. Of equally good interfaces it
    /// prefers this one, so that both ranks and channels are spread over them.
    turn: u32,
    /// An index into `groups`; zero for this host.
    group: u32,
}

/// Ranks that offer the same addresses, as those of one host usually do.
struct Group {
    addresses: Vec<Address>,
    max_message: usize,
}

/// Where every rank may be found.
pub struct Directory {
    entries: Vec<Entry>,
    groups: Vec<Group>,
    local: Local,
    turn: u32,
}

/// What this rank knows of its own host.
pub struct Local {
    pub loopback: Address,
    /// What it offered to the others.
    pub offered: Vec<Address>,
    /// All of the host's addresses. None of them leads to another host.
    pub own: Vec<IpAddr>,
    /// The index of this conduit's channel.
    pub channel: u32,
}

impl Directory {
    pub fn new(rank: Rank, hosts: &[u32], published: &[Vec<u8>], local: Local) -> Result<Self> {
        let here = Group { addresses: Vec::new(), max_message: 0 };
        let mut directory = Self { entries: Vec::new(), groups: vec![here], local, turn: 0 };
        let mut turns = HashMap::new();
        let mut groups = HashMap::new();
        let mut firsts = vec![rank];
        for (peer, host) in (0..).zip(hosts) {
            let decoded =
                published.get(peer as usize).and_then(|endpoint| EndpointAddress::decode(endpoint));
            let (endpoint, addresses) = decoded.ok_or_else(|| {
                Error::Local(format!(
                    "rank {peer} sent malformed udp addresses; run one version of Gasline everywhere"
                ))
            })?;
            let mut new_group = || {
                let addresses = read_addresses(addresses);
                directory.groups.push(Group { addresses, max_message: 0 });
                firsts.push(peer);
                directory.groups.len() as u32 - 1
            };
            let near = *host == hosts[rank as usize];
            let group =
                if near { 0 } else { *groups.entry(addresses).or_insert_with(&mut new_group) };
            let first = directory.local.channel;
            let turn = *turns.entry(host).and_modify(|turn| *turn += 1).or_insert(first);
            directory.entries.push(Entry { endpoint, turn, group });
        }
        directory.turn = directory.entries[rank as usize].turn;
        for (group, peer) in firsts.into_iter().enumerate() {
            let best = directory.routes(peer).first().copied();
            let size = best.ok_or_else(|| directory.no_route(peer))?.datagram_size();
            directory.groups[group].max_message = ((size - HEADER) & !7).max(MIN_MESSAGE);
        }
        Ok(directory)
    }

    fn no_route(&self, rank: Rank) -> Error {
        let cause = format!(
            "none of its addresses ({}) can be reached from this host's ({}); give the hosts a \
             network in common, and check GASLINE_IFACE",
            list(&self.group(rank).addresses),
            list(&self.local.offered),
        );
        Error::Peer { rank, cause }
    }

    fn group(&self, peer: Rank) -> &Group {
        &self.groups[self.entries[peer as usize].group as usize]
    }

    pub fn endpoint(&self, peer: Rank) -> EndpointAddress {
        self.entries[peer as usize].endpoint
    }

    pub fn max_message(&self, peer: Rank) -> usize {
        self.group(peer).max_message
    }

    /// The route to a rank on this host.
    pub fn loopback(&self, peer: Rank) -> Option<Route> {
        let entry = &self.entries[peer as usize];
        let loopback = &self.local.loopback;
        let to = SocketAddr::new(loopback.ip(), entry.endpoint.udp_port);
        (entry.group == 0).then_some(Route { to, from: None, mtu: loopback.mtu })
    }

    /// The routes that may lead to `peer`, best first: each pair of interfaces on one subnet,
    /// then each of its addresses by the routing table.
    pub fn routes(&self, peer: Rank) -> Vec<Route> {
        if let Some(route) = self.loopback(peer) {
            return vec![route];
        }
        let entry = &self.entries[peer as usize];
        let mine = &self.local.offered;
        let usable = |theirs: &&Address| {
            let ip = theirs.ip();
            !self.local.own.contains(&ip) && mine.iter().any(|m| m.ip().is_ipv4() == ip.is_ipv4())
        };
        let theirs = || self.group(peer).addresses.iter().filter(usable);

        let all = mine.iter().flat_map(|from| theirs().map(move |to| (*from, *to)));
        let pairs: Vec<Pair> = all.filter(|(from, to)| from.is_beside(to.ip())).collect();
        let mut direct = pairs.clone();
        direct.sort_by_cached_key(|pair @ (from, to)| {
            let equals = || pairs.iter().filter(|other| quality(other) == quality(pair));
            let leaving = equals().map(|(from, _)| from.interface);
            let arriving = equals().filter(|other| other.0 == *from).map(|(_, to)| to.interface);
            (
                Reverse(quality(pair)),
                distance(from.interface, leaving, self.turn),
                to.ip().is_ipv6(),
                distance(to.interface, arriving, entry.turn),
            )
        });
        let route = |from: Option<Address>, to: &Address| Route {
            to: match (to.ip(), from) {
                (IpAddr::V6(ip), Some(from)) if to.is_link_local() => {
                    SocketAddrV6::new(ip, entry.endpoint.udp_port, 0, from.interface).into()
                }
                (ip, _) => SocketAddr::new(ip, entry.endpoint.udp_port),
            },
            from,
            mtu: from.map_or(to.mtu, |from| from.mtu.min(to.mtu)),
        };
        let routed = theirs().filter(|to| !to.is_link_local()).map(|to| route(None, to));
        direct.iter().map(|(from, to)| route(Some(*from), to)).chain(routed).collect()
    }

    /// The routes by which to answer a datagram from `to`, whose arrival interface is unknown.
    pub fn routes_back(&self, to: SocketAddr) -> impl Iterator<Item = Route> {
        let beside = self.local.offered.iter().filter(move |from| from.is_beside(to.ip()));
        beside.copied().map(Some).chain([None]).map(move |from| Route { to, from, mtu: 0 })
    }
}

/// An address here and one there.
type Pair = (Address, Address);

/// Ranks spread only over links that are equally good.
fn quality((from, to): &Pair) -> (u32, u16) {
    (from.speed.min(to.speed), from.mtu.min(to.mtu))
}

/// How far `interface` is from being the first choice among `all` of the rank whose `turn` it is.
fn distance(interface: u32, all: impl Iterator<Item = u32>, turn: u32) -> usize {
    let mut all: Vec<u32> = all.collect();
    all.sort_unstable();
    all.dedup();
    let place = all.partition_point(|other| *other < interface);
    (place + all.len() - turn as usize % all.len()) % all.len()
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    const ENDPOINT: EndpointAddress = EndpointAddress { udp_port: 9, tcp_port: 9, window: 1 << 20 };

    fn address(ip: &str, interface: u32, speed: u32) -> Address {
        Address::new(ip.parse().unwrap(), 24, interface, 1500, speed)
    }

    /// Ranks 0 and 1 have `mine`; 2 and 3 are on another host and have sent `theirs`.
    fn directory(rank: Rank, mine: &[Address], theirs: &[u8]) -> Result<Directory> {
        on_channel(0, rank, mine, theirs)
    }

    fn on_channel(channel: u32, rank: Rank, mine: &[Address], theirs: &[u8]) -> Result<Directory> {
        let own = mine.iter().map(Address::ip).collect();
        let local =
            Local { loopback: address("127.0.0.1", 1, 0), offered: mine.to_vec(), own, channel };
        let published =
            [ENDPOINT.encode(mine), ENDPOINT.encode(mine), theirs.to_vec(), theirs.to_vec()];
        Directory::new(rank, &[0, 0, 1, 1], &published, local)
    }

    fn routes(rank: Rank, peer: Rank, mine: &[Address], theirs: &[Address]) -> Vec<String> {
        let routes = directory(rank, mine, &ENDPOINT.encode(theirs)).unwrap().routes(peer);
        let name = |route: &Route| format!("{:?}>{}", route.from.map(|a| a.interface), route.to);
        routes.iter().map(name).collect()
    }

    #[test]
    fn ranks_spread_over_equal_interfaces_at_both_ends() {
        let mine = [address("127.1.0.1", 2, 10), address("127.1.0.2", 3, 10)];
        let theirs = [address("127.1.0.3", 2, 10), address("127.1.0.4", 3, 10)];
        assert_eq!(routes(0, 2, &mine, &theirs)[0], "Some(2)>127.1.0.3:9");
        assert_eq!(routes(0, 3, &mine, &theirs)[0], "Some(2)>127.1.0.4:9");
        assert_eq!(routes(1, 2, &mine, &theirs)[0], "Some(3)>127.1.0.3:9");
        assert_eq!(routes(0, 1, &mine, &theirs), ["None>127.0.0.1:9"]);
    }

    #[test]
    fn channels_spread_over_equal_interfaces_and_start_at_different_ones() {
        let nics = |host| [1, 2, 3].map(|net| address(&format!("127.{net}.0.{host}"), net, 10));
        let interface = |rank, channel| {
            let directory = on_channel(channel, rank, &nics(1), &ENDPOINT.encode(&nics(2)));
            directory.unwrap().routes(2)[0].from.unwrap().interface
        };
        assert_eq!([0, 1, 2, 3].map(|channel| interface(0, channel)), [1, 2, 3, 1]);
        assert_eq!([0, 1, 2, 3].map(|channel| interface(1, channel)), [2, 3, 1, 2]);
    }

    #[test]
    fn a_slower_interface_is_a_last_resort_and_a_shared_address_none() {
        let bridge = address("127.17.0.1", 4, 1000);
        let mine = [bridge, address("127.1.0.1", 2, 1), address("127.2.0.1", 3, 100)];
        let theirs = [bridge, address("127.1.0.2", 2, 1), address("127.2.0.2", 3, 100)];
        let expected =
            ["Some(3)>127.2.0.2:9", "Some(2)>127.1.0.2:9", "None>127.1.0.2:9", "None>127.2.0.2:9"];
        assert_eq!(routes(0, 2, &mine, &theirs), expected);
        assert_eq!(routes(1, 2, &mine, &theirs), expected);
        let error = directory(0, &[bridge], &ENDPOINT.encode(&[bridge])).err().unwrap().to_string();
        assert!(error.starts_with("rank 2 is unreachable: none of its addresses"), "{error}");
    }

    proptest! {
        #[test]
        fn an_endpoint_address_is_read_exactly_or_refused(bytes in vec(any::<u8>(), 0..600)) {
            match EndpointAddress::decode(&bytes) {
                Some((head, rest)) => prop_assert_eq!([&head.encode(&[]), rest].concat(), bytes),
                None => prop_assert!(directory(0, &[], &bytes).is_err()),
            }
        }

        #[test]
        fn any_mtu_gives_a_legal_message_size(mtu in 0..100_000u32, prefix in 0..33u32) {
            let at = |ip: [u8; 4]| Address::new(ip.into(), prefix, 2, mtu, 0);
            let theirs = ENDPOINT.encode(&[at([127, 1, 0, 2])]);
            let size = directory(0, &[at([127, 1, 0, 1])], &theirs).unwrap().max_message(2);
            prop_assert!((MIN_MESSAGE..=65_507 - HEADER).contains(&size));
        }
    }
}
