//! The conduit over UDP, for any IPv4 or IPv6 network.
//!
//! It drives the [`reliable`](gasline_conduit::reliable) protocol. `nic` and `directory` work out which routes may
//! lead to a peer, `socket` moves datagrams, and `lookout` reports silent peers.

mod conduit;
mod connected;
mod directory;
mod link;
mod lookout;
mod nic;
mod open;
mod socket;
mod sys;
mod trial;

use gasline_conduit::Driver;

/// The udp conduit.
pub const DRIVER: Driver = Driver { name: "udp", probe: open::probe, open: open::open };
