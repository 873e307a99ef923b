//! Tells a peer that is stopped or busy from one that is dead or cut off.
//!
//! A conduit keeps a [`Listener`] on a TCP port and, when it polls, sends its [`Signature`] to
//! whatever has connected and closes it. The kernel completes a connection whether or not the process
//! runs, so the fate of a [`TcpProbe`] to a silent peer shows why that peer is silent:
//!
//! | The connection | [`PeerState`] |
//! |---|---|
//! | stays open | `Paused`: its kernel answers, but it does not poll |
//! | brings its signature | `Polling`: it polls, so the conduit's own traffic is late or lost |
//! | is refused, or closed by another program that has the port now | `Ended` |
//! | gets no answer | `CutOff` |
//!
//! A conduit that does not know its peers' IP addresses gets them from a [`Directory`].

use std::io::{self, ErrorKind, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::{Duration, Instant};

use gasline_env::{connect_tcp, listen_tcp, own_addresses};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{setsockopt, sockopt};

use crate::nics::digest;
use crate::{Error, Rank, Result, Setup};

/// The time in which a connection must be made, before a fresh one is tried. The queue of a slow
/// link can hold a packet for seconds, and the kernel asks again after one second and after three.
pub(crate) const TIME_TO_CONNECT: Duration = Duration::from_secs(4);
/// The most addresses that a rank publishes in a [`Directory`].
const MAX_ADDRESSES: usize = 16;

/// The bytes by which a rank's [`Listener`] shows whose it is.
pub type Signature = [u8; 8];

/// Gives every rank's [`Signature`] on one channel of one job.
#[derive(Debug, Clone, Copy)]
pub struct Signatures(u64);

impl Signatures {
    /// Those of the channel that is opening.
    pub fn new(setup: &Setup<'_>) -> Self {
        Self(setup.mark("probes"))
    }

    /// That of `rank`.
    pub fn of(self, rank: Rank) -> Signature {
        digest((self.0, rank)).to_le_bytes()
    }
}

/// The port that peers probe.
pub struct Listener {
    signature: Signature,
    listener: TcpListener,
    port: u16,
    /// Whether a connection is waiting that there was no descriptor for.
    stuck: bool,
}

impl Listener {
    /// Listens on a free port of `ip`. The unspecified IPv6 address takes IPv4 as well.
    pub fn open(ip: IpAddr, signature: Signature) -> io::Result<Self> {
        let listener = listen_tcp(ip)?;
        Ok(Self { port: listener.local_addr()?.port(), listener, signature, stuck: false })
    }

    /// The port that it took.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// The descriptor to wake for, unless waking would not help.
    pub fn fd(&self) -> Option<RawFd> {
        (!self.stuck).then(|| self.listener.as_raw_fd())
    }

    /// Whether any probe awaits an answer. It costs a system call.
    pub fn has_probes(&self) -> bool {
        let mut watched = [PollFd::new(self.listener.as_fd(), PollFlags::POLLIN)];
        poll(&mut watched, PollTimeout::ZERO) != Ok(0)
    }

    /// Shows a bounded number of probes that this rank is polling. It costs a system call, so
    /// call it every 10 ms or so, not in every poll.
    pub fn close_probes(&mut self) {
        // A fruitless `accept` makes and destroys a socket, so look first.
        if !self.has_probes() {
            return;
        }
        // A new connection has room for a few bytes, and one whose caller has left needs none.
        let answer = |mut probe: TcpStream| _ = probe.write(&self.signature);
        let error = self.listener.incoming().take(64).find_map(|probe| probe.map(answer).err());
        self.stuck = error.is_some_and(|error| error.kind() != ErrorKind::WouldBlock);
    }
}

/// Why a peer is silent, from the least informative to the most.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum PeerState {
    /// Its host does not answer, or has not yet.
    CutOff,
    /// Its host answers, and it no longer listens on its port.
    Ended,
    /// It has polled since the last check.
    Polling,
    /// Its process exists but does not poll: it is stopped, or busy.
    Paused,
}

/// A probe: a [`TcpProbe`], or a test's stand-in.
pub trait Check {
    /// What has been learnt since the last check, or since the start. It never blocks.
    fn check(&mut self) -> PeerState;
}

/// Asks a silent peer's kernel about it. It holds a descriptor for each address until dropped.
pub struct TcpProbe {
    connections: Vec<Connection>,
}

impl TcpProbe {
    /// Starts to connect to each of the `addresses` at which the peer's [`Listener`] may be.
    pub fn new(addresses: impl IntoIterator<Item = SocketAddr>, signature: Signature) -> Self {
        let connect = |to| Connection::new(to, signature);
        Self { connections: addresses.into_iter().map(connect).collect() }
    }
}

impl Check for TcpProbe {
    fn check(&mut self) -> PeerState {
        self.connections.iter_mut().map(Connection::check).max().unwrap_or(PeerState::CutOff)
    }
}

/// Connections to one address, one after another.
struct Connection {
    to: SocketAddr,
    /// The connection, or what its failure to start showed.
    stream: std::result::Result<TcpStream, PeerState>,
    began: Instant,
    signature: Signature,
    /// Whether another program has been found at the address. The peer never gets it back.
    is_taken: bool,
}

impl Connection {
    fn new(to: SocketAddr, signature: Signature) -> Self {
        let stream =
            Self::connect(to).map_err(|cause| match cause.raw_os_error().map(Errno::from_raw) {
                Some(Errno::ECONNREFUSED) => PeerState::Ended,
                // A rank that is out of descriptors knows nothing, and gives the benefit of the doubt.
                Some(Errno::EMFILE | Errno::ENFILE | Errno::ENOBUFS | Errno::ENOMEM) => {
                    PeerState::Paused
                }
                _ => PeerState::CutOff,
            });
        Self { to, stream, began: Instant::now(), signature, is_taken: false }
    }

    /// Keep-alives break the connection if the peer is cut off after it was made.
    fn connect(to: SocketAddr) -> io::Result<TcpStream> {
        let socket = connect_tcp(to)?;
        setsockopt(&socket, sockopt::KeepAlive, &true)?;
        setsockopt(&socket, sockopt::TcpKeepIdle, &1)?;
        setsockopt(&socket, sockopt::TcpKeepInterval, &1)?;
        setsockopt(&socket, sockopt::TcpKeepCount, &4)?;
        // It ends with a reset. If libfabric has the port by now, a plain close would leave it
        // polling the dead connection for ever.
        setsockopt(&socket, sockopt::Linger, &nix::libc::linger { l_onoff: 1, l_linger: 0 })?;
        Ok(socket)
    }

    fn check(&mut self) -> PeerState {
        if self.is_taken {
            return PeerState::Ended;
        }
        let mut answer = Signature::default();
        let seen =
            self.stream.as_ref().map(|stream| (stream.peek(&mut answer), stream.peer_addr()));
        let state = match seen {
            Err(state) => *state,
            Ok((Ok(_), _)) if answer == self.signature => PeerState::Polling,
            Ok((Ok(_), _)) => {
                self.is_taken = true;
                return PeerState::Ended;
            }
            Ok((Err(error), connected)) => match error.kind() {
                ErrorKind::ConnectionRefused => PeerState::Ended,
                // The connection is kept, since new ones would fill a stopped rank's backlog.
                ErrorKind::WouldBlock if connected.is_ok() => return PeerState::Paused,
                ErrorKind::WouldBlock if self.began.elapsed() < TIME_TO_CONNECT => {
                    return PeerState::CutOff;
                }
                _ => PeerState::CutOff,
            },
        };
        // Closing first frees the descriptor that the next connection may need.
        self.stream = Err(state);
        *self = Self::new(self.to, self.signature);
        state
    }
}

/// Where the [`Listener`] of every rank may be found.
pub struct Directory {
    /// For each rank, its port and its host's index in `addresses`.
    ranks: Vec<(u16, usize)>,
    addresses: Vec<Vec<IpAddr>>,
    signatures: Signatures,
}

impl Directory {
    /// Collective: opens this rank's listener and exchanges its address with every rank. A job on
    /// one host listens on loopback alone.
    pub fn exchange(setup: &mut Setup<'_>) -> Result<(Self, Listener)> {
        let failed = |cause| Error::Local(format!("cannot open a TCP port for probes: {cause}"));
        let here = setup.hosts[setup.rank as usize];
        let own = own_addresses().map_err(failed)?;
        let ip = if !setup.spans_hosts() {
            Ipv4Addr::LOCALHOST.into()
        } else if own.iter().all(IpAddr::is_ipv4) {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        let signatures = Signatures::new(setup);
        let listener = Listener::open(ip, signatures.of(setup.rank)).map_err(failed)?;
        let mut published = listener.port().to_le_bytes().to_vec();
        published.extend(own.iter().take(MAX_ADDRESSES).flat_map(|ip| match ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        }));
        let all = (setup.allgather)(&published)?;

        let mut directory = Self {
            ranks: Vec::new(),
            addresses: vec![vec![Ipv4Addr::LOCALHOST.into()]],
            signatures,
        };
        let mut indices = std::collections::HashMap::from([(here, 0)]);
        for (host, bytes) in setup.hosts.iter().zip(&all) {
            let (port, rest) = bytes.split_first_chunk().unwrap_or((&[0; 2], &[]));
            let index = *indices.entry(*host).or_insert_with(|| {
                let ips = rest.as_chunks().0.iter().map(|ip| Ipv6Addr::from(*ip).to_canonical());
                // An address that this host has too, such as a bridge's, leads to this host.
                directory.addresses.push(ips.filter(|ip| !own.contains(ip)).collect());
                directory.addresses.len() - 1
            });
            directory.ranks.push((u16::from_le_bytes(*port), index));
        }
        Ok((directory, listener))
    }

    /// Starts to probe `rank`.
    pub fn probe(&self, rank: Rank) -> TcpProbe {
        let (port, host) = self.ranks[rank as usize];
        let addresses = self.addresses[host].iter().map(|ip| SocketAddr::new(*ip, port));
        TcpProbe::new(addresses, self.signatures.of(rank))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Channel;

    /// Checks until the probe reports `wanted`, running `between` before each check.
    fn reaches(probe: &mut TcpProbe, wanted: PeerState, mut between: impl FnMut()) -> bool {
        (0..500).any(|_| {
            between();
            std::thread::sleep(Duration::from_millis(10));
            probe.check() == wanted
        })
    }

    #[test]
    fn a_probe_follows_a_peer_that_pauses_polls_and_ends() {
        let (directory, mut listener) = Directory::exchange(&mut Setup {
            rank: 0,
            hosts: &[7],
            channel: Channel::ONLY,
            secret: [0; 16],
            small_buffers: false,
            allgather: &mut |bytes| Ok(vec![bytes.to_vec()]),
        })
        .unwrap();
        let mut probe = directory.probe(0);
        assert!(reaches(&mut probe, PeerState::Paused, || {}));
        assert!(reaches(&mut probe, PeerState::Polling, || listener.close_probes()));
        assert!(reaches(&mut probe, PeerState::Paused, || {}));
        drop(listener);
        assert!(reaches(&mut probe, PeerState::Ended, || {}));
        assert_eq!(TcpProbe::new([], [1; 8]).check(), PeerState::CutOff);
    }

    #[test]
    fn another_job_or_a_server_at_the_peers_port_shows_that_it_has_ended() {
        let at = |port| TcpProbe::new([(Ipv4Addr::LOCALHOST, port).into()], [1; 8]);
        let mut other_job = Listener::open(Ipv4Addr::LOCALHOST.into(), [2; 8]).unwrap();
        assert!(reaches(&mut at(other_job.port()), PeerState::Ended, || other_job.close_probes()));

        let server = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let mut probe = at(server.local_addr().unwrap().port());
        drop(server.accept().unwrap());
        assert!(reaches(&mut probe, PeerState::Ended, || {}));
        assert_eq!(probe.check(), PeerState::Ended);
    }
}
