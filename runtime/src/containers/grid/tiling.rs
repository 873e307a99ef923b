//! Cutting a grid into tiles, and finding cells in them. Cells are in row-major order.

use std::array::from_fn;
use std::ops::Range;

use super::Boundary;
use crate::Rank;

#[derive(Debug, Clone, Copy)]
pub struct Tiling<const N: usize> {
    pub shape: [usize; N],
    pub halo: usize,
    pub boundary: Boundary,
    /// The number of tiles along each axis.
    cuts: [usize; N],
}

impl<const N: usize> Tiling<N> {
    /// Makes the largest tile, with its halo, as small as it can. None is thinner than a halo.
    pub fn new(shape: [usize; N], halo: usize, boundary: Boundary, members: Rank) -> Self {
        let whole = Self { shape, halo, boundary, cuts: [1; N] };
        whole.best_from(0, members as usize)
    }

    fn best_from(self, axis: usize, members: usize) -> Self {
        let Some(len) = self.shape.get(axis) else { return self };
        let most = members.min(len / self.halo.max(1)).max(1);
        let choices = (if axis == N - 1 { most } else { 1 }..=most).map(|count| {
            let cuts = from_fn(|at| if at == axis { count } else { self.cuts[at] });
            Self { cuts, ..self }.best_from(axis + 1, members / count)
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
        let (mut rest, mut position) = (rank as usize, [0; N]);
        for axis in (0..N).rev() {
            (rest, position[axis]) = (rest / self.cuts[axis], rest % self.cuts[axis]);
        }
        (rest == 0).then_some(position)
    }

    /// The cells that a member owns.
    pub fn ranges(&self, rank: Rank) -> [Range<usize>; N] {
        let Some(position) = self.position(rank) else { return from_fn(|_| 0..0) };
        let edge = |axis: usize, tile| {
            (self.shape[axis] as u128 * tile as u128 / self.cuts[axis] as u128) as usize
        };
        from_fn(|axis| edge(axis, position[axis])..edge(axis, position[axis] + 1))
    }

    /// The extents of a member's tile, with its halo.
    pub fn extents(&self, rank: Rank) -> [usize; N] {
        self.ranges(rank)
            .map(|range| if range.is_empty() { 0 } else { range.len() + 2 * self.halo })
    }

    /// The member next to `rank` along `axis`, on its low side (0) or its high side (1).
    pub fn neighbour(&self, rank: Rank, axis: usize, side: usize) -> Option<Rank> {
        let (mut position, count) = (self.position(rank)?, self.cuts[axis]);
        if self.boundary == Boundary::Fixed && position[axis] == [0, count - 1][side] {
            return None;
        }
        position[axis] = (position[axis] + [count - 1, 1][side]) % count;
        Some(offset(self.cuts, position) as Rank)
    }

    /// The owner of a cell that is in the grid, and its offset there.
    pub fn locate(&self, index: [usize; N]) -> (Rank, usize) {
        let tile = |axis: usize| {
            (((index[axis] as u128 + 1) * self.cuts[axis] as u128 - 1) / self.shape[axis] as u128)
                as usize
        };
        let rank = offset(self.cuts, from_fn(tile)) as Rank;
        let ranges = self.ranges(rank);
        let inside = from_fn(|axis| index[axis] - ranges[axis].start + self.halo);
        (rank, offset(self.extents(rank), inside))
    }
}

#[inline(always)]
pub fn offset<const N: usize>(extents: [usize; N], index: [usize; N]) -> usize {
    (0..N).fold(0, |offset, axis| offset * extents[axis] + index[axis])
}

/// The offsets of each row of a box, in an array with these `extents`.
pub fn rows<const N: usize>(
    extents: [usize; N],
    ranges: [Range<usize>; N],
) -> impl Iterator<Item = Range<usize>> {
    let count = ranges[..N - 1].iter().map(Range::len).product();
    (0..count).map(move |mut row: usize| {
        let mut first = ranges.clone().map(|range| range.start);
        for axis in (0..N - 1).rev() {
            first[axis] += row % ranges[axis].len();
            row /= ranges[axis].len();
        }
        offset(extents, first)..offset(extents, first) + ranges[N - 1].len()
    })
}

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn every_cell_is_in_one_tile(shape in [1..9usize, 1..9usize, 1..9usize], halo in 0..3usize, members in 1..14u32) {
        let tiling = Tiling::new(shape, halo, Boundary::Fixed, members);
        let mut owners = vec![None; shape.iter().product()];
        for rank in 0..members {
            for cell in rows(shape, tiling.ranges(rank)).flatten() {
                let index = [cell / shape[2] / shape[1], cell / shape[2] % shape[1], cell % shape[2]];
                assert_eq!((owners[cell].replace(rank), tiling.locate(index).0), (None, rank));
            }
            for axis in 0..3 {
                let Some(next) = tiling.neighbour(rank, axis, 1) else { continue };
                assert_eq!(tiling.neighbour(next, axis, 0), Some(rank));
                assert!(tiling.ranges(next)[axis].len() >= halo);
                assert_eq!(tiling.ranges(rank)[axis].end, tiling.ranges(next)[axis].start);
            }
        }
        assert!(!owners.contains(&None));
    }
}
