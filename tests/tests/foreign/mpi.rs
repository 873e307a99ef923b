//! MPI in the same program.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use gasline_tests::{Job, Scratch, Slurm, c_library, launcher};

use crate::{HYDRA, MPIRUN, compiler, is_job_of, launch, source};

static WITH_MPICH: LazyLock<PathBuf> = LazyLock::new(|| build("mpich"));
static WITH_OPEN_MPI: LazyLock<PathBuf> = LazyLock::new(|| build("openmpi"));

fn build(mpi: &str) -> PathBuf {
    build_client(&format!("mpicc.{mpi}"), "mixed.c", &[])
}

fn build_client(command: &str, file: &str, options: &[&str]) -> PathBuf {
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{file}-{command}"));
    let job = compiler(command, file, &program).args(options);
    let job = job.args(["-D_GNU_SOURCE", "-DGASNET_PAR", "-I"]).arg(source("ffi/include"));
    let libraries = ["-s", "-Wl,--gc-sections", "-lpthread", "-ldl", "-lm"];
    job.arg(c_library()).args(libraries).run().succeeded();
    program
}

/// Runs each order and ending of `mixed.c` on three ranks.
fn mixes(program: &Path, launch: impl Fn(Job) -> Job) {
    for first in ["gasline", "mpi"] {
        let run = |ending| launch(Job::bare(program).args([first, ending])).run();
        for (ending, finalized) in [("return", 3), ("handler", 3), ("exit", 0)] {
            let ended = run(ending);
            is_job_of(ended.printed("finalized", finalized), 3);
            ended.check(ended.stderr.is_empty(), "complained");
        }
        run("failure").exited(5).printed("agrees", 3);
    }
}

#[test]
fn mpich_under_its_launcher() {
    mixes(&WITH_MPICH, |job| launch(HYDRA, 3, job));
}

#[test]
fn an_mpi_that_signs_off_in_an_exit_handler_may_start_and_finish_in_any_order() {
    let program = build_client("cc", "late_mpi.c", &["-Wl,--export-dynamic-symbol=MPI_*"]);
    for order in [
        "init gasline finalize",
        "gasline init finalize",
        "init finalize gasline",
        "init gasline",
        "init gasline finalize exit",
        "gasline init finalize exit",
    ] {
        let ended = launch(HYDRA, 3, Job::bare(&program).args(order.split(' '))).run();
        is_job_of(ended.printed("signed off", if order.ends_with("exit") { 0 } else { 3 }), 3);
        ended.check(ended.stderr.is_empty(), "complained");
    }
}

#[test]
fn open_mpi_under_its_launcher() {
    mixes(&WITH_OPEN_MPI, |job| launch(MPIRUN, 3, job));
}

#[test]
fn mpich_under_srun() {
    let slurm = Slurm::default();
    // One node: over UCX's TCP, MPICH 4.0 often hangs in `MPI_Finalize` with no Gasline present.
    mixes(&WITH_MPICH, |job| slurm.srun("-N1 -n3 --mpi=pmi2", job));
}

#[test]
fn open_mpi_under_srun() {
    let slurm = Slurm::default();
    mixes(&WITH_OPEN_MPI, |job| slurm.srun("-N2 -n3 --mpi=pmix", job));
}

#[test]
fn the_mpi_spawner_starts_a_job_that_never_finalizes_mpi() {
    let scratch = Scratch::default();
    let gasnetrun = scratch.path().join("gasnetrun_ofi");
    std::os::unix::fs::symlink(launcher(), &gasnetrun).unwrap();
    for (mpirun, program) in [(HYDRA, &*WITH_MPICH), (MPIRUN, &*WITH_OPEN_MPI)] {
        let job = Job::bare(&gasnetrun).args(["-n", "2", "-spawner=mpi"]).arg(program);
        let job = job.args(["gasline", "exit"]).env("MPIRUN_CMD", format!("{mpirun} -n %N %C"));
        is_job_of(&job.offline().run(), 2);
    }
}

#[test]
fn a_port_in_place_of_a_descriptor_needs_gasline_first() {
    let run = |first| {
        let job = Job::bare(&*WITH_MPICH).args([first, "return"]);
        launch("mpiexec.hydra -pmi-port -hosts 127.0.0.1", 2, job).run()
    };
    is_job_of(&run("gasline"), 2);
    let refused = run("mpi");
    refused.check(refused.stderr.contains("leave out -pmi-port"), "gave no remedy");
}
