//! Finding the way between hosts with no settings, and obeying `GASLINE_IFACE`.

use crate::cluster::{Cluster, Network, total};

/// Less than any rank sends in an exchange, and far more than handshakes take.
const BULK: u64 = 200_000;

#[test]
fn ipv6_alone_is_enough() {
    for network in ["fd00", "fe80"] {
        let cluster = Cluster::with(2, |host| format!("{network}::{}/64 nodad", host + 1));
        cluster.everywhere("ip link set eth0 mtu 1280");
        assert_eq!(total(&cluster.exchange(2), "splits"), 0);
        assert!(!cluster.hosts.iter().any(|host| host.saw_fragments()));
    }
}

#[test]
fn a_host_with_both_families_reaches_one_with_ipv4() {
    let cluster = Cluster::new(2);
    cluster.hosts[0].sh("ip address add fd00::1/64 dev eth0 nodad");
    cluster.job(2, "exchange").flags(["--no-pshm"]).run().succeeded();
}

#[test]
fn hosts_on_different_subnets_use_the_router() {
    Cluster::routed().exchange(1);
}

#[test]
fn a_host_behind_nat_is_named_at_the_start() {
    let cluster = Cluster::behind_nat();
    let ended = cluster.job(1, "exchange").env("GASLINE_PEER_TIMEOUT", "2").run();
    ended.exited(1).said_only(&[
        "cannot use the udp conduit",
        "rank 1 on host1",
        "10.0.1.2",
        "NAT",
    ]);
}

#[test]
fn a_host_behind_nat_is_reached_by_another_network() {
    let cluster = Cluster::behind_nat();
    cluster.plug("eth1", |host| format!("10.1.0.{}/24", host + 1));
    cluster.exchange(2);
}

#[test]
fn names_that_resolve_to_loopback_or_not_at_all_do_no_harm() {
    let cluster = Cluster::new(2);
    let names = cluster.scratch.file("hosts", "127.0.0.1 localhost\n127.0.1.1 host0\n");
    cluster.everywhere(&format!("mount --bind {} /etc/hosts", names.display()));
    assert!(cluster.hosts[0].sh("getent hosts $(hostname)").starts_with("127.0.1.1"));
    cluster.exchange(1);
}

#[test]
fn container_bridges_that_lead_nowhere_are_passed_over() {
    let cluster = Cluster::new(2);
    for (number, host) in cluster.hosts.iter().enumerate() {
        // The larger MTU makes both bridges look better than the real network.
        for (bridge, address) in [(0, "172.17.0.1".into()), (1, format!("172.18.0.{}", number + 1))]
        {
            host.sh(&format!(
                "ip link add docker{bridge} up mtu 9000 type bridge
                 ip link add port{bridge} up mtu 9000 master docker{bridge} type veth \
                     peer name inner{bridge} mtu 9000
                 ip link set inner{bridge} up; ip address add {address}/16 dev docker{bridge}"
            ));
        }
    }
    cluster.exchange(2);
    assert!(cluster.hosts.iter().all(|host| host.sent("eth0") > BULK));
}

#[test]
fn ranks_spread_over_interfaces_on_one_subnet_or_two() {
    for (first, second) in [
        ("10.0.0.1#/24", "10.0.0.2#/24"),
        ("10.0.0.1#/24", "10.0.1.1#/24"),
        ("fd00::1#/64 nodad", "fd00::2#/64 nodad"),
    ] {
        let cluster = Cluster::with(2, |host| first.replace('#', &host.to_string()));
        cluster.plug("eth1", |host| second.replace('#', &host.to_string()));
        cluster.exchange(2);
        for host in &cluster.hosts {
            let sent = ["eth0", "eth1"].map(|interface| host.sent(interface));
            assert!(
                sent[0].min(sent[1]) > BULK.max(sent[0].max(sent[1]) / 2),
                "{second}: {sent:?}"
            );
        }
    }
}

#[test]
fn the_user_may_choose_an_interface() {
    for (variable, choice, subnet) in [
        ("GASLINE_IFACE", "eth1", 0),
        ("GASLINE_IFACE", "10.0.0.128/25", 0),
        ("GASNET_WORKERIP", "10.0.1.0", 1),
    ] {
        let cluster = Cluster::new(2);
        cluster.plug("eth1", |host| format!("10.0.{subnet}.{}/24", host + 201));
        cluster.job(2, "exchange").env(variable, choice).run().succeeded();
        for host in &cluster.hosts {
            assert!(host.sent("eth1") > BULK && host.sent("eth0") < BULK / 10, "{choice}");
        }
    }
}

#[test]
fn a_choice_that_cannot_work_is_explained() {
    let cluster = Cluster::new(2);
    for (choice, explanation) in
        [("eth7", "matches no interface that is up; this host has"), ("lo", "network in common")]
    {
        let ended = cluster.job(1, "exchange").env("GASLINE_IFACE", choice).run();
        let explained =
            ended.stderr.contains("GASLINE_IFACE") && ended.stderr.contains(explanation);
        ended.exited(1).check(explained, "did not explain");
    }
    for (choice, explanation) in [("10.9.0.0", "this host has"), ("eth0", "such as 192.168.0.0")] {
        let ended = cluster.job(1, "exchange").env("GASNET_WORKERIP", choice).run();
        ended.exited(1).said_only(&["GASNET_WORKERIP", explanation]);
    }
}

#[test]
fn a_job_on_one_host_keeps_to_loopback() {
    let cluster = Cluster::new(1);
    let job = cluster.job(2, "steady").arg(cluster.scratch.path().join("finish"));
    let mut running = job.flags(["--conduit", "udp", "--no-pshm"]).start();
    running.wait_for_output("ready", 2);
    // The sockets that only send are opened once a route has been used a few times.
    running.wait_until(|_| cluster.hosts[0].sh("ss -Hun state established").lines().count() >= 2);
    let sockets = cluster.hosts[0].sh("ss -Htuan");
    let local = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let only_sends = fields[..2] == ["udp", "ESTAB"] && fields[5].starts_with("127.0.0.1:");
        fields[4].starts_with(if only_sends { "127.255.255.255:" } else { "127.0.0.1:" })
    };
    assert!(sockets.lines().count() >= 6 && sockets.lines().all(local), "{sockets}");
    cluster.scratch.file("finish", "");
    running.wait().succeeded();
}
