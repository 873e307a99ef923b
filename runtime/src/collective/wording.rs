//! What errors and hang reports say about a collective.

use std::fmt::Display;

use super::call::Call;
use super::messages::Key;
use crate::Rank;

fn title((team, sequence): Key) -> String {
    match team {
        0 => format!("collective {sequence} of the world team"),
        team => format!("collective {sequence} of team {:04x}", team >> 48),
    }
}

#[cold]
pub fn mismatch(key: Key, (rank, call): (Rank, Call), theirs: (Rank, impl Display)) -> String {
    format!(
        "mismatched collectives: as {}, rank {rank} called {call} but rank {} called {}; \
         all members must make the same calls in the same order",
        title(key),
        theirs.0,
        theirs.1,
    )
}

/// The `call` is given if a message of it has come. A prober names it in its own line.
pub fn not_started(call: Option<Call>, key: Key) -> String {
    match call {
        Some(call) => format!("has not started {call} ({})", title(key)),
        None => format!("has not started {}", title(key)),
    }
}

pub fn waiting(call: Call, key: Key, mut missing: Vec<Rank>) -> String {
    missing.sort_unstable();
    missing.dedup();
    let ranks: Vec<String> = missing.iter().map(Rank::to_string).collect();
    let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
    format!("in {call} ({}), waiting for {noun} {}", title(key), ranks.join(", "))
}
