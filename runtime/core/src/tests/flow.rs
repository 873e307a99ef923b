//! Memory stays bounded, credit follows use, and a stalled peer delays only itself.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;

use super::*;
use crate::Error;
use crate::raw::{Completion, Event, Local, MAX_MEDIUM, Mode};
use crate::transport::net::credit::{Bounds, Credits, Flow, Notice};

const REQUEST: u8 = 1;
const REPLY: u8 = 2;
const LARGEST: &[u8] = &[7; MAX_MEDIUM];

/// Repeats `start` until it is refused, with pauses for peers to make room. Returns how often it ran.
fn until_refused(node: Node, mut start: impl FnMut() -> crate::Result<()>) -> u64 {
    let mut accepted = 0;
    for _ in 0..20 {
        loop {
            match start() {
                Ok(()) => accepted += 1,
                Err(error) => break assert_eq!(error, Error::WouldBlock),
            }
            assert!(accepted < 100_000, "nothing is refused");
        }
        node.compute(2 * MS);
    }
    accepted
}

fn put_and_get(node: Node, rank: Rank) {
    let data = pattern(rank, 100_000);
    let mut back = vec![0; 100_000];
    let address = node.address(rank, 0);
    // SAFETY: the buffers outlast the calls, and nothing else uses the range.
    unsafe {
        node.runtime.put_blocking(rank.into(), address, data.as_ptr(), data.len()).unwrap();
        node.runtime.get_blocking(back.as_mut_ptr(), rank.into(), address, back.len()).unwrap();
    }
    assert!(back == data);
}

#[test]
fn a_peer_that_reads_no_replies_is_paused_alone() {
    for (progress, pshm_size, is_long) in
        MODES.into_iter().flat_map(|it| [(it, 1, false), (it, 1, true), (it, 3, false)])
    {
        let handled = counter();
        let is_reading = counter();
        Job { pshm_size, ..Job::new(3, progress) }.run(move |node| {
            let runtime = node.runtime;
            let replies = counter();
            node.register(REPLY, move |_, _, _| {
                // This stalls rank 0 even where its progress thread runs handlers.
                node.compute_until(|| node.rank != 0 || is_reading.load(SeqCst) == 1);
                replies.fetch_add(1, SeqCst);
            });
            node.register(REQUEST, move |token, _, _| {
                handled.fetch_add((token.source() == 0).into(), SeqCst);
                let reply = medium(REPLY, LARGEST);
                let address = node.address(token.source(), 0);
                let sent = if is_long {
                    // SAFETY: the source is a constant, and nothing reads the range.
                    unsafe { runtime.reply_long(token, reply, address, Local::Now, Mode::Wait) }
                } else {
                    runtime.reply(token, reply, Mode::Wait)
                };
                sent.unwrap();
            });
            if node.rank == 0 {
                // A barrier runs even a paused peer's requests, so rank 1 must have left the last.
                node.compute(MS);
                let accepted =
                    until_refused(node, || runtime.request(1, short(REQUEST), Mode::Immediate));
                node.compute(200 * MS);
                assert!(handled.load(SeqCst) <= 80, "{handled:?} replies of 64 KiB are unread");
                is_reading.store(1, SeqCst);
                node.wait_for(replies, accepted);
            } else if node.rank == 2 {
                node.compute(60 * MS);
                (0..100).for_each(|_| runtime.request(1, short(REQUEST), Mode::Wait).unwrap());
                node.wait_for(replies, 100);
                assert_eq!(is_reading.load(SeqCst), 0);
            }
        });
    }
}

#[test]
fn a_stopped_peer_gets_a_bounded_queue_and_delays_no_other() {
    for (progress, small_buffers) in MODES.into_iter().zip([false, true, false]) {
        Job { small_buffers, ..Job::new(3, progress) }.run(|node| {
            let runtime = node.runtime;
            let mut done = Event::new();
            node.register_counter(REQUEST);
            if node.rank == 0 {
                let started = node.now();
                node.scheduler.stop(1, 1000 * MS);
                let messages = until_refused(node, || {
                    runtime.request(1, medium(REQUEST, &LARGEST[..1024]), Mode::Immediate)
                });
                let puts = until_refused(node, || {
                    let completion =
                        Completion { done: &mut done, local: Local::Now, mode: Mode::Immediate };
                    // SAFETY: the source is a constant, and nothing reads the range.
                    unsafe {
                        runtime.put(
                            1.into(),
                            node.address(1, 0),
                            LARGEST.as_ptr(),
                            1024,
                            completion,
                        )
                    }
                });
                assert!((1..1024).contains(&messages) && (1..1024).contains(&puts));
                runtime.request(2, medium(REQUEST, LARGEST), Mode::Wait).unwrap();
                put_and_get(node, 2);
                assert!(node.now() - started < 500 * MS && !done.is_done());
            }
        });
    }
}

#[test]
fn requests_that_lack_credit_block_no_put_and_more_is_lent_in_a_large_job() {
    let may_poll = counter();
    Job { credit_as_for: 1024, ..Job::new(2, Progress::Runtime) }.run(move |node| {
        node.register_counter(REQUEST);
        if node.rank == 0 {
            node.compute(5 * MS);
            let accepted = until_refused(node, || {
                node.runtime.request(1, medium(REQUEST, LARGEST), Mode::Immediate)
            });
            assert_eq!(accepted, 8);
            put_and_get(node, 1);
            may_poll.store(1, SeqCst);
        }
        node.compute_until(|| may_poll.load(SeqCst) == 1);
    });
}

/// One receiver and 1,023 senders, of which different ones are busy in turn.
#[test]
fn credit_follows_use_within_its_bound() {
    const RANKS: usize = 1024;
    const COST: usize = MAX_MEDIUM + 256;
    let bounds = Bounds::new(64 << 20, 512 << 10, RANKS);
    for seed in 0..4 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut receiver = Credits::new(bounds, RANKS);
        let mut senders: Vec<_> = (0..RANKS).map(|_| Credits::new(bounds, 1)).collect();
        // What is under way: from or to which sender, whether to it, and a notice or else a message.
        let mut wire = VecDeque::<(Rank, bool, Option<(Flow, u32)>)>::new();
        let mut unhandled = VecDeque::new();
        for busy in [0..RANKS, 100..104, 500..RANKS, 7..9] {
            let mut in_flight = vec![0; RANKS];
            for _ in 0..60 {
                in_flight.fill(0);
                for rank in busy.clone() {
                    while senders[rank].may_send(0) {
                        in_flight[rank] += 1;
                        wire.push_back((rank as Rank, false, None));
                        let notice = senders[rank].spend(0, COST);
                        wire.extend(notice.map(|Notice { flow, amount, .. }| {
                            (rank as Rank, false, Some((flow, amount)))
                        }));
                    }
                }
                while !wire.is_empty() || !unhandled.is_empty() {
                    let to_sender =
                        |Notice { rank, flow, amount }| (rank, true, Some((flow, amount)));
                    match wire.pop_front_if(|_| unhandled.is_empty() || random.u8(..50) > 0) {
                        Some((rank, _, None)) => unhandled.push_back(rank),
                        Some((rank, false, Some((flow, amount)))) => {
                            wire.extend(
                                receiver
                                    .receive(rank, flow, amount)
                                    .into_iter()
                                    .flatten()
                                    .map(to_sender),
                            );
                        }
                        Some((rank, true, Some((flow, amount)))) => {
                            let notices = senders[rank as usize]
                                .receive(0, flow, amount)
                                .into_iter()
                                .flatten();
                            wire.extend(notices.map(|Notice { flow, amount, .. }| {
                                (rank, false, Some((flow, amount)))
                            }));
                        }
                        None => wire.extend(
                            receiver
                                .repay(unhandled.pop_front().unwrap(), COST as i64)
                                .map(to_sender),
                        ),
                    }
                }
                // Each sender may overdraw by one message.
                assert!(in_flight.iter().sum::<usize>() * COST <= (64 << 20) + busy.len() * COST);
                assert!(busy.clone().all(|rank| in_flight[rank] > 0), "a sender is stuck");
            }
            assert!(
                busy.len() > 4 || busy.clone().all(|rank| in_flight[rank] >= 7),
                "{:?}",
                &in_flight[busy]
            );
        }
    }
}

#[test]
fn rdma_that_is_emulated_is_given_only_a_few_large_puts_at_once() {
    for (is_rdma_emulated, at_once) in [(true, 3), (false, 7)] {
        Job { rdma: true, is_rdma_emulated, ..Job::new(2, Progress::Off) }.run(move |node| {
            const LEN: usize = 200_000;
            let data = pattern(1, 7 * LEN);
            let mut done = Event::new();
            for (piece, at) in data.chunks(LEN).zip((0..).step_by(LEN)) {
                let to = node.address(1 - node.rank, at);
                let completion = Completion::new(&mut done);
                // SAFETY: the data outlasts the wait, and nothing else uses the range.
                unsafe {
                    node.runtime.put((1 - node.rank).into(), to, piece.as_ptr(), LEN, completion)
                }
                .unwrap();
            }
            assert_eq!(node.counted("copies"), Some(at_once));
            node.runtime.wait(&done).unwrap();
            node.barrier();
            // SAFETY: the range is in this rank's segment, and every put to it is complete.
            let got =
                unsafe { std::slice::from_raw_parts(node.address(node.rank, 0) as _, 7 * LEN) };
            assert!(data == got);
        });
    }
}

#[test]
fn a_stream_of_large_requests_takes_its_replies_before_they_fill_their_ring() {
    Job { pshm_size: 2, ..Job::new(2, Progress::Runtime) }.run(|node| {
        let replies = node.register_counter(REPLY);
        let echo = move |token: &mut Token, _: &[u32], payload: &[u8]| {
            node.runtime.reply(token, medium(REPLY, payload), Mode::Wait).unwrap();
        };
        node.register(REQUEST, echo);
        for sent in (1..=20).filter(|_| node.rank == 0) {
            node.runtime.request(1, medium(REQUEST, &LARGEST[..32 << 10]), Mode::Wait).unwrap();
            node.compute(MS / 10);
            assert!(sent - replies.load(SeqCst) < 6);
        }
        node.barrier();
    });
}
