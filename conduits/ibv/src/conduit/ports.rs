//! Finds this host's ports and chooses those that the job will use.

use std::fmt;
use std::net::Ipv6Addr;
use std::path::Path;
use std::sync::Arc;

use gasline_conduit::{Error, Result};
use nix::sched::sched_getaffinity;
use nix::unistd::Pid;

use super::MAX_RAILS;
use super::settings::Settings;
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
        forced: Option<u8>,
    ) -> std::result::Result<Self, String> {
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
        Ok(Self { device: device.clone(), number, state, gid_index, gid, gid_type })
    }

    /// Whether it is RoCE rather than InfiniBand.
    pub fn is_ethernet(&self) -> bool {
        is_ethernet(&self.state)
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

    /// Ports of one grade are taken to be rails of one network. More is better.
    fn grade(&self) -> impl Ord + use<> {
        let rate = read(&self.device.path.join(format!("ports/{}/rate", self.number)));
        let gigabits = rate.split([' ', '.']).next().and_then(|rate| rate.parse::<u32>().ok());
        let reach = std::cmp::Reverse(gid_order(self.gid_type, self.gid));
        (self.is_hardware(), !self.is_ethernet(), reach, gigabits)
    }

    /// Whether the device is on the same NUMA node as a CPU that this rank may run on.
    fn is_near(&self) -> bool {
        let local = read(&self.device.path.join("device/local_cpulist"));
        sched_getaffinity(Pid::from_raw(0))
            .is_ok_and(|allowed| cpus(&local).any(|cpu| allowed.is_set(cpu) == Ok(true)))
    }
}

fn read(path: &Path) -> String {
    std::fs::read_to_string(path).unwrap_or_default()
}

/// The members of a list such as `0-3,8`.
fn cpus(list: &str) -> impl Iterator<Item = usize> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    list.trim().split(',').filter_map(range).flatten()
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

/// The ports to use as rails, in an order that like hosts agree on. There is at least one.
pub fn choose(settings: &Settings) -> Result<Vec<Port>> {
    let (mut ports, mut faults) = (Vec::new(), Vec::new());
    for device in Device::open_all()? {
        let Ok(device) = device.map(Arc::new).map_err(|fault| faults.push(fault)) else { continue };
        for number in 1..=device.limits.phys_port_cnt {
            match Port::new(&device, number, settings.gid_index) {
                Ok(port) => ports.push(port),
                Err(fault) => faults.push(fault),
            }
        }
    }
    ports.sort_by_key(Port::to_string);
    match (ports.iter().map(Port::grade).max(), faults.is_empty()) {
        (None, true) => Err(Error::Local(
            "no verbs device found; load the adapter's driver and ib_uverbs, and install its \
             provider (on Debian, ibverbs-providers), or choose another conduit"
                .into(),
        )),
        (None, false) => Err(Error::Local(format!("no usable verbs port: {}", faults.join("; ")))),
        _ if !settings.ports.is_empty() => named(&settings.ports, &ports, &faults),
        (Some(best), _) => {
            ports.retain(|port| port.grade() == best);
            // Names follow the PCI bus, so an even spread keeps some near each socket.
            let step = ports.len().div_ceil(MAX_RAILS);
            Ok(ports.into_iter().step_by(step).collect())
        }
    }
}

fn named(names: &[String], ports: &[Port], faults: &[String]) -> Result<Vec<Port>> {
    if names.len() > MAX_RAILS {
        return Err(Error::Local(format!("GASLINE_IBV_PORTS may name at most {MAX_RAILS} ports")));
    }
    let find = |name: &String| {
        let port = ports.iter().find(|port| port.device.name == *name || port.to_string() == *name);
        port.cloned().ok_or_else(|| {
            let usable: Vec<_> = ports.iter().map(Port::to_string).collect();
            let usable = [format!("the usable ports are {}", usable.join(", "))];
            let known = [&usable, faults].concat().join("; ");
            Error::Local(format!("GASLINE_IBV_PORTS names {name:?}, but {known}"))
        })
    };
    names.iter().map(find).collect()
}

/// The rail for a channel's messages: a near one, with the ranks of a host and their channels
/// taking turns.
pub fn home(ports: &[Port], turn: usize) -> usize {
    take_turns(&ports.iter().map(Port::is_near).collect::<Vec<_>>(), turn)
}

/// The number of rails that [`home`] chooses among.
pub fn homes(ports: &[Port]) -> usize {
    let near = ports.iter().filter(|port| port.is_near()).count();
    if near > 0 { near } else { ports.len() }
}

fn take_turns(near: &[bool], turn: usize) -> usize {
    let any = near.contains(&true);
    let choices: Vec<_> = (0..near.len()).filter(|rail| near[*rail] || !any).collect();
    choices[turn % choices.len()]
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

    #[test]
    fn ranks_take_turns_on_the_near_rails() {
        let homes = |near: &[bool]| [0, 1, 2].map(|turn| take_turns(near, turn));
        assert_eq!(homes(&[false, true, false, true]), [1, 3, 1]);
        assert_eq!(homes(&[false, false]), [0, 1, 0]);
    }

    #[test]
    fn cpu_lists_are_read_as_sysfs_writes_them() {
        assert_eq!(cpus("0-2,8,10-11\n").collect::<Vec<_>>(), [0, 1, 2, 8, 10, 11]);
        assert_eq!(cpus("").count(), 0);
    }
}
