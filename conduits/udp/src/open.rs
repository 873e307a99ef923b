//! Reads the settings, opens the sockets and exchanges addresses.
//!
//! That one exchange is all: a pair of ranks shakes hands when it first has something to say.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use gasline_conduit::liveness::Listener;
use gasline_conduit::settings::{peer_timeout_or, variable};
use gasline_conduit::{Conduit, Error, MIN_MESSAGE, Probe, Rank, Result, Setup};

use crate::conduit::Udp;
use crate::directory::{Card, Directory, Local};
use crate::link::Link;
use crate::liveness::Liveness;
use crate::nic::{self, Nic};
use crate::proto::{Endpoint, NEVER};
use crate::socket::Socket;

/// Seconds for which a peer may be cut off.
const DEFAULT_PATIENCE: f64 = 15.0;

/// Sizes in bytes.
struct Limits {
    message: usize,
    /// In flight from one peer.
    window: usize,
    /// Of each of the kernel's buffers.
    socket: usize,
    /// Of each of the protocol's pools.
    pool: usize,
}

const USUAL: Limits =
    Limits { message: usize::MAX, window: 2 << 20, socket: 4 << 20, pool: 8 << 20 };
const SMALL: Limits =
    Limits { message: MIN_MESSAGE, window: 4 << 10, socket: 16 << 10, pool: 8 << 10 };

fn offered(all: &[Nic]) -> Result<Vec<Nic>> {
    nic::offer(all, variable::<String>("GASLINE_IFACE", "interfaces or subnets")?.as_deref())
}

fn loopback(all: &[Nic]) -> Result<&Nic> {
    let find = |ip: IpAddr| all.iter().find(|nic| nic.address.ip() == ip);
    find(Ipv4Addr::LOCALHOST.into()).or_else(|| find(Ipv6Addr::LOCALHOST.into())).ok_or_else(|| {
        Error::Local("the loopback interface is down; run `ip link set lo up`".into())
    })
}

fn cannot_open(cause: std::io::Error) -> Error {
    Error::Local(format!("cannot open the udp conduit's sockets: {cause}"))
}

pub fn probe() -> Result<Probe> {
    let all = nic::list()?;
    let offered = offered(&all)?;
    let socket = Socket::open(loopback(&all)?.address.ip(), USUAL.socket).map_err(cannot_open)?;
    let mut detail =
        if offered.is_empty() { "loopback only".into() } else { nic::describe(&offered) };
    if socket.capacity() < USUAL.window {
        detail += &format!(
            "; socket buffers of {} KiB slow bulk transfers: raise net.core.rmem_max and \
             net.core.wmem_max to {}",
            socket.capacity() >> 10,
            USUAL.socket
        );
    }
    Ok(Probe { detail, accelerated: false, nics: 1, affordable_channels: usize::MAX })
}

pub fn open(setup: Setup<'_>) -> Result<Box<dyn Conduit>> {
    let Setup { rank, hosts, secret, small_buffers, allgather, .. } = setup;
    let limits = if small_buffers { SMALL } else { USUAL };
    let patience = peer_timeout_or(DEFAULT_PATIENCE)?.as_nanos().try_into().unwrap_or(NEVER);
    let all = nic::list()?;
    let mut local = Local {
        loopback: loopback(&all)?.address,
        offered: offered(&all)?.iter().map(|nic| nic.address).collect(),
        own: all.iter().map(|nic| nic.address.ip()).collect(),
    };
    let here = hosts[rank as usize];
    let ip = if hosts.iter().all(|host| *host == here) {
        local.offered.clear();
        local.loopback.ip()
    } else if local.offered.iter().chain([&local.loopback]).all(|address| address.ip().is_ipv4()) {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };

    let socket = Socket::open(ip, limits.socket).map_err(cannot_open)?;
    let listener = Listener::open(ip).map_err(cannot_open)?;
    let card = Card {
        udp_port: socket.port().map_err(cannot_open)?,
        tcp_port: listener.port(),
        window: socket.capacity().min(limits.window) as u32,
    };
    let cards = allgather(&card.encode(&local.offered))?;
    let directory = Directory::new(rank, hosts, &cards, local)?;

    let link = Link { socket, directory, origin: (ip, 0).into(), largest: limits.message };
    let next = (rank as usize + 1) % hosts.len();
    let liveness = Liveness::new(listener, patience, (hosts[next] != here).then_some(next as Rank));
    let endpoint = Endpoint::new(rank, hosts.len(), &secret, limits.pool, link);
    Ok(Box::new(Udp::new(endpoint, liveness, hosts.len() as Rank)))
}
