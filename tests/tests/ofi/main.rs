//! The ofi conduit. The ibv tests also run `verbs;ofi_rxm` in their virtual machine.

mod c_library;
#[expect(dead_code, reason = "the network tests use the rest")]
#[path = "../network/cluster.rs"]
mod cluster;
mod conduit;
mod conformance;
mod jobs;
mod nics;
mod other_jobs;
mod registration;
mod slow_links;
mod stand_in;
mod starts;

const PROVIDERS: [&str; 3] = ["tcp;ofi_rxm", "sockets", "udp;ofi_rxd"];
