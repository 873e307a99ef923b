//! The format of a [`Serde`](super::Serde) value.
//!
//! Skipped fields, tagged and untagged enums and `flatten` need a format that describes its values.
//! The usual ones, JSON, CBOR and MessagePack, write `Some(x)` as `x`, and so turn `Some(None)` into
//! `None`. They also repeat the names of fields in every struct, which makes them several times
//! slower than a format with no description.
//!
//! Here each part of a value begins with a tag of one byte. A struct has the number of its *shape*,
//! which is the list of the fields that it wrote; a variant's shape is its one name. The shapes follow
//! the value, each as a sequence of texts from its last name to its first, and the last four bytes
//! are their length.
//!
//! A short value has no shapes. There a struct is a map, and a variant is its name, or a map from
//! that to its contents.

// A number follows these tags, in the tag itself if it is less than `LONG`. Otherwise the tag has
// `LONG` added, and the number comes next, seven bits at a time from the lowest.

/// The length, and then the bytes.
pub const TEXT: u8 = 0x00;
/// The count, and then the items.
pub const SEQUENCE: u8 = 0x20;
/// The count, and then each key and its value.
pub const MAP: u8 = 0x40;
/// The shape, and then the values of its fields.
pub const STRUCT: u8 = 0x60;
/// The shape of a variant that has no contents.
pub const UNIT_VARIANT: u8 = 0x80;
/// The shape, and then the contents.
pub const VARIANT: u8 = 0xa0;
pub const LONG: u8 = 0x1f;

// An integer leaves out its high bytes that are zero, and one less than the number of the others is
// added to its tag. A sign is in the lowest bit.

pub const U16: u8 = 0xc0;
pub const U32: u8 = 0xc8;
pub const U64: u8 = 0xd0;
pub const I16: u8 = 0xd8;
pub const I32: u8 = 0xe0;
pub const I64: u8 = 0xe8;
pub const WIDTH: u8 = 0x07;

// These numbers follow their tags whole.

pub const U8: u8 = 0xf0;
pub const I8: u8 = 0xf1;
pub const U128: u8 = 0xf2;
pub const I128: u8 = 0xf3;
pub const F32: u8 = 0xf4;
pub const F64: u8 = 0xf5;
pub const BOOL: u8 = 0xf6;
pub const CHAR: u8 = 0xf7;

pub const UNIT: u8 = 0xf8;
pub const NONE: u8 = 0xf9;
/// The contents follow.
pub const SOME: u8 = 0xfa;
/// They follow as a `TEXT` does.
pub const BYTES: u8 = 0xfb;
