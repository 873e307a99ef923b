//! Jobs on a network that loses packets.

use crate::Job;

impl Job {
    /// Runs everything so far [`offline`](Self::offline), where `percent` of UDP packets are lost.
    pub fn lossy(self, percent: u32) -> Self {
        let script = format!(
            "nft 'table inet test {{ chain input {{ type filter hook input priority 0;
             meta l4proto udp numgen random mod 100 < {percent} drop; }}; }}' && exec \"$@\""
        );
        self.under(["sh", "-c", &script, "sh"]).offline()
    }
}
