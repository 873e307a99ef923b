//! Cutting a grid into tiles, and finding cells in them. Cells are in row-major order.

use std::array::from_fn;
use std::ops::Range;

use super::indices::Indices;
use crate::{Error, Rank, Result};

/// What lies beyond the edges of a [`Grid`](crate::Grid), along one axis.
///
/// ```
/// gasline::run(|world| {
///     let mut ring = world.grid::<u8, 1>([9], 1, gasline::Boundary::Periodic)?;
///     assert!(ring.with_local(|tile| tile.owner([-1]) == tile.owner([8]))?);
///     Ok(())
/// });
/// ```
///
/// # Errors
/// Members that give different ones for a grid get [`Error::Mismatch`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Boundary {
    /// Halo cells that no other tile owns: zero, or what the program writes there.
    Fixed,
    /// The opposite edge.
    Periodic,
}

/// All the choices for a [`Grid`](crate::Grid), to give to [`grid_with`](crate::Team::grid_with).
///
/// ```
/// use gasline::Boundary::{Fixed, Periodic};
/// use gasline::GridLayout;
///
/// gasline::run(|world| {
///     let channel = GridLayout::new([32, 64], 1, Fixed).boundaries([Fixed, Periodic]);
///     let slabs = world.grid_with::<f32, 2>(channel.tiles([0, 1]))?;
///     assert_eq!(slabs.ranges(0)?[1], 0..64);
///     Ok(())
/// });
/// ```
///
/// # Errors
/// A grid is refused if it could not fit in memory, if it has more tiles than the team has members, or
/// if a tile would have no cells or be thinner than the halo.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[must_use]
pub struct GridLayout<const N: usize> {
    shape: [usize; N],
    halo: usize,
    boundaries: [Boundary; N],
    tiles: [usize; N],
}

impl<const N: usize> GridLayout<N> {
    /// That of [`Team::grid`](crate::Team::grid), whose largest tile is as small as it can be.
    pub fn new(shape: [usize; N], halo: usize, boundary: Boundary) -> Self {
        Self { shape, halo, boundaries: [boundary; N], tiles: [0; N] }
    }

    /// Gives each axis its own boundary.
    pub fn boundaries(self, boundaries: [Boundary; N]) -> Self {
        Self { boundaries, ..self }
    }

    /// Sets the number of tiles along each axis, where 0 leaves the choice to Gasline. So `[0, 1, 1]`
    /// gives slabs and `[0, 0, 1]` pencils. Members take the tiles in row-major order.
    pub fn tiles(self, tiles: [usize; N]) -> Self {
        Self { tiles, ..self }
    }

    /// The most tiles that an axis can have.
    fn most_tiles(&self, axis: usize) -> usize {
        self.shape[axis] / self.halo.max(1)
    }

    /// The fewest tiles that the axes from `first` on can have together.
    fn fewest_tiles(&self, first: usize) -> usize {
        self.tiles[first..].iter().fold(1, |all, count| all.saturating_mul(*count.max(&1)))
    }

    fn check(&self, cell_size: usize, members: usize) -> Result<()> {
        let Self { shape, halo, tiles, .. } = *self;
        // The factor leaves room for mailboxes, and for the products that find a cell's tile.
        let factor = (cell_size * 8 * N).max(members);
        let grow = |all: usize, len: &usize| {
            all.saturating_mul(len.saturating_add(halo.saturating_mul(2)))
        };
        let fits = shape.iter().fold(factor, grow) <= isize::MAX as usize;
        if !fits || (0..N).any(|axis| self.most_tiles(axis) == 0) {
            return Err(Error::invalid(format!(
                "grid: cannot make {shape:?} cells with a halo of {halo}; each axis needs at least \
                 one cell and as many as the halo, and the whole must fit in memory"
            )));
        }
        if self.fewest_tiles(0) > members || (0..N).any(|axis| tiles[axis] > self.most_tiles(axis))
        {
            return Err(Error::invalid(format!(
                "grid: cannot cut {shape:?} cells into {tiles:?} tiles for {members} members; ask \
                 for no more tiles than members, and none thinner than {} cells",
                halo.max(1)
            )));
        }
        Ok(())
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Tiling<const N: usize> {
    pub shape: [usize; N],
    pub halo: usize,
    pub boundaries: [Boundary; N],
    /// The number of tiles along each axis.
    pub cuts: [usize; N],
}

impl<const N: usize> Tiling<N> {
    /// Makes the largest tile, with its halo, as small as `layout` allows.
    pub fn new(layout: GridLayout<N>, cell_size: usize, members: Rank) -> Result<Self> {
        layout.check(cell_size, members as usize)?;
        let GridLayout { shape, halo, boundaries, .. } = layout;
        let whole = Self { shape, halo, boundaries, cuts: [1; N] };
        Ok(whole.best_from(&layout, 0, members as usize))
    }

    fn best_from(self, layout: &GridLayout<N>, axis: usize, members: usize) -> Self {
        let Some(&chosen) = layout.tiles.get(axis) else { return self };
        let most = layout.most_tiles(axis).min(members / layout.fewest_tiles(axis + 1));
        let counts = match chosen {
            0 if axis == N - 1 => most..=most,
            0 => 1..=most,
            _ => chosen..=chosen,
        };
        let choices = counts.map(|count| {
            let mut cut = self;
            cut.cuts[axis] = count;
            cut.best_from(layout, axis + 1, members / count)
        });
        // Of equal ones, that with the most cuts on the first axes has the longest rows.
        let cost = |it: &Self| it.largest().iter().product::<usize>();
        choices.rev().min_by_key(cost).expect("there is at least one")
    }

    /// The extents of the largest tile, with its halo.
    pub fn largest(&self) -> [usize; N] {
        from_fn(|axis| self.shape[axis].div_ceil(self.cuts[axis]) + 2 * self.halo)
    }

    /// The place of a member's tile among the others, if it has one.
    fn position(&self, rank: Rank) -> Option<[usize; N]> {
        let mut rest = rank as usize;
        let mut position = [0; N];
        for axis in (0..N).rev() {
            position[axis] = rest % self.cuts[axis];
            rest /= self.cuts[axis];
        }
        (rest == 0).then_some(position)
    }

    /// The cells that a member owns.
    pub fn ranges(&self, rank: Rank) -> [Range<usize>; N] {
        let Some(position) = self.position(rank) else { return from_fn(|_| 0..0) };
        let edge = |axis: usize, tile: usize| self.shape[axis] * tile / self.cuts[axis];
        from_fn(|axis| edge(axis, position[axis])..edge(axis, position[axis] + 1))
    }

    /// The extents of the tile that owns `ranges`, with its halo.
    pub fn extents(&self, ranges: &[Range<usize>; N]) -> [usize; N] {
        from_fn(|axis| if ranges[axis].is_empty() { 0 } else { ranges[axis].len() + 2 * self.halo })
    }

    /// The cells of a member's tile, with its halo.
    pub fn cell_count(&self, rank: Rank) -> usize {
        self.extents(&self.ranges(rank)).iter().product()
    }

    /// The member next to `rank` along `axis`, on its low side (0) or its high side (1).
    pub fn neighbour(&self, rank: Rank, axis: usize, side: usize) -> Option<Rank> {
        let mut position = self.position(rank)?;
        let count = self.cuts[axis];
        if self.boundaries[axis] == Boundary::Fixed && position[axis] == [0, count - 1][side] {
            return None;
        }
        position[axis] = (position[axis] + [count - 1, 1][side]) % count;
        Some(offset(self.cuts, position) as Rank)
    }

    /// The place along `axis` of the tiles that have this index there.
    #[inline]
    fn tile_along(&self, axis: usize, index: usize) -> usize {
        match self.cuts[axis] {
            1 => 0,
            cuts => ((index + 1) * cuts - 1) / self.shape[axis],
        }
    }

    /// The owner of a cell that is in the grid.
    #[inline]
    pub fn owner(&self, index: [usize; N]) -> Rank {
        offset(self.cuts, from_fn(|axis| self.tile_along(axis, index[axis]))) as Rank
    }

    /// The owners of a section of the grid that is not empty.
    pub fn owners(&self, section: &[Range<usize>; N]) -> impl Iterator<Item = Rank> + Clone {
        let tiles = Indices::<N>::new(from_fn(|axis| {
            let Range { start, end } = section[axis];
            self.tile_along(axis, start) as isize..self.tile_along(axis, end - 1) as isize + 1
        }));
        tiles.map(|position| offset(self.cuts, position.map(|at| at as usize)) as Rank)
    }

    /// Where a cell is in the tile of its owner, `rank`.
    pub fn offset(&self, rank: Rank, index: [usize; N]) -> usize {
        let ranges = self.ranges(rank);
        let inside = from_fn(|axis| index[axis] - ranges[axis].start + self.halo);
        offset(self.extents(&ranges), inside)
    }
}

/// Where `index` is in an array with these `extents`.
#[inline]
pub fn offset<const N: usize>(extents: [usize; N], index: [usize; N]) -> usize {
    (0..N).fold(0, |offset, axis| offset * extents[axis] + index[axis])
}

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn every_cell_is_in_one_tile(
        shape in [2..9usize, 2..9usize, 2..9usize],
        halo in 0..3usize,
        tiles in [0..3usize, 0..3usize, 0..3usize],
        members in 1..14u32,
    ) {
        let layout = GridLayout::new(shape, halo, Boundary::Fixed).tiles(tiles);
        let Ok(tiling) = Tiling::new(layout, 1, members) else {
            let fewest: usize = tiles.iter().map(|count| count.max(&1)).product();
            assert!(fewest > members as usize || (0..3).any(|axis| tiles[axis] * halo > shape[axis]));
            return Ok(());
        };
        assert!((0..3).all(|axis| [0, tiling.cuts[axis]].contains(&tiles[axis])));
        let mut owners = vec![None; shape.iter().product()];
        for rank in 0..members {
            let ranges = tiling.ranges(rank);
            for index in Indices::new(ranges.clone().map(|it| it.start as isize..it.end as isize)) {
                let index = index.map(|at| at as usize);
                assert_eq!(owners[offset(shape, index)].replace(rank), None);
                assert_eq!(tiling.owner(index), rank);
            }
            for (axis, range) in ranges.iter().enumerate() {
                let Some(next) = tiling.neighbour(rank, axis, 1) else { continue };
                assert_eq!(tiling.neighbour(next, axis, 0), Some(rank));
                assert!(tiling.ranges(next)[axis].len() >= halo);
                assert_eq!(range.end, tiling.ranges(next)[axis].start);
            }
        }
        assert!(!owners.contains(&None));
    }
}
