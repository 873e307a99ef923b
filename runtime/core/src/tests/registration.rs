//! Keys come and go while operations use them. The [adapter](super::adapter) checks every use.

use super::*;
use crate::raw::{AtomicOp, Completion, Event, Signal};

const KIB: usize = 1 << 10;

fn limited(job: Job, most: usize) -> Job {
    Job { rdma: true, pinning: Pinning { most: Some(most), ..Pinning::default() }, ..job }
}

/// Has the owner take back the keys to a range, as it would before freeing it.
fn unpin(node: Node, offset: usize, len: usize) -> bool {
    let range = node.address(node.rank, offset)..node.address(node.rank, offset + len);
    node.runtime.transport.net.unpin(&range, &range, drop, drop)
}

#[test]
fn transfers_are_whole_and_come_before_their_signals_while_keys_are_recalled() {
    const ROUNDS: u64 = 12;
    const SLOT: usize = 1024 * KIB;
    for seed in 0..24 {
        let job = Job { pshm_size: 1, ..Job::random(seed) };
        limited(job, [256 * KIB, 4096 * KIB][seed as usize % 2]).run(|node| {
            let runtime = node.runtime;
            let next = (node.rank + 1) % node.job.ranks;
            // Every rank draws the same places.
            let mut random = fastrand::Rng::with_seed(node.job.seed);
            for round in 1..=ROUNDS {
                let len = random.usize(1..400 * KIB);
                let offset = SLOT * random.usize(1..4) + random.usize(..SLOT - len);
                let data = pattern(round as u32, len);
                let mut back = vec![0; len];
                let own = node.address(node.rank, offset + 4 * SLOT) as *mut u8;
                let source = if random.bool() { own.cast_const() } else { data.as_ptr() };
                let far = node.address(next, offset);
                let signal = Signal { address: node.address(next, 0), op: AtomicOp::Add, value: 1 };
                let mut done = Event::new();
                // SAFETY: the buffers outlast the waits, and each range has one writer in a round.
                unsafe {
                    own.copy_from(data.as_ptr(), len);
                    let then = Completion::new(&mut done);
                    runtime.put_signal(next.into(), far, (source, len), signal, then).unwrap();
                    node.compute(random.u64(..MS / 4));
                    unpin(node, SLOT, 8 * SLOT);
                    node.wait_for(AtomicU64::from_ptr(node.address(node.rank, 0) as _), round);
                    let arrived = node.address(node.rank, offset) as *const u8;
                    assert!(std::slice::from_raw_parts(arrived, len) == data);
                    runtime.wait(&done).unwrap();
                    runtime.get_blocking(back.as_mut_ptr(), next.into(), far, len).unwrap();
                }
                assert!(back == data);
                node.barrier();
            }
            runtime.wait_until(|| unpin(node, 0, SEGMENT)).unwrap();
            let count = |name| node.counted(name).unwrap();
            assert!(count("most_registered_bytes") as usize <= node.job.pinning.most.unwrap());
            node.barrier();
        });
    }
}

#[test]
fn a_working_set_past_the_limit_does_not_thrash_and_a_stalled_holder_delays_nobody() {
    const PARTS: usize = 64;
    // Sixteen parts fit. With no progress thread, a rank that computes answers nothing.
    limited(Job::new(3, Progress::Off), 1024 * KIB).run(|node| {
        let put = |part: usize| {
            let far = node.address(0, part * 64 * KIB);
            // SAFETY: the source is static, and nobody reads the segment.
            unsafe { node.runtime.put_blocking(0.into(), far, [7; 8].as_ptr(), 8) }.unwrap();
        };
        (PARTS..PARTS + 8).filter(|_| node.rank == 2).for_each(put);
        node.barrier();
        match node.rank {
            1 => {
                let started = node.now();
                (0..10 * PARTS).for_each(|step| put(step % PARTS));
                assert!(node.now() - started < 50 * MS);
                assert_eq!(node.counted("diverted_ops"), Some(10 * (PARTS as u64 - 8)));
            }
            2 => node.compute(100 * MS),
            _ => {}
        }
        node.barrier();
        assert_eq!(node.counted("registrations"), Some(if node.rank == 0 { 16 } else { 0 }));
    });
}
