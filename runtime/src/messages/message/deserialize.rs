//! Reading a value in the [`format`](super::format).
//!
//! `deserialize_any` reads every kind of part. The other methods only try first for the tag that the
//! caller's type would have written, in code that is short enough to be inlined.

use std::any::type_name;
use std::ops::Range;

use serde::de::value::{BorrowedStrDeserializer, Error};
use serde::de::{self, DeserializeOwned, DeserializeSeed, Deserializer, Error as _, Visitor};

use super::format::*;

type Result<T> = std::result::Result<T, Error>;
type Names = &'static [&'static str];

pub fn from_bytes<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let mut reader = Reader { rest: bytes, ..Reader::default() };
    let after_value = reader.read_shapes()?;
    let value = T::deserialize(&mut reader)?;
    if reader.rest.len() == after_value { Ok(value) } else { Err(malformed()) }
}

#[cold]
fn malformed() -> Error {
    Error::custom("its bytes are not those of such a value")
}

#[derive(Default)]
struct Reader<'a> {
    rest: &'a [u8],
    names: Vec<&'a str>,
    /// Where each shape is in `names`.
    shapes: Vec<Range<usize>>,
    /// For the shapes whose numbers fit in a tag, the last reading that could take each in order.
    in_order: Vec<Option<Reading>>,
}

/// A type's request for a struct.
#[derive(Clone, Copy)]
struct Reading {
    fields: Names,
    /// The name of its visitor's type.
    visitor: &'static str,
}

impl Reading {
    #[inline]
    fn is(self, other: Self) -> bool {
        std::ptr::eq(self.fields, other.fields) && self.visitor.as_ptr() == other.visitor.as_ptr()
    }

    /// Whether serde derived the visitor. Those take the fields as a sequence too, but one that was
    /// written by hand need not.
    fn is_derived(self) -> bool {
        const NAME: &[u8] = b"__Visitor";
        self.visitor.as_bytes().windows(NAME.len()).rev().any(|word| word == NAME)
    }
}

impl<'a> Reader<'a> {
    /// Returns how many bytes follow the value.
    fn read_shapes(&mut self) -> Result<usize> {
        let all = self.rest;
        let (before, len) = all.split_last_chunk().ok_or_else(malformed)?;
        let start = before.len().checked_sub(u32::from_le_bytes(*len) as usize);
        let start = start.ok_or_else(malformed)?;
        self.rest = &before[start..];
        while !self.rest.is_empty() {
            let first = self.names.len();
            for _ in 0..self.numbered(SEQUENCE)? {
                let name = self.text()?;
                self.names.push(name);
            }
            self.names[first..].reverse();
            self.shapes.push(first..self.names.len());
        }
        self.rest = all;
        Ok(all.len() - start)
    }

    #[inline]
    fn take<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (first, rest) = self.rest.split_first_chunk().ok_or_else(malformed)?;
        self.rest = rest;
        Ok(*first)
    }

    /// Takes `tag` and the bytes after it, if it is next.
    #[inline]
    fn try_tagged<const N: usize>(&mut self, tag: u8) -> Option<[u8; N]> {
        let (first, rest) = self.rest.split_at_checked(1 + N)?;
        (first[0] == tag).then(|| self.rest = rest)?;
        first[1..].try_into().ok()
    }

    /// Takes an integer if it has this tag, and if a whole word can be loaded.
    #[inline]
    fn try_integer(&mut self, tag: u8) -> Option<u64> {
        let [found, word @ ..] = *self.rest.first_chunk::<9>()?;
        let width = usize::from(found.wrapping_sub(tag));
        (width <= WIDTH.into()).then(|| {
            self.rest = &self.rest[2 + width..];
            u64::from_le_bytes(word) & u64::MAX >> (56 - 8 * width)
        })
    }

    fn integer(&mut self, tag: u8) -> Result<u64> {
        let bytes = self.rest.split_off(..=usize::from(tag & WIDTH)).ok_or_else(malformed)?;
        Ok(bytes.iter().rfold(0, |number, byte| number << 8 | u64::from(*byte)))
    }

    /// Whether a tag that has a number is next.
    #[inline]
    fn is_at(&self, tag: u8) -> bool {
        self.rest.first().is_some_and(|found| found & !LONG == tag)
    }

    /// Takes such a tag, and returns its number.
    #[inline]
    fn numbered(&mut self, tag: u8) -> Result<usize> {
        let [found] = self.take()?;
        match found ^ tag {
            number @ ..LONG => Ok(number.into()),
            LONG => self.long_number(),
            _ => Err(malformed()),
        }
    }

    fn long_number(&mut self) -> Result<usize> {
        let mut number = 0;
        for shift in (0..usize::BITS).step_by(7) {
            let [byte] = self.take()?;
            number |= usize::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(number);
            }
        }
        Err(malformed())
    }

    #[inline]
    fn bytes(&mut self) -> Result<&'a [u8]> {
        let len = self.numbered(TEXT)?;
        self.rest.split_off(..len).ok_or_else(malformed)
    }

    #[inline]
    fn text(&mut self) -> Result<&'a str> {
        str::from_utf8(self.bytes()?).map_err(|_| malformed())
    }

    #[inline]
    fn shape(&mut self, tag: u8) -> Result<usize> {
        let shape = self.numbered(tag)?;
        if shape < self.shapes.len() { Ok(shape) } else { Err(malformed()) }
    }

    #[inline]
    fn variant_name(&mut self, tag: u8) -> Result<&'a str> {
        let shape = self.shape(tag)?;
        self.names.get(self.shapes[shape].start).copied().ok_or_else(malformed)
    }

    /// Gives `visit` the items, of which it must leave none.
    #[inline]
    fn items<T>(
        &mut self,
        count: usize,
        visit: impl FnOnce(&mut Items<'_, 'a>) -> Result<T>,
    ) -> Result<T> {
        let mut items = Items { reader: self, left: count };
        let value = visit(&mut items)?;
        if items.left == 0 { Ok(value) } else { Err(malformed()) }
    }

    /// Gives `visitor` a map from the names of a shape to the values that follow.
    fn fields_by_name<V: Visitor<'a>>(&mut self, shape: usize, visitor: V) -> Result<V::Value> {
        let mut fields = Fields { names: self.shapes[shape].clone(), reader: self };
        let value = visitor.visit_map(&mut fields)?;
        if fields.names.is_empty() { Ok(value) } else { Err(malformed()) }
    }

    /// Takes a struct's tag if its values can go to the visitor as a sequence, which is faster than a
    /// map. They must be just the visitor's fields, in order.
    #[inline]
    fn try_in_order(&mut self, reading: Reading) -> bool {
        if let [tag, rest @ ..] = self.rest
            && let Some(Some(known)) = self.in_order.get(usize::from(tag ^ STRUCT))
            && known.is(reading)
        {
            self.rest = rest;
            return true;
        }
        self.compare_fields(reading.fields, reading.visitor)
    }

    #[cold]
    fn compare_fields(&mut self, fields: Names, visitor: &'static str) -> bool {
        let reading = Reading { fields, visitor };
        let before = self.rest;
        if self.is_at(STRUCT)
            && let Ok(shape) = self.shape(STRUCT)
            && self.names[self.shapes[shape].clone()] == *fields
            && reading.is_derived()
        {
            self.in_order.resize(self.shapes.len().min(LONG.into()), None);
            if let Some(known) = self.in_order.get_mut(shape) {
                *known = Some(reading);
            }
            return true;
        }
        self.rest = before;
        false
    }
}

#[inline]
fn signed(number: u64) -> i64 {
    (number >> 1) as i64 ^ -((number & 1) as i64)
}

/// Defines methods that give what `$try` finds to `$visit`, or else leave it to `deserialize_any`.
macro_rules! expecting {
    ($($method:ident: $try:ident($tag:ident) => $visit:ident($convert:expr);)*) => {$(
        #[inline]
        fn $method<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
            match self.$try($tag) {
                Some(found) => visitor.$visit($convert(found)),
                None => self.deserialize_any(visitor),
            }
        }
    )*};
}

impl<'a> Deserializer<'a> for &mut Reader<'a> {
    type Error = Error;

    #[inline(never)]
    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        let tag = *self.rest.first().ok_or_else(malformed)?;
        match tag & !LONG {
            TEXT => return visitor.visit_borrowed_str(self.text()?),
            SEQUENCE => return self.deserialize_seq(visitor),
            MAP => return self.deserialize_map(visitor),
            STRUCT => return self.shape(STRUCT).and_then(|it| self.fields_by_name(it, visitor)),
            UNIT_VARIANT => return visitor.visit_borrowed_str(self.variant_name(UNIT_VARIANT)?),
            VARIANT => return self.shape(VARIANT).and_then(|it| self.fields_by_name(it, visitor)),
            _ => self.rest = &self.rest[1..],
        }
        match tag {
            U16..U32 => visitor.visit_u16(self.integer(tag)? as u16),
            U32..U64 => visitor.visit_u32(self.integer(tag)? as u32),
            U64..I16 => visitor.visit_u64(self.integer(tag)?),
            I16..I32 => visitor.visit_i16(signed(self.integer(tag)?) as i16),
            I32..I64 => visitor.visit_i32(signed(self.integer(tag)?) as i32),
            I64..U8 => visitor.visit_i64(signed(self.integer(tag)?)),
            U8 => visitor.visit_u8(u8::from_le_bytes(self.take()?)),
            I8 => visitor.visit_i8(i8::from_le_bytes(self.take()?)),
            U128 => visitor.visit_u128(u128::from_le_bytes(self.take()?)),
            I128 => visitor.visit_i128(i128::from_le_bytes(self.take()?)),
            F32 => visitor.visit_f32(f32::from_le_bytes(self.take()?)),
            F64 => visitor.visit_f64(f64::from_le_bytes(self.take()?)),
            BOOL => visitor.visit_bool(self.take()? != [0]),
            CHAR => {
                let code = u32::from_le_bytes(self.take()?);
                visitor.visit_char(char::from_u32(code).ok_or_else(malformed)?)
            }
            UNIT => visitor.visit_unit(),
            NONE => visitor.visit_none(),
            SOME => visitor.visit_some(self),
            BYTES => visitor.visit_borrowed_bytes(self.bytes()?),
            _ => Err(malformed()),
        }
    }

    expecting! {
        deserialize_u16: try_integer(U16) => visit_u16(|number| number as u16);
        deserialize_u32: try_integer(U32) => visit_u32(|number| number as u32);
        deserialize_u64: try_integer(U64) => visit_u64(u64::from);
        deserialize_i16: try_integer(I16) => visit_i16(|number| signed(number) as i16);
        deserialize_i32: try_integer(I32) => visit_i32(|number| signed(number) as i32);
        deserialize_i64: try_integer(I64) => visit_i64(signed);
        deserialize_u8: try_tagged(U8) => visit_u8(u8::from_le_bytes);
        deserialize_i8: try_tagged(I8) => visit_i8(i8::from_le_bytes);
        deserialize_f32: try_tagged(F32) => visit_f32(f32::from_le_bytes);
        deserialize_f64: try_tagged(F64) => visit_f64(f64::from_le_bytes);
        deserialize_bool: try_tagged(BOOL) => visit_bool(|[byte]: [u8; 1]| byte != 0);
    }

    #[inline]
    fn deserialize_string<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        if !self.is_at(TEXT) {
            return self.deserialize_any(visitor);
        }
        visitor.visit_borrowed_str(self.text()?)
    }

    #[inline]
    fn deserialize_identifier<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        self.deserialize_string(visitor)
    }

    /// A field may be written bare, by `serialize_with`, and read as an option.
    #[inline]
    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        if let Some([]) = self.try_tagged(NONE) {
            return visitor.visit_none();
        }
        self.try_tagged::<0>(SOME);
        visitor.visit_some(self)
    }

    #[inline]
    fn deserialize_newtype_struct<V: Visitor<'a>>(self, _: &str, visitor: V) -> Result<V::Value> {
        visitor.visit_newtype_struct(self)
    }

    #[inline]
    fn deserialize_seq<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        if !self.is_at(SEQUENCE) {
            return self.deserialize_any(visitor);
        }
        let count = self.numbered(SEQUENCE)?;
        self.items(count, |items| visitor.visit_seq(items))
    }

    /// With a count that the compiler knows, the visitor's checks for the end fall away.
    #[inline]
    fn deserialize_tuple<V: Visitor<'a>>(self, len: usize, visitor: V) -> Result<V::Value> {
        if len >= LONG.into() || self.try_tagged::<0>(SEQUENCE + len as u8).is_none() {
            return self.deserialize_any(visitor);
        }
        self.items(len, |items| visitor.visit_seq(items))
    }

    #[inline]
    fn deserialize_tuple_struct<V: Visitor<'a>>(
        self,
        _: &str,
        len: usize,
        visitor: V,
    ) -> Result<V::Value> {
        self.deserialize_tuple(len, visitor)
    }

    fn deserialize_map<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        if !self.is_at(MAP) {
            return self.deserialize_any(visitor);
        }
        let count = self.numbered(MAP)?;
        self.items(count, |items| visitor.visit_map(items))
    }

    #[inline]
    fn deserialize_struct<V: Visitor<'a>>(
        self,
        _: &str,
        fields: Names,
        visitor: V,
    ) -> Result<V::Value> {
        if !self.try_in_order(Reading { fields, visitor: type_name::<V>() }) {
            return self.deserialize_any(visitor);
        }
        self.items(fields.len(), |items| visitor.visit_seq(items))
    }

    #[inline]
    fn deserialize_enum<V: Visitor<'a>>(self, _: &str, _: Names, visitor: V) -> Result<V::Value> {
        visitor.visit_enum(Variant { reader: self, has_contents: false })
    }

    serde::forward_to_deserialize_any! {
        <W: Visitor<'a>>
        i128 u128 char str bytes byte_buf unit unit_struct ignored_any
    }
}

/// The inside of a sequence or a map.
struct Items<'r, 'a> {
    reader: &'r mut Reader<'a>,
    left: usize,
}

impl<'a> de::SeqAccess<'a> for Items<'_, 'a> {
    type Error = Error;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        let Some(left) = self.left.checked_sub(1) else { return Ok(None) };
        self.left = left;
        seed.deserialize(&mut *self.reader).map(Some)
    }

    #[inline]
    fn size_hint(&self) -> Option<usize> {
        Some(self.left.min(self.reader.rest.len()))
    }
}

impl<'a> de::MapAccess<'a> for Items<'_, 'a> {
    type Error = Error;

    #[inline]
    fn next_key_seed<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        de::SeqAccess::next_element_seed(self, seed)
    }

    #[inline]
    fn next_value_seed<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Result<S::Value> {
        seed.deserialize(&mut *self.reader)
    }

    fn size_hint(&self) -> Option<usize> {
        de::SeqAccess::size_hint(self)
    }
}

/// The inside of a struct, as a map.
struct Fields<'r, 'a> {
    reader: &'r mut Reader<'a>,
    names: Range<usize>,
}

impl<'a> de::MapAccess<'a> for Fields<'_, 'a> {
    type Error = Error;

    #[inline]
    fn next_key_seed<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        let Some(name) = self.names.next() else { return Ok(None) };
        seed.deserialize(BorrowedStrDeserializer::new(self.reader.names[name])).map(Some)
    }

    #[inline]
    fn next_value_seed<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Result<S::Value> {
        seed.deserialize(&mut *self.reader)
    }

    fn size_hint(&self) -> Option<usize> {
        Some(self.names.len())
    }
}

struct Variant<'r, 'a> {
    reader: &'r mut Reader<'a>,
    has_contents: bool,
}

impl<'r, 'a> Variant<'r, 'a> {
    #[inline]
    fn contents(self) -> Result<&'r mut Reader<'a>> {
        if self.has_contents { Ok(self.reader) } else { Err(malformed()) }
    }
}

impl<'a> de::EnumAccess<'a> for Variant<'_, 'a> {
    type Error = Error;
    type Variant = Self;

    #[inline]
    fn variant_seed<S: DeserializeSeed<'a>>(self, seed: S) -> Result<(S::Value, Self)> {
        let reader = self.reader;
        let tag = reader.rest.first().ok_or_else(malformed)? & !LONG;
        let has_contents = !matches!(tag, UNIT_VARIANT | TEXT);
        let variant = match tag {
            UNIT_VARIANT | VARIANT | STRUCT => {
                seed.deserialize(BorrowedStrDeserializer::<Error>::new(reader.variant_name(tag)?))
            }
            _ if tag == TEXT || reader.numbered(MAP)? == 1 => seed.deserialize(&mut *reader),
            _ => Err(malformed()),
        };
        Ok((variant?, Self { reader, has_contents }))
    }
}

impl<'a> de::VariantAccess<'a> for Variant<'_, 'a> {
    type Error = Error;

    #[inline]
    fn unit_variant(self) -> Result<()> {
        if self.has_contents { de::Deserialize::deserialize(self.reader) } else { Ok(()) }
    }

    #[inline]
    fn newtype_variant_seed<S: DeserializeSeed<'a>>(self, seed: S) -> Result<S::Value> {
        seed.deserialize(self.contents()?)
    }

    #[inline]
    fn tuple_variant<V: Visitor<'a>>(self, len: usize, visitor: V) -> Result<V::Value> {
        self.contents()?.deserialize_tuple(len, visitor)
    }

    #[inline]
    fn struct_variant<V: Visitor<'a>>(self, fields: Names, visitor: V) -> Result<V::Value> {
        self.contents()?.deserialize_struct("", fields, visitor)
    }
}

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn damaged_bytes_give_an_error_or_a_value_and_never_a_panic(place: proptest::sample::Index, byte: u8) {
        type Value = Vec<(std::result::Result<i64, String>, Range<u16>, Option<char>)>;
        let value: Value = vec![(Ok(-300), 1..9, None), (Err("no".into()), 0..0, Some('x')), (Ok(0), 2..3, None)];
        let mut bytes = Vec::new();
        super::serialize::to_bytes(&value, &mut bytes).unwrap();
        assert!(from_bytes::<Value>(&bytes[..place.index(bytes.len())]).is_err());
        let is_same = std::mem::replace(place.get_mut(&mut bytes), byte) == byte;
        assert!(from_bytes::<Value>(&bytes) == Ok(value) || !is_same);
        assert!(from_bytes::<de::IgnoredAny>(&bytes).is_ok() || !is_same);
    }
}
