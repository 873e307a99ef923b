//! Sockets whose ports are within `GASLINE_PORTS`.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::ops::RangeInclusive;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixDatagram};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::socket::{
    AddressFamily, Backlog, SockFlag, SockType, SockaddrStorage, bind, connect, listen, setsockopt,
    socket, sockopt,
};

use crate::ports;

/// How long a search waits for the [claims](claim) of others, one of which may have been stopped.
const PATIENCE: Duration = Duration::from_secs(10);

/// Calls `open` with ports of `GASLINE_PORTS` until one is not in use. If that is unset, the port
/// is 0, which leaves the choice to the kernel. It waits only if others are trying every port that is left.
pub fn with_free_port<T>(mut open: impl FnMut(u16) -> io::Result<T>) -> io::Result<T> {
    match ports().map_err(io::Error::other)? {
        Some(range) => search(range, open),
        None => open(0),
    }
}

/// Keeps other searches from `port` until it is dropped. Taking a port has several steps, so two that
/// try at once can both fail, and leave it free. Like the port, the name belongs to the network namespace.
fn claim(port: u16) -> io::Result<UnixDatagram> {
    UnixDatagram::bind_addr(&net::SocketAddr::from_abstract_name(format!("gasline-port-{port}"))?)
}

fn search<T>(
    range: RangeInclusive<u16>,
    mut open: impl FnMut(u16) -> io::Result<T>,
) -> io::Result<T> {
    // The ranks of a host search at once, and would collide at every step from a common start.
    let start = RandomState::new().hash_one(()) as usize % range.len();
    let first = range.start();
    let last = range.end();
    let mut trouble = "are all in use; widen the range";
    let mut untried = Vec::from_iter(range.clone().cycle().skip(start).take(range.len()));
    let deadline = Instant::now() + PATIENCE;
    while !untried.is_empty() {
        for port in std::mem::take(&mut untried) {
            let claim = claim(port);
            let is_contested = claim.as_ref().is_err_and(|it| it.kind() == ErrorKind::AddrInUse);
            if is_contested && Instant::now() < deadline {
                untried.push(port);
                continue;
            }
            match open(port) {
                Err(cause) if cause.kind() == ErrorKind::AddrInUse => {}
                Err(cause) if cause.kind() == ErrorKind::PermissionDenied && port < 1024 => {
                    trouble = "are in use or reserved for root; choose ports from 1024";
                }
                outcome => return outcome,
            }
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    let text = format!("the ports of GASLINE_PORTS={first}-{last} {trouble}");
    Err(io::Error::new(ErrorKind::AddrInUse, text))
}

fn tcp_socket(ip: IpAddr) -> nix::Result<OwnedFd> {
    let family = if ip.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
    socket(family, SockType::Stream, SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC, None)
}

/// Listens on a free port of `ip`, without blocking. The unspecified IPv6 address takes IPv4 too.
pub fn listen_tcp(ip: IpAddr) -> io::Result<TcpListener> {
    with_free_port(|port| {
        let socket = tcp_socket(ip)?;
        if ip.is_ipv6() {
            setsockopt(&socket, sockopt::Ipv6V6Only, &false)?;
        }
        // Connections of an earlier job linger for a minute, and must not use up the range.
        setsockopt(&socket, sockopt::ReuseAddr, &(port != 0))?;
        bind(socket.as_raw_fd(), &SockaddrStorage::from(SocketAddr::new(ip, port)))?;
        listen(&socket, Backlog::MAXALLOWABLE)?;
        // Set this late, it admits `connect_tcp` to the port, and no second listener.
        setsockopt(&socket, sockopt::ReusePort, &(port != 0))?;
        Ok(socket.into())
    })
}

/// Starts a connection, without blocking. It may leave from a port on which [`listen_tcp`] listens,
/// so a range needs no ports to spare.
pub fn connect_tcp(to: SocketAddr) -> io::Result<TcpStream> {
    let any: IpAddr =
        if to.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    with_free_port(|port| {
        let socket = tcp_socket(any)?;
        if port == to.port() && to.ip().is_loopback() {
            // The socket would connect to itself.
            return Err(ErrorKind::AddrInUse.into());
        }
        if port != 0 {
            setsockopt(&socket, sockopt::ReuseAddr, &true)?;
            setsockopt(&socket, sockopt::ReusePort, &true)?;
            bind(socket.as_raw_fd(), &SockaddrStorage::from(SocketAddr::new(any, port)))?;
        }
        match connect(socket.as_raw_fd(), &SockaddrStorage::from(to)) {
            Ok(()) | Err(Errno::EINPROGRESS) => Ok(socket.into()),
            // This port has a connection to `to` already.
            Err(Errno::EADDRNOTAVAIL) if port != 0 => Err(ErrorKind::AddrInUse.into()),
            Err(errno) => Err(errno.into()),
        }
    })
}

/// Starts a connection from any port of `own`, as a provider of libfabric would, without blocking.
pub fn connect_tcp_from(own: IpAddr, to: SocketAddr) -> io::Result<TcpStream> {
    let socket = tcp_socket(own)?;
    bind(socket.as_raw_fd(), &SockaddrStorage::from(SocketAddr::new(own, 0)))?;
    match connect(socket.as_raw_fd(), &SockaddrStorage::from(to)) {
        Ok(()) | Err(Errno::EINPROGRESS) => Ok(socket.into()),
        Err(errno) => Err(errno.into()),
    }
}

/// The addresses by which other hosts may reach this one.
pub fn own_addresses() -> io::Result<Vec<IpAddr>> {
    let is_up = nix::net::if_::InterfaceFlags::IFF_UP;
    let up = nix::ifaddrs::getifaddrs()?.filter(|nic| nic.flags.contains(is_up));
    let ips = up.filter_map(|nic| {
        let address = nic.address?;
        let v6 = address.as_sockaddr_in6().map(|v6| v6.ip());
        let v6 = v6.filter(|ip| !ip.is_unicast_link_local()).map(IpAddr::V6);
        v6.or(address.as_sockaddr_in().map(|v4| v4.ip().into()))
    });
    Ok(ips.filter(|ip| !ip.is_loopback()).collect())
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicBool;
    use std::sync::atomic::Ordering::SeqCst;

    use super::*;

    #[test]
    fn a_search_finds_the_one_free_port_wherever_it_is() {
        for free in 65530..=65535 {
            let open = |port| (port == free).then_some(port).ok_or(ErrorKind::AddrInUse.into());
            assert_eq!(search(65530..=65535, open).unwrap(), free);
        }
    }

    #[test]
    fn a_port_that_another_search_is_trying_is_tried_afterwards() {
        let is_being_tried = AtomicBool::new(false);
        let second = || search(65520..=65520, |_| Ok(is_being_tried.load(SeqCst)));
        std::thread::scope(|scope| {
            let mut other = None;
            let first = search(65520..=65520, |_| {
                is_being_tried.store(true, SeqCst);
                other = Some(scope.spawn(second));
                std::thread::sleep(Duration::from_millis(200));
                is_being_tried.store(false, SeqCst);
                Err::<(), _>(ErrorKind::AddrInUse.into())
            });
            assert!(first.is_err());
            assert!(!other.unwrap().join().unwrap().unwrap());
        });
    }

    #[test]
    fn a_search_that_fails_says_why() {
        let failure = |range, kind: ErrorKind| {
            search(range, |_| Err::<(), _>(kind.into())).unwrap_err().to_string()
        };
        assert!(failure(7000..=7001, ErrorKind::AddrInUse).contains("=7000-7001 are all in use"));
        assert!(failure(80..=90, ErrorKind::PermissionDenied).contains("reserved for root"));
        assert_eq!(failure(7000..=7001, ErrorKind::OutOfMemory), "out of memory");
    }
}
