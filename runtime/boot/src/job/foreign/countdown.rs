//! The time between one rank's exit and the end of the job. Each router keeps it for itself, so a
//! rank that is stopped holds up nothing. It does no I/O.

use std::time::{Duration, Instant};

use crate::ending::revise_end;

/// News that moves a deadline by less than this is not passed on, so that ranks which exit together
/// send few messages. Each deadline is later by as much.
const SLACK: Duration = Duration::from_millis(250);

/// What the router is to do.
#[derive(Debug, PartialEq)]
pub enum Step {
    /// Tell the rank to end with this status.
    End(i32),
    /// See whether the rank is waiting for its output to be read.
    Look,
    /// Have the launcher kill the job.
    GiveUp(i32),
}

pub struct Countdown {
    /// How long the ranks have to end, once they have been told to.
    patience: Duration,
    /// That of the first failure, else 0; or none before any exit.
    status: Option<i32>,
    has_fault: bool,
    end_at: Option<Instant>,
    look_at: Option<Instant>,
    give_up_at: Option<Instant>,
}

impl Countdown {
    pub fn new(patience: Duration) -> Self {
        Self {
            patience,
            status: None,
            has_fault: false,
            end_at: None,
            look_at: None,
            give_up_at: None,
        }
    }

    pub fn has_begun(&self) -> bool {
        self.status.is_some()
    }

    /// A rank is ending the job. The others have `time` at least, or after a fault at most. Returns
    /// whether that is news.
    pub fn note_exit(&mut self, status: i32, is_fault: bool, time: Duration, now: Instant) -> bool {
        let before = self.status;
        let failure = before.filter(|status| *status != 0);
        self.status = failure.or(Some(status));
        // A rank that ends well adds no time to a job that has failed.
        let may_add_time = !self.has_fault && (status != 0 || failure.is_none());
        self.has_fault |= is_fault;
        if before.is_some() && self.end_at.is_none() {
            // The ranks have already been told to end.
            return self.status != before;
        }
        let end_at = revise_end(self.end_at, now + time, is_fault, may_add_time);
        let has_moved = self.end_at != Some(end_at);
        if has_moved {
            self.end_at = Some(if is_fault { end_at } else { end_at + SLACK });
        }
        has_moved || self.status != before
    }

    /// A rank is waiting for its output to be read. Returns whether that is news.
    pub fn note_flushing(&mut self, now: Instant) -> bool {
        let is_news = self.give_up_at.is_some_and(|at| at < now + self.patience);
        if is_news {
            self.give_up_at = Some(now + self.patience + 4 * SLACK);
        }
        is_news
    }

    pub fn deadline(&self) -> Option<Instant> {
        [self.end_at, self.look_at, self.give_up_at].into_iter().flatten().min()
    }

    pub fn step(&mut self, now: Instant) -> Option<Step> {
        let status = self.status?;
        let is_due = |deadline: &mut Option<Instant>| deadline.take_if(|at| *at <= now).is_some();
        if is_due(&mut self.end_at) {
            self.look_at = Some(now + SLACK);
            self.give_up_at = Some(now + self.patience);
            Some(Step::End(status))
        } else if is_due(&mut self.look_at) {
            self.look_at = Some(now + SLACK);
            Some(Step::Look)
        } else {
            is_due(&mut self.give_up_at).then_some(Step::GiveUp(status))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn only_news_is_passed_on_and_only_a_fault_brings_the_end_nearer() {
        let now = Instant::now();
        let mut countdown = Countdown::new(3 * SECOND);
        for (status, is_fault, seconds, is_news, end) in [
            (0, false, 4, true, 4),
            (0, false, 4, false, 4),
            (0, false, 6, true, 6),
            (5, false, 1, true, 6),
            (0, false, 9, false, 6),
            (1, true, 2, true, 2),
            (7, false, 9, false, 2),
        ] {
            assert_eq!(countdown.note_exit(status, is_fault, seconds * SECOND, now), is_news);
            assert_eq!((countdown.deadline().unwrap() - now).as_secs(), end);
        }
        assert_eq!(countdown.step(now + SECOND), None);
        assert_eq!(countdown.step(now + 2 * SECOND), Some(Step::End(5)));
    }

    #[test]
    fn the_job_is_not_killed_while_a_rank_waits_for_its_reader() {
        let now = Instant::now();
        let mut countdown = Countdown::new(3 * SECOND);
        countdown.note_exit(0, false, SECOND, now);
        assert_eq!(countdown.step(now + 2 * SECOND), Some(Step::End(0)));
        assert!(countdown.note_flushing(now + 4 * SECOND));
        for (seconds, expected) in [(6, None), (9, Some(Step::GiveUp(0)))] {
            assert_eq!(countdown.step(now + seconds * SECOND), Some(Step::Look));
            assert_eq!(countdown.step(now + seconds * SECOND), expected);
        }
    }
}
