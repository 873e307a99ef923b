//! Teams.

use std::sync::Arc;

use super::agreement::digest;
use super::allocation::Memory;
use super::messenger::Messenger;
use crate::runtime::Runtime;
use crate::{Error, Rank, Result, raw};

/// What all the teams of this process share.
pub struct Common {
    pub memory: Memory,
    pub messenger: Messenger,
}

/// An ordered set of ranks, this one among them. [`World`](crate::World) is the team of all.
///
/// A call marked *collective* is made by every member, in the same order. Members that disagree on
/// an allocation or a handler get [`Error::Mismatch`]; any other mismatch that is seen ends the job
/// with a message. Every rank in a team's calls, and in those of what it creates, is a rank in that
/// team. A clone is the same team.
///
/// ```
/// gasline::run(|world| {
///     let half = world.split(world.rank() % 2, 0)?;
///     assert_eq!(half.sum(1)?, half.size());
///     Ok(())
/// });
/// ```
#[derive(Clone)]
pub struct Team {
    pub(super) runtime: &'static Runtime,
    pub(super) shared: &'static Common,
    /// None for the world.
    raw: Option<Arc<raw::Team>>,
    /// A digest of the members.
    pub(super) members: u64,
}

impl Team {
    pub(super) fn world(runtime: &'static Runtime, shared: &'static Common) -> Self {
        Self { runtime, shared, raw: None, members: 0 }
    }

    #[inline(always)]
    pub(super) fn raw(&self) -> &raw::Team {
        self.raw.as_deref().unwrap_or(self.runtime.world())
    }

    /// This process's rank in the team.
    #[inline]
    pub fn rank(&self) -> Rank {
        self.raw().rank()
    }

    /// The number of members.
    #[inline]
    pub fn size(&self) -> Rank {
        self.raw().size()
    }

    /// The rank in the job of the member `rank`, if there is one.
    #[inline]
    pub fn job_rank(&self, rank: Rank) -> Option<Rank> {
        self.raw().job_rank(rank)
    }

    /// The rank in this team of `job_rank`, if it is a member.
    #[inline]
    pub fn rank_of(&self, job_rank: Rank) -> Option<Rank> {
        match &self.raw {
            None => self.job_rank(job_rank),
            Some(team) => team.rank_of(job_rank),
        }
    }

    pub(super) fn job_ranks(&self) -> impl Iterator<Item = Rank> {
        (0..self.size()).filter_map(|rank| self.job_rank(rank))
    }

    pub(super) fn check_rank(&self, call: &'static str, rank: Rank) -> Result<()> {
        let size = self.size();
        if rank < size { Ok(()) } else { Err(Error::RankOutOfRange { call, rank, size }) }
    }

    /// Collective: makes a team of the members that give the same `colour`, ordered by `key` and
    /// then by their ranks here.
    pub fn split(&self, colour: u32, key: u32) -> Result<Self> {
        let team = self.runtime.split_team(self.raw(), Some(colour.into()), key.into())?;
        let team = Self { raw: team.map(Arc::new), ..self.clone() };
        Ok(Self { members: digest(team.job_ranks().collect::<Vec<_>>()), ..team })
    }

    /// Collective: makes a team of the members that share memory with this one.
    pub fn neighbourhood(&self) -> Result<Self> {
        self.split(self.runtime.neighbourhoods()[self.runtime.rank() as usize], 0)
    }
}

impl std::fmt::Debug for Team {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Team").field("rank", &self.rank()).field("size", &self.size()).finish()
    }
}
