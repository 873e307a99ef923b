//! `gasline check`: verifies a network with checked data, and prints what a bug report needs.
//!
//! The command launches itself, unless another launcher has. The ranks ([`rank`]) follow a
//! [`schedule`] of pairs, test each [`pair`], and rank 0 prints the [`report`]. A [`watchdog`] ends
//! a step that hangs.

mod pair;
mod rank;
mod report;
mod schedule;
mod watchdog;

use std::ffi::OsString;

use gasline_env::own_variable;

use crate::Outcome;
use crate::run::Flags;

/// Where launchers put a process's rank.
const RANK_VARIABLES: [&str; 6] =
    ["GASLINE_RANK", "PMI_RANK", "PMI_ID", "PMIX_RANK", "PALS_RANKID", "OMPI_COMM_WORLD_RANK"];

/// So that a fault is reported, with the conduit's own account of it, within the minute.
const TIMEOUTS: [(&str, &str); 2] =
    [("GASLINE_START_TIMEOUT", "30"), ("GASLINE_PEER_TIMEOUT", "8")];

/// What to check.
#[derive(clap::Args)]
pub struct Arguments {
    /// The number of ranks [default: 2, or one for each slot of the hosts]
    #[arg(short = 'n', long, alias = "np", value_name = "N")]
    ranks: Option<u32>,
    #[command(flatten)]
    flags: Flags,
}

/// This process's rank, if a launcher started it.
fn launched_rank() -> Option<String> {
    // An interactive shell under srun has the variables of a step of one task.
    let is_task = own_variable("SLURM_STEP_NUM_TASKS").is_some_and(|tasks| tasks != "1");
    let of_slurm = || own_variable("SLURM_PROCID").filter(|_| is_task);
    RANK_VARIABLES.into_iter().find_map(own_variable).or_else(of_slurm)
}

pub fn main(Arguments { ranks, mut flags }: Arguments) -> Outcome {
    let command = vec![std::env::current_exe()?.into(), "check".into()];
    let unset = TIMEOUTS.into_iter().filter(|(name, _)| own_variable(name).is_none());
    let timeouts = unset.map(|(name, value)| (OsString::from(name), OsString::from(value)));
    let has_hosts = flags.hosts.is_some() || flags.hostfile.is_some();
    if let Some(rank) = launched_rank().filter(|_| ranks.is_none() && !has_hosts) {
        for (name, value) in timeouts.chain(flags.launch(Some(1), command)?.env).collect::<Vec<_>>()
        {
            // SAFETY: the process has no other thread yet.
            unsafe { std::env::set_var(name, value) };
        }
        return rank::main(rank == "0");
    }

    let is_local = flags.launch(ranks, command.clone())?.hosts.count() <= 1;
    let conduit = flags.conduit.clone().or(own_variable("GASLINE_CONDUIT"));
    let is_sized = flags.pshm_size.is_some() || own_variable("GASLINE_PSHM_SIZE").is_some();
    // Whoever names a network means to check it, and on one host shared memory would bypass it.
    flags.no_pshm |= is_local && !is_sized && conduit.is_some_and(|name| name != "smp");
    let mut launch = flags.launch(ranks.or((is_local && !has_hosts).then_some(2)), command)?;
    launch.env.splice(..0, timeouts);
    let status = launch.run()?;
    if status != 0 {
        println!(
            "The check failed. A bug report should have all of this output, and `gasline info`."
        );
    }
    Ok(status)
}
