//! The phase in which no member writes to an array.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use bytemuck::Pod;

use gasline_core::extension::TeamExtension;

use super::DistArray;
use crate::Result;

/// A [`DistArray`] that no member can change. See [`DistArray::read_only`].
#[derive(Debug, Clone, Copy)]
pub struct ReadOnly<'a, T>(&'a DistArray<T>);

impl<T: Pod> DistArray<T> {
    /// Collective: runs `kernel` while no member can write to the array. It has this rank's elements
    /// as an ordinary slice, and may read any other's. It starts when every member's transfers are
    /// complete, and this returns when every member's kernel has.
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
        self.shared.allocation.enter_read_only_mode()?;
        let outcome = catch_unwind(AssertUnwindSafe(|| kernel(ReadOnly(self))));
        // Even after a panic, this rank may not write while the others may have their slices.
        self.shared.allocation.forbid_transfers();
        let result = outcome.unwrap_or_else(|panic| resume_unwind(panic));
        self.shared.allocation.team.raw().continue_call();
        self.shared.allocation.leave_local_mode().map(|()| result)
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
