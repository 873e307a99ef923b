//! The encoding of start-up messages: little-endian integers, and counts before sequences.

/// A value that can cross a [`Link`](crate::link::Link).
pub trait Wire: Sized {
    fn put(&self, out: &mut Vec<u8>);

    /// Takes a value from the front of `input`, or gives `None` if it is malformed.
    fn take(input: &mut &[u8]) -> Option<Self>;

    fn put_all(items: &[Self], out: &mut Vec<u8>) {
        items.iter().for_each(|item| item.put(out));
    }

    /// Allocates as items arrive, so a false count costs nothing.
    fn take_all(count: usize, input: &mut &[u8]) -> Option<Vec<Self>> {
        (0..count).map(|_| Self::take(input)).collect()
    }

    fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        self.put(&mut out);
        out
    }

    /// Reads a value that fills `input` exactly.
    fn decode(mut input: &[u8]) -> Option<Self> {
        Self::take(&mut input).filter(|_| input.is_empty())
    }
}

impl Wire for u8 {
    fn put(&self, out: &mut Vec<u8>) {
        out.push(*self);
    }
    fn take(input: &mut &[u8]) -> Option<Self> {
        input.split_off_first().copied()
    }
    fn put_all(items: &[Self], out: &mut Vec<u8>) {
        out.extend_from_slice(items);
    }
    fn take_all(count: usize, input: &mut &[u8]) -> Option<Vec<Self>> {
        input.split_off(..count).map(<[u8]>::to_vec)
    }
}

impl<const N: usize> Wire for [u8; N] {
    fn put(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(self);
    }
    fn take(input: &mut &[u8]) -> Option<Self> {
        input.split_off(..N)?.try_into().ok()
    }
}

/// Implements [`Wire`] for a type by way of another.
macro_rules! wire_as {
    ($type:ty, $to:expr, $from:expr) => {
        impl Wire for $type {
            fn put(&self, out: &mut Vec<u8>) {
                $to(self.clone()).put(out);
            }
            fn take(input: &mut &[u8]) -> Option<Self> {
                $from(Wire::take(input)?)
            }
        }
    };
}

wire_as!(u32, u32::to_le_bytes, |bytes| Some(u32::from_le_bytes(bytes)));
wire_as!(u64, u64::to_le_bytes, |bytes| Some(u64::from_le_bytes(bytes)));
wire_as!(i32, i32::to_le_bytes, |bytes| Some(i32::from_le_bytes(bytes)));
wire_as!(bool, u8::from, |byte: u8| (byte < 2).then_some(byte == 1));
wire_as!(String, String::into_bytes, |bytes| String::from_utf8(bytes).ok());
wire_as!(std::ffi::OsString, std::os::unix::ffi::OsStringExt::into_vec, |bytes| {
    Some(std::os::unix::ffi::OsStringExt::from_vec(bytes))
});

impl<T: Wire> Wire for Vec<T> {
    fn put(&self, out: &mut Vec<u8>) {
        (self.len() as u32).put(out);
        T::put_all(self, out);
    }
    fn take(input: &mut &[u8]) -> Option<Self> {
        T::take_all(u32::take(input)? as usize, input)
    }
}

impl<T: Wire> Wire for Option<T> {
    fn put(&self, out: &mut Vec<u8>) {
        self.is_some().put(out);
        T::put_all(self.as_slice(), out);
    }
    fn take(input: &mut &[u8]) -> Option<Self> {
        if bool::take(input)? { T::take(input).map(Some) } else { Some(None) }
    }
}

impl<T: Wire> Wire for Box<T> {
    fn put(&self, out: &mut Vec<u8>) {
        T::put(self, out);
    }
    fn take(input: &mut &[u8]) -> Option<Self> {
        T::take(input).map(Self::new)
    }
}

impl<A: Wire, B: Wire> Wire for (A, B) {
    fn put(&self, out: &mut Vec<u8>) {
        self.0.put(out);
        self.1.put(out);
    }
    fn take(input: &mut &[u8]) -> Option<Self> {
        Some((A::take(input)?, B::take(input)?))
    }
}

/// Declares a struct, or an enum with a tag byte for each variant, and its encoding.
macro_rules! wire {
    ($(#[$doc:meta])* struct $name:ident { $($(#[$fdoc:meta])* $field:ident: $type:ty,)* }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq, Default)]
        pub struct $name { $($(#[$fdoc])* pub $field: $type,)* }

        impl $crate::wire::Wire for $name {
            fn put(&self, out: &mut Vec<u8>) {
                $(self.$field.put(out);)*
            }
            fn take(input: &mut &[u8]) -> Option<Self> {
                Some(Self { $($field: $crate::wire::Wire::take(input)?,)* })
            }
        }
    };
    ($(#[$doc:meta])* enum $name:ident {
        $($(#[$vdoc:meta])* $tag:literal $variant:ident $({ $($field:ident: $type:ty),* })?,)*
    }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, PartialEq)]
        pub enum $name { $($(#[$vdoc])* $variant $({ $($field: $type),* })?,)* }

        impl $crate::wire::Wire for $name {
            fn put(&self, out: &mut Vec<u8>) {
                match self {
                    $(Self::$variant $({ $($field),* })? => {
                        out.push($tag);
                        $($($field.put(out);)*)?
                    })*
                }
            }
            fn take(input: &mut &[u8]) -> Option<Self> {
                match <u8 as $crate::wire::Wire>::take(input)? {
                    $($tag => Some(Self::$variant $({
                        $($field: $crate::wire::Wire::take(input)?),*
                    })?),)*
                    _ => None,
                }
            }
        }
    };
}
pub(crate) use wire;
