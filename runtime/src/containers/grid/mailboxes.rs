//! Where faces arrive, since nobody may write to another's tile in local mode.
//!
//! A member's part of a grid is its tile, and then a word that counts the kernels from which it has
//! returned, and then its mailboxes. Each side of an axis with several tiles has two, for odd exchanges
//! and even, since a neighbour can be one ahead. A mailbox is a signal word and then a face.

use super::tiling::Tiling;

/// What different ranks write is this far apart, so that it shares no pair of cache lines.
const SPACING: usize = 128;

/// From the start of a mailbox to its face.
pub const FACE: usize = 16;

/// Their layout, which is the same on every member.
#[derive(Debug, Clone, Copy)]
pub struct Mailboxes<const N: usize> {
    /// The bytes of one mailbox of each axis.
    sizes: [usize; N],
}

impl<const N: usize> Mailboxes<N> {
    pub fn new(tiling: &Tiling<N>, cell_size: usize) -> Self {
        let largest = tiling.largest();
        let layer = |axis: usize| largest.iter().product::<usize>() / largest[axis] * cell_size;
        let size = |axis: usize| match tiling.cuts[axis] {
            1 => 0,
            _ => (FACE + tiling.halo * layer(axis)).next_multiple_of(SPACING),
        };
        Self { sizes: std::array::from_fn(size) }
    }

    /// The bytes that a part needs after its tile.
    pub fn room(&self) -> usize {
        SPACING + self.offset(N, 0)
    }

    /// The address of the word that counts kernels, after a tile that ends at `end`.
    pub fn start(end: usize) -> usize {
        end.next_multiple_of(SPACING)
    }

    /// From that word to a side's mailbox for even exchanges. The one for odd exchanges follows it.
    pub fn offset(&self, axis: usize, side: usize) -> usize {
        let before: usize = self.sizes[..axis].iter().sum();
        SPACING + 4 * before + 2 * side * self.sizes.get(axis).unwrap_or(&0)
    }

    pub fn size(&self, axis: usize) -> usize {
        self.sizes[axis]
    }
}
