//! What a strided or a vector transfer offers to each of the ways in which it can be made.

use super::fence_after;
use crate::layout::{Block, Cursor, Direction, Piece, Pieces, Run, Strided, Vector};
use crate::memory::SegmentView;
use crate::thread::Thread;
use crate::transport::net::{Blocks, List, Rest, Scattered};

/// A transfer of many pieces. Only `extent` is called on one that is empty.
pub(super) trait Shape {
    /// A range that holds the remote pieces.
    fn extent(&self) -> Piece;

    /// The bytes in all the pieces.
    fn len(&self) -> usize;

    /// Copies to or from an extent that is mapped at `start`.
    ///
    /// # Safety
    /// Both sides are valid.
    unsafe fn copy(&mut self, direction: Direction, start: *mut u8);

    /// Its runs, with offsets from the start of the extent.
    fn runs(&self) -> impl Iterator<Item = Run>;

    /// The same bytes in scattered operations, if it has several pieces of about `largest` or less.
    fn scattered(&self, largest: usize) -> Option<impl Scattered>;

    /// The better of those two, for a transfer that outlasts its call.
    fn rest(&self, largest: usize) -> Rest;

    /// One of its local bytes.
    fn some_local(&self) -> *const u8 {
        self.runs().next().map_or(std::ptr::null(), |run| run.local)
    }
}

/// Makes a strided transfer with a `segment` that the caller has found to be mapped, with no event to
/// keep. Returns false, having done nothing, if it is empty or would be refused.
///
/// # Safety
/// The local side is in host memory, and the rest is as for a put or a get.
#[doc(hidden)]
#[inline(always)]
pub unsafe fn try_copy_strided(
    direction: Direction,
    segment: &SegmentView,
    strided: &Strided<'_>,
) -> bool {
    let mut block = Block::new();
    // SAFETY: the caller's promise.
    block.try_set(strided).is_some() && unsafe { try_copy(direction, segment, &mut block) }
}

/// The same as [`try_copy_strided`] for a vector transfer.
///
/// # Safety
/// As for that.
#[doc(hidden)]
#[inline(always)]
pub unsafe fn try_copy_vector(
    direction: Direction,
    segment: &SegmentView,
    local: impl Pieces,
    remote: impl Pieces,
) -> bool {
    let Some(mut vector) = Vector::within(segment.range(), local, remote) else { return false };
    // SAFETY: the caller's promise.
    unsafe { try_copy(direction, segment, &mut vector) }
}

#[inline(always)]
unsafe fn try_copy(direction: Direction, segment: &SegmentView, shape: &mut impl Shape) -> bool {
    let Piece { address, len } = shape.extent();
    let (Some(offset), Ok(_)) = (segment.offset_of(address, len), Thread::client("")) else {
        return false;
    };
    // SAFETY: the extent is checked, and the caller vouches for the local side.
    unsafe { shape.copy(direction, (segment.local + offset) as *mut u8) };
    fence_after(direction);
    true
}

impl Shape for Block {
    #[inline]
    fn extent(&self) -> Piece {
        self.extent
    }

    fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    unsafe fn copy(&mut self, direction: Direction, start: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe { Block::copy(self, direction, start) }
    }

    fn runs(&self) -> impl Iterator<Item = Run> {
        Block::runs(self.clone())
    }

    fn scattered(&self, largest: usize) -> Option<impl Scattered> {
        Blocks::new(self, largest)
    }

    fn rest(&self, largest: usize) -> Rest {
        match Blocks::new(self, largest) {
            Some(blocks) => Rest::Scattered(Box::new(blocks)),
            None => Rest::runs(Block::runs(self.clone())),
        }
    }
}

impl<L: Pieces, R: Pieces> Shape for Vector<L, R> {
    #[inline]
    fn extent(&self) -> Piece {
        self.extent
    }

    fn len(&self) -> usize {
        self.len
    }

    #[inline(always)]
    unsafe fn copy(&mut self, direction: Direction, start: *mut u8) {
        let shift = (start as usize).wrapping_sub(self.extent.address);
        let mapped =
            move |piece: Piece| Piece { address: piece.address.wrapping_add(shift), ..piece };
        let mut local = Cursor::new(self.local.clone());
        let mut remote = Cursor::new(self.remote.clone().map(mapped));
        // SAFETY: the caller's promise.
        unsafe {
            match direction {
                Direction::Put => remote.copy_from(&mut local),
                Direction::Get => local.copy_from(&mut remote),
            }
        }
    }

    fn runs(&self) -> impl Iterator<Item = Run> {
        Vector::runs(self.clone())
    }

    fn scattered(&self, largest: usize) -> Option<impl Scattered> {
        List::new(self.clone(), largest).ok()
    }

    fn rest(&self, largest: usize) -> Rest {
        match List::new(self.to_owned_lists(), largest) {
            Ok(list) => Rest::Scattered(Box::new(list)),
            Err(vector) => Rest::runs(vector.runs()),
        }
    }
}
