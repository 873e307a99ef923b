//! Merging what ranks are waiting for into a few lines.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::message::Answer;

/// Beyond this many lines, those that differ only in the ranks that they name are merged.
const MAX_DETAILED_LINES: usize = 12;
const MAX_LINES: usize = 24;
const MAX_HOSTS: usize = 4;
const MAX_RANGES: usize = 8;

/// Names ascending ranks, as in `rank 2` or `ranks 0-3, 7`.
pub fn name_ranks(ranks: impl IntoIterator<Item = u32>) -> String {
    let mut ranges: Vec<(u32, u32)> = Vec::new();
    for rank in ranks {
        match ranges.last_mut() {
            Some((_, last)) if *last + 1 == rank => *last = rank,
            _ => ranges.push((rank, rank)),
        }
    }
    if let [(first, last)] = ranges[..]
        && first == last
    {
        return format!("rank {first}");
    }
    let name = |&(first, last): &(u32, u32)| {
        if first == last { first.to_string() } else { format!("{first}-{last}") }
    };
    let list = ranges.iter().take(MAX_RANGES).map(name).collect::<Vec<_>>().join(", ");
    match ranges.iter().skip(MAX_RANGES).map(|(first, last)| last - first + 1).sum() {
        0u32 => format!("ranks {list}"),
        more => format!("ranks {list} and {more} more"),
    }
}

/// Names the first few of some hosts.
pub fn name_hosts<'a>(hosts: impl IntoIterator<Item = &'a str>) -> String {
    let mut hosts = hosts.into_iter();
    let named = hosts.by_ref().take(MAX_HOSTS).collect::<Vec<_>>().join(", ");
    if hosts.next().is_some() { named + " and other hosts" } else { named }
}

/// How long ranks may read debugging information without one of them finishing.
const LOOKING_UP: Duration = Duration::from_secs(5);

/// The answers so far to one request for a report.
#[derive(Default)]
pub struct Report {
    lines: BTreeMap<String, BTreeSet<u32>>,
    pub awaited: BTreeSet<u32>,
    /// The ranks that have answered, and are looking up the program's lines.
    looking: BTreeSet<u32>,
}

impl Report {
    pub fn add(&mut self, rank: u32, line: &str) {
        self.lines.entry(line.into()).or_default().insert(rank);
    }

    /// Takes the answer of `rank`, and says whether it was awaited.
    pub fn answer(&mut self, rank: u32, Answer { lines, has_more }: &Answer) -> bool {
        let is_first = self.awaited.remove(&rank);
        if !is_first && !self.looking.remove(&rank) {
            return false;
        }
        self.looking.extend(has_more.then_some(rank));
        lines.iter().for_each(|line| self.add(rank, line));
        if is_first && lines.is_empty() {
            self.add(rank, "nothing is pending: it is computing, or waiting on its own condition");
        }
        true
    }

    /// How long to wait for the next answer, if a first one may take `usual`.
    pub fn patience(&self, usual: Duration) -> Duration {
        match (self.looking.is_empty(), self.awaited.is_empty()) {
            (false, _) => LOOKING_UP,
            (true, false) => usual,
            (true, true) => Duration::ZERO,
        }
    }

    /// One line for each distinct answer, in the order of the ranks.
    pub fn merge(mut self) -> Vec<String> {
        if !self.awaited.is_empty() {
            let silent = "no answer (stopped, or computing with no progress thread)";
            self.lines.insert(silent.into(), self.awaited.clone());
        }
        if self.lines.len() > MAX_DETAILED_LINES {
            for (line, ranks) in std::mem::take(&mut self.lines) {
                self.lines.entry(without_ranks(line)).or_default().extend(ranks);
            }
        }
        let mut groups: Vec<_> = self.lines.into_iter().collect();
        // If some must go, keep the ranks that are silent, and then the commonest answers.
        groups.sort_by_key(|(_, ranks)| (*ranks != self.awaited, usize::MAX - ranks.len()));
        let dropped = groups.split_off(groups.len().min(MAX_LINES)).len();
        groups.sort_by_key(|(_, ranks)| ranks.first().copied());
        let lines =
            groups.into_iter().map(|(line, ranks)| format!("{}: {line}", name_ranks(ranks)));
        lines.chain((dropped > 0).then(|| format!("and {dropped} more lines"))).collect()
    }
}

/// Replaces a closing `rank 3` or `ranks 3, 5-7` with `other ranks`.
fn without_ranks(line: String) -> String {
    let stem = line.trim_end_matches(|c: char| c.is_ascii_digit() || " ,-".contains(c));
    match stem.strip_suffix(" rank").or(stem.strip_suffix(" ranks")) {
        Some(stem) if line.ends_with(|c: char| c.is_ascii_digit()) => format!("{stem} other ranks"),
        _ => line,
    }
}

#[test]
fn the_culprit_stands_out_of_a_large_tree() {
    let mut report = Report::default();
    (0..999).for_each(|rank| report.add(rank, &format!("waiting for ranks {}, 999", rank / 4)));
    report.add(999, "computing");
    assert_eq!(report.merge(), ["ranks 0-998: waiting for other ranks", "rank 999: computing"]);
}

#[test]
fn equal_answers_share_a_line() {
    let mut report = Report { awaited: [4].into(), ..Report::default() };
    [0, 1, 2, 5].into_iter().for_each(|rank| report.add(rank, "barrier"));
    report.add(3, "get");
    let lines = report.merge();
    assert_eq!(lines[..2], ["ranks 0-2, 5: barrier", "rank 3: get"]);
    assert!(lines[2].starts_with("rank 4: no answer"));
    assert!(name_ranks((0..1000).step_by(2)).ends_with("12, 14 and 492 more"));
}
