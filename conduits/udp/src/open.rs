//! Reads the settings, opens the sockets and exchanges addresses.
//!
//! But for a trial of a few routes, a pair of ranks connects when it first has something to say.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use gasline_conduit::liveness::{Listener, Signatures};
use gasline_conduit::settings::{peer_timeout_or, variable};
use gasline_conduit::{
    Channel, Conduit, Error, MAX_PROBES, MIN_MESSAGE, Probe, Rank, Result, Setup, Watchdog,
    reserve_descriptors,
};
use nix::sys::resource::{Resource, getrlimit};

use crate::conduit::Udp;
use crate::connected;
use crate::directory::{Directory, EndpointAddress, Local};
use crate::link::Link;
use crate::lookout::Lookout;
use crate::nic::{self, Nic};
use crate::socket::Socket;
use crate::trial;
use gasline_conduit::reliable::Endpoint;

/// Seconds for which a peer may be cut off.
const DEFAULT_TIMEOUT: f64 = 15.0;
/// A peer gets this long whatever the setting, so that it has had time to answer several pings.
const LEAST_TIMEOUT: Duration = Duration::from_millis(1500);
/// What a channel may open: its socket and listener, connected sockets, and probes.
const DESCRIPTORS: usize = 2 + connected::SLOTS + MAX_PROBES;

/// Sizes in bytes.
struct Limits {
    message: usize,
    /// In flight from one peer.
    window: usize,
    /// Of each of the kernel's buffers.
    socket: usize,
    /// Of the protocol's buffers in each direction.
    pool: usize,
}

const USUAL: Limits =
    Limits { message: usize::MAX, window: 2 << 20, socket: 4 << 20, pool: 16 << 20 };
const SMALL: Limits =
    Limits { message: MIN_MESSAGE, window: 4 << 10, socket: 16 << 10, pool: 16 << 10 };

impl Limits {
    /// The limits for one of `count` channels. Up to four have whole pools, and more share that
    /// much memory, down to a pool that still fills a link.
    fn for_channels(count: usize) -> Self {
        let pool = (4 * USUAL.pool / count).clamp(2 << 20, USUAL.pool);
        Self { pool, window: USUAL.window.min(pool / 2), ..USUAL }
    }
}

fn offered(all: &[Nic]) -> Result<Vec<Nic>> {
    let choice = variable::<String>("GASLINE_IFACE", "interfaces or subnets")?;
    let expected = "a subnet's address, such as 192.168.0.0";
    match (choice, variable("GASNET_WORKERIP", expected)) {
        (Some(choice), _) => nic::offer(all, Some(&choice)),
        (None, Ok(None)) => nic::offer(all, None),
        (None, Ok(Some(subnet))) => nic::offer(&nic::on_subnet(all, subnet)?, None),
        (None, Err(error)) => Err(error),
    }
}

fn loopback(all: &[Nic]) -> Result<&Nic> {
    let find = |ip: IpAddr| all.iter().find(|nic| nic.address.ip() == ip);
    find(Ipv4Addr::LOCALHOST.into()).or_else(|| find(Ipv6Addr::LOCALHOST.into())).ok_or_else(|| {
        Error::Local("the loopback interface is down; run `ip link set lo up`".into())
    })
}

fn cannot_open(cause: std::io::Error) -> Error {
    let remedy = match cause.raw_os_error() {
        Some(libc::EMFILE) => "; raise the hard limit (ulimit -Hn) or lower GASLINE_CHANNELS",
        None if cause.kind() == std::io::ErrorKind::AddrInUse => {
            " (each channel of each rank on a host takes one)"
        }
        _ => "",
    };
    Error::Local(format!("cannot open the udp conduit's sockets: {cause}{remedy}"))
}

/// The rank to ping now and then. One channel is enough to notice a partition, and the others can
/// then sleep while they are unused.
fn successor(rank: Rank, hosts: &[u32], channel: Channel) -> Option<Rank> {
    let next = (rank as usize + 1) % hosts.len();
    (channel.index == 0 && hosts[next] != hosts[rank as usize]).then_some(next as Rank)
}

pub fn probe() -> Result<Probe> {
    let all = nic::list().map_err(cannot_open)?;
    let offered = offered(&all)?;
    let socket =
        Socket::unbound(loopback(&all)?.address.ip(), USUAL.socket).map_err(cannot_open)?;
    let mut detail =
        if offered.is_empty() { "loopback only".into() } else { nic::describe(&offered) };
    if let Some(ports) = gasline_env::ports().map_err(|why| Error::Local(why.to_string()))? {
        detail += &format!("; ports {}-{}", ports.start(), ports.end());
    }
    if socket.capacity() < USUAL.window {
        detail += &format!(
            "; socket buffers of {} KiB slow bulk transfers: raise net.core.rmem_max and \
             net.core.wmem_max to {}",
            socket.capacity() >> 10,
            USUAL.socket
        );
    }
    let descriptors = getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(_, hard)| hard);
    let affordable_channels = (descriptors as usize / DESCRIPTORS).max(1);
    Ok(Probe { detail, accelerated: false, nics: nic::count_best(&offered), affordable_channels })
}

pub fn open(mut setup: Setup<'_>) -> Result<Box<dyn Conduit>> {
    let Setup { rank, hosts, channel, secret, small_buffers, .. } = setup;
    reserve_descriptors(DESCRIPTORS as u64);
    let limits = if small_buffers { SMALL } else { Limits::for_channels(channel.count) };
    let timeout = peer_timeout_or(DEFAULT_TIMEOUT)?.max(LEAST_TIMEOUT);
    let all = nic::list().map_err(cannot_open)?;
    let mut local = Local {
        loopback: loopback(&all)?.address,
        offered: offered(&all)?.iter().map(|nic| nic.address).collect(),
        own: all.iter().map(|nic| nic.address.ip()).collect(),
        channel: channel.index as u32,
    };
    let ip = if !setup.spans_hosts() {
        local.offered.clear();
        local.loopback.ip()
    } else if local.offered.iter().chain([&local.loopback]).all(|address| address.ip().is_ipv4()) {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };

    let socket = Socket::open(ip, limits.socket).map_err(cannot_open)?;
    let signatures = Signatures::new(&setup);
    let listener = Listener::open(ip, signatures.of(rank)).map_err(cannot_open)?;
    let endpoint = EndpointAddress {
        udp_port: socket.port().map_err(cannot_open)?,
        tcp_port: listener.port(),
        window: socket.capacity().min(limits.window) as u32,
    };
    let published = (setup.allgather)(&endpoint.encode(&local.offered))?;
    let directory = Directory::new(rank, hosts, &published, local)?;

    let log = vec![format!("udp: opened port {}, {}", endpoint.udp_port, socket.offloads())];
    let link = Link { socket, directory, origin: (ip, 0).into(), largest: limits.message, log };
    let watchdog = Watchdog::new(hosts.len(), timeout);
    let lookout = Lookout::new(watchdog, listener, signatures, successor(rank, hosts, channel));
    let endpoint = Endpoint::new(rank, hosts.len(), &secret, limits.pool, link);
    let mut udp = Udp::new(endpoint, lookout, hosts.len() as Rank);
    if channel.index == 0 && setup.spans_hosts() {
        trial::run(&mut udp, &mut setup, &published, timeout)?;
    }
    Ok(Box::new(udp))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_channel_0_pings_the_next_host() {
        let ring =
            |index| [0, 1, 2].map(|rank| successor(rank, &[5, 5, 9], Channel { index, count: 2 }));
        assert_eq!([ring(0), ring(1)], [[None, Some(2), Some(0)], [None; 3]]);
    }
}
