//! Hosts made of namespaces. They are joined only to each other, and vanish with the test.

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use gasline_tests::{Ended, Host, Job, Running, Scratch, program};

/// What these tests do to a host's network.
pub trait Network {
    /// Drops the arriving packets that match an nftables expression, in place of any earlier rule.
    fn lose(&self, packets: &str);
    /// The bytes that have left by an interface.
    fn sent(&self, interface: &str) -> u64;
    /// Whether the kernel has had to fragment or reassemble anything.
    fn saw_fragments(&self) -> bool;
}

impl Network for Host {
    #[track_caller]
    fn lose(&self, packets: &str) {
        self.sh(&format!(
            "nft 'flush ruleset; table inet test {{ chain input {{ \
             type filter hook input priority 0; {packets} drop; }}; }}'"
        ));
    }

    fn sent(&self, interface: &str) -> u64 {
        let table = self.sh("cat /proc/net/dev");
        let row = table.lines().find_map(|row| row.trim().strip_prefix(&format!("{interface}:")));
        row.unwrap().split_whitespace().nth(8).unwrap().parse().unwrap()
    }

    fn saw_fragments(&self) -> bool {
        !self.sh("nstat -as '*FragCreates' '*ReasmReqds' | tail -n +2").is_empty()
    }
}

/// Hosts `host0`, `host1` and so on, each with an `eth0` on one switch.
pub struct Cluster {
    pub hosts: Vec<Host>,
    /// Has the bridge `switch`, with a port `INTERFACE-N` for each interface of host N. The
    /// launcher runs here, and reaches the hosts without the network.
    pub switch: Host,
    pub scratch: Scratch,
    rsh: PathBuf,
}

impl Cluster {
    /// Hosts with the addresses 10.0.0.1, 10.0.0.2 and so on.
    pub fn new(hosts: usize) -> Self {
        Self::with(hosts, |host| format!("10.0.0.{}/24", host + 1))
    }

    /// `address` gives the arguments of `ip address add` for each host.
    pub fn with(hosts: usize, address: impl Fn(usize) -> String) -> Self {
        let hosts: Vec<_> = (0..hosts).map(|host| Host::new(&format!("host{host}"))).collect();
        let cases = hosts.iter().enumerate().map(|(number, host)| {
            format!("host{number}) exec {} sh -c \"$2\";;\n", host.entry().join(" "))
        });
        let scratch = Scratch::default();
        let rsh = scratch
            .file("rsh", format!("#!/bin/sh\ncase $1 in\n{}esac\n", cases.collect::<String>()));
        std::fs::set_permissions(&rsh, PermissionsExt::from_mode(0o755)).unwrap();
        let cluster = Self { hosts, switch: Host::new("switch"), scratch, rsh };
        cluster.switch.sh("ip link add switch up type bridge mcast_snooping 0");
        cluster.plug("eth0", address);
        cluster
    }

    /// Two hosts, 10.0.0.2 and 10.0.1.2, between whose subnets the switch routes.
    pub fn routed() -> Self {
        let cluster = Self::with(2, |host| format!("10.0.{host}.2/24"));
        cluster
            .switch
            .sh("ip address add 10.0.0.1/24 dev switch; ip address add 10.0.1.1/24 dev switch
             echo 1 >/proc/sys/net/ipv4/ip_forward");
        for (number, host) in cluster.hosts.iter().enumerate() {
            host.sh(&format!("ip route add 10.0.0.0/16 via 10.0.{number}.1"));
        }
        cluster
    }

    /// The same, but the second host's packets get the router's address, and only answers reach it.
    pub fn behind_nat() -> Self {
        let cluster = Self::routed();
        cluster.switch.sh(
            "echo 0 | tee /proc/sys/net/ipv4/conf/*/send_redirects
             nft 'table ip test {
                 chain out { type nat hook postrouting priority 100; ip saddr 10.0.1.2 masquerade; }
                 chain in { type filter hook forward priority 0; ip daddr 10.0.1.2 ct state new drop; }
             }'",
        );
        cluster
    }

    /// Gives every host one more interface on the switch.
    pub fn plug(&self, name: &str, address: impl Fn(usize) -> String) {
        for (number, host) in self.hosts.iter().enumerate() {
            self.switch.sh(&format!(
                "ip link add {name}-{number} up master switch type veth peer name {name} netns {}",
                host.id()
            ));
            host.sh(&format!(
                "ip link set {name} addrgenmode none; ip link set {name} up
                 ip address add {} dev {name}",
                address(number)
            ));
        }
    }

    /// Runs a shell script on every host.
    #[track_caller]
    pub fn everywhere(&self, script: &str) {
        for host in &self.hosts {
            host.sh(script);
        }
    }

    /// A job with `each` ranks on every host, and no choice of conduit.
    pub fn job(&self, each: u32, workload: &str) -> Job {
        let names: Vec<_> =
            (0..self.hosts.len()).map(|host| format!("host{host}:{each}")).collect();
        Job::new(each * self.hosts.len() as u32, program("network-ranks"))
            .flags(["--stats", "--hosts", &names.join(","), "--rsh", self.rsh.to_str().unwrap()])
            .under(self.switch.entry())
            .arg(workload)
    }

    /// Has every rank exchange checked data with every other.
    #[track_caller]
    pub fn exchange(&self, each: u32) -> Ended {
        let ended = self.job(each, "exchange").run();
        ended.succeeded().printed("done over udp", each as usize * self.hosts.len());
        ended
    }

    /// Starts one rank on each host, with a peer timeout, and waits until they have talked.
    /// `steady` goes on until [`finish`](Self::finish).
    #[track_caller]
    pub fn start(&self, workload: &str, timeout: &str) -> Running {
        let job = self.job(1, workload).arg(self.scratch.path().join("finish"));
        let mut running = job.env("GASLINE_PEER_TIMEOUT", timeout).start();
        running.wait_for_output("ready", self.hosts.len());
        running
    }

    /// Lets a `steady` job end, and checks that it ends well.
    #[track_caller]
    pub fn finish(&self, running: Running) -> Ended {
        self.scratch.file("finish", "");
        let ended = running.wait();
        ended.succeeded().printed("done over udp", self.hosts.len());
        ended
    }
}

/// The sum over the ranks of a counter that `--stats` printed.
#[track_caller]
pub fn total(ended: &Ended, counter: &str) -> u64 {
    let words: Vec<_> = ended.stderr.split([' ', ',', '=', '\n', ';']).collect();
    let values = words.windows(2).filter(|pair| pair[0] == counter);
    let values: Vec<u64> = values.filter_map(|pair| pair[1].parse().ok()).collect();
    ended.check(!values.is_empty(), &format!("printed no counter {counter}"));
    values.iter().sum()
}
