//! Peers that stop or lag.

use std::thread::sleep;
use std::time::{Duration, Instant};

use gasline_conduit::{Body, Posted, Rank};

use super::{Job, Node, pattern};
use crate::vm::{guest, set};

#[test]
fn a_lack_of_credits_does_not_hold_up_transfers() {
    guest(|| {
        let mut job = Job::open(2, false);
        let far = job.segment(1, 100_000);
        let data = pattern(1, 100_000);
        job.send(0, 1, b"first");
        let _stopped = job.nodes.pop();
        while job.nodes[0].conduit.try_send(1, &data[..1000], Body::EMPTY).unwrap() {}
        assert_eq!(job.nodes[0].count("credit_stalls"), 1);
        let mut back = vec![0; data.len()];
        job.put(far.at(0), data.as_ptr(), data.len());
        job.get(far.at(0), back.as_mut_ptr(), back.len());
        assert!(back == data);
    });
}

/// A stopped rank's adapter goes on answering until its receive queue is empty. Then it refuses the
/// next message again and again, and all that was posted behind that message waits.
#[test]
fn stopped_peers_with_full_receive_queues_delay_nobody_and_are_not_given_up() {
    guest(|| {
        const STOPPED: std::ops::Range<usize> = 3..7;
        set("GASLINE_IBV_PORTS", "rxe0");
        set("GASLINE_PEER_TIMEOUT", "0.5");
        let mut job = Job::open(STOPPED.end, true);
        let data = pattern(1, 8000);
        let far: Vec<_> = (0..STOPPED.end).map(|rank| job.segment(rank, data.len())).collect();
        for (from, to) in (0..3).flat_map(|from| (2..STOPPED.end).map(move |to| (from, to))) {
            job.send(from, to as Rank, b"first");
            job.receive(to);
        }
        job.until(|nodes| nodes.iter().all(|node| node.conduit.waiting_for().is_empty()));
        let stopped = job.nodes.split_off(STOPPED.start);
        for to in STOPPED {
            for from in [1, 1, 2, 2] {
                job.send(from, to as Rank, b"filler");
                job.finish(from, 0);
            }
            job.send(0, to as Rank, &data[..1000]);
            // SAFETY: `data` outlives the put.
            job.start(0, |rdma| unsafe {
                rdma.try_put(far[to].at(0), data.as_ptr(), 8000, None, 1)
            });
            // SAFETY: as above.
            let put = |node: &mut Node| unsafe {
                node.rdma().try_put(far[to].at(0), data.as_ptr(), 8, None, 1)
            };
            while put(&mut job.nodes[0]).unwrap() != Posted::Retry {}
        }

        job.send(0, 2, &data[..1000]);
        assert!(job.receive(2).1 == data[..1000]);
        // SAFETY: as above.
        job.start(0, |rdma| unsafe { rdma.try_put(far[2].at(0), data.as_ptr(), 8000, None, 0) });
        job.until(|nodes| !nodes[0].inbox.tickets.is_empty());
        let start = Instant::now();
        job.until(|_| start.elapsed() > Duration::from_secs(1));
        assert_eq!(job.nodes[0].inbox.tickets, [0]);

        job.nodes.extend(stopped);
        job.until(|nodes| nodes[0].conduit.is_drained());
        assert!(far[2..].iter().all(|segment| segment.read(0, data.len()) == data));
    });
}

#[test]
fn a_peer_that_does_not_poll_may_take_any_time_to_connect() {
    guest(|| {
        set("GASLINE_PEER_TIMEOUT", "0.1");
        let mut job = Job::open(2, false);
        let start = Instant::now();
        while start.elapsed() < Duration::from_secs(2) {
            assert!(!job.nodes[0].conduit.try_send(1, b"hello", Body::EMPTY).unwrap());
            job.nodes[0].poll().unwrap();
            sleep(Duration::from_millis(5));
        }
        assert!(job.nodes[0].conduit.waiting_for()[0].contains("connect (stopped, busy or"));
        job.send(0, 1, b"hello");
        assert_eq!(job.receive(1), (0, b"hello".to_vec()));
    });
}
