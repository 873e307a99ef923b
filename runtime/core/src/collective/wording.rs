//! What errors and hang reports say about a collective.

use std::fmt::{self, Display};

use super::call::Call;
use super::team::{ENDING, WORLD};
use crate::Rank;

const RULE: &str = "all members must make the same calls in the same order";

/// A team, and the number of a call there. The program's first is 1, and each counts once however
/// many collectives it takes.
#[derive(Clone, Copy)]
pub struct Title(pub u64, pub u32);

impl Display for Title {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self(WORLD, 0) => write!(out, "the start of the job"),
            Self(WORLD, number) => write!(out, "collective {number} of the world team"),
            Self(ENDING, _) => write!(out, "the end of the job"),
            Self(team, number) => write!(out, "collective {number} of team {:04x}", team >> 48),
        }
    }
}

#[cold]
pub fn mismatch(title: Title, ours: (Rank, Call), (peer, theirs): (Rank, Call)) -> String {
    match theirs {
        Call::RETURN => returned(peer, ours.0, format_args!("{} ({title})", ours.1)),
        _ => differs(title, ours, (peer, theirs)),
    }
}

#[cold]
pub fn differs(title: Title, (rank, call): (Rank, Call), theirs: (Rank, impl Display)) -> String {
    let (peer, theirs) = theirs;
    format!(
        "mismatched collectives: as {title}, rank {rank} called {call} but rank {peer} called \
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
        _ if title.0 == ENDING => "has not returned from `gasline::run`".into(),
        Some(call) => format!("has not started {call} ({title})"),
        None => format!("has not started {title}"),
    }
}

pub fn waiting(call: Call, title: Title, mut missing: Vec<Rank>) -> String {
    missing.sort_unstable();
    missing.dedup();
    let ranks: Vec<String> = missing.iter().map(Rank::to_string).collect();
    let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
    let state = match title.0 {
        ENDING => "has returned from `gasline::run`".into(),
        _ => format!("in {call} ({title})"),
    };
    format!("{state}, waiting for {noun} {}", ranks.join(", "))
}
