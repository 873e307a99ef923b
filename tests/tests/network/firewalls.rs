//! Hosts that filter packets by port and by connection.

use gasline_tests::Host;
use nix::sys::signal::{Signal, kill};

use crate::cluster::Cluster;

/// Counts arriving packets that match each nftables expression, and gives them its verdict.
fn filter(host: &Host, rules: &[(&str, &str)]) {
    let rules = rules.iter().map(|(packets, verdict)| format!("{packets} counter {verdict}; "));
    host.sh(&format!(
        "nft 'table inet test {{ chain input {{ type filter hook input priority 0; {} }}; }}'",
        rules.collect::<String>()
    ));
}

/// How many packets have matched each rule of [`filter`].
fn counts(host: &Host) -> Vec<u64> {
    let rules = host.sh("nft list ruleset");
    let each = rules.split("counter packets ").skip(1);
    each.map(|rest| rest.split(' ').next().unwrap().parse().unwrap()).collect()
}

/// Whether traffic has been busy enough to move to a connected socket.
fn has_connected_socket(host: &Host) -> bool {
    !host.sh("ss -Hun state established").is_empty()
}

#[test]
fn busy_traffic_passes_a_stateful_firewall() {
    let v6 = |host| format!("fd00::{}/64 nodad", host + 1);
    for cluster in [Cluster::new(2), Cluster::with(2, v6)] {
        // TCP is counted apart, since a rank that a loaded machine holds up draws a probe.
        let rules = [
            ("ct state established", "accept"),
            ("meta l4proto udp", "drop"),
            ("meta l4proto tcp", "drop"),
        ];
        cluster.hosts.iter().for_each(|host| filter(host, &rules));
        let mut running = cluster.start("steady", "60");
        running.wait_until(|_| cluster.hosts.iter().all(has_connected_socket));
        for host in &cluster.hosts {
            let before = counts(host);
            running.wait_until(|_| {
                let now = counts(host);
                assert_eq!(now[1], before[1], "packets of a new flow arrived");
                now[0] > before[0] + 500
            });
        }
        cluster.finish(running);
    }
}

#[test]
fn every_packet_keeps_to_a_range_with_no_port_to_spare() {
    let cluster = Cluster::new(2);
    let within = |kind| format!("{kind} sport 7000-7003 {kind} dport 7000-7003");
    let (udp, tcp) = (within("udp"), within("tcp"));
    let rules = [(&*udp, "accept"), (&*tcp, "accept"), ("meta l4proto { udp, tcp }", "drop")];
    cluster.hosts.iter().for_each(|host| filter(host, &rules));
    let job = cluster.job(2, "steady").arg(cluster.scratch.path().join("finish"));
    let job = job.flags(["--no-pshm"]).env("GASLINE_PORTS", "7000-7003");
    let job = job.env("GASLINE_CHANNELS", "2");

    let mut running = job.clone().start();
    running.wait_for_output("ready", 4);
    running.wait_until(|_| cluster.hosts.iter().all(has_connected_socket));
    // Stopped ranks draw probes, which are the conduit's only TCP traffic.
    let stopped = [2, 3].map(|rank| running.rank_pid(rank).unwrap());
    running.wait_until(|running| {
        stopped.iter().for_each(|rank| kill(*rank, Signal::SIGSTOP).unwrap());
        let probed = counts(&cluster.hosts[1])[1] > 0;
        assert!(running.stderr().is_empty(), "{}", running.stderr());
        probed
    });
    stopped.iter().for_each(|rank| kill(*rank, Signal::SIGCONT).unwrap());
    cluster.scratch.file("finish", "");
    running.wait().succeeded().printed("done over udp", 4);

    // The next job gets the ports at once, though connections on them linger.
    job.run().succeeded();
    assert!(cluster.hosts.iter().all(|host| counts(host)[2] == 0), "packets left the range");
}

#[test]
fn a_range_that_is_too_small_or_malformed_is_named() {
    let cluster = Cluster::new(2);
    let run = |ports| cluster.job(3, "sparse").env("GASLINE_PORTS", ports).run();
    run("7000-7001").exited(1).said(&["GASLINE_PORTS=7000-7001", "widen"]);
    run("7001-7000").exited(2).said_only(&["GASLINE_PORTS", "50000-50100"]);
}
