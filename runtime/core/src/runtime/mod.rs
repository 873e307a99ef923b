//! The public face of the layers: it checks a call's context, and passes the call on.

mod am;
mod collectives;
mod devices;
mod exit_hooks;
mod introduction;
mod library_destructors;
mod linger;
mod rma;
mod segments;
mod start;
mod termination;

use std::pin::Pin;
use std::sync::OnceLock;
use std::task::{Context, Poll};

use gasline_boot::{Progress, flush_and_exit};

pub use self::introduction::Interface;
pub use self::start::init_through;
pub(crate) use self::start::{Parts, assemble};
pub(crate) use self::termination::AT_FAILURE;
use self::termination::{Exit, Process};
use crate::am::ActiveMessages;
use crate::collective::{Collectives, Team};
use crate::event::Event;
use crate::platform::Nanos;
use crate::policy::{Wait, WaitMode};
use crate::progress::ProgressEngine;
use crate::rma::Rma;
use crate::segment::Segments;
use crate::thread::Thread;
use crate::transport::Transport;
use crate::{Rank, Result, diagnostics, profile};

static RUNTIME: OnceLock<Runtime> = OnceLock::new();

/// How the layer above leaves the job, if an `exit(0)` is to do that for it.
struct Finisher {
    can_finish: fn() -> bool,
    finish: Box<dyn Fn() + Send + Sync>,
}

static FINISHER: OnceLock<Finisher> = OnceLock::new();

/// A program's own defaults. The user's flags and variables override them.
///
/// ```
/// # use gasline_core::raw::*;
/// # use gasline_core::Progress;
/// let mut config = Config::default();
/// config.progress = Progress::Off;
/// let runtime = Runtime::init(&config)?;
/// println!("the progress thread's mode is {:?}", runtime.progress_mode());
/// # runtime.finish()?;
/// # Ok::<(), gasline_core::Error>(())
/// ```
///
/// # Errors
///
/// [`Runtime::init`] fails if the conduit is unknown or unusable, or if the process has joined a job
/// already.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Config {
    /// What the progress thread does.
    pub progress: Progress,
    /// The conduit to use, if not the best usable one.
    pub conduit: Option<String>,
    /// Start no progress thread: the program will call [`Runtime::run_progress_thread`].
    pub defer_progress_thread: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self { progress: Progress::Handlers, conduit: None, defer_progress_thread: false }
    }
}

/// This process's part in the job.
///
/// ```
/// # use gasline_core::raw::*;
/// let runtime = Runtime::init(&Config::default())?;
/// runtime.attach(4096)?;
/// let next = (runtime.rank() + 1) % runtime.size();
/// let address = runtime.attached_segments()[next as usize].base;
/// let mut copy = [0; 5];
/// // SAFETY: both buffers have five bytes, and no other rank uses that range.
/// unsafe {
///     runtime.put_blocking(next.into(), address, b"hello".as_ptr(), 5)?;
///     runtime.get_blocking(copy.as_mut_ptr(), next.into(), address, 5)?;
/// }
/// assert_eq!(&copy, b"hello");
/// runtime.finish()?;
/// # Ok::<(), gasline_core::Error>(())
/// ```
///
/// # Errors
///
/// A call that fails has done nothing. Any that communicates or waits gives
/// [`InHandler`](crate::Error::InHandler) in a handler, and
/// [`WhilePrepared`](crate::Error::WhilePrepared) while its thread holds a prepared message. A bad
/// target gives [`RankOutOfRange`](crate::Error::RankOutOfRange),
/// [`NoSegment`](crate::Error::NoSegment) or [`OutsideSegment`](crate::Error::OutsideSegment); a want
/// of memory or of a network gives [`Resource`](crate::Error::Resource); and other misuse gives
/// [`Invalid`](crate::Error::Invalid). A lost peer or a mismatch of collectives ends the job.
pub struct Runtime {
    rank: Rank,
    world: Team,
    pub(crate) transport: &'static Transport,
    pub(crate) am: &'static ActiveMessages,
    pub(crate) rma: Rma,
    pub(crate) collectives: &'static Collectives,
    pub(crate) segments: Segments,
    pub(crate) progress: &'static ProgressEngine,
}

impl std::fmt::Debug for Runtime {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Runtime").field("rank", &self.rank).finish_non_exhaustive()
    }
}

impl Runtime {
    /// Collective: joins the job. A process does so once. In a job of several ranks, a failure
    /// after the launcher has been found ends the job with the error.
    pub fn init(config: &Config) -> Result<&'static Self> {
        start::init(config)
    }

    /// The runtime, once it has started.
    #[inline]
    pub fn current() -> Option<&'static Self> {
        RUNTIME.get()
    }

    /// This process's rank.
    #[inline]
    pub fn rank(&self) -> Rank {
        self.rank
    }

    /// The number of ranks.
    #[inline]
    pub fn size(&self) -> Rank {
        self.transport.topology.size()
    }

    /// The team of all ranks.
    #[inline]
    pub fn world(&self) -> &Team {
        &self.world
    }

    /// The name of the job's conduit.
    pub fn conduit(&self) -> &'static str {
        self.transport.net.name
    }

    /// What the progress thread does.
    pub fn progress_mode(&self) -> Progress {
        self.progress.arrangement.mode
    }

    /// The ranks that share memory with this one, itself included, in order.
    pub fn neighbours(&self) -> &[Rank] {
        &self.transport.topology.neighbours
    }

    /// The ranks on this host, in order.
    pub fn host_ranks(&self) -> &[Rank] {
        &self.transport.topology.host_ranks
    }

    /// For each rank, its neighbourhood. They are numbered from 0 in order of their first ranks.
    pub fn neighbourhoods(&self) -> &[u32] {
        &self.transport.topology.neighbourhoods
    }

    /// For each rank, its host. They are numbered from 0 in order of their first ranks.
    pub fn hosts(&self) -> &[u32] {
        &self.transport.topology.hosts
    }

    /// The name of the host of `rank`, if there is such a rank.
    pub fn host_name(&self, rank: Rank) -> Option<&str> {
        self.transport.topology.host_name(rank)
    }

    /// For each path, `pshm` and the conduit if it is open, its named counts. Shared memory counts
    /// the messages that it has delivered to this rank; direct copies are not counted.
    #[doc(hidden)]
    pub fn counters(&self) -> Vec<(&'static str, Vec<(&'static str, u64)>)> {
        self.progress.counters()
    }

    /// Runs the handlers of what has arrived, and advances whatever is in flight. Returns whether
    /// there was anything to do. In a loop that sends to the network and polls in quick turns, most
    /// polls leave the network alone, so that the operations share messages.
    #[inline]
    pub fn poll(&'static self) -> Result<bool> {
        Ok(!Thread::current().rests() && self.poll_in_full()?)
    }

    /// The same, for a caller that has found that its thread does not rest.
    #[doc(hidden)]
    #[inline]
    pub fn poll_in_full(&'static self) -> Result<bool> {
        Ok(self.progress.poll(Thread::client("poll")?))
    }

    /// For a test that has found an operation incomplete, so that a loop of tests ends by itself.
    #[doc(hidden)]
    pub fn poll_for_test(&'static self) {
        if let Ok(thread) = Thread::client("test") {
            self.progress.poll_for_test(thread);
        }
    }

    /// Collective over the job: returns once every operation that any rank started before its own
    /// call is complete, and every request and its reply has been handled. Meanwhile no thread
    /// starts another.
    pub fn quiesce(&'static self) -> Result<()> {
        self.progress.quiesce(&self.world)
    }

    /// Makes progress until `event` is done.
    #[inline(always)]
    #[track_caller]
    pub fn wait(&'static self, event: &Event) -> Result<()> {
        if event.is_done() { Ok(()) } else { self.wait_for_pending(event) }
    }

    #[inline(never)]
    #[track_caller]
    fn wait_for_pending(&'static self, event: &Event) -> Result<()> {
        let _call = profile::call("wait", profile::Kind::Wait);
        let _scope = diagnostics::scope(|| {
            let site = profile::current();
            let message = site.map(|site| site.name.as_str());
            tracing::trace_span!("wait", message, place = site.map(profile::Site::place))
        });
        self.wait_unrecorded(|| event.is_done())
    }

    /// Makes progress until `condition` holds.
    #[inline]
    #[track_caller]
    pub fn wait_until(&'static self, condition: impl FnMut() -> bool) -> Result<()> {
        let _call = profile::call("wait_until", profile::Kind::Wait);
        self.wait_unrecorded(condition)
    }

    #[inline]
    fn wait_unrecorded(&'static self, mut condition: impl FnMut() -> bool) -> Result<()> {
        let thread = Thread::client("wait")?;
        let mut wait = Wait::default();
        while !condition() {
            self.progress.wait_step(thread, &mut wait);
        }
        Ok(())
    }

    /// One step of a wait, for a caller that tests its own condition between steps.
    #[inline]
    pub fn wait_step(&'static self, wait: &mut Wait) -> Result<()> {
        self.progress.wait_step(Thread::client("wait")?, wait);
        Ok(())
    }

    /// Sets how this rank's threads wait from now on.
    pub fn set_wait_mode(&self, mode: WaitMode) {
        self.progress.set_wait_mode(mode);
    }

    /// Makes the calling thread the progress thread until the job ends. It returns at once if
    /// there is one already.
    pub fn run_progress_thread(&'static self) {
        self.progress.run_thread();
    }

    /// Ends the whole job with `status`, from any rank, thread or handler. The other ranks have a
    /// few seconds, or `GASNET_EXITTIMEOUT`, to end by themselves. Every rank flushes its C and Rust
    /// streams. As other threads may be running, exit handlers do not run.
    pub fn exit(&'static self, status: i32) -> ! {
        let process = Process::get();
        flush_and_exit(process.leave(self, process.explicit_exit(status)))
    }

    /// The same, but the other ranks are ended at once.
    pub(crate) fn exit_at_once(&'static self, status: i32) -> ! {
        let exit = Exit::Orderly { status, timeout: std::time::Duration::ZERO };
        flush_and_exit(Process::get().leave(self, exit))
    }

    pub(crate) fn set_finisher(
        &self,
        can_finish: fn() -> bool,
        finish: impl Fn() + Send + Sync + 'static,
    ) {
        FINISHER.get_or_init(|| Finisher { can_finish, finish: Box::new(finish) });
    }

    fn finisher(&self) -> Option<&'static (dyn Fn() + Sync)> {
        FINISHER.get().filter(|it| (it.can_finish)()).map(|it| &*it.finish as _)
    }

    /// Ends the whole job with status 1, and prints `reason` once with this rank and its host.
    pub fn fatal(&'static self, reason: &str) -> ! {
        self.transport.platform.fatal(reason)
    }

    /// Collective: waits for every rank and every message in flight, and leaves the job. The process
    /// carries on alone, and its exit ends no other.
    pub fn finish(&'static self) -> Result<()> {
        self.quiesce()?;
        self.leave_job()
    }

    /// Collective: leaves the job, in which nothing is in flight.
    pub(crate) fn leave_job(&'static self) -> Result<()> {
        profile::finish();
        self.transport.net.begin_leaving();
        Process::get().job.finish(&mut || self.progress.poll_while_ending())?;
        self.progress.stop_thread(Nanos::MAX);
        Process::get().print_stats_and_flush_trace(self);
        self.transport.net.close();
        Ok(())
    }
}

impl Future for Event {
    type Output = ();

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        let runtime = Runtime::current().filter(|_| !self.is_done());
        if !runtime.is_some_and(|runtime| runtime.progress.spin_for(&self))
            && !self.is_done_or_wake(context.waker())
            && let Some(runtime) = runtime
            && !runtime.transport.doorbell.hand_over()
        {
            // Nobody else will drive the network. In a handler the poll is refused, harmlessly.
            let _ = runtime.poll();
            context.waker().wake_by_ref();
        }
        if self.is_done() { Poll::Ready(()) } else { Poll::Pending }
    }
}
