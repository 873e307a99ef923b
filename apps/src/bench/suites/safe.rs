//! What the safe API costs over the raw layer.

use super::bench::Index;
use super::transfers::repeat;
use super::{Bench, Case, Meter, Result, Row, Suite, expect};
use crate::bench::results::Kind;

const WORD: usize = size_of::<u64>();

pub const SUITE: Suite = Suite {
    name: "safe",
    title: "The safe API against the raw layer",
    about: "The round trip of an AM, and a put, of one 64-bit word through each layer, timed in \
            turns.",
    cases: |_| {
        let cases = [Case::new("am_layers", WORD, message), Case::new("put_layers", WORD, put)];
        cases.map(|case| case.weight(3)).into()
    },
};

fn message(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let seed = bench.fill(WORD);
    let payload: [u8; WORD] = bench.buffer(WORD).try_into()?;
    let mut raw =
        |count| (0..count).try_for_each(|_| bench.call(Index::Echo, &[seed], Some(&payload)));
    let mut safe = |count| {
        (0..count).try_for_each(|number| {
            expect(bench.echo.call(bench.peer, &number)? == number, "a call returned another word")
        })
    };
    meter.side_by_side(Kind::Latency, [("am_raw", &mut raw), ("am_safe", &mut safe)])
}

fn put(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let Bench { runtime, peer, remote, .. } = *bench;
    let (seed, second) = (bench.fill(2 * WORD), bench.memory.at(peer, 1)?);
    let words = bench.memory.local().slice(..2)?.to_vec()?;
    let words = [words[0], words[1]];
    let mut raw = move |count| {
        let source = words.as_ptr().cast();
        // SAFETY: the source is a word, and the peer's buffer is there for this.
        repeat(count, move || unsafe { runtime.put_blocking(peer.into(), remote, source, WORD) })
    };
    let mut safe = move |count| repeat(count, move || second.put(words[1]));
    let rows =
        meter.side_by_side(Kind::Latency, [("put_raw", &mut raw), ("put_safe", &mut safe)])?;
    bench.check_remote(2 * WORD, seed)?;
    Ok(rows)
}
