//! Starting and ending a program.

use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Once;

use gasline_boot::Progress;
use gasline_core::extension::profile::{self, Kind};
use gasline_core::extension::{Extension, TeamExtension, panic_text, reserve_handlers};

use crate::Result;
use crate::WaitMode;
use crate::job::activity::{IS_WORKER, Phase, client, set_phase};
use crate::job::phase::pay_own_debts;
use crate::job::quiescence::watch_handlers;
use crate::job::team::{Common, Team};
use crate::messages::messenger::REQUEST;
use crate::raw::{Config, Runtime, SegmentView};

/// The default segment where all its pages are placed at start-up.
const PLACED_SEGMENT: usize = 1 << 30;
const SMALLEST_SEGMENT: usize = 1 << 20;

/// What a program's body returns. Any error converts to it with `?`.
pub type MainResult<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Joins the job, runs `body`, waits for the other ranks and for everything in flight, and returns
/// the body's value. A process does this once. With no launcher, it is a job of one rank.
///
/// If `body` fails or panics, the whole job ends with a line that names this rank and the cause. It
/// ends too if another rank calls a collective that this one has returned without calling. A call of
/// [`std::process::exit`] with status 0 counts as a return.
///
/// Once every rank has returned, a call that communicates gives [`Error::Ended`](crate::Error::Ended).
///
/// ```
/// gasline::run(|world| {
///     println!("hello from rank {} of {}", world.rank(), world.size());
///     Ok(())
/// });
/// ```
pub fn run<T>(body: impl FnOnce(&World) -> MainResult<T>) -> T {
    Builder::new().run(body)
}

/// A [`run`] with other defaults. The user's flags and variables override them.
///
/// ```
/// let size = gasline::Builder::new().segment_size(1 << 20).run(|world| Ok(world.size()));
/// assert!(size > 0);
/// ```
#[derive(Debug, Default, Clone)]
#[must_use]
pub struct Builder {
    config: Config,
    segment_size: Option<usize>,
}

impl Builder {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the bytes that this rank has for all its allocations.
    ///
    /// The default is its share of the host's memory, which costs nothing until it is used. With
    /// `GASLINE_HUGE_PAGES=1`, it is at most 1 GiB, unless `GASLINE_MAX_SEGSIZE` is set.
    pub fn segment_size(self, bytes: usize) -> Self {
        Self { segment_size: Some(bytes), ..self }
    }

    /// Sets what the progress thread does. By default it runs handlers too.
    pub fn progress(mut self, mode: Progress) -> Self {
        self.config.progress = mode;
        self
    }

    /// Does what [`run`] does.
    pub fn run<T>(self, body: impl FnOnce(&World) -> MainResult<T>) -> T {
        let world = self.start().unwrap_or_else(|error| fail(&error.to_string()));
        let kept = world.clone();
        world.runtime.finish_at_exit(|| !IS_WORKER.get(), move || kept.end_once());
        match catch_unwind(AssertUnwindSafe(|| body(&world))) {
            Ok(Ok(value)) => {
                world.end_once();
                value
            }
            Ok(Err(error)) => fail(&with_causes(&*error)),
            Err(panic) => fail(&format!("panicked: {}", panic_text(&*panic))),
        }
    }

    fn start(&self) -> Result<World> {
        reserve_handlers(REQUEST);
        let runtime = Runtime::init(&self.config)?;
        set_phase(Phase::Open);
        let SegmentView { base, len, .. } = self.attach(runtime)?;
        let common = Common::open(runtime, base..base + len, is_pinned(runtime))?;
        // A rank that allocates on a device may tell a neighbour at once.
        runtime.barrier_blocking(runtime.world())?;
        runtime.world().restart_count();
        watch_handlers(runtime);
        Ok(World(common.world()))
    }

    /// Halves a default size that the limit on address space refuses.
    fn attach(&self, runtime: &'static Runtime) -> Result<SegmentView> {
        let mut default = runtime.max_segment_size();
        if is_pinned(runtime) && runtime.settings().max_segment.is_none() {
            default = (default / 4).min(PLACED_SEGMENT);
        }
        loop {
            let error = match runtime.attach(self.segment_size.unwrap_or(default).max(1)) {
                Ok(segment) => return Ok(segment),
                Err(error) => error,
            };
            default /= 2;
            let can_shrink = self.segment_size.is_none() && default >= SMALLEST_SEGMENT;
            if !runtime.allgather_values(runtime.world(), &[u8::from(can_shrink)])?.contains(&1) {
                return Err(error);
            }
        }
    }
}

/// Whether the segment's pages must stay as they are from the start.
fn is_pinned(runtime: &Runtime) -> bool {
    runtime.settings().huge_pages == Some(true)
}

pub(crate) fn with_causes(error: &dyn std::error::Error) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

fn fail(reason: &str) -> ! {
    if let Some(runtime) = Runtime::current() {
        runtime.fatal(reason);
    }
    eprintln!("gasline: {reason}");
    std::process::exit(1)
}

/// The job, as one rank sees it. It dereferences to the [`Team`] of all ranks, which has every call.
/// Any thread may use it.
///
/// ```
/// fn count(team: &gasline::Team) -> gasline::Result<u32> {
///     team.sum(1)
/// }
///
/// gasline::run(|world| Ok(assert_eq!(count(world)?, world.size())));
/// ```
#[derive(Debug, Clone)]
pub struct World(Team);

impl Deref for World {
    type Target = Team;

    #[inline]
    fn deref(&self) -> &Team {
        &self.0
    }
}

impl World {
    /// The body may return on one thread while another calls `exit`.
    fn end_once(&self) {
        static ENDED: Once = Once::new();
        ENDED.call_once(|| self.end().unwrap_or_else(|error| fail(&error.to_string())));
    }
}

/// # The rank and the job
///
/// These are the same through any team.
impl Team {
    /// Runs the handlers of what has arrived, and returns whether there was anything to do. With the
    /// default progress thread, no program needs to.
    #[inline]
    #[track_caller]
    pub fn poll(&self) -> Result<bool> {
        let _call = profile::call("poll", Kind::Poll);
        client("poll")?;
        pay_own_debts()?;
        self.runtime.poll()
    }

    /// Makes progress until `condition` holds, as when a handler has set a flag.
    ///
    /// # Errors
    /// [`Error::InHandler`](crate::Error::InHandler) in a handler, as for every call that waits.
    #[inline]
    #[track_caller]
    pub fn wait_until(&self, condition: impl FnMut() -> bool) -> Result<()> {
        let _call = profile::call("wait_until", Kind::Wait);
        self.prepare_to_wait()?;
        self.runtime.wait_until(condition)
    }

    /// For a wait on something that only the program's own code on other ranks, or its tasks, can do.
    #[inline]
    #[track_caller]
    pub(crate) fn prepare_to_wait(&self) -> Result<()> {
        client("wait")?;
        self.shared.executor.stand_aside();
        pay_own_debts()
    }

    /// Sets how long this rank's threads spin in a wait before they sleep.
    pub fn set_wait_mode(&self, mode: WaitMode) {
        self.runtime.set_wait_mode(mode);
    }

    /// The name of the job's conduit.
    pub fn conduit(&self) -> &'static str {
        self.runtime.conduit()
    }

    /// The name of this rank's host.
    pub fn host_name(&self) -> &'static str {
        self.runtime.host_name(self.runtime.rank()).unwrap_or_default()
    }

    /// Ends the whole job with `status`, from any rank, thread or handler. The other ranks have a
    /// few seconds, or `GASNET_EXITTIMEOUT`, to end by themselves.
    pub fn exit(&self, status: i32) -> ! {
        self.runtime.exit(status)
    }

    /// The layer underneath. The attached segment is in use, and so are raw handlers 253 to 255, to
    /// which it refuses to send.
    pub fn raw_runtime(&self) -> &'static Runtime {
        self.runtime
    }
}
