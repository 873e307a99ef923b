//! What the devices report of their own accord: a port that goes down, or a fatal fault.

use std::time::{Duration, Instant};

use gasline_conduit::{Error, Result};

use super::Ibv;
use super::verbs::sys;

/// How long a port may be down. A link that flaps comes back sooner, and the adapters try for longer.
const MOST_DOWN: Duration = Duration::from_secs(5);

impl Ibv {
    /// Reads the devices' events, and fails if a port with connections has been down for too long.
    #[cold]
    pub(super) fn check_ports(&mut self) -> Result<()> {
        for port in self.rails.iter().map(|rail| &rail.port) {
            while let Some(event) = port.device.next_event() {
                let part = match event {
                    sys::IBV_EVENT_DEVICE_FATAL => "adapter",
                    sys::IBV_EVENT_CQ_ERR => "completion queue",
                    sys::IBV_EVENT_SRQ_ERR => "receive queue",
                    _ => continue,
                };
                return Err(Error::Local(format!("the {part} of {port} has failed; see dmesg")));
            }
        }
        // The ports and channels of one device share its events, so each port is asked.
        for (index, rail) in self.rails.iter_mut().enumerate() {
            let events = rail.port.device.events_taken();
            let has_news = std::mem::replace(&mut rail.events_seen, events) != events;
            let fault = (has_news || rail.down_since.is_some()).then(|| rail.port.fault());
            let Some(fault) = fault.flatten() else {
                rail.down_since = None;
                continue;
            };
            let since = rail.down_since.get_or_insert_with(|| {
                self.log.push(fault.clone());
                Instant::now()
            });
            let is_used = || {
                self.peers.iter().any(|peer| peer.links[index].is_some())
                    || self.connections.attempts.keys().any(|id| id.rail == index)
            };
            if since.elapsed() >= MOST_DOWN.min(self.settings.peer_timeout) && is_used() {
                return Err(Error::Local(fault));
            }
        }
        Ok(())
    }
}
