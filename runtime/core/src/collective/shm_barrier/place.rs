//! A run's place in shared memory, from its team's first barrier until the team is dropped.

use std::collections::VecDeque;

use gasline_pshm::Member;

use super::{Run, ShmBarriers};
use crate::collective::engine::Collectives;
use crate::collective::team::Team;
use crate::collective::tree::NEAR;
use crate::sync::lock;

/// Gives the place back when a team is dropped, or once its collectives in flight have ended.
pub(in crate::collective) struct Lease {
    team: u64,
    collectives: &'static Collectives,
}

impl std::fmt::Debug for Lease {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_tuple("Lease").field(&self.team).finish()
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Self { team, collectives } = *self;
        // A forked child has a copy of the team, but the place is its parent's.
        if collectives.process != std::process::id() {
            return;
        }
        lock(&collectives.dropped).push(team);
        // A reduction operator may drop a team, under this lock. The next claim or drop then frees it.
        if let Some(mut table) = collectives.table.try_lock() {
            collectives.free_places(&mut table.shm_barriers);
        }
    }
}

impl ShmBarriers {
    pub(super) fn leave(&mut self, team: u64) {
        self.runs.remove(&team).into_iter().for_each(|run| run.barrier.leave());
    }
}

impl Collectives {
    /// Whether the team's barriers and small allreduces go this way, which all of a run agree on.
    #[inline(always)]
    pub(in crate::collective) fn has_shm_barrier(&'static self, team: &Team) -> bool {
        team.shm_barrier.get_or_init(|| self.claim(team)).is_some()
    }

    fn free_places(&self, shm: &mut ShmBarriers) {
        for team in lock(&self.dropped).drain(..) {
            match shm.runs.get_mut(&team) {
                Some(run) if run.is_active => run.is_dropped = true,
                _ => shm.leave(team),
            }
        }
    }

    #[cold]
    fn claim(&'static self, team: &Team) -> Option<Lease> {
        let place = &team.place;
        let topology = self.transport.topology;
        let job_rank = |rank| team.job_rank(rank).expect("a place names members only");
        let member = |rank| (rank, topology.neighbour(rank).expect("a run is of neighbours"));
        let members: Box<[_]> = place.run.clone().map(job_rank).map(member).collect();
        if members.len() == 1 {
            return None;
        }
        let shm = &mut self.table.lock().shm_barriers;
        self.free_places(shm);
        let index = (place.rank - place.run.start) as usize;
        let is_whole = members.len() == place.size as usize;
        let member = Member { group: team.id, of: members.len(), is_first: index == 0 };
        let run = Run {
            barrier: self.pshm.barriers(members[0].1).claim(member, self.pshm.size())?,
            team: team.members.clone(),
            is_flat: is_whole && members.len() <= NEAR,
            above: (index == 0 && !is_whole).then(|| place.above_runs(job_rank).into()),
            members,
            index,
            rounds: VecDeque::new(),
            first: 0,
            last_sequence: 0,
            stall: None,
            is_active: false,
            is_dropped: false,
        };
        shm.runs.insert(team.id, run);
        Some(Lease { team: team.id, collectives: self })
    }
}
