//! Writing a value with its description: a tag for each part, and the names of fields and variants.
//!
//! Skipped fields, tagged and untagged enums and `flatten` need a description. The usual formats that
//! have one, JSON, CBOR and MessagePack, write `Some(x)` as `x`, and so turn `Some(None)` and
//! `Some(())` into `None`. This one has a tag for `Some`.

use serde::de::value::Error;
use serde::ser::{self, Serialize};

/// What follows a tag is: for a number, its bytes; for text or bytes, a length and those; for a
/// sequence or a map, the expected count, the items and `END`. A struct is a map, and a variant is
/// its name, or a map from that to its contents.
pub mod tag {
    macro_rules! tags {
        ($($name:ident)*) => {
            #[allow(clippy::upper_case_acronyms, reason = "they are the constants' names")]
            enum Numbered { $($name),* }
            $(pub const $name: u8 = Numbered::$name as u8;)*
        };
    }

    tags!(END UNIT NONE SOME FALSE TRUE CHAR TEXT BYTES SEQUENCE MAP);

    /// That of the first of [`with_numbers`]. The others follow.
    pub const NUMBERS: u8 = MAP + 1;
}

/// Gives a macro each type of number, with its place among the tags and its methods in serde.
macro_rules! with_numbers {
    ($apply:ident) => {
        $apply! {
            0 u8 serialize_u8 visit_u8, 1 u16 serialize_u16 visit_u16,
            2 u32 serialize_u32 visit_u32, 3 u64 serialize_u64 visit_u64,
            4 u128 serialize_u128 visit_u128, 5 i8 serialize_i8 visit_i8,
            6 i16 serialize_i16 visit_i16, 7 i32 serialize_i32 visit_i32,
            8 i64 serialize_i64 visit_i64, 9 i128 serialize_i128 visit_i128,
            10 f32 serialize_f32 visit_f32, 11 f64 serialize_f64 visit_f64
        }
    };
}
pub(super) use with_numbers;

type Done = Result<(), Error>;
type Name = &'static str;

pub fn to_bytes(value: &impl Serialize, bytes: &mut Vec<u8>) -> Done {
    value.serialize(Writer { bytes, ends: 0 })
}

struct Writer<'a> {
    bytes: &'a mut Vec<u8>,
    /// The sequences and maps that it has opened.
    ends: usize,
}

impl Writer<'_> {
    #[inline]
    fn tagged(self, tag: u8, bytes: &[u8]) -> Done {
        self.bytes.push(tag);
        self.bytes.extend_from_slice(bytes);
        Ok(())
    }

    /// The count goes seven bits at a time, from the lowest.
    #[inline]
    fn counted(&mut self, tag: u8, mut count: usize) {
        self.bytes.push(tag);
        while count >= 0x80 {
            self.bytes.push(count as u8 | 0x80);
            count >>= 7;
        }
        self.bytes.push(count as u8);
    }

    #[inline]
    fn run(mut self, tag: u8, bytes: &[u8]) -> Done {
        self.counted(tag, bytes.len());
        self.bytes.extend_from_slice(bytes);
        Ok(())
    }

    #[inline]
    fn open(mut self, tag: u8, count: usize) -> Result<Self, Error> {
        self.counted(tag, count);
        Ok(Self { ends: self.ends + 1, ..self })
    }

    fn open_variant(self, variant: Name) -> Result<Self, Error> {
        let mut map = self.open(tag::MAP, 1)?;
        map.item(variant).map(|()| map)
    }

    #[inline]
    fn item<T: Serialize + ?Sized>(&mut self, value: &T) -> Done {
        value.serialize(Writer { bytes: self.bytes, ends: 0 })
    }

    #[inline]
    fn close(self) -> Done {
        self.bytes.extend(std::iter::repeat_n(tag::END, self.ends));
        Ok(())
    }
}

macro_rules! write_numbers {
    ($($place:literal $number:ident $serialize:ident $visit:ident),*) => {$(
        #[inline]
        fn $serialize(self, number: $number) -> Done {
            self.tagged(tag::NUMBERS + $place, &number.to_le_bytes())
        }
    )*};
}

/// It counts as readable by people, which is serde's default. Where serde buffers a value, as for
/// `flatten`, it assumes so, and types such as addresses could not be read back otherwise.
impl ser::Serializer for Writer<'_> {
    type Ok = ();
    type Error = Error;
    type SerializeSeq = Self;
    type SerializeTuple = Self;
    type SerializeTupleStruct = Self;
    type SerializeTupleVariant = Self;
    type SerializeMap = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    with_numbers!(write_numbers);

    fn serialize_bool(self, value: bool) -> Done {
        self.tagged(if value { tag::TRUE } else { tag::FALSE }, &[])
    }

    fn serialize_char(self, value: char) -> Done {
        self.tagged(tag::CHAR, &u32::from(value).to_le_bytes())
    }

    #[inline]
    fn serialize_str(self, text: &str) -> Done {
        self.run(tag::TEXT, text.as_bytes())
    }

    fn serialize_bytes(self, bytes: &[u8]) -> Done {
        self.run(tag::BYTES, bytes)
    }

    fn serialize_none(self) -> Done {
        self.tagged(tag::NONE, &[])
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Done {
        self.bytes.push(tag::SOME);
        value.serialize(self)
    }

    fn serialize_unit(self) -> Done {
        self.tagged(tag::UNIT, &[])
    }

    fn serialize_unit_struct(self, _: Name) -> Done {
        self.serialize_unit()
    }

    fn serialize_unit_variant(self, _: Name, _: u32, variant: Name) -> Done {
        self.serialize_str(variant)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: Name, value: &T) -> Done {
        value.serialize(self)
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: Name,
        _: u32,
        variant: Name,
        value: &T,
    ) -> Done {
        let mut map = self.open_variant(variant)?;
        map.item(value)?;
        map.close()
    }

    fn serialize_seq(self, len: Option<usize>) -> Result<Self, Error> {
        self.open(tag::SEQUENCE, len.unwrap_or(0))
    }

    fn serialize_tuple(self, len: usize) -> Result<Self, Error> {
        self.open(tag::SEQUENCE, len)
    }

    fn serialize_tuple_struct(self, _: Name, len: usize) -> Result<Self, Error> {
        self.open(tag::SEQUENCE, len)
    }

    fn serialize_tuple_variant(self, _: Name, _: u32, of: Name, len: usize) -> Result<Self, Error> {
        self.open_variant(of)?.open(tag::SEQUENCE, len)
    }

    fn serialize_map(self, len: Option<usize>) -> Result<Self, Error> {
        self.open(tag::MAP, len.unwrap_or(0))
    }

    fn serialize_struct(self, _: Name, len: usize) -> Result<Self, Error> {
        self.open(tag::MAP, len)
    }

    fn serialize_struct_variant(
        self,
        _: Name,
        _: u32,
        of: Name,
        len: usize,
    ) -> Result<Self, Error> {
        self.open_variant(of)?.open(tag::MAP, len)
    }
}

macro_rules! compounds {
    ($($compound:ident $($method:ident($($key:ident)?))+;)*) => {$(
        impl ser::$compound for Writer<'_> {
            type Ok = ();
            type Error = Error;

            $(#[inline]
            fn $method<T: Serialize + ?Sized>(&mut self, $($key: Name,)? value: &T) -> Done {
                $(self.item($key)?;)?
                self.item(value)
            })+

            #[inline]
            fn end(self) -> Done {
                self.close()
            }
        }
    )*};
}

compounds! {
    SerializeSeq serialize_element();
    SerializeTuple serialize_element();
    SerializeTupleStruct serialize_field();
    SerializeTupleVariant serialize_field();
    SerializeMap serialize_key() serialize_value();
    SerializeStruct serialize_field(key);
    SerializeStructVariant serialize_field(key);
}
