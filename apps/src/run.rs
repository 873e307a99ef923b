//! `gasline run`.

pub mod dashes;
pub mod gasnet;
mod programs;

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use gasline_boot::launch::{Hosts, Launch};

use crate::Outcome;

/// What to run.
#[derive(clap::Args)]
pub struct Arguments {
    /// The number of ranks [default: one for each slot of the hosts]
    #[arg(short = 'n', long, aliases = ["np", "ntasks"], value_name = "N")]
    ranks: Option<u32>,
    /// The slots of every host, whatever the list or the allocation says
    #[arg(long, aliases = ["ntasks-per-node", "npernode"], value_name = "K", value_parser = gasline_env::count)]
    ppn: Option<u32>,
    #[command(flatten)]
    flags: Flags,
    /// Start each line of output with its rank
    #[arg(short, long, alias = "tag-output")]
    label: bool,
    /// The rank that reads standard input, or none
    #[arg(long, value_name = "RANK", default_value = "0")]
    stdin: String,
    /// The seconds that ranks which catch SIGTERM or SIGINT get to end [default: 10]
    #[arg(long, value_name = "S")]
    grace: Option<String>,
    /// As for mpirun; more ranks than slots are always allowed
    #[arg(long, hide = true)]
    oversubscribe: bool,
    /// As for mpirun; root is always allowed
    #[arg(long, hide = true)]
    allow_run_as_root: bool,
    /// The program and its arguments. `: -n N PROGRAM` adds another program to the job
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

/// Where and how to run a job. Flags that have a variable are passed on as that variable.
#[derive(clap::Args, Clone, Default)]
pub struct Flags {
    /// Hosts, as in a,b or a:4,b:4 or node[01-04] [default: those of the batch allocation]
    #[arg(short = 'H', long, aliases = ["host", "nodelist"], value_name = "LIST", conflicts_with = "hostfile")]
    pub hosts: Option<String>,
    /// A file with one `host`, `host:4` or `host slots=4` on each line
    #[arg(long, alias = "machinefile", value_name = "FILE")]
    pub hostfile: Option<PathBuf>,
    /// Spread the ranks evenly over this many of the hosts
    #[arg(short = 'N', long = "nodes", value_name = "HOSTS")]
    pub host_count: Option<u32>,
    /// The remote shell, called as CMD HOST 'shell command' [default: ssh]
    #[arg(long, value_name = "CMD")]
    pub rsh: Option<String>,
    /// Give a variable to every rank
    #[arg(short = 'x', value_name = "VAR[=VALUE]")]
    pub export: Vec<OsString>,
    /// The conduit between neighbourhoods [default: the best usable one]
    #[arg(long, value_name = "NAME")]
    pub conduit: Option<String>,
    /// What the progress thread does [default: handlers in Rust, runtime in C]
    #[arg(long, value_name = "MODE", value_parser = ["handlers", "runtime", "off"])]
    pub progress: Option<String>,
    /// Pin the progress thread to this CPU
    #[arg(long, value_name = "CPU")]
    pub progress_core: Option<usize>,
    /// Send all traffic through the conduit
    #[arg(long, conflicts_with = "pshm_size")]
    pub no_pshm: bool,
    /// The most ranks that share memory with each other
    #[arg(long, value_name = "K", value_parser = clap::value_parser!(u32).range(1..))]
    pub pshm_size: Option<u32>,
    /// auto (an equal share of the cores, if there are enough), core or none [default: auto]
    #[arg(long, alias = "bind-to", value_name = "HOW")]
    pub bind: Option<String>,
    /// After this many seconds, report what each rank is waiting for and end the job
    #[arg(long, value_name = "S")]
    pub timeout: Option<String>,
    /// Print each path's counters at the end
    #[arg(long)]
    pub stats: bool,
    /// Write a timeline that opens in Perfetto
    #[arg(long, value_name = "FILE")]
    pub trace: Option<PathBuf>,
    /// Write where the time went to FILE.html and FILE.json
    #[arg(long, value_name = "FILE")]
    pub profile: Option<PathBuf>,
    /// End the job at any misuse of the C API, and name its line
    #[arg(long)]
    pub strict: bool,
    /// Say where each rank is started
    #[arg(short, long)]
    pub verbose: bool,
}

impl Flags {
    /// The job that runs `command` as these flags say.
    pub fn launch(
        &self,
        ranks: Option<u32>,
        command: Vec<OsString>,
    ) -> gasline_boot::Result<Launch> {
        let hosts = match (&self.hosts, &self.hostfile) {
            (Some(list), _) => Hosts::from_list(list)?,
            (None, Some(file)) => Hosts::from_file(file)?,
            (None, None) => Hosts::from_allocation()?,
        };
        Ok(self.on_hosts(hosts, ranks, command))
    }

    fn on_hosts(&self, hosts: Hosts, ranks: Option<u32>, command: Vec<OsString>) -> Launch {
        Launch {
            command,
            ranks,
            hosts,
            host_count: self.host_count,
            env: self.environment().collect(),
            verbose: self.verbose,
            input: Some(0),
            owns_process: true,
            ..Launch::default()
        }
    }

    /// The variables that the flags give to every rank.
    pub fn environment(&self) -> impl Iterator<Item = (OsString, OsString)> {
        self.export.iter().filter_map(|export| exported(export)).chain(self.variables())
    }

    fn variables(&self) -> impl Iterator<Item = (OsString, OsString)> {
        let text = |value: &Option<String>| value.as_ref().map(OsString::from);
        let on = |flag: bool| flag.then(|| "1".into());
        let variables = [
            ("GASLINE_RSH", text(&self.rsh)),
            ("GASLINE_CONDUIT", text(&self.conduit)),
            ("GASLINE_PROGRESS", text(&self.progress)),
            ("GASLINE_PROGRESS_CORE", self.progress_core.map(|cpu| cpu.to_string().into())),
            ("GASLINE_NO_PSHM", on(self.no_pshm).or(self.pshm_size.map(|_| "0".into()))),
            ("GASLINE_PSHM_SIZE", self.pshm_size.map(|size| size.to_string().into())),
            ("GASLINE_BIND", text(&self.bind)),
            ("GASLINE_TIMEOUT", text(&self.timeout)),
            ("GASLINE_STATS", on(self.stats)),
            ("GASLINE_STRICT", on(self.strict)),
            ("GASLINE_PROFILE", self.profile.clone().map(Into::into)),
            ("GASLINE_TRACE", self.trace.clone().map(Into::into)),
        ];
        variables.into_iter().filter_map(|(name, value)| Some((name.into(), value?)))
    }
}

/// The variable that `NAME` or `NAME=VALUE` stands for, unless it is not set.
fn exported(export: &OsStr) -> Option<(OsString, OsString)> {
    let mut parts = export.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
    let name = parts.next().filter(|name| !name.is_empty())?;
    Some((name.into(), parts.next().map(Into::into).or_else(|| std::env::var_os(name))?))
}

pub fn main(arguments: Arguments) -> Outcome {
    let (command, more_programs) = programs::divide(arguments.command)?;
    let mut launch = Launch {
        more_programs,
        label: arguments.label,
        ..arguments.flags.launch(arguments.ranks, command)?
    };
    launch.input = match arguments.stdin.as_str() {
        "none" => None,
        rank => {
            Some(rank.parse().map_err(|_| format!("--stdin takes a rank or none, not {rank:?}"))?)
        }
    };
    launch.env.extend(arguments.grace.map(|grace| ("GASLINE_GRACE".into(), grace.into())));
    match arguments.ppn {
        Some(slots) if launch.hosts.is_empty() => launch.ranks = launch.ranks.or(Some(slots)),
        Some(slots) => launch.hosts.set_slots(slots),
        None => {}
    }
    Ok(launch.run()?)
}
