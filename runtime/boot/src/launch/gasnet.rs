//! GASNet's ways of starting a job: its spawners, their variables, and clients that launch themselves.

mod delegate;

use std::ffi::OsString;
use std::fmt;

use gasline_env::{ENVIRONMENT, count, own_variable, switch, text};

pub use delegate::{Delegation, check_placement};

use super::hosts::Layout;
use super::route::{DIRECTORY_VARIABLE, shell_word};
use super::{AGENT_ARGUMENT, Hosts, Launch, serve_as_agent};
use crate::message::{JOB_VARIABLE, JOINED_VARIABLE};
use crate::stdio::{fill_standard_descriptors, say};
use crate::{Result, error, flush_and_exit, flush_c_streams, quoted};

/// The spawner of udp clients. To one on another host, it says to serve as the agent.
const SPAWN_VARIABLE: &str = "GASNET_SPAWNFN";

/// How a GASNet launcher starts ranks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Spawner {
    /// On the hosts if there are any, and otherwise here.
    Any,
    /// Here.
    Local,
    /// On the hosts, of which there must be some.
    Ssh,
    /// With `MPIRUN_CMD`.
    Mpi,
    /// With `PMIRUN_CMD`.
    Pmi,
    /// With `GASNET_CSPAWN_CMD`.
    Custom,
}

impl Spawner {
    /// The spawner that a flag names, or else the one that `conduit`'s variables do.
    pub fn choose(conduit: &str, flag: Option<String>) -> Result<Self> {
        let name = flag.or_else(|| match conduit {
            "smp" => variable("GASNET_SMP_SPAWNER").or(Some("local".into())),
            "udp" => variable(SPAWN_VARIABLE),
            _ => variable(&format!("GASNET_{}_SPAWNER", conduit.to_uppercase()))
                .or(variable("GASNET_SPAWNER")),
        });
        match name.unwrap_or_default().to_lowercase().as_str() {
            "" => Ok(Self::Any),
            "l" | "local" | "fork" => Ok(Self::Local),
            "s" | "ssh" => Ok(Self::Ssh),
            "mpi" => Ok(Self::Mpi),
            "pmi" => Ok(Self::Pmi),
            "c" => Ok(Self::Custom),
            name => Err(error!(
                "the spawner {} is not one of L, S, C, fork, ssh, mpi and pmi",
                quoted(name)
            )),
        }
    }
}

fn variable(name: &str) -> Option<String> {
    ENVIRONMENT.get(name, text).ok().flatten()
}

/// The variable `GASNET_name`. The udp conduit also takes it with the prefix `AMUDP_`, or none.
fn spawner_variable(conduit: &str, name: &str) -> Option<String> {
    let prefixes = if conduit == "udp" { &["GASNET_", "AMUDP_", ""][..] } else { &["GASNET_"] };
    prefixes.iter().find_map(|prefix| variable(&format!("{prefix}{name}")))
}

fn is_on(name: &str) -> Result<bool> {
    Ok(ENVIRONMENT.get(name, switch)? == Some(true))
}

/// A job that is ready to start. It displays as what starting it would do.
pub enum Start {
    /// By Gasline's launcher.
    Own(Launch),
    /// By another.
    Delegated(Delegation),
}

impl Start {
    /// Completes `launch`, which has no hosts yet, from the variables of `conduit`'s launcher.
    pub fn prepare(conduit: &str, spawner: Spawner, mut launch: Launch) -> Result<Self> {
        launch.verbose |= is_on("GASNET_SPAWN_VERBOSE")?;
        if !matches!(spawner, Spawner::Local | Spawner::Custom) {
            launch.hosts = find_hosts(conduit)?;
        }
        // A task of a Slurm step has its one node, although that is not listed.
        if spawner == Spawner::Ssh && launch.hosts.is_empty() && variable("SLURM_STEP_ID").is_none()
        {
            return Err(error!(
                "the ssh spawner needs hosts in GASNET_SSH_SERVERS or GASNET_SSH_NODEFILE"
            ));
        }
        let is_delegated = matches!(spawner, Spawner::Mpi | Spawner::Pmi | Spawner::Custom);
        let layout = match conduit {
            "udp" => Layout::RankForEach,
            _ if !is_delegated && is_on("GASNET_SSH_KEEPDUP")? => Layout::OverEntries,
            _ => Layout::OverHosts,
        };
        let ranks = launch.ranks.unwrap_or(1);
        let mut usable = ranks;
        if conduit == "smp" {
            usable = 1;
            launch.host_count = launch.host_count.or(Some(1));
        }
        // Another launcher may know of hosts that we do not.
        if !is_delegated || !launch.hosts.is_empty() {
            usable = usable.min(launch.hosts.count_for(layout));
        }
        // Clients' launch scripts ask for a host for each rank, whatever hosts there are.
        if let Some(asked) = launch.host_count.filter(|&asked| asked > usable) {
            say(&format!(
                "warning: -N {asked} is reduced to {usable}; GASNET_SSH_SERVERS lists the hosts"
            ));
            launch.host_count = Some(usable);
        }
        if is_delegated {
            return Delegation::new(spawner, launch).map(Self::Delegated);
        }
        if let Some(hosts) = launch.hosts.laid_out(layout, ranks, launch.host_count)? {
            launch.hosts = hosts;
            launch.host_count = None;
        }
        let directory =
            spawner_variable(conduit, "SSH_REMOTE_PATH").filter(|_| !launch.hosts.is_empty());
        launch.env.extend(directory.map(|path| (DIRECTORY_VARIABLE.into(), path.into())));
        let shell = spawner_variable(conduit, "SSH_CMD");
        let options = spawner_variable(conduit, "SSH_OPTIONS");
        if shell.is_some() || options.is_some() {
            let rsh =
                format!("{} {}", shell.as_deref().unwrap_or("ssh"), options.unwrap_or_default());
            launch.env.push(("GASLINE_RSH".into(), rsh.into()));
        }
        Ok(Self::Own(launch))
    }

    /// Runs the job to its end and returns its exit status, or becomes the other launcher.
    pub fn run(self) -> Result<i32> {
        match self {
            Self::Own(launch) => launch.run(),
            Self::Delegated(delegation) => Err(delegation.exec()),
        }
    }
}

impl fmt::Display for Start {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Own(launch) => {
                write!(f, "start {} ranks of {:?}", launch.ranks.unwrap_or(1), launch.command)
            }
            Self::Delegated(delegation) => delegation.fmt(f),
        }
    }
}

/// The hosts that GASNet's variables list, or else those of the allocation.
fn find_hosts(conduit: &str) -> Result<Hosts> {
    let file = |name| variable(name).map(|path| Hosts::from_file(path.as_ref()));
    let servers = || {
        let list = spawner_variable(conduit, "SSH_SERVERS").or(variable("SSH_SERVERS"));
        list.map(|list| Hosts::from_servers(&list))
    };
    // GASNet's amudprun reads only the servers.
    let found = if conduit == "udp" { servers() } else { None };
    (found.or_else(|| file("GASNET_SSH_NODEFILE")).or_else(servers))
        .or_else(|| file("GASNET_NODEFILE"))
        .unwrap_or_else(Hosts::from_allocation)
}

/// Launches a udp client that was started as `PROGRAM N ARGUMENTS` with `GASNET_SPAWNFN` set.
///
/// This process then runs N ranks of `PROGRAM ARGUMENTS`, and exits with the job's status, or with
/// 2 if the job cannot start. The call returns only in a process that should go on to join.
pub fn launch_udp_client(argv: &[OsString]) {
    let outcome = match variable(SPAWN_VARIABLE).as_deref() {
        None => return,
        Some(AGENT_ARGUMENT) => {
            flush_c_streams();
            serve_as_agent().map(|()| 0)
        }
        Some(_) => {
            let ranks = argv.get(1).and_then(|word| count(word.to_str()?).ok());
            match (starter(), ranks) {
                (Starter::Launcher, _) | (Starter::Unsure, None) => return,
                (_, Some(ranks)) => launch_ranks(argv, ranks),
                (Starter::User, None) => Err(error!(
                    "with {SPAWN_VARIABLE} set, the first argument is the number of ranks; give \
                     one, or use amudprun"
                )),
            }
        }
    };
    flush_and_exit(outcome.unwrap_or_else(|cause| {
        say(&cause.to_string());
        2
    }))
}

/// What started this process.
enum Starter {
    User,
    Launcher,
    /// It may be the one task of a launcher, or a command in the shell that is.
    Unsure,
}

fn starter() -> Starter {
    let is_set = |name: &&str| variable(name).is_some();
    if let Some(job) = own_variable(JOB_VARIABLE) {
        let is_a_ranks_child = variable(JOINED_VARIABLE).is_some_and(|used| used.contains(&job));
        return if is_a_ranks_child { Starter::Unsure } else { Starter::Launcher };
    }
    let sizes = ["PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"];
    match sizes.into_iter().find_map(variable) {
        Some(size) if size == "1" || is_set(&"SLURM_PTY_PORT") => Starter::Unsure,
        Some(_) => Starter::Launcher,
        None if ["PMI_PORT", "PMI_RANK", "PMIX_RANK"].iter().any(is_set) => Starter::Launcher,
        None if is_set(&"GASNET_PSHM_NODES") => Starter::Unsure,
        None => Starter::User,
    }
}

fn launch_ranks(argv: &[OsString], ranks: u32) -> Result<i32> {
    fill_standard_descriptors();
    flush_c_streams();
    let unknown = |cause| error!("cannot tell this program's path and directory: {cause}");
    let spawner = Spawner::choose("udp", None)?;
    let remote_directory = spawner_variable("udp", "SSH_REMOTE_PATH")
        .filter(|_| matches!(spawner, Spawner::Any | Spawner::Ssh));
    // Another directory has its own copy of the program, under the name that the user typed.
    let (directory, program): (OsString, OsString) = match remote_directory {
        Some(directory) => (directory.into(), argv[0].clone()),
        None => (
            std::env::current_dir().map_err(unknown)?.into(),
            std::env::current_exe().map_err(unknown)?.into(),
        ),
    };

    // Hosts need no `gasline`: the program is started there as it was here, and is its own agent.
    let mut script = OsString::from("cd ");
    script.push(shell_word(directory));
    script.push(format!(" && {SPAWN_VARIABLE}={AGENT_ARGUMENT}"));
    if let Some(libraries) = std::env::var_os("LD_LIBRARY_PATH") {
        script.push(" LD_LIBRARY_PATH=");
        script.push(shell_word(libraries));
    }
    script.push(" exec");
    for word in [&program].into_iter().chain(&argv[1..]) {
        script.push(" ");
        script.push(shell_word(word));
    }

    let launch = Launch {
        command: [&[program], &argv[2..]].concat(),
        ranks: Some(ranks),
        env: std::env::var_os(SPAWN_VARIABLE)
            .map(|own| (SPAWN_VARIABLE.into(), own))
            .into_iter()
            .collect(),
        input: Some(0),
        owns_process: true,
        unbound: true,
        agent_script: Some(script),
        ..Launch::default()
    };
    Start::prepare("udp", spawner, launch)?.run()
}
