//! Whether the network still owes anyone something on this rank's behalf.

use super::Net;
use super::link::Link;

impl Net {
    /// Whether all that has been sent has arrived, or will without this rank's help. It does not
    /// wait long for a lock, and a channel that stays locked counts as busy.
    pub fn is_delivered(&self) -> bool {
        let is_delivered = |link: &Link| !link.has_unsent() && link.conduit.is_drained();
        self.channels.iter().all(|channel| channel.inspect(is_delivered) == Some(true))
    }
}
