//! Decides when a job is over and why. It does no I/O: events and the time go in, actions come out.

mod grace;
mod rounds;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant};

use self::rounds::Rounds;
use super::process::{expire, signal_name};
use super::protocol::{Death, Down, LAST_OUTPUT};
use super::report::{Report, name_hosts, name_ranks};
use crate::ending::{AFTER_EXIT, AFTER_FAULT, revise_end};
use crate::message::{Answer, NO_COMMENT, Notice, Request};
use crate::times::{TIMED_OUT, Times};

/// How long ranks may go without one of them answering a request for a report.
const REPORT_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Debug, PartialEq)]
pub enum Action {
    /// Send this to every host.
    Broadcast(Down),
    Say(String),
    Trace(Vec<u8>),
    Profile(crate::profile::Figures),
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum State {
    Starting,
    Running,
    Finishing,
    Finished,
    Exiting,
    /// It failed only after the end was ordered, so its status means nothing.
    Dismissed,
    Gone,
}

/// Why the job ended.
#[derive(Debug, Clone, PartialEq)]
pub struct Verdict {
    pub status: i32,
    pub line: Option<String>,
    /// A rank's own complaint, which may be only the effect of another's death.
    may_be_effect: bool,
}

impl Verdict {
    pub fn new(status: i32, line: impl Into<Option<String>>) -> Self {
        Self { status, line: line.into(), may_be_effect: false }
    }
}

pub struct Termination {
    pub actions: Vec<Action>,
    /// Each host's first rank and name.
    hosts: Vec<(u32, String)>,
    states: Vec<State>,
    /// How many ranks are in each state.
    counts: [usize; State::Gone as usize + 1],
    any_joined: bool,
    /// A rank that exited without joining, which is fine unless another joins.
    absentee: Option<u32>,
    contributions: Vec<Option<Vec<u8>>>,
    contributed: usize,
    warnings: HashSet<String>,
    verdict: Option<Verdict>,
    /// Whether the end has been ordered, and if so whether patiently.
    ended: Option<bool>,
    end_at: Option<Instant>,
    /// Whether a fault has set `end_at`, which nothing then puts off.
    has_fault: bool,
    rounds: Rounds,
    /// Whether the ranks have been given a signal, and have until `end_at` whatever happens.
    in_grace: bool,
    /// The failures that ranks have met in that time.
    complaints: BTreeMap<u32, String>,
    times: Times,
    start_by: Option<Instant>,
    /// When the total time is up. `timeout_at` is the same until that has been acted on.
    due: Option<Instant>,
    timeout_at: Option<Instant>,
    /// The report being collected, and the verdict that follows it.
    report: Option<(Report, Option<Verdict>)>,
    report_by: Option<Instant>,
}

impl Termination {
    pub fn new(size: u32, hosts: Vec<(u32, String)>, times: Times, now: Instant) -> Self {
        Self {
            actions: Vec::new(),
            hosts,
            states: vec![State::Starting; size as usize],
            counts: [size as usize, 0, 0, 0, 0, 0, 0],
            any_joined: false,
            absentee: None,
            contributions: vec![None; size as usize],
            contributed: 0,
            warnings: HashSet::new(),
            verdict: None,
            ended: None,
            end_at: None,
            has_fault: false,
            rounds: Rounds::new(size),
            in_grace: false,
            complaints: BTreeMap::new(),
            times,
            start_by: None,
            due: times.total.map(|limit| now + limit),
            timeout_at: times.total.map(|limit| now + limit),
            report: None,
            report_by: None,
        }
    }

    pub fn verdict(&self) -> Verdict {
        self.verdict.clone().unwrap_or(Verdict::new(0, None))
    }

    /// Whether ranks that linger are now being killed.
    pub fn is_killing(&self) -> bool {
        self.ended == Some(false)
    }

    /// When the job's time limit is reached.
    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    /// Whether a host that has yet to start its ranks should not.
    pub fn is_too_late_to_start(&self) -> bool {
        self.in_grace || self.is_killing()
    }

    /// Takes no account of the `span` for which the job was suspended.
    pub fn postpone(&mut self, span: Duration) {
        let Self { end_at, start_by, due, timeout_at, report_by, .. } = self;
        [end_at, start_by, due, timeout_at, report_by]
            .into_iter()
            .flatten()
            .for_each(|at| *at += span);
    }

    fn name(&self, rank: u32) -> String {
        format!("rank {rank} on {}", self.host_of(rank))
    }

    fn host_of(&self, rank: u32) -> &str {
        &self.hosts[self.hosts.partition_point(|&(first, _)| first <= rank) - 1].1
    }

    fn count(&self, state: State) -> usize {
        self.counts[state as usize]
    }

    fn set(&mut self, rank: u32, state: State) -> State {
        let old = std::mem::replace(&mut self.states[rank as usize], state);
        self.counts[old as usize] -= 1;
        self.counts[state as usize] += 1;
        old
    }

    fn tell(&mut self, notice: Notice) {
        self.actions.push(Action::Broadcast(Down::Tell { notice }));
    }

    pub fn joined(&mut self, rank: u32, now: Instant) {
        self.set(rank, State::Running);
        self.any_joined = true;
        self.start_by = (self.count(State::Starting) > 0).then(|| now + self.times.start);
        self.check_absentee();
    }

    fn check_absentee(&mut self) {
        if let Some(rank) = self.absentee.filter(|_| self.any_joined && self.ended.is_none()) {
            let line = format!(
                "{} exited without joining the job; every rank must run a Gasline program",
                self.name(rank)
            );
            self.abort(Verdict::new(1, line));
        }
    }

    pub fn asked(&mut self, rank: u32, request: Request, now: Instant) {
        match request {
            Request::Gather { bytes } => self.contribute(rank, bytes),
            Request::Finish if self.states[rank as usize] == State::Running => self.finish(rank),
            Request::Finish => {}
            Request::Leaving { status, is_quiet, millis } => {
                let mut verdict = self.exit_verdict(rank, status & 0xff);
                verdict.line.take_if(|_| is_quiet);
                self.leaving(rank, verdict, Duration::from_millis(millis), now);
            }
            Request::Watch => self.watch(),
            Request::Stand { stance } => self.stand(rank, stance),
            Request::Exit { status, reason } => {
                let verdict = match reason.as_deref() {
                    Some(NO_COMMENT) => Verdict::new(status & 0xff, None),
                    // A progress thread that has lost a peer must wait, for its rank may be saving.
                    Some(_) if self.in_grace && self.ended.is_none() => {
                        return self.complaints.extend(reason.map(|reason| (rank, reason)));
                    }
                    // Ranks that have been told to end complain of each other's going.
                    Some(_)
                        if self.ended.is_some() && self.states[rank as usize] == State::Running =>
                    {
                        self.set(rank, State::Dismissed);
                        return;
                    }
                    Some(reason) => {
                        let line = Some(format!("{}: {reason}", self.name(rank)));
                        Verdict { status: status & 0xff, line, may_be_effect: true }
                    }
                    None => self.exit_verdict(rank, status & 0xff),
                };
                let is_fault = verdict.may_be_effect;
                self.judge(verdict);
                if self.states[rank as usize] != State::Finished {
                    self.set(rank, State::Exiting);
                    self.count_down(if is_fault { AFTER_FAULT } else { AFTER_EXIT }, is_fault, now);
                    self.wind_down();
                }
            }
            Request::Report { answer } => self.answer(rank, &answer, now),
            Request::Warn { text } => self.warn(text),
            Request::Profile { figures } => self.actions.push(Action::Profile(figures)),
            Request::Trace { events } => self.actions.push(Action::Trace(events)),
        }
    }

    pub fn warn(&mut self, text: String) {
        if self.warnings.insert(text.clone()) {
            self.actions.push(Action::Say(format!("warning: {text}")));
        }
    }

    fn contribute(&mut self, rank: u32, bytes: Vec<u8>) {
        self.contributed += usize::from(self.contributions[rank as usize].replace(bytes).is_none());
        if self.contributed == self.states.len() {
            self.contributed = 0;
            let all = self.contributions.iter_mut().filter_map(Option::take).collect();
            self.tell(Notice::Gathered { all });
        }
        self.check_start_up();
    }

    fn finish(&mut self, rank: u32) {
        self.set(rank, State::Finishing);
        if self.count(State::Finishing) == self.states.len() {
            (0..self.states.len() as u32).for_each(|rank| _ = self.set(rank, State::Finished));
            self.tell(Notice::Finished);
        } else if self.end_at.is_some() {
            self.wind_down();
        }
    }

    fn exit_verdict(&self, rank: u32, status: i32) -> Verdict {
        let line = || format!("{} exited with status {status}", self.name(rank));
        Verdict::new(status, (status != 0).then(line))
    }

    pub fn died(&mut self, rank: u32, death: Death, now: Instant) {
        let name = self.name(rank);
        let verdict = match death {
            Death::Exited { status } => self.exit_verdict(rank, status),
            Death::Killed { signal } => {
                Verdict::new(128 + signal, format!("{name} killed by {}", signal_name(signal)))
            }
            Death::Vanished => {
                Verdict::new(1, format!("{name} ended abruptly, and its wrapper did not say how"))
            }
        };
        match (self.set(rank, State::Gone), death) {
            _ if self.in_grace => self.wind_down(),
            (State::Dismissed, _) => {}
            (State::Finished, _) => self.judge(verdict),
            (State::Starting, Death::Exited { status: 0 }) => {
                self.absentee.get_or_insert(rank);
                self.check_absentee();
            }
            (State::Exiting, Death::Exited { .. }) => self.judge(verdict),
            (_, Death::Exited { status: 0 }) => {
                self.vanished(rank);
                self.wind_down();
            }
            (_, Death::Exited { .. }) => {
                self.judge(verdict);
                self.count_down(AFTER_FAULT, true, now);
                self.wind_down();
            }
            _ => self.abort(verdict),
        }
    }

    /// The first failure stands, unless it may be a side effect and the cause is now known.
    fn judge(&mut self, new: Verdict) {
        let stands = self.verdict.as_ref().is_some_and(|old| {
            old.status != 0 || new.status == 0 && (old.line.is_some() || new.line.is_none())
        });
        if !stands {
            self.verdict = Some(new);
        }
    }

    /// Ends the job now, unless ranks are using their grace period.
    pub fn abort(&mut self, verdict: Verdict) {
        if !self.in_grace {
            self.insist(verdict);
        }
    }

    /// Ends the job now.
    pub fn insist(&mut self, verdict: Verdict) {
        if self.ended.is_none() && verdict.line.is_some() {
            self.verdict.take_if(|old| old.may_be_effect);
        }
        self.judge(verdict);
        self.end(false);
    }

    /// A rank has left: ends the job if the others have too.
    fn wind_down(&mut self) {
        if self.ended.is_none() && self.count(State::Starting) + self.count(State::Running) == 0 {
            self.end(self.verdict().status == 0 || self.in_grace);
        }
    }

    /// Makes sure that the job will end. The ranks have `time` at least, or after a fault at most.
    fn count_down(&mut self, time: Duration, is_fault: bool, now: Instant) {
        self.stop_rounds();
        if self.ended.is_some() || self.in_grace {
            return;
        }
        if self.end_at.is_none() {
            self.actions.push(Action::Broadcast(Down::Credit { host: None, bytes: LAST_OUTPUT }));
        }
        self.end_at = Some(revise_end(self.end_at, now + time, is_fault, !self.has_fault));
        self.has_fault |= is_fault;
    }

    fn leaving(&mut self, rank: u32, verdict: Verdict, time: Duration, now: Instant) {
        let is_success = verdict.status == 0;
        self.judge(verdict);
        // A rank that ends well adds no time to a job that has failed.
        let adds_time = !is_success || self.verdict().status == 0;
        if self.states[rank as usize] != State::Finished {
            self.count_down(if adds_time { time } else { Duration::ZERO }, false, now);
        }
    }

    fn end(&mut self, patient: bool) {
        if self.ended.is_none_or(|was_patient| was_patient && !patient) {
            self.ended = Some(patient);
            self.start_by = None;
            self.end_at.take_if(|_| !(patient && self.in_grace));
            let status = self.verdict().status;
            self.actions.push(Action::Broadcast(Down::Credit { host: None, bytes: LAST_OUTPUT }));
            self.actions.push(Action::Broadcast(Down::End { status, patient }));
        }
    }

    /// Asks every rank what it is waiting for, prints the answers, and then ends the job if there
    /// is a verdict.
    pub fn ask_for_report(&mut self, then: Option<Verdict>, now: Instant) {
        if let Some(verdict) = &then {
            self.judge(verdict.clone());
        }
        if let Some((_, pending)) = &mut self.report {
            return *pending = pending.take().or(then);
        }
        let mut report = Report::default();
        for (rank, state) in (0..).zip(&self.states) {
            match state {
                State::Running => _ = report.awaited.insert(rank),
                State::Starting => report.add(rank, "has not joined the job"),
                State::Finishing => report.add(rank, "at its end, waiting for the other ranks"),
                State::Finished => report.add(rank, "has left the job and is still running"),
                State::Exiting | State::Dismissed => report.add(rank, "exiting"),
                State::Gone => report.add(rank, "has exited"),
            }
        }
        self.report_by = Some(now + report.patience(REPORT_TIMEOUT));
        self.report = Some((report, then));
        self.tell(Notice::Report);
    }

    fn answer(&mut self, rank: u32, answer: &Answer, now: Instant) {
        let Some((report, _)) = &mut self.report else { return };
        if report.answer(rank, answer) {
            self.report_by = Some(now + report.patience(REPORT_TIMEOUT));
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        [self.end_at, self.start_by, self.timeout_at, self.report_by].into_iter().flatten().min()
    }

    pub fn tick(&mut self, now: Instant) {
        if expire(&mut self.end_at, now) {
            if self.in_grace {
                self.explain_overrun();
            }
            self.end(false);
        }
        if expire(&mut self.start_by, now) {
            self.abort(self.late_verdict());
        }
        if expire(&mut self.timeout_at, now) && !self.is_killing() {
            let limit = self.times.total.unwrap_or_default().as_secs_f64();
            let line = format!("the job timed out after {limit} s (--timeout)");
            self.ask_for_report(Some(Verdict::new(TIMED_OUT, line)), now);
        }
        if expire(&mut self.report_by, now)
            && let Some((report, then)) = self.report.take()
        {
            let lines = report.merge().join("\n  ");
            self.actions.push(Action::Say(format!("what the ranks are waiting for:\n  {lines}")));
            then.into_iter().for_each(|verdict| self.insist(verdict));
        }
    }

    fn late_verdict(&self) -> Verdict {
        let late =
            || (0..).zip(&self.states).filter(|(_, s)| **s == State::Starting).map(|(r, _)| r);
        let mut hosts: Vec<_> = late().map(|rank| self.host_of(rank)).collect();
        hosts.dedup();
        let line = format!(
            "{} on {} did not join the job within {} s of the others; GASLINE_START_TIMEOUT allows longer",
            name_ranks(late()),
            name_hosts(hosts),
            self.times.start.as_secs_f64(),
        );
        Verdict::new(1, line)
    }
}
