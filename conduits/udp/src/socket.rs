//! The rank's UDP socket.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use gasline_conduit::Body;
use gasline_conduit::reliable::datagrams;
use gasline_env::with_free_port;
use libc::{IPPROTO_IP, IPPROTO_IPV6, SOL_SOCKET, SOL_UDP};
use nix::errno::Errno;
use nix::sys::socket::{
    ControlMessage, MsgFlags, SockType, SockaddrStorage, bind, connect, getsockname, sendmsg,
};

use crate::connected::ConnectedSockets;
use crate::directory::Route;
use crate::nic::widen;
use crate::sys;

/// Multicast groups that nothing is sent to. See [`connect_to`].
const NOWHERE_V4: Ipv4Addr = Ipv4Addr::new(233, 252, 0, 0);
const NOWHERE_V6: Ipv6Addr = Ipv6Addr::new(0xff0e, 0, 0, 0, 0, 0xdb8, 0, 0);
/// Loopback's broadcast address serves as well, and a job on one host binds to loopback alone.
const NOWHERE_ON_LOOPBACK: Ipv4Addr = Ipv4Addr::new(127, 255, 255, 255);

/// Asks for a kernel buffer as near to `bytes` as this process is allowed.
fn set_buffer(socket: &OwnedFd, [privileged, capped]: [i32; 2], bytes: usize) -> io::Result<()> {
    let set = |name| sys::set(socket, SOL_SOCKET, name, bytes as libc::c_int);
    set(privileged).or_else(|_| set(capped))
}

/// A socket of the family of `ip`, not yet bound. One for IPv6 takes IPv4 as well.
fn sender(ip: IpAddr, buffer: usize) -> io::Result<OwnedFd> {
    let socket = sys::socket_for(ip, SockType::Datagram)?;
    set_buffer(&socket, [libc::SO_SNDBUFFORCE, libc::SO_SNDBUF], buffer)?;
    // Never fragment, and leave the path's MTU to the protocol, which needs no ICMP.
    sys::set(&socket, IPPROTO_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_PROBE)?;
    if ip.is_ipv6() {
        sys::set(&socket, IPPROTO_IPV6, libc::IPV6_V6ONLY, 0)?;
        sys::set(&socket, IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_PROBE)?;
        sys::set(&socket, IPPROTO_IPV6, libc::IPV6_DONTFRAG, 1)?;
    }
    Ok(socket)
}

fn local_address(socket: &OwnedFd) -> io::Result<SocketAddr> {
    Ok(sys::address(&getsockname(socket.as_raw_fd())?).ok_or(Errno::EAFNOSUPPORT)?)
}

fn follow(socket: &OwnedFd, route: &Route) -> io::Result<()> {
    if let Some(from) = route.from {
        sys::set(socket, SOL_SOCKET, libc::SO_BINDTOIFINDEX, from.interface as libc::c_int)?;
    }
    Ok(connect(socket.as_raw_fd(), &SockaddrStorage::from(route.to))?)
}

/// A connected socket that sends by `route` from the same address and port as `main` does, so that
/// a firewall sees one flow.
///
/// Bound to that address, it would take the peer's datagrams away from `main`. Bound to a multicast
/// or broadcast address, it receives none of them, and the kernel gives what it sends the route's
/// source address.
fn connect_to(route: &Route, main: &OwnedFd, buffer: usize) -> io::Result<OwnedFd> {
    let nowhere: IpAddr = match route.to.ip() {
        IpAddr::V4(ip) if ip.is_loopback() => NOWHERE_ON_LOOPBACK.into(),
        IpAddr::V4(_) => NOWHERE_V4.into(),
        IpAddr::V6(_) => NOWHERE_V6.into(),
    };
    if let Some(IpAddr::V4(wanted)) = route.from.map(|from| from.ip()) {
        // Of several addresses that an interface has on one subnet, the kernel takes the first.
        let trial = sys::socket_for(nowhere, SockType::Datagram)?;
        follow(&trial, route)?;
        if local_address(&trial)?.ip() != wanted {
            return Err(Errno::EADDRNOTAVAIL.into());
        }
    }
    let socket = sender(nowhere, buffer)?;
    let port = local_address(main)?.port();
    let share = |socket, on| sys::set(socket, SOL_SOCKET, libc::SO_REUSEPORT, on);
    share(&socket, 1)?;
    share(main, 1)?;
    let bound = bind(socket.as_raw_fd(), &SockaddrStorage::from(SocketAddr::new(nowhere, port)));
    share(main, 0)?;
    bound?;
    follow(&socket, route)?;
    // A kernel that moved it to the source address would deliver to it after all.
    (local_address(&socket)?.ip() == nowhere).then_some(socket).ok_or(Errno::EINVAL.into())
}

/// Sends and receives without blocking, in bursts where the kernel can.
pub struct Socket {
    socket: OwnedFd,
    connected: ConnectedSockets,
    buffer: usize,
    ipv6: bool,
    /// Whether the kernel cuts one send into datagrams (GSO).
    segments: bool,
    /// Whether the kernel merges datagrams that arrive together (GRO).
    merges: bool,
    /// Why the latest send failed, to explain a peer's silence.
    pub last_error: Option<(SocketAddr, Errno)>,
}

impl Socket {
    /// Opens a socket on a free port of `ip`, asking for kernel buffers of `buffer` bytes.
    pub fn open(ip: IpAddr, buffer: usize) -> io::Result<Self> {
        let socket = Self::unbound(ip, buffer)?;
        let address = |port| SockaddrStorage::from(SocketAddr::new(ip, port));
        with_free_port(|port| Ok(bind(socket.fd(), &address(port))?))?;
        Ok(socket)
    }

    /// One that takes no port, and only shows what the kernel allows.
    pub fn unbound(ip: IpAddr, buffer: usize) -> io::Result<Self> {
        let socket = sender(ip, buffer)?;
        set_buffer(&socket, [libc::SO_RCVBUFFORCE, libc::SO_RCVBUF], buffer)?;
        let merges = sys::set(&socket, SOL_UDP, libc::UDP_GRO, 1).is_ok();
        let segments = sys::get(&socket, SOL_UDP, libc::UDP_SEGMENT).is_some();
        let connected = ConnectedSockets::default();
        let ipv6 = ip.is_ipv6();
        Ok(Self { socket, connected, buffer, ipv6, segments, merges, last_error: None })
    }

    /// Which of the kernel's offloads it has, for the log.
    pub fn offloads(&self) -> String {
        format!("gro={} gso={}", self.merges, self.segments)
    }

    /// A count that rises whenever a datagram arrives to find the receive buffer full.
    pub fn overflows(&self) -> u32 {
        sys::drops(&self.socket).unwrap_or(0)
    }

    pub fn port(&self) -> io::Result<u16> {
        Ok(local_address(&self.socket)?.port())
    }

    pub fn fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }

    /// The payload that the receive buffer holds. The kernel keeps as much again for itself.
    pub fn capacity(&self) -> usize {
        sys::get(&self.socket, SOL_SOCKET, libc::SO_RCVBUF).unwrap_or(0) / 2
    }

    /// The length and origin of the next datagram, or of several that the kernel merged.
    pub fn receive(&self, buffer: &mut [u8]) -> nix::Result<Option<(usize, SocketAddr)>> {
        match sys::receive(self.socket.as_fd(), buffer) {
            Err(Errno::EAGAIN | Errno::EINTR) => Ok(None),
            other => other.map(Some),
        }
    }

    /// As [`Network::transmit`](gasline_conduit::reliable::Network::transmit). Any failure but a full buffer
    /// counts as loss: routes and filters come and go, and lasting silence is noticed anyway.
    pub fn send(&mut self, route: &Route, parts: &[Body<'_>], segment: Option<usize>) -> bool {
        let connected =
            self.connected.socket(route, || connect_to(route, &self.socket, self.buffer).ok());
        let send = |parts: &[Body<'_>], segment: Option<usize>| match (connected, parts) {
            (Some(socket), [only]) if segment.is_none() => sys::send(socket, *only),
            (Some(socket), _) => send_parts(socket, None, parts, segment),
            (None, _) => {
                let mut route = *route;
                if self.ipv6 {
                    route.to.set_ip(widen(route.to.ip()).into());
                }
                send_parts(self.socket.as_fd(), Some(&route), parts, segment)
            }
        };
        let mut result = match segment {
            Some(_) if !self.segments => Err(Errno::EIO),
            _ => send(parts, segment),
        };
        if let (Some(size), Err(Errno::EIO | Errno::EINVAL)) = (segment, result) {
            let mut each = datagrams(parts, size).map(|datagram| send(datagram, None));
            result = each.next().unwrap_or(Ok(()));
            if result.is_ok() {
                each.take_while(Result::is_ok).for_each(drop);
                // The datagrams were sound, so it is the device that cannot segment.
                self.segments = false;
            }
        }
        match result {
            Err(Errno::EAGAIN | Errno::EINTR) => return false,
            Err(errno) => self.last_error = Some((route.to, errno)),
            Ok(()) => {}
        }
        true
    }
}

/// One `sendmsg`. A connected socket needs no `route`.
fn send_parts(
    socket: BorrowedFd<'_>,
    route: Option<&Route>,
    parts: &[Body<'_>],
    segment: Option<usize>,
) -> nix::Result<()> {
    let (v4, v6);
    let pin = match route.and_then(|route| route.from).map(|from| (from.ip(), from.interface)) {
        Some((IpAddr::V4(ip), interface)) => {
            let [ipi_spec_dst, ipi_addr] =
                [ip.to_bits().to_be(), 0].map(|s_addr| libc::in_addr { s_addr });
            v4 = libc::in_pktinfo { ipi_ifindex: interface as _, ipi_spec_dst, ipi_addr };
            Some(ControlMessage::Ipv4PacketInfo(&v4))
        }
        // Given a source address, IPv6 would take the interface as a mere hint.
        Some((IpAddr::V6(_), interface)) => {
            let ipi6_addr = libc::in6_addr { s6_addr: [0; 16] };
            v6 = libc::in6_pktinfo { ipi6_addr, ipi6_ifindex: interface };
            Some(ControlMessage::Ipv6PacketInfo(&v6))
        }
        None => None,
    };
    let segment = segment.map(|size| size as u16);
    let cut = segment.as_ref().map(ControlMessage::UdpGsoSegments);
    let control: &[_] = match (pin, cut) {
        (Some(pin), Some(cut)) => &[pin, cut],
        (Some(one), None) | (None, Some(one)) => &[one],
        (None, None) => &[],
    };
    let to = route.map(|route| SockaddrStorage::from(route.to));
    // SAFETY: `sendmsg` only hands the parts to the kernel.
    let parts = unsafe { Body::for_kernel(parts) };
    sendmsg(socket.as_raw_fd(), parts, control, MsgFlags::empty(), to.as_ref()).map(drop)
}
