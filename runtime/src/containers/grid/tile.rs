//! One rank's block of a grid, as ordinary memory.

use std::array::from_fn;
use std::ops::{Deref, DerefMut, Index, IndexMut, Range};

use bytemuck::Pod;
use gasline_core::extension::Locate;
use gasline_core::extension::profile::{self, Kind};

use super::halo::Exchanger;
use super::indices::Indices;
use super::tiling::{Boundary, Tiling};
use crate::{Rank, Result};

/// This rank's block of a [`Grid`](crate::Grid) and the halo round it, as ordinary memory.
///
/// It is indexed by the grid's own indices, which in the halo may be negative or past the end.
///
/// A clone is a second buffer, which can exchange halos too. [`swap`](std::mem::swap) exchanges two
/// without copying, and the grid is left with whichever cells the kernel's argument has at the end.
///
/// ```
/// gasline::run(|world| {
///     let mut grid = world.grid::<u32, 2>([8, 8], 1, gasline::Boundary::Periodic)?;
///     grid.at([0, 0])?.put(1)?;
///     grid.with_local(|now| {
///         let mut next = now.clone();
///         for _step in 0..3 {
///             now.exchange_halos()?;
///             for [y, x] in now.row_starts() {
///                 next.row_mut([y, x]).copy_from_slice(now.row([y - 1, x - 1]));
///             }
///             std::mem::swap(now, &mut next);
///         }
///         gasline::Result::Ok(())
///     })??;
///     assert_eq!(grid.at([3, 3])?.get()?, 1);
///     Ok(())
/// });
/// ```
///
/// # Panics
/// If a cell or a row is outside the tile and its halo.
#[derive(Debug, Clone)]
pub struct Tile<'a, T, const N: usize> {
    /// There are as many as the product of `extents`.
    cells: Cells<'a, T>,
    /// The index of its first cell, which is in the halo.
    origin: [isize; N],
    extents: [usize; N],
    /// The distance between neighbouring cells along each axis.
    strides: [usize; N],
    /// The number of cells that it owns in each row.
    width: usize,
    tiling: &'a Tiling<N>,
    exchanger: &'a Exchanger<T, N>,
}

#[derive(Debug)]
enum Cells<'a, T> {
    OfGrid(&'a mut [T]),
    Cloned(Box<[T]>),
}

impl<T: Clone> Clone for Cells<'_, T> {
    fn clone(&self) -> Self {
        Self::Cloned(Box::from(&**self))
    }
}

impl<T> Deref for Cells<'_, T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        match self {
            Self::OfGrid(cells) => cells,
            Self::Cloned(cells) => cells,
        }
    }
}

impl<T> DerefMut for Cells<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        match self {
            Self::OfGrid(cells) => cells,
            Self::Cloned(cells) => cells,
        }
    }
}

impl<T: Pod, const N: usize> Tile<'_, T, N> {
    /// Runs `kernel` on the tile of `rank`, which has these `cells`.
    #[inline]
    pub(super) fn lend<R>(
        cells: &mut [T],
        tiling: &Tiling<N>,
        rank: Rank,
        exchanger: &Exchanger<T, N>,
        kernel: impl FnOnce(&mut Tile<'_, T, N>) -> R,
    ) -> R {
        let ranges = tiling.ranges(rank);
        let extents = tiling.extents(&ranges);
        assert_eq!(cells.len(), extents.iter().product());
        let mut tile = Tile {
            cells: Cells::OfGrid(cells),
            origin: from_fn(|axis| ranges[axis].start as isize - tiling.halo as isize),
            extents,
            strides: from_fn(|axis| extents[axis + 1..].iter().product()),
            width: ranges[N - 1].len(),
            tiling,
            exchanger,
        };
        let result = kernel(&mut tile);
        if let Cells::Cloned(latest) = tile.cells {
            cells.copy_from_slice(&latest);
        }
        result
    }

    /// The indices that this rank owns along each axis.
    #[inline]
    pub fn ranges(&self) -> [Range<isize>; N] {
        let halo = self.tiling.halo;
        from_fn(|axis| {
            let start = self.origin[axis] + halo as isize;
            start..start + self.extents[axis].saturating_sub(2 * halo) as isize
        })
    }

    /// The indices of the cells that this rank owns, in row-major order. With `for_each`, unlike `for`,
    /// the compiler sees a loop along each row. [`row`](Self::row) is quicker still.
    #[inline]
    pub fn indices(&self) -> impl ExactSizeIterator<Item = [isize; N]> + Clone + use<T, N> {
        Indices::new(self.ranges())
    }

    /// The index of the first cell that this rank owns in each of its rows. A row runs along the last
    /// axis.
    #[inline]
    pub fn row_starts(&self) -> impl ExactSizeIterator<Item = [isize; N]> + Clone + use<T, N> {
        Indices::of_rows(self.ranges())
    }

    /// The cells from `start` on along the last axis, and as many as this rank owns in a row. So
    /// `row([y, x - 1])` has the left neighbour of each cell of `row([y, x])`.
    #[inline]
    #[track_caller]
    pub fn row(&self, start: [isize; N]) -> &[T] {
        let row = self.find(self.cells.as_ptr().cast_mut(), start, self.width);
        // SAFETY: `find` has checked that the row is within the extents.
        unsafe { std::slice::from_raw_parts(row, self.width) }
    }

    /// The same, to change.
    #[inline]
    #[track_caller]
    pub fn row_mut(&mut self, start: [isize; N]) -> &mut [T] {
        let cells = self.cells.as_mut_ptr();
        // SAFETY: as for `row`.
        unsafe { std::slice::from_raw_parts_mut(self.find(cells, start, self.width), self.width) }
    }

    /// The member that owns a cell. An index wraps round a periodic axis, and beyond a fixed one
    /// nobody owns it.
    #[inline]
    pub fn owner(&self, index: [isize; N]) -> Option<Rank> {
        let mut inside = [0; N];
        for (axis, at) in index.into_iter().enumerate() {
            let len = self.tiling.shape[axis] as isize;
            inside[axis] = match self.tiling.boundaries[axis] {
                _ if (0..len).contains(&at) => at as usize,
                Boundary::Periodic => at.rem_euclid(len) as usize,
                Boundary::Fixed => return None,
            };
        }
        Some(self.tiling.owner(inside))
    }

    /// The number of cells along each axis, with the halo.
    #[inline]
    pub fn extents(&self) -> [usize; N] {
        self.extents
    }

    /// All its cells, with the halo, in row-major order.
    #[inline]
    pub fn as_slice(&self) -> &[T] {
        &self.cells
    }

    /// The same, to change.
    #[inline]
    pub fn as_mut_slice(&mut self) -> &mut [T] {
        &mut self.cells
    }

    /// Fills the halo, corners included, from the tiles that own those cells. Every member calls it
    /// equally often, but each waits only for the tiles next to its own.
    ///
    /// # Errors
    /// If the kernel of a tile next to this one has returned without the call, or is accumulating.
    #[track_caller]
    pub fn exchange_halos(&mut self) -> Result<()> {
        let _call = profile::call("exchange_halos", Kind::Collective);
        self.exchanger.exchange(&mut self.cells).here()
    }

    /// The reverse of an [exchange](Self::exchange_halos): `combine` merges each cell of the halo,
    /// corners included, into the cell that it stands for, and it is then zero. Cells beyond a fixed
    /// boundary stand for none, and are left with what the tiles have put there between them.
    ///
    /// `combine` is associative and commutative. Its calls are in the same order in every run.
    ///
    /// ```
    /// gasline::run(|world| {
    ///     let mut grid = world.grid::<u32, 2>([8, 8], 1, gasline::Boundary::Periodic)?;
    ///     grid.with_local(|tile| {
    ///         tile.indices().for_each(|[y, x]| tile[[y + 1, x + 1]] += 1);
    ///         tile.accumulate_halos(|cell, more| *cell += more)
    ///     })??;
    ///     assert_eq!(grid.to_vec()?, [1; 64]);
    ///     Ok(())
    /// });
    /// ```
    ///
    /// # Errors
    /// If the kernel of a tile next to this one has returned without the call, or is exchanging.
    #[track_caller]
    pub fn accumulate_halos(&mut self, combine: impl FnMut(&mut T, T)) -> Result<()> {
        let _call = profile::call("accumulate_halos", Kind::Collective);
        self.exchanger.accumulate(&mut self.cells, combine).here()
    }

    /// The address of a row of `len` cells, if all of it is within the extents. With strides, the
    /// cells of a stencil share most of their arithmetic.
    #[inline]
    #[track_caller]
    fn find(&self, mut cells: *mut T, start: [isize; N], len: usize) -> *mut T {
        for (axis, &index) in start.iter().enumerate() {
            let inside = index.wrapping_sub(self.origin[axis]) as usize;
            let is_last = axis == N - 1;
            // No row is longer than the last extent, unless that is 0 and the row is one cell.
            if inside >= self.extents[axis] + 1 - if is_last { len } else { 1 } {
                self.outside(axis);
            }
            cells = cells.wrapping_add(if is_last { inside } else { inside * self.strides[axis] });
        }
        cells
    }

    /// It does not take the index, for which a stencil has no register to spare.
    #[cold]
    #[inline(never)]
    #[track_caller]
    fn outside(&self, axis: usize) -> ! {
        let range = self.origin[axis]..self.origin[axis] + self.extents[axis] as isize;
        panic!(
            "a cell is outside this rank's tile and its halo, which have {range:?} on axis {axis}"
        )
    }
}

#[cfg(feature = "ndarray")]
impl<T: Pod, const N: usize> Tile<'_, T, N>
where
    [usize; N]: ndarray::IntoDimension,
{
    /// All its cells, with the halo. The first that this rank owns is at the halo's width.
    pub fn view(&self) -> ndarray::ArrayView<'_, T, <[usize; N] as ndarray::IntoDimension>::Dim> {
        ndarray::ArrayView::from_shape(self.extents, self.as_slice()).expect("it has that shape")
    }

    /// The same, to change.
    ///
    /// ```
    /// gasline::run(|world| {
    ///     let mut grid = world.grid::<u8, 2>([4, 6], 1, gasline::Boundary::Fixed)?;
    ///     grid.with_local(|tile| {
    ///         tile.view_mut()[[1, 2]] = 7;
    ///         let [row, column] = tile.ranges().map(|range| range.start);
    ///         assert_eq!((tile[[row, column + 1]], tile.view().sum()), (7, 7));
    ///     })?;
    ///     Ok(())
    /// });
    /// ```
    pub fn view_mut(
        &mut self,
    ) -> ndarray::ArrayViewMut<'_, T, <[usize; N] as ndarray::IntoDimension>::Dim> {
        ndarray::ArrayViewMut::from_shape(self.extents, self.as_mut_slice())
            .expect("it has that shape")
    }
}

impl<T: Pod, const N: usize> Index<[isize; N]> for Tile<'_, T, N> {
    type Output = T;

    #[inline]
    fn index(&self, index: [isize; N]) -> &T {
        // SAFETY: `find` checks that the cell is within the extents.
        unsafe { &*self.find(self.cells.as_ptr().cast_mut(), index, 1) }
    }
}

impl<T: Pod, const N: usize> IndexMut<[isize; N]> for Tile<'_, T, N> {
    #[inline]
    fn index_mut(&mut self, index: [isize; N]) -> &mut T {
        let cells = self.cells.as_mut_ptr();
        // SAFETY: as for `index`.
        unsafe { &mut *self.find(cells, index, 1) }
    }
}
