//! The shapes of transfers.

mod span;
mod strided;
mod vector;

use gasline_pshm::copy;

pub(crate) use self::span::{Pair, Span, packed, pairs};
pub use self::strided::Strided;
pub(crate) use self::strided::{Block, Dimension, Position};
pub(crate) use self::vector::{Cursor, Pieces, Vector};

/// Contiguous bytes, here or in a remote segment.
///
/// ```
/// # use gasline_core::raw::*;
/// # let runtime = Runtime::init(&Config::default())?;
/// let segment = runtime.attach(4096)?;
/// let text = b"scatter!";
/// let local = [Piece { address: text.as_ptr() as usize, len: 8 }].into_iter();
/// let remote = [0, 100].map(|at| Piece { address: segment.base + at, len: 4 }).into_iter();
/// let mut done = Event::new();
/// let to = runtime.rank().into();
/// // SAFETY: the source is static, and nothing else uses the segment.
/// unsafe { runtime.put_vector(to, remote, local, None, Completion::new(&mut done)) }?;
/// runtime.wait(&done)?;
/// # runtime.finish()?;
/// # Ok::<(), gasline_core::Error>(())
/// ```
///
/// # Errors
///
/// A transfer gives [`OutsideSegment`](crate::Error::OutsideSegment) for a remote piece that is, and
/// [`Invalid`](crate::Error::Invalid) if its two lists differ in bytes.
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

impl Direction {
    /// Copies between the two sides of a transfer in this direction.
    ///
    /// # Safety
    /// As for [`copy`].
    #[inline(always)]
    pub(crate) unsafe fn copy(self, local: *mut u8, remote: *mut u8, len: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Put => copy(remote, local, len),
                Self::Get => copy(local, remote, len),
            }
        }
    }
}

/// Elements of up to this size always share operations, even where an adapter could move each.
pub(crate) const MAX_PACKED_ELEMENT: usize = 256;

/// Equal elements, evenly spaced on each side. Only a device takes a run of more than one.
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
}
