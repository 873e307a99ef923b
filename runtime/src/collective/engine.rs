//! The collectives in flight on this rank. One lock covers them, and nothing waits under it.
//!
//! A collective is looked at only when a message or a rendezvous of its own can advance it, so the
//! time is linear in their number.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;

use gasline_pshm::Neighbourhood;
use rustc_hash::FxHashMap;

use super::call::Call;
use super::messages::{Credit, Header, Key, Messenger, PROBE, Ready};
use super::operation::{Contents, Operation, Outcome, Phase, Runnable};
use super::operations::Operations;
use super::plan::{Plan, Step};
use super::reduction::Reduction;
use super::returns::Roll;
use super::shm_barrier::{ShmBarriers, Watch};
use super::team::Team;
use super::tree::Place;
use super::wording::{self, Title};
use crate::control::Control;
use crate::diagnostics::Timing;
use crate::event::{DeferWakers, Event};
use crate::hot_lock::{Guard, HotLock};
use crate::thread::Thread;
use crate::transport::Transport;
use crate::{Rank, Result};

/// The collectives of one team that may be active at once. Members call them in one order, so the
/// oldest that is unfinished anywhere is active on all that have called it.
const WINDOW: u32 = 64;

#[derive(Default)]
struct Window {
    active: u32,
    /// The numbers of those that wait for a place, oldest first.
    queued: VecDeque<u32>,
}

pub(super) struct Table {
    /// Those that this rank has called, and those of which it has only had messages.
    pub operations: Operations,
    pub shm_barriers: ShmBarriers,
    /// By team, while it has active collectives.
    windows: FxHashMap<u64, Window>,
    /// One that was called while no other was active. That is the usual case, and needs no window.
    lone: Option<Key>,
    /// The one that this rank called last.
    latest: Key,
    pub messenger: Messenger,
    pub roll: Roll,
}

pub(crate) struct Collectives {
    pub(super) transport: &'static Transport,
    pub(super) pshm: &'static Neighbourhood,
    pub(super) watch: Watch,
    runnable: Runnable,
    pub(super) table: HotLock<Table>,
}

/// A collective's place on the timeline.
#[inline]
pub(super) fn span(name: &str, (team, sequence): Key) -> Option<Box<Timing>> {
    crate::diagnostics::flight(|| {
        tracing::trace_span!("collective", message = name, team, sequence)
    })
}

impl Table {
    /// The key of a new collective, and the number of its call. It is a method of the table, since
    /// its lock guards every team's count.
    #[inline]
    pub fn next_key(&mut self, team: &Team) -> (Key, u32) {
        let (sequence, calls) = (team.tally.sequence.load(Relaxed), team.tally.calls.load(Relaxed));
        if sequence == 0 {
            self.roll.add(team);
        }
        team.tally.sequence.store(sequence.wrapping_add(1), Relaxed);
        team.tally.calls.store(calls.wrapping_add(1), Relaxed);
        ((team.id, sequence), calls.wrapping_add(1))
    }

    /// For a call that goes through shared memory: checks it against any messages that have come.
    #[inline(always)]
    pub fn check_early(
        &mut self,
        rank: Rank,
        (key, number): (Key, u32),
        call: Call,
    ) -> Outcome<()> {
        if self.operations.get(key).is_none() {
            return Ok(());
        }
        let mut early = self.operations.take(key);
        early.call(rank, (key, number), call, None)?;
        if early.forget_probes() {
            self.operations.put(key, early);
        }
        Ok(())
    }

    /// Changes an operation and advances it. If it is left unfinished, it holds `done`.
    #[inline(always)]
    fn update(
        &mut self,
        runnable: &'static Runnable,
        key: Key,
        done: Option<&mut Event>,
        change: impl FnOnce(&mut Operation, &mut Messenger) -> Outcome<()>,
    ) -> Outcome<bool> {
        let mut operation = self.operations.take(key);
        let outcome = change(&mut operation, &mut self.messenger)
            .and_then(|()| operation.advance(&mut self.messenger, runnable));
        // One that has failed is kept too, so that no thread sees it done while the job ends.
        if matches!(outcome, Ok(true)) {
            self.operations.retire(operation);
        } else {
            done.into_iter().for_each(|done| operation.done = Some(done.hold()));
            self.operations.put(key, operation);
        }
        outcome
    }

    /// Returns whether a collective that has just been called may be active. If not, it is queued.
    #[inline]
    fn take_place(&mut self, key: Key) -> bool {
        if self.lone.is_none() && self.windows.is_empty() {
            self.lone = Some(key);
            return true;
        }
        let window = self.windows.entry(key.0).or_default();
        let has_place = window.active < WINDOW;
        if has_place {
            window.active += 1
        } else {
            window.queued.push_back(key.1)
        }
        has_place
    }

    /// Frees the place of a collective that has finished.
    #[inline]
    fn free_place(&mut self, runnable: &'static Runnable, key: Key) -> Outcome<()> {
        if self.lone.take_if(|lone| *lone == key).is_some() {
            Ok(())
        } else {
            self.pass_on_place(runnable, key.0)
        }
    }

    /// Gives a place to the next collective of the team, and so on for as long as they finish at once.
    fn pass_on_place(&mut self, runnable: &'static Runnable, team: u64) -> Outcome<()> {
        loop {
            let window = self.windows.get_mut(&team).expect("an active collective has a window");
            let Some(sequence) = window.queued.pop_front() else {
                window.active -= 1;
                if window.active == 0 {
                    self.windows.remove(&team);
                }
                return Ok(());
            };
            let activate = |operation: &mut Operation, _: &mut _| {
                operation.phase = Phase::Active;
                Ok(())
            };
            if !self.update(runnable, (team, sequence), None, activate)? {
                return Ok(());
            }
        }
    }
}

impl Collectives {
    pub fn new(control: &'static Control, small_buffers: bool) -> Self {
        let (transport, messenger) = (control.transport, Messenger::new(control, small_buffers));
        let (operations, shm_barriers, windows, lone, latest, roll) = Default::default();
        let pshm = transport.shm.pshm;
        Self {
            transport,
            pshm,
            watch: Watch::default(),
            runnable: Runnable::new(transport.doorbell),
            table: Table { operations, shm_barriers, windows, lone, latest, messenger, roll }
                .into(),
        }
    }

    /// Runs `body` under the lock. Wakers run, and the job ends, only once that is free.
    #[inline(always)]
    pub(super) fn locked<T>(
        &self,
        mut table: Guard<'_, Table>,
        body: impl FnOnce(&mut Table) -> Outcome<T>,
    ) -> T {
        let wakers = DeferWakers::new();
        let result = Thread::current().as_handler(|| body(&mut table));
        drop(table);
        drop(wakers);
        result.unwrap_or_else(|mismatch| self.transport.platform.fatal(&mismatch))
    }

    /// # Safety
    /// The buffers in the steps that `build` plans are valid until `done` is done.
    #[inline]
    pub unsafe fn start(
        &'static self,
        team: &Team,
        call: Call,
        reduction: Option<Reduction>,
        done: &mut Event,
        build: impl FnOnce(&mut Plan<'_>),
    ) -> Result<()> {
        Thread::client(call.name())?;
        self.locked(self.table.lock(), |table| {
            let (key, number) = table.next_key(team);
            table.latest = key;
            let has_place = table.take_place(key);
            let plan = |operation: &mut Operation, _: &mut _| {
                operation.span = span(call.name(), key);
                operation.is_flat =
                    team.place.top.len() == team.size() as usize && !call.lets_members_run_ahead();
                let (steps, scratch) = (&mut operation.steps, &mut operation.scratch);
                build(&mut Plan { place: &team.place, steps, scratch, tag: 0 });
                for step in operation.steps.iter_mut().filter(|_| team.id != 0) {
                    if let Step::Send { peer, .. } | Step::Receive { peer, .. } = step {
                        *peer = team.job_rank(*peer).expect("a plan names members only");
                    }
                }
                operation.call(self.transport.rank, (key, number), call, reduction)?;
                if has_place {
                    operation.phase = Phase::Active;
                }
                Ok(())
            };
            let is_finished = table.update(&self.runnable, key, Some(done), plan)?;
            if is_finished { table.free_place(&self.runnable, key) } else { Ok(()) }
        });
        Ok(())
    }

    /// Starts the part of a barrier or small allreduce that goes between runs, in place in `buffer`.
    /// It takes no place in its team's window, since a run has few open rounds.
    #[expect(clippy::too_many_arguments, reason = "they are those of a call, and its place")]
    pub(super) fn start_stage(
        &'static self,
        table: &mut Table,
        (key, number): (Key, u32),
        call: Call,
        reduction: Option<Reduction>,
        place: &Place,
        buffer: *mut u8,
        done: &mut Event,
    ) -> Outcome<()> {
        let plan = |operation: &mut Operation, _: &mut _| {
            let (steps, scratch) = (&mut operation.steps, &mut operation.scratch);
            let mut plan = Plan { place, steps, scratch, tag: 0 };
            match reduction {
                Some(_) => plan.allreduce(buffer, buffer, 1, call.bytes()),
                None => plan.barrier(),
            }
            operation.call(self.transport.rank, (key, number), call, reduction)?;
            operation.phase = Phase::Active;
            Ok(())
        };
        table.update(&self.runnable, key, Some(done), plan).map(drop)
    }

    /// For an operation that a message or a rendezvous has finished.
    #[inline]
    fn finished(&'static self, table: &mut Table, key: Key) -> Outcome<()> {
        match table.shm_barriers.call_of(key) {
            Some(_) => self.advance_shared(table).map(drop),
            None => table.free_place(&self.runnable, key),
        }
    }

    #[inline]
    pub fn receive_data(&'static self, source: Rank, (header, data): (Header, &[u8])) {
        self.receive(source, &header, Contents::Data(data));
    }

    pub fn receive_ready(&'static self, source: Rank, (Ready(header, ready), _): (Ready, &[u8])) {
        self.receive(source, &header, Contents::Ready(&ready));
    }

    pub fn receive_credit(&self, source: Rank, (credit, _): (Credit, &[u8])) {
        self.locked(self.table.lock(), |table| {
            table.messenger.receive_credit(source, credit);
            Ok(())
        });
    }

    #[inline]
    fn receive(&'static self, source: Rank, header: &Header, contents: Contents<'_>) {
        self.locked(self.table.lock(), |table| {
            let key = header.key();
            let (rank, open) = (self.transport.rank, table.shm_barriers.call_of(key));
            if let Some((ours, number)) = open.filter(|(ours, _)| *ours != header.call) {
                return Err(wording::mismatch(
                    Title(key.0, number),
                    (rank, ours),
                    (source, header.call),
                ));
            }
            let is_called = || table.operations.get(key).is_some_and(|it| it.phase != Phase::Early);
            if header.call == Call::RETURN && table.roll.has_called(key) && !is_called() {
                return Err(wording::returned(source, rank, "a collective that it did not"));
            }
            if header.tag == PROBE && table.shm_barriers.has_reached(key) && !is_called() {
                return Ok(());
            }
            let deliver = |it: &mut Operation, messenger: &mut _| {
                it.deliver(messenger, source, header, contents)
            };
            let is_finished = table.update(&self.runnable, key, None, deliver)?;
            if is_finished { self.finished(table, key) } else { Ok(()) }
        });
    }

    /// Whether every collective that this rank has called is finished.
    pub fn is_idle(&self) -> bool {
        let table = self.table.lock();
        table.lone.is_none() && table.windows.is_empty() && !table.shm_barriers.is_any_open()
    }

    /// Whether [`resume`](Self::resume) has anything to do.
    #[inline(always)]
    pub fn has_runnable(&self) -> bool {
        self.runnable.is_any()
    }

    /// Advances those whose rendezvous have finished. Returns whether it looked at any.
    pub fn resume(&'static self) -> bool {
        let resume = |table: &mut Table| {
            while let Some(key) = self.runnable.pop() {
                let is_known = table.operations.get(key).is_some();
                if is_known && table.update(&self.runnable, key, None, |_, _| Ok(()))? {
                    self.finished(table, key)?;
                }
            }
            Ok(())
        };
        self.table.try_lock().map(|table| self.locked(table, resume)).is_some()
    }

    /// Whether the latest collective needs every member, has heard from all but those that are
    /// `elsewhere`, and so keeps the rest waiting too.
    pub fn waits_only_for(&self, elsewhere: impl Fn(Rank) -> bool) -> bool {
        let Some(table) = self.table.try_lock() else { return false };
        if let Some(mut missing) = table.shm_barriers.missing_in_flat_run() {
            return missing.all(elsewhere);
        }
        let latest = table.operations.get(table.latest);
        latest.is_some_and(|it| {
            it.is_flat && it.missing().next().is_some() && it.missing().all(elsewhere)
        })
    }

    /// For a hang report: the oldest unfinished collective of each team.
    pub fn waiting_for(&self) -> Vec<String> {
        let Some(table) = self.table.lock_briefly() else { return Vec::new() };
        let operations = table.operations.iter().filter(|(_, it)| it.phase != Phase::Queued);
        let mut lines: Vec<_> = operations
            .filter_map(|(key, it)| Some((key, it.waiting_for(table.roll.title(key))?)))
            .collect();
        lines.extend(table.shm_barriers.waiting_for());
        lines.sort_by_key(|(key, _)| *key);
        lines.dedup_by_key(|((team, _), _)| *team);
        lines.into_iter().map(|(_, line)| line).collect()
    }
}
