//! The ofi conduit. The ibv tests also run `verbs;ofi_rxm` in their virtual machine.

#[expect(dead_code, reason = "the network tests use the rest")]
#[path = "../network/cluster.rs"]
mod cluster;
mod conduit;
mod conformance;
mod jobs;

const PROVIDERS: [&str; 3] = ["tcp;ofi_rxm", "sockets", "udp;ofi_rxd"];
