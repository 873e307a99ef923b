//! Teams and collectives.

use bytemuck::Pod;

use super::Runtime;
use crate::collective::{Blocks, Call, Name, Reduction, Requests, Scan, Team};
use crate::event::Event;
use crate::layout::Piece;
use crate::profile::{self, Kind};
use crate::{Error, Rank, Result};

/// Every member of a team starts the same collectives in the same order; a mismatch that is seen
/// ends the job. Roots are ranks in the team. Buffers may be anywhere, and stay in use until `done`
/// is done. A source is only read, and is either the same buffer as the destination or apart from it.
impl Runtime {
    /// Starts a barrier. When it is done, this rank has handled every request that a member sent it
    /// before starting the barrier.
    #[inline]
    #[track_caller]
    pub fn barrier(&'static self, team: &Team, done: &mut Event) -> Result<()> {
        let _call = profile::call("barrier", Kind::Collective);
        self.collectives.barrier(Requests::Follow, team, done)
    }

    /// An [`allreduce`](Self::allreduce) that is also a [`barrier`](Self::barrier).
    ///
    /// # Safety
    /// The buffers have `count` elements.
    pub unsafe fn barrier_with_allreduce(
        &'static self,
        team: &Team,
        buffers: (*mut u8, *const u8),
        count: usize,
        reduction: Reduction,
        done: &mut Event,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            self.collectives.allreduce(Requests::Follow, team, buffers, count, reduction, done)
        }
    }

    /// Whether a barrier waits only for handlers on this rank. Unless the progress thread runs them,
    /// it needs a [`poll`](Self::poll) or a wait.
    #[inline]
    pub fn barrier_awaits_handlers(&self) -> bool {
        self.collectives.awaits_handlers()
    }

    /// A barrier that returns when every member has reached it.
    #[track_caller]
    pub fn barrier_blocking(&'static self, team: &Team) -> Result<()> {
        let _call = profile::call("barrier_blocking", Kind::Collective);
        let mut done = Event::new();
        self.barrier(team, &mut done)?;
        self.wait(&done)
    }

    /// Starts to copy `len` bytes from the root's `source` to every member's `destination`.
    ///
    /// # Safety
    /// The buffers have `len` bytes. `source` matters only on the root.
    #[track_caller]
    pub unsafe fn broadcast(
        &'static self,
        team: &Team,
        root: Rank,
        (destination, source): (*mut u8, *const u8),
        len: usize,
        done: &mut Event,
    ) -> Result<()> {
        let _call = profile::call("broadcast", Kind::Collective);
        let call = Call::checked(Name::Broadcast, team, root, 1, len)?;
        call.check_buffers(&[destination], 1)?;
        call.check_buffers(&[source], (team.rank() == root).into())?;
        // SAFETY: the plan keeps within the buffers.
        unsafe {
            self.collectives.start(team, call, None, done, |plan| {
                plan.broadcast(root, destination, source, len)
            })
        }
    }

    /// Starts to combine the members' `count` elements, in rank order, into the root's `destination`.
    ///
    /// # Safety
    /// The buffers have `count` elements. `destination` matters only on the root.
    #[track_caller]
    pub unsafe fn reduce(
        &'static self,
        team: &Team,
        root: Rank,
        (destination, source): (*mut u8, *const u8),
        count: usize,
        reduction: Reduction,
        done: &mut Event,
    ) -> Result<()> {
        let _call = profile::call("reduce", Kind::Collective);
        let size = reduction.size();
        let call = Call::reducing(Name::Reduce, team, root, count, &reduction)?;
        call.check_buffers(&[destination], (team.rank() == root).into())?;
        call.check_buffers(&[source], 1)?;
        // SAFETY: the plan keeps within the buffers.
        unsafe {
            self.collectives.start(team, call, Some(reduction), done, |plan| {
                plan.reduce(root, destination, source, size, count);
            })
        }
    }

    /// Like [`reduce`](Self::reduce), but every member gets the result, and the very same one.
    ///
    /// # Safety
    /// The buffers have `count` elements.
    #[inline(always)]
    #[track_caller]
    pub unsafe fn allreduce(
        &'static self,
        team: &Team,
        buffers: (*mut u8, *const u8),
        count: usize,
        reduction: Reduction,
        done: &mut Event,
    ) -> Result<()> {
        let _call = profile::call("allreduce", Kind::Collective);
        // SAFETY: the caller's promise.
        unsafe {
            self.collectives.allreduce(Requests::Ignore, team, buffers, count, reduction, done)
        }
    }

    /// Starts to give each member the reduction over the members up to and including itself.
    ///
    /// # Safety
    /// The buffers have `count` elements.
    #[track_caller]
    pub unsafe fn scan(
        &'static self,
        team: &Team,
        (destination, source): (*mut u8, *const u8),
        count: usize,
        reduction: Reduction,
        done: &mut Event,
    ) -> Result<()> {
        let _call = profile::call("scan", Kind::Collective);
        let call = Call::reducing(Name::Scan, team, 0, count, &reduction)?;
        call.check_buffers(&[destination, source], 1)?;
        // SAFETY: the plan keeps within the buffers.
        unsafe {
            self.collectives.start(team, call, Some(reduction), done, |plan| {
                plan.scan(destination, source, reduction.size(), count, Scan::Inclusive)
            })
        }
    }

    /// Starts to collect each member's `block` bytes, in rank order, in the root's `destination`.
    ///
    /// # Safety
    /// `source` has one block, and on the root `destination` has one for each member. They are apart.
    #[track_caller]
    pub unsafe fn gather(
        &'static self,
        team: &Team,
        root: Rank,
        (destination, source): (*mut u8, *const u8),
        block: usize,
        done: &mut Event,
    ) -> Result<()> {
        let _call = profile::call("gather", Kind::Collective);
        let call = Call::of_blocks(Name::Gather, team, root, block)?;
        call.check_buffers(&[destination], if team.rank() == root { team.size() } else { 0 })?;
        call.check_buffers(&[source], 1)?;
        // SAFETY: the plan keeps within the buffers.
        unsafe {
            self.collectives.start(team, call, None, done, |plan| {
                plan.gather(root, (destination, source), Blocks::Equal(block), false)
            })
        }
    }

    /// Like [`gather`](Self::gather), but every member gets the result.
    ///
    /// # Safety
    /// `source` has one block, and `destination` has one for each member. They are apart.
    #[track_caller]
    pub unsafe fn allgather(
        &'static self,
        team: &Team,
        (destination, source): (*mut u8, *const u8),
        block: usize,
        done: &mut Event,
    ) -> Result<()> {
        let _call = profile::call("allgather", Kind::Collective);
        let call = Call::of_blocks(Name::Allgather, team, 0, block)?;
        call.check_buffers(&[destination], team.size())?;
        call.check_buffers(&[source], 1)?;
        // SAFETY: the plan keeps within the buffers.
        unsafe {
            self.collectives.start(team, call, None, done, |plan| {
                plan.allgather((destination, source), Blocks::Equal(block))
            })
        }
    }

    /// Starts to deal the blocks of the root's `source` to the members, in rank order.
    ///
    /// # Safety
    /// `destination` has one block, and on the root `source` has one for each member. They are apart.
    #[track_caller]
    pub unsafe fn scatter(
        &'static self,
        team: &Team,
        root: Rank,
        (destination, source): (*mut u8, *const u8),
        block: usize,
        done: &mut Event,
    ) -> Result<()> {
        let _call = profile::call("scatter", Kind::Collective);
        let call = Call::of_blocks(Name::Scatter, team, root, block)?;
        call.check_buffers(&[destination], 1)?;
        call.check_buffers(&[source], if team.rank() == root { team.size() } else { 0 })?;
        // SAFETY: the plan keeps within the buffers.
        unsafe {
            self.collectives.start(team, call, None, done, |plan| {
                plan.scatter(root, (destination, source), Blocks::Equal(block), false)
            })
        }
    }

    /// Starts to copy `sources[i]` to member `i`, and from member `i` to `destinations[i]`. Lengths
    /// may vary, but the two ends of each copy agree.
    ///
    /// # Safety
    /// The pieces are valid, and no destination overlaps another piece.
    #[track_caller]
    pub unsafe fn all_to_all(
        &'static self,
        team: &Team,
        (destinations, sources): (&[Piece], &[Piece]),
        done: &mut Event,
    ) -> Result<()> {
        let _call = profile::call("all_to_all", Kind::Collective);
        let size = team.size() as usize;
        let own = team.rank() as usize;
        if destinations.len() != size
            || sources.len() != size
            || destinations[own].len != sources[own].len
        {
            return Err(Error::invalid(format!(
                "all-to-all: give each of the {size} members one source and one destination, and \
                 make the caller's own two the same length"
            )));
        }
        let call = Call::new(Name::AllToAll, 0, 0);
        destinations.iter().chain(sources).try_for_each(|piece| call.check_piece(*piece))?;
        profile::note_bytes(|| sources.iter().map(|piece| piece.len).sum());
        // SAFETY: the plan keeps within the pieces.
        unsafe {
            self.collectives
                .start(team, call, None, done, |plan| plan.all_to_all(destinations, sources))
        }
    }

    /// A blocking allgather of as many values from each member.
    pub fn allgather_values<T: Pod>(&'static self, team: &Team, mine: &[T]) -> Result<Vec<T>> {
        self.collectives.allgather_values(Name::Allgather, team, mine, self.progress)
    }

    /// Collective: makes a team of each `colour`, ordered by `key` and then by rank in `parent`. A
    /// rank that gives no colour joins none.
    pub fn split_team(
        &'static self,
        parent: &Team,
        colour: Option<i64>,
        key: i64,
    ) -> Result<Option<Team>> {
        let mine = [colour.is_some().into(), colour.unwrap_or(0), key];
        let all = self.allgather_values(parent, &[mine])?;
        let joins = |rank: &Rank| colour.is_some() && all[*rank as usize][..2] == mine[..2];
        let mut members: Vec<Rank> = (0..parent.size()).filter(joins).collect();
        members.sort_by_key(|rank| all[*rank as usize][2]);
        self.create_team(parent, &members)
    }

    /// Collective, though it needs no communication: makes the team of `members`, which are ranks
    /// in `parent`. Each member gives the same list, and a rank that joins no team an empty one.
    pub fn create_team(&self, parent: &Team, members: &[Rank]) -> Result<Option<Team>> {
        Team::create(parent, members, self.transport.topology)
    }
}
