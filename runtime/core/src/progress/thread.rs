//! The progress thread.
//!
//! | State | Doorbell | What it does |
//! |---|---|---|
//! | standby | off | the client is polling: it only looks in, every 1 to 16 ms, or when the [alarm](super::alarm) rings |
//! | active | off | serves messages, and spins a little after the last if it has a processor |
//! | asleep | armed | waits to be rung, rescanning after naps that grow without limit |
//!
//! Without standby, every sender would pay for a waking that only steals the client's processor.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use gasline_boot::Progress;
use gasline_boot::threads::{as_library, as_own_thread};
use gasline_pshm::{Class, Reasons};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::unistd::Pid;

use super::ProgressEngine;
use super::alarm::Watcher;
use super::poll::{Scope, drop_back};
use super::wait::EVERYTHING;
use crate::platform::Nanos;
use crate::thread::Thread;
use crate::transport::net::Channels;
use crate::{Error, Result};

/// The longest that a packed message or a full ring goes without a retry.
const RETRY: Duration = Duration::from_millis(1);
const LONGEST_STANDBY: Duration = Duration::from_millis(16);
/// The kernel's slack makes this about 60 µs.
const GLANCE: Duration = Duration::from_micros(10);
const FIRST_NAP: Duration = Duration::from_millis(4);
const SPIN: Nanos = 100_000;

/// The name of the only threads of the runtime's own whose work is the client's.
const TASK_THREAD: &str = "gasline-task";

/// Starts a thread of the runtime's own. `body` is told whether it could be put on `cpus`.
pub fn spawn_own(
    name: &str,
    cpus: &[usize],
    body: impl FnOnce(nix::Result<()>) + Send + 'static,
) -> std::io::Result<()> {
    let mut set = CpuSet::new();
    // A number that is too large leaves the set empty, which the kernel refuses.
    cpus.iter().for_each(|cpu| _ = set.set(*cpu));
    // Signals meant for the program must go to its own threads. A fault goes where it happens.
    let mut blocked = SigSet::all();
    let faults = [Signal::SIGSEGV, Signal::SIGBUS, Signal::SIGFPE, Signal::SIGILL, Signal::SIGABRT];
    faults.into_iter().for_each(|signal| blocked.remove(signal));
    let mask = blocked.thread_swap_mask(SigmaskHow::SIG_BLOCK);
    // The client's code may expect as much stack as a main thread has.
    let builder = std::thread::Builder::new().name(name.into()).stack_size(8 << 20);
    let run = move || as_library(|| body(sched_setaffinity(Pid::from_raw(0), &set)));
    let runs_tasks = name == TASK_THREAD;
    let spawned = builder.spawn(move || if runs_tasks { run() } else { as_own_thread(run) });
    let _ = mask.and_then(|mask| mask.thread_set_mask());
    spawned.map(drop)
}

impl ProgressEngine {
    pub fn spawn_thread(&'static self) -> Result<()> {
        let core = self.policy.core;
        let cpus = core.as_ref().map_or(&self.policy.thread_cpus[..], std::slice::from_ref);
        let spawned = spawn_own("gasline-progress", cpus, move |placed| {
            if let (Err(error), Some(core)) = (placed, core) {
                self.platform.fatal(&format!(
                    "cannot pin the progress thread to processor {core} ({error}); choose one of {:?}",
                    self.policy.cpus
                ));
            }
            ask_for_short_slices();
            self.run_thread();
        });
        spawned.map_err(|error| {
            Error::Resource(format!(
                "cannot start the progress thread: {error}; raise `ulimit -u`, or use --progress off"
            ))
        })
    }

    /// Makes the calling thread the progress thread until the job ends. It returns at once if
    /// there is one already.
    pub fn run_thread(&self) {
        if !self.doorbell.set_has_thread(true) {
            as_own_thread(|| self.serve_until_stopped());
        }
    }

    fn serve_until_stopped(&self) {
        let thread = Thread::current();
        thread.is_progress_thread.set(true);
        let scope =
            if self.policy.mode == Progress::Handlers { Scope::All } else { Scope::Runtime };
        let ranks = self.transport.topology.host_ranks.len();
        let has_processor = 2 * ranks <= self.policy.cpus.len() || self.policy.core.is_some();
        let (mut last_work, mut nap, mut armed) = (self.platform.now(), FIRST_NAP, Reasons::NONE);
        let mut standby_since = None;
        let mut watcher = self.alarm.as_deref().map(Watcher::new);
        while !self.has_stopped() {
            self.check_launcher(thread);
            let client_polls = self.doorbell.take_polled();
            let (worked, now) = (self.look(thread, scope, client_polls), self.platform.now());
            if client_polls {
                armed = Reasons::NONE;
                self.doorbell.watch.remove(|_| true);
                let since = *standby_since.get_or_insert(now);
                if watcher.as_mut().is_some_and(|watcher| watcher.note_polls(now)) {
                    self.platform.sleep(&mut [], GLANCE);
                } else if !self.stand_by(thread, Duration::from_nanos(now - since)) {
                    standby_since = None;
                }
                continue;
            }
            standby_since = None;
            watcher.iter_mut().for_each(Watcher::note_absence);
            let needs_retry = self.needs_retry(scope);
            if worked {
                last_work = now;
                drop_back(thread);
                continue;
            } else if (has_processor || needs_retry) && now - last_work < SPIN {
                self.platform.yield_now();
                continue;
            }
            self.collectives.check_shm_barriers();
            let reasons = match scope {
                _ if self.parking.is_wanted.load(SeqCst) => EVERYTHING,
                Scope::Runtime => Reasons::of(Class::System).or(Reasons::TIMER),
                _ => Class::ALL.map(Reasons::of).into_iter().fold(Reasons::TIMER, Reasons::or),
            };
            if self.pshm.arm(reasons) {
                // A sender disarmed it and left no message, so it changed a flag for a client.
                if std::mem::replace(&mut armed, reasons) == reasons {
                    self.parking.wake_all();
                }
                nap = FIRST_NAP;
            } else if self.sleep(self.net.all(), if needs_retry { RETRY } else { nap })
                && !needs_retry
            {
                nap = (nap * 8).min(Duration::from_secs(3600));
            }
        }
        self.doorbell.watch.remove(|_| true);
        thread.is_progress_thread.set(false);
        self.doorbell.set_has_thread(false);
    }

    /// One pass. Returns whether there was anything to do.
    fn look(&self, thread: &Thread, scope: Scope, client_polls: bool) -> bool {
        // To take a channel from a client that is spinning on it would only hold it up.
        let is_served = client_polls && self.net.has_spinner(self.platform.now());
        let channels = if is_served { self.net.with_unsent() } else { self.net.all() };
        let worked =
            channels.0 != 0 && (self.poll_channels(thread, channels) | self.serve(thread, scope));
        if scope == Scope::Runtime {
            self.net.publish_orphans();
        }
        if self.parking.is_wanted.load(SeqCst) && self.transport.has_unclaimed_messages() {
            self.parking.wake_all();
        }
        worked
    }

    /// Whether work waits for a peer to make room or a thread to let go, which rings no doorbell.
    fn needs_retry(&self, scope: Scope) -> bool {
        self.net.with_unsent().0 != 0
            || self.transport.needs_retry()
            || self.collectives.has_runnable()
            || self.devices.is_busy()
            || self.pshm.has_records(Class::System)
            || (scope == Scope::All && self.transport.has_messages())
    }

    /// Each look costs the client microseconds, so they grow rarer as it keeps polling.
    /// Returns whether the nap ran its course.
    fn stand_by(&self, thread: &Thread, so_far: Duration) -> bool {
        let needs_timers = self.net.is_open && self.channels_to_spin_on(thread).0 != 0;
        let nap = (so_far / 8).clamp(RETRY, LONGEST_STANDBY / if needs_timers { 2 } else { 1 });
        self.pshm.arm(if nap > RETRY { Reasons::TIMER } else { Reasons::NONE });
        self.sleep(Channels(0), nap)
    }

    /// Returns when the progress thread has stopped, or after `limit`.
    pub fn stop_thread(&self, limit: Nanos) {
        let started = self.platform.now();
        self.stop.store(true, SeqCst);
        while self.doorbell.has_thread() && self.platform.now() - started < limit {
            self.pshm.ring(self.pshm.index());
            self.platform.sleep(&mut [], Duration::from_micros(100));
        }
    }
}

/// From Linux 6.12, a thread that wakes preempts one that computes only if its slice is shorter.
/// Older kernels ignore the request, and preempt anyway.
pub fn ask_for_short_slices() {
    // SAFETY: the structure is plain data, and both calls are given its size.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        let size = size_of::<libc::sched_attr>();
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) == 0
            && attributes.sched_policy == libc::SCHED_OTHER as u32
        {
            attributes.sched_runtime = 100_000;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}
