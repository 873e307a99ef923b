//! A datagram queue pair and its buffers. One reaches any number of peers, but may lose datagrams.

use std::io;
use std::sync::Arc;

use gasline_conduit::{Body, Result, memlock};

use super::memory::RailPool;
use super::rail::{Purpose, Rail, Tag};
use super::verbs::{AddressHandle, QueuePair, immediate_send, sys};

/// A received datagram follows this much room for a global routing header.
const HEADER: usize = 40;

/// How much a socket holds.
#[derive(Clone, Copy)]
pub struct Capacity {
    /// Datagrams that are leaving.
    pub sends: u32,
    /// Datagrams that have come and have not been read. Any more are lost.
    pub receives: u32,
    /// The bytes of each.
    pub size: usize,
}

/// A peer's socket.
#[derive(Clone, Copy)]
pub struct Destination<'a> {
    /// The way to its port.
    pub address: &'a Arc<AddressHandle>,
    /// Its [number](Socket::number).
    pub number: u32,
}

/// Sends and receives the datagrams of one job. The queue pair is dropped before its buffers.
pub struct Socket {
    queue_pair: QueuePair,
    incoming: RailPool,
    outgoing: RailPool,
    /// The destination of each outgoing buffer that is in use.
    destinations: Vec<Option<Arc<AddressHandle>>>,
    purpose: Purpose,
    /// The key that a datagram must carry.
    key: u32,
}

impl Socket {
    /// Makes a socket that is ready to receive.
    pub fn new(rail: &Rail, purpose: Purpose, capacity: Capacity, job: u64) -> Result<Self> {
        let Capacity { sends, receives, size } = capacity;
        // Keys with the top bit set are privileged.
        let key = job as u32 >> 1;
        let incoming = RailPool::new(rail, receives, HEADER + size)?;
        let outgoing = RailPool::new(rail, sends, size)?;
        let queue_pair = Self::queue_pair(rail, capacity, key).map_err(|cause| {
            let action = format!("make a datagram queue pair on {}", rail.port);
            memlock::explain(&action, (sends + receives) as usize * 64, cause)
        })?;
        let destinations = vec![None; sends as usize];
        let socket = Self { queue_pair, incoming, outgoing, destinations, purpose, key };
        let posted = (0..receives).try_for_each(|index| socket.repost(index));
        posted.map_err(|cause| rail.port.failure("post a receive", cause))?;
        Ok(socket)
    }

    fn queue_pair(rail: &Rail, capacity: Capacity, qkey: u32) -> io::Result<QueuePair> {
        let cap = sys::ibv_qp_cap {
            max_send_wr: capacity.sends,
            max_recv_wr: capacity.receives,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: 0,
        };
        let (pair, _) = rail.adapter.queue_pair(sys::IBV_QPT_UD, cap, None)?;
        let port_num = rail.port.number;
        let pkey_index = rail.port.site.pkey_index;
        let attributes = sys::ibv_qp_attr { port_num, pkey_index, qkey, ..Default::default() };
        let identity = sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_PORT | sys::IBV_QP_QKEY;
        pair.advance(sys::IBV_QPS_INIT, attributes, identity)?;
        pair.advance(sys::IBV_QPS_RTR, attributes, 0)?;
        pair.advance(sys::IBV_QPS_RTS, attributes, sys::IBV_QP_SQ_PSN)?;
        Ok(pair)
    }

    /// The number by which peers name it.
    pub fn number(&self) -> u32 {
        self.queue_pair.number()
    }

    /// How many datagrams can be sent now.
    pub fn room(&self) -> usize {
        self.outgoing.pool.available()
    }

    /// Sends a copy of `parts`, and an immediate `word`. With no room, the datagram is lost.
    pub fn send(&mut self, to: Destination<'_>, word: u32, parts: &[Body<'_>]) -> io::Result<()> {
        let Some(index) = self.outgoing.pool.take() else { return Ok(()) };
        let mut len = 0;
        for part in parts {
            assert!(len + part.len() <= self.outgoing.pool.buffer_size());
            // SAFETY: the buffer is ours, and has room.
            unsafe { part.copy_to(self.outgoing.pool.buffer(index).add(len)) };
            len += part.len();
        }
        let mut part = self.outgoing.part(index, len);
        let mut request = sys::ibv_send_wr {
            wr_id: Tag::DatagramOut(self.purpose, index).id(),
            sg_list: &mut part,
            num_sge: 1,
            // The completion also wakes a sleeping thread, which then learns of the new timer.
            send_flags: sys::IBV_SEND_SIGNALED,
            ..immediate_send(word)
        };
        request.wr.ud.ah = to.address.raw();
        request.wr.ud.remote_qpn = to.number;
        request.wr.ud.remote_qkey = self.key;
        self.destinations[index as usize] = Some(to.address.clone());
        // SAFETY: the buffer and the address are kept until `sent`.
        unsafe { self.queue_pair.post_send(&mut request) }
    }

    /// Frees the buffer of a datagram that has left.
    pub fn sent(&mut self, index: u32) {
        self.destinations[index as usize] = None;
        self.outgoing.pool.give(index);
    }

    /// The datagram in a buffer.
    ///
    /// # Safety
    /// A completion reported `len` bytes in the buffer. It is not reposted, nor the socket dropped,
    /// while the result is in use.
    pub unsafe fn datagram<'a>(&self, index: u32, len: u32) -> &'a [u8] {
        let start = self.incoming.pool.buffer(index).wrapping_add(HEADER);
        // SAFETY: the adapter has finished with the buffer, and wrote no more than it holds.
        unsafe { std::slice::from_raw_parts(start, (len as usize).saturating_sub(HEADER)) }
    }

    /// Gives a buffer back to the adapter.
    pub fn repost(&self, index: u32) -> io::Result<()> {
        let id = Tag::DatagramIn(self.purpose, index).id();
        // SAFETY: the buffer is read only after its completion, and outlives the queue pair.
        unsafe { self.queue_pair.post_receive(id, self.incoming.whole(index)) }
    }
}
