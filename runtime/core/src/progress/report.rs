//! What a rank says about itself: its counters, and what it is waiting for.

use gasline_pshm::Class;

use super::ProgressEngine;

impl ProgressEngine {
    /// For each path, `pshm` and the conduit if it is open, its named counts. Shared memory counts
    /// the messages that it has delivered to this rank; direct copies are not counted.
    pub fn counters(&self) -> Vec<(&'static str, Vec<(&'static str, u64)>)> {
        let [requests, replies, system] = Class::ALL.map(|class| {
            let (records, bytes) = self.pshm.received(class);
            (records + self.am.own_count(class), bytes)
        });
        let pshm = vec![
            ("messages", requests.0 + replies.0 + system.0),
            ("bytes", requests.1 + replies.1 + system.1),
            ("requests", requests.0),
            ("replies", replies.0),
            ("by_inbox", Class::ALL.map(|class| self.pshm.received_by_inbox(class)).iter().sum()),
        ];
        let mut paths = vec![("pshm", pshm)];
        paths.extend(self.net.is_open.then(|| (self.net.name, self.net.counters())));
        paths.extend(
            self.transport.regions.has_devices().then(|| ("cuda", self.devices.counters())),
        );
        paths
    }

    /// The lines of `--stats`.
    pub fn stats(&self) -> String {
        let line = |(path, counts): (_, Vec<_>)| {
            let counts: String = counts.iter().map(|(name, n)| format!(" {name}={n}")).collect();
            format!("gasline: rank {} stats: {path}{counts}\n", self.transport.rank)
        };
        self.counters().into_iter().map(line).collect()
    }

    /// The lines of a hang report. It does not wait long for a lock.
    pub fn waiting_for(&self) -> Vec<String> {
        let mut lines = self.reporter.get().map(|report| report()).unwrap_or_default();
        lines.extend(self.collectives.waiting_for());
        lines.extend(self.transport.waiting_for());
        lines.extend(self.devices.waiting_for());
        if self.transport.has_messages() {
            lines.push("has messages whose handlers it has not run".into());
        }
        lines
    }
}
