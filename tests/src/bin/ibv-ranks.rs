//! The ranks of the ibv tests. The argument says what they do.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::sleep;
use std::time::{Duration, Instant};

use gasline::Result;
use gasline::raw::{
    Atomic, AtomicOp, AtomicType, Completion, Config, Event, Handler, Local, Message, Mode,
    Runtime, Token,
};
use gasline_tests::CountingAllocator;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

const SEGMENT: usize = 4 << 20;
const ECHO: Message = Message { handler: 200, args: &[], payload: None };

static HANDLED: AtomicU32 = AtomicU32::new(0);
static REPLIES: AtomicU32 = AtomicU32::new(0);

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

fn main() {
    let argument = std::env::args().nth(1);
    let action = match argument.as_deref() {
        Some("nothing") => |_| Ok(()),
        Some("idle") => idle,
        Some("costs") => costs,
        Some("flood") => flood,
        Some("scatter") => scatter,
        other => panic!("unknown argument {other:?}"),
    };
    if let Err(error) = run(action) {
        eprintln!("{error}");
        std::process::exit(1);
    }
}

fn run(action: fn(&'static Runtime) -> Result<()>) -> Result<()> {
    let runtime = Runtime::init(&Config::default())?;
    // SAFETY: the handler takes any message on any thread.
    unsafe { runtime.register(ECHO.handler, Handler { run: echo, context: std::ptr::null() }) }?;
    runtime.attach(SEGMENT)?;
    runtime.barrier_blocking(runtime.world())?;
    action(runtime)?;
    runtime.finish()
}

fn echo(_: *const (), token: &mut Token, _: &[u32], _: *mut u8, _: usize) {
    if token.is_request() {
        Runtime::current().unwrap().reply(token, ECHO, Mode::Wait).unwrap();
    } else {
        REPLIES.fetch_add(1, SeqCst);
    }
    HANDLED.fetch_add(1, SeqCst);
}

/// Waits without calling the library.
fn doze_until(condition: impl Fn() -> bool) {
    while !condition() {
        sleep(Duration::from_millis(20));
    }
}

/// Nobody polls. Each rank reports its idle cost, and then all ask rank 0 for a reply.
fn idle(runtime: &'static Runtime) -> Result<()> {
    let used = || {
        let usage = getrusage(UsageWho::RUSAGE_SELF).unwrap();
        (usage.user_time() + usage.system_time()).num_microseconds()
    };
    // The first reading pages its code in, while the progress thread falls asleep.
    used();
    sleep(Duration::from_secs(1));
    let before = used();
    sleep(Duration::from_secs(3));
    let share = (used() - before) as f64 / 3e6;
    println!("idle {share}");
    sleep(Duration::from_secs(1));
    if runtime.rank() != 0 {
        runtime.request(0, ECHO, Mode::Wait)?;
    }
    let expected = if runtime.rank() == 0 { runtime.size() - 1 } else { 1 };
    doze_until(|| HANDLED.load(SeqCst) == expected);
    Ok(())
}

/// Rank 0 prints what each operation on rank 1 adds to its counters.
fn costs(runtime: &'static Runtime) -> Result<()> {
    if runtime.rank() != 0 {
        return runtime.wait_until(|| HANDLED.load(SeqCst) == 3);
    }
    let [near, far] = [0, 1].map(|rank| runtime.attached_segments()[rank].base);
    let (near, peer, word) = (near as *mut u8, 1.into(), &7u64.to_ne_bytes());
    let report = |name: &str, start: &dyn Fn(Completion) -> Result<()>| {
        const SHOWN: [&str; 8] = [
            "work_requests",
            "inline",
            "sends",
            "writes",
            "reads",
            "atomics",
            "striped",
            "bounced",
        ];
        // It polls rather than waits, because going to sleep has costs of its own.
        let operation = || {
            let done = &mut Event::new();
            start(Completion { done, local: Local::WithRemote, mode: Mode::Wait }).unwrap();
            while !done.is_done() {
                runtime.poll().unwrap();
            }
        };
        // The first time makes connections and grows the runtime's tables.
        operation();
        let counters = || runtime.counters().pop().unwrap().1;
        let before = counters();
        let allocations = ALLOCATOR.during(operation);
        let changes = before
            .iter()
            .zip(counters())
            .filter(|&((_, old), (counter, new))| SHOWN.contains(&counter) && new > *old)
            .map(|((_, old), (counter, new))| format!(" {counter}={}", new - old));
        println!("{name}:{} allocations={allocations}", changes.collect::<String>());
    };
    let domain = runtime.atomic_domain(AtomicType::U64, &[AtomicOp::Add])?;
    let add = Atomic { ty: AtomicType::U64, op: AtomicOp::Add, operand: 1, comparand: 0 };
    // SAFETY: every buffer outlives its operation, and rank 1 does not look at its segment.
    unsafe {
        report("put", &|then| runtime.put(peer, far, word.as_ptr(), 8, then));
        report("get", &|then| runtime.get(near, peer, far, 8, then));
        report("large put", &|then| runtime.put(peer, far, near, 1 << 20, then));
        report("add", &|then| runtime.atomic(domain, (peer, far), add, near, then));
        report("long", &|_| {
            let long =
                Message { payload: Some(std::slice::from_raw_parts(near, 32 << 10)), ..ECHO };
            let replies = HANDLED.load(SeqCst);
            runtime.request_long(1, long, far, Local::Now, Mode::Wait)?;
            runtime.wait_until(|| HANDLED.load(SeqCst) > replies)
        });
    }
    runtime.request(1, ECHO, Mode::Wait)
}

/// Each rank puts to the next until it is killed.
fn flood(runtime: &'static Runtime) -> Result<()> {
    let next = (runtime.rank() + 1) % runtime.size();
    let (far, data) = (runtime.attached_segments()[next as usize].base, vec![1; 200_000]);
    // SAFETY: the put blocks, and nobody looks at the segment.
    let put = || unsafe { runtime.put_blocking(next.into(), far, data.as_ptr(), data.len()) };
    put()?;
    println!("flooding");
    loop {
        put()?;
    }
}

/// Each rank does blocking 8-byte operations on random peers, and then keeps to one partner. For
/// each phase it prints what it added to its counters. The second argument is their length.
fn scatter(runtime: &'static Runtime) -> Result<()> {
    let count: u64 = std::env::args().nth(2).unwrap().parse().unwrap();
    let rank = runtime.rank();
    let size = runtime.size();
    let base = |of: u32| runtime.attached_segments()[of as usize].base;
    // The first word counts atomics, and each rank has one after that.
    let own_word = |at: u32| base(at) + 8 * (1 + rank as usize);
    let domain = runtime.atomic_domain(AtomicType::U64, &[AtomicOp::Add])?;
    let add = Atomic { ty: AtomicType::U64, op: AtomicOp::Add, operand: 1, comparand: 0 };
    let mut stored = vec![0u64; size as usize];
    let mut fetched = vec![0u64; size as usize];
    let mut operate = |kind: &str, peer: u32| {
        let done = &mut Event::new();
        let then = Completion { done, local: Local::WithRemote, mode: Mode::Wait };
        let stored = &mut stored[peer as usize];
        let mut word = 0u64;
        let bytes = (&raw mut word).cast();
        let replies = REPLIES.load(SeqCst);
        // SAFETY: the local words outlive the wait below, and the remote ones are in the segment.
        unsafe {
            match kind {
                "put" => {
                    *stored += 1;
                    runtime.put(peer.into(), own_word(peer), (&raw const *stored).cast(), 8, then)
                }
                "get" => runtime.get(bytes, peer.into(), own_word(peer), 8, then),
                "add" => runtime.atomic(domain, (peer.into(), base(peer)), add, bytes, then),
                _ => runtime.request(peer, ECHO, Mode::Wait),
            }
        }?;
        runtime.wait(done)?;
        match kind {
            "get" => assert_eq!(word, *stored),
            "add" => assert!(std::mem::replace(&mut fetched[peer as usize], word + 1) <= word),
            "request" => runtime.wait_until(|| REPLIES.load(SeqCst) > replies)?,
            _ => {}
        }
        Result::Ok(())
    };
    let mut random = fastrand::Rng::with_seed(rank.into());
    let mut phase = |name: &str, kind: &str, count: u64, partner: Option<u32>| {
        let counters = || runtime.counters().pop().unwrap().1;
        let before = counters();
        let start = Instant::now();
        for _ in 0..count {
            operate(kind, partner.unwrap_or_else(|| (rank + random.u32(1..size)) % size))?;
        }
        runtime.barrier_blocking(runtime.world())?;
        let time = start.elapsed().as_micros() / u128::from(count);
        let changes = before.iter().zip(counters());
        // Some are levels, which may fall.
        let changes = changes
            .map(|((_, old), (counter, new))| format!(" {counter}={}", new.saturating_sub(*old)));
        println!("{name}: microseconds={time}{}", changes.collect::<String>());
        Result::Ok(())
    };
    for kind in ["add", "put"] {
        phase("warm", kind, count, None)?;
    }
    for kind in ["put", "get", "request", "add"] {
        phase(kind, kind, count, None)?;
    }
    phase("shift", "put", 400, Some(rank ^ 1))?;
    phase("busy", "put", count, Some(rank ^ 1))?;
    // SAFETY: the barriers have followed every atomic.
    println!("added {}", unsafe { (base(rank) as *const u64).read_volatile() });
    Ok(())
}
