//! What the members of a team must agree on. Every message of a collective carries it.

use std::fmt;

use bytemuck::{Pod, Zeroable};

use super::{Reduction, Signature, Team};
use crate::layout::Piece;
use crate::memory::check_mapped;
use crate::{Error, Rank, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
#[doc(hidden)]
pub enum Name {
    Barrier,
    Allreduce,
    Allgather,
    AllToAll,
    ReduceScatter,
    /// An allgather that only the safe layer can start, so that its votes cannot be forged.
    Agreement,
    /// Takes the place of the first collective that a rank will never call, since it has returned.
    Return,
    Scan,
    ExclusiveScan,
    Broadcast,
    Reduce,
    Gather,
    Scatter,
}

const NAMES: [&str; 13] = [
    "barrier",
    "allreduce",
    "allgather",
    "all-to-all",
    "reduce-scatter",
    "an allocation, free, registration or change of mode",
    "its return",
    "scan",
    "exclusive scan",
    "broadcast",
    "reduce",
    "gather",
    "scatter",
];

impl Name {
    #[inline]
    pub fn as_str(self) -> &'static str {
        NAMES[self as usize]
    }
}

/// The kernel is asked whether a buffer of this size exists. A wrong size is mostly a huge one, whose
/// plan alone could fill memory; and beside moving this much, asking costs nothing.
const CHECKED_FROM: usize = 16 << 20;

/// In place of an operator.
const VARYING: u8 = u8::MAX - 1;

/// A call has 48 bits for its bytes.
const MOST_BYTES: u64 = (1 << 48) - 1;

#[repr(C)]
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[doc(hidden)]
pub struct Call {
    /// From the top: the bytes, a byte for the [operator](Reduction::code), and one for the name.
    /// They share a word so that a short message fits a cache line.
    packed: u64,
    root: Rank,
    signature: u32,
}

impl Call {
    pub const BARRIER: Self = Self::new(Name::Barrier, 0, 0);
    pub const RETURN: Self = Self::new(Name::Return, 0, 0);

    #[inline]
    pub const fn new(name: Name, root: Rank, bytes: usize) -> Self {
        Self { packed: (bytes as u64) << 16 | name as u64, root, signature: Signature::NONE.0 }
    }

    /// A call on `count` elements of `size` bytes. One that has no root gives 0.
    #[inline]
    pub fn checked(name: Name, team: &Team, root: Rank, size: usize, count: usize) -> Result<Self> {
        let call = name.as_str();
        if root >= team.size() {
            return Err(Error::RankOutOfRange { call: call.into(), rank: root, size: team.size() });
        }
        let bytes = size.checked_mul(count).filter(|bytes| *bytes as u64 <= MOST_BYTES);
        bytes.map(|bytes| Self::new(name, root, bytes)).ok_or_else(|| {
            Error::invalid(format!(
                "{call}: {count} elements of {size} bytes fit in no memory; check the size"
            ))
        })
    }

    #[inline]
    pub fn reducing(
        name: Name,
        team: &Team,
        root: Rank,
        count: usize,
        reduction: &Reduction,
    ) -> Result<Self> {
        Ok(Self::checked(name, team, root, reduction.size(), count)?.by(reduction.code()))
    }

    #[inline]
    fn by(self, operator: u8) -> Self {
        Self { packed: self.packed | u64::from(operator) << 8, ..self }
    }

    #[inline]
    pub fn of_blocks(name: Name, team: &Team, root: Rank, block: usize) -> Result<Self> {
        Self::checked(name, team, root, block, team.size() as usize)
            .map(|_| Self::new(name, root, block))
    }

    /// Refuses buffers that cannot each hold `blocks` times the call's bytes.
    #[inline(always)]
    pub fn check_buffers(&self, buffers: &[*const u8], blocks: Rank) -> Result<()> {
        let len = self.bytes() * blocks as usize;
        buffers.iter().try_for_each(|at| self.check_piece(Piece { address: at.addr(), len }))
    }

    #[inline(always)]
    pub fn check_piece(&self, piece: Piece) -> Result<()> {
        let is_suspect = piece.len >= CHECKED_FROM || (piece.address == 0 && piece.len > 0);
        if is_suspect { check_mapped(self.name(), piece) } else { Ok(()) }
    }

    /// A call in which each member has its own number of `T`s.
    pub fn varying<T>(name: Name, team: &Team, root: Rank) -> Result<Self> {
        Ok(Self::checked(name, team, root, size_of::<T>(), 1)?.by(VARYING))
    }

    /// This call, as part of a turn. The votes of an agreement say more than a signature could.
    #[inline]
    pub(super) fn signed(self, signature: Signature) -> Self {
        let signature = if self.is(Name::Agreement) { Signature::COMPOUND } else { signature };
        Self { signature: signature.0, ..self }
    }

    /// This call, for a member that will write the others' buffers itself. It matches only the same.
    #[inline]
    pub fn on_symmetric_buffers(self) -> Self {
        self.signed(Signature::SYMMETRIC)
    }

    /// Whether its program may know it by another name.
    pub(super) fn is_signed(&self) -> bool {
        self.signature != Signature::NONE.0
    }

    #[inline]
    fn is(&self, name: Name) -> bool {
        self.packed as u8 == name as u8
    }

    fn operator(&self) -> u8 {
        (self.packed >> 8) as u8
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        (self.packed >> 16) as usize
    }

    /// The bytes that each member gives; or 0 if they vary.
    pub(super) fn fixed_bytes(&self) -> usize {
        if self.operator() == VARYING { 0 } else { self.bytes() }
    }

    pub(super) fn root(&self) -> Rank {
        self.root
    }

    /// Whether the two differ in their bytes and their roots at most.
    pub(super) fn is_like(&self, other: &Self) -> bool {
        self.packed as u16 == other.packed as u16 && self.signature == other.signature
    }

    /// Tells apart the calls that have no root and fewer than 256 bytes, and nearly always any others. It is
    /// never zero.
    #[inline]
    pub fn fingerprint(&self) -> u32 {
        const SCRAMBLE: u64 = 0x9e37_79b9_7f4a_7c15;
        let rest = (self.packed >> 24 | u64::from(self.root) << 40).wrapping_mul(SCRAMBLE) >> 32;
        (self.packed as u32 & 0xff_ffff ^ self.signature.rotate_right(8) ^ rest as u32) | 1 << 31
    }

    #[inline]
    pub fn name(&self) -> &'static str {
        NAMES.get(usize::from(self.packed as u8)).unwrap_or(&"an unknown collective")
    }

    /// Whether some member can finish before another has started.
    #[inline]
    pub fn lets_members_run_ahead(&self) -> bool {
        self.packed as u8 >= Name::Scan as u8
    }
}

impl fmt::Display for Call {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.name())?;
        if self.operator() == VARYING {
            write!(out, " of varying numbers of {}-byte elements", self.bytes())?;
        } else if self.bytes() > 0 && !self.is(Name::Agreement) {
            write!(out, " of {} bytes", self.bytes())?;
        }
        if !matches!(self.operator(), 0 | VARYING) {
            write!(out, " by {}", Reduction::describe(self.operator()))?;
        }
        if self.packed as u8 >= Name::Broadcast as u8 {
            write!(out, " with root {}", self.root)?;
        }
        if self.signature == Signature::SYMMETRIC.0 {
            out.write_str(" on symmetric buffers")?;
        }
        Ok(())
    }
}
