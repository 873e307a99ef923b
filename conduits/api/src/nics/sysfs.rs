//! What Linux says of a host's adapters and interfaces.

use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use nix::libc;
use nix::sched::{CpuSet, sched_getaffinity};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, SockaddrStorage, socket};
use nix::unistd::Pid;

/// The distance of a device whose place is unknown. Linux's own distances are smaller.
const UNKNOWN: u32 = 256;

/// A sysfs tree, as a rank on some CPUs sees it.
pub struct Sysfs {
    pub(super) root: PathBuf,
    pub(super) cpus: Vec<usize>,
}

fn read(path: PathBuf) -> String {
    std::fs::read_to_string(path).unwrap_or_default().trim().to_owned()
}

fn entries(directory: PathBuf) -> impl Iterator<Item = PathBuf> {
    std::fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

impl Sysfs {
    /// This host's, for the CPUs that this thread may run on.
    pub fn here() -> Self {
        let allowed = sched_getaffinity(Pid::from_raw(0)).unwrap_or_default();
        let cpus = (0..CpuSet::count()).filter(|cpu| allowed.is_set(*cpu) == Ok(true)).collect();
        Self { root: "/sys".into(), cpus }
    }

    /// The directories of the RDMA adapters. Soft-RoCE and soft-iWARP are left out: they have no
    /// bus device, or else name the interface under them.
    fn adapters(&self) -> impl Iterator<Item = PathBuf> {
        let all = ["class/infiniband", "class/cxi"].map(|class| entries(self.root.join(class)));
        all.into_iter()
            .flatten()
            .filter(|it| it.join("device").exists() && !it.join("parent").exists())
    }

    /// The kernel driver of each RDMA adapter, or the empty string where that is unknown.
    pub fn drivers(&self) -> Vec<String> {
        let driver = |adapter: PathBuf| {
            if adapter.starts_with(self.root.join("class/cxi")) {
                // Its driver has had several names.
                return "cxi".to_owned();
            }
            let link = adapter.join("device/driver").read_link().unwrap_or_default();
            link.file_name().unwrap_or_default().to_string_lossy().into_owned()
        };
        self.adapters().map(driver).collect()
    }

    /// The hardware contexts that Omni-Path adapters have free, if any says.
    pub fn free_contexts(&self) -> Option<usize> {
        let each = self.adapters().filter_map(|it| read(it.join("nfreectxts")).parse().ok());
        each.reduce(|sum: usize, free| sum + free)
    }

    /// The directory of a PCI function, such as `0000:41:00.0`.
    pub fn pci(&self, address: &str) -> PathBuf {
        self.root.join("bus/pci/devices").join(address)
    }

    /// The directory of the bus device behind an adapter or interface.
    pub fn named(&self, name: &str) -> PathBuf {
        let directory = |class| self.root.join("class").join(class).join(name).join("device");
        ["cxi", "infiniband"]
            .map(directory)
            .into_iter()
            .find(|it| it.exists())
            .unwrap_or(directory("net"))
    }

    /// 0 if the PCI bus of `device` is attached to one of the rank's CPUs, and otherwise the NUMA
    /// distance from the nearest of them.
    pub fn distance(&self, device: &Path) -> u32 {
        if self.has_cpu_in(&read(device.join("local_cpulist"))) {
            return 0;
        }
        let number = |node: &Path| node.file_name()?.to_str()?.strip_prefix("node")?.parse().ok();
        let nodes = entries(self.root.join("devices/system/node"));
        let mut nodes: Vec<(u32, _)> = nodes.filter_map(|it| Some((number(&it)?, it))).collect();
        nodes.sort();
        // A node lists its distances in the order of the nodes, whose numbers may have gaps.
        let own = read(device.join("numa_node"));
        let Some(column) = nodes.iter().position(|(node, _)| own == node.to_string()) else {
            return UNKNOWN;
        };
        let mine = nodes.iter().filter(|(_, node)| self.has_cpu_in(&read(node.join("cpulist"))));
        let distance =
            |node: &Path| read(node.join("distance")).split(' ').nth(column)?.parse().ok();
        mine.filter_map(|(_, node)| distance(node)).min().unwrap_or(UNKNOWN)
    }

    /// Whether a list such as `0-3,8` has one of the rank's CPUs.
    fn has_cpu_in(&self, list: &str) -> bool {
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            Some(first.parse().ok()?..=last.parse().ok()?)
        };
        list.split(',')
            .filter_map(range)
            .any(|range| self.cpus.iter().any(|cpu| range.contains(cpu)))
    }
}

/// The speed of an interface. The kernel is asked, since sysfs may be another namespace's.
pub fn megabits(interface: &str) -> Option<u32> {
    const ETHTOOL_GSET: u32 = 1;
    let socket =
        socket(AddressFamily::Unix, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None).ok()?;
    // A `struct ethtool_cmd`, which has the halves of the speed at bytes 12 and 28.
    let mut command = [0u32; 11];
    command[0] = ETHTOOL_GSET;
    let mut ifr_name = [0; libc::IFNAMSIZ];
    ifr_name.iter_mut().zip(interface.bytes()).for_each(|(to, byte)| *to = byte as _);
    let ifr_ifru = libc::__c_anonymous_ifr_ifru { ifru_data: command.as_mut_ptr().cast() };
    let mut request = libc::ifreq { ifr_name, ifr_ifru };
    // SAFETY: the request points to a command of the size that the kernel fills.
    let status = unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &mut request) };
    let halves: [u16; 22] = bytemuck::cast(command);
    Some(u32::from(halves[14]) << 16 | u32::from(halves[6]))
        .filter(|it| status == 0 && *it != u32::MAX)
}

/// The subnet of one of this host's addresses, as in `10.1.0.0/16`.
pub fn subnet(ip: IpAddr) -> Option<String> {
    let ip_of = |address: Option<SockaddrStorage>| {
        let v4 = address?.as_sockaddr_in().map(|v4| IpAddr::V4(v4.ip()));
        v4.or(address?.as_sockaddr_in6().map(|v6| v6.ip().into()))
    };
    let interface = nix::ifaddrs::getifaddrs().ok()?.find(|it| ip_of(it.address) == Some(ip))?;
    match (ip, ip_of(interface.netmask)?) {
        (IpAddr::V4(ip), IpAddr::V4(mask)) => {
            Some(format!("{}/{}", ip & mask, mask.to_bits().count_ones()))
        }
        (IpAddr::V6(ip), IpAddr::V6(mask)) => {
            Some(format!("{}/{}", ip & mask, mask.to_bits().count_ones()))
        }
        _ => None,
    }
}
