//! Decides whether a small operation leaves at once, or is held to share a message with the next.
//!
//! Holding saves a send for each operation of a burst. But the end of the burst then waits for the
//! next poll, or up to a millisecond for the progress thread. So the choice follows what the sender
//! did after its last bursts: one that went on to compute has the start of the next few sent at once.

use crate::platform::Nanos;

/// Operations further apart than this are no burst.
const BURST_GAP: Nanos = 20_000;

/// A sender that takes longer than this to poll has gone on to compute.
const PROMPT: Nanos = 50_000;

/// The time that a sender may take for each held operation, and still count as prompt.
const TIME_EACH: Nanos = 500;

/// The operations at the start of a burst that leave at once, if any do.
const EAGER: u32 = 64;

/// To send this many singly takes longer than the progress thread does to come.
const LONG_BURST: u32 = 4 * EAGER;

/// No more messages than this are held, so that their handlers run while the next are packed.
const MOST_HELD: u32 = 1024;

/// The bursts that must be followed by a prompt poll, after one that was not.
const PROBATION: u8 = 4;

/// A program has different habits for each.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Traffic {
    Requests,
    Transfers,
    /// What a handler sends. The poll that runs it ends by sending what is held.
    Replies,
}

pub struct Packer {
    last_send: Nanos,
    traffic: Traffic,
    /// The operations of this burst after its first: those that have left, and those that are held.
    sent: u32,
    held: u32,
    /// For each kind of traffic, the bursts whose starts are yet to be sent at once.
    probation: [u8; 3],
}

impl Packer {
    pub fn new() -> Self {
        Self { last_send: 0, traffic: Traffic::Requests, sent: 0, held: 0, probation: [1, 1, 0] }
    }

    #[inline(always)]
    pub fn is_holding(&self) -> bool {
        self.held > 0
    }

    /// Whether to hold an operation that follows another to its peer, with no poll between.
    #[inline(always)]
    pub fn holds(&mut self, traffic: Traffic, now: impl FnOnce() -> Nanos) -> bool {
        if self.is_holding() {
            self.held = self.held.saturating_add(1);
            return self.held < MOST_HELD || traffic == Traffic::Transfers;
        }
        self.choose(traffic, now());
        self.is_holding()
    }

    fn choose(&mut self, traffic: Traffic, now: Nanos) {
        if now - self.last_send >= BURST_GAP {
            return self.note_poll(|| now);
        }
        self.traffic = traffic;
        if self.probation[traffic as usize] == 0 || self.sent >= EAGER {
            self.held = 1;
        } else {
            self.sent += 1;
        }
    }

    /// For just before anything is sent, which may itself take long.
    #[inline]
    pub fn note_sending(&mut self, now: impl FnOnce() -> Nanos) {
        let held = std::mem::take(&mut self.held);
        self.sent = self.sent.saturating_add(held);
        if held > 0 && now() - self.last_send > PROMPT + Nanos::from(held) * TIME_EACH {
            self.end_burst(false);
        }
    }

    #[inline]
    pub fn note_sent(&mut self, now: Nanos, is_holding: bool) {
        (self.last_send, self.held) = (now, is_holding.into());
    }

    #[inline(always)]
    pub fn note_poll(&mut self, now: impl FnOnce() -> Nanos) {
        if self.sent > 0 {
            self.end_burst(self.traffic == Traffic::Replies || now() - self.last_send <= PROMPT);
        }
    }

    /// The progress thread's poll shows that the sender is late, but never that it is prompt.
    #[inline(always)]
    pub fn note_poll_by_thread(&mut self, now: impl FnOnce() -> Nanos) {
        if self.sent > 0 && now() - self.last_send > PROMPT {
            self.end_burst(self.traffic == Traffic::Replies);
        }
    }

    fn end_burst(&mut self, was_prompt: bool) {
        let holding_pays = std::mem::take(&mut self.sent) > LONG_BURST || was_prompt;
        let probation = &mut self.probation[self.traffic as usize];
        *probation = if holding_pays { probation.saturating_sub(1) } else { PROBATION };
    }
}
