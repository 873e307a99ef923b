//! Messages that are made of messages: tuples, options, results and lists.
//!
//! The compiler can infer an encoding only if a type has just one. But a `Vec` of plain data is one
//! copy, and bytemuck makes plain data of an `Option` of a `NonZero`. A bound cannot say "all but
//! those", so [`Part`] lists the types that may be inside a list or an option.

use std::marker::PhantomData;

use bytemuck::Pod;

use super::{Message, Serde, Wire, append, assemble, for_each, take, unfit};
use crate::{Error, Object, Result};

/// A message that is certainly [`Plain`] data, or certainly [`Other`] than that.
#[diagnostic::on_unimplemented(
    note = "to send this in an `Option` or a `Vec`, derive `Pod` for it, or use `gasline::Serde`"
)]
pub trait Part<P> {}

pub enum Plain {}

/// For an option, `P` is what its contents are.
pub struct Other<P = ()>(PhantomData<P>);

impl<T: Pod> Part<Plain> for T {}
impl Part<Other> for bool {}
impl Part<Other> for char {}
impl Part<Other> for String {}
impl Part<Other> for Error {}
impl<T> Part<Other> for Vec<T> {}
impl<T> Part<Other> for Serde<T> {}
impl<T> Part<Other> for Object<T> {}
impl<T, E> Part<Other> for std::result::Result<T, E> {}
impl<T: Part<P>, P> Part<Other<P>> for Option<T> {}

macro_rules! tuples {
    ($($($part:ident $kind:ident $index:tt),+;)*) => {$(
        impl<$($part),+> Part<Other> for ($($part,)+) {}

        impl<$($part: Message<$kind>, $kind),+> Message<($($kind,)+)> for ($($part,)+) {}

        impl<$($part: Message<$kind>, $kind),+> Wire<($($kind,)+)> for ($($part,)+) {
            const SIZE: usize = if $($part::SIZE > 0)&&+ { 0 $(+ $part::SIZE)+ } else { 0 };

            #[inline]
            fn encode<R>(&self, send: impl FnOnce(&[u8]) -> Result<R>) -> Result<R> {
                assemble::<_, ($($kind,)+), _>(self, send)
            }

            #[inline]
            fn write(&self, to: &mut Vec<u8>) -> Result<()> {
                $(append(&self.$index, to)?;)+
                Ok(())
            }

            #[inline]
            fn decode(mut bytes: &[u8]) -> Result<Self> {
                let parts = ($(take::<$part, $kind>(&mut bytes)?,)+);
                if bytes.is_empty() { Ok(parts) } else { Err(unfit::<Self>("it is too long")) }
            }
        }
    )*};
}

tuples! {
    A U 0, B V 1;
    A U 0, B V 1, C W 2;
    A U 0, B V 1, C W 2, D X 3;
    A U 0, B V 1, C W 2, D X 3, E Y 4;
    A U 0, B V 1, C W 2, D X 3, E Y 4, F Z 5;
}

/// The encoding of an option or a result: its contents, and then a byte that says which variant it
/// is. That comes last so that the contents stay aligned.
pub struct Variant<X, Y>(PhantomData<(X, Y)>);

impl<M: Message<K> + Part<P>, K, P> Message<Variant<K, P>> for Option<M> {}

impl<M: Message<K> + Part<P>, K, P> Wire<Variant<K, P>> for Option<M> {
    #[inline]
    fn encode<R>(&self, send: impl FnOnce(&[u8]) -> Result<R>) -> Result<R> {
        assemble::<_, Variant<K, P>, _>(self, send)
    }

    #[inline]
    fn write(&self, to: &mut Vec<u8>) -> Result<()> {
        if let Some(contents) = self {
            contents.write(to)?;
        }
        to.push(self.is_some().into());
        Ok(())
    }

    #[inline]
    fn decode(bytes: &[u8]) -> Result<Self> {
        match bytes {
            [0] => Ok(None),
            [contents @ .., 1] => M::decode(contents).map(Some),
            _ => Err(unfit::<Self>("it is neither `Some` nor `None`")),
        }
    }
}

impl<M: Message<X>, E: Message<Y>, X, Y> Message<Variant<X, Y>> for std::result::Result<M, E> {}

impl<M: Message<X>, E: Message<Y>, X, Y> Wire<Variant<X, Y>> for std::result::Result<M, E> {
    #[inline]
    fn encode<R>(&self, send: impl FnOnce(&[u8]) -> Result<R>) -> Result<R> {
        assemble::<_, Variant<X, Y>, _>(self, send)
    }

    #[inline]
    fn write(&self, to: &mut Vec<u8>) -> Result<()> {
        match self {
            Ok(value) => value.write(to)?,
            Err(error) => error.write(to)?,
        }
        to.push(self.is_ok().into());
        Ok(())
    }

    #[inline]
    fn decode(bytes: &[u8]) -> Result<Self> {
        match bytes {
            [error @ .., 0] => E::decode(error).map(Err),
            [value @ .., 1] => M::decode(value).map(Ok),
            _ => Err(unfit::<Self>("it is neither `Ok` nor `Err`")),
        }
    }
}

/// The encoding of a list that is not plain data: a batch of its elements.
pub struct List<K, P>(PhantomData<(K, P)>);

impl<M: Message<K> + Part<Other<P>>, K, P> Message<List<K, P>> for [M] {}

impl<M: Message<K> + Part<Other<P>>, K, P> Wire<List<K, P>> for [M] {
    fn encode<R>(&self, send: impl FnOnce(&[u8]) -> Result<R>) -> Result<R> {
        assemble::<_, List<K, P>, _>(self, send)
    }

    fn write(&self, to: &mut Vec<u8>) -> Result<()> {
        to.reserve(self.len() * M::SIZE);
        self.iter().try_for_each(|element| append(element, to))
    }
}

impl<M: Message<K> + Part<Other<P>>, K, P> Message<List<K, P>> for Vec<M> {}

impl<M: Message<K> + Part<Other<P>>, K, P> Wire<List<K, P>> for Vec<M> {
    fn encode<R>(&self, send: impl FnOnce(&[u8]) -> Result<R>) -> Result<R> {
        assemble::<_, List<K, P>, _>(self, send)
    }

    fn write(&self, to: &mut Vec<u8>) -> Result<()> {
        <[M] as Wire<List<K, P>>>::write(self, to)
    }

    fn decode(bytes: &[u8]) -> Result<Self> {
        let mut list = Vec::with_capacity(bytes.len().checked_div(M::SIZE).unwrap_or(0));
        for_each(bytes, |element| list.push(element))?;
        Ok(list)
    }
}
