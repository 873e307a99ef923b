//! This host's network interfaces, and the user's choice among them.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::net::{IpAddr, Ipv6Addr};

use bytemuck::{Pod, Zeroable};
use gasline_conduit::settings::Interfaces;
use gasline_conduit::{Error, Result};
use nix::net::if_::{InterfaceFlags, if_nametoindex};

use crate::sys;

/// The most addresses that a rank offers.
pub const MAX_ADDRESSES: usize = 16;

/// An address of an interface, as ranks tell each other.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Address {
    /// IPv4 is mapped into IPv6, and `prefix` counts the bits of that form.
    bits: [u8; 16],
    prefix: u16,
    pub mtu: u16,
    /// The kernel's number for the interface.
    pub interface: u32,
    /// Megabits a second, or zero if unknown.
    pub speed: u32,
}

impl Address {
    pub fn new(ip: IpAddr, prefix: u32, interface: u32, mtu: u32, speed: u32) -> Self {
        let prefix = if ip.is_ipv4() { prefix + 96 } else { prefix } as u16;
        let mtu = mtu.try_into().unwrap_or(u16::MAX);
        Self { bits: widen(ip).octets(), prefix, mtu, interface, speed }
    }

    pub fn ip(&self) -> IpAddr {
        Ipv6Addr::from(self.bits).to_canonical()
    }

    /// Whether `ip` is on this address's subnet.
    pub fn is_beside(&self, ip: IpAddr) -> bool {
        let differing = u128::from_be_bytes(self.bits) ^ widen(ip).to_bits();
        ip.is_ipv4() == self.ip().is_ipv4() && differing.leading_zeros() >= self.prefix.into()
    }

    /// Whether it is an IPv6 address that has a meaning only together with an interface.
    pub fn is_link_local(&self) -> bool {
        Ipv6Addr::from(self.bits).is_unicast_link_local()
    }
}

/// `ip` as a socket of both families sees it.
pub fn widen(ip: IpAddr) -> Ipv6Addr {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    }
}

/// An address of this host.
#[derive(Debug, Clone)]
pub struct Nic {
    pub name: String,
    pub address: Address,
    /// Whether the link has a carrier.
    pub running: bool,
}

/// Every address of an interface that is up.
pub fn list() -> std::io::Result<Vec<Nic>> {
    let socket = sys::any_socket()?;
    let entries = nix::ifaddrs::getifaddrs()?;
    let up = entries.filter(|entry| entry.flags.contains(InterfaceFlags::IFF_UP));
    let nics = up.filter_map(|entry| {
        let ip = sys::address(&entry.address?)?.ip();
        let prefix = match sys::address(&entry.netmask?)?.ip() {
            IpAddr::V4(mask) => mask.to_bits().count_ones(),
            IpAddr::V6(mask) => mask.to_bits().count_ones(),
        };
        // An alias such as `eth0:1` is no interface of its own.
        let device = entry.interface_name.split(':').next()?;
        let mtu = sys::mtu(&socket, device)?;
        let speed = sys::speed(&socket, device).unwrap_or(0);
        let address = Address::new(ip, prefix, if_nametoindex(device).ok()?, mtu, speed);
        let running = entry.flags.contains(InterfaceFlags::IFF_RUNNING);
        Some(Nic { name: entry.interface_name, address, running })
    });
    Ok(nics.collect())
}

/// The addresses to offer to other hosts, fastest first. `choice` is `GASLINE_IFACE`.
pub fn offer(all: &[Nic], choice: Option<&str>) -> Result<Vec<Nic>> {
    let mut nics = all.to_vec();
    if let Some(choice) = choice {
        let wanted = Interfaces::parse(choice)?;
        nics.retain(|nic| wanted.include(&nic.name, Some(nic.address.ip())));
        if nics.is_empty() {
            return Err(Error::Local(format!(
                "GASLINE_IFACE={choice} matches no interface that is up; this host has {}",
                describe(all)
            )));
        }
    }
    nics.retain(|nic| !nic.address.ip().is_loopback());
    if !nics.iter().all(|nic| nic.address.is_link_local()) {
        nics.retain(|nic| !nic.address.is_link_local());
    }
    // A link that has only just come up may not be reported as running yet, so keep them all.
    nics.sort_by_key(|nic| Reverse((nic.running, nic.address.speed)));
    nics.truncate(MAX_ADDRESSES);
    Ok(nics)
}

/// The addresses on the narrowest of this host's subnets that holds `ip`, which is `GASNET_WORKERIP`.
pub fn on_subnet(all: &[Nic], ip: IpAddr) -> Result<Vec<Nic>> {
    let beside = || all.iter().filter(|nic| nic.address.is_beside(ip));
    let prefix = beside().map(|nic| nic.address.prefix).max().ok_or_else(|| {
        Error::Local(format!(
            "GASNET_WORKERIP={ip} is the subnet of no interface that is up; this host has {}",
            describe(all)
        ))
    })?;
    Ok(beside().filter(|nic| nic.address.prefix == prefix).cloned().collect())
}

/// How many interfaces are as good as the best of those `offered`, and so would share the traffic.
pub fn count_best(offered: &[Nic]) -> usize {
    let quality = |nic: &Nic| (nic.running, nic.address.speed, nic.address.mtu);
    let best = offered.iter().map(quality).max();
    let equals = offered.iter().filter(|nic| Some(quality(nic)) == best);
    equals.map(|nic| nic.address.interface).collect::<HashSet<_>>().len().max(1)
}

/// A list for people to read.
pub fn describe(nics: &[Nic]) -> String {
    let each = nics.iter().map(|nic| format!("{} {}", nic.name, nic.address.ip()));
    if nics.is_empty() { "none".into() } else { each.collect::<Vec<_>>().join(", ") }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn offered(choice: Option<&str>) -> Result<String> {
        let nic = |name: &str, ip: &str, speed| {
            let address = Address::new(ip.parse().unwrap(), 24, 1, 1500, speed);
            Nic { name: name.into(), address, running: true }
        };
        let all = [
            nic("lo", "127.0.0.1", 0),
            nic("eth0", "10.0.0.1", 1000),
            nic("eth0", "fe80::1", 1000),
            nic("eth1", "fd00::1", 1000),
            nic("ib0", "10.1.0.1", 100_000),
        ];
        offer(&all, choice).map(|nics| describe(&nics))
    }

    #[test]
    fn the_choice_is_by_name_or_subnet() {
        for (choice, expected) in [
            (None, "ib0 10.1.0.1, eth0 10.0.0.1, eth1 fd00::1"),
            (Some("eth0"), "eth0 10.0.0.1"),
            (Some("eth*"), "eth0 10.0.0.1, eth1 fd00::1"),
            (Some("10.1.0.0/16"), "ib0 10.1.0.1"),
            (Some("0.0.0.0/0"), "ib0 10.1.0.1, eth0 10.0.0.1"),
            (Some("10.0.0.1, fd00::/8"), "eth0 10.0.0.1, eth1 fd00::1"),
            (Some("fe80::/10"), "eth0 fe80::1"),
            (Some("lo"), "none"),
        ] {
            assert_eq!(offered(choice).unwrap(), expected, "{choice:?}");
        }
    }

    #[test]
    fn only_the_best_interfaces_are_counted_and_each_once() {
        let nic = |interface, speed, running| {
            let address = Address::new([10, 0, 0, 1].into(), 24, interface, 1500, speed);
            Nic { name: String::new(), address, running }
        };
        let fast = [nic(1, 100, true), nic(1, 100, true), nic(2, 100, true)];
        let others = [nic(3, 10, true), nic(4, 100, false)];
        assert_eq!(count_best(&[&fast[..], &others].concat()), 2);
        assert_eq!(count_best(&[]), 1);
    }

    #[test]
    fn a_bad_choice_is_explained() {
        let error = |choice| offered(Some(choice)).unwrap_err().to_string();
        assert!(error("eth9").contains("this host has lo 127.0.0.1, eth0 10.0.0.1"));
        for malformed in ["10.0.0.0/33", "10.0/8", "eth0,", "::/x"] {
            assert!(error(malformed).contains("neither an interface"), "{malformed}");
        }
    }

    proptest! {
        #[test]
        fn any_choice_gives_addresses_or_names_the_setting(choice in "[0-9a-f:./,* é]{0,24}") {
            if let Err(error) = offered(Some(&choice)) {
                prop_assert!(error.to_string().starts_with("GASLINE_IFACE"));
            }
        }
    }
}
