//! Barriers of a world that is a few neighbours. They meet on a board, and send no messages.
//!
//! A mark on the board names the barrier by its number among the world's collectives, so a member
//! that makes another call at that point still shows as a mismatch.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use gasline_pshm::{Board, Class, Mark, Neighbourhood, Reasons};

use super::call::Call;
use super::wording;
use crate::event::{Event, Pending};
use crate::runtime::Runtime;
use crate::sync::{lock, try_lock};
use crate::team::Team;
use crate::thread::Thread;
use crate::{Rank, Result};

/// The oldest barrier that is still open, for polls to read without a lock.
#[derive(Default)]
pub struct Awaited {
    is_any: AtomicBool,
    mark: AtomicU64,
}

impl Awaited {
    /// The ranks that it waits for, if there is one.
    #[inline(always)]
    pub fn missing(&self, pshm: &Neighbourhood) -> Option<impl Iterator<Item = Rank>> {
        let mark = self.is_any.load(Relaxed).then(|| Mark(self.mark.load(Relaxed)))?;
        Some(pshm.board().missing(mark, pshm.size()).map(|rank| rank as Rank))
    }
}

struct Open {
    mark: Mark,
    _done: Pending,
    _flight: Option<Box<tracing::Span>>,
}

#[derive(Default)]
pub struct Meetings {
    reached: Mark,
    open: VecDeque<Open>,
}

impl Runtime {
    #[inline(always)]
    pub(super) fn meets_on_board(&self, team: &Team) -> bool {
        team.id == 0 && self.topology.neighbourhood_count == 1 && self.pshm.size() <= Board::RANKS
    }

    /// Starts a barrier of the world on the board.
    #[inline]
    pub(super) fn start_meeting(&'static self, done: &mut Event) -> Result<()> {
        Thread::client("barrier")?;
        let mut table = lock(&self.collectives.table);
        let key = (0, table.next_sequence(&self.world));
        // Any message that has come for it belongs to another call.
        let early = table.operations.get_mut(&key);
        let result = early.map_or(Ok(()), |it| it.start(self.rank, key, Call::BARRIER, None));
        table.meetings.arrive(self, key.1, done);
        self.unlock(table, result);
        Ok(())
    }

    /// Completes the barriers on the board that every rank has reached, if there are any.
    #[inline(always)]
    pub(crate) fn pass_meetings(&self) -> bool {
        #[inline(never)]
        fn pass(runtime: &Runtime) -> bool {
            try_lock(&runtime.collectives.table).is_some_and(|mut it| it.meetings.pass(runtime))
        }
        let missing = self.collectives.awaited.missing(&self.pshm);
        missing.is_some_and(|mut missing| missing.next().is_none()) && pass(self)
    }

    /// Ends the job if one rank is on the board in place of another's collective. No message says
    /// so, and a rank that is idle has the time to look.
    pub(crate) fn check_meetings(&'static self) {
        if !self.meets_on_board(&self.world) {
            return;
        }
        let Some(table) = try_lock(&self.collectives.table) else { return };
        let result = table.meetings.ahead(&self.pshm).try_for_each(|(rank, sequence)| {
            let ours = table.operations.get(&(0, sequence)).filter(|it| it.done.is_some());
            ours.map_or(Ok(()), |it| Err(it.mismatch(rank, &Call::BARRIER)))
        });
        let stray = table.meetings.stray(&self.pshm).map_or(Ok(()), |(rank, sequence)| {
            let (ours, theirs) = ((self.rank, Call::BARRIER), (rank, "another collective"));
            Err(wording::mismatch((0, sequence), ours, theirs))
        });
        self.unlock(table, result.and(stray));
    }
}

impl Meetings {
    /// Reaches the barrier that is the world's collective number `sequence`.
    #[inline]
    fn arrive(&mut self, runtime: &Runtime, sequence: u32, done: &mut Event) {
        let (pshm, mark) = (&runtime.pshm, self.reached.next(sequence));
        let _flight = super::engine::flight("barrier", (0, sequence));
        self.reached = mark;
        if pshm.board().arrive(pshm.index(), mark, pshm.size()) {
            let others = (0..pshm.size()).filter(|rank| *rank != pshm.index());
            others.for_each(|rank| pshm.wake(rank, Reasons::of(Class::System)));
        } else {
            self.open.push_back(Open { mark, _done: done.hold(), _flight });
            self.publish(&runtime.collectives.awaited);
        }
    }

    /// Completes the barriers that every rank has reached. Returns whether there were any.
    #[inline]
    fn pass(&mut self, runtime: &Runtime) -> bool {
        let (pshm, before) = (&runtime.pshm, self.open.len());
        let is_full = |open: &mut Open| pshm.board().missing(open.mark, pshm.size()).count() == 0;
        while self.open.pop_front_if(is_full).is_some() {}
        self.publish(&runtime.collectives.awaited);
        self.open.len() < before
    }

    #[inline]
    fn publish(&self, awaited: &Awaited) {
        if let Some(oldest) = self.open.front() {
            awaited.mark.store(oldest.mark.0, Relaxed);
        }
        awaited.is_any.store(!self.open.is_empty(), Relaxed);
    }

    /// The numbers of the barriers that this rank is in, oldest first.
    #[inline]
    pub fn open(&self) -> impl Iterator<Item = u32> {
        self.open.iter().map(|open| open.mark.name())
    }

    /// A rank that has made more calls than this one before the barrier that both are in, with
    /// this rank's number for it.
    fn stray(&self, pshm: &Neighbourhood) -> Option<(Rank, u32)> {
        let mark = self.open.front()?.mark;
        let is_later = |(_, name): &(usize, u32)| name.wrapping_sub(mark.name()) as i32 > 0;
        let (rank, _) = pshm.board().present(mark, pshm.size()).find(is_later)?;
        Some((rank as Rank, mark.name()))
    }

    /// The ranks that are in a barrier which this one has not reached, each with its number.
    pub fn ahead(&self, pshm: &Neighbourhood) -> impl Iterator<Item = (Rank, u32)> {
        let ahead = pshm.board().present(self.reached.next(0), pshm.size().min(Board::RANKS));
        ahead.map(|(rank, sequence)| (rank as Rank, sequence))
    }
}
