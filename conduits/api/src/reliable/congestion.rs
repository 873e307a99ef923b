//! How long to wait for an acknowledgement, and how much to have in flight.

use super::wire::ahead;
use super::{MICROSECOND, MILLISECOND, Time};

/// The wait before any round trip has been measured.
const FIRST_TIMEOUT: Time = 20 * MILLISECOND;
const LONGEST_TIMEOUT: Time = 500 * MILLISECOND;
/// Allows for scheduling noise on a path whose round trip hardly varies.
const LEAST_MARGIN: Time = 100 * MICROSECOND;

/// A path whose shortest round trip takes this long is between sites, not within one.
const LONG_PATH: Time = 2 * MILLISECOND;
/// There the window may be this many times the peer's buffer, up to a limit, since the peer
/// drains the buffer while most of the window is on the way.
const LONG_WINDOW: (usize, usize) = (16, 4 << 20);
/// The sending that pacing lets through at once.
const PACING_BURST: Time = 500 * MICROSECOND;
/// One round trip in this many tries a faster pace, as does any after one that carried more.
const PROBE_EVERY: u32 = 8;

/// A smoothed round-trip time and its variation.
pub struct RoundTrip {
    mean: Time,
    variation: Time,
    least: Time,
    /// How long the peer may keep an acknowledgement back.
    ack_delay: Time,
}

impl RoundTrip {
    pub fn new(ack_delay: Time) -> Self {
        Self { mean: 0, variation: 0, least: 0, ack_delay }
    }

    pub fn sample(&mut self, time: Time) {
        // A peer that was busy for a while says little about the path, so the estimate may only
        // grow by steps. A timeout that is too short costs one small datagram.
        let time = time.clamp(1, 4 * self.timeout(0));
        if self.mean == 0 {
            self.mean = time;
            self.variation = time / 2;
            self.least = time;
        } else {
            self.least = self.least.min(time);
            self.variation = (3 * self.variation + self.mean.abs_diff(time)) / 4;
            self.mean = (7 * self.mean + time) / 8;
        }
    }

    /// The wait for a reply from a peer that answers at once.
    pub fn early_timeout(&self) -> Option<Time> {
        Some(3 * self.least + 5 * MICROSECOND)
            .filter(|time| self.mean > 0 && *time < self.timeout(0))
    }

    /// The wait for an acknowledgement after `unanswered` pings.
    pub fn timeout(&self, unanswered: u8) -> Time {
        let first = match self.mean {
            0 => FIRST_TIMEOUT.max(2 * self.ack_delay),
            mean => mean + (4 * self.variation).max(LEAST_MARGIN) + self.ack_delay,
        };
        (first << unanswered.min(16)).min(LONGEST_TIMEOUT)
    }
}

/// A congestion window in bytes: doubles until the first loss, then grows by a step each round
/// trip and shrinks by three tenths for each round trip with a loss.
///
/// On a long path that would take minutes to recover from a loss, and a window sent at once would
/// overflow any queue. So there sending is paced, the window grows by a quarter while no queue
/// builds, and a few losses are taken for noise. After more, the pace follows what the path has been
/// seen to carry, and the window stays at twice that, so that a late acknowledgement stalls nothing.
pub struct Window {
    size: usize,
    threshold: usize,
    step: usize,
    limit: usize,
    /// The last transmission before the last cut. Losses up to it have been paid for.
    cut_at: Option<u32>,
    /// The shortest round trip and the latest, or 0.
    shortest: Time,
    latest: Time,
    /// When this round began, what has arrived and been lost in it, and what arrived in the best recent one.
    round_at: Time,
    delivered: usize,
    lost: usize,
    carried: usize,
    /// Counts rounds. In one that is a probe, the pace is above what has been carried.
    rounds: u32,
    is_probing: bool,
    /// The time at which all that has been sent would have left at the paced rate.
    paced_until: Time,
}

impl Window {
    /// For frames that cost up to `frame`, to a peer with room for `limit`.
    pub fn new(frame: usize, limit: usize) -> Self {
        let step = frame.max(8 << 10);
        let size = (2 * step).max(64 << 10).min(limit);
        let threshold = usize::MAX;
        Self {
            size,
            threshold,
            step,
            limit,
            cut_at: Default::default(),
            shortest: Default::default(),
            latest: Default::default(),
            round_at: Default::default(),
            delivered: Default::default(),
            lost: Default::default(),
            carried: Default::default(),
            rounds: 0,
            is_probing: false,
            paced_until: Default::default(),
        }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    fn is_long(&self) -> bool {
        self.shortest >= LONG_PATH
    }

    /// Whether the path is known not to need pacing.
    pub fn is_short(&self) -> bool {
        (1..LONG_PATH).contains(&self.shortest)
    }

    /// Whether it is long, and no queue has built up on it.
    fn is_long_and_clear(&self) -> bool {
        self.is_long() && self.latest < self.shortest * 5 / 4
    }

    /// The most that the window can be.
    pub fn limit(&self) -> usize {
        let long = (self.limit * LONG_WINDOW.0).min(LONG_WINDOW.1);
        if self.is_long() { long.max(self.limit) } else { self.limit }
    }

    pub fn sample(&mut self, round_trip: Time) {
        self.latest = round_trip.max(1);
        self.shortest =
            if self.shortest == 0 { self.latest } else { self.shortest.min(self.latest) };
    }

    /// For a long path. A round in which the sender ran out of data says nothing against the path.
    fn end_round(&mut self, has_unsent: bool, now: Time) {
        let elapsed = now - std::mem::replace(&mut self.round_at, now);
        // Heavy loss shows that the path has become narrower.
        let memory = if self.lost > self.delivered / 2 { 4 } else { 32 };
        let carried = std::mem::take(&mut self.delivered) as Time * self.shortest / elapsed;
        let has_grown = carried as usize > self.carried + self.carried / 16;
        let forgotten = if has_unsent { self.carried / memory } else { 0 };
        self.carried = (carried as usize).max(self.carried - forgotten);
        self.size = self.size.max(2 * self.carried).min(self.limit());
        self.rounds = self.rounds.wrapping_add(1);
        self.is_probing = has_grown || self.rounds.is_multiple_of(PROBE_EVERY);
        self.lost = 0;
    }

    /// `bytes` of the `flying` have arrived, the newest as transmission `serial`.
    pub fn arrived(
        &mut self,
        bytes: usize,
        flying: usize,
        serial: u32,
        has_unsent: bool,
        now: Time,
    ) {
        self.delivered += bytes;
        if self.is_long() && now - self.round_at >= self.shortest {
            self.end_round(has_unsent, now);
        }
        if self.predates_cut(serial) {
            return;
        }
        self.cut_at = None;
        // A window that is not being used has not been shown to be safe.
        if 2 * flying >= self.size {
            let growth = if self.size < self.threshold {
                bytes
            } else if self.is_long_and_clear() {
                bytes / 4
            } else {
                (self.step * bytes).div_ceil(self.size)
            };
            self.size = (self.size + growth).min(self.limit());
        }
    }

    /// Transmission `serial` was lost with `bytes`, and `newest` is the last one made.
    pub fn lost(&mut self, bytes: usize, serial: u32, newest: u32, has_unsent: bool) {
        self.lost += bytes;
        let is_noise = self.is_long_and_clear() && self.lost <= self.size / 32;
        if !is_noise && !self.predates_cut(serial) {
            let floor = (2 * self.carried).min(self.size).max(2 * self.step);
            self.size = (self.size * 7 / 10).max(floor).min(self.limit());
            // What a sender with little to send has carried is no measure of the path.
            if !self.is_long() || has_unsent {
                self.threshold = self.size;
            }
            self.cut_at = Some(newest);
        }
    }

    fn predates_cut(&self, serial: u32) -> bool {
        self.cut_at.is_some_and(|cut| ahead(serial, cut) <= 0)
    }

    /// The bytes that pacing lets through in a round trip.
    fn pace(&self) -> Time {
        if self.size < self.threshold {
            return 2 * self.size as Time;
        }
        let carried = self.carried.max(2 * self.step).min(self.size);
        (carried + if self.is_probing { carried / 4 } else { 0 }) as Time
    }

    /// The most that one system call may send, or else the time until which pacing allows none.
    pub fn allowance(&self, now: Time) -> Result<usize, Time> {
        match self.is_long() {
            false => Ok(usize::MAX),
            true if self.paced_until > now + PACING_BURST => Err(self.paced_until - PACING_BURST),
            true => Ok(self.step.max((self.pace() * PACING_BURST / self.shortest) as usize)),
        }
    }

    pub fn sent(&mut self, bytes: usize, now: Time) {
        if self.is_long() {
            self.paced_until =
                self.paced_until.max(now) + bytes as Time * self.shortest / self.pace();
        }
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
