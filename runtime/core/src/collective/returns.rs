//! Finding out that a rank has returned while others still call collectives with it.
//!
//! For each of its teams, a rank that returns sends the next member a probe in the name of the first
//! collective that it has not called. If any member calls that one, so does one that follows a member
//! which has returned, and it sees a mismatch.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;

use super::call::Call;
use super::engine::Collectives;
use super::messages::{Header, Key, PROBE};
use super::mismatch::Mismatch;
use super::operation::Phase;
use super::team::{Tally, Team};
use super::wording::{self, Title};
use crate::Rank;

/// Teams that have been dropped are forgotten when there are this many.
const MAX_DROPPED: usize = 4096;

/// The teams that this rank is or was in, each with the job rank of its next member.
#[derive(Default)]
pub struct Roll {
    teams: FxHashMap<u64, (Arc<Tally>, Rank)>,
    /// How many were in use when the others were last forgotten.
    in_use: usize,
}

impl Roll {
    #[cold]
    pub fn add(&mut self, team: &Team) {
        if self.teams.len() > 2 * self.in_use + MAX_DROPPED {
            self.teams.retain(|_, (tally, _)| Arc::strong_count(tally) > 1);
            self.in_use = self.teams.len();
        }
        let next = team.job_rank((team.rank() + 1) % team.size()).expect("it is a member");
        self.teams.insert(team.id, (Arc::clone(&team.tally), next));
    }

    fn counts(&self, team: u64) -> Option<[u32; 2]> {
        let (tally, _) = self.teams.get(&team)?;
        Some([tally.sequence.load(Relaxed), tally.calls.load(Relaxed)])
    }

    pub fn has_called(&self, (team, sequence): Key) -> bool {
        self.counts(team).is_some_and(|[next, _]| next.wrapping_sub(sequence) as i32 > 0)
    }

    /// That of a collective which this rank has yet to call.
    pub fn title(&self, (team, sequence): Key) -> Title {
        let [next, calls] = self.counts(team).unwrap_or_default();
        Title { team, number: calls.wrapping_add(sequence.wrapping_sub(next)).wrapping_add(1) }
    }
}

impl Collectives {
    /// Makes [`announce_return`](Self::announce_return) cover a team that has had no collective.
    pub fn enrol(&self, team: &Team) {
        self.table.lock().roll.add(team);
    }

    /// For a rank that has ended, and will call no more collectives: ends the job if another rank
    /// has sent it a message of one. The next member of that team may never call it.
    pub fn check_uncalled(&self) {
        self.locked(self.table.lock(), |table| {
            let roll = &table.roll;
            let mut uncalled = table.operations.iter().filter(|(key, operation)| {
                operation.phase == Phase::Early
                    && roll.counts(key.0).is_some()
                    && !roll.has_called(*key)
            });
            let line = uncalled.find_map(|(key, operation)| {
                operation.waiting_for(roll.title(key), &table.history)
            });
            line.map_or(Ok(()), |line| {
                Err(Mismatch::Worded(wording::ended(self.transport.rank, &line)).into())
            })
        });
    }

    /// A number that changes whenever this rank calls a collective.
    pub fn count_calls(&self) -> u64 {
        let table = self.table.lock();
        table.roll.teams.values().map(|(tally, _)| u64::from(tally.sequence.load(Relaxed))).sum()
    }

    /// Why a rank fails that is in a collective when no other rank will do any more.
    pub fn explain_stranding(&self) -> String {
        wording::stranded(&self.waiting_for())
    }

    /// Ends the job if any member of a team calls a collective that this rank has not called by now.
    pub fn announce_return(&self) {
        self.locked(self.table.lock(), |table| {
            for (&team, (tally, next)) in &table.roll.teams {
                let sequence = tally.sequence.load(Relaxed);
                let probe = Header { team, sequence, tag: PROBE, call: Call::RETURN };
                table.messenger.control.send(*next, probe, &[]);
            }
            Ok(())
        });
    }
}
