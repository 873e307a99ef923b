//! All that is kept about one peer, and its timers.

use super::congestion::Ration;
use super::path::Path;
use super::pool::Pool;
use super::receiver::Receiver;
use super::sender::Sender;
use super::wire::Frame;
use super::{MICROSECOND, NEVER, Network, Output, Time};

/// The wait after the socket had no room.
const SOCKET_RETRY: Time = 50 * MICROSECOND;

/// A stream in each direction, and the path that the outgoing one takes.
pub struct Peer<R> {
    pub sender: Sender,
    pub receiver: Receiver,
    pub path: Path<R>,
    /// Whether a sign of life is wanted, even with no message outstanding.
    pub hailed: bool,
    /// Since when an answer has been awaited and nothing at all has come.
    pub silent_since: Option<Time>,
    ping_at: Time,
    /// Whether the next ping leaves even if the ration is spent.
    pub insist: bool,
    /// Timeouts since the last progress.
    unanswered: u8,
    retry_at: Time,
    /// Whether the peer is in the endpoint's list of those to serve, and in that of borrowers.
    pub listed: bool,
    pub borrows: bool,
    /// The time of the peer's live entry in the endpoint's timers.
    pub scheduled: Time,
}

impl<R: Copy> Peer<R> {
    pub fn new(sender: Sender) -> Self {
        Self {
            sender,
            receiver: Receiver::new(),
            path: Path::new(),
            hailed: false,
            silent_since: None,
            ping_at: NEVER,
            insist: false,
            unanswered: 0,
            retry_at: NEVER,
            listed: false,
            borrows: false,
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

    /// Takes the acknowledgement that `frame` carries. False if it is impossible.
    pub fn acknowledge(
        &mut self,
        frame: &Frame<'_>,
        bitmap: Option<&[u8]>,
        now: Time,
        (pool, ration): (&mut Pool, &mut Ration),
    ) -> bool {
        let Some(news) = self.sender.acknowledge(&frame.header, bitmap, now, pool) else {
            return false;
        };
        if news.progress || self.sender.backlog() == 0 {
            (self.ping_at, self.unanswered) = (NEVER, 0);
        }
        if news.progress {
            ration.earn(news.loss);
        }
        if news.too_large {
            self.path.shrink();
        }
        true
    }

    /// Sends whatever is due, and any acknowledgement that would be by `ack_by`.
    pub fn serve<N: Network<Route = R>>(&mut self, ack_by: Time, out: &mut Output<'_, N>) {
        let awaited = self.hailed || self.sender.backlog() > 0;
        self.silent_since = awaited.then(|| self.silent_since.unwrap_or(out.now));
        self.path.search(awaited || self.receiver.deadline() != NEVER, out);
        let Some(route) = self.path.route() else { return };

        self.retry_at = NEVER;
        if self.sender.has_work() {
            self.path.measure(&route, out);
            let way = (&route, self.path.size());
            let (sent, refused) = self.sender.transmit(way, self.receiver.expected(), out);
            if sent {
                self.receiver.rode_along();
            }
            if refused {
                self.retry_at = out.now + SOCKET_RETRY;
            }
        }
        if self.receiver.deadline() <= ack_by {
            self.send_ack(out);
        }
        if awaited && self.ping_at <= out.now {
            if std::mem::take(&mut self.insist) || out.ration.take(out.now, self.unanswered) {
                out.control(&route, self.sender.ping(), &[]);
                out.counters.pings += 1;
            }
            (self.ping_at, self.unanswered) = (NEVER, self.unanswered.saturating_add(1));
        }
        if !awaited {
            self.ping_at = NEVER;
        } else if self.ping_at == NEVER {
            // Rounded, so that one waking serves the timers of many peers.
            let timeout = self.sender.round_trip.timeout(self.unanswered);
            self.ping_at = (out.now + timeout) | ((1 << (timeout / 4).ilog2()) - 1);
        }
    }

    pub fn send_ack<N: Network<Route = R>>(&mut self, out: &mut Output<'_, N>) {
        if let Some(route) = self.path.route() {
            let (header, bitmap) = self.receiver.take_ack();
            out.control(&route, header, &bitmap);
            out.counters.acks += 1;
        }
    }
}
