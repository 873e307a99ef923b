//! A rail's datagram queue pair, on which ranks exchange what they need in order to connect.

use std::io;

use bytemuck::{Pod, Zeroable};
use gasline_conduit::{Rank, Result, memlock};

use super::memory::RailPool;
use super::rail::{Rail, Tag};
use super::verbs::{AddressHandle, QueuePair, sys};

/// A received datagram follows this much room for a global routing header.
const HEADER: usize = 40;

/// "My end of our connection is this queue pair."
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed)]
pub struct Handshake {
    /// Tells this job from one that used the same queue pair numbers.
    pub job: u64,
    /// The sender.
    pub rank: Rank,
    /// The number of the sender's end.
    pub queue_pair: u32,
    /// 1 if that end is joined to the receiver's, and this is an answer; 0 if it asks for one.
    pub answer: u8,
}

/// Sends and receives handshakes, which may be lost.
pub struct Listener {
    queue_pair: QueuePair,
    incoming: RailPool,
    outgoing: RailPool,
    job: u64,
}

/// The key that a datagram must carry. Those with the top bit set are privileged.
fn queue_key(job: u64) -> u32 {
    job as u32 >> 1
}

impl Listener {
    /// Makes a listener with `depth` buffers each way.
    pub fn new(rail: &Rail, depth: u32, job: u64) -> Result<Self> {
        let incoming = RailPool::new(rail, depth, HEADER + size_of::<Handshake>())?;
        let outgoing = RailPool::new(rail, depth, size_of::<Handshake>())?;
        let queue_pair = Self::queue_pair(rail, depth, job).map_err(|cause| {
            let action = format!("make a datagram queue pair on {}", rail.port);
            memlock::explain(&action, depth as usize * 128, cause)
        })?;
        let listener = Self { queue_pair, incoming, outgoing, job };
        let posted = (0..depth).try_for_each(|index| listener.repost(index));
        posted.map_err(|cause| rail.failure("post a receive", cause))?;
        Ok(listener)
    }

    fn queue_pair(rail: &Rail, depth: u32, job: u64) -> io::Result<QueuePair> {
        let cap = sys::ibv_qp_cap {
            max_send_wr: depth,
            max_recv_wr: depth,
            max_send_sge: 1,
            max_recv_sge: 1,
            max_inline_data: 0,
        };
        let pair = rail.adapter.queue_pair(sys::IBV_QPT_UD, cap, None)?;
        let (port_num, qkey) = (rail.port.number, queue_key(job));
        let attributes = sys::ibv_qp_attr { port_num, qkey, ..Default::default() };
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

    /// Sends to listener `number` at `address`. With no buffer free, the handshake is lost.
    ///
    /// # Safety
    /// `address` lives as long as the listener.
    pub unsafe fn send(
        &mut self,
        address: &AddressHandle,
        number: u32,
        handshake: Handshake,
    ) -> io::Result<()> {
        let Some(index) = self.outgoing.pool.take() else { return Ok(()) };
        let mut part = self.outgoing.part(index, size_of::<Handshake>());
        let mut request = sys::ibv_send_wr {
            wr_id: Tag::DatagramOut(index).id(),
            sg_list: &mut part,
            num_sge: 1,
            opcode: sys::IBV_WR_SEND,
            // The completion also wakes a sleeping thread, which then learns of the new timer.
            send_flags: sys::IBV_SEND_SIGNALED,
            ..Default::default()
        };
        request.wr.ud.ah = address.raw();
        request.wr.ud.remote_qpn = number;
        request.wr.ud.remote_qkey = queue_key(self.job);
        // SAFETY: the buffer holds a handshake, and is ours until `sent`.
        unsafe {
            self.outgoing.pool.buffer(index).cast::<Handshake>().write(handshake);
            self.queue_pair.post_send(&mut request)
        }
    }

    /// Frees the buffer of a handshake that has left.
    pub fn sent(&mut self, index: u32) {
        self.outgoing.pool.give(index);
    }

    /// Takes the datagram that a completion reported, if it is a handshake of this job.
    pub fn receive(&mut self, index: u32, len: u32) -> io::Result<Option<Handshake>> {
        // SAFETY: the buffer is large enough, the adapter has done with it, and any bytes will do.
        let handshake =
            unsafe { self.incoming.pool.buffer(index).add(HEADER).cast::<Handshake>().read() };
        self.repost(index)?;
        let whole = len as usize == HEADER + size_of::<Handshake>();
        Ok((whole && handshake.job == self.job).then_some(handshake))
    }

    fn repost(&self, index: u32) -> io::Result<()> {
        let id = Tag::DatagramIn(index).id();
        // SAFETY: the buffer is read only after its completion, and outlives the queue pair.
        unsafe { self.queue_pair.post_receive(id, self.incoming.whole(index)) }
    }
}
