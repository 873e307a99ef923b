//! The phase in which no member writes to an array.

use bytemuck::Pod;

use super::DistArray;
use crate::Result;
use crate::collectives::agreement::Motion;

/// A [`DistArray`] that no member can change. See [`DistArray::read_only`].
///
/// ```
/// gasline::run(|world| {
///     let mut array = world.array::<u8>(4, gasline::Distribution::Cyclic)?;
///     assert_eq!(array.read_only(|all| all.gather(&[3, 0]))??, [0, 0]);
///     Ok(())
/// });
/// ```
///
/// # Errors
/// An index or a range that is outside the array is refused.
#[derive(Debug, Clone, Copy)]
pub struct ReadOnly<'a, T>(&'a DistArray<T>);

impl<T: Pod> DistArray<T> {
    /// Collective: runs `kernel` while no member can write to the array. It has this rank's elements
    /// as an ordinary slice, and may read any other's. It starts when every member's transfers are
    /// complete, and this returns when every member's kernel has. A kernel that fails is treated as in
    /// [`Shared::with_local`](crate::Shared::with_local).
    ///
    /// ```
    /// gasline::run(|world| {
    ///     let mut array = world.array::<u64>(100, gasline::Distribution::Block)?;
    ///     array.for_each_local(|index, value| *value = index as u64)?;
    ///     array.read_only(|all| {
    ///         assert!(all.local().is_sorted());
    ///         assert_eq!(all.get(99), Ok(99));
    ///     })?;
    ///     Ok(())
    /// });
    /// ```
    #[track_caller]
    pub fn read_only<R>(&mut self, kernel: impl FnOnce(ReadOnly<'_, T>) -> R) -> Result<R> {
        let team = self.shared.team().clone();
        let turn = team.turn("read_only")?;
        self.shared.allocation.stop("read_only", Motion::IntoReadOnly)?;
        // Even while the gate is closed, this handle still reads.
        let reader = self.alias();
        self.shared.allocation.follow_gate();
        let close = self.shared.allocation.restarter();
        let result = team.phase(turn, || kernel(ReadOnly(&reader)), close);
        self.shared.allocation.follow_gate();
        result
    }
}

impl<'a, T: Pod> ReadOnly<'a, T> {
    /// The elements that this rank owns, in order.
    pub fn local(self) -> &'a [T] {
        // SAFETY: every member is in its kernel, or has left it and may not transfer.
        unsafe { &*self.0.shared.own_elements() }
    }

    /// Reads an element.
    #[inline]
    #[track_caller]
    pub fn get(self, index: usize) -> Result<T> {
        self.0.get(index)
    }

    /// Reads the elements from `start` on into `buffer`.
    #[track_caller]
    pub fn read(self, start: usize, buffer: &mut [T]) -> Result<()> {
        self.0.read(start, buffer)
    }

    /// Reads the elements at `indices`, with few messages.
    #[track_caller]
    pub fn gather(self, indices: &[usize]) -> Result<Vec<T>> {
        self.0.gather(indices)
    }
}
