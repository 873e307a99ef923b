//! Starting CUDA late, early, from many threads, or not at all; and what is refused.

use std::sync::Barrier;

use gasline::raw::{Atomic, AtomicOp, AtomicType, Completion, Event, Location, Runtime};
use gasline::{Device, DeviceClass, Error};
use gasline_cuda::Driver;

use crate::client::*;

const LEN: usize = 100_001;

/// Puts to the next rank's `memory` and reads that back.
fn round_trip(runtime: &'static Runtime, (at, address): (Location, usize), seed: u64) {
    let (sent, mut back) = (random(seed, LEN), vec![POISON; LEN]);
    // SAFETY: the segment has this size, and no other rank or thread uses it.
    unsafe {
        runtime.put_blocking(at, address, sent.as_ptr(), LEN).unwrap();
        runtime.get_blocking(back.as_mut_ptr(), at, address, LEN).unwrap();
    }
    assert!(back == sent);
}

fn has_context() -> bool {
    type State = unsafe extern "C" fn(i32, *mut u32, *mut i32) -> i32;
    let mut is_active = 0;
    // SAFETY: that is its type, and it writes two integers.
    let status = unsafe {
        driver_function::<State>("cuDevicePrimaryCtxGetState")(0, &mut 0, &mut is_active)
    };
    assert_eq!(status, 0);
    is_active != 0
}

/// Only rank 0 has a device segment. The others are the host ends of its transfers.
pub fn lazy() {
    let runtime = join(2 * LEN);
    let host = Memory::attached(runtime);
    round_trip(runtime, host.of(runtime, next(runtime)), 1);
    assert!(!is_driver_loaded());
    let segment = (runtime.rank() == 0).then(|| {
        let device = device();
        assert!(is_driver_loaded() && !has_context());
        let segment = runtime.create_device_segment(device, LEN).unwrap();
        assert!(has_context());
        runtime.bind_segment(runtime.create_endpoint().unwrap(), &segment).unwrap();
        segment
    });
    runtime.publish(runtime.world(), segment.as_ref().map(|_| 1).as_slice()).unwrap();
    if let Some(segment) = &segment {
        let gpu = Memory { base: segment.base() as usize, endpoint: 1, on_device: true };
        gpu.check(0, &vec![0; LEN], "a new segment");
        gpu.write(0, &random(2, LEN));
        for (at, base) in (0..runtime.size()).map(|rank| host.of(runtime, rank)) {
            // SAFETY: both ranges are in their segments.
            let put = |done: gasline::raw::Completion<'_>| unsafe {
                runtime.put_from_any(at, base + LEN, gpu.at(0), LEN, done)
            };
            complete(runtime, put).unwrap();
        }
    }
    barrier(runtime);
    host.check(LEN, &random(2, LEN), "a put from a device");
    assert_eq!(is_driver_loaded(), segment.is_some());
    barrier(runtime);

    // A neighbour's first transfer starts CUDA there, if it can be started. No other rank's does.
    let at = Location { rank: 0, endpoint: 1 };
    if runtime.rank() == 1 {
        round_trip(runtime, (at, runtime.segment(at).unwrap().base), 3);
        assert_eq!(is_driver_loaded(), runtime.neighbours().contains(&0));
    }
    runtime.finish().unwrap();
}

/// For a host with no driver or no device.
pub fn unusable() {
    let runtime = join(LEN);
    for _ in 0..2 {
        let Err(Error::Resource(cause)) = Device::open(DeviceClass::Cuda, 0) else {
            panic!("it opened")
        };
        println!("{cause}");
        round_trip(runtime, Memory::attached(runtime).of(runtime, next(runtime)), 1);
    }
    runtime.finish().unwrap();
}

/// The client has a context of its own, and memory in it, before the job starts.
pub fn client_first() {
    type Create = unsafe extern "C" fn(*mut usize, u32, i32) -> i32;
    // SAFETY: that is its type, and it writes one handle.
    assert_eq!(unsafe { driver_function::<Create>("cuCtxCreate_v2")(&mut 0, 0, 0) }, 0);
    let driver = Driver::get().unwrap();
    let own = driver.current_context().unwrap().unwrap();
    let base = own.enter().unwrap().allocate(LEN).unwrap();

    let runtime = join(LEN);
    // SAFETY: the allocation is freed after the segment is destroyed.
    let adopted = unsafe { runtime.adopt_device_segment(device(), base as *mut u8, LEN) }.unwrap();
    let memories = [publish(runtime, &adopted), Memory::on_device(runtime, LEN)];
    for (seed, memory) in (0..).zip(memories) {
        round_trip(runtime, memory.of(runtime, next(runtime)), seed);
        barrier(runtime);
        memory.check(0, &random(seed, LEN), "a put");
        assert!(driver.current_context().unwrap() == Some(own));
    }
    barrier(runtime);
    let (at, address) = memories[1].of(runtime, next(runtime));
    // SAFETY: both segments have this size.
    complete(runtime, |done| unsafe {
        runtime.put_from_any(at, address, adopted.base(), LEN, done)
    })
    .unwrap();
    barrier(runtime);
    memories[1].check(0, &random(0, LEN), "a put from the client's context");
    // SAFETY: every transfer is complete.
    unsafe {
        runtime.destroy_segment(adopted);
        own.enter().unwrap().free(base).unwrap();
    }
    assert!(driver.current_context().unwrap() == Some(own));
    runtime.finish().unwrap();
}

/// Runs `body` on several new threads at once, and checks that it leaves them no context.
fn on_fresh_threads<T: Send>(body: impl Fn(usize) -> T + Sync) -> Vec<T> {
    const THREADS: usize = 4;
    let (together, body) = (&Barrier::new(THREADS), &body);
    std::thread::scope(|scope| {
        let run = |index| {
            scope.spawn(move || {
                together.wait();
                let result = body(index);
                assert!(Driver::get().unwrap().current_context().unwrap().is_none());
                result
            })
        };
        let threads: Vec<_> = (0..THREADS).map(run).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

pub fn threads() {
    let runtime = join(LEN);
    let segments = on_fresh_threads(|_| runtime.create_device_segment(device(), 4 * LEN).unwrap());
    for segment in &segments {
        let (at, base) = publish(runtime, segment).of(runtime, next(runtime));
        on_fresh_threads(|index| {
            (0..3).for_each(|round| {
                round_trip(runtime, (at, base + index * LEN), index as u64 + round)
            });
        });
    }
    runtime.finish().unwrap();
}

#[track_caller]
fn refused<T>(result: gasline::Result<T>, words: &str) {
    let cause = result.err().expect("a refusal").to_string();
    assert!(cause.contains(words), "{cause}");
}

pub fn refusals() {
    let runtime = Runtime::init(&Default::default()).unwrap();
    refused(Device::open(DeviceClass::LevelZero, 0), "Level Zero devices are not supported");
    refused(Device::open(DeviceClass::LevelZero, 0), "Level Zero devices are not supported");
    assert!(!is_driver_loaded());
    refused(Device::open(DeviceClass::Cuda, 99), "no CUDA device 99");
    refused(Device::open(DeviceClass::Cuda, -1), "no CUDA device -1");

    let segment = runtime.create_device_segment(device(), LEN).unwrap();
    refused(runtime.bind_segment(0, &segment), "only host memory");
    runtime.attach(LEN).unwrap();
    let (host, gpu) = (Memory::attached(runtime), publish(runtime, &segment));
    let (at, base) = gpu.of(runtime, next(runtime));
    let domain = runtime.atomic_domain(AtomicType::U64, &[AtomicOp::Add]).unwrap();
    let add = Atomic { ty: AtomicType::U64, op: AtomicOp::Add, operand: 1, comparand: 0 };
    // SAFETY: each call is refused before it touches memory.
    unsafe {
        refused(runtime.adopt_device_segment(device(), host.at(0), 8), "not device memory");
        refused(runtime.adopt_device_segment(device(), gpu.at(8), 1 << 30), "allocation ends");
        refused(runtime.put_blocking(at, base + LEN - 1, host.at(0), 2), "outside the segment");
        refused(runtime.get_blocking(host.at(0), at, base - 1, 2), "outside the segment");
        let overrun =
            complete(runtime, |done| runtime.get_into_any(gpu.at(LEN - 1), at, base, 2, done));
        refused(overrun, &format!("outside the segment of rank {}", runtime.rank()));
        let nowhere = std::ptr::null_mut();
        let atomic =
            complete(runtime, |done| runtime.atomic(domain, (at, base), add, nowhere, done));
        refused(atomic, "takes only puts and gets");
    }
    barrier(runtime);
    gpu.check(0, &vec![0; LEN], "a segment after refusals");
    runtime.finish().unwrap();
}

/// Rank 0 fills its device, and the job carries on, with the segments that it has and with new ones.
pub fn exhaustion() {
    let runtime = join(LEN);
    let gpu = Memory::on_device(runtime, LEN);
    let (free, total) = on_stream(|cuda, _| cuda.memory().unwrap());
    refused(runtime.create_device_segment(device(), total + 1), "out of memory");
    refused(runtime.create_device_segment(device(), usize::MAX), "out of memory");
    barrier(runtime);
    let mut hoard = Vec::new();
    if runtime.rank() == 0 {
        for size in [free / 4, free / 64, 2 << 20] {
            hoard.extend(std::iter::from_fn(|| runtime.create_device_segment(device(), size).ok()));
        }
        refused(runtime.create_device_segment(device(), 2 << 20), "out of memory");
    }
    barrier(runtime);
    // Each of these would like a stream of its own, for which there is no room.
    let (sent, mut events) = (random(0, LEN), vec![Event::new(); 8]);
    let (at, address) = gpu.of(runtime, next(runtime));
    for done in &mut events {
        // SAFETY: the segment has this size, and `sent` outlives the events.
        unsafe { runtime.put(at, address, sent.as_ptr(), LEN, Completion::new(done)) }.unwrap();
    }
    events.iter().for_each(|done| runtime.wait(done).unwrap());
    round_trip(runtime, (at, address), 1);
    barrier(runtime);
    // SAFETY: no rank has heard of them.
    hoard.into_iter().for_each(|segment| unsafe { runtime.destroy_segment(segment) });
    barrier(runtime);

    // These would not all fit if destroying one that a neighbour has mapped did not free it.
    for seed in 0..5 {
        let segment =
            runtime.create_device_segment(device(), free / 2 / runtime.size() as usize).unwrap();
        round_trip(runtime, publish(runtime, &segment).of(runtime, next(runtime)), seed);
        barrier(runtime);
        // SAFETY: every transfer is complete.
        unsafe { runtime.destroy_segment(segment) };
        barrier(runtime);
    }
    runtime.finish().unwrap();
}
