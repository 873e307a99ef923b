//! Timing both libraries on one conduit.
//!
//! A round starts a job of each library, and both time each point, one straight after the other, so
//! that they meet the machine in the same state. New jobs in each round even out the luck of where
//! their memory lies.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::launcher::Conditions;
use super::library::Library;
use super::session::{Answer, Session};
use super::tally::{Pair, Point, Tally};
use crate::bench::Result;
use crate::bench::driver::Driver;
use crate::bench::results::{Omission, Row};
use crate::bench::show::row_label;
use crate::bench::suites::Choice;

/// The rounds that every point gets, if there is time.
const ROUNDS: u32 = 5;

/// The rounds that a point gets in all while it seems to be slow.
const MOST_ROUNDS: u32 = 15;

/// The share of a conduit's time after which only such points are timed.
const FOR_ALL: f64 = 0.75;

/// The share that is asked of the timed loops in the rounds for all. Starting jobs, checking data,
/// and calls that outlast their turn take more than as much again.
const FOR_LOOPS: f64 = 0.3;

const SHORTEST_TURN: Duration = Duration::from_millis(1);
const LONGEST_TURN: Duration = Duration::from_millis(30);

/// How long a job may take to start, or over one point, before it counts as hung.
const PATIENCE: Duration = Duration::from_secs(30);

/// The failures after which a conduit is given up.
const MOST_FAILURES: usize = 3;

/// A library, and the folder in which the sweep was built on it.
pub struct Side<'a> {
    /// For messages: "Gasline" or "the peer".
    pub label: &'static str,
    pub library: &'a Library,
    pub folder: PathBuf,
}

pub struct Contest<'a> {
    /// Ours, and the peer's.
    pub sides: [Side<'a>; 2],
    pub conditions: Conditions<'a>,
    /// The processor of each rank, if each has its own.
    pub cpus: Option<&'a [usize]>,
    /// Whether to make one brief round.
    pub quick: bool,
    /// The time that it should take.
    pub time: Duration,
}

/// A contest under way.
struct Play<'a> {
    contest: &'a Contest<'a>,
    driver: &'a mut Driver,
    tally: Tally,
    /// How long a side times a point.
    turn: Duration,
    /// For each point, why it is no longer timed.
    dropped: Vec<Option<Dropped>>,
}

#[derive(Clone, PartialEq)]
enum Dropped {
    Skipped(String),
    Failed,
}

impl Contest<'_> {
    /// Gives the rows that were measured, and tells the driver of the rest. Only a `choice` that
    /// names no point is an error.
    pub fn run(&self, driver: &mut Driver, choice: &Choice) -> Result<Vec<Row>> {
        let begun = Instant::now();
        let what = self.conditions.setup.to_string();
        let points = match self.start(0, SHORTEST_TURN, driver) {
            Ok(session) => chosen(&session.points, choice)?,
            Err(why) => {
                driver.failed.push(Omission { what, why: why.to_string() });
                return Ok(Vec::new());
            }
        };
        let turn = self.time.mul_f64(FOR_LOOPS) / (2 * ROUNDS * points.len() as u32);
        let turn = if self.quick { SHORTEST_TURN } else { turn.clamp(SHORTEST_TURN, LONGEST_TURN) };
        let dropped = vec![None; points.len()];
        let mut play = Play { contest: self, driver, tally: Tally::new(points), turn, dropped };
        if let Err(why) = play.rounds(begun) {
            play.driver.failed.push(Omission { what, why: why.to_string() });
        } else {
            play.report_skipped();
        }
        Ok(play.tally.rows())
    }

    fn start(&self, side: usize, turn: Duration, driver: &Driver) -> Result<Session> {
        let Side { label, library, folder } = &self.sides[side];
        let mut command = self.conditions.command(library, folder)?;
        command.args(["--seconds", &turn.as_secs_f64().to_string()]);
        if let Some(cpus) = self.cpus {
            let cpus: Vec<_> = cpus.iter().map(usize::to_string).collect();
            command.args(["--cpus", &cpus.join(",")]);
        }
        let session = Session::start(command, folder, self.conditions.host.ranks, patience(driver));
        Ok(session.map_err(|why| format!("the job of {label} did not start: {why}"))?)
    }
}

/// Less than [`PATIENCE`] under a short time limit, so that a hang does not overrun it.
fn patience(driver: &Driver) -> Duration {
    PATIENCE.min(driver.limit / 8)
}

/// The points that `--only` and `--sizes` choose.
fn chosen(points: &[Point], choice: &Choice) -> Result<Vec<Point>> {
    let is_called = |point: &Point, word: &String| {
        point.row.strip_prefix(word).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
    };
    if let Some(word) = choice.only.iter().find(|word| !points.iter().any(|it| is_called(it, word)))
    {
        let mut families: Vec<_> =
            points.iter().filter_map(|it| it.row.split('.').next()).collect();
        families.dedup();
        let families = families.join(", ");
        return Err(format!(
            "--only: the sweep has nothing called `{word}`; choose from {families}, \
             or name a row, as in put.blocking"
        )
        .into());
    }
    let mut points = points.to_vec();
    points
        .retain(|it| choice.only.is_empty() || choice.only.iter().any(|word| is_called(it, word)));
    let mut sizes: Vec<_> = points.iter().map(|point| point.size as usize).collect();
    sizes.sort_unstable();
    sizes.dedup();
    if let Some(size) = choice.sizes.iter().find(|size| !sizes.contains(size)) {
        sizes.retain(|size| *size > 0);
        return Err(
            format!("--sizes: no chosen row has the size {size}; they have {sizes:?}").into()
        );
    }
    points.retain(|it| {
        choice.sizes.is_empty() || it.size == 0 || choice.sizes.contains(&(it.size as usize))
    });
    Ok(points)
}

impl Play<'_> {
    fn rounds(&mut self, begun: Instant) -> Result<()> {
        let Contest { quick, time, .. } = *self.contest;
        let mut last_round = Duration::ZERO;
        let mut is_for_all = true;
        for round in 0..if quick { 1 } else { MOST_ROUNDS } {
            let has_time = begun.elapsed() + last_round < time.mul_f64(FOR_ALL);
            is_for_all &= round == 0 || round < ROUNDS && has_time;
            let mut points =
                if is_for_all { (0..self.dropped.len()).collect() } else { self.tally.suspects() };
            points.retain(|point| self.dropped[*point].is_none());
            // The first round may take time from later conduits, since all else depends on it.
            let end = if round == 0 { self.driver.last_moment() } else { begun + time };
            let started = Instant::now();
            self.round(round, &points, end.min(self.driver.last_moment()))?;
            last_round = started.elapsed();
        }
        Ok(())
    }

    fn round(&mut self, round: u32, points: &[usize], end: Instant) -> Result<()> {
        let mut sessions = [None, None];
        for &point in points.iter().take_while(|_| Instant::now() < end) {
            let doing = format!("round {}, {}", round + 1, self.label(point));
            self.driver.display.advance(self.driver.share_gone(), &doing);
            // The side that goes first alternates.
            let first = round as usize % 2;
            let mut times = [None; 2];
            for side in [first, 1 - first] {
                times[side] = self.time(side, &mut sessions[side], point)?;
                if times[side].is_none() {
                    break;
                }
            }
            if let [Some(ours), Some(peers)] = times {
                self.tally.add(point, round, Pair { ours, peers });
            }
        }
        Ok(())
    }

    /// One side's time for a point. A job that fails is replaced for the next point.
    fn time(
        &mut self,
        side: usize,
        slot: &mut Option<Session>,
        point: usize,
    ) -> Result<Option<f64>> {
        let session = match slot {
            Some(session) => session,
            None => slot.insert(self.contest.start(side, self.turn, self.driver)?),
        };
        let label = self.contest.sides[side].label;
        match session.time(&self.tally.points[point], patience(self.driver)) {
            Ok(Answer::Nanoseconds(time)) => return Ok(Some(time)),
            // A disturbance can make a size seem too slow in one round.
            Ok(Answer::Skipped(_)) if self.tally.is_measured(point) => {}
            Ok(Answer::Skipped(why)) => {
                self.dropped[point] = Some(Dropped::Skipped(format!("on {label}, {why}")));
            }
            Err(why) => {
                *slot = None;
                self.dropped[point] = Some(Dropped::Failed);
                let what = format!("{}: {}", self.contest.conditions.setup, self.label(point));
                self.driver
                    .failed
                    .push(Omission { what, why: format!("the job of {label}: {why}") });
                let failures = self.dropped.iter().filter(|it| **it == Some(Dropped::Failed));
                if failures.count() == MOST_FAILURES {
                    return Err(format!("given up after {MOST_FAILURES} failures").into());
                }
            }
        }
        Ok(None)
    }

    fn label(&self, point: usize) -> String {
        let Point { row, size } = &self.tally.points[point];
        row_label((row, *size))
    }

    /// Makes one omission of all the points that were skipped for one reason.
    fn report_skipped(&mut self) {
        let mut by_reason = std::collections::BTreeMap::<_, Vec<_>>::new();
        for (point, dropped) in self.dropped.iter().enumerate() {
            let why = match dropped {
                Some(Dropped::Skipped(why)) => why.clone(),
                None if !self.tally.is_measured(point) => self.driver.out_of_time(),
                _ => continue,
            };
            by_reason.entry(why).or_default().push(self.label(point));
        }
        let setup = self.contest.conditions.setup;
        let omissions =
            by_reason.into_iter().map(|(why, rows)| Omission::of_rows(setup, &rows, why));
        self.driver.skipped.extend(omissions);
    }
}
