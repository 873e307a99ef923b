//! Real threads that run one at a time, in an order that a seed chooses, on a clock of their own.
//!
//! A thread gives up its turn only where the runtime would yield or sleep, and so never under a lock.

use std::cell::Cell;
use std::io::{PipeReader, PipeWriter};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{LazyLock, Mutex, MutexGuard};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::MS;
use super::network::Wires;
use crate::Rank;
use crate::error::panic_text;
use crate::platform::{Nanos, Platform};
use crate::sync::lock;
use crate::thread::Thread;

/// A job that takes longer than this has hung.
const LIMIT: Nanos = 30_000 * MS;

const MAX_RANKS: usize = 32;

/// What each poll takes. It is added when its thread next reads the clock.
const POLL: Nanos = 40;

type Condition = Box<dyn Fn(&State) -> bool + Send>;

struct Task {
    rank: Rank,
    thread: std::thread::Thread,
    /// It can run from this time on, or as soon as `wakes` holds.
    deadline: Nanos,
    wakes: Condition,
    has_ended: bool,
}

pub struct State {
    pub now: Nanos,
    pub random: fastrand::Rng,
    pub wires: Wires,
    tasks: Vec<Task>,
    running: Option<usize>,
    /// A rank that is stopped, and the time until which it is.
    stopped: Option<(Rank, Nanos)>,
    /// For each rank, the turns that its threads have had.
    pub turns: [u64; MAX_RANKS],
    /// For each rank, its yields, and the alarms that it has set.
    pub yields: [u64; MAX_RANKS],
    pub alarms_set: [u64; MAX_RANKS],
    /// For each rank, how long its yields take, which depends on who else wants its processor.
    pub yield_times: [Nanos; MAX_RANKS],
    alarms: [Option<Nanos>; MAX_RANKS],
    outcome: Option<Result<(), String>>,
    owner: std::thread::Thread,
}

pub struct Scheduler {
    state: Mutex<State>,
    pub finished: AtomicU64,
}

impl State {
    fn end(&mut self, outcome: Result<(), String>) {
        self.running = None;
        self.outcome.get_or_insert(outcome);
        self.owner.unpark();
    }

    /// Gives the turn to a thread that can run, moving the clock on if there is none.
    fn pass_turn(&mut self) {
        while self.outcome.is_none() {
            let alive = || self.tasks.iter().enumerate().filter(|(_, task)| !task.has_ended);
            let is_stopped = |rank| self.stopped.is_some_and(|it| it.0 == rank && it.1 > self.now);
            let can_run = |task: &Task| {
                !is_stopped(task.rank) && (task.deadline <= self.now || (task.wakes)(self))
            };
            let ready: Vec<_> =
                alive().filter(|(_, task)| can_run(task)).map(|(at, _)| at).collect();
            let times = alive().map(|(_, task)| task.deadline).chain(self.stopped.map(|it| it.1));
            let times = times.chain(self.alarms.into_iter().flatten());
            let next = times.chain(self.wires.due_times()).filter(|time| *time > self.now).min();
            if alive().count() == 0 {
                self.end(Ok(()));
            } else if self.now > LIMIT {
                self.end(Err("the job has hung".into()));
            } else if let Some(at) = self.random.choice(ready) {
                self.running = Some(at);
                self.turns[self.tasks[at].rank as usize] += 1;
                return self.tasks[at].thread.unpark();
            } else {
                self.now = next.unwrap_or(Nanos::MAX).min(LIMIT + 1);
            }
        }
    }
}

impl Scheduler {
    pub fn new(seed: u64) -> Self {
        let state = State {
            now: 10 * MS,
            random: fastrand::Rng::with_seed(seed),
            wires: Wires::default(),
            tasks: Vec::new(),
            running: None,
            stopped: None,
            turns: Default::default(),
            yields: Default::default(),
            alarms_set: Default::default(),
            yield_times: [1000; MAX_RANKS],
            alarms: Default::default(),
            outcome: None,
            owner: std::thread::current(),
        };
        Self { state: state.into(), finished: AtomicU64::new(0) }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub fn spawn(&'static self, rank: Rank, body: impl FnOnce() + Send + 'static) {
        let mut state = self.state();
        let at = state.tasks.len();
        let thread = std::thread::spawn(move || {
            self.await_turn(at);
            let result = catch_unwind(AssertUnwindSafe(body));
            let mut state = self.state();
            state.tasks[at].has_ended = true;
            match result {
                Ok(()) => state.pass_turn(),
                Err(panic) => state.end(Err(format!("rank {rank}: {}", panic_text(&*panic)))),
            }
        });
        let thread = thread.thread().clone();
        let wakes = Box::new(|_: &State| false);
        state.tasks.push(Task { rank, thread, deadline: 0, wakes, has_ended: false });
    }

    fn await_turn(&self, at: usize) {
        while self.state().running != Some(at) {
            std::thread::park();
        }
    }

    /// Runs every thread to its end. After a failure, those that are left stay parked.
    pub fn run(&self) -> Result<(), String> {
        self.state().pass_turn();
        loop {
            if let Some(outcome) = self.state().outcome.clone() {
                return outcome;
            }
            std::thread::park();
        }
    }

    /// Gives up the turn until `wakes` holds or `time` has passed.
    pub fn block(&self, time: Nanos, wakes: impl Fn(&State) -> bool + Send + 'static) {
        let mut state = self.state();
        let at = state.running.expect("the caller is running");
        let deadline = state.now + time;
        state.tasks[at].deadline = deadline;
        state.tasks[at].wakes = Box::new(wakes);
        state.pass_turn();
        drop(state);
        self.await_turn(at);
    }

    /// Runs no thread of another rank for a while, as SIGSTOP would.
    pub fn stop(&self, rank: Rank, time: Nanos) {
        let mut state = self.state();
        state.stopped = Some((rank, state.now + time));
    }
}

static ALARM: LazyLock<(PipeReader, PipeWriter)> = LazyLock::new(|| std::io::pipe().unwrap());

/// A rank's platform.
pub struct Clock {
    pub scheduler: &'static Scheduler,
    pub rank: Rank,
}

impl Platform for Clock {
    fn now(&self) -> Nanos {
        thread_local!(static CHARGED: Cell<u32> = const { Cell::new(0) });
        let effort = Thread::current().client.effort();
        let polls = effort.wrapping_sub(CHARGED.replace(effort));
        let mut state = self.scheduler.state();
        state.now += 20 + POLL * Nanos::from(polls);
        state.now
    }

    fn yield_now(&self) {
        let mut state = self.scheduler.state();
        state.yields[self.rank as usize] += 1;
        let time = state.yield_times[self.rank as usize];
        drop(state);
        self.scheduler.block(time, |_| false);
    }

    fn set_alarm(&self, after: Nanos) {
        let state = &mut *self.scheduler.state();
        state.alarms_set[self.rank as usize] += 1;
        state.alarms[self.rank as usize] = Some(state.now + after);
    }

    fn hear_alarm(&self) {
        let state = &mut *self.scheduler.state();
        state.alarms[self.rank as usize].take_if(|due| *due <= state.now);
    }

    /// A descriptor that is never readable, by which a sleep knows that the alarm is watched.
    fn alarm(&self) -> Option<BorrowedFd<'_>> {
        Some(ALARM.0.as_fd())
    }

    fn sleep(&self, watched: &mut [PollFd<'_>], limit: Duration) -> bool {
        let rank = self.rank;
        let deadline = self.now() + limit.as_nanos() as Nanos;
        let descriptors: Vec<_> = watched.iter().map(|it| it.as_fd().as_raw_fd()).collect();
        let is_armed = self.scheduler.state().wires.take_armed(rank);
        self.scheduler.block(limit.as_nanos() as Nanos, move |state| {
            // SAFETY: the sleeper keeps them open, and this is called only while it sleeps.
            let watch =
                |raw: &i32| PollFd::new(unsafe { BorrowedFd::borrow_raw(*raw) }, PollFlags::POLLIN);
            let has_rung = state.alarms[rank as usize].is_some_and(|due| due <= state.now);
            (is_armed && state.wires.has_due(rank, state.now))
                || (has_rung && descriptors.contains(&ALARM.0.as_raw_fd()))
                || poll(&mut Vec::from_iter(descriptors.iter().map(watch)), PollTimeout::ZERO)
                    != Ok(0)
        });
        poll(watched, PollTimeout::ZERO) == Ok(0) && self.now() >= deadline
    }

    fn park(&self, word: &AtomicU32, seen: u32, limit: Duration) {
        // SAFETY: the word is in a layer, and those last for ever.
        let word: &'static AtomicU32 = unsafe { &*std::ptr::from_ref(word) };
        self.scheduler.block(limit.as_nanos() as Nanos, move |_| word.load(SeqCst) != seen);
    }

    fn fatal(&self, reason: &str) -> ! {
        self.scheduler.state().end(Err(format!("rank {} ended the job: {reason}", self.rank)));
        loop {
            std::thread::park();
        }
    }
}
