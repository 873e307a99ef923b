//! Chooses between copying a buffer and registering it for one transfer, by timing both.
//!
//! Which is faster depends on the adapter, the size of the pages and the provider's own cache.

use std::hint::black_box;
use std::ops::Range;

use crate::platform::{Nanos, Platform};

/// The registrations of each size that are timed before any is declined.
const TRIALS: u32 = 3;
/// After that, one in this many is made all the same, in case the cost has changed.
const RETRIAL: u32 = 64;
/// The size of a bounce buffer, and the bytes to copy through one in order to time that.
const BOUNCE: usize = 64 << 10;
const TIMED: usize = 1 << 20;

/// What it takes to register and release buffers within a power of two of each other.
#[derive(Default, Clone, Copy)]
struct Estimate {
    for_mebibyte: Nanos,
    samples: u32,
    declined: u32,
}

#[derive(Default)]
pub(super) struct Costs {
    registering: [Estimate; 24],
    /// The least time that a mebibyte has taken, and how many were timed.
    copying: Option<Nanos>,
    copies: u32,
}

fn for_mebibyte(len: usize, time: Nanos) -> Nanos {
    time.saturating_mul(1 << 20) / len as Nanos
}

impl Costs {
    fn estimate(&mut self, len: usize) -> &mut Estimate {
        &mut self.registering[(len.ilog2() as usize).min(self.registering.len() - 1)]
    }

    /// A peer's transfer `is_remote`, and would be copied at both ends.
    pub fn favours_registering(&mut self, len: usize, is_remote: bool) -> bool {
        let copying = self.copying.map_or(Nanos::MAX, |time| time << u8::from(is_remote));
        let estimate = self.estimate(len);
        if estimate.samples < TRIALS || estimate.for_mebibyte <= copying {
            return true;
        }
        estimate.declined = (estimate.declined + 1) % RETRIAL;
        estimate.declined == 0
    }

    /// One slow sample may only be a thread that lost its processor, so the estimate rises by steps.
    pub fn note_registration(&mut self, len: usize, time: Nanos) {
        let estimate = self.estimate(len);
        let old = estimate.for_mebibyte;
        let most = if estimate.samples == 0 { Nanos::MAX } else { old + old / 4 + 1 };
        estimate.for_mebibyte = for_mebibyte(len, time).min(most);
        estimate.samples = estimate.samples.saturating_add(1);
    }

    /// Times a copy of the first few buffers, as a bounce would make it.
    ///
    /// # Safety
    /// The range is readable, and not empty.
    pub unsafe fn time_copying(&mut self, range: Range<usize>, platform: &dyn Platform) {
        if self.copies == TRIALS {
            return;
        }
        self.copies += 1;
        let mut bounce = vec![1u8; BOUNCE];
        let range = range.start..range.end.min(range.start + TIMED);
        let started = platform.now();
        for start in range.clone().step_by(BOUNCE) {
            let len = BOUNCE.min(range.end - start);
            // SAFETY: the caller's promise, and the buffer has room.
            unsafe { gasline_pshm::copy(black_box(bounce.as_mut_ptr()), start as *const u8, len) };
        }
        let time = for_mebibyte(range.len(), platform.now() - started);
        self.copying = Some(self.copying.map_or(time, |least| least.min(time)));
    }
}

#[test]
fn a_size_is_copied_once_it_has_proved_slower_to_register_and_is_tried_again_now_and_then() {
    let mut costs = Costs { copying: Some(100_000), ..Costs::default() };
    let mut registered = |len, time, is_remote| {
        let made = (0..10 * RETRIAL).filter(|_| {
            let is_made = costs.favours_registering(len, is_remote);
            is_made.then(|| costs.note_registration(len, time)).is_some()
        });
        made.count() as u32
    };
    assert_eq!(registered(4 << 20, 200_000, false), 10 * RETRIAL);
    assert_eq!(registered(256 << 10, 32_000, false), TRIALS + 9);
    assert_eq!(registered(256 << 10, 32_000, true), 10 * RETRIAL);
    assert!(registered(256 << 10, 1_000, false) > 9 * RETRIAL);
}
