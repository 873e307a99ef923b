//! How soon a rank answers while it computes.

use std::time::{Duration, Instant};

use gasline::Progress;

use super::messages::{round_trips, send_shorts};
use super::transfers::{check_local, gets};
use super::{Bench, Case, Meter, Result, Row, Suite};
use crate::bench::meter::{Samples, Work};
use crate::bench::results::Kind;

/// How long the target computes between polls, where it must poll.
const BURST: Duration = Duration::from_millis(10);

/// Long enough for the progress thread to notice that its rank has stopped polling.
const SETTLE: Duration = Duration::from_millis(3);

/// Long enough for the progress thread to go back to sleep.
const GAP: Duration = Duration::from_micros(250);

pub const SUITE: Suite = Suite {
    name: "busy",
    title: "Response of a computing rank",
    about: "Rank 0 makes a request every 250 µs while the last rank computes. With progress \
            handlers that rank never calls the library; in the other modes it polls every 10 ms.",
    cases: |_| {
        let cases = [Case::new("busy_am", 0, message), Case::new("busy_get", 8, get)];
        cases.map(|case| case.headline(true).collective().weight(3)).into()
    },
};

pub fn compute(time: Duration) {
    let start = Instant::now();
    while start.elapsed() < time {}
}

/// On rank 0, times `request` while the peer computes.
fn while_busy(bench: &Bench, meter: &Meter<'_>, request: Work<'_>) -> Result<Vec<Row>> {
    let (runtime, before) = (bench.runtime, bench.counted());
    bench.world.barrier()?;
    if runtime.rank() == bench.peer {
        let must_poll = runtime.progress_mode() != Progress::Handlers;
        while bench.counted() == before {
            compute(if must_poll { BURST } else { GAP });
            if must_poll {
                runtime.poll()?;
            }
        }
    }
    if runtime.rank() != 0 {
        return Ok(Vec::new());
    }
    let mut samples = Samples::new(1);
    compute(SETTLE);
    while samples.take(request).map(|_| !meter.is_over())? {
        compute(GAP);
    }
    send_shorts(bench, 1)?;
    bench.await_count(1)?;
    Ok(vec![meter.row(meter.name(), Kind::Latency, samples)])
}

fn message(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    while_busy(bench, meter, &mut |count| round_trips(bench, count))
}

fn get(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let len = meter.bytes();
    let seed = (bench.runtime.rank() == 0).then(|| bench.fill_remote(len)).transpose()?;
    let rows = while_busy(bench, meter, &mut |count| gets(bench, len, count))?;
    seed.map_or(Ok(()), |seed| check_local(bench, len, seed))?;
    Ok(rows)
}
