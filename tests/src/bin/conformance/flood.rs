//! Seeded, checksummed traffic from several threads of every rank at once.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use gasline::raw::{AtomicOp, AtomicType, Completion, Event, MAX_MEDIUM, Message, Mode};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

use crate::atomics::add;
use crate::support::{Job, SEGMENT, assert_same, counter, kibibytes, pattern, short};

const THREADS: u32 = 3;

struct Traffic<'a> {
    job: &'a Job,
    on_request: u8,
    /// Sums of the random numbers of requests and replies, and of atomic operands.
    sent: AtomicU64,
    received: &'static AtomicU64,
    added: AtomicU64,
}

impl<'a> Traffic<'a> {
    fn new(job: &'a Job) -> Self {
        let (runtime, received) = (job.runtime, counter());
        let take = move |args: &[u32], payload: &[u8]| {
            assert_same(payload, &pattern(args[0], args[1] as usize));
            received.fetch_add(args[0].into(), SeqCst);
        };
        let on_reply = job.handler(move |_, args, payload| take(args, payload));
        job.word(0).store(0, SeqCst);
        let on_request = job.handler(move |token, args, payload| {
            take(args, payload);
            // A small request may draw a large reply, which fills the way back first.
            if let Some(len) = args[2].checked_sub(1) {
                let payload = Some(&pattern(args[0], len as usize)[..]);
                let reply = Message { handler: on_reply, args: &[args[0], len], payload };
                runtime.reply(token, reply, Mode::Wait).unwrap();
            }
        });
        Self { job, on_request, sent: AtomicU64::new(0), received, added: AtomicU64::new(0) }
    }

    fn thread(&self, round: u32, thread: u32, operations: u32) {
        let (job, runtime) = (self.job, self.job.runtime);
        let writer = job.rank * THREADS + thread;
        let mut random = fastrand::Rng::with_seed(u64::from(round) << 32 | u64::from(writer));
        let domain = runtime.atomic_domain(AtomicType::U64, &[AtomicOp::Add]).unwrap();
        let room = (SEGMENT - 8) / (job.size * THREADS) as usize;
        let mut done = Event::new();
        for _ in 0..operations {
            // Half of the traffic converges on one rank.
            let to = if random.bool() { round % job.size } else { random.u32(0..job.size) };
            let mut length = |most: usize| {
                random.usize(
                    0..=[40, 40, 40, 600, 600, 9000, most][random.clone().usize(0..7)].min(most),
                )
            };
            let (len, back, put_len) =
                (length(MAX_MEDIUM), length(MAX_MEDIUM), length(room.min(200_000)));
            let number = random.u32(..);
            match random.u8(0..20) {
                0 => {
                    let (offset, data) = (8 + writer as usize * room, pattern(number, put_len));
                    job.put(to, offset, &data);
                    assert_same(&job.get(to, offset, put_len), &data);
                }
                1..4 => {
                    let (at, completion) =
                        ((to.into(), job.address(to, 0)), Completion::new(&mut done));
                    // SAFETY: nothing is fetched, and the word is used through this domain alone.
                    unsafe {
                        runtime.atomic(
                            domain,
                            at,
                            add(number.into()),
                            std::ptr::null_mut(),
                            completion,
                        )
                    }
                    .unwrap();
                    self.added.fetch_add(number.into(), SeqCst);
                }
                kind => {
                    let replies = u32::from(kind % 2);
                    let args = &[number, len as u32, replies * (back as u32 + 1)];
                    let payload = Some(&pattern(number, len)[..]);
                    runtime
                        .request(
                            to,
                            Message { handler: self.on_request, args, payload },
                            Mode::Wait,
                        )
                        .unwrap();
                    self.sent.fetch_add(u64::from(number) * u64::from(1 + replies), SeqCst);
                }
            }
        }
        runtime.wait(&done).unwrap();
    }

    /// Afterwards, what was sent has been received exactly once.
    fn round(&self, round: u32) {
        let (job, operations) = (self.job, (3000 / self.job.size).min(1000));
        std::thread::scope(|scope| {
            for thread in 1..THREADS {
                scope.spawn(move || self.thread(round, thread, operations));
            }
            self.thread(round, 0, operations);
        });
        job.quiesce();
        let mine =
            [&self.sent, self.received, &self.added, job.word(0)].map(|sum| sum.load(SeqCst));
        let all = job.runtime.allgather_values(job.runtime.world(), &[mine]).unwrap();
        let total = |index: usize| all.iter().map(|sums| sums[index]).sum::<u64>();
        assert_eq!((total(0), total(2)), (total(1), total(3)));
    }
}

pub fn flood(job: &Job) {
    Traffic::new(job).round(1);
}

/// Round after round for `GASLINE_TEST_SECONDS`, under a 1 kHz signal that interrupts system calls.
pub fn soak(job: &Job) {
    extern "C" fn ignore(_: i32) {}
    let action = SigAction::new(SigHandler::Handler(ignore), SaFlags::empty(), SigSet::empty());
    let period = nix::libc::timeval { tv_sec: 0, tv_usec: 1000 };
    let timer = nix::libc::itimerval { it_interval: period, it_value: period };
    // SAFETY: the handler does nothing, and the timer is a valid structure.
    unsafe {
        sigaction(Signal::SIGALRM, &action).unwrap();
        assert_eq!(
            nix::libc::syscall(nix::libc::SYS_setitimer, nix::libc::ITIMER_REAL, &timer, 0),
            0
        );
    }
    let time =
        Duration::from_secs_f64(std::env::var("GASLINE_TEST_SECONDS").unwrap().parse().unwrap());
    let (traffic, start) = (Traffic::new(job), Instant::now());
    traffic.round(0);
    let settled = kibibytes("RssAnon:");
    println!("soaking");
    for round in 1.. {
        traffic.round(round);
        let over =
            job.runtime.allgather_values(job.runtime.world(), &[u8::from(start.elapsed() > time)]);
        if over.unwrap().contains(&1) {
            println!(
                "rank {}: {round} rounds, {settled} KiB, then {}",
                job.rank,
                kibibytes("RssAnon:")
            );
            break;
        }
    }
    assert!(kibibytes("RssAnon:") < settled + (32 << 10), "memory keeps growing");
}

/// Every rank exchanges a message with every other: for jobs too large for the flood.
pub fn exchange(job: &Job) {
    let (runtime, sum) = (job.runtime, counter());
    let on_request =
        job.handler(move |token, _, _| _ = sum.fetch_add(token.source().into(), SeqCst));
    for to in (0..job.size).map(|distance| (job.rank + distance) % job.size) {
        runtime.request(to, short(on_request, &[]), Mode::Wait).unwrap();
    }
    job.quiesce();
    assert_eq!(sum.load(SeqCst), (0..u64::from(job.size)).sum());
    if job.rank == job.size - 1 {
        // The others sleep meanwhile, so that this times the poll and not the scheduler.
        std::thread::sleep(Duration::from_millis(100));
        let batch = |_| {
            let start = Instant::now();
            (0..100).for_each(|_| _ = runtime.poll().unwrap());
            start.elapsed().as_nanos() / 100
        };
        let poll = (0..100).map(batch).min().unwrap();
        println!("private memory {} KiB, empty poll {poll} ns", kibibytes("RssAnon:"));
    }
}
