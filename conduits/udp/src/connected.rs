//! Connected sockets for the few routes that carry most of a rank's traffic.
//!
//! The kernel remembers the route of a connected socket, which takes an eighth off a round trip on
//! loopback. These only send; everything arrives at the rank's one socket.

use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use crate::directory::Route;

/// Bounds the descriptors in use.
pub const SLOTS: usize = 8;
/// By how many sends a route must lead the others of its slot to earn a socket.
const EARNED: u8 = 100;

#[derive(Default)]
struct Slot {
    route: Option<Route>,
    lead: u8,
    socket: Option<OwnedFd>,
}

/// A small cache, in which each slot follows the majority of its sends.
#[derive(Default)]
pub struct ConnectedSockets {
    slots: [Slot; SLOTS],
}

impl ConnectedSockets {
    /// Counts a send by `route`, and gives its socket if it has earned one and `open` made it.
    pub fn socket(
        &mut self,
        route: &Route,
        open: impl FnOnce() -> Option<OwnedFd>,
    ) -> Option<BorrowedFd<'_>> {
        // In a narrow range of ports, peers on different hosts have the same ones.
        let host = match route.to.ip() {
            IpAddr::V4(ip) => ip.octets()[3],
            IpAddr::V6(ip) => ip.octets()[15],
        };
        let slot = &mut self.slots[(usize::from(route.to.port()) + usize::from(host)) % SLOTS];
        if slot.route.as_ref() != Some(route) {
            match slot.lead.checked_sub(1) {
                Some(lead) => slot.lead = lead,
                None => *slot = Slot { route: Some(*route), lead: 1, socket: None },
            }
            return None;
        }
        slot.lead = slot.lead.saturating_add(1);
        if slot.lead == EARNED && slot.socket.is_none() {
            slot.socket = open();
        }
        slot.socket.as_ref().map(AsFd::as_fd)
    }
}
