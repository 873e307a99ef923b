//! This process as the layers' platform, and how it ends.
//!
//! One thread of a rank does the ending: the first to leave the job, to fail, or to hear that the
//! job is over. Any other that tries waits for it. That thread may come here again, because the
//! network fails while it waits for the other ranks.

use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use gasline_boot::{
    ExitTimeouts, Job, Order, Progress, flush_and_exit, flush_c_streams, limit_stdout_buffering,
};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use nix::unistd::{Pid, gettid};

use super::linger::Linger;
use super::{Runtime, exit_hooks};
use crate::platform::{Nanos, Platform};
use crate::{Error, Result, diagnostics, profile};

/// How much longer than the other ranks a thread waits for the one that is ending the process,
/// which may be waiting for it.
const WAIT_FOR_ENDING: Duration = Duration::from_secs(20);

/// For how long, and how often, a rank whose last messages are being lost renews the others' time.
const LONGEST_RENEWAL: Duration = Duration::from_secs(60);
const RENEWAL: Duration = Duration::from_millis(250);

static PROCESS: OnceLock<Process> = OnceLock::new();
/// What the layer above has to say if the job fails.
pub static AT_FAILURE: OnceLock<fn()> = OnceLock::new();
static ENDING: OnceLock<Ending> = OnceLock::new();

pub struct Process {
    pub job: &'static Job,
    pub linger: Linger,
    id: u32,
    timeouts: OnceLock<ExitTimeouts>,
    /// Whether `--stats` has yet to be printed.
    owes_stats: AtomicBool,
    alarm: TimerFd,
}

/// How a rank leaves the job.
#[derive(Clone, Copy)]
pub enum Exit<'a> {
    /// The other ranks have `timeout` to end by themselves.
    Orderly {
        status: i32,
        timeout: Duration,
    },
    Fault {
        reason: &'a str,
    },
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

impl Process {
    pub fn set(job: &'static Job, stats: bool) -> Result<&'static Self> {
        let alarm = TimerFd::new(
            ClockId::CLOCK_MONOTONIC,
            TimerFlags::TFD_CLOEXEC | TimerFlags::TFD_NONBLOCK,
        )
        .map_err(|error| {
            Error::resource(format!("cannot make a timer: {error}; raise `ulimit -n`"))
        })?;
        // This refuses a bad setting at the start. The defaults depend on the conduit.
        ExitTimeouts::from_env("", job.size())?;
        Ok(PROCESS.get_or_init(|| Self {
            job,
            linger: Linger::default(),
            id: std::process::id(),
            timeouts: OnceLock::new(),
            owes_stats: stats.into(),
            alarm,
        }))
    }

    pub fn get() -> &'static Self {
        PROCESS.get().expect("it is set before the runtime starts")
    }

    /// False in a child that a rank forked.
    pub fn is_this_one(&self) -> bool {
        self.id == std::process::id()
    }

    pub fn watch_for_exit(&self, runtime: &Runtime) {
        // With no thread, a rank that is computing cannot be told to flush.
        limit_stdout_buffering(runtime.progress_mode() != Progress::Off || runtime.size() == 1);
        if let Ok(timeouts) = ExitTimeouts::from_env(runtime.conduit(), runtime.size()) {
            self.timeouts.get_or_init(|| timeouts);
        }
        exit_hooks::install();
    }

    pub fn timeouts(&self) -> ExitTimeouts {
        self.timeouts.get().copied().unwrap_or_default()
    }

    pub fn explicit_exit(&self, status: i32) -> Exit<'static> {
        Exit::Orderly { status, timeout: self.timeouts().explicit }
    }

    /// Whether some thread is taking this rank out of the job.
    pub fn is_leaving(&self) -> bool {
        ENDING.get().is_some()
    }

    /// Tells the job that this rank is ending, and returns the status to exit with.
    pub fn leave(&self, runtime: &Runtime, exit: Exit<'_>) -> i32 {
        let (status, reason) = match exit {
            Exit::Orderly { status, .. } => (status, None),
            Exit::Fault { reason } => (1, Some(reason)),
        };
        let fail_alone = |who: &str| {
            if let Some(reason) = reason {
                let _ = writeln!(std::io::stderr(), "gasline: {who} {}: {reason}", runtime.rank);
            }
            status
        };
        if !self.is_this_one() {
            return fail_alone("a child of rank");
        }
        let (ending, is_new) = claim(status, reason);
        if ending.thread != gettid() {
            std::thread::sleep(self.timeouts().explicit + WAIT_FOR_ENDING);
            return ending.status;
        }
        match ending.settled.get() {
            // A late destructor has failed.
            Some(0) => return fail_alone("rank"),
            Some(settled) => return *settled,
            None => {}
        }
        // The launcher may have to kill this process while it waits.
        flush_c_streams();
        profile::finish();
        if self.job.may_kill() && is_new {
            self.print_stats_and_flush_trace(runtime);
        }
        let mut renewal = None;
        if let (Exit::Orderly { timeout, .. }, true) = (exit, is_new) {
            self.job.begin_exit(status, timeout);
            renewal = (status == 0).then(|| Renewal::new(timeout));
        }
        let mut progress = || {
            runtime.progress.poll_while_ending();
            renewal.take_if(|renewal| !renewal.tend(self.job, runtime));
        };
        let progress: &mut dyn FnMut() = if is_new { &mut progress } else { &mut || {} };
        let settled = self.job.exit(ending.status, ending.reason.as_deref(), progress);
        explain(settled);
        self.print_stats_and_flush_trace(runtime);
        *ending.settled.get_or_init(|| settled)
    }

    pub fn print_stats_and_flush_trace(&self, runtime: &Runtime) {
        if self.owes_stats.swap(false, SeqCst) {
            let _ = std::io::stderr().write_all(runtime.progress.stats().as_bytes());
        }
        diagnostics::flush();
        profile::finish();
    }
}

/// A rank cannot end by itself while it waits for a message that the network has lost, such as the
/// last of a barrier. So its time counts only from when the exiting rank's messages have arrived.
struct Renewal {
    timeout: Duration,
    due: Instant,
    until: Instant,
}

impl Renewal {
    fn new(timeout: Duration) -> Self {
        let now = Instant::now();
        Self { timeout, due: now + RENEWAL, until: now + LONGEST_RENEWAL }
    }

    /// Returns whether it is still needed.
    fn tend(&mut self, job: &Job, runtime: &Runtime) -> bool {
        let now = Instant::now();
        if now < self.due {
            return true;
        }
        self.due = now + RENEWAL;
        let net = &runtime.transport.net;
        // Without loss, a peer that does not acknowledge is only computing.
        let is_loss = |(name, count): &(_, u64)| *name == "retransmits" && *count > 0;
        let is_needed = now < self.until && !net.is_delivered();
        if is_needed && net.counters().iter().any(is_loss) {
            job.begin_exit(0, self.timeout + RENEWAL);
        }
        is_needed
    }
}

fn explain(status: i32) {
    AT_FAILURE.get().filter(|_| status != 0).inspect(|explain| explain());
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
                Order::Report => {
                    let mut lines = runtime().progress.waiting_for();
                    lines.extend(self.linger.waiting_for());
                    self.job.report(lines, profile::calls_under_way);
                }
                Order::Watch => Self::get().linger.start_watcher(runtime()),
                Order::End(status) if claim(status, None).1 => {
                    explain(status);
                    self.print_stats_and_flush_trace(runtime());
                    flush_and_exit(status)
                }
                Order::End(_) => return,
            }
        }
    }

    fn fatal(&self, reason: &str) -> ! {
        flush_and_exit(self.leave(runtime(), Exit::Fault { reason }))
    }
}
