//! What the safe API's richer calls cost over its plain ones.

use std::hint::black_box;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::Thread;

use gasline::Distribution;

use super::{Bench, Case, Measure, Meter, Result, Row, Suite, expect};
use crate::bench::results::Kind;

const WORD: usize = size_of::<u64>();

/// The usual size of the bulk cases, and the largest: an array must fit beside the buffer.
const BULK: usize = 8 << 20;

pub const SUITE: Suite = Suite {
    name: "tasks",
    title: "Futures, tasks, slices and arrays",
    about: "Pairs through the safe API, timed in turns: a blocking call against an awaited one and \
            against a call of a task; a put against a call with the same slice; and a loop over a \
            vector against the sum of a distributed array, whose size is each rank's part.",
    cases: |choice| {
        let calls = [("await_call", awaited as Measure), ("task_call", task)];
        let mut cases = Vec::from(calls.map(|(name, run)| Case::new(name, WORD, run)));
        for bytes in choice.sizes(&[BULK], WORD).into_iter().filter(|bytes| *bytes <= BULK) {
            cases.push(Case::new("slice_call", bytes, slice));
            cases.push(Case::new("array_sum", bytes, sum).collective());
        }
        cases.into_iter().map(|case| case.weight(3)).collect()
    },
};

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Times `other` beside a blocking call of a handler. Each must return its argument.
fn beside_a_call(
    bench: &Bench,
    meter: &Meter<'_>,
    first: &str,
    other: impl Fn(u64) -> gasline::Result<u64>,
) -> Result<Vec<Row>> {
    fn echoes(count: u64, call: impl Fn(u64) -> gasline::Result<u64>) -> Result<()> {
        (0..count).try_for_each(|it| expect(call(it)? == it, "a call returned another word"))
    }
    let mut plain = |count| echoes(count, |number| bench.echo.call(bench.peer, &number));
    let mut other = |count| echoes(count, &other);
    meter.side_by_side(Kind::Latency, [(first, &mut plain), (meter.name(), &mut other)])
}

/// The executor sleeps until it is woken, and knows nothing of Gasline.
fn awaited(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let waker = Waker::from(Arc::new(Unpark(std::thread::current())));
    beside_a_call(bench, meter, "blocking_call", |number| {
        let mut reply = pin!(bench.echo.call_async(bench.peer, &number)?);
        loop {
            match reply.as_mut().poll(&mut Context::from_waker(&waker)) {
                Poll::Ready(result) => return result,
                Poll::Pending => std::thread::park(),
            }
        }
    })
}

fn task(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    beside_a_call(bench, meter, "handler_call", |it| bench.echo_task.call(bench.peer, &it))
}

fn slice(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let (seed, len) = (bench.fill(meter.bytes()), meter.bytes() / WORD);
    let words = bench.memory.local().slice(..len)?.to_vec()?;
    let (far, ends) = (bench.memory.on(bench.peer)?.slice(..len)?, [words[0], words[len - 1]]);
    let mut put = |count| Ok((0..count).try_for_each(|_| far.put(&words))?);
    let mut call = |count| {
        (0..count).try_for_each(|_| {
            expect(bench.ends.call(bench.peer, &words)? == ends, "a slice arrived with other ends")
        })
    };
    let ways: [(_, crate::bench::meter::Work<'_>); 2] =
        [("slice_put", &mut put), (meter.name(), &mut call)];
    let rows = meter.side_by_side(Kind::Latency, ways)?;
    bench.check_remote(meter.bytes(), seed)?;
    Ok(rows)
}

fn sum(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let (world, len) = (&bench.world, meter.bytes() / WORD * bench.world.size() as usize);
    let mut array = world.array::<u64>(len, Distribution::Block)?;
    array.for_each_local(|index, value| *value = index as u64)?;
    let vector = array.with_local(|mine| mine.to_vec())?;
    let check = |sum| expect(sum == len as u64 * (len as u64 - 1) / 2, "an array's sum is wrong");
    let mut by_loop = |count| {
        let mine = || black_box(&vector).iter().fold(0, |sum: u64, it| sum.wrapping_add(*it));
        (0..count).try_for_each(|_| check(world.sum(mine())?))
    };
    let mut by_array = |count| (0..count).try_for_each(|_| check(array.sum()?));
    let rows = meter
        .side_by_side(Kind::Latency, [("loop_sum", &mut by_loop), (meter.name(), &mut by_array)])?;
    array.free()?;
    Ok(rows)
}
