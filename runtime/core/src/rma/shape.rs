//! What a strided or a vector transfer offers to each of the ways in which it can be made.

use std::iter::Empty;

use gasline_pshm::for_length;

use super::{copy_towards, fence_after};
use crate::layout::{
    Block, Cursor, Dimension, Direction, Piece, Pieces, Position, Run, Strided, Vector,
};
use crate::memory::SegmentView;
use crate::thread::Thread;
use crate::transport::net::{List, Rest};

/// A transfer of many pieces. Only `extent` is called on one that is empty.
pub(super) trait Shape {
    /// A range that holds the remote pieces.
    fn extent(&self) -> Piece;

    /// Copies to or from an extent that is mapped at `start`.
    ///
    /// # Safety
    /// Both sides are valid.
    unsafe fn copy(&mut self, direction: Direction, start: *mut u8);

    /// Its runs, with offsets from the start of the extent.
    fn runs(&self) -> impl Iterator<Item = Run>;

    /// The same bytes as a list, if a network carries them better so.
    fn list(&self) -> Option<List<impl Pieces, impl Pieces>>;

    /// The better of those two, for a transfer that outlasts its call.
    fn rest(&self) -> Rest;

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

/// # Safety
/// Both sides of the block are valid, if its extent is mapped at `start`.
#[inline(never)]
unsafe fn copy_block<const IS_PUT: bool>(block: &mut Block, start: *mut u8) {
    let direction = if IS_PUT { Direction::Put } else { Direction::Get };
    let (inner, outer) = match &mut block.dimensions[..] {
        [inner, outer @ ..] => (*inner, outer),
        none => (Dimension::SINGLE, none),
    };
    let len = block.element;
    // With an offset that starts at the mapping's address, a position has both addresses.
    let mut next = Some(Position { local: block.local, offset: start as usize });
    for_length!(len => while let Some(row) = next {
        for index in 0..inner.count {
            let Position { local, offset } = row.moved(&inner, index as isize);
            // SAFETY: the caller's promise.
            unsafe { copy_towards(direction, local, offset as *mut u8, len) };
        }
        next = row.next(outer);
    });
}

impl Shape for Block {
    #[inline]
    fn extent(&self) -> Piece {
        self.extent
    }

    #[inline]
    unsafe fn copy(&mut self, direction: Direction, start: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe {
            match direction {
                Direction::Put => copy_block::<true>(self, start),
                Direction::Get => copy_block::<false>(self, start),
            }
        }
    }

    fn runs(&self) -> impl Iterator<Item = Run> {
        Block::runs(self.clone())
    }

    fn list(&self) -> Option<List<impl Pieces, impl Pieces>> {
        None::<List<Empty<Piece>, Empty<Piece>>>
    }

    fn rest(&self) -> Rest {
        Rest::runs(Block::runs(self.clone()))
    }
}

impl<L: Pieces, R: Pieces> Shape for Vector<L, R> {
    #[inline]
    fn extent(&self) -> Piece {
        self.extent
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

    fn list(&self) -> Option<List<impl Pieces, impl Pieces>> {
        List::new(self.clone()).ok()
    }

    fn rest(&self) -> Rest {
        List::new(self.to_owned_lists()).map_or_else(|vector| Rest::runs(vector.runs()), Rest::List)
    }
}
