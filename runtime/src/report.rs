//! What a rank says about itself: its counters, and what it is waiting for.

use gasline_pshm::Class;

use crate::runtime::Runtime;
use crate::sync::try_lock;

impl Runtime {
    /// For each path, `pshm` and the conduit if it is open, its named counts. Shared memory counts
    /// the messages that it has delivered to this rank; direct copies are not counted.
    #[doc(hidden)]
    pub fn counters(&self) -> Vec<(&'static str, Vec<(&'static str, u64)>)> {
        let [requests, replies, system] = Class::ALL.map(|class| self.pshm.received(class));
        let pshm = vec![
            ("messages", requests.0 + replies.0 + system.0),
            ("bytes", requests.1 + replies.1 + system.1),
            ("requests", requests.0),
            ("replies", replies.0),
        ];
        let mut paths = vec![("pshm", pshm)];
        paths.extend(self.net.is_open.then(|| (self.conduit, self.net.counters())));
        paths.extend(self.devices.is_used().then(|| ("cuda", self.devices.counters())));
        paths
    }

    /// The lines of `--stats`.
    pub(crate) fn stats(&self) -> String {
        let line = |(path, counts): (_, Vec<_>)| {
            let counts: String = counts.iter().map(|(name, n)| format!(" {name}={n}")).collect();
            format!("gasline: rank {} stats: {path}{counts}\n", self.rank)
        };
        self.counters().into_iter().map(line).collect()
    }

    /// The lines of a hang report. It does not wait long for a lock.
    pub(crate) fn waiting_for(&self) -> Vec<String> {
        let mut lines = self.unfinished_collectives();
        lines.extend(self.net.waiting_for());
        lines.extend(self.devices.waiting_for());
        let mut notes =
            try_lock(&self.progress.notes).map(|notes| notes.clone()).unwrap_or_default();
        let neighbour = |place: usize| ("room for a message", self.topology.neighbours[place]);
        notes.extend(self.backlog.waits_for().into_iter().map(neighbour));
        notes.sort_unstable();
        notes.dedup();
        lines.extend(notes.iter().map(|(what, rank)| format!("waiting for {what} at rank {rank}")));
        if self.has_client_messages() {
            lines.push("has messages whose handlers it has not run".into());
        }
        lines
    }
}
