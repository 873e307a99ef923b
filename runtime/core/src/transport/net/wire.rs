//! The operations of a stream, as bytes.
//!
//! A message is a run of operations. Each is 4 bytes (a code, a flag that asks for an
//! acknowledgement, and the length of the rest), its fields, and its data; all little-endian.
//! Data and acknowledgements come in the order in which they were asked for, so they need no names,
//! and no address is sent.

use gasline_conduit::{Atomic, AtomicOp, AtomicType};
use gasline_pshm::Class;

use super::credit::Flow;
use crate::memory::RegionId;
use crate::memory::registry::PinId;

/// The most that an operation takes before its data.
pub const MAX_HEAD: usize = 40;

const ACKNOWLEDGE: u8 = 0x80;

/// A sender's queues for one peer. Their messages are interleaved on the stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Queue {
    /// Control messages, credit and acknowledgements.
    Control,
    /// Active messages, and the data of collectives that may be packed.
    Messages,
    /// Puts, gets, atomics, the data that they ask for, and whatever must follow a put.
    Transfers,
}

impl Queue {
    pub const ALL: [Self; 3] = [Self::Control, Self::Messages, Self::Transfers];
}

/// A place in the receiver's memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct At {
    pub region: RegionId,
    pub offset: u64,
}

/// The entries of a [`list`](super::list).
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Entries {
    pub count: u32,
    /// The length of every piece, or 0 if each entry has its own.
    pub each: u16,
}

/// A request for the [key](super::keys) to the first of some bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Ask {
    pub at: At,
    pub len: u64,
    /// The operation that waits for the answer.
    pub ticket: u32,
    /// Whether messages cannot take the operation's place.
    pub insists: bool,
}

/// The answer. Its data is the key to `len` bytes from `start`, or is empty for a refusal.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Granted {
    pub start: u64,
    pub len: u64,
    pub pin: PinId,
    pub ticket: u32,
    /// Whether the key may serve later operations, until it is recalled.
    pub is_kept: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Op {
    Record(Class),
    /// Bytes of a record that does not fit one message.
    Part {
        queue: Queue,
        class: Class,
        is_last: bool,
    },
    Credit(Class, Flow, u32),
    /// This many more operations that asked for it have been done.
    Acknowledge(u32),
    /// The next bytes of the oldest get or fetching atomic.
    Data,
    Put(At),
    Get(At, u64),
    /// With the number of axes of the [`block`](super::block).
    PutBlock(At, u8),
    GetBlock(At, u8),
    PutList(At, Entries),
    GetList(At, Entries),
    /// With whether to send the old value back.
    Atomic(At, Atomic, bool),
    Nothing,
    /// See [`fence`](super::fence).
    Fence,
    Fenced,
    /// The wrapping count of the requests that have come from the receiver.
    Received(u32),
    Ask(Ask),
    Granted(Granted),
    /// Calls for the key that starts here, with whether the receiver may keep one that it is using.
    Recall(At, PinId, bool),
    GiveBack(RegionId, PinId),
}

/// An operation's bytes before its data.
pub struct Head {
    bytes: [u8; MAX_HEAD],
    len: usize,
}

impl std::ops::Deref for Head {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

impl Head {
    #[inline]
    fn push<const N: usize>(&mut self, field: [u8; N]) -> &mut Self {
        self.bytes[self.len..][..N].copy_from_slice(&field);
        self.len += N;
        self
    }

    #[inline]
    fn at(&mut self, at: At) -> &mut Self {
        self.push(at.region.to_le_bytes()).push(at.offset.to_le_bytes())
    }

    #[inline]
    fn entries(&mut self, entries: Entries) -> &mut Self {
        self.push(entries.count.to_le_bytes()).push(entries.each.to_le_bytes())
    }
}

impl Op {
    #[inline(always)]
    pub fn head(self, acknowledge: bool, data: usize) -> Head {
        let mut head = Head { bytes: [0; MAX_HEAD], len: 4 };
        let (code, _) = match self {
            Self::Record(class) => (class as u8, &mut head),
            Self::Part { queue, class, is_last } => {
                (3, head.push([queue as u8, class as u8, is_last.into()]))
            }
            Self::Credit(class, flow, amount) => {
                (4, head.push([class as u8, flow as u8]).push(amount.to_le_bytes()))
            }
            Self::Acknowledge(count) => (5, head.push(count.to_le_bytes())),
            Self::Data => (6, &mut head),
            Self::Put(at) => (7, head.at(at)),
            Self::PutBlock(at, axes) => (8, head.at(at).push([axes])),
            Self::Get(at, len) => (9, head.at(at).push(len.to_le_bytes())),
            Self::GetBlock(at, axes) => (10, head.at(at).push([axes])),
            Self::Atomic(at, atomic, fetch) => {
                head.at(at).push([atomic.ty as u8, atomic.op as u8, fetch.into()]);
                (11, head.push(atomic.operand.to_le_bytes()).push(atomic.comparand.to_le_bytes()))
            }
            Self::Nothing => (12, &mut head),
            Self::PutList(at, entries) => (13, head.at(at).entries(entries)),
            Self::GetList(at, entries) => (14, head.at(at).entries(entries)),
            Self::Fence => (15, &mut head),
            Self::Fenced => (16, &mut head),
            Self::Received(count) => (17, head.push(count.to_le_bytes())),
            Self::Ask(Ask { at, len, ticket, insists }) => {
                head.at(at).push(len.to_le_bytes());
                (18, head.push(ticket.to_le_bytes()).push([insists.into()]))
            }
            Self::Granted(Granted { start, len, pin, ticket, is_kept }) => {
                head.push(start.to_le_bytes()).push(len.to_le_bytes()).push(pin.to_le_bytes());
                (19, head.push(ticket.to_le_bytes()).push([is_kept.into()]))
            }
            Self::Recall(at, pin, if_unused) => {
                (20, head.at(at).push(pin.to_le_bytes()).push([if_unused.into()]))
            }
            Self::GiveBack(region, pin) => {
                (21, head.push(region.to_le_bytes()).push(pin.to_le_bytes()))
            }
        };
        let code = code | if acknowledge { ACKNOWLEDGE } else { 0 };
        let word = ((head.len - 4 + data) as u32) << 8 | u32::from(code);
        head.bytes[..4].copy_from_slice(&word.to_le_bytes());
        head
    }

    /// Takes the first operation off `message`, with its flag and its data.
    #[inline(always)]
    pub fn take<'a>(message: &mut &'a [u8]) -> Option<(Self, bool, &'a [u8])> {
        let word = u32::from_le_bytes(field(message)?);
        let mut data = message.split_off(..(word >> 8) as usize)?;
        let rest = &mut data;
        let op = match word as u8 & !ACKNOWLEDGE {
            class @ 0..3 => Self::Record(Class::ALL[usize::from(class)]),
            3 => {
                let [queue, class, is_last] = field(rest)?.map(usize::from);
                let queue = *Queue::ALL.get(queue)?;
                let class = *Class::ALL.get(class)?;
                Self::Part { queue, class, is_last: is_last != 0 }
            }
            4 => {
                let [class, flow] = field(rest)?.map(usize::from);
                let class = *Class::ALL[..2].get(class)?;
                let flow = *Flow::ALL.get(flow)?;
                Self::Credit(class, flow, u32::from_le_bytes(field(rest)?))
            }
            5 => Self::Acknowledge(u32::from_le_bytes(field(rest)?)),
            6 => Self::Data,
            7 => Self::Put(at(rest)?),
            8 => Self::PutBlock(at(rest)?, u8::from_le_bytes(field(rest)?)),
            9 => Self::Get(at(rest)?, u64::from_le_bytes(field(rest)?)),
            10 => Self::GetBlock(at(rest)?, u8::from_le_bytes(field(rest)?)),
            11 => {
                let at = at(rest)?;
                let [ty, op, fetch] = field(rest)?;
                let atomic = Atomic {
                    ty: *AtomicType::ALL.get(usize::from(ty))?,
                    op: *AtomicOp::ALL.get(usize::from(op))?,
                    operand: u64::from_le_bytes(field(rest)?),
                    comparand: u64::from_le_bytes(field(rest)?),
                };
                Self::Atomic(at, atomic, fetch != 0)
            }
            12 => Self::Nothing,
            13 => Self::PutList(at(rest)?, entries(rest)?),
            14 => Self::GetList(at(rest)?, entries(rest)?),
            15 => Self::Fence,
            16 => Self::Fenced,
            17 => Self::Received(u32::from_le_bytes(field(rest)?)),
            18 => Self::Ask(Ask {
                at: at(rest)?,
                len: u64::from_le_bytes(field(rest)?),
                ticket: u32::from_le_bytes(field(rest)?),
                insists: field(rest)? != [0],
            }),
            19 => Self::Granted(Granted {
                start: u64::from_le_bytes(field(rest)?),
                len: u64::from_le_bytes(field(rest)?),
                pin: u64::from_le_bytes(field(rest)?),
                ticket: u32::from_le_bytes(field(rest)?),
                is_kept: field(rest)? != [0],
            }),
            20 => Self::Recall(at(rest)?, u64::from_le_bytes(field(rest)?), field(rest)? != [0]),
            21 => {
                Self::GiveBack(u32::from_le_bytes(field(rest)?), u64::from_le_bytes(field(rest)?))
            }
            _ => return None,
        };
        Some((op, word as u8 & ACKNOWLEDGE != 0, data))
    }
}

#[inline]
fn field<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}

#[inline]
fn at(bytes: &mut &[u8]) -> Option<At> {
    Some(At {
        region: u32::from_le_bytes(field(bytes)?),
        offset: u64::from_le_bytes(field(bytes)?),
    })
}

#[inline]
fn entries(bytes: &mut &[u8]) -> Option<Entries> {
    Some(Entries {
        count: u32::from_le_bytes(field(bytes)?),
        each: u16::from_le_bytes(field(bytes)?),
    })
}
