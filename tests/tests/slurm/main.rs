//! Jobs on a real Slurm cluster. Needs root, and Debian's slurmctld, slurmd and slurm-client.

use gasline_tests::{Job, Slurm, program};

#[test]
fn srun_starts_ranks_through_pmi() {
    let slurm = Slurm::default();
    for service in ["pmi2", "pmix"] {
        let ranks = Job::bare(program("launch-ranks")).args(["attach", "1M"]);
        let ended = slurm.srun(&format!("-N2 -n4 --mpi={service}"), ranks).run();
        ended.succeeded().printed("attached", 4);
    }
}
