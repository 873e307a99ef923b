//! What a strided or a vector transfer offers to each of the ways in which it can be made.

use std::iter::Empty;

use gasline_pshm::with_constant_length;

use super::copy_towards;
use crate::layout::{Block, Cursor, Dimension, Direction, Piece, Pieces, Position, Run, Vector};
use crate::transport::net::{List, Rest};

/// A transfer of many pieces. Only `extent` is called on one that is empty.
pub(super) trait Shape {
    /// A range that holds the remote pieces.
    fn extent(&self) -> Piece;

    /// Copies to or from an extent that is mapped at `start`.
    ///
    /// # Safety
    /// Both sides are valid.
    unsafe fn copy<const IS_PUT: bool>(&mut self, start: *mut u8);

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

const fn direction(is_put: bool) -> Direction {
    if is_put { Direction::Put } else { Direction::Get }
}

impl Shape for Block {
    fn extent(&self) -> Piece {
        self.extent
    }

    #[inline(never)]
    unsafe fn copy<const IS_PUT: bool>(&mut self, start: *mut u8) {
        let (inner, outer) = match &mut self.dimensions[..] {
            [inner, outer @ ..] => (*inner, outer),
            none => (Dimension::SINGLE, none),
        };
        let len = self.element;
        // With an offset that starts at the mapping's address, a position has both addresses.
        let mut next = Some(Position { local: self.local, offset: start as usize });
        with_constant_length!(len => while let Some(row) = next {
            for index in 0..inner.count {
                let Position { local, offset } = row.moved(&inner, index as isize);
                // SAFETY: the caller's promise.
                unsafe { copy_towards(direction(IS_PUT), local, offset as *mut u8, len) };
            }
            next = row.next(outer);
        });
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
    fn extent(&self) -> Piece {
        self.extent
    }

    #[inline(never)]
    unsafe fn copy<const IS_PUT: bool>(&mut self, start: *mut u8) {
        let shift = (start as usize).wrapping_sub(self.extent.address);
        let copy = |local: usize, remote: usize, len| {
            let remote = remote.wrapping_add(shift);
            // SAFETY: the caller's promise.
            unsafe { copy_towards(direction(IS_PUT), local as _, remote as _, len) }
        };
        let local = self.local.clone();
        let remote = self.remote.clone();
        if local.size_hint().0 > remote.size_hint().0 {
            pair_up(local, remote, copy);
        } else {
            pair_up(remote, local, |remote, local, len| copy(local, remote, len));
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

/// Gives `each` the addresses on both sides, and the length, of every stretch that is contiguous on
/// both. It is quickest if pieces of `finer` seldom straddle those of `coarser`.
#[inline(always)]
fn pair_up(finer: impl Pieces, coarser: impl Pieces, each: impl Fn(usize, usize, usize)) {
    let mut coarser = Cursor::new(coarser);
    for Piece { address, len } in finer {
        if coarser.contiguous().is_some_and(|room| len <= room)
            && let Some(other) = coarser.take(len)
        {
            each(address, other.address, len);
        } else {
            coarser.take_each(len, |other, done| each(address + done, other.address, other.len));
        }
    }
}
