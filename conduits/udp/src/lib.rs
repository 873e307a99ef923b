//! The conduit over UDP, for any IPv4 or IPv6 network.
//!
//! `proto` is the reliable protocol, free of I/O. `nic` and `directory` work out which routes may
//! lead to a peer, `socket` moves datagrams, and `lookout` reports silent peers.

mod conduit;
mod connected;
mod directory;
mod link;
mod lookout;
mod nic;
mod open;
mod proto;
mod socket;
mod sys;
mod trial;

use gasline_conduit::Driver;
#[cfg(fuzzing)]
pub use proto::fuzz;

/// The udp conduit.
pub const DRIVER: Driver = Driver { name: "udp", probe: open::probe, open: open::open };
