//! Starting under other launchers. The test target `foreign` has the rest.

use crate::start::all_said_hello;
use crate::{bare, hydra, mpirun};

#[test]
fn hydra_starts_ranks() {
    all_said_hello(&hydra(5, bare("hello")).run(), 5);
    let by_port =
        bare("hello").under(["mpiexec.hydra", "-pmi-port", "-hosts", "127.0.0.1", "-n", "3"]);
    all_said_hello(&by_port.offline().run(), 3);
}

#[test]
fn mpirun_starts_ranks() {
    all_said_hello(&mpirun(5, bare("hello")).run(), 5);
}

#[test]
fn a_ranks_child_is_a_job_of_its_own() {
    for launcher in [hydra, mpirun] {
        launcher(2, bare("parent")).run().succeeded().printed("rank 0 of 1 ", 2);
    }
}

#[test]
fn a_failure_at_start_up_is_told_once() {
    for launcher in [hydra, mpirun] {
        launcher(4, bare("refuse")).run().exited(7).said(&["no such conduit"]);
    }
}
