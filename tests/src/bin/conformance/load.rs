//! Loads under which a job must not slow down without limit, swell or hang.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use gasline::Error;
use gasline::raw::{
    AtomicOp, AtomicType, Completion, Event, Local, MAX_MEDIUM, Message, Mode, Reduction,
};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getpid};

use crate::support::{Job, assert_same, counter, kibibytes, pattern, short};

/// Runs `load`, which may not make this rank's private memory grow by more than 32 MiB.
fn within_bounds(load: impl FnOnce(&dyn Fn())) {
    let before = kibibytes("RssAnon:");
    load(&|| {
        let growth = kibibytes("RssAnon:").saturating_sub(before);
        assert!(growth < 32 << 10, "memory has grown by {growth} KiB");
    });
}

/// So many at once that any time but linear would outlast the test.
pub fn many_collectives(job: &Job) {
    let (runtime, sum) =
        (job.runtime, Reduction::built_in(AtomicType::U64, AtomicOp::Add).unwrap());
    let (mut words, mut done) = (Vec::from_iter(0..100_000u64), Event::new());
    for (index, word) in words.iter_mut().enumerate() {
        let word = std::ptr::from_mut(word).cast::<u8>();
        // SAFETY: the word outlasts the wait.
        unsafe { runtime.allreduce(runtime.world(), (word, word), 1, sum, &mut done) }.unwrap();
        if index % 3 == 0 {
            runtime.barrier(runtime.world(), &mut done).unwrap();
        }
    }
    runtime.wait(&done).unwrap();
    assert!(words.iter().zip(0..).all(|(word, index)| *word == index * u64::from(job.size)));
}

/// The root broadcasts on one new team after another, while the other ranks have not begun.
pub fn new_teams(job: &Job) {
    let (runtime, members) = (job.runtime, Vec::from_iter(0..job.size));
    within_bounds(|check| {
        if job.rank != 0 {
            std::thread::sleep(Duration::from_millis(500));
            check();
        }
        for number in 0..10_000u32 {
            let team = runtime.create_team(runtime.world(), &members).unwrap().unwrap();
            let (mut words, mut done) = ([number + job.rank; 2000], Event::new());
            let both = (words.as_mut_ptr().cast(), words.as_ptr().cast());
            // SAFETY: the buffer outlasts the wait.
            unsafe { runtime.broadcast(&team, 0, both, size_of_val(&words), &mut done) }.unwrap();
            runtime.wait(&done).unwrap();
            assert_eq!(words[1999], number);
        }
        check();
    });
}

/// Rank 0 asks rank 1 for large replies, and does not poll until it is refused for good. Meanwhile
/// rank 1 answers rank 2.
pub fn unread_replies(job: &Job) {
    let (runtime, replies, served) = (job.runtime, counter(), job.word(0));
    served.store(0, SeqCst);
    let on_reply = job.handler(move |_, _, _| _ = replies.fetch_add(1, SeqCst));
    let on_request = job.handler(move |token, _, _| {
        let reply = Message { handler: on_reply, args: &[], payload: Some(&[0; MAX_MEDIUM]) };
        runtime.reply(token, reply, Mode::Wait).unwrap();
    });
    within_bounds(|check| {
        if job.rank == 0 {
            let send = || runtime.request(1, short(on_request, &[]), Mode::Immediate).is_ok();
            let mut accepted = 0;
            while served.load(SeqCst) == 0 {
                accepted += (0..200).take_while(|_| send()).count() as u64;
                std::thread::sleep(Duration::from_millis(20));
                check();
            }
            job.wait_for(replies, accepted);
        } else if job.rank == 2 {
            std::thread::sleep(Duration::from_millis(400));
            (0..100).for_each(|_| runtime.request(1, short(on_request, &[]), Mode::Wait).unwrap());
            job.wait_for(replies, 100);
            job.put(0, 0, &1u64.to_ne_bytes());
        }
        job.barrier();
        check();
    });
}

/// Rank 0 stops rank 1, sends to it until it is refused, and then uses rank 2.
pub fn stopped_peer(job: &Job) {
    let (runtime, replies) = (job.runtime, counter());
    let on_reply = job.handler(move |_, _, _| _ = replies.fetch_add(1, SeqCst));
    let on_request = job.handler(move |token, _, _| {
        runtime.reply(token, short(on_reply, &[]), Mode::Wait).unwrap()
    });
    let stopped =
        Pid::from_raw(runtime.allgather_values(runtime.world(), &[getpid().as_raw()]).unwrap()[1]);
    if job.rank != 0 {
        return;
    }
    let (data, mut done, mut requests) = (pattern(1u8, 1 << 20), Event::new(), 1);
    // Some conduits need the peer's help to connect.
    job.put(1, 0, &data);
    kill(stopped, Signal::SIGSTOP).unwrap();
    within_bounds(|check| {
        let message = Message { handler: on_request, args: &[], payload: Some(&data[..1024]) };
        while runtime.request(1, message, Mode::Immediate) != Err(Error::WouldBlock) {
            requests += 1;
        }
        for _ in 0..200_000 {
            let completion =
                Completion { done: &mut done, local: Local::Now, mode: Mode::Immediate };
            // SAFETY: the source is read before the call returns, and nothing reads the range.
            let _ = unsafe {
                runtime.put(1.into(), job.address(1, 0), data.as_ptr(), 1024, completion)
            };
        }
        check();
        runtime.request(2, message, Mode::Wait).unwrap();
    });
    job.wait_for(replies, 1);
    job.put(2, 0, &data);
    assert_same(&job.get(2, 0, data.len()), &data);
    kill(stopped, Signal::SIGCONT).unwrap();
    runtime.wait(&done).unwrap();
    job.wait_for(replies, requests);
}

/// A handler on rank 1 returns only after another thread has run many later ones from the same sender.
pub fn blocked_handler(job: &Job) {
    const LATER: u64 = 50_000;
    static IS_BLOCKED: AtomicBool = AtomicBool::new(false);
    let (runtime, later) = (job.runtime, counter());
    let on_later = job.handler(move |_, _, _| _ = later.fetch_add(1, SeqCst));
    let block = move || {
        IS_BLOCKED.store(true, SeqCst);
        while later.load(SeqCst) < LATER {
            std::thread::sleep(Duration::from_millis(1));
        }
    };
    let serve =
        || runtime.wait_until(|| IS_BLOCKED.load(SeqCst) && later.load(SeqCst) == LATER).unwrap();
    std::thread::scope(|scope| {
        // Started first, since the handler may run in the barrier that registers it.
        let _other = (job.rank == 1).then(|| scope.spawn(serve));
        let on_first = job.handler(move |_, _, _| block());
        if job.rank == 0 {
            runtime.request(1, short(on_first, &[]), Mode::Wait).unwrap();
            (0..LATER).for_each(|_| runtime.request(1, short(on_later, &[]), Mode::Wait).unwrap());
        } else if job.rank == 1 {
            serve();
        }
    });
}
