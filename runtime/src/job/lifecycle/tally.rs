//! Deciding that no member has a handle to a shared thing, and that none can get one. It does no I/O.
//!
//! One member, the thing's *home*, keeps a tally. Every member reports to it each time that it is
//! left with no handle, once the messages that it has sent have arrived. For most things the last
//! report settles it.
//!
//! But a task gets a handle to itself, and an object's handle travels in messages. A member that has
//! reported may so be revived by one that has yet to. The home therefore asks every member whether
//! it has stayed idle since its report. If all have, there was a moment at which all were idle with
//! no message under way, and after that nothing can happen. This is Mattern's method of two waves.

use rustc_hash::FxHashMap;

use super::Revival;
use crate::Rank;

/// What a member says when it has no handle.
#[derive(Debug, Clone, Copy)]
pub struct Report {
    /// How often it has been revived. Reports may overtake each other.
    pub version: u64,
    /// The handles that it has put in messages, less those that it has taken out.
    pub balance: i64,
}

/// What the home is to do.
#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    Wait,
    /// Some handle is in a batch, or in a result that nobody has read, or has been discarded with one.
    Unbalanced,
    /// Ask each member whether it is still idle, at the version of its [report](Tally::reports).
    Ask {
        round: u64,
    },
    Reclaim,
}

pub struct Tally {
    size: Rank,
    revival: Revival,
    reports: FxHashMap<Rank, Report>,
    balance: i64,
    /// Goes up with each report, so that answers to older questions do not count.
    round: u64,
    confirmations: Rank,
}

impl Tally {
    pub fn new(size: Rank, revival: Revival) -> Self {
        Self {
            size,
            revival,
            reports: FxHashMap::default(),
            balance: 0,
            round: 0,
            confirmations: 0,
        }
    }

    pub fn reports(&self) -> impl Iterator<Item = (Rank, Report)> {
        self.reports.iter().map(|(rank, report)| (*rank, *report))
    }

    pub fn take_report(&mut self, rank: Rank, report: Report) -> Verdict {
        let earlier = self.reports.get(&rank);
        if earlier.is_some_and(|earlier| earlier.version > report.version) {
            return Verdict::Wait;
        }
        self.balance += report.balance - earlier.map_or(0, |earlier| earlier.balance);
        self.reports.insert(rank, report);
        self.round += 1;
        match self.revival {
            _ if self.reports.len() < self.size as usize => Verdict::Wait,
            Revival::Never => Verdict::Reclaim,
            Revival::ByMessage if self.balance != 0 => Verdict::Unbalanced,
            Revival::ByMessage => self.ask(),
        }
    }

    /// Also for a tally that is unbalanced, once it is known that no message is left.
    pub fn ask(&mut self) -> Verdict {
        self.round += 1;
        self.confirmations = 0;
        Verdict::Ask { round: self.round }
    }

    /// A member that is not still idle gives no answer, but another report later.
    pub fn take_confirmation(&mut self, round: u64) -> Verdict {
        if round != self.round {
            return Verdict::Wait;
        }
        self.confirmations += 1;
        if self.confirmations == self.size { Verdict::Reclaim } else { Verdict::Wait }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug)]
    enum Flight {
        Handle(usize),
        Report(usize, Report),
        Question { to: usize, version: u64, round: u64 },
        Confirmation(u64),
    }

    struct Member {
        holds: u32,
        report: Report,
        is_noted: bool,
    }

    /// Ranks that pass handles on and drop them, while all messages arrive in any order.
    struct Simulation {
        members: Vec<Member>,
        flights: Vec<Flight>,
        tally: Tally,
        is_reclaimed: bool,
    }

    impl Simulation {
        fn deliver(&mut self, choice: usize) {
            let verdict = match self.flights.swap_remove(choice % self.flights.len()) {
                Flight::Handle(to) => {
                    let member = &mut self.members[to];
                    member.holds += 1;
                    member.report.version += 1;
                    member.report.balance -= 1;
                    return;
                }
                Flight::Question { to, version, round } => {
                    let member = &self.members[to];
                    if member.holds == 0 && member.report.version == version {
                        self.flights.push(Flight::Confirmation(round));
                    }
                    return;
                }
                Flight::Report(from, report) => self.tally.take_report(from as Rank, report),
                Flight::Confirmation(round) => self.tally.take_confirmation(round),
            };
            if let Verdict::Ask { round } = verdict {
                self.flights.extend(self.tally.reports().map(|(to, Report { version, .. })| {
                    Flight::Question { to: to as usize, version, round }
                }));
            }
            if verdict == Verdict::Reclaim {
                assert!(self.members.iter().all(|member| member.holds == 0));
                assert!(!self.flights.iter().any(|flight| matches!(flight, Flight::Handle(_))));
                self.is_reclaimed = true;
            }
        }

        fn act(&mut self, action: u8, rank: usize, choice: usize) {
            let size = self.members.len();
            let member = &mut self.members[rank % size];
            match action {
                0 if member.holds > 0 => {
                    member.report.version += 1;
                    member.report.balance += 1;
                    self.flights.push(Flight::Handle(choice % size));
                }
                1 if member.holds > 0 => {
                    member.holds -= 1;
                    member.is_noted |= member.holds == 0;
                }
                2 if std::mem::take(&mut member.is_noted) && member.holds == 0 => {
                    self.flights.push(Flight::Report(rank % size, member.report));
                }
                3 if !self.flights.is_empty() => self.deliver(choice),
                _ => {}
            }
        }
    }

    proptest::proptest! {
        #![proptest_config(proptest::test_runner::Config::with_cases(3000))]

        #[test]
        fn a_thing_is_reclaimed_when_no_handle_is_left_and_never_before(
            size in 1..4usize,
            script in proptest::collection::vec((0..4u8, 0..12usize, 0..60usize), 0..150),
        ) {
            let report = Report { version: 0, balance: 0 };
            let mut job = Simulation {
                members: (0..size).map(|_| Member { holds: 1, report, is_noted: false }).collect(),
                flights: Vec::new(),
                tally: Tally::new(size as Rank, Revival::ByMessage),
                is_reclaimed: false,
            };
            script.into_iter().for_each(|(action, rank, choice)| job.act(action, rank, choice));
            for step in 0..3000 {
                job.act(1 + (step % 3) as u8, step / 3, step);
            }
            assert!(job.is_reclaimed, "{:?}", job.flights);
        }
    }
}
