//! A reliable, ordered stream of messages to each peer, over datagrams that may be lost.
//!
//! Nothing here touches a socket or a clock. Datagrams and the time come in as arguments, and
//! datagrams leave through a [`Network`], so a simulator can stand in for both.

mod congestion;
mod endpoint;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod output;
mod path;
mod peer;
mod pool;
mod receiver;
mod sender;
#[cfg(test)]
mod tests;
mod wire;

use crate::{Body, Rank};
pub use endpoint::Endpoint;
use output::Output;
pub use wire::HEADER;

/// Nanoseconds, since some moment or between two.
pub type Time = u64;
/// One microsecond.
pub const MICROSECOND: Time = 1000;
/// One millisecond.
pub const MILLISECOND: Time = 1000 * MICROSECOND;
/// One second.
pub const SECOND: Time = 1000 * MILLISECOND;
/// The time of a timer that is not set.
pub const NEVER: Time = Time::MAX;

/// The UDP payload that every IPv4 path carries.
pub const SMALLEST_DATAGRAM: usize = 548;
/// The most messages outstanding to a peer. Their bitmap fits the smallest datagram.
const MAX_QUEUE: usize = 4096;
/// The most bytes and datagrams that every kernel takes in one segmented send.
const MAX_BURST: usize = 65_000;
const MAX_SEGMENTS: usize = 64;
/// Counters start just short of wrapping, so that every job and test crosses that point.
const FIRST_NUMBER: u32 = u32::MAX - 100;

/// A message to be sent.
pub enum Message<'a> {
    /// Its parts, in order. The first two are copied, and the last is kept until the message is
    /// acknowledged or recalled.
    Parts(&'a [u8], Body<'a>, Body<'static>),
    /// If it is accepted, its buffer is exchanged for an empty one.
    Owned(&'a mut Vec<u8>),
}

impl Message<'_> {
    /// Its bytes.
    #[expect(clippy::len_without_is_empty, reason = "an empty message is like any other")]
    pub fn len(&self) -> usize {
        match self {
            Self::Parts(head, body, loan) => head.len() + body.len() + loan.len(),
            Self::Owned(bytes) => bytes.len(),
        }
    }
}

/// What is known of a peer before any contact.
pub struct Profile<R> {
    /// The largest message to it.
    pub max_message: usize,
    /// The bytes that may be in flight to it.
    pub window: usize,
    /// A route that needs no handshake.
    pub certain: Option<R>,
}

/// Carries datagrams, or loses them.
pub trait Network {
    /// One way that may lead to a peer.
    type Route: Copy;

    /// How long an acknowledgement waits for a message that could carry it. A longer wait saves
    /// datagrams, but the loss of a last message is noticed later.
    const ACK_DELAY: Time = 100 * MICROSECOND;

    /// Asked once for each peer, at the first contact.
    fn profile(&self, peer: Rank) -> Profile<Self::Route>;

    /// The routes to try, best first and always the same.
    fn routes(&self, peer: Rank) -> Vec<Self::Route>;

    /// The largest UDP payload for `route`, which is being adopted, as far as this host knows.
    fn datagram_size(&mut self, route: &Self::Route) -> usize;

    /// Sends `parts` as one datagram, or as several of the length `segment` (the last may be
    /// shorter), each made of whole parts. False if there is no room at present.
    fn transmit(&mut self, to: &Self::Route, parts: &[Body<'_>], segment: Option<usize>) -> bool;

    /// Sends `datagram` to `peer`, at the address that the one being received came from.
    fn reply(&mut self, peer: Rank, datagram: &[u8]);
}

/// Groups `parts` into datagrams of `size` bytes.
pub fn datagrams<'a, 'b>(
    parts: &'a [Body<'b>],
    size: usize,
) -> impl Iterator<Item = &'a [Body<'b>]> {
    let mut bytes = 0;
    parts.split_inclusive(move |part| {
        bytes += part.len();
        bytes % size == 0
    })
}

/// Events since the start.
#[derive(Debug, Default, Clone, Copy)]
pub struct Counters {
    /// Datagrams sent, of every kind.
    pub datagrams: u64,
    /// Messages sent again.
    pub retransmits: u64,
    /// Frames that were truncated, foreign, malformed, stale or without room.
    pub drops: u64,
    /// Acknowledgements that no message could carry.
    pub acks: u64,
    /// Timeouts.
    pub pings: u64,
    /// Messages sent in pieces, because the path is narrower than the interfaces.
    pub splits: u64,
}
