//! Ranks that end at different times.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use fastrand::Rng;
use gasline::raw::Runtime;

use crate::end::{QUIT, ask, barrier, c_exit, send, start};

/// The word that each rank keeps at the start of its segment.
fn word_of(rank: u32) -> u64 {
    1000 + u64::from(rank)
}

fn check_word(runtime: &'static Runtime, rank: u32) {
    let mut word = [0; 8];
    let base = runtime.attached_segments()[rank as usize].base;
    // SAFETY: the buffer has that length.
    unsafe { runtime.get_blocking(word.as_mut_ptr(), rank.into(), base, word.len()) }.unwrap();
    assert_eq!(u64::from_ne_bytes(word), word_of(rank));
}

/// It is registered before start-up, and still reads every rank's memory.
extern "C" fn last_words() {
    if let Some(&runtime) = SPEAKS_LAST.get() {
        (0..runtime.size()).for_each(|rank| check_word(runtime, rank));
        println!("<kept>");
    }
}

static SPEAKS_LAST: OnceLock<&Runtime> = OnceLock::new();

/// Each rank works, prints and ends as `seed` says. Rank 0 announces how many lines the job will
/// print. If there is a `status`, one rank ends the job with it.
pub fn end_at_random(seed: u64, status: Option<i32>) {
    // SAFETY: the handler lasts as long as the process.
    unsafe { nix::libc::atexit(last_words) };
    let runtime = start();
    let (rank, size) = (runtime.rank(), runtime.size());
    let segment = runtime.attach(4096).unwrap();
    // SAFETY: the segment is this rank's, and no other reads it before the barrier.
    unsafe { (segment.local as *mut u64).write(word_of(rank)) };
    barrier();

    let mut shared = Rng::with_seed(seed);
    let first_to_end = shared.u32(..size);
    let lines: Vec<_> = (0..size).map(|_| shared.usize(1..3000) >> shared.u32(..10)).collect();
    if rank == 0 {
        println!("promised {} lines", lines.iter().sum::<usize>());
    }
    let mut own = Rng::with_seed(seed << 20 | u64::from(rank));
    let pause_at = own.usize(..=2 * lines[rank as usize]);
    for line in 0..lines[rank as usize] {
        let peer = own.u32(..size);
        match own.u32(..40) {
            0 => check_word(runtime, peer),
            // Once the job has been ended, a rank that has left runs no handlers.
            1 if status.is_none() => ask(peer),
            2 => drop(runtime.poll()),
            _ => {}
        }
        if line == pause_at {
            let until = Instant::now() + Duration::from_millis(own.u64(..1500));
            while Instant::now() < until {
                std::thread::sleep(Duration::from_millis(60));
                runtime.poll().unwrap();
            }
        }
        println!("<line>");
    }
    print!("<done>");

    match (status, own.u32(..5)) {
        (Some(status), 0 | 1) if rank == first_to_end => c_exit(status),
        (Some(status), _) if rank == first_to_end => runtime.exit(status),
        (Some(_), 0 | 1) => runtime.exit(0),
        (None, 0) if rank != first_to_end => runtime.wait_until(|| false).unwrap(),
        (None, 1) => {
            send(rank, QUIT, &[]);
            runtime.wait_until(|| false).unwrap();
        }
        (_, 2) => drop(std::thread::spawn(|| std::process::exit(0)).join()),
        (_, 3) => {
            println!("<vowed>");
            SPEAKS_LAST.get_or_init(|| runtime);
        }
        _ => {}
    }
}

/// In the safe API, rank 1 exits with 0. The others call it late and then do as `then` says.
pub fn exit_inside_run(then: &str) {
    gasline::run(|world| {
        let double = world.handler(|_, number: u32| 2 * number)?;
        if world.rank() == 1 {
            std::process::exit(0);
        }
        std::thread::sleep(Duration::from_millis(1500));
        println!("answer {}", double.call(1, &21)?);
        match then {
            "poll" => world.wait_until(|| false)?,
            "barrier" => world.barrier()?,
            _ => {}
        }
        Ok(())
    });
    println!("after the job");
}

/// Every rank waits for a task of its own, which exits with 0.
pub fn exit_inside_task() {
    fn quit() -> gasline::MainResult<()> {
        std::process::exit(0)
    }
    gasline::run(|world| {
        let task = world.task(|_, _, ()| async { quit() })?;
        println!("<called>");
        task.spawn(world.rank(), &())?;
        Ok(world.wait_until(|| false)?)
    });
}
