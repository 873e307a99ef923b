//! Reading what [`serialize`](super::serialize) wrote.

use serde::de::value::{Error, MapAccessDeserializer};
use serde::de::{self, DeserializeOwned, DeserializeSeed, Error as _, IntoDeserializer, Visitor};

use super::serialize::{tag, with_numbers};

type Result<T> = std::result::Result<T, Error>;

pub fn from_bytes<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let mut reader = Reader(bytes);
    let value = T::deserialize(&mut reader)?;
    if reader.0.is_empty() { Ok(value) } else { Err(malformed()) }
}

#[cold]
fn malformed() -> Error {
    Error::custom("its bytes are not those of such a value")
}

struct Reader<'a>(&'a [u8]);

/// The inside of a sequence or a map, and its expected count.
struct Items<'r, 'a>(&'r mut Reader<'a>, usize);

impl<'a> Reader<'a> {
    #[inline]
    fn take<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (first, rest) = self.0.split_first_chunk().ok_or_else(malformed)?;
        self.0 = rest;
        Ok(*first)
    }

    /// Takes `tag` if it is next.
    #[inline]
    fn skip(&mut self, tag: u8) -> bool {
        self.0.strip_prefix(&[tag]).map(|rest| self.0 = rest).is_some()
    }

    #[inline]
    fn count(&mut self) -> Result<usize> {
        let mut count = 0;
        for shift in (0..usize::BITS).step_by(7) {
            let [byte] = self.take()?;
            count |= usize::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(count);
            }
        }
        Err(malformed())
    }

    #[inline]
    fn run(&mut self) -> Result<&'a [u8]> {
        let len = self.count()?;
        self.0.split_off(..len).ok_or_else(malformed)
    }

    #[inline]
    fn text(&mut self) -> Result<&'a str> {
        str::from_utf8(self.run()?).map_err(Error::custom)
    }

    /// Gives `visit` the items, of which it must leave none.
    #[inline]
    fn items<T>(&mut self, visit: impl FnOnce(Items<'_, 'a>) -> Result<T>) -> Result<T> {
        let count = self.count()?.min(self.0.len());
        let value = visit(Items(self, count))?;
        if self.skip(tag::END) { Ok(value) } else { Err(malformed()) }
    }
}

impl<'a> de::Deserializer<'a> for &mut Reader<'a> {
    type Error = Error;

    #[inline]
    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        let [found] = self.take()?;
        macro_rules! read_numbers {
            ($($place:literal $number:ident $serialize:ident $visit:ident),*) => {
                match found - tag::NUMBERS {
                    $($place => visitor.$visit($number::from_le_bytes(self.take()?)),)*
                    _ => Err(malformed()),
                }
            };
        }
        match found {
            tag::END => Err(malformed()),
            tag::UNIT => visitor.visit_unit(),
            tag::NONE => visitor.visit_none(),
            tag::SOME => visitor.visit_some(self),
            tag::FALSE | tag::TRUE => visitor.visit_bool(found == tag::TRUE),
            tag::CHAR => {
                let code = u32::from_le_bytes(self.take()?);
                visitor.visit_char(char::from_u32(code).ok_or_else(malformed)?)
            }
            tag::TEXT => visitor.visit_borrowed_str(self.text()?),
            tag::BYTES => visitor.visit_borrowed_bytes(self.run()?),
            tag::SEQUENCE => self.items(|items| visitor.visit_seq(items)),
            tag::MAP => self.items(|items| visitor.visit_map(items)),
            tag::NUMBERS.. => with_numbers!(read_numbers),
        }
    }

    /// A field may be written bare, by `serialize_with`, and read as an option.
    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value> {
        if self.skip(tag::NONE) {
            return visitor.visit_none();
        }
        self.skip(tag::SOME);
        visitor.visit_some(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'a>>(self, _: &str, visitor: V) -> Result<V::Value> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'a>>(self, _: &str, _: &[&str], visitor: V) -> Result<V::Value> {
        match self.take()? {
            [tag::TEXT] => visitor.visit_enum(self.text()?.into_deserializer()),
            [tag::MAP] => self.items(|items| visitor.visit_enum(MapAccessDeserializer::new(items))),
            _ => Err(malformed()),
        }
    }

    serde::forward_to_deserialize_any! {
        <W: Visitor<'a>>
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf unit
        unit_struct seq tuple tuple_struct map struct identifier ignored_any
    }
}

impl<'a> de::SeqAccess<'a> for Items<'_, 'a> {
    type Error = Error;

    #[inline]
    fn next_element_seed<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        if self.0.0.first() == Some(&tag::END) {
            return Ok(None);
        }
        self.1 = self.1.saturating_sub(1);
        seed.deserialize(&mut *self.0).map(Some)
    }

    fn size_hint(&self) -> Option<usize> {
        Some(self.1).filter(|left| *left > 0)
    }
}

impl<'a> de::MapAccess<'a> for Items<'_, 'a> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        de::SeqAccess::next_element_seed(self, seed)
    }

    fn next_value_seed<S: DeserializeSeed<'a>>(&mut self, seed: S) -> Result<S::Value> {
        seed.deserialize(&mut *self.0)
    }

    fn size_hint(&self) -> Option<usize> {
        de::SeqAccess::size_hint(self)
    }
}
