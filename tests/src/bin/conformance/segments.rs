//! When the parts of a segment are registered, and released. Rank 0 works on rank 1.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use gasline::raw::{
    Atomic, AtomicOp, AtomicType, Completion, Event, Local, Location, Message, Mode, Runtime,
    Signal,
};
use nix::libc;

use crate::support::{Job, assert_same, counter, kibibytes, pattern};

const MIB: usize = 1 << 20;
/// What the tests of `overflow` allow a rank.
const LIMIT: usize = 16 * MIB;

/// The bytes of a range that are in memory.
fn placed(base: usize, len: usize) -> usize {
    let page = nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE).unwrap().unwrap() as usize;
    let mut pages = vec![0u8; len.div_ceil(page)];
    // SAFETY: there is a byte for each page.
    assert_eq!(unsafe { libc::mincore((base - base % page) as _, len, pages.as_mut_ptr()) }, 0);
    pages.iter().filter(|page| *page & 1 == 1).count() * page
}

/// Attaches the segment that `case` needs.
pub fn attach(runtime: &'static Runtime, case: &str) {
    let mebibytes = match case {
        // SAFETY: the case names only memory that its owner has offered.
        "everything" => return unsafe { runtime.attach_everything() }.unwrap(),
        "in-advance" => std::env::var("GASLINE_TEST_SEGMENT").map_or(64, |it| it.parse().unwrap()),
        "crowded-atomics" => 1,
        _ => 512,
    };
    let check = |own: gasline::raw::SegmentView| assert_eq!(placed(own.base, own.len), 0);
    runtime.attach_and_prepare(mebibytes * MIB, check).unwrap();
}

pub fn untouched(job: &Job) {
    assert_eq!(job.counted("registered_bytes"), 0);
    assert!(placed(job.address(job.rank, 0), job.own_len()) < job.own_len() / 100);
}

pub fn in_advance(job: &Job) {
    let data = pattern(job.rank, 5000);
    job.put(job.next(), job.own_len() - 5000, &data);
    assert_same(&job.get(job.next(), job.own_len() - 5000, 5000), &data);
}

/// Four threads go ten times over 8 MiB of both segments, while the target makes no call.
pub fn passes(job: &Job) {
    const LEN: usize = 40_000;
    let flag = 8 * MIB - 8;
    let pass = |thread: usize, pass: usize| {
        // Some cross from one part to the next.
        for offset in (1..8).map(|step| step * MIB - 100_000 + thread * LEN) {
            let data = pattern((pass + offset) as u64, LEN);
            let near = job.address(0, offset) as *mut u8;
            let far = job.address(1, offset);
            job.write(offset, &data);
            // SAFETY: both ranges are this thread's own.
            unsafe {
                job.runtime.put_blocking(1.into(), far, near, LEN).unwrap();
                near.write_bytes(0, LEN);
                job.runtime.get_blocking(near, 1.into(), far, LEN).unwrap();
            }
            assert_same(&job.read(offset, LEN), &data);
        }
    };
    if job.rank == 0 {
        std::thread::scope(|scope| {
            for thread in 0..4 {
                scope.spawn(move || (0..10).for_each(|number| pass(thread, number)));
            }
        });
        job.put(1, flag, &1u64.to_ne_bytes());
        assert_eq!(job.counted("diverted_ops"), 0);
    }
    while job.rank == 1 && job.word(flag).load(SeqCst) == 0 {
        std::thread::sleep(Duration::from_millis(20));
    }
    job.barrier();
    assert_eq!(job.counted("deregistrations"), 0);
}

/// Every kind of transfer, over four times the limit. Then the working set moves, and is registered.
pub fn overflow(job: &Job) {
    const LEN: usize = 20_000;
    const STEPS: usize = 4 * LIMIT / (MIB / 2);
    let place = |step: usize| (step + 1) * (MIB / 2) - LEN / 2;
    let data = |pass: usize, step: usize| pattern((pass * STEPS + step) as u64, LEN);
    let longs = counter();
    // An earlier case may have used the signal's word.
    job.word(0).store(0, SeqCst);
    let handler = job.handler(move |_, args, payload| {
        assert_same(payload, &data(args[0] as usize, args[1] as usize));
        longs.fetch_add(1, SeqCst);
    });
    for pass in 0..3 {
        let mut done = Event::new();
        for step in (0..STEPS).filter(|_| job.rank == 0) {
            job.write(place(step), &data(pass, step));
            let near = job.address(0, place(step)) as *const u8;
            let far = job.address(1, place(step));
            let then = Completion::new(&mut done);
            // SAFETY: each range is used once in a pass, and its source lasts.
            let started = unsafe {
                let payload = Some(std::slice::from_raw_parts(near, LEN));
                let long = Message { handler, args: &[pass as u32, step as u32], payload };
                let signal = Signal { address: job.address(1, 0), op: AtomicOp::Add, value: 1 };
                match pass {
                    0 => job.runtime.put(1.into(), far, near, LEN, then),
                    1 => job.runtime.put_signal(1.into(), far, (near, LEN), signal, then),
                    _ => job.runtime.request_long(1, long, far, Local::Now, Mode::Wait),
                }
            };
            started.unwrap();
        }
        job.runtime.wait(&done).unwrap();
        match (job.rank, pass) {
            (1, 1) => job.wait_for(job.word(0), STEPS as u64),
            (1, 2) => job.wait_for(longs, STEPS as u64),
            _ => {}
        }
        if pass == 0 {
            job.barrier();
        }
        for step in (0..STEPS).filter(|_| job.rank == 1) {
            assert_same(&job.read(place(step), LEN), &data(pass, step));
        }
        job.barrier();
    }
    for step in (0..STEPS).filter(|_| job.rank == 0) {
        assert_same(&job.get(1, place(step), LEN), &data(2, step));
    }
    let started = Instant::now();
    let is_diverted = || {
        let diverted = job.counted("diverted_ops");
        job.get(1, 400 * MIB, LEN);
        job.counted("diverted_ops") > diverted
    };
    while job.rank == 0 && is_diverted() {
        assert!(started.elapsed().as_secs() < 60, "idle parts were never released");
        std::thread::sleep(Duration::from_millis(20));
    }
    job.barrier();
    assert!(job.counted("most_registered_bytes") <= LIMIT as u64);
    assert!(kibibytes("VmPin:") << 10 <= LIMIT as u64);
}

/// Every rank adds to words all over a created segment, which is far larger than the limit.
pub fn crowded_atomics(job: &Job) {
    const WORDS: usize = 64;
    let runtime = job.runtime;
    let segment = runtime.create_segment(WORDS * MIB).unwrap();
    let endpoint = runtime.create_endpoint().unwrap();
    runtime.bind_segment(endpoint, &segment).unwrap();
    runtime.publish(runtime.world(), &[endpoint]).unwrap();
    let domain = runtime.atomic_domain(AtomicType::U64, &[AtomicOp::Add]).unwrap();
    assert!(domain.is_native());
    let add = Atomic { ty: AtomicType::U64, op: AtomicOp::Add, operand: 1, comparand: 0 };
    let mut done = Event::new();
    for step in 0..2 * WORDS {
        for rank in 0..job.size {
            let at = Location { rank, endpoint };
            let word = (at, runtime.segment(at).unwrap().base + step % WORDS * MIB);
            let then = Completion::new(&mut done);
            // SAFETY: nothing is fetched, and only this domain uses the word.
            unsafe { runtime.atomic(domain, word, add, std::ptr::null_mut(), then) }.unwrap();
        }
    }
    runtime.wait(&done).unwrap();
    job.barrier();
    for word in 0..WORDS {
        // SAFETY: the word is in the segment, and all have finished with it.
        let sum = unsafe { segment.base().add(word * MIB).cast::<u64>().read_volatile() };
        assert_eq!(sum, 2 * u64::from(job.size));
    }
    assert!(job.counted("most_registered_bytes") <= 12 << 20);
    // SAFETY: as above.
    unsafe { runtime.destroy_segment(segment) };
}

/// The safe API: the default segment is a share of memory, and freed pages go back to the system.
pub fn freed_pages() {
    const LEN: usize = 32 * MIB;
    gasline::run(|world| {
        let runtime = world.raw_runtime();
        let own = runtime.attached_segments()[world.rank() as usize];
        assert!(own.len > gasline_boot::memory_bytes() as usize / 4);
        let next = (world.rank() + 1) % world.size();
        for round in 1..=2u8 {
            let memory = world.alloc::<u8>(LEN)?;
            let address = |rank, offset| memory.at(rank, offset).unwrap().to_raw().1;
            let start = address(world.rank(), 0);
            for offset in (0..LEN).step_by(MIB) {
                let mut found = [1; 1000];
                let far = address(next, offset);
                // SAFETY: the buffers outlast the calls, and the owner looks only after the barrier.
                unsafe {
                    runtime.get_blocking(found.as_mut_ptr(), next.into(), far, 1000)?;
                    runtime.put_blocking(next.into(), far, [round; 1000].as_ptr(), 1000)?;
                }
                assert_eq!(found, [0; 1000]);
            }
            world.barrier()?;
            for offset in (0..LEN).step_by(MIB) {
                // SAFETY: the byte is this rank's, and the put is complete.
                assert_eq!(unsafe { ((start + offset) as *const u8).read_volatile() }, round);
            }
            memory.free()?;
            // The first part also holds what the runtime itself has allocated.
            let started = Instant::now();
            while placed(start + LEN / 4, LEN - LEN / 4) > 0 {
                assert!(started.elapsed().as_secs() < 60, "the pages did not go back");
                std::thread::sleep(Duration::from_millis(20));
            }
            world.barrier()?;
        }
        if world.rank() == 0 {
            println!("conformed");
        }
        Ok(())
    });
}
