//! Encodings against postcard, and ways to send against simpler ones.

use std::hint::black_box;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use gasline::{Message, Object, Rank, Serde, World};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Pair, SMALL, WORD, compare};
use crate::bench::suites::{Bench, Meter, Result, Row, expect};

/// For pairs that send a message for each word.
const FEW_AND_MANY: &[usize] = &[SMALL, 8 << 10];

pub const PAIRS: &[Pair] = &[
    Pair::new("serde", numbers),
    Pair::new("serde_mixed", mixed),
    Pair::new("list", list),
    Pair::new("batch", batch),
    Pair::new("aggregator", aggregator),
    Pair::new("call_many", call_many),
    Pair::new("spawn", spawn).sizes(FEW_AND_MANY),
    Pair::new("object", object).sizes(FEW_AND_MANY),
];

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Atom {
    position: [f64; 3],
    velocity: [f64; 3],
    species: u8,
    identifier: u64,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Order {
    customer: String,
    quantity: u32,
    discount: Option<f32>,
    state: State,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
enum State {
    Open,
    Shipped { day: u16 },
}

/// Times an allgather of `message` against one of the bytes that postcard makes of `value`.
fn beside_postcard<T: Serialize + DeserializeOwned, M: Message<K> + PartialEq, K>(
    world: &World,
    meter: &Meter<'_>,
    value: &T,
    message: &M,
) -> Result<Vec<Row>> {
    let arrived = world.allgather_values(message)?;
    expect(arrived.into_iter().all(|it| it == *message), "a value changed on its way")?;
    let by_postcard = || {
        let all = world.allgather_varying(&postcard::to_stdvec(value)?)?;
        let decoded = all.iter().map(|bytes| postcard::from_bytes::<T>(bytes));
        black_box(decoded.collect::<postcard::Result<Vec<_>>>()?);
        Ok(())
    };
    compare(meter, by_postcard, || {
        black_box(world.allgather_values(message)?);
        Ok(())
    })
}

/// As many values as take the case's size in memory.
fn values<T>(meter: &Meter<'_>, value: impl Fn(u32) -> T) -> Vec<T> {
    (0..meter.bytes().div_ceil(size_of::<T>()) as u32).map(value).collect()
}

fn numbers(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let atoms = Serde(values(meter, |number| Atom {
        position: [number.into(); 3],
        velocity: [1.0; 3],
        species: 1,
        identifier: number.into(),
    }));
    beside_postcard(&bench.world, meter, &atoms.0, &atoms)
}

fn mixed(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let orders = Serde(values(meter, |number| Order {
        customer: format!("customer {number}"),
        quantity: number % 1000,
        discount: (number % 3 == 0).then_some(0.1),
        state: if number % 2 == 0 { State::Open } else { State::Shipped { day: 200 } },
    }));
    beside_postcard(&bench.world, meter, &orders.0, &orders)
}

fn list(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let names = values(meter, |number| (number, format!("name {number}")));
    beside_postcard(&bench.world, meter, &names, &names)
}

/// The rank that is to have `word`.
fn owner(world: &World, word: u64) -> Rank {
    (((word.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) * u64::from(world.size())) >> 32) as Rank
}

/// Times `send`, which gives each word to its owner to add up, against sorting the words into a
/// slice for each rank. Also returns what all the words that `send` was given add up to, on all ranks.
fn beside_slices(
    world: &World,
    meter: &Meter<'_>,
    mut send: impl FnMut(Rank, &u64) -> gasline::Result<()>,
) -> Result<(Vec<Row>, u64)> {
    let words = values(meter, u64::from);
    let add = world.slice_handler(|_, words: &[u64]| _ = black_box(words.iter().sum::<u64>()))?;
    let mut slices = vec![Vec::new(); world.size() as usize];
    let by_hand = || {
        words.iter().for_each(|word| slices[owner(world, *word) as usize].push(*word));
        for (rank, slice) in (0..).zip(&mut slices) {
            add.send(rank, slice)?;
            slice.clear();
        }
        Ok(world.quiesce()?)
    };
    let mut rounds = 0;
    let rows = compare(meter, by_hand, || {
        rounds += 1;
        words.iter().try_for_each(|word| send(owner(world, *word), word))?;
        Ok(world.quiesce()?)
    })?;
    Ok((rows, world.sum(rounds * words.iter().sum::<u64>())?))
}

fn batch(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let world = &bench.world;
    let total = Arc::new(AtomicU64::new(0));
    let handlers_total = total.clone();
    let add = world.handler(move |_, word: u64| _ = handlers_total.fetch_add(word, Relaxed))?;
    let mut batch = add.batch();
    let (rows, sent) = beside_slices(world, meter, |rank, word| batch.send(rank, word))?;
    expect(world.sum(total.load(Relaxed))? == sent, "a batch lost or repeated a message")?;
    Ok(rows)
}

fn aggregator(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let world = &bench.world;
    let mut add = world.aggregator(0, |total, _, word: u64| *total += word)?;
    let (rows, sent) = beside_slices(world, meter, |rank, word| add.send(rank, word))?;
    expect(world.sum(add.finish()?)? == sent, "an aggregator lost or repeated a message")?;
    Ok(rows)
}

fn next(world: &World) -> Rank {
    (world.rank() + 1) % world.size()
}

/// The plain way is one call with a slice.
fn call_many(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let next = next(&bench.world);
    let words = values(meter, u64::from);
    let calls = Vec::from_iter(words.iter().map(|word| (next, *word)));
    let echo = bench.world.slice_handler(|_, words: &[u64]| words.to_vec())?;
    let check = |results| expect(words == results, "calls returned other words");
    compare(meter, || check(echo.call(next, &words)?), || check(bench.echo.call_many(&calls)?))
}

/// Times `send` against messages to a handler with state of its own, one for each word. Each adds 1
/// to `total` on the rank that it goes to.
fn beside_a_handler(
    world: &World,
    meter: &Meter<'_>,
    total: &AtomicU64,
    send: impl Fn(Rank) -> gasline::Result<()>,
) -> Result<Vec<Row>> {
    let count = (meter.bytes() / WORD) as u64;
    let own_total = AtomicU64::new(0);
    let add = world.handler(move |_, word: u64| _ = own_total.fetch_add(word, Relaxed))?;
    let to_a_handler = || {
        (0..count).try_for_each(|_| add.send(next(world), &1))?;
        Ok(world.quiesce()?)
    };
    let mut sent = 0;
    let rows = compare(meter, to_a_handler, || {
        sent += count;
        (0..count).try_for_each(|_| send(next(world)))?;
        Ok(world.quiesce()?)
    })?;
    expect(total.load(Relaxed) == sent, "a message was lost or repeated")?;
    Ok(rows)
}

fn spawn(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let total = Arc::new(AtomicU64::new(0));
    let tasks_total = total.clone();
    let add = bench.world.task(move |_, _, word: u64| {
        tasks_total.fetch_add(word, Relaxed);
        async { Ok(()) }
    })?;
    beside_a_handler(&bench.world, meter, &total, |rank| add.spawn(rank, &1))
}

fn object(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let world = &bench.world;
    let total = world.object(AtomicU64::new(0))?;
    let add = world.handler(|_, total: Object<AtomicU64>| _ = total.fetch_add(1, Relaxed))?;
    beside_a_handler(world, meter, &total, |rank| add.send(rank, &total))
}
