//! Ranks that fall silent, and strangers that do not.

use std::thread::sleep;
use std::time::Duration;

use gasline_tests::{Ended, Job, program, soak_time};
use nix::sys::signal::{Signal, kill};

use crate::cluster::{Cluster, Network, total};

/// Either side may be the first to give up on the other.
#[track_caller]
fn names_a_rank_and_its_host(ended: &Ended, reason: &str) {
    ended.check(ended.status != 0, "succeeded").said(&["unreachable", reason]);
    let names = |rank| ended.stderr.contains(&format!("rank {rank} on host{rank} is unreachable"));
    ended.check(names(0) || names(1), "named no rank and host");
}

#[test]
fn a_partition_ends_the_job_busy_or_idle() {
    std::thread::scope(|scope| {
        for workload in ["steady", "idle"] {
            scope.spawn(move || {
                let cluster = Cluster::new(2);
                let running = cluster.start(workload, "1");
                cluster.switch.sh("ip link set eth0-1 nomaster");
                names_a_rank_and_its_host(&running.wait(), "check the network");
            });
        }
    });
}

#[test]
fn a_firewall_on_udp_is_named() {
    let cluster = Cluster::new(2);
    cluster.hosts.iter().for_each(|host| host.lose("meta l4proto udp"));
    let ended = cluster.job(1, "exchange").env("GASLINE_PEER_TIMEOUT", "2").run();
    names_a_rank_and_its_host(&ended, "firewall");

    let cluster = Cluster::new(2);
    let running = cluster.start("steady", "2");
    cluster.hosts.iter().for_each(|host| host.lose("meta l4proto udp"));
    names_a_rank_and_its_host(&running.wait(), "TCP reaches it, so look for a firewall on UDP");
}

#[test]
fn a_partition_that_heals_in_time_is_survived() {
    let cluster = Cluster::new(2);
    let running = cluster.start("steady", "60");
    cluster.switch.sh("ip link set eth0-1 down; sleep 3; ip link set eth0-1 up");
    assert!(total(&cluster.finish(running), "pings") > 0);
}

#[test]
fn a_stopped_rank_is_awaited_beyond_the_timeout() {
    let cluster = Cluster::new(2);
    let running = cluster.start("steady", "1");
    let rank = running.rank_pid(1).unwrap();
    kill(rank, Signal::SIGSTOP).unwrap();
    sleep(Duration::from_secs(if soak_time().is_some() { 70 } else { 7 }));
    kill(rank, Signal::SIGCONT).unwrap();
    cluster.finish(running);
}

#[test]
fn a_rank_with_a_backlog_is_not_taken_for_dead() {
    let start = |progress| {
        let job = Job::new(8, program("network-ranks")).arg("backlog");
        let job = job.flags(["--conduit", "udp", "--no-pshm", "--progress", progress]);
        job.env("GASLINE_PEER_TIMEOUT", "0.1").start()
    };
    for running in ["handlers", "runtime", "off"].map(start) {
        running.wait().succeeded().printed("done over udp", 8);
    }
}

#[test]
fn a_stopped_rank_that_is_then_cut_off_ends_the_job() {
    let cluster = Cluster::new(2);
    let mut running = cluster.start("steady", "1");
    kill(running.rank_pid(1).unwrap(), Signal::SIGSTOP).unwrap();
    running.wait_until(|_| !cluster.hosts[0].sh("ss -Htn state established").is_empty());
    cluster.switch.sh("ip link set eth0-1 nomaster");
    running.wait().said(&["rank 1 on host1 is unreachable"]);
}

#[test]
fn strangers_are_counted_and_change_nothing() {
    let cluster = Cluster::new(2);
    let running = cluster.start("steady", "60");
    let port = |kind| {
        let listening = cluster.hosts[1].sh(&format!("ss -Hln --{kind}"));
        listening.split_whitespace().nth(3).unwrap().rsplit(':').next().unwrap().to_owned()
    };
    cluster.hosts[0].sh(&format!(
        "for size in 1 31 32 33 100 1400 9000; do
             head -c $size /dev/urandom | dd bs=$size iflag=fullblock status=none \
                 >/dev/udp/10.0.0.2/{}
         done
         echo hello >/dev/tcp/10.0.0.2/{}",
        port("udp"),
        port("tcp")
    ));
    assert!(total(&cluster.finish(running), "drops") >= 7);
}
