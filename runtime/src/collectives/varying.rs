//! Collectives in which each member's block has its own length.

use bytemuck::Pod;
use gasline_core::extension::{Extension, Joined, Landing, Locate, Varying};

use crate::checks::check_length;
use crate::job::team::Team;
use crate::{Rank, Result};

/// # Collectives on blocks of any lengths
///
/// Only a block's sender need know its length. A form that ends in `_into` replaces the contents of
/// a vector with the blocks, end to end in rank order, and returns their lengths.
///
/// ```
/// gasline::run(|world| {
///     let mine = vec![world.rank(); world.rank() as usize];
///     assert_eq!(world.allgather_varying(&mine)?[world.rank() as usize], mine);
///
///     let mut received = Vec::new();
///     let lengths = world.all_to_all_varying_into(&vec![&mine; world.size() as usize], &mut received)?;
///     assert_eq!(received.len(), lengths.iter().sum());
///     Ok(())
/// });
/// ```
///
/// ## Errors
///
/// [`WrongLength`](crate::Error::WrongLength) unless `blocks` has one for each member.
impl Team {
    /// Gives the root each member's values.
    #[track_caller]
    pub fn gather_varying<T: Pod>(&self, root: Rank, values: &[T]) -> Result<Option<Vec<Vec<T>>>> {
        let all = self.gather_in("gather_varying", root, values, Vec::new())?;
        Ok((self.rank() == root).then_some(all))
    }

    /// A [`gather_varying`](Self::gather_varying) into the root's `all`.
    #[track_caller]
    pub fn gather_varying_into<T: Pod>(
        &self,
        root: Rank,
        values: &[T],
        all: &mut Vec<T>,
    ) -> Result<Option<Vec<usize>>> {
        let all = self.gather_in("gather_varying_into", root, values, Joined::new(all))?;
        Ok((self.rank() == root).then_some(all.lengths))
    }

    /// Gives every member each member's values.
    #[track_caller]
    pub fn allgather_varying<T: Pod>(&self, values: &[T]) -> Result<Vec<Vec<T>>> {
        self.allgather_in("allgather_varying", values, Vec::new())
    }

    /// An [`allgather_varying`](Self::allgather_varying) into `all`.
    #[track_caller]
    pub fn allgather_varying_into<T: Pod>(
        &self,
        values: &[T],
        all: &mut Vec<T>,
    ) -> Result<Vec<usize>> {
        Ok(self.allgather_in("allgather_varying_into", values, Joined::new(all))?.lengths)
    }

    /// Sends `blocks[i]` to member `i`. Returns the block from each member.
    #[track_caller]
    pub fn all_to_all_varying<T: Pod>(&self, blocks: &[impl AsRef<[T]>]) -> Result<Vec<Vec<T>>> {
        self.all_to_all_in("all_to_all_varying", blocks, Vec::new())
    }

    /// An [`all_to_all_varying`](Self::all_to_all_varying) into `received`.
    #[track_caller]
    pub fn all_to_all_varying_into<T: Pod>(
        &self,
        blocks: &[impl AsRef<[T]>],
        received: &mut Vec<T>,
    ) -> Result<Vec<usize>> {
        Ok(self.all_to_all_in("all_to_all_varying_into", blocks, Joined::new(received))?.lengths)
    }

    /// Gives member `i` the root's `blocks[i]`. The others' `blocks` are ignored.
    #[track_caller]
    pub fn scatter_varying<T: Pod>(
        &self,
        root: Rank,
        blocks: &[impl AsRef<[T]>],
    ) -> Result<Vec<T>> {
        let call = "scatter_varying";
        let turn = self.turn_of::<T>(call)?;
        let blocks = if self.rank() == root { self.one_each(call, blocks)? } else { Vec::new() };
        let mine = self.varying().scatter(root, &blocks).here()?;
        turn.check().map(|()| mine)
    }

    #[track_caller]
    fn gather_in<T: Pod, L: Landing<T>>(
        &self,
        call: &'static str,
        root: Rank,
        values: &[T],
        mut landing: L,
    ) -> Result<L> {
        let turn = self.turn_of::<T>(call)?;
        self.varying().gather(root, values, &mut landing).here()?;
        turn.check().map(|()| landing)
    }

    #[track_caller]
    fn allgather_in<T: Pod, L: Landing<T>>(
        &self,
        call: &'static str,
        values: &[T],
        mut landing: L,
    ) -> Result<L> {
        let turn = self.turn_of::<T>(call)?;
        self.varying().allgather(values, &mut landing).here()?;
        turn.check().map(|()| landing)
    }

    #[track_caller]
    fn all_to_all_in<T: Pod, L: Landing<T>>(
        &self,
        call: &'static str,
        blocks: &[impl AsRef<[T]>],
        mut landing: L,
    ) -> Result<L> {
        let turn = self.turn_of::<T>(call)?;
        self.varying().all_to_all(&self.one_each(call, blocks)?, &mut landing).here()?;
        turn.check().map(|()| landing)
    }

    pub(super) fn varying(&self) -> Varying<'_> {
        Varying {
            collectives: self.runtime.collectives(),
            team: self.raw(),
            waiter: self.runtime.waiter(),
        }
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
}
