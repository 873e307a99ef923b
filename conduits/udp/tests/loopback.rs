//! The conduit on real loopback sockets, with every rank driven from one thread.

use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::sync::{Barrier, Mutex};
use std::time::{Duration, Instant};

use gasline_conduit::{Conduit, Error, MIN_MESSAGE, Rank, Setup, Sink, Sleep, Ticket};
use gasline_conduit_udp::DRIVER;
use nix::sys::socket::{SockaddrIn, getsockname};

struct End {
    conduit: Box<dyn Conduit>,
    inbox: Inbox,
}

#[derive(Default)]
struct Inbox(Vec<(Rank, Vec<u8>)>);

impl Sink for Inbox {
    fn message(&mut self, source: Rank, bytes: &[u8]) {
        self.0.push((source, bytes.to_vec()));
    }

    fn completed(&mut self, _: Ticket) {
        panic!("udp has no one-sided operations");
    }
}

impl End {
    fn poll(&mut self) -> bool {
        self.conduit.poll(&mut self.inbox).unwrap()
    }

    fn counter(&self, name: &str) -> u64 {
        self.conduit.counters().iter().find(|counter| counter.0 == name).unwrap().1
    }

    /// The addresses of its UDP and TCP sockets.
    fn addresses(&mut self) -> Vec<SocketAddr> {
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

fn job(ranks: usize, small_buffers: bool) -> Vec<End> {
    let (cards, barrier) = (Mutex::new(vec![Vec::new(); ranks]), Barrier::new(ranks));
    let open = |rank: usize| {
        let allgather = &mut |card: &[u8]| {
            cards.lock().unwrap()[rank] = card.to_vec();
            barrier.wait();
            Ok(cards.lock().unwrap().clone())
        };
        let (rank, hosts) = (rank as Rank, &vec![0; ranks]);
        let setup = Setup {
            channel: gasline_conduit::Channel::ONLY,
            rank,
            hosts,
            secret: [1; 16],
            small_buffers,
            allgather,
        };
        End { conduit: (DRIVER.open)(setup).unwrap(), inbox: Inbox::default() }
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..ranks).map(|rank| scope.spawn(move || open(rank))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn until(mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    while !done() {
        assert!(start.elapsed() < Duration::from_secs(60), "timed out");
        std::thread::sleep(Duration::from_micros(50));
    }
}

#[test]
fn eight_ranks_flood_one_through_any_buffers() {
    for small_buffers in [false, true] {
        let mut ends = job(9, small_buffers);
        let full = ends[1].conduit.max_message(0);
        assert_eq!(full == MIN_MESSAGE, small_buffers);
        let message = |nth: usize| vec![nth as u8; [full, full, 0, 9, 9, 700][nth % 6]];
        let mut sent = [0; 9];
        until(|| {
            for (end, sent) in ends.iter_mut().zip(&mut sent).skip(1) {
                while *sent < 300 && end.conduit.try_send(0, &[], &message(*sent)).unwrap() {
                    *sent += 1;
                }
                end.conduit.flush().unwrap();
            }
            ends.iter_mut().for_each(|end| while end.poll() {});
            ends[0].inbox.0.len() == 8 * 300 && ends.iter().all(|end| end.conduit.is_drained())
        });
        for source in 1..9 {
            let got = ends[0].inbox.0.iter().filter(|got| got.0 == source).map(|got| &got.1);
            assert!(got.cloned().eq((0..300).map(message)), "from rank {source}");
        }
    }
}

#[test]
fn a_recalled_loan_is_not_read_again() {
    let mut ends = job(2, false);
    let mut body = vec![1; 10_000];
    // SAFETY: it is recalled before it changes.
    assert!(unsafe { ends[0].conduit.try_lend(1, &[1], &body) }.unwrap());
    ends[0].conduit.recall(body.as_ptr().addr()..body.as_ptr().addr() + body.len());
    body.fill(2);
    ends[0].conduit.flush().unwrap();
    until(|| ends[1].poll());
    assert_eq!(ends[1].inbox.0, [(0, vec![1; 10_001])]);
}

#[test]
fn strangers_are_dropped_and_counted() {
    let mut ends = job(2, false);
    let [udp, tcp] = ends[0].addresses()[..] else { panic!("expected two sockets") };
    assert!(udp.ip().is_loopback() && tcp.ip().is_loopback());
    let _caller = TcpStream::connect(tcp).unwrap();
    let stranger = UdpSocket::bind("127.0.0.1:0").unwrap();
    for len in [0, 1, 31, 32, 33, 65_507] {
        stranger.send_to(&vec![0; len], udp).unwrap();
    }
    assert!(ends[1].conduit.try_send(0, b"head ", b"body").unwrap());
    ends[1].conduit.flush().unwrap();
    until(|| {
        ends[0].poll();
        ends[0].counter("drops") == 6 && !ends[0].inbox.0.is_empty()
    });
    assert_eq!(ends[0].inbox.0, [(1, b"head body".to_vec())]);
}

#[test]
fn a_peer_that_does_not_poll_is_awaited_and_one_that_ends_is_named() {
    let mut ends = job(2, false);
    let (peer, mut end) = (ends.pop().unwrap(), ends.pop().unwrap());
    assert!(end.conduit.try_send(1, &[], &[]).unwrap());
    until(|| {
        end.poll();
        end.conduit.waiting_for()[0].contains("it is stopped")
    });
    assert_eq!(end.counter("retransmits"), 0);
    drop(peer);
    until(|| match end.conduit.poll(&mut end.inbox) {
        Err(Error::Peer { rank: 1, cause }) if cause.contains("process has ended") => true,
        other => other.map(|_| false).unwrap(),
    });
}
