//! Connections, messages, credits and sleep.

use std::os::fd::{BorrowedFd, RawFd};
use std::time::Duration;

use gasline_conduit::{Body, Rank, Sleep};
use nix::poll::{PollFd, PollFlags, poll};

use super::{Job, Node, pattern};
use crate::vm::guest;

#[test]
fn floods_arrive_once_and_in_order() {
    guest(|| {
        const RANKS: usize = 3;
        const EACH: usize = 150;
        for small in [false, true] {
            let mut job = Job::open(RANKS, small);
            let most = job.nodes[0].conduit.max_message(1);
            let message = |from: usize, at| pattern(from + at, [0, 8, 220, 221, 900, most][at % 6]);
            let mut sent = [[0; RANKS]; RANKS];
            job.until(|nodes| {
                for (from, to) in (0..RANKS * RANKS).map(|pair| (pair / RANKS, pair % RANKS)) {
                    let conduit = &mut nodes[from].conduit;
                    let sent = &mut sent[from][to];
                    while *sent < EACH
                        && conduit.try_send(to as Rank, &message(from, *sent), Body::EMPTY).unwrap()
                    {
                        *sent += 1;
                    }
                    conduit.flush().unwrap();
                }
                let has_all = |node: &Node| node.inbox.messages.len() >= RANKS * EACH;
                nodes.iter().all(|node| has_all(node) && node.conduit.is_drained())
            });
            for node in &job.nodes {
                for from in 0..RANKS {
                    let theirs = node.inbox.messages.iter().filter(|it| it.0 == from as Rank);
                    let expected = (0..EACH).map(|at| message(from, at));
                    assert!(theirs.map(|it| it.1.clone()).eq(expected), "from {from}");
                }
            }
        }
    });
}

#[test]
fn a_sender_stops_at_its_credits_until_the_receiver_polls() {
    guest(|| {
        let mut job = Job::open(2, false);
        job.send(0, 1, b"first");
        job.receive(1);
        let sender = &mut job.nodes[0];
        let taken =
            (0..100).take_while(|_| sender.conduit.try_send(1, b"x", Body::EMPTY).unwrap()).count();
        assert_eq!((taken, sender.count("credit_stalls")), (31, 1));
        assert!(sender.conduit.waiting_for()[0].starts_with("rank 1: receive credits"));
        job.send(0, 1, b"last");
        assert!(job.nodes[1].count("credit_messages") > 0);
    });
}

#[test]
fn only_ranks_that_talk_are_connected() {
    guest(|| {
        let mut job = Job::open(4, false);
        let connections = |job: &Job| [0, 1, 2, 3].map(|at| job.nodes[at].count("connections"));
        assert_eq!(connections(&job), [0; 4]);
        job.send(3, 1, b"hello");
        assert_eq!(job.receive(1), (3, b"hello".to_vec()));
        assert_eq!(connections(&job), [0, 1, 0, 1]);
        assert_eq!(job.nodes[1].inbox.log, ["connected to rank 3 on rxe1:1"]);
        // Rank 1 is the second on its host, so the pair uses the second rail.
        assert_eq!(["rail0_bytes", "rail1_bytes"].map(|name| job.nodes[3].count(name)), [0, 5]);
    });
}

#[test]
fn lost_greetings_and_a_full_receive_queue_only_delay() {
    guest(|| {
        // Rank 0 has room for two greetings and four messages.
        let mut job = Job::open(6, true);
        for node in &mut job.nodes[1..] {
            assert!(!node.conduit.try_send(0, b"x", Body::EMPTY).unwrap());
            // Rank 0 takes none meanwhile.
            while node.count("retransmits") == 0 {
                node.poll().unwrap();
            }
        }
        for from in 1..6 {
            job.send(from, 0, b"first");
            job.receive(0);
        }
        assert!(job.nodes.iter().map(|node| node.count("retransmits")).sum::<u64>() >= 3);
        for node in &mut job.nodes[1..] {
            node.poll().unwrap();
            assert!(node.conduit.try_send(0, b"second", Body::EMPTY).unwrap());
            node.conduit.flush().unwrap();
        }
        std::thread::sleep(Duration::from_millis(100));
        let mut sources = [0; 5].map(|_| job.receive(0).0);
        sources.sort_unstable();
        assert_eq!(sources, [1, 2, 3, 4, 5]);
    });
}

fn settle(node: &mut Node) -> (Vec<RawFd>, Option<Duration>) {
    loop {
        match node.conduit.prepare_sleep().unwrap() {
            Sleep::Busy => assert!(node.poll().unwrap()),
            Sleep::Until { readable, timeout } => return (readable, timeout),
        }
    }
}

fn wakes(readable: &[RawFd], milliseconds: u16) -> bool {
    // SAFETY: the conduit that owns the descriptors is open.
    let watch = |fd: &RawFd| PollFd::new(unsafe { BorrowedFd::borrow_raw(*fd) }, PollFlags::POLLIN);
    poll(&mut readable.iter().map(watch).collect::<Vec<_>>(), milliseconds).unwrap() > 0
}

#[test]
fn a_sleeper_is_woken_by_greetings_and_messages_and_nothing_else() {
    guest(|| {
        let mut job = Job::open(2, false);
        let (readable, timeout) = settle(&mut job.nodes[1]);
        assert!(timeout.is_none() && !wakes(&readable, 50));
        assert!(!job.nodes[0].conduit.try_send(1, b"x", Body::EMPTY).unwrap());
        assert!(settle(&mut job.nodes[0]).1.is_some(), "a caller needs its timer");
        // The request leaves at the poll after another thread has made the queue pair.
        assert!((0..6000).any(|_| job.nodes[0].poll().is_ok() && wakes(&readable, 10)));

        job.send(0, 1, b"one");
        job.receive(1);
        while wakes(&settle(&mut job.nodes[1]).0, 100) {}
        job.send(0, 1, b"two");
        assert!(wakes(&readable, 60_000));
        // The message came before this arming, which must not hide it.
        assert_eq!(job.nodes[1].conduit.prepare_sleep().unwrap(), Sleep::Busy);
        assert_eq!(job.receive(1).1, b"two");
    });
}
