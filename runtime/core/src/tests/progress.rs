//! Waiting, sleeping and quiescing.

use std::sync::atomic::Ordering::SeqCst;

use super::*;
use crate::collective::Requests;
use crate::event::Waiter;
use crate::raw::{Event, MAX_MEDIUM, Mode};

const REQUEST: u8 = 1;
const REPLY: u8 = 2;

/// Each mode, on the network with two channels and in shared memory.
fn each_path() -> impl Iterator<Item = Job> {
    let jobs = MODES.map(|progress| Job { channels: 2, ..Job::new(2, progress) });
    jobs.into_iter().flat_map(|job| [job, Job { pshm_size: 2, ..job }])
}

#[test]
fn a_waiter_sleeps_and_a_message_wakes_it_at_once() {
    for job in each_path() {
        let sent_at = counter();
        job.run(move |node| {
            let requests = node.register_counter(REQUEST);
            if node.rank == 0 {
                node.compute(100 * MS);
                let turns = node.scheduler.state().turns[1];
                node.compute(1003 * MS);
                assert!(node.scheduler.state().turns[1] - turns < 200, "the waiter spins");
                sent_at.store(node.now(), SeqCst);
                node.runtime.request(1, short(REQUEST), Mode::Wait).unwrap();
                node.compute(20 * MS);
            } else {
                node.wait_for(requests, 1);
                assert!(node.now() - sent_at.load(SeqCst) < MS / 2);
            }
        });
    }
}

#[test]
fn the_end_of_a_burst_leaves_with_no_further_call() {
    for job in each_path().filter(|job| job.progress != Progress::Off) {
        let received = counter();
        job.run(move |node| {
            node.register(REQUEST, move |_, _, _| _ = received.fetch_add(1, SeqCst));
            if node.rank == 0 {
                node.compute(50 * MS);
                (0..20).for_each(|_| node.runtime.request(1, short(REQUEST), Mode::Wait).unwrap());
                node.compute(3 * MS);
                assert_eq!(received.load(SeqCst), 20);
            }
        });
    }
}

#[test]
fn quiesce_waits_for_handlers_that_other_threads_are_running() {
    for job in each_path().filter(|job| job.progress == Progress::Handlers) {
        for (slow, seed) in [(REQUEST, 0), (REPLY, 1), (REQUEST, 2), (REPLY, 3)] {
            let has_begun = counter();
            let handled = counter();
            Job { seed, ..job }.run(move |node| {
                let handle = move |handler| {
                    if handler == slow {
                        has_begun.store(1, SeqCst);
                        node.compute(50 * MS);
                    }
                    handled.fetch_add(1, SeqCst);
                };
                node.register(REPLY, move |_, _, _| handle(REPLY));
                node.register(REQUEST, move |token, _, _| {
                    handle(REQUEST);
                    node.runtime.reply(token, short(REPLY), Mode::Wait).unwrap();
                });
                node.compute(20 * MS);
                if node.rank == 0 {
                    node.runtime.request(1, short(REQUEST), Mode::Wait).unwrap();
                }
                // So it is a progress thread that is in the slow handler.
                node.compute_until(|| has_begun.load(SeqCst) == 1);
                node.runtime.quiesce().unwrap();
                assert_eq!(handled.load(SeqCst), 2);
            });
        }
    }
}

/// A destructor may wait for a transfer or a collective while its thread holds a prepared message.
#[test]
fn a_wait_while_a_message_is_prepared_ends_and_leaves_the_message_alone() {
    for progress in MODES {
        Job { pshm_size: 2, ..Job::new(3, progress) }.run(|node| {
            let runtime = node.runtime;
            let received = counter();
            let mut done = Event::new();
            node.register(REQUEST, move |_, _, payload| {
                assert!(payload == pattern(5, payload.len()));
                received.fetch_add(1, SeqCst);
            });
            // Enough to win a lane, so that the message is prepared in it.
            (0..20).for_each(|_| runtime.request(1, short(REQUEST), Mode::Wait).unwrap());
            node.compute(u64::from(node.rank) * 10 * MS);
            let meet =
                |_| runtime.collectives.barrier(Requests::Ignore, runtime.world(), &mut done);
            (0..100).try_for_each(meet).unwrap();
            let mut prepared = runtime.prepare_request(1, 0, (300, 300), Mode::Wait).unwrap();
            prepared.payload().copy_from_slice(&pattern(5, 300));
            let before = received.load(SeqCst);
            runtime.progress.wait_for(&mut || done.is_done());
            assert!(node.job.progress == Progress::Handlers || received.load(SeqCst) == before);
            prepared.commit(REQUEST, &[], 300).unwrap();
            runtime.quiesce().unwrap();
            assert_eq!(received.load(SeqCst), if node.rank == 1 { 63 } else { 0 });
        });
    }
}

#[test]
fn cancelled_messages_do_not_fill_a_sleeping_neighbours_inbox() {
    for progress in MODES {
        Job { pshm_size: 2, ..Job::new(2, progress) }.run(|node| {
            let received = node.register_counter(REQUEST);
            if node.rank == 1 {
                return node.wait_for(received, 1);
            }
            node.compute(300 * MS);
            for _ in 0..20 {
                let sizes = (MAX_MEDIUM, MAX_MEDIUM);
                drop(node.runtime.prepare_request(1, 0, sizes, Mode::Wait).unwrap());
                node.compute(MS / 5);
            }
            let large = vec![0; MAX_MEDIUM];
            node.runtime.request(1, medium(REQUEST, &large), Mode::Immediate).unwrap();
        });
    }
}

/// A neighbour's put wakes nobody, so only a rank that is spinning sees it at once.
#[test]
fn a_wait_spins_as_its_mode_says() {
    let cases = [
        (WaitMode::Adaptive, 1, true),
        (WaitMode::Adaptive, 10, true),
        (WaitMode::Adaptive, 200, true),
        (WaitMode::Adaptive, 300, false),
        (WaitMode::Spin, 300, true),
        (WaitMode::SpinThenBlock, 1, true),
        (WaitMode::SpinThenBlock, 10, false),
        (WaitMode::Block, 1, false),
    ];
    for (mode, time, spins) in cases {
        let flag = counter();
        Job { pshm_size: 2, ..Job::new(2, Progress::Runtime) }.run(move |node| {
            node.runtime.set_wait_mode(mode);
            node.barrier();
            if node.rank == 1 {
                return node.wait_for(flag, 1);
            }
            node.compute(time * MS);
            let turns = node.scheduler.state().turns[1];
            node.compute(MS / 2);
            let turns = node.scheduler.state().turns[1] - turns;
            assert_eq!(turns > 5, spins, "{mode:?} takes {turns} turns after {time} ms");
            flag.store(1, SeqCst);
        });
    }
}

#[test]
fn a_rank_that_has_just_stopped_polling_answers_at_once() {
    for job in each_path().filter(|job| job.progress == Progress::Handlers) {
        let stopped = counter();
        job.run(move |node| {
            let runtime = node.runtime;
            let replies = node.register_counter(REPLY);
            node.register(REQUEST, move |token, _, _| {
                runtime.reply(token, short(REPLY), Mode::Wait).unwrap()
            });
            for (round, spell) in (1..).zip([1, 3, 20, 60, 1]) {
                if node.rank == 1 {
                    let end = node.now() + spell * MS;
                    while node.now() < end {
                        runtime.poll().unwrap();
                    }
                    stopped.store(round, SeqCst);
                    node.compute(30 * MS);
                } else {
                    node.compute_until(|| stopped.load(SeqCst) == round);
                    let start = node.now();
                    runtime.request(1, short(REQUEST), Mode::Wait).unwrap();
                    node.wait_for(replies, round);
                    assert!(node.now() - start < 3 * MS / 10, "after {spell} ms of polling");
                }
                node.barrier();
            }
        });
    }
}

#[test]
fn neighbours_do_not_delay_a_lone_message_from_the_network() {
    let times = [1, 2].map(|pshm_size| {
        let total = counter();
        Job { pshm_size, ..Job::new(3, Progress::Off) }.run(move |node| {
            let runtime = node.runtime;
            let arrivals = counter();
            node.register(REQUEST, move |_, args, _| {
                total.fetch_add(node.now() - u64::from(args[0]), SeqCst);
                arrivals.fetch_add(1, SeqCst);
            });
            match node.rank {
                0 => node.wait_for(arrivals, 20),
                1 => node.compute(40 * MS),
                _ => (0..20).for_each(|_| {
                    node.compute(MS);
                    let args = &[node.now() as u32];
                    runtime.request(0, Message { args, ..short(REQUEST) }, Mode::Wait).unwrap();
                }),
            }
        });
        total.load(SeqCst)
    });
    assert!(times[1] <= times[0] * 5 / 4, "{times:?}");
}
