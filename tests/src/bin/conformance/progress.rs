//! What happens while a rank makes no calls.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use gasline::Progress;
use gasline::raw::{AtomicOp, AtomicType, Mode};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

use crate::atomics::{add, apply};
use crate::support::{Job, assert_same, counter, pattern, short};

/// Long enough for a progress thread to have gone to sleep.
const SETTLE: Duration = Duration::from_millis(50);

fn wait_without_polling(word: &AtomicU64, count: u64) {
    while word.load(SeqCst) < count {
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// Put, get and atomics complete while their target never polls.
pub fn one_sided(job: &Job) {
    let (last, released) = (job.size - 1, job.word(0));
    released.store(0, SeqCst);
    job.word(8).store(0, SeqCst);
    job.barrier();
    if job.rank == 0 {
        std::thread::sleep(SETTLE);
        let domain = job.runtime.atomic_domain(AtomicType::U64, &[AtomicOp::Add]).unwrap();
        for (turn, len) in [8, 500_000].into_iter().enumerate() {
            job.put(last, 64, &pattern(1u8, len));
            assert_same(&job.get(last, 64, len), &pattern(1u8, len));
            assert_eq!(apply(job, domain, (last, 8), add(1), true), turn as u64);
        }
        job.put(last, 0, &1u64.to_ne_bytes());
    }
    if job.rank == last && job.runtime.progress_mode() != Progress::Off {
        wait_without_polling(released, 1);
    }
}

/// Nobody polls, and rank 0 still answers every rank, near and far.
pub fn answers_while_computing(job: &Job) {
    let (runtime, requests, replies) = (job.runtime, counter(), counter());
    let on_reply = job.handler(move |_, _, _| _ = replies.fetch_add(1, SeqCst));
    let on_request = job.handler(move |token, _, _| {
        runtime.reply(token, short(on_reply, &[]), Mode::Wait).unwrap();
        requests.fetch_add(1, SeqCst);
    });
    for turn in 1..=200 {
        if turn % 100 == 1 {
            std::thread::sleep(SETTLE);
        }
        runtime.request(0, short(on_request, &[]), Mode::Wait).unwrap();
        wait_without_polling(replies, turn);
    }
    wait_without_polling(requests, if job.rank == 0 { 200 * u64::from(job.size) } else { 0 });
}

/// The end of a burst leaves although its sender makes no further call.
pub fn held_messages_leave(job: &Job) {
    let received = counter();
    let on_request = job.handler(move |_, _, _| _ = received.fetch_add(1, SeqCst));
    for burst in 1..=5 {
        std::thread::sleep(SETTLE);
        for _ in 0..20 {
            job.runtime.request(job.next(), short(on_request, &[]), Mode::Wait).unwrap();
        }
        wait_without_polling(received, burst * 20);
    }
}

/// Under `--progress runtime` and `off`, handlers run only on the client's thread.
pub fn handlers_wait_for_a_poll(job: &Job) {
    let (received, client) = (counter(), std::thread::current().id());
    let on_request = job.handler(move |_, _, _| {
        assert_eq!(std::thread::current().id(), client);
        received.fetch_add(1, SeqCst);
    });
    std::thread::sleep(SETTLE);
    job.runtime.request(job.next(), short(on_request, &[]), Mode::Wait).unwrap();
    std::thread::sleep(2 * SETTLE);
    assert_eq!(received.load(SeqCst), 0);
    job.wait_for(received, 1);
}

/// Prints the share of a core that each rank uses in a second: rank 0 asleep, the rest in a barrier.
pub fn idle(job: &Job) {
    let used = || {
        let usage = getrusage(UsageWho::RUSAGE_SELF).unwrap();
        (usage.user_time() + usage.system_time()).num_microseconds()
    };
    let before = used();
    if job.rank == 0 {
        std::thread::sleep(Duration::from_secs(1));
    }
    job.barrier();
    println!("idle {:.2}%", (used() - before) as f64 / 1e4);
}

pub fn count_threads(_: &Job) {
    println!("threads {}", std::fs::read_dir("/proc/self/task").unwrap().count());
}
