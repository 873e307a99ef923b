//! Networks that are lossy, narrow or crowded.

use gasline_tests::{Job, program};

use crate::cluster::{Cluster, Network, total};

/// Without this a burst crosses a virtual link whole, and is lost or kept whole.
const ONE_BY_ONE: &str = "ip link set eth0 gso_max_segs 1";

#[test]
fn a_clean_network_loses_nothing() {
    let ended = Cluster::new(2).exchange(2);
    assert!(total(&ended, "datagrams") > 1000);
    assert_eq!(["retransmits", "drops", "splits"].map(|name| total(&ended, name)), [0; 3]);
}

#[test]
fn loss_is_repaired() {
    let cluster = Cluster::new(2);
    cluster.hosts[0].sh(ONE_BY_ONE);
    for percent in [1, 5, 20] {
        let share = format!("meta l4proto udp numgen random mod 100 < {percent}");
        cluster.hosts.iter().for_each(|host| host.lose(&share));
        assert!(total(&cluster.exchange(2), "retransmits") > 0);
    }
}

#[test]
fn loss_is_repaired_with_the_least_buffering() {
    let cluster = Cluster::new(2);
    cluster.hosts.iter().for_each(|host| host.lose("meta l4proto udp numgen random mod 100 < 2"));
    let ended = cluster.job(1, "exchange").env("GASLINE_SMALL_BUFFERS", "1").run();
    assert!(total(ended.succeeded(), "retransmits") > 0);
}

#[test]
fn datagrams_fit_the_smaller_interface() {
    let cluster = Cluster::new(2);
    cluster.hosts[1].sh("ip link set eth0 mtu 1280");
    cluster.everywhere(ONE_BY_ONE);
    let ended = cluster.exchange(1);
    assert_eq!(["retransmits", "splits"].map(|name| total(&ended, name)), [0; 2]);
    assert!(!cluster.hosts.iter().any(|host| host.saw_fragments()));
}

#[test]
fn datagrams_fit_the_route() {
    let cluster = Cluster::new(2);
    cluster.everywhere("ip route change 10.0.0.0/24 dev eth0 mtu 1280");
    cluster.everywhere(ONE_BY_ONE);
    cluster.switch.sh("ip link set eth0-0 mtu 1280");
    assert_eq!(total(&cluster.exchange(1), "splits"), 0);
}

#[test]
fn a_narrow_link_that_nothing_reports_is_discovered() {
    let cluster = Cluster::new(2);
    cluster.everywhere(ONE_BY_ONE);
    cluster.switch.sh("ip link set eth0-0 mtu 1280; ip link set eth0-1 mtu 1280");
    assert!(total(&cluster.exchange(1), "splits") > 0);
    assert!(!cluster.hosts.iter().any(|host| host.saw_fragments()));
}

#[test]
fn eight_hosts_flood_one() {
    let cluster = Cluster::new(9);
    // Policing stands in for a switch whose queue overflows.
    cluster.hosts[0].lose("meta l4proto udp limit rate over 40 mbytes/second burst 64 kbytes");
    let ended = cluster.job(1, "flood").run();
    ended.succeeded().printed("done over udp", 9);
    assert!(total(&ended, "retransmits") < total(&ended, "datagrams") / 2);
}

#[test]
fn a_job_of_256_ranks_in_16_neighbourhoods_runs() {
    let job = Job::new(256, program("network-ranks")).arg("sparse");
    let ended = job.flags(["--conduit", "udp", "--pshm-size", "16"]).run();
    ended.succeeded().printed("done over udp", 256);
}
