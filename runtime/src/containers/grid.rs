//! Arrays of several dimensions, in tiles with halos.

mod halo;
mod indices;
mod mailboxes;
mod section;
mod tile;
mod tiling;

use std::marker::PhantomPinned;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use gasline_core::extension::Locate;

use self::halo::Exchanger;
use self::mailboxes::Mailboxes;
pub use self::tile::Tile;
use self::tiling::Tiling;
pub use self::tiling::{Boundary, GridLayout};
use crate::checks::check_index;
use crate::collectives::agreement::{Motion, digest};
use crate::job::team::Team;
use crate::memory::pointer::{GlobalPtr, GlobalSlice};
use crate::memory::proxy::Proxy;
use crate::memory::shared::Shared;
use crate::{Rank, Result};

/// An array of `N` dimensions, of which each member of a team owns one block: its [`Tile`]. A grid
/// that is too small for them all leaves the last members with empty tiles.
///
/// Any member reads and writes any cell or section, under the rules of [`Shared`]. In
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
///
/// # Errors
/// An index or a section outside it is refused, and so is a buffer of the wrong length.
#[derive(Debug)]
pub struct Grid<T, const N: usize> {
    /// A member's part is its tile, and then its mailboxes.
    memory: Shared<Slot<T>>,
    tiling: Tiling<N>,
    /// How many kernels this rank has begun.
    phase: u64,
}

/// The room for a cell. Neighbours write to the mailboxes while a kernel has the whole part as a
/// mutable slice, which the compiler would take to be exclusive if its elements were `Unpin`.
#[repr(transparent)]
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
struct Slot<T>(T, PhantomPinned);

impl<T, const N: usize> Unpin for Grid<T, N> {}

impl Team {
    /// Collective: allocates a grid of zeroed cells, whose tiles have `halo` more on every side.
    ///
    /// # Errors
    /// As for [`grid_with`](Self::grid_with).
    #[track_caller]
    pub fn grid<T: Pod, const N: usize>(
        &self,
        shape: [usize; N],
        halo: usize,
        boundary: Boundary,
    ) -> Result<Grid<T, N>> {
        self.grid_with(GridLayout::new(shape, halo, boundary))
    }

    /// Collective: the same, with a boundary for each axis or a chosen number of tiles along each.
    ///
    /// # Errors
    /// A [`GridLayout`] that cannot be met is refused, and so are layouts that differ between members.
    #[track_caller]
    pub fn grid_with<T: Pod, const N: usize>(&self, layout: GridLayout<N>) -> Result<Grid<T, N>> {
        const { assert!(N > 0, "a grid needs at least one axis") };
        let _turn = self.turn_of::<T>("grid")?;
        self.confirm(Motion::Distribute, digest(layout))?;
        let tiling = Tiling::new(layout, size_of::<T>(), self.size()).here()?;
        let cells = tiling.cell_count(self.rank());
        let mailboxes = if cells == 0 { 0 } else { Mailboxes::new(&tiling, size_of::<T>()).room() };
        let memory = self.alloc(cells + mailboxes.div_ceil(size_of::<T>()))?;
        Ok(Grid { memory, tiling, phase: 0 })
    }
}

impl<T: Pod, const N: usize> Grid<T, N> {
    /// The number of cells along each axis.
    pub fn shape(&self) -> [usize; N] {
        self.tiling.shape
    }

    /// The indices that a member owns along each axis.
    #[track_caller]
    pub fn ranges(&self, rank: Rank) -> Result<[Range<usize>; N]> {
        self.memory.allocation.part("ranges", rank)?;
        Ok(self.tiling.ranges(rank))
    }

    /// The member that owns the cell at `index`.
    #[inline]
    #[track_caller]
    pub fn owner(&self, index: [usize; N]) -> Result<Rank> {
        self.check_index("owner", index)?;
        Ok(self.tiling.owner(index))
    }

    /// The cell at `index`.
    #[track_caller]
    pub fn at(&self, index: [usize; N]) -> Result<GlobalPtr<'_, T>> {
        self.check_index("at", index)?;
        let rank = self.tiling.owner(index);
        let allocation = &self.memory.allocation;
        let part = GlobalSlice::new(allocation, rank, allocation.part("at", rank)?);
        part.at(self.tiling.offset(rank, index))
    }

    #[inline]
    #[track_caller]
    fn check_index(&self, call: &'static str, index: [usize; N]) -> Result<()> {
        for (index, len) in index.into_iter().zip(self.shape()) {
            check_index(call, index, len)?;
        }
        Ok(())
    }

    /// Collective: runs `kernel` on this rank's tile. See [`Shared::with_local`].
    #[track_caller]
    pub fn with_local<R>(&mut self, kernel: impl FnOnce(&mut Tile<'_, T, N>) -> R) -> Result<R> {
        let Self { memory, tiling, phase } = self;
        let rank = memory.team().rank();
        let exchanger = Exchanger::new(&memory.allocation, tiling, *phase + 1)?;
        memory.with_local(|part| {
            *phase += 1;
            let cells = bytemuck::cast_slice_mut(&mut part[..tiling.cell_count(rank)]);
            let result = Tile::lend(cells, tiling, rank, &exchanger, kernel);
            exchanger.leave();
            result
        })
    }

    /// A handle that a task or a handler can own.
    pub fn proxy(&self) -> Proxy<Self> {
        Proxy::new(Self { memory: self.memory.alias(), ..*self }, &self.memory.allocation)
    }

    /// Collective: gives the memory back. See [`Shared::free`].
    #[track_caller]
    pub fn free(self) -> Result<()> {
        self.memory.free()
    }
}
