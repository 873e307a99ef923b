//! Drives the protocol with the socket and the clock.

use std::ops::Range;
use std::time::{Duration, Instant};

use gasline_conduit::{Body, Conduit, Error, Rank, Result, Sink, Sleep};

use crate::link::Link;
use crate::lookout::Lookout;
use gasline_conduit::reliable::{Endpoint, MILLISECOND, Message, NEVER, Time};

/// Holds any datagram, and any run of them that the kernel merges.
const BUFFER: usize = 64 << 10;
/// A shorter body is quicker to copy than to give the kernel as a part of its own.
const LEAST_LOAN: usize = 1 << 10;
/// The same for a whole message, which would otherwise take a cheaper system call.
const LEAST_GIFT: usize = 16 << 10;
/// Bounds on one poll.
const BATCH_READS: usize = 32;
const BATCH_BYTES: usize = 256 << 10;
/// A poll that comes this long after the last is likely to find several datagrams.
const LONG_GAP: Time = MILLISECOND;

/// An open udp conduit. It is aligned so that two channels share no cache line.
#[repr(align(128))]
pub struct Udp {
    pub endpoint: Endpoint<Link>,
    lookout: Lookout,
    ranks: Rank,
    start: Instant,
    buffer: Box<[u8]>,
    /// How many polls in a row have stopped before the socket was empty.
    streak: u32,
    polled_at: Time,
}

impl Udp {
    pub fn new(endpoint: Endpoint<Link>, lookout: Lookout, ranks: Rank) -> Self {
        let buffer = vec![0; BUFFER].into();
        Self { endpoint, lookout, ranks, start: Instant::now(), buffer, streak: 0, polled_at: 0 }
    }

    fn send(&mut self, peer: Rank, message: Message<'_>) -> Result<bool> {
        let len = message.len();
        if peer >= self.ranks || len > self.max_message(peer) {
            return Err(Error::Local(format!("udp cannot send {len} bytes to rank {peer}")));
        }
        Ok(self.endpoint.send(peer, message, || since(self.start)))
    }

    fn now(&self) -> Time {
        since(self.start)
    }
}

fn since(start: Instant) -> Time {
    start.elapsed().as_nanos() as Time
}

impl Conduit for Udp {
    fn max_message(&self, peer: Rank) -> usize {
        self.endpoint.network.max_message(peer)
    }

    fn try_send(&mut self, peer: Rank, head: &[u8], body: Body<'_>) -> Result<bool> {
        self.send(peer, Message::Parts(head, body, Body::EMPTY))
    }

    unsafe fn try_lend(&mut self, peer: Rank, head: &[u8], body: Body<'_>) -> Result<bool> {
        if body.len() < LEAST_LOAN {
            return self.try_send(peer, head, body);
        }
        // SAFETY: the protocol lets go of a loan when it is recalled or acknowledged. Each frame
        // acknowledges all that its sender has received, before its own message is offered.
        let loan = unsafe { Body::new(body.as_ptr(), body.len()) };
        self.send(peer, Message::Parts(head, Body::EMPTY, loan))
    }

    fn try_give(&mut self, peer: Rank, message: &mut Vec<u8>) -> Result<bool> {
        if message.len() < LEAST_GIFT {
            return self.try_send(peer, message, Body::EMPTY);
        }
        self.send(peer, Message::Owned(message))
    }

    fn recall(&mut self, addresses: Range<usize>) {
        self.endpoint.recall(&addresses);
    }

    fn flush(&mut self) -> Result<()> {
        self.endpoint.flush_promptly(|| since(self.start));
        Ok(())
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool> {
        // A datagram that follows an empty poll is likely to be alone, and someone is waiting for
        // it: looking for a second would add a system call to every round trip.
        let now = self.now();
        let gap = now - std::mem::replace(&mut self.polled_at, now);
        let limit = if self.streak < 2 && gap < LONG_GAP { 1 } else { BATCH_READS };
        let mut reads = 0;
        let mut bytes = 0;
        self.streak = self.streak.saturating_add(1);
        while reads < limit && bytes < BATCH_BYTES {
            let received = self.endpoint.network.socket.receive(&mut self.buffer);
            let failed = |cause| Error::Local(format!("cannot read the udp socket: {cause}"));
            let Some((len, origin)) = received.map_err(failed)? else {
                self.streak = 0;
                break;
            };
            self.endpoint.network.origin = origin;
            let deliver = |source, message: &[u8]| sink.message(source, message);
            self.endpoint.receive(&self.buffer[..len], now, deliver);
            reads += 1;
            bytes += len;
        }
        // The timers of a lone message are set by its answer's flush, or else by the next poll's.
        if !(1..=2).contains(&self.streak) || self.endpoint.is_flush_urgent() {
            self.endpoint.flush(now);
        }
        // After a pause the answers may be waiting in the socket, so read on before timing out.
        if self.streak == 0 || self.streak > 2 {
            self.endpoint.expire(now);
        }
        if self.streak == 0 {
            self.lookout.run(&mut self.endpoint, now)?;
        }
        if !self.endpoint.network.log.is_empty() {
            self.endpoint.network.log.drain(..).for_each(|line| sink.log(line));
        }
        Ok(reads > 0)
    }

    fn prepare_sleep(&mut self) -> Result<Sleep> {
        let now = self.now();
        let deadline = self.endpoint.settle(now).min(self.lookout.deadline(&self.endpoint));
        if deadline <= now {
            return Ok(Sleep::Busy);
        }
        let socket = self.endpoint.network.socket.fd();
        Ok(Sleep::Until {
            readable: [socket].into_iter().chain(self.lookout.fd()).collect(),
            timeout: (deadline != NEVER).then(|| Duration::from_nanos(deadline - now)),
        })
    }

    fn is_drained(&self) -> bool {
        self.endpoint.is_drained()
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        let counters = self.endpoint.counters;
        vec![
            ("datagrams", counters.datagrams),
            ("retransmits", counters.retransmits),
            ("drops", counters.drops),
            ("acks", counters.acks),
            ("pings", counters.pings),
            ("splits", counters.splits),
        ]
    }

    fn waiting_for(&self) -> Vec<String> {
        let line = |rank| {
            let backlog = Some(self.endpoint.backlog(rank)).filter(|backlog| *backlog > 0)?;
            let silence = self.endpoint.silent_since(rank).map_or(0, |since| self.now() - since);
            let silence = Duration::from_nanos(silence);
            let remark = self.lookout.remark(rank);
            Some(format!(
                "rank {rank} to acknowledge {backlog} udp messages (silent for {:.1} s{remark})",
                silence.as_secs_f64()
            ))
        };
        (0..self.ranks).filter_map(line).collect()
    }

    fn close(&mut self) {
        // Peers may be waiting for the last acknowledgements in order to drain.
        self.endpoint.settle(self.now());
    }
}
