//! The progress thread, which does as [`Standby`] says.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use gasline_boot::Progress;
use gasline_boot::threads::as_own_thread;
use gasline_pshm::{Class, Reasons};

use super::ProgressEngine;
use super::poll::{Scope, drop_back};
use super::wait::EVERYTHING;
use crate::platform::Nanos;
use crate::policy::tuning::RETRY;
use crate::policy::{Look, Next, Standby};
use crate::thread::{Thread, spawn_own};
use crate::transport::net::Channels;
use crate::{Error, Result};

impl ProgressEngine {
    pub fn spawn_thread(&'static self) -> Result<()> {
        let core = self.arrangement.core;
        let cpus = core.as_ref().map_or(&self.arrangement.thread_cpus[..], std::slice::from_ref);
        let spawned = spawn_own("gasline-progress", cpus, move |placed| {
            if let (Err(error), Some(core)) = (placed, core) {
                self.platform.fatal(&format!(
                    "cannot pin the progress thread to processor {core} ({error}); choose one of {:?}",
                    self.arrangement.cpus
                ));
            }
            ask_for_short_slices();
            self.run_thread();
        });
        spawned.map_err(|error| {
            Error::resource(format!(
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
            if self.arrangement.mode == Progress::Handlers { Scope::All } else { Scope::Runtime };
        // The kernel would otherwise stretch the shortest naps to twice their length.
        let _ = nix::sys::prctl::set_timerslack(1000);
        let has_processor = self.host.has_spare_processors() || self.arrangement.core.is_some();
        let mut standby = Standby::new(self.alarm.as_deref(), has_processor, self.platform.now());
        let mut armed = Reasons::NONE;
        while !self.has_stopped() {
            self.check_launcher(thread);
            let look = self.look(thread, scope);
            match standby.next(look) {
                Next::Look => drop_back(thread),
                Next::Yield => self.platform.yield_now(),
                Next::StandBy(nap) => {
                    armed = Reasons::NONE;
                    if !self.stand_by(nap) {
                        standby.note_woken(self.platform.now());
                    }
                }
                Next::Sleep(nap) => {
                    self.collectives.check_shm_barriers();
                    let reasons = self.reasons_to_wake(scope);
                    if !self.pshm.arm(reasons) {
                        self.sleep(self.net.all(), Duration::from_nanos(nap));
                        continue;
                    }
                    standby.note_armed(look.now);
                    // A sender disarmed it and left no message, so it changed a flag for a client.
                    if std::mem::replace(&mut armed, reasons) == reasons {
                        self.parking.wake_all();
                    }
                }
            }
        }
        self.doorbell.watch.remove(|_| true);
        thread.is_progress_thread.set(false);
        self.doorbell.set_has_thread(false);
    }

    fn reasons_to_wake(&self, scope: Scope) -> Reasons {
        match scope {
            _ if self.parking.is_wanted.load(SeqCst) => EVERYTHING,
            Scope::Runtime => Reasons::of(Class::System).or(Reasons::TIMER),
            _ => Class::ALL.map(Reasons::of).into_iter().fold(Reasons::TIMER, Reasons::or),
        }
    }

    /// One pass.
    fn look(&self, thread: &Thread, scope: Scope) -> Look {
        let client_has_polled = self.doorbell.take_polled();
        let has_worked = self.poll_channels(thread, self.net.all()) | self.serve(thread, scope);
        if scope == Scope::Runtime {
            self.net.publish_orphans();
        }
        if self.parking.is_wanted.load(SeqCst) && self.transport.has_unclaimed_messages() {
            self.parking.wake_all();
        }
        let needs_retry = !client_has_polled && self.needs_retry(scope);
        let watches_gpu = self.devices.is_watching();
        Look { now: self.platform.now(), client_has_polled, has_worked, needs_retry, watches_gpu }
    }

    fn needs_retry(&self, scope: Scope) -> bool {
        self.net.with_unsent().0 != 0
            || self.transport.needs_retry()
            || self.collectives.has_runnable()
            || self.devices.is_busy()
            || self.pshm.has_records(Class::System)
            || (scope == Scope::All && self.transport.has_messages())
    }

    /// Returns whether the nap ran its course.
    fn stand_by(&self, nap: Nanos) -> bool {
        self.doorbell.watch.remove(|_| true);
        // After a short nap it would be back in time for whatever the client leaves.
        self.pshm.arm(if nap > RETRY.get() { Reasons::TIMER } else { Reasons::NONE });
        self.sleep(Channels(0), Duration::from_nanos(nap))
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
