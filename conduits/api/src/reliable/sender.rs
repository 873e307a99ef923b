//! Keeps one peer's messages until they have arrived, and decides what to transmit.
//!
//! A message is sent again only on evidence: an acknowledgement that lacks it although later
//! transmissions arrived. A timeout merely asks for such evidence, so a peer that is slow to poll
//! costs a few small pings and no retransmission.

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;

use crate::Body;

use super::congestion::{RoundTrip, Window};
use super::pool::Pool;
use super::wire::{HEADER, Header, Kind, ahead};
use super::{
    FIRST_NUMBER, MAX_BURST, MAX_QUEUE, MAX_SEGMENTS, MICROSECOND, Message, NEVER, Network, Output,
    Time,
};

/// Roughly what a frame takes in the peer's socket buffer beyond its bytes.
const OVERHEAD: usize = 512;
/// Losses of one message after which the size of datagrams is suspected.
const LOSSES_TO_SHRINK: u8 = 5;
const MAX_REORDERING: u32 = 192;
/// The wait after the socket had no room.
const SOCKET_RETRY: Time = 50 * MICROSECOND;

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    New,
    Flying,
    Lost,
    Arrived,
}

/// The end of a message, if that was not copied.
enum Rest {
    Lent(Body<'static>),
    /// A buffer of the pool's.
    Owned(Vec<u8>),
}

impl Rest {
    const NONE: Self = Self::Lent(Body::EMPTY);

    fn body(&self) -> Body<'_> {
        match self {
            Self::Lent(loan) => *loan,
            Self::Owned(buffer) => buffer[..].into(),
        }
    }
}

struct Slot {
    /// Room for a header, then the message. Given back on arrival.
    frame: Vec<u8>,
    rest: Rest,
    cost: usize,
    state: State,
    /// Of the latest transmission.
    serial: u32,
    sent_at: Time,
    resent: bool,
    losses: u8,
}

impl Slot {
    fn len(&self) -> usize {
        self.frame.len() + self.rest.body().len()
    }

    fn parts(&self) -> impl Iterator<Item = Body<'_>> {
        [self.frame[..].into(), self.rest.body()].into_iter().filter(|part| !part.is_empty())
    }
}

/// What an acknowledgement showed.
#[derive(Default)]
pub struct News {
    /// Something arrived or was lost.
    pub progress: bool,
    pub loss: bool,
    /// A message keeps getting lost, so the path may be narrower than believed.
    pub too_large: bool,
}

/// The messages that an acknowledgement was the first to report.
#[derive(Default)]
struct Arrivals {
    cost: usize,
    serial: u32,
    sent_at: Option<Time>,
}

/// The sending half of a stream.
pub struct Sender {
    queue: VecDeque<Slot>,
    /// The number of the first message in the queue.
    base: u32,
    /// How many at the front are not `New`, and how many of those are `Lost`.
    sent: usize,
    lost: usize,
    /// The bytes of the `New` frames.
    unsent: usize,
    /// The cost of the whole queue, of what is `Flying`, and of what flew since an urgent frame.
    queued: usize,
    flying: usize,
    unasked: usize,
    /// The cost of what has arrived while the pool was spent. That much may be queued from the
    /// reserve, so a peer that has stopped gets none of it.
    earned: usize,
    /// The latest transmission.
    serial: u32,
    /// By how many transmissions a frame may be overtaken before it counts as lost.
    reordering: u32,
    window: Window,
    pub round_trip: RoundTrip,
}

/// A route, and the longest datagram that it carries.
pub struct Way<'a, R> {
    pub route: &'a R,
    pub size: usize,
}

impl Sender {
    pub fn new(max_message: usize, window: usize, ack_delay: Time) -> Self {
        Self {
            queue: VecDeque::new(),
            base: FIRST_NUMBER,
            sent: 0,
            lost: 0,
            unsent: 0,
            queued: 0,
            flying: 0,
            unasked: 0,
            earned: 0,
            serial: FIRST_NUMBER,
            reordering: 3,
            window: Window::new(HEADER + max_message + OVERHEAD, window),
            round_trip: RoundTrip::new(ack_delay),
        }
    }

    /// The messages not yet known to have arrived in order.
    pub fn backlog(&self) -> usize {
        self.queue.len()
    }

    pub fn has_work(&self) -> bool {
        self.lost > 0 || self.sent < self.queue.len()
    }

    /// Whether one more frame of `len` bytes would not fit the system call that the rest need.
    pub fn has_burst(&self, len: usize) -> bool {
        self.unsent + len > MAX_BURST || self.queue.len() - self.sent >= MAX_SEGMENTS
    }

    /// Queues a message if there is room. An empty queue always has room, so that peers which
    /// are slow cannot starve the others of buffers.
    pub fn push(&mut self, message: Message<'_>, pool: &mut Pool) -> bool {
        let full = self.has_burst(0)
            || self.queue.len() == MAX_QUEUE
            || self.queued >= 2 * self.window.limit()
            || pool.is_spent() && self.queued >= self.earned.min(pool.share());
        if full && !self.queue.is_empty() {
            return false;
        }
        let (head, body, rest): (&[u8], _, _) = match message {
            Message::Parts(head, body, loan) => (head, body, Rest::Lent(loan)),
            Message::Owned(bytes) if Pool::suits(bytes) => {
                (&[], Body::EMPTY, Rest::Owned(pool.exchange(bytes)))
            }
            Message::Owned(bytes) => (bytes, Body::EMPTY, Rest::NONE),
        };
        let mut frame = pool.take(HEADER + head.len() + body.len());
        frame.extend_from_slice(&[0; HEADER]);
        frame.extend_from_slice(head);
        body.append_to(&mut frame);
        let len = frame.len() + rest.body().len();
        let cost = len + OVERHEAD;
        let state = State::New;
        self.unsent += len;
        self.queued += cost;
        let slot =
            Slot { frame, rest, cost, state, serial: 0, sent_at: 0, resent: false, losses: 0 };
        self.queue.push_back(slot);
        true
    }

    /// Copies the loans that start among `addresses`.
    pub fn recall(&mut self, addresses: &Range<usize>, pool: &mut Pool) {
        for slot in &mut self.queue {
            if let Rest::Lent(loan) = slot.rest
                && !loan.is_empty()
                && addresses.contains(&loan.as_ptr().addr())
            {
                let mut frame = pool.take(slot.len());
                slot.parts().for_each(|part| part.append_to(&mut frame));
                pool.give(mem::replace(&mut slot.frame, frame));
                slot.rest = Rest::NONE;
            }
        }
    }

    /// Gives back the memory of a queue that a burst made long.
    pub fn shrink_if_idle(&mut self) {
        if self.queue.is_empty() {
            self.queue.shrink_to(4);
        }
    }

    /// A `Ping` whose reply marks as lost every earlier transmission that it does not report.
    pub fn ping(&mut self) -> Header {
        self.serial = self.serial.wrapping_add(MAX_REORDERING);
        Header { serial: self.serial, ..Header::new(Kind::Ping, 0) }
    }

    /// Transmits what the window allows, lost messages first, in datagrams
    /// that acknowledge `ack`. Returns whether any left, and when to try again if not for an
    /// acknowledgement.
    pub fn transmit<N: Network>(
        &mut self,
        way: Way<'_, N::Route>,
        ack: u32,
        out: &mut Output<'_, N>,
    ) -> (bool, Time) {
        let mut from = if self.lost > 0 { 0 } else { self.sent };
        let mut any = false;
        loop {
            let mut places = [0; MAX_SEGMENTS];
            let most = match self.window.allowance(out.now) {
                Ok(bytes) => self.flying.saturating_add(bytes).min(self.window.size()),
                Err(time) => return (any, time),
            };
            let count = self.pick(from, way.size, most, &mut places);
            let before = self.flying;
            let places = &places[..count];
            let Some(&last) = places.last() else { return (any, NEVER) };
            let Some(unasked) = self.emit(places, Way { ..way }, ack, out) else {
                return (any, out.now + SOCKET_RETRY);
            };
            self.unasked = unasked;
            for &place in places {
                out.counters.retransmits += u64::from(self.mark_sent(place.into(), out.now));
            }
            self.window.sent(self.flying - before, out.now);
            from = usize::from(last) + 1;
            any = true;
            if !self.has_work() {
                return (true, NEVER);
            }
        }
    }

    /// Whether `ack` covers the only message, and nothing of that is lent.
    pub fn is_emptied_by(&self, ack: u32) -> bool {
        (self.queue.len(), self.sent, self.lost) == (1, 1, 0)
            && ack == self.base.wrapping_add(1)
            && self.queue[0].rest.body().is_empty()
    }

    /// Transmits the one message behind those that have `arrived`, if it is new and needs no pacing,
    /// and only then reads the `clock`. Returns whether it left.
    #[inline]
    pub fn transmit_lone<N: Network>(
        &mut self,
        arrived: u16,
        way: Way<'_, N::Route>,
        ack: u32,
        out: &mut Output<'_, N>,
        clock: impl FnOnce() -> Time,
    ) -> bool {
        let place = usize::from(arrived);
        if (self.queue.len(), self.sent) == (place + 1, place)
            && self.queue[place].len() <= way.size
            && self.window.is_short()
            && let Some(unasked) = self.emit(&[arrived], way, ack, out)
        {
            self.unasked = unasked;
            out.now = clock();
            self.mark_sent(place, out.now);
            return true;
        }
        false
    }

    /// Chooses frames for one system call: any that fit one datagram together, or a run of one
    /// length (the last may be shorter) for the kernel to cut apart, or one that needs splitting.
    /// No more than `most` is then in flight.
    fn pick(
        &self,
        from: usize,
        size: usize,
        most: usize,
        places: &mut [u16; MAX_SEGMENTS],
    ) -> usize {
        let mut count = 0;
        let mut bytes = 0;
        let mut first = 0;
        let mut flying = self.flying;
        for (slot, place) in self.queue.range(from..).zip(from..) {
            if matches!(slot.state, State::Flying | State::Arrived) {
                continue;
            }
            let len = slot.len();
            let regular = first <= size && bytes == count * first && len <= first;
            let joins = count == 0 || bytes + len <= size || regular && bytes + len <= MAX_BURST;
            let allowed = flying == 0 || flying + slot.cost <= most;
            if !joins || !allowed || count == MAX_SEGMENTS {
                break;
            }
            // Once lengths differ, `first` is zero and only the first rule applies.
            first = if count == 0 || (regular && len == first) { len } else { 0 };
            places[count] = place as u16;
            count += 1;
            bytes += len;
            flying += slot.cost;
        }
        count
    }

    /// Signs and sends the frames at `places`. Returns the new `unasked`, unless refused.
    #[inline(always)]
    fn emit<N: Network>(
        &mut self,
        places: &[u16],
        Way { route, size }: Way<'_, N::Route>,
        ack: u32,
        out: &mut Output<'_, N>,
    ) -> Option<usize> {
        let mut unasked = self.unasked;
        let mut bytes = 0;
        for (&place, nth) in places.iter().zip(1..) {
            let slot = &mut self.queue[place.into()];
            unasked += slot.cost;
            // Four acknowledgements for each window keep it moving; the rest may be delayed.
            let due = unasked >= self.window.size() / 4 || slot.state == State::Lost;
            let urgent = due && nth as usize == places.len();
            let header = Header {
                ack,
                serial: self.serial.wrapping_add(nth),
                total: (slot.len() - HEADER) as u16,
                urgent: urgent.into(),
                ..Header::new(Kind::Data, self.base.wrapping_add(place.into()))
            };
            if urgent {
                unasked = 0;
            }
            bytes += slot.len();
            if slot.len() > size {
                let message = Body::concat(&[slot.frame[HEADER..].into(), slot.rest.body()]);
                return out.pieces(route, header, &message, size).then_some(unasked);
            }
            slot.frame[..HEADER].copy_from_slice(&out.codec.seal_whole(out.peer, header));
        }
        let first = &self.queue[places[0].into()];
        let accepted = if places.len() == 1 && first.rest.body().is_empty() {
            out.datagrams(route, &[Body::from(&first.frame[..])], None)
        } else {
            let mut parts = [Body::EMPTY; 2 * MAX_SEGMENTS];
            let all = places.iter().flat_map(|place| self.queue[usize::from(*place)].parts());
            let count = parts.iter_mut().zip(all).map(|(room, part)| *room = part).count();
            out.datagrams(route, &parts[..count], (bytes > size).then(|| first.len()))
        };
        accepted.then_some(unasked)
    }

    /// Records a transmission, and returns whether it was a repeat.
    fn mark_sent(&mut self, place: usize, now: Time) -> bool {
        let slot = &mut self.queue[place];
        slot.resent = slot.state == State::Lost;
        if slot.resent {
            self.lost -= 1;
        } else {
            self.sent += 1;
            self.unsent -= slot.len();
        }
        self.serial = self.serial.wrapping_add(1);
        slot.state = State::Flying;
        slot.serial = self.serial;
        slot.sent_at = now;
        self.flying += slot.cost;
        slot.resent
    }

    /// Takes the acknowledgement in `header`, and for an `Ack` frame its `bitmap`. Returns `None`
    /// if it claims something that was never sent.
    pub fn acknowledge(
        &mut self,
        header: &Header,
        bitmap: Option<&[u8]>,
        now: Time,
        pool: &mut Pool,
    ) -> Option<News> {
        let covered = ahead(header.ack, self.base);
        let echo = bitmap.map(|_| header.serial);
        if covered > self.sent as i32 || echo.is_some_and(|echo| ahead(echo, self.serial) > 0) {
            return None;
        }
        // A newer acknowledgement has overtaken this one.
        let Ok(covered) = usize::try_from(covered) else { return Some(News::default()) };
        let flying = self.flying;
        let scarce = pool.is_spent();
        let mut arrivals = Arrivals::default();
        for _ in 0..covered {
            self.mark_arrived(0, echo, &mut arrivals, pool);
            self.queued -= self.queue.pop_front().map_or(0, |slot| slot.cost);
        }
        self.base = header.ack;
        self.sent -= covered;
        let bits = bitmap.unwrap_or_default();
        // The first is missing by definition, and must stay so for the timer to keep running.
        for place in 1..self.sent.min(bits.len() * 8) {
            if bits[place / 8] >> (place % 8) & 1 != 0 {
                self.mark_arrived(place, echo, &mut arrivals, pool);
            }
        }
        if arrivals.cost > 0 {
            self.earned = if scarce { self.earned.saturating_add(arrivals.cost) } else { 0 };
            self.window.arrived(arrivals.cost, flying, arrivals.serial, self.unsent > 0, now);
            if let Some(at) = arrivals.sent_at {
                self.round_trip.sample(now - at);
                self.window.sample(now - at);
            }
        }
        let mut news = News { progress: arrivals.cost > 0, ..News::default() };
        if let Some(echo) = echo {
            self.find_losses(echo, &mut news);
        }
        self.unasked = self.unasked.min(self.flying);
        Some(news)
    }

    fn mark_arrived(
        &mut self,
        place: usize,
        echo: Option<u32>,
        arrivals: &mut Arrivals,
        pool: &mut Pool,
    ) {
        let slot = &mut self.queue[place];
        let state = mem::replace(&mut slot.state, State::Arrived);
        match state {
            State::Flying => self.flying -= slot.cost,
            State::Lost => self.lost -= 1,
            State::New | State::Arrived => return,
        }
        let before_repeat = slot.resent && echo.is_some_and(|echo| ahead(slot.serial, echo) > 0);
        if state == State::Lost || before_repeat {
            // It was only late, so be slower to call the next one lost.
            self.reordering = (self.reordering + 1).min(MAX_REORDERING);
        }
        pool.give(mem::take(&mut slot.frame));
        if let Rest::Owned(buffer) = mem::replace(&mut slot.rest, Rest::NONE) {
            pool.give(buffer);
        }
        if arrivals.cost == 0 || ahead(slot.serial, arrivals.serial) > 0 {
            arrivals.serial = slot.serial;
            arrivals.sent_at = (!slot.resent).then_some(slot.sent_at);
        }
        arrivals.cost += slot.cost;
    }

    fn find_losses(&mut self, echo: u32, news: &mut News) {
        for slot in self.queue.range_mut(..self.sent).filter(|slot| slot.state == State::Flying) {
            if ahead(echo, slot.serial) < self.reordering as i32 {
                if slot.resent {
                    continue;
                }
                break; // All that follow left later still.
            }
            slot.state = State::Lost;
            slot.losses = slot.losses.saturating_add(1);
            self.lost += 1;
            self.flying -= slot.cost;
            self.window.lost(slot.cost, slot.serial, self.serial, self.unsent > 0);
            news.progress = true;
            news.loss = true;
            // Small messages count too, as they may have shared a large datagram.
            news.too_large |= slot.losses >= LOSSES_TO_SHRINK;
        }
        if news.too_large {
            self.queue.iter_mut().for_each(|slot| slot.losses = 0);
        }
    }
}
