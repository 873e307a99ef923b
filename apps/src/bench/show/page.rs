//! The report: one page with no script, which fetches nothing.

use super::plot::{self, Pen, Point, Series, Svg, Unit, escape};
use super::tables::{self, Columns, Table, distinct};
use super::units::{self, row_label};
use crate::bench::results::{Kind, Results, Row, Setup};

/// Conduits keep their colours from one report to the next.
const CONDUITS: [&str; 4] = ["smp", "udp", "ofi", "ibv"];

const HEAD: &str = concat!(
    "<!DOCTYPE html>\n<html lang='en'>\n<head>\n<meta charset='utf-8'>\n",
    "<meta name='viewport' content='width=device-width, initial-scale=1'>\n",
    "<meta http-equiv='Content-Security-Policy' content=\"default-src 'none'; style-src 'unsafe-inline'\">\n",
    "<title>Gasline benchmarks</title>\n<style>\n",
    include_str!("page.css"),
    "</style>\n</head>\n<body>\n<h1>Gasline benchmarks</h1>\n",
);

const ABOUT_HEADLINES: &str = "Each conduit with each mode of the progress thread. +PSHM means that \
    ranks on one host use shared memory, and the conduit only between hosts; otherwise the conduit \
    carries everything.";

struct Section<'a> {
    title: &'a str,
    about: &'a str,
    plots: Vec<Svg>,
    tables: Vec<Table>,
}

pub fn page(results: &Results) -> String {
    let (full, headlines) = (Columns::full(results), Columns::headlines(results));
    let of_suite = |suite| {
        let (title, about) = tables::introduce(suite);
        Section { title, about, plots: plots(&full, suite), tables: full.by_row(suite, 8) }
    };
    let mut sections: Vec<_> = full.suites().into_iter().map(of_suite).collect();
    sections.extend((!headlines.rows.is_empty()).then(|| Section {
        title: tables::HEADLINES,
        about: ABOUT_HEADLINES,
        plots: headlines.rows.iter().map(|row| dots(&headlines, &[row])).collect(),
        tables: headlines.by_run(12),
    }));

    let mut html = format!("{HEAD}<p>{}</p>\n<dl>\n", escape(&tables::summary(results)));
    for (label, fact) in tables::facts(results) {
        html += &format!("<dt>{}</dt><dd>{}</dd>\n", escape(label), escape(&fact));
    }
    html += "</dl>\n";
    for (heading, lines) in tables::caveats(results) {
        let items: String =
            lines.iter().map(|line| format!("<li>{}</li>\n", escape(line))).collect();
        html += &format!("<aside class='{heading}'><b>{heading}</b>\n<ul>\n{items}</ul></aside>\n");
    }
    html += "<nav>\n";
    for (index, section) in sections.iter().enumerate() {
        html += &format!("<a href='#s{index}'>{}</a>\n", escape(section.title));
    }
    html += "</nav>\n";
    for (index, Section { title, about, plots, tables }) in sections.iter().enumerate() {
        html += &format!(
            "<h2 id='s{index}'>{}</h2>\n<p>{}</p>\n<div class='plots'>\n{}</div>\n\
             <details><summary>Figures</summary>\n{}</details>\n",
            escape(title),
            escape(about),
            plots.iter().map(Svg::finish).collect::<String>(),
            tables.iter().map(table).collect::<String>(),
        );
    }
    html + "</body>\n</html>\n"
}

/// The round trip of an active message and the bandwidth of puts, side by side.
pub fn picture(results: &Results) -> String {
    let full = Columns::full(results);
    let time = series(&full, "am_medium", |row| Point { value: row.median_ns, tail: None });
    let time =
        plot::by_size("Active message round trip", "median; lower is better", units::time, &time);
    let flow = series(&full, "put_stream", bandwidth);
    let flow = plot::by_size("Put bandwidth", "higher is better", units::bandwidth, &flow);
    let height = time.height().max(flow.height());
    let mut both =
        Svg::new("Latency and bandwidth of each conduit", (2.0 * plot::WIDTH, height + 22.0));
    both.place(0.0, &time);
    both.place(plot::WIDTH, &flow);
    let cpu = results.machine.hosts.first().map_or("", |host| &host.cpu);
    both.text(
        (12.0, height + 12.0),
        "font-size='11'",
        &format!("{}, {cpu}", tables::summary(results)),
    );
    both.finish()
}

fn table(table: &Table) -> String {
    let line = |tag: &str, cells: &[String]| {
        let cell = |(column, text): (usize, &String)| {
            let class = if column < table.labels { " class='label'" } else { "" };
            format!("<{tag}{class}>{}</{tag}>", escape(text))
        };
        format!("<tr>{}</tr>\n", cells.iter().enumerate().map(cell).collect::<String>())
    };
    let pair = |name: &String| format!("<th colspan='2'>{}</th>", escape(name));
    let mut pairs: String = table.pairs.iter().map(pair).collect();
    if !pairs.is_empty() {
        pairs = format!("<tr><th colspan='2'></th>{pairs}</tr>\n");
    }
    let body: String = table.lines.iter().map(|cells| line("td", cells)).collect();
    format!(
        "<table><thead>\n{pairs}{}</thead><tbody>\n{body}</tbody></table>\n",
        line("th", &table.head)
    )
}

/// A colour for each conduit, and a mark for each of its setups.
fn pen(columns: &Columns<'_>, setup: &Setup) -> Pen {
    let setups = || columns.runs.iter().map(|run| run.0);
    let conduits = distinct(CONDUITS.into_iter().chain(setups().map(|it| it.conduit.as_str())));
    let colour = conduits.iter().position(|name| *name == setup.conduit).unwrap_or(0);
    let place = setups().filter(|it| it.conduit == setup.conduit).position(|it| it == setup);
    Pen { colour, mark: colour + place.unwrap_or(0) }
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
        pen: pen(columns, setup),
        points: keys.iter().filter_map(|key| Some((key.1, point(rows.get(key)?)))).collect(),
    });
    all.filter(|series| !series.points.is_empty()).collect()
}

/// Plots by size where a name has several sizes, and then the other rows.
fn plots(columns: &Columns<'_>, suite: &str) -> Vec<Svg> {
    let rows = || columns.rows.iter().copied().filter(|row| row.suite == suite);
    let (mut plots, mut rates, mut single) = (Vec::new(), Vec::new(), Vec::new());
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
            lines.push((label, pen(columns, setup), point));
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
