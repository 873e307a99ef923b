//! Handing a job to another launcher, whose PMI or PMIx the ranks will find.

use std::fmt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use super::{SPAWN_VARIABLE, Spawner, variable};
use crate::launch::Launch;
use crate::launch::route::shell_word;
use crate::{Error, Job, Result, error};

/// Holds the `RANKS:HOSTS` that were asked for, since a user's command may start any number.
const ASKED_VARIABLE: &str = "_GASLINE_ASKED";

/// Flags by which a command chooses the hosts itself.
const HOST_FLAGS: &[&str] = &["f", "H", "host", "hosts", "hostfile", "machinefile"];

/// Flags by which a command already says how ranks are spread.
const SPREAD_FLAGS: &[&str] = &["N", "nodes", "ppn", "perhost", "npernode", "map-by"];

/// A command of the user's that starts a job.
pub struct Delegation {
    script: String,
    launch: Launch,
}

impl Delegation {
    pub(super) fn new(spawner: Spawner, launch: Launch) -> Result<Self> {
        let template = match spawner {
            Spawner::Mpi => variable("MPIRUN_CMD").unwrap_or("mpirun -np %N %C".into()),
            Spawner::Pmi => variable("PMIRUN_CMD").unwrap_or("srun --mpi=pmi2 -n %N %C".into()),
            _ => variable("GASNET_CSPAWN_CMD")
                .ok_or_else(|| error!("the spawner C needs GASNET_CSPAWN_CMD"))?,
        };
        let ranks = launch.ranks.unwrap_or(1);
        let is_custom = spawner == Spawner::Custom;
        let flags = if is_custom { String::new() } else { host_flags(&template, &launch)? };
        let hosts = match variable("GASNET_CSPAWN_SERVERS").filter(|_| is_custom) {
            Some(servers) => first_servers(&servers, ranks)?,
            None => launch.host_count.unwrap_or(ranks).to_string(),
        };
        let mut script = String::new();
        let mut characters = template.chars();
        while let Some(character) = characters.next() {
            if character != '%' {
                script.push(character);
                continue;
            }
            script += &match characters.next() {
                Some('N') => ranks.to_string(),
                Some('M') => hosts.clone(),
                Some('H') => r#""$GASNET_NODEFILE""#.into(),
                Some('D') => r#""$PWD""#.into(),
                Some('C') => format!(r#"{flags}"$0" "$@""#),
                Some('P') => format!(r#"{flags}"$0""#),
                Some('A') => r#""$@""#.into(),
                Some('V') => if launch.verbose { "-v" } else { "" }.into(),
                Some('Q') => {
                    return Err(error!("the spawner's command has %Q; use %A, which is quoted"));
                }
                Some('%') | None => "%".into(),
                Some(other) => format!("%{other}"),
            };
        }
        Ok(Self { script, launch })
    }

    /// Becomes the command, and returns only if it cannot.
    pub(super) fn exec(self) -> Error {
        let (ranks, hosts) = (self.launch.ranks.unwrap_or(1), self.launch.host_count.unwrap_or(1));
        let mut command = Command::new("/bin/sh");
        command.arg("-c").arg(&self.script).args(&self.launch.command).envs(self.launch.env);
        command.env(ASKED_VARIABLE, format!("{ranks}:{hosts}")).env_remove(SPAWN_VARIABLE);
        if self.script.contains("srun") {
            // A command such as `srun -N%N %C` would take its number of tasks from the allocation,
            // and may offer them no PMI. Its own flags beat these defaults.
            command.envs(["SLURM_NTASKS", "SLURM_NPROCS"].map(|name| (name, ranks.to_string())));
            command.env_remove("SLURM_NTASKS_PER_NODE").env("SLURM_KILL_BAD_EXIT", "1");
            if default_pmi_of_srun().is_none_or(|pmi| pmi == "none" || pmi == "(null)") {
                command.env("SLURM_MPI_TYPE", "pmi2");
            }
        }
        error!("cannot run /bin/sh: {}", command.exec())
    }
}

impl fmt::Display for Delegation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "run {} with {:?}", self.script, self.launch.command)
    }
}

/// What `program` prints; nothing if it cannot be run.
fn output_of(program: &str, arguments: &[&str]) -> String {
    let output = Command::new(program).args(arguments).stdin(Stdio::null()).output();
    output.map(|output| String::from_utf8_lossy(&output.stdout).into()).unwrap_or_default()
}

/// The value that `srun --mpi` has here by default.
fn default_pmi_of_srun() -> Option<String> {
    variable("SLURM_MPI_TYPE").or_else(|| {
        let settings = output_of("scontrol", &["show", "config"]);
        let setting = settings.lines().find_map(|line| line.strip_prefix("MpiDefault"))?;
        Some(setting.trim_matches([' ', '=']).into())
    })
}

/// A server for each rank from the front of `list`, divided as they are there.
fn first_servers(list: &str, ranks: u32) -> Result<String> {
    let divider = if list.contains(',') { "," } else { " " };
    let names = list.split([',', ' ', '\n']).filter(|name| !name.is_empty()).take(ranks as usize);
    let names: Vec<_> = names.map(|name| shell_word(name).to_string_lossy().into_owned()).collect();
    if names.len() < ranks as usize {
        return Err(error!(
            "GASNET_CSPAWN_SERVERS has {} of the {ranks} names needed",
            names.len()
        ));
    }
    Ok(names.join(divider))
}

/// The flags, each followed by a space, that make the launcher in `template` honour `-N`, or else
/// use every host of the allocation.
fn host_flags(template: &str, launch: &Launch) -> Result<String> {
    let has = |names: &[&str]| {
        let mut flags = template.split_whitespace().filter(|word| word.starts_with('-'));
        flags.any(|flag| {
            names.contains(&flag.trim_start_matches('-').split('=').next().unwrap_or(""))
        })
    };
    let program = template.split_whitespace().next().unwrap_or_default();
    let is_srun = program.rsplit('/').next() == Some("srun");
    // `srun` spreads a small job by itself.
    let spread =
        launch.hosts.spread(launch.ranks.unwrap_or(1)).filter(|_| !is_srun && !has(HOST_FLAGS));
    let hosts = launch.host_count.or(spread);
    let Some(hosts) = hosts.filter(|_| !template.contains("%M") && !has(SPREAD_FLAGS)) else {
        return Ok(String::new());
    };
    if is_srun {
        return Ok(format!("-N {hosts} "));
    }
    let version = output_of(program, &["--version"]);
    let is_open_mpi = version.contains("Open MPI") || version.contains("OpenRTE");
    let per_host = launch.ranks.unwrap_or(1).div_ceil(hosts.max(1));
    if (is_open_mpi || version.contains("HYDRA")) && !launch.hosts.is_empty() && !has(HOST_FLAGS) {
        let places = launch.hosts.place(launch.ranks, launch.host_count)?;
        let places = places.iter().map(|place| format!("{}:{}", place.host, place.rank_count));
        Ok(format!("-host {} ", places.collect::<Vec<_>>().join(",")))
    } else if is_open_mpi {
        Ok(format!("--map-by ppr:{per_host}:node "))
    } else if version.contains("HYDRA") || version.contains("Intel") {
        Ok(format!("-ppn {per_host} "))
    } else {
        // If that leaves the job on too few hosts, `check_placement` says so.
        Ok(String::new())
    }
}

/// Compares `job`, which spans `hosts` hosts, with what a GASNet launcher asked another launcher
/// for. Other ranks are an error, and too few hosts draw a warning. It is for start-up only.
pub fn check_placement(job: &Job, hosts: u32) -> Result<()> {
    let Some(asked) = variable(ASKED_VARIABLE) else { return Ok(()) };
    // A program that this rank starts is a job of its own.
    // SAFETY: joining has changed the environment already, so no C thread may be reading it.
    unsafe { std::env::remove_var(ASKED_VARIABLE) };
    let asked: Vec<u32> = asked.split(':').flat_map(str::parse).collect();
    match asked[..] {
        [ranks, _] if ranks != job.size() => Err(error!(
            "this job has {} of the {ranks} ranks asked for; the spawner's command must start %N \
             ranks with a launcher that offers PMI or PMIx",
            job.size()
        )),
        [_, asked] if asked > hosts && job.rank() == 0 => {
            job.warn(&format!(
                "-N {asked} was asked for, but the spawner's command used {hosts}; give it the hosts"
            ));
            Ok(())
        }
        _ => Ok(()),
    }
}
