//! A distributed array against a vector of all its elements, on each rank.

use std::hint::black_box;

use gasline::DistArray;
use gasline::Distribution::{Block, Cyclic};

use super::{LARGE, Pair, WORD, compare, scattered};
use crate::bench::suites::{Bench, Meter, Result, Row, expect};

pub const PAIRS: &[Pair] = &[
    Pair::new("array_gather", gather),
    Pair::new("cyclic_gather", gather).sizes(&[LARGE]),
    Pair::new("array_scatter", scatter),
    Pair::new("array_read", read),
    Pair::new("cyclic_read", read).sizes(&[LARGE]),
    Pair::new("array_write", write).sizes(&[LARGE]),
    Pair::new("cyclic_write", write).sizes(&[LARGE]),
    Pair::new("iter_local", iter_local),
    Pair::new("for_each_local", for_each_local).sizes(&[LARGE]),
    Pair::new("updater", updater),
];

/// An array in which each element is its own index, and the same as a vector.
struct Twins {
    array: DistArray<u64>,
    vector: Vec<u64>,
    /// The number of elements on one rank.
    share: usize,
}

impl Twins {
    fn new(bench: &Bench, meter: &Meter<'_>) -> Result<Self> {
        let share = meter.bytes() / WORD;
        let len = share * bench.world.size() as usize;
        let distribution = if meter.name().starts_with("cyclic") { Cyclic } else { Block };
        let mut array = bench.world.array(len, distribution)?;
        array.for_each_local(|index, value| *value = index as u64)?;
        Ok(Self { array, vector: (0..len as u64).collect(), share })
    }

    /// Collective: checks that they are still alike.
    fn check(self, bench: &Bench) -> Result<()> {
        bench.world.barrier()?;
        expect(self.array.to_vec()? == self.vector, "an array differs from a vector")?;
        Ok(self.array.free()?)
    }
}

fn gather(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let Twins { array, vector, share } = Twins::new(bench, meter)?;
    let places = scattered(share, vector.len());
    let by_loop = || Vec::from_iter(places.iter().map(|place| vector[*place]));
    expect(array.gather(&places)? == by_loop(), "a gather brought other elements")?;
    let discard = |values: Vec<u64>| {
        black_box(values);
        Ok(())
    };
    let rows = compare(meter, || discard(by_loop()), || discard(array.gather(&places)?))?;
    array.free()?;
    Ok(rows)
}

/// Each rank writes to the next one's block, so that no cache line is fought over.
fn scatter(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let mut twins = Twins::new(bench, meter)?;
    let Twins { array, vector, share } = &mut twins;
    let next = (bench.world.rank() + 1) % bench.world.size();
    let mut places = scattered(*share, *share);
    places.iter_mut().for_each(|place| *place += next as usize * *share);
    let values = Vec::from_iter(places.iter().map(|place| *place as u64));
    let by_loop = || {
        let vector = black_box(&mut vector[..]);
        places.iter().zip(&values).for_each(|(place, value)| vector[*place] = *value);
        Ok(())
    };
    let rows = compare(meter, by_loop, || Ok(array.scatter(&places, &values)?))?;
    twins.check(bench).map(|()| rows)
}

/// The start of a range of a block's length, which lies across two blocks.
fn straddling(bench: &Bench, share: usize) -> usize {
    (bench.world.rank() as usize * share).saturating_sub(share / 2)
}

fn read(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let Twins { array, vector, share } = Twins::new(bench, meter)?;
    let start = straddling(bench, share);
    let mut expected = vec![0; share];
    let mut got = vec![0; share];
    let by_copy = || {
        black_box(&mut expected).copy_from_slice(&vector[start..][..share]);
        Ok(())
    };
    let rows = compare(meter, by_copy, || Ok(array.read(start, &mut got)?))?;
    expect(got == expected, "a read brought other elements")?;
    array.free()?;
    Ok(rows)
}

fn write(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let mut twins = Twins::new(bench, meter)?;
    let Twins { array, vector, share } = &mut twins;
    let start = (bench.world.rank() + 1) as usize * *share % vector.len();
    let values = vector[start..][..*share].to_vec();
    let by_copy = || {
        black_box(&mut vector[start..][..values.len()]).copy_from_slice(&values);
        Ok(())
    };
    let rows = compare(meter, by_copy, || Ok(array.write(start, &values)?))?;
    twins.check(bench).map(|()| rows)
}

fn iter_local(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let Twins { array, vector, share } = Twins::new(bench, meter)?;
    let start = bench.world.rank() as usize * share;
    let difference = |(index, value): (usize, u64)| index as u64 ^ value;
    let check = |sum: u64| expect(sum == 0, "an element came with another's index");
    let by_loop = || {
        let mine = black_box(&vector[start..][..share]).iter().enumerate();
        check(mine.map(|(at, value)| difference((start + at, *value))).sum())
    };
    let rows = compare(meter, by_loop, || check(array.iter_local().map(difference).sum()))?;
    array.free()?;
    Ok(rows)
}

fn for_each_local(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let mut twins = Twins::new(bench, meter)?;
    let Twins { array, vector, share } = &mut twins;
    let start = bench.world.rank() as usize * *share;
    let by_loop = || {
        bench.world.barrier()?;
        let mine = black_box(&mut vector[start..][..*share]).iter_mut().enumerate();
        mine.for_each(|(at, value)| *value = (start + at) as u64);
        Ok(bench.world.barrier()?)
    };
    let by_array = || Ok(array.for_each_local(|index, value| *value = index as u64)?);
    let rows = compare(meter, by_loop, by_array)?;
    twins.check(bench).map(|()| rows)
}

fn updater(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let world = &bench.world;
    let Twins { array, mut vector, share } = Twins::new(bench, meter)?;
    let places = scattered(share, vector.len());
    let before = array.sum()?;
    let by_loop = || {
        let vector = black_box(&mut vector[..]);
        places.iter().for_each(|place| vector[*place] += 1);
        Ok(world.barrier()?)
    };
    let mut add = array.updater(|value, amount: u64| *value += amount)?;
    let mut added = 0;
    let rows = compare(meter, by_loop, || {
        added += array.len() as u64;
        places.iter().try_for_each(|place| add.update(*place, 1))?;
        Ok(add.quiesce()?)
    })?;
    add.finish()?;
    expect(array.sum()? == before + added, "an update was lost or repeated")?;
    array.free()?;
    Ok(rows)
}
