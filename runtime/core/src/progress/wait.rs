//! Waiting: spin, then yield the processor, then sleep.
//!
//! To be woken takes 100 µs or more, and a put wakes nobody. So a thread spins for long while no
//! other wants its processor, and finds that out by yielding now and then.

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use gasline_conduit::Sleep;
use gasline_pshm::{Class, Reasons};
use nix::poll::{PollFd, PollFlags};
use nix::unistd::gettid;

use super::ProgressEngine;
use super::poll::Scope;
use crate::Result;
use crate::collective::Team;
use crate::event::{Event, Mode, Waiter};
use crate::platform::{Nanos, unpark_all};
use crate::thread::{Context, Thread};
use crate::transport::net::Channels;

/// Empty polls before the first yield: a few microseconds.
pub(super) const SPINS: u32 = 256;

/// A yield that takes longer than this has let another thread run.
const SWITCH: Nanos = 1000;

/// One that takes longer than this has given a whole time slice to a thread that computes.
const SLICE: Nanos = 500_000;

/// After such a yield, a thread spins for this long without another, or each round trip could cost a
/// slice. It is long enough for a peer to wake and reply. It is well under [`SLICE`], so that two
/// waiters on one processor do not take each other for threads that compute.
const SPIN_AFTER_SLICE: Nanos = 200_000;

/// One such yield may be a daemon's doing. After a second within the first of these times, the
/// processor counts as wanted for the second.
const SLICES_APART: Nanos = 5_000_000;
const CONTENDED: Nanos = 50_000_000;

/// A yield that is back sooner than this has found no other thread to run.
const NO_SWITCH: Nanos = 4000;

/// The next one then comes after a quarter of the time waited, and at least this often.
const LONGEST_BETWEEN_YIELDS: Nanos = 50_000;

/// A thread whose processor is wanted sleeps after this long.
const SHORT_SPIN: Nanos = 2_000_000;

/// How long a future makes progress itself: a few round trips on a network.
const FUTURE_SPIN: Nanos = 60_000;

/// Some changes wake nobody, such as a put or a store by another thread. So a sleeper looks again
/// after an eighth of the time that it has waited, and at least this often.
const LONGEST_NAP: Duration = Duration::from_millis(16);

/// Every reason to wake a rank.
pub(super) const EVERYTHING: Reasons = Reasons::of(Class::System)
    .or(Reasons::of(Class::Request))
    .or(Reasons::of(Class::Reply))
    .or(Reasons::SIGNAL)
    .or(Reasons::TIMER);

/// How long a rank's waiting threads spin before they sleep. While they spin, they yield to any
/// other thread that wants the processor.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum WaitMode {
    /// For a quarter of a second on a processor that nothing else wants, and otherwise for 2 ms.
    #[default]
    Adaptive,
    /// For as long as the wait lasts.
    Spin,
    /// For 2 ms.
    SpinThenBlock,
    /// For 50 µs, which is about what it costs to sleep.
    Block,
}

impl WaitMode {
    pub(super) fn spin_time(self) -> Nanos {
        match self {
            Self::Adaptive => 250_000_000,
            Self::Spin => Nanos::MAX,
            Self::SpinThenBlock => SHORT_SPIN,
            Self::Block => 50_000,
        }
    }
}

/// The state of one wait. All zero is the start.
#[repr(C)]
#[derive(Debug, Default, Clone, Copy)]
pub struct Wait {
    spins: u32,
    /// Odd if this thread has asked to be woken; the rest is the generation at that time.
    ticket: u32,
    /// When it began to yield.
    since: Nanos,
}

/// Where clients sleep while the progress thread watches for them.
#[derive(Default)]
pub(super) struct Parking {
    /// Set by a thread that is about to park, and cleared by whoever wakes it.
    pub is_wanted: AtomicBool,
    /// Counts wakings, in twos.
    generation: AtomicU32,
}

impl Parking {
    /// Tells parked threads that what they wait for may have come.
    #[inline(always)]
    pub fn wake_all(&self) {
        if self.is_wanted.load(Relaxed) && self.is_wanted.swap(false, SeqCst) {
            self.generation.fetch_add(2, SeqCst);
            unpark_all(&self.generation);
        }
    }
}

impl Waiter for ProgressEngine {
    fn wait_for(&self, condition: &mut dyn FnMut() -> bool) {
        self.end_stream(Thread::current());
        self.wait_for_room(condition);
    }

    fn wait_for_room(&self, condition: &mut dyn FnMut() -> bool) {
        let (thread, mut wait) = (Thread::current(), Wait::default());
        // Handlers never nest, and never run while a message is prepared.
        let scope =
            if thread.context.get() == Context::Client { Scope::All } else { Scope::Runtime };
        while !condition() {
            self.pause(thread, scope, &mut wait);
        }
    }

    #[inline(always)]
    fn count_request(&self, mode: Mode) {
        self.note_request(mode);
    }
}

impl ProgressEngine {
    pub fn set_wait_mode(&self, mode: WaitMode) {
        self.spin_time.store(mode.spin_time(), Relaxed);
    }

    /// One step of a client's wait.
    #[inline(always)]
    pub fn wait_step(&self, thread: &Thread, wait: &mut Wait) {
        self.end_stream(thread);
        self.pause(thread, Scope::Waiting, wait);
    }

    /// Collective over `world`: waits until all that was started is complete, and all that was sent
    /// has been handled.
    pub fn quiesce(&self, world: &Team) -> Result<()> {
        self.drain(world)?;
        self.collectives.barrier_blocking(world, self)
    }

    /// All of a [`quiesce`](Self::quiesce) but its last barrier, for which the caller's next
    /// collective stands in.
    pub fn drain(&self, team: &Team) -> Result<()> {
        Thread::client("wait")?;
        for class in [Class::Request, Class::Reply] {
            self.wait_for(&mut || !self.transport.shm.has_backlog() && !self.devices.is_busy());
            let mut received = Event::new();
            self.net
                .all()
                .for_each(|at| self.wait_for(&mut || self.net.try_fence(at, &mut received)));
            self.wait_for(&mut || received.is_done());
            // After this, every message of the class is in its target's memory.
            self.collectives.barrier_blocking(team, self)?;
            team.continue_call();
            self.wait_for(&mut || self.transport.is_drained(class));
        }
        Ok(())
    }

    /// Makes progress until `condition` holds, or for `limit` from `started`. Returns how long that
    /// took, or 0 if it was too brief for the clock to be read.
    #[inline]
    pub fn spin_until(&self, started: Nanos, limit: Nanos, condition: impl Fn() -> bool) -> Nanos {
        let (thread, mut wait, mut steps, mut waited) =
            (Thread::current(), Wait::default(), 0u32, 0);
        while waited <= limit && !condition() {
            self.wait_step(thread, &mut wait);
            steps += 1;
            if wait.since != 0 || steps.is_multiple_of(32) {
                waited = self.platform.now() - started;
            }
        }
        waited
    }

    /// For a future: makes progress for a moment, since to be woken would take several round trips.
    /// Returns whether `event` is done.
    pub fn spin_for(&self, event: &Event) -> bool {
        let (thread, now) = (Thread::current(), self.platform.now());
        if thread.context.get() == Context::Client && now >= thread.next_spin.get() {
            let waited = self.spin_until(now, FUTURE_SPIN, || event.is_done());
            if !event.is_done() {
                // However many futures wait for a slow peer, their executor keeps most of its time.
                thread.next_spin.set(now + waited + 4 * FUTURE_SPIN);
            }
        }
        event.is_done()
    }

    #[inline(always)]
    pub(super) fn pause(&self, thread: &Thread, scope: Scope, wait: &mut Wait) {
        if self.meter.is_on() {
            return self.pause_measured(thread, scope, wait);
        }
        self.pause_once(thread, scope, wait);
    }

    #[cold]
    #[inline(never)]
    fn pause_measured(&self, thread: &Thread, scope: Scope, wait: &mut Wait) {
        self.meter.measure(|| self.pause_once(thread, scope, wait));
    }

    /// Makes it an error for this thread to wait, since its rank has left the job for good.
    pub fn forbid_waits(&self) {
        let _ = self.last_thread.set(gettid());
    }

    #[inline(always)]
    fn pause_once(&self, thread: &Thread, scope: Scope, wait: &mut Wait) {
        // A thread that sleeps leaves the work to the progress thread.
        if wait.ticket == 0 && !thread.is_progress_thread.get() {
            self.doorbell.note_poll();
        }
        // What a new wait is for may be a neighbour's put, which no poll would count as work.
        if wait.spins == 0 && wait.since == 0 {
            thread.is_idle.set(false);
        }
        // A poll takes a line back from the neighbour that is about to write it, so polls are spaced, and
        // the first most of all: what it follows cannot have been answered yet. The hint also lets the
        // core's other hardware thread run.
        (0..if wait.spins == 0 { self.first_hints } else { 1 })
            .for_each(|_| std::hint::spin_loop());
        if self.make_progress(thread, self.keep_distance(thread, scope)) {
            *wait = Wait::default();
        } else if wait.spins < SPINS && !thread.shares_processor.get() {
            wait.spins += self.poll_cost(thread);
        } else {
            self.give_way(thread, scope, wait);
        }
    }

    /// Where ranks outnumber processors, most may still be asleep. A yield that comes straight back
    /// shows that nobody wants this one, so that the next wait may spin.
    pub(super) fn yield_processor(&self, thread: &Thread, now: Nanos, waited: Nanos) {
        if now < thread.next_yield.get() {
            return;
        }
        self.platform.yield_now();
        let back = self.platform.now();
        if self.crowded {
            thread.shares_processor.set(back - now > SWITCH);
            self.pshm.note_processor();
        } else if back - now > SLICE {
            thread.next_yield.set(back + SPIN_AFTER_SLICE);
            let last = thread.last_lost_slice.replace(back);
            if now < (last + SLICES_APART).max(thread.contended_until.get()) {
                thread.contended_until.set(back + CONTENDED);
            }
        } else if back - now < NO_SWITCH {
            thread.next_yield.set(back + (waited / 4).min(LONGEST_BETWEEN_YIELDS));
        }
    }

    fn spin_time(&self, thread: &Thread, scope: Scope, now: Nanos) -> Nanos {
        let time = self.spin_time.load(Relaxed);
        let is_wanted =
            self.crowded || self.policy.is_rationed || now < thread.contended_until.get();
        // These two wait for a peer that has stalled, not for an answer.
        let is_stalled = matches!(scope, Scope::Runtime | Scope::Lingering);
        if is_stalled || (is_wanted && time != Nanos::MAX) { time.min(SHORT_SPIN) } else { time }
    }

    #[inline(never)]
    fn give_way(&self, thread: &Thread, scope: Scope, wait: &mut Wait) {
        let topology = self.transport.topology;
        // The last rank of a processor to reach a barrier gains nothing by waking the others there.
        let elsewhere =
            |rank| topology.neighbour(rank).is_some_and(|at| !self.pshm.shares_processor_with(at));
        if wait.spins < SPINS && self.collectives.waits_only_for(elsewhere) {
            // Asking takes a lock, so one answer serves several polls.
            wait.spins += 16;
            if (0..8).any(|_| self.make_progress(thread, scope)) {
                *wait = Wait::default();
            }
            return;
        }
        let now = self.platform.now();
        if wait.since == 0 {
            wait.since = now;
        }
        let waited = now - wait.since;
        thread.is_idle.set(true);
        if waited > SHORT_SPIN && now >= thread.next_yield.get() {
            self.collectives.check_shm_barriers();
        }
        if wait.ticket == 0 && waited < self.spin_time(thread, scope, now) {
            // These polls may be serving a peer's RDMA unseen, so spin again between yields.
            if self.net.is_open {
                wait.spins = 0;
            } else if !self.crowded {
                wait.spins = SPINS / 2;
            }
            return self.yield_processor(thread, now, waited);
        }
        if self.last_thread.get().is_some_and(|last| *last == gettid()) {
            self.platform.fatal(
                "a destructor waits for other ranks after that of the network's or the launcher's \
                 library; link its own library before those",
            );
        }
        // Naps are stretched when ranks are so many that their waking would fill the host.
        let scale = topology.host_ranks.len().div_ceil(8 * self.policy.cpus.len().max(1));
        let nap = Duration::from_nanos(waited / 8).min(LONGEST_NAP * scale as u32);
        if scope == Scope::Runtime {
            // Inside a handler, which may be on the progress thread: the doorbell is not ours.
            self.platform.obey_launcher();
            self.platform.sleep(&mut [], nap.min(Duration::from_millis(1)));
        } else if self.doorbell.has_thread() {
            self.park(nap, wait);
        } else if !self.pshm.arm(EVERYTHING) {
            self.sleep(self.net.all(), nap);
        }
        thread.polls_rarely.set(true);
    }

    /// Sleeps until another thread has done some work, then asks to be woken again. The caller
    /// tests its condition between the asking and the next sleep, so no waking is missed.
    fn park(&self, nap: Duration, wait: &mut Wait) {
        let Parking { is_wanted, generation } = &self.parking;
        if wait.ticket != 0 {
            self.platform.park(generation, wait.ticket - 1, nap);
            if generation.load(SeqCst) != wait.ticket - 1 {
                *wait = Wait::default();
                return;
            }
        }
        wait.ticket = generation.load(SeqCst) + 1;
        if !is_wanted.swap(true, SeqCst) {
            self.doorbell.hand_over();
        }
    }

    /// Sleeps on the doorbell, the launcher, the alarm and `channels`. Returns whether all of `limit`
    /// passed.
    pub(super) fn sleep(&self, channels: Channels, limit: Duration) -> bool {
        let (launcher, mut timeout) = (self.platform.launcher(), limit);
        let uses_watch = self.net.is_open && Thread::current().is_progress_thread.get();
        let watch = uses_watch.then_some(&self.doorbell.watch);
        let mut descriptors: Vec<_> = [self.pshm.doorbell()]
            .into_iter()
            .chain(launcher)
            .chain(self.platform.alarm())
            .chain(watch.and_then(|watch| watch.fd()))
            .collect();
        for channel in channels.filter(|_| self.net.is_open) {
            let Sleep::Until { mut readable, timeout: timer } = self.net.prepare_sleep(channel)
            else {
                return false;
            };
            timeout = timeout.min(timer.unwrap_or(limit));
            watch.inspect(|watch| watch.replace(channel, &mut readable));
            // SAFETY: a conduit's descriptors stay open until it closes, after the last sleep.
            descriptors
                .extend(readable.into_iter().map(|raw| unsafe { BorrowedFd::borrow_raw(raw) }));
        }
        let mut watched: Vec<_> =
            descriptors.into_iter().map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        let timed_out = self.platform.sleep(&mut watched, timeout);
        if watched[0].any() == Some(true) {
            self.pshm.hear();
        }
        if launcher.is_some() && watched[1].any() == Some(true) {
            self.platform.obey_launcher();
        }
        if !timed_out {
            self.platform.hear_alarm();
        }
        timed_out && timeout == limit
    }
}
