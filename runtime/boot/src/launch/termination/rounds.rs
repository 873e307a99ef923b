//! The launcher's part in the [rounds](crate::ending) that follow a rank's end with status 0.

use super::{State, Termination, Verdict};
use crate::ending::{Decision, Stance, decide};
use crate::message::Notice;

pub struct Rounds {
    stances: Vec<Option<Stance>>,
    given: usize,
    /// Ranks that have called `_exit(0)`. They count as ended in every round.
    vanished: Vec<u32>,
    is_watching: bool,
    is_stopped: bool,
}

impl Rounds {
    pub fn new(size: u32) -> Self {
        Self {
            stances: vec![None; size as usize],
            given: 0,
            vanished: Vec::new(),
            is_watching: false,
            is_stopped: false,
        }
    }

    fn add(&mut self, rank: u32, stance: Stance) {
        self.given += usize::from(self.stances[rank as usize].replace(stance).is_none());
    }
}

impl Termination {
    /// Has the ranks that are still running say when they are idle.
    pub(super) fn watch(&mut self) {
        if !self.rounds.is_stopped && !std::mem::replace(&mut self.rounds.is_watching, true) {
            self.tell(Notice::Watch);
        }
    }

    pub(super) fn stand(&mut self, rank: u32, stance: Stance) {
        let rounds = &mut self.rounds;
        rounds.add(rank, stance);
        if rounds.is_stopped || rounds.given < rounds.stances.len() {
            return;
        }
        let stances: Vec<_> = rounds.stances.iter_mut().filter_map(Option::take).collect();
        rounds.given = 0;
        for rank in rounds.vanished.clone() {
            rounds.add(rank, Stance::Gone);
        }
        let decision = decide(&stances);
        rounds.is_stopped = decision == Decision::Over;
        self.tell(Notice::Decided { decision });
    }

    /// Something else is ending the job, so no rank is to wait for a round.
    pub(super) fn stop_rounds(&mut self) {
        if !std::mem::replace(&mut self.rounds.is_stopped, true) {
            self.tell(Notice::Decided { decision: Decision::Exit });
        }
    }

    /// A rank has exited with 0 and run no exit handler. It cannot serve the others, but they go on.
    pub(super) fn vanished(&mut self, rank: u32) {
        self.rounds.vanished.push(rank);
        self.watch();
        self.stand(rank, Stance::Gone);
        self.check_start_up();
        if self.count(State::Finishing) > 0 {
            let line = format!("{} exited while the job was finishing", self.name(rank));
            self.abort(Verdict::new(1, line));
        }
    }

    pub(super) fn check_start_up(&mut self) {
        if let Some(&rank) = self.rounds.vanished.first().filter(|_| self.contributed > 0) {
            let line = format!("{} exited while the job was starting", self.name(rank));
            self.abort(Verdict::new(1, line));
        }
    }
}
