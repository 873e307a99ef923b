//! Put and get, between the same places in two segments.

use std::sync::atomic::{Ordering, compiler_fence};

use gasline::raw::{Completion, Event};

use super::bench::WINDOW;
use super::{Bench, Meter, Result, Row, expect, pattern};

/// Repeats `operation`, and keeps the compiler from merging the repetitions.
#[inline(always)]
pub fn repeat(count: u64, mut operation: impl FnMut() -> gasline::Result<()>) -> Result<()> {
    for _ in 0..count {
        operation()?;
        compiler_fence(Ordering::SeqCst);
    }
    Ok(())
}

pub fn put(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let Bench { runtime, peer, local, remote, .. } = *bench;
    let len = meter.bytes();
    let seed = bench.fill(len);
    // SAFETY: both buffers have this length, and are there for this.
    let put = move || unsafe { runtime.put_blocking(peer.into(), remote, local as *const u8, len) };
    let rows = meter.latency(&mut |count| repeat(count, put))?;
    bench.check_remote(len, seed)?;
    Ok(rows)
}

pub fn get(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let len = meter.bytes();
    let seed = bench.fill_remote(len)?;
    let rows = meter.latency(&mut |count| gets(bench, len, count))?;
    check_local(bench, len, seed)?;
    Ok(rows)
}

pub fn gets(bench: &Bench, len: usize, count: u64) -> Result<()> {
    let Bench { runtime, peer, local, remote, .. } = *bench;
    // SAFETY: both buffers have this length, and are there for this.
    repeat(count, || unsafe { runtime.get_blocking(local as *mut u8, peer.into(), remote, len) })
}

pub fn check_local(bench: &Bench, len: usize, seed: u32) -> Result<()> {
    expect(pattern::matches(bench.buffer(len), seed), "a get did not bring what the target has")
}

/// Deals out the places of a stream's transfers, going round part of the buffer.
pub struct Slots {
    start: usize,
    end: usize,
    len: usize,
    next: usize,
    dealt: u64,
}

impl Slots {
    /// Part `index` of `parts` that do not overlap. Several must fit in [`WINDOW`].
    pub fn new(len: usize, (index, parts): (usize, usize)) -> Self {
        let span = (WINDOW / parts / len).max(1) * len;
        Self { start: index * span, end: (index + 1) * span, len, next: index * span, dealt: 0 }
    }

    /// Starts `count` transfers, each at an offset, and waits for them all.
    #[inline(always)]
    fn stream(
        &mut self,
        bench: &Bench,
        count: u64,
        start: impl Fn(usize, Completion<'_>) -> gasline::Result<()>,
    ) -> Result<()> {
        let Self { start: first, end, len, mut next, .. } = *self;
        let mut done = Event::new();
        repeat(count, || {
            let offset = next;
            next = if offset + len == end { first } else { offset + len };
            start(offset, Completion::new(&mut done))
        })?;
        (self.next, self.dealt) = (next, self.dealt + count);
        Ok(bench.runtime.wait(&done)?)
    }

    pub fn put(&mut self, bench: &Bench, count: u64) -> Result<()> {
        let Bench { runtime, peer, local, remote, .. } = *bench;
        let len = self.len;
        // SAFETY: each slot is inside both buffers, which are there for this.
        self.stream(bench, count, |offset, completion| unsafe {
            runtime.put(
                peer.into(),
                remote + offset,
                (local + offset) as *const u8,
                len,
                completion,
            )
        })
    }

    pub fn get(&mut self, bench: &Bench, count: u64) -> Result<()> {
        let Bench { runtime, peer, local, remote, .. } = *bench;
        let len = self.len;
        // SAFETY: each slot is inside both buffers. Gets that share one write the same bytes.
        self.stream(bench, count, |offset, completion| unsafe {
            runtime.get((local + offset) as *mut u8, peer.into(), remote + offset, len, completion)
        })
    }

    /// The end of what the transfers so far have covered.
    pub fn reach(&self) -> usize {
        self.end.min(self.start + self.dealt as usize * self.len)
    }
}

pub fn put_stream(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let mut slots = Slots::new(meter.bytes(), (0, 1));
    let seed = bench.fill(slots.end);
    let rows = meter.rate(&mut |count| slots.put(bench, count))?;
    bench.check_remote(slots.reach(), seed)?;
    Ok(rows)
}

pub fn get_stream(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let mut slots = Slots::new(meter.bytes(), (0, 1));
    let seed = bench.fill_remote(slots.end)?;
    let rows = meter.rate(&mut |count| slots.get(bench, count))?;
    check_local(bench, slots.reach(), seed)?;
    Ok(rows)
}
