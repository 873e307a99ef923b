//! One launcher inside another. A script that ends in `:` keeps its shell between the two.
//! The inner one gets no input, since MPICH's fails if the outer one ends that input late.

use gasline_tests::{Slurm, launcher};

use crate::{HYDRA, MPIRUN, is_job_of, launch, ranks, shell};

#[test]
fn inside_a_one_task_step_the_inner_launcher_wins() {
    let slurm = Slurm::default();
    let gasline = format!("{} run", launcher().display());
    for mpi in ["pmi2", "pmix"] {
        let step = |script: &str| slurm.srun(&format!("-n1 --mpi={mpi}"), shell(script)).run();
        is_job_of(&step("GASNET_PSHM_NODES=2 exec $0 hello"), 2);
        for inner in [MPIRUN, "mpiexec.hydra -launcher fork", &gasline] {
            is_job_of(&step(&format!("{inner} -n 3 $0 hello </dev/null && :")), 3);
        }
        let other = if mpi == "pmix" { "pmi2" } else { "pmix" };
        let inner = |mpi| step(&format!("srun -Q --overlap -O -n2 --mpi={mpi} $0 hello"));
        is_job_of(&inner(other), 2);
        let refused = inner("none");
        refused.exited(9).printed("rank", 0);
        refused.check(refused.stderr.contains("neither PMI nor PMIx"), "gave no cause");
    }
    let twice = shell("$0 hello && $0 hello");
    slurm.srun("-n1 --mpi=pmi2", twice).run().succeeded().printed("rank 0 of 1 ", 2);
}

#[test]
fn each_launcher_wins_inside_each_other() {
    let gasline = format!("{} run", launcher().display());
    for (outer, inner) in [(&*gasline, HYDRA), (&gasline, MPIRUN), (HYDRA, MPIRUN), (MPIRUN, HYDRA)]
    {
        is_job_of(
            &launch(outer, 1, shell(&format!("{inner} -n 3 $0 hello </dev/null && :"))).run(),
            3,
        );
    }
}

#[test]
fn forking_wins_only_where_it_is_the_inner_request() {
    let inner = launch(HYDRA, 2, shell("GASNET_PSHM_NODES=3 $0 hello && :")).run();
    inner.succeeded().printed("rank 2 of 3 ", 2);
    let outer = launch(HYDRA, 2, ranks("hello").env("GASNET_PSHM_NODES", "3")).run();
    is_job_of(outer.said_only(&["GASNET_PSHM_NODES=3 is ignored"]), 2);
}

#[test]
fn a_rank_can_run_a_launcher_that_sets_the_same_variables() {
    let joined = r#"GASLINE_JOINED="PMI_FD:$PMI_FD,PMI_RANK:$PMI_RANK,PMI_SIZE:2" exec $0 hello"#;
    is_job_of(&launch(HYDRA, 2, shell(joined)).run(), 2);
}
