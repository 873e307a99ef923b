//! Waiting, sleeping and quiescing.

use std::sync::atomic::Ordering::SeqCst;

use super::*;
use crate::event::Waiter;
use crate::raw::{Event, Mode};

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
            let (has_begun, handled) = (counter(), counter());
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
            let (runtime, received, mut done) = (node.runtime, counter(), Event::new());
            node.register(REQUEST, move |_, _, payload| {
                assert!(payload == pattern(5, payload.len()));
                received.fetch_add(1, SeqCst);
            });
            // Enough to win a lane, so that the message is prepared in it.
            (0..20).for_each(|_| runtime.request(1, short(REQUEST), Mode::Wait).unwrap());
            node.compute(u64::from(node.rank) * 10 * MS);
            (0..100).for_each(|_| runtime.barrier(runtime.world(), &mut done).unwrap());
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
