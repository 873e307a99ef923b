//! What one of the program's threads is doing, and so how much each of its polls need do.
//!
//! | The thread | Shown by | Its polls |
//! |---|---|---|
//! | is busy with neighbours | polls that find work | look at quiet channels only at ticks |
//! | is idle | a round of empty polls | look at quiet channels often |
//! | rests | long idleness, with no network | read one word in place of every ring |
//! | polls rarely | ticks that are far apart | look at every channel |
//! | streams to neighbours | many requests with no poll | are made for it, by its requests |
//! | streams to the network, and polls as it goes | sends and polls in quick turns | mostly leave the network alone |
//!
//! A *tick* is the one poll in a few hundred that reads the clock.

use std::cell::Cell;

use super::cpu::Processor;
use super::pause::FirstPause;
use super::tuning::{
    ABSENCE, BYTES_PER_REQUEST, NETWORK_POLL, POLLS_IN_STREAM, QUIET_STRIDE, REQUESTS_PER_POLL,
    RETRY, SPIN_POLLS, STEPS_BEHIND, WAKE,
};
use super::{Wait, brief_spin};
use crate::platform::Nanos;

/// The channels that a poll looks at. Each includes those before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    /// Those of the thread's own that have had traffic lately.
    Busy,
    /// All of its own.
    Own,
    /// Those, and of the ones on which no thread is spinning, the one whose turn this is.
    Quiet {
        turn: u32,
    },
    /// All of both kinds.
    Unattended,
    All,
}

/// What it costs to poll a channel.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PollCost {
    /// A look at memory.
    Cheap,
    /// A system call, which delays nothing else.
    Harmless,
    /// A system call, during which a neighbour's message would wait.
    Delaying,
}

impl PollCost {
    pub fn new(is_cheap: bool, has_neighbours: bool) -> Self {
        match (is_cheap, has_neighbours) {
            (true, _) => Self::Cheap,
            (false, false) => Self::Harmless,
            (false, true) => Self::Delaying,
        }
    }
}

/// One thread's estimate of itself.
pub struct Client {
    pub processor: Processor,
    /// A loop of polls is a wait that never sleeps.
    pub polling: Cell<Wait>,
    effort: Cell<u32>,
    next_tick: Cell<u32>,
    last_tick: Cell<Nanos>,
    /// Whether that was the first of its period.
    is_new_period: Cell<bool>,
    polls_rarely: Cell<bool>,
    is_idle: Cell<bool>,
    /// The polls until it next looks at its quiet channels.
    stride: Cell<u32>,
    visits: Cell<u32>,
    pub first_pause: FirstPause,
    /// When its loop of polls last ended a round.
    last_round: Cell<Nanos>,
    /// The value that it last saw in the rank's sentinel, and the polls for which it may trust that.
    sentinel: Cell<u64>,
    rests: Cell<u32>,
    /// The requests since its last poll.
    requests: Cell<u32>,
    is_streaming: Cell<bool>,
    steps_behind: Cell<u32>,
    /// The polls left before it counts as waiting for the answer to its last small operation.
    grace: Cell<u32>,
    /// How many times in a row it has sent one and polled at once.
    turns: Cell<u32>,
    last_poll: Cell<Nanos>,
    /// Until this time, polls in a stream leave the network alone.
    skim_until: Cell<Nanos>,
    /// The earliest time at which a future may spin.
    next_spin: Cell<Nanos>,
}

impl Client {
    pub const fn new() -> Self {
        Self {
            processor: Processor::new(),
            polling: Cell::new(Wait::NEW),
            effort: Cell::new(0),
            next_tick: Cell::new(0),
            last_tick: Cell::new(0),
            first_pause: FirstPause::new(),
            visits: Cell::new(0),
            is_new_period: Cell::new(false),
            polls_rarely: Cell::new(true),
            last_round: Cell::new(0),
            is_idle: Cell::new(false),
            stride: Cell::new(0),
            sentinel: Cell::new(0),
            rests: Cell::new(0),
            requests: Cell::new(0),
            is_streaming: Cell::new(false),
            steps_behind: Cell::new(0),
            grace: Cell::new(0),
            turns: Cell::new(0),
            last_poll: Cell::new(0),
            skim_until: Cell::new(0),
            next_spin: Cell::new(0),
        }
    }

    /// The polls that it has made, each by its cost. This wraps around.
    #[inline]
    pub fn effort(&self) -> u32 {
        self.effort.get()
    }

    /// Counts a poll. Returns whether it is a tick.
    #[inline]
    pub fn count_poll(&self) -> bool {
        self.effort.update(|effort| effort.wrapping_add(1));
        let is_tick = self.effort().wrapping_sub(self.next_tick.get()) as i32 >= 0;
        if is_tick {
            self.next_tick.set(self.effort().wrapping_add(SPIN_POLLS.get() as u32));
        }
        is_tick
    }

    #[inline]
    pub fn count_channel_poll(&self) {
        self.effort.update(|effort| effort.wrapping_add(NETWORK_POLL.get() as u32));
    }

    /// Makes the next poll a tick if the last was long ago.
    pub fn tick_if_late(&self, now: Nanos) {
        if now - self.last_tick.get() > RETRY.get() {
            self.next_tick.set(self.effort());
        }
    }

    /// Notes a tick. Returns whether it is the first of a period, in which to look at the launcher.
    pub fn note_tick(&self, now: Nanos) -> bool {
        let before = self.last_tick.replace(now);
        self.polls_rarely.set(now - before > RETRY.get());
        self.is_new_period.set(now / RETRY.get() != before / RETRY.get());
        self.is_new_period.get()
    }

    /// How far this poll looks.
    #[inline]
    pub fn reach(&self, is_tick: bool, cost: PollCost) -> Reach {
        let is_harmless = cost != PollCost::Delaying;
        if self.polls_rarely.get() {
            Reach::All
        } else if is_tick && self.is_new_period.get() {
            Reach::Unattended
        } else if is_tick || ((is_harmless || self.is_idle.get()) && self.stride.get() == 0) {
            self.stride.set(QUIET_STRIDE.get() as u32 - 1);
            self.visits.update(|visits| visits.wrapping_add(1));
            Reach::Quiet { turn: self.visits.get() }
        } else {
            self.stride.update(|stride| stride.saturating_sub(1));
            if cost == PollCost::Cheap { Reach::Own } else { Reach::Busy }
        }
    }

    /// It has found work, or begun a new wait.
    #[inline]
    pub fn note_busy(&self) {
        self.is_idle.set(false);
        self.polling.set(Wait::NEW);
    }

    /// It has ended a round of empty polls, and may now be away for a while.
    pub(super) fn note_idle(&self) {
        self.is_idle.set(true);
        self.stride.set(0);
    }

    pub(super) fn note_sleep(&self) {
        self.polls_rarely.set(true);
    }

    /// For the end of a round of empty polls: whether it has found nothing for so long that the next
    /// message can afford to clear a sentinel. In a rest it neither yields nor shows the progress
    /// thread that it is there, so its polls must be close together, and no other rank waiting to run.
    pub fn wants_rest(&self, now: Nanos) -> bool {
        now - self.last_round.replace(now) < ABSENCE.get()
            && now - self.polling.get().since >= WAKE.get()
            && !self.processor.is_shared()
    }

    /// Notes the sentinel's value at the end of a round of empty polls. A sender may miss a sentinel
    /// that has only just been set, so it is trusted once it has stood for a whole round.
    pub fn note_sentinel(&self, sentinel: u64) {
        if self.sentinel.replace(sentinel) == sentinel {
            self.rests.set(SPIN_POLLS.get() as u32);
            // So that the poll which ends the rest is a whole round.
            self.effort.update(|effort| effort.wrapping_add(SPIN_POLLS.get() as u32));
        }
    }

    /// Whether this poll may take it that there is no work, given the `sentinel` as it is now.
    #[inline]
    pub fn rests(&self, sentinel: u64) -> bool {
        let Some(rests) = self.rests.get().checked_sub(1) else { return false };
        self.rests.set(rests);
        self.requests.set(0);
        sentinel == self.sentinel.get()
    }

    /// Counts a request with `len` bytes of payload. Returns whether the thread is sending a stream, and
    /// is due a poll.
    #[inline]
    pub fn count_request(&self, len: usize) -> bool {
        self.requests.update(|requests| requests + 1 + (len / BYTES_PER_REQUEST) as u32);
        let is_due = self.requests.get() >= REQUESTS_PER_POLL.get() as u32;
        if is_due {
            self.requests.set(0);
            self.rests.set(0);
            self.is_streaming.set(true);
        }
        is_due
    }

    /// For its own poll or wait. Returns whether that ends a stream.
    #[inline]
    pub fn end_stream(&self) -> bool {
        self.requests.set(0);
        self.is_streaming.get() && self.is_streaming.take()
    }

    /// It has read to the end of a neighbour's stream.
    pub fn note_caught_up(&self) {
        if !self.processor.is_shared() {
            self.steps_behind.set(STEPS_BEHIND.get() as u32);
        }
    }

    /// Whether this step of a wait is to leave the neighbour's stream to get ahead.
    #[inline]
    pub fn stays_behind(&self, is_polling_network: impl FnOnce() -> bool) -> bool {
        let steps = self.steps_behind.get();
        if steps != 0 {
            let cost = if is_polling_network() { STEPS_BEHIND.get().div_ceil(4) as u32 } else { 1 };
            self.steps_behind.set(steps.saturating_sub(cost));
        }
        steps != 0
    }

    /// The same for a thread that is not in a wait: the pauses that it is to make now.
    pub fn take_steps_behind(&self) -> u32 {
        self.steps_behind.take()
    }

    /// It has started an operation on the network that could be packed.
    #[inline]
    pub fn note_packable(&self) {
        self.grace.set(POLLS_IN_STREAM.get() as u32);
    }

    /// It waits, so whatever is held must leave.
    #[inline]
    pub fn note_wait(&self) {
        self.turns.set(0);
    }

    /// Whether its polls are only those of a loop that sends, and so do not end its burst.
    #[inline]
    pub fn polls_in_stream(&self) -> bool {
        self.turns.get() > 2
    }

    /// Notes a poll of the program's. Returns whether that may leave the network alone.
    #[inline]
    pub fn skims(&self, now: impl FnOnce() -> Nanos) -> bool {
        let Some(grace) = self.grace.get().checked_sub(1) else {
            self.turns.set(0);
            return false;
        };
        let has_sent = self.grace.replace(grace) == POLLS_IN_STREAM.get() as u32;
        let now = now();
        let is_prompt = now - self.last_poll.replace(now) < WAKE.get();
        self.turns
            .update(|turns| if is_prompt { turns.saturating_add(has_sent.into()) } else { 0 });
        self.polls_in_stream() && now < self.skim_until.get()
    }

    /// Follows a poll that did not. However long it took, the client then has a while to pack more.
    /// Such polls are so few that each is a tick.
    #[inline]
    pub fn note_full_poll(&self, now: impl FnOnce() -> Nanos) {
        if self.polls_in_stream() {
            self.last_poll.set(now());
            self.skim_until.set(self.last_poll.get() + WAKE.get());
            self.next_tick.set(self.effort());
        }
    }

    /// Whether a future may spin for its result.
    pub fn may_spin(&self, now: Nanos) -> bool {
        now >= self.next_spin.get()
    }

    /// A future has spun in vain. However many wait for a slow peer, their executor keeps most of its time.
    pub fn note_vain_spin(&self, now: Nanos) {
        self.next_spin.set(now + 4 * brief_spin());
    }
}
