//! Barriers of a world that is a few neighbours. They use one shared cache line, and no messages.
//!
//! A rank's mark in that line names the barrier by its number among the world's collectives, so a
//! member that makes another call at that point still shows as a mismatch.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use gasline_pshm::{Class, Mark, Neighbourhood, Reasons, SharedBarrier};

use super::call::Call;
use super::engine::{Collectives, span};
use super::messages::Key;
use super::operation::Phase;
use super::team::Team;
use super::wording;
use crate::event::{Event, Pending};
use crate::sync::{lock, try_lock};
use crate::thread::Thread;
use crate::{Rank, Result};

/// The oldest barrier that is still open, for polls to read without a lock.
#[derive(Default)]
pub struct Oldest {
    is_any: AtomicBool,
    mark: AtomicU64,
}

impl Oldest {
    /// The ranks that it waits for, if there is one.
    #[inline(always)]
    pub fn missing(&self, pshm: &Neighbourhood) -> Option<impl Iterator<Item = Rank>> {
        let mark = self.is_any.load(Relaxed).then(|| Mark(self.mark.load(Relaxed)))?;
        Some(pshm.barrier().missing(mark, pshm.size()).map(|rank| rank as Rank))
    }

    #[inline]
    fn set(&self, barriers: &ShmBarriers) {
        if let Some(oldest) = barriers.open.front() {
            self.mark.store(oldest.mark.0, Relaxed);
        }
        self.is_any.store(!barriers.open.is_empty(), Relaxed);
    }
}

struct Open {
    mark: Mark,
    _done: Pending,
    _span: Option<Box<tracing::Span>>,
}

#[derive(Default)]
pub struct ShmBarriers {
    reached: Mark,
    open: VecDeque<Open>,
}

impl Collectives {
    #[inline]
    pub(super) fn start_shm_barrier(&self, world: &Team, done: &mut Event) -> Result<()> {
        Thread::client("barrier")?;
        self.locked(lock(&self.table), |table| {
            let (key, pshm) = (table.next_key(world), self.pshm);
            let (mark, _span) = (table.shm_barriers.reached.next(key.1), span("barrier", key));
            table.shm_barriers.reached = mark;
            if pshm.barrier().arrive(pshm.index(), mark, pshm.size()) {
                let others = (0..pshm.size()).filter(|rank| *rank != pshm.index());
                others.for_each(|rank| pshm.wake(rank, Reasons::of(Class::System)));
            } else {
                table.shm_barriers.open.push_back(Open { mark, _done: done.hold(), _span });
                self.oldest_shm_barrier.set(&table.shm_barriers);
            }
            // Any message that has come for it belongs to another call.
            let early = table.operations.get_mut(&key);
            early.map_or(Ok(()), |it| it.call(self.transport.rank, key, Call::BARRIER, None))
        });
        Ok(())
    }

    /// Completes the barriers that every rank has reached. Returns whether there were any.
    #[inline(always)]
    pub fn pass_shm_barriers(&self) -> bool {
        let missing = self.oldest_shm_barrier.missing(self.pshm);
        missing.is_some_and(|mut missing| missing.next().is_none()) && self.pass_now()
    }

    #[inline(never)]
    fn pass_now(&self) -> bool {
        let (Some(table), pshm) = (try_lock(&self.table), self.pshm) else { return false };
        self.locked(table, |table| {
            let is_full =
                |open: &mut Open| pshm.barrier().missing(open.mark, pshm.size()).count() == 0;
            let passed =
                std::iter::from_fn(|| table.shm_barriers.open.pop_front_if(is_full)).count();
            self.oldest_shm_barrier.set(&table.shm_barriers);
            Ok(passed > 0)
        })
    }

    /// Ends the job if one rank is in such a barrier in place of another's collective. No message
    /// says so, and a rank that is idle has the time to look.
    pub fn check_shm_barriers(&self) {
        let Some(Some(table)) = self.world_uses_shm_barrier.then(|| try_lock(&self.table)) else {
            return;
        };
        let rank = self.transport.rank;
        self.locked(table, |table| {
            for (peer, key) in table.shm_barriers.ahead(self.pshm) {
                if let Some(ours) = table.operations.get(&key).filter(|it| it.phase != Phase::Early)
                {
                    return Err(ours.mismatch(rank, peer, &Call::BARRIER));
                }
            }
            table.shm_barriers.stray(self.pshm).map_or(Ok(()), |(peer, key)| {
                Err(wording::mismatch(key, (rank, Call::BARRIER), (peer, "another collective")))
            })
        });
    }
}

impl ShmBarriers {
    /// Whether this rank is in a barrier that is the world's collective number `sequence`.
    #[inline]
    pub fn is_open(&self, sequence: u32) -> bool {
        let compare = |open: &Open| (open.mark.name().wrapping_sub(sequence) as i32).cmp(&0);
        !self.open.is_empty() && self.open.binary_search_by(compare).is_ok()
    }

    /// A rank that has made more calls than this one before the barrier that both are in, with
    /// this rank's name for it.
    fn stray(&self, pshm: &Neighbourhood) -> Option<(Rank, Key)> {
        let mark = self.open.front()?.mark;
        let is_later = |(_, name): &(usize, u32)| name.wrapping_sub(mark.name()) as i32 > 0;
        let (rank, _) = pshm.barrier().present(mark, pshm.size()).find(is_later)?;
        Some((rank as Rank, (0, mark.name())))
    }

    /// The ranks that are in a barrier which this one has not reached, each with its name for it.
    fn ahead(&self, pshm: &Neighbourhood) -> impl Iterator<Item = (Rank, Key)> {
        let ahead =
            pshm.barrier().present(self.reached.next(0), pshm.size().min(SharedBarrier::RANKS));
        ahead.map(|(rank, sequence)| (rank as Rank, (0, sequence)))
    }

    /// The lines of a hang report, each with its collective.
    pub fn waiting_for(&self, pshm: &Neighbourhood) -> impl Iterator<Item = (Key, String)> {
        let oldest = self.open.front().map(|&Open { mark, .. }| {
            let (key, missing) = ((0, mark.name()), pshm.barrier().missing(mark, pshm.size()));
            (key, wording::waiting(Call::BARRIER, key, missing.map(|rank| rank as Rank).collect()))
        });
        let ahead =
            self.ahead(pshm).map(|(_, key)| (key, wording::not_started(Call::BARRIER, key)));
        oldest.into_iter().chain(ahead)
    }
}
