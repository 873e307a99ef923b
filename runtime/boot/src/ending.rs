//! When a job is over, under any launcher. Nothing here does I/O.
//!
//! Once a rank has ended with status 0, the ranks hold rounds. Each gives its [`Stance`], and all
//! get the same [`Decision`]. A rank that is running its own code gives none, and so holds up the
//! round for as long as it likes.
//!
//! A rank that was idle when it gave its stance may be woken afterwards, by a message that was on
//! its way. So idle ranks are ended only by a round in which no rank has been disturbed since the
//! round before.

use std::time::{Duration, Instant};

use gasline_env::{ENVIRONMENT, Source, seconds};
use serde::{Deserialize, Serialize};

use crate::Result;

/// How long the other ranks have to end by themselves after a fault.
pub(crate) const AFTER_FAULT: Duration = Duration::from_millis(200);

/// The least that they have after any other exit.
pub(crate) const AFTER_EXIT: Duration = Duration::from_millis(500);

/// When the job is to end, now that a rank's exit asks for `wanted`. A fault can only bring the end
/// nearer. Any other exit can only put it off, and only if it `may_add_time`.
pub(crate) fn revise_end(
    end_at: Option<Instant>,
    wanted: Instant,
    is_fault: bool,
    may_add_time: bool,
) -> Instant {
    match end_at {
        None => wanted,
        Some(end_at) if is_fault => end_at.min(wanted),
        Some(end_at) if may_add_time => end_at.max(wanted),
        Some(end_at) => end_at,
    }
}

/// What a rank gives to a round. It `is_settled` if, since it last gave one, it has run none of
/// its own code and has had nothing in flight. It `has_requests` while some of its own are on
/// their way, or some that it has set aside are unhandled.
#[expect(missing_docs, reason = "the fields are described here")]
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Stance {
    /// It has long done nothing but poll.
    Idle { is_settled: bool },
    /// It has called `exit(0)`, and has exit handlers and destructors yet to run.
    Returned { is_settled: bool, has_requests: bool },
    /// It has run them all.
    Ended { is_settled: bool, has_requests: bool },
    /// Its process has gone, so a request may never arrive.
    Gone,
}

/// What comes of a round.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Decision {
    /// There is to be another.
    Again,
    /// The same, and ranks that have returned are to run their exit handlers.
    Release,
    /// No rank will do any more. All are to exit.
    Over,
    /// There are no more rounds, since an exit, a fault or a signal is ending the job.
    Exit,
}

/// Decides a round from the stance of every rank.
pub(crate) fn decide(stances: &[Stance]) -> Decision {
    use Stance::{Ended, Gone, Idle, Returned};
    let mut all_settled = true;
    let mut any_requests = false;
    for stance in stances {
        match *stance {
            Idle { is_settled } => all_settled &= is_settled,
            Returned { is_settled, has_requests } | Ended { is_settled, has_requests } => {
                all_settled &= is_settled;
                any_requests |= has_requests;
            }
            Gone => {}
        }
    }
    let any_idle = stances.iter().any(|it| matches!(it, Idle { .. }));
    let any_returned = stances.iter().any(|it| matches!(it, Returned { .. }));
    let any_gone = stances.iter().any(|it| matches!(it, Gone));
    if any_idle && !all_settled || any_requests && !any_gone {
        Decision::Again
    } else if any_returned {
        Decision::Release
    } else {
        Decision::Over
    }
}

/// How long the other ranks have to end by themselves once one has ended the job.
#[derive(Debug, Default, Clone, Copy, PartialEq)]
pub struct ExitTimeouts {
    /// After `gasnet_exit`.
    pub explicit: Duration,
    /// After an `exit`, or a return from `main`, with a status other than 0.
    pub failure: Duration,
}

/// The defaults of `GASNET_EXITTIMEOUT_MIN`, `_FACTOR` and `_MAX`, in seconds.
struct Formula {
    least: f64,
    per_rank: f64,
    most: f64,
}

/// GASNet's on smp, which are its shortest.
const PROMPT: Formula = Formula { least: 1.0, per_rank: 0.1, most: 5.0 };
/// GASNet's on ibv.
const USUAL: Formula = Formula { least: 2.0, per_rank: 0.25, most: 480.0 };
const OFI: Formula = Formula { least: 10.0, ..USUAL };

impl ExitTimeouts {
    /// Those of a job of `ranks` on `conduit`, by `GASNET_EXITTIMEOUT` and its relatives.
    pub fn from_env(conduit: &str, ranks: u32) -> Result<Self> {
        Self::read(&ENVIRONMENT, conduit, ranks)
    }

    fn read(source: &Source<'_>, conduit: &str, ranks: u32) -> Result<Self> {
        let seconds_or_zero =
            |text: &str| if text.parse() == Ok(0.0) { Ok(Duration::ZERO) } else { seconds(text) };
        let chosen = source.get("GASNET_EXITTIMEOUT", seconds)?;
        let least = source.get("GASNET_EXITTIMEOUT_MIN", seconds_or_zero)?;
        let per_rank = source.get("GASNET_EXITTIMEOUT_FACTOR", seconds_or_zero)?;
        let most = source.get("GASNET_EXITTIMEOUT_MAX", seconds)?;
        let or = |time: Option<Duration>, default| time.unwrap_or(Duration::from_secs_f64(default));
        let timeout = |default: Formula| {
            let grown = or(least, default.least) + or(per_rank, default.per_rank) * ranks;
            chosen.unwrap_or(grown.min(or(most, default.most)))
        };
        Ok(Self {
            explicit: timeout(if conduit == "ofi" { OFI } else { USUAL }),
            failure: timeout(PROMPT),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_ranks_are_ended_only_when_nothing_has_stirred() {
        // A capital is a rank that is settled, and `s` has ended with a request on its way.
        for (ranks, expected) in [
            ("eee", Decision::Over),
            ("rrr", Decision::Release),
            ("Er", Decision::Release),
            ("EII", Decision::Over),
            ("EIi", Decision::Again),
            ("eII", Decision::Again),
            ("REI", Decision::Release),
            ("rEI", Decision::Again),
            ("REi", Decision::Again),
            ("ERs", Decision::Again),
            ("EGs", Decision::Over),
        ] {
            let stance = |letter: char| {
                let is_settled = letter.is_uppercase();
                match letter.to_ascii_lowercase() {
                    'i' => Stance::Idle { is_settled },
                    'r' => Stance::Returned { is_settled, has_requests: false },
                    'g' => Stance::Gone,
                    _ => Stance::Ended { is_settled, has_requests: letter == 's' },
                }
            };
            assert_eq!(decide(&Vec::from_iter(ranks.chars().map(stance))), expected, "{ranks}");
        }
    }

    fn read(settings: &str, conduit: &str, ranks: u32) -> Result<[f64; 2]> {
        let lookup = |name: &str| {
            let name = format!("{}=", name.strip_prefix("GASNET_EXITTIMEOUT")?);
            settings.split(' ').find_map(|it| it.strip_prefix(&name)).map(String::from)
        };
        let timeouts = ExitTimeouts::read(&Source(&lookup), conduit, ranks)?;
        Ok([timeouts.explicit.as_secs_f64(), timeouts.failure.as_secs_f64()])
    }

    #[test]
    fn the_exit_timeout_follows_gasnets_formula() {
        for (settings, conduit, ranks, expected) in [
            ("", "smp", 10, [4.5, 2.0]),
            ("", "ofi", 10, [12.5, 2.0]),
            ("", "ibv", 1 << 20, [480.0, 5.0]),
            ("=700 _MAX=3", "udp", 10, [700.0, 700.0]),
            ("_MAX=3", "ofi", 10, [3.0, 2.0]),
            ("_MIN=20 _FACTOR=0", "udp", 10, [20.0, 5.0]),
            ("_FACTOR=1e30", "udp", 1 << 20, [480.0, 5.0]),
        ] {
            assert_eq!(read(settings, conduit, ranks), Ok(expected), "{settings} {conduit}");
        }
        let refusal = read("_MIN=soon", "udp", 2).unwrap_err().to_string();
        assert!(refusal.starts_with("GASNET_EXITTIMEOUT_MIN: expected"), "{refusal}");
    }
}
