//! The report's page.

use gasline_report::html::{Page, Section};

use super::against;
use super::plot::{self, Point, Series, Svg, Unit};
use super::tables::{self, Columns, distinct};
use super::units::{self, row_label};
use crate::bench::results::{Kind, Results, Row};

const ABOUT_HEADLINES: &str = "Each conduit with each mode of the progress thread. +PSHM means that \
    ranks on one host use shared memory, and the conduit only between hosts; otherwise the conduit \
    carries everything.";

fn figures(results: &Results) -> Vec<Section> {
    let full = Columns::full(results);
    let headlines = Columns::headlines(results);
    let of_suite = |suite| {
        let (title, about) = tables::introduce(suite);
        Section::new(title, about, plots(&full, suite), full.by_row(suite, 8))
    };
    let mut sections: Vec<_> = full.suites().into_iter().map(of_suite).collect();
    if !headlines.rows.is_empty() {
        let plots = headlines.rows.iter().map(|row| dots(&headlines, &[row])).collect();
        sections.push(Section::new(
            tables::HEADLINES,
            ABOUT_HEADLINES,
            plots,
            headlines.by_run(12),
        ));
    }
    sections
}

fn ratios(results: &Results) -> Vec<Section> {
    let all = against::rankings(results);
    let about = format!("{}. {}", against::SUMMARY, against::legend().join(" "));
    let plots = vec![against::curves(&all), against::worst(&all)];
    let tables = vec![against::summary(&all), against::families(results, &all)];
    let mut sections = vec![Section::new("Summary", &about, plots, tables).open()];
    for ranking in &all {
        let plots = vec![against::worst(std::slice::from_ref(ranking)), ranking.family_plot()];
        let mut tables = vec![ranking.out_of_order(), ranking.points(false)];
        tables.retain(|table| !table.lines.is_empty());
        let about =
            "The figures list any sizes that are out of order, and then every point, worst first.";
        sections.push(Section::new(&ranking.setup.to_string(), about, plots, tables));
    }
    let plots = against::by_size(results, &all);
    if !plots.is_empty() {
        sections.push(Section::new("By size", "The rows that have many sizes.", plots, Vec::new()));
    }
    sections
}

pub fn page(results: &Results) -> String {
    let sections = if results.peer.is_some() { ratios(results) } else { figures(results) };
    let facts = tables::facts(results);
    let asides = tables::caveats(results).collect();
    Page { title: "Gasline benchmarks", summary: tables::summary(results), facts, asides, sections }
        .finish()
}

/// The round trip of an active message and the bandwidth of puts, or the ratios to a peer.
pub fn picture(results: &Results) -> String {
    if results.peer.is_some() {
        let all = against::rankings(results);
        let plots = [against::curves(&all), against::worst(&all)];
        return side_by_side(results, against::SUMMARY, plots);
    }
    let full = Columns::full(results);
    let time = series(&full, "am_medium", |row| Point { value: row.median_ns, tail: None });
    let time =
        plot::by_size("Active message round trip", "median; lower is better", units::time, &time);
    let flow = series(&full, "put_stream", bandwidth);
    let flow = plot::by_size("Put bandwidth", "higher is better", units::bandwidth, &flow);
    side_by_side(results, "Latency and bandwidth of each conduit", [time, flow])
}

fn side_by_side(results: &Results, title: &str, [left, right]: [Svg; 2]) -> String {
    let height = left.height().max(right.height());
    let mut both = Svg::new(title, (2.0 * plot::WIDTH, height + 22.0));
    both.place(0.0, &left);
    both.place(plot::WIDTH, &right);
    let cpu = results.machine.hosts.first().map_or("", |host| &host.cpu);
    both.text(
        (12.0, height + 12.0),
        "font-size='11'",
        &format!("{}, {cpu}", tables::summary(results)),
    );
    both.finish()
}

fn latency(row: &Row) -> Point {
    Point { value: row.median_ns, tail: Some(row.p99_ns) }
}

fn rate(row: &Row) -> Point {
    Point { value: row.per_second(), tail: None }
}

fn bandwidth(row: &Row) -> Point {
    Point { value: row.bytes_per_second(), tail: None }
}

fn series(columns: &Columns<'_>, name: &str, point: impl Fn(&Row) -> Point) -> Vec<Series> {
    let mut keys: Vec<_> = columns.rows.iter().map(|row| row.key()).collect();
    keys.retain(|key| key.0 == name && key.1 > 0);
    keys.sort_unstable();
    let all = columns.runs.iter().map(|(setup, rows)| Series {
        label: columns.label(setup),
        pen: columns.pen(setup),
        points: keys.iter().filter_map(|key| Some((key.1, point(rows.get(key)?)))).collect(),
    });
    all.filter(|series| !series.points.is_empty()).collect()
}

/// Plots by size where a name has several sizes, and then the other rows.
fn plots(columns: &Columns<'_>, suite: &str) -> Vec<Svg> {
    let rows = || columns.rows.iter().copied().filter(|row| row.suite == suite);
    let mut plots = Vec::new();
    let mut rates = Vec::new();
    let mut single = Vec::new();
    for name in distinct(rows().map(|row| row.name.as_str())) {
        let named: Vec<_> = rows().filter(|row| row.name == name).collect();
        let by_size = |subtitle, unit: Unit, point: fn(&Row) -> Point| {
            plot::by_size(name, subtitle, unit, &series(columns, name, point))
        };
        match named[..] {
            [row] => single.push(row),
            _ if named[0].kind == Kind::Latency => {
                plots.push(by_size(
                    "median time, and p99 dashed; lower is better",
                    units::time,
                    latency,
                ));
            }
            _ => {
                plots.push(by_size("bandwidth; higher is better", units::bandwidth, bandwidth));
                rates.push(by_size("message rate; higher is better", units::rate, rate));
            }
        }
    }
    plots.extend(rates);
    let together =
        |a: &&Row, b: &&Row| b.versus.is_some() && (a.kind, a.bytes) == (b.kind, b.bytes);
    plots.extend(single.chunk_by(together).map(|rows| dots(columns, rows)));
    plots
}

/// `rows`, which are of one kind and size, in each run.
fn dots(columns: &Columns<'_>, rows: &[&Row]) -> Svg {
    let is_time = rows[0].kind == Kind::Latency;
    let mut lines = Vec::new();
    for (setup, found) in &columns.runs {
        for row in rows.iter().filter_map(|row| found.get(&row.key())) {
            let mut label = columns.label(setup);
            if rows.len() > 1 {
                label = format!("{label}, {}", row.name);
            }
            let point =
                Point { value: tables::main_figure(row).0, tail: is_time.then_some(row.p99_ns) };
            lines.push((label, columns.pen(setup), point));
        }
    }
    let title: Vec<_> = rows.iter().map(|row| row_label(row.key())).collect();
    let subtitle = if is_time {
        "median time, with a line to p99; lower is better"
    } else {
        "higher is better"
    };
    plot::dots(&title.join(", "), subtitle, tables::main_figure(rows[0]).1, &lines)
}
