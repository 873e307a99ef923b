//! Non-blocking collectives.
//!
//! A call turns into a list of steps for this rank ([`plan`]), along a [`tree`] that goes through
//! shared memory first and then across hosts. The [`engine`] runs the steps from the progress loop,
//! so any number of collectives on any teams advance independently.

mod call;
mod engine;
mod meeting;
mod operation;
mod plan;
mod reduction;
#[cfg(test)]
mod simulation;
mod tree;
mod wording;

use bytemuck::Pod;

use self::call::{Call, Name};
pub(crate) use self::engine::Engine;
pub use self::reduction::{Reduction, UserOperator};
pub(crate) use self::tree::{Place, Tree};
use crate::event::Event;
use crate::runtime::Runtime;
use crate::team::Team;
use crate::vis::Piece;
use crate::{Error, Rank, Result};

fn check_root(name: Name, team: &Team, root: Rank) -> Result<()> {
    let (call, size) = (name.as_str(), team.size());
    if root < size { Ok(()) } else { Err(Error::RankOutOfRange { call, rank: root, size }) }
}

fn total_bytes(name: Name, size: usize, count: usize) -> Result<usize> {
    size.checked_mul(count).filter(|bytes| *bytes <= isize::MAX as usize).ok_or_else(|| {
        Error::Invalid(format!(
            "{}: {count} elements of {size} bytes fit in no memory",
            name.as_str()
        ))
    })
}

/// Every member of a team starts the same collectives in the same order; a mismatch that is seen
/// ends the job. Roots are ranks in the team. Buffers may be anywhere, and stay in use until `done`
/// is done. A source is only read, and is either the same buffer as the destination or apart from it.
impl Runtime {
    /// Starts a barrier.
    #[inline]
    pub fn barrier(&'static self, team: &Team, done: &mut Event) -> Result<()> {
        if self.meets_on_board(team) {
            return self.start_meeting(done);
        }
        // SAFETY: a barrier has no buffers.
        unsafe { self.start_collective(team, Call::BARRIER, None, done, |plan| plan.barrier()) }
    }

    /// A barrier that returns when every member has reached it.
    pub fn barrier_blocking(&'static self, team: &Team) -> Result<()> {
        let mut done = Event::new();
        self.barrier(team, &mut done)?;
        self.wait(&done)
    }

    /// Starts to copy `len` bytes from the root's `source` to every member's `destination`.
    ///
    /// # Safety
    /// The buffers have `len` bytes. `source` matters only on the root.
    pub unsafe fn broadcast(
        &'static self,
        team: &Team,
        root: Rank,
        (destination, source): (*mut u8, *const u8),
        len: usize,
        done: &mut Event,
    ) -> Result<()> {
        check_root(Name::Broadcast, team, root)?;
        let call = Call::new(Name::Broadcast, root, total_bytes(Name::Broadcast, 1, len)?);
        // SAFETY: the plan keeps within the buffers.
        unsafe {
            self.start_collective(team, call, None, done, |plan| {
                plan.broadcast(root, destination, source, len)
            })
        }
    }

    /// Starts to combine the members' `count` elements, in rank order, into the root's `destination`.
    ///
    /// # Safety
    /// The buffers have `count` elements. `destination` matters only on the root.
    pub unsafe fn reduce(
        &'static self,
        team: &Team,
        root: Rank,
        (destination, source): (*mut u8, *const u8),
        count: usize,
        reduction: Reduction,
        done: &mut Event,
    ) -> Result<()> {
        check_root(Name::Reduce, team, root)?;
        let (size, call) =
            (reduction.size(), Call::reducing(Name::Reduce, root, count, &reduction)?);
        // SAFETY: the plan keeps within the buffers.
        unsafe {
            self.start_collective(team, call, Some(reduction), done, |plan| {
                plan.reduce(root, destination, source, size, count);
            })
        }
    }

    /// Like [`reduce`](Self::reduce), but every member gets the result, and the very same one.
    ///
    /// # Safety
    /// The buffers have `count` elements.
    pub unsafe fn allreduce(
        &'static self,
        team: &Team,
        (destination, source): (*mut u8, *const u8),
        count: usize,
        reduction: Reduction,
        done: &mut Event,
    ) -> Result<()> {
        let (size, call) =
            (reduction.size(), Call::reducing(Name::Allreduce, 0, count, &reduction)?);
        // SAFETY: the plan keeps within the buffers.
        unsafe {
            self.start_collective(team, call, Some(reduction), done, |plan| {
                plan.allreduce(destination, source, size, count);
            })
        }
    }

    /// Starts to give each member the reduction over the members up to and including itself.
    ///
    /// # Safety
    /// The buffers have `count` elements.
    pub unsafe fn scan(
        &'static self,
        team: &Team,
        (destination, source): (*mut u8, *const u8),
        count: usize,
        reduction: Reduction,
        done: &mut Event,
    ) -> Result<()> {
        let call = Call::reducing(Name::Scan, 0, count, &reduction)?;
        let len = reduction.size() * count;
        // SAFETY: the plan keeps within the buffers.
        unsafe {
            self.start_collective(team, call, Some(reduction), done, |plan| {
                plan.scan(destination, source, len)
            })
        }
    }

    /// Starts to collect each member's `block` bytes, in rank order, in the root's `destination`.
    ///
    /// # Safety
    /// `source` has one block, and on the root `destination` has one for each member. They are apart.
    pub unsafe fn gather(
        &'static self,
        team: &Team,
        root: Rank,
        (destination, source): (*mut u8, *const u8),
        block: usize,
        done: &mut Event,
    ) -> Result<()> {
        let call = Call::of_blocks(Name::Gather, team, root, block)?;
        // SAFETY: the plan keeps within the buffers.
        unsafe {
            self.start_collective(team, call, None, done, |plan| {
                plan.gather(root, destination, source, block)
            })
        }
    }

    /// Like [`gather`](Self::gather), but every member gets the result.
    ///
    /// # Safety
    /// `source` has one block, and `destination` has one for each member. They are apart.
    pub unsafe fn allgather(
        &'static self,
        team: &Team,
        (destination, source): (*mut u8, *const u8),
        block: usize,
        done: &mut Event,
    ) -> Result<()> {
        let call = Call::of_blocks(Name::Allgather, team, 0, block)?;
        // SAFETY: the plan keeps within the buffers.
        unsafe {
            self.start_collective(team, call, None, done, |plan| {
                plan.allgather(destination, source, block)
            })
        }
    }

    /// Starts to deal the blocks of the root's `source` to the members, in rank order.
    ///
    /// # Safety
    /// `destination` has one block, and on the root `source` has one for each member. They are apart.
    pub unsafe fn scatter(
        &'static self,
        team: &Team,
        root: Rank,
        (destination, source): (*mut u8, *const u8),
        block: usize,
        done: &mut Event,
    ) -> Result<()> {
        let call = Call::of_blocks(Name::Scatter, team, root, block)?;
        // SAFETY: the plan keeps within the buffers.
        unsafe {
            self.start_collective(team, call, None, done, |plan| {
                plan.scatter(root, destination, source, block)
            })
        }
    }

    /// Starts to copy `sources[i]` to member `i`, and from member `i` to `destinations[i]`. Lengths
    /// may vary, but the two ends of each copy agree.
    ///
    /// # Safety
    /// The pieces are valid, and no destination overlaps another piece.
    pub unsafe fn all_to_all(
        &'static self,
        team: &Team,
        (destinations, sources): (&[Piece], &[Piece]),
        done: &mut Event,
    ) -> Result<()> {
        let (size, own) = (team.size() as usize, team.rank() as usize);
        if destinations.len() != size
            || sources.len() != size
            || destinations[own].len != sources[own].len
        {
            return Err(Error::Invalid(format!(
                "all-to-all: give each of the {size} members one source and one destination, and \
                 make the caller's own two the same length"
            )));
        }
        let call = Call::new(Name::AllToAll, 0, 0);
        // SAFETY: the plan keeps within the pieces.
        unsafe {
            self.start_collective(team, call, None, done, |plan| {
                plan.all_to_all(destinations, sources)
            })
        }
    }

    /// A blocking allgather of as many values from each member.
    pub fn allgather_values<T: Pod>(&'static self, team: &Team, mine: &[T]) -> Result<Vec<T>> {
        self.allgather_as(Name::Allgather, team, mine)
    }

    /// An allgather that matches no call but itself.
    pub(crate) fn exchange_votes<T: Pod>(&'static self, team: &Team, mine: &[T]) -> Result<Vec<T>> {
        self.allgather_as(Name::Agreement, team, mine)
    }

    fn allgather_as<T: Pod>(&'static self, name: Name, team: &Team, mine: &[T]) -> Result<Vec<T>> {
        let (call, mut done) = (Call::of_blocks(name, team, 0, size_of_val(mine))?, Event::new());
        let mut all = vec![T::zeroed(); mine.len().saturating_mul(team.size() as usize)];
        // SAFETY: the buffers have these sizes and outlast the wait, which cannot be refused if the
        // start was not.
        unsafe {
            self.start_collective(team, call, None, &mut done, |plan| {
                plan.allgather(all.as_mut_ptr().cast(), mine.as_ptr().cast(), size_of_val(mine))
            })
        }?;
        self.wait(&done)?;
        Ok(all)
    }
}
