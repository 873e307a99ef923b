//! Collectives that move a block of one length to or from each member.

use bytemuck::Pod;
use gasline_core::extension::{Call, Extension, Locate, Name, make_room};

use super::turn::Turn;
use crate::checks::check_length;
use crate::job::team::Team;
use crate::{Rank, Result};

/// A new vector of the `len` elements that `fill` writes.
///
/// # Safety
/// `fill` writes them all, unless it fails.
pub(super) unsafe fn filled<T: Pod>(
    len: usize,
    fill: impl FnOnce(*mut T) -> Result<()>,
) -> Result<Vec<T>> {
    let mut values = Vec::new();
    make_room(&mut values, len);
    fill(values.as_mut_ptr())?;
    // SAFETY: the caller's promise, and any bytes make a `T`.
    unsafe { values.set_len(len) };
    Ok(values)
}

/// # Collectives that move blocks
///
/// Blocks lie in rank order. A form that ends in `_into` saves allocating the result, and matches
/// the other form on another member.
///
/// ```
/// gasline::run(|world| {
///     let ranks = world.allgather(&[world.rank()])?;
///     let mut received = vec![0; ranks.len()];
///     world.all_to_all_into(&ranks, &mut received)?;
///     assert!(received.iter().all(|rank| *rank == world.rank()));
///     Ok(())
/// });
/// ```
///
/// ## Errors
///
/// [`WrongLength`](crate::Error::WrongLength) if a buffer does not have a block for each member, and
/// [`Invalid`](crate::Error::Invalid) if the values of an all-to-all do not divide among them.
impl Team {
    /// Gives the root all members' values.
    #[track_caller]
    pub fn gather<T: Pod>(&self, root: Rank, values: &[T]) -> Result<Option<Vec<T>>> {
        let turn = self.turn_of::<T>("gather")?;
        self.check_rank("gather", root)?;
        let is_root = self.rank() == root;
        let len = if is_root { self.all_blocks(values.len()) } else { 0 };
        // SAFETY: the root has room for all the blocks, and gets them.
        let all = unsafe { filled(len, |all| self.gather_to(&turn, root, values, all)) }.here()?;
        Ok(is_root.then_some(all))
    }

    /// A [`gather`](Self::gather) into the root's `all`, which the others may leave empty.
    #[track_caller]
    pub fn gather_into<T: Pod>(&self, root: Rank, values: &[T], all: &mut [T]) -> Result<()> {
        let turn = self.turn_of::<T>("gather_into")?;
        if self.rank() == root {
            check_length("gather_into", all.len(), self.all_blocks(values.len()))?;
        }
        // SAFETY: the root has room for all the blocks.
        unsafe { self.gather_to(&turn, root, values, all.as_mut_ptr()) }
    }

    /// Gives every member all members' values.
    #[track_caller]
    pub fn allgather<T: Pod>(&self, values: &[T]) -> Result<Vec<T>> {
        let turn = self.turn_of::<T>("allgather")?;
        let len = self.all_blocks(values.len());
        // SAFETY: there is room for all the blocks, and they come.
        unsafe { filled(len, |all| self.allgather_to(&turn, values, all)) }.here()
    }

    /// An [`allgather`](Self::allgather) into `all`.
    #[track_caller]
    pub fn allgather_into<T: Pod>(&self, values: &[T], all: &mut [T]) -> Result<()> {
        let turn = self.turn_of::<T>("allgather_into")?;
        check_length("allgather_into", all.len(), self.all_blocks(values.len()))?;
        // SAFETY: there is room for all the blocks.
        unsafe { self.allgather_to(&turn, values, all.as_mut_ptr()) }
    }

    /// Fills each member's `mine` with its block of the root's `all`, which the others may leave
    /// empty.
    #[track_caller]
    pub fn scatter<T: Pod>(&self, root: Rank, all: &[T], mine: &mut [T]) -> Result<()> {
        let turn = self.turn_of::<T>("scatter")?;
        if self.rank() == root {
            check_length("scatter", all.len(), self.all_blocks(mine.len()))?;
        }
        let block = size_of_val(mine);
        let buffers = (mine.as_mut_ptr().cast(), all.as_ptr().cast());
        // SAFETY: on the root, the source has a block for each member.
        self.complete(&turn, |done| unsafe {
            self.runtime.scatter(self.raw(), root, buffers, block, done)
        })
    }

    /// Cuts `values` into equal blocks and sends block `i` to member `i`. Returns the blocks
    /// received.
    #[track_caller]
    pub fn all_to_all<T: Pod>(&self, values: &[T]) -> Result<Vec<T>> {
        let turn = self.turn_of::<T>("all_to_all")?;
        self.block_len("all_to_all", values.len())?;
        // SAFETY: there is room for as many as are sent, and they come.
        unsafe { filled(values.len(), |received| self.all_to_all_to(&turn, values, received)) }
            .here()
    }

    /// An [`all_to_all`](Self::all_to_all) into `received`, which is as long as `values`.
    #[track_caller]
    pub fn all_to_all_into<T: Pod>(&self, values: &[T], received: &mut [T]) -> Result<()> {
        let turn = self.turn_of::<T>("all_to_all_into")?;
        self.block_len("all_to_all_into", values.len())?;
        check_length("all_to_all_into", received.len(), values.len())?;
        // SAFETY: there is room for as many as are sent.
        unsafe { self.all_to_all_to(&turn, values, received.as_mut_ptr()) }
    }

    /// # Safety
    /// On the root, `all` has room for a block from each member.
    #[track_caller]
    unsafe fn gather_to<T>(
        &self,
        turn: &Turn<'_>,
        root: Rank,
        values: &[T],
        all: *mut T,
    ) -> Result<()> {
        let buffers = (all.cast(), values.as_ptr().cast());
        // SAFETY: the caller's promise.
        self.complete(turn, |done| unsafe {
            self.runtime.gather(self.raw(), root, buffers, size_of_val(values), done)
        })
    }

    /// # Safety
    /// `all` has room for a block from each member.
    #[track_caller]
    unsafe fn allgather_to<T>(&self, turn: &Turn<'_>, values: &[T], all: *mut T) -> Result<()> {
        let buffers = (all.cast(), values.as_ptr().cast());
        // SAFETY: the caller's promise.
        self.complete(turn, |done| unsafe {
            self.runtime.allgather(self.raw(), buffers, size_of_val(values), done)
        })
    }

    /// # Safety
    /// `values` divide among the members, and `received` has room for as many.
    #[track_caller]
    unsafe fn all_to_all_to<T>(
        &self,
        turn: &Turn<'_>,
        values: &[T],
        received: *mut T,
    ) -> Result<()> {
        let block = size_of_val(values) / self.size() as usize;
        let buffers = (received.cast(), values.as_ptr().cast());
        let call = Call::new(Name::AllToAll, 0, block);
        // SAFETY: the caller's promise.
        self.complete(turn, |done| unsafe {
            self.runtime
                .collectives()
                .start(self.raw(), call, None, done, |plan| plan.all_to_all_equal(buffers, block))
        })
    }
}
