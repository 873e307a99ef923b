//! The hosts that a batch system has given to this job.

use gasline_env::{ENVIRONMENT, Source, count, text};

use super::Hosts;
use crate::Result;
use crate::message::JOB_VARIABLE;

type Reader = fn(&str) -> Result<Hosts>;

const FILE: Reader = |path| Hosts::from_file(path.as_ref());

/// Where batch systems other than Slurm list their hosts and slots.
const LISTINGS: &[(&str, Reader)] = &[
    ("PBS_NODEFILE", FILE),
    ("LSB_DJOB_HOSTFILE", FILE),
    ("LSB_MCPU_HOSTS", Hosts::from_list),
    ("LSB_HOSTS", Hosts::from_list),
    ("PE_HOSTFILE", FILE),
    ("OAR_NODEFILE", FILE),
    ("OAR_NODE_FILE", FILE),
    ("OAR_FILE_NODES", FILE),
];

/// Slurm gives numbers from here up to its own steps, such as the shell of `salloc`.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;

impl Hosts {
    /// The hosts of the Slurm, PBS, LSF, SGE or OAR allocation that this process is in, if any.
    pub fn from_allocation() -> Result<Self> {
        Self::allocated(&ENVIRONMENT)
    }

    pub(super) fn allocated(source: &Source<'_>) -> Result<Self> {
        // The allocation belongs to the job of which this process is a rank.
        if source.get(JOB_VARIABLE, text)?.is_some() {
            return Ok(Self::default());
        }
        let mut found = slurm(source)?;
        for (name, read) in LISTINGS {
            if found.is_none() {
                found = source.get(name, read)?;
            }
        }
        Ok(found.map(|hosts| Self { is_allocation: true, ..hosts }).unwrap_or_default())
    }

    /// A warning, if these are only a part of the allocation.
    pub(in crate::launch) fn shortfall(&self) -> Option<String> {
        let components = ENVIRONMENT.get("SLURM_HET_SIZE", count).ok()??;
        (self.is_allocation && components > 1).then(|| {
            format!("only the first of this heterogeneous job's {components} components is used; srun can use all")
        })
    }

    /// Every node of the Slurm job that this process is in.
    pub(in crate::launch) fn of_slurm_job(source: &Source<'_>) -> Result<Option<Self>> {
        match source.get("SLURM_JOB_NODELIST", Self::from_list)? {
            None => Ok(source.get("SLURM_NODELIST", Self::from_list)?),
            nodes => Ok(nodes),
        }
    }
}

fn slurm(source: &Source<'_>) -> Result<Option<Hosts>> {
    let variable = |name| source.get(name, text).ok().flatten();
    let step = variable("SLURM_STEP_ID").and_then(|step| step.parse().ok());
    // A task keeps to its step's nodes, but a shell from `srun --pty` has the whole job.
    let is_task = step.is_some_and(|step: u32| step < FIRST_SPECIAL_STEP)
        && variable("SLURM_PTY_PORT").is_none();
    let nodes = match is_task {
        true => source.get("SLURM_STEP_NODELIST", Hosts::from_list)?,
        false => Hosts::of_slurm_job(source)?,
    };
    let Some(mut nodes) = nodes else { return Ok(None) };
    if is_task && nodes.count() == 1 {
        return Ok(Some(Hosts::default()));
    }
    // The first describes the step, if there is one, and so may leave out some nodes.
    for name in ["SLURM_TASKS_PER_NODE", "SLURM_JOB_CPUS_PER_NODE"] {
        let runs = source.get(name, runs_of_slots)?.unwrap_or_default();
        if runs.iter().map(|&(_, times)| u64::from(times)).sum::<u64>() == nodes.count().into() {
            let slots = runs.iter().flat_map(|&(slots, times)| (0..times).map(move |_| slots));
            nodes.list.iter_mut().zip(slots).for_each(|(node, slots)| node.slots = slots);
            break;
        }
    }
    Ok(Some(nodes))
}

/// Reads `4(x2),1`: two nodes of four slots, and then one of one.
fn runs_of_slots(text: &str) -> Result<Vec<(u32, u32)>> {
    let run = |run: &str| {
        let repeated = run.strip_suffix(')').and_then(|run| run.split_once("(x"));
        let (slots, times) = repeated.unwrap_or((run, "1"));
        Ok((count(slots)?, count(times)?))
    };
    text.split(',').map(run).collect()
}
