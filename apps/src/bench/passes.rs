//! Spreads each row's samples over the run.
//!
//! The run goes through its jobs several times, and a row's figure is the median of those passes. So
//! a disturbance spoils one pass of many rows, and not all samples of a few.

use std::time::Duration;

use super::results::Row;

/// Enough to outvote one disturbance. With more, a row's turn would be too short to settle.
pub const PASSES: u32 = 3;

/// The time that a setup, or one of its cases, has in the whole run, and what it has used.
#[derive(Clone)]
pub struct Account {
    pub share: Duration,
    spent: Duration,
    /// How long its last pass took to start and to end.
    overhead: Duration,
}

impl Account {
    pub fn new(share: Duration) -> Self {
        Self { share, spent: Duration::ZERO, overhead: Duration::ZERO }
    }

    /// The time to measure for in `pass`. Whatever is over its share sits the pass out,
    /// so the passes that it can afford are still far apart.
    pub fn allow(&self, pass: u32) -> Option<Duration> {
        let each = self.share / PASSES;
        let is_due = self.spent <= each * pass + each / 2;
        is_due.then(|| each.saturating_sub(self.overhead).max(each / 2))
    }

    pub fn charge(&mut self, measuring: Duration, overhead: Duration) {
        self.spent += measuring + overhead;
        self.overhead = overhead;
    }
}

/// Of two in the middle it is the lower, since a disturbance only adds time.
pub fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values.get(values.len().checked_sub(1)? / 2).copied()
}

/// The rows of one case, from its rows in each pass. Rows after the first were timed in turns with
/// it, so they keep their ratio to it within a pass.
pub fn merge(passes: &[Vec<Row>]) -> Vec<Row> {
    let over_passes = |figure: &dyn Fn(&[Row]) -> f64| median(passes.iter().map(|it| figure(it)));
    let merged = |(place, row): (usize, &Row)| {
        let first = over_passes(&|rows| rows[0].median_ns)?;
        let ratio = over_passes(&|rows| rows[place].median_ns / rows[0].median_ns)?;
        let median_ns = ((first * ratio * 1e3).round() / 1e3).max(1e-3);
        Some(Row {
            median_ns,
            p99_ns: over_passes(&|rows| rows[place].p99_ns)?.max(median_ns),
            samples: passes.iter().map(|rows| rows[place].samples).sum(),
            batch: over_passes(&|rows| rows[place].batch as f64)? as u64,
            ..row.clone()
        })
    };
    passes.iter().take(1).flatten().enumerate().filter_map(merged).collect()
}
