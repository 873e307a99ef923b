//! Active messages.

use gasline::raw::{Event, Local, Message, Mode};

use super::bench::Index;
use super::{Bench, Meter, Result, Row};

pub fn round_trips(bench: &Bench, count: u64) -> Result<()> {
    (0..count).try_for_each(|_| bench.call(Index::Ping, &[], None))
}

pub fn short(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    meter.latency(&mut |count| round_trips(bench, count))
}

pub fn medium(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let len = meter.bytes();
    let (seed, payload) = (bench.fill(len), Some(bench.buffer(len)));
    let rows = meter.latency(&mut |count| {
        (0..count).try_for_each(|_| bench.call(Index::Echo, &[seed], payload))
    })?;
    bench.call(Index::Echo, &[bench.fill(len), len as u32], Some(bench.buffer(len)))?;
    Ok(rows)
}

/// Sends Shorts, which [`Bench::await_count`] must then be told of.
pub fn send_shorts(bench: &Bench, count: u64) -> Result<()> {
    (0..count).try_for_each(|_| bench.send(Index::Count, &[], None))
}

pub fn short_stream(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    meter.rate(&mut |count| {
        send_shorts(bench, count)?;
        bench.await_count(count)
    })
}

pub fn medium_stream(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    stream(bench, meter, |args, payload, _| bench.send(Index::Sink, args, Some(payload)))
}

pub fn long_stream(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let Bench { runtime, peer, remote, .. } = *bench;
    stream(bench, meter, |args, payload, sent| {
        let message = Message { handler: Index::Sink as u8, args, payload: Some(payload) };
        // SAFETY: the peer's buffer is there for this, and the payload outlasts `sent`.
        Ok(unsafe { runtime.request_long(peer, message, remote, Local::Event(sent), Mode::Wait) }?)
    })
}

fn stream(
    bench: &Bench,
    meter: &Meter<'_>,
    send: impl Fn(&[u32], &[u8], &mut Event) -> Result<()>,
) -> Result<Vec<Row>> {
    let len = meter.bytes();
    let burst = |args: &[u32], count| {
        let (payload, mut sent) = (bench.buffer(len), Event::new());
        (0..count).try_for_each(|_| send(args, payload, &mut sent))?;
        bench.runtime.wait(&sent)?;
        bench.await_count(count)
    };
    let seed = bench.fill(len);
    let rows = meter.rate(&mut |count| burst(&[seed], count))?;
    burst(&[bench.fill(len), len as u32], 1)?;
    Ok(rows)
}
