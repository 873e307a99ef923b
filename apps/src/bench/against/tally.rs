//! The times of both libraries, round by round, and what follows from them.

use std::collections::BTreeMap;

use crate::bench::passes;
use crate::bench::results::{Against, Kind, Larger, Row};

/// A row of the sweep at one size.
#[derive(Debug, Clone, PartialEq)]
pub struct Point {
    pub row: String,
    pub size: u64,
}

/// Nanoseconds that were measured one straight after the other.
#[derive(Clone, Copy)]
pub struct Pair {
    pub ours: f64,
    pub peers: f64,
}

/// Halfway between two in the middle, so that an even number of rounds favours neither library.
fn median(values: impl Iterator<Item = f64> + Clone) -> Option<f64> {
    let lower = passes::median(values.clone())?;
    let upper = -passes::median(values.map(|value| -value))?;
    Some(lower.midpoint(upper))
}

pub struct Tally {
    pub points: Vec<Point>,
    /// For each point, its pairs by round.
    pairs: Vec<BTreeMap<u32, Pair>>,
}

impl Tally {
    /// The sizes of a row follow each other in `points`, and rise.
    pub fn new(points: Vec<Point>) -> Self {
        Self { pairs: vec![BTreeMap::new(); points.len()], points }
    }

    pub fn add(&mut self, point: usize, round: u32, pair: Pair) {
        self.pairs[point].insert(round, pair);
    }

    pub fn is_measured(&self, point: usize) -> bool {
        !self.pairs[point].is_empty()
    }

    pub fn rows(&self) -> Vec<Row> {
        (0..self.points.len()).filter_map(|point| self.row(point)).collect()
    }

    /// The points that seem to lose or to be slower than a larger size, and those larger sizes.
    pub fn suspects(&self) -> Vec<usize> {
        let mut suspects = Vec::new();
        for point in 0..self.points.len() {
            suspects.extend(self.row(point).filter(Row::loses).map(|_| point));
            suspects.extend(self.faster_larger(point).iter().flat_map(|found| [point, found.0]));
        }
        suspects.sort_unstable();
        suspects.dedup();
        suspects
    }

    fn row(&self, point: usize) -> Option<Row> {
        let pairs = || self.pairs[point].values();
        let Point { row, size } = &self.points[point];
        let larger =
            |(index, ratio): (usize, f64)| Larger { bytes: self.points[index].size, ratio };
        Some(Row {
            suite: row.split('.').next()?.into(),
            name: row.clone(),
            bytes: *size,
            kind: Kind::Latency,
            median_ns: median(pairs().map(|pair| pair.ours))?,
            p99_ns: pairs().map(|pair| pair.ours).fold(0.0, f64::max),
            samples: pairs().count() as u64,
            batch: 1,
            versus: None,
            against: Some(Against {
                median_ns: median(pairs().map(|pair| pair.peers))?,
                ratio: median(pairs().map(|pair| pair.ours / pair.peers))?,
                slower_than: self.faster_larger(point).map(larger),
            }),
        })
    }

    /// The larger size of the row that beats `point` by most, if any does, and the ratio of their
    /// times. Only times of one round are compared, since the machine's speed drifts.
    fn faster_larger(&self, point: usize) -> Option<(usize, f64)> {
        let is_in_row = |other: &usize| self.points[*other].row == self.points[point].row;
        let beats = |other: usize| {
            let both = |(round, small): (&u32, &Pair)| {
                Some((small.ours, self.pairs[other].get(round)?.ours))
            };
            let times = || self.pairs[point].iter().filter_map(both);
            let ratio = median(times().map(|(small, large)| small / large))?;
            let excess = median(times().map(|(small, large)| small - large))?;
            (ratio > Larger::MARGIN && excess > Against::FLOOR_NS).then_some((other, ratio))
        };
        let larger = (point + 1..self.points.len()).take_while(is_in_row);
        larger.filter_map(beats).max_by(|a, b| a.1.total_cmp(&b.1))
    }
}

#[test]
fn only_what_holds_in_most_rounds_is_suspect() {
    // A row, a size, our time and the peer's.
    let truth = [
        ("put.a", 8, 100.0, 100.0),
        ("put.a", 16, 130.0, 200.0),
        ("put.a", 32, 110.0, 200.0),
        ("get.a", 8, 1.4, 0.5),
        ("get.a", 16, 0.5, 0.5),
        ("get.b", 8, 106.0, 100.0),
    ];
    let mut tally = Tally::new(truth.map(|it| Point { row: it.0.into(), size: it.1 }).into());
    // The machine's speed flips between rounds, and one time of ours is disturbed.
    for (round, speed) in (0..).zip([1.0, 5.0, 1.0, 5.0, 1.0]) {
        for (point, (_, _, ours, peers)) in truth.into_iter().enumerate() {
            let disturbance = if (point, round) == (0, 2) { 9.0 } else { 1.0 };
            tally.add(
                point,
                round,
                Pair { ours: ours * speed * disturbance, peers: peers * speed },
            );
        }
    }
    assert_eq!(tally.suspects(), [1, 2, 5]);
    let rows = tally.rows();
    assert_eq!(
        rows.iter().map(Row::loses).collect::<Vec<_>>(),
        [0, 0, 0, 0, 0, 1].map(|it| it == 1)
    );
    let slower_than = Some(Larger { bytes: 32, ratio: 130.0 / 110.0 });
    assert_eq!(rows[1].against, Some(Against { median_ns: 200.0, ratio: 0.65, slower_than }));
}
