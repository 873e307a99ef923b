//! A rank's side of start-up and ending.

mod detect;
mod foreign;
mod mpi;
mod native;
mod pmi;
mod pmi_library;
mod pmix;
mod store;

use std::os::fd::{BorrowedFd, RawFd};
use std::path::Path;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use gasline_report::profile::Snapshot;

#[cfg(any(test, fuzzing))]
pub use self::{foreign::fuzz::router_messages, pmi::fuzz::pmi_replies};
use crate::ending::{Decision, Stance};
use crate::limits::allowed_cpus;
use crate::message::Answer;
use crate::message::{Identity, MAX_CONTRIBUTION};
use crate::profile::{self, Collector, Figures};
use crate::stdio::say;
use crate::trace::TraceFile;
use crate::{Result, Settings, error};

/// The status of a rank whose launcher has gone.
const ORPHANED: i32 = 1;

/// What the launcher wants of a rank.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Order {
    /// The job is over, or the launcher is gone: call [`flush_and_exit`](crate::flush_and_exit).
    End(i32),
    /// Say what this rank is waiting for, with [`Job::report`].
    Report,
    /// A rank has ended with 0 and waits: give a [`Stance`] whenever this rank is idle.
    Watch,
}

/// What has come of the ending's rounds, until the rank takes it.
#[derive(Default)]
struct Rounds {
    owes_watch: bool,
    decision: Option<Decision>,
}

impl Rounds {
    fn note(&mut self, decision: Decision) {
        // The ranks that obey an `Over` bring an `Exit` to those that are slower.
        if !self.is_last() {
            self.decision = Some(decision);
        }
    }

    fn is_last(&self) -> bool {
        matches!(self.decision, Some(Decision::Over | Decision::Exit))
    }

    fn take(&mut self) -> Option<Decision> {
        if self.is_last() { self.decision.clone() } else { self.decision.take() }
    }
}

/// One way of starting ranks. The defaults suit a launcher that only starts processes.
trait Launcher: Send + Sync {
    fn allgather(&self, mine: &[u8]) -> Result<Vec<Vec<u8>>>;
    fn exit(
        &self,
        me: &Identity,
        status: i32,
        reason: Option<&str>,
        progress: &mut dyn FnMut(),
    ) -> i32;
    fn finish(&self, progress: &mut dyn FnMut()) -> Result<()>;
    fn begin_exit(&self, _status: i32, _timeout: Duration) {}
    fn ask_for_watch(&self) {}
    fn stand(&self, _stance: Stance) {}
    fn decision(&self) -> Option<Decision> {
        Some(Decision::Over)
    }
    fn sign_off(&self) {}
    fn control_fd(&self) -> Option<BorrowedFd<'_>> {
        None
    }
    fn poll_control(&self) -> Option<Order> {
        None
    }
    fn report(&self, _answer: Answer) {}
    fn warn(&self, text: &str) {
        say(&format!("warning: {text}"));
    }
    fn trace(&self, _events: &[u8]) {}
    fn profile(&self, figures: Figures) {
        profile::with_own(|collector| collector.add(figures));
    }
    /// Whether it writes the timeline and the profile itself.
    fn writes_files(&self) -> bool {
        false
    }
    fn may_kill(&self) -> bool {
        false
    }
}

/// This process's membership of a job.
pub struct Job {
    identity: Identity,
    launcher: Box<dyn Launcher>,
    trace: Mutex<Option<TraceFile>>,
}

impl Job {
    fn new(identity: Identity, launcher: impl Launcher + 'static) -> Self {
        Self { identity, launcher: Box::new(launcher), trace: Mutex::default() }
    }

    /// Joins the job that this process was started for; with no launcher, a job of one rank.
    ///
    /// Under `gasline run` it installs no signal handler and starts no thread. Under another
    /// launcher it starts one, and catches SIGUSR1 if the program does not. It
    /// sets `GASLINE_JOINED`, so that a program which this rank starts does not take itself for
    /// this rank.
    pub fn join() -> Result<Self> {
        crate::stdio::fill_standard_descriptors();
        let job = match detect::join()? {
            Some(job) => job,
            None => Self::new(local_identity(0, 1)?, Alone),
        };
        if job.rank() == 0 {
            Settings::warnings().iter().for_each(|warning| job.warn(warning));
        }
        Ok(job)
    }

    /// This process's number in the job.
    pub fn rank(&self) -> u32 {
        self.identity.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> u32 {
        self.identity.size
    }

    /// This host's name, as the user gave it to the launcher.
    pub fn host_name(&self) -> &str {
        &self.identity.host
    }

    /// Random bytes known to the ranks of this job alone.
    pub fn secret(&self) -> [u8; 16] {
        self.identity.secret
    }

    /// The CPUs that the job may use on this host, whichever of them this rank is bound to.
    pub fn cpus(&self) -> Vec<usize> {
        self.identity.cpus.iter().map(|&cpu| cpu as usize).collect()
    }

    /// Gives every rank's bytes, at most 1 MiB each, to every rank. Blocks, so it is for start-up
    /// only. If the job ends meanwhile, so does this process.
    pub fn allgather(&self, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        if mine.len() > MAX_CONTRIBUTION {
            let length = mine.len();
            return Err(error!("{length} bytes exceed start-up's limit of {MAX_CONTRIBUTION}"));
        }
        self.launcher.allgather(mine)
    }

    /// A descriptor that is readable when [`poll_control`](Self::poll_control) has work.
    pub fn control_fd(&self) -> Option<BorrowedFd<'_>> {
        self.launcher.control_fd()
    }

    /// The launcher's next order, if there is one. Never blocks.
    pub fn poll_control(&self) -> Option<Order> {
        self.launcher.poll_control()
    }

    /// Answers [`Order::Report`]. The launcher merges lines that are equal across ranks. Those of
    /// `slow` are left out if they take too long.
    pub fn report(&self, lines: Vec<String>, slow: impl FnOnce() -> Vec<String>) {
        self.launcher.report(Answer { lines, has_more: true });
        self.launcher.report(Answer { lines: slow(), has_more: false });
    }

    /// Prints a warning. `gasline run` prints it once, however many ranks give it.
    pub fn warn(&self, text: &str) {
        self.launcher.warn(text);
    }

    /// Prepares for [`trace`](Self::trace). `gasline run` writes the whole job's timeline itself;
    /// under another launcher each of several ranks writes its own, with its number after `path`.
    pub fn start_trace(&self, path: &Path) -> Result<()> {
        if !self.launcher.writes_files() {
            let own = if self.size() > 1 {
                path.with_added_extension(self.rank().to_string())
            } else {
                path.into()
            };
            *self.own_trace() = Some(TraceFile::create(&own)?);
        }
        Ok(())
    }

    /// Adds events to the timeline: JSON objects, each followed by a comma.
    pub fn trace(&self, events: &[u8]) {
        self.launcher.trace(events);
        let mut file = self.own_trace();
        if let Some(Err(cause)) = file.as_mut().map(|file| file.add(events)) {
            *file = None;
            self.warn(&cause.to_string());
        }
    }

    /// Prepares for [`profile`](Self::profile).
    pub fn start_profile(&self, path: &Path) -> Result<()> {
        if !self.launcher.writes_files() && self.rank() == 0 {
            *lock(&profile::OWN) = Some(Collector::create(path, self.size())?);
        }
        Ok(())
    }

    /// Replaces this rank's figures in the job's profile.
    pub fn profile(&self, snapshot: &Snapshot) {
        self.launcher.profile(Figures::new(self.rank(), snapshot));
    }

    fn own_trace(&self) -> MutexGuard<'_, Option<TraceFile>> {
        lock(&self.trace)
    }

    /// Whether the launcher may kill this rank as soon as another has exited.
    pub fn may_kill(&self) -> bool {
        self.launcher.may_kill()
    }

    /// Brings [`Order::Watch`] to every rank, this one included.
    pub fn ask_for_watch(&self) {
        self.launcher.ask_for_watch();
    }

    /// Enters the next round of the ending. The last must have given its decision.
    pub fn stand(&self, stance: Stance) {
        self.launcher.stand(stance);
    }

    /// What has come of that round, if it is over. A decision that ends the rounds is given for
    /// ever after. Never blocks.
    pub fn decision(&self) -> Option<Decision> {
        self.launcher.decision()
    }

    /// Says that this rank will [`exit`](Self::exit), and that the job is to end with it. No rank
    /// is ended within `timeout`, unless there is a fault.
    pub fn begin_exit(&self, status: i32, timeout: Duration) {
        self.launcher.begin_exit(status, timeout);
    }

    /// For a process that has left the job and is about to go. MPI may need the launcher until then.
    pub fn sign_off(&self) {
        self.launcher.sign_off();
    }

    /// Ends the job, and returns the status with which this process should exit.
    ///
    /// `reason` is that of a fault. It is printed with the rank and host, once however many ranks
    /// fail together. The call waits for the other ranks to end, calling `progress` meanwhile.
    pub fn exit(&self, status: i32, reason: Option<&str>, progress: &mut dyn FnMut()) -> i32 {
        self.launcher.exit(&self.identity, status, reason, progress)
    }

    /// Collective: leaves the job, calling `progress` until every rank has. Afterwards this
    /// process may carry on, and its exit does not end the others.
    pub fn finish(&self, progress: &mut dyn FnMut()) -> Result<()> {
        self.launcher.finish(progress)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What a rank knows before it hears from any other.
fn local_identity(rank: u32, size: u32) -> Result<Identity> {
    let cpus = allowed_cpus().into_iter().map(|cpu| cpu as u32).collect();
    Ok(Identity { rank, size, host: crate::local_host_name(), secret: crate::new_secret()?, cpus })
}

/// The inode of `fd`, if it is an open socket.
pub(crate) fn socket_inode(fd: RawFd) -> Option<u64> {
    let mut status = std::mem::MaybeUninit::uninit();
    // SAFETY: `fstat` accepts any number, and fills `status` when it succeeds.
    let status =
        unsafe { (libc::fstat(fd, status.as_mut_ptr()) == 0).then(|| status.assume_init()) };
    status.filter(|s| s.st_mode & libc::S_IFMT == libc::S_IFSOCK).map(|s| s.st_ino)
}

/// How long a rank that has been waiting since `started` sleeps between calls for progress.
fn backoff(started: Instant) -> Duration {
    (started.elapsed() / 16).clamp(Duration::from_micros(100), Duration::from_millis(50))
}

/// A program started bare.
struct Alone;

impl Launcher for Alone {
    fn allgather(&self, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        Ok(vec![mine.to_vec()])
    }

    fn exit(&self, me: &Identity, status: i32, reason: Option<&str>, _: &mut dyn FnMut()) -> i32 {
        if let Some(reason) = reason {
            say(&format!("rank 0 on {}: {reason}", me.host));
        }
        status
    }

    fn finish(&self, _: &mut dyn FnMut()) -> Result<()> {
        Ok(())
    }
}
