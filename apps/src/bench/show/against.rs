//! The tables and plots of a comparison with another library.

use super::plot::{self, Pen, Point, Series, Svg};
use super::tables::{Columns, Table, distinct};
use super::units::{self, geometric_mean, row_label};
use crate::bench::results::{Against, Larger, Results, Row, Setup};

/// The points that a plot of the worst ones names.
const WORST_SHOWN: usize = 20;

/// The fewest sizes for which a row gets a plot of its own.
const SIZES_PLOTTED: usize = 6;

/// The characters on each side of a bar's middle, and those for a factor of two.
const BAR_REACH: usize = 10;
const BAR_PER_DOUBLING: f64 = 3.0;

pub const SUMMARY: &str = "Gasline's time over the peer's; below 1, Gasline is faster";
pub const FAMILIES: &str = "Geometric mean and worst point of each family of calls";

/// What the summary's two counts mean.
pub fn legend() -> [String; 2] {
    let floor = Against::FLOOR_NS;
    [
        format!(
            "A point loses if its ratio is over {} and it is over {floor} ns slower.",
            Against::MARGIN
        ),
        format!(
            "It is out of order if it takes over {} times as long as a larger size, and {floor} ns more.",
            Larger::MARGIN
        ),
    ]
}

/// A row that was timed on both libraries.
#[derive(Clone, Copy)]
struct Entry<'a> {
    row: &'a Row,
    against: &'a Against,
}

/// The points of one conduit, worst first.
pub struct Ranking<'a> {
    pub setup: &'a Setup,
    label: String,
    pen: Pen,
    entries: Vec<Entry<'a>>,
}

pub fn rankings(results: &Results) -> Vec<Ranking<'_>> {
    let columns = Columns::new(&results.runs);
    let mut all = Vec::new();
    for run in &results.runs {
        let mut entries: Vec<_> = run
            .rows
            .iter()
            .filter_map(|row| Some(Entry { row, against: row.against.as_ref()? }))
            .collect();
        entries.sort_by(|a, b| b.against.ratio.total_cmp(&a.against.ratio));
        let setup = &run.setup;
        all.push(Ranking { setup, label: columns.label(setup), pen: columns.pen(setup), entries });
    }
    all.retain(|ranking| !ranking.entries.is_empty());
    all
}

fn mean(entries: &[Entry<'_>]) -> f64 {
    geometric_mean(entries.iter().map(|entry| entry.against.ratio))
}

fn point(ratio: f64) -> Point {
    Point { value: ratio, tail: None }
}

fn table(labels: usize, head: &[&str], lines: Vec<Vec<String>>) -> Table {
    Table { pairs: Vec::new(), labels, head: head.iter().map(|it| (*it).into()).collect(), lines }
}

/// A line for each conduit.
pub fn summary(all: &[Ranking<'_>]) -> Table {
    let line = |ranking: &Ranking<'_>| {
        let entries = &ranking.entries;
        vec![
            ranking.label.clone(),
            entries.len().to_string(),
            units::ratio(mean(entries)),
            units::ratio(entries[0].against.ratio),
            entries.iter().filter(|entry| entry.row.loses()).count().to_string(),
            ranking.out_of_order().lines.len().to_string(),
        ]
    };
    let head = ["conduit", "points", "geometric mean", "worst", "lose", "out of order"];
    table(1, &head, all.iter().map(line).collect())
}

/// A line for each family, and two columns for each conduit.
pub fn families(results: &Results, all: &[Ranking<'_>]) -> Table {
    let rows = Columns::new(&results.runs).rows;
    let line = |family: &str| {
        let figures = all.iter().flat_map(|ranking| match &ranking.family(family)[..] {
            [] => ["-".into(), "-".into()],
            entries => [mean(entries), entries[0].against.ratio].map(units::ratio),
        });
        let points = rows.iter().filter(|row| row.suite == family).count();
        [family.into(), points.to_string()].into_iter().chain(figures).collect()
    };
    let lines = distinct(rows.iter().map(|row| row.suite.as_str())).into_iter().map(line).collect();
    let head = [vec!["", "points"], ["mean", "worst"].repeat(all.len())].concat();
    Table { pairs: all.iter().map(|it| it.label.clone()).collect(), ..table(1, &head, lines) }
}

/// Each conduit's ratios as a curve, worst first.
pub fn curves(all: &[Ranking<'_>]) -> Svg {
    let series = |ranking: &Ranking<'_>| Series {
        label: format!("{} {}", ranking.label, units::ratio(mean(&ranking.entries))),
        pen: ranking.pen,
        points: (0..).zip(ranking.entries.iter().map(|it| point(it.against.ratio))).collect(),
    };
    let subtitle = "Gasline's time over the peer's, with geometric means; lower is better";
    plot::ranked("All points, worst first", subtitle, &all.iter().map(series).collect::<Vec<_>>())
}

/// The worst points of all conduits together.
pub fn worst(all: &[Ranking<'_>]) -> Svg {
    let mut dots = Vec::new();
    for ranking in all {
        for Entry { row, against } in &ranking.entries {
            let conduit =
                if all.len() > 1 { format!("{}: ", ranking.label) } else { String::new() };
            dots.push((conduit + &row_label(row.key()), ranking.pen, point(against.ratio)));
        }
    }
    dots.sort_by(|a, b| b.2.value.total_cmp(&a.2.value));
    dots.truncate(WORST_SHOWN);
    plot::dots("The worst points", "Gasline's time over the peer's", units::ratio, &dots)
}

/// The ratio by size, for the rows that have many sizes.
pub fn by_size(results: &Results, all: &[Ranking<'_>]) -> Vec<Svg> {
    let plot = |name: &str| {
        let series = |ranking: &Ranking<'_>| {
            let sized = ranking.entries.iter().filter(|it| it.row.name == name && it.row.bytes > 0);
            let mut points: Vec<_> =
                sized.map(|it| (it.row.bytes, point(it.against.ratio))).collect();
            points.sort_by_key(|point| point.0);
            Series { label: ranking.label.clone(), pen: ranking.pen, points }
        };
        let series: Vec<_> = all.iter().map(series).collect();
        let has_many = series.iter().any(|it| it.points.len() >= SIZES_PLOTTED);
        let subtitle = "Gasline's time over the peer's; lower is better";
        has_many.then(|| plot::by_size(name, subtitle, units::ratio, &series))
    };
    let rows = results.runs.iter().flat_map(|run| &run.rows);
    distinct(rows.map(|row| row.name.as_str())).into_iter().filter_map(plot).collect()
}

impl<'a> Ranking<'a> {
    fn family(&self, family: &str) -> Vec<Entry<'a>> {
        self.entries.iter().copied().filter(|entry| entry.row.suite == family).collect()
    }

    /// Every point. With `bars`, each has its ratio drawn in characters.
    pub fn points(&self, bars: bool) -> Table {
        let line = |Entry { row, against }: &Entry<'_>| {
            let mut line = vec![
                row_label(row.key()),
                units::time(row.median_ns),
                units::time(against.median_ns),
                units::ratio(against.ratio),
                if row.loses() { "loses".into() } else { String::new() },
            ];
            line.extend(bars.then(|| bar(against.ratio)));
            line
        };
        let head = ["", "Gasline", "peer", "ratio", "", "faster | slower    "];
        table(1, &head[..5 + usize::from(bars)], self.entries.iter().map(line).collect())
    }

    /// The sizes that are slower than a larger one, worst first.
    pub fn out_of_order(&self) -> Table {
        let with_larger =
            |entry: &Entry<'a>| Some((entry.row, entry.against.slower_than.as_ref()?));
        let mut found: Vec<_> = self.entries.iter().filter_map(with_larger).collect();
        found.sort_by(|a, b| b.1.ratio.total_cmp(&a.1.ratio));
        let line = |(row, larger): (&Row, &Larger)| {
            let time = units::time(row.median_ns);
            vec![row_label(row.key()), time, units::size(larger.bytes), units::ratio(larger.ratio)]
        };
        table(1, &["", "Gasline", "slower than", "by"], found.into_iter().map(line).collect())
    }

    /// The geometric mean of each family, worst first.
    pub fn family_plot(&self) -> Svg {
        let dot = |family: &str| {
            let entries = self.family(family);
            (family.to_owned(), self.pen, point(mean(&entries)))
        };
        let families = distinct(self.entries.iter().map(|entry| entry.row.suite.as_str()));
        let mut dots: Vec<_> = families.into_iter().map(dot).collect();
        dots.sort_by(|a, b| b.2.value.total_cmp(&a.2.value));
        plot::dots("Families of calls", "geometric mean of the ratios", units::ratio, &dots)
    }
}

/// A bar that runs left from its middle for a ratio below 1, and right for one above.
fn bar(ratio: f64) -> String {
    let length = ((ratio.log2().abs() * BAR_PER_DOUBLING).round() as usize).min(BAR_REACH);
    let [left, right] = [ratio < 1.0, ratio > 1.0].map(|on| "#".repeat(length * usize::from(on)));
    format!("{left:>BAR_REACH$}|{right:<BAR_REACH$}")
}
