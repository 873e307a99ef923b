//! What errors and hang reports say about a collective.

use std::fmt::{self, Display};

use super::call::Call;
use super::team::{ENDING, WORLD};
use super::turn::Label;
use crate::Rank;
use crate::error::in_program;

const RULE: &str = "all members must make the same calls in the same order";

/// A team, and the number of a call there. The program's first is 1, and each counts once however
/// many collectives it takes.
#[derive(Clone, Copy)]
pub struct Title {
    pub team: u64,
    pub number: u32,
}

impl Display for Title {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { team, number } = *self;
        match team {
            WORLD if number == 0 => write!(out, "the start of the job"),
            WORLD => write!(out, "collective {number} of the world team"),
            ENDING => write!(out, "the end of the job"),
            _ => write!(out, "collective {number} of team {:04x}", team >> 48),
        }
    }
}

impl Label {
    fn describe(&self, details: &str) -> String {
        let element = self.element.map(|name| format!(" of {name}")).unwrap_or_default();
        let place = in_program(self.place).map(|place| format!(" at {place}")).unwrap_or_default();
        format!("{}{element}{details}{place}", self.call)
    }
}

impl Display for Label {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.describe(""))
    }
}

/// A call, in its program's words if those are known.
pub fn call(label: Option<Label>, call: Call) -> String {
    label.map_or_else(|| call.to_string(), |label| label.to_string())
}

/// The same, with what sets it apart from the `other` if that would not show.
pub fn contrast(label: Option<Label>, call: Call, other: Call) -> String {
    let Some(label) = label else {
        let reads_alike = call.to_string() == other.to_string() && call.is_signed();
        return format!("{call}{}", if reads_alike { " on another type" } else { "" });
    };
    let mut details = String::new();
    if call.is_like(&other) && call.bytes() != other.bytes() {
        details += &format!(" on {} bytes", call.bytes());
    }
    if call.is_like(&other) && call.root() != other.root() {
        details += &format!(" with root {}", call.root());
    }
    label.describe(&details)
}

pub fn differs(title: Title, rank: Rank, ours: &str, peer: Rank, theirs: &str) -> String {
    format!(
        "mismatched collectives: as {title}, rank {rank} called {ours} but rank {peer} called \
         {theirs}; {RULE}"
    )
}

#[cold]
pub fn returned(peer: Rank, rank: Rank, call: impl Display) -> String {
    format!("mismatched collectives: rank {peer} has ended, but rank {rank} called {call}; {RULE}")
}

/// `state` is as [`not_started`] gives it.
pub fn ended(rank: Rank, state: &str) -> String {
    format!("mismatched collectives: rank {rank} has ended, but {state}, as another has; {RULE}")
}

/// `states` are the rank's lines of a hang report.
pub fn stranded(states: &[String]) -> String {
    format!(
        "mismatched collectives: every other rank has ended or only polls, but this one is {}; {RULE}",
        states.first().map_or("in a collective", String::as_str)
    )
}

/// The `call` is given if a message of it has come. A prober names it in its own line.
pub fn not_started(call: Option<Call>, title: Title) -> String {
    match call {
        _ if title.team == ENDING => "has not returned from `gasline::run`".into(),
        Some(call) if !call.is_signed() => format!("has not started {call} ({title})"),
        _ => format!("has not started {title}"),
    }
}

pub fn waiting(call: &str, title: Title, mut missing: Vec<Rank>) -> String {
    missing.sort_unstable();
    missing.dedup();
    let ranks: Vec<String> = missing.iter().map(Rank::to_string).collect();
    let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
    let state = match title.team {
        ENDING => "has returned from `gasline::run`".into(),
        _ => format!("in {call} ({title})"),
    };
    format!("{state}, waiting for {noun} {}", ranks.join(", "))
}
