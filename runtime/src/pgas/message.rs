//! What handlers take and return, and its bytes.

use bytemuck::Pod;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, Result};

/// The argument or result of a [`Handler`](crate::Handler): plain data ([`Pod`]), which travels as
/// it is, or anything else inside a [`Serde`]. There is no limit on its size.
#[diagnostic::on_unimplemented(
    note = "a message is plain data: derive `Pod` for it, or wrap it in `gasline::Serde`"
)]
pub trait Message: Wire + 'static {}

/// Sends a value that is not plain data through serde.
///
/// ```
/// use gasline::Serde;
///
/// gasline::run(|world| {
///     let greet = world.handler(|_, Serde(name): Serde<String>| Serde(format!("hi, {name}")))?;
///     let Serde(greeting) = greet.call(0, &Serde("you".into()))?;
///     assert_eq!(greeting, "hi, you");
///     Ok(())
/// });
/// ```
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Serde<T>(pub T);

pub trait Wire: Sized {
    /// The number of bytes if that is always the same, or else 0.
    const SIZE: usize;

    fn encode<R>(&self, send: impl FnOnce(&[u8]) -> Result<R>) -> Result<R>;

    fn decode(bytes: &[u8]) -> Result<Self>;
}

#[cold]
fn unfit<T>(cause: impl std::fmt::Display) -> Error {
    Error::Encoding { name: std::any::type_name::<T>(), cause: cause.to_string() }
}

impl<T: Pod> Message for T {}

impl<T: Pod> Wire for T {
    const SIZE: usize = size_of::<T>();

    #[inline(always)]
    fn encode<R>(&self, send: impl FnOnce(&[u8]) -> Result<R>) -> Result<R> {
        send(bytemuck::bytes_of(self))
    }

    #[inline(always)]
    fn decode(bytes: &[u8]) -> Result<Self> {
        bytemuck::try_pod_read_unaligned(bytes).map_err(unfit::<T>)
    }
}

impl<T: Serialize + DeserializeOwned + 'static> Message for Serde<T> {}

impl<T: Serialize + DeserializeOwned> Wire for Serde<T> {
    const SIZE: usize = 0;

    fn encode<R>(&self, send: impl FnOnce(&[u8]) -> Result<R>) -> Result<R> {
        send(&postcard::to_stdvec(&self.0).map_err(unfit::<T>)?)
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        postcard::from_bytes(bytes).map(Serde).map_err(unfit::<T>)
    }
}

/// Adds a message to a batch. Its length goes first unless its type gives that.
#[inline(always)]
pub fn append<M: Message>(batch: &mut Vec<u8>, bytes: &[u8]) {
    if M::SIZE == 0 {
        batch.extend_from_slice(&bytes.len().to_ne_bytes());
    }
    batch.extend_from_slice(bytes);
}

/// Gives `take` each message of a batch.
#[inline(always)]
pub fn for_each<M: Message>(mut batch: &[u8], mut take: impl FnMut(M)) -> Result<()> {
    let cut_short = || unfit::<M>("its batch is cut short");
    while !batch.is_empty() {
        let mut len = M::SIZE;
        if len == 0 {
            let (head, rest) = batch.split_first_chunk().ok_or_else(cut_short)?;
            (len, batch) = (usize::from_ne_bytes(*head), rest);
        }
        let (bytes, rest) = batch.split_at_checked(len).ok_or_else(cut_short)?;
        take(M::decode(bytes)?);
        batch = rest;
    }
    Ok(())
}
