//! Chooses the provider and the device.

use std::collections::HashMap;
use std::net::IpAddr;

use gasline_conduit::settings::{self, Interfaces};
use gasline_conduit::{Error, MEMORY_POLL, Probe, Result, SYSTEM_CALL_POLL, Setup, memlock};

use crate::info::{Info, MESSAGES, RMA};
use crate::library::{Libfabric, adapter_present, undisturbed};

/// Providers that need no adapter, best first.
const SOFTWARE: [&str; 4] = ["tcp", "net", "sockets", "udp"];
/// Providers that are never used. They reach only neighbours, which share memory anyway, and leave
/// files behind when a rank is killed.
const REFUSED: [&str; 2] = ["shm", "sm2"];
/// Providers on which each endpoint takes one of an adapter's few hardware contexts.
const SCARCE_CONTEXTS: [&str; 3] = ["psm2", "psm3", "opx"];

/// The provider without its layers: `tcp` for `tcp;ofi_rxm`.
pub fn core(provider: &str) -> &str {
    provider.split(';').next().unwrap_or(provider)
}

/// Whether the provider connects to each peer with a socket.
pub fn has_socket_per_peer(provider: &str) -> bool {
    matches!(core(provider), "tcp" | "net" | "sockets")
}

/// What an empty poll of the provider costs.
pub fn poll_time(provider: &str) -> std::time::Duration {
    if SOFTWARE.contains(&core(provider)) { SYSTEM_CALL_POLL } else { MEMORY_POLL }
}

/// Whether the provider does RMA by messages, which the target's polls serve.
pub fn emulates_rma(provider: &str) -> bool {
    matches!(core(provider), "tcp" | "net" | "udp")
}

/// Lower is better, and 0 is RDMA hardware.
fn preference(provider: &str, adapter: bool) -> usize {
    match SOFTWARE.iter().position(|name| *name == core(provider)) {
        None if adapter => 0,
        None => SOFTWARE.len() + 1,
        Some(place) => place + 1,
    }
}

/// What the providers allowed by `FI_PROVIDER` offer, best first. Never empty.
fn offers(ranks: Option<usize>) -> Result<Vec<Info>> {
    let library = Libfabric::get(ranks)?;
    let mut offers = undisturbed(|| Info::list(library, MESSAGES | RMA));
    offers.retain(|offer| !REFUSED.contains(&core(&offer.provider())));
    if offers.is_empty() {
        return Err(no_provider(library));
    }
    let adapter = adapter_present();
    offers.sort_by_cached_key(|offer| preference(&offer.provider(), adapter));
    Ok(offers)
}

fn distinct(names: impl Iterator<Item = String>) -> String {
    let mut seen = Vec::new();
    for name in names {
        if !seen.contains(&name) {
            seen.push(name);
        }
    }
    seen.join(", ")
}

fn no_provider(library: &'static Libfabric) -> Error {
    let release = library.release();
    let usable = |name: &String| !REFUSED.contains(&name.as_str());
    Error::Local(match std::env::var("FI_PROVIDER") {
        Ok(wanted) if !usable(&wanted) => format!(
            "the ofi conduit does not use FI_PROVIDER={wanted}; for shared memory choose the smp \
             conduit, or else unset it"
        ),
        Ok(wanted) => format!(
            "libfabric {release} has no usable provider for FI_PROVIDER={wanted} (unknown name, no \
             device, or port down); unset it, or choose among those built in: {}",
            distinct(Info::provider_names(library).filter(usable)),
        ),
        Err(_) => format!(
            "libfabric {release} has no provider of reliable messages and RMA here; check that an \
             interface or port is up (FI_LOG_LEVEL=info says more), or choose another conduit"
        ),
    })
}

/// Lists the providers, the default one first.
pub fn probe() -> Result<Probe> {
    let mut offers = offers(None)?;
    let (provider, all) = (offers[0].provider(), distinct(offers.iter().map(Info::provider)));
    let detail = format!("libfabric {}; providers: {all}", offers[0].library.release());
    offers.retain(|offer| offer.provider() == provider);
    // A job on one host ignores the setting, so a bad one is left for `choose` to report.
    let is_named = keep_named(&mut offers).is_ok();
    let nics = if is_named { equal_devices(&offers, 0).len() } else { 1 };
    Ok(Probe {
        nics,
        affordable_channels: affordable_channels(&provider, nics, memlock::available().is_some()),
        detail,
        accelerated: preference(&provider, adapter_present()) == 0,
    })
}

fn affordable_channels(provider: &str, nics: usize, is_memlock_limited: bool) -> usize {
    match core(provider) {
        // Each domain has threads of its own.
        "sockets" => 1,
        // The provider spends about 8 MiB on each channel.
        name if SOFTWARE.contains(&name) => 4,
        name if SCARCE_CONTEXTS.contains(&name) => 1,
        // Each channel registers the segment again.
        _ if is_memlock_limited => 1,
        // An adapter's endpoints and their buffers are shared by all the ranks of its host.
        _ => nics,
    }
}

/// The places among one provider's `offers` of `first`, and of each other adapter on its network.
fn equal_devices(offers: &[Info], first: usize) -> Vec<usize> {
    // The kernel's routes, not the endpoint, choose the interface for a software provider.
    if SOFTWARE.contains(&core(&offers[first].provider())) {
        return vec![first];
    }
    let places: Vec<_> = offers.iter().map(|offer| (offer.network(), offer.device())).collect();
    on_same_network(&places, first)
}

fn on_same_network<T: PartialEq>(places: &[(T, T)], first: usize) -> Vec<usize> {
    let mut chosen = vec![first];
    for (index, (network, device)) in places.iter().enumerate() {
        if *network == places[first].0 && chosen.iter().all(|other| places[*other].1 != *device) {
            chosen.push(index);
        }
    }
    chosen
}

/// Collective: the offer that this channel is to use. Channels take turns on equal devices.
pub fn choose(setup: &mut Setup<'_>) -> Result<Info> {
    let mut offers = offers(Some(setup.hosts.len()))?;
    let provider = offers[0].provider();
    offers.retain(|offer| offer.provider() == provider);
    let one_host = setup.hosts.iter().all(|host| *host == setup.hosts[0]);
    if !one_host {
        keep_named(&mut offers)?;
    }
    let mine: Vec<_> =
        offers.iter().map(|it| Port { network: it.network(), ip: it.ip() }).collect();
    let lines = mine.iter().map(Port::encode);
    let published = std::iter::once(provider.clone()).chain(lines).collect::<Vec<_>>().join("\n");
    let mut ports = Vec::new();
    for (rank, text) in (setup.allgather)(published.as_bytes())?.iter().enumerate() {
        let text = String::from_utf8_lossy(text);
        let mut lines = text.lines();
        let theirs = lines.next().unwrap_or_default();
        if theirs != provider {
            return Err(Error::Local(format!(
                "rank {} would use the libfabric provider {provider} and rank {rank} {theirs}; \
                 set FI_PROVIDER to one that every host has",
                setup.rank
            )));
        }
        ports.push((setup.hosts[rank], lines.map(Port::decode).collect()));
    }
    let chosen = match one_host {
        true => Some(mine.iter().position(Port::is_loopback).unwrap_or(0)),
        false => best_port(setup.hosts[setup.rank as usize], &mine, &ports),
    };
    match chosen {
        Some(first) => {
            let devices = equal_devices(&offers, first);
            Ok(offers.swap_remove(devices[setup.channel.index % devices.len()]))
        }
        None => Err(Error::Local(format!(
            "the libfabric provider {provider} cannot reach other hosts through {}; bring up an \
             interface, or choose another provider with FI_PROVIDER",
            distinct(offers.iter().map(Info::device)),
        ))),
    }
}

/// Keeps the offers that `GASLINE_IFACE` names, if it is set.
fn keep_named(offers: &mut Vec<Info>) -> Result<()> {
    let Some(wanted) = settings::variable::<String>("GASLINE_IFACE", "text")? else {
        return Ok(());
    };
    let interfaces = Interfaces::parse(&wanted)?;
    let devices = distinct(offers.iter().map(Info::device));
    offers.retain(|offer| interfaces.include(&offer.device(), offer.ip()));
    match offers.is_empty() {
        true => Err(Error::Local(format!(
            "GASLINE_IFACE={wanted} matches none of the provider's devices, which are: {devices}"
        ))),
        false => Ok(()),
    }
}

/// A rank's place on one network.
#[derive(Debug, PartialEq)]
struct Port {
    network: String,
    ip: Option<IpAddr>,
}

impl Port {
    fn encode(&self) -> String {
        format!("{} {}", self.ip.map(|ip| ip.to_string()).unwrap_or_default(), self.network)
    }

    fn decode(line: &str) -> Self {
        let (ip, network) = line.split_once(' ').unwrap_or_default();
        Self { network: network.into(), ip: ip.parse().ok() }
    }

    fn is_loopback(&self) -> bool {
        self.ip.is_some_and(|ip| ip.is_loopback())
    }
}

/// The best of `mine` for reaching other hosts, given each rank's host and ports. An address that
/// another host has too, as container bridges do, comes last, and a widely shared network first.
fn best_port(my_host: u32, mine: &[Port], all: &[(u32, Vec<Port>)]) -> Option<usize> {
    let hosts: HashMap<u32, &[Port]> =
        all.iter().map(|(host, ports)| (*host, &ports[..])).collect();
    let others_with = |test: &dyn Fn(&Port) -> bool| {
        hosts.iter().filter(|(host, ports)| **host != my_host && ports.iter().any(test)).count()
    };
    let usable = mine.iter().enumerate().filter(|(_, port)| !port.is_loopback());
    let best = usable.min_by_key(|(_, port)| {
        let repeated = port.ip.is_some() && others_with(&|other| other.ip == port.ip) > 0;
        let link_local = matches!(port.ip, Some(IpAddr::V6(ip)) if ip.is_unicast_link_local());
        let shared = others_with(&|other| other.network == port.network);
        // The subnet breaks ties, so that hosts which list theirs in another order still agree.
        let subnet = port.ip.map(|ip| (ip.is_ipv6(), &port.network));
        (repeated, link_local, std::cmp::Reverse(shared), subnet)
    });
    best.map(|(index, _)| index)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ports(lines: &[&str]) -> Vec<Port> {
        lines.iter().map(|line| Port::decode(line)).collect()
    }

    #[test]
    fn hosts_meet_on_the_network_that_they_share() {
        let (bridge, loopback) = ("172.17.0.1 172.17.0.0/16", "127.0.0.1 127.0.0.1/32");
        let a = [bridge, loopback, "10.0.0.1 10.0.0.0/24", "192.0.2.1 192.0.2.0/24"];
        let b = ["fe80::2 fe80::/64", "192.0.2.2 192.0.2.0/24", bridge, loopback];
        let all = [(0, ports(&a)), (0, ports(&a)), (1, ports(&b))];
        assert_eq!(best_port(0, &ports(&a), &all), Some(3));
        assert_eq!(best_port(1, &ports(&b), &all), Some(1));
        assert_eq!(best_port(0, &ports(&[loopback]), &all), None);
        assert_eq!(best_port(0, &ports(&[" cxi", " cxi"]), &all), Some(0));
    }

    #[test]
    fn channels_spread_over_the_other_devices_of_one_network() {
        let places = [("a", "nic0"), ("b", "nic1"), ("b", "nic2"), ("b", "nic1"), ("b", "nic3")];
        assert_eq!(on_same_network(&places, 2), [2, 1, 4]);
        assert_eq!(on_same_network(&places, 0), [0]);
    }

    #[test]
    fn scarce_contexts_and_limited_locked_memory_afford_one_channel() {
        let names = ["tcp;ofi_rxm", "sockets", "opx", "verbs;ofi_rxm"];
        let affords = |is_limited| names.map(|name| affordable_channels(name, 8, is_limited));
        assert_eq!(affords(false), [4, 1, 1, 8]);
        assert_eq!(affords(true), [4, 1, 1, 1]);
    }

    #[test]
    fn only_an_adapter_outranks_tcp() {
        let ranked = |adapter| {
            let mut names = ["verbs;ofi_rxm", "udp;ofi_rxd", "tcp;ofi_rxm"];
            names.sort_by_key(|name| preference(name, adapter));
            names
        };
        assert_eq!(ranked(true), ["verbs;ofi_rxm", "tcp;ofi_rxm", "udp;ofi_rxd"]);
        assert_eq!(ranked(false), ["tcp;ofi_rxm", "udp;ofi_rxd", "verbs;ofi_rxm"]);
    }
}
