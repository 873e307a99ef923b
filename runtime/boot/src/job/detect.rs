//! Finding which launcher started this process.

use gasline_env::{ENVIRONMENT, count, own_variable};

use super::{Job, foreign, native, pmi, pmix};
use crate::message::{JOB_VARIABLE, JOINED_VARIABLE};
use crate::{Result, error};

/// A way of being started: any of its variables shows it, and `join` then decides.
struct Method {
    variables: &'static [&'static str],
    join: fn() -> Result<Option<Job>>,
}

/// In order of preference, since one launcher may run under another.
const METHODS: &[Method] = &[
    Method { variables: &[JOB_VARIABLE, "GASLINE_RANK", "GASLINE_SIZE"], join: own_launcher },
    Method {
        variables: &["PMI_FD", "PMI_PORT", "PMI_ID", "PMI_RANK", "PMI_SIZE"],
        join: || foreign::join(pmi::connect()?).map(Some),
    },
    Method {
        variables: &["PMIX_NAMESPACE", "PMIX_RANK"],
        join: || foreign::join(pmix::connect()?).map(Some),
    },
    Method { variables: &["GASNET_PSHM_NODES"], join: by_forking },
    Method { variables: &["OMPI_COMM_WORLD_SIZE"], join: || refuse_many("OMPI_COMM_WORLD_SIZE") },
    Method {
        variables: &["SLURM_STEP_NUM_TASKS", "SLURM_STEP_ID"],
        join: || refuse_many("SLURM_STEP_NUM_TASKS"),
    },
];

impl Method {
    /// The present values of its variables, if any is set.
    fn mark(&self) -> Option<String> {
        let set = self
            .variables
            .iter()
            .filter_map(|name| Some(format!("{name}:{}", own_variable(name)?)));
        set.reduce(|mark, next| format!("{mark},{next}"))
    }
}

/// Joins the job that the environment describes, unless that was meant for an ancestor.
pub fn join() -> Result<Option<Job>> {
    let used = own_variable(JOINED_VARIABLE).unwrap_or_default();
    let is_fresh =
        |method: &&Method| method.mark().is_some_and(|mark| used.split(' ').all(|old| old != mark));
    let job = METHODS
        .iter()
        .filter(is_fresh)
        .find_map(|method| (method.join)().transpose())
        .transpose()?;
    if job.is_some() {
        let marks: Vec<_> = METHODS.iter().filter_map(Method::mark).collect();
        // SAFETY: Rust's readers of the environment take the same lock. As with any launcher's
        // client library, C threads must not read it during start-up.
        unsafe { std::env::set_var(JOINED_VARIABLE, marks.join(" ")) };
    }
    Ok(job)
}

fn own_launcher() -> Result<Option<Job>> {
    let join_socket = own_variable(JOB_VARIABLE).ok_or_else(|| {
        error!("GASLINE_RANK or GASLINE_SIZE is set without {JOB_VARIABLE}; only `gasline run` may set them")
    })?;
    native::join(native::inherited_join_socket(&join_socket)?).map(Some)
}

fn by_forking() -> Result<Option<Job>> {
    match ENVIRONMENT.get("GASNET_PSHM_NODES", count)? {
        Some(ranks @ 2..) => native::join(crate::launch::fork_ranks(ranks)?).map(Some),
        _ => Ok(None),
    }
}

/// Keeps the tasks of a launcher that offers no start-up service from each being a rank 0.
fn refuse_many(variable: &str) -> Result<Option<Job>> {
    match ENVIRONMENT.get(variable, count)? {
        Some(tasks @ 2..) => Err(error!(
            "{variable} shows {tasks} tasks, but the launcher offers neither PMI nor PMIx; use \
             `srun --mpi=pmi2`, `mpirun` or `gasline run`"
        )),
        _ => Ok(None),
    }
}
