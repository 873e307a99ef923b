//! A barrier follows the requests that were sent before it, and waits for nothing else.

use super::*;
use crate::raw::{Completion, Event, Local, MAX_MEDIUM, Mode, Strided, Team};

const REQUEST: u8 = 1;
const REPLY: u8 = 2;
const BYTES: &[u8] = &[7; 300_000];

/// Sends a request of a kind that `random` chooses. `done` is for a put that it follows.
fn send_any(node: Node, random: &mut fastrand::Rng, to: Rank, args: &[u32], done: &mut Event) {
    let message = |len| Message { handler: REQUEST, args, payload: Some(&BYTES[..len]) };
    let address = node.address(to, 0);
    let block = Strided {
        local: BYTES.as_ptr().cast_mut(),
        local_strides: &[0],
        address,
        remote_strides: &[400],
        element: 300,
        counts: &[2000],
    };
    let runtime = node.runtime;
    // SAFETY: the sources are constants, and nothing reads the ranges.
    let send = |kind, done: &mut _| unsafe {
        match kind {
            0 => runtime.request_long(
                to,
                message(BYTES.len()),
                address,
                Local::Event(done),
                Mode::Wait,
            ),
            1 => runtime.request_long(to, message(100), address, Local::Now, Mode::Wait),
            2 => runtime.request(to, message(MAX_MEDIUM), Mode::Wait),
            3 => {
                let completion = Completion { mode: Mode::Immediate, ..Completion::new(done) };
                runtime.put_strided(to.into(), &block, Some(message(0)), completion)
            }
            _ => runtime.request(to, message(8), Mode::Wait),
        }
    };
    let kind = random.u8(..12);
    runtime.wait_until(|| send(kind, done).is_ok()).unwrap();
}

#[test]
fn a_barrier_follows_every_kind_of_request_on_every_path() {
    const ROUNDS: usize = 6;
    for seed in 0..36 {
        // By target and round: the requests that have been sent, less those that have been handled.
        let unhandled = leak([const { [const { AtomicU64::new(0) }; ROUNDS] }; 5]);
        Job::random(seed).run(move |node| {
            let runtime = node.runtime;
            let mut random = fastrand::Rng::with_seed(seed << 8 | u64::from(node.rank));
            let mine = &unhandled[node.rank as usize];
            node.register_counter(REPLY);
            node.register(REQUEST, move |token, args, _| {
                // Large replies make the target defer requests.
                if args[1] > 0 {
                    runtime.reply(token, medium(REPLY, &BYTES[..MAX_MEDIUM]), Mode::Wait).unwrap();
                }
                mine[args[0] as usize].fetch_sub(1, SeqCst);
            });
            let reversed = runtime.split_team(runtime.world(), Some(0), -i64::from(node.rank));
            let teams = [runtime.world(), &reversed.unwrap().unwrap()];
            let mut barriers = Vec::new();
            let mut sent = Event::new();
            for round in 0..ROUNDS {
                for _ in 0..random.usize(..12) {
                    let to = random.u32(..node.job.ranks);
                    unhandled[to as usize][round].fetch_add(1, SeqCst);
                    let args = [round as u32, random.u32(..2)];
                    send_any(node, &mut random, to, &args, &mut sent);
                }
                let mut done = Event::new();
                runtime.barrier(teams[round % 2], &mut done).unwrap();
                barriers.push((round, done));
                // Some barriers stay open while the next round's requests are sent.
                let keeps_open = round + 1 < ROUNDS && random.bool();
                for (round, done) in barriers.extract_if(.., |_| !keeps_open) {
                    runtime.wait(&done).unwrap();
                    assert_eq!(mine[round].load(SeqCst), 0, "round {round}");
                }
            }
        });
    }
}

#[test]
fn requests_that_have_had_their_replies_add_no_message_to_a_barrier() {
    Job::new(2, Progress::Runtime).run(|node| {
        let runtime = node.runtime;
        let replies = node.register_counter(REPLY);
        node.register(REQUEST, move |token, _, _| {
            runtime.reply(token, short(REPLY), Mode::Wait).unwrap()
        });
        let before = node.counted("messages").unwrap();
        for round in 1..=20 {
            if node.rank == 0 {
                runtime.request(1, short(REQUEST), Mode::Wait).unwrap();
                node.wait_for(replies, round);
            }
            node.barrier();
        }
        // The other rank may have gone on to quiesce.
        assert!((40..=42).contains(&(node.counted("messages").unwrap() - before)));
    });
}

fn first_two(node: Node) -> Option<Team> {
    let members: &[Rank] = if node.rank < 2 { &[0, 1] } else { &[] };
    node.runtime.create_team(node.runtime.world(), members).unwrap()
}

#[test]
fn a_barrier_waits_for_no_rank_outside_its_team() {
    for (progress, pshm_size) in MODES.into_iter().zip([1, 3, 2]) {
        Job { pshm_size, ..Job::new(3, progress) }.run(move |node| {
            let runtime = node.runtime;
            node.register_counter(REPLY);
            node.register(REQUEST, move |token, _, _| {
                runtime.reply(token, medium(REPLY, &BYTES[..MAX_MEDIUM]), Mode::Wait).unwrap();
            });
            let Some(team) = first_two(node) else {
                node.compute(5 * MS);
                // It is stopped before it reads the replies, so most of these are deferred.
                (0..200).for_each(|_| runtime.request(0, short(REQUEST), Mode::Immediate).unwrap());
                runtime.poll().unwrap();
                node.scheduler.stop(2, 2000 * MS);
                return node.compute(MS);
            };
            node.compute(20 * MS);
            runtime.request(2, short(REPLY), Mode::Wait).unwrap();
            (0..3).for_each(|_| runtime.barrier_blocking(&team).unwrap());
            assert!(node.now() < 1000 * MS);
        });
    }
}

#[test]
fn a_barrier_does_not_wait_for_a_member_that_has_left_it_to_read_replies() {
    for (progress, pshm_size) in
        [Progress::Off, Progress::Runtime].into_iter().flat_map(|it| [(it, 1), (it, 2)])
    {
        let has_left = counter();
        Job { pshm_size, ..Job::new(2, progress) }.run(move |node| {
            let runtime = node.runtime;
            let handled = counter();
            let replies = node.register_counter(REPLY);
            node.register(REQUEST, move |token, _, _| {
                runtime.reply(token, medium(REPLY, &BYTES[..MAX_MEDIUM]), Mode::Wait).unwrap();
                handled.fetch_add(1, SeqCst);
            });
            if node.rank == 0 {
                node.compute(5 * MS);
                (0..200).for_each(|_| runtime.request(1, short(REQUEST), Mode::Wait).unwrap());
                node.barrier();
                node.compute_until(|| has_left.load(SeqCst) == 1);
                node.wait_for(replies, 200);
            } else {
                node.compute(20 * MS);
                node.barrier();
                assert_eq!(handled.load(SeqCst), 200);
                has_left.store(1, SeqCst);
            }
        });
    }
}

#[test]
fn barriers_of_another_team_do_not_keep_one_from_being_entered() {
    Job { pshm_size: 2, ..Job::new(3, Progress::Runtime) }.run(|node| {
        let runtime = node.runtime;
        node.register_counter(REQUEST);
        let members: &[Rank] = if node.rank == 0 { &[0] } else { &[] };
        let Some(alone) = runtime.create_team(runtime.world(), members).unwrap() else {
            return node.barrier();
        };
        let ask = || runtime.request(2, short(REQUEST), Mode::Wait).unwrap();
        ask();
        let mut all = Event::new();
        runtime.barrier(runtime.world(), &mut all).unwrap();
        let rounds = (0..2000).take_while(|_| {
            ask();
            runtime.barrier_blocking(&alone).unwrap();
            runtime.poll().unwrap();
            node.compute(MS / 1000);
            !all.is_done()
        });
        assert!(rounds.count() < 2000);
    });
}

#[test]
fn a_barrier_waits_for_a_slow_handler_on_another_thread_but_not_for_later_requests() {
    for pshm_size in [1, 2, 3] {
        let is_over = counter();
        Job { pshm_size, ..Job::new(3, Progress::Handlers) }.run(move |node| {
            let runtime = node.runtime;
            let handled = counter();
            node.register(REPLY, move |_, _, _| node.compute(MS / 100));
            node.register(REQUEST, move |_, _, _| {
                node.compute(30 * MS);
                handled.fetch_add(1, SeqCst);
            });
            let Some(team) = first_two(node) else {
                while is_over.load(SeqCst) == 0 {
                    runtime.request(0, short(REPLY), Mode::Wait).unwrap();
                    node.compute(MS / 200);
                }
                return;
            };
            if node.rank == 1 {
                runtime.request(0, short(REQUEST), Mode::Wait).unwrap();
            }
            node.compute(20 * MS);
            runtime.barrier_blocking(&team).unwrap();
            if node.rank == 0 {
                assert_eq!(handled.load(SeqCst), 1);
                is_over.store(1, SeqCst);
            }
        });
    }
}

#[test]
fn a_request_to_its_own_rank_has_run_with_its_reply_and_nothing_nests() {
    for progress in MODES {
        Job::new(1, progress).run(|node| {
            let runtime = node.runtime;
            let replies = node.register_counter(REPLY);
            node.register(REQUEST, move |token, args, _| {
                runtime.reply(token, short(REPLY), Mode::Wait).unwrap();
                assert_eq!(replies.load(SeqCst), args[0].into());
            });
            let mut random = fastrand::Rng::with_seed(1);
            for number in 0..200 {
                send_any(node, &mut random, 0, &[number], &mut Event::new());
                assert_eq!(replies.load(SeqCst), u64::from(number) + 1);
            }
        });
    }
}
