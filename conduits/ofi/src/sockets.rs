//! Looks behind a provider at the kernel's sockets, for what libfabric has no call.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::RawFd;
use std::time::{Duration, Instant};

use libc::{c_int, sock_filter};
use nix::sys::socket::{MsgFlags, SockaddrLike, SockaddrStorage, getpeername, getsockname, recv};

/// The address in an endpoint's name, for a provider over sockets.
pub fn address_in(name: &[u64], len: usize) -> Option<SocketAddr> {
    assert!(len <= size_of_val(name));
    // SAFETY: `name` is aligned and has `len` bytes, which the call checks against the family.
    internet(unsafe { SockaddrStorage::from_raw(name.as_ptr().cast(), Some(len as _)) }?)
}

fn internet(address: SockaddrStorage) -> Option<SocketAddr> {
    let v4 = address.as_sockaddr_in().map(|v4| SocketAddr::from((v4.ip(), v4.port())));
    v4.or_else(|| address.as_sockaddr_in6().map(|v6| SocketAddr::from((v6.ip(), v6.port()))))
}

/// Reads a socket option.
///
/// # Safety
/// Any bytes are a `T`.
unsafe fn option<T>(socket: RawFd, level: c_int, name: c_int) -> Option<T> {
    let mut size = size_of::<T>() as libc::socklen_t;
    // SAFETY: the caller's promise; the kernel writes at most `size` bytes.
    unsafe {
        let mut value: T = std::mem::zeroed();
        let status = libc::getsockopt(socket, level, name, (&raw mut value).cast(), &mut size);
        (status == 0).then_some(value)
    }
}

/// This process's Internet sockets of a type such as `SOCK_STREAM`, each with its own address.
fn sockets(kind: c_int) -> impl Iterator<Item = (RawFd, SocketAddr)> {
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let descriptors = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    // SAFETY: the option is an integer.
    let of_kind =
        move |fd: &RawFd| unsafe { option(*fd, libc::SOL_SOCKET, libc::SO_TYPE) } == Some(kind);
    descriptors.filter(of_kind).filter_map(|fd| Some((fd, internet(getsockname(fd).ok()?)?)))
}

/// How long ago TCP last got data or an acknowledgement between the endpoints that listen at `own`
/// and `theirs`. A connection that this side accepted shows only its host, so any from there counts.
pub fn time_since_segment(own: SocketAddr, theirs: SocketAddr) -> Option<Duration> {
    const ESTABLISHED: u8 = 1;
    let quiet_for = |(socket, local): (RawFd, SocketAddr)| {
        let remote = internet(getpeername(socket).ok()?)?;
        if remote != theirs && (local != own || remote.ip() != theirs.ip()) {
            return None;
        }
        // SAFETY: the structure is integers.
        let info: libc::tcp_info = unsafe { option(socket, libc::IPPROTO_TCP, libc::TCP_INFO) }?;
        let millis = info.tcpi_last_data_recv.min(info.tcpi_last_ack_recv);
        (info.tcpi_state == ESTABLISHED).then(|| Duration::from_millis(millis.into()))
    };
    sockets(libc::SOCK_STREAM).filter_map(quiet_for).min()
}

/// The bytes that this process's TCP connections have delivered, in both directions.
fn tcp_bytes() -> u64 {
    let of_socket = |(socket, _)| {
        // SAFETY: `struct tcp_info` is integers. These two are past the end of glibc's.
        let [.., acknowledged, received]: [u64; 17] =
            unsafe { option(socket, libc::IPPROTO_TCP, libc::TCP_INFO) }?;
        Some(acknowledged + received)
    };
    sockets(libc::SOCK_STREAM).filter_map(of_socket).sum()
}

/// Tells whether this rank's TCP traffic may be filling its link. Connections on a full link can
/// starve one of their number for many seconds, which is no fault of the peer's.
pub struct Meter {
    read_at: Instant,
    bytes: u64,
    busy_since: Option<Instant>,
    busy_until: Instant,
}

impl Meter {
    /// A reading looks at every descriptor, so there is at most one in this time.
    const PERIOD: Duration = Duration::from_millis(500);
    /// The bytes a second from which a link counts as busy.
    const BUSY: f64 = 32_768.0;
    /// TCP's longest wait between two tries.
    const LONGEST_BACKOFF: Duration = Duration::from_secs(120);

    pub fn new(now: Instant) -> Self {
        Self { read_at: now, bytes: 0, busy_since: None, busy_until: now }
    }

    /// Call it only while some rank is silent, since it costs system calls.
    pub fn is_busy(&mut self, now: Instant) -> bool {
        if now >= self.read_at + Self::PERIOD {
            self.record(now, tcp_bytes());
        }
        now < self.busy_until
    }

    fn record(&mut self, now: Instant, bytes: u64) {
        let elapsed = now - std::mem::replace(&mut self.read_at, now);
        let moved = bytes.saturating_sub(std::mem::replace(&mut self.bytes, bytes));
        if now >= self.busy_until {
            self.busy_since = None;
        }
        if moved as f64 >= Self::BUSY * elapsed.as_secs_f64() {
            // A starved connection doubles its wait, so its next try may be as far off as its first.
            let starved = now - *self.busy_since.get_or_insert(now);
            self.busy_until = now + 2 * Self::PERIOD + starved.min(Self::LONGEST_BACKOFF);
        }
    }
}

/// A provider's UDP socket, at which the kernel drops what is not from this job.
///
/// `ofi_rxd` believes the peer number in any datagram. Another job's can crash it, or take the
/// place of a peer's packet, before the conduit sees anything.
pub struct Filter(RawFd);

impl Filter {
    /// Lets the socket at `own` hear only `senders`, none of which has sent anything yet.
    pub fn attach(own: SocketAddr, senders: &[SocketAddr]) -> io::Result<Self> {
        let found = sockets(libc::SOCK_DGRAM).find(|(_, local)| *local == own);
        let (socket, _) = found.ok_or(io::ErrorKind::NotFound)?;
        let mut steps = program(own.ip(), senders);
        let len = steps.len().try_into().map_err(io::Error::other)?;
        let program = libc::sock_fprog { len, filter: steps.as_mut_ptr() };
        let size = size_of_val(&program) as libc::socklen_t;
        // SAFETY: the kernel copies the program, which outlives the call.
        let status = unsafe {
            let program = (&raw const program).cast();
            libc::setsockopt(socket, libc::SOL_SOCKET, libc::SO_ATTACH_FILTER, program, size)
        };
        nix::errno::Errno::result(status)?;
        // Whatever came before the filter is a stranger's.
        while recv(socket, &mut [], MsgFlags::MSG_DONTWAIT).is_ok() {}
        Ok(Self(socket))
    }

    /// The datagrams that were dropped, by the filter or for want of room.
    pub fn drops(&self) -> u64 {
        const SO_MEMINFO: c_int = 55;
        // SAFETY: the option is integers, of which the ninth is `SK_MEMINFO_DROPS`.
        let counts: Option<[u32; 9]> = unsafe { option(self.0, libc::SOL_SOCKET, SO_MEMINFO) };
        counts.map_or(0, |[.., drops]| drops.into())
    }
}

/// A classic BPF program that passes datagrams from `senders`. It compares one word for each, made
/// of the port and the end of the address, since the kernel allows only a few thousand steps.
fn program(own: IpAddr, senders: &[SocketAddr]) -> Vec<sock_filter> {
    use libc::{BPF_ABS, BPF_ALU, BPF_H, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, BPF_X};
    let step = |code: u32, k: u32| sock_filter { code: code as u16, jt: 0, jf: 0, k };
    let end_of_source = libc::SKF_NET_OFF + if own.is_ipv4() { 12 } else { 20 };
    let mut steps = vec![
        step(BPF_LD | BPF_H | BPF_ABS, 0),
        step(BPF_ALU | libc::BPF_LSH | BPF_K, 16),
        step(libc::BPF_MISC | libc::BPF_TAX, 0),
        step(BPF_LD | BPF_W | BPF_ABS, end_of_source as u32),
        step(BPF_ALU | libc::BPF_XOR | BPF_X, 0),
    ];
    // A conditional jump goes at most 255 steps, so each group has its own place to pass.
    for group in senders.chunks(u8::MAX.into()) {
        for (place, sender) in group.iter().enumerate() {
            let end = match sender.ip() {
                IpAddr::V4(ip) => ip.to_bits(),
                IpAddr::V6(ip) => ip.to_bits() as u32,
            };
            let compare =
                step(BPF_JMP | libc::BPF_JEQ | BPF_K, end ^ u32::from(sender.port()) << 16);
            steps.push(sock_filter { jt: (group.len() - place) as u8, ..compare });
        }
        steps.push(step(BPF_JMP | libc::BPF_JA, 1));
        steps.push(step(BPF_RET | BPF_K, u32::MAX));
    }
    steps.push(step(BPF_RET | BPF_K, 0));
    steps
}

#[cfg(test)]
mod tests {
    use std::net::UdpSocket;

    use super::*;

    #[test]
    fn a_link_counts_as_busy_for_as_long_again_as_it_was() {
        let start = Instant::now();
        let at = |step: u64| start + Duration::from_millis(500 * step);
        let mut meter = Meter::new(start);
        meter.record(at(1), 100);
        assert!(meter.busy_until <= at(1));
        (2..=12).for_each(|step| meter.record(at(step), step << 20));
        (13..=30).for_each(|step| meter.record(at(step), 12 << 20));
        assert_eq!(meter.busy_until, at(24));
        meter.record(at(31), 13 << 20);
        assert_eq!(meter.busy_until, at(33));
    }

    #[test]
    fn a_filter_passes_the_first_and_last_of_many_senders_and_nobody_else() {
        let [own, first, last, stranger] =
            [(); 4].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
        let address = |socket: &UdpSocket| socket.local_addr().unwrap();
        let mut senders = vec![address(&first)];
        senders.extend((1..1000).map(|port| SocketAddr::from(([127, 0, 0, 2], port))));
        senders.push(address(&last));
        stranger.send_to(b"early", address(&own)).unwrap();
        let filter = Filter::attach(address(&own), &senders).unwrap();
        own.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
        for sender in [first, last] {
            stranger.send_to(b"late", address(&own)).unwrap();
            sender.send_to(b"ours", address(&own)).unwrap();
            assert_eq!(own.recv_from(&mut [0; 8]).unwrap(), (4, address(&sender)));
        }
        assert_eq!(filter.drops(), 2);
    }
}
