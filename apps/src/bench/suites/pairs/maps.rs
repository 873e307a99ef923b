//! A distributed map against the standard library's `HashMap`, on each rank.

use std::collections::HashMap;

use gasline::DistMap;

use super::{Pair, SMALL, WORD, compare, scattered};
use crate::bench::suites::{Bench, Meter, Result, Row, expect};

const SIZES: &[usize] = &[SMALL, 256 << 10];

pub const PAIRS: &[Pair] =
    &[Pair::new("map_update", update).sizes(SIZES), Pair::new("map_get", get_many).sizes(SIZES)];

/// A key for each word of the case's size, with repeats. Every rank has the same.
fn keys(meter: &Meter<'_>) -> Vec<usize> {
    scattered(meter.bytes() / WORD, meter.bytes() / WORD)
}

fn count_plainly(keys: &[usize], counts: &mut HashMap<usize, u64>) {
    keys.iter().for_each(|key| *counts.entry(*key).or_default() += 1);
}

fn count(keys: &[usize], counts: &mut DistMap<usize, u64>) -> Result<()> {
    keys.iter().try_for_each(|key| counts.update(key, &1))?;
    Ok(counts.quiesce()?)
}

fn update(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let world = &bench.world;
    let keys = keys(meter);
    let mut plain = HashMap::new();
    let mut map = world.hash_map(|count: &mut u64, more| *count += more)?;
    let in_one_table = || {
        count_plainly(&keys, &mut plain);
        Ok(world.barrier()?)
    };
    let mut sent = 0;
    let rows = compare(meter, in_one_table, || {
        sent += keys.len() as u64;
        count(&keys, &mut map)
    })?;
    let counted: u64 = map.finish()?.map(|(_, count)| count).sum();
    expect(world.sum(counted)? == world.sum(sent)?, "an update was lost or repeated")?;
    Ok(rows)
}

fn get_many(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let keys = keys(meter);
    let mut plain = HashMap::new();
    let mut map = bench.world.hash_map(|count: &mut u64, more| *count += more)?;
    (0..bench.world.size()).for_each(|_| count_plainly(&keys, &mut plain));
    count(&keys, &mut map)?;
    let by_loop = || Vec::from_iter(keys.iter().map(|key| plain.get(key).copied()));
    let expected = by_loop();
    let check = |found| expect(expected == found, "a look-up found another value");
    compare(meter, || check(by_loop()), || check(map.get_many(&keys)?))
}
