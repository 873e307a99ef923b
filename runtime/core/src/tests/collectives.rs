//! Collectives give the right results in any number, and a root cannot run far ahead.

use std::sync::atomic::Ordering::SeqCst;

use super::*;
use crate::raw::{AtomicOp, AtomicType, Event, Reduction, Team};

fn sum() -> Reduction {
    Reduction::built_in(AtomicType::U64, AtomicOp::Add).unwrap()
}

/// A collective in flight: its event, its buffer, and what that must come to hold.
type Started = (Event, Vec<u64>, Vec<u64>);

/// Starts one in place, of the kind and size that `number` stands for.
fn start(runtime: &'static Runtime, team: &Team, number: u64) -> Started {
    let mut random = fastrand::Rng::with_seed(number);
    let count = [1, 1, 30, 1000, 1025, 9000][random.usize(..6)];
    let root = random.u32(..team.size());
    let word = |rank: Rank, at: u64| u64::from(rank + 1) * (at + number);
    let total = |ranks: std::ops::Range<Rank>| {
        (0..count).map(|at| ranks.clone().map(|rank| word(rank, at)).sum()).collect()
    };
    let (mut done, mut buffer): (_, Vec<u64>) = (Event::new(), total(team.rank()..team.rank() + 1));
    let both = (buffer.as_mut_ptr().cast(), buffer.as_ptr().cast());
    let count = count as usize;
    // SAFETY: the buffer has `count` words, and is kept with the event.
    let expected = unsafe {
        match random.u8(..4) {
            0 => runtime.barrier(team, &mut done).map(|()| buffer.clone()),
            1 => runtime
                .broadcast(team, root, both, 8 * count, &mut done)
                .map(|()| total(root..root + 1)),
            2 => runtime
                .allreduce(team, both, count, sum(), &mut done)
                .map(|()| total(0..team.size())),
            _ => runtime
                .scan(team, both, count, sum(), &mut done)
                .map(|()| total(0..team.rank() + 1)),
        }
    };
    (done, buffer, expected.unwrap())
}

#[test]
fn many_at_once_on_two_teams_give_the_serial_results() {
    for seed in 0..24 {
        Job::random(seed).run(move |node| {
            let runtime = node.runtime;
            let mut random = fastrand::Rng::with_seed(seed << 8 | u64::from(node.rank));
            let reversed = runtime
                .split_team(runtime.world(), Some(0), -i64::from(node.rank))
                .unwrap()
                .unwrap();
            // Each rank interleaves the two teams' calls in its own way, and some are late.
            let teams = [runtime.world(), &reversed];
            let mut calls = [0, 0];
            let mut started = Vec::new();
            while let Some(team) =
                random.choice(Vec::from_iter((0..2).filter(|team| calls[*team] < 100)))
            {
                calls[team] += 1;
                started.push(start(runtime, teams[team], seed * 1000 + calls[team]));
                if random.u8(..60) == 0 {
                    node.compute(3 * MS);
                }
            }
            for (done, buffer, expected) in &started {
                runtime.wait(done).unwrap();
                assert!(buffer == expected);
            }
        });
    }
}

#[test]
fn a_root_cannot_run_far_ahead_on_ever_new_teams() {
    for (progress, pshm_size) in MODES.into_iter().zip([1, 2, 1]) {
        let sent = counter();
        Job { pshm_size, ..Job::new(2, progress) }.run(move |node| {
            if node.rank == 1 {
                node.compute(300 * MS);
                assert!(sent.load(SeqCst) * 4096 <= 2 << 20, "{sent:?} broadcasts are waiting");
            }
            for number in 0..2000 {
                let team =
                    node.runtime.create_team(node.runtime.world(), &[0, 1]).unwrap().unwrap();
                let mut buffer = pattern(number + node.rank, 4096);
                let mut done = Event::new();
                let both = (buffer.as_mut_ptr(), buffer.as_ptr());
                // SAFETY: the buffer outlasts the wait.
                unsafe { node.runtime.broadcast(&team, 0, both, 4096, &mut done) }.unwrap();
                node.runtime.wait(&done).unwrap();
                assert!(buffer == pattern(number, 4096));
                sent.fetch_add((node.rank == 0).into(), SeqCst);
            }
        });
    }
}

#[test]
fn only_a_window_of_a_teams_collectives_sends_anything() {
    Job::new(2, Progress::Runtime).run(|node| {
        let runtime = node.runtime;
        let mut words = vec![1u64; 5000];
        let mut done = Event::new();
        node.compute(u64::from(node.rank) * 100 * MS);
        let before = node.counted("bytes").unwrap();
        for word in words.iter_mut().map(|word| std::ptr::from_mut(word).cast::<u8>()) {
            // SAFETY: the word outlasts the wait.
            unsafe { runtime.allreduce(runtime.world(), (word, word), 1, sum(), &mut done) }
                .unwrap();
        }
        if node.rank == 0 {
            node.compute(50 * MS);
            assert!(node.counted("bytes").unwrap() - before <= 100 * 64);
        }
        runtime.wait(&done).unwrap();
        assert!(words.iter().all(|word| *word == 2));
    });
}
