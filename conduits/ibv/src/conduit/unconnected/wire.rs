//! The rails' sockets, as the reliable protocol sees them.

use std::io;
use std::sync::Arc;

use gasline_conduit::reliable::{MILLISECOND, Network, Profile, Time, datagrams};
use gasline_conduit::{Body, Rank};

use super::super::socket::{Destination, Socket};
use super::super::verbs::AddressHandle;

/// How far the look-up of a peer's address has come. It starts at the first contact.
pub enum Address {
    Unknown,
    Awaited,
    Known(Arc<AddressHandle>),
}

/// The way to one peer's socket, which is on the rail of the pair's messages.
pub struct Way {
    pub address: Address,
    /// The socket's number.
    pub number: u32,
    /// The bytes in the largest datagram.
    pub size: u16,
    /// That of the connection for the pair's messages. Each datagram says it.
    pub generation: u8,
    pub rail: u8,
}

/// Who sent a datagram. It travels as the immediate word.
#[derive(Clone, Copy)]
pub struct Stamp {
    pub source: Rank,
    /// See [`Way::generation`].
    pub generation: u8,
}

impl Stamp {
    pub fn from_word(word: u32) -> Self {
        Self { source: word >> 8, generation: word as u8 }
    }

    fn word(self) -> u32 {
        self.source << 8 | u32::from(self.generation)
    }
}

/// A send that the adapter refused.
pub struct Fault {
    pub rail: usize,
    pub cause: io::Error,
}

/// Carries datagrams to every peer.
pub struct Wire {
    /// For each rail, unless it has no peer's messages.
    pub sockets: Vec<Option<Socket>>,
    /// For each rank.
    pub ways: Vec<Way>,
    /// Peers whose addresses are to be looked up.
    pub unknown: Vec<Rank>,
    /// The first failure, for the conduit to report.
    pub fault: Option<Fault>,
    pub rank: Rank,
    pub max_message: usize,
    /// The bytes that may be in flight to a peer.
    pub window: usize,
}

impl Wire {
    /// Whether anything can be sent to `peer` yet. If not, its address is asked for.
    #[inline]
    pub fn has_address(&mut self, peer: Rank) -> bool {
        let address = &mut self.ways[peer as usize].address;
        if matches!(address, Address::Unknown) {
            *address = Address::Awaited;
            self.unknown.push(peer);
        }
        matches!(address, Address::Known(_))
    }
}

impl Network for Wire {
    type Route = Rank;

    /// These fabrics lose little but what finds no buffer, and each peer is seldom sent to. So an
    /// acknowledgement can wait for the next message.
    const ACK_DELAY: Time = 20 * MILLISECOND;

    fn profile(&self, peer: Rank) -> Profile<Rank> {
        Profile { max_message: self.max_message, window: self.window, certain: Some(peer) }
    }

    fn routes(&self, peer: Rank) -> Vec<Rank> {
        vec![peer]
    }

    fn datagram_size(&mut self, peer: &Rank) -> usize {
        // The peer has spoken first, or this is known already.
        self.has_address(*peer);
        self.ways[*peer as usize].size.into()
    }

    fn transmit(&mut self, peer: &Rank, parts: &[Body<'_>], segment: Option<usize>) -> bool {
        let way = &self.ways[*peer as usize];
        let rail = usize::from(way.rail);
        let (Address::Known(address), Some(socket)) = (&way.address, &mut self.sockets[rail])
        else {
            return false;
        };
        let each = || datagrams(parts, segment.unwrap_or(usize::MAX));
        if each().count() > socket.room() {
            return false;
        }
        let to = Destination { address, number: way.number };
        let word = Stamp { source: self.rank, generation: way.generation }.word();
        if let Err(cause) = each().try_for_each(|datagram| socket.send(to, word, datagram)) {
            self.fault.get_or_insert(Fault { rail, cause });
        }
        true
    }

    fn reply(&mut self, peer: Rank, datagram: &[u8]) {
        self.transmit(&peer, &[datagram.into()], None);
    }
}
