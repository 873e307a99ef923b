//! The tables and facts that the terminal and the page both show.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;

pub use gasline_report::html::Table;

use super::plot::Pen;
use super::units::{self, row_label};
use crate::bench::results::{Host, Key, Kind, Results, Row, Run, Setup};
use crate::bench::suites::SUITES;

/// The most hosts that are described.
const HOSTS_SHOWN: usize = 4;

/// Conduits keep their colours from one report to the next.
const CONDUITS: [&str; 4] = ["smp", "udp", "ofi", "ibv"];

/// The rows that the overview shows, if there are too many to show all.
const OVERVIEW: [&str; 12] = [
    "am_short",
    "put",
    "get",
    "am_short_stream",
    "am_medium_stream",
    "put_stream",
    "get_stream",
    "fetch_add",
    "barrier",
    "allreduce",
    "busy_am",
    "gups",
];

/// `items` without repeats, in their order.
pub fn distinct<T: Eq + Hash + Copy>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut seen = HashSet::new();
    items.into_iter().filter(|item| seen.insert(*item)).collect()
}

/// Runs side by side.
pub struct Columns<'a> {
    pub runs: Vec<(&'a Setup, HashMap<Key<'a>, &'a Row>)>,
    /// One row for each key that any run has.
    pub rows: Vec<&'a Row>,
}

impl<'a> Columns<'a> {
    pub fn new(runs: impl IntoIterator<Item = &'a Run>) -> Self {
        let mut runs: Vec<_> = runs.into_iter().collect();
        let index =
            |run: &&'a Run| (&run.setup, run.rows.iter().map(|row| (row.key(), row)).collect());
        let indexed = runs.iter().map(index).collect();
        // A run that was cut short has gaps, so the longest gives the order.
        runs.sort_by_key(|run| std::cmp::Reverse(run.rows.len()));
        let mut seen = HashSet::new();
        let rows = runs.iter().flat_map(|run| &run.rows).filter(|row| seen.insert(row.key()));
        Self { runs: indexed, rows: rows.collect() }
    }

    /// The runs that took on every row.
    pub fn full(results: &'a Results) -> Self {
        Self::new(results.runs.iter().filter(|run| run.full))
    }

    /// Every run, with only the rows that were measured in every setup.
    pub fn headlines(results: &'a Results) -> Self {
        let rows = Self::new(results.runs.iter().filter(|run| !run.full)).rows;
        Self { rows, ..Self::new(&results.runs) }
    }

    pub fn suites(&self) -> Vec<&'a str> {
        distinct(self.rows.iter().map(|row| row.suite.as_str()))
    }

    /// A short name for a run: its conduit, and what sets it apart from others of that conduit.
    pub fn label(&self, setup: &Setup) -> String {
        let others = || self.runs.iter().map(|run| run.0).filter(|it| it.conduit == setup.conduit);
        let mut label = setup.conduit.clone();
        if others().any(|other| other.pshm != setup.pshm) && setup.pshm {
            label += "+PSHM";
        }
        if others().any(|other| other.progress != setup.progress) {
            label = format!("{label} {}", setup.progress);
        }
        label
    }

    /// A colour for each conduit, and a mark for each of its setups.
    pub fn pen(&self, setup: &Setup) -> Pen {
        let setups = || self.runs.iter().map(|run| run.0);
        let conduits = distinct(CONDUITS.into_iter().chain(setups().map(|it| it.conduit.as_str())));
        let colour = conduits.iter().position(|name| *name == setup.conduit).unwrap_or(0);
        let place = setups().filter(|it| it.conduit == setup.conduit).position(|it| it == setup);
        Pen { colour, mark: colour + place.unwrap_or(0) }
    }

    /// The tables of one suite, with up to `width` runs in each.
    pub fn by_row(&self, suite: &str, width: usize) -> Vec<Table> {
        let in_suite = || self.rows.iter().filter(|row| row.suite == suite);
        let mut tables = Vec::new();
        for kind in distinct(in_suite().map(|row| row.kind)) {
            let figures =
                if kind == Kind::Rate { ["rate", "bandwidth"] } else { ["median", "p99"] };
            for runs in self.runs.chunks(width) {
                let head = ["", "size"].into_iter().chain(figures.repeat(runs.len()));
                let lines = |row: &&Row| {
                    let cells = runs.iter().flat_map(|run| pair(run.1.get(&row.key()).copied()));
                    let size = if row.bytes == 0 { String::new() } else { units::size(row.bytes) };
                    let ratios = runs.iter().flat_map(|run| [ratio(&run.1, row), String::new()]);
                    let ratios = ["  ratio".into(), String::new()].into_iter().chain(ratios);
                    let line = [row.name.clone(), size].into_iter().chain(cells).collect();
                    [Some(line), row.versus.is_some().then(|| ratios.collect())]
                        .into_iter()
                        .flatten()
                };
                tables.push(Table {
                    pairs: runs.iter().map(|run| self.label(run.0)).collect(),
                    labels: 1,
                    head: head.map(String::from).collect(),
                    lines: in_suite().filter(|row| row.kind == kind).flat_map(lines).collect(),
                });
            }
        }
        tables
    }

    /// Tables with a line for each run, and up to `width` rows in each.
    pub fn by_run(&self, width: usize) -> Vec<Table> {
        let table = |rows: &[&Row]| {
            let head = ["conduit", "PSHM", "progress"].map(String::from).into_iter();
            let line = |(setup, found): &(&Setup, HashMap<_, &Row>)| {
                let pshm = if setup.pshm { "on" } else { "off" };
                let cell = |row: &&Row| found.get(&row.key()).map_or("-".into(), |row| figure(row));
                let labels = [&setup.conduit, pshm, &setup.progress].map(String::from);
                labels.into_iter().chain(rows.iter().map(cell)).collect()
            };
            Table {
                pairs: Vec::new(),
                labels: 3,
                head: head.chain(rows.iter().map(|row| row_label(row.key()))).collect(),
                lines: self.runs.iter().map(line).collect(),
            }
        };
        self.rows.chunks(width).map(table).collect()
    }
}

/// A table that fits a screen: the first setup of each conduit, and one size of the main rows.
pub fn overview(results: &Results) -> Option<Table> {
    let mut seen = HashSet::new();
    let firsts = results.runs.iter().filter(|run| run.full && seen.insert(&run.setup.conduit));
    let columns = Columns::new(firsts);
    let mut names = distinct(columns.rows.iter().map(|row| row.name.as_str()));
    names.sort_by_key(|name| OVERVIEW.iter().position(|main| main == name).unwrap_or(usize::MAX));
    let line = |name: &str| {
        let sizes = columns.rows.iter().filter(|row| row.name == name);
        // Latency shows best at the smallest size, and bandwidth at the largest.
        let row =
            sizes.min_by_key(|row| if row.kind == Kind::Rate { !row.bytes } else { row.bytes })?;
        let cells = columns
            .runs
            .iter()
            .map(|run| run.1.get(&row.key()).map_or("-".into(), |it| figure(it)));
        Some([row_label(row.key())].into_iter().chain(cells).collect())
    };
    let labels = columns.runs.iter().map(|run| columns.label(run.0));
    (!names.is_empty()).then(|| Table {
        pairs: Vec::new(),
        labels: 1,
        head: [String::new()].into_iter().chain(labels).collect(),
        lines: names.into_iter().take(OVERVIEW.len()).filter_map(line).collect(),
    })
}

/// A run's figure for `row`, over its figure for the row that `row` was timed against.
fn ratio(run: &HashMap<Key<'_>, &Row>, row: &Row) -> String {
    let figure = |name: &str| run.get(&(name, row.bytes)).map(|row| main_figure(row).0);
    let both = figure(&row.name).zip(row.versus.as_deref().and_then(figure));
    both.map_or("-".into(), |(own, other)| units::ratio(own / other))
}

fn pair(row: Option<&Row>) -> [String; 2] {
    match row {
        None => ["-".into(), "-".into()],
        Some(row) if row.kind == Kind::Latency => [row.median_ns, row.p99_ns].map(units::time),
        Some(row) if row.bytes == 0 => [units::rate(row.per_second()), String::new()],
        Some(row) => [units::rate(row.per_second()), units::bandwidth(row.bytes_per_second())],
    }
}

/// The one figure that says most about a row, and the way to write it.
pub fn main_figure(row: &Row) -> (f64, fn(f64) -> String) {
    match row.kind {
        Kind::Latency => (row.median_ns, units::time),
        Kind::Rate if row.bytes < 1024 => (row.per_second(), units::rate),
        Kind::Rate => (row.bytes_per_second(), units::bandwidth),
    }
}

pub fn figure(row: &Row) -> String {
    let (value, write) = main_figure(row);
    write(value)
}

/// The title of a suite and what to say about it. It may be one of another release's.
pub fn introduce(suite: &str) -> (&str, &str) {
    SUITES.iter().find(|it| it.name == suite).map_or((suite, ""), |it| (it.title, it.about))
}

fn count(number: impl Into<u64>, noun: &str) -> String {
    let number = number.into();
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// The release, the size of the job and the date.
pub fn summary(results: &Results) -> String {
    let Results { version, started, settings, machine, .. } = results;
    let ranks = count(settings.ranks, "rank");
    let hosts = count(machine.hosts.len() as u64, "host");
    let peer = results.peer.as_ref().map_or(String::new(), |peer| format!(" against {peer}"));
    format!("Gasline {version}{peer}, {ranks} on {hosts}, {started}")
}

pub fn describe(host: &Host) -> String {
    let Host { name, cpu, system, .. } = host;
    let memory = host.memory_bytes as f64 / f64::from(1 << 30);
    let gpus: String = distinct(&host.devices).iter().map(|gpu| format!(", {gpu}")).collect();
    format!("{name}: {cpu}, {}, {memory:.1} GiB, {system}{gpus}", count(host.cpus, "CPU"))
}

/// Where and how the results were measured, each with a label.
pub fn facts(results: &Results) -> Vec<(&str, String)> {
    let hosts = &results.machine.hosts;
    let settings = &results.settings;
    let mut facts: Vec<_> =
        hosts.iter().take(HOSTS_SHOWN).map(|it| ("host", describe(it))).collect();
    if hosts.len() > HOSTS_SHOWN {
        facts.push(("host", format!("and {} more", hosts.len() - HOSTS_SHOWN)));
    }
    for conduit in distinct(results.runs.iter().map(|run| run.setup.conduit.as_str())) {
        let found =
            hosts.first().and_then(|host| host.conduits.iter().find(|it| it.name == conduit));
        facts.extend(found.map(|found| (conduit, one_line(&found.detail))));
    }
    let variables = settings.variables.iter().map(|(name, value)| format!("{name}={value}"));
    let words = variables.chain(["gasline bench".into()]).chain(settings.arguments.iter().cloned());
    facts.push(("command", words.collect::<Vec<_>>().join(" ")));
    facts
}

/// A conduit's account of itself, or an error, may have several lines.
fn one_line(text: &str) -> String {
    text.lines().collect::<Vec<_>>().join("; ")
}

/// Reasons to doubt the figures.
pub fn warnings(results: &Results) -> Vec<String> {
    let hosts = || results.machine.hosts.iter();
    let crowded = hosts().find(|host| host.ranks > host.cpus).map(|host| {
        format!("{} ranks shared {} on {}", host.ranks, count(host.cpus, "CPU"), host.name)
    });
    let busy = hosts().find(|host| host.load > host.cpus.saturating_sub(host.ranks));
    let busy =
        busy.map(|it| format!("{} was busy with {}", it.name, count(it.load, "other thread")));
    let debug = (!results.optimised).then(|| "this is a debug build; build with --release".into());
    [debug, crowded, busy].into_iter().flatten().collect()
}

/// What was measured badly or not at all, under headings.
pub fn caveats(results: &Results) -> impl Iterator<Item = (&'static str, Vec<String>)> {
    let [skipped, failed] = [&results.skipped, &results.failed]
        .map(|all| all.iter().map(|it| format!("{}: {}", it.what, one_line(&it.why))).collect());
    let all = [("Warnings", warnings(results)), ("Skipped", skipped), ("Failed", failed)];
    all.into_iter().filter(|(_, lines)| !lines.is_empty())
}

/// One line that counts the [`caveats`], if there are any.
pub fn caveats_in_brief(results: &Results) -> Option<String> {
    let counts = caveats(results)
        .map(|(heading, lines)| format!("{} ({})", heading.to_lowercase(), lines.len()));
    let counts: Vec<_> = counts.collect();
    (!counts.is_empty()).then(|| format!("Listed at the end: {}.", counts.join(", ")))
}

pub const HEADLINES: &str = "Medians in each setup";
