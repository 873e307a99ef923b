//! The Linux calls that neither `std` nor `nix` wraps.

use std::io;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use gasline_conduit::Body;
use libc::c_int;
use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, SockFlag, SockType, SockaddrStorage, connect, socket};

/// A socket of the family of `ip` that never blocks and that `exec` closes.
pub fn socket_for(ip: IpAddr, kind: SockType) -> io::Result<OwnedFd> {
    let family = if ip.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
    Ok(socket(family, kind, SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC, None)?)
}

/// A socket through which to ask about interfaces.
pub fn any_socket() -> io::Result<OwnedFd> {
    socket_for([0; 4].into(), SockType::Datagram)
}

/// Sets an integer socket option.
pub fn set(socket: &impl AsFd, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
    let fd = socket.as_fd().as_raw_fd();
    let size = size_of::<c_int>() as libc::socklen_t;
    // SAFETY: the kernel reads `size` bytes of `value`, which outlives the call.
    let status = unsafe { libc::setsockopt(fd, level, name, (&raw const value).cast(), size) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Reads an integer socket option.
pub fn get(socket: &impl AsFd, level: c_int, name: c_int) -> Option<usize> {
    let fd = socket.as_fd().as_raw_fd();
    let mut value = 0 as c_int;
    let mut size = size_of::<c_int>() as libc::socklen_t;
    // SAFETY: the kernel writes at most `size` bytes to `value`; both outlive the call.
    let status = unsafe { libc::getsockopt(fd, level, name, (&raw mut value).cast(), &mut size) };
    usize::try_from(value).ok().filter(|_| status == 0)
}

/// How many datagrams the kernel has dropped at this socket, which is mostly for want of room.
pub fn drops(socket: &impl AsFd) -> Option<u32> {
    const SO_MEMINFO: c_int = 55;
    const SK_MEMINFO_DROPS: usize = 8;
    let fd = socket.as_fd().as_raw_fd();
    let mut values = [0u32; SK_MEMINFO_DROPS + 1];
    let start = values.as_mut_ptr().cast();
    let mut size = size_of_val(&values) as libc::socklen_t;
    // SAFETY: the kernel writes at most `size` bytes to `values`; both outlive the call.
    let status = unsafe { libc::getsockopt(fd, libc::SOL_SOCKET, SO_MEMINFO, start, &mut size) };
    (status == 0).then_some(values[SK_MEMINFO_DROPS])
}

/// An Internet address in the standard library's form.
pub fn address(address: &SockaddrStorage) -> Option<SocketAddr> {
    let v4 = address.as_sockaddr_in().map(|address| SocketAddr::V4((*address).into()));
    v4.or_else(|| address.as_sockaddr_in6().map(|address| SocketAddr::V6((*address).into())))
}

// The next two are every round trip's calls. In a process with threads the C library's wrappers
// add two locked instructions to each, to allow for `pthread_cancel`, which must not strike here.

/// `send`, on a connected socket.
pub fn send(socket: BorrowedFd<'_>, bytes: Body<'_>) -> nix::Result<()> {
    let fd = socket.as_raw_fd() as usize;
    let zero = 0usize;
    // SAFETY: the kernel only reads `bytes`, and is given no address.
    let sent = unsafe {
        libc::syscall(libc::SYS_sendto, fd, bytes.as_ptr(), bytes.len(), zero, zero, zero)
    };
    Errno::result(sent).map(drop)
}

/// `recvfrom`, on an Internet socket.
pub fn receive(socket: BorrowedFd<'_>, buffer: &mut [u8]) -> nix::Result<(usize, SocketAddr)> {
    let fd = socket.as_raw_fd() as usize;
    let start = buffer.as_mut_ptr();
    let room = buffer.len();
    // A `sockaddr_in6`, or a `sockaddr_in` at its start.
    let mut from = [0u8; 28];
    let mut size = from.len() as libc::socklen_t;
    // SAFETY: the kernel writes at most `room` bytes to `buffer` and `size` bytes to `from`.
    let len = Errno::result(unsafe {
        libc::syscall(libc::SYS_recvfrom, fd, start, room, 0usize, &raw mut from, &raw mut size)
    })?;
    let [_, _, high, low, a, b, c, d, v6 @ .., s0, s1, s2, s3] = from;
    let port = u16::from_be_bytes([high, low]);
    let scope = u32::from_ne_bytes([s0, s1, s2, s3]);
    let origin = match size as usize == from.len() {
        true => SocketAddrV6::new(v6.into(), port, 0, scope).into(),
        false => ([a, b, c, d], port).into(),
    };
    Ok((len as usize, origin))
}

/// The MTU of the routing table's way to `to`. Nothing is sent.
pub fn route_mtu(to: SocketAddr) -> Option<usize> {
    let socket = socket_for(to.ip(), SockType::Datagram).ok()?;
    connect(socket.as_raw_fd(), &SockaddrStorage::from(to)).ok()?;
    match to {
        SocketAddr::V4(_) => get(&socket, libc::IPPROTO_IP, libc::IP_MTU),
        SocketAddr::V6(_) => get(&socket, libc::IPPROTO_IPV6, libc::IPV6_MTU),
    }
}

fn request(interface: &str) -> libc::ifreq {
    // SAFETY: zero is a valid value for each of the structure's integers and pointers.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    let name = interface.bytes().take(libc::IFNAMSIZ - 1);
    request.ifr_name.iter_mut().zip(name).for_each(|(to, byte)| *to = byte as libc::c_char);
    request
}

/// The MTU of an interface.
pub fn mtu(socket: &OwnedFd, interface: &str) -> Option<u32> {
    let mut request = request(interface);
    // SAFETY: this request takes an `ifreq`, and on success has set `ifru_mtu`.
    unsafe {
        let status = libc::ioctl(socket.as_raw_fd(), libc::SIOCGIFMTU as _, &raw mut request);
        (status == 0).then_some(request.ifr_ifru.ifru_mtu as u32)
    }
}

/// The speed of an interface in megabits a second. Unlike `/sys`, this follows the namespace.
pub fn speed(socket: &OwnedFd, interface: &str) -> Option<u32> {
    const ETHTOOL_GSET: u32 = 1;
    // A `struct ethtool_cmd`, which keeps the halves of the speed at bytes 12 and 28.
    let mut command = [0u32; 11];
    command[0] = ETHTOOL_GSET;
    let mut request = request(interface);
    request.ifr_ifru.ifru_data = command.as_mut_ptr().cast();
    // SAFETY: this request takes an `ifreq` that points to an `ethtool_cmd`, of 44 bytes.
    let status =
        unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) };
    let halves: [u16; 22] = bytemuck::cast(command);
    let speed = u32::from(halves[14]) << 16 | u32::from(halves[6]);
    (status == 0 && speed != u32::MAX).then_some(speed)
}
