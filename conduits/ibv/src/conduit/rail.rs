//! One port, and the queues that all of its connections share.

use std::sync::Arc;
use std::time::Instant;

use gasline_conduit::{Quota, Rank, Result, memlock};

use super::batch::MAX_INLINE;
use super::memory::RailPool;
use super::plan::Sizes;
use super::ports::Port;
use super::verbs::{Adapter, QueuePair, SharedQueue, sys};

/// Which of a rail's sockets.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// The listener's.
    Handshakes,
    /// The one for peers that have no connection.
    Traffic,
}

/// What a completion is for. It travels as the work request's 64-bit identifier.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Tag {
    /// A work request of one generation of a connection, and so all before it.
    Work { peer: Rank, generation: u16, sequence: u16 },
    /// A message came into this buffer of the shared queue.
    Message(u32),
    /// A datagram came into this buffer of a socket.
    DatagramIn(Purpose, u32),
    /// A datagram left this buffer of a socket.
    DatagramOut(Purpose, u32),
}

impl Tag {
    /// Packs it.
    #[inline]
    pub fn id(self) -> u64 {
        let (high, low) = match self {
            Self::Work { peer, generation, sequence } => {
                (peer + 5, u32::from(generation) << 16 | u32::from(sequence))
            }
            Self::Message(index) => (0, index),
            Self::DatagramIn(purpose, index) => (1 + purpose as u32, index),
            Self::DatagramOut(purpose, index) => (3 + purpose as u32, index),
        };
        u64::from(high) << 32 | u64::from(low)
    }

    /// Unpacks it.
    #[inline]
    pub fn from_id(id: u64) -> Self {
        match ((id >> 32) as u32, id as u32) {
            (0, index) => Self::Message(index),
            (1, index) => Self::DatagramIn(Purpose::Handshakes, index),
            (2, index) => Self::DatagramIn(Purpose::Traffic, index),
            (3, index) => Self::DatagramOut(Purpose::Handshakes, index),
            (4, index) => Self::DatagramOut(Purpose::Traffic, index),
            (high, low) => {
                Self::Work { peer: high - 5, generation: (low >> 16) as u16, sequence: low as u16 }
            }
        }
    }
}

/// What it takes to make a rail's queue pairs, on any thread.
pub struct Maker {
    /// The receive queue of every connection.
    shared: SharedQueue,
    /// The domain and the completion queue.
    pub adapter: Arc<Adapter>,
    /// The port.
    pub port: Port,
    inline: usize,
    depth: u32,
}

impl Maker {
    /// Makes one end of a reliable connection. The number is the inline bytes that it was granted.
    pub fn make(&self) -> Result<(QueuePair, usize)> {
        let cap = sys::ibv_qp_cap {
            max_send_wr: self.depth,
            max_send_sge: 1,
            max_inline_data: self.inline as u32,
            ..Default::default()
        };
        let made = self.adapter.queue_pair(sys::IBV_QPT_RC, cap, Some(&self.shared));
        let action = || format!("make a queue pair on {}", self.port);
        let (pair, cap) = made.map_err(|cause| memlock::explain(&action(), self.bytes(), cause))?;
        Ok((pair, cap.max_inline_data as usize))
    }

    /// Roughly the memory that a queue pair locks.
    pub fn bytes(&self) -> usize {
        self.depth as usize * (64 + self.inline).next_power_of_two()
    }

    /// A device does not report its inline limit. Above it, some refuse a queue pair and others
    /// grant less than was asked.
    fn find_inline_limit(&mut self) {
        for asked in [MAX_INLINE, 128, 64, 32, 0] {
            self.inline = asked;
            if let Ok((_, granted)) = self.make() {
                self.inline = asked.min(granted);
                break;
            }
        }
    }
}

/// A port in use.
pub struct Rail {
    /// Its queues.
    pub maker: Arc<Maker>,
    /// The buffers of its receive queue.
    receives: Option<RailPool>,
    /// The domain and the completion queue.
    pub adapter: Arc<Adapter>,
    /// The port.
    pub port: Port,
    /// When the port was found to be down, if it still is.
    pub down_since: Option<Instant>,
    /// How many events its device had had when the port was last asked.
    pub events_seen: u32,
    /// The most bytes that a work request can hold itself.
    pub inline: usize,
    /// Work requests under way, which are limited so that the completion queue cannot overflow.
    pub requests: Quota,
    /// Payload bytes sent, put and got.
    pub bytes: u64,
}

impl Rail {
    /// Makes the queues. It takes no messages until [`listen`](Self::listen).
    pub fn new(port: Port, sizes: &Sizes, ranks: usize) -> Result<Self> {
        let mut requests = Quota::new(ranks, sizes.rail_depth, 2);
        requests.limit(2 * usize::from(sizes.rail_depth));
        let datagrams = 2 * sizes.handshakes + sizes.datagrams.sends + sizes.datagrams.receives;
        // A fenced write is admitted as one request and starts two.
        let entries = requests.most() + 1 + sizes.receives + datagrams;
        // Hardware queues are pinned memory, at about this many bytes an entry.
        let need = entries as usize * 64;
        let fail = |cause| memlock::explain(&format!("make the queues of {port}"), need, cause);
        let adapter = Adapter::new(port.device.clone(), entries).map_err(fail)?;
        let shared = adapter.shared_queue(sizes.receives).map_err(fail)?;
        let depth = sizes.link_depth;
        let mut maker =
            Maker { shared, adapter: adapter.clone(), port: port.clone(), inline: 0, depth };
        maker.find_inline_limit();
        let inline = maker.inline;
        let maker = Arc::new(maker);
        Ok(Self {
            maker,
            receives: None,
            adapter,
            port,
            down_since: None,
            events_seen: 0,
            inline,
            requests,
            bytes: 0,
        })
    }

    /// Fills the shared queue with `count` buffers of `size` bytes.
    pub fn listen(&mut self, count: u32, size: usize) -> Result<()> {
        self.receives = Some(RailPool::new(self, count, size)?);
        (0..count).try_for_each(|index| self.repost(index))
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
        let posted = unsafe {
            self.maker.shared.post_receive(Tag::Message(index).id(), buffers.whole(index))
        };
        posted.map_err(|cause| self.port.failure("post a receive", cause))
    }

    /// What peers may do to a region or through a connection.
    pub fn remote_access(atomics: bool) -> u32 {
        let transfers = sys::IBV_ACCESS_REMOTE_READ | sys::IBV_ACCESS_REMOTE_WRITE;
        if atomics { transfers | sys::IBV_ACCESS_REMOTE_ATOMIC } else { transfers }
    }
}
