//! A rail's datagram queue pair, on which ranks exchange what they need in order to connect.

use std::io;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use gasline_conduit::{Rank, Result, memlock};

use super::memory::RailPool;
use super::rail::{Rail, Tag};
use super::verbs::{AddressHandle, QueuePair, sys};

/// A received datagram follows this much room for a global routing header.
const HEADER: usize = 40;

/// What a handshake says of the sender's end.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// It asks for an answer.
    Request,
    /// It is joined to the receiver's.
    Answer,
    /// It has been destroyed.
    Closed,
}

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
    /// How many connections the two have closed on this rail. It wraps.
    pub generation: u16,
    /// Its [`Kind`].
    pub kind: u8,
}

/// Sends and receives handshakes, which may be lost.
pub struct Listener {
    queue_pair: QueuePair,
    incoming: RailPool,
    outgoing: RailPool,
    /// The destination of each outgoing buffer that is in use.
    destinations: Vec<Option<Arc<AddressHandle>>>,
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
        let destinations = vec![None; depth as usize];
        let listener = Self { queue_pair, incoming, outgoing, destinations, job };
        let posted = (0..depth).try_for_each(|index| listener.repost(index));
        posted.map_err(|cause| rail.port.failure("post a receive", cause))?;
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
        let (pair, _) = rail.adapter.queue_pair(sys::IBV_QPT_UD, cap, None)?;
        let port_num = rail.port.number;
        let pkey_index = rail.port.site.pkey_index;
        let qkey = queue_key(job);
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

    /// Sends to listener `number` at `address`. With no buffer free, the handshake is lost.
    pub fn send(
        &mut self,
        address: &Arc<AddressHandle>,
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
        self.destinations[index as usize] = Some(address.clone());
        // SAFETY: the buffer holds a handshake, and it and the address are kept until `sent`.
        unsafe {
            self.outgoing.pool.buffer(index).cast::<Handshake>().write(handshake);
            self.queue_pair.post_send(&mut request)
        }
    }

    /// Frees the buffer of a handshake that has left.
    pub fn sent(&mut self, index: u32) {
        self.destinations[index as usize] = None;
        self.outgoing.pool.give(index);
    }

    /// Takes the datagram that a completion reported, if it is a handshake of this job.
    pub fn receive(&mut self, index: u32, len: u32) -> io::Result<Option<(Handshake, Kind)>> {
        // SAFETY: the buffer is large enough, the adapter has done with it, and any bytes will do.
        let handshake =
            unsafe { self.incoming.pool.buffer(index).add(HEADER).cast::<Handshake>().read() };
        self.repost(index)?;
        let whole = len as usize == HEADER + size_of::<Handshake>();
        let kind = [Kind::Request, Kind::Answer, Kind::Closed].get(usize::from(handshake.kind));
        Ok((whole && handshake.job == self.job).then_some(handshake).zip(kind.copied()))
    }

    fn repost(&self, index: u32) -> io::Result<()> {
        let id = Tag::DatagramIn(index).id();
        // SAFETY: the buffer is read only after its completion, and outlives the queue pair.
        unsafe { self.queue_pair.post_receive(id, self.incoming.whole(index)) }
    }
}
