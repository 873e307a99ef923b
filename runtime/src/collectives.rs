//! Collectives on plain data.

pub mod agreement;
mod futures;
pub mod turn;
mod values;

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::slice::from_mut;

use bytemuck::{Pod, zeroed_vec};
use gasline_core::extension::{Call, Extension, Locate, Name, Varying, panic_text};

use crate::checks::check_length;
use crate::job::activity::client;
use crate::job::team::Team;
use crate::memory::atomic::Number;
use crate::memory::transfer::complete;
use crate::raw::{AtomicOp, Event, Reduction, Runtime};
use crate::{Error, Rank, Result};

/// Applies a closure as a reduction operator.
unsafe extern "C" fn combine<T: Pod, F: Fn(T, T) -> T>(
    left: *const c_void,
    right: *mut c_void,
    count: usize,
    op: *const c_void,
) {
    // SAFETY: the runtime gives `count` elements a side, and the closure that it was lent.
    let all = || unsafe {
        let left = left.cast::<T>();
        let right = right.cast::<T>();
        let op = &*op.cast::<F>();
        for index in 0..count {
            let left = left.add(index);
            let right = right.add(index);
            right.write_unaligned(op(left.read_unaligned(), right.read_unaligned()));
        }
    };
    if let (Err(panic), Some(runtime)) = (catch_unwind(AssertUnwindSafe(all)), Runtime::current()) {
        runtime.fatal(&format!("a reduction's operator panicked: {}", panic_text(&*panic)));
    }
}

/// # Safety
/// `op` stays in place until the reduction is done.
unsafe fn user_reduction<T: Pod, F: Fn(T, T) -> T + Sync>(op: &F) -> Result<Reduction> {
    // SAFETY: the caller's promise; `op` is `Sync`, and `combine` takes any alignment.
    unsafe { Reduction::user(size_of::<T>(), combine::<T, F>, std::ptr::from_ref(op).cast()) }
}

/// # Collectives
///
/// Data is plain data ([`Pod`]). Unless a name ends in `_varying`, all members give the same number
/// of elements. An operator must be associative but need not commute: values are combined in rank
/// order. It may run on another thread, and like a handler it may not communicate.
///
/// ```
/// gasline::run(|world| {
///     let last = world.allreduce(world.rank(), u32::max)?;
///     assert_eq!(world.allgather(&[world.rank()])?, Vec::from_iter(0..=last));
///     Ok(())
/// });
/// ```
impl Team {
    /// Returns when every member has reached it. What a member wrote before, all can read after;
    /// and the messages that members had sent to this one, outside batches, have been handled.
    #[inline]
    #[track_caller]
    pub fn barrier(&self) -> Result<()> {
        let _turn = self.barrier_turn("barrier")?;
        self.runtime.barrier_blocking(self.raw())
    }

    /// Copies the root's `values` over every member's.
    #[track_caller]
    pub fn broadcast<T: Pod>(&self, root: Rank, values: &mut [T]) -> Result<()> {
        let _turn = self.turn_of::<T>("broadcast")?;
        let bytes = size_of_val(values);
        let at = values.as_mut_ptr().cast();
        // SAFETY: the buffer has this size.
        self.complete(Name::Broadcast, |done| unsafe {
            self.runtime.broadcast(self.raw(), root, (at, at), bytes, done)
        })
    }

    /// The sum of the members' values. Integers wrap.
    #[inline]
    #[track_caller]
    pub fn sum<T: Number>(&self, value: T) -> Result<T> {
        self.built_in("sum", value, AtomicOp::Add)
    }

    /// The least of the members' values, or NaN if any is.
    #[track_caller]
    pub fn min<T: Number>(&self, value: T) -> Result<T> {
        self.built_in("min", value, AtomicOp::Min)
    }

    /// The greatest of the members' values, or NaN if any is.
    #[track_caller]
    pub fn max<T: Number>(&self, value: T) -> Result<T> {
        self.built_in("max", value, AtomicOp::Max)
    }

    /// Combines the members' values. All get the very same result.
    #[track_caller]
    pub fn allreduce<T: Pod>(&self, mut value: T, op: impl Fn(T, T) -> T + Sync) -> Result<T> {
        let _turn = self.turn_of::<T>("allreduce")?;
        self.allreduce_slice(from_mut(&mut value), op).map(|()| value)
    }

    /// Combines the members' values. Only the root gets the result.
    #[track_caller]
    pub fn reduce<T: Pod>(
        &self,
        root: Rank,
        mut value: T,
        op: impl Fn(T, T) -> T + Sync,
    ) -> Result<Option<T>> {
        let _turn = self.turn_of::<T>("reduce")?;
        self.reduce_slice(root, from_mut(&mut value), op)?;
        Ok((self.rank() == root).then_some(value))
    }

    /// Combines the values of the members up to and including this one.
    #[track_caller]
    pub fn scan<T: Pod>(&self, mut value: T, op: impl Fn(T, T) -> T + Sync) -> Result<T> {
        let _turn = self.turn_of::<T>("scan")?;
        self.scan_slice(from_mut(&mut value), op).map(|()| value)
    }

    /// An [`allreduce`](Self::allreduce) of each element, in place.
    #[track_caller]
    pub fn allreduce_slice<T: Pod>(
        &self,
        values: &mut [T],
        op: impl Fn(T, T) -> T + Sync,
    ) -> Result<()> {
        let _turn = self.turn_of::<T>("allreduce_slice")?;
        // SAFETY: `reducing` gives a buffer of `count` elements.
        self.reducing(Name::Allreduce, values, op, |at, count, reduction, done| unsafe {
            self.runtime.allreduce(self.raw(), (at, at), count, reduction, done)
        })
    }

    /// A [`reduce`](Self::reduce) of each element, in place on the root.
    #[track_caller]
    pub fn reduce_slice<T: Pod>(
        &self,
        root: Rank,
        values: &mut [T],
        op: impl Fn(T, T) -> T + Sync,
    ) -> Result<()> {
        let _turn = self.turn_of::<T>("reduce_slice")?;
        // SAFETY: as for `allreduce_slice`.
        self.reducing(Name::Reduce, values, op, |at, count, reduction, done| unsafe {
            self.runtime.reduce(self.raw(), root, (at, at), count, reduction, done)
        })
    }

    /// A [`scan`](Self::scan) of each element, in place.
    #[track_caller]
    pub fn scan_slice<T: Pod>(
        &self,
        values: &mut [T],
        op: impl Fn(T, T) -> T + Sync,
    ) -> Result<()> {
        let _turn = self.turn_of::<T>("scan_slice")?;
        // SAFETY: as for `allreduce_slice`.
        self.reducing(Name::Scan, values, op, |at, count, reduction, done| unsafe {
            self.runtime.scan(self.raw(), (at, at), count, reduction, done)
        })
    }

    /// Gives the root all members' values, in rank order.
    #[track_caller]
    pub fn gather<T: Pod>(&self, root: Rank, values: &[T]) -> Result<Option<Vec<T>>> {
        let _turn = self.turn_of::<T>("gather")?;
        let blocks = if self.rank() == root { self.size() as usize } else { 0 };
        let mut all: Vec<T> = zeroed_vec(values.len().saturating_mul(blocks));
        let buffers = (all.as_mut_ptr().cast(), values.as_ptr().cast());
        // SAFETY: on the root, the destination has a block for each member.
        self.complete(Name::Gather, |done| unsafe {
            self.runtime.gather(self.raw(), root, buffers, size_of_val(values), done)
        })?;
        Ok((self.rank() == root).then_some(all))
    }

    /// Gives every member all members' values, in rank order.
    #[track_caller]
    pub fn allgather<T: Pod>(&self, values: &[T]) -> Result<Vec<T>> {
        let _turn = self.turn_of::<T>("allgather")?;
        self.runtime.allgather_values(self.raw(), values)
    }

    /// Fills each member's `mine` with its block of the root's `all`, which the others may leave
    /// empty.
    #[track_caller]
    pub fn scatter<T: Pod>(&self, root: Rank, all: &[T], mine: &mut [T]) -> Result<()> {
        let _turn = self.turn_of::<T>("scatter")?;
        if self.rank() == root {
            check_length("scatter", all.len(), mine.len().saturating_mul(self.size() as usize))?;
        }
        let block = size_of_val(mine);
        let buffers = (mine.as_mut_ptr().cast(), all.as_ptr().cast());
        // SAFETY: on the root, the source has a block for each member.
        self.complete(Name::Scatter, |done| unsafe {
            self.runtime.scatter(self.raw(), root, buffers, block, done)
        })
    }

    /// Cuts `values` into equal blocks and sends block `i` to member `i`. Returns the blocks
    /// received, in rank order.
    #[track_caller]
    pub fn all_to_all<T: Pod>(&self, values: &[T]) -> Result<Vec<T>> {
        let _turn = self.turn_of::<T>("all_to_all")?;
        let size = self.size() as usize;
        if !values.len().is_multiple_of(size) {
            return Err(Error::invalid(format!(
                "all-to-all: {} elements do not divide among {size} members; use \
                 all_to_all_varying",
                values.len()
            )))
            .here();
        }
        let block = size_of_val(values) / size;
        let mut received = zeroed_vec::<T>(values.len());
        let buffers = (received.as_mut_ptr().cast(), values.as_ptr().cast());
        let runtime = self.runtime;
        let call = Call::new(Name::AllToAll, 0, block);
        // SAFETY: the buffers are apart, and each has a block for each member.
        unsafe {
            runtime.collectives().run(self.raw(), call, runtime.waiter(), |plan| {
                plan.all_to_all_equal(buffers, block)
            })
        }?;
        Ok(received)
    }

    /// Sends `blocks[i]` to member `i`. Returns the block from each member.
    #[track_caller]
    pub fn all_to_all_varying<T: Pod>(&self, blocks: &[impl AsRef<[T]>]) -> Result<Vec<Vec<T>>> {
        let _turn = self.turn_of::<T>("all_to_all_varying")?;
        self.varying("all-to-all")?.all_to_all(&self.one_each("all-to-all", blocks)?)
    }

    /// Gives the root each member's values.
    #[track_caller]
    pub fn gather_varying<T: Pod>(&self, root: Rank, values: &[T]) -> Result<Option<Vec<Vec<T>>>> {
        let _turn = self.turn_of::<T>("gather_varying")?;
        self.check_rank("gather", root)?;
        self.varying("gather")?.gather(root, values)
    }

    /// Gives every member each member's values.
    #[track_caller]
    pub fn allgather_varying<T: Pod>(&self, values: &[T]) -> Result<Vec<Vec<T>>> {
        let _turn = self.turn_of::<T>("allgather_varying")?;
        self.varying("allgather")?.allgather(values)
    }

    /// Gives member `i` the root's `blocks[i]`. The others' `blocks` are ignored.
    #[track_caller]
    pub fn scatter_varying<T: Pod>(
        &self,
        root: Rank,
        blocks: &[impl AsRef<[T]>],
    ) -> Result<Vec<T>> {
        let _turn = self.turn_of::<T>("scatter_varying")?;
        self.check_rank("scatter", root)?;
        let blocks =
            (self.rank() == root).then(|| self.one_each("scatter", blocks)).transpose().here()?;
        self.varying("scatter")?.scatter(root, &blocks.unwrap_or_default())
    }

    #[track_caller]
    fn varying(&self, call: &'static str) -> Result<Varying<'_>> {
        client(call)?;
        Ok(Varying {
            collectives: self.runtime.collectives(),
            team: self.raw(),
            waiter: self.runtime.waiter(),
        })
    }

    /// Asks for each block once, since a second call of `as_ref` could give another slice.
    #[track_caller]
    fn one_each<'a, T>(
        &self,
        call: &'static str,
        blocks: &'a [impl AsRef<[T]>],
    ) -> Result<Vec<&'a [T]>> {
        check_length(call, blocks.len(), self.size() as usize)?;
        Ok(blocks.iter().map(AsRef::as_ref).collect())
    }

    #[inline]
    #[track_caller]
    fn complete(&self, name: Name, start: impl FnOnce(&mut Event) -> Result<()>) -> Result<()> {
        complete(name.as_str(), self.runtime, start)
    }

    #[inline]
    #[track_caller]
    fn built_in<T: Number>(&self, call: &'static str, value: T, op: AtomicOp) -> Result<T> {
        let turn = self.turn_of::<T>(call)?;
        let reduction = Reduction::built_in(T::TYPE, op)?;
        let mut result = T::zeroed();
        let buffers = ((&raw mut result).cast(), (&raw const value).cast());
        // SAFETY: each buffer is one element.
        self.complete(Name::Allreduce, |done| unsafe {
            self.runtime.allreduce(self.raw(), buffers, 1, reduction, done)
        })?;
        turn.check().map(|()| result)
    }

    #[track_caller]
    fn reducing<T: Pod, F: Fn(T, T) -> T + Sync>(
        &self,
        name: Name,
        values: &mut [T],
        op: F,
        start: impl FnOnce(*mut u8, usize, Reduction, &mut Event) -> Result<()>,
    ) -> Result<()> {
        // SAFETY: `op` outlives the reduction.
        let reduction = unsafe { user_reduction(&op) }.here()?;
        self.complete(name, |done| start(values.as_mut_ptr().cast(), values.len(), reduction, done))
    }
}
