//! Whole jobs whose ports get the traffic of another job, and of other programs.

use crate::PROVIDERS;
use crate::cluster::{Cluster, total};
use crate::jobs::on;

/// The second job's ports lead to the first's, as they do once its ranks have died and the first
/// has taken their ports. With no `provider`, both use the udp conduit.
fn disturb(provider: Option<&str>) {
    let cluster = Cluster::new(1);
    let job = |ranks, workload| {
        let job = cluster.job(ranks, workload).flags(["--no-pshm"]).env("GASLINE_CHANNELS", "1");
        match provider {
            Some(provider) => on(provider, job),
            None => job.flags(["--conduit", "udp"]),
        }
    };
    let ports_each = if provider.is_some() { 3 } else { 1 };
    let count = 2 * ports_each;
    let first = job(2, "steady").arg(cluster.scratch.path().join("finish"));
    let mut running = first.env("GASLINE_PORTS", format!("20000-{}", 19999 + count)).start();
    running.wait_for_output("ready", 2);
    let ports =
        Vec::from_iter((0..count).map(|turn| format!("{turn} : {}", 20000 + turn))).join(", ");
    let redirect = |kind| {
        format!("{kind} dport 21000-21099 redirect to : numgen inc mod {count} map {{ {ports} }}")
    };
    cluster.hosts[0].sh(&format!(
        "nft 'table ip test {{ chain output {{ type nat hook output priority -100; {}; {}; }}; }}'",
        redirect("tcp"),
        redirect("udp")
    ));
    let second = job(4, "exchange").env("GASLINE_PORTS", "21000-21099");
    let ended = second.flags(["--timeout", "10"]).env("GASLINE_PEER_TIMEOUT", "2").run();
    ended.check(ended.status != 0, "succeeded").printed("ready", 0);
    // Bytes of another protocol end the thread of the `sockets` provider.
    if provider != Some("sockets") {
        cluster.hosts[0].sh(&format!(
            "for port in $(seq 20000 {}); do
                 (echo 'GET /a-page-that-is-not-here HTTP/1.0' >/dev/tcp/127.0.0.1/$port) || true
             done",
            19999 + count
        ));
    }
    cluster.scratch.file("finish", "");
    let ended = running.wait();
    ended.succeeded().printed("done over", 2);
    ended.check(total(&ended, "drops") > 0, "counted no drops");
}

#[test]
fn another_jobs_traffic_is_dropped_and_counted() {
    std::thread::scope(|scope| {
        scope.spawn(|| disturb(None));
        for provider in PROVIDERS.into_iter().chain(["net"]) {
            scope.spawn(move || disturb(Some(provider)));
        }
    });
}
