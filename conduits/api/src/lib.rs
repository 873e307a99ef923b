//! The trait that a network implements to carry Gasline.
//!
//! A conduit moves bytes between ranks and knows nothing of shared memory, handlers or teams. It
//! gives each pair of ranks one reliable, ordered stream of messages, and may offer [`Rdma`].
//!
//! The runtime does the rest once for every network: it packs small operations into messages,
//! splits large ones, limits the requests in flight and emulates what [`Rdma`] lacks. It takes
//! every message that [`Conduit::poll`] offers, so a stream never waits on client code. It calls a
//! conduit under a lock, from any thread, and no call but `open` and `close` may block.
//!
//! A refusal, whether `false` or [`Posted::Retry`], concerns one peer: others may still have room.
//! Room can come with no sign from the network, so what was refused is offered again after each
//! poll, whatever that found.
//!
//! The RDMA conduits also share their working parts here: [`transfer`], [`nics`],
//! [`Buffers`], [`Quota`] and [`Watchdog`]. Those that send datagrams share [`reliable`].

mod body;
mod domain;
pub mod liveness;
pub mod memlock;
mod memory;
pub mod nics;
mod pool;
mod queues;
mod quota;
mod rdma;
pub mod reliable;
pub mod settings;
pub mod transfer;
pub mod trial;
mod watchdog;

use std::ops::Range;
use std::os::fd::RawFd;
use std::time::Duration;

pub use body::Body;
pub use domain::{Access, DeviceRange, Domain, LocalKey, Outside, Registered, Terms};
pub use gasline_env::{ports, reserve_descriptors};
pub use memory::{Buffer, Buffers, Registrar, Registration};
pub use pool::Pool;
pub use queues::Queues;
pub use quota::Quota;
pub use rdma::{Atomic, AtomicOp, AtomicType, Posted, Rdma, RegionKey, Remote, Ticket};
pub use watchdog::{MAX_PROBES, TICK, Transit, Watchdog};

/// A process's number in the job.
pub type Rank = u32;

/// The least that [`Conduit::max_message`] may be.
pub const MIN_MESSAGE: usize = 1024;

/// A failure that a conduit cannot recover from. The text names the cause and the remedy.
#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    /// A fault on this rank.
    #[error("{0}")]
    Local(String),
    /// A peer is dead or cut off. The runtime adds the name of its host.
    #[error("rank {rank} is unreachable: {cause}")]
    Peer {
        /// The peer.
        rank: Rank,
        /// What was seen.
        cause: String,
    },
}

/// The result of a conduit call.
pub type Result<T> = std::result::Result<T, Error>;

/// What a conduit needs to know of the job in order to open.
pub struct Setup<'a> {
    /// This rank.
    pub rank: Rank,
    /// For each rank, a number that ranks share if they have one kernel and network namespace.
    pub hosts: &'a [u32],
    /// Which of the rank's channels this conduit will carry.
    pub channel: Channel,
    /// Random bytes known to the ranks of this job alone.
    pub secret: [u8; 16],
    /// Whether to use the least buffering that works, so that tests reach every limit.
    pub small_buffers: bool,
    /// Collective: gives every rank's bytes to every rank, in rank order.
    pub allgather: &'a mut Allgather<'a>,
}

impl Setup<'_> {
    /// A word that this channel has alike on every rank, and that no other job or `purpose` shares.
    /// It may travel in the clear, since it does not give the secret away.
    pub fn mark(&self, purpose: impl std::hash::Hash) -> u64 {
        nics::digest((self.secret, self.channel.index, purpose))
    }

    /// Whether the job has more than one host.
    pub fn spans_hosts(&self) -> bool {
        self.hosts.iter().any(|host| *host != self.hosts[0])
    }

    /// Collective: the least `value` that any rank gives.
    pub fn least(&mut self, value: usize) -> Result<usize> {
        let all = (self.allgather)(&value.to_le_bytes())?;
        let all = all.iter().filter_map(|bytes| bytes[..].try_into().ok());
        Ok(all.map(usize::from_le_bytes).fold(value, usize::min))
    }

    /// Collective: whether every rank says yes.
    pub fn all(&mut self, vote: bool) -> Result<bool> {
        Ok(self.least(vote.into())? == 1)
    }
}

/// A rank opens one conduit for each channel, in order, and each talks to the conduits with the
/// same index on other ranks. They share no lock and write no common memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Channel {
    /// From 0.
    pub index: usize,
    /// The same on every rank.
    pub count: usize,
}

impl Channel {
    /// The channel of a rank that has one.
    pub const ONLY: Self = Self { index: 0, count: 1 };
}

/// See [`Setup::allgather`].
pub type Allgather<'a> = dyn FnMut(&[u8]) -> Result<Vec<Vec<u8>>> + 'a;

/// The entry points of one kind of conduit.
pub struct Driver {
    /// The name given to `--conduit`.
    pub name: &'static str,
    /// Looks at this host, without the other ranks. The error says why the conduit is unusable.
    pub probe: fn() -> Result<Probe>,
    /// Collective. If it fails on any rank, the job ends with that rank's error.
    pub open: fn(Setup<'_>) -> Result<Box<dyn Conduit>>,
}

/// What a usable conduit found on this host.
#[derive(Debug, Clone)]
pub struct Probe {
    /// Interfaces, providers or devices, for `gasline info`.
    pub detail: String,
    /// Whether it would drive an RDMA adapter, and so is a better default than udp.
    pub accelerated: bool,
    /// The number of NICs that it would spread a rank's channels over, at least 1.
    pub nics: usize,
    /// The most channels that a rank should open unless the user asks for more.
    pub affordable_channels: usize,
}

/// Where a channel is among its host's NICs.
#[derive(Debug, Clone, Default)]
pub struct Placement {
    /// The NICs that it uses, if it is tied to any.
    pub nics: Vec<String>,
    /// The channels, from 0, that have NICs of their own, so that a large transfer gains by using
    /// them all. Every rank has the same number.
    pub stripes: usize,
    /// The channel that the rank's first thread should send on.
    pub home: usize,
}

/// Receives what [`Conduit::poll`] finds.
pub trait Sink {
    /// The next message from `source`, at any alignment.
    fn message(&mut self, source: Rank, bytes: &[u8]);
    /// An [`Rdma`] operation is complete, both here and at its target.
    fn completed(&mut self, ticket: Ticket);
    /// The poll served a peer's [`Rdma`] operation in software. More are likely, and they are
    /// served sooner by a thread that stays awake.
    fn served(&mut self) {}
    /// A line for the debug log. An open conduit runs under a lock, where no `tracing` subscriber
    /// may run, so it keeps its lines for the next poll.
    fn log(&mut self, _line: String) {}
}

/// The answer to [`Conduit::prepare_sleep`].
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Sleep {
    /// There is work to do: poll again.
    Busy,
    /// Nothing needs a poll until a descriptor is readable or the time has passed.
    Until {
        /// Descriptors that stay open as long as the conduit does.
        readable: Vec<RawFd>,
        /// The time to the conduit's next timer, if it has one.
        timeout: Option<Duration>,
    },
}

/// An open network.
pub trait Conduit: Send {
    /// The largest message to `peer`: at least [`MIN_MESSAGE`], and the same for as long as the job
    /// runs. It may differ from the largest that `peer` can send back.
    fn max_message(&self, peer: Rank) -> usize;

    /// Copies `head` then `body` as one message to `peer`, or returns false if there is no room
    /// until a later poll. The message may wait for [`flush`](Self::flush). It arrives exactly
    /// once, after every earlier message to `peer`.
    fn try_send(&mut self, peer: Rank, head: &[u8], body: Body<'_>) -> Result<bool>;

    /// As [`try_send`](Self::try_send), but the conduit may go on reading `body` to save a copy.
    ///
    /// # Safety
    /// `body` stays readable until it is [`recall`](Self::recall)ed, or until [`poll`](Self::poll)
    /// offers a message that `peer` sent after receiving this one.
    unsafe fn try_lend(&mut self, peer: Rank, head: &[u8], body: Body<'_>) -> Result<bool> {
        self.try_send(peer, head, body)
    }

    /// As [`try_send`](Self::try_send), but if there is room the conduit may keep `message` to save a
    /// copy, and leave another buffer in its place.
    fn try_give(&mut self, peer: Rank, message: &mut Vec<u8>) -> Result<bool> {
        self.try_send(peer, message, Body::EMPTY)
    }

    /// Stops reading whatever was lent from these addresses. Those messages still arrive.
    fn recall(&mut self, _addresses: Range<usize>) {}

    /// Starts whatever earlier calls left waiting. The runtime calls it after each batch of sends.
    fn flush(&mut self) -> Result<()>;

    /// Runs timers and gives `sink` a bounded batch of what has arrived. Returns whether anything
    /// did, be it only an acknowledgement.
    fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool>;

    /// Whether a poll only reads a queue in memory. If it asks the kernel, most polls pass a quiet
    /// network by.
    fn is_poll_cheap(&self) -> bool {
        false
    }

    /// Arms the conduit's descriptors. Other threads may use the conduit while one sleeps.
    fn prepare_sleep(&mut self) -> Result<Sleep>;

    /// Whether everything that was accepted has arrived, or will without this rank's help.
    fn is_drained(&self) -> bool;

    /// The network's own put, get and atomics, if it has them.
    fn rdma(&mut self) -> Option<&mut dyn Rdma> {
        None
    }

    /// Its NICs.
    fn placement(&self) -> Placement {
        Placement::default()
    }

    /// What the user should be told of how it opened, such as a network that it had to leave out.
    fn warnings(&self) -> Vec<String> {
        Vec::new()
    }

    /// Named counts for `--stats`, such as `retransmits` and `drops`.
    fn counters(&self) -> Vec<(&'static str, u64)>;

    /// What the conduit is waiting for, one line for each peer, for a hang report.
    fn waiting_for(&self) -> Vec<String> {
        Vec::new()
    }

    /// Releases the network in bounded time. No other call follows.
    fn close(&mut self) {}
}
