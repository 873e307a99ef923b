//! Leaves out the networks that do not work, for a provider over the kernel's sockets.
//!
//! The trial uses plain sockets of the provider's kind, since a provider that cannot connect may
//! block for a minute, or try for ever and say nothing.

use std::io::{self, ErrorKind, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use gasline_conduit::nics::{Nic, Survey};
use gasline_conduit::trial::{self, Failure};
use gasline_conduit::{Error, Rank, Result, Setup, reserve_descriptors, settings};
use gasline_env::{connect_tcp_from, listen_tcp, own_addresses, with_free_port};

use crate::rules::Carrier;

/// How long a network has to show that it works: long enough for TCP to ask twice.
const BRIEFLY: Duration = Duration::from_secs(2);
/// The same, once all have failed that, unless the peer timeout is less.
const AT_LENGTH: Duration = Duration::from_secs(10);
/// More than a jumbo frame, so that a link that loses full packets fails too.
const PAYLOAD: [u8; 12_000] = [0; _];

/// One of this rank's ways onto a network.
pub struct Candidate {
    pub nic: Nic,
    pub ip: IpAddr,
    /// What a person calls it.
    pub name: String,
}

/// What the trials showed.
#[derive(Default)]
pub struct Verdict {
    /// This rank's addresses that are not to be used.
    pub left_out: Vec<IpAddr>,
    /// Why, for the user.
    pub warnings: Vec<String>,
}

/// Collective: tries the networks that would be chosen, and the next best in place of any that fail.
pub fn judge(setup: &mut Setup<'_>, carrier: Carrier, all: &[Candidate]) -> Result<Verdict> {
    let mut first_failure = None;
    for patience in [BRIEFLY, AT_LENGTH.min(settings::peer_timeout()?)] {
        let mut verdict = Verdict::default();
        loop {
            let left = Vec::from_iter(all.iter().filter(|it| !verdict.left_out.contains(&it.ip)));
            let survey = Survey::take(setup, &Vec::from_iter(left.iter().map(|it| it.nic)), false)?;
            let chosen = Vec::from_iter(survey.rails().into_iter().map(|place| left[place]));
            let failed = attempt(setup, carrier, &chosen, patience)?;
            if failed.is_empty() {
                return Ok(verdict);
            }
            // A rank keeps its last address, which the others may reach by another of theirs.
            let spare = left.len() - 1;
            for (place, Broken { candidate, rank, cause }) in failed.into_iter().enumerate() {
                let Candidate { name, ip, .. } = candidate;
                verdict.warnings.push(format!("ofi does not use {name}: {cause}"));
                verdict.left_out.extend((place < spare).then_some(*ip));
                let cause = format!("on {name}, {cause}; or name another network in GASLINE_IFACE");
                first_failure.get_or_insert(Error::Peer { rank, cause });
            }
            if setup.all(spare == 0)? {
                break;
            }
        }
    }
    Err(first_failure.expect("only a failure ends the search"))
}

/// A network on which `rank` was not reached.
struct Broken<'a> {
    candidate: &'a Candidate,
    rank: Rank,
    cause: String,
}

/// Collective: tries some networks together. Each rank's `chosen` are in the same order.
fn attempt<'a>(
    setup: &mut Setup<'_>,
    carrier: Carrier,
    chosen: &[&'a Candidate],
    patience: Duration,
) -> Result<Vec<Broken<'a>>> {
    let partners = trial::partners(setup.rank, setup.hosts);
    reserve_descriptors((chosen.len() * (partners.len() + 1)) as u64);
    let mut trials = Vec::new();
    for (network, candidate) in (0..).zip(chosen) {
        trials.push(Trial::open(setup, carrier, candidate.ip, network, &partners)?);
    }
    let failures = trial::run(setup, patience, |length| {
        let start = Instant::now();
        trials.iter_mut().for_each(Trial::send);
        loop {
            let failures = Vec::from_iter(trials.iter_mut().flat_map(Trial::look));
            if failures.is_empty() || start.elapsed() >= length {
                return Ok(failures);
            }
            std::thread::sleep(start.elapsed() / 4);
        }
    })?;
    let broken = |(trial, candidate): (&Trial, &&'a Candidate)| {
        let failure = failures.iter().find(|failure| failure.network == trial.network)?;
        let end = |rank: Rank| format!("rank {rank} at {}", trial.addresses[rank as usize].ip());
        let why = failure.explain(&failures);
        let cause = format!("{} cannot reach {} ({why})", end(failure.from), end(failure.to));
        Some(Broken { candidate, rank: failure.to, cause })
    };
    Ok(trials.iter().zip(chosen).filter_map(broken).collect())
}

enum Socket {
    /// It accepts nothing, since the kernel takes the payload by itself.
    Tcp(TcpListener),
    Udp(UdpSocket),
}

/// A partner with which the network has not yet been seen to work.
struct Pending {
    rank: Rank,
    stream: Option<TcpStream>,
    /// The bytes of the payload that the stream has taken.
    written: usize,
    errno: i32,
}

/// The trial of one network. Over TCP the sender sees that it works, and over UDP the receiver.
struct Trial {
    rank: Rank,
    network: u32,
    socket: Socket,
    /// Every rank's socket.
    addresses: Vec<SocketAddr>,
    /// The partners to send to. An address that this host has too leads to no other host.
    targets: Vec<Rank>,
    pending: Vec<Pending>,
    mark: u64,
}

impl Trial {
    /// Collective.
    fn open(
        setup: &mut Setup<'_>,
        carrier: Carrier,
        ip: IpAddr,
        network: u32,
        partners: &[Rank],
    ) -> Result<Self> {
        let failed = |cause| Error::Local(format!("cannot open a socket on {ip}: {cause}"));
        let socket = Socket::open(carrier, ip).map_err(failed)?;
        let published =
            (setup.allgather)(socket.address().map_err(failed)?.to_string().as_bytes())?;
        let parse = |text: &Vec<u8>| str::from_utf8(text).ok()?.parse().ok();
        let addresses: Vec<SocketAddr> = (published.iter().map(parse).collect::<Option<_>>())
            .ok_or_else(|| Error::Local("the ranks run different versions of Gasline".into()))?;
        let own = own_addresses().map_err(failed)?;
        let is_elsewhere = |rank: &Rank| !own.contains(&addresses[*rank as usize].ip());
        let pending = |rank: &Rank| Pending { rank: *rank, stream: None, written: 0, errno: 0 };
        Ok(Self {
            rank: setup.rank,
            network,
            socket,
            targets: partners.iter().copied().filter(is_elsewhere).collect(),
            pending: partners.iter().map(pending).collect(),
            addresses,
            mark: setup.mark("trial"),
        })
    }

    /// Begins a round.
    fn send(&mut self) {
        if let Socket::Udp(socket) = &self.socket {
            for target in &self.targets {
                // A failure shows as a datagram that never arrives.
                let _ = socket.send_to(&self.mark.to_le_bytes(), self.addresses[*target as usize]);
            }
            return;
        }
        let own = self.addresses[self.rank as usize].ip();
        let is_due = |it: &&mut Pending| it.stream.is_none() && self.targets.contains(&it.rank);
        for pending in self.pending.iter_mut().filter(is_due) {
            match connect_tcp_from(own, self.addresses[pending.rank as usize]) {
                Ok(stream) => pending.stream = Some(stream),
                Err(cause) => pending.fail(&cause),
            }
        }
    }

    /// What has not worked yet.
    fn look(&mut self) -> Vec<Failure> {
        match &self.socket {
            Socket::Tcp(_) => self.pending.retain_mut(|pending| !pending.is_delivered()),
            Socket::Udp(socket) => {
                let mut word = [0; 8];
                // The source must be the one that was published, which NAT would change.
                while let Ok((_, source)) = socket.recv_from(&mut word) {
                    let is_ours = u64::from_le_bytes(word) == self.mark;
                    self.pending
                        .retain(|it| !is_ours || self.addresses[it.rank as usize] != source);
                }
            }
        }
        let failure = |&Pending { rank, errno, .. }: &Pending| match self.socket {
            Socket::Tcp(_) => Failure { from: self.rank, to: rank, network: self.network, errno },
            Socket::Udp(_) => Failure { from: rank, to: self.rank, network: self.network, errno },
        };
        self.pending.iter().map(failure).collect()
    }
}

impl Socket {
    fn open(carrier: Carrier, ip: IpAddr) -> io::Result<Self> {
        if carrier != Carrier::Udp {
            return listen_tcp(ip).map(Self::Tcp);
        }
        let socket = with_free_port(|port| UdpSocket::bind((ip, port)))?;
        socket.set_nonblocking(true)?;
        Ok(Self::Udp(socket))
    }

    fn address(&self) -> io::Result<SocketAddr> {
        match self {
            Self::Tcp(listener) => listener.local_addr(),
            Self::Udp(socket) => socket.local_addr(),
        }
    }
}

impl Pending {
    /// The next round connects again.
    fn fail(&mut self, cause: &io::Error) {
        self.errno = cause.raw_os_error().unwrap_or(0);
        self.stream = None;
        self.written = 0;
    }

    /// Goes on with the connection, and says whether the partner's kernel has the whole payload.
    fn is_delivered(&mut self) -> bool {
        let Some(stream) = &mut self.stream else { return false };
        match stream.write(&PAYLOAD[self.written..]) {
            Ok(count) => self.written += count,
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => {}
            Err(cause) => {
                self.fail(&cause);
                return false;
            }
        }
        let mut unacknowledged: libc::c_int = 1;
        // SAFETY: the request, which for a socket is `SIOCOUTQ`, stores one integer.
        unsafe { libc::ioctl(stream.as_raw_fd(), libc::TIOCOUTQ, &raw mut unacknowledged) };
        self.written == PAYLOAD.len() && unacknowledged == 0
    }
}
