//! The launcher.
//!
//! ```text
//! launcher ──┬── agent (forked) ──────────── ranks of this host
//!            ├── remote shell ── agent ───── ranks of another host
//!            └── srun ────────── agents ──── ranks of a Slurm job's nodes
//! ```
//!
//! An agent starts one host's ranks, passes on their messages and output, and outlives the
//! launcher just long enough to kill them and all their descendants. Every connection is an
//! inherited socket or the remote shell's own pipes, so start-up listens on no network port.

mod agent;
mod bind;
#[cfg(any(test, fuzzing))]
mod fuzz;
pub mod gasnet;
mod hosts;
mod hub;
pub(crate) mod inspect;
mod output;
mod peer;
mod process;
mod protocol;
pub(crate) mod report;
mod rlimits;
mod route;
mod slurm;
mod spawn;
mod termination;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use gasline_env::{Source, port_range, seconds, text};

pub use agent::{AGENT_ARGUMENT, serve_as_agent};
use bind::Bind;
pub use hosts::Hosts;
pub use protocol::Program;
pub use spawn::descriptors_for;

#[cfg(any(test, fuzzing))]
pub use self::{fuzz::agent_messages, hosts::fuzz::host_lists};
use crate::message::{AGENT_VARIABLE, JOB_VARIABLE, JOINED_VARIABLE};
use crate::settings::misspelling;
use crate::times::Times;
use crate::{Result, Settings, error};
use hub::{Hub, Outcome};
use output::Output;
use protocol::Plan;

/// The most ranks in a job.
pub const MAX_RANKS: u32 = 1 << 20;

/// A job to be run. Settings such as `GASLINE_TIMEOUT` come from `env`, else from the environment.
#[derive(Debug, Default)]
pub struct Launch {
    /// The program and its arguments.
    pub command: Vec<OsString>,
    /// How many ranks run it; by default, one for each slot of `hosts`, or one among several programs.
    pub ranks: Option<u32>,
    /// The programs of the ranks after those.
    pub more_programs: Vec<Program>,
    /// Where ranks may run; by default, here.
    pub hosts: Hosts,
    /// How many of `hosts` to spread the ranks over.
    pub host_count: Option<u32>,
    /// Variables for every rank, on top of this process's environment.
    pub env: Vec<(OsString, OsString)>,
    /// Where standard output and standard error go; by default, to this process's.
    pub output: Option<[OwnedFd; 2]>,
    /// The rank that reads this process's standard input.
    pub input: Option<u32>,
    /// Whether each line of a rank's output starts with its number.
    pub label: bool,
    /// Whether to say where each rank is started.
    pub verbose: bool,
    /// Whether this process exists to run the job. If so, the launcher takes its signals,
    /// and may kill its other children.
    pub owns_process: bool,
    /// Whether ranks are left unbound unless `GASLINE_BIND` asks, as GASNet leaves them.
    pub unbound: bool,
    /// The shell script that starts an agent on another host; by default, it runs `gasline`.
    pub agent_script: Option<OsString>,
}

/// The launcher's own settings.
struct Options {
    bind: Option<Bind>,
    times: Times,
    host_timeout: Duration,
    rsh: Option<String>,
    trace: Option<std::path::PathBuf>,
    profile: Option<std::path::PathBuf>,
}

impl Options {
    fn read(source: &Source<'_>) -> Result<Self> {
        source.get("GASLINE_PORTS", port_range)?;
        // This also refuses a bad setting once, before every rank would.
        let Settings { trace, profile, .. } = Settings::read(source)?;
        Ok(Self {
            bind: source.get("GASLINE_BIND", str::parse)?,
            times: Times::read(source)?,
            host_timeout: source
                .get("GASLINE_HOST_TIMEOUT", seconds)?
                .unwrap_or(Duration::from_secs(30)),
            rsh: source.get("GASLINE_RSH", text)?,
            trace,
            profile,
        })
    }
}

impl Launch {
    /// Runs the job to its end and returns its exit status. An error means that nothing started.
    pub fn run(self) -> Result<i32> {
        if self.command.is_empty() {
            return Err(error!("there is no program to run"));
        }
        match self.start()? {
            Outcome::Over(status) => Ok(status),
            Outcome::Rank(_) => unreachable!("only a job with no command forks its ranks"),
        }
    }

    fn start(mut self) -> Result<Outcome> {
        let mut env: BTreeMap<_, _> = std::env::vars_os().collect();
        env.extend(self.env.iter().cloned());
        env.retain(|name, _| {
            ![JOB_VARIABLE, JOINED_VARIABLE, AGENT_VARIABLE].iter().any(|v| name == v)
        });
        let lookup = |name: &str| Some(env.get(&OsString::from(name))?.to_string_lossy().into());
        let options = Options::read(&Source(&lookup))?;

        let later = self.more_programs.iter().map(|p| p.ranks).fold(0, u32::saturating_add);
        if later > 0 && self.ranks == Some(0) {
            return Err(error!("each program needs at least one rank"));
        }
        let ranks =
            self.ranks.or((later > 0).then_some(1)).map(|first| first.saturating_add(later));
        let places = self.hosts.place(ranks, self.host_count)?;
        let size = places.last().map_or(0, |place| place.ranks().end);
        if let Some(rank) = self.input.filter(|&rank| rank >= size) {
            return Err(error!("--stdin {rank} names no rank of the {size}"));
        }
        let first = Program { ranks: size - later, command: self.command.clone(), env: Vec::new() };
        let programs = [first].into_iter().chain(self.more_programs.iter().cloned());

        let output = Output::new(self.output.take(), self.label)
            .map_err(|cause| error!("cannot prepare the job's output: {cause}"))?;
        let warnings = env.keys().filter_map(|name| misspelling(name.to_str()?));
        let warnings = warnings.chain(self.hosts.shortfall()).collect();
        let plan = Plan {
            size,
            secret: crate::new_secret()?,
            programs: programs.filter(|program| !program.command.is_empty()).collect(),
            env: env.into_iter().collect(),
            limits: rlimits::own_limits(),
            bind: options.bind.unwrap_or(if self.unbound { Bind::None } else { Bind::Auto }),
            input: self.input,
            terminals: output.terminals(),
            grace_millis: options.times.grace.as_millis() as u64,
            ..Plan::default()
        };
        let routes = route::routes(&self, &options, plan, places)?;
        Hub::run(&self, &options, output, routes, warnings)
    }
}

/// Turns this process into the launcher of `ranks` copies of itself. Returns in each copy, with its
/// join socket to the launcher; the original exits with the job's status.
pub(crate) fn fork_ranks(ranks: u32) -> Result<OwnedFd> {
    crate::stdio::fill_standard_descriptors();
    // Otherwise each copy would repeat what is buffered.
    crate::flush_c_streams();
    let _ = std::io::Write::flush(&mut std::io::stdout());
    let launch = Launch {
        ranks: Some(ranks),
        input: Some(0),
        owns_process: true,
        unbound: true,
        ..Launch::default()
    };
    match launch.start()? {
        Outcome::Rank(join_socket) => Ok(join_socket),
        // The program's exit handlers have run in the ranks.
        Outcome::Over(status) => crate::stdio::end_process(status),
    }
}

static QUIET_EXIT: AtomicBool = AtomicBool::new(false);

/// Keeps the launcher from commenting on the exit that this rank is about to make, whatever its
/// status. GASNet's clients print their own message before `gasnet_exit`.
pub fn make_exit_quiet() {
    QUIET_EXIT.store(true, Ordering::Relaxed);
}

pub(crate) fn is_exit_quiet() -> bool {
    QUIET_EXIT.load(Ordering::Relaxed)
}
