//! Copies between a buffer and a box of a grid's cells, on any members.

use std::array::from_fn;
use std::ops::Range;
use std::sync::atomic::Ordering::AcqRel;
use std::sync::atomic::fence;

use bytemuck::{Pod, zeroed_vec};
use gasline_core::extension::profile::{self, Kind};
use gasline_core::extension::{Awaited, Direction, Extension, Locate, placed};
use gasline_pshm::copy;

use super::Grid;
use super::indices::Indices;
use super::tiling::offset;
use crate::checks::check_length;
use crate::job::activity::client;
use crate::raw::{Completion, Strided};
use crate::{Error, Result};

impl<T: Pod, const N: usize> Grid<T, N> {
    /// Reads a box of cells into `buffer`, in row-major order.
    ///
    /// ```
    /// gasline::run(|world| {
    ///     let grid = world.grid::<u8, 2>([4, 4], 0, gasline::Boundary::Fixed)?;
    ///     grid.put_section([1..3, 1..3], &[1, 2, 3, 4])?;
    ///     let mut column = [0; 4];
    ///     grid.get_section([0..4, 2..3], &mut column)?;
    ///     assert_eq!(column, [0, 2, 4, 0]);
    ///     Ok(())
    /// });
    /// ```
    #[track_caller]
    pub fn get_section(&self, section: [Range<usize>; N], buffer: &mut [T]) -> Result<()> {
        // SAFETY: the buffer is writable.
        unsafe { self.copy_section("get_section", Direction::Get, section, buffer) }
    }

    /// Writes `values` to a box of cells, in row-major order, and returns when they are there.
    #[track_caller]
    pub fn put_section(&self, section: [Range<usize>; N], values: &[T]) -> Result<()> {
        let values = std::ptr::from_ref(values).cast_mut();
        // SAFETY: a put only reads the buffer.
        unsafe { self.copy_section("put_section", Direction::Put, section, values) }
    }

    /// Reads the whole grid, in row-major order.
    #[track_caller]
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut all = zeroed_vec(self.shape().iter().product());
        let whole = self.shape().map(|len| 0..len);
        // SAFETY: the buffer is writable.
        unsafe { self.copy_section("to_vec", Direction::Get, whole, &raw mut all[..]) }?;
        Ok(all)
    }

    /// # Safety
    /// `buffer` is readable, and for a get writable.
    #[track_caller]
    unsafe fn copy_section(
        &self,
        call: &'static str,
        direction: Direction,
        section: [Range<usize>; N],
        buffer: *mut [T],
    ) -> Result<()> {
        let _call = profile::call(call, Kind::Transfer);
        for (&Range { start, end }, len) in section.iter().zip(self.shape()) {
            if start > end || end > len {
                return Err(Error::BadRange { call: placed(call), start, end, len });
            }
        }
        let shape = section.each_ref().map(Range::len);
        check_length(call, buffer.len(), shape.iter().product())?;
        if buffer.is_empty() {
            return Ok(());
        }
        let team = self.memory.team();
        let owners = self.tiling.owners(&section);
        // A thread that may not communicate may still reach the cells of this rank.
        let is_confined = match client(call) {
            Err(refusal) if owners.clone().any(|rank| rank != team.rank()) => return Err(refusal),
            allowed => allowed.is_err(),
        };
        let runtime = team.runtime;
        let mut done = Awaited::new(runtime.waiter());
        for rank in owners {
            let part = self.memory.allocation.part(call, rank)?;
            let owned = self.tiling.ranges(rank);
            let first = from_fn(|axis| section[axis].start.max(owned[axis].start));
            let counts: [usize; N] =
                from_fn(|axis| section[axis].end.min(owned[axis].end) - first[axis]);
            let in_buffer = offset(shape, from_fn(|axis| first[axis] - section[axis].start));
            let block = Strided {
                local: buffer.cast::<T>().wrapping_add(in_buffer).cast(),
                local_strides: &strides::<T, N>(shape),
                address: part.address + self.tiling.offset(rank, first) * size_of::<T>(),
                remote_strides: &strides::<T, N>(self.tiling.extents(&owned)),
                element: size_of::<T>(),
                counts: &from_fn::<_, N, _>(|dimension| counts[N - 1 - dimension]),
            };
            let at = part.owner.into();
            let completion = Completion::new(&mut done.0);
            // SAFETY: the block lies in the buffer and in the tile, and `done` waits when dropped.
            unsafe {
                match direction {
                    _ if is_confined => copy_own::<N>(direction, &block),
                    Direction::Get => runtime.get_strided(at, &block, completion).here()?,
                    Direction::Put => runtime.put_strided(at, &block, None, completion).here()?,
                }
            }
        }
        Ok(())
    }
}

/// The bytes between neighbouring cells along each axis, from the last axis to the first.
fn strides<T, const N: usize>(extents: [usize; N]) -> [isize; N] {
    from_fn(|dimension| (extents[N - dimension..].iter().product::<usize>() * size_of::<T>()) as _)
}

/// Makes a transfer with this rank's own segment, without the runtime.
///
/// # Safety
/// Both sides are valid, and the elements of the first of the `N` dimensions lie side by side.
unsafe fn copy_own<const N: usize>(direction: Direction, block: &Strided<'_>) {
    let count = |dimension| if dimension == 0 { 1 } else { block.counts[dimension] as isize };
    for row in Indices::<N>::new(from_fn(|dimension| 0..count(dimension))) {
        let distance = |strides: &[isize]| (0..N).map(|at| row[at] * strides[at]).sum::<isize>();
        let local = block.local.wrapping_offset(distance(block.local_strides));
        let own = block.address.wrapping_add_signed(distance(block.remote_strides)) as *mut u8;
        let len = block.counts[0] * block.element;
        // SAFETY: the caller's promise.
        unsafe {
            match direction {
                Direction::Get => copy(local, own, len),
                Direction::Put => copy(own, local, len),
            }
        }
    }
    fence(AcqRel);
}
