//! The progress thread.
//!
//! | State | Doorbell | What it does |
//! |---|---|---|
//! | standby | off | the client is polling: it only looks in, every 1 to 16 ms |
//! | active | off | serves messages, and spins a little after the last if it has a processor |
//! | asleep | armed | waits to be rung, rescanning after naps that grow without limit |
//!
//! Without standby, every sender would pay for a waking that only steals the client's processor.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::{Duration, Instant};

use gasline_boot::Progress;
use gasline_pshm::{Class, Reasons};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::unistd::Pid;

use super::poll::Scope;
use super::sleep::EVERYTHING;
use crate::runtime::Runtime;
use crate::thread::Thread;
use crate::{Error, Result};

/// The longest that a packed message or a full ring goes untended.
const TICK: Duration = Duration::from_millis(1);
const LONGEST_STANDBY: Duration = Duration::from_millis(16);
/// A client that was spinning this many nanoseconds ago is taken to be spinning still.
const SPINNING: u64 = 300_000;
const FIRST_NAP: Duration = Duration::from_millis(4);
const SPIN: Duration = Duration::from_micros(100);

impl Runtime {
    pub(crate) fn spawn_progress_thread(&'static self) -> Result<()> {
        let mut cpus = CpuSet::new();
        let core = self.settings.progress_core;
        for cpu in core.as_ref().map_or(&self.progress.cpus[..], std::slice::from_ref) {
            // A number that is too large leaves the set empty, which is reported below.
            let _ = cpus.set(*cpu);
        }
        // Signals meant for the program must go to its own threads. A fault goes where it happens.
        let mut blocked = SigSet::all();
        let faults =
            [Signal::SIGSEGV, Signal::SIGBUS, Signal::SIGFPE, Signal::SIGILL, Signal::SIGABRT];
        faults.into_iter().for_each(|signal| blocked.remove(signal));
        let mask = blocked.thread_swap_mask(SigmaskHow::SIG_BLOCK);
        // Client handlers may expect as much stack as a main thread has.
        let builder =
            std::thread::Builder::new().name("gasline-progress".into()).stack_size(8 << 20);
        let spawned = builder.spawn(move || {
            if let (Err(error), Some(core)) = (sched_setaffinity(Pid::from_raw(0), &cpus), core) {
                self.fatal(&format!(
                    "cannot pin the progress thread to processor {core} ({error}); choose one of {:?}",
                    self.progress.cpus
                ));
            }
            ask_for_short_slices();
            self.run_progress_thread();
        });
        let _ = mask.and_then(|mask| mask.thread_set_mask());
        spawned.map(drop).map_err(|error| {
            Error::Resource(format!(
                "cannot start the progress thread: {error}; raise `ulimit -u`, or use --progress off"
            ))
        })
    }

    /// Makes the calling thread the progress thread until the job ends. It returns at once if
    /// there is one already.
    pub fn run_progress_thread(&'static self) {
        let shared = &self.progress;
        if shared.has_thread.swap(true, SeqCst) {
            return;
        }
        let thread = Thread::current();
        thread.is_progress_thread.set(true);
        let scope = if shared.mode == Progress::Handlers { Scope::All } else { Scope::Runtime };
        let has_processor = shared.roomy || self.settings.progress_core.is_some();
        let (mut last_work, mut nap, mut armed) = (Instant::now(), FIRST_NAP, Reasons::NONE);
        let mut standby_since = None;
        while !shared.stop.load(SeqCst) {
            self.mind_launcher(thread);
            let client_polls = shared.polled.swap(false, Relaxed);
            // To take the network from a client that is spinning on it would only hold it up.
            let last_spin = shared.last_spin.load(Relaxed);
            let is_served =
                client_polls && shared.now() - last_spin < SPINNING && !self.net.has_unsent();
            let arrived = !is_served && self.poll_network(thread);
            let worked = (!is_served && self.serve(thread, scope)) | arrived;
            let wake_wanted = shared.wake_wanted.load(SeqCst);
            if arrived || (wake_wanted && self.has_takeable_messages()) {
                shared.wake_waiters();
            }
            if client_polls {
                armed = Reasons::NONE;
                let since = *standby_since.get_or_insert_with(Instant::now);
                if !self.stand_by(since.elapsed()) {
                    standby_since = None;
                }
                continue;
            }
            standby_since = None;
            // These end when a neighbour makes room or another thread lets go, which rings no bell.
            let is_stalled = self.net.has_unsent()
                || self.collectives.is_stalled()
                || self.devices.is_busy()
                || !self.backlog.is_empty()
                || self.pshm.has_records(Class::System)
                || (scope == Scope::All && self.has_client_messages());
            if worked {
                last_work = Instant::now();
                continue;
            } else if (has_processor || is_stalled) && last_work.elapsed() < SPIN {
                std::thread::yield_now();
                continue;
            }
            self.check_meetings();
            let reasons = match scope {
                _ if shared.wake_wanted.load(SeqCst) => EVERYTHING,
                Scope::Runtime => Reasons::of(Class::System).or(Reasons::TIMER),
                _ => Class::ALL.map(Reasons::of).into_iter().fold(Reasons::TIMER, Reasons::or),
            };
            if self.pshm.arm(reasons) {
                // Disarmed by a sender with nothing to show for it: that was a signal.
                if std::mem::replace(&mut armed, reasons) == reasons {
                    shared.wake_waiters();
                }
                nap = FIRST_NAP;
            } else if self.sleep(true, if is_stalled { TICK } else { nap }) && !is_stalled {
                nap = (nap * 8).min(Duration::from_secs(3600));
            }
        }
        thread.is_progress_thread.set(false);
        shared.has_thread.store(false, SeqCst);
    }

    /// Each look costs the client microseconds, so they grow rarer as it keeps polling.
    /// Returns whether the nap ran its course.
    fn stand_by(&'static self, so_far: Duration) -> bool {
        let needs_timers = self.net.is_open && !self.net.is_quiet.load(Relaxed);
        let nap = (so_far / 8).clamp(TICK, LONGEST_STANDBY / if needs_timers { 2 } else { 1 });
        self.pshm.arm(if nap > TICK { Reasons::TIMER } else { Reasons::NONE });
        self.sleep(false, nap)
    }

    /// Returns when the progress thread has stopped, or after `limit`.
    pub(crate) fn stop_progress_thread(&self, limit: Duration) {
        let started = Instant::now();
        self.progress.stop.store(true, SeqCst);
        while self.progress.has_thread() && started.elapsed() < limit {
            self.pshm.ring(self.pshm.index());
            std::thread::sleep(Duration::from_micros(100));
        }
    }

    /// Wakes the progress thread if it is asleep, because there is something for it to time.
    #[inline]
    pub(crate) fn rouse_progress_thread(&self) {
        if self.progress.has_thread() {
            self.pshm.wake(self.pshm.index(), Reasons::TIMER);
        }
    }

    /// The same for a timer of the conduit's, which may wait for the next look of a standby.
    #[inline]
    pub(crate) fn rouse_sleeping_progress_thread(&self) {
        if self.progress.has_thread() {
            self.pshm.wake(self.pshm.index(), Reasons::of(Class::System));
        }
    }

    /// Ends standby, for a client that will not poll. Returns whether there is a progress thread.
    pub(crate) fn hand_over_progress(&self) -> bool {
        if self.progress.has_thread() {
            self.progress.polled.store(false, Relaxed);
            self.pshm.ring(self.pshm.index());
        }
        self.progress.has_thread()
    }
}

/// From Linux 6.12, a thread that wakes preempts one that computes only if its slice is shorter.
/// Older kernels ignore the request, and preempt anyway.
fn ask_for_short_slices() {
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
