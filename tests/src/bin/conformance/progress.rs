//! What happens while a rank makes no calls.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use gasline::Progress;
use gasline::raw::{AtomicOp, AtomicType, MAX_MEDIUM, Message, Mode};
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

/// Prints the share of a core that each rank uses in its second second: rank 0 asleep, the rest in a barrier.
pub fn idle(job: &Job) {
    let used = || {
        let usage = getrusage(UsageWho::RUSAGE_SELF).unwrap();
        (usage.user_time() + usage.system_time()).num_microseconds()
    };
    let before = std::thread::spawn(move || {
        std::thread::sleep(Duration::from_secs(1));
        used()
    });
    if job.rank == 0 {
        std::thread::sleep(Duration::from_secs(2));
    }
    job.barrier();
    let (after, before) = (used(), before.join().unwrap());
    println!("idle {:.2}%", (after - before) as f64 / 1e4);
}

/// The same, with the others owing rank 0 more replies than its rings hold.
pub fn idle_while_owing_replies(job: &Job) {
    let runtime = job.runtime;
    let on_reply = job.handler(|_, _, _| {});
    let on_request = job.handler(move |token, _, _| {
        let reply = Message { handler: on_reply, args: &[], payload: Some(&[0; MAX_MEDIUM]) };
        runtime.reply(token, reply, Mode::Wait).unwrap();
    });
    for _ in (0..20).filter(|_| job.rank == 0) {
        runtime.request(1, short(on_request, &[]), Mode::Wait).unwrap();
    }
    idle(job);
}

/// Rank 0 spins until its network counts as quiet. The last rank then sends it a request.
fn request_after_a_quiet_spell(job: &Job) -> (u8, &'static AtomicU64) {
    let received = counter();
    let ignore = job.handler(|_, _, _| {});
    let on_request = job.handler(move |_, _, _| _ = received.fetch_add(1, SeqCst));
    if job.rank == 0 {
        (0..20_000).for_each(|_| _ = job.runtime.poll().unwrap());
    } else if job.rank == job.size - 1 {
        std::thread::sleep(6 * SETTLE);
        job.runtime.request(0, short(on_request, &[]), Mode::Wait).unwrap();
    }
    (ignore, received)
}

/// A rank that polls now and then sees the network each time.
pub fn rare_polls(job: &Job) {
    let (_, received) = request_after_a_quiet_spell(job);
    let mut polls = 0;
    while job.rank == 0 && received.load(SeqCst) == 0 {
        std::thread::sleep(6 * SETTLE);
        job.runtime.poll().unwrap();
        polls += 1;
        assert!(polls < 20, "polls pass the network by");
    }
}

/// So does one that does nothing but send to a neighbour.
pub fn only_sending(job: &Job) {
    let (ignore, received) = request_after_a_quiet_spell(job);
    while job.rank == 0 && received.load(SeqCst) == 0 {
        job.runtime.request(0, short(ignore, &[]), Mode::Wait).unwrap();
    }
}

/// Rank 1 has a part of a line in its buffer, and seconds of handlers to run, when rank 0 exits.
pub fn end_while_handlers_are_busy(job: &Job) {
    let slow = job.handler(|_, _, _| std::thread::sleep(Duration::from_millis(20)));
    if job.rank == 0 {
        std::thread::sleep(SETTLE);
        (0..500).for_each(|_| job.runtime.request(1, short(slow, &[]), Mode::Wait).unwrap());
        job.runtime.exit(0);
    }
    print!("buffered");
    wait_without_polling(counter(), 1);
}

pub fn count_threads(_: &Job) {
    println!("threads {}", std::fs::read_dir("/proc/self/task").unwrap().count());
}
