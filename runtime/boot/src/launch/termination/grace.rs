//! The time that ranks get to end by themselves after SIGINT or SIGTERM.

use std::ops::Range;
use std::time::Instant;

use super::{Action, State, Termination, Verdict};
use crate::launch::protocol::{Down, LAST_OUTPUT};
use crate::launch::report::name_ranks;

impl Termination {
    /// Passes on `signal`, and ends the job when the ranks have ended or had their grace period.
    pub fn interrupt(&mut self, signal: i32, verdict: Verdict, now: Instant) {
        if self.in_grace || self.ended.is_some() || self.end_at.is_some() {
            return self.abort(verdict);
        }
        self.judge(verdict);
        self.stop_rounds();
        self.in_grace = true;
        self.end_at = Some(now + self.times.grace);
        self.actions.push(Action::Broadcast(Down::Credit { host: None, bytes: LAST_OUTPUT }));
        self.actions.push(Action::Broadcast(Down::Signal { signal }));
    }

    /// A host has no process left. It does not tell of the deaths that it caused itself.
    pub fn host_done(&mut self, ranks: Range<u32>) {
        if self.in_grace {
            ranks.for_each(|rank| _ = self.set(rank, State::Gone));
            self.wind_down();
        }
    }

    /// Adds to the verdict which ranks have used up the grace period.
    pub(super) fn explain_overrun(&mut self) {
        let is_late =
            |rank: &u32| matches!(self.states[*rank as usize], State::Starting | State::Running);
        let late: Vec<_> = (0..self.states.len() as u32).filter(is_late).collect();
        let complaint = late.iter().find_map(|rank| Some((*rank, self.complaints.get(rank)?)));
        let complaint = complaint.map(|(rank, text)| format!("; {}: {text}", self.name(rank)));
        let line = self.verdict.as_mut().and_then(|verdict| verdict.line.as_mut());
        if let Some(line) = line.filter(|_| !late.is_empty()) {
            let (late, seconds) = (name_ranks(late), self.times.grace.as_secs_f64());
            *line += &format!("; {late} did not end within {seconds} s (GASLINE_GRACE)");
            line.extend(complaint);
        }
    }
}
