//! Ranks that differ, and networks that do not work: each runs rightly, or is refused at the start.

use gasline_tests::{Job, program};

use crate::PROVIDERS;
use crate::cluster::{Cluster, Network};
use crate::jobs::on;

/// Two ranks, of which the second has the variables in `settings` too.
fn unlike(provider: &str, settings: &str) -> Job {
    let script = format!("[ $GASLINE_RANK = 0 ] || export {settings}; exec \"$0\" exchange");
    let job = on(provider, Job::new(2, "sh")).flags(["--no-pshm"]);
    job.args(["-c", &script]).arg(program("network-ranks"))
}

#[test]
fn ranks_whose_provider_or_its_limits_differ_are_refused() {
    for (provider, settings, named) in [
        (PROVIDERS[0], "FI_OFI_RXM_EAGER_LIMIT=4096", "has FI_OFI_RXM_EAGER_LIMIT=4096"),
        (PROVIDERS[0], "FI_OFI_RXM_BUFFER_SIZE=262144", "has FI_OFI_RXM_BUFFER_SIZE=262144"),
        (PROVIDERS[0], "FI_OFI_RXM_ENABLE_DYN_RBUF=0", "has no FI_OFI_RXM_ENABLE_DYN_RBUF"),
        (PROVIDERS[2], "FI_OFI_RXD_MAX_UNACKED=2", "has FI_OFI_RXD_MAX_UNACKED=2"),
        (PROVIDERS[0], "FI_PROVIDER=sockets", "set FI_PROVIDER"),
    ] {
        unlike(provider, settings).run().exited(1).said_only(&["rank 0 has", "rank 1 has", named]);
    }
}

#[test]
fn ranks_may_differ_in_what_concerns_only_themselves() {
    let settings = "GASLINE_OFI_INJECT=0 GASLINE_PEER_TIMEOUT=50 GASLINE_PORTS=20000-20099 \
                    FI_TCP_IFACE=lo FI_UNIVERSE_SIZE=64 FI_OFI_RXM_COMP_PER_PROGRESS=8";
    unlike(PROVIDERS[0], settings).offline().run().succeeded().printed("done over ofi", 2);
}

#[test]
fn a_dead_network_is_left_out_and_named_once() {
    let case = |provider, dead: &'static str, network: &'static str| {
        let cluster = Cluster::new(3);
        cluster.plug("eth1", |host| format!("10.1.0.{}/24", host + 1));
        cluster.switch.sh(&format!("ip link set {dead}-2 nomaster"));
        let ended = on(provider, cluster.job(1, "exchange")).run();
        ended.succeeded().printed("done over ofi", 3);
        ended.said(&["warning", "ofi does not use", network, dead, "rank 2 at"]);
    };
    std::thread::scope(|scope| {
        scope.spawn(|| case(PROVIDERS[0], "eth0", "10.0.0.0/24"));
        for provider in PROVIDERS {
            scope.spawn(move || case(provider, "eth1", "10.1.0.0/24"));
        }
    });
}

#[test]
fn a_dead_network_gives_way_to_a_routed_one() {
    let cluster = Cluster::routed();
    cluster.plug("eth1", |host| format!("10.1.0.{}/24", host + 1));
    cluster.hosts[1].lose("ip daddr 10.1.0.2 ct state new");
    let ended = on(PROVIDERS[0], cluster.job(1, "exchange")).run();
    ended.succeeded().said(&["ofi does not use 10.1.0.0/24", "the other direction works"]);
}

#[test]
fn a_host_behind_nat_is_named() {
    let case = |provider| {
        let job = |cluster: &Cluster| on(provider, cluster.job(1, "exchange"));
        let cluster = Cluster::behind_nat();
        let ended = job(&cluster).env("GASLINE_PEER_TIMEOUT", "1").run();
        ended.exited(1).said_only(&["cannot use the ofi conduit", "rank 1 at 10.0.1.2", "NAT"]);
    };
    std::thread::scope(|scope| PROVIDERS.map(|provider| _ = scope.spawn(move || case(provider))));
}

#[test]
fn gasnets_choice_of_device_is_obeyed_on_one_host_too() {
    let cluster = Cluster::new(1);
    let job = |device| {
        let job = on(PROVIDERS[0], cluster.job(2, "idle")).flags(["--no-pshm"]);
        let mut running = job.env("GASNET_OFI_DEVICE", device).start();
        running.wait_for_output("ready", 2);
        running
    };
    let running = job("eth0");
    assert_eq!(cluster.hosts[0].sh("ss -Htln src 10.0.0.1").lines().count(), 4);
    drop(running);
    job("eth7").wait_until(|job| job.stderr().contains("GASNET_OFI_DEVICE=eth7 matches none"));
}
