//! Whether another thread wants this thread's processor.
//!
//! A spinner finds that out by yielding now and then, and timing the yield.

use std::cell::Cell;

use super::Host;
use super::tuning::{ABSENCE, LONGEST_NAP, SLICE, SWITCH, WAKE};
use crate::platform::Nanos;

/// What one thread has learnt from its yields.
pub struct Processor {
    is_shared: Cell<bool>,
    last_yield: Cell<Nanos>,
    next_yield: Cell<Nanos>,
    /// Until when it remembers that it gave a time slice away, and that it did so twice running.
    lost_until: Cell<Nanos>,
    wanted_until: Cell<Nanos>,
}

impl Processor {
    pub const fn new() -> Self {
        Self {
            is_shared: Cell::new(false),
            last_yield: Cell::new(0),
            next_yield: Cell::new(0),
            lost_until: Cell::new(0),
            wanted_until: Cell::new(0),
        }
    }

    /// Whether another rank is waiting to run here, so that any spinning would delay it.
    #[inline]
    pub fn is_shared(&self) -> bool {
        self.is_shared.get()
    }

    /// Whether a thread that computes has lately had the processor.
    pub fn has_lost_slice(&self, now: Nanos) -> bool {
        now < self.lost_until.get()
    }

    /// Whether long spinning would take time from others. One lost slice may be a daemon's doing.
    pub fn is_wanted(&self, host: &Host, now: Nanos) -> bool {
        host.is_crowded() || host.is_rationed || now < self.wanted_until.get()
    }

    pub fn is_yield_due(&self, now: Nanos) -> bool {
        now >= self.next_yield.get()
    }

    /// Notes a yield from `left` until `back`, by a thread that has had no work since `idle_since`.
    pub fn note_yield(&self, host: &Host, idle_since: Nanos, left: Nanos, back: Nanos) {
        let spun = left - self.last_yield.replace(back).max(idle_since);
        let has_lost_slice = back - left > SLICE.get();
        if has_lost_slice {
            let until = back + LONGEST_NAP.get();
            if left < self.lost_until.replace(until) {
                self.wanted_until.set(until);
            }
        }
        if host.is_crowded() {
            // Most of the ranks may be asleep, and then there is no harm in spinning.
            self.is_shared.set(back - left > SWITCH.get());
        } else if has_lost_slice {
            // If it yielded again before a peer could wake and answer, each round trip would cost a slice.
            self.next_yield.set(back + ABSENCE.get() + WAKE.get());
        } else if back - left < 3 * SWITCH.get() {
            // Nobody has run, though a yield from cold is slow. A message that comes during one is
            // seen late, so they grow rarer.
            self.next_yield.set(back + (2 * spun).min(WAKE.get()));
        }
    }
}
