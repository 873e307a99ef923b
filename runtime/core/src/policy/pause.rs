//! How long to pause before a wait's first poll.
//!
//! A look at the cache line that a neighbour is about to write takes the line from it, and so delays
//! the answer. A pause that outlasts the answer wastes time too. The best one depends on the processor
//! and on where the two cores are, so a thread now and then times its waits with another.
//!
//! A better pause may show only if both ends of an exchange use it. So the host's clock, which
//! neighbours share, says when to try which.

use std::cell::Cell;

use super::tuning::{PAUSE_MARGIN, PAUSE_SLOT, SLOTS_PER_TRIAL, WAITS_PER_BATCH};
use crate::platform::Nanos;

pub struct FirstPause {
    waits: Cell<u32>,
    /// In spin hints: the pause in use, and the best so far.
    hints: Cell<u32>,
    best: Cell<u32>,
    /// When this batch began.
    began: Cell<Nanos>,
    /// The time of the quickest batch in this slot, and in the last.
    quickest: Cell<Nanos>,
    before: Cell<Nanos>,
}

impl FirstPause {
    pub const fn new() -> Self {
        Self {
            waits: Cell::new(0),
            hints: Cell::new(1),
            best: Cell::new(1),
            began: Cell::new(0),
            quickest: Cell::new(Nanos::MAX),
            before: Cell::new(0),
        }
    }

    /// The spin hints, at `most`, with which to begin a wait.
    #[inline]
    pub fn hints(&self, most: u32, now: impl FnOnce() -> Nanos) -> u32 {
        self.waits.update(|waits| waits.wrapping_add(1));
        if self.waits.get().is_multiple_of(WAITS_PER_BATCH) {
            self.end_batch(most, now());
        }
        self.hints.get()
    }

    #[cold]
    fn end_batch(&self, most: u32, now: Nanos) {
        let began = self.began.replace(now);
        self.quickest.update(|quickest| quickest.min(now - began));
        let slot = now / PAUSE_SLOT;
        if slot == began / PAUSE_SLOT {
            return;
        }
        let quickest = self.quickest.replace(Nanos::MAX);
        let before = self.before.replace(quickest);
        if quickest < before - before / PAUSE_MARGIN {
            self.best.set(self.hints.get());
        }
        self.hints.set(match slot % SLOTS_PER_TRIAL {
            0 => (slot / SLOTS_PER_TRIAL % Nanos::from(most + 1)) as u32,
            _ => self.best.get(),
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_ranks_find_a_pause_that_helps_only_if_both_use_it() {
        for offset in [0, 1, 37] {
            let ranks = [FirstPause::new(), FirstPause::new()];
            ranks[1].waits.set(offset);
            let mut now = 0;
            for latency in [2, 6, 0, 3] {
                let end = now + 10 * SLOTS_PER_TRIAL * PAUSE_SLOT;
                while now < end {
                    let [a, b] = ranks.each_ref().map(|rank| rank.hints(8, || now));
                    let delay = if a.min(b) < latency { 40 } else { 0 };
                    now += Nanos::from(80 + 20 * latency.max(a).max(b) + delay);
                }
                assert_eq!(ranks.each_ref().map(|rank| rank.best.get()), [latency; 2], "{offset}");
            }
        }
    }
}
