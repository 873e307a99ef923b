//! This process as the layers' platform, and how it ends.
//!
//! One thread of a rank does the ending: the first to exit, to fail, or to hear that the job is
//! over. Any other that tries waits for it. That thread may come here again, from an exit handler
//! or because the network fails while it waits for the other ranks.

use std::ffi::{c_int, c_void};
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use gasline_boot::{Job, Order, Progress, flush_and_exit, flush_c_streams, limit_stdout_buffering};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use nix::unistd::{Pid, gettid};

use super::Runtime;
use crate::control::Exit;
use crate::platform::{Nanos, Platform};
use crate::{Error, Result, diagnostics};

/// Under a launcher that would only kill them, how long ranks have to end by themselves.
const GRACE: Duration = Duration::from_millis(400);

/// How long a thread waits for the one that is ending the process, which may be waiting for it.
const WAIT_FOR_ENDING: Duration = Duration::from_secs(20);

static PROCESS: OnceLock<Process> = OnceLock::new();
static ENDING: OnceLock<Ending> = OnceLock::new();

pub struct Process {
    pub job: &'static Job,
    id: u32,
    /// Whether `--stats` has yet to be printed.
    owes_stats: AtomicBool,
    alarm: TimerFd,
}

struct Ending {
    thread: Pid,
    status: i32,
    reason: Option<String>,
    /// The status to exit with, once the launcher has settled it.
    settled: OnceLock<i32>,
}

/// Makes this thread the one that ends the rank, if none is. Returns the ending that stands, and
/// whether it is new.
fn claim(status: i32, reason: Option<&str>) -> (&'static Ending, bool) {
    let mut is_new = false;
    let ending = ENDING.get_or_init(|| {
        is_new = true;
        Ending {
            thread: gettid(),
            status,
            reason: reason.map(String::from),
            settled: OnceLock::new(),
        }
    });
    (ending, is_new)
}

unsafe extern "C" {
    fn on_exit(hook: extern "C" fn(c_int, *mut c_void), data: *mut c_void) -> c_int;
}

fn add_exit_hook() {
    // SAFETY: the hook lasts as long as the process and ignores its data.
    unsafe { on_exit(process_exits, std::ptr::null_mut()) };
}

/// Runs when the program returns from `main` or calls `exit`.
extern "C" fn process_exits(status: c_int, _: *mut c_void) {
    let Some(runtime) = Runtime::current().filter(|_| Process::get().is_this_one()) else {
        return;
    };
    if ENDING
        .get()
        .is_some_and(|ending| ending.thread == gettid() && ending.settled.get().is_some())
    {
        return;
    }
    // Each hook runs once, and a second thread that calls `exit` must not get past this one.
    add_exit_hook();
    let settled = Process::get().leave(runtime, status, None, true);
    if settled != status {
        flush_and_exit(settled);
    }
    // The destructors of network libraries are about to run.
    runtime.progress.stop_thread(100_000_000);
    runtime.transport.net.try_close();
}

impl Process {
    pub fn set(job: &'static Job, stats: bool) -> Result<&'static Self> {
        let alarm = TimerFd::new(
            ClockId::CLOCK_MONOTONIC,
            TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK,
        )
        .map_err(|error| {
            Error::Resource(format!("cannot make a timer: {error}; raise `ulimit -n`"))
        })?;
        let (id, owes_stats) = (std::process::id(), stats.into());
        Ok(PROCESS.get_or_init(|| Self { job, id, owes_stats, alarm }))
    }

    pub fn get() -> &'static Self {
        PROCESS.get().expect("it is set before the runtime starts")
    }

    /// False in a child that a rank forked.
    fn is_this_one(&self) -> bool {
        self.id == std::process::id()
    }

    pub fn watch_for_exit(&self, runtime: &Runtime) {
        // With no thread, a rank that is computing cannot be told to flush.
        limit_stdout_buffering(runtime.progress_mode() != Progress::Off || runtime.size() == 1);
        add_exit_hook();
    }

    /// Tells the job that this rank is ending, and returns the status to exit with.
    pub fn leave(
        &self,
        runtime: &Runtime,
        status: i32,
        reason: Option<&str>,
        mut others_unaware: bool,
    ) -> i32 {
        if !self.is_this_one() {
            // A child that a rank has forked ends alone.
            if let Some(reason) = reason {
                let _ = writeln!(
                    std::io::stderr(),
                    "gasline: a child of rank {}: {reason}",
                    runtime.rank
                );
            }
            return status;
        }
        let (ending, is_new) = claim(status, reason);
        if ending.thread != gettid() {
            std::thread::sleep(WAIT_FOR_ENDING);
            return ending.status;
        }
        if let Some(&settled) = ending.settled.get() {
            return settled;
        }
        // The launcher may have to kill this process while it waits.
        flush_c_streams();
        if !self.job.ends_ranks() && is_new {
            self.print_stats_and_flush_trace(runtime);
        }
        others_unaware &= !self.job.ends_ranks();
        let started = Instant::now();
        let mut progress = || {
            if others_unaware && started.elapsed() > GRACE {
                others_unaware = false;
                // A rank that this misses is killed by its launcher a little later.
                let others = (0..runtime.size()).filter(|rank| *rank != runtime.rank);
                others.for_each(|rank| runtime.control.send(rank, Exit(ending.status), &[]));
            }
            runtime.progress.poll_while_ending();
        };
        let progress: &mut dyn FnMut() = if is_new { &mut progress } else { &mut || {} };
        let settled = self.job.exit(ending.status, ending.reason.as_deref(), progress);
        self.print_stats_and_flush_trace(runtime);
        *ending.settled.get_or_init(|| settled)
    }

    pub fn print_stats_and_flush_trace(&self, runtime: &Runtime) {
        if self.owes_stats.swap(false, SeqCst) {
            let _ = std::io::stderr().write_all(runtime.progress.stats().as_bytes());
        }
        diagnostics::flush();
    }
}

fn runtime() -> &'static Runtime {
    Runtime::current().expect("the layers are idle until the runtime has started")
}

impl Platform for Process {
    fn set_alarm(&self, after: Nanos) {
        // It refuses only a time that is not one.
        let after = Expiration::OneShot(Duration::from_nanos(after).into());
        let _ = self.alarm.set(after, TimerSetTimeFlags::empty());
    }

    fn hear_alarm(&self) {
        let _ = self.alarm.wait();
    }

    fn alarm(&self) -> Option<BorrowedFd<'_>> {
        Some(self.alarm.as_fd())
    }

    fn launcher(&self) -> Option<BorrowedFd<'_>> {
        self.job.control_fd()
    }

    fn obey_launcher(&self) {
        while let Some(order) = self.job.poll_control() {
            match order {
                Order::Report => self.job.report(&runtime().progress.waiting_for()),
                Order::End(status) if claim(status, None).1 => {
                    self.print_stats_and_flush_trace(runtime());
                    flush_and_exit(status)
                }
                Order::End(_) => return,
            }
        }
    }

    fn follow_exit(&self, status: i32) {
        if ENDING.get().is_none() {
            flush_and_exit(self.leave(runtime(), status, None, false));
        }
    }

    fn fatal(&self, reason: &str) -> ! {
        flush_and_exit(self.leave(runtime(), 1, Some(reason), true))
    }
}
