//! An [`Error`] as a message: the name of its variant, and then its fields.

use std::collections::BTreeSet;
use std::sync::Mutex;

use bytemuck::Pod;
use gasline_core::extension::lock;

use super::{Message, Wire, append, assemble, take, unfit};
use crate::{Error, Placed, Result};

/// The encoding of an error.
pub enum Failure {}

/// A field of an error. `K` keeps the implementations apart.
trait Field<K>: Sized {
    fn append_to(&self, bytes: &mut Vec<u8>) -> Result<()>;

    fn take_from(bytes: &mut &[u8]) -> Result<Self>;
}

impl<T: Pod> Field<()> for T {
    fn append_to(&self, bytes: &mut Vec<u8>) -> Result<()> {
        append(self, bytes)
    }

    fn take_from(bytes: &mut &[u8]) -> Result<Self> {
        take(bytes)
    }
}

impl Field<String> for String {
    fn append_to(&self, bytes: &mut Vec<u8>) -> Result<()> {
        append(self, bytes)
    }

    fn take_from(bytes: &mut &[u8]) -> Result<Self> {
        take(bytes)
    }
}

/// The name of a call or a type. A program has only so many, and one copy of each is kept.
impl Field<String> for &'static str {
    fn append_to(&self, bytes: &mut Vec<u8>) -> Result<()> {
        append(*self, bytes)
    }

    fn take_from(bytes: &mut &[u8]) -> Result<Self> {
        static NAMES: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
        let name: String = take(bytes)?;
        let mut names = lock(&NAMES);
        let kept = names.get(name.as_str()).copied().unwrap_or_else(|| name.leak());
        names.insert(kept);
        Ok(kept)
    }
}

impl<T: Field<K>, K> Field<Placed<K>> for Placed<T> {
    fn append_to(&self, bytes: &mut Vec<u8>) -> Result<()> {
        T::append_to(self, bytes)
    }

    fn take_from(bytes: &mut &[u8]) -> Result<Self> {
        T::take_from(bytes).map(Self::from)
    }
}

macro_rules! variants {
    ($($variant:ident { $($field:tt: $name:ident),* })*) => {
        impl Message<Failure> for Error {}

        impl Wire<Failure> for Error {
            fn encode<R>(&self, send: impl FnOnce(&[u8]) -> Result<R>) -> Result<R> {
                assemble(self, send)
            }

            fn write(&self, to: &mut Vec<u8>) -> Result<()> {
                match self {
                    $(Error::$variant { $($field: $name),* } => {
                        append(stringify!($variant), to)?;
                        $(Field::append_to($name, to)?;)*
                        Ok(())
                    })*
                    // The enum is non-exhaustive. Any other variant keeps its text.
                    other => Error::invalid(other.to_string()).write(to),
                }
            }

            fn decode(mut bytes: &[u8]) -> Result<Self> {
                match take::<String, _>(&mut bytes)?.as_str() {
                    $(stringify!($variant) => {
                        Ok(Error::$variant { $($field: Field::take_from(&mut bytes)?),* })
                    })*
                    _ => Err(unfit::<Self>("it has no such variant")),
                }
            }
        }
    };
}

variants! {
    WouldBlock {}
    RankOutOfRange { call: a, rank: b, size: c }
    OutsideSegment { call: a, rank: b, address: c, len: d, base: e, size: f }
    NoSegment { call: a, rank: b, endpoint: c }
    PayloadTooLarge { call: a, len: b, limit: c }
    TooManyArguments { call: a, count: b, limit: c }
    SecondReply { handler: a, rank: b }
    ReplyToReply { handler: a }
    InHandler { call: a }
    WhilePrepared { call: a }
    OutOfBounds { call: a, index: b, len: c }
    BadRange { call: a, start: b, end: c, len: d }
    WrongLength { call: a, given: b, expected: c }
    Mismatch { call: a, rank: b, theirs: c }
    SegmentFull { rank: a, bytes: b, largest: c, at: d }
    StaleAddress { at: a }
    StillLocal { call: a }
    Encoding { name: a, cause: b }
    Ended { call: a }
    Released { call: a }
    Invalid { 0: a }
    Resource { 0: a }
}
