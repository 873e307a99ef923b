//! The way to one closure on every member of a team, from its registration on.

use std::any::type_name;
use std::panic::Location;
use std::sync::Arc;

use gasline_core::extension::{Locate, placed};

use crate::collectives::agreement::{Motion, digest};
use crate::job::activity::Sending;
use crate::job::lifecycle::{Birth, Hold, Life};
use crate::job::team::Team;
use crate::messages::messenger::{BATCH, Messenger, RESULTS, Receiver, Request};
use crate::messages::recording::Callee;
use crate::reply::Reply;
use crate::{Error, Rank, Result};

/// Calls that go together are sent when they have this many bytes.
const CALLS_AT_ONCE: usize = 16 << 10;

pub struct Route {
    pub team: Team,
    pub messenger: &'static Messenger,
    /// For each member, its rank in the job and the closure's index there.
    targets: Arc<[(Rank, u32)]>,
    pub life: Arc<Life>,
    /// Present in the routes of handles.
    _hold: Option<Hold>,
}

/// What the members must agree on when they register a closure, beside its place in the source.
pub struct Signature {
    /// The names of the closure's type, and of the messages'.
    pub closure: &'static str,
    pub messages: &'static str,
    /// The identity of the array that it changes, or 0.
    pub array: u64,
}

impl Signature {
    pub fn of<M: ?Sized, F>(_closure: &F) -> Self {
        Self { closure: type_name::<F>(), messages: type_name::<M>(), array: 0 }
    }
}

impl Route {
    /// Collective: registers `receiver` on this rank, for as long as the life that is being born.
    #[track_caller]
    pub fn register(
        mut birth: Birth,
        call: &'static str,
        signature: Signature,
        receiver: impl Receiver,
    ) -> Result<Arc<Self>> {
        let life = Arc::clone(birth.life());
        let team = life.team.clone();
        let _turn = life.team.turn(call)?;
        let place = Location::caller();
        let Signature { closure, messages, array } = signature;
        let subject = digest((closure, messages, array, place.line(), place.column()));
        let messenger = &team.shared.messenger;
        let registration = messenger.add(Callee { call, place, closure }, receiver);
        let remark = [registration.index.into(), 0];
        let ((), remarks) = birth.agree(Motion::Register, subject, || ((), remark))?;
        let targets =
            team.job_ranks().zip(remarks.iter().map(|[index, _]| *index as u32)).collect();
        let hold = birth.enrol(Arc::new(registration));
        Ok(Arc::new(Self { team, messenger, targets, life: Arc::clone(&life), _hold: Some(hold) }))
    }

    /// The same way, with another hold or with none.
    pub fn held_by(&self, hold: Option<Hold>) -> Self {
        Self {
            team: self.team.clone(),
            messenger: self.messenger,
            targets: Arc::clone(&self.targets),
            life: Arc::clone(&self.life),
            _hold: hold,
        }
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

    /// Lets this thread send, until the result is dropped.
    #[inline(always)]
    #[track_caller]
    pub fn admit(&self, call: &'static str) -> Result<Sending> {
        let sending = Sending::begin(call)?;
        self.life.check_open(call)?;
        Ok(sending)
    }

    /// Sends a member a request, whose reply `decode` will read.
    #[inline]
    #[track_caller]
    pub fn call_async<R>(
        &self,
        call: &'static str,
        rank: Rank,
        bytes: &[u8],
        decode: fn(&[u8]) -> Result<R>,
    ) -> Result<Reply<R>> {
        let (rank, index) = self.target(call, rank)?;
        let sending = self.admit(call)?;
        let (reply, ticket) = Reply::expect(self.messenger, rank, decode);
        self.messenger.send(&sending, rank, [index, ticket], bytes).map(|()| reply)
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

    /// Collective: drops the closure once nothing more can reach it.
    #[track_caller]
    pub fn free(&self, call: &'static str) -> Result<()> {
        let _turn = self.team.turn(call)?;
        self.life.close(call)?;
        self.life.reclaim();
        Ok(())
    }

    /// Collective: the same, after all other work has ended too.
    #[track_caller]
    pub fn release(&self) -> Result<()> {
        let _turn = self.team.turn("release")?;
        self.life.check_open("release")?;
        self.team.quiesce()?;
        self.free("release")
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

/// The rank in `team` of a request's sender.
#[inline(always)]
pub fn sender(team: &Team, request: &Request<'_>) -> Result<Rank> {
    team.rank_of(request.source()).ok_or_else(|| Error::invalid("it is not in the handler's team"))
}
