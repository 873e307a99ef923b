//! The policy on hosts of each kind, and with clients of each habit.

use std::sync::atomic::Ordering::SeqCst;

use super::*;
use crate::policy::Client;
use crate::raw::{Event, Mode};
use crate::thread::Thread;

const REQUEST: u8 = 1;
const REPLY: u8 = 2;
const MICROSECOND: Nanos = 1000;

/// What a yield takes that finds nobody, another waiter, and a thread that computes.
const FREE: Nanos = MICROSECOND;
const WAITER: Nanos = 5 * MICROSECOND;
const COMPUTER: Nanos = 3 * MS;

fn neighbours(progress: Progress) -> Job {
    Job { pshm_size: 2, ..Job::new(2, progress) }
}

fn client() -> &'static Client {
    &Thread::current().client
}

fn set_yield_time(node: Node, time: Nanos) {
    node.scheduler.state().yield_times[node.rank as usize] = time;
}

/// The yields of `rank` while `body` runs.
fn yields(node: Node, rank: usize, body: impl FnOnce()) -> u64 {
    let before = node.scheduler.state().yields[rank];
    body();
    node.scheduler.state().yields[rank] - before
}

fn poll_for(node: Node, time: Nanos) {
    let end = node.now() + time;
    while node.now() < end {
        node.runtime.poll().unwrap();
    }
}

fn request(node: Node, to: Rank) {
    node.runtime.request(to, short(REQUEST), Mode::Wait).unwrap();
}

/// Collective: gives the count of replies.
fn register_echo(node: Node) -> &'static AtomicU64 {
    node.register(REQUEST, move |token, _, _| {
        node.runtime.reply(token, short(REPLY), Mode::Wait).unwrap();
    });
    node.register_counter(REPLY)
}

#[test]
fn a_waiter_spins_for_long_only_on_a_processor_that_nobody_wants() {
    let free = neighbours(Progress::Runtime);
    let crowded = Job { processors: Some(1), ..free };
    let rationed = Job { is_rationed: true, ..free };
    for (what, job, mode, [first_yields, later_yields], spins) in [
        ("alone", free, WaitMode::Adaptive, [FREE; 2], true),
        ("beside a waiter", free, WaitMode::Adaptive, [WAITER; 2], true),
        ("after a daemon", free, WaitMode::Adaptive, [COMPUTER, FREE], true),
        ("beside a computer", free, WaitMode::Adaptive, [COMPUTER; 2], false),
        ("beside several", free, WaitMode::Adaptive, [7 * COMPUTER; 2], false),
        ("crowded", crowded, WaitMode::Adaptive, [WAITER; 2], false),
        ("rationed", rationed, WaitMode::Adaptive, [FREE; 2], false),
        ("told to spin", crowded, WaitMode::Spin, [WAITER; 2], true),
    ] {
        let flag = counter();
        job.run(move |node| {
            node.runtime.set_wait_mode(mode);
            node.barrier();
            if node.rank == 1 {
                set_yield_time(node, first_yields);
                return node.wait_for(flag, 1);
            }
            node.compute(MS);
            node.scheduler.state().yield_times[1] = later_yields;
            node.compute(5 * later_yields.max(MS));
            assert_eq!(
                yields(node, 1, || node.compute(2 * later_yields.max(MS))) > 0,
                spins,
                "{what}"
            );
            flag.store(1, SeqCst);
        });
    }
}

#[test]
fn a_spinner_yields_at_once_only_to_another_rank_of_a_crowded_host() {
    for (processors, yield_time, polls_between) in [
        (1, WAITER, 1..2),
        (1, FREE, 200..300),
        (2, FREE, 500..2000),
        (2, WAITER, 200..300),
        (2, COMPUTER, 2000..9000),
    ] {
        Job { processors: Some(processors), ..neighbours(Progress::Off) }.run(move |node| {
            if node.rank == 1 {
                return node.compute(100 * MS);
            }
            node.runtime.set_wait_mode(WaitMode::Spin);
            set_yield_time(node, yield_time);
            let first = node.scheduler.state().yields[0];
            let mut polls = 0;
            let has_yielded_enough = || {
                let yields = node.scheduler.state().yields[0] - first;
                polls += u64::from(yields == 10);
                yields > 10
            };
            node.runtime.wait_until(has_yielded_enough).unwrap();
            assert!(polls_between.contains(&polls), "{polls} polls, if a yield takes {yield_time}");
            assert_eq!(client().processor.has_lost_slice(node.now()), yield_time == COMPUTER);
            set_yield_time(node, FREE);
        });
    }
}

#[test]
fn a_crowded_host_completes_its_barriers_and_calls() {
    for (seed, progress) in (0..6).zip(MODES.into_iter().cycle()) {
        let pshm_size = [2, 20][seed as usize % 2];
        Job { seed, pshm_size, processors: Some(1), ..Job::new(9, progress) }.run(|node| {
            set_yield_time(node, WAITER);
            let replies = register_echo(node);
            for round in 1..=3 {
                node.compute(u64::from(node.rank == 0) * 5 * MS);
                (0..150).for_each(|_| request(node, node.rank ^ u32::from(node.rank < 8)));
                node.wait_for(replies, 150 * round);
                node.barrier();
            }
            assert_eq!(replies.load(SeqCst), 450);
        });
    }
}

#[test]
fn a_resting_client_finds_a_message_at_its_very_next_poll() {
    for seed in 0..8 {
        let sent = counter();
        Job { seed, ..neighbours(Progress::Runtime) }.run(move |node| {
            let received = node.register_counter(REQUEST);
            for round in 1..=4 {
                if node.rank == 0 {
                    node.compute(MS);
                    request(node, 1);
                    sent.store(round, SeqCst);
                    node.compute(MS);
                } else {
                    poll_for(node, 300 * MICROSECOND + seed * 7 * MICROSECOND);
                    assert_ne!(node.runtime.transport.shm.pshm.armed().sentinel(), 0);
                    node.compute_until(|| sent.load(SeqCst) == round);
                    // Another thread may set the sentinel again before this one has seen it fall.
                    node.runtime.transport.shm.pshm.armed().set_sentinel(node.now());
                    assert!(node.runtime.poll().unwrap());
                    assert_eq!(received.load(SeqCst), round);
                }
                node.barrier();
            }
        });
    }
}

#[test]
fn a_client_does_not_rest_if_it_computes_between_polls_or_shares_its_processor() {
    for (processors, work) in [(2, 5 * MICROSECOND), (1, 0)] {
        Job { processors: Some(processors), ..neighbours(Progress::Runtime) }.run(move |node| {
            set_yield_time(node, WAITER);
            node.compute(u64::from(node.rank) * 50 * MS);
            for _ in (0..1500).filter(|_| node.rank == 0) {
                node.runtime.poll().unwrap();
                node.compute(work);
                assert!(!Thread::current().rests());
            }
        });
    }
}

#[test]
fn a_resting_client_still_advances_its_collectives() {
    neighbours(Progress::Runtime).run(|node| {
        poll_for(node, MS + u64::from(node.rank) * MS);
        let mut done = Event::new();
        node.runtime.barrier(node.runtime.world(), &mut done).unwrap();
        poll_for(node, 2 * MS);
        assert!(done.is_done());
    });
}

#[test]
fn a_stream_is_packed_though_its_sender_polls_and_a_lone_request_is_not() {
    for (polls, channels) in [(1, 1), (1, 3), (3, 1)] {
        Job { channels, ..Job::new(3, Progress::Runtime) }.run(move |node| {
            let replies = register_echo(node);
            if node.rank != 0 {
                return;
            }
            let messages = || node.counted("messages").unwrap();
            let before = messages();
            for nth in 0..3000 {
                request(node, 1 + nth % 2);
                (0..polls).for_each(|_| _ = node.runtime.poll().unwrap());
            }
            assert!(messages() - before < 300, "{} messages", messages() - before);
            for answered in 3000..3020 {
                while replies.load(SeqCst) < answered {
                    node.runtime.poll().unwrap();
                }
                let before = messages();
                request(node, 1);
                assert!(messages() > before, "a lone request was held");
            }
        });
    }
}

#[test]
fn the_end_of_such_a_stream_leaves_with_no_further_call() {
    let received = counter();
    Job::new(2, Progress::Runtime).run(move |node| {
        node.register(REQUEST, move |_, _, _| _ = received.fetch_add(1, SeqCst));
        for round in (1..=3).filter(|_| node.rank == 0) {
            for _ in 0..500 {
                request(node, 1);
                node.runtime.poll().unwrap();
            }
            node.compute(3 * MS);
            assert_eq!(received.load(SeqCst), 500 * round);
        }
    });
}

#[test]
fn a_poll_between_spells_of_computing_sends_all_that_is_held() {
    Job::new(2, Progress::Runtime).run(|node| {
        node.register_counter(REQUEST);
        for _ in (0..20).filter(|_| node.rank == 0) {
            (0..4).for_each(|_| request(node, 1));
            node.runtime.poll().unwrap();
            assert_eq!(node.runtime.transport.net.with_unsent().0, 0);
            node.compute(100 * MICROSECOND);
        }
    });
}

#[test]
fn with_no_thread_a_rare_poll_reads_a_quiet_network_at_once() {
    Job { pshm_size: 2, channels: 3, ..Job::new(3, Progress::Off) }.run(|node| {
        let received = node.register_counter(REQUEST);
        if node.rank == 0 {
            poll_for(node, 2 * MS);
            node.compute(20 * MS);
            assert_eq!(received.load(SeqCst), 0);
            node.runtime.poll().unwrap();
            assert_eq!(received.load(SeqCst), 1);
        } else {
            node.compute(10 * MS);
            (node.rank == 2).then(|| request(node, 0));
            node.compute(20 * MS);
        }
    });
}

#[test]
fn a_client_that_keeps_coming_back_pays_for_few_alarms() {
    neighbours(Progress::Handlers).run(|node| {
        if node.rank == 1 {
            return node.compute(200 * MS);
        }
        let before = node.scheduler.state().alarms_set[0];
        for _ in 0..300 {
            poll_for(node, 30 * MICROSECOND);
            node.compute(160 * MICROSECOND);
        }
        let alarms = node.scheduler.state().alarms_set[0] - before;
        assert!((1..100).contains(&alarms), "{alarms} alarms");
    });
}

#[test]
fn a_progress_thread_spins_after_work_only_on_a_processor_of_its_own() {
    for (processors, spins) in [(2, false), (4, true)] {
        Job { processors: Some(processors), ..neighbours(Progress::Handlers) }.run(move |node| {
            let replies = register_echo(node);
            node.compute(if node.rank == 0 { 20 * MS } else { 40 * MS });
            if node.rank == 0 {
                let call = || {
                    request(node, 1);
                    node.wait_for(replies, 1);
                    node.compute(MS);
                };
                assert_eq!(yields(node, 1, call) > 0, spins);
            }
        });
    }
}

#[test]
fn futures_that_wait_for_a_slow_peer_leave_their_executor_most_of_its_time() {
    neighbours(Progress::Runtime).run(|node| {
        node.compute(u64::from(node.rank) * 20 * MS);
        let mut done = Event::new();
        node.runtime.barrier(node.runtime.world(), &mut done).unwrap();
        let mut spun = 0;
        for _ in 0..200 {
            let start = node.now();
            node.runtime.progress.spin_for(&done);
            spun += node.now() - start;
            node.compute(50 * MICROSECOND);
        }
        assert!(node.rank == 1 || (MS..4 * MS).contains(&spun), "it spun for {spun} ns");
        node.runtime.wait(&done).unwrap();
    });
}

#[test]
fn a_reader_lets_a_neighbours_stream_get_ahead_and_loses_none_of_it() {
    for (pshm_size, polls, processors) in
        [(2, false, 3), (2, true, 3), (3, false, 3), (3, false, 1)]
    {
        let processors = Some(processors);
        Job { pshm_size, processors, ..Job::new(3, Progress::Runtime) }.run(move |node| {
            set_yield_time(node, WAITER);
            let received = node.register_counter(REQUEST);
            match node.rank {
                0 => {
                    for _ in 0..20 {
                        (0..200).for_each(|_| request(node, 1));
                        node.compute(100 * MICROSECOND);
                    }
                }
                1 if polls => poll_for(node, 5 * MS),
                1 => {
                    for round in 1..=20 {
                        // This keeps a network busy, if there is one.
                        request(node, 2);
                        node.wait_for(received, 200 * round);
                    }
                }
                _ => {}
            }
            node.barrier();
            let expected = [0, 4000, if polls { 0 } else { 20 }];
            assert_eq!(received.load(SeqCst), expected[node.rank as usize]);
        });
    }
}
