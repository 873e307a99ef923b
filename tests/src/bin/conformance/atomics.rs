//! Remote atomics.

use std::sync::atomic::Ordering::SeqCst;

use gasline::Rank;
use gasline::raw::{Atomic, AtomicDomain, AtomicOp, AtomicType, Completion, Event};

use crate::support::Job;

/// Waits for an atomic, and returns the old value if asked to fetch it.
pub fn apply(
    job: &Job,
    domain: AtomicDomain,
    (rank, offset): (Rank, usize),
    atomic: Atomic,
    fetch: bool,
) -> u64 {
    let (mut old, mut done) = (0u64, Event::new());
    let fetched = if fetch { (&raw mut old).cast() } else { std::ptr::null_mut() };
    let at = (rank.into(), job.address(rank, offset));
    // SAFETY: the result outlasts the wait, and the cases use one domain at a time.
    unsafe { job.runtime.atomic(domain, at, atomic, fetched, Completion::new(&mut done)) }.unwrap();
    job.runtime.wait(&done).unwrap();
    old
}

pub fn add(operand: u64) -> Atomic {
    Atomic { ty: AtomicType::U64, op: AtomicOp::Add, operand, comparand: 0 }
}

fn bits(ty: AtomicType, value: i64) -> u64 {
    match ty {
        AtomicType::I32 | AtomicType::U32 => (value as u32).into(),
        AtomicType::I64 | AtomicType::U64 => value as u64,
        AtomicType::F32 => (value as f32).to_bits().into(),
        AtomicType::F64 => (value as f64).to_bits(),
    }
}

/// Each operation on each type, in a domain of its own, so that the adapter does those it can.
pub fn every_operation(job: &Job) {
    use AtomicOp::*;
    use AtomicType::*;
    for (to, _) in job.pairings() {
        for ty in AtomicType::ALL {
            // The word holds 12, and the operand is -5, which is large if it has no sign.
            let (least, most) = if matches!(ty, U32 | U64) { (12, -5) } else { (-5, 12) };
            let all = [
                (Get, 0, 12),
                (Set, 0, -5),
                (CompareSwap, 12, -5),
                (CompareSwap, 11, 12),
                (Add, 0, 7),
                (Sub, 0, 17),
                (Mul, 0, -60),
                (Min, 0, least),
                (Max, 0, most),
                (And, 0, 12 & -5),
                (Or, 0, 12 | -5),
                (Xor, 0, 12 ^ -5),
            ];
            for (op, comparand, result) in all {
                let domain = job.runtime.atomic_domain(ty, &[op]);
                if matches!((ty, op), (F32 | F64, And | Or | Xor)) {
                    assert!(domain.is_err());
                    continue;
                }
                let atomic =
                    Atomic { ty, op, operand: bits(ty, -5), comparand: bits(ty, comparand) };
                let word =
                    |value| [&bits(ty, value).to_le_bytes()[..ty.size()], &[0x77; 8]].concat();
                for fetch in [true, op == Get] {
                    job.put(to, 8, &word(12));
                    let old = apply(job, *domain.as_ref().unwrap(), (to, 8), atomic, fetch);
                    assert_eq!(old, if fetch { bits(ty, 12) } else { 0 }, "{op:?} on {ty:?}");
                    assert_eq!(job.get(to, 8, ty.size() + 8), word(result), "{op:?} on {ty:?}");
                }
            }
        }
        job.barrier();
    }
}

/// Every rank, the owner too, takes tickets from one word: each is given out once.
pub fn race(job: &Job) {
    const TICKETS: u64 = 200;
    let runtime = job.runtime;
    for ops in [&[AtomicOp::Add][..], &AtomicOp::ALL] {
        let domain = runtime.atomic_domain(AtomicType::U64, ops).unwrap();
        job.word(0).store(0, SeqCst);
        job.barrier();
        let mine: Vec<u64> =
            (0..TICKETS).map(|_| apply(job, domain, (0, 0), add(1), true)).collect();
        let mut all = runtime.allgather_values(runtime.world(), &mine).unwrap();
        all.sort_unstable();
        assert!(all.into_iter().eq(0..TICKETS * u64::from(job.size)));
    }
}
