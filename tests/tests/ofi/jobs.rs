//! Whole jobs on the ofi conduit.

use std::time::Duration;

use gasline_tests::{Ended, Job, Running, Scratch, launcher, program};
use nix::sys::signal::{Signal, kill};

use crate::PROVIDERS;
use crate::c_library;
use crate::cluster::Cluster;

pub fn on(provider: &str, job: Job) -> Job {
    job.flags(["--conduit", "ofi"]).env("FI_PROVIDER", provider)
}

fn pair(provider: &str, workload: &str) -> Job {
    on(provider, Job::new(2, program("network-ranks"))).flags(["--no-pshm"]).arg(workload)
}

/// Each rank of this program prints its own error.
#[track_caller]
pub fn refused(ended: Ended, parts: &[&str]) {
    let says_all = |line: &str| parts.iter().all(|part| line.contains(part));
    ended.exited(1).check(ended.stderr.lines().any(says_all), &format!("did not say {parts:?}"));
}

fn started(job: Job) -> Running {
    let mut running = job.start();
    running.wait_for_output("ready", 2);
    running
}

#[test]
fn transfers_are_rdma_and_small_messages_are_injected_unless_forbidden() {
    for inject in ["1", "0"] {
        let job = pair(PROVIDERS[0], "exchange").flags(["--stats"]);
        let ended = job.env("GASLINE_OFI_INJECT", inject).run();
        ended.succeeded().printed("done over ofi", 2);
        assert_eq!(["rdma_writes", "rdma_reads"].map(|name| ended.counted("ofi", name)), [2, 2]);
        assert_eq!(ended.counted("ofi", "injected_sends") > 0, inject == "1");
    }
}

#[test]
fn rxd_is_given_no_reads_since_they_can_deadlock_with_its_writes() {
    let ended = pair(PROVIDERS[2], "exchange").flags(["--stats"]).run();
    ended.succeeded().printed("done over ofi", 2);
    assert_eq!(["rdma_writes", "rdma_reads"].map(|name| ended.counted("ofi", name)), [2, 0]);
}

#[test]
fn an_idle_rank_sleeps() {
    let jobs = PROVIDERS.map(|provider| started(pair(provider, "idle")));
    let nanoseconds = |job: &Running| -> u64 {
        let threads = std::fs::read_dir(format!("/proc/{}/task", job.rank_pid(0).unwrap()));
        let on_cpu = |thread: std::fs::DirEntry| {
            let figures = std::fs::read_to_string(thread.path().join("schedstat")).unwrap();
            figures.split(' ').next().unwrap().parse::<u64>().unwrap()
        };
        threads.unwrap().flatten().map(on_cpu).sum()
    };
    std::thread::sleep(Duration::from_millis(500));
    let before = jobs.each_ref().map(nanoseconds);
    std::thread::sleep(Duration::from_secs(2));
    for ((provider, job), before) in PROVIDERS.iter().zip(&jobs).zip(before) {
        let used = Duration::from_nanos(nanoseconds(job) - before);
        assert!(used < Duration::from_millis(20), "{provider} used {used:?} in 2 s");
    }
}

#[test]
fn a_killed_rank_is_named_once() {
    for provider in PROVIDERS {
        let job = started(pair(provider, "steady").arg("/nonexistent"));
        kill(job.rank_pid(1).unwrap(), Signal::SIGKILL).unwrap();
        job.wait().exited(137).said_only(&["rank 1 on ", "killed by SIGKILL"]);
    }
}

#[test]
fn a_job_on_one_host_keeps_to_loopback() {
    let cluster = Cluster::new(1);
    for provider in PROVIDERS {
        let job = started(on(provider, cluster.job(2, "idle")).flags(["--no-pshm"]));
        let sockets = cluster.hosts[0].sh("ss -Htuan | awk '{ print $5 }'");
        let on_loopback = sockets.lines().all(|local| local.starts_with("127.0.0.1:"));
        assert!(on_loopback && !sockets.is_empty(), "{provider}:\n{sockets}");
        drop(job);
    }
}

#[test]
fn a_job_leaks_nothing() {
    let checker = format!("LD_PRELOAD={}", c_library::installed("libasan.so"));
    for provider in PROVIDERS {
        let job = on(provider, Job::new(2, "env")).flags(["--no-pshm"]).arg(&checker);
        let ended = job.arg(program("network-ranks")).arg("sparse").run();
        ended.succeeded().check(!ended.stderr.contains("leak"), "leaked");
    }
}

#[test]
fn a_host_that_is_cut_off_ends_the_job() {
    let cluster = Cluster::new(2);
    let job = on(PROVIDERS[0], cluster.job(1, "steady")).arg("/nonexistent");
    let job = started(job.env("GASLINE_PEER_TIMEOUT", "2"));
    cluster.switch.sh("ip link set eth0-1 nomaster");
    job.wait().exited(1).said(&["is unreachable over ofi", "GASLINE_PEER_TIMEOUT"]);
}

#[test]
fn libfabric_is_needed_only_by_a_job_that_asks_for_it() {
    let scratch = Scratch::default();
    scratch.file("libfabric.so.1", "");
    let run = |conduit| {
        let job = Job::new(2, program("network-ranks")).flags(["--no-pshm", "--conduit", conduit]);
        job.arg("sparse").env("LD_LIBRARY_PATH", scratch.path()).run()
    };
    run("udp").succeeded();
    refused(run("ofi"), &["cannot load libfabric.so.1", "install libfabric"]);
}

#[test]
fn bad_settings_are_explained() {
    refused(pair("pigeon", "sparse").run(), &["FI_PROVIDER=pigeon", "tcp", "sockets"]);
    refused(pair("shm", "sparse").run(), &["FI_PROVIDER=shm", "smp conduit"]);
    for (name, value) in [("GASLINE_OFI_INJECT", "2"), ("GASLINE_PEER_TIMEOUT", "-1")] {
        refused(pair(PROVIDERS[0], "sparse").env(name, value).run(), &[name, "expected"]);
    }
}

#[test]
fn info_lists_the_providers() {
    Job::bare(launcher()).arg("info").run().succeeded().printed("udp;ofi_rxd", 1);
}
