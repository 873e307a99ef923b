//! Teams: ordered sets of ranks that do collectives together.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use rustc_hash::FxHashMap;

use super::engine::Lease;
use super::tree::{Place, Tree};
use super::turn::Turns;
use crate::topology::Topology;
use crate::{Error, Rank, Result};

/// The identities of two teams of all ranks. Every one but the world's is odd.
pub(super) const WORLD: u64 = 0;
pub(super) const ENDING: u64 = u64::MAX;

/// How far this rank has got in a team's collectives. It outlasts the team.
#[derive(Debug, Default)]
pub(super) struct Tally {
    /// The number of collectives started. Written under the collectives' lock.
    pub sequence: AtomicU32,
    /// The number of the program's calls that those make up.
    pub calls: AtomicU32,
}

/// The job rank of each member of a team. It may outlast the team, in a collective that is in flight.
#[derive(Debug, Clone)]
pub(super) enum Members {
    /// Every rank of the job, in order.
    All,
    Listed(Arc<List>),
}

#[derive(Debug)]
pub(super) struct List {
    job_ranks: Box<[Rank]>,
    /// The inverse, made on first use.
    ranks: OnceLock<FxHashMap<Rank, Rank>>,
}

impl List {
    fn rank_of(&self, job_rank: Rank) -> Option<Rank> {
        let ranks = self.ranks.get_or_init(|| self.job_ranks.iter().copied().zip(0..).collect());
        ranks.get(&job_rank).copied()
    }
}

impl Members {
    pub fn contains(&self, job_rank: Rank) -> bool {
        match self {
            Self::All => true,
            Self::Listed(list) => list.rank_of(job_rank).is_some(),
        }
    }
}

/// An ordered set of ranks, this one among them. Members start its collectives in one order.
/// Dropping it needs no communication, and collectives in flight carry on.
///
/// ```
/// # use gasline_core::raw::*;
/// # let runtime = Runtime::init(&Config::default())?;
/// let colour = i64::from(runtime.rank() % 2);
/// let half = runtime.split_team(runtime.world(), Some(colour), 0)?.expect("it gave a colour");
/// assert_eq!(half.job_rank(half.rank()), Some(runtime.rank()));
/// runtime.barrier_blocking(&half)?;
/// # runtime.finish()?;
/// # Ok::<(), gasline_core::Error>(())
/// ```
///
/// # Errors
///
/// Creating one gives [`RankOutOfRange`](crate::Error::RankOutOfRange) or
/// [`Invalid`](crate::Error::Invalid) for a list that has a stranger, has a rank twice or lacks the
/// caller. A collective gives [`RankOutOfRange`](crate::Error::RankOutOfRange) for a root that is no
/// member, and [`Invalid`](crate::Error::Invalid) for a buffer that cannot exist.
#[derive(Debug)]
pub struct Team {
    /// The same on every member, and 0 for the world.
    pub(crate) id: u64,
    pub(super) place: Place,
    pub(super) tally: Arc<Tally>,
    pub(super) turns: Turns,
    /// The number of times that teams have been made from this one.
    generations: AtomicU32,
    pub(super) members: Members,
    /// Settled at its first barrier or small allreduce.
    pub(super) shm_barrier: OnceLock<Option<Lease>>,
}

impl Team {
    fn new(id: u64, rank: Rank, members: Members, neighbourhoods: &[u32]) -> Self {
        Self {
            id,
            place: Tree::new(neighbourhoods).place(rank),
            tally: Arc::default(),
            turns: Turns::default(),
            generations: AtomicU32::new(0),
            members,
            shm_barrier: OnceLock::new(),
        }
    }

    pub(crate) fn world(topology: &Topology) -> Self {
        Self::new(WORLD, topology.rank, Members::All, &topology.neighbourhoods)
    }

    /// The team in which ranks that have returned meet, apart from any collective of the program's.
    pub(crate) fn ending(topology: &Topology) -> Self {
        Self::new(ENDING, topology.rank, Members::All, &topology.neighbourhoods)
    }

    /// Makes the next collective count as part of the same call of the program's as the last.
    /// Within a turn, it does anyway.
    pub(crate) fn continue_call(&self) {
        if self.turns.open().is_none_or(|open| open.number.is_none()) {
            self.tally.calls.fetch_sub(1, Relaxed);
        }
    }

    /// Makes the next collective count as the program's first.
    pub(crate) fn restart_count(&self) {
        self.tally.calls.store(0, Relaxed);
    }

    /// This process's rank in the team.
    #[inline]
    pub fn rank(&self) -> Rank {
        self.place.rank
    }

    /// The number of members.
    #[inline]
    pub fn size(&self) -> Rank {
        self.place.size
    }

    /// The job rank of the member `rank`, if there is one.
    #[inline]
    pub fn job_rank(&self, rank: Rank) -> Option<Rank> {
        match &self.members {
            Members::All => (rank < self.size()).then_some(rank),
            Members::Listed(list) => list.job_ranks.get(rank as usize).copied(),
        }
    }

    /// The rank in this team of `job_rank`, if it is a member.
    pub fn rank_of(&self, job_rank: Rank) -> Option<Rank> {
        match &self.members {
            Members::All => self.job_rank(job_rank),
            Members::Listed(list) => list.rank_of(job_rank),
        }
    }

    /// The team of `members`, which are ranks in `parent`, unless there are none.
    pub(crate) fn create(
        parent: &Self,
        members: &[Rank],
        topology: &Topology,
    ) -> Result<Option<Self>> {
        let generation = parent.generations.fetch_add(1, Relaxed);
        if members.is_empty() {
            return Ok(None);
        }
        let call = "create team";
        let size = parent.size();
        let job_rank = |&rank: &Rank| {
            parent.job_rank(rank).ok_or(Error::RankOutOfRange { call: call.into(), rank, size })
        };
        let job_ranks: Box<[Rank]> = members.iter().map(job_rank).collect::<Result<_>>()?;
        let mut sorted = members.to_vec();
        sorted.sort_unstable();
        if let Some(pair) = sorted.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(Error::invalid(format!("{call}: rank {} is listed twice", pair[0])));
        }
        let Some(rank) = members.iter().position(|member| *member == parent.rank()) else {
            return Err(Error::invalid(format!(
                "{call}: the caller, rank {}, is not in its own list; give an empty list to join \
                 no team",
                parent.rank()
            )));
        };
        // A hash needs no agreement, and at 64 bits a collision is not a practical concern.
        let mut hasher = DefaultHasher::new();
        parent.id.hash(&mut hasher);
        // The low bits count up, so that teams made one after another take different places in
        // shared memory.
        let count = u64::from((hasher.finish() as u16).wrapping_add(generation as u16));
        (generation, members[0]).hash(&mut hasher);
        let id = hasher.finish() << 17 | count << 1 | 1;
        Ok(Some(Self::listed(id, rank as Rank, job_ranks, topology)))
    }

    /// The team that only these ranks make, with no parent. Each makes it at most once with one `name`.
    pub(crate) fn of_ranks(job_ranks: Box<[Rank]>, name: u64, topology: &Topology) -> Option<Self> {
        let rank = job_ranks.iter().position(|member| *member == topology.rank)?;
        let mut hasher = DefaultHasher::new();
        (&job_ranks, name).hash(&mut hasher);
        Some(Self::listed(hasher.finish() | 1, rank as Rank, job_ranks, topology))
    }

    fn listed(id: u64, rank: Rank, job_ranks: Box<[Rank]>, topology: &Topology) -> Self {
        let neighbourhood = |rank: &Rank| topology.neighbourhoods[*rank as usize];
        let neighbourhoods: Vec<u32> = job_ranks.iter().map(neighbourhood).collect();
        let members = Members::Listed(Arc::new(List { job_ranks, ranks: OnceLock::new() }));
        Self::new(id, rank, members, &neighbourhoods)
    }
}
