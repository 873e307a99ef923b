//! What the members of a team must agree on. Every message of a collective carries it.

use std::fmt;

use bytemuck::{Pod, Zeroable};

use super::{Reduction, Team};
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
    /// An allgather that only the safe layer can start, so that its votes cannot be forged.
    Agreement,
    /// Takes the place of the first collective that a rank will never call, since it has returned.
    Return,
    Scan,
    Broadcast,
    Reduce,
    Gather,
    Scatter,
}

const NAMES: [&str; 11] = [
    "barrier",
    "allreduce",
    "allgather",
    "all-to-all",
    "an allocation, free, registration or change of mode",
    "its return",
    "scan",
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
const VARYING: u16 = u16::MAX - 1;

#[repr(C)]
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
#[doc(hidden)]
pub struct Call {
    name: u16,
    /// See [`Reduction::code`].
    operator: u16,
    root: Rank,
    bytes: u64,
}

impl Call {
    pub const BARRIER: Self = Self { name: Name::Barrier as u16, operator: 0, root: 0, bytes: 0 };
    pub const RETURN: Self = Self { name: Name::Return as u16, ..Self::BARRIER };

    #[inline]
    pub fn new(name: Name, root: Rank, bytes: usize) -> Self {
        Self { name: name as u16, operator: 0, root, bytes: bytes as u64 }
    }

    /// A call on `count` elements of `size` bytes. One that has no root gives 0.
    #[inline]
    pub fn checked(name: Name, team: &Team, root: Rank, size: usize, count: usize) -> Result<Self> {
        let call = name.as_str();
        if root >= team.size() {
            return Err(Error::RankOutOfRange { call: call.into(), rank: root, size: team.size() });
        }
        let bytes = size.checked_mul(count).filter(|bytes| *bytes <= isize::MAX as usize);
        bytes.map(|bytes| Self::new(name, root, bytes)).ok_or_else(|| {
            Error::invalid(format!("{call}: {count} elements of {size} bytes fit in no memory"))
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
        Ok(Self {
            operator: reduction.code(),
            ..Self::checked(name, team, root, reduction.size(), count)?
        })
    }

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

    /// The form of this call in which each member has its own number of `T`s.
    pub fn varying<T>(self) -> Self {
        Self { operator: VARYING, bytes: size_of::<T>() as u64, ..self }
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes as usize
    }

    /// Tells apart the calls that have no root and fewer than 256 bytes. It is never zero.
    #[inline]
    pub fn fingerprint(&self) -> u32 {
        u32::from(self.operator) << 16 | (self.bytes as u32) << 8 | u32::from(self.name + 1)
    }

    #[inline]
    pub fn name(&self) -> &'static str {
        NAMES.get(usize::from(self.name)).unwrap_or(&"an unknown collective")
    }

    /// Whether some member can finish before another has started.
    #[inline]
    pub fn lets_members_run_ahead(&self) -> bool {
        self.name >= Name::Scan as u16
    }
}

impl fmt::Display for Call {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.name())?;
        if self.operator == VARYING {
            write!(out, " of varying numbers of {}-byte elements", self.bytes)?;
        } else if self.bytes > 0 && self.name != Name::Agreement as u16 {
            write!(out, " of {} bytes", self.bytes)?;
        }
        if !matches!(self.operator, 0 | VARYING) {
            write!(out, " by {}", Reduction::describe(self.operator))?;
        }
        if self.name >= Name::Broadcast as u16 {
            write!(out, " with root {}", self.root)?;
        }
        Ok(())
    }
}
