//! Teams, and their non-blocking collectives.
//!
//! A call turns into a list of steps for this rank ([`plan`]), along a [`tree`] that goes through
//! shared memory first and then across hosts. The [`engine`] runs the steps as messages come, so any
//! number of collectives on any teams advance independently.

mod call;
mod engine;
mod messages;
mod operation;
mod plan;
mod reduction;
mod shm_barrier;
#[cfg(test)]
mod simulation;
mod team;
mod tree;
mod wording;

use bytemuck::Pod;

pub(crate) use self::call::{Call, Name};
pub(crate) use self::engine::Collectives;
pub use self::reduction::{Reduction, UserOperator};
pub use self::team::Team;
use crate::Result;
use crate::event::{Event, Waiter};

impl Collectives {
    #[inline]
    pub fn barrier(&'static self, team: &Team, done: &mut Event) -> Result<()> {
        if team.id == 0 && self.world_uses_shm_barrier {
            return self.start_shm_barrier(team, done);
        }
        // SAFETY: a barrier has no buffers.
        unsafe { self.start(team, Call::BARRIER, None, done, |plan| plan.barrier()) }
    }

    pub fn barrier_blocking(&'static self, team: &Team, waiter: &dyn Waiter) -> Result<()> {
        let mut done = Event::new();
        self.barrier(team, &mut done)?;
        waiter.wait_for(&mut || done.is_done());
        Ok(())
    }

    /// A blocking allgather, which matches only one of the same `name`.
    pub fn allgather_values<T: Pod>(
        &'static self,
        name: Name,
        team: &Team,
        mine: &[T],
        waiter: &dyn Waiter,
    ) -> Result<Vec<T>> {
        let (call, mut done) = (Call::of_blocks(name, team, 0, size_of_val(mine))?, Event::new());
        let mut all = vec![T::zeroed(); mine.len().saturating_mul(team.size() as usize)];
        // SAFETY: the buffers have these sizes and outlast the wait.
        unsafe {
            self.start(team, call, None, &mut done, |plan| {
                plan.allgather(all.as_mut_ptr().cast(), mine.as_ptr().cast(), size_of_val(mine))
            })
        }?;
        waiter.wait_for(&mut || done.is_done());
        Ok(all)
    }
}
