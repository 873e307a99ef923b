//! Barriers and small allreduces, done through shared memory among a team's *run* of neighbours.
//!
//! Each member writes its value in its entry. If the run is a whole team of a few members, each reads
//! them all. Otherwise its first member does, acts for the run across the network, and writes the
//! result in its own entry for the others to read.
//!
//! An entry's mark names the collective and the call, so members that disagree never pass. One that
//! has waited long sends a probe, by which its peer finds such a mismatch as it would by any message.

mod place;

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64};

use gasline_pshm::{Class, Entry, OPEN_ROUNDS, Reasons, SharedBarrier, Value, copy};
use rustc_hash::FxHashMap;

pub(super) use self::place::Lease;
use super::call::Call;
use super::engine::{Collectives, Table, span};
use super::messages::{Header, Key, PROBE};
use super::operation::Outcome;
use super::order::Requests;
use super::reduction::Reduction;
use super::team::{Members, Team};
use super::tree::Place;
use super::wording::{self, Title};
use crate::Rank;
use crate::diagnostics::Timing;
use crate::event::{Event, Pending};
use crate::platform::Nanos;
use crate::thread::Thread;

/// The most bytes of an allreduce that go this way.
pub const MAX_SHARED: usize = size_of::<Value>();

/// A probe wakes a rank that may only be computing, so it is sent after this long.
const PROBE_AFTER: Nanos = 150_000_000;

/// A member that arrives looks this often for the others, for under a microsecond. If they come at
/// about the same time, that saves noting the round as open and finding it again.
const LOOKS: usize = 16;

/// What polls read, with no lock, to learn whether any of these can advance.
#[derive(Default)]
pub struct Watch {
    /// Null if none is open.
    entry: AtomicPtr<Entry>,
    mark: AtomicU64,
    /// Set if there is more to watch than that entry.
    must_look: AtomicBool,
}

/// An operand, aligned for any operator.
#[repr(align(16))]
#[derive(Clone, Copy)]
struct Operand(Value);

enum Phase {
    /// It is behind too many open rounds, or behind requests that have yet to arrive.
    Queued,
    /// It waits for the entries of the whole run.
    Gathering,
    /// The first member's operation across the network, and its buffer.
    Across(Event, Box<Operand>),
    /// It waits for the first member's entry.
    Waiting,
    Finished,
}

struct Round {
    phase: Phase,
    sequence: u32,
    /// That of the program's call.
    number: u32,
    call: Call,
    operand: Operand,
    destination: usize,
    reduction: Option<Reduction>,
    /// For one that follows requests: done when this rank's have arrived.
    delivered: Option<Event>,
    done: Option<Pending>,
    _span: Option<Box<Timing>>,
}

/// This rank's run of one team.
struct Run {
    barrier: SharedBarrier,
    team: Members,
    /// Each member's rank in the job and place in the neighbourhood.
    members: Box<[(Rank, usize)]>,
    index: usize,
    /// Whether each member reads every entry.
    is_flat: bool,
    /// The tree above the runs, in job ranks, for a first member of a team that has others.
    above: Option<Arc<Place>>,
    rounds: VecDeque<Round>,
    /// The number of the first of those.
    first: u32,
    /// That of the last collective to be called this way.
    last_sequence: u32,
    /// The round that was first when an idle rank last looked, and when it is to send probes.
    stall: Option<(u32, Nanos)>,
    is_active: bool,
    /// Whether its team has been dropped, so that its last round frees its place.
    is_dropped: bool,
}

#[derive(Default)]
pub struct ShmBarriers {
    runs: FxHashMap<u64, Run>,
    /// The teams with unfinished rounds.
    active: Vec<u64>,
}

impl Round {
    #[inline(always)]
    fn mark(&self) -> u64 {
        u64::from(self.sequence) << 32 | u64::from(self.call.fingerprint())
    }

    /// Combines the members' values in rank order. This rank is the one at `index`.
    #[inline(always)]
    fn combine(&self, entries: &[Entry], index: usize) -> Operand {
        let Some(reduction) = &self.reduction else { return self.operand };
        let operand =
            |at: usize| if at == index { self.operand } else { Operand(entries[at].value()) };
        let mut total = operand(0);
        for mut next in (1..entries.len()).map(operand) {
            let (out, left) = ((&raw mut next).cast::<u8>(), (&raw const total).cast());
            // SAFETY: an operand has room for the call's bytes.
            unsafe { reduction.combine(out, left, out, self.call.bytes()) };
            total = next;
        }
        total
    }

    #[inline(always)]
    fn may_open(&self) -> bool {
        self.delivered.as_ref().is_none_or(Event::is_done)
    }

    /// Returns its hold on the caller's event, if it has one.
    #[inline(always)]
    fn finish(&mut self, result: Operand) -> Option<Pending> {
        // SAFETY: the call's destination has its bytes, and is ours until `done` is dropped.
        unsafe { copy(self.destination as *mut u8, (&raw const result).cast(), self.call.bytes()) };
        self.phase = Phase::Finished;
        self.done.take()
    }
}

impl Run {
    /// The members whose entries the open round at `at` waits for.
    #[inline(always)]
    fn missing(&self, at: usize) -> impl Iterator<Item = usize> {
        let (round, entries) = (&self.rounds[at], self.entries(at));
        let needed = match round.phase {
            Phase::Gathering => entries.len(),
            Phase::Waiting => 1,
            _ => 0,
        };
        let is_missing = move |it: &usize| *it != self.index && !entries[*it].has(round.mark());
        (0..needed).filter(is_missing)
    }

    #[inline(always)]
    fn entries(&self, at: usize) -> &'static [Entry] {
        self.barrier.round(self.first.wrapping_add(at as u32))
    }

    fn missing_ranks(&self) -> impl Iterator<Item = Rank> {
        self.missing(0).map(|index| self.members[index].0)
    }
}

/// An operation that the first member of a run is to start across the network.
struct Stage {
    key: Key,
    above: Arc<Place>,
    at: usize,
}

impl Collectives {
    /// For a team that [has one](Self::has_shm_barrier).
    ///
    /// # Safety
    /// The buffers have the call's bytes, at most [`MAX_SHARED`], until `done` is done.
    #[inline]
    pub(super) unsafe fn start_shared(
        &'static self,
        requests: Requests,
        team: &Team,
        call: Call,
        reduction: Option<Reduction>,
        (destination, source): (*mut u8, *const u8),
        done: &mut Event,
    ) {
        let delivered = self.await_delivery(team, requests);
        let mut operand = Operand([0; _]);
        // SAFETY: the caller's promise.
        unsafe { copy((&raw mut operand).cast(), source, call.bytes()) };
        self.locked(self.table.lock(), |table| {
            let (key, number) = table.next_key(team);
            table.check_early(self.transport.rank, (key, number), call)?;
            let shm = &mut table.shm_barriers;
            let run = shm.runs.get_mut(&key.0).expect("the team has claimed its place");
            run.last_sequence = key.1;
            let mut round = Round {
                phase: Phase::Queued,
                sequence: key.1,
                number,
                call,
                operand,
                destination: destination as usize,
                reduction,
                delivered,
                done: None,
                _span: span(call.name(), key),
            };
            if run.is_flat
                && run.rounds.is_empty()
                && round.may_open()
                && self.try_meet(run, &mut round)
            {
                if requests == Requests::Follow {
                    self.await_handlers(&run.team, || Some(done.hold()));
                }
                return Ok(());
            }
            round.done = Some(done.hold());
            run.rounds.push_back(round);
            let stage = self.advance_run(key.0, run);
            if !run.rounds.is_empty() {
                if !std::mem::replace(&mut run.is_active, true) {
                    shm.active.push(key.0);
                }
                self.watch_run(run, shm.active.len());
            }
            if stage.is_some() { self.advance_shared(table).map(drop) } else { Ok(()) }
        });
    }

    /// Opens the only round of a flat run. Returns whether the others came in time to finish it.
    #[inline(always)]
    fn try_meet(&self, run: &mut Run, round: &mut Round) -> bool {
        let (entries, mark) = (run.entries(0), round.mark());
        entries[run.index].write(mark, round.operand.0);
        round.phase = Phase::Gathering;
        let mut looks = 0..if Thread::current().client.processor.is_shared() { 0 } else { LOOKS };
        // The hint keeps a look from taking the line back from a member that is about to write it.
        let has_come = |entry: &Entry| {
            entry.has(mark)
                || looks.any(|_| {
                    std::hint::spin_loop();
                    entry.has(mark)
                })
        };
        if !entries.iter().all(has_come) {
            return false;
        }
        self.wake_members(&run.members);
        round.finish(round.combine(entries, run.index));
        run.first = run.first.wrapping_add(1);
        true
    }

    /// Takes the open rounds as far as they go, or up to one that must cross the network.
    #[inline(always)]
    fn advance_run(&self, team: u64, run: &mut Run) -> Option<Stage> {
        let mut at = 0;
        while at < run.rounds.len().min(OPEN_ROUNDS) {
            let (entries, mark) = (run.entries(at), run.rounds[at].mark());
            let (is_first, round) = (run.index == 0, &mut run.rounds[at]);
            let is_arriving = matches!(round.phase, Phase::Queued);
            if is_arriving {
                if !round.may_open() {
                    break;
                }
                round.phase =
                    if run.is_flat || is_first { Phase::Gathering } else { Phase::Waiting };
                if run.is_flat || !is_first {
                    entries[run.index].write(mark, round.operand.0);
                }
                if !run.is_flat && !is_first {
                    self.wake_members(&run.members[..1]);
                }
            }
            let has_all = run.missing(at).next().is_none();
            let round = &mut run.rounds[at];
            let result = match (&round.phase, &run.above) {
                _ if !has_all => None,
                (Phase::Gathering, Some(above)) => {
                    return Some(Stage {
                        key: (team, round.sequence),
                        above: Arc::clone(above),
                        at,
                    });
                }
                (Phase::Gathering, None) => Some(round.combine(entries, run.index)),
                (Phase::Across(done, total), _) if done.is_done() => Some(**total),
                (Phase::Waiting, _) => Some(Operand(entries[0].value())),
                _ => None,
            };
            if let Some(result) = result {
                if is_first && !run.is_flat {
                    entries[0].write(mark, result.0);
                    self.wake_members(&run.members);
                } else if run.is_flat && is_arriving {
                    self.wake_members(&run.members);
                }
                let done = round.finish(result);
                if round.delivered.is_some() {
                    self.await_handlers(&run.team, || done);
                }
            }
            if at == 0 && matches!(round.phase, Phase::Finished) {
                run.rounds.pop_front();
                run.first = run.first.wrapping_add(1);
            } else {
                at += 1;
            }
        }
        None
    }

    #[inline(always)]
    fn wake_members(&self, members: &[(Rank, usize)]) {
        let others = members.iter().filter(|(_, place)| *place != self.pshm.index());
        others.for_each(|(_, place)| self.pshm.wake(*place, Reasons::of(Class::System)));
    }

    /// Points polls at what an unfinished run waits for, when `active` runs are.
    #[inline(always)]
    fn watch_run(&self, run: &Run, active: usize) {
        // With none missing, one has come since the run was advanced; or it is across the network.
        let (missing, watch) = (run.missing(0).next(), &self.watch);
        let is_across = matches!(run.rounds[0].phase, Phase::Across(..));
        let must_look =
            active > 1 || if is_across { run.rounds.len() > 1 } else { missing.is_none() };
        watch.must_look.store(must_look, Relaxed);
        watch.mark.store(run.rounds[0].mark(), Relaxed);
        let entry = &run.entries(0)[missing.unwrap_or(0)];
        watch.entry.store(std::ptr::from_ref(entry).cast_mut(), Release);
    }

    /// Advances every unfinished run. Returns whether a round finished.
    pub(super) fn advance_shared(&'static self, table: &mut Table) -> Outcome<bool> {
        let (mut index, mut has_moved) = (0, false);
        while let Some(&team) = table.shm_barriers.active.get(index) {
            let shm = &mut table.shm_barriers;
            let run = shm.runs.get_mut(&team).expect("an active run is kept");
            let (before, stage) = (run.first, self.advance_run(team, run));
            has_moved |= run.first != before || stage.is_some();
            if let Some(Stage { key, above, at }) = stage {
                let (round, mut done) = (&run.rounds[at], Event::new());
                let (mut total, call, reduction) =
                    (Box::new(round.combine(run.entries(at), 0)), round.call, round.reduction);
                let buffer = (&raw mut *total).cast();
                let numbered = (key, round.number);
                self.start_stage(table, numbered, call, reduction, &above, buffer, &mut done)?;
                let run = table.shm_barriers.runs.get_mut(&team).expect("it is still there");
                run.rounds[at].phase = Phase::Across(done, total);
            } else if run.rounds.is_empty() {
                run.is_active = false;
                run.rounds.shrink_to(OPEN_ROUNDS);
                shm.active.swap_remove(index);
                if run.is_dropped {
                    shm.leave(team);
                }
            } else {
                index += 1;
            }
        }
        let ShmBarriers { runs, active, .. } = &table.shm_barriers;
        match active.first() {
            Some(team) => self.watch_run(&runs[team], active.len()),
            None => self.watch.entry.store(std::ptr::null_mut(), Relaxed),
        }
        Ok(has_moved)
    }

    /// Advances those whose entries have come. Returns whether any got further.
    #[inline(always)]
    pub fn pass_shm_barriers(&'static self) -> bool {
        let Watch { entry, mark, must_look } = &self.watch;
        // SAFETY: an entry is in memory that is never unmapped.
        let Some(entry) = (unsafe { entry.load(Acquire).as_ref() }) else { return false };
        (entry.has(mark.load(Relaxed)) || must_look.load(Relaxed)) && self.pass_now()
    }

    #[inline(never)]
    fn pass_now(&'static self) -> bool {
        self.table.try_lock().is_some_and(|it| self.locked(it, |table| self.advance_shared(table)))
    }

    /// For a rank that is idle: probes the members for which it has long been waiting.
    pub fn check_shm_barriers(&self) {
        let is_open = !self.watch.entry.load(Relaxed).is_null();
        // A pass that finds nothing keeps the code of the one that ends the wait in cache.
        if is_open && !Thread::current().is_progress_thread.get() {
            self.watch.must_look.store(true, Relaxed);
        }
        let Some(Some(table)) = is_open.then(|| self.table.try_lock()) else { return };
        let now = self.transport.platform.now();
        self.locked(
            table,
            |Table { shm_barriers: ShmBarriers { runs, active, .. }, messenger, .. }| {
                for team in active {
                    let run = runs.get_mut(team).expect("an active run is kept");
                    run.stall.take_if(|(round, _)| *round != run.first);
                    let (_, due) = run.stall.get_or_insert((run.first, now + PROBE_AFTER));
                    if let Some(round) =
                        run.rounds.front().filter(|it| *due <= now && it.may_open())
                    {
                        *due = Nanos::MAX;
                        let probe = Header {
                            team: *team,
                            sequence: round.sequence,
                            tag: PROBE,
                            call: round.call,
                        };
                        run.missing_ranks()
                            .for_each(|rank| messenger.control.send(rank, probe, &[]));
                    }
                }
                Ok(())
            },
        );
    }
}

impl ShmBarriers {
    #[inline]
    pub fn is_any_open(&self) -> bool {
        !self.active.is_empty()
    }

    /// The call that this rank made as `key`, and its number, if it is an unfinished one of these.
    #[inline]
    pub fn call_of(&self, (team, sequence): Key) -> Option<(Call, u32)> {
        let rounds = &self.runs.get(&team).filter(|_| self.is_any_open())?.rounds;
        let compare = |round: &Round| (round.sequence.wrapping_sub(sequence) as i32).cmp(&0);
        let round = &rounds[rounds.binary_search_by(compare).ok()?];
        Some((round.call, round.number))
    }

    /// Whether this rank has called one of these as `key` or later.
    pub fn has_reached(&self, (team, sequence): Key) -> bool {
        let has_called = |run: &&Run| run.first != 0 || !run.rounds.is_empty();
        let run = self.runs.get(&team).filter(has_called);
        run.is_some_and(|run| run.last_sequence.wrapping_sub(sequence) as i32 >= 0)
    }

    /// The ranks that the only unfinished run waits for, if each of its members waits for them all.
    pub fn missing_in_flat_run(&self) -> Option<impl Iterator<Item = Rank>> {
        let [team] = &self.active[..] else { return None };
        let run = &self.runs[team];
        (run.is_flat && !run.rounds.is_empty()).then(|| run.missing_ranks())
    }

    /// The lines of a hang report, each with its collective.
    pub fn waiting_for(&self) -> impl Iterator<Item = (Key, String)> {
        self.active.iter().filter_map(|team| {
            let run = &self.runs[team];
            let (round, missing) = (run.rounds.front()?, Vec::from_iter(run.missing_ranks()));
            let (key, title) = ((*team, round.sequence), Title(*team, round.number));
            (!missing.is_empty()).then(|| (key, wording::waiting(round.call, title, missing)))
        })
    }
}
