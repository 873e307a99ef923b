//! Teams.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use gasline_core::extension::{Extension, placed};

use crate::collectives::agreement::digest;
use crate::job::keeper::Keeper;
use crate::job::lifecycle::Census;
use crate::memory::global_box::Boxes;
use crate::memory::segment::Memory;
use crate::messages::messenger::{Messenger, Request, Service};
use crate::messages::outbox::Outboxes;
use crate::raw::Runtime;
use crate::tasks::{Executor, Scopes, serve_queue};
use crate::{Error, Rank, Result, raw};

/// What all the teams of this process share.
pub struct Common {
    pub memory: Memory,
    pub messenger: Messenger,
    pub outboxes: Outboxes,
    pub executor: Executor,
    pub scopes: Scopes,
    pub boxes: Boxes,
    pub census: Census,
    pub keeper: Keeper,
}

static COMMON: OnceLock<Common> = OnceLock::new();

impl Common {
    /// After this, the rank takes messages.
    pub fn open(
        runtime: &'static Runtime,
        segment: Range<usize>,
        is_pinned: bool,
    ) -> Result<&'static Self> {
        let common = COMMON.get_or_init(|| Self {
            memory: Memory::new(runtime, segment, is_pinned),
            messenger: Messenger::new(runtime),
            outboxes: Outboxes::new(runtime),
            executor: Executor::new(runtime),
            scopes: Scopes::default(),
            boxes: Boxes::default(),
            census: Census::default(),
            keeper: Keeper::new(),
        });
        let messenger = &common.messenger;
        messenger.add_service(Service::Boxes, |request: &mut Request<'_>, bytes: &[u8]| {
            Boxes::serve(common, request, bytes)
        });
        messenger.add_service(Service::KeepPages, |request: &mut Request<'_>, _: &[u8]| {
            common.memory.keep_pages();
            request.reply(&[])
        });
        messenger.add_service(Service::TaskQueue, |request: &mut Request<'_>, _: &[u8]| {
            serve_queue(common, request)
        });
        messenger.add_service(Service::Census, |request: &mut Request<'_>, notices: &[u8]| {
            Census::serve(common, request, notices)
        });
        runtime.add_to_hang_report(|| common.waiting_for());
        messenger.open().map(|()| common)
    }

    /// For code that runs only once the job has started, and has no handle at hand.
    #[inline]
    pub fn get() -> &'static Self {
        COMMON.get().expect("the job has started")
    }

    /// The same, for code that a program may call at any time.
    pub fn if_started() -> Option<&'static Self> {
        COMMON.get()
    }

    pub fn world(&'static self) -> Team {
        Team { runtime: self.messenger.runtime, shared: self, raw: None, members: 0 }
    }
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
    pub(crate) runtime: &'static Runtime,
    pub(crate) shared: &'static Common,
    /// None for the world.
    raw: Option<Arc<raw::Team>>,
    /// A digest of the members.
    pub(crate) members: u64,
}

impl Team {
    /// All ranks, as they meet once they have returned.
    pub(crate) fn for_ending(&self) -> Self {
        let ending = self.runtime.ending_team();
        Self { raw: Some(Arc::new(ending)), ..self.shared.world() }
    }

    /// The members from the next one on, so that not all send to one at once.
    pub(crate) fn in_turn(&self) -> impl Iterator<Item = Rank> + use<> {
        (self.rank() + 1..self.size()).chain(0..=self.rank())
    }

    #[inline(always)]
    pub(crate) fn raw(&self) -> &raw::Team {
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

    pub(crate) fn job_ranks(&self) -> impl Iterator<Item = Rank> {
        (0..self.size()).filter_map(|rank| self.job_rank(rank))
    }

    /// Whether every member of `other` is one of this.
    pub(crate) fn includes(&self, other: &Self) -> bool {
        self.size() == self.runtime.size()
            || self.members == other.members
            || other.job_ranks().all(|rank| self.rank_of(rank).is_some())
    }

    #[track_caller]
    pub(crate) fn check_rank(&self, call: &'static str, rank: Rank) -> Result<()> {
        let size = self.size();
        if rank < size {
            Ok(())
        } else {
            Err(Error::RankOutOfRange { call: placed(call), rank, size })
        }
    }

    /// Collective: makes a team of the members that give the same `colour`, ordered by `key` and
    /// then by their ranks here.
    #[track_caller]
    pub fn split(&self, colour: u32, key: u32) -> Result<Self> {
        let _turn = self.turn("split")?;
        let team = self.runtime.split_team(self.raw(), Some(colour.into()), key.into())?;
        team.iter().for_each(|team| self.runtime.collectives().enrol(team));
        let team = Self { raw: team.map(Arc::new), ..self.clone() };
        Ok(Self { members: digest(team.job_ranks().collect::<Vec<_>>()), ..team })
    }

    /// Collective: makes a team of the members that share memory with this one.
    #[track_caller]
    pub fn neighbourhood(&self) -> Result<Self> {
        let _turn = self.turn("neighbourhood")?;
        self.split(self.runtime.neighbourhoods()[self.runtime.rank() as usize], 0)
    }
}

impl std::fmt::Debug for Team {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Team").field("rank", &self.rank()).field("size", &self.size()).finish()
    }
}
