//! The way to one closure on every member of a team, from its registration to its release.

use std::any::type_name;
use std::panic::Location;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use gasline_core::extension::{Locate, placed};

use crate::collectives::agreement::{Motion, digest};
use crate::job::activity::Sending;
use crate::job::team::Team;
use crate::messages::message::{Message, append, take};
use crate::messages::messenger::{BATCH, Messenger, RESULTS, Request};
use crate::reply::Reply;
use crate::{Error, Rank, Result};

/// Calls that go together are sent when they have this many bytes.
const CALLS_AT_ONCE: usize = 16 << 10;

pub struct Route {
    pub team: Team,
    pub messenger: &'static Messenger,
    /// The same on all members.
    pub id: u64,
    /// For each member, its rank in the job and the closure's index there.
    targets: Box<[(Rank, u32)]>,
    is_released: AtomicBool,
}

impl Route {
    /// Collective: checks that all members are registering a `closure` of one type, with messages of
    /// type `M`, at one place in the source and for one `object`. Here it has `index`, and it is
    /// removed if they are not.
    #[track_caller]
    pub fn agree<M: ?Sized>(
        team: &Team,
        closure: &str,
        object: u64,
        index: u32,
    ) -> Result<Arc<Self>> {
        let place = Location::caller();
        let messenger = &team.shared.messenger;
        let subject = digest((closure, type_name::<M>(), object, place.line(), place.column()));
        let mine = [index.into(), team.shared.memory.new_id(team.runtime.rank()), 0];
        let remarks = team.agree(Motion::Register, subject, &[mine]).inspect_err(|_| {
            // A thread that may not wait leaves the closure unreachable, but not dropped.
            let _ = messenger.remove(index);
        })?;
        let targets = team.job_ranks().zip(remarks.iter().map(|[index, ..]| *index as u32));
        let team = team.clone();
        let id = remarks[0][1];
        let targets = targets.collect();
        Ok(Arc::new(Self { team, messenger, id, targets, is_released: false.into() }))
    }

    pub fn is_released(&self) -> bool {
        self.is_released.load(Relaxed)
    }

    #[inline(always)]
    #[track_caller]
    pub fn target(&self, call: &'static str, rank: Rank) -> Result<(Rank, u32)> {
        match self.targets.get(rank as usize) {
            Some(target) => Ok(*target),
            None => {
                let size = self.targets.len() as Rank;
                Err(Error::RankOutOfRange { call: placed(call), rank, size })
            }
        }
    }

    #[inline(always)]
    #[track_caller]
    pub fn check_open(&self, call: &'static str) -> Result<()> {
        if self.is_released() { Err(Error::Released { call: placed(call) }) } else { Ok(()) }
    }

    /// Lets this thread send, until the result is dropped.
    #[inline(always)]
    #[track_caller]
    pub fn admit(&self, call: &'static str) -> Result<Sending> {
        let sending = Sending::begin(call)?;
        self.check_open(call)?;
        Ok(sending)
    }

    /// Makes many calls with few messages. `write` adds the argument for an item to a batch.
    /// If it fails for any, none is made.
    #[track_caller]
    pub fn call_many<I, R>(
        &self,
        items: impl IntoIterator<Item = I>,
        mut write: impl FnMut(I, &mut Batches) -> Result<()>,
        mut read: impl FnMut(&mut &[u8]) -> Result<R>,
    ) -> Result<Vec<R>> {
        let mut batches = Batches { order: Vec::new(), of: vec![Vec::new(); self.targets.len()] };
        items.into_iter().try_for_each(|item| write(item, &mut batches)).here()?;
        let sending = self.admit("call")?;
        let mut replies = Vec::new();
        for turn in 0..batches.of.iter().map(Vec::len).max().unwrap_or(0) {
            for rank in self.team.in_turn() {
                let Some(batch) = batches.of[rank as usize].get_mut(turn) else { continue };
                let (target, index) = self.targets[rank as usize];
                let (reply, ticket) = Reply::<()>::expect(self.messenger, target, |_| Ok(()));
                let head = [index | BATCH | RESULTS, ticket];
                self.messenger.send(&sending, target, head, &std::mem::take(batch))?;
                replies.push((rank, reply));
            }
        }
        drop(sending);
        let mut results = vec![Vec::new(); self.targets.len()];
        for (rank, reply) in replies {
            results[rank as usize].extend_from_slice(&reply.into_bytes()?);
        }
        let mut unread = Vec::from_iter(results.iter().map(Vec::as_slice));
        let mut all = Vec::with_capacity(batches.order.len());
        for rank in batches.order {
            all.push(read(&mut unread[rank as usize]).here()?);
        }
        Ok(all)
    }

    /// Refuses further messages from this rank, and sends those that its batches hold.
    pub fn close(&self) -> Result<()> {
        self.is_released.store(true, SeqCst);
        self.team.shared.outboxes.close(Some(self.id))
    }

    pub fn remove_receiver(&self) -> Result<()> {
        self.messenger.remove(self.targets[self.team.rank() as usize].1)
    }

    /// Collective: drops the closure once nothing more can reach it.
    #[track_caller]
    pub fn release(&self) -> Result<()> {
        self.check_open("release")?;
        self.team.confirm(Motion::Release, self.id)?;
        // Tasks that are under way may still send to it.
        self.team.continued().settle()?;
        self.close()?;
        self.team.continued().settle()?;
        self.remove_receiver()
    }
}

impl std::fmt::Debug for Route {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.team.fmt(out)
    }
}

/// The arguments of [`Route::call_many`].
pub struct Batches {
    /// The target of each call.
    order: Vec<Rank>,
    /// For each member.
    of: Vec<Vec<Vec<u8>>>,
}

impl Batches {
    /// The batch to which the next call's argument must be added. `rank` is a member.
    #[inline]
    pub fn next(&mut self, rank: Rank) -> &mut Vec<u8> {
        self.order.push(rank);
        let batches = &mut self.of[rank as usize];
        if batches.last().is_none_or(|last| last.len() >= CALLS_AT_ONCE) {
            batches.push(Vec::with_capacity(batches.last().map_or(0, |_| CALLS_AT_ONCE + 64)));
        }
        batches.last_mut().expect("there is one")
    }
}

/// How one type is added to a batch and taken from one, for a type that cannot name its encoding.
pub struct Codec<M> {
    pub append: fn(&M, &mut Vec<u8>) -> Result<()>,
    pub take: fn(&mut &[u8]) -> Result<M>,
}

impl<M> Codec<M> {
    pub fn new<K>() -> Self
    where
        M: Message<K>,
    {
        Self { append: append::<M, K>, take: take::<M, K> }
    }
}

/// The rank in `team` of a request's sender.
#[inline(always)]
pub fn sender(team: &Team, request: &Request<'_>) -> Result<Rank> {
    team.rank_of(request.source()).ok_or_else(|| Error::invalid("it is not in the handler's team"))
}
