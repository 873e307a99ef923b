//! Collectives that combine the members' values.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::slice::from_mut;

use bytemuck::Pod;
use gasline_core::extension::{Call, Extension, Locate, Name, Scan, combine_each, panic_text};

use super::blocks::filled;
use super::turn::Turn;
use crate::checks::check_length;
use crate::job::team::Team;
use crate::memory::atomic::Number;
use crate::raw::{AtomicOp, Event, Reduction, Runtime};
use crate::{Rank, Result};

/// A reduce-scatter takes a message for each pair of members. If the team is larger than this and
/// the blocks no longer, an allreduce of everything is quicker.
const MOST_PAIRED_MEMBERS: Rank = 8;
const LONGEST_SHORT_BLOCK: usize = 1 << 10;

/// Applies a closure as a reduction operator.
unsafe fn combine<T: Pod, F: Fn(T, T) -> T>(
    out: *mut u8,
    left: *const u8,
    right: *const u8,
    count: usize,
    op: *const (),
) {
    // SAFETY: the runtime gives `count` elements of each, and the closure that it was lent.
    let all =
        || unsafe { combine_each(out.cast(), left.cast(), right.cast(), count, &*op.cast::<F>()) };
    if let Err(panic) = catch_unwind(AssertUnwindSafe(all)) {
        let runtime = Runtime::current().expect("it is running a reduction");
        runtime.fatal(&format!("a reduction's operator panicked: {}", panic_text(&*panic)));
    }
}

/// # Safety
/// `op` stays in place until the reduction is done.
pub(super) unsafe fn user_reduction<T: Pod, F: Fn(T, T) -> T + Sync>(op: &F) -> Result<Reduction> {
    // SAFETY: the caller's promise; `op` is `Sync`, and `combine` takes any alignment.
    unsafe { Reduction::closure(size_of::<T>(), combine::<T, F>, std::ptr::from_ref(op).cast()) }
}

/// # Reductions
///
/// An operator must be associative but need not commute: values are combined in rank order. It may
/// run on another thread, and like a handler it may not communicate. If it panics, the job ends.
///
/// ```
/// gasline::run(|world| {
///     let count = 10 + world.rank();
///     let first = world.exclusive_scan(count, 0, |left, right| left + right)?;
///     assert_eq!(world.max(first + count)?, world.sum(count)?);
///     assert!(world.any(first == 0)?);
///     Ok(())
/// });
/// ```
///
/// ## Errors
///
/// [`Invalid`](crate::Error::Invalid) for a type of no size, or if the values of a reduce-scatter do
/// not divide among the members; [`WrongLength`](crate::Error::WrongLength) if its buffer is not a
/// block.
impl Team {
    /// The sum of the members' values. Integers wrap.
    #[inline]
    #[track_caller]
    pub fn sum<T: Number>(&self, value: T) -> Result<T> {
        self.built_in(&self.turn_of::<T>("sum")?, value, AtomicOp::Add)
    }

    /// The least of the members' values, or NaN if any is.
    #[track_caller]
    pub fn min<T: Number>(&self, value: T) -> Result<T> {
        self.built_in(&self.turn_of::<T>("min")?, value, AtomicOp::Min)
    }

    /// The greatest of the members' values, or NaN if any is.
    #[track_caller]
    pub fn max<T: Number>(&self, value: T) -> Result<T> {
        self.built_in(&self.turn_of::<T>("max")?, value, AtomicOp::Max)
    }

    /// Whether any member gives `true`.
    #[track_caller]
    pub fn any(&self, value: bool) -> Result<bool> {
        Ok(self.built_in(&self.turn_of::<bool>("any")?, u32::from(value), AtomicOp::Or)? != 0)
    }

    /// Whether every member gives `true`.
    #[track_caller]
    pub fn all(&self, value: bool) -> Result<bool> {
        Ok(self.built_in(&self.turn_of::<bool>("all")?, u32::from(value), AtomicOp::And)? != 0)
    }

    /// Combines the members' values. All get the very same result.
    #[track_caller]
    pub fn allreduce<T: Pod>(&self, mut value: T, op: impl Fn(T, T) -> T + Sync) -> Result<T> {
        self.allreduce_as("allreduce", from_mut(&mut value), op).map(|()| value)
    }

    /// An [`allreduce`](Self::allreduce) of each element, in place.
    #[track_caller]
    pub fn allreduce_slice<T: Pod>(
        &self,
        values: &mut [T],
        op: impl Fn(T, T) -> T + Sync,
    ) -> Result<()> {
        self.allreduce_as("allreduce_slice", values, op)
    }

    /// Combines the members' values. Only the root gets the result.
    #[track_caller]
    pub fn reduce<T: Pod>(
        &self,
        root: Rank,
        mut value: T,
        op: impl Fn(T, T) -> T + Sync,
    ) -> Result<Option<T>> {
        self.reduce_as("reduce", root, from_mut(&mut value), op)?;
        Ok((self.rank() == root).then_some(value))
    }

    /// A [`reduce`](Self::reduce) of each element, in place on the root.
    #[track_caller]
    pub fn reduce_slice<T: Pod>(
        &self,
        root: Rank,
        values: &mut [T],
        op: impl Fn(T, T) -> T + Sync,
    ) -> Result<()> {
        self.reduce_as("reduce_slice", root, values, op)
    }

    /// Combines the values of the members up to and including this one.
    #[track_caller]
    pub fn scan<T: Pod>(&self, mut value: T, op: impl Fn(T, T) -> T + Sync) -> Result<T> {
        self.scan_as("scan", Scan::Inclusive, from_mut(&mut value), op).map(|()| value)
    }

    /// A [`scan`](Self::scan) of each element, in place.
    #[track_caller]
    pub fn scan_slice<T: Pod>(
        &self,
        values: &mut [T],
        op: impl Fn(T, T) -> T + Sync,
    ) -> Result<()> {
        self.scan_as("scan_slice", Scan::Inclusive, values, op)
    }

    /// Combines the values of the members before this one. The first has none, and gets `identity`.
    #[track_caller]
    pub fn exclusive_scan<T: Pod>(
        &self,
        mut value: T,
        identity: T,
        op: impl Fn(T, T) -> T + Sync,
    ) -> Result<T> {
        self.scan_as("exclusive_scan", Scan::Exclusive, from_mut(&mut value), op)?;
        Ok(if self.rank() == 0 { identity } else { value })
    }

    /// An [`exclusive_scan`](Self::exclusive_scan) of each element, in place.
    #[track_caller]
    pub fn exclusive_scan_slice<T: Pod>(
        &self,
        values: &mut [T],
        identity: T,
        op: impl Fn(T, T) -> T + Sync,
    ) -> Result<()> {
        self.scan_as("exclusive_scan_slice", Scan::Exclusive, values, op)?;
        if self.rank() == 0 {
            values.fill(identity);
        }
        Ok(())
    }

    /// Combines each element of the members' `values`, cuts the result into equal blocks, and gives
    /// member `i` block `i`.
    #[track_caller]
    pub fn reduce_scatter<T: Pod>(
        &self,
        values: &[T],
        op: impl Fn(T, T) -> T + Sync,
    ) -> Result<Vec<T>> {
        let turn = self.turn_of::<T>("reduce_scatter")?;
        let len = self.block_len("reduce_scatter", values.len())?;
        // SAFETY: there is room for a block, and it comes.
        unsafe { filled(len, |mine| self.reduce_scatter_to(&turn, values, mine, op)) }.here()
    }

    /// A [`reduce_scatter`](Self::reduce_scatter) into `mine`.
    #[track_caller]
    pub fn reduce_scatter_into<T: Pod>(
        &self,
        values: &[T],
        mine: &mut [T],
        op: impl Fn(T, T) -> T + Sync,
    ) -> Result<()> {
        let turn = self.turn_of::<T>("reduce_scatter_into")?;
        check_length("reduce_scatter_into", values.len(), self.all_blocks(mine.len()))?;
        // SAFETY: there is room for a block.
        unsafe { self.reduce_scatter_to(&turn, values, mine.as_mut_ptr(), op) }
    }

    #[inline]
    #[track_caller]
    fn built_in<T: Number>(&self, turn: &Turn<'_>, value: T, op: AtomicOp) -> Result<T> {
        let reduction = Reduction::built_in(T::TYPE, op)?;
        let mut result = T::zeroed();
        let buffers = ((&raw mut result).cast(), (&raw const value).cast());
        // SAFETY: each buffer is one element.
        self.complete(turn, |done| unsafe {
            self.runtime.allreduce(self.raw(), buffers, 1, reduction, done)
        })?;
        Ok(result)
    }

    /// Like [`complete`](Self::complete), for a collective that is given `op` as its operator.
    #[track_caller]
    fn reducing<T: Pod, F: Fn(T, T) -> T + Sync>(
        &self,
        turn: &Turn<'_>,
        op: F,
        start: impl FnOnce(Reduction, &mut Event) -> Result<()>,
    ) -> Result<()> {
        // SAFETY: `op` outlives the reduction.
        let reduction = unsafe { user_reduction(&op) }.here()?;
        self.complete(turn, |done| start(reduction, done))
    }

    #[track_caller]
    fn allreduce_as<T: Pod>(
        &self,
        call: &'static str,
        values: &mut [T],
        op: impl Fn(T, T) -> T + Sync,
    ) -> Result<()> {
        let count = values.len();
        let at = values.as_mut_ptr().cast();
        // SAFETY: the buffer has `count` elements.
        self.reducing(&self.turn_of::<T>(call)?, op, |reduction, done| unsafe {
            self.runtime.allreduce(self.raw(), (at, at), count, reduction, done)
        })
    }

    #[track_caller]
    fn reduce_as<T: Pod>(
        &self,
        call: &'static str,
        root: Rank,
        values: &mut [T],
        op: impl Fn(T, T) -> T + Sync,
    ) -> Result<()> {
        let count = values.len();
        let at = values.as_mut_ptr().cast();
        // SAFETY: the buffer has `count` elements.
        self.reducing(&self.turn_of::<T>(call)?, op, |reduction, done| unsafe {
            self.runtime.reduce(self.raw(), root, (at, at), count, reduction, done)
        })
    }

    #[track_caller]
    fn scan_as<T: Pod>(
        &self,
        call: &'static str,
        kind: Scan,
        values: &mut [T],
        op: impl Fn(T, T) -> T + Sync,
    ) -> Result<()> {
        let name = if kind == Scan::Inclusive { Name::Scan } else { Name::ExclusiveScan };
        let count = values.len();
        let at = values.as_mut_ptr().cast();
        self.reducing(&self.turn_of::<T>(call)?, op, |reduction, done| {
            let call = Call::reducing(name, self.raw(), 0, count, &reduction)?;
            // SAFETY: the buffer has `count` elements.
            unsafe {
                self.runtime.collectives().start(self.raw(), call, Some(reduction), done, |plan| {
                    plan.scan(at, at, size_of::<T>(), count, kind)
                })
            }
        })
    }

    /// # Safety
    /// `values` divide among the members, and `mine` has room for a block.
    #[track_caller]
    unsafe fn reduce_scatter_to<T: Pod>(
        &self,
        turn: &Turn<'_>,
        values: &[T],
        mine: *mut T,
        op: impl Fn(T, T) -> T + Sync,
    ) -> Result<()> {
        let count = values.len() / self.size() as usize;
        if self.size() > MOST_PAIRED_MEMBERS && count * size_of::<T>() <= LONGEST_SHORT_BLOCK {
            let mut all = values.to_vec();
            self.allreduce_slice(&mut all, op)?;
            // SAFETY: the caller's promise.
            unsafe { mine.copy_from(all[self.rank() as usize * count..].as_ptr(), count) };
            return Ok(());
        }
        self.reducing(turn, op, |reduction, done| {
            let call = Call::reducing(Name::ReduceScatter, self.raw(), 0, count, &reduction)?;
            // SAFETY: the caller's promise.
            unsafe {
                self.runtime.collectives().start(self.raw(), call, Some(reduction), done, |plan| {
                    plan.reduce_scatter(mine.cast(), values.as_ptr().cast(), size_of::<T>(), count)
                })
            }
        })
    }
}
