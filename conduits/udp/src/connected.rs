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

/// The same for a slot's first socket, which displaces none. Rare sends gain most, since they would
/// look their route up in cold memory.
const FIRST_EARNED: u8 = 4;

#[derive(Default)]
struct Slot {
    route: Option<Route>,
    lead: u8,
    socket: Option<OwnedFd>,
    has_opened: bool,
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
                None => (slot.route, slot.lead, slot.socket) = (Some(*route), 1, None),
            }
            return None;
        }
        slot.lead = slot.lead.saturating_add(1);
        let earned = if slot.has_opened { EARNED } else { FIRST_EARNED };
        if slot.lead == earned && slot.socket.is_none() {
            slot.socket = open();
            slot.has_opened = true;
        }
        slot.socket.as_ref().map(AsFd::as_fd)
    }
}

#[test]
fn routes_that_take_turns_at_a_slot_open_one_socket_until_one_leads_for_long() {
    let mut sockets = ConnectedSockets::default();
    let mut opened = Vec::new();
    for (nth, sends) in [10, 30, 30, 30, 200].into_iter().enumerate() {
        let to = ([127, 0, 0, 1], (nth % 2 * SLOTS) as u16).into();
        for _ in 0..sends {
            sockets.socket(&Route { to, from: None, mtu: 1500 }, || {
                opened.push(nth);
                Some(std::io::pipe().unwrap().0.into())
            });
        }
    }
    assert_eq!(opened, [0, 4]);
}
