//! Collectives and teams.

use std::ffi::c_void;
use std::sync::atomic::Ordering::SeqCst;

use gasline::Rank;
use gasline::raw::{AtomicOp, AtomicType, Event, Piece, Reduction, Team};

use crate::support::{Job, SEGMENT, assert_same, pattern};

/// An element of three bytes: a map `x -> a x + b`, and a sum. Composing maps does not commute.
fn compose(left: &[u8], right: &mut [u8]) {
    for (left, right) in left.chunks(3).zip(right.chunks_mut(3)) {
        let a = left[0] | 1;
        right[1] = a.wrapping_mul(right[1]).wrapping_add(left[1]);
        right[0] = a.wrapping_mul(right[0] | 1);
        right[2] = left[2].wrapping_add(right[2]);
    }
}

unsafe extern "C" fn user_compose(
    left: *const c_void,
    right: *mut c_void,
    count: usize,
    _: *const c_void,
) {
    // SAFETY: the runtime gives `count` elements on each side, apart.
    unsafe {
        compose(
            std::slice::from_raw_parts(left.cast(), 3 * count),
            std::slice::from_raw_parts_mut(right.cast(), 3 * count),
        );
    }
}

fn composed(ranks: std::ops::Range<Rank>, len: usize) -> Vec<u8> {
    let inputs = ranks.map(|rank| pattern(rank, len));
    let step = |left: Vec<u8>, mut right: Vec<u8>| {
        compose(&left, &mut right);
        right
    };
    inputs.reduce(step).unwrap()
}

#[derive(Clone, Copy, PartialEq)]
enum Buffers {
    Heap,
    Segment,
    InPlace,
}

/// Runs one collective on `input`, and returns the first `len` bytes of its output.
fn run(
    job: &Job,
    buffers: Buffers,
    (input, len): (&[u8], usize),
    start: impl FnOnce((*mut u8, *const u8), &mut Event) -> gasline::Result<()>,
) -> Vec<u8> {
    let (mut output, mut done) = (vec![0xEE; len], Event::new());
    let pair = match buffers {
        Buffers::Heap => (output.as_mut_ptr(), input.as_ptr()),
        Buffers::Segment => {
            job.write(0, input);
            job.write(SEGMENT / 2, &output);
            (job.address(job.rank, SEGMENT / 2) as _, job.address(job.rank, 0) as _)
        }
        Buffers::InPlace => {
            output.copy_from_slice(input);
            let both = output.as_mut_ptr();
            (both, both.cast_const())
        }
    };
    start(pair, &mut done).unwrap();
    job.runtime.wait(&done).unwrap();
    if buffers == Buffers::Segment { job.read(SEGMENT / 2, len) } else { output }
}

fn reductions(job: &Job, team: &Team, buffers: Buffers, count: usize, root: Rank) {
    let (runtime, rank, len) = (job.runtime, team.rank(), 3 * count);
    let (input, total) = (pattern(rank, len), composed(0..team.size(), len));
    let mine = (&input[..], len);
    // SAFETY: the operator only computes, and `run` keeps buffers of these sizes until the end.
    unsafe {
        let by = Reduction::user(3, user_compose, std::ptr::null()).unwrap();
        let out =
            run(job, buffers, mine, |pair, done| runtime.broadcast(team, root, pair, len, done));
        assert_same(&out, &pattern(root, len));
        let out =
            run(job, buffers, mine, |pair, done| runtime.allreduce(team, pair, count, by, done));
        assert_same(&out, &total);
        let out =
            run(job, buffers, mine, |pair, done| runtime.reduce(team, root, pair, count, by, done));
        if rank == root {
            assert_same(&out, &total);
        }
        let out = run(job, buffers, mine, |pair, done| runtime.scan(team, pair, count, by, done));
        assert_same(&out, &composed(0..rank + 1, len));
    }
}

fn movements(job: &Job, team: &Team, buffers: Buffers, block: usize, root: Rank) {
    let (runtime, rank, size) = (job.runtime, team.rank(), team.size());
    let (own, all) =
        (pattern(rank, block), (0..size).flat_map(|rank| pattern(rank, block)).collect::<Vec<_>>());
    // Member `from` has this much for member `to`.
    let share = |from: Rank, to: Rank| {
        pattern(from * size + to, block * ((from + 2 * to) % 3) as usize / 2)
    };
    let outgoing: Vec<_> = (0..size).map(|to| share(rank, to)).collect();
    let incoming: Vec<_> = (0..size).map(|from| share(from, rank)).collect();
    let pieces = |base: usize, shares: &[Vec<u8>]| -> Vec<Piece> {
        let piece = |at: &mut usize, share: &Vec<u8>| {
            Some(Piece { address: std::mem::replace(at, *at + share.len()), len: share.len() })
        };
        shares.iter().scan(base, piece).collect()
    };
    // SAFETY: `run` keeps buffers of these sizes until the end.
    unsafe {
        let out = run(job, buffers, (&own, all.len()), |pair, done| {
            runtime.allgather(team, pair, block, done)
        });
        assert_same(&out, &all);
        let out = run(job, buffers, (&own, all.len()), |pair, done| {
            runtime.gather(team, root, pair, block, done)
        });
        if rank == root {
            assert_same(&out, &all);
        }
        let dealt = if rank == root { &all[..] } else { &[] };
        let out = run(job, buffers, (dealt, block), |pair, done| {
            runtime.scatter(team, root, pair, block, done)
        });
        assert_same(&out, &own);
        let out =
            run(job, buffers, (&outgoing.concat(), incoming.concat().len()), |(to, from), done| {
                runtime.all_to_all(
                    team,
                    (&pieces(to as usize, &incoming), &pieces(from as usize, &outgoing)),
                    done,
                )
            });
        assert_same(&out, &incoming.concat());
    }
}

/// Sums, minima and so on of 19 elements of `T`, against the same done here.
fn built_in<T: Copy + PartialEq + std::fmt::Debug>(
    job: &Job,
    ty: AtomicType,
    from: fn(i8) -> T,
    ops: &[(AtomicOp, Operator<T>)],
) {
    let input = |rank: Rank| -> Vec<T> {
        (0..19).map(|index| from([1, -1, 2, 1, -2][(rank as usize * 3 + index) % 5])).collect()
    };
    for &(op, apply) in ops {
        let (mut values, mut done) = (input(job.rank), Event::new());
        let (both, by) = (values.as_mut_ptr().cast::<u8>(), Reduction::built_in(ty, op).unwrap());
        // SAFETY: the buffer outlasts the wait.
        unsafe { job.runtime.allreduce(job.runtime.world(), (both, both), 19, by, &mut done) }
            .unwrap();
        job.runtime.wait(&done).unwrap();
        let combine =
            |a: Vec<T>, b: Vec<T>| a.into_iter().zip(b).map(|(a, b)| apply(a, b)).collect();
        assert_eq!(Some(values), (0..job.size).map(input).reduce(combine), "{op:?} on {ty:?}");
    }
}

type Operator<T> = fn(T, T) -> T;

pub fn every_kind(job: &Job) {
    use AtomicOp::*;
    let world = job.runtime.world();
    let mut roots = (0..job.size).rev().cycle();
    for buffers in [Buffers::Heap, Buffers::Segment, Buffers::InPlace] {
        for count in [0, 1, 2, 1000, 3001, 30_000, 400_000] {
            reductions(job, world, buffers, count, roots.next().unwrap());
        }
        for block in [0, 5, 3000, 70_001].into_iter().filter(|_| buffers != Buffers::InPlace) {
            movements(job, world, buffers, block, roots.next().unwrap());
        }
    }
    macro_rules! integers {
        ($($ty:ident $int:ty),*) => {$(
            built_in::<$int>(job, AtomicType::$ty, |value| value as $int, &[
                (Add, <$int>::wrapping_add), (Mul, <$int>::wrapping_mul), (Min, Ord::min),
                (Max, Ord::max), (And, |a, b| a & b), (Or, |a, b| a | b), (Xor, |a, b| a ^ b),
            ]);
        )*};
    }
    integers!(I32 i32, U32 u32, I64 i64, U64 u64);
    built_in::<f32>(
        job,
        AtomicType::F32,
        f32::from,
        &[(Add, |a, b| a + b), (Mul, |a, b| a * b), (Min, f32::min), (Max, f32::max)],
    );
    built_in::<f64>(
        job,
        AtomicType::F64,
        f64::from,
        &[(Add, |a, b| a + b), (Mul, |a, b| a * b), (Min, f64::min), (Max, f64::max)],
    );

    // Nobody leaves a barrier before the last has entered it.
    job.word(0).store(0, SeqCst);
    job.barrier();
    if job.rank == job.size - 1 {
        std::thread::sleep(std::time::Duration::from_millis(20));
        job.word(0).store(1, SeqCst);
    }
    job.barrier();
    assert_eq!(job.get(job.size - 1, 0, 8), 1u64.to_ne_bytes());
}

/// Enough at once to fill the rings.
pub fn many_in_flight(job: &Job) {
    const LEN: usize = 3000;
    let (runtime, world, mut done) = (job.runtime, job.runtime.world(), Event::new());
    let root = |turn: u32| turn / 100 % job.size;
    let start = |turn| if job.rank == root(turn) { pattern(turn, LEN) } else { vec![0; LEN] };
    let mut buffers: Vec<Vec<u8>> = (0..300).map(start).collect();
    for (turn, buffer) in (0..).zip(&mut buffers) {
        let both = buffer.as_mut_ptr();
        // SAFETY: the buffers outlast the wait.
        unsafe { runtime.broadcast(world, root(turn), (both, both), LEN, &mut done) }.unwrap();
        if turn % 7 == 0 {
            runtime.barrier(world, &mut done).unwrap();
        }
    }
    runtime.wait(&done).unwrap();
    (0u32..).zip(&buffers).for_each(|(turn, buffer)| assert_same(buffer, &pattern(turn, LEN)));
}

pub fn teams(job: &Job) {
    let (runtime, world, rank) = (job.runtime, job.runtime.world(), job.rank);
    let half =
        runtime.split_team(world, Some((rank % 2).into()), -i64::from(rank)).unwrap().unwrap();
    let members: Vec<Rank> = (0..job.size).rev().filter(|other| other % 2 == rank % 2).collect();
    assert_eq!(runtime.allgather_values(&half, &[rank]).unwrap(), members);
    assert_eq!((half.job_rank(half.rank()), half.rank_of(rank)), (Some(rank), Some(half.rank())));
    assert_eq!((half.job_rank(half.size()), half.rank_of(rank + 1)), (None, None));
    reductions(job, &half, Buffers::Heap, 5000, half.size() - 1);
    movements(job, &half, Buffers::Segment, 9000, 0);

    let but_first = runtime.split_team(world, (rank > 0).then_some(0), 0).unwrap();
    assert_eq!(but_first.map(|team| team.size()), (rank > 0).then(|| job.size - 1));

    // Two teams of the same ranks, started in opposite orders, and then driven by two threads.
    let all: Vec<Rank> = (0..job.size).collect();
    let mut twins = [0, 1].map(|seed| (seed, runtime.create_team(world, &all).unwrap().unwrap()));
    twins.rotate_left(rank as usize % 2);
    let mut done = Event::new();
    twins.iter().for_each(|(_, team)| runtime.barrier(team, &mut done).unwrap());
    runtime.wait(&done).unwrap();
    std::thread::scope(|scope| {
        for (seed, team) in &twins {
            scope.spawn(move || {
                for turn in 0..30 {
                    let all = runtime.allgather_values(team, &[seed * 1000 + turn + rank]).unwrap();
                    assert!(
                        all.into_iter().eq((0..job.size).map(|rank| seed * 1000 + turn + rank))
                    );
                }
            });
        }
    });
}
