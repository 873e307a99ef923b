//! `gasline check`. The ofi and ibv tests also run it on their stand-ins.

#[expect(dead_code, reason = "the network tests use the rest")]
#[path = "network/cluster.rs"]
mod cluster;

use cluster::{Cluster, Network};
use gasline_tests::{Ended, Job, Slurm, launcher};

fn check() -> Job {
    Job::bare(launcher()).arg("check")
}

fn across(cluster: &Cluster, hosts: &str) -> Job {
    check().args(["--hosts", hosts, "--rsh"]).arg(cluster.scratch.path().join("rsh"))
}

#[track_caller]
fn passed(ended: &Ended, ranks: usize) -> &Ended {
    ended.succeeded().printed(" ok", 7).printed("\n  rank ", ranks).printed("All tests passed", 1)
}

#[test]
fn on_one_host_it_checks_the_conduit_that_is_named_and_says_if_there_is_none() {
    passed(&check().run(), 2).printed("no network is checked", 1);
    let ended =
        check().args(["-n", "3", "--conduit", "ofi", "--stats"]).env("FI_PROVIDER", "tcp").run();
    passed(&ended, 3).printed(": lo (tcp", 3).printed("  FI_PROVIDER=tcp\n", 1);
    assert!(ended.counted("ofi", "rdma_writes") > 0);
    passed(&check().args(["--conduit", "udp", "--progress", "runtime"]).run(), 2);
    let unthreaded = check().args(["--conduit", "udp", "--progress", "off"]).run();
    unthreaded.succeeded().printed("not tested, since --progress is off", 1);
}

#[test]
fn it_runs_as_the_ranks_of_another_launcher_and_obeys_its_flags() {
    let mpirun = ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-n", "3"];
    for launcher in [&mpirun[..], &["mpiexec.hydra", "-hosts", "127.0.0.1", "-n", "3"]] {
        // It has only loopback, so the launcher can reach nothing else.
        let job = check().args(["--conduit", "udp", "--no-pshm"]).under(launcher).offline();
        passed(&job.run(), 3).printed("Conduit udp", 1).printed("no network is checked", 0);
    }
}

#[test]
fn it_runs_under_srun_and_takes_the_hosts_of_an_allocation() {
    let slurm = Slurm::default();
    let as_tasks = slurm.srun("-N2 --ntasks-per-node=1 --mpi=pmi2", check());
    for job in [as_tasks, slurm.salloc("-N2 --ntasks-per-node=1", check())] {
        passed(&job.run(), 2).printed("2 of the 2 ordered pairs of hosts", 1);
    }
}

#[test]
fn every_pair_of_hosts_is_checked_and_a_slow_host_is_named() {
    let cluster = Cluster::new(3);
    cluster.hosts[2].sh("tc qdisc add dev eth0 root tbf rate 40mbit burst 64kb limit 8mb");
    let ended = across(&cluster, "host0:2,host1:1,host2:1").run();
    passed(&ended, 4)
        .printed("6 of the 6 ordered pairs of hosts", 1)
        .printed("every link from host host2 is far slower", 1);
}

#[test]
fn a_pair_that_is_cut_off_is_named_with_a_remedy() {
    let cluster = Cluster::new(2);
    cluster.hosts[1].lose("meta l4proto udp");
    let ended = across(&cluster, "host0:1,host1:1").env("GASLINE_PEER_TIMEOUT", "2").run();
    ended
        .exited(1)
        .printed("Gasline ", 1)
        .printed("The check failed", 1)
        .said(&["unreachable", "host"]);
}
