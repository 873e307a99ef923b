//! The ranks of the network tests: `network-ranks WORKLOAD [FILE]`. All data is checked.
//!
//! | Workload | What the ranks do |
//! |---|---|
//! | `exchange` | each puts to, gets from and sends numbered requests to every other |
//! | `sparse` | each sends one request to every seventh rank |
//! | `flood` | the same, but all to rank 0 |
//! | `bulk` | a `flood`, then each sends rank 0 a MiB as a Long, and another as Mediums |
//! | `steady` | small exchanges until FILE exists |
//! | `backlog` | each sends rank 0 requests faster than it handles them, for 6 s |
//! | `idle` | one small exchange, then nothing |

use std::path::Path;
use std::sync::LazyLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use gasline::raw::{Completion, Config, Event, Handler, Local, Message, Mode, Runtime, Token};
use gasline::{Rank, Result};

const REQUEST: u8 = 200;
const REPLY: u8 = 201;
const SLOW_REQUEST: u8 = 202;
const BULK: u8 = 203;

static REPLIES: AtomicU32 = AtomicU32::new(0);
static SLOW_HANDLED: AtomicU32 = AtomicU32::new(0);
static BULK_HANDLED: AtomicU32 = AtomicU32::new(0);
static SLOW_UNTIL: LazyLock<Instant> = LazyLock::new(|| Instant::now() + Duration::from_secs(6));

fn pattern(seed: u32, len: usize) -> Vec<u8> {
    (0..len as u32)
        .map(|at| (at.wrapping_add(seed << 20).wrapping_mul(0x9E37_79B1) >> 24) as u8)
        .collect()
}

/// Checks a message whose argument is the seed of its payload, and echoes it if it is a request.
unsafe fn on_message(_: *const (), token: &mut Token, args: &[u32], data: *mut u8, len: usize) {
    // SAFETY: only Mediums are sent.
    let payload = unsafe { std::slice::from_raw_parts(data, len) };
    assert!(payload == pattern(args[0], len), "a message from rank {} is wrong", token.source());
    if token.is_request() {
        let echo = Message { handler: REPLY, args, payload: Some(payload) };
        Runtime::current().unwrap().reply(token, echo, Mode::Wait).unwrap();
    } else {
        REPLIES.fetch_add(1, SeqCst);
    }
}

unsafe fn on_slow_request(_: *const (), _: &mut Token, _: &[u32], _: *mut u8, _: usize) {
    if Instant::now() < *SLOW_UNTIL {
        std::thread::sleep(Duration::from_millis(10));
    }
    SLOW_HANDLED.fetch_add(1, SeqCst);
}

unsafe fn on_bulk(_: *const (), token: &mut Token, _: &[u32], data: *mut u8, len: usize) {
    // SAFETY: each message has a payload, which nothing else writes meanwhile.
    let payload = unsafe { std::slice::from_raw_parts(data, len) };
    assert!(payload == pattern(7, len), "a message from rank {} is wrong", token.source());
    BULK_HANDLED.fetch_add(1, SeqCst);
}

/// Sends rank 0 `len` bytes as one Long, and again as Mediums. None has a reply.
fn bulk(job: &'static Runtime, len: usize) -> Result<()> {
    const MEDIUMS: u32 = 32;
    let data = pattern(7, len);
    if job.rank() == 0 {
        return job.wait_until(|| BULK_HANDLED.load(SeqCst) == (1 + MEDIUMS) * (job.size() - 1));
    }
    let message = |len| Message { handler: BULK, args: &[], payload: Some(&data[..len]) };
    let place = job.attached_segments()[0].base + job.rank() as usize * len;
    // SAFETY: the call is done with the source when it returns.
    unsafe { job.request_long(0, message(len), place, Local::Now, Mode::Wait) }?;
    (0..MEDIUMS).try_for_each(|_| job.request(0, message(len / MEDIUMS as usize), Mode::Wait))
}

/// Keeps rank 0 behind with its socket. The requests are spaced, so that each is a datagram, and
/// the last rank's start late, so that they are all at the back.
fn backlog(job: &'static Runtime) -> Result<()> {
    const EACH: u32 = 400;
    if job.rank() == 0 {
        return job.wait_until(|| SLOW_HANDLED.load(SeqCst) == EACH * (job.size() - 1));
    }
    if job.rank() + 1 == job.size() {
        std::thread::sleep(Duration::from_millis(500));
    }
    for _ in 0..EACH {
        job.request(0, Message { handler: SLOW_REQUEST, args: &[], payload: None }, Mode::Wait)?;
        std::thread::sleep(Duration::from_micros(200));
    }
    Ok(())
}

/// Writes `len` bytes to this rank's part of each peer's segment and reads them back.
fn exchange(job: &'static Runtime, peers: &[Rank], len: usize, requests: u32) -> Result<()> {
    let data = pattern(job.rank() + REPLIES.load(SeqCst), len);
    let place =
        |peer: Rank| job.attached_segments()[peer as usize].base + job.rank() as usize * len;
    let (mut done, expected) = (Event::new(), REPLIES.load(SeqCst) + requests * peers.len() as u32);
    for &peer in peers {
        // SAFETY: `data` outlasts the wait for `done`.
        unsafe {
            job.put(peer.into(), place(peer), data.as_ptr(), len, Completion::new(&mut done))
        }?;
        for nth in 0..requests {
            let payload =
                pattern(nth, if nth % 50 == 49 { 20_000 } else { nth as usize % 100 + 1 });
            let message = Message { handler: REQUEST, args: &[nth], payload: Some(&payload) };
            job.request(peer, message, Mode::Wait)?;
        }
    }
    job.wait(&done)?;
    let mut copies = vec![0; len * peers.len()];
    for (&peer, copy) in peers.iter().zip(copies.chunks_mut(len.max(1))) {
        // SAFETY: `copies` is left alone until the wait for `done` ends.
        unsafe {
            job.get(copy.as_mut_ptr(), peer.into(), place(peer), len, Completion::new(&mut done))
        }?;
    }
    job.wait(&done)?;
    assert!(copies.chunks(len.max(1)).all(|copy| copy == data), "a put or get is wrong");
    job.wait_until(|| REPLIES.load(SeqCst) >= expected)?;
    job.barrier_blocking(job.world())?;
    assert_eq!(REPLIES.load(SeqCst), expected, "a message came twice");
    Ok(())
}

/// Whether rank 0 sees `file`.
fn agree_on(job: &'static Runtime, file: &str) -> Result<bool> {
    let (seen, mut agreed, mut done) = (u8::from(Path::new(file).exists()), 0, Event::new());
    // SAFETY: both bytes outlast the wait.
    unsafe { job.broadcast(job.world(), 0, (&raw mut agreed, &raw const seen), 1, &mut done) }?;
    job.wait(&done)?;
    Ok(agreed != 0)
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().collect();
    let workload = arguments[1].as_str();
    let (len, requests) = match workload {
        "exchange" | "flood" | "bulk" => (1 << 20, 200),
        "steady" | "idle" | "backlog" => (10_000, 10),
        "sparse" => (0, 1),
        other => panic!("no workload {other}"),
    };
    let job = Runtime::init(&Config::default())?;
    for index in [REQUEST, REPLY, SLOW_REQUEST, BULK] {
        let run = match index {
            SLOW_REQUEST => on_slow_request,
            BULK => on_bulk,
            _ => on_message,
        };
        // SAFETY: the handler uses no context and keeps its state in an atomic.
        unsafe { job.register(index, Handler { run, context: std::ptr::null() }) }?;
    }
    job.attach(job.size() as usize * len.max(1))?;
    let others = (1..job.size())
        .step_by(if workload == "sparse" { 7 } else { 1 })
        .map(|step| (job.rank() + step) % job.size());
    let peers: Vec<Rank> =
        others.filter(|peer| !matches!(workload, "flood" | "bulk") || *peer == 0).collect();

    exchange(job, &peers, len, requests)?;
    println!("ready");
    if workload == "backlog" {
        backlog(job)?;
        job.barrier_blocking(job.world())?;
    }
    if workload == "bulk" {
        bulk(job, len)?;
        job.barrier_blocking(job.world())?;
    }
    if workload == "idle" {
        std::thread::sleep(Duration::from_secs(600));
    }
    while workload == "steady" && !agree_on(job, &arguments[2])? {
        exchange(job, &peers, len, requests)?;
        std::thread::sleep(Duration::from_millis(10));
    }
    job.finish()?;
    println!("done over {}", job.conduit());
    Ok(())
}
