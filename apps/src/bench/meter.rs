//! Timing. A case gets a slice of time, not a count, so a slow machine takes fewer samples.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use gasline::raw::Runtime;

use super::Result;
use super::rank::leaders;
use super::results::{Kind, Row};
use super::suites::Case;

/// Does its operation as many times as it is told.
pub type Work<'a> = &'a mut dyn FnMut(u64) -> Result<()>;

const MAX_SAMPLES: usize = 1 << 20;

/// The samples from which the size of a batch is judged.
const TRIAL: usize = 3;

/// The most samples that ranks take between two agreements on whether to go on.
const MAX_ROUND: u64 = 256;

/// The nanoseconds that timing nothing takes.
static CLOCK: LazyLock<f64> = LazyLock::new(|| {
    let mut times: Vec<_> = (0..101).map(|_| Instant::now().elapsed()).collect();
    times.sort();
    times[times.len() / 2].as_nanos().max(1) as f64
});

/// Times one case. In a collective case every rank makes the same calls, and rank 0's clock counts.
pub struct Meter<'a> {
    runtime: &'static Runtime,
    case: &'a Case,
    slice: Duration,
    end: Instant,
}

/// The times of batches of one size.
pub struct Samples {
    batch: u64,
    nanoseconds: Vec<f64>,
}

impl Samples {
    pub fn new(batch: u64) -> Self {
        Self { batch, nanoseconds: Vec::new() }
    }

    /// Times one batch, and returns when it ended.
    pub fn take(&mut self, work: Work<'_>) -> Result<Instant> {
        let start = Instant::now();
        work(self.batch)?;
        let end = Instant::now();
        self.nanoseconds.push((end - start).as_nanos() as f64);
        Ok(end)
    }

    /// By nearest rank.
    fn percentile(&mut self, percent: usize) -> f64 {
        let place = (self.nanoseconds.len() * percent).div_ceil(100) - 1;
        *self.nanoseconds.select_nth_unstable_by(place, f64::total_cmp).1
    }

    /// The batch to go on with, so that one lasts `least` nanoseconds.
    fn better_batch(&mut self, least: impl Fn(u64) -> f64) -> u64 {
        if self.nanoseconds.len() != TRIAL {
            return self.batch;
        }
        let short = least(self.batch) / self.percentile(50).max(1.0);
        if short > 1.0 {
            (self.batch as f64 * (1.3 * short).min(32.0)).ceil() as u64
        } else {
            self.batch
        }
    }
}

impl<'a> Meter<'a> {
    pub fn new(runtime: &'static Runtime, case: &'a Case, slice: Duration) -> Self {
        Self { runtime, case, slice, end: Instant::now() + slice }
    }

    pub fn name(&self) -> &'static str {
        self.case.name
    }

    /// What one operation of the case carries.
    pub fn bytes(&self) -> usize {
        self.case.bytes
    }

    /// Whether the case's time is up on this rank.
    pub fn is_over(&self) -> bool {
        Instant::now() >= self.end
    }

    /// Times operations that follow one another: singly, unless the clock is too coarse for that.
    pub fn latency(&self, work: Work<'_>) -> Result<Vec<Row>> {
        let least = |batch| *CLOCK * if batch == 1 { 4.0 } else { 40.0 };
        let [samples] = self.sample(1, least, [work])?;
        Ok(vec![self.row(self.case.name, Kind::Latency, samples)])
    }

    /// Times operations that overlap. `work` ends by waiting for all of them.
    pub fn rate(&self, work: Work<'_>) -> Result<Vec<Row>> {
        self.side_by_side(Kind::Rate, [(self.case.name, work)])
    }

    /// Times several ways of doing a thing in turns, so that all see the same machine.
    pub fn side_by_side<const N: usize>(
        &self,
        kind: Kind,
        ways: [(&str, Work<'_>); N],
    ) -> Result<Vec<Row>> {
        let (first, least) = match kind {
            Kind::Latency => (1, 400.0 * *CLOCK),
            // Long enough to hide the last wait, even when the machine is too busy to calibrate.
            Kind::Rate => (
                ((1 << 20) / self.bytes().max(1)).clamp(2, 256) as u64,
                (self.slice / 10 / N as u32).min(Duration::from_millis(20)).as_nanos() as f64,
            ),
        };
        let names = ways.each_ref().map(|way| way.0);
        let samples = self.sample(first, |_| least, ways.map(|way| way.1))?;
        Ok(self.rows(kind, names, samples))
    }

    /// The rows for ways that were timed in turns.
    pub fn rows<const N: usize>(
        &self,
        kind: Kind,
        names: [&str; N],
        all: [Samples; N],
    ) -> Vec<Row> {
        let row = |(name, samples)| Row {
            versus: (name != names[0]).then(|| names[0].into()),
            ..self.row(name, kind, samples)
        };
        names.into_iter().zip(all).map(row).collect()
    }

    /// Collective: repeats `run`, which says how many operations it did and in what time.
    pub fn self_timed(&self, run: impl Fn() -> Result<(u64, Duration)>) -> Result<Vec<Row>> {
        let mut samples = Samples::new(1);
        loop {
            let begun = Instant::now();
            let (operations, time) = run()?;
            samples.batch = operations.max(1);
            samples.nanoseconds.push(time.as_nanos() as f64);
            let has_time = Instant::now() + begun.elapsed() < self.end;
            if leaders(self.runtime, [has_time.into()])? == [0] {
                return Ok(vec![self.row(self.case.name, Kind::Rate, samples)]);
            }
        }
    }

    /// The row for samples that a case took itself. There is at least one.
    pub fn row(&self, name: &str, kind: Kind, mut samples: Samples) -> Row {
        let batch = samples.batch;
        let mut each = |percent| {
            // The clock cannot vouch for less than its own cost.
            let whole = (samples.percentile(percent) - *CLOCK).max(*CLOCK);
            (whole / batch as f64 * 1e3).ceil() / 1e3
        };
        Row {
            suite: self.case.suite.into(),
            name: name.into(),
            bytes: self.bytes() as u64,
            kind,
            median_ns: each(50),
            p99_ns: each(99),
            samples: samples.nanoseconds.len() as u64,
            batch,
            versus: None,
            against: None,
        }
    }

    /// Samples in rounds until the time is up. The first rounds find the size of each way's batch.
    fn sample<const N: usize>(
        &self,
        first_batch: u64,
        least: impl Fn(u64) -> f64,
        mut ways: [Work<'_>; N],
    ) -> Result<[Samples; N]> {
        let mut all = [(); N].map(|()| Samples::new(first_batch));
        // Connections, pages and caches are cold at first.
        ways.iter_mut().try_for_each(|work| work(1))?;
        let mut count = 1;
        while count > 0 {
            let begun = Instant::now();
            if self.case.collective && count > 1 {
                // Ranks leave an agreement at different times.
                ways[0](1)?;
            }
            let mut now = begun;
            for _ in 0..count {
                for (samples, work) in all.iter_mut().zip(&mut ways) {
                    now = samples.take(*work)?;
                }
            }
            let taken = all[0].nanoseconds.len();
            let left = self.end.saturating_duration_since(now).as_nanos() as u64;
            let each = ((now - begun).as_nanos() as u64 / count).max(1);
            let mut batches = all.each_mut().map(|samples| samples.better_batch(&least));
            count = match taken {
                _ if left == 0 || taken >= MAX_SAMPLES => 0,
                _ if taken <= TRIAL || !self.case.collective => 1,
                _ => (left / each / 2).clamp(1, MAX_ROUND.min(2 * count)),
            };
            if self.case.collective {
                [count] = leaders(self.runtime, [count])?;
                if taken == TRIAL {
                    batches = leaders(self.runtime, batches)?;
                }
            }
            if count > 0 && batches != all.each_ref().map(|samples| samples.batch) {
                all = batches.map(Samples::new);
            }
        }
        Ok(all)
    }
}

#[test]
fn percentiles_are_by_nearest_rank() {
    let of =
        |count: u32| Samples { batch: 1, nanoseconds: (1..=count).rev().map(f64::from).collect() };
    assert_eq!([of(200).percentile(50), of(200).percentile(99)], [100.0, 198.0]);
    assert_eq!([of(1).percentile(50), of(3).percentile(50), of(3).percentile(99)], [1.0, 2.0, 3.0]);
}
