//! Links on which one operation takes longer than the peer timeout.

use gasline_tests::Job;

use crate::cluster::{Cluster, Network};
use crate::jobs::on;
use crate::{PROVIDERS, stand_in};

/// One rank sends to another for two seconds in each of four ways. The queue is short, since a probe
/// that waits in a long one makes the peer look paused.
fn crawl(choose: impl Fn(Job) -> Job) {
    let cluster = Cluster::new(1);
    cluster.hosts[0].sh(
        "ip link set lo mtu 1500; tc qdisc add dev lo root tbf rate 4mbit burst 8k latency 5ms",
    );
    let job = choose(cluster.job(2, "bulk")).flags(["--no-pshm"]);
    job.env("GASLINE_PEER_TIMEOUT", "1").run().succeeded().printed("done over", 2);
}

#[test]
fn a_peer_is_not_given_up_while_a_slow_link_carries_its_traffic() {
    std::thread::scope(|scope| {
        scope.spawn(|| crawl(|job| job.flags(["--conduit", "udp"])));
        scope.spawn(|| crawl(|job| stand_in::on("efa", job.flags(["--conduit", "ofi"]))));
        for provider in PROVIDERS {
            scope.spawn(move || crawl(|job| on(provider, job)));
        }
    });
}

#[test]
fn a_connection_that_others_starve_is_not_given_up() {
    let cluster = Cluster::new(1);
    // The queue holds one of loopback's packets, so most are lost.
    cluster.hosts[0].sh("tc qdisc add dev lo root tbf rate 20mbit burst 70k latency 5ms");
    let job = on(PROVIDERS[0], cluster.job(8, "flood")).flags(["--no-pshm"]);
    job.env("GASLINE_PEER_TIMEOUT", "3").run().succeeded().printed("done over", 8);
}

#[test]
fn a_link_that_fails_under_a_large_put_ends_the_job_though_the_peer_runs() {
    for fault in ["meta l4proto tcp", "meta l4proto tcp meta length > 500"] {
        let cluster = Cluster::new(2);
        cluster.everywhere("tc qdisc add dev eth0 root tbf rate 1mbit burst 32k latency 30ms");
        let job = on(PROVIDERS[0], cluster.job(1, "bulk")).env("GASLINE_PEER_TIMEOUT", "2");
        let mut running = job.start();
        running.wait_until(|_| cluster.hosts[1].sent("eth0") > 200_000);
        cluster.hosts[0].lose(fault);
        running.wait().exited(1).said(&["is unreachable over ofi", "GASLINE_PEER_TIMEOUT"]);
    }
}
