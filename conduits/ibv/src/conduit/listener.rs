//! The socket of a rail on which ranks exchange what they need in order to connect.

use std::io;

use bytemuck::{Pod, Zeroable};
use gasline_conduit::{Rank, Result};

use super::rail::{Purpose, Rail};
use super::socket::{Capacity, Destination, Socket};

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
    /// What they travel on.
    pub socket: Socket,
    job: u64,
}

impl Listener {
    /// Makes a listener with `depth` buffers each way.
    pub fn new(rail: &Rail, depth: u32, job: u64) -> Result<Self> {
        let capacity = Capacity { sends: depth, receives: depth, size: size_of::<Handshake>() };
        Ok(Self { socket: Socket::new(rail, Purpose::Handshakes, capacity, job)?, job })
    }

    /// Sends to a peer's listener. With no buffer free, the handshake is lost.
    pub fn send(&mut self, to: Destination<'_>, handshake: Handshake) -> io::Result<()> {
        self.socket.send(to, 0, &[bytemuck::bytes_of(&handshake).into()])
    }

    /// Takes the datagram that a completion reported, if it is a handshake of this job.
    pub fn receive(&mut self, index: u32, len: u32) -> io::Result<Option<(Handshake, Kind)>> {
        // SAFETY: the completion was for this buffer, which is copied before it is reposted.
        let bytes = unsafe { self.socket.datagram(index, len) };
        let handshake = bytemuck::try_pod_read_unaligned::<Handshake>(bytes).ok();
        self.socket.repost(index)?;
        let Some(handshake) = handshake.filter(|it| it.job == self.job) else { return Ok(None) };
        let kind = [Kind::Request, Kind::Answer, Kind::Closed].get(usize::from(handshake.kind));
        Ok(kind.map(|kind| (handshake, *kind)))
    }
}
