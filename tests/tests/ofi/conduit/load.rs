//! Peers that stop or lag, and limits that are too low.

use std::fs::File;
use std::thread::sleep;
use std::time::{Duration, Instant};

use gasline_conduit::{Body, Posted, Rank};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::job::{self, Node};

static SOURCE: [u8; 200_000] = [7; _];

/// The number of times that `accepts` does, before it refuses in several polls running.
fn fill(node: &mut Node, mut accepts: impl FnMut(&mut Node) -> bool) -> u64 {
    let mut count = 0;
    for _ in 0..4 {
        while accepts(node) {
            count += 1;
            assert!(count <= 2000, "nothing is refused");
        }
        node.conduit.flush().unwrap();
        node.conduit.poll(&mut node.seen).unwrap();
        sleep(Duration::from_millis(2));
    }
    count
}

/// Rank 0 leaves all that it can for stopped ranks, then talks to rank 1.
pub fn stopped_peers() {
    // With small buffers, two stopped ranks would be enough to hold all of them.
    for (ranks, small_buffers) in [(5, true), (11, false)] {
        job::run(ranks as usize, small_buffers, |mut node| {
            if node.rank == 0 {
                for peer in 1..ranks {
                    node.send(peer, b"first");
                    put(&mut node, peer, 8);
                }
                node.until(|node| node.conduit.is_drained());
            }
            node.meet();
            match node.rank {
                0 => talk_past(&mut node, ranks),
                1 => node.meet(),
                _ => node.meet_stopped(),
            }
            node.until(|node| node.conduit.is_drained());
            node.meet();
            let sent = node.peek(0, 8 * node.rank as usize, 8);
            let sent = u64::from_ne_bytes(sent.try_into().unwrap()) as usize;
            assert_eq!(node.seen.messages.len(), sent + usize::from(node.rank > 0));
        });
    }
}

fn put(node: &mut Node, peer: Rank, len: usize) {
    let to = node.remote(peer, 0);
    let before = node.seen.tickets.len();
    // SAFETY: the source is static.
    node.post(|rdma| unsafe { rdma.try_put(to, SOURCE.as_ptr(), len, None, u64::MAX) });
    node.until(|node| node.seen.tickets[before..].contains(&u64::MAX));
}

/// Notes in rank 0's segment how many messages each peer was sent.
fn talk_past(node: &mut Node, ranks: Rank) {
    let most = node.conduit.max_message(1);
    let mut sent = vec![0; ranks as usize];
    for peer in 2..ranks {
        for len in [most, 8] {
            let send =
                |node: &mut Node| node.conduit.try_send(peer, &SOURCE[..len], Body::EMPTY).unwrap();
            sent[peer as usize] += fill(node, send);
        }
        let to = node.remote(peer, 0);
        for len in [1000, SOURCE.len()] {
            // SAFETY: the source is static.
            let put =
                |node: &mut Node| unsafe { node.rdma().try_put(to, SOURCE.as_ptr(), len, None, 0) };
            fill(node, |node| put(node).unwrap() != Posted::Retry);
        }
    }
    for len in [8, 1000, most].repeat(5) {
        node.send(1, &SOURCE[..len]);
        sent[1] += 1;
        put(node, 1, len);
    }
    put(node, 1, SOURCE.len());
    assert!(node.peek(1, 0, SOURCE.len()) == SOURCE);
    // SAFETY: the segment has room, and is read only after the next barriers.
    unsafe { node.pointer(0, 0).cast::<u64>().copy_from(sent.as_ptr(), sent.len()) };
    node.meet();
}

/// Each case lasts twice as long as it takes to give up on a dead peer.
pub fn slow_peers() {
    let lag = |node: &mut Node, gap: u64| {
        let start = Instant::now();
        while start.elapsed() < Duration::from_secs(2) {
            sleep(Duration::from_millis(gap));
            node.conduit.poll(&mut node.seen).unwrap();
        }
    };
    // The gaps between the polls of the sender and of the receiver, and the number of messages.
    let case = |gaps: [u64; 2], count: usize| {
        job::run(2, true, |mut node| {
            if node.rank == 0 && gaps[0] > 0 {
                assert!(!node.conduit.try_send(1, b"connect", Body::EMPTY).unwrap());
                lag(&mut node, gaps[0]);
            }
            match node.rank {
                0 => (0..count).for_each(|_| node.send(1, b"work")),
                _ if gaps[1] > 0 => lag(&mut node, gaps[1]),
                _ => {}
            }
            node.until(|node| node.rank == 0 || node.seen.messages.len() == count);
            node.until(|node| node.conduit.is_drained());
            node.meet();
        })
    };
    std::thread::scope(|scope| {
        for (gaps, count) in [([0, 2000], 1), ([0, 250], 100), ([700, 0], 1)] {
            scope.spawn(move || case(gaps, count));
        }
    });
}

fn limit_descriptors(soft: u64) {
    setrlimit(Resource::RLIMIT_NOFILE, soft, getrlimit(Resource::RLIMIT_NOFILE).unwrap().1)
        .unwrap();
}

/// The ranks share a process, and need several times its limit.
pub fn few_descriptors() {
    limit_descriptors(32);
    job::run(6, true, |mut node| {
        (0..6).for_each(|peer| node.send(peer, b"hello"));
        node.until(|node| node.seen.messages.len() == 6 && node.conduit.is_drained());
        node.meet();
    });
}

/// Rank 0 asks to connect, and probes, while rank 1 is stopped. Then the descriptors run out.
pub fn no_descriptors() {
    job::run(2, true, |mut node| {
        if node.rank == 0 {
            assert!(!node.conduit.try_send(1, b"connect", Body::EMPTY).unwrap());
            let start = Instant::now();
            node.until(|_| start.elapsed() > Duration::from_secs(2));
            node.meet();
            return node.meet_stopped();
        }
        node.meet_stopped();
        limit_descriptors(200);
        let _all: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
        let error = std::iter::repeat_with(|| node.step()).find_map(Result::err).unwrap();
        let says = ["accept a connection", "open files is 200", "ulimit -n"];
        assert!(says.iter().all(|part| error.to_string().contains(part)), "{error}");
        node.meet_stopped();
    });
}
