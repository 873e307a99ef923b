//! A seeded network and clock for any number of endpoints.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::LazyLock;

use crate::{Body, Rank};
use fastrand::Rng;

use crate::reliable::datagrams;
use crate::reliable::{
    Counters, Endpoint, HEADER, MAX_BURST, MAX_SEGMENTS, MICROSECOND, Message, NEVER, Network,
    Profile, SECOND, Time,
};

pub const SECRET: [u8; 16] = *b"a simulated job.";

/// What the network is like. Chances are in percent.
#[derive(Debug, Clone, Copy)]
pub struct Weather {
    pub loss: u32,
    pub duplication: u32,
    /// The chance that the socket has no room.
    pub refusal: u32,
    pub delay: Time,
    /// A random addition to the delay, which reorders.
    pub jitter: Time,
    /// The time that a byte takes on the link into a rank, and the longest queue before it.
    pub byte_time: Time,
    pub longest_queue: Time,
    /// The datagram size of the interfaces, and what the path between them really carries.
    pub interface: usize,
    pub path: usize,
    /// The first route that leads to the peer. Route 0 otherwise leads back to the sender.
    pub first_route: usize,
    pub window: usize,
    pub pool: usize,
}

pub const FAIR: Weather = Weather {
    loss: 0,
    duplication: 0,
    refusal: 0,
    delay: 10 * MICROSECOND,
    jitter: 0,
    byte_time: 0,
    longest_queue: NEVER,
    interface: 1472,
    path: usize::MAX,
    first_route: 0,
    window: 1 << 20,
    pool: 4 << 20,
};

/// One rank's socket. A route is a rank and a place in the order of preference.
pub struct Port {
    weather: Weather,
    rng: Rng,
    pub sent: Vec<((Rank, usize), Vec<u8>)>,
}

impl Network for Port {
    type Route = (Rank, usize);

    fn profile(&self, _: Rank) -> Profile<Self::Route> {
        let Weather { interface, window, .. } = self.weather;
        Profile { max_message: interface - HEADER, window, certain: None }
    }

    fn routes(&self, peer: Rank) -> Vec<Self::Route> {
        (0..4).map(|place| (peer, place)).collect()
    }

    fn datagram_size(&mut self, _: &Self::Route) -> usize {
        self.weather.interface
    }

    fn transmit(&mut self, to: &Self::Route, parts: &[Body], segment: Option<usize>) -> bool {
        let bytes = Body::concat(parts);
        assert!(segment.unwrap_or(bytes.len()) <= self.weather.interface);
        if let Some(size) = segment {
            assert!(bytes.len() <= MAX_BURST.min(MAX_SEGMENTS * size));
            let length = |parts: &[Body]| parts.iter().map(|part| part.len()).sum::<usize>();
            assert!(bytes.chunks(size).map(<[u8]>::len).eq(datagrams(parts, size).map(length)));
        }
        let accepted = self.rng.u32(..100) >= self.weather.refusal;
        if accepted {
            let datagrams = bytes.chunks(segment.unwrap_or(bytes.len()));
            self.sent.extend(datagrams.map(|datagram| (*to, datagram.to_vec())));
        }
        accepted
    }

    fn reply(&mut self, peer: Rank, datagram: &[u8]) {
        self.sent.push(((peer, usize::MAX), datagram.to_vec()));
    }
}

/// Arrival time, a tie-breaker, destination and bytes.
type Flight = Reverse<(Time, u64, Rank, Vec<u8>)>;

/// A job whose ranks check every message that they are given.
pub struct Job {
    pub weather: Weather,
    pub now: Time,
    pub ranks: Vec<Endpoint<Port>>,
    /// By source and destination: the lengths of the messages to send, and how many have been
    /// sent and received.
    pub streams: Vec<Vec<(Vec<usize>, usize, usize)>>,
    /// Ranks that nothing reaches, as if they were stopped with their sockets full.
    pub deaf: Vec<bool>,
    air: BinaryHeap<Flight>,
    link_free_at: Vec<Time>,
    launched: u64,
    pub rng: Rng,
}

/// Each message is a different stretch of the same noise.
fn message(source: usize, nth: usize, len: usize) -> &'static [u8] {
    static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let mut noise = vec![0; 128 << 10];
        Rng::with_seed(0).fill(&mut noise);
        noise
    });
    &NOISE[(source * 7001 + nth) % (64 << 10)..][..len]
}

impl Job {
    pub fn new(ranks: usize, weather: Weather, seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let endpoint = |rank| {
            let port = Port { weather, rng: rng.fork(), sent: Vec::new() };
            Endpoint::new(rank as Rank, ranks, &SECRET, weather.pool, port)
        };
        Self {
            weather,
            now: 0,
            ranks: (0..ranks).map(endpoint).collect(),
            streams: vec![vec![Default::default(); ranks]; ranks],
            deaf: vec![false; ranks],
            air: BinaryHeap::new(),
            link_free_at: vec![0; ranks],
            launched: 0,
            rng,
        }
    }

    /// Has `from` send `to` messages of these lengths, as fast as it can.
    pub fn plan(&mut self, from: usize, to: usize, lengths: impl IntoIterator<Item = usize>) {
        self.streams[from][to].0.extend(lengths);
    }

    /// Runs until everything has been delivered and acknowledged, and returns how long that took.
    pub fn finish(&mut self) -> Time {
        let start = self.now;
        self.run(600 * SECOND, |job| {
            job.is_delivered() && job.ranks.iter().all(Endpoint::is_drained)
        });
        assert!(self.now - start < 600 * SECOND, "stuck in {:?}", self.weather);
        self.now - start
    }

    pub fn is_delivered(&self) -> bool {
        self.streams.iter().flatten().all(|(planned, _, received)| planned.len() == *received)
    }

    pub fn has_delivered(&self, from: usize, to: usize) -> bool {
        let (planned, _, received) = &self.streams[from][to];
        planned.len() == *received
    }

    /// Runs for `time`, or until `done`.
    pub fn run(&mut self, time: Time, done: impl Fn(&Self) -> bool) {
        let end = self.now + time;
        while self.now < end {
            let timers = (0..self.ranks.len()).map(|rank| self.act(rank)).min().unwrap_or(NEVER);
            if done(self) {
                return;
            }
            let arrival = self.air.peek().map_or(NEVER, |Reverse(flight)| flight.0);
            assert!(timers > self.now, "a timer that has run is still due");
            self.now = timers.min(arrival).min(end);
            while self.air.peek().is_some_and(|Reverse(flight)| flight.0 <= self.now) {
                let Reverse((_, _, to, bytes)) = self.air.pop().unwrap();
                self.arrive(to as usize, &bytes);
            }
        }
    }

    pub fn arrive(&mut self, to: usize, bytes: &[u8]) {
        self.ranks[to].receive(bytes, self.now, |source, got| {
            let (planned, _, received) = &mut self.streams[source as usize][to];
            assert!(got == message(source as usize, *received, planned[*received]), "corrupt");
            *received += 1;
        });
    }

    /// Lets a rank send, and returns its next timer.
    fn act(&mut self, rank: usize) -> Time {
        let endpoint = &mut self.ranks[rank];
        let now = self.now;
        if endpoint.is_flush_urgent() {
            endpoint.flush(now);
        }
        for (to, (planned, sent, _)) in self.streams[rank].iter_mut().enumerate() {
            while let Some(&len) = planned.get(*sent) {
                let bytes = message(rank, *sent, len);
                let (head, body) = bytes.split_at(len.min(16));
                let mut owned = bytes.to_vec();
                let parts = match *sent % 3 {
                    0 => Message::Parts(head, body.into(), Body::EMPTY),
                    1 => Message::Parts(head, Body::EMPTY, body.into()),
                    _ => Message::Owned(&mut owned),
                };
                if !endpoint.send(to as Rank, parts, || now) {
                    break;
                }
                if *sent % 50 == 49 {
                    endpoint.recall(&(body.as_ptr().addr()..body.as_ptr().addr() + 1));
                }
                *sent += 1;
            }
        }
        endpoint.flush_promptly(|| now);
        endpoint.expire(now);
        let deadline = endpoint.next_timer();
        let most = self.weather.pool + (self.streams.len() + 1) * (64 << 10);
        assert!(endpoint.outgoing.lent() <= most && endpoint.incoming.lent() <= most);
        for (route, bytes) in std::mem::take(&mut endpoint.network.sent) {
            self.launch(rank as Rank, route, bytes);
        }
        deadline
    }

    fn launch(&mut self, from: Rank, (to, place): (Rank, usize), bytes: Vec<u8>) {
        let weather = self.weather;
        let to = match place {
            _ if place >= weather.first_route => to,
            0 => from,
            _ => return,
        };
        let free_at = &mut self.link_free_at[to as usize];
        let overflows = free_at.saturating_sub(self.now) > weather.longest_queue;
        let blocked = bytes.len() > weather.path || self.deaf[to as usize];
        if blocked || overflows || self.rng.u32(..100) < weather.loss {
            return;
        }
        *free_at = (*free_at).max(self.now) + weather.byte_time * bytes.len() as Time;
        for _ in 0..1 + u32::from(self.rng.u32(..100) < weather.duplication) {
            let at = *free_at + weather.delay + self.rng.u64(..=weather.jitter);
            self.launched += 1;
            self.air.push(Reverse((at, self.launched, to, bytes.clone())));
        }
    }

    /// The sum of a counter over the ranks.
    pub fn total(&self, counter: impl Fn(&Counters) -> u64) -> u64 {
        self.ranks.iter().map(|rank| counter(&rank.counters)).sum()
    }
}
