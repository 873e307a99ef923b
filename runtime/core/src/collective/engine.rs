//! The collectives in flight on this rank. One lock covers them, and nothing waits under it.
//!
//! A collective is looked at only when a message or a rendezvous of its own can advance it, so the
//! time is linear in their number.

mod shared;

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

pub(super) use self::shared::Lease;
use super::call::Call;
use super::messages::{Credit, DISPUTE, Header, Key, Messenger, PROBE, Ready};
use super::mismatch::{Dispute, History, Mismatch, Outcome};
use super::operation::{Contents, Operation, Phase, Runnable};
use super::operations::Operations;
use super::order::{Order, Requests};
use super::plan::{Plan, Step};
use super::reduction::Reduction;
use super::returns::Roll;
use super::shm_barrier::{Awaited, ShmBarriers};
use super::team::Team;
use super::window::Windows;
use super::wording;
use crate::control::Control;
use crate::diagnostics::Timing;
use crate::event::{DeferWakers, Event};
use crate::hot_lock::{Guard, HotLock};
use crate::profile;
use crate::thread::Thread;
use crate::transport::Transport;
use crate::{Rank, Result};

pub(super) struct Table {
    /// Those that this rank has called, and those of which it has only had messages.
    pub operations: Operations,
    shm_barriers: ShmBarriers,
    windows: Windows,
    /// The one that this rank called last.
    latest: Key,
    pub messenger: Messenger,
    pub roll: Roll,
    pub history: History,
    pub dispute: Option<Dispute>,
}

#[doc(hidden)]
pub struct Collectives {
    pub(super) transport: &'static Transport,
    awaited: Awaited,
    runnable: Runnable,
    pub(super) order: Order,
    /// Teams that have been dropped, and whose places in shared memory are yet to be freed.
    dropped: Mutex<Vec<u64>>,
    /// The process, as opposed to any that it forks.
    process: u32,
    /// Whether the table has a dispute.
    pub(super) is_disputed: AtomicBool,
    pub(super) table: HotLock<Table>,
}

/// Notes a collective's start in the profile, and returns its place on the timeline.
#[inline]
fn span(header: &Header) -> Option<Box<Timing>> {
    profile::note_bytes(|| header.call.fixed_bytes());
    crate::diagnostics::flight(|| {
        let Header { team, sequence, call, .. } = *header;
        let place = profile::current().map(profile::Site::place);
        tracing::trace_span!("collective", message = call.name(), place, team, sequence)
    })
}

impl Table {
    /// The header of a new collective, and the number of the program's call. It is a method of the
    /// table, since its lock guards every team's count.
    #[inline]
    fn next_call(&mut self, team: &Team, call: Call) -> (Header, u32) {
        let sequence = team.tally.sequence.load(Relaxed);
        if sequence == 0 {
            self.roll.add(team);
        }
        team.tally.sequence.store(sequence.wrapping_add(1), Relaxed);
        let mut header = Header { team: team.id, sequence, tag: 0, call };
        let next = team.tally.calls.load(Relaxed).wrapping_add(1);
        let mut number = next;
        if let Some(turn) = team.turns.count(next) {
            header.call = call.signed(turn.signature);
            number = turn.number.unwrap_or(next);
            self.history.add(&header, turn.label);
        }
        if number == next {
            team.tally.calls.store(number, Relaxed);
        }
        (header, number)
    }

    /// Changes an operation and advances it. If it is left unfinished, it holds `done`. If not, this
    /// returns the places that it took in its team's window.
    #[inline(always)]
    fn update(
        &mut self,
        owner: &'static Collectives,
        key: Key,
        done: Option<&mut Event>,
        change: impl FnOnce(&mut Operation, &mut Self) -> Outcome<()>,
    ) -> Outcome<Option<usize>> {
        let mut operation = self.operations.take(key);
        let outcome = change(&mut operation, self)
            .and_then(|()| operation.advance(&mut self.messenger, &owner.runnable));
        // One that has failed is kept too, so that no thread sees it done while the job ends.
        if !matches!(outcome, Ok(true)) {
            done.into_iter().for_each(|done| operation.done = Some(done.hold()));
            self.operations.put(key, operation);
            return outcome.map(|_| None);
        }
        if let Some((_, members)) = operation.order.take() {
            owner
                .order
                .await_handlers(&members, || operation.done.take().or(done.map(Event::hold)));
        }
        let places = operation.places();
        self.operations.retire(operation);
        Ok(Some(places))
    }

    /// Gives a finished collective's places to the next of its team, and so on while those finish.
    fn pass_on_places(
        &mut self,
        owner: &'static Collectives,
        key: Key,
        places: usize,
    ) -> Outcome<()> {
        if !self.windows.leave(key, places) {
            return Ok(());
        }
        let (team, _) = key;
        while let Some(key) = self.windows.admit(team) {
            let activate = |operation: &mut Operation, _: &mut _| {
                operation.activate();
                Ok(())
            };
            if let Some(places) = self.update(owner, key, None, activate)? {
                self.windows.leave(key, places);
            }
        }
        Ok(())
    }
}

impl Collectives {
    pub(crate) fn new(control: &'static Control, small_buffers: bool) -> Self {
        let transport = control.transport;
        let table = Table {
            operations: Operations::default(),
            shm_barriers: ShmBarriers::default(),
            windows: Windows::default(),
            latest: Key::default(),
            messenger: Messenger::new(control, small_buffers),
            roll: Roll::default(),
            history: History::default(),
            dispute: None,
        };
        Self {
            transport,
            awaited: Awaited::default(),
            runnable: Runnable::new(transport.doorbell),
            order: Order::new(transport),
            dropped: Mutex::default(),
            process: std::process::id(),
            is_disputed: AtomicBool::new(false),
            table: table.into(),
        }
    }

    /// Runs `body` under the lock. Wakers run, and the job ends, only once that is free.
    #[inline(always)]
    pub(super) fn locked<T: Default>(
        &self,
        mut table: Guard<'_, Table>,
        body: impl FnOnce(&mut Table) -> Outcome<T>,
    ) -> T {
        let wakers = DeferWakers::new();
        let result = Thread::current().as_handler(
            #[inline(always)]
            || body(&mut table).map_err(|mismatch| self.report(&mut table, *mismatch)),
        );
        drop(table);
        drop(wakers);
        match result {
            Ok(value) => value,
            Err(Some(message)) => self.transport.platform.fatal(&message),
            Err(None) => T::default(),
        }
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
        // SAFETY: the caller's promise.
        unsafe { self.start_after(Requests::Ignore, team, call, reduction, done, build) };
        Ok(())
    }

    /// The same, for a thread that may communicate, and a collective that may follow `requests`.
    ///
    /// # Safety
    /// As for [`start`](Self::start).
    #[inline]
    pub(super) unsafe fn start_after(
        &'static self,
        requests: Requests,
        team: &Team,
        call: Call,
        reduction: Option<Reduction>,
        done: &mut Event,
        build: impl FnOnce(&mut Plan<'_>),
    ) {
        let delivered = self.order.await_delivery(team, requests);
        self.locked(self.table.lock(), |table| {
            let (header, number) = table.next_call(team, call);
            let key = header.key();
            table.latest = key;
            let plan = |operation: &mut Operation, table: &mut Table| {
                operation.order = delivered.map(|delivered| (delivered, team.members.clone()));
                operation.span = span(&header);
                operation.is_flat =
                    team.place.top.len() == team.size() as usize && !call.lets_members_run_ahead();
                operation.plan(&team.place, build);
                for step in operation.steps.iter_mut().filter(|_| team.id != 0) {
                    if let Step::Send { peer, .. } | Step::Receive { peer, .. } = step {
                        *peer = team.job_rank(*peer).expect("a plan names members only");
                    }
                }
                operation.call(header, number, reduction)?;
                if table.windows.enter(key, operation.places()) {
                    operation.activate();
                }
                Ok(())
            };
            let finished = table.update(self, key, Some(done), plan)?;
            finished.map_or(Ok(()), |places| table.pass_on_places(self, key, places))
        });
    }

    /// Changes an operation for a message or a rendezvous, and goes on with whatever waited for its end.
    #[inline(always)]
    fn advance(
        &'static self,
        table: &mut Table,
        key: Key,
        change: impl FnOnce(&mut Operation, &mut Table) -> Outcome<()>,
    ) -> Outcome<()> {
        let Some(places) = table.update(self, key, None, change)? else { return Ok(()) };
        match table.shm_barriers.call_of(key) {
            Some(_) => self.advance_shared(table).map(drop),
            None => table.pass_on_places(self, key, places),
        }
    }

    #[inline]
    pub(crate) fn receive_data(&'static self, source: Rank, (header, data): (Header, &[u8])) {
        self.receive(source, &header, Contents::Data(data));
    }

    pub(crate) fn receive_ready(
        &'static self,
        source: Rank,
        (Ready(header, ready), _): (Ready, &[u8]),
    ) {
        self.receive(source, &header, Contents::Ready(&ready));
    }

    pub(crate) fn receive_credit(&self, source: Rank, (credit, _): (Credit, &[u8])) {
        self.locked(self.table.lock(), |table| {
            table.messenger.receive_credit(source, credit);
            Ok(())
        });
    }

    #[inline]
    fn receive(&'static self, source: Rank, header: &Header, contents: Contents<'_>) {
        self.locked(self.table.lock(), |table| {
            let key = header.key();
            if let (DISPUTE, Contents::Data(payload)) = (header.tag, contents) {
                let message = self.word_dispute(table, source, header, payload);
                return Err(Mismatch::Worded(message).into());
            }
            if let Some((ours, title)) = table.shm_barriers.call_of(key)
                && ours != header.call
            {
                let ours = Header { call: ours, ..*header };
                return Err(
                    Mismatch::Calls { ours, title, peer: source, theirs: header.call }.into()
                );
            }
            let is_called = || table.operations.get(key).is_some_and(|it| it.phase != Phase::Early);
            if header.call == Call::RETURN && table.roll.has_called(key) && !is_called() {
                let call = table.history.label(key).map(|label| label.to_string());
                let call = call.as_deref().unwrap_or("a collective that it did not");
                let message = wording::returned(source, self.transport.rank, call);
                return Err(Mismatch::Worded(message).into());
            }
            if header.tag == PROBE && table.shm_barriers.has_reached(key) && !is_called() {
                return Ok(());
            }
            self.advance(table, key, |it, table| {
                it.deliver(&mut table.messenger, source, header, contents)
            })
        });
    }

    /// Whether every collective that this rank has called is finished.
    pub fn is_idle(&self) -> bool {
        let table = self.table.lock();
        table.windows.is_empty() && !table.shm_barriers.is_any_open() && table.dispute.is_none()
    }

    /// Whether [`resume`](Self::resume) has anything to do.
    #[inline]
    pub fn has_runnable(&self) -> bool {
        self.runnable.is_any() | self.awaits_handlers()
    }

    /// Advances those whose rendezvous or requests have finished. Returns whether it looked at any.
    pub fn resume(&'static self) -> bool {
        (self.runnable.is_any() && self.run_runnable())
            | (self.awaits_handlers() && self.order.leave_barriers())
    }

    /// Whether a barrier will complete only once this rank has run some handlers.
    #[inline]
    pub fn awaits_handlers(&self) -> bool {
        self.order.awaits_handlers()
    }

    fn run_runnable(&'static self) -> bool {
        let resume = |table: &mut Table| {
            while let Some(key) = self.runnable.pop() {
                if table.operations.get(key).is_some() {
                    self.advance(table, key, |_, _| Ok(()))?;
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
            .filter_map(|(key, it)| {
                Some((key, it.waiting_for(table.roll.title(key), &table.history)?))
            })
            .collect();
        lines.extend(table.shm_barriers.waiting_for(&table.history));
        lines.sort_by_key(|(key, _)| *key);
        lines.dedup_by_key(|((team, _), _)| *team);
        let leaving = "in a barrier that all have entered, waiting for its own handlers to finish";
        let leaving = self.awaits_handlers().then(|| leaving.into());
        lines.into_iter().map(|(_, line)| line).chain(leaving).collect()
    }
}
