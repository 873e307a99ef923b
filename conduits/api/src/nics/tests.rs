//! The choice on made-up hosts.

use std::ops::Range;
use std::path::PathBuf;

use super::*;

/// A sysfs tree with NUMA nodes of 16 CPUs in two sockets, and a NIC on each node of `nodes`.
struct Host {
    root: PathBuf,
    nics: usize,
}

impl Host {
    fn new(name: &str, node_count: usize, nodes: &[usize]) -> Self {
        let root = std::env::temp_dir().join(format!("gasline-{name}-{}", std::process::id()));
        let write = |path: String, text: String| {
            std::fs::create_dir_all(root.join(&path).parent().unwrap()).unwrap();
            std::fs::write(root.join(path), text + "\n").unwrap();
        };
        let cpus = |node: usize| format!("{}-{}", 16 * node, 16 * node + 15);
        for node in 0..node_count {
            let distance = |other: usize| match 2 * other / node_count == 2 * node / node_count {
                _ if other == node => "10",
                true => "12",
                false => "32",
            };
            let distances = Vec::from_iter((0..node_count).map(distance)).join(" ");
            write(format!("devices/system/node/node{node}/distance"), distances);
            write(format!("devices/system/node/node{node}/cpulist"), cpus(node));
        }
        for (nic, node) in nodes.iter().enumerate() {
            write(format!("class/cxi/cxi{nic}/device/numa_node"), node.to_string());
            write(format!("class/cxi/cxi{nic}/device/local_cpulist"), cpus(*node));
        }
        Self { root, nics: nodes.len() }
    }

    /// For ranks that are bound to these CPUs, the NIC of each channel that they open.
    fn choices(&self, ranks: impl IntoIterator<Item = Range<usize>>) -> Vec<Vec<usize>> {
        let nics = |cpus: Range<usize>| {
            let sysfs = Sysfs { root: self.root.clone(), cpus: cpus.collect() };
            assert_eq!(sysfs.drivers(), vec!["cxi"; self.nics]);
            let nic =
                |name: String| Nic::new(&name, "cxi", None, 0, sysfs.distance(&sysfs.named(&name)));
            (0..self.nics).map(|number| nic(format!("cxi{number}"))).collect()
        };
        let all: Vec<Vec<Nic>> = ranks.into_iter().map(nics).collect();
        let hosts = vec![0; all.len()];
        let choice = |rank| {
            let spread = Survey::new(rank, &hosts, all.clone(), true).spread();
            (0..spread.channels).map(|channel| spread.nic(channel)).collect()
        };
        (0..all.len()).map(choice).collect()
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir_all(&self.root);
    }
}

fn core(cpu: usize) -> Range<usize> {
    cpu..cpu + 1
}

#[test]
fn ranks_take_the_nic_of_their_node_on_a_host_with_four() {
    // Neither names nor ranks follow the order of the nodes.
    let host = Host::new("four", 4, &[3, 1, 0, 2]);
    assert_eq!(host.choices([48, 0, 16, 32].map(core)), [[0], [2], [1], [3]]);
    let full = host.choices((0..64).map(core)).concat();
    assert_eq!(full, [2, 1, 3, 0].map(|nic| [nic; 16]).concat());
    assert_eq!(host.choices([0..32, 32..64]), [[1, 2], [0, 3]]);
    assert_eq!(host.choices([core(0)]), [[2, 1, 0, 3]]);
    // Ranks that crowd one node still use every NIC, the nearer first.
    assert_eq!(host.choices((0..4).map(core)), [[2], [1], [0], [3]]);
}

#[test]
fn ranks_share_the_nics_of_their_socket_evenly_on_a_host_with_eight() {
    let nodes = [0, 0, 2, 2, 5, 5, 7, 7];
    let host = Host::new("eight", 8, &nodes);
    // Ranks alternate between the sockets, and half of the nodes have no NIC.
    let cpus = Vec::from_iter((0..128).map(|rank| rank % 2 * 64 + rank / 2));
    let chosen = host.choices(cpus.iter().copied().map(core)).concat();
    for (nic, node) in nodes.into_iter().enumerate() {
        let users = Vec::from_iter(cpus.iter().zip(&chosen).filter(|it| *it.1 == nic));
        assert_eq!(users.len(), 16);
        assert!(users.iter().all(|(cpu, _)| *cpu / 64 == node / 4));
        assert_eq!(users.iter().filter(|(cpu, _)| *cpu / 16 == node).count(), 8);
    }
    for ranks in 1..=9 {
        let mut used = host.choices((0..ranks).map(|rank| core(14 * rank))).concat();
        used.sort_unstable();
        used.dedup();
        assert_eq!(used.len(), 8, "{ranks} ranks");
    }
}

/// Each host has one rank, whose NICs are written `name network grade [address]`.
fn survey(rank: usize, hosts: &[&[&str]], are_adapters: bool) -> Survey<'static> {
    let nic = |text: &&str| {
        let words = Vec::from_iter(text.split(' '));
        let ip = words.get(3).map(|ip| ip.parse().unwrap());
        Nic::new(words[0], words[1], ip, words[2].parse().unwrap(), 0)
    };
    let nics = hosts.iter().map(|nics| nics.iter().map(nic).collect()).collect();
    Survey::new(rank, &[0, 1, 2][..hosts.len()], nics, are_adapters)
}

/// The names of each rank's rails.
fn rails(hosts: &[&[&str]], are_adapters: bool) -> Vec<String> {
    let names = |rank: usize| {
        let rails = survey(rank, hosts, are_adapters).rails();
        rails.into_iter().map(|at| &hosts[rank][at][..1]).collect()
    };
    (0..hosts.len()).map(names).collect()
}

#[test]
fn rails_are_paired_by_network_and_then_by_name() {
    let both: &[&str] = &["a red 1", "b blue 1"];
    assert_eq!(rails(&[both, &["a blue 1", "b red 1"]], true), ["ab", "ba"]);
    assert_eq!(rails(&[both, &["b blue 1"]], true), ["b", "b"], "a port is down");
    let with_storage: &[&str] = &["a storage 9", "b red 1", "c blue 1"];
    assert_eq!(rails(&[with_storage, both], true), ["bc", "ab"]);
    let alike: &[&str] = &["a ib 1", "b ib 1", "c ib 1"];
    assert_eq!(rails(&[alike, &alike[1..]], true), ["bc", "bc"]);
    assert_eq!(rails(&[alike, &["x ib 1", "y ib 1"]], true), ["ab", "xy"]);
}

#[test]
fn fast_routed_adapters_beat_a_shared_management_network() {
    let hosts: [&[&str]; 2] =
        [&["a admin 25", "b net1 400", "c net2 400"], &["a admin 25", "b net3 400", "c net4 400"]];
    assert_eq!(rails(&hosts, true), ["bc", "bc"]);
    assert_eq!(rails(&hosts, false), ["a", "a"]);
}

#[test]
fn interfaces_count_once_and_bridges_and_slow_networks_are_passed_over() {
    let bridge = "d docker 10 172.17.0.1";
    let one = [bridge, "a v4 10", "a v6 10", "b v4 10", "c other 10", "s slow 1"];
    let two = ["s slow 1", "c other 10", bridge, "a v6 10", "a v4 10"];
    assert_eq!(rails(&[&one, &two], false), ["ac", "ac"]);
    let racks: [&[&str]; 3] =
        [&[bridge, "p own 9", "a rack1 1"], &[bridge, "a rack1 1"], &[bridge, "a rack2 1"]];
    assert_eq!(rails(&racks, false), ["a", "a", "a"]);
}

#[test]
fn on_separate_networks_every_rank_opens_all_and_they_start_on_different_ones() {
    let nics = vec![["red", "blue"].map(|name| Nic::new(name, name, None, 0, 0)).to_vec(); 4];
    for (rank, home) in [0, 1, 0, 1].into_iter().enumerate() {
        let spread = Survey::new(rank, &[0; 4], nics.clone(), true).spread();
        assert_eq!((spread.channels, spread.home), (2, home));
        assert_eq!([0, 1, 2].map(|channel| spread.nic(channel)), [0, 1, 0]);
    }
}
