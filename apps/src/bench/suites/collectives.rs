//! Collectives over all ranks, on buffers outside the segment.

use gasline::raw::{AtomicOp, AtomicType, Event, Piece, Reduction};

use super::{Bench, Case, Measure, Meter, Result, Row, Suite, expect};

const USUAL: [usize; 4] = [8, 512, 16 << 10, 1 << 20];

/// All-to-all needs a buffer of this size for each rank, twice over.
const MAX_BLOCK: usize = 64 << 10;

pub const SUITE: Suite = Suite {
    name: "collectives",
    title: "Collectives",
    about: "Over all ranks, each straight after the last. The root of the broadcast goes round the \
            ranks, so that one cannot overlap the next. The size of an all-to-all is what each \
            rank gives each other.",
    cases: |choice| {
        let mut cases = vec![Case::new("barrier", 0, barrier).headline(true)];
        let sizes = choice.sizes(&USUAL, size_of::<u64>());
        for (name, run, most) in [
            ("allreduce", allreduce as Measure, usize::MAX),
            ("broadcast", broadcast, usize::MAX),
            ("all_to_all", all_to_all, MAX_BLOCK),
        ] {
            let sizes = sizes.iter().filter(|bytes| **bytes <= most);
            cases.extend(sizes.map(|bytes| Case::new(name, *bytes, run)));
        }
        cases[1].headline = true;
        cases.into_iter().map(Case::collective).collect()
    },
};

/// The word that `rank` gives at `index`. The last of a block also has the turn added.
fn word(rank: u64, index: usize) -> u64 {
    (rank + 1).wrapping_mul((index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

fn words(rank: u64, count: usize) -> Vec<u64> {
    (0..count).map(|index| word(rank, index)).collect()
}

fn place(bench: &Bench) -> (u64, u64) {
    (bench.runtime.rank().into(), bench.runtime.size().into())
}

fn barrier(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let runtime = bench.runtime;
    meter.latency(&mut |count| {
        Ok((0..count).try_for_each(|_| runtime.barrier_blocking(runtime.world()))?)
    })
}

/// Times `operation`, which is given a new turn each time.
fn in_turns(meter: &Meter<'_>, mut operation: impl FnMut(u64) -> Result<()>) -> Result<Vec<Row>> {
    let mut turns = 0..;
    meter.latency(&mut |count| turns.by_ref().take(count as usize).try_for_each(&mut operation))
}

fn allreduce(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let (runtime, (me, ranks), last) = (bench.runtime, place(bench), meter.bytes() / 8 - 1);
    let (mut mine, mut sums) = (words(me, last + 1), vec![0u64; last + 1]);
    let add = Reduction::built_in(AtomicType::U64, AtomicOp::Add)?;
    let sum = |index| word(ranks * (ranks + 1) / 2 - 1, index);
    let rows = in_turns(meter, |turn| {
        mine[last] = word(me, last).wrapping_add(turn);
        let (buffers, mut done) = ((sums.as_mut_ptr().cast(), mine.as_ptr().cast()), Event::new());
        // SAFETY: both buffers have this many words and outlast the wait.
        unsafe { runtime.allreduce(runtime.world(), buffers, last + 1, add, &mut done) }?;
        runtime.wait(&done)?;
        expect(sums[last] == sum(last).wrapping_add(turn * ranks), "a sum is wrong")
    })?;
    expect((0..last).all(|index| sums[index] == sum(index)), "a sum is wrong")?;
    Ok(rows)
}

fn broadcast(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    const WRONG: &str = "a broadcast did not bring what the root has";
    let (runtime, (me, ranks), last) = (bench.runtime, place(bench), meter.bytes() / 8 - 1);
    let (mut mine, mut got, mut root) = (words(me, last + 1), vec![0u64; last + 1], 0);
    let rows = in_turns(meter, |turn| {
        root = if root + 1 == ranks { 0 } else { root + 1 };
        mine[last] = word(me, last).wrapping_add(turn);
        let (buffers, mut done) = ((got.as_mut_ptr().cast(), mine.as_ptr().cast()), Event::new());
        // SAFETY: both buffers have this size and outlast the wait.
        unsafe {
            runtime.broadcast(runtime.world(), root as u32, buffers, meter.bytes(), &mut done)
        }?;
        runtime.wait(&done)?;
        expect(got[last] == word(root, last).wrapping_add(turn), WRONG)
    })?;
    expect(got[..last] == words(root, last), WRONG)?;
    Ok(rows)
}

fn all_to_all(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    const WRONG: &str = "an all-to-all did not bring what a rank gave";
    let (runtime, (me, ranks), block) = (bench.runtime, place(bench), meter.bytes() / 8);
    let (total, own) = (block * ranks as usize, block * me as usize);
    let (mut mine, mut got) = (words(me, total), vec![0u64; total]);
    let pieces = |base: *mut u64| -> Vec<_> {
        let piece = |at| Piece { address: base as usize + 8 * at, len: meter.bytes() };
        (0..total).step_by(block).map(piece).collect()
    };
    let (destinations, sources) = (pieces(got.as_mut_ptr()), pieces(mine.as_mut_ptr()));
    let rows = in_turns(meter, |turn| {
        for at in (block - 1..total).step_by(block) {
            mine[at] = word(me, at).wrapping_add(turn);
        }
        let mut done = Event::new();
        // SAFETY: the pieces divide two buffers that outlast the wait.
        unsafe { runtime.all_to_all(runtime.world(), (&destinations, &sources), &mut done) }?;
        runtime.wait(&done)?;
        let sent = |rank| word(rank, own + block - 1).wrapping_add(turn);
        expect(got.chunks(block).zip(0..).all(|(got, rank)| got[block - 1] == sent(rank)), WRONG)
    })?;
    let is_whole =
        |(got, rank): (&[u64], _)| (0..block - 1).all(|at| got[at] == word(rank, own + at));
    expect(got.chunks(block).zip(0..).all(is_whole), WRONG)?;
    Ok(rows)
}
