//! One team's rounds on one rank.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use gasline_pshm::{
    Class, Entry, Member, OPEN_ROUNDS, Parcels, Reasons, SharedBarrier, Spaced, Value, copy,
};

use crate::Rank;
use crate::collective::call::Call;
use crate::collective::messages::{Header, Key, PROBE};
use crate::collective::mismatch::History;
use crate::collective::order::Order;
use crate::collective::reduction::Reduction;
use crate::collective::team::{Members, Team};
use crate::collective::tree::Place;
use crate::collective::wording::{self, Title};
use crate::diagnostics::Timing;
use crate::event::{Event, Pending};
use crate::platform::Nanos;
use crate::policy::look_briefly;
use crate::thread::Thread;

/// The most bytes of an allreduce that go this way.
pub const MAX_SHARED: usize = size_of::<Value>();

/// A probe wakes a rank that may only be computing, so it is sent after this long.
const PROBE_AFTER: Nanos = 150_000_000;

/// An operand, aligned for any operator.
#[repr(align(16))]
#[derive(Clone, Copy, Default)]
struct Operand(Value);

#[derive(Default)]
enum Phase {
    /// It is behind too many open rounds, or behind requests that have yet to arrive.
    #[default]
    Queued,
    /// It waits for the entries of the whole run.
    Gathering,
    /// The first member's operation across the network, and its buffer.
    Across(Event, Box<Operand>),
    /// It waits for the first member's entry.
    Waiting,
    Finished,
}

/// One barrier, small allreduce or meeting. It is large, so it is moved only if it has to wait.
#[derive(Default)]
pub struct Round {
    pub header: Header,
    /// That of the program's call.
    pub number: u32,
    pub span: Option<Box<Timing>>,
    phase: Phase,
    operand: Operand,
    destination: usize,
    reduction: Option<Reduction>,
    /// For one that follows requests: done when this rank's have arrived.
    delivered: Option<Event>,
    done: Option<Pending>,
}

/// The part of a round that goes between the first members of runs, in place in `buffer`.
pub struct Crossing {
    pub header: Header,
    pub number: u32,
    pub reduction: Option<Reduction>,
    /// The tree above the runs, in job ranks.
    pub place: Arc<Place>,
    pub buffer: usize,
    pub done: Pending,
}

impl Round {
    /// One that has yet to be given its operand, and its place among its team's collectives.
    #[inline(always)]
    pub fn new(call: Call, reduction: Option<Reduction>, delivered: Option<Event>) -> Self {
        Self {
            header: Header { call, ..Header::default() },
            reduction,
            delivered,
            ..Self::default()
        }
    }

    /// # Safety
    /// The buffers have the call's bytes, at most [`MAX_SHARED`], until the round is done.
    #[inline(always)]
    pub unsafe fn set_buffers(&mut self, destination: *mut u8, source: *const u8) {
        self.destination = destination as usize;
        // SAFETY: the caller's promise.
        unsafe { copy((&raw mut self.operand).cast(), source, self.header.call.bytes()) };
    }

    #[inline]
    fn mark(&self) -> u64 {
        u64::from(self.header.sequence) << 32 | u64::from(self.header.call.fingerprint())
    }

    fn title(&self) -> Title {
        Title { team: self.header.team, number: self.number }
    }

    /// Combines the members' values in rank order, into `out`. This rank is the one at `index`. Values
    /// are not moved, since a wide load of what a narrow store has just written stalls a processor.
    ///
    /// # Safety
    /// `out` has room for the call's bytes, and every other member's entry has come.
    #[inline(always)]
    unsafe fn combine_into(&self, out: *mut u8, entries: &[Entry], index: usize) {
        let Some(reduction) = &self.reduction else { return };
        let operand = |at: usize| match at == index {
            true => (&raw const self.operand).cast(),
            false => entries[at].value_address(),
        };
        // An operator of the client's needs a buffer if it is to overwrite its left side.
        let mut spares = [Operand::default(); 2];
        let mut total = operand(0);
        for at in 1..entries.len() {
            let to = if at + 1 == entries.len() { out } else { (&raw mut spares[at % 2]).cast() };
            // SAFETY: the caller's promise, and an operand has room for the call's bytes.
            unsafe { reduction.combine(to, total, operand(at), self.header.call.bytes()) };
            total = to;
        }
    }

    fn combine(&self, entries: &[Entry], index: usize) -> Operand {
        let mut total = Operand::default();
        // SAFETY: an operand has room, and this is called once the entries have come.
        unsafe { self.combine_into((&raw mut total).cast(), entries, index) };
        total
    }

    #[inline]
    fn may_open(&self) -> bool {
        self.delivered.as_ref().is_none_or(Event::is_done)
    }

    #[inline(always)]
    fn finish(&mut self, result: Operand) {
        let len = if self.reduction.is_some() { self.header.call.bytes() } else { 0 };
        // SAFETY: the call's destination has its bytes, and is ours until `done` is dropped.
        unsafe { copy(self.destination as *mut u8, (&raw const result).cast(), len) };
        self.phase = Phase::Finished;
    }
}

/// This rank's run of one team.
pub struct Run {
    order: &'static Order,
    barrier: SharedBarrier,
    parcels: &'static Parcels,
    team: Members,
    /// Each member's rank in the job and place in the neighbourhood.
    members: Box<[(Rank, usize)]>,
    index: usize,
    /// Whether each member reads every entry.
    pub is_flat: bool,
    /// The tree above the runs, for a first member of a team that has others.
    above: Option<Arc<Place>>,
    rounds: VecDeque<Round>,
    /// The number of the first of those.
    first: u32,
    /// That of the last collective to be called this way.
    pub last_sequence: Option<u32>,
    /// The round that was first when an idle rank last looked, and when it is to send probes.
    stall: Option<(u32, Nanos)>,
    /// Whether its team has been dropped, so that its last round frees its place.
    pub is_dropped: bool,
}

impl Run {
    pub fn claim(team: &Team, order: &'static Order) -> Option<Self> {
        let place = &team.place;
        let topology = order.transport.topology;
        let pshm = order.transport.shm.pshm;
        let job_rank = |rank| team.job_rank(rank).expect("a place names members only");
        let member = |rank| (rank, topology.neighbour(rank).expect("a run is of neighbours"));
        let members: Box<[_]> = place.run.clone().map(job_rank).map(member).collect();
        if members.len() == 1 {
            return None;
        }
        let index = (place.rank - place.run.start) as usize;
        let is_whole = members.len() == place.size as usize;
        let member = Member { group: team.id, of: members.len(), is_first: index == 0 };
        Some(Self {
            order,
            barrier: pshm.barriers(members[0].1).claim(member, pshm.size())?,
            parcels: pshm.parcels(members[0].1),
            team: team.members.clone(),
            is_flat: place.is_small_run(),
            above: (index == 0 && !is_whole).then(|| place.above_runs(job_rank).into()),
            members,
            index,
            rounds: VecDeque::new(),
            first: 0,
            last_sequence: None,
            stall: None,
            is_dropped: false,
        })
    }

    pub fn leave(self) {
        self.barrier.leave();
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.rounds.is_empty()
    }

    /// For an idle run: where this member is to put `len` bytes before it enters `round`, and where all
    /// the members' will then be. A few bytes travel in the entries.
    #[inline(always)]
    pub fn parcels(&self, round: &mut Round, len: usize, stride: usize) -> (*mut u8, Spaced) {
        if len <= MAX_SHARED {
            let values = Spaced::packed(self.entries(0)[0].value_address(), size_of::<Entry>());
            return ((&raw mut round.operand).cast(), values);
        }
        let all = self.parcels.round(&self.barrier, self.first, stride);
        (all.at(self.index), all)
    }

    #[inline(always)]
    pub fn enter(&mut self, round: &mut Round, done: &mut Event, across: &mut VecDeque<Crossing>) {
        self.last_sequence = Some(round.header.sequence);
        if self.is_flat && self.is_idle() && round.may_open() && self.try_meet(round) {
            if round.delivered.is_some() {
                self.order.await_handlers(&self.team, || Some(done.hold()));
            }
            return;
        }
        round.done = Some(done.hold());
        self.rounds.push_back(std::mem::take(round));
        self.advance(across);
    }

    /// Opens the only round of a flat run. Returns whether the others came in time to finish it.
    #[inline(always)]
    fn try_meet(&mut self, round: &mut Round) -> bool {
        let entries = self.entries(0);
        let mark = round.mark();
        entries[self.index].publish(mark, round.operand.0);
        round.phase = Phase::Gathering;
        let mut missing = entries.iter().peekable();
        let have_come = || {
            while missing.next_if(|entry| entry.has(mark)).is_some() {}
            missing.peek().is_none()
        };
        if !look_briefly(&Thread::current().client, have_come) {
            // Whoever sees every entry wakes the others, and only with a fence is one sure to.
            fence(SeqCst);
            if !entries.iter().all(|entry| entry.has(mark)) {
                return false;
            }
        }
        self.wake(&self.members);
        // SAFETY: the entries have come, and the destination is ours until the call is done.
        unsafe { round.combine_into(round.destination as *mut u8, entries, self.index) };
        self.first = self.first.wrapping_add(1);
        true
    }

    /// Takes the open rounds as far as they go. Returns whether the first finished.
    #[inline(always)]
    pub fn advance(&mut self, across: &mut VecDeque<Crossing>) -> bool {
        let before = self.first;
        let mut at = 0;
        while at < self.rounds.len().min(OPEN_ROUNDS) && self.rounds[at].may_open() {
            self.advance_round(at, across);
            if at == 0 && matches!(self.rounds[0].phase, Phase::Finished) {
                self.rounds.pop_front();
                self.first = self.first.wrapping_add(1);
            } else {
                at += 1;
            }
        }
        if self.is_idle() {
            self.rounds.shrink_to(OPEN_ROUNDS);
        }
        self.first != before
    }

    #[inline(always)]
    fn advance_round(&mut self, at: usize, across: &mut VecDeque<Crossing>) {
        let entries = self.entries(at);
        let is_leader = !self.is_flat && self.index == 0;
        let is_follower = !self.is_flat && self.index > 0;
        let round = &mut self.rounds[at];
        let mark = round.mark();
        let is_arriving = matches!(round.phase, Phase::Queued);
        if is_arriving {
            round.phase = if is_follower { Phase::Waiting } else { Phase::Gathering };
            if !is_leader {
                entries[self.index].write(mark, round.operand.0);
            }
            if is_follower {
                self.wake(&self.members[..1]);
            }
        }
        if self.missing(at).next().is_some() {
            return;
        }
        let round = &mut self.rounds[at];
        let result = match (&round.phase, &self.above) {
            (Phase::Gathering, Some(place)) => {
                let mut total = Box::new(round.combine(entries, 0));
                let mut done = Event::new();
                across.push_back(Crossing {
                    header: round.header,
                    number: round.number,
                    reduction: round.reduction,
                    place: Arc::clone(place),
                    buffer: &raw mut *total as usize,
                    done: done.hold(),
                });
                round.phase = Phase::Across(done, total);
                return;
            }
            (Phase::Gathering, None) => round.combine(entries, self.index),
            (Phase::Across(done, total), _) if done.is_done() => **total,
            (Phase::Waiting, _) => Operand(entries[0].value()),
            _ => return,
        };
        if is_leader {
            entries[0].write(mark, result.0);
        }
        if is_leader || self.is_flat && is_arriving {
            self.wake(&self.members);
        }
        let round = &mut self.rounds[at];
        round.finish(result);
        let done = round.done.take();
        if round.delivered.is_some() {
            self.order.await_handlers(&self.team, || done);
        }
    }

    #[inline(always)]
    fn wake(&self, members: &[(Rank, usize)]) {
        let pshm = self.order.transport.shm.pshm;
        let others = members.iter().filter(|(_, place)| *place != pshm.index());
        others.for_each(|(_, place)| pshm.wake(*place, Reasons::of(Class::System)));
    }

    #[inline]
    fn entries(&self, at: usize) -> &'static [Entry] {
        self.barrier.round(self.first.wrapping_add(at as u32))
    }

    /// The members whose entries the open round at `at` waits for.
    #[inline(always)]
    fn missing(&self, at: usize) -> impl Iterator<Item = usize> {
        let round = &self.rounds[at];
        let entries = self.entries(at);
        let needed = match round.phase {
            Phase::Gathering => entries.len(),
            Phase::Waiting => 1,
            _ => 0,
        };
        (0..needed).filter(move |it| *it != self.index && !entries[*it].has(round.mark()))
    }

    /// Those for which the first round waits.
    pub fn missing_ranks(&self) -> impl Iterator<Item = Rank> {
        self.missing(0).map(|index| self.members[index].0)
    }

    /// The entry and mark for which the first round waits, and whether to look even without them.
    #[inline(always)]
    pub fn awaited(&self) -> (&'static Entry, u64, bool) {
        let missing = self.missing(0).next();
        let must_look = match self.rounds[0].phase {
            // The end of the crossing advances this one, but nothing advances the rounds behind it.
            Phase::Across(..) => self.rounds.len() > 1,
            // With none missing, one has come since the run was advanced.
            _ => missing.is_none(),
        };
        (&self.entries(0)[missing.unwrap_or(0)], self.rounds[0].mark(), must_look)
    }

    /// A probe for the first round, once, when it has been waiting for long.
    pub fn due_probe(&mut self, now: Nanos) -> Option<Header> {
        self.stall.take_if(|(round, _)| *round != self.first);
        let (_, due) = self.stall.get_or_insert((self.first, now + PROBE_AFTER));
        let round = self.rounds.front().filter(|round| *due <= now && round.may_open())?;
        *due = Nanos::MAX;
        Some(Header { tag: PROBE, ..round.header })
    }

    pub fn call_of(&self, sequence: u32) -> Option<(Call, Title)> {
        let compare = |round: &Round| (round.header.sequence.wrapping_sub(sequence) as i32).cmp(&0);
        let round = &self.rounds[self.rounds.binary_search_by(compare).ok()?];
        Some((round.header.call, round.title()))
    }

    /// Its line in a hang report, with its collective.
    pub fn waiting_for(&self, history: &History) -> Option<(Key, String)> {
        let round = self.rounds.front()?;
        let missing = Vec::from_iter(self.missing_ranks());
        let is_waiting = !missing.is_empty();
        let call = wording::call(history.label(round.header.key()), round.header.call);
        let line = || wording::waiting(&call, round.title(), missing);
        is_waiting.then(|| (round.header.key(), line()))
    }
}
