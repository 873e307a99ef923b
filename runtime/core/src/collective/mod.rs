//! Teams, and their non-blocking collectives.
//!
//! A call turns into a list of steps for this rank ([`plan`]), along a [`tree`] that goes through
//! shared memory first and then across hosts. The [`engine`] runs the steps as messages come, so any
//! number of collectives on any teams advance independently.

mod call;
mod engine;
mod landing;
mod meeting;
mod messages;
mod mismatch;
mod operation;
mod operations;
mod order;
mod plan;
mod reduction;
mod returns;
mod shm_barrier;
#[cfg(test)]
mod simulation;
mod team;
mod tree;
mod turn;
mod varying;
mod window;
mod wording;

use bytemuck::Pod;

pub use self::call::{Call, Name};
pub use self::engine::Collectives;
pub use self::landing::{Joined, Landing, Unbounded, make_room};
pub use self::meeting::Meeting;
pub(crate) use self::order::Requests;
pub(crate) use self::plan::Blocks;
use self::plan::Plan;
pub use self::plan::Scan;
pub use self::reduction::{Reduction, UserOperator, combine_each};
use self::shm_barrier::{MAX_SHARED, Round};
pub use self::team::Team;
pub use self::turn::{Label, Signature, Turn};
pub use self::varying::Varying;
use crate::Result;
use crate::event::{Awaited, Event, Waiter};
use crate::thread::Thread;

impl Collectives {
    #[inline]
    pub(crate) fn barrier(
        &'static self,
        requests: Requests,
        team: &Team,
        done: &mut Event,
    ) -> Result<()> {
        Thread::client("barrier")?;
        let call = Call::BARRIER;
        if self.has_shm_barrier(team) {
            let delivered = self.order.await_delivery(team, requests);
            self.start_shared(team, &mut Round::new(call, None, delivered), |_, _| Ok(()), done);
        } else {
            // SAFETY: a barrier has no buffers.
            unsafe { self.start_after(requests, team, call, None, done, |plan| plan.barrier()) };
        }
        Ok(())
    }

    /// # Safety
    /// The buffers have `count` elements until `done` is done.
    #[inline(always)]
    pub(crate) unsafe fn allreduce(
        &'static self,
        requests: Requests,
        team: &Team,
        (destination, source): (*mut u8, *const u8),
        count: usize,
        reduction: Reduction,
        done: &mut Event,
    ) -> Result<()> {
        let call = Call::reducing(Name::Allreduce, team, 0, count, &reduction)?;
        Thread::client("allreduce")?;
        call.check_buffers(&[destination, source], 1)?;
        if call.bytes() <= MAX_SHARED && self.has_shm_barrier(team) {
            let delivered = self.order.await_delivery(team, requests);
            let mut round = Round::new(call, Some(reduction), delivered);
            // SAFETY: the caller's promise.
            unsafe { round.set_buffers(destination, source) };
            self.start_shared(team, &mut round, |_, _| Ok(()), done);
        } else {
            let size = reduction.size();
            let plan = move |plan: &mut Plan<'_>| plan.allreduce(destination, source, size, count);
            // SAFETY: the caller's promise.
            unsafe { self.start_after(requests, team, call, Some(reduction), done, plan) };
        }
        Ok(())
    }

    /// Starts a collective that has no operator, and waits for it.
    ///
    /// # Safety
    /// The buffers in the steps that `build` plans outlast this call.
    pub unsafe fn run(
        &'static self,
        team: &Team,
        call: Call,
        waiter: &dyn Waiter,
        build: impl FnOnce(&mut Plan<'_>),
    ) -> Result<()> {
        // SAFETY: the caller's promise, and the event waits when dropped.
        unsafe { self.start(team, call, None, &mut Awaited::new(waiter).0, build) }
    }

    /// The runtime's own barrier, which blocks and may overtake requests.
    pub fn barrier_blocking(&'static self, team: &Team, waiter: &dyn Waiter) -> Result<()> {
        self.barrier(Requests::Ignore, team, &mut Awaited::new(waiter).0)
    }

    /// A blocking allgather, which matches only one of the same `name`.
    pub fn allgather_values<T: Pod>(
        &'static self,
        name: Name,
        team: &Team,
        mine: &[T],
        waiter: &dyn Waiter,
    ) -> Result<Vec<T>> {
        let block = size_of_val(mine);
        let call = Call::of_blocks(name, team, 0, block)?;
        let mut all = vec![T::zeroed(); mine.len().saturating_mul(team.size() as usize)];
        let buffers = (all.as_mut_ptr().cast(), mine.as_ptr().cast());
        // SAFETY: the buffers have these sizes.
        unsafe { self.run(team, call, waiter, |it| it.allgather(buffers, Blocks::Equal(block))) }?;
        Ok(all)
    }
}
