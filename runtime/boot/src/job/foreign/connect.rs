//! Connecting each rank to its parent in the [tree](super::tree).
//!
//! A rank that has children puts its address in the launcher's store, and each of them gets it.
//! That and the job's secret are all that passes through the launcher.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixListener, UnixStream};
use std::time::{Duration, Instant};

use gasline_env::{connect_tcp, listen_tcp, own_addresses, reserve_descriptors};
use nix::poll::{PollFd, PollFlags, ppoll};
use serde::{Deserialize, Serialize};

use super::timer::StartTimer;
use super::tree;
use crate::job::store::{Session, Store, fetch, publish};
use crate::launch::report::name_ranks;
use crate::link::{Link, Wire, is_own_user};
use crate::message::VERSION;
use crate::{Result, error, local_host_name, new_secret};

const MAX_ADDRESSES: usize = 16;
/// How long one of the parent's addresses is tried alone, before the next is tried as well.
const HEAD_START: Duration = Duration::from_millis(200);
/// Connections that have yet to show the password. Beyond this the oldest is dropped.
const MAX_UNKNOWN: usize = 256;
/// More than either side says before it has proved itself.
const MAX_INTRODUCTION: usize = 64;

const FIREWALL: &str = "hosts must reach each other by TCP; GASLINE_PORTS chooses the ports";

/// Where a parent listens.
#[derive(Debug, Clone, PartialEq, Default, Serialize, Deserialize)]
pub struct Address {
    pub version: u32,
    pub host: String,
    /// The name of its abstract Unix socket, which only ranks on its host can reach.
    pub socket: [u8; 16],
    /// IPv6 addresses, or IPv4 ones mapped to them.
    pub ips: Vec<[u8; 16]>,
    pub port: u32,
    /// What the parent says first, since another host may have the same address.
    pub greeting: [u8; 16],
    /// What a child replies, with its rank.
    pub password: [u8; 16],
}

/// A rank's connections in the tree.
pub struct Edges {
    pub parent: Option<(u32, Link)>,
    pub children: Vec<(u32, Link)>,
}

/// Collective. Gives the job's secret too, which is rank 0's `secret`.
pub fn connect(
    session: &Session,
    secret: [u8; 16],
    timer: &StartTimer,
) -> Result<(Edges, [u8; 16])> {
    let Session { store, rank, size, .. } = session;
    let children = tree::children(*rank, *size);
    let listener = (!children.is_empty()).then(Listener::open).transpose()?;
    announce(&**store, *rank, listener.as_ref().map(|listener| &listener.address), secret)?;
    store.fence()?;
    let (parent, secret) = look_up(&**store, *rank, secret)?;

    let mut edges = Edges { parent: None, children: Vec::new() };
    if let Some((parent, address)) = parent {
        let whom = format!("rank {parent} on {}", address.host);
        timer.restart(format!("{whom} did not answer"), FIREWALL);
        let link = reach(&address, *rank);
        let link = link.map_err(|cause| error!("cannot reach {whom}: {cause}; {FIREWALL}"))?;
        edges.parent = Some((parent, link));
    }
    if let Some(listener) = listener {
        edges.children = listener.admit(children, timer)?;
    }
    Ok((edges, secret))
}

/// A rank's requests before the fence.
pub fn announce(
    store: &dyn Store,
    rank: u32,
    own: Option<&Address>,
    secret: [u8; 16],
) -> Result<()> {
    if rank == 0 {
        publish(store, 0, "secret", &secret)?;
    }
    own.map_or(Ok(()), |address| publish(store, rank, "address", &address.encode()))
}

/// A rank and where it listens.
type Parent = (u32, Address);

/// A rank's requests after the fence, for its parent's address and the job's secret.
pub fn look_up(
    store: &dyn Store,
    rank: u32,
    own_secret: [u8; 16],
) -> Result<(Option<Parent>, [u8; 16])> {
    let Some(parent) = tree::parent(rank) else { return Ok((None, own_secret)) };
    let address = Address::decode(&fetch(store, parent, "address")?);
    let secret = Wire::decode(&fetch(store, 0, "secret")?);
    match address.filter(|address| address.version == VERSION).zip(secret) {
        Some((address, secret)) => Ok((Some((parent, address)), secret)),
        None => Err(error!("the ranks are of different Gasline versions")),
    }
}

fn socket_name(random: [u8; 16]) -> io::Result<net::SocketAddr> {
    net::SocketAddr::from_abstract_name(format!("gasline-{:032x}", u128::from_le_bytes(random)))
}

fn wait_for_any<'a>(
    sockets: impl Iterator<Item = std::os::fd::BorrowedFd<'a>>,
    limit: Option<Duration>,
) {
    let mut watched: Vec<_> = sockets.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
    let _ = ppoll(&mut watched, limit.map(Into::into), None);
}

/// The first message on a new connection: `None` until it has come, and an error if it will not.
fn introduction<T: Wire>(link: &mut Link) -> io::Result<Option<T>> {
    link.inbox.fill();
    match link.inbox.message()? {
        None if link.inbox.is_closed() => Err(ErrorKind::ConnectionRefused.into()),
        None if link.inbox.unread().len() > MAX_INTRODUCTION => Err(ErrorKind::InvalidData.into()),
        message => Ok(message),
    }
}

/// Connects by the first way that leads to the parent itself.
fn reach(parent: &Address, rank: u32) -> io::Result<Link> {
    let mut links = Vec::new();
    let mut untried = Vec::new();
    // Any user can learn the name and the greeting, and take that name on another host.
    let local = UnixStream::connect_addr(&socket_name(parent.socket)?).ok();
    if let Some(local) = local.filter(is_own_user) {
        links.push(Link::new(OwnedFd::from(local)));
    } else {
        // An address that this host has too, such as a bridge's, leads to this host.
        let own = own_addresses()?;
        let ips = parent.ips.iter().rev().map(|ip| Ipv6Addr::from(*ip).to_canonical());
        let ips = ips.filter(|ip| !own.contains(ip));
        untried.extend(ips.map(|ip| SocketAddr::new(ip, parent.port as u16)));
    }
    let tried: Vec<_> = untried.iter().rev().map(ToString::to_string).collect();
    let mut failure = None;
    let mut next_at = Instant::now();
    while !(links.is_empty() && untried.is_empty()) {
        if let Some(to) = untried.pop_if(|_| links.is_empty() || Instant::now() >= next_at) {
            match connect_tcp(to).and_then(|stream| stream.set_nodelay(true).map(|()| stream)) {
                Ok(stream) => links.push(Link::new(OwnedFd::from(stream))),
                Err(cause) => failure = Some(cause),
            }
            next_at = Instant::now() + HEAD_START;
            continue;
        }
        let limit = (!untried.is_empty()).then_some(HEAD_START);
        wait_for_any(links.iter().map(|link| link.inbox.fd()), limit);
        for mut link in std::mem::take(&mut links) {
            match introduction::<[u8; 16]>(&mut link) {
                Ok(None) => links.push(link),
                Ok(Some(greeting)) if greeting == parent.greeting => {
                    link.outbox.send(&(rank, parent.password));
                    return Ok(link);
                }
                _ => {}
            }
        }
    }
    Err(io::Error::other(match failure {
        _ if tried.is_empty() => "it has ended, or its host has no address of its own".into(),
        Some(cause) => format!("it is not at {} ({cause})", tried.join(" or ")),
        None => format!("it is not at {}", tried.join(" or ")),
    }))
}

/// A parent's sockets, which are open only until its children have come.
struct Listener {
    address: Address,
    local: UnixListener,
    remote: Option<TcpListener>,
}

impl Listener {
    fn open() -> Result<Self> {
        let failed = |cause| error!("cannot listen for other ranks: {cause}");
        let mut ips = own_addresses().map_err(failed)?;
        ips.sort_by_key(IpAddr::is_ipv6);
        ips.truncate(MAX_ADDRESSES);
        let any = ips.last().map(|ip| match ip {
            IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        });
        let remote = any.map(listen_tcp).transpose().map_err(failed)?;
        let bound = remote.as_ref().map(TcpListener::local_addr).transpose().map_err(failed)?;
        let octets = |ip| match ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        };
        let address = Address {
            version: VERSION,
            host: local_host_name(),
            socket: new_secret()?,
            ips: ips.into_iter().map(octets).collect(),
            port: bound.map_or(0, |bound| bound.port().into()),
            greeting: new_secret()?,
            password: new_secret()?,
        };
        let local = socket_name(address.socket).and_then(|name| UnixListener::bind_addr(&name));
        let local = local.and_then(|local| local.set_nonblocking(true).map(|()| local));
        Ok(Self { address, local: local.map_err(failed)?, remote })
    }

    fn accept(&self) -> io::Result<OwnedFd> {
        self.local.accept().map(|(stream, _)| stream.into()).or_else(|cause| {
            let (stream, _) = self.remote.as_ref().ok_or(cause)?.accept()?;
            let _ = stream.set_nodelay(true);
            Ok(stream.into())
        })
    }

    fn admit(self, mut awaited: Vec<u32>, timer: &StartTimer) -> Result<Vec<(u32, Link)>> {
        reserve_descriptors(awaited.len() as u64);
        let mut children = Vec::new();
        let mut unknown = Vec::<Link>::new();
        let mut counted = 0;
        while !awaited.is_empty() {
            if std::mem::replace(&mut counted, awaited.len()) != awaited.len() {
                let late = name_ranks(awaited.iter().copied());
                timer.restart(format!("{late} did not connect to it"), FIREWALL);
            }
            let listeners = self.remote.iter().map(AsFd::as_fd).chain([self.local.as_fd()]);
            wait_for_any(listeners.chain(unknown.iter().map(|link| link.inbox.fd())), None);
            match self.accept().map(Link::new) {
                Ok(mut link) => {
                    link.outbox.send(&self.address.greeting);
                    unknown.drain(..unknown.len().saturating_sub(MAX_UNKNOWN));
                    unknown.push(link);
                }
                Err(cause) if cause.raw_os_error() == Some(libc::EMFILE) => {
                    return Err(error!("cannot admit other ranks: {cause}; raise `ulimit -n`"));
                }
                Err(_) => {}
            }
            for mut link in std::mem::take(&mut unknown) {
                match introduction::<(u32, [u8; 16])>(&mut link) {
                    Ok(None) => unknown.push(link),
                    Ok(Some((rank, password))) if password == self.address.password => {
                        if let Ok(index) = awaited.binary_search(&rank) {
                            children.push((awaited.remove(index), link));
                        }
                    }
                    _ => {}
                }
            }
        }
        Ok(children)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_users_socket_is_not_given_the_password() {
        let address = Address {
            socket: new_secret().unwrap(),
            ips: Vec::new(),
            ..Listener::open().unwrap().address
        };
        let name = socket_name(address.socket).unwrap();
        let greeting = address.greeting;
        let (listening, ready) = std::sync::mpsc::channel();
        let stranger = std::thread::spawn(move || {
            // SAFETY: it takes no pointer. Unlike the C library's call, it changes only this thread.
            let changed = unsafe { libc::syscall(libc::SYS_setresuid, -1, 65534, -1) };
            assert_eq!(changed, 0, "this test needs root");
            let listener = UnixListener::bind_addr(&name).unwrap();
            listening.send(()).unwrap();
            Link::new(OwnedFd::from(listener.accept().unwrap().0)).outbox.send(&greeting);
        });
        ready.recv().unwrap();
        assert!(reach(&address, 5).is_err());
        stranger.join().unwrap();
    }

    #[test]
    fn only_the_right_parent_and_the_right_child_connect() {
        let listener = Listener::open().unwrap();
        let address = listener.address.clone();
        let timer = StartTimer::unset();
        let parent = std::thread::spawn(move || listener.admit(vec![5], &timer).unwrap());

        let name = socket_name(address.socket).unwrap();
        let _silent = UnixStream::connect_addr(&name).unwrap();
        let elsewhere = Address { greeting: [0; 16], ..address.clone() };
        assert!(reach(&elsewhere, 5).is_err());
        let wrong = [(Address { password: [0; 16], ..address.clone() }, 5), (address.clone(), 6)];
        for (address, rank) in wrong {
            let mut link = reach(&address, rank).unwrap();
            wait_for_any([link.inbox.fd()].into_iter(), None);
            assert!(!link.inbox.fill() && link.inbox.is_closed());
        }

        let _child = reach(&address, 5).unwrap();
        assert!(matches!(parent.join().unwrap()[..], [(5, _)]));
    }
}
