//! What is true when a signal comes, when a source is released, and while the target computes.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use gasline::raw::{
    AtomicOp, Completion, Event, Handler, Local, Message, Mode, Signal, Strided, Token,
};

use crate::client::*;

const LEN: usize = (1 << 20) + 8008;

static NOTICES: AtomicU32 = AtomicU32::new(0);

unsafe fn notice(_: *const (), _: &mut Token, args: &[u32], _: *mut u8, _: usize) {
    NOTICES.fetch_add(args[0], Release);
}

/// The word after a memory's source and destination.
fn flag(host: Memory) -> &'static AtomicU64 {
    // SAFETY: it is aligned, in the attached segment, and changed only by signals.
    unsafe { AtomicU64::from_ptr(host.at(2 * LEN).cast()) }
}

pub fn signals() {
    let runtime = join(2 * LEN + 8);
    // SAFETY: the handler only counts.
    unsafe { runtime.register(200, Handler { run: notice, context: std::ptr::null() }) }.unwrap();
    let (host, gpu) = (Memory::attached(runtime), Memory::on_device(runtime, 2 * LEN + 8));
    let (rank, next, previous) = (u64::from(runtime.rank()), next(runtime), previous(runtime));
    let data = |rank: u64| random(rank, LEN);
    let prepare = |from: Memory, to: Memory| {
        from.write(0, &data(rank));
        to.write(LEN, &vec![POISON; LEN]);
        barrier(runtime);
    };

    for (round, (from, to)) in (1..).zip([(gpu, gpu), (host, gpu), (gpu, host)]) {
        prepare(from, to);
        let ((at, base), mut done) = (to.of(runtime, next), Event::new());
        let address = host.of(runtime, next).1 + 2 * LEN;
        let (source, signal) =
            ((from.at(0).cast_const(), LEN), Signal { address, op: AtomicOp::Add, value: 5 });
        // SAFETY: all ranges are in their segments and left alone meanwhile, here and below.
        unsafe { runtime.put_signal(at, base + LEN, source, signal, Completion::new(&mut done)) }
            .unwrap();
        runtime.wait_until(|| flag(host).load(Acquire) == 5 * round).unwrap();
        to.check(LEN, &data(previous.into()), "data after its signal");
        runtime.wait(&done).unwrap();

        prepare(from, to);
        let (local, address) = (from.at(0), base + LEN);
        let block = Strided {
            local,
            local_strides: &[],
            address,
            remote_strides: &[],
            element: LEN,
            counts: &[],
        };
        let message = Message { handler: 200, args: &[1], payload: None };
        // SAFETY: as above.
        unsafe { runtime.put_strided(at, &block, Some(message), Completion::new(&mut done)) }
            .unwrap();
        runtime.wait_until(|| u64::from(NOTICES.load(Acquire)) == round).unwrap();
        to.check(LEN, &data(previous.into()), "data after its notice");
        runtime.wait(&done).unwrap();
    }

    // Every rank adds to one flag in device memory at once, after rank 0 has set it.
    let ((at, base), mut done) = (gpu.of(runtime, 0), Event::new());
    let mut signal = |op, value| {
        let signal = Signal { address: base + 2 * LEN, op, value };
        let source = (gpu.at(0).cast_const(), 8 * (value as usize % 2));
        // SAFETY: as above.
        unsafe { runtime.put_signal(at, base + LEN, source, signal, Completion::new(&mut done)) }
            .unwrap();
    };
    if rank == 0 {
        signal(AtomicOp::Set, 1 << 40);
    }
    runtime.quiesce().unwrap();
    (1..=100).for_each(|value| signal(AtomicOp::Add, value));
    runtime.quiesce().unwrap();
    assert!(done.is_done());
    let sum = if rank == 0 { (1 << 40) + 5050 * u64::from(runtime.size()) } else { 0 };
    gpu.check(2 * LEN, &sum.to_ne_bytes(), "a flag in device memory");
    runtime.finish().unwrap();
}

/// A source is overwritten as soon as its put says that it may be.
pub fn sources() {
    let runtime = join(LEN);
    let (host, gpu) = (Memory::attached(runtime), Memory::on_device(runtime, 2 * LEN));
    let (at, base) = gpu.of(runtime, next(runtime));
    let cases = [host, gpu].into_iter().flat_map(|from| [(from, 9), (from, LEN)]);
    for (seed, (from, len)) in (0..).step_by(1000).zip(cases) {
        for is_now in [true, false] {
            let seed = seed + 100 * u64::from(is_now);
            from.write(0, &random(seed + u64::from(runtime.rank()), len));
            let (mut done, mut read) = (Event::new(), Event::new());
            let local = if is_now { Local::Now } else { Local::Event(&mut read) };
            let completion = Completion { done: &mut done, local, mode: Mode::Wait };
            // SAFETY: the source is left alone until local completion.
            unsafe { runtime.put_from_any(at, base + LEN, from.at(0), len, completion) }.unwrap();
            runtime.wait(&read).unwrap();
            from.write(0, &vec![POISON; len]);
            runtime.wait(&done).unwrap();
            barrier(runtime);
            gpu.check(LEN, &random(seed + u64::from(previous(runtime)), len), "a reused source");
            barrier(runtime);
        }
    }
    runtime.finish().unwrap();
}

/// Neither the rank that starts a transfer nor its target calls the runtime until it is complete.
pub fn one_sided() {
    let runtime = join(2 * LEN + 8);
    let (host, gpu) = (Memory::attached(runtime), Memory::on_device(runtime, 3 * LEN));
    gpu.write(0, &random(runtime.rank().into(), LEN));
    barrier(runtime);
    let ((at, base), mut done) = (gpu.of(runtime, next(runtime)), Event::new());
    let address = host.of(runtime, at.rank).1 + 2 * LEN;
    let (source, signal) =
        ((gpu.at(0).cast_const(), LEN), Signal { address, op: AtomicOp::Set, value: 1 });
    // SAFETY: the ranges are in their segments, and left alone meanwhile.
    unsafe {
        runtime.put_signal(at, base + LEN, source, signal, Completion::new(&mut done)).unwrap();
        runtime.get_into_any(gpu.at(2 * LEN), at, base, LEN, Completion::new(&mut done)).unwrap();
    }
    while !done.is_done() || flag(host).load(Acquire) == 0 {
        std::thread::sleep(Duration::from_millis(1));
    }
    gpu.check(LEN, &random(previous(runtime).into(), LEN), "a put with nobody polling");
    gpu.check(2 * LEN, &random(at.rank.into(), LEN), "a get with nobody polling");
    runtime.finish().unwrap();
}

/// Rank 0 exits with status 3 while transfers to and from its device are under way.
pub fn abandon() {
    let runtime = join(LEN);
    let gpu = Memory::on_device(runtime, 2 * LEN);
    let (at, base) = gpu.of(runtime, next(runtime));
    for round in 0.. {
        let mut done = Event::new();
        for _ in 0..20 {
            // SAFETY: the ranges are in their segments, whose contents do not matter.
            unsafe {
                runtime.put_from_any(at, base + LEN, gpu.at(0), LEN, Completion::new(&mut done))
            }
            .unwrap();
        }
        if round == 1 && runtime.rank() == 0 {
            std::process::exit(3);
        }
        runtime.wait(&done).unwrap();
    }
}
