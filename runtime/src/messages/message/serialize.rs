//! Writing a value in the [`format`](super::format).

use serde::de::value::Error;
use serde::ser::{self, Error as _, Serialize, SerializeSeq};

use super::format::*;
use super::shapes::{Link, Shapes};

type Done = Result<(), Error>;
type Name = &'static str;

/// Shapes pay only if they recur. That is expected after this many bytes, or once a collection of
/// [`SEVERAL`] items has begun.
const SHORT: usize = 256;
const SEVERAL: usize = 3;

/// The most bytes that are reserved in advance for each item of a collection.
const USUAL_ITEM: usize = 256;

/// Adds `value` to the end of `bytes`.
pub fn to_bytes(value: &impl Serialize, bytes: &mut Vec<u8>) -> Done {
    let shapes_from = bytes.len() + SHORT;
    let mut writer =
        Writer { bytes: std::mem::take(bytes), shapes: Shapes::default(), shapes_from };
    let done = value.serialize(&mut writer).and_then(|()| writer.write_shapes());
    *bytes = writer.bytes;
    done
}

struct Writer {
    bytes: Vec<u8>,
    shapes: Shapes,
    /// Until there are this many bytes, names are written where they occur.
    shapes_from: usize,
}

impl Writer {
    /// The tag and the bytes go together, so that the capacity is checked once.
    #[inline]
    fn tagged<const N: usize>(&mut self, tag: u8, bytes: [u8; N]) -> Done {
        let mut all = [tag; 17];
        all[1..=N].copy_from_slice(&bytes);
        self.bytes.extend_from_slice(&all[..=N]);
        Ok(())
    }

    #[inline]
    fn unsigned(&mut self, tag: u8, number: u64) -> Done {
        let width = (number | 1).ilog2() as u8 / 8;
        let end = self.bytes.len() + 2 + usize::from(width);
        self.tagged(tag + width, number.to_le_bytes())?;
        self.bytes.truncate(end);
        Ok(())
    }

    #[inline]
    fn signed(&mut self, tag: u8, number: i64) -> Done {
        self.unsigned(tag, (number << 1 ^ number >> 63) as u64)
    }

    #[inline]
    fn numbered(&mut self, tag: u8, number: usize) {
        if number < LONG.into() {
            self.bytes.push(tag + number as u8);
        } else {
            self.long_numbered(tag, number);
        }
    }

    fn long_numbered(&mut self, tag: u8, mut number: usize) {
        self.bytes.push(tag + LONG);
        while number >= 0x80 {
            self.bytes.push(number as u8 | 0x80);
            number >>= 7;
        }
        self.bytes.push(number as u8);
    }

    /// Changes the number of the tag that is at `start`.
    #[inline]
    fn renumber(&mut self, start: usize, number: usize) {
        let tag = &mut self.bytes[start];
        if number < LONG.into() && *tag & LONG != LONG {
            *tag = *tag & !LONG | number as u8;
        } else {
            self.renumber_long(start, number);
        }
    }

    fn renumber_long(&mut self, start: usize, number: usize) {
        let tag = self.bytes[start];
        let old_len = match tag & LONG {
            LONG => 2 + self.bytes[start + 1..].iter().take_while(|byte| **byte >= 0x80).count(),
            _ => 1,
        };
        let end = self.bytes.len();
        self.numbered(tag & !LONG, number);
        let new_len = self.bytes.len() - end;
        self.bytes[start..].rotate_right(new_len);
        self.bytes.drain(start + new_len..start + new_len + old_len);
    }

    #[inline]
    fn text(&mut self, bytes: &[u8]) {
        self.numbered(TEXT, bytes.len());
        self.bytes.extend_from_slice(bytes);
    }

    #[inline]
    fn variant(&mut self, tag: u8, name: Name) -> &mut Self {
        if self.bytes.len() >= self.shapes_from {
            let path = self.shapes.extend(Shapes::root(name), name);
            let shape = self.shapes.number(path);
            self.numbered(tag, shape);
        } else {
            self.bytes.extend((tag == VARIANT).then_some(MAP + 1));
            self.name(name);
        }
        self
    }

    #[inline(never)]
    fn name(&mut self, name: Name) {
        self.text(name.as_bytes());
    }

    #[inline]
    fn collection(&mut self, tag: u8, len: Option<usize>) -> Result<Items<'_>, Error> {
        if len >= Some(SEVERAL) {
            self.shapes_from = 0;
        }
        self.items(tag, len.unwrap_or(0))
    }

    #[inline]
    fn items(&mut self, tag: u8, expected: usize) -> Result<Items<'_>, Error> {
        let start = self.bytes.len();
        self.numbered(tag, expected);
        Ok(Items { writer: self, start, expected, count: 0 })
    }

    #[inline]
    fn fields(&mut self, name: Name) -> Result<Fields<'_>, Error> {
        let start = self.bytes.len();
        let path = (start >= self.shapes_from).then(|| Shapes::root(name));
        self.bytes.push(if path.is_some() { STRUCT } else { MAP });
        Ok(Fields { writer: self, start, path, count: 0 })
    }

    fn write_shapes(&mut self) -> Done {
        let start = self.bytes.len();
        for names in std::mem::take(&mut self.shapes).all() {
            self.numbered(SEQUENCE, names.clone().count());
            names.for_each(|name| self.name(name));
        }
        let len = u32::try_from(self.bytes.len() - start)
            .map_err(|_| Error::custom("the names of its fields take over 4 GiB"))?;
        self.bytes.extend_from_slice(&len.to_le_bytes());
        Ok(())
    }
}

macro_rules! numbers {
    ($($method:ident($number:ident: $type:ty) => $write:ident($tag:ident, $bytes:expr);)*) => {$(
        #[inline]
        fn $method(self, $number: $type) -> Done {
            self.$write($tag, $bytes)
        }
    )*};
}

/// It counts as readable by people, which is serde's default. Where serde buffers a value, as for
/// `flatten`, it assumes so, and types such as addresses could not be read back otherwise.
impl<'w> ser::Serializer for &'w mut Writer {
    type Ok = ();
    type Error = Error;
    type SerializeSeq = Items<'w>;
    type SerializeTuple = Items<'w>;
    type SerializeTupleStruct = Items<'w>;
    type SerializeTupleVariant = Items<'w>;
    type SerializeMap = Items<'w>;
    type SerializeStruct = Fields<'w>;
    type SerializeStructVariant = Fields<'w>;

    numbers! {
        serialize_u16(number: u16) => unsigned(U16, number.into());
        serialize_u32(number: u32) => unsigned(U32, number.into());
        serialize_u64(number: u64) => unsigned(U64, number);
        serialize_i16(number: i16) => signed(I16, number.into());
        serialize_i32(number: i32) => signed(I32, number.into());
        serialize_i64(number: i64) => signed(I64, number);
        serialize_u8(number: u8) => tagged(U8, number.to_le_bytes());
        serialize_i8(number: i8) => tagged(I8, number.to_le_bytes());
        serialize_u128(number: u128) => tagged(U128, number.to_le_bytes());
        serialize_i128(number: i128) => tagged(I128, number.to_le_bytes());
        serialize_f32(number: f32) => tagged(F32, number.to_le_bytes());
        serialize_f64(number: f64) => tagged(F64, number.to_le_bytes());
        serialize_bool(value: bool) => tagged(BOOL, [value.into()]);
        serialize_char(value: char) => tagged(CHAR, u32::from(value).to_le_bytes());
    }

    #[inline]
    fn serialize_str(self, text: &str) -> Done {
        self.text(text.as_bytes());
        Ok(())
    }

    fn serialize_bytes(self, bytes: &[u8]) -> Done {
        self.bytes.push(BYTES);
        self.text(bytes);
        Ok(())
    }

    #[inline]
    fn serialize_none(self) -> Done {
        self.tagged(NONE, [])
    }

    #[inline]
    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Done {
        self.bytes.push(SOME);
        value.serialize(self)
    }

    #[inline]
    fn serialize_unit(self) -> Done {
        self.tagged(UNIT, [])
    }

    #[inline]
    fn serialize_unit_struct(self, _: Name) -> Done {
        self.serialize_unit()
    }

    #[inline]
    fn serialize_unit_variant(self, _: Name, _: u32, variant: Name) -> Done {
        self.variant(UNIT_VARIANT, variant);
        Ok(())
    }

    #[inline]
    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, _: Name, value: &T) -> Done {
        value.serialize(self)
    }

    #[inline]
    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: Name,
        _: u32,
        variant: Name,
        value: &T,
    ) -> Done {
        value.serialize(self.variant(VARIANT, variant))
    }

    #[inline]
    fn serialize_seq(self, len: Option<usize>) -> Result<Items<'w>, Error> {
        self.collection(SEQUENCE, len)
    }

    /// The first item shows how much room the others are likely to need.
    #[inline]
    fn collect_seq<I: IntoIterator<Item: Serialize>>(self, all: I) -> Done {
        let mut all = all.into_iter();
        let (least, most) = all.size_hint();
        let mut items = self.serialize_seq(most.filter(|most| *most == least))?;
        if least > SHORT
            && let Some(first) = all.next()
        {
            items.serialize_element(&first)?;
            let each = (items.writer.bytes.len() - items.start).min(USUAL_ITEM);
            let _ = items.writer.bytes.try_reserve(least.saturating_mul(each + each / 8));
        }
        all.try_for_each(|item| items.serialize_element(&item))?;
        items.end()
    }

    #[inline]
    fn serialize_tuple(self, len: usize) -> Result<Items<'w>, Error> {
        self.items(SEQUENCE, len)
    }

    #[inline]
    fn serialize_tuple_struct(self, _: Name, len: usize) -> Result<Items<'w>, Error> {
        self.items(SEQUENCE, len)
    }

    #[inline]
    fn serialize_tuple_variant(
        self,
        _: Name,
        _: u32,
        variant: Name,
        len: usize,
    ) -> Result<Items<'w>, Error> {
        self.variant(VARIANT, variant).items(SEQUENCE, len)
    }

    #[inline]
    fn serialize_map(self, len: Option<usize>) -> Result<Items<'w>, Error> {
        self.collection(MAP, len)
    }

    #[inline]
    fn serialize_struct(self, name: Name, _: usize) -> Result<Fields<'w>, Error> {
        self.fields(name)
    }

    #[inline]
    fn serialize_struct_variant(
        self,
        _: Name,
        _: u32,
        variant: Name,
        _: usize,
    ) -> Result<Fields<'w>, Error> {
        self.variant(VARIANT, variant).fields(variant)
    }
}

/// A sequence or a map that is being written. Its count may not have been known at its start.
struct Items<'w> {
    writer: &'w mut Writer,
    start: usize,
    expected: usize,
    count: usize,
}

macro_rules! items {
    ($($compound:ident { $($method:ident counts $count:literal),+ })*) => {$(
        impl ser::$compound for Items<'_> {
            type Ok = ();
            type Error = Error;

            $(#[inline]
            fn $method<T: Serialize + ?Sized>(&mut self, value: &T) -> Done {
                self.count += $count;
                value.serialize(&mut *self.writer)
            })+

            #[inline]
            fn end(self) -> Done {
                if self.count != self.expected {
                    self.writer.renumber(self.start, self.count);
                }
                Ok(())
            }
        }
    )*};
}

items! {
    SerializeSeq { serialize_element counts 1 }
    SerializeTuple { serialize_element counts 1 }
    SerializeTupleStruct { serialize_field counts 1 }
    SerializeTupleVariant { serialize_field counts 1 }
    SerializeMap { serialize_key counts 0, serialize_value counts 1 }
}

/// A struct that is being written. Its shape is known only at its end.
struct Fields<'w> {
    writer: &'w mut Writer,
    start: usize,
    /// Its names so far, unless it is written as a map.
    path: Option<Link>,
    /// The entries of that map.
    count: usize,
}

macro_rules! fields {
    ($($compound:ident)*) => {$(
        impl ser::$compound for Fields<'_> {
            type Ok = ();
            type Error = Error;

            #[inline]
            fn serialize_field<T: Serialize + ?Sized>(&mut self, name: Name, value: &T) -> Done {
                if let Some(path) = &mut self.path {
                    *path = self.writer.shapes.extend(*path, name);
                } else {
                    self.count += 1;
                    self.writer.name(name);
                }
                value.serialize(&mut *self.writer)
            }

            #[inline]
            fn end(self) -> Done {
                let number = self.path.map_or(self.count, |path| self.writer.shapes.number(path));
                self.writer.renumber(self.start, number);
                Ok(())
            }
        }
    )*};
}

fields!(SerializeStruct SerializeStructVariant);
