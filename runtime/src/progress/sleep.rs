//! Sleeping on the doorbell, the launcher and the network at once.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use gasline_conduit::Sleep;
use gasline_pshm::{Class, Reasons};
use nix::poll::{PollFd, PollFlags, ppoll};

use crate::runtime::Runtime;

/// Every reason to wake a rank.
pub(super) const EVERYTHING: Reasons = Reasons::of(Class::System)
    .or(Reasons::of(Class::Request))
    .or(Reasons::of(Class::Reply))
    .or(Reasons::SIGNAL)
    .or(Reasons::TIMER);

impl Runtime {
    /// Returns whether the whole of `limit` passed.
    pub(super) fn sleep(&'static self, on_network: bool, limit: Duration) -> bool {
        let (mut network, mut timeout) = (Vec::new(), limit);
        if on_network && self.net.is_open {
            let Sleep::Until { readable, timeout: timer } = self.prepare_network_sleep() else {
                return false;
            };
            (network, timeout) = (readable, timer.map_or(limit, |timer| timer.min(limit)));
        }
        let control = self.job.control_fd();
        // SAFETY: a conduit's descriptors stay open until it closes, after the last sleep.
        let network = network.into_iter().map(|raw| unsafe { BorrowedFd::borrow_raw(raw) });
        let all = [self.pshm.doorbell()].into_iter().chain(control).chain(network);
        let mut watched: Vec<PollFd> = all.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        // An error can only be a signal, which is a waking like any other.
        let ready = ppoll(&mut watched, Some(timeout.into()), None);
        if watched[0].any() == Some(true) {
            self.pshm.hear();
        }
        if control.is_some() && watched[1].any() == Some(true) {
            self.obey_launcher();
        }
        ready == Ok(0) && timeout == limit
    }
}
