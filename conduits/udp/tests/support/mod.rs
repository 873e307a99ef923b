//! Jobs whose ranks are conduits in this process.

#![allow(dead_code, reason = "each test program uses a part")]

use std::net::SocketAddr;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use gasline_conduit::{Channel, Conduit, Rank, Setup, Sink, Sleep, Ticket};
use gasline_conduit_udp::DRIVER;
use nix::sys::socket::{SockaddrIn, getsockname};

pub struct End {
    pub conduit: Box<dyn Conduit>,
    pub inbox: Inbox,
}

/// The messages that have arrived, and the lines for the log.
#[derive(Default)]
pub struct Inbox(pub Vec<(Rank, Vec<u8>)>, pub Vec<String>);

impl Sink for Inbox {
    fn message(&mut self, source: Rank, bytes: &[u8]) {
        self.0.push((source, bytes.to_vec()));
    }

    fn log(&mut self, line: String) {
        self.1.push(line);
    }

    fn completed(&mut self, _: Ticket) {
        panic!("udp has no one-sided operations");
    }
}

impl End {
    pub fn poll(&mut self) -> bool {
        self.conduit.poll(&mut self.inbox).unwrap()
    }

    pub fn counter(&self, name: &str) -> u64 {
        self.conduit.counters().iter().find(|counter| counter.0 == name).unwrap().1
    }

    /// The addresses of its UDP and TCP sockets.
    pub fn addresses(&mut self) -> Vec<SocketAddr> {
        let Sleep::Until { readable, .. } = self.conduit.prepare_sleep().unwrap() else {
            panic!("an idle conduit is busy");
        };
        readable
            .iter()
            .map(|fd| getsockname::<SockaddrIn>(*fd).unwrap())
            .map(|at| SocketAddr::V4(at.into()))
            .collect()
    }
}

pub fn job(ranks: usize, small_buffers: bool) -> Vec<End> {
    open_channel(Channel::ONLY, ranks, small_buffers)
}

/// Opens one channel on every rank.
pub fn open_channel(channel: Channel, ranks: usize, small_buffers: bool) -> Vec<End> {
    let published = Mutex::new(vec![Vec::new(); ranks]);
    let open = |rank: usize| {
        let allgather = &mut |endpoint: &[u8]| {
            published.lock().unwrap()[rank] = endpoint.to_vec();
            until(|| !published.lock().unwrap().contains(&Vec::new()));
            Ok(published.lock().unwrap().clone())
        };
        let rank = rank as Rank;
        let hosts = &vec![0; ranks];
        let setup = Setup { channel, rank, hosts, secret: [1; 16], small_buffers, allgather };
        End { conduit: (DRIVER.open)(setup).unwrap(), inbox: Inbox::default() }
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..ranks).map(|rank| scope.spawn(move || open(rank))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

pub fn until(mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < Duration::from_secs(60), "timed out");
        std::thread::sleep(Duration::from_micros(50));
    }
}
