//! Results for a terminal.

use super::tables::{self, Columns, Table};
use super::{against, printable};
use crate::bench::results::Results;

const GAP: &str = "  ";

pub fn text(results: &Results) -> String {
    let Parts { opening, details } =
        if results.peer.is_some() { ratios(results) } else { figures(results) };
    let mut lines = vec![tables::summary(results)];
    lines.extend(opening);
    lines.extend(tables::caveats_in_brief(results).into_iter().flat_map(|it| [String::new(), it]));
    lines.push(String::new());
    lines.extend(tables::facts(results).iter().map(|(label, fact)| format!("  {label:<8} {fact}")));
    lines.extend(details);
    for (heading, caveats) in tables::caveats(results) {
        lines.extend([String::new(), heading.into()]);
        lines.extend(caveats.iter().map(|caveat| format!("  {caveat}")));
    }
    join(&lines)
}

/// What goes before and after the facts about the machine.
struct Parts {
    /// Fits one screen.
    opening: Vec<String>,
    details: Vec<String>,
}

fn figures(results: &Results) -> Parts {
    let full = Columns::full(results);
    let mut details = Vec::new();
    for suite in full.suites() {
        details.extend(section(tables::introduce(suite).0, &full.by_row(suite, 4)));
    }
    details.extend(section(tables::HEADLINES, &Columns::headlines(results).by_run(5)));
    Parts { opening: section("Summary", tables::overview(results).as_slice()), details }
}

fn ratios(results: &Results) -> Parts {
    let all = against::rankings(results);
    if all.is_empty() {
        return Parts { opening: Vec::new(), details: Vec::new() };
    }
    let summary = || section(against::SUMMARY, &[against::summary(&all)]);
    let opening = [summary(), vec![String::new()], against::legend().into()].concat();
    let mut details = section(against::FAMILIES, &[against::families(results, &all)]);
    for ranking in &all {
        let setup = ranking.setup;
        details.extend(section(&format!("{setup}: worst first"), &[ranking.points(true)]));
        let out_of_order = Some(ranking.out_of_order()).filter(|table| !table.lines.is_empty());
        details.extend(section(&format!("{setup}: out of order"), out_of_order.as_slice()));
    }
    // By now the opening has scrolled far away.
    details.extend(summary());
    Parts { opening, details }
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
        front[0] = front[0].max(18);
        front[1] = front[1].max(7);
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
