//! Allocations against vectors, and pointers against the raw layer.

use std::hint::black_box;

use gasline::raw::{Atomic, AtomicOp, AtomicType, Completion, Event};
use gasline::{Block, Counter, Distribution, scope};

use super::{Pair, WORD, compare};
use crate::bench::suites::{Bench, Meter, Result, Row, expect};

pub const PAIRS: &[Pair] = &[
    Pair::new("box", boxes).on_one_rank(),
    Pair::new("temporary", temporary),
    Pair::new("with_local", with_local),
    Pair::new("slice_get", slice_get).on_one_rank(),
    Pair::new("scoped_put", scoped_put).on_one_rank(),
    Pair::new("owned_get", owned_get).on_one_rank(),
    Pair::new("block_copy", block_copy).on_one_rank(),
    Pair::new("atomic", atomic).sizes(&[WORD]),
    Pair::new("counter", counter).sizes(&[WORD]),
];

fn boxes(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let data = vec![1u8; meter.bytes()];
    let filled = || {
        let cells = bench.world.alloc_box::<u8>(data.len())?;
        cells.slice().put(&data).map(|()| cells)
    };
    expect(filled()?.slice().to_vec()? == data, "a box lacks what was put")?;
    let vector = || {
        black_box(data.clone());
        Ok(())
    };
    compare(meter, vector, || Ok(filled().map(drop)?))
}

/// The barrier is the least that it takes for ranks to know of each other's data.
fn temporary(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let world = &bench.world;
    let len = meter.bytes() / WORD;
    let vector = || {
        let mut words = black_box(vec![0u64; len]);
        words.fill(1);
        black_box(words);
        Ok(world.barrier()?)
    };
    let array = || {
        let mut array = world.array::<u64>(len * world.size() as usize, Distribution::Block)?;
        array.with_local(|mine| {
            let was_zeroed = mine[len - 1] == 0;
            mine.fill(1);
            expect(was_zeroed, "a new array is not zeroed")
        })??;
        Ok(array.free()?)
    };
    compare(meter, vector, array)
}

fn with_local(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let world = &bench.world;
    let mut vector = vec![0u64; meter.bytes() / WORD];
    let mut shared = world.alloc::<u64>(vector.len())?;
    let count = |words: &mut [u64]| black_box(words).iter_mut().for_each(|word| *word += 1);
    let between_barriers = || {
        world.barrier()?;
        count(&mut vector);
        Ok(world.barrier()?)
    };
    let mut rounds = 0;
    let in_local_mode = || {
        rounds += 1;
        Ok(shared.with_local(count)?)
    };
    let rows = compare(meter, between_barriers, in_local_mode)?;
    expect(shared.local().at(0)?.get()? == rounds, "a kernel's changes were lost")?;
    shared.free()?;
    Ok(rows)
}

/// Times `get`, which fills a buffer from the start of the peer's, against the raw layer's.
fn beside_a_raw_get(
    bench: &Bench,
    meter: &Meter<'_>,
    get: impl Fn(&mut Vec<u64>) -> gasline::Result<()>,
) -> Result<Vec<Row>> {
    let Bench { runtime, peer, remote, .. } = *bench;
    let bytes = meter.bytes();
    bench.fill_remote(bytes)?;
    let mut expected = vec![0u64; bytes / WORD];
    let mut got = expected.clone();
    let raw = || {
        let to = expected.as_mut_ptr().cast();
        // SAFETY: both buffers have this length.
        Ok(unsafe { runtime.get_blocking(to, peer.into(), remote, bytes) }?)
    };
    let rows = compare(meter, raw, || Ok(get(&mut got)?))?;
    expect(got == expected, "two gets of one buffer differ")?;
    Ok(rows)
}

fn slice_get(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    beside_a_raw_get(bench, meter, |buffer| {
        bench.memory.on(bench.peer)?.slice(..buffer.len())?.get(buffer)
    })
}

fn owned_get(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    beside_a_raw_get(bench, meter, |buffer| {
        let far = bench.memory.on(bench.peer)?.slice(..buffer.len())?;
        *buffer = far.get_owned(std::mem::take(buffer))?.wait()?;
        Ok(())
    })
}

/// The buffer goes in eight puts, which are waited for together.
fn scoped_put(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let Bench { runtime, peer, remote, .. } = *bench;
    let seed = bench.fill(meter.bytes());
    let words = bench.memory.local().slice(..meter.bytes() / WORD)?.to_vec()?;
    let pieces = || (0..).step_by(words.len() / 8).zip(words.chunks(words.len() / 8));
    let raw = || {
        let mut done = Event::new();
        for (start, piece) in pieces() {
            let address = remote + start * WORD;
            let source = piece.as_ptr().cast();
            let completion = Completion::new(&mut done);
            // SAFETY: the piece outlasts the wait, and the peer's buffer is there for this.
            unsafe { runtime.put(peer.into(), address, source, size_of_val(piece), completion) }?;
        }
        Ok(runtime.wait(&done)?)
    };
    let far = bench.memory.on(peer)?;
    let scoped = || {
        Ok(scope(|scope| {
            pieces().try_for_each(|(at, piece)| scope.put(far.slice(at..at + piece.len())?, piece))
        })?)
    };
    let rows = compare(meter, raw, scoped)?;
    bench.check_remote(meter.bytes(), seed)?;
    Ok(rows)
}

/// Every other word goes to the peer.
fn block_copy(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let len = meter.bytes() / WORD;
    bench.fill(meter.bytes());
    let near = bench.memory.local().slice(..len)?;
    let far = bench.memory.on(bench.peer)?.slice(..len / 2)?;
    let words = near.to_vec()?;
    let mut packed = vec![0; len / 2];
    let by_hand = || {
        packed.iter_mut().zip(words.chunks_exact(2)).for_each(|(to, pair)| *to = pair[0]);
        Ok(far.put(&packed)?)
    };
    let as_block = || Ok(Block::from(far).copy_from(Block::from(near).runs(1, 2)?)?);
    let rows = compare(meter, by_hand, as_block)?;
    expect(far.to_vec()? == packed, "a strided copy moved other words")?;
    Ok(rows)
}

/// Times `fetch_add`, which adds 1 to a cell that only this rank uses, against the raw layer's. Only
/// rank 0 adds, so that its cache line is not fought over.
fn beside_a_raw_atomic(
    bench: &Bench,
    meter: &Meter<'_>,
    fetch_add: impl Fn() -> gasline::Result<u64>,
) -> Result<Vec<Row>> {
    let Bench { runtime, peer, word, .. } = *bench;
    let is_idle = runtime.rank() != 0;
    let ty = AtomicType::U64;
    let domain = runtime.atomic_domain(ty, &[AtomicOp::Add])?;
    let raw = || {
        if is_idle {
            return Ok(());
        }
        let mut old = 0u64;
        let mut done = Event::new();
        let add = Atomic { ty, op: AtomicOp::Add, operand: 1, comparand: 0 };
        let completion = Completion::new(&mut done);
        // SAFETY: `old` outlasts the wait, and the word is used through this domain alone.
        unsafe {
            runtime.atomic(domain, (peer.into(), word), add, (&raw mut old).cast(), completion)
        }?;
        Ok(runtime.wait(&done)?)
    };
    let mut count = 0;
    compare(meter, raw, || {
        count += 1;
        expect(is_idle || fetch_add()? + 1 == count, "an atomic fetched the wrong value")
    })
}

fn atomic(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let cells = bench.world.alloc::<gasline::Atomic<u64>>(1)?;
    beside_a_raw_atomic(bench, meter, || cells.at(bench.peer, 0)?.fetch_add(1))
}

fn counter(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let cells = bench.world.alloc::<Counter>(1)?;
    beside_a_raw_atomic(bench, meter, || cells.at(bench.peer, 0)?.fetch_add(1))
}
