//! Whether a small operation leaves at once, or is held to share a message with the next.
//!
//! Holding saves a send for each operation of a burst. But the end of the burst then waits for the
//! sender's next poll, or for the progress thread. So the choice follows what the sender did after its
//! last bursts: one that went on to compute has the start of the next few sent at once.

use super::tuning::{BURST_GAP, EAGER, MOST_HELD, PROBATION, WAKE};
use crate::platform::Nanos;

/// A program has different habits for each.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Traffic {
    Requests,
    Transfers,
    /// The data of collectives whose senders go on with no wait.
    Collectives,
    /// What a handler sends. The poll that runs it ends by sending what is held.
    Replies,
}

/// One channel's bursts.
pub struct Packer {
    last_send: Nanos,
    traffic: Traffic,
    /// The operations of this burst after its first: those that have left, and those that are held.
    sent: u64,
    held: u64,
    /// For each kind of traffic, the bursts whose starts are yet to be sent at once.
    probation: [u64; 4],
}

impl Packer {
    pub fn new() -> Self {
        Self { last_send: 0, traffic: Traffic::Requests, sent: 0, held: 0, probation: [1, 1, 1, 0] }
    }

    #[inline]
    pub fn is_holding(&self) -> bool {
        self.held > 0
    }

    /// Whether to hold an operation that follows another to its peer in the same burst.
    #[inline]
    pub fn holds(&mut self, traffic: Traffic, now: impl FnOnce() -> Nanos) -> bool {
        if self.is_holding() {
            self.held += 1;
            return self.held < MOST_HELD.get() || traffic == Traffic::Transfers;
        }
        self.choose(traffic, now());
        self.is_holding()
    }

    fn choose(&mut self, traffic: Traffic, now: Nanos) {
        if now - self.last_send >= BURST_GAP.get() {
            return self.note_poll(|| now);
        }
        self.traffic = traffic;
        if self.probation[traffic as usize] == 0 || self.sent >= EAGER.get() {
            self.held = 1;
        } else {
            self.sent += 1;
        }
    }

    /// For just before anything is sent, which may itself take long.
    #[inline]
    pub fn note_sending(&mut self, now: impl FnOnce() -> Nanos) {
        let held = std::mem::take(&mut self.held);
        self.sent += held;
        // The packing itself takes time, which is no sign that the sender has computed.
        if held > 0 && now() - self.last_send > WAKE.get() + WAKE.get() * held / EAGER.get() {
            self.end_burst(false);
        }
    }

    #[inline]
    pub fn note_sent(&mut self, now: Nanos, is_holding: bool) {
        self.last_send = now;
        self.held = is_holding.into();
    }

    #[inline]
    pub fn note_poll(&mut self, now: impl FnOnce() -> Nanos) {
        if self.sent > 0 {
            self.end_burst(now() - self.last_send <= WAKE.get());
        }
    }

    /// The progress thread's poll shows that the sender is late, but never that it is prompt.
    #[inline]
    pub fn note_poll_by_thread(&mut self, now: impl FnOnce() -> Nanos) {
        if self.sent > 0 && now() - self.last_send > WAKE.get() {
            self.end_burst(false);
        }
    }

    fn end_burst(&mut self, was_prompt: bool) {
        // The end of a long burst waits for the progress thread whatever is done with its start.
        let was_long = std::mem::take(&mut self.sent) > 4 * EAGER.get();
        let holding_pays = was_prompt || was_long || self.traffic == Traffic::Replies;
        let probation = &mut self.probation[self.traffic as usize];
        *probation = if holding_pays { probation.saturating_sub(1) } else { PROBATION.get() };
    }
}
