//! Barriers, small allreduces and meetings, done through shared memory among a team's *run* of neighbours.
//!
//! Each member writes its value in its entry. If the run is a whole team of a few members, each reads
//! them all. Otherwise its first member does, acts for the run across the network, and writes the
//! result in its own entry for the others to read. That [`Crossing`] is left to the caller to start.
//!
//! An entry's mark names the collective and the call, so members that disagree never pass. One that
//! has waited long sends a probe, by which its peer finds such a mismatch as it would by any message.

mod run;

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};

use gasline_pshm::Entry;
use rustc_hash::FxHashMap;

pub use self::run::{Crossing, MAX_SHARED, Round, Run};
use super::call::Call;
use super::messages::{Header, Key};
use super::mismatch::{History, Outcome};
use super::order::Order;
use super::team::Team;
use super::wording::Title;
use crate::Rank;
use crate::event::Event;
use crate::platform::Nanos;

/// What polls read, with no lock, to learn whether any run can advance.
#[derive(Default)]
pub struct Awaited {
    /// Null if no round is open.
    entry: AtomicPtr<Entry>,
    mark: AtomicU64,
    /// Set if there is more to look at than that entry.
    must_look: AtomicBool,
}

impl Awaited {
    #[inline]
    pub fn is_any(&self) -> bool {
        !self.entry.load(Relaxed).is_null()
    }

    #[inline(always)]
    pub fn may_have_come(&self) -> bool {
        // SAFETY: an entry is in memory that is never unmapped.
        let Some(entry) = (unsafe { self.entry.load(Acquire).as_ref() }) else { return false };
        entry.has(self.mark.load(Relaxed)) || self.must_look.load(Relaxed)
    }

    /// Has the next poll look at every run.
    pub fn insist(&self) {
        self.must_look.store(true, Relaxed);
    }

    /// Points polls at what `run` waits for. It is one of `active` that are unfinished.
    #[inline(always)]
    fn set(&self, run: &Run, active: usize) {
        let (entry, mark, must_look) = run.awaited();
        self.must_look.store(must_look || active > 1, Relaxed);
        self.mark.store(mark, Relaxed);
        self.entry.store(std::ptr::from_ref(entry).cast_mut(), Release);
    }
}

/// This rank's runs, by team.
#[derive(Default)]
pub struct ShmBarriers {
    runs: FxHashMap<u64, Run>,
    /// The teams with unfinished rounds.
    active: Vec<u64>,
    /// For the caller to start, and then to [`advance`](Self::advance) again.
    pub crossings: VecDeque<Crossing>,
}

impl ShmBarriers {
    /// Returns whether the team's run has a place in shared memory, which all its members agree on.
    pub fn claim(&mut self, team: &Team, order: &'static Order) -> bool {
        Run::claim(team, order).map(|run| self.runs.insert(team.id, run)).is_some()
    }

    /// Gives a team's place back, now or when its last round ends.
    pub fn free(&mut self, team: u64) {
        match self.runs.get_mut(&team) {
            Some(run) if !run.is_idle() => run.is_dropped = true,
            _ => self.runs.remove(&team).into_iter().for_each(Run::leave),
        }
    }

    /// Starts a round on a team that has a place. If it is left unfinished, it holds `done`.
    #[inline(always)]
    pub fn enter(
        &mut self,
        round: &mut Round,
        prepare: impl FnOnce(&Run, &mut Round) -> Outcome<()>,
        done: &mut Event,
        awaited: &Awaited,
    ) -> Outcome<()> {
        let team = round.header.team;
        let run = self.runs.get_mut(&team).expect("the team has claimed its place");
        let was_idle = run.is_idle();
        prepare(run, round)?;
        run.enter(round, done, &mut self.crossings);
        if !run.is_idle() {
            self.active.extend(was_idle.then_some(team));
            awaited.set(run, self.active.len());
        } else if !was_idle {
            self.active.retain(|other| *other != team);
            self.show(awaited);
        }
        Ok(())
    }

    /// Advances every unfinished run. Returns whether a round finished.
    pub fn advance(&mut self, awaited: &Awaited) -> bool {
        let mut has_moved = false;
        self.active.retain(|team| {
            let run = self.runs.get_mut(team).expect("an active run is kept");
            has_moved |= run.advance(&mut self.crossings);
            let is_idle = run.is_idle();
            if is_idle && run.is_dropped {
                self.runs.remove(team).into_iter().for_each(Run::leave);
            }
            !is_idle
        });
        self.show(awaited);
        has_moved
    }

    #[inline]
    fn show(&self, awaited: &Awaited) {
        match self.active.first() {
            Some(team) => awaited.set(&self.runs[team], self.active.len()),
            None => awaited.entry.store(std::ptr::null_mut(), Relaxed),
        }
    }

    /// For a rank that is idle: has `send` probe the members for which it has long been waiting.
    pub fn probe(&mut self, now: Nanos, send: impl Fn(Rank, Header)) {
        for team in &self.active {
            let run = self.runs.get_mut(team).expect("an active run is kept");
            if let Some(probe) = run.due_probe(now) {
                run.missing_ranks().for_each(|rank| send(rank, probe));
            }
        }
    }

    #[inline]
    pub fn is_any_open(&self) -> bool {
        !self.active.is_empty()
    }

    /// The call that this rank made as `key`, and its title, if it is an unfinished one of these.
    #[inline]
    pub fn call_of(&self, (team, sequence): Key) -> Option<(Call, Title)> {
        self.is_any_open().then(|| self.runs.get(&team)?.call_of(sequence))?
    }

    /// Whether this rank has called one of these as `key` or later.
    pub fn has_reached(&self, (team, sequence): Key) -> bool {
        let last = self.runs.get(&team).and_then(|run| run.last_sequence);
        last.is_some_and(|last| last.wrapping_sub(sequence) as i32 >= 0)
    }

    /// The ranks that the only unfinished run waits for, if each of its members waits for them all.
    pub fn missing_in_flat_run(&self) -> Option<impl Iterator<Item = Rank>> {
        let [team] = &self.active[..] else { return None };
        let run = &self.runs[team];
        run.is_flat.then(|| run.missing_ranks())
    }

    /// The lines of a hang report, each with its collective.
    pub fn waiting_for(&self, history: &History) -> impl Iterator<Item = (Key, String)> {
        self.active.iter().filter_map(|team| self.runs[team].waiting_for(history))
    }
}
