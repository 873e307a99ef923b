//! Arrays of several dimensions, in tiles with halos.

mod tiling;

use std::array::from_fn;
use std::ops::{Index, IndexMut, Range};

use bytemuck::{Pod, zeroed_vec};
use gasline_core::extension::{Locate, TeamExtension};

use self::tiling::{Tiling, offset, rows};
use crate::checks::check_index;
use crate::collectives::agreement::{Motion, digest};
use crate::job::activity::client;
use crate::job::team::Team;
use crate::memory::atomic::Atomic;
use crate::memory::pointer::GlobalPtr;
use crate::memory::shared::Shared;
use crate::scope;
use crate::{Error, Rank, Result};

/// What lies beyond the edges of a [`Grid`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Boundary {
    /// Halo cells that no exchange fills: zero, or what the program writes there.
    Fixed,
    /// The opposite edge.
    Periodic,
}

/// An array of `N` dimensions, of which each member of a team owns one block: its [`Tile`]. A grid
/// that is too small for them all leaves the last members with empty tiles.
///
/// Any member reads and writes any cell, under the rules of [`Shared`]. In
/// [`with_local`](Self::with_local), each computes on its tile and exchanges halos with the next.
///
/// ```
/// use gasline::Boundary;
///
/// gasline::run(|world| {
///     let mut grid = world.grid::<isize, 2>([8, 8], 1, Boundary::Periodic)?;
///     grid.with_local(|tile| {
///         tile.indices().for_each(|[row, column]| tile[[row, column]] = row);
///         tile.exchange_halos()?;
///         assert!(tile.indices().all(|[row, column]| tile[[row + 1, column]] == (row + 1) % 8));
///         gasline::Result::Ok(())
///     })??;
///     assert_eq!(grid.at([5, 2])?.get()?, 5);
///     Ok(())
/// });
/// ```
#[derive(Debug)]
pub struct Grid<T, const N: usize> {
    cells: Shared<T>,
    tiling: Tiling<N>,
    inbox: Inbox<T>,
}

/// Where faces arrive, since nobody may write to a tile in local mode. A neighbour can be one
/// exchange ahead, so each side of each axis has a place for odd exchanges and one for even.
#[derive(Debug)]
struct Inbox<T> {
    faces: Shared<T>,
    /// For each side of each axis, how many faces have come.
    arrivals: Shared<Atomic<u64>>,
    /// The room for one face.
    face: usize,
    exchanges: u64,
}

/// This rank's block of a [`Grid`] and the halo round it, as ordinary memory.
///
/// It is indexed by the grid's own indices, which in the halo may be negative or past the end.
#[derive(Debug)]
pub struct Tile<'a, T, const N: usize> {
    cells: &'a mut [T],
    /// The index of its first cell, which is in the halo.
    origin: [isize; N],
    extents: [usize; N],
    tiling: Tiling<N>,
    inbox: &'a mut Inbox<T>,
}

impl Team {
    /// Collective: allocates a grid of zeroed cells, whose tiles have `halo` more on every side.
    #[track_caller]
    pub fn grid<T: Pod, const N: usize>(
        &self,
        shape: [usize; N],
        halo: usize,
        boundary: Boundary,
    ) -> Result<Grid<T, N>> {
        const { assert!(N > 0, "a grid needs at least one axis") };
        self.confirm(Motion::Distribute, digest((shape, halo, boundary)))?;
        let grow =
            |cells: usize, len: &usize| cells.checked_mul(len.checked_add(halo.checked_mul(2)?)?);
        let fits = shape.iter().try_fold(4 * N, grow).is_some_and(|it| it <= isize::MAX as usize);
        if !fits || shape.iter().any(|len| *len < halo.max(1)) {
            return Err(Error::invalid(format!(
                "grid: cannot make {shape:?} cells with a halo of {halo}; each axis needs at least \
                 one cell and as many as the halo, and the whole must fit in memory"
            )))
            .here();
        }
        let tiling = Tiling::new(shape, halo, boundary, self.size());
        let largest = tiling.largest();
        let face = largest.iter().product::<usize>() / largest.iter().min().unwrap_or(&1) * halo;
        let cells = self.continued().alloc(tiling.extents(self.rank()).iter().product())?;
        let faces = self.continued().alloc(4 * N * face)?;
        let arrivals = self.continued().alloc(2 * N)?;
        Ok(Grid { cells, tiling, inbox: Inbox { faces, arrivals, face, exchanges: 0 } })
    }
}

impl<T: Pod, const N: usize> Grid<T, N> {
    /// The number of cells along each axis.
    pub fn shape(&self) -> [usize; N] {
        self.tiling.shape
    }

    /// The cell at `index`. The pointer's [`rank`](GlobalPtr::rank) is its owner.
    #[track_caller]
    pub fn at(&self, index: [usize; N]) -> Result<GlobalPtr<'_, T>> {
        for (index, len) in index.into_iter().zip(self.shape()) {
            check_index("at", index, len)?;
        }
        let (rank, offset) = self.tiling.locate(index);
        self.cells.at(rank, offset)
    }

    /// Reads the whole grid, in row-major order.
    #[track_caller]
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let tiling = &self.tiling;
        let mut all = zeroed_vec(self.shape().iter().product());
        for rank in 0..self.cells.team().size() {
            let tile = self.cells.on(rank)?.to_vec()?;
            let ranges = tiling.ranges(rank);
            let inside = ranges.clone().map(|range| tiling.halo..tiling.halo + range.len());
            let pairs = rows(tiling.shape, ranges).zip(rows(tiling.extents(rank), inside));
            for (to, from) in pairs.filter(|(to, _)| !to.is_empty()) {
                all[to].copy_from_slice(&tile[from]);
            }
        }
        Ok(all)
    }

    /// Collective: runs `kernel` on this rank's tile. See [`Shared::with_local`].
    #[track_caller]
    pub fn with_local<R>(&mut self, kernel: impl FnOnce(&mut Tile<'_, T, N>) -> R) -> Result<R> {
        let rank = self.cells.team().rank();
        let tiling = self.tiling;
        let inbox = &mut self.inbox;
        let origin = tiling.ranges(rank).map(|range| range.start as isize - tiling.halo as isize);
        let extents = tiling.extents(rank);
        self.cells.with_local(|cells| kernel(&mut Tile { cells, origin, extents, tiling, inbox }))
    }

    /// Collective: gives the memory back. See [`Shared::free`].
    #[track_caller]
    pub fn free(self) -> Result<()> {
        let team = self.cells.team().clone();
        self.cells.free()?;
        team.raw().continue_call();
        self.inbox.faces.free()?;
        team.raw().continue_call();
        self.inbox.arrivals.free()
    }
}

impl<T: Pod, const N: usize> Tile<'_, T, N> {
    fn rank(&self) -> Rank {
        self.inbox.faces.team().rank()
    }

    /// The indices that this rank owns along each axis.
    pub fn ranges(&self) -> [Range<isize>; N] {
        self.tiling.ranges(self.rank()).map(|range| range.start as isize..range.end as isize)
    }

    /// The indices of the cells that this rank owns, in row-major order.
    pub fn indices(&self) -> impl Iterator<Item = [isize; N]> + use<T, N> {
        let ranges = self.ranges();
        let first = ranges.clone().map(|range| range.start);
        std::iter::successors((!self.cells.is_empty()).then_some(first), move |last| {
            let axis = (0..N).rfind(|axis| last[*axis] + 1 < ranges[*axis].end)?;
            Some(from_fn(
                |at| if at > axis { first[at] } else { last[at] + isize::from(at == axis) },
            ))
        })
    }

    /// The number of cells along each axis, with the halo.
    pub fn extents(&self) -> [usize; N] {
        self.extents
    }

    /// All its cells, with the halo, in row-major order.
    pub fn as_slice(&self) -> &[T] {
        self.cells
    }

    /// The same, to change.
    pub fn as_mut_slice(&mut self) -> &mut [T] {
        self.cells
    }

    /// Fills the halo, corners included, from the tiles that own those cells. Every member calls it
    /// equally often, but each waits only for the tiles next to its own.
    #[track_caller]
    pub fn exchange_halos(&mut self) -> Result<()> {
        client("exchange_halos")?;
        self.inbox.exchanges += 1;
        // One axis after another, each with the halos of the others, so that corners are passed on.
        (0..N).try_for_each(|axis| self.exchange_along(axis)).here()
    }

    fn exchange_along(&mut self, axis: usize) -> Result<()> {
        let rank = self.rank();
        let halo = self.tiling.halo;
        let extents = self.extents;
        let Inbox { faces, arrivals, face, exchanges } = &*self.inbox;
        let neighbours =
            (0..2).filter_map(|side| Some((side, self.tiling.neighbour(rank, axis, side)?)));
        // The layer that is `depth` cells in from one side.
        let layer = |side: usize, depth: usize| {
            let start = if side == 0 { depth } else { extents[axis] - depth - halo };
            rows(
                extents,
                from_fn(|at| if at == axis { start..start + halo } else { 0..extents[at] }),
            )
        };
        let len = self.cells.len().checked_div(extents[axis]).unwrap_or(0) * halo;
        let place = |rank, side: usize| {
            let start = (2 * (2 * axis + side) + *exchanges as usize % 2) * face;
            faces.on(rank)?.slice(start..start + len)
        };
        let mut packed = [Vec::with_capacity(len), Vec::with_capacity(len)];
        for (side, _) in neighbours.clone() {
            layer(side, halo).for_each(|row| packed[side].extend_from_slice(&self.cells[row]));
        }
        scope(|scope| {
            neighbours.clone().try_for_each(|(side, next)| {
                let signal = arrivals.at(next, 2 * axis + 1 - side)?;
                scope.put_signal(place(next, 1 - side)?, &packed[side], signal, 1)
            })
        })?;
        for (side, _) in neighbours {
            arrivals.at(rank, 2 * axis + side)?.wait_until(|count| count >= *exchanges)?;
            place(rank, side)?.get(&mut packed[side])?;
            let mut rest = &packed[side][..];
            for row in layer(side, 0) {
                let cells = rest.split_off(..row.len()).expect("both faces have one shape");
                self.cells[row].copy_from_slice(cells);
            }
        }
        Ok(())
    }

    #[inline(always)]
    #[track_caller]
    fn offset(&self, index: [isize; N]) -> usize {
        let inside = from_fn(|axis| index[axis].wrapping_sub(self.origin[axis]) as usize);
        let is_inside = (0..N).all(|axis| inside[axis] < self.extents[axis]);
        assert!(is_inside, "cell {index:?} is outside this rank's tile and its halo");
        offset(self.extents, inside)
    }
}

#[cfg(feature = "ndarray")]
impl<T: Pod, const N: usize> Tile<'_, T, N>
where
    [usize; N]: ndarray::IntoDimension,
{
    /// All its cells, with the halo. The first that this rank owns is at the halo's width.
    pub fn view(&self) -> ndarray::ArrayView<'_, T, <[usize; N] as ndarray::IntoDimension>::Dim> {
        ndarray::ArrayView::from_shape(self.extents, self.cells).expect("it has that shape")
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
        ndarray::ArrayViewMut::from_shape(self.extents, self.cells).expect("it has that shape")
    }
}

impl<T: Pod, const N: usize> Index<[isize; N]> for Tile<'_, T, N> {
    type Output = T;

    #[inline(always)]
    fn index(&self, index: [isize; N]) -> &T {
        &self.cells[self.offset(index)]
    }
}

impl<T: Pod, const N: usize> IndexMut<[isize; N]> for Tile<'_, T, N> {
    #[inline(always)]
    fn index_mut(&mut self, index: [isize; N]) -> &mut T {
        &mut self.cells[self.offset(index)]
    }
}
