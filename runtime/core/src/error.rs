//! What can go wrong.

mod place;

use std::panic::Location;

pub use self::place::{Locate, placed};
use crate::Rank;

/// The result of a call.
pub type Result<T> = std::result::Result<T, Error>;

/// A call was refused, and did nothing. A fault that no call can answer for ends the job instead.
///
/// An error of the safe API knows the [`location`](Self::location) of the call, and prints it.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message explains its variant and fields")]
pub enum Error {
    #[error("there is no room to send without blocking; poll and try again")]
    WouldBlock,
    #[error(
        "{call}: rank {rank} is out of range; there are {size} ranks, numbered from 0{}",
        place::suffix(self)
    )]
    RankOutOfRange { call: &'static str, rank: Rank, size: Rank },
    #[error(
        "{call}: {len} bytes at address {address:#x} are outside the segment of rank {rank}, \
         which has {size} bytes at {base:#x}{}",
        place::suffix(self)
    )]
    OutsideSegment {
        call: &'static str,
        rank: Rank,
        address: usize,
        len: usize,
        base: usize,
        size: usize,
    },
    #[error(
        "{call}: no segment is known for endpoint {endpoint} of rank {rank}; \
         attach one, or bind and publish one, first, and use none that has been destroyed{}",
        place::suffix(self)
    )]
    NoSegment { call: &'static str, rank: Rank, endpoint: u16 },
    #[error(
        "{call}: a payload of {len} bytes is over the limit of {limit}; split it{}",
        place::suffix(self)
    )]
    PayloadTooLarge { call: &'static str, len: usize, limit: usize },
    #[error(
        "{call}: {count} arguments are over the limit of {limit}; move some to the payload{}",
        place::suffix(self)
    )]
    TooManyArguments { call: &'static str, count: usize, limit: usize },
    #[error(
        "second reply from handler {handler} to rank {rank}; a request takes at most one reply"
    )]
    SecondReply { handler: u8, rank: Rank },
    #[error(
        "reply from handler {handler}, which is handling a reply; only a request takes a reply"
    )]
    ReplyToReply { handler: u8 },
    #[error(
        "{call}: not allowed inside a handler, which may only reply; defer the call{}",
        place::suffix(self)
    )]
    InHandler { call: &'static str },
    #[error(
        "{call}: not allowed while a message is prepared; commit or cancel it first{}",
        place::suffix(self)
    )]
    WhilePrepared { call: &'static str },
    #[error(
        "{call}: index {index} is out of bounds; there are {len} elements{}",
        place::suffix(self)
    )]
    OutOfBounds { call: &'static str, index: usize, len: usize },
    #[error("{call}: {start}..{end} is not a range of the {len} elements{}", place::suffix(self))]
    BadRange { call: &'static str, start: usize, end: usize, len: usize },
    #[error(
        "{call}: {given} elements were given where {expected} are needed{}",
        place::suffix(self)
    )]
    WrongLength { call: &'static str, given: usize, expected: usize },
    #[error(
        "{call}: rank {rank} {theirs}; all members must make the same calls in the same order{}",
        place::suffix(self)
    )]
    Mismatch { call: &'static str, rank: Rank, theirs: String },
    #[error(
        "alloc: rank {rank} asked for {bytes} bytes, but its largest free block has {largest}; \
         free something, or raise GASLINE_MAX_SEGSIZE or the program's segment size{}",
        place::suffix(self)
    )]
    SegmentFull { rank: Rank, bytes: usize, largest: usize },
    #[error(
        "resolve: the address is null, or from another allocation, which may have been freed{}",
        place::suffix(self)
    )]
    StaleAddress,
    #[error(
        "{call}: a member may still be in local mode, since the change back did not finish{}",
        place::suffix(self)
    )]
    StillLocal { call: &'static str },
    #[error("cannot encode or decode a message of type {name}: {cause}{}", place::suffix(self))]
    Encoding { name: &'static str, cause: String },
    #[error(
        "{call}: `gasline::run` has returned on this rank; make the call before it does{}",
        place::suffix(self)
    )]
    Ended { call: &'static str },
    #[error(
        "{call}: its handler, task, aggregator or object has been released or finished{}",
        place::suffix(self)
    )]
    Released { call: &'static str },
    /// Any other misuse.
    #[error("{0}{at}", at = place::suffix(self))]
    Invalid(String),
    /// The job could not start, or the system refused a resource.
    #[error("{0}{at}", at = place::suffix(self))]
    Resource(String),
}

impl Error {
    /// Where the program made the call that failed.
    pub fn location(&self) -> Option<&'static Location<'static>> {
        place::of(self)
    }
}

impl From<gasline_boot::Error> for Error {
    fn from(error: gasline_boot::Error) -> Self {
        Self::Resource(error.to_string())
    }
}

/// The message of a caught panic.
pub fn panic_text(panic: &(dyn std::any::Any + Send)) -> &str {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}
