//! What can go wrong.

use std::fmt;
use std::panic::Location;

use crate::Rank;

/// The result of a call.
pub type Result<T> = std::result::Result<T, Error>;

/// A call was refused, and did nothing. A fault that no call can answer for ends the job instead.
///
/// An error of the safe API knows the [`location`](Self::location) of the call, and prints it.
/// Two errors that differ only in that are equal.
///
/// ```
/// # use gasline_core::{Error, Result};
/// fn last_index(result: Result<u64>) -> Option<usize> {
///     match result {
///         Err(Error::OutOfBounds { len, .. }) => len.checked_sub(1),
///         _ => None,
///     }
/// }
/// assert_eq!(last_index(Err(Error::StaleAddress)), None);
/// ```
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message explains its variant and fields")]
pub enum Error {
    #[error("there is no room to send without blocking; poll and try again")]
    WouldBlock,
    #[error(
        "{call}: rank {rank} is out of range; there are {size} ranks, numbered from 0{}",
        self.suffix()
    )]
    RankOutOfRange { call: Placed<&'static str>, rank: Rank, size: Rank },
    #[error(
        "{call}: {len} bytes at address {address:#x} are outside the segment of rank {rank}, \
         which has {size} bytes at {base:#x}{}",
        self.suffix()
    )]
    OutsideSegment {
        call: Placed<&'static str>,
        rank: Rank,
        address: usize,
        len: usize,
        base: usize,
        size: usize,
    },
    #[error(
        "{call}: no segment is known for endpoint {endpoint} of rank {rank}; \
         attach one, or bind and publish one, first, and use none that has been destroyed{}",
        self.suffix()
    )]
    NoSegment { call: Placed<&'static str>, rank: Rank, endpoint: u16 },
    #[error(
        "{call}: a payload of {len} bytes is over the limit of {limit}; split it{}",
        self.suffix()
    )]
    PayloadTooLarge { call: Placed<&'static str>, len: usize, limit: usize },
    #[error(
        "{call}: {count} arguments are over the limit of {limit}; move some to the payload{}",
        self.suffix()
    )]
    TooManyArguments { call: Placed<&'static str>, count: usize, limit: usize },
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
        self.suffix()
    )]
    InHandler { call: Placed<&'static str> },
    #[error(
        "{call}: not allowed while a message is prepared; commit or cancel it first{}",
        self.suffix()
    )]
    WhilePrepared { call: Placed<&'static str> },
    #[error(
        "{call}: index {index} is out of bounds; there are {len} elements{}",
        self.suffix()
    )]
    OutOfBounds { call: Placed<&'static str>, index: usize, len: usize },
    #[error("{call}: {start}..{end} is not a range of the {len} elements{}", self.suffix())]
    BadRange { call: Placed<&'static str>, start: usize, end: usize, len: usize },
    #[error(
        "{call}: {given} elements were given where {expected} are needed{}",
        self.suffix()
    )]
    WrongLength { call: Placed<&'static str>, given: usize, expected: usize },
    #[error(
        "{call}: rank {rank} {theirs}; all members must make the same calls in the same order{}",
        self.suffix()
    )]
    Mismatch { call: Placed<&'static str>, rank: Rank, theirs: String },
    #[error(
        "alloc: rank {rank} asked for {bytes} bytes, but its largest free block has {largest}; \
         free something, or raise GASLINE_MAX_SEGSIZE or the program's segment size{}",
        self.suffix()
    )]
    SegmentFull { rank: Rank, bytes: usize, largest: usize, at: Placed<()> },
    #[error(
        "the address is null, or from another allocation, which may have been freed{}",
        self.suffix()
    )]
    StaleAddress { at: Placed<()> },
    #[error(
        "{call}: a member may still be in local mode, since the change back did not finish{}",
        self.suffix()
    )]
    StillLocal { call: Placed<&'static str> },
    #[error("cannot encode or decode a message of type {name}: {cause}{}", self.suffix())]
    Encoding { name: Placed<&'static str>, cause: String },
    #[error(
        "{call}: `gasline::run` has returned on this rank; make the call before it does{}",
        self.suffix()
    )]
    Ended { call: Placed<&'static str> },
    #[error(
        "{call}: what it uses has been freed; free it after its last use{}",
        self.suffix()
    )]
    Released { call: Placed<&'static str> },
    /// Any other misuse.
    #[error("{0}{at}", at = self.suffix())]
    Invalid(Placed<String>),
    /// The job could not start, or the system refused a resource.
    #[error("{0}{at}", at = self.suffix())]
    Resource(Placed<String>),
}

/// The field of an error that has its place, borrowed as the error is.
macro_rules! place {
    ($error:expr) => {
        match $error {
            Error::RankOutOfRange { call: Placed { place, .. }, .. }
            | Error::OutsideSegment { call: Placed { place, .. }, .. }
            | Error::NoSegment { call: Placed { place, .. }, .. }
            | Error::PayloadTooLarge { call: Placed { place, .. }, .. }
            | Error::TooManyArguments { call: Placed { place, .. }, .. }
            | Error::InHandler { call: Placed { place, .. } }
            | Error::WhilePrepared { call: Placed { place, .. } }
            | Error::OutOfBounds { call: Placed { place, .. }, .. }
            | Error::BadRange { call: Placed { place, .. }, .. }
            | Error::WrongLength { call: Placed { place, .. }, .. }
            | Error::Mismatch { call: Placed { place, .. }, .. }
            | Error::SegmentFull { at: Placed { place, .. }, .. }
            | Error::StaleAddress { at: Placed { place, .. } }
            | Error::StillLocal { call: Placed { place, .. } }
            | Error::Encoding { name: Placed { place, .. }, .. }
            | Error::Ended { call: Placed { place, .. } }
            | Error::Released { call: Placed { place, .. } }
            | Error::Invalid(Placed { place, .. })
            | Error::Resource(Placed { place, .. }) => Some(place),
            Error::WouldBlock | Error::SecondReply { .. } | Error::ReplyToReply { .. } => None,
        }
    };
}

impl Error {
    /// A value to compare with: it equals every error of the variant with this name.
    #[expect(non_upper_case_globals, reason = "it stands for the variant")]
    pub const StaleAddress: Self = Self::StaleAddress { at: Placed { value: (), place: None } };

    /// An [`Invalid`](Self::Invalid) at the caller's place.
    #[cold]
    #[track_caller]
    pub fn invalid(cause: impl Into<String>) -> Self {
        Self::Invalid(placed(cause.into()))
    }

    /// A [`Resource`](Self::Resource) at the caller's place.
    #[cold]
    #[track_caller]
    pub fn resource(cause: impl Into<String>) -> Self {
        Self::Resource(placed(cause.into()))
    }

    /// Where the program made the call that failed.
    pub fn location(&self) -> Option<Place> {
        *place!(self)?
    }

    fn suffix(&self) -> String {
        self.location().map(|place| format!(" (at {place})")).unwrap_or_default()
    }
}

type Place = &'static Location<'static>;

/// A field of an [`Error`], with the place in the program where that arose. It dereferences to its
/// value, and prints and compares as that does.
///
/// ```
/// # use gasline_core::{Error, Placed};
/// let Error::Invalid(cause) = Error::invalid("no luck") else { unreachable!() };
/// assert!(cause.contains("luck"));
/// assert_eq!(Placed::from("put"), "put");
/// ```
#[derive(Clone, Copy)]
pub struct Placed<T> {
    value: T,
    place: Option<Place>,
}

/// Gives `value` the caller's place, if that is in the program.
#[inline]
#[track_caller]
pub fn placed<T>(value: T) -> Placed<T> {
    placed_at(value, Location::caller())
}

/// The same, for a call that was made at `place`.
#[inline]
pub fn placed_at<T>(value: T, place: Place) -> Placed<T> {
    Placed { value, place: in_program(place) }
}

/// A closure hides its caller, so a place may be in the core or the safe API. That would not help.
#[cold]
pub(crate) fn in_program(place: Place) -> Option<Place> {
    let within = place.file().strip_prefix(file!().trim_end_matches("core/src/error.rs"));
    let is_ours = within.is_some_and(|path| path.starts_with("src/") || path.starts_with("core/"));
    (!is_ours).then_some(place)
}

impl<T> From<T> for Placed<T> {
    #[inline]
    fn from(value: T) -> Self {
        Self { value, place: None }
    }
}

impl<T> std::ops::Deref for Placed<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T: PartialEq> PartialEq for Placed<T> {
    fn eq(&self, other: &Self) -> bool {
        self.value == other.value
    }
}

impl<T: Eq> Eq for Placed<T> {}

impl<T: AsRef<str>> PartialEq<&str> for Placed<T> {
    fn eq(&self, other: &&str) -> bool {
        self.value.as_ref() == *other
    }
}

impl<T: fmt::Display> fmt::Display for Placed<T> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.value.fmt(out)
    }
}

impl<T: fmt::Debug> fmt::Debug for Placed<T> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.value.fmt(out)?;
        self.place.map_or(Ok(()), |place| write!(out, " at {place}"))
    }
}

/// Adds the program's place to the errors of lower layers.
pub trait Locate {
    /// Gives an error the caller's place, unless it has one.
    #[track_caller]
    fn here(self) -> Self;
}

impl<T> Locate for Result<T> {
    #[inline(always)]
    fn here(self) -> Self {
        #[cold]
        #[track_caller]
        fn locate(error: &mut Error) {
            if let Some(place @ None) = place!(error) {
                *place = in_program(Location::caller());
            }
        }

        match self {
            Ok(value) => Ok(value),
            Err(mut error) => {
                locate(&mut error);
                Err(error)
            }
        }
    }
}

impl From<gasline_boot::Error> for Error {
    fn from(error: gasline_boot::Error) -> Self {
        Self::resource(error.to_string())
    }
}

/// The message of a caught panic.
pub fn panic_text(panic: &(dyn std::any::Any + Send)) -> &str {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}
