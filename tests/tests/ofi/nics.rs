//! Which interfaces and ports a job uses.

use gasline_tests::{Job, program};

use crate::cluster::Cluster;
use crate::cluster::Network;
use crate::jobs::{on, refused};
use crate::{PROVIDERS, c_library};

const INTERFACES: [&str; 3] = ["eth0", "eth1", "eth2"];

/// Runs `job`, and gives the KiB that the first host sent on each interface.
fn sent(cluster: &Cluster, job: Job) -> [u64; 3] {
    let before = INTERFACES.map(|name| cluster.hosts[0].sent(name));
    job.run().succeeded();
    std::array::from_fn(|at| (cluster.hosts[0].sent(INTERFACES[at]) - before[at]) >> 10)
}

#[test]
fn large_transfers_are_striped_over_the_networks_that_hosts_share() {
    let cluster = Cluster::new(2);
    // The second network is eth1 on one host and eth2 on the other, and the rest lead nowhere.
    cluster.plug("eth1", |host| ["10.1.0.1/24", "10.8.0.2/24"][host].into());
    cluster.plug("eth2", |host| ["10.9.0.1/24", "10.1.0.2/24"][host].into());
    cluster.everywhere(
        "ip link add aaa0 up type veth peer name aaa1; ip link set aaa1 up
         ip address add 10.0.0.129/32 dev aaa0",
    );
    for provider in PROVIDERS {
        let [first, second, third] = sent(&cluster, on(provider, cluster.job(1, "exchange")));
        let is_even = first > 300 && second > 300 && third < 10;
        assert!(is_even, "{provider}: {first}, {second} and {third} KiB");
    }
    let job = || on(PROVIDERS[0], cluster.job(1, "exchange"));
    let [first, second, _] = sent(&cluster, job().env("GASLINE_IFACE", "10.1.0.0/16"));
    assert!(first < 10 && second > 600, "{first} and {second} KiB");
    refused(job().env("GASLINE_IFACE", "eth7").run(), &["GASLINE_IFACE=eth7", "eth1"]);
    refused(job().env("GASNET_OFI_DEVICE", "eth7").run(), &["GASNET_OFI_DEVICE=eth7", "eth1"]);
}

#[test]
fn the_ranks_of_a_host_start_on_different_networks() {
    let cluster = Cluster::new(2);
    cluster.plug("eth1", |host| format!("10.1.0.{}/24", host + 1));
    let ended = on(PROVIDERS[0], cluster.job(2, "exchange")).run();
    assert_eq!(ended.succeeded().counted("ofi", "channels_used"), 8);
    let [first, second] = ["eth0", "eth1"].map(|name| cluster.hosts[0].sent(name));
    assert!(first < 2 * second && second < 2 * first, "{first} and {second} bytes");
}

#[test]
fn listening_sockets_keep_to_the_range_of_ports() {
    let cluster = Cluster::new(1);
    for (provider, first) in PROVIDERS.into_iter().zip([20000, 20100, 20200]) {
        // Each of four ranks has two endpoints and a port for probes, so none is spare.
        let job = |last: u16| {
            let job = on(provider, cluster.job(4, "idle")).flags(["--no-pshm"]);
            job.env("GASLINE_PORTS", format!("{first}-{last}"))
        };
        let mut running = job(first + 11).start();
        running.wait_for_output("ready", 4);
        let sockets = cluster.hosts[0].sh("ss -Htuln | awk '{ print $5 }' | cut -d: -f2");
        let ports = Vec::from_iter(sockets.lines().map(|port| port.parse::<u16>().unwrap()));
        let is_kept = ports.iter().all(|port| (first..=first + 11).contains(port));
        assert!(is_kept && ports.len() == 12, "{provider}: {ports:?}");
        drop(running);
    }
    let job = on(PROVIDERS[0], Job::new(2, program("network-ranks")).arg("sparse"));
    let job = job.flags(["--no-pshm"]).env("GASLINE_PORTS", "20000-20002");
    let job = job.offline();
    refused(job.run(), &["GASLINE_PORTS=20000-20002", "widen the range"]);
}

/// Pauses after each step of taking a port, as a rank does that loses its processor there.
const SLOW_PORTS: &str = r"
#include <errno.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
static int after_a_pause(int status) {
    int cause = errno;
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    usleep(now.tv_nsec / 100 % 100 * 200);
    errno = cause;
    return status;
}
int bind(int socket, const void *address, unsigned len) {
    return after_a_pause(syscall(SYS_bind, socket, address, len));
}
int listen(int socket, int backlog) { return after_a_pause(syscall(SYS_listen, socket, backlog)); }
";

#[test]
fn ranks_that_try_a_port_at_once_need_none_to_spare() {
    let slow = format!("LD_PRELOAD={}", c_library::build("slow.so", SLOW_PORTS, &[]).display());
    let case = |provider| {
        for _ in 0..4 {
            let job = on(provider, Job::new(8, "env")).flags(["--no-pshm"]).arg(&slow);
            let job = job.arg(program("network-ranks")).arg("sparse");
            job.env("GASLINE_PORTS", "20000-20023").offline().run().succeeded();
        }
    };
    std::thread::scope(|scope| PROVIDERS.map(|provider| _ = scope.spawn(move || case(provider))));
}
