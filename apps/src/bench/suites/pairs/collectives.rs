//! Each form of a collective against the simplest way to move the same data.

use std::hint::black_box;

use gasline::raw::{AtomicOp, AtomicType, Event, Reduction};
use gasline::{Rank, Team};

use super::{LARGE, Pair, SMALL, WORD, compare};
use crate::bench::suites::{Bench, Meter, Result, Row, expect};

pub const PAIRS: &[Pair] = &[
    Pair::new("all_to_all_into", all_to_all_into).sizes(&[SMALL, LARGE, 16 * LARGE]),
    Pair::new("all_to_all_vec", all_to_all_vec),
    Pair::new("all_to_all_varying", all_to_all_varying),
    Pair::new("all_to_all_values", all_to_all_values),
    Pair::new("allgather_varying", allgather_varying),
    Pair::new("gather_varying", gather_varying),
    Pair::new("scatter_varying", scatter_varying),
    Pair::new("broadcast_value", broadcast_value),
    Pair::new("allreduce_slice", allreduce_slice),
    Pair::new("reduce_scatter", reduce_scatter),
    Pair::new("exclusive_scan", exclusive_scan),
    Pair::new("sum_async", sum_async).sizes(&[WORD]),
];

/// One rank's data, as a block for each rank. Every word says where it is from and where it goes.
struct Blocks<'a> {
    team: &'a Team,
    /// The words in a block.
    len: usize,
    apart: Vec<Vec<u64>>,
    joined: Vec<u64>,
    /// What an all-to-all brings.
    incoming: Vec<u64>,
}

impl<'a> Blocks<'a> {
    fn new(bench: &'a Bench, meter: &Meter<'_>) -> Self {
        let team: &Team = &bench.world;
        let len = (meter.bytes() / WORD / team.size() as usize).max(1);
        let block = |from: Rank, to: Rank| vec![u64::from(from) << 32 | u64::from(to); len];
        let apart = Vec::from_iter((0..team.size()).map(|to| block(team.rank(), to)));
        let incoming = (0..team.size()).flat_map(|from| block(from, team.rank())).collect();
        Self { team, len, joined: apart.concat(), apart, incoming }
    }
}

fn discard<T>(result: gasline::Result<T>) -> Result<()> {
    black_box(result?);
    Ok(())
}

/// Against a put to each rank, and a barrier.
fn all_to_all_into(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let Blocks { team, len, apart, joined, incoming } = Blocks::new(bench, meter);
    let inbox = team.alloc::<u64>(joined.len())?;
    let start = team.rank() as usize * len;
    let by_puts = || {
        for to in (team.rank()..team.size()).chain(0..team.rank()) {
            inbox.on(to)?.slice(start..start + len)?.put(&apart[to as usize])?;
        }
        Ok(team.barrier()?)
    };
    let mut received = vec![0; joined.len()];
    let rows = compare(meter, by_puts, || Ok(team.all_to_all_into(&joined, &mut received)?))?;
    expect(received == incoming && inbox.local().to_vec()? == incoming, "the blocks differ")?;
    inbox.free()?;
    Ok(rows)
}

/// Against receiving into a buffer that is kept.
fn all_to_all_vec(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let Blocks { team, joined, mut incoming, .. } = Blocks::new(bench, meter);
    expect(team.all_to_all(&joined)? == incoming, "the blocks differ")?;
    let into = || Ok(team.all_to_all_into(&joined, &mut incoming)?);
    compare(meter, into, || discard(team.all_to_all(&joined)))
}

fn all_to_all_varying(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let Blocks { team, apart, joined, incoming, .. } = Blocks::new(bench, meter);
    let varying = || team.all_to_all_varying(&apart);
    expect(varying()?.concat() == incoming, "the blocks differ")?;
    compare(meter, || discard(team.all_to_all(&joined)), || discard(varying()))
}

fn all_to_all_values(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let Blocks { team, apart, joined, incoming, .. } = Blocks::new(bench, meter);
    let values = || team.all_to_all_values(&apart);
    expect(values()?.concat() == incoming, "the values differ")?;
    compare(meter, || discard(team.all_to_all(&joined)), || discard(values()))
}

fn allgather_varying(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let Blocks { team, apart, .. } = Blocks::new(bench, meter);
    let equal = || team.allgather(&apart[0]);
    let varying = || team.allgather_varying(&apart[0]);
    expect(varying()?.concat() == equal()?, "the blocks differ")?;
    compare(meter, || discard(equal()), || discard(varying()))
}

fn gather_varying(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let Blocks { team, apart, .. } = Blocks::new(bench, meter);
    let equal = || team.gather(0, &apart[0]);
    let varying = || team.gather_varying(0, &apart[0]);
    expect(varying()?.map(|all| all.concat()) == equal()?, "the blocks differ")?;
    compare(meter, || in_step(team, equal()), || in_step(team, varying()))
}

fn scatter_varying(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let Blocks { team, len, apart, joined, incoming } = Blocks::new(bench, meter);
    let varying = || team.scatter_varying(0, &apart);
    expect(varying()? == incoming[..len], "the blocks differ")?;
    let mut mine = vec![0; len];
    let equal = || in_step(team, team.scatter(0, &joined, &mut mine));
    compare(meter, equal, || in_step(team, varying()))
}

fn broadcast_value(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let Blocks { team, joined, .. } = Blocks::new(bench, meter);
    let value = || team.broadcast_value(0, Some(&joined));
    let mut copy = joined.clone();
    let in_place = || in_step(team, team.broadcast(0, &mut copy));
    let rows = compare(meter, in_place, || in_step(team, value()))?;
    expect(value()? == copy, "the values differ").map(|()| rows)
}

/// Ends a collective in which some ranks wait for nothing, and would seem to take no time.
fn in_step<T>(team: &Team, result: gasline::Result<T>) -> Result<()> {
    discard(result)?;
    Ok(team.barrier()?)
}

/// A closure against the built-in operator of the layer underneath.
fn allreduce_slice(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let Blocks { team, joined: mut by_closure, .. } = Blocks::new(bench, meter);
    let mut by_kernel = by_closure.clone();
    let runtime = bench.runtime;
    let greatest = Reduction::built_in(AtomicType::U64, AtomicOp::Max)?;
    let built_in = || {
        let count = by_kernel.len();
        let at = by_kernel.as_mut_ptr().cast();
        let mut done = Event::new();
        // SAFETY: the buffer has that many elements, and outlasts the wait.
        unsafe { runtime.allreduce(runtime.world(), (at, at), count, greatest, &mut done) }?;
        Ok(runtime.wait(&done)?)
    };
    let rows = compare(meter, built_in, || Ok(team.allreduce_slice(&mut by_closure, u64::max)?))?;
    expect(by_closure == by_kernel, "the results differ").map(|()| rows)
}

/// Against reducing everything everywhere.
fn reduce_scatter(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let Blocks { team, len, joined, .. } = Blocks::new(bench, meter);
    let mut all = joined.clone();
    let mut mine = vec![0; len];
    let everywhere = || Ok(team.allreduce_slice(&mut all, u64::max)?);
    let scattered = || Ok(team.reduce_scatter_into(&joined, &mut mine, u64::max)?);
    let rows = compare(meter, everywhere, scattered)?;
    expect(mine == all[team.rank() as usize * len..][..len], "the results differ").map(|()| rows)
}

/// Against an inclusive scan.
fn exclusive_scan(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let Blocks { team, joined: mut inclusive, .. } = Blocks::new(bench, meter);
    let mut exclusive = vec![1; inclusive.len()];
    team.exclusive_scan_slice(&mut exclusive, 0, u64::wrapping_add)?;
    expect(exclusive.iter().all(|sum| *sum == u64::from(team.rank())), "the sums are wrong")?;
    compare(
        meter,
        || in_step(team, team.scan_slice(&mut inclusive, u64::wrapping_add)),
        || in_step(team, team.exclusive_scan_slice(&mut exclusive, 0, u64::wrapping_add)),
    )
}

fn sum_async(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let team = &bench.world;
    let later = || team.sum_async(1)?.wait();
    expect(later()? == team.size(), "the sum is wrong")?;
    compare(meter, || discard(team.sum(1u32)), || discard(later()))
}
