//! Which route reaches a peer, and how large a datagram it carries.

use super::wire::{Header, Kind};
use super::{MILLISECOND, NEVER, Network, Output, SECOND, SMALLEST_DATAGRAM, Time};

/// Rounds in which a better route than the first to answer may still take over.
const ROUNDS_TO_IMPROVE: u8 = 5;
/// UDP payloads that fit the usual MTUs over IPv6: 9000, 4092, 2044, 1500, 1450, 1400 and 1280.
const USUAL_SIZES: [usize; 7] = [8952, 4044, 1996, 1452, 1402, 1352, 1232];

/// The way to one peer.
pub struct Path<R> {
    /// A route that is known to lead to the peer, and its place in the order of preference.
    chosen: Option<(usize, R)>,
    connect_rounds: u8,
    connect_at: Time,
    /// The largest datagram that is believed to pass, and the largest that the route allows.
    size: usize,
    ceiling: usize,
    measure_rounds: u8,
    measure_at: Time,
}

impl<R: Copy> Path<R> {
    pub fn new() -> Self {
        Self {
            chosen: None,
            connect_rounds: 0,
            connect_at: NEVER,
            size: SMALLEST_DATAGRAM,
            ceiling: SMALLEST_DATAGRAM,
            measure_rounds: 0,
            measure_at: 0,
        }
    }

    pub fn route(&self) -> Option<R> {
        self.chosen.map(|(_, route)| route)
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn has_shrunk(&self) -> bool {
        self.size < self.ceiling
    }

    /// When [`search`](Self::search) next has work.
    pub fn deadline(&self) -> Time {
        self.connect_at
    }

    /// Takes the route at `place`, which carries `size` bytes, unless a better one has answered.
    pub fn adopt(&mut self, place: usize, route: R, size: usize) {
        if self.is_improved_by(place) {
            self.chosen = Some((place, route));
            (self.size, self.ceiling) = (size, size);
        }
    }

    pub fn is_improved_by(&self, place: usize) -> bool {
        self.chosen.is_none_or(|(chosen, _)| place < chosen)
    }

    /// Sends connection requests by the best route, then by all, for as long as one is `wanted`.
    pub fn search<N: Network<Route = R>>(&mut self, wanted: bool, out: &mut Output<'_, N>) {
        let worthwhile = match self.chosen {
            None => wanted,
            Some((place, _)) => place > 0 && self.connect_rounds < ROUNDS_TO_IMPROVE,
        };
        if !worthwhile {
            self.connect_at = NEVER;
        } else if self.connect_at == NEVER || self.connect_at <= out.now {
            let all = if self.connect_rounds == 0 { 1 } else { usize::MAX };
            let count = self.chosen.map_or(all, |(place, _)| place);
            for (place, route) in out.network.routes(out.peer).iter().take(count).enumerate() {
                out.control(route, Header::new(Kind::Connect, place as u32), &[]);
            }
            self.connect_at = out.now + ((4 * MILLISECOND) << (2 * self.connect_rounds.min(4)));
            self.connect_rounds = self.connect_rounds.saturating_add(1);
        }
    }

    /// Has [`search`](Self::search) try again at once, if no route has answered.
    pub fn retry_now(&mut self) {
        if self.chosen.is_none() {
            self.connect_at = 0;
        }
    }

    /// Large datagrams vanish while small ones pass: falls back to what every path carries.
    pub fn shrink(&mut self) {
        self.size = SMALLEST_DATAGRAM.min(self.ceiling);
        self.measure_rounds = 0;
        self.measure_at = 0;
    }

    /// After [`shrink`](Self::shrink), tries larger sizes, less and less often.
    pub fn measure<N: Network<Route = R>>(&mut self, route: &R, out: &mut Output<'_, N>) {
        if !self.has_shrunk() || out.now < self.measure_at {
            return;
        }
        let padding = vec![0; self.ceiling];
        let usual = USUAL_SIZES.into_iter().filter(|size| *size < self.ceiling);
        for size in usual.chain([self.ceiling]).filter(|size| *size > self.size) {
            let header = Header::new(Kind::Measure, size as u32);
            out.control(route, header, &padding[super::HEADER..size]);
        }
        self.measure_at = out.now + (MILLISECOND << self.measure_rounds.min(14)).min(10 * SECOND);
        self.measure_rounds = self.measure_rounds.saturating_add(1);
    }

    /// A datagram of `size` bytes has passed.
    pub fn measured(&mut self, size: usize) {
        self.size = size.clamp(self.size, self.ceiling);
    }
}
