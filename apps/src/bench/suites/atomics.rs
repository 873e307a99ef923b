//! Remote atomics.

use gasline::raw::{Atomic, AtomicDomain, AtomicOp, AtomicType, Completion, Event};

use super::{Bench, Case, Meter, Result, Row, Suite, expect};

pub const SUITE: Suite = Suite {
    name: "atomics",
    title: "Remote atomics",
    about: "On one 64-bit word of the last rank. The stream's additions fetch nothing.",
    cases: |_| {
        vec![
            Case::new("fetch_add", 8, fetch_add).headline(true),
            Case::new("compare_swap", 8, compare_swap),
            Case::new("add_stream", 8, add_stream),
        ]
    },
};

/// The peer's word, and what it should hold.
struct Word<'a> {
    bench: &'a Bench,
    domain: AtomicDomain,
    value: u64,
}

impl<'a> Word<'a> {
    fn new(bench: &'a Bench) -> Result<Self> {
        let ops = [AtomicOp::Add, AtomicOp::CompareSwap];
        let domain = bench.runtime.atomic_domain(AtomicType::U64, &ops)?;
        let mut word = Self { bench, domain, value: 0 };
        word.value = word.fetch(AtomicOp::Add, 0)?;
        Ok(word)
    }

    /// # Safety
    /// `fetched` is null, or writable until `done` is done.
    #[inline(always)]
    unsafe fn start(
        &self,
        op: AtomicOp,
        operand: u64,
        fetched: *mut u64,
        done: &mut Event,
    ) -> Result<()> {
        let Bench { runtime, peer, word, .. } = *self.bench;
        let atomic = Atomic { ty: AtomicType::U64, op, operand, comparand: self.value };
        let (at, completion) = ((peer.into(), word), Completion::new(done));
        // SAFETY: the caller's promise; and the word is used through this domain alone.
        Ok(unsafe { runtime.atomic(self.domain, at, atomic, fetched.cast(), completion) }?)
    }

    #[inline(always)]
    fn fetch(&self, op: AtomicOp, operand: u64) -> Result<u64> {
        let (mut old, mut done) = (0, Event::new());
        // SAFETY: `old` outlasts the wait.
        unsafe { self.start(op, operand, &mut old, &mut done) }?;
        self.bench.runtime.wait(&done)?;
        Ok(old)
    }

    /// Applies an operation that should add `step`, and checks the value before it.
    #[inline(always)]
    fn step(&mut self, op: AtomicOp, operand: u64, step: u64) -> Result<()> {
        expect(self.fetch(op, operand)? == self.value, "an atomic fetched the wrong value")?;
        self.value += step;
        Ok(())
    }
}

fn fetch_add(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let mut word = Word::new(bench)?;
    meter.latency(&mut |count| (0..count).try_for_each(|_| word.step(AtomicOp::Add, 1, 1)))
}

fn compare_swap(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let mut word = Word::new(bench)?;
    meter.latency(&mut |count| {
        (0..count).try_for_each(|_| word.step(AtomicOp::CompareSwap, word.value + 1, 1))
    })
}

fn add_stream(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let mut word = Word::new(bench)?;
    let rows = meter.rate(&mut |count| {
        let mut done = Event::new();
        for _ in 0..count {
            // SAFETY: nothing is fetched.
            unsafe { word.start(AtomicOp::Add, 1, std::ptr::null_mut(), &mut done) }?;
        }
        word.value += count;
        Ok(bench.runtime.wait(&done)?)
    })?;
    word.step(AtomicOp::Add, 0, 0)?;
    Ok(rows)
}
