//! Collectives that do not block. Each owns its buffer, which outlives a future that is dropped.

use bytemuck::Pod;

use super::reductions::user_reduction;
use crate::job::team::Team;
use crate::memory::atomic::Number;
use crate::memory::transfer::Transfer;
use crate::raw::{AtomicOp, Event, Reduction};
use crate::reply::Reply;
use crate::{Rank, Result};

/// # Collectives as futures
///
/// Each starts when it is called, so all members call them in the same order, and may await them in
/// any.
///
/// ```
/// gasline::run(|world| {
///     let total = world.sum_async(1)?;
///     let largest = world.max_async(world.rank())?;
///     assert_eq!(largest.wait()? + 1, total.wait()?);
///     Ok(())
/// });
/// ```
///
/// ## Errors
///
/// Each fails at once where its blocking form would. A thread is in one only while it starts it.
impl Team {
    /// Starts a [`barrier`](Self::barrier).
    #[track_caller]
    pub fn barrier_async(&self) -> Result<Transfer<()>> {
        let _turn = self.barrier_turn("barrier_async")?;
        // SAFETY: there is no buffer.
        unsafe {
            Transfer::start(self.runtime, (), |(), done| self.runtime.barrier(self.raw(), done))
        }
    }

    /// Starts a [`broadcast`](Self::broadcast) over `values`, which come back as the root's.
    #[track_caller]
    pub fn broadcast_async<T: Pod>(&self, root: Rank, values: Vec<T>) -> Result<Reply<Vec<T>>> {
        let _turn = self.turn_of::<T>("broadcast_async")?;
        // SAFETY: it is plain data, of this size.
        unsafe {
            Reply::lending(self.runtime, (values, ()), |(values, ()), done| {
                let bytes = size_of_val(&values[..]);
                let at = values.as_mut_ptr().cast();
                self.runtime.broadcast(self.raw(), root, (at, at), bytes, done)
            })
        }
    }

    /// Starts a [`sum`](Self::sum).
    #[track_caller]
    pub fn sum_async<T: Number>(&self, value: T) -> Result<Reply<T>> {
        let _turn = self.turn_of::<T>("sum_async")?;
        self.built_in_async(value, AtomicOp::Add)
    }

    /// Starts a [`min`](Self::min).
    #[track_caller]
    pub fn min_async<T: Number>(&self, value: T) -> Result<Reply<T>> {
        let _turn = self.turn_of::<T>("min_async")?;
        self.built_in_async(value, AtomicOp::Min)
    }

    /// Starts a [`max`](Self::max).
    #[track_caller]
    pub fn max_async<T: Number>(&self, value: T) -> Result<Reply<T>> {
        let _turn = self.turn_of::<T>("max_async")?;
        self.built_in_async(value, AtomicOp::Max)
    }

    /// Starts an [`allreduce`](Self::allreduce).
    #[track_caller]
    pub fn allreduce_async<T: Pod>(
        &self,
        value: T,
        op: impl Fn(T, T) -> T + Send + Sync + 'static,
    ) -> Result<Reply<T>> {
        let _turn = self.turn_of::<T>("allreduce_async")?;
        // SAFETY: the value is plain data, and it and `op` stay in place until the end.
        unsafe {
            Reply::lending(self.runtime, (value, op), |(value, op), done| {
                self.start_allreduce(std::slice::from_mut(value), user_reduction(op)?, done)
            })
        }
    }

    /// Starts an [`allreduce_slice`](Self::allreduce_slice) of `values`, which come back combined.
    #[track_caller]
    pub fn allreduce_vec_async<T: Pod>(
        &self,
        values: Vec<T>,
        op: impl Fn(T, T) -> T + Send + Sync + 'static,
    ) -> Result<Reply<Vec<T>>> {
        let _turn = self.turn_of::<T>("allreduce_vec_async")?;
        // SAFETY: as for `allreduce_async`.
        unsafe {
            Reply::lending(self.runtime, (values, op), |(values, op), done| {
                self.start_allreduce(values, user_reduction(op)?, done)
            })
        }
    }

    /// Starts a [`reduce`](Self::reduce).
    #[track_caller]
    pub fn reduce_async<T: Pod>(
        &self,
        root: Rank,
        value: T,
        op: impl Fn(T, T) -> T + Send + Sync + 'static,
    ) -> Result<Reply<Option<T>>> {
        let _turn = self.turn_of::<T>("reduce_async")?;
        let result = (self.rank() == root).then_some(value);
        // SAFETY: as for `allreduce_async`; and only the root needs a destination.
        unsafe {
            Reply::lending(self.runtime, (result, (value, op)), |(result, (value, op)), done| {
                let at = std::ptr::from_mut(result.as_mut().unwrap_or(value)).cast();
                self.runtime.reduce(self.raw(), root, (at, at), 1, user_reduction(op)?, done)
            })
        }
    }

    #[track_caller]
    fn built_in_async<T: Number>(&self, value: T, op: AtomicOp) -> Result<Reply<T>> {
        let reduction = Reduction::built_in(T::TYPE, op)?;
        // SAFETY: the value is a number, which stays in place until the end.
        unsafe {
            Reply::lending(self.runtime, (value, ()), |(value, ()), done| {
                self.start_allreduce(std::slice::from_mut(value), reduction, done)
            })
        }
    }

    /// # Safety
    /// `values` and the operator are left alone until `done` is done.
    unsafe fn start_allreduce<T>(
        &self,
        values: &mut [T],
        by: Reduction,
        done: &mut Event,
    ) -> Result<()> {
        let count = values.len();
        let at = values.as_mut_ptr().cast();
        // SAFETY: the caller's promise.
        unsafe { self.runtime.allreduce(self.raw(), (at, at), count, by, done) }
    }
}
