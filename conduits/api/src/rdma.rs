//! One-sided operations that a network performs itself.

use std::sync::Arc;

use crate::transfer::Span;
use crate::{Domain, LocalKey, Rank, Result};

/// What a peer needs in order to reach a registered region. Only the conduit reads it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct RegionKey(pub [u64; 4]);

/// The runtime's name for an operation, given back to [`Sink::completed`](crate::Sink::completed).
pub type Ticket = u64;

/// A place in a registered region. The runtime has checked the bounds.
#[derive(Debug, Clone, Copy)]
pub struct Remote {
    /// The region's owner, which for an atomic may be this rank.
    pub rank: Rank,
    /// What the owner's [`Domain`] on this channel gave.
    pub key: RegionKey,
    /// Bytes from the start of the region.
    pub offset: usize,
}

/// How an operation was taken. If it was started, its ticket comes back exactly once.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Posted {
    /// No room: nothing was done. Poll and try again.
    Retry,
    /// Nothing was done, since messages would move it at less cost. Never said of an atomic.
    Declined,
    /// Started, and the local buffer is in use until the ticket comes back.
    Borrowed,
    /// Started, and the source may be reused now.
    Copied,
}

/// The type of a word that atomics act on.
///
/// ```
/// # use gasline_conduit::*;
/// assert_eq!(AtomicType::F32.size(), size_of::<f32>());
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
#[expect(missing_docs, reason = "the names are Rust's own")]
pub enum AtomicType {
    I32,
    U32,
    I64,
    U64,
    F32,
    F64,
}

impl AtomicType {
    /// Every type, in the order of the discriminants.
    pub const ALL: [Self; 6] = [Self::I32, Self::U32, Self::I64, Self::U64, Self::F32, Self::F64];

    /// The word's size in bytes.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }
}

/// What an atomic does to its word. Each can also fetch the old value.
///
/// ```
/// # use gasline_conduit::*;
/// let set = Atomic { ty: AtomicType::U32, op: AtomicOp::Set, operand: 1, comparand: 0 };
/// let set_if_zero = Atomic { op: AtomicOp::CompareSwap, ..set };
/// assert_ne!(set, set_if_zero);
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum AtomicOp {
    /// Leaves the word as it is.
    Get,
    /// Stores the operand.
    Set,
    /// Stores the operand if the word equals the comparand.
    CompareSwap,
    /// Adds the operand, wrapping.
    Add,
    /// Subtracts the operand, wrapping.
    Sub,
    /// Multiplies by the operand, wrapping.
    Mul,
    /// Keeps the lesser of word and operand.
    Min,
    /// Keeps the greater of word and operand.
    Max,
    /// Bitwise and; integers only.
    And,
    /// Bitwise or; integers only.
    Or,
    /// Bitwise exclusive or; integers only.
    Xor,
}

impl AtomicOp {
    /// Every operation, in the order of the discriminants.
    pub const ALL: [Self; 11] = [
        Self::Get,
        Self::Set,
        Self::CompareSwap,
        Self::Add,
        Self::Sub,
        Self::Mul,
        Self::Min,
        Self::Max,
        Self::And,
        Self::Or,
        Self::Xor,
    ];
}

/// One atomic operation. Values are bit patterns; a 32-bit one is in the low half.
///
/// ```
/// # use gasline_conduit::*;
/// let operand = 1.5f32.to_bits().into();
/// let add = Atomic { ty: AtomicType::F32, op: AtomicOp::Add, operand, comparand: 0 };
/// assert_eq!(f32::from_bits(add.operand as u32), 1.5);
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Atomic {
    /// The word's type.
    pub ty: AtomicType,
    /// What to do.
    pub op: AtomicOp,
    /// The value to combine or store.
    pub operand: u64,
    /// The value that [`AtomicOp::CompareSwap`] expects.
    pub comparand: u64,
}

/// Put, get and atomics by the network. Any of them may wait for `Conduit::flush`.
///
/// Transfers have any non-zero length. A local buffer may be anywhere, and a source may be
/// read-only. Its `key`, if it has one, is of a registration that holds all of it and outlasts the
/// operation; with none the conduit copies it if it must. Completion means that the data is visible
/// to any reader by any path.
pub trait Rdma {
    /// Registers memory for this channel.
    fn domain(&self) -> Arc<dyn Domain>;

    /// Writes `len` bytes at `to`.
    ///
    /// # Safety
    /// `source` is readable for as long as the returned [`Posted`] says.
    unsafe fn try_put(
        &mut self,
        to: Remote,
        source: *const u8,
        len: usize,
        key: Option<LocalKey>,
        ticket: Ticket,
    ) -> Result<Posted>;

    /// Reads `len` bytes at `from`.
    ///
    /// # Safety
    /// `destination` is writable until the ticket comes back.
    unsafe fn try_get(
        &mut self,
        from: Remote,
        destination: *mut u8,
        len: usize,
        key: Option<LocalKey>,
        ticket: Ticket,
    ) -> Result<Posted>;

    /// A put or get with an end in device memory. It is never declined, and no processor touches a
    /// local side that has a `key`. A put is complete only when its last byte has been read back,
    /// since an adapter answers while the data is still on its way to the GPU.
    ///
    /// # Safety
    /// As for [`try_put`](Self::try_put) or [`try_get`](Self::try_get).
    unsafe fn try_device(&mut self, _: Span, _: Option<LocalKey>, _: Ticket) -> Result<Posted> {
        Err(crate::Error::Local("the conduit cannot reach device memory".into()))
    }

    /// Whether a put or get would now be [declined](Posted::Declined), so that it needs no key.
    fn would_decline(&self, _peer: Rank, _len: usize) -> bool {
        false
    }

    /// Whether each operation is a message in software, so that several are faster packed in one.
    fn is_emulated(&self) -> bool {
        false
    }

    /// Whether [`try_get`](Self::try_get) is safe to mix with puts. If not, gets go as messages.
    fn serves_gets(&self) -> bool {
        true
    }

    /// Whether a message sent after a put of `len` bytes was accepted always arrives after the
    /// put's data is visible. If not, the runtime holds such a notice until the put completes.
    fn orders_message_after_put(&self, len: usize) -> bool;

    /// Whether [`try_atomic`](Self::try_atomic) does `op` on `ty`, atomically with respect to the
    /// same call on every other rank.
    fn has_atomic(&self, ty: AtomicType, op: AtomicOp) -> bool;

    /// Whether an atomic is so much faster than a message that neighbours too should use
    /// [`try_atomic`](Self::try_atomic), in place of the processor's atomics.
    fn offloads_atomics(&self) -> bool {
        false
    }

    /// Applies `atomic` at `at`, and stores the old value at `fetched` unless that is null.
    ///
    /// # Safety
    /// `fetched` is null, or writable for the type's size until the ticket comes back.
    unsafe fn try_atomic(
        &mut self,
        at: Remote,
        atomic: Atomic,
        fetched: *mut u8,
        ticket: Ticket,
    ) -> Result<Posted>;
}
