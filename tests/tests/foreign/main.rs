//! Jobs under MPICH's and Open MPI's launchers and Slurm, with and without MPI in the program.
//! They need root.

mod libraries;
mod mpi;
mod nested;
mod simulated;
mod stuck;

use std::path::{Path, PathBuf};

use gasline_tests::{Ended, Job, program};

const HYDRA: &str = "mpiexec.hydra";
const MPIRUN: &str = "mpirun.openmpi --allow-run-as-root --oversubscribe";

fn ranks(action: &str) -> Job {
    Job::bare(program("launch-ranks")).args(action.split(' '))
}

/// A shell that runs `script`, in which `$0` is the rank program.
fn shell(script: &str) -> Job {
    Job::bare("sh").args(["-c", script]).arg(program("launch-ranks"))
}

fn launch(launcher: &str, count: u32, job: Job) -> Job {
    job.under(["-n", &count.to_string()]).under(launcher.split(' ')).offline()
}

/// Checks that `ranks("hello")` ran as one job of `size`.
#[track_caller]
fn is_job_of(ended: &Ended, size: u32) {
    ended.succeeded().printed("rank ", size as usize);
    (0..size).for_each(|rank| _ = ended.printed(&format!("rank {rank} of {size} "), 1));
}

/// A path in the repository.
fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// A C compiler that makes `output` from a file of this folder.
fn compiler(name: &str, file: &str, output: &Path) -> Job {
    let job = Job::bare(name).args(["-Wall", "-Wextra", "-Werror", "-o"]).arg(output);
    job.arg(source("tests/tests/foreign").join(file))
}
