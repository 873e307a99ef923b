//! All that is kept about one peer, and its timers.

use super::congestion::PingBudget;
use super::path::Path;
use super::pool::Pool;
use super::receiver::Receiver;
use super::sender::{Sender, Way};
use super::wire::Header;
use super::{NEVER, Network, Output, SECOND, Time};

/// A peer that makes no progress is pinged whatever the budget says: after the first of these,
/// then each time that the wait has doubled, and at least as often as the second.
const FORCED_PING_GAPS: (Time, Time) = (2 * SECOND, 30 * SECOND);

/// A lone message that is lost has nothing behind it to show that, and the timeout must allow for a
/// delayed acknowledgement. So each loss pays for this many pings that do not wait so long.
const EARLY_PINGS: u8 = 16;

/// A stream in each direction, and the path that the outgoing one takes.
pub struct Peer<R> {
    pub sender: Sender,
    pub receiver: Receiver,
    pub path: Path<R>,
    /// Whether a sign of life is wanted, even with no message outstanding.
    pub reply_wanted: bool,
    /// Since when an answer has been awaited and nothing at all has come.
    pub silent_since: Option<Time>,
    /// An acknowledgement that the sender has not been given yet, and when it came.
    deferred_ack: Option<(u32, Time)>,
    ping_at: Time,
    is_ping_early: bool,
    early_pings: u8,
    /// When the wait for progress began, and from when the next ping ignores the budget.
    waiting_since: Time,
    force_ping_at: Time,
    /// Acknowledgements that count towards pings for this peer alone, since peers that have
    /// stalled can spend the common budget.
    acks_saved: u8,
    /// Timeouts since the last progress.
    unanswered: u8,
    retry_at: Time,
    /// Whether the peer is in the endpoint's lists of those to serve, borrowers and suspects.
    pub listed: bool,
    pub borrows: bool,
    pub suspected: bool,
    /// The time of the peer's live entry in the endpoint's timers.
    pub scheduled: Time,
}

impl<R: Copy> Peer<R> {
    pub fn new(sender: Sender) -> Self {
        Self {
            sender,
            receiver: Receiver::new(),
            path: Path::new(),
            reply_wanted: false,
            silent_since: None,
            deferred_ack: None,
            ping_at: NEVER,
            is_ping_early: false,
            early_pings: 0,
            waiting_since: 0,
            force_ping_at: NEVER,
            acks_saved: 0,
            unanswered: 0,
            retry_at: NEVER,
            listed: false,
            borrows: false,
            suspected: false,
            scheduled: NEVER,
        }
    }

    /// When [`serve`](Self::serve) next has work, if nothing arrives.
    pub fn deadline(&self) -> Time {
        match self.path.route() {
            Some(_) => {
                let own = self.ping_at.min(self.retry_at);
                own.min(self.path.deadline()).min(self.receiver.deadline())
            }
            None => self.path.deadline(),
        }
    }

    /// Whether the acknowledgement that a message carries can wait until that has been answered.
    #[inline]
    pub fn try_defer_ack(&mut self, header: &Header, now: Time) -> bool {
        self.deferred_ack = self.sender.is_emptied_by(header.ack).then_some((header.ack, now));
        self.deferred_ack.is_some()
    }

    /// Comes before the next acknowledgement, and before [`serve`](Self::serve).
    #[inline]
    pub fn take_deferred_ack(&mut self, pool: &mut Pool, ping_budget: &mut PingBudget) {
        if let Some((ack, came_at)) = self.deferred_ack.take() {
            self.acknowledge(
                &Header { ack, ..Header::default() },
                None,
                came_at,
                pool,
                ping_budget,
            );
        }
    }

    /// Takes the acknowledgement that `header` carries. False if it is impossible.
    pub fn acknowledge(
        &mut self,
        header: &Header,
        bitmap: Option<&[u8]>,
        now: Time,
        pool: &mut Pool,
        ping_budget: &mut PingBudget,
    ) -> bool {
        let Some(news) = self.sender.acknowledge(header, bitmap, now, pool) else {
            return false;
        };
        if news.progress || self.sender.backlog() == 0 {
            self.ping_at = NEVER;
            self.unanswered = 0;
        }
        if news.progress {
            ping_budget.earn(news.loss);
            self.acks_saved = (self.acks_saved + 1).min(4 * PingBudget::ACKS_PER_PING);
        }
        if news.loss {
            self.early_pings = EARLY_PINGS;
        }
        if news.too_large {
            self.path.shrink();
        }
        true
    }

    /// As [`Sender::transmit_lone`]. [`serve`](Self::serve) must follow, to set the timers.
    #[inline]
    pub fn send_lone<N: Network<Route = R>>(
        &mut self,
        out: &mut Output<'_, N>,
        clock: impl FnOnce() -> Time,
    ) -> bool {
        // A path that has shrunk is measured again as `serve` sends.
        let Some(route) = self.path.route().filter(|_| !self.path.has_shrunk()) else {
            return false;
        };
        let way = Way { route: &route, size: self.path.size() };
        let ack = self.receiver.expected();
        let has_sent =
            self.sender.transmit_lone(self.deferred_ack.is_some().into(), way, ack, out, clock);
        if has_sent {
            self.receiver.ack_piggybacked();
        }
        has_sent
    }

    /// Sends whatever is due, and any acknowledgement that would be by `ack_by`.
    pub fn serve<N: Network<Route = R>>(&mut self, ack_by: Time, out: &mut Output<'_, N>) {
        let awaited = self.reply_wanted || self.sender.backlog() > 0;
        self.silent_since = awaited.then(|| self.silent_since.unwrap_or(out.now));
        self.path.search(awaited || self.receiver.deadline() != NEVER, out);
        let Some(route) = self.path.route() else { return };

        self.retry_at = NEVER;
        if self.sender.has_work() {
            self.path.measure(&route, out);
            let way = Way { route: &route, size: self.path.size() };
            let sent;
            (sent, self.retry_at) = self.sender.transmit(way, self.receiver.expected(), out);
            if sent {
                self.receiver.ack_piggybacked();
            }
        }
        if self.receiver.deadline() <= ack_by {
            self.send_ack(out);
        }
        let is_due = awaited && self.ping_at <= out.now;
        if is_due {
            if self.is_ping_early || self.may_ping(out.ping_budget, out.now) {
                out.control(&route, self.sender.ping(), &[]);
                out.counters.pings += 1;
            }
            self.ping_at = NEVER;
            if self.is_ping_early {
                self.early_pings -= 1;
            } else {
                self.unanswered = self.unanswered.saturating_add(1);
            }
        }
        if !awaited {
            self.ping_at = NEVER;
        } else if self.ping_at == NEVER {
            if self.unanswered == 0 {
                self.waiting_since = out.now;
                self.force_ping_at = out.now + FORCED_PING_GAPS.0;
            }
            let is_lone = !is_due && self.early_pings > 0 && self.sender.backlog() == 1;
            let early = is_lone.then(|| self.sender.round_trip.early_timeout()).flatten();
            self.is_ping_early = early.is_some();
            // Rounded, so that one waking serves the timers of many peers.
            let timeout = early.unwrap_or_else(|| self.sender.round_trip.timeout(self.unanswered));
            self.ping_at = (out.now + timeout) | ((1 << (timeout / 4).ilog2()) - 1);
        }
    }

    /// Has the next [`serve`](Self::serve) ask for a sign of life, whatever the budget says.
    pub fn ping_now(&mut self) {
        self.reply_wanted = true;
        self.ping_at = 0;
        self.force_ping_at = 0;
        self.is_ping_early = false;
        self.path.retry_now();
    }

    fn may_ping(&mut self, budget: &mut PingBudget, now: Time) -> bool {
        if now >= self.force_ping_at {
            let (least, most) = FORCED_PING_GAPS;
            self.force_ping_at = now + (now - self.waiting_since).clamp(least, most);
            return true;
        }
        budget.take(now, self.unanswered) || {
            let left = self.acks_saved.checked_sub(PingBudget::ACKS_PER_PING);
            left.inspect(|left| self.acks_saved = *left).is_some()
        }
    }

    fn send_ack<N: Network<Route = R>>(&mut self, out: &mut Output<'_, N>) {
        if let Some(route) = self.path.route() {
            let (header, bitmap) = self.receiver.take_ack();
            out.control(&route, header, &bitmap);
            out.counters.acks += 1;
        }
    }
}
