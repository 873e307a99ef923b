//! Many small transfers that are waited for together.

use gasline::raw::{Completion, Event, Piece};

use super::bench::WINDOW;
use super::transfers::{Slots, check_local};
use super::{Bench, Case, Meter, Result, Row, Suite, expect, pattern};

const IN_FLIGHT: u64 = 64;
const PIECES: usize = 1024;

pub const SUITE: Suite = Suite {
    name: "windows",
    title: "Windows and gathers",
    about: "The time for a window of 64 transfers, each of the given size, until all are complete; \
            and for one indexed get of 1,024 scattered words.",
    cases: |_| {
        vec![
            Case::new("put_window", 4 << 10, put_window),
            Case::new("get_window", 8, get_window),
            Case::new("gather", 8 * PIECES, gather),
        ]
    },
};

fn put_window(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let (mut slots, seed) = (Slots::new(meter.bytes(), (0, 1)), bench.fill(WINDOW));
    let rows =
        meter.latency(&mut |count| (0..count).try_for_each(|_| slots.put(bench, IN_FLIGHT)))?;
    bench.check_remote(slots.reach(), seed)?;
    Ok(rows)
}

fn get_window(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let (mut slots, seed) = (Slots::new(meter.bytes(), (0, 1)), bench.fill_remote(WINDOW)?);
    let rows =
        meter.latency(&mut |count| (0..count).try_for_each(|_| slots.get(bench, IN_FLIGHT)))?;
    check_local(bench, slots.reach(), seed)?;
    Ok(rows)
}

fn gather(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let (runtime, seed) = (bench.runtime, bench.fill_remote(WINDOW)?);
    // An odd step visits words all over the buffer.
    let offsets = Vec::from_iter((0..PIECES).map(|index| index * 8 * 2731 % WINDOW));
    let remote = offsets.iter().map(|offset| Piece { address: bench.remote + offset, len: 8 });
    let local = std::iter::once(Piece { address: bench.local, len: meter.bytes() });
    let once = |_| {
        let (local, remote, mut done) = (local.clone(), remote.clone(), Event::new());
        // SAFETY: the pieces are inside the two buffers, which are there for this.
        unsafe {
            runtime.get_vector(local, bench.peer.into(), remote, Completion::new(&mut done))
        }?;
        runtime.wait(&done)
    };
    let rows = meter.latency(&mut |count| Ok((0..count).try_for_each(once)?))?;
    let expected = offsets.iter().flat_map(|at| *at..at + 8).map(|at| pattern::byte(seed, at));
    expect(
        expected.eq(bench.buffer(meter.bytes()).iter().copied()),
        "a gather brought other words",
    )?;
    Ok(rows)
}
