//! The collectives in flight on this rank. One lock covers them, and nothing waits under it.

use std::collections::hash_map::{Entry, OccupiedEntry};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard};

use rustc_hash::FxHashMap;

use super::call::Call;
use super::meeting::{Awaited, Meetings};
use super::operation::{Header, Key, Mismatch, Operation, State};
use super::plan::{Plan, Step};
use super::reduction::Reduction;
use super::wording;
use crate::event::Event;
use crate::runtime::Runtime;
use crate::sync::{lock, lock_briefly, try_lock};
use crate::team::Team;
use crate::thread::Thread;
use crate::{Rank, Result};

/// A barrier ends every so many collectives that need none, or a root could run ahead until its
/// messages had filled the others' memory.
const MAX_RUN_AHEAD: u32 = 64;

const MAX_SPARE: usize = 4;

#[derive(Default)]
pub(super) struct Table {
    /// Those that this rank has started, and those of which it has only had messages.
    pub operations: FxHashMap<Key, Box<Operation>>,
    pub meetings: Meetings,
    rest: Rest,
}

#[derive(Default)]
struct Rest {
    stalled: Vec<Key>,
    #[expect(clippy::vec_box, reason = "they move to and from the map without a copy")]
    spare: Vec<Box<Operation>>,
}

#[derive(Default)]
pub(crate) struct Engine {
    is_stalled: AtomicBool,
    pub(super) awaited: Awaited,
    pub(super) table: Mutex<Table>,
}

type Slot<'a> = OccupiedEntry<'a, Key, Box<Operation>>;

impl Engine {
    /// Whether one needs a retry from every poll.
    #[inline(always)]
    pub fn is_stalled(&self) -> bool {
        self.is_stalled.load(Relaxed)
    }
}

/// A collective's place on the timeline.
#[inline]
pub(super) fn flight(name: &str, (team, sequence): Key) -> Option<Box<tracing::Span>> {
    crate::diagnostics::flight(|| {
        tracing::trace_span!("collective", message = name, team, sequence)
    })
}

impl Table {
    /// A method of the table, since its lock guards every team's count.
    #[inline]
    pub fn next_sequence(&mut self, team: &Team) -> u32 {
        let sequence = team.sequence.load(Relaxed);
        team.sequence.store(sequence.wrapping_add(1), Relaxed);
        sequence
    }

    #[inline]
    fn slot(&mut self, key: Key) -> (Slot<'_>, &mut Rest) {
        let slot = match self.operations.entry(key) {
            Entry::Occupied(slot) => slot,
            Entry::Vacant(slot) => slot.insert_entry(self.rest.spare.pop().unwrap_or_default()),
        };
        (slot, &mut self.rest)
    }
}

impl Rest {
    /// Advances an operation and files it. If it is left unfinished, it holds `done`.
    #[inline]
    fn advance(
        &mut self,
        runtime: &'static Runtime,
        mut slot: Slot<'_>,
        done: Option<&mut Event>,
    ) -> std::result::Result<(), Mismatch> {
        let state = slot.get_mut().advance(runtime, Thread::current())?;
        if state == State::Finished {
            let mut operation = slot.remove();
            operation.retire(runtime);
            if self.spare.len() < MAX_SPARE {
                self.spare.push(operation);
            }
            return Ok(());
        }
        if let Some(done) = done {
            slot.get_mut().done = Some(done.hold());
        }
        if state == State::Stalled && !self.stalled.contains(slot.key()) {
            self.stalled.push(*slot.key());
            runtime.collectives.is_stalled.store(true, Relaxed);
            runtime.rouse_progress_thread();
        }
        Ok(())
    }
}

impl Runtime {
    /// The job ends only once the lock is free, since ending makes progress.
    #[inline]
    pub(super) fn unlock(
        &'static self,
        table: MutexGuard<'_, Table>,
        result: std::result::Result<(), Mismatch>,
    ) {
        drop(table);
        if let Err(mismatch) = result {
            self.fatal(&mismatch);
        }
    }

    /// # Safety
    /// The buffers in the steps that `build` plans are valid until `done` is done.
    #[inline]
    pub(super) unsafe fn start_collective(
        &'static self,
        team: &Team,
        call: Call,
        reduction: Option<Reduction>,
        done: &mut Event,
        build: impl FnOnce(&mut Plan<'_>),
    ) -> Result<()> {
        let thread = Thread::client(call.name())?;
        let mut table = lock(&self.collectives.table);
        let sequence = table.next_sequence(team);
        let (mut slot, rest) = table.slot((team.id, sequence));
        let operation = &mut **slot.get_mut();
        operation.flight = flight(call.name(), (team.id, sequence));
        operation.is_flat =
            team.place.top.len() == team.size() as usize && !call.lets_members_run_ahead();
        let (steps, scratch) = (&mut operation.steps, &mut operation.scratch);
        let mut plan = Plan { place: &team.place, steps, scratch, tag: 0 };
        build(&mut plan);
        if call.lets_members_run_ahead() && sequence % MAX_RUN_AHEAD == MAX_RUN_AHEAD - 1 {
            plan.tag = u32::MAX;
            plan.barrier();
        }
        for step in operation.steps.iter_mut().filter(|_| team.id != 0) {
            if let Step::Send { peer, .. } | Step::Receive { peer, .. } = step {
                *peer = team.job_rank(*peer).expect("a plan names members only");
            }
        }

        let result = (operation.start(self.rank, (team.id, sequence), call, reduction))
            .and_then(|()| thread.as_handler(|| rest.advance(self, slot, Some(done))));
        self.unlock(table, result);
        Ok(())
    }

    /// Whether the one collective in flight needs every member, has heard from all but those that
    /// are `elsewhere`, and so keeps the rest waiting too.
    pub(crate) fn collective_waits_only_for(&self, elsewhere: impl Fn(Rank) -> bool) -> bool {
        if let Some(mut missing) = self.collectives.awaited.missing(&self.pshm) {
            return missing.all(elsewhere);
        }
        let Some(table) = try_lock(&self.collectives.table) else { return false };
        let mut started = table.operations.values().filter(|operation| operation.done.is_some());
        let (Some(only), None) = (started.next(), started.next()) else { return false };
        only.is_flat && only.missing().next().is_some() && only.missing().all(elsewhere)
    }

    /// For a hang report: the oldest unfinished collective of each team.
    pub(crate) fn unfinished_collectives(&self) -> Vec<String> {
        let Some(table) = lock_briefly(&self.collectives.table) else { return Vec::new() };
        let operations = table.operations.iter();
        let mut lines: Vec<_> =
            operations.filter_map(|(key, it)| Some((*key, it.waiting_for()?))).collect();
        let missing = self.collectives.awaited.missing(&self.pshm);
        if let Some((sequence, missing)) = table.meetings.open().next().zip(missing) {
            let key = (0, sequence);
            lines.push((key, wording::waiting(Call::BARRIER, key, missing.collect())));
        }
        lines.extend(table.meetings.ahead(&self.pshm).map(|(_, sequence)| {
            ((0, sequence), wording::not_started(Call::BARRIER, (0, sequence)))
        }));
        lines.sort_by_key(|(key, _)| *key);
        lines.dedup_by_key(|((team, _), _)| *team);
        lines.into_iter().map(|(_, line)| line).collect()
    }

    /// Takes a system record, which starts 8 bytes past a multiple of 16.
    #[inline]
    pub(crate) fn deliver_to_collective(&'static self, record: &[u8]) {
        let Some((header, payload)) = record.split_at_checked(size_of::<Header>()) else {
            return self.hear_end(record);
        };
        let header: Header = bytemuck::pod_read_unaligned(header);
        let mut table = lock(&self.collectives.table);
        let key = header.key();
        if table.meetings.open().any(|sequence| key == (0, sequence)) {
            let ours = (self.rank, Call::BARRIER);
            return self.unlock(table, Err(wording::mismatch(key, ours, header.caller())));
        }
        let (mut slot, rest) = table.slot(key);
        let result = slot.get_mut().deliver(self, header, payload);
        let result = result.and_then(|()| rest.advance(self, slot, None));
        self.unlock(table, result);
    }

    /// Returns whether any stalled operation got further.
    pub(crate) fn retry_collectives(&'static self) -> bool {
        let Some(mut table) = try_lock(&self.collectives.table) else { return false };
        let (mut moved, mut result) = (false, Ok(()));
        for _ in 0..table.rest.stalled.len() {
            let Table { operations, rest, .. } = &mut *table;
            let key = rest.stalled.remove(0);
            let Entry::Occupied(slot) = operations.entry(key) else { continue };
            let before = slot.get().steps_done();
            result = result.and(rest.advance(self, slot, None));
            moved |= operations.get(&key).is_none_or(|operation| operation.steps_done() != before);
        }
        self.collectives.is_stalled.store(!table.rest.stalled.is_empty(), Relaxed);
        self.unlock(table, result);
        moved
    }
}
