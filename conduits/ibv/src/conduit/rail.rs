//! One port, and the queues that all of its connections share.

use std::io;
use std::sync::Arc;

use gasline_conduit::{Error, Quota, Rank, Result, memlock};

use super::batch::MAX_INLINE;
use super::memory::RailPool;
use super::plan::{Address, Sizes};
use super::ports::Port;
use super::verbs::{Adapter, QueuePair, SharedQueue, sys};

/// What a completion is for. It travels as the work request's 64-bit identifier.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Tag {
    /// A connection's work request, and so all before it.
    Work { peer: Rank, sequence: u32 },
    /// A message came into this buffer of the shared queue.
    Message(u32),
    /// A handshake came into this buffer of the listener.
    DatagramIn(u32),
    /// A handshake left this buffer of the listener.
    DatagramOut(u32),
}

impl Tag {
    /// Packs it.
    #[inline]
    pub fn id(self) -> u64 {
        let (high, low) = match self {
            Self::Work { peer, sequence } => (peer + 3, sequence),
            Self::Message(index) => (0, index),
            Self::DatagramIn(index) => (1, index),
            Self::DatagramOut(index) => (2, index),
        };
        u64::from(high) << 32 | u64::from(low)
    }

    /// Unpacks it.
    #[inline]
    pub fn from_id(id: u64) -> Self {
        match ((id >> 32) as u32, id as u32) {
            (0, index) => Self::Message(index),
            (1, index) => Self::DatagramIn(index),
            (2, index) => Self::DatagramOut(index),
            (high, sequence) => Self::Work { peer: high - 3, sequence },
        }
    }
}

/// A port in use.
pub struct Rail {
    /// The receive queue of every connection.
    shared: SharedQueue,
    /// Its buffers, if this rail carries messages.
    receives: Option<RailPool>,
    /// The domain and the completion queue.
    pub adapter: Arc<Adapter>,
    /// The port.
    pub port: Port,
    /// The most bytes that a work request can hold itself.
    pub inline: usize,
    /// Work requests under way, which are limited so that the completion queue cannot overflow.
    pub requests: Quota,
    /// Payload bytes sent, put and got.
    pub bytes: u64,
    link_depth: u32,
}

impl Rail {
    /// Makes the queues. It takes no messages until [`listen`](Self::listen).
    pub fn new(port: Port, sizes: &Sizes, ranks: usize) -> Result<Self> {
        let mut requests = Quota::new(ranks, sizes.rail_depth, 2);
        requests.limit(2 * usize::from(sizes.rail_depth));
        // A fenced write is admitted as one request and starts two.
        let entries = requests.most() + 1 + sizes.receives + 2 * sizes.handshakes;
        // Hardware queues are pinned memory, at about this many bytes an entry.
        let need = entries as usize * 64;
        let fail = |cause| memlock::explain(&format!("make the queues of {port}"), need, cause);
        let adapter = Adapter::new(port.device.clone(), entries).map_err(fail)?;
        let shared = adapter.shared_queue(sizes.receives).map_err(fail)?;
        let (inline, link_depth) = (MAX_INLINE, sizes.link_depth);
        let mut rail =
            Self { shared, receives: None, adapter, port, inline, requests, bytes: 0, link_depth };
        // A device does not report its inline limit: it only refuses a queue pair above it.
        for smaller in [128, 64, 32, 0] {
            if rail.queue_pair().is_ok() {
                break;
            }
            rail.inline = smaller;
        }
        Ok(rail)
    }

    /// Fills the shared queue with buffers.
    pub fn listen(&mut self, sizes: &Sizes) -> Result<()> {
        self.receives = Some(RailPool::new(self, sizes.receives, sizes.message)?);
        (0..sizes.receives).try_for_each(|index| self.repost(index))
    }

    /// The message in a buffer.
    ///
    /// # Safety
    /// A completion reported `len` bytes in the buffer, and it has not been reposted.
    #[inline]
    pub unsafe fn message(&self, index: u32, len: u32) -> &[u8] {
        // SAFETY: the adapter has finished with the buffer, and wrote no more than it holds.
        let bytes = |buffers: &RailPool| unsafe {
            std::slice::from_raw_parts(buffers.pool.buffer(index), len as usize)
        };
        self.receives.as_ref().map_or(&[], bytes)
    }

    /// Gives a buffer back to the shared queue.
    #[inline]
    pub fn repost(&mut self, index: u32) -> Result<()> {
        let Some(buffers) = &self.receives else { return Ok(()) };
        // SAFETY: `&mut self` shows that no message is borrowed, and the queue is dropped first.
        let posted =
            unsafe { self.shared.post_receive(Tag::Message(index).id(), buffers.whole(index)) };
        posted.map_err(|cause| self.failure("post a receive", cause))
    }

    /// Makes one end of a reliable connection.
    pub fn queue_pair(&self) -> Result<QueuePair> {
        let cap = sys::ibv_qp_cap {
            max_send_wr: self.link_depth,
            max_send_sge: 1,
            max_inline_data: self.inline as u32,
            ..Default::default()
        };
        let made = self.adapter.queue_pair(sys::IBV_QPT_RC, cap, Some(&self.shared));
        made.map_err(|cause| {
            let need = self.queue_pair_bytes();
            memlock::explain(&format!("make a queue pair on {}", self.port), need, cause)
        })
    }

    /// Roughly the memory that a queue pair locks.
    pub fn queue_pair_bytes(&self) -> usize {
        self.link_depth as usize * (64 + self.inline).next_power_of_two()
    }

    /// What peers may do to a region or through a connection.
    pub fn remote_access(atomics: bool) -> u32 {
        let transfers = sys::IBV_ACCESS_REMOTE_READ | sys::IBV_ACCESS_REMOTE_WRITE;
        if atomics { transfers | sys::IBV_ACCESS_REMOTE_ATOMIC } else { transfers }
    }

    /// The way from this port, which is `here`, to `there`.
    pub fn path(&self, here: &Address, there: &Address) -> sys::ibv_ah_attr {
        sys::ibv_ah_attr {
            grh: sys::ibv_global_route {
                dgid: sys::ibv_gid { raw: there.gid },
                sgid_index: self.port.gid_index,
                hop_limit: 64,
                ..Default::default()
            },
            dlid: there.lid,
            is_global: here.needs_gid(there).into(),
            port_num: self.port.number,
            ..Default::default()
        }
    }

    /// The error for a verbs call that failed.
    #[cold]
    pub fn failure(&self, action: &str, cause: io::Error) -> Error {
        let plain = || format!("cannot {action} on {}: {cause}", self.port);
        Error::Local(self.port.fault().unwrap_or_else(plain))
    }

    /// The error for a peer that cannot be reached, unless this port is to blame.
    #[cold]
    pub fn unreachable(&self, rank: Rank, seen: &str) -> Error {
        let cause = format!(
            "{seen} on {}; it has died or is cut off, or the two ports are on different networks \
             (see GASLINE_IBV_PORTS)",
            self.port
        );
        self.port.fault().map_or(Error::Peer { rank, cause }, Error::Local)
    }
}
