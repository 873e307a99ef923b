//! Barriers and small allreduces need no messages among neighbours, on any team.

use super::large_collectives::joining;
use super::*;
use crate::extension::{Call, Extension, Name};
use crate::raw::{Event, Team};

/// Starts several of each at once, and checks them.
fn meet(node: Node, team: &Team) {
    let runtime = node.runtime;
    let me = team.rank();
    let mut done = Event::new();
    let mut values = Vec::from_iter((0..6).map(|round| [[me, me + 1, round]; 2]));
    for value in values.iter_mut().map(|value| value.as_mut_ptr().cast::<u8>()) {
        // SAFETY: the value has two elements, and outlasts the wait.
        unsafe { runtime.allreduce(team, (value, value), 2, joining(), &mut done) }.unwrap();
        runtime.barrier(team, &mut done).unwrap();
    }
    runtime.wait(&done).unwrap();
    assert!(values.into_iter().eq((0..6).map(|round| [[0, team.size(), round]; 2])));
}

#[test]
fn any_team_meets_in_shared_memory_on_one_host_or_several() {
    let shapes = [(2, 2), (8, 8), (9, 9), (20, 20), (18, 9), (11, 2)];
    for (seed, (ranks, pshm_size)) in (0..).zip(shapes) {
        Job { seed, pshm_size, ..Job::new(ranks, MODES[seed as usize % 3]) }.run(move |node| {
            let runtime = node.runtime;
            let world = node.runtime.world();
            let same_parity = Vec::from_iter((0..ranks).rev().filter(|it| it % 2 == node.rank % 2));
            let half = runtime.create_team(world, &same_parity).unwrap().unwrap();
            node.compute(u64::from(node.rank % 3) * MS);
            let before = node.counted_on("pshm", "messages");
            [world, &half, world].into_iter().for_each(|team| meet(node, team));
            assert_eq!(node.counted_on("pshm", "messages"), before);
        });
    }
}

#[test]
fn what_a_meeting_shows_lasts_until_the_next_however_late_it_is_read() {
    for (seed, ranks) in (0..).zip(2..=8) {
        Job { seed, pshm_size: ranks, ..Job::new(ranks, MODES[seed as usize % 3]) }.run(
            move |node| {
                let runtime = node.runtime;
                let meeting = runtime.collectives().meeting(runtime.world()).unwrap();
                let lengths = [24, 24, 25, meeting.room(), 0, 100, 100, 100].repeat(3);
                for (round, len) in (0..).zip(lengths) {
                    let byte = |rank| (8 * round + rank) as u8;
                    let call = Call::new(Name::Allgather, 0, len);
                    // SAFETY: the bytes fit, and this is the only collective.
                    let all = unsafe {
                        let fill = |own: *mut u8| own.write_bytes(byte(node.rank), len);
                        meeting.share(call, len, fill, runtime.waiter()).unwrap()
                    };
                    node.compute(u64::from(node.rank == round / 2 % ranks) * MS);
                    for rank in 0..ranks {
                        // SAFETY: no member writes them until this one has entered the next meeting.
                        let shown =
                            unsafe { std::slice::from_raw_parts(all.at(rank as usize), len) };
                        assert_eq!(shown, vec![byte(rank); len]);
                    }
                }
            },
        );
    }
}

#[test]
fn a_barrier_holds_every_member_until_the_last() {
    for seed in 0..12 {
        let arrived = counter();
        let job = Job { ranks: 13, pshm_size: [3, 10, 13][seed as usize / 4], ..Job::random(seed) };
        job.run(move |node| {
            for round in 1..=10 {
                node.compute(if u64::from(node.rank) == (seed + 5 * round) % 13 {
                    MS / 2
                } else {
                    0
                });
                arrived.fetch_add(1, SeqCst);
                node.barrier();
                assert!(arrived.load(SeqCst) >= 13 * round);
            }
        });
    }
}

#[test]
fn teams_without_a_place_use_messages_and_places_are_given_back() {
    Job { pshm_size: 3, ..Job::new(3, Progress::Off) }.run(|node| {
        let runtime = node.runtime;
        let messages = || node.counted_on("pshm", "messages").unwrap();
        let new_team = |_| {
            let team = runtime.create_team(runtime.world(), &[2, 0, 1]).unwrap().unwrap();
            meet(node, &team);
            team
        };
        let before = messages();
        (0..600).map(new_team).for_each(drop);
        assert_eq!(messages(), before);
        node.barrier();
        let kept = Vec::from_iter((0..300).map(new_team));
        assert!(messages() > before);
        kept.iter().for_each(|team| meet(node, team));
    });
}

#[test]
fn teams_that_come_and_go_beside_lasting_ones_never_use_up_the_places() {
    Job { pshm_size: 2, ..Job::new(2, Progress::Off) }.run(|node| {
        let new_team = |_| {
            let team = node.runtime.create_team(node.runtime.world(), &[0, 1]).unwrap().unwrap();
            node.runtime.barrier_blocking(&team).unwrap();
            team
        };
        let before = node.counted_on("pshm", "messages");
        let _kept = Vec::from_iter((0..200).map(new_team));
        let mut recent = std::collections::VecDeque::from_iter((0..20).map(new_team));
        for team in (0..3000).map(new_team) {
            recent.push_back(team);
            recent.swap_remove_front(fastrand::Rng::with_seed(recent[0].id).usize(..20));
        }
        assert_eq!(node.counted_on("pshm", "messages"), before);
    });
}

/// No rank sends anything for these two calls, so only a probe can show the mismatch.
#[test]
#[should_panic(expected = "called broadcast of 1 bytes with root 0 but rank 0 called barrier")]
fn a_barrier_against_another_call_ends_the_job() {
    Job { pshm_size: 2, ..Job::new(2, Progress::Runtime) }.run(|node| {
        let team = node.runtime.create_team(node.runtime.world(), &[0, 1]).unwrap().unwrap();
        let mut byte = 0u8;
        let mut done = Event::new();
        match node.rank {
            0 => node.runtime.barrier(&team, &mut done),
            // SAFETY: the byte outlasts the wait.
            _ => unsafe {
                node.runtime.broadcast(&team, 0, (&raw mut byte, &raw const byte), 1, &mut done)
            },
        }
        .unwrap();
        node.runtime.wait(&done).unwrap();
    });
}
