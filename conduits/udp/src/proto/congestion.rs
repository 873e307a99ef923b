//! How long to wait for an acknowledgement, and how much to have in flight.

use super::wire::ahead;
use super::{ACK_DELAY, MICROSECOND, MILLISECOND, Time};

/// The wait before any round trip has been measured.
const FIRST_TIMEOUT: Time = 20 * MILLISECOND;
const LONGEST_TIMEOUT: Time = 500 * MILLISECOND;
/// Allows for scheduling noise on a path whose round trip hardly varies.
const LEAST_MARGIN: Time = 100 * MICROSECOND;

/// A smoothed round-trip time and its variation.
#[derive(Default)]
pub struct RoundTrip {
    mean: Time,
    variation: Time,
}

impl RoundTrip {
    pub fn sample(&mut self, time: Time) {
        // A peer that was busy for a while says little about the path, so the estimate may only
        // grow by steps. A timeout that is too short costs one small datagram.
        let time = time.clamp(1, 4 * self.timeout(0));
        if self.mean == 0 {
            (self.mean, self.variation) = (time, time / 2);
        } else {
            self.variation = (3 * self.variation + self.mean.abs_diff(time)) / 4;
            self.mean = (7 * self.mean + time) / 8;
        }
    }

    /// The wait for an acknowledgement after `unanswered` pings.
    pub fn timeout(&self, unanswered: u8) -> Time {
        let first = match self.mean {
            0 => FIRST_TIMEOUT,
            mean => mean + (4 * self.variation).max(LEAST_MARGIN) + ACK_DELAY,
        };
        (first << unanswered.min(16)).min(LONGEST_TIMEOUT)
    }
}

/// A congestion window in bytes: doubles until the first loss, then grows by a step each round
/// trip and shrinks by three tenths for each round trip with a loss.
pub struct Window {
    size: usize,
    threshold: usize,
    step: usize,
    limit: usize,
    /// The last transmission before the last cut. Losses up to it have been paid for.
    cut_at: Option<u32>,
}

impl Window {
    /// For frames that cost up to `frame`, to a peer with room for `limit`.
    pub fn new(frame: usize, limit: usize) -> Self {
        let step = frame.max(8 << 10);
        let size = (2 * step).max(64 << 10).min(limit);
        Self { size, threshold: limit, step, limit, cut_at: None }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// The most that the window can be.
    pub fn limit(&self) -> usize {
        self.limit
    }

    /// `bytes` of the `flying` have arrived, the newest as transmission `serial`.
    pub fn arrived(&mut self, bytes: usize, flying: usize, serial: u32) {
        if self.predates_cut(serial) {
            return;
        }
        self.cut_at = None;
        // A window that is not being used has not been shown to be safe.
        if 2 * flying >= self.size {
            let slow_start = self.size < self.threshold;
            let growth = if slow_start { bytes } else { (self.step * bytes).div_ceil(self.size) };
            self.size = (self.size + growth).min(self.limit);
        }
    }

    /// Transmission `serial` was lost, and `newest` is the last one made.
    pub fn lost(&mut self, serial: u32, newest: u32) {
        if !self.predates_cut(serial) {
            self.size = (self.size * 7 / 10).max(2 * self.step).min(self.limit);
            self.threshold = self.size;
            self.cut_at = Some(newest);
        }
    }

    fn predates_cut(&self, serial: u32) -> bool {
        self.cut_at.is_some_and(|cut| ahead(serial, cut) <= 0)
    }
}

/// Limits one rank's pings. When many peers are merely slow, as on a crowded host, pinging them
/// all would take the very time that they need in order to answer.
#[derive(Default)]
pub struct PingBudget {
    /// When the allowance will be whole again.
    whole_at: Time,
}

impl PingBudget {
    /// The time that earns one ping, and the most that can be saved up.
    const PRICE: Time = 100 * MILLISECOND;
    const SAVINGS: Time = 32 * Self::PRICE;

    /// The acknowledgements that earn one ping.
    pub const ACKS_PER_PING: u8 = 16;

    /// Spends one ping if there is one. Half are kept for peers that have been answering.
    pub fn take(&mut self, now: Time, unanswered: u8) -> bool {
        let spent = self.whole_at.saturating_sub(now) + Self::PRICE;
        let allowed = spent <= if unanswered < 2 { Self::SAVINGS } else { Self::SAVINGS / 2 };
        if allowed {
            self.whole_at = now + spent;
        }
        allowed
    }

    /// Progress earns a fraction of a ping. A loss shows that pings are needed, and earns several.
    pub fn earn(&mut self, by_loss: bool) {
        let earned =
            if by_loss { 8 * Self::PRICE } else { Self::PRICE / Time::from(Self::ACKS_PER_PING) };
        self.whole_at = self.whole_at.saturating_sub(earned);
    }
}
