//! Everything that is not a direct copy or a ring of a neighbour's.
//!
//! A rank has one or more [`channel`]s, each with its own conduit and lock. On a channel, each peer
//! has one ordered stream of [`wire`] operations. Put, get and atomics are emulated on it wherever
//! the conduit has no RDMA. A neighbour's memory that is not mapped here is reached the same way,
//! with its inbox in place of the conduit.
//!
//! One-sided operations are served as they arrive, and messages are queued for the caller to take
//! after the lock is released. So a stream never waits on a handler, and [`credit`] bounds the queue.

mod arrivals;
mod block;
mod channel;
pub(crate) mod credit;
mod fence;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod keys;
mod leases;
mod limits;
mod link;
mod list;
mod outbox;
mod peer;
mod rdma;
mod registration;
mod remainder;
mod scattered;
mod serve;
mod streams;
mod stripe;
mod submit;
mod wire;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use gasline_conduit::{AtomicOp, AtomicType, Conduit, Placement};
use gasline_pshm::CachePadded;
use gasline_pshm::Neighbourhood;

pub(crate) use self::block::Blocks;
use self::channel::Channel;
pub(crate) use self::channel::Channels;
pub(crate) use self::credit::MAX_COPIED_REPLY;
pub(crate) use self::limits::{Limits, MAX_COPIED, MAX_SHARED};
pub(crate) use self::list::List;
pub(crate) use self::registration::Pinning;
use self::registration::Registrations;
pub(crate) use self::remainder::Rest;
pub(crate) use self::scattered::Scattered;
pub(crate) use self::streams::{RemoteCompletion, Tracking};
pub(crate) use self::submit::AtomicRequest;
use super::Doorbell;
use crate::Rank;
use crate::hot_lock::HotLock;
use crate::memory::{RegionId, Regions, Unmaps};
use crate::platform::Platform;
use crate::topology::Topology;

/// How a target is reached.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Means {
    Messages,
    Rdma,
    /// It may be any memory of its rank's, which must be asked for the key each time.
    RdmaIfLarge,
    /// An end is in device memory, which only the adapter can touch.
    Device,
}

/// A place in a region of another rank, and the way to it.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Target {
    pub rank: Rank,
    pub channel: usize,
    pub region: RegionId,
    /// The offsets of a transfer's runs count from here.
    pub offset: usize,
    pub means: Means,
    /// Whether small pieces travel packed in messages even so.
    pub packed: bool,
    /// Whether it follows a fence, and so may pass nothing that is queued.
    pub is_fenced: bool,
}

impl Target {
    #[inline(always)]
    pub fn new(rank: Rank, region: RegionId, offset: usize, means: Means) -> Self {
        Self { rank, channel: 0, region, offset, means, packed: false, is_fenced: false }
    }
}

/// An open network, as start-up leaves it.
pub(crate) struct Network {
    pub name: &'static str,
    /// One for each channel. Every rank has as many.
    pub conduits: Vec<Box<dyn Conduit>>,
    /// The [`atomic_bit`] of each operation that the adapters are to do.
    pub native_atomics: u128,
    pub limits: Limits,
    pub pinning: Pinning,
}

pub(crate) fn atomic_bit(ty: AtomicType, op: AtomicOp) -> u128 {
    1 << (ty as usize * AtomicOp::ALL.len() + op as usize)
}

/// What every channel reads.
#[derive(Clone, Copy)]
pub(super) struct Context {
    pub topology: &'static Topology,
    pub regions: &'static Regions,
    pub pshm: &'static Neighbourhood,
    pub doorbell: &'static Doorbell,
    pub platform: &'static dyn Platform,
    pub unmaps: &'static Unmaps,
}

pub(crate) struct Net {
    /// The conduit's.
    pub name: &'static str,
    /// Whether any rank is beyond this neighbourhood.
    pub is_open: bool,
    /// Whether the conduit has RDMA, and so registers memory.
    pub has_rdma: bool,
    pub is_rdma_emulated: bool,
    /// Whether a message follows the puts of up to [`MAX_COPIED`] bytes that the conduit has taken.
    pub orders_messages_after_puts: bool,
    pub pinning: Pinning,
    /// The most memory that can be registered at once.
    pub capacity: usize,
    registrations: HotLock<Registrations>,
    /// Whether peers may have left the job.
    is_leaving: AtomicBool,
    /// Whether some rank's attached segment is more than it can register at once.
    pub is_short_of_memory: AtomicBool,
    /// Whether a channel's poll reads memory, and makes no system call.
    pub is_poll_cheap: bool,
    native_atomics: u128,
    /// The bytes of transfers that may be queued for a peer.
    most_queued: usize,
    /// The channels, from 0, that share a large transfer.
    stripes: usize,
    /// The home channel of the first thread.
    first_home: usize,
    channels: Box<[CachePadded<Channel>]>,
    /// A bit for each channel on which the progress thread has left messages for a client to take.
    orphans: CachePadded<AtomicU64>,
    context: Context,
}

impl Net {
    pub(super) fn new(network: Network, context: Context) -> Self {
        let Network { name, mut conduits, native_atomics, limits, pinning } = network;
        let is_poll_cheap = conduits[0].is_poll_cheap();
        let Placement { stripes, home: first_home, .. } = conduits[0].placement();
        let domains = conduits.iter_mut().filter_map(|it| Some(it.rdma()?.domain())).collect();
        let registrations = Registrations::new(domains, pinning, context);
        let rdma = conduits[0].rdma();
        Self {
            name,
            is_open: context.topology.neighbourhood_count > 1,
            has_rdma: rdma.is_some(),
            is_rdma_emulated: rdma.as_ref().is_some_and(|rdma| rdma.is_emulated()),
            orders_messages_after_puts: rdma
                .is_some_and(|it| it.orders_message_after_put(MAX_COPIED)),
            pinning,
            capacity: registrations.registry.capacity(),
            registrations: registrations.into(),
            is_leaving: false.into(),
            is_short_of_memory: false.into(),
            is_poll_cheap,
            native_atomics,
            most_queued: limits.queued,
            stripes,
            first_home,
            channels: conduits
                .into_iter()
                .enumerate()
                .map(|(index, it)| CachePadded::new(Channel::new(it, index, limits, context)))
                .collect(),
            orphans: CachePadded::default(),
            context,
        }
    }

    /// Whether a source that is soon wanted back is best copied, and not waited for.
    #[inline]
    pub fn prefers_copy(&self, target: &Target, len: usize) -> bool {
        len <= MAX_COPIED && (target.means != Means::Rdma || self.is_rdma_emulated)
    }

    /// Whether the conduit has taken all the RDMA that was started for the target's rank on its channel.
    pub fn has_posted(&self, target: &Target) -> bool {
        let link = self.channels[target.channel].lock();
        link.streams.peers[target.rank as usize]
            .as_ref()
            .is_none_or(|it| it.outbox.next_rdma().is_none())
    }

    /// Such atomics all go on channel 0, since two adapters need not be atomic with each other.
    /// Those on a neighbour's words go there too. Messages cannot stand in for them, so there are none
    /// where they could keep forcing one part of a segment out for another.
    pub fn has_native_atomic(&self, ty: AtomicType, op: AtomicOp) -> bool {
        self.native_atomics & atomic_bit(ty, op) != 0 && !self.is_short_of_memory.load(Relaxed)
    }

    /// The counts for `--stats`, summed over the channels: the runtime's, then the conduit's own.
    pub fn counters(&self) -> Vec<(&'static str, u64)> {
        let each = |channel: &CachePadded<Channel>| channel.inspect(|link| link.counters());
        let mut totals = Vec::new();
        let mut used = 0;
        for counters in self.channels.iter().filter_map(each) {
            let is_use =
                |(name, count): &(_, u64)| matches!(*name, "messages" | "rdma_ops") && *count > 0;
            used += u64::from(counters.iter().any(is_use));
            for (name, count) in counters {
                match totals.iter_mut().find(|(other, _)| *other == name) {
                    Some((_, total)) => *total += count,
                    None => totals.push((name, count)),
                }
            }
        }
        let registrations = self.has_rdma.then(|| self.registrations.lock_briefly()).flatten();
        totals.extend(registrations.iter().flat_map(|it| it.registry.counters()));
        totals.extend([("channels", self.channels.len() as u64), ("channels_used", used)]);
        totals
    }

    /// One line for each thing that a peer owes this rank.
    pub fn waiting_for(&self) -> Vec<String> {
        let each = |channel: &CachePadded<Channel>| channel.inspect(|link| link.waiting_for());
        self.channels.iter().filter_map(each).flatten().collect()
    }

    /// Whether all that has been sent has arrived, or will without this rank's help. It does not
    /// wait long for a lock, and a channel that stays locked counts as busy.
    pub fn is_delivered(&self) -> bool {
        let is_delivered = |link: &link::Link| !link.has_unsent() && link.conduit.is_drained();
        self.channels.iter().all(|channel| channel.inspect(is_delivered) == Some(true))
    }

    /// From now on this rank asks its peers for no keys back, since they may have left.
    pub fn begin_leaving(&self) {
        self.is_leaving.store(true, Relaxed);
    }

    /// Releases the conduits, and all that is registered. Nothing can be sent after this.
    pub fn close(&self) {
        let mut registrations = self.registrations.lock();
        self.channels.iter().for_each(|channel| channel.lock().close());
        registrations.registry.clear();
    }

    /// The same, but for channels that a thread is in, and then for the registrations that they may use.
    pub fn try_close(&self) {
        let registrations = self.registrations.try_lock();
        let free = self.channels.iter().filter_map(|it| it.try_lock());
        if free.map(|mut link| link.close()).count() == self.channels.len() {
            registrations.into_iter().for_each(|mut it| it.registry.clear());
        }
    }

    /// Ends the job if a channel has failed. Its lock has been released.
    #[inline]
    fn or_fail<T>(&self, result: gasline_conduit::Result<T>) -> T {
        result.unwrap_or_else(|error| self.fail(error))
    }

    #[cold]
    fn fail(&self, error: gasline_conduit::Error) -> ! {
        self.context.platform.fatal(&match error {
            gasline_conduit::Error::Peer { rank, cause } => {
                let host = self.context.topology.host_name(rank).unwrap_or("an unknown host");
                format!("rank {rank} on {host} is unreachable over {}: {cause}", self.name)
            }
            local => local.to_string(),
        })
    }
}
