//! Whether a reader takes the lines of a long record out of its writer's cache.
//!
//! A line that has been read is in both caches, and the writer must win it back in the ring's next lap.
//! On some processors that takes twice as long as to fetch a line that the reader has to itself, which a
//! store after the handler brings about. On others, and wherever handlers leave a payload unread, those
//! stores only move lines for nothing. So now and then the reader times the traffic both ways, and keeps
//! the faster. It decides for each power of two of length apart.

use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU32};
use std::time::{Duration, Instant};

use crate::lane;

/// A change shows only when the writer comes round to the same lines again.
const LAP: i64 = lane::LINES as i64;

/// The lines that are timed: enough that it hardly matters how full the ring is at either end.
const TIMED: i64 = 4 * LAP;

/// The lines between trials, so that the slower way is in use for a few per cent of them.
const BETWEEN_TRIALS: i64 = 128 * LAP;

/// Lines are taken only if that needs at most this share of the time, so that noise seldom decides.
const MOST_SHARE: f32 = 0.9;

/// It is only a hint, so the threads that run handlers may race for it.
#[derive(Default)]
pub struct Taking {
    /// Bit `n` is set if the lines are taken of a record that has at least 2^n, but not twice that.
    sizes: AtomicU32,
    /// The lines until the next stage.
    left: AtomicI64,
    stage: Mutex<Stage>,
}

#[derive(Clone, Copy, Default)]
enum Stage {
    #[default]
    Starting,
    Settled,
    TimingUsual {
        since: Instant,
    },
    /// The bit `size` has been flipped.
    Changing {
        size: u32,
        usual: Duration,
    },
    TimingOther {
        size: u32,
        usual: Duration,
        since: Instant,
    },
}

impl Taking {
    /// Notes a record that has been handled, and returns whether to take its lines.
    #[inline]
    pub fn decide(&self, lines: u64, now: impl FnOnce() -> Instant) -> bool {
        let size = 1 << lines.ilog2();
        let left = self.left.load(Relaxed) - lines as i64;
        self.left.store(left, Relaxed);
        if left < 0 {
            self.advance(size, now());
        }
        self.sizes.load(Relaxed) & size != 0
    }

    #[cold]
    fn advance(&self, size: u32, now: Instant) {
        let Ok(mut stage) = self.stage.try_lock() else { return };
        let (next, lines) = match *stage {
            Stage::Starting => (Stage::Settled, TIMED),
            Stage::Settled => (Stage::TimingUsual { since: now }, TIMED),
            Stage::TimingUsual { since } => {
                self.sizes.fetch_xor(size, Relaxed);
                (Stage::Changing { size, usual: now - since }, LAP)
            }
            Stage::Changing { size, usual } => {
                (Stage::TimingOther { size, usual, since: now }, TIMED)
            }
            Stage::TimingOther { size, usual, since } => {
                let is_taking = self.sizes.load(Relaxed) & size != 0;
                let other = now - since;
                let (taking, leaving) = if is_taking { (other, usual) } else { (usual, other) };
                if is_taking != (taking < leaving.mul_f32(MOST_SHARE)) {
                    self.sizes.fetch_xor(size, Relaxed);
                }
                (Stage::Settled, BETWEEN_TRIALS)
            }
        };
        *stage = next;
        self.left.store(lines, Relaxed);
    }
}

#[test]
fn it_follows_the_faster_way_for_each_size() {
    let taking = Taking::default();
    let mut now = Instant::now();
    // The share of many records that are taken, given the nanoseconds for one in either way.
    let mut share = |lines, if_taken, if_left| {
        let mut is_taken = || {
            let is_taken = taking.decide(lines, || now);
            now += Duration::from_nanos(if is_taken { if_taken } else { if_left });
            is_taken
        };
        (0..10_000).filter(|_| is_taken()).count() as f32 / 10_000.0
    };
    assert!(share(2, 100, 200) > 0.9);
    assert!(share(2, 200, 100) < 0.1);
    assert!(share(2, 98, 100) < 0.1);
    assert!(share(2, 100, 200) > 0.9);
    assert!(share(4, 200, 100) < 0.1);
    assert!(taking.sizes.load(Relaxed) & 2 != 0);
}
