//! The shapes of transfers.

mod span;
mod strided;
mod vector;

use gasline_pshm::Spaced;

pub(crate) use self::span::{Pair, Span, packed, pairs};
pub use self::strided::Strided;
pub(crate) use self::strided::{Block, Dimension, Position};
pub(crate) use self::vector::{Cursor, Pieces, Vector};

/// Contiguous bytes, here or in a remote segment.
#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct Piece {
    /// The first byte.
    pub address: usize,
    /// The number of bytes.
    pub len: usize,
}

impl Piece {
    pub(crate) const EMPTY: Self = Self { address: 0, len: 0 };

    /// The offset of a range that lies inside.
    #[inline]
    pub(crate) fn offset_of(self, address: usize, len: usize) -> Option<usize> {
        let offset = address.wrapping_sub(self.address);
        (len <= self.len.checked_sub(offset)?).then_some(offset)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[doc(hidden)]
pub enum Direction {
    Put,
    Get,
}

/// Larger elements travel one by one, not packed.
pub(crate) const MAX_PACKED_ELEMENT: usize = 256;

/// Equal elements, evenly spaced on each side.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Run {
    pub local: *mut u8,
    pub local_stride: isize,
    /// Of the first element, from the start of the remote region.
    pub offset: usize,
    pub remote_stride: isize,
    pub element: usize,
    /// Above 1 only if `element` is at most [`MAX_PACKED_ELEMENT`].
    pub count: usize,
}

// SAFETY: whoever starts a transfer gives up its buffer to any thread until it is complete.
unsafe impl Send for Run {}

impl Run {
    pub fn contiguous(local: *mut u8, offset: usize, len: usize) -> Self {
        Self { local, local_stride: 0, offset, remote_stride: 0, element: len, count: 1 }
    }

    pub fn len(&self) -> usize {
        self.element * self.count
    }

    pub fn local_side(&self) -> Spaced {
        Spaced { start: self.local, stride: self.local_stride }
    }

    /// Cuts it into runs of at most `most` elements.
    pub fn chunks(self, most: usize) -> impl Iterator<Item = Self> {
        (0..self.count).step_by(most).map(move |first| Self {
            local: self.local_side().at(first),
            offset: self.offset.wrapping_add_signed(self.remote_stride * first as isize),
            count: most.min(self.count - first),
            ..self
        })
    }
}
