//! What handlers and tasks take and return, and its bytes.
//!
//! Rust lets no trait cover both every `Pod` type and tuples, in case tuples become `Pod`. So
//! [`Message`] has a parameter for the way in which a type is encoded, which the compiler infers.

mod compound;
mod deserialize;
mod error;
mod format;
mod serialize;
mod shapes;

use std::any::{Any, type_name};
use std::cell::Cell;

use bytemuck::{CheckedBitPattern, NoUninit, Pod};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, Result};

/// The argument or result of a [`Handler`](crate::Handler) or a [`Task`](crate::Task), of any size:
///
/// - plain data ([`Pod`]), `bool` and `char`, which travel as they are;
/// - a `String` or a `str`;
/// - a `Vec` or a slice of messages, which is one copy if they are plain data;
/// - an `Option`, a `Result` or a tuple of two to six messages;
/// - an [`Error`], which keeps its variant and fields but not its location;
/// - an [`Object`](crate::Object);
/// - anything else inside a [`Serde`].
///
/// ```
/// gasline::run(|world| {
///     let parse = world.handler(|_, words: Vec<Option<String>>| -> Result<Vec<u32>, String> {
///         let numbers = words.iter().flatten().map(|word| word.parse().or(Err(word.clone())));
///         numbers.collect()
///     })?;
///     assert_eq!(parse.call(0, &vec![Some("7".into()), None])?, Ok(vec![7]));
///     assert_eq!(parse.call(0, &vec![Some("seven".into())])?, Err("seven".into()));
///     Ok(())
/// });
/// ```
///
/// `K` is inferred. Code that is generic over messages passes it on, as in `M: Message<K>` or
/// `Option<M>: Message<K>`.
///
/// # Errors
///
/// A call gives [`Error::Encoding`] if the bytes that arrive are not those of its type.
#[diagnostic::on_unimplemented(
    note = "a message is plain data: derive `Pod` for it, or wrap it in `gasline::Serde`"
)]
pub trait Message<K = Whole>: Wire<K> + 'static {}

/// The encoding of one value.
pub enum Whole {}

/// The encoding of any number of plain elements.
pub enum Elements {}

/// Sends any value that serde can describe, whatever its attributes.
///
/// ```
/// use gasline::Serde;
///
/// gasline::run(|world| {
///     let first = world.handler(|_, Serde(names): Serde<Vec<String>>| {
///         Serde(names.into_iter().min())
///     })?;
///     let Serde(name) = first.call(0, &Serde(vec!["you".into(), "me".into()]))?;
///     assert_eq!(name.as_deref(), Some("me"));
///     Ok(())
/// });
/// ```
///
/// # Errors
///
/// A call gives [`Error::Encoding`] if the value's `Serialize` or `Deserialize` fails.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Serde<T>(pub T);

pub trait Wire<K> {
    /// The number of bytes if that is always the same, or else 0.
    const SIZE: usize = 0;

    fn encode<R>(&self, send: impl FnOnce(&[u8]) -> Result<R>) -> Result<R>;

    /// Adds the bytes that `encode` would send, with no buffer in between.
    #[inline]
    fn write(&self, to: &mut Vec<u8>) -> Result<()> {
        self.encode(|bytes| {
            to.extend_from_slice(bytes);
            Ok(())
        })
    }

    fn decode(bytes: &[u8]) -> Result<Self>
    where
        Self: Sized;
}

/// A message that can be read where it has arrived.
pub trait InPlace: Message<Elements> {
    fn read<R>(bytes: &[u8], read: impl FnOnce(&Self) -> R) -> Result<R>;
}

/// The argument of a function whose result is `R`, where `K` is the pair of their encodings.
pub trait Argument<R, K>: Sized + 'static {
    fn decode_argument(bytes: &[u8]) -> Result<Self>;

    fn take_argument(batch: &mut &[u8]) -> Result<Self>;

    fn encode_result(result: &R, send: impl FnOnce(&[u8]) -> Result<()>) -> Result<()>;

    fn append_result(result: &R, batch: &mut Vec<u8>) -> Result<()>;
}

impl<A: Message<X>, R: Message<Y>, X, Y> Argument<R, (X, Y)> for A {
    #[inline(always)]
    fn decode_argument(bytes: &[u8]) -> Result<Self> {
        A::decode(bytes)
    }

    #[inline(always)]
    fn take_argument(batch: &mut &[u8]) -> Result<Self> {
        take(batch)
    }

    #[inline(always)]
    fn encode_result(result: &R, send: impl FnOnce(&[u8]) -> Result<()>) -> Result<()> {
        result.encode(send)
    }

    #[inline(always)]
    fn append_result(result: &R, batch: &mut Vec<u8>) -> Result<()> {
        append(result, batch)
    }
}

/// Inlined, or the compiler could not tell that this is an error, and would pass every message that
/// is decoded through memory.
#[inline(always)]
pub fn unfit<T: ?Sized>(cause: impl std::fmt::Display) -> Error {
    #[cold]
    fn text(cause: &dyn std::fmt::Display) -> String {
        cause.to_string()
    }
    Error::Encoding { name: type_name::<T>().into(), cause: text(&cause) }
}

/// Lends `body` an empty buffer, which this thread keeps unless it has grown large.
#[inline]
pub fn with_scratch<R>(body: impl FnOnce(&mut Vec<u8>) -> R) -> R {
    thread_local!(static SCRATCH: Cell<Vec<u8>> = const { Cell::new(Vec::new()) });
    let mut scratch = SCRATCH.try_with(Cell::take).unwrap_or_default();
    scratch.clear();
    let result = body(&mut scratch);
    if scratch.capacity() <= 64 << 10 {
        let _ = SCRATCH.try_with(|kept| kept.set(scratch));
    }
    result
}

/// Is `encode` for a message whose bytes must be put together by `write`.
#[inline]
fn assemble<M: Wire<K> + ?Sized, K, R>(
    message: &M,
    send: impl FnOnce(&[u8]) -> Result<R>,
) -> Result<R> {
    with_scratch(|bytes| {
        message.write(bytes)?;
        send(bytes)
    })
}

impl<T: NoUninit + CheckedBitPattern> Message for T {}

impl<T: NoUninit + CheckedBitPattern> Wire<Whole> for T {
    const SIZE: usize = size_of::<T>();

    #[inline(always)]
    fn encode<R>(&self, send: impl FnOnce(&[u8]) -> Result<R>) -> Result<R> {
        send(bytemuck::bytes_of(self))
    }

    #[inline(always)]
    fn decode(bytes: &[u8]) -> Result<Self> {
        bytemuck::checked::try_pod_read_unaligned(bytes).map_err(unfit::<T>)
    }
}

impl<T: Pod> Message<Elements> for [T] {}

impl<T: Pod> Wire<Elements> for [T] {
    #[inline(always)]
    fn encode<R>(&self, send: impl FnOnce(&[u8]) -> Result<R>) -> Result<R> {
        const { assert!(size_of::<T>() > 0, "an element of a message needs at least one byte") };
        send(bytemuck::cast_slice(self))
    }
}

impl<T: Pod> Message<Elements> for Vec<T> {}

impl<T: Pod> Wire<Elements> for Vec<T> {
    #[inline(always)]
    fn encode<R>(&self, send: impl FnOnce(&[u8]) -> Result<R>) -> Result<R> {
        self[..].encode(send)
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        match bytemuck::try_cast_slice(bytes) {
            Ok(elements) => Ok(elements.to_vec()),
            Err(_) if bytes.len().is_multiple_of(size_of::<T>()) => {
                Ok(bytemuck::pod_collect_to_vec(bytes))
            }
            Err(cause) => Err(unfit::<Self>(cause)),
        }
    }
}

impl<T: Pod> InPlace for [T] {
    /// Elements that are not aligned where they lie are copied first.
    #[inline]
    fn read<R>(bytes: &[u8], read: impl FnOnce(&[T]) -> R) -> Result<R> {
        match bytemuck::try_cast_slice(bytes) {
            Ok(elements) => Ok(read(elements)),
            Err(_) => Ok(read(&Vec::<T>::decode(bytes)?)),
        }
    }
}

impl Message<Elements> for str {}

impl Wire<Elements> for str {
    #[inline]
    fn encode<R>(&self, send: impl FnOnce(&[u8]) -> Result<R>) -> Result<R> {
        send(self.as_bytes())
    }
}

impl InPlace for str {
    #[inline]
    fn read<R>(bytes: &[u8], read: impl FnOnce(&str) -> R) -> Result<R> {
        str::from_utf8(bytes).map(read).map_err(unfit::<Self>)
    }
}

impl Message<Elements> for String {}

impl Wire<Elements> for String {
    #[inline]
    fn encode<R>(&self, send: impl FnOnce(&[u8]) -> Result<R>) -> Result<R> {
        send(self.as_bytes())
    }

    #[inline]
    fn decode(bytes: &[u8]) -> Result<Self> {
        str::from_utf8(bytes).map(String::from).map_err(unfit::<Self>)
    }
}

/// Evaluates `$action` if `T` is a vector of numbers, with `$vector` as its type. Those need no
/// description, and go as one copy.
macro_rules! if_numbers {
    ($vector:ident => $action:expr) => {
        if_numbers!($vector => $action; u8 i8 u16 i16 u32 i32 u64 i64 usize isize f32 f64)
    };
    ($vector:ident => $action:expr; $($number:ty)*) => {$({
        type $vector = Vec<$number>;
        if std::any::TypeId::of::<T>() == std::any::TypeId::of::<$vector>() {
            $action
        }
    })*};
}

impl<T: Serialize + DeserializeOwned + 'static> Message for Serde<T> {}

impl<T: Serialize + DeserializeOwned + 'static> Wire<Whole> for Serde<T> {
    fn encode<R>(&self, send: impl FnOnce(&[u8]) -> Result<R>) -> Result<R> {
        let value: &dyn Any = &self.0;
        if_numbers!(V => return value.downcast_ref::<V>().expect("it is one").encode(send));
        assemble(self, send)
    }

    fn write(&self, to: &mut Vec<u8>) -> Result<()> {
        let value: &dyn Any = &self.0;
        if_numbers!(V => return value.downcast_ref::<V>().expect("it is one").write(to));
        serialize::to_bytes(&self.0, to).map_err(unfit::<T>)
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        let same = |value: Box<dyn Any>| *value.downcast().expect("it is one");
        if_numbers!(V => return Ok(Self(same(Box::new(V::decode(bytes)?)))));
        deserialize::from_bytes(bytes).map(Self).map_err(unfit::<T>)
    }
}

/// Adds a message to a batch, or leaves that as it was. Its length goes first unless its type gives
/// that.
#[inline]
pub fn append<M: Message<K> + ?Sized, K>(message: &M, batch: &mut Vec<u8>) -> Result<()> {
    let start = batch.len();
    if M::SIZE == 0 {
        batch.extend_from_slice(&0usize.to_ne_bytes());
    }
    let body = batch.len();
    message.write(batch).inspect_err(|_| batch.truncate(start))?;
    if M::SIZE == 0 {
        let len = batch.len() - body;
        batch[start..body].copy_from_slice(&len.to_ne_bytes());
    }
    Ok(())
}

/// Gives `push` what [`append`] would add to a batch, in two parts and with no copy.
#[inline(always)]
pub fn encode_item<M: Message<K> + ?Sized, K>(
    message: &M,
    push: impl FnOnce([&[u8]; 2]) -> Result<()>,
) -> Result<()> {
    message.encode(
        #[inline(always)]
        |body| {
            let len = body.len().to_ne_bytes();
            push([if M::SIZE == 0 { &len } else { &[] }, body])
        },
    )
}

/// Takes the bytes of the next message from a batch.
#[inline(always)]
pub fn take_bytes<'a, M: Message<K> + ?Sized, K>(batch: &mut &'a [u8]) -> Result<&'a [u8]> {
    let mut split =
        |len: usize| batch.split_off(..len).ok_or_else(|| unfit::<M>("it is cut short"));
    let len = match M::SIZE {
        0 => bytemuck::pod_read_unaligned(split(size_of::<usize>())?),
        size => size,
    };
    split(len)
}

/// Takes the next message from a batch.
#[inline(always)]
pub fn take<M: Message<K>, K>(batch: &mut &[u8]) -> Result<M> {
    M::decode(take_bytes::<M, K>(batch)?)
}

/// Gives `visit` each message of a batch.
#[inline(always)]
pub fn for_each<M: Message<K>, K>(mut batch: &[u8], mut visit: impl FnMut(M)) -> Result<()> {
    if M::SIZE > 0 && batch.len().is_multiple_of(M::SIZE) {
        for bytes in batch.chunks_exact(M::SIZE) {
            visit(M::decode(bytes)?);
        }
        return Ok(());
    }
    while !batch.is_empty() {
        visit(take(&mut batch)?);
    }
    Ok(())
}
