//! The steps of a wait: polling, yielding and sleeping, as the [`policy`](crate::policy) says.

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

use gasline_conduit::Sleep;
use gasline_pshm::{Class, Reasons};
use nix::poll::{PollFd, PollFlags};
use nix::unistd::gettid;

use super::ProgressEngine;
use super::poll::Scope;
use crate::Result;
use crate::collective::Team;
use crate::event::{Event, Mode, Waiter};
use crate::platform::{Nanos, host_time, unpark_all};
use crate::policy::tuning::{
    FIRST_PAUSE, MOST_HINTS, POLLS_PER_QUESTION, RETRY, SHORT_SPIN, SPIN_POLLS, WAKE,
};
use crate::policy::{Idle, Wait, WaitMode, brief_spin};
use crate::profile;
use crate::thread::{Context, Thread};
use crate::transport::net::Channels;

/// Every reason to wake a rank.
pub(super) const EVERYTHING: Reasons = Reasons::of(Class::System)
    .or(Reasons::of(Class::Request))
    .or(Reasons::of(Class::Reply))
    .or(Reasons::SIGNAL)
    .or(Reasons::TIMER);

/// The spin hints that fill the longest first pause of a wait. A hint takes 10 to 50 ns, so it is timed.
pub(super) fn hints_in_first_pause() -> u32 {
    const TIMED: u32 = 64;
    let time = |_| {
        let start = Instant::now();
        (0..TIMED).for_each(|_| std::hint::spin_loop());
        start.elapsed()
    };
    let least = (0..3).map(time).min().unwrap_or_default();
    let pause = Duration::from_nanos(FIRST_PAUSE.get());
    ((pause * TIMED).div_duration_f32(least).round() as u32).min(MOST_HINTS)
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
        let thread = Thread::current();
        thread.client.note_wait();
        self.end_stream(thread);
        self.wait_for_room(condition);
    }

    fn wait_for_room(&self, condition: &mut dyn FnMut() -> bool) {
        let thread = Thread::current();
        let mut wait = Wait::default();
        // Handlers never nest, and never run while a message is prepared.
        let scope =
            if thread.context.get() == Context::Client { Scope::All } else { Scope::Runtime };
        while !condition() {
            self.pause(thread, scope, &mut wait);
        }
    }

    #[inline(always)]
    fn count_request(&self, mode: Mode, len: usize) {
        self.note_request(mode, len);
    }
}

impl ProgressEngine {
    pub fn set_wait_mode(&self, mode: WaitMode) {
        self.spin_time.store(mode.spin_time(), Relaxed);
    }

    /// One step of a client's wait.
    #[inline(always)]
    pub fn wait_step(&self, thread: &Thread, wait: &mut Wait) {
        thread.client.note_wait();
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
            self.wait_for(&mut || {
                !self.transport.shm.has_backlog() && !self.devices.has_unfinished()
            });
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

    /// Makes progress until `condition` holds, or for as long as a sleep would cost.
    #[inline]
    pub fn spin_briefly(&self, condition: impl Fn() -> bool) {
        let thread = Thread::current();
        let mut wait = Wait::default();
        let mut deadline = None;
        for step in 1u32.. {
            if condition() {
                return;
            }
            self.wait_step(thread, &mut wait);
            // Steps that find other work may be long, so the clock is read more often than in a wait.
            if wait.since != 0 || step.is_multiple_of(SPIN_POLLS.get().div_ceil(8) as u32) {
                let now = self.platform.now();
                if now > *deadline.get_or_insert(now + brief_spin()) {
                    return;
                }
            }
        }
    }

    /// For a future: makes progress for a moment, since to be woken would take several round trips.
    /// Returns whether `event` is done.
    pub fn spin_for(&self, event: &Event) -> bool {
        let thread = Thread::current();
        if thread.context.get() == Context::Client && thread.client.may_spin(self.platform.now()) {
            self.spin_briefly(|| event.is_done());
            if !event.is_done() {
                thread.client.note_vain_spin(self.platform.now());
            }
        }
        event.is_done()
    }

    #[inline(always)]
    pub(super) fn pause(&self, thread: &Thread, scope: Scope, wait: &mut Wait) {
        self.meter.around(
            #[inline(always)]
            || self.pause_once(thread, scope, wait),
        );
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
        let client = &thread.client;
        // A poll takes a cache line back from the neighbour that is about to write it, so polls are
        // spaced. The hint also lets the core's other hardware thread run.
        if wait.begin(client) {
            // What it is for may be a neighbour's put, which no poll would count as work.
            client.note_busy();
            let hints = client.first_pause.hints(self.most_first_hints, host_time);
            (0..hints).for_each(|_| std::hint::spin_loop());
        } else {
            std::hint::spin_loop();
        }
        let stays_behind = client.stays_behind(|| self.busy_channels(thread).0 != 0);
        if self.make_progress(thread, if stays_behind { Scope::Runtime } else { scope }) {
            *wait = Wait::NEW;
        } else if wait.is_due(client) {
            self.end_round(thread, scope, wait);
        }
    }

    /// Ends a round of empty polls with no sleep: tells a progress thread in standby that this client
    /// is still here, and perhaps yields.
    pub(super) fn stay_awake(&self, thread: &Thread, wait: &Wait, yields: bool, now: Nanos) {
        // On a busy channel an answer is expected, which the system call would delay.
        if let Some(alarm) = &self.alarm
            && !thread.is_progress_thread.get()
            && self.busy_channels(thread).0 == 0
            && let Some(after) = alarm.postpone(now)
        {
            self.platform.set_alarm(after);
        }
        if yields {
            self.platform.yield_now();
            thread.client.processor.note_yield(&self.host, wait.since, now, self.platform.now());
            if self.host.is_crowded() {
                self.pshm.note_processor();
            }
        }
    }

    /// The last rank of a processor to reach a barrier gains nothing by waking the others there, so it
    /// spins for one round. Returns whether it did some of that.
    fn spin_for_other_processors(&self, thread: &Thread, scope: Scope, wait: &mut Wait) -> bool {
        let topology = self.transport.topology;
        let elsewhere =
            |rank| topology.neighbour(rank).is_some_and(|at| !self.pshm.shares_processor_with(at));
        let spins = !wait.has_spun(&thread.client) && self.collectives.waits_only_for(elsewhere);
        if spins && (0..POLLS_PER_QUESTION).any(|_| self.make_progress(thread, scope)) {
            *wait = Wait::NEW;
        }
        spins
    }

    #[inline(never)]
    fn end_round(&self, thread: &Thread, scope: Scope, wait: &mut Wait) {
        if self.spin_for_other_processors(thread, scope, wait) {
            return;
        }
        let mut spin_time = self.spin_time.load(Relaxed);
        // These two wait for a peer that has stalled, not for an answer.
        if matches!(scope, Scope::Runtime | Scope::Lingering) {
            spin_time = spin_time.min(SHORT_SPIN.get());
        }
        let now = self.platform.now();
        let action = wait.decide(&thread.client, &self.host, spin_time, now);
        let since = wait.since;
        if action != Idle::Spin && now - since > SHORT_SPIN.get() {
            self.collectives.check_shm_barriers();
        }
        match action {
            Idle::Spin | Idle::Yield => self.stay_awake(thread, wait, action == Idle::Yield, now),
            Idle::Sleep(nap) => self.nap(scope, wait, nap),
        }
        profile::note_idle(since, || if action == Idle::Spin { now } else { self.platform.now() });
    }

    fn nap(&self, scope: Scope, wait: &mut Wait, nap: Duration) {
        if self.last_thread.get().is_some_and(|last| *last == gettid()) {
            self.platform.fatal(
                "a destructor waits for other ranks after that of the network's or the launcher's \
                 library; link its own library before those",
            );
        }
        if scope == Scope::Runtime {
            // Inside a handler, which may be on the progress thread: the doorbell is not ours.
            self.platform.obey_launcher();
            self.platform.sleep(&mut [], nap.min(Duration::from_nanos(RETRY.get())));
        } else if self.doorbell.has_thread() {
            self.park(nap, wait);
        } else if !self.pshm.arm(EVERYTHING) {
            // A message behind a record that is still being written comes free with no further ring.
            let soon = self.transport.has_messages().then(|| Duration::from_nanos(WAKE.get()));
            self.sleep(self.net.all(), soon.unwrap_or(nap));
        }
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
        let launcher = self.platform.launcher();
        let mut timeout = limit;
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
