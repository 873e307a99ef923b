//! Starting every host's agent as one Slurm step.
//!
//! One step, because Slurm gives network credentials to a step's tasks together. `srun` copies its
//! input to every task and merges their output by lines, so the launcher's orders go to all agents,
//! and each agent's messages come back as lines of text that carry its number.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::process::CommandExt;
use std::process::Command;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use gasline_env::{Source, text};

use super::Hosts;
use super::protocol::{Place, Up};
use crate::link::Wire;

/// The bytes of a message in one line. Slurm splits lines of more than 1,024 characters.
const PIECE: usize = 720;

/// Starts the line that has a message's last piece, and the lines before it.
const LAST: &str = "gasline= ";
const MORE: &str = "gasline+ ";

/// How the variables start that lead `srun` to the job, its network and its plug-ins.
const NEEDED_VARIABLES: &[&str] = &[
    "SLURM_CLUSTER_NAME",
    "SLURM_CONF",
    "SLURM_CONTAINER",
    "SLURM_JOB_ID",
    "SLURM_JWT",
    "SLURM_NETWORK",
    "SLURM_SACK_SOCKET",
    "SLURM_SPANK_",
    "SLURM_WORKING_CLUSTER",
];

/// What `srun` says of `--cpu-bind=none` where Slurm never binds. Elsewhere the flag is needed.
pub const IDLE_REMARK: &[u8] = b"srun: cluster configuration lacks support for cpu binding\n";

/// The flags of `srun` that choose the nodes of `places`, if they are all in this Slurm job.
pub fn node_flags(source: &Source<'_>, places: &[Place]) -> Option<Vec<String>> {
    source.get("SLURM_JOB_ID", text).ok()??;
    let nodes = Hosts::of_slurm_job(source).ok()??;
    let nodes: HashSet<_> = nodes.names().collect();
    let names: Vec<_> = places.iter().map(|place| place.host.as_str()).collect();
    // A step has one agent on a node, and an agent's ranks are consecutive.
    if HashSet::<_>::from_iter(&names).len() < names.len() {
        return None;
    }
    let mut flags = vec![format!("--nodes={}", names.len()), format!("--ntasks={}", names.len())];
    if names.len() < nodes.len() {
        flags.push(format!("--nodelist={}", names.join(",")));
    }
    names.iter().all(|name| nodes.contains(name)).then_some(flags)
}

/// The variables that `srun` must not see. It takes most of Slurm's for options, and would give
/// an agent the CPUs, GPUs and output format that were meant for one of the user's tasks.
pub fn hidden_variables() -> impl Iterator<Item = (OsString, OsString)> {
    std::env::vars_os().filter(|(name, _)| {
        let name = name.to_string_lossy();
        let starts_with_one_of = |list: &[&str]| list.iter().any(|start| name.starts_with(start));
        starts_with_one_of(&["SLURM_", "SRUN_"]) && !starts_with_one_of(NEEDED_VARIABLES)
    })
}

/// The `srun` that runs `script` once on each node, under the step name `name`.
pub fn command(node_flags: &[String], name: &OsStr, script: &OsStr) -> Command {
    let mut command = Command::new("srun");
    hidden_variables().for_each(|(name, _)| _ = command.env_remove(name));
    // The step shares its CPUs with an interactive one. Slurm before 20.11 lacks the flag for that.
    command.env("SLURM_OVERLAP", "1");
    command.args(node_flags).args(["--ntasks-per-node=1", "--cpu-bind=none", "--mpi=none"]);
    command.args(["--export=ALL", "--input=all", "--kill-on-bad-exit=1", "--wait=0", "--quiet"]);
    command.arg("--job-name").arg(name).args(["/bin/sh", "-c"]).arg(script);
    // It acts on signals even if they are ignored, so it must not get those for the launcher's group.
    command.process_group(0);
    command
}

/// Which of `places` is the node that this task is on.
pub fn own_place(places: &[Place]) -> Option<usize> {
    let node = gasline_env::own_variable("SLURMD_NODENAME")?;
    places.iter().position(|place| place.host == node)
}

/// The lines that carry `message` from agent `number`.
pub fn encode(number: usize, message: &Up) -> Vec<u8> {
    let bytes = message.encode();
    let mut lines = String::new();
    let mut pieces = bytes.chunks(PIECE).peekable();
    while let Some(piece) = pieces.next() {
        lines += &format!("{}{number} ", if pieces.peek().is_some() { MORE } else { LAST });
        BASE64.encode_string(piece, &mut lines);
        lines.push('\n');
    }
    lines.into_bytes()
}

/// A line from an agent.
pub struct Piece {
    pub agent: usize,
    pub bytes: Vec<u8>,
    pub is_last: bool,
}

/// Reads `line`, unless something other than an agent wrote it.
pub fn decode(line: &[u8]) -> Option<Piece> {
    let line = str::from_utf8(line).ok()?;
    let (agent, piece) = line.strip_prefix(LAST).or(line.strip_prefix(MORE))?.split_once(' ')?;
    let bytes = BASE64.decode(piece.trim_end()).ok()?;
    Some(Piece { agent: agent.parse().ok()?, bytes, is_last: line.starts_with(LAST) })
}
