//! The rank's one UDP socket.

use std::io::{self, IoSlice};
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use libc::{IPPROTO_IP, IPPROTO_IPV6, SOL_SOCKET, SOL_UDP};
use nix::errno::Errno;
use nix::sys::socket::{ControlMessage, MsgFlags, SockType, SockaddrStorage, bind, sendmsg};

use crate::directory::Route;
use crate::nic::widen;
use crate::sys;

/// A socket on a free port of `ip`. The unspecified IPv6 address takes IPv4 as well.
pub fn bound(ip: IpAddr, kind: SockType) -> io::Result<OwnedFd> {
    let socket = sys::socket_for(ip, kind)?;
    if ip.is_ipv6() {
        sys::set(&socket, IPPROTO_IPV6, libc::IPV6_V6ONLY, 0)?;
    }
    bind(socket.as_raw_fd(), &SockaddrStorage::from(SocketAddr::new(ip, 0)))?;
    Ok(socket)
}

/// Sends and receives without blocking, in bursts where the kernel can.
pub struct Socket {
    socket: UdpSocket,
    ipv6: bool,
    /// Whether the kernel cuts one send into datagrams (GSO).
    segments: bool,
    /// Why the latest send failed, to explain a peer's silence.
    pub last_error: Option<(SocketAddr, Errno)>,
}

impl Socket {
    /// Opens a socket on `ip`, with kernel buffers as near to `buffer` bytes as is allowed.
    pub fn open(ip: IpAddr, buffer: usize) -> io::Result<Self> {
        let socket = bound(ip, SockType::Datagram)?;
        let sizes =
            [(libc::SO_RCVBUFFORCE, libc::SO_RCVBUF), (libc::SO_SNDBUFFORCE, libc::SO_SNDBUF)];
        for (privileged, capped) in sizes {
            let set = |name| sys::set(&socket, SOL_SOCKET, name, buffer as libc::c_int);
            set(privileged).or_else(|_| set(capped))?;
        }
        // Never fragment, and leave the path's MTU to the protocol, which needs no ICMP.
        sys::set(&socket, IPPROTO_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_PROBE)?;
        if ip.is_ipv6() {
            sys::set(&socket, IPPROTO_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_PROBE)?;
            sys::set(&socket, IPPROTO_IPV6, libc::IPV6_DONTFRAG, 1)?;
        }
        let merges = sys::set(&socket, SOL_UDP, libc::UDP_GRO, 1).is_ok();
        let segments = sys::get(&socket, SOL_UDP, libc::UDP_SEGMENT).is_some();
        tracing::debug!(gro = merges, gso = segments, "opened the udp socket");
        Ok(Self { socket: socket.into(), ipv6: ip.is_ipv6(), segments, last_error: None })
    }

    pub fn port(&self) -> io::Result<u16> {
        Ok(self.socket.local_addr()?.port())
    }

    pub fn fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }

    /// The payload that the receive buffer holds. The kernel keeps as much again for itself.
    pub fn capacity(&self) -> usize {
        sys::get(&self.socket, SOL_SOCKET, libc::SO_RCVBUF).unwrap_or(0) / 2
    }

    /// The length and origin of the next datagram, or of several that the kernel merged.
    pub fn receive(&self, buffer: &mut [u8]) -> io::Result<Option<(usize, SocketAddr)>> {
        use io::ErrorKind::{Interrupted, WouldBlock};
        match self.socket.recv_from(buffer) {
            Ok(received) => Ok(Some(received)),
            Err(error) if matches!(error.kind(), WouldBlock | Interrupted) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// As [`Network::transmit`](crate::proto::Network::transmit). Any failure but a full buffer
    /// counts as loss: routes and filters come and go, and lasting silence is noticed anyway.
    pub fn send(&mut self, route: &Route, parts: &[IoSlice<'_>], segment: Option<usize>) -> bool {
        let mut result = match segment {
            Some(_) if !self.segments => Err(Errno::EIO),
            _ => self.send_once(route, parts, segment),
        };
        if segment.is_some() && matches!(result, Err(Errno::EIO | Errno::EINVAL)) {
            let mut each = parts.chunks(1).map(|part| self.send_once(route, part, None));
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

    fn send_once(
        &self,
        route: &Route,
        parts: &[IoSlice<'_>],
        segment: Option<usize>,
    ) -> nix::Result<()> {
        let to = match route.to {
            SocketAddr::V4(to) if self.ipv6 => SocketAddr::from((widen(route.to.ip()), to.port())),
            to => to,
        };
        if let ([only], None, None) = (parts, segment, route.from) {
            let errno = |error: io::Error| Errno::from_raw(error.raw_os_error().unwrap_or(0));
            return self.socket.send_to(only, to).map(drop).map_err(errno);
        }
        let (v4, v6);
        let pin = match route.from.map(|from| (from.ip(), from.interface)) {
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
        let to = SockaddrStorage::from(to);
        sendmsg(self.fd(), parts, control, MsgFlags::empty(), Some(&to)).map(drop)
    }
}
