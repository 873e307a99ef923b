//! Results for a terminal.

use super::printable;
use super::tables::{self, Columns, Table};
use crate::bench::results::Results;

const GAP: &str = "  ";

pub fn text(results: &Results) -> String {
    let mut lines = vec![tables::summary(results)];
    lines.extend(tables::facts(results).iter().map(|(label, fact)| format!("  {label:<8} {fact}")));
    let full = Columns::full(results);
    for suite in full.suites() {
        lines.extend(section(tables::introduce(suite).0, &full.by_row(suite, 4)));
    }
    lines.extend(section(tables::HEADLINES, &Columns::headlines(results).by_run(5)));
    for (heading, caveats) in tables::caveats(results) {
        lines.extend([String::new(), heading.into()]);
        lines.extend(caveats.iter().map(|caveat| format!("  {caveat}")));
    }
    join(&lines)
}

pub fn join(lines: &[String]) -> String {
    lines.iter().map(|line| printable(line.trim_end()) + "\n").collect()
}

/// The lines of `tables` under a title, each after an empty line.
pub fn section(title: &str, tables: &[Table]) -> Vec<String> {
    let mut lines = Vec::new();
    for (index, table) in tables.iter().enumerate() {
        lines.push(String::new());
        lines.extend((index == 0).then(|| title.into()));
        lines.extend(aligned(table));
    }
    lines
}

fn aligned(table: &Table) -> Vec<String> {
    let all = || std::iter::once(&table.head).chain(&table.lines);
    let width = |column: usize| all().map(|line| line[column].chars().count()).max().unwrap_or(0);
    let mut widths: Vec<_> = (0..table.head.len()).map(width).collect();
    let mut lines = Vec::new();
    if !table.pairs.is_empty() {
        // The same least widths line up the tables of all suites.
        let (front, figures) = widths.split_at_mut(2);
        (front[0], front[1]) = (front[0].max(18), front[1].max(7));
        let mut line = " ".repeat(front[0] + front[1] + 2 * GAP.len());
        for (name, pair) in table.pairs.iter().zip(figures.chunks_mut(2)) {
            pair[1] = pair[1].max(9);
            pair[0] = pair[0].max(9).max(name.chars().count().saturating_sub(pair[1]));
            let span = pair[0] + pair[1] + GAP.len() - 1;
            line += &format!("{GAP} {:-^span$}", format!(" {name} "));
        }
        lines.push(line);
    }
    let cell = |(column, (cell, &width)): (usize, (&String, &usize))| {
        if column < table.labels {
            format!("{GAP}{cell:<width$}")
        } else {
            format!("{GAP}{cell:>width$}")
        }
    };
    lines.extend(all().map(|line| line.iter().zip(&widths).enumerate().map(cell).collect()));
    lines
}
