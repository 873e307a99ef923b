//! The ofi conduit. The conformance suite also runs on each provider, and the ibv tests run
//! `verbs;ofi_rxm` in their virtual machine.

#[expect(dead_code, reason = "the network tests use the rest")]
#[path = "../network/cluster.rs"]
mod cluster;
mod conduit;
mod jobs;
