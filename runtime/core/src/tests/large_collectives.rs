//! The algorithms for large buffers and large teams, on teams of every shape.

use std::ffi::c_void;

use super::*;
use crate::collective::Varying;
use crate::raw::{Event, Reduction};

/// A range of ranks, and the place of the element in its buffer.
type Element = [u32; 3];

/// Joins ranges that follow each other. It does not commute, so it shows any change of order.
unsafe extern "C" fn join(left: *const c_void, right: *mut c_void, count: usize, _: *const c_void) {
    for index in 0..count {
        // SAFETY: there are that many elements on each side.
        let ([start, end, place], right) = unsafe {
            (left.cast::<Element>().add(index).read(), &mut *right.cast::<Element>().add(index))
        };
        right[0] = if [end, place] == [right[0], right[2]] { start } else { u32::MAX };
    }
}

pub fn joining() -> Reduction {
    // SAFETY: the operator touches only its operands.
    unsafe { Reduction::user(size_of::<Element>(), join, std::ptr::null()) }.unwrap()
}

#[test]
fn slices_keep_rank_order_on_teams_of_several_levels() {
    let shapes = [(2, 1), (5, 2), (9, 1), (10, 10), (11, 3), (19, 2), (20, 9)];
    for (seed, (ranks, pshm_size)) in (0..).zip(shapes) {
        let job = Job {
            seed,
            pshm_size,
            rdma: seed % 2 == 0,
            ..Job::new(ranks, MODES[seed as usize % 3])
        };
        job.run(move |node| {
            let runtime = node.runtime;
            let me = node.rank;
            let mut done = Event::new();
            for (count, is_in_place) in [(700, true), (700, false), (200_000, seed % 2 == 1)] {
                let elements = |start, end| Vec::from_iter((0..count).map(|at| [start, end, at]));
                let mine = elements(me, me + 1);
                let mut result = elements(me, me + 1);
                let to = result.as_mut_ptr().cast::<u8>();
                let buffers =
                    (to, if is_in_place { to.cast_const() } else { mine.as_ptr().cast() });
                // SAFETY: the buffers have that many elements, and outlast the wait.
                unsafe {
                    runtime.allreduce(runtime.world(), buffers, mine.len(), joining(), &mut done)
                }
                .unwrap();
                runtime.wait(&done).unwrap();
                assert!(result == elements(0, ranks));
            }
            for (root, len) in [(ranks / 2, 70_001), (ranks - 1, 2_200_000)] {
                let mut bytes = pattern(me, len);
                let both = (bytes.as_mut_ptr(), bytes.as_ptr());
                // SAFETY: the buffer outlasts the wait.
                unsafe { runtime.broadcast(runtime.world(), root, both, len, &mut done) }.unwrap();
                runtime.wait(&done).unwrap();
                assert!(bytes == pattern(root, len));
            }
            // Private buffers reach neighbours through the staging area, and not in messages.
            assert!(node.counted_on("pshm", "bytes").unwrap() < 250_000);
        });
    }
}

#[test]
fn large_blocks_pass_through_the_members_between_them_and_any_root() {
    for (seed, (ranks, pshm_size, block)) in
        (0..).zip([(9, 1, 700_001), (18, 1, 1 << 18), (11, 11, 2_500_000)])
    {
        Job { seed, pshm_size, ..Job::new(ranks, MODES[seed as usize]) }.run(move |node| {
            let runtime = node.runtime;
            let world = node.runtime.world();
            let mine = pattern(node.rank, block);
            for root in [0, ranks / 2 + 1] {
                let mut all = vec![0; if node.rank == root { block * ranks as usize } else { 0 }];
                let mut back = vec![0; block];
                let mut done = Event::new();
                // SAFETY: the buffers have these blocks, and outlast the waits.
                unsafe {
                    runtime
                        .gather(world, root, (all.as_mut_ptr(), mine.as_ptr()), block, &mut done)
                        .unwrap();
                    runtime.wait(&done).unwrap();
                    runtime
                        .scatter(world, root, (back.as_mut_ptr(), all.as_ptr()), block, &mut done)
                        .unwrap();
                    runtime.wait(&done).unwrap();
                }
                assert!(all.chunks(block).zip(0..).all(|(got, rank)| got == pattern(rank, block)));
                assert!(back == mine);
            }
        });
    }
}

#[test]
fn the_varying_forms_send_few_more_messages_than_the_plain_ones() {
    const RANKS: Rank = 20;
    let sent = [(); 4].map(|()| counter());
    Job::new(RANKS, Progress::Off).run(move |node| {
        let runtime = node.runtime;
        let me = node.rank;
        let root = 7;
        let varying = Varying {
            collectives: runtime.collectives,
            team: runtime.world(),
            waiter: runtime.progress,
        };
        let parcel = |from: Rank, to: Rank| vec![[from, to]; 10 * ((from + to) % 3) as usize];
        let outgoing = Vec::from_iter((0..RANKS).map(|to| parcel(me, to)));
        let outgoing = Vec::from_iter(outgoing.iter().map(Vec::as_slice));
        let to = |rank| Vec::from_iter((0..RANKS).map(|from| parcel(from, rank)));
        type Parcels = Vec<Vec<[Rank; 2]>>;
        let landed = |call: &dyn Fn(&mut Parcels) -> crate::Result<()>| {
            let mut all = Vec::new();
            call(&mut all).map(|()| all).unwrap()
        };
        let calls: [&dyn Fn() -> bool; 4] = [
            &|| {
                let all = landed(&|all| varying.gather(root, &parcel(me, root), all));
                all == if me == root { to(root) } else { Vec::new() }
            },
            &|| varying.scatter(root, &outgoing).unwrap() == parcel(root, me),
            &|| landed(&|all| varying.allgather(&parcel(me, 0), all)) == to(0),
            &|| landed(&|all| varying.all_to_all(&outgoing, all)) == to(me),
        ];
        for (call, sent) in calls.into_iter().zip(sent) {
            let before = node.counted("messages").unwrap();
            assert!(call());
            sent.fetch_add(node.counted("messages").unwrap() - before, SeqCst);
        }
    });
    let plain = [RANKS, RANKS, 2 * RANKS, 5 * RANKS].map(u64::from);
    let sent = sent.map(|it| it.load(SeqCst));
    assert!(sent.iter().zip(plain).all(|(sent, plain)| *sent <= 2 * plain), "{sent:?}");
}

/// No member takes part until the root has finished several broadcasts, so the root cannot be waiting
/// for them. It overwrites its buffer after each, and in all sends much more than it may lend.
#[test]
fn a_root_runs_ahead_of_neighbours_by_lending_them_copies() {
    const LEN: usize = 100_001;
    for seed in 0..3 {
        let finished = counter();
        Job { seed, pshm_size: 3, ..Job::new(3, MODES[seed as usize]) }.run(move |node| {
            let runtime = node.runtime;
            let mut bytes = vec![0; LEN];
            if node.rank > 0 {
                runtime.wait_until(|| finished.load(SeqCst) >= 5).unwrap();
                assert!(finished.load(SeqCst) <= 11, "nothing bounds what is lent");
            }
            for round in 0..40 {
                bytes.fill(if node.rank == 0 { round } else { 255 });
                let both = (bytes.as_mut_ptr(), bytes.as_ptr());
                let mut done = Event::new();
                // SAFETY: the buffer outlasts the wait.
                unsafe { runtime.broadcast(runtime.world(), 0, both, LEN, &mut done) }.unwrap();
                runtime.wait(&done).unwrap();
                assert!(bytes == vec![round; LEN]);
                finished.fetch_add(u64::from(node.rank == 0), SeqCst);
            }
            assert!(node.counted_on("pshm", "bytes").unwrap() < LEN as u64);
        });
    }
}

#[test]
fn a_reduction_in_pieces_keeps_rank_order_for_any_root() {
    for (seed, ranks) in (0..).zip([2, 4, 10]) {
        Job { seed, pshm_size: ranks, ..Job::new(ranks, MODES[seed as usize]) }.run(move |node| {
            let runtime = node.runtime;
            for (root, count) in [(0, 1000), (ranks - 1, 12_000), (1, 120_000)] {
                let elements = |start, end| Vec::from_iter((0..count).map(|at| [start, end, at]));
                let mut values = elements(node.rank, node.rank + 1);
                let both = (values.as_mut_ptr().cast(), values.as_ptr().cast());
                let world = runtime.world();
                let mut done = Event::new();
                // SAFETY: the buffer has that many elements, and outlasts the wait.
                unsafe { runtime.reduce(world, root, both, values.len(), joining(), &mut done) }
                    .unwrap();
                runtime.wait(&done).unwrap();
                assert!(node.rank != root || values == elements(0, ranks));
            }
        });
    }
}
