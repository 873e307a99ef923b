//! How the engine drives the barriers and small allreduces that go through shared memory.

use std::sync::atomic::Ordering::Relaxed;

use super::{Collectives, Table, span};
use crate::collective::mismatch::Outcome;
use crate::collective::operation::Operation;
use crate::collective::shm_barrier::{Crossing, Round, Run};
use crate::collective::team::Team;
use crate::event::Event;
use crate::sync::lock;
use crate::thread::Thread;

/// Gives a team's place in shared memory back when the team is dropped.
pub(in crate::collective) struct Lease {
    team: u64,
    collectives: &'static Collectives,
}

impl std::fmt::Debug for Lease {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_tuple("Lease").field(&self.team).finish()
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Self { team, collectives } = *self;
        // A forked child has a copy of the team, but the place is its parent's.
        if collectives.process != std::process::id() {
            return;
        }
        lock(&collectives.dropped).push(team);
        // A reduction operator may drop a team, under this lock. The next claim or drop then frees it.
        if let Some(mut table) = collectives.table.try_lock() {
            collectives.free_places(&mut table);
        }
    }
}

impl Collectives {
    /// Whether the team's barriers and small allreduces go this way.
    #[inline(always)]
    pub(in crate::collective) fn has_shm_barrier(&'static self, team: &Team) -> bool {
        let claim = || {
            let mut table = self.table.lock();
            self.free_places(&mut table);
            let has_place = table.shm_barriers.claim(team, &self.order);
            has_place.then(|| Lease { team: team.id, collectives: self })
        };
        team.shm_barrier.get_or_init(claim).is_some()
    }

    fn free_places(&self, table: &mut Table) {
        lock(&self.dropped).drain(..).for_each(|team| table.shm_barriers.free(team));
    }

    /// For a team that [has one](Self::has_shm_barrier). `prepare` runs under the lock, just before the round
    /// is entered.
    #[inline(always)]
    pub(in crate::collective) fn start_shared(
        &'static self,
        team: &Team,
        round: &mut Round,
        prepare: impl FnOnce(&Run, &mut Round) -> Outcome<()>,
        done: &mut Event,
    ) {
        self.locked(
            self.table.lock(),
            #[inline(always)]
            |table| {
                (round.header, round.number) = table.next_call(team, round.header.call);
                round.span = span(&round.header);
                let key = round.header.key();
                // Messages may have come from a member that made another call.
                if table.operations.get(key).is_some() {
                    let mut early = table.operations.take(key);
                    let outcome = early.call(round.header, round.number, None);
                    if outcome.is_err() {
                        early.done = Some(done.hold());
                    }
                    if early.forget_probes() || outcome.is_err() {
                        table.operations.put(key, early);
                    }
                    outcome?;
                }
                table.shm_barriers.enter(round, prepare, done, &self.awaited)?;
                if table.shm_barriers.crossings.is_empty() {
                    return Ok(());
                }
                self.advance_shared(table).map(drop)
            },
        );
    }

    /// Advances every unfinished run. Returns whether any got further.
    pub(super) fn advance_shared(&'static self, table: &mut Table) -> Outcome<bool> {
        let mut has_moved = table.shm_barriers.advance(&self.awaited);
        while let Some(crossing) = table.shm_barriers.crossings.pop_front() {
            has_moved = true;
            if self.start_crossing(table, crossing)? {
                table.shm_barriers.advance(&self.awaited);
            }
        }
        Ok(has_moved)
    }

    /// Returns whether it has finished. It takes no place in its team's window, since a run has few
    /// open rounds.
    fn start_crossing(&'static self, table: &mut Table, crossing: Crossing) -> Outcome<bool> {
        let Crossing { header, number, reduction, place, buffer, done } = crossing;
        let buffer = buffer as *mut u8;
        let plan = |operation: &mut Operation, _: &mut _| {
            operation.done = Some(done);
            operation.plan(&place, |plan| match reduction {
                Some(_) => plan.allreduce(buffer, buffer, 1, header.call.bytes()),
                None => plan.barrier(),
            });
            operation.call(header, number, reduction)?;
            operation.activate();
            Ok(())
        };
        Ok(table.update(self, header.key(), None, plan)?.is_some())
    }

    /// Advances the rounds whose entries have come. Returns whether any got further.
    #[inline(always)]
    pub fn pass_shm_barriers(&'static self) -> bool {
        self.awaited.may_have_come() && self.pass_now()
    }

    #[inline(never)]
    fn pass_now(&'static self) -> bool {
        self.table.try_lock().is_some_and(|it| self.locked(it, |table| self.advance_shared(table)))
    }

    /// For a rank that is idle: probes the members for which it has long been waiting.
    pub fn check_shm_barriers(&self) {
        if self.is_disputed.load(Relaxed) {
            self.check_dispute();
        }
        if !self.awaited.is_any() {
            return;
        }
        // A pass that finds nothing keeps the code of the one that ends the wait in cache.
        if !Thread::current().is_progress_thread.get() {
            self.awaited.insist();
        }
        let Some(table) = self.table.try_lock() else { return };
        let now = self.transport.platform.now();
        self.locked(table, |Table { shm_barriers, messenger, .. }| {
            shm_barriers.probe(now, |rank, probe| messenger.control.send(rank, probe, &[]));
            Ok(())
        });
    }
}
