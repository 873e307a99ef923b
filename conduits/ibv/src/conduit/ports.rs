//! Finds this host's ports.

use std::fmt;
use std::io;
use std::net::Ipv6Addr;
use std::sync::Arc;

use gasline_conduit::{Error, Rank, Result, nics};

use super::plan::Address;
use super::settings::{Ports, Settings};
use super::site::Site;
use super::verbs::{Device, sys};

/// An active port, and the address that this rank uses on it.
#[derive(Clone)]
pub struct Port {
    /// Its device.
    pub device: Arc<Device>,
    /// Its number on the device.
    pub number: u8,
    /// Its state when it was found.
    pub state: sys::ibv_port_attr,
    /// The place of `gid` in the port's table.
    pub gid_index: u8,
    /// Its global address.
    pub gid: [u8; 16],
    gid_type: sys::ibv_gid_type,
    /// How it marks its packets.
    pub site: Site,
}

impl fmt::Display for Port {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}:{}", self.device.name, self.number)
    }
}

impl Port {
    fn new(
        device: &Arc<Device>,
        number: u8,
        settings: &Settings,
    ) -> std::result::Result<Self, String> {
        let forced = settings.gid_index;
        let name = format!("{}:{number}", device.name);
        let state = device.port(number).map_err(|cause| format!("{name}: {cause}"))?;
        if let Some(fault) = fault(&state) {
            return Err(format!("port {name} {fault}"));
        }
        if device.limits.max_srq == 0 {
            return Err(format!("{name} has no shared receive queue (try the ofi conduit)"));
        }
        let indices = match forced {
            Some(index) => index..=index,
            None if is_ethernet(&state) => 0..=(state.gid_tbl_len - 1).clamp(0, 255) as u8,
            None => 0..=0,
        };
        let table = indices.filter_map(|index| Some((index, device.gid(number, index)?)));
        let best = table.min_by_key(|(_, (kind, gid))| gid_order(*kind, *gid));
        let (gid_index, (gid_type, gid)) = best.ok_or_else(|| match forced {
            Some(index) => format!("{name} has no GID {index} (check GASLINE_IBV_GID_INDEX)"),
            None => format!("{name} has no GID (give its network interface an IP address)"),
        })?;
        let is_roce_v2 = gid_type == sys::IBV_GID_TYPE_ROCE_V2;
        let site = Site::new(device, number, state.pkey_tbl_len, is_roce_v2, settings);
        let site = site.map_err(|fault| format!("{name} {fault}"))?;
        Ok(Self { device: device.clone(), number, state, gid_index, gid, gid_type, site })
    }

    /// Whether it is RoCE rather than InfiniBand.
    pub fn is_ethernet(&self) -> bool {
        is_ethernet(&self.state)
    }

    /// A number for its version of RoCE and of IP, which must be alike at both ends.
    pub fn gid_kind(&self) -> u8 {
        let is_ipv4 = Ipv6Addr::from(self.gid).to_ipv4_mapped().is_some();
        (self.gid_type as u8) << 1 | u8::from(is_ipv4)
    }

    /// Whether there is an adapter behind it. Soft-RoCE names its network interface as a parent.
    pub fn is_hardware(&self) -> bool {
        !self.device.path.join("parent").exists()
    }

    /// What is wrong with the port now, if anything is.
    pub fn fault(&self) -> Option<String> {
        Some(format!("port {self} {}", fault(&self.device.port(self.number).ok()?)?))
    }

    /// The name, the kind of network and the address.
    pub fn describe(&self) -> String {
        let address = Ipv6Addr::from(self.gid).to_canonical();
        let software = if self.is_hardware() { "" } else { "software " };
        match self.gid_type {
            sys::IBV_GID_TYPE_ROCE_V2 => format!("{self} ({software}RoCE v2, {address})"),
            _ if self.is_ethernet() => format!("{self} ({software}RoCE v1, {address})"),
            _ => format!("{self} (InfiniBand, LID {})", self.state.lid),
        }
    }

    /// More is better: hardware, then InfiniBand, then a routable address, then the rate.
    pub fn grade(&self) -> u32 {
        let rate =
            std::fs::read_to_string(self.device.path.join(format!("ports/{}/rate", self.number)));
        let gigabits =
            rate.ok().and_then(|rate| rate.split([' ', '.']).next()?.parse::<u16>().ok());
        let kind = u32::from(self.is_hardware()) << 1 | u32::from(!self.is_ethernet());
        let reach = u32::from(3 - gid_order(self.gid_type, self.gid));
        (kind << 2 | reach) << 16 | u32::from(gigabits.unwrap_or(0))
    }

    /// A name that ports share if they reach each other without a router.
    pub fn network(&self) -> String {
        if self.is_ethernet() {
            return nics::subnet(Ipv6Addr::from(self.gid).to_canonical()).unwrap_or_default();
        }
        // Separate fabrics often keep the default prefix, but their managers may differ.
        format!("{:x?} {} {}", &self.gid[..8], self.state.sm_lid, self.site.partition)
    }

    /// The way from this port, which is `here`, to `there`.
    pub fn path(&self, here: &Address, there: &Address) -> sys::ibv_ah_attr {
        sys::ibv_ah_attr {
            grh: sys::ibv_global_route {
                dgid: sys::ibv_gid { raw: there.gid },
                sgid_index: self.gid_index,
                hop_limit: 64,
                traffic_class: self.site.traffic_class,
                ..Default::default()
            },
            dlid: there.lid,
            sl: self.site.service_level,
            is_global: here.needs_gid(there).into(),
            port_num: self.number,
            ..Default::default()
        }
    }

    /// The error for a verbs call that failed.
    #[cold]
    pub fn failure(&self, action: &str, cause: io::Error) -> Error {
        Error::Local(self.fault().unwrap_or_else(|| format!("cannot {action} on {self}: {cause}")))
    }

    /// The error for a peer that cannot be reached, unless this port is to blame.
    #[cold]
    pub fn unreachable(&self, rank: Rank, seen: &str) -> Error {
        let cause = format!(
            "{seen} on {self}; it has died or is cut off, or the two ports are on different \
             networks (see GASLINE_IBV_PORTS)"
        );
        self.fault().map_or(Error::Peer { rank, cause }, Error::Local)
    }

    fn is_called(&self, name: &str) -> bool {
        self.device.name == name || self.to_string() == name
    }
}

fn is_ethernet(state: &sys::ibv_port_attr) -> bool {
    u32::from(state.link_layer) == sys::IBV_LINK_LAYER_ETHERNET
}

fn fault(state: &sys::ibv_port_attr) -> Option<&'static str> {
    match state.state {
        sys::IBV_PORT_ACTIVE | sys::IBV_PORT_ACTIVE_DEFER => None,
        sys::IBV_PORT_INIT | sys::IBV_PORT_ARMED => Some("is not active (start a subnet manager)"),
        _ => Some("is down (check its cable, and that its network interface is up)"),
    }
}

/// Less is better: routable RoCE v2 first, with IPv4 ahead because sites configure it most.
fn gid_order(kind: sys::ibv_gid_type, gid: [u8; 16]) -> u8 {
    let address = Ipv6Addr::from(gid);
    match address.to_ipv4_mapped() {
        _ if kind != sys::IBV_GID_TYPE_ROCE_V2 => 3,
        Some(address) if !address.is_link_local() => 0,
        None if !address.is_unicast_link_local() => 1,
        _ => 2,
    }
}

/// A host's ports.
pub struct Usable {
    /// Those that the settings allow, in an order that like hosts agree on. There is at least one.
    pub allowed: Vec<Port>,
    /// How many are up, allowed or not.
    pub active: usize,
}

/// Finds them.
pub fn usable(settings: &Settings) -> Result<Usable> {
    let mut ports = Vec::new();
    let mut faults = Vec::new();
    for device in Device::open_all()? {
        let Ok(device) = device.map(Arc::new).map_err(|fault| faults.push(fault)) else { continue };
        for number in 1..=device.limits.phys_port_cnt {
            match Port::new(&device, number, settings) {
                Ok(port) => ports.push(port),
                Err(fault) => faults.push(fault),
            }
        }
    }
    // The length puts device 10 after device 9.
    ports.sort_by_key(|port| (port.device.name.len(), port.to_string()));
    let unknown = |variable: &str, name: &str| {
        let usable: Vec<_> = ports.iter().map(Port::to_string).collect();
        let usable = [format!("the usable ports are {}", usable.join(", "))];
        let known = [&usable[..], &faults].concat().join("; ");
        Error::Local(format!("{variable} names {name:?}, but {known}"))
    };
    let active = ports.len();
    let allowed = match &settings.ports {
        _ if ports.is_empty() && faults.is_empty() => Err(Error::Local(
            "no verbs device found; load the adapter's driver and ib_uverbs, and install its \
             provider (on Debian, ibverbs-providers), or choose another conduit"
                .into(),
        )),
        _ if ports.is_empty() => {
            Err(Error::Local(format!("no usable verbs port: {}", faults.join("; "))))
        }
        Ports::Any => Ok(ports),
        Ports::Listed(names) => {
            let find = |name: &String| ports.iter().find(|port| port.is_called(name)).cloned();
            let each = |name| find(name).ok_or_else(|| unknown("GASLINE_IBV_PORTS", name));
            names.iter().map(each).collect()
        }
        Ports::Among(names) => {
            let is_named = |port: &&Port| names.iter().any(|name| port.is_called(name));
            let named = Some(Vec::from_iter(ports.iter().filter(is_named).cloned()));
            named
                .filter(|it| !it.is_empty())
                .ok_or_else(|| unknown("GASNET_IBV_PORTS", &names.join("+")))
        }
    };
    Ok(Usable { allowed: allowed?, active })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn routable_roce_v2_addresses_come_first() {
        let order = |kind, text: &str| gid_order(kind, text.parse::<Ipv6Addr>().unwrap().octets());
        let v2 = |text| order(sys::IBV_GID_TYPE_ROCE_V2, text);
        assert!(v2("::ffff:192.0.2.1") < v2("2001:db8::1"));
        assert!(v2("2001:db8::1") < v2("fe80::1"));
        assert_eq!(v2("::ffff:169.254.0.1"), v2("fe80::1"));
        assert!(v2("fe80::1") < order(sys::IBV_GID_TYPE_ROCE_V1, "::ffff:192.0.2.1"));
    }
}
