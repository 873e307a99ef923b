//! The ratios between two files of results.

use std::collections::HashMap;
use std::path::Path;

use super::tables::{self, Table, figure};
use super::text::{join, section};
use super::units::{self, row_label};
use crate::bench::Result;
use crate::bench::results::{Results, Row, Run};

pub fn comparison(files: [(&Path, &Results); 2]) -> Result<String> {
    let mut lines = Vec::new();
    for (letter, (path, results)) in ["A", "B"].into_iter().zip(files) {
        lines.push(format!("{letter}: {}: {}", path.display(), tables::summary(results)));
        let host = results.machine.hosts.first().map(tables::describe);
        lines
            .extend(host.into_iter().chain(tables::warnings(results)).map(|it| format!("   {it}")));
    }
    lines.push("B/A is the ratio of the median times, so below 1 B is faster.".into());

    let [(_, a), (_, b)] = files;
    let mut ratios = Vec::new();
    for (first, second) in pairs(&a.runs, &b.runs) {
        let theirs: HashMap<_, _> = second.rows.iter().map(|row| (row.key(), row)).collect();
        let line = |row: &Row| {
            let other = theirs.get(&row.key())?;
            let ratio = other.median_ns / row.median_ns;
            ratios.push(ratio);
            Some(vec![row_label(row.key()), figure(row), figure(other), units::ratio(ratio)])
        };
        let table = Table {
            pairs: Vec::new(),
            labels: 1,
            head: ["", "A", "B", "B/A"].map(String::from).into(),
            lines: first.rows.iter().filter_map(line).collect(),
        };
        let title = if first.setup == second.setup {
            first.setup.to_string()
        } else {
            format!("A: {}; B: {}", first.setup, second.setup)
        };
        if !table.lines.is_empty() {
            lines.extend(section(&title, &[table]));
        }
    }
    if ratios.is_empty() {
        let [a, b] = files.map(|(path, _)| path.display());
        return Err(format!("{a} and {b} have no row in common; measure both alike").into());
    }
    let mean = units::geometric_mean(ratios.iter().copied());
    lines.push(String::new());
    lines.push(format!("Geometric mean of {} ratios: {}", ratios.len(), units::ratio(mean)));
    let [in_a, in_b] =
        [a, b].map(|all| all.runs.iter().map(|run| run.rows.len()).sum::<usize>() - ratios.len());
    if in_a + in_b > 0 {
        lines.push(format!("Rows with no counterpart: {in_a} in A and {in_b} in B"));
    }
    Ok(join(&lines))
}

/// The runs with the same setup. If there are none, the setups are what is being compared.
fn pairs<'a>(a: &'a [Run], b: &'a [Run]) -> Vec<(&'a Run, &'a Run)> {
    let twin = |run: &'a Run| Some((run, b.iter().find(|other| other.setup == run.setup)?));
    let same: Vec<_> = a.iter().filter_map(twin).collect();
    if same.is_empty() { a.first().zip(b.first()).into_iter().collect() } else { same }
}
