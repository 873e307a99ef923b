//! The launcher.
//!
//! ```text
//! launcher ──┬── agent (forked) ──────────── ranks of this host
//!            └── remote shell ── agent ───── ranks of another host
//! ```
//!
//! An agent starts one host's ranks, passes on their messages and output, and outlives the
//! launcher just long enough to kill them and all their descendants. Every connection is an
//! inherited socket or the remote shell's own pipes, so start-up listens on no port.

mod agent;
mod bind;
mod hosts;
mod hub;
mod output;
mod peer;
mod process;
mod protocol;
pub(crate) mod report;
mod spawn;
mod termination;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::time::Duration;

use gasline_env::{Source, seconds, text};

pub use agent::{AGENT_ARGUMENT, serve_as_agent};
use bind::Bind;
pub use hosts::Hosts;
pub use spawn::descriptors_for;

use crate::message::{JOB_VARIABLE, JOINED_VARIABLE};
use crate::settings::misspelling;
use crate::{Result, Settings, error};
use hub::{Hub, Outcome};
use protocol::Plan;

/// The most ranks in a job.
pub const MAX_RANKS: u32 = 1 << 20;

/// Variables that describe one host or one login, and so are not sent to other hosts.
const HOST_VARIABLES: &[&str] = &[
    "DBUS_SESSION_BUS_ADDRESS",
    "DISPLAY",
    "HOST",
    "HOSTNAME",
    "KRB5CCNAME",
    "SSH_AGENT_PID",
    "SSH_AUTH_SOCK",
    "SSH_CLIENT",
    "SSH_CONNECTION",
    "SSH_TTY",
    "XAUTHORITY",
    "XDG_RUNTIME_DIR",
    "XDG_SESSION_ID",
];

/// A job to be run. Settings such as `GASLINE_TIMEOUT` come from `env`, else from the environment.
#[derive(Debug, Default)]
pub struct Launch {
    /// The program and its arguments.
    pub command: Vec<OsString>,
    /// The number of ranks; by default, one for each slot of `hosts`.
    pub ranks: Option<u32>,
    /// Where ranks may run; by default, here.
    pub hosts: Hosts,
    /// How many of `hosts` to spread the ranks over.
    pub host_count: Option<u32>,
    /// Variables for every rank, on top of this process's environment.
    pub env: Vec<(OsString, OsString)>,
    /// Where standard output and standard error go; by default, to this process's.
    pub output: Option<[OwnedFd; 2]>,
    /// Whether to say where each rank is started.
    pub verbose: bool,
    /// Whether this process exists to run the job. If so, the launcher takes its signals and
    /// standard input, and may kill its other children.
    pub owns_process: bool,
}

/// The launcher's own settings.
struct Options {
    bind: Bind,
    timeout: Option<Duration>,
    start_timeout: Duration,
    host_timeout: Duration,
    rsh: Option<String>,
    trace: Option<std::path::PathBuf>,
}

impl Options {
    fn read(source: &Source<'_>) -> Result<Self> {
        let limit = |name, usual| {
            source.get(name, seconds).map(|time| time.unwrap_or(Duration::from_secs(usual)))
        };
        Ok(Self {
            bind: source.get("GASLINE_BIND", str::parse)?.unwrap_or(Bind::Auto),
            timeout: source.get("GASLINE_TIMEOUT", seconds)?,
            start_timeout: limit("GASLINE_START_TIMEOUT", 90)?,
            host_timeout: limit("GASLINE_HOST_TIMEOUT", 30)?,
            rsh: source.get("GASLINE_RSH", text)?,
            // This also refuses a bad setting once, before every rank would.
            trace: Settings::read(source)?.trace,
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

    fn start(self) -> Result<Outcome> {
        let mut env: BTreeMap<_, _> = std::env::vars_os().collect();
        env.extend(self.env.iter().cloned());
        env.retain(|name, _| name != JOB_VARIABLE && name != JOINED_VARIABLE);
        let lookup = |name: &str| Some(env.get(&OsString::from(name))?.to_string_lossy().into());
        let options = Options::read(&Source(&lookup))?;
        let places = self.hosts.place(self.ranks, self.host_count)?;

        let template = Plan {
            size: places.last().map_or(0, |place| place.ranks.end),
            secret: crate::new_secret()?,
            command: self.command.clone(),
            bind: options.bind,
            ..Plan::default()
        };
        let plans = places.into_iter().map(|place| {
            let remote = place.is_remote(options.rsh.is_some());
            let sent = |name: &OsString| {
                !remote
                    || !HOST_VARIABLES.iter().any(|own| name == own)
                    || self.env.iter().any(|(asked, _)| asked == name)
            };
            let directory = remote.then(std::env::current_dir).transpose();
            Ok(Plan {
                host: place.host,
                first_rank: place.ranks.start,
                rank_count: place.ranks.len() as u32,
                env: env.clone().into_iter().filter(|(name, _)| sent(name)).collect(),
                directory: directory
                    .map_err(|cause| error!("cannot tell the working directory: {cause}"))?
                    .map(Into::into),
                missed_heartbeats: if remote {
                    protocol::heartbeats(options.host_timeout)
                } else {
                    0
                },
                ..template.clone()
            })
        });
        let plans = plans.collect::<Result<Vec<_>>>()?;
        let warnings = env.keys().filter_map(|name| misspelling(name.to_str()?)).collect();
        Hub::run(self, options, plans, warnings)
    }
}

/// Turns this process into the launcher of `ranks` copies of itself. Returns in each copy, with its
/// join socket to the launcher; the original exits with the job's status.
pub(crate) fn fork_ranks(ranks: u32) -> Result<OwnedFd> {
    // Otherwise each copy would repeat what is buffered.
    crate::flush_c_streams();
    let _ = std::io::Write::flush(&mut std::io::stdout());
    match (Launch { ranks: Some(ranks), owns_process: true, ..Launch::default() }).start()? {
        Outcome::Rank(join_socket) => Ok(join_socket),
        // SAFETY: ends the process. The program's exit handlers have run in the ranks.
        Outcome::Over(status) => unsafe { libc::_exit(status) },
    }
}
