//! Jobs that would hang: a rank never joins, never reaches a barrier, dies, or cannot be reached.

use gasline_tests::{Ended, Job, Slurm};
use nix::sys::signal::{Signal, kill};

use crate::{HYDRA, MPIRUN, is_job_of, launch, ranks, shell};

/// Under Slurm, a job that a rank aborts has the status of SIGKILL.
#[track_caller]
fn failed_saying(ended: &Ended, text: &str) {
    ended.check(ended.status != 0, "succeeded");
    ended.check(ended.stderr.contains(text), &format!("did not say {text:?}"));
}

/// Runs `test` with a function that starts three ranks, under each launcher at once.
fn under_each_launcher(test: impl Fn(&dyn Fn(Job) -> Job) + Sync) {
    std::thread::scope(|scope| {
        for launcher in [HYDRA, MPIRUN] {
            let test = &test;
            scope.spawn(move || test(&|job| launch(launcher, 3, job)));
        }
        let slurm = Slurm::default();
        for mpi in ["pmi2", "pmix"] {
            test(&|job| slurm.srun(&format!("-N2 -n3 --mpi={mpi}"), job));
        }
    });
}

#[test]
fn a_rank_that_never_joins_ends_the_job() {
    under_each_launcher(|launch| {
        let job = shell("[ ${PMI_RANK:-$PMIX_RANK} = 2 ] && exec sleep 600; exec $0 hello");
        let ended = launch(job.env("GASLINE_START_TIMEOUT", "1")).run();
        failed_saying(&ended, "not every rank joined the job within 1 s");
    });
}

#[test]
fn a_signal_to_the_launcher_gives_a_report_and_the_job_goes_on() {
    under_each_launcher(|launch| {
        let mut job = launch(ranks("hang")).start();
        job.wait_for_output("up", 3);
        for reports in 1..=2 {
            // A request is dropped if it closely follows a report, so it is made again.
            job.wait_until(|job| {
                kill(job.pid(), Signal::SIGUSR1).unwrap();
                std::thread::sleep(std::time::Duration::from_millis(100));
                job.stderr().matches("  rank 2: has not started").count() >= reports
            });
        }
        kill(job.pid(), Signal::SIGTERM).unwrap();
        job.wait();
    });
}

#[test]
fn the_time_limit_gives_a_report_and_ends_the_job() {
    for (launcher, progress, culprit) in
        [(HYDRA, "off", "no answer"), (MPIRUN, "runtime", "has not started")]
    {
        // The limit counts from each rank's start, and a loaded machine may spend it on start-up.
        let culprit = format!("  rank 2: {culprit}");
        let has_started = |ended: &Ended| {
            ended.stdout.matches("up").count() == 3
                && ended.stderr.contains("in barrier")
                && ended.stderr.contains(&culprit)
        };
        let mut runs = [2, 8, 32].into_iter().map(|seconds| {
            let job = ranks("hang").env("GASLINE_TIMEOUT", seconds.to_string());
            launch(launcher, 3, job.env("GASLINE_PROGRESS", progress)).run()
        });
        let ended = runs.find(has_started).expect("a report of the barrier");
        ended.exited(124).said(&["timed out after", "GASLINE_TIMEOUT"]);
    }
}

#[test]
fn ranks_that_cannot_hear_of_the_end_leave_with_the_jobs_status() {
    let slurm = Slurm::default();
    let job = ranks("end exit 0 compute").env("GASLINE_PROGRESS", "off");
    slurm.srun("-N2 -n3 --mpi=pmi2", job).run().succeeded().printed("[from Rust]", 3);
}

#[test]
fn a_rank_that_dies_ends_a_step_that_slurm_would_leave_running() {
    let slurm = Slurm::default();
    let job = ranks("end signal 9 wait").env("GASLINE_GRACE", "1");
    failed_saying(&slurm.srun("-n3 --mpi=pmi2", job).run(), "rank 1 has died");
}

#[test]
fn ranks_meet_past_useless_addresses_and_within_the_open_ports() {
    let slurm = Slurm::default();
    let [n1, n2] = &slurm.nodes;
    // Rank 0 has an address that rank 1 has too, one with no route, and one that is filtered.
    n1.sh("ip address add 10.9.0.1/24 dev lo; ip address add 10.8.0.1/24 dev lo
           ip address add 10.7.0.1/32 dev lo");
    n2.sh("ip address add 10.9.0.1/24 dev lo; ip route add 10.7.0.1 via 10.0.0.1");
    n1.sh("nft 'table inet test { chain input { type filter hook input priority 0;
           ip daddr 10.7.0.1 drop; tcp sport 7000-7001 tcp dport 7000-7001 accept;
           ip saddr 10.0.0.2 tcp dport != 6818 tcp flags syn reject with tcp reset; }; }'");
    let run = |job| slurm.srun("-N2 -n2 --mpi=pmi2", job).run();
    is_job_of(&run(ranks("hello").env("GASLINE_PORTS", "7000-7001")), 2);

    n2.sh("ip route del 10.7.0.1");
    let blocked = run(ranks("hello"));
    failed_saying(blocked.said(&["cannot reach rank 0 on n1", "10.0.0.1:"]), "GASLINE_PORTS");
}
