//! Seeded kills and hurried endings: a few by default, many when `GASLINE_SOAK_SECONDS` is set.
//! `GASLINE_TEST_SEED` gives the first seed.

use std::time::{Duration, Instant};

use gasline_tests::{Job, Scratch, soak_time};
use nix::sys::signal::{Signal, kill};

use crate::{UDP, bare, hydra, on_two_hosts, ranks};

/// Runs `case` with each of `short` seeds, or in a soak with at least `long`. Prints the slowest
/// time that a case returned.
fn with_seeds(short: u32, long: u32, case: impl Fn(u32) -> Duration) {
    let first = std::env::var("GASLINE_TEST_SEED").map_or(0, |seed| seed.parse().unwrap());
    let (started, soak) = (Instant::now(), soak_time());
    let goes_on =
        |done: &u32| soak.map_or(*done < short, |time| *done < long || started.elapsed() < time);
    let mut times: Vec<_> = (0..)
        .take_while(goes_on)
        .map(|done| {
            let seed = first + done;
            let time = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| case(seed)));
            (time.unwrap_or_else(|_| panic!("GASLINE_TEST_SEED={seed} failed")), seed)
        })
        .collect();
    times.sort();
    println!(
        "{} jobs: median {:?}; the slowest, with their seeds: {:?}",
        times.len(),
        times[times.len() / 2].0,
        &times[times.len().saturating_sub(3)..]
    );
}

/// Numbers that depend only on the seed.
fn dice(seed: u32) -> impl FnMut(u32) -> u32 {
    let mut state = u64::from(seed);
    move |sides| {
        state = (state ^ state >> 29)
            .wrapping_add(0x9e37_79b9_7f4a_7c15)
            .wrapping_mul(0xbf58_476d_1ce4_e5b9);
        (state >> 33) as u32 % sides
    }
}

fn on_any_path(job: Job, roll: &mut impl FnMut(u32) -> u32) -> Job {
    let job = job.flags(["--progress", ["handlers", "runtime", "off"][roll(3) as usize]]);
    match roll(8) {
        0..3 => job,
        3 | 4 => job.flags(UDP),
        5 => job.flags(["--conduit", "udp", "--pshm-size", "2"]),
        6 => on_two_hosts(job.flags(UDP)),
        _ => job.flags(["--conduit", "ofi", "--no-pshm"]).env("FI_PROVIDER", "tcp;ofi_rxm"),
    }
}

#[test]
fn a_kill_at_any_moment_ends_the_job_and_leaves_nothing() {
    with_seeds(24, 500, |seed| {
        let (mut roll, scratch) = (dice(seed), Scratch::default());
        let size = 2 + roll(4);
        let job = on_any_path(ranks(size, "churn"), &mut roll);
        let mut job = job.directory(scratch.path()).env("TMPDIR", scratch.path()).start();
        let (victim, is_launcher) = (roll(size), roll(3) == 0);
        if roll(2) == 0 {
            job.wait_for_output("up", 1);
        } else if !is_launcher {
            job.wait_until(|job| job.rank_pid(victim).is_some());
        }
        std::thread::sleep(Duration::from_micros((1 << roll(16)) + u64::from(roll(1000))));
        let pid = if is_launcher { job.pid() } else { job.rank_pid(victim).unwrap() };
        kill(pid, Signal::SIGKILL).unwrap();
        let killed = Instant::now();
        let ended = job.wait();
        if is_launcher {
            ended.exited(-9);
        } else {
            ended.exited(137).said_only(&[&format!("rank {victim} on "), "killed by SIGKILL"]);
        }
        ended.check(scratch.path().read_dir().unwrap().next().is_none(), "left a file");
        killed.elapsed()
    });
}

#[test]
fn jobs_end_cleanly_with_replies_in_flight() {
    with_seeds(32, 1000, |seed| {
        let mut roll = dice(seed);
        let action = if roll(3) == 0 { "finish" } else { "hurry" };
        let ended = on_any_path(ranks(1 + roll(5), &format!("{action} {seed}")), &mut roll).run();
        ended.succeeded().check(ended.stderr.is_empty(), "complained").elapsed
    });
}

#[test]
fn ranks_that_end_at_random_deliver_all_their_output() {
    with_seeds(12, 100, |seed| {
        let mut roll = dice(seed);
        let size = 2 + roll(4);
        let status = [None, None, None, Some(0), Some(7)][roll(5) as usize];
        let action =
            format!("scatter {seed} {}", status.map_or("none".into(), |it| it.to_string()));
        let job = match roll(6) {
            0 => {
                hydra(size, bare(&action).env("GASLINE_CONDUIT", "udp").env("GASLINE_NO_PSHM", "1"))
            }
            1 => ranks(size, &action).flags(UDP).lossy(20),
            _ => on_any_path(ranks(size, &action), &mut roll),
        };
        let ended = job.env("GASNET_EXITTIMEOUT", "100").run();
        let count = |text| ended.stdout.matches(text).count();
        ended.exited(status.unwrap_or(0)).printed("<done>", size as usize);
        ended.printed(&format!("promised {} lines", count("<line>")), 1);
        ended.printed("<kept>", count("<vowed>")).elapsed
    });
}

#[test]
fn a_job_of_256_ranks_exchanges_and_ends() {
    for flags in [&["--conduit", "smp"][..], &["--conduit", "udp", "--pshm-size", "16"]] {
        let ended = ranks(256, "attach 1M").flags(flags).run();
        println!("{flags:?}: {:?}", ended.succeeded().printed("attached", 256).elapsed);
    }
}
