//! Typed active messages and remote calls.

use std::any::type_name;
use std::marker::PhantomData;
use std::panic::Location;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use gasline_boot::Progress;

use super::aggregate::Batch;
use super::agreement::{Motion, digest};
use super::message::{Message, for_each};
use super::messenger::{Messenger, NO_REPLY, Request};
use super::team::Team;
use crate::event::Event;
use crate::runtime::Runtime;
use crate::sync::lock;
use crate::{Error, Rank, Result};

/// The way to one closure on every member of a team.
#[derive(Clone)]
pub(super) struct Route {
    pub team: Team,
    pub messenger: &'static Messenger,
    /// The same on all members.
    pub id: u64,
    /// For each member, its rank in the job and the closure's index there.
    targets: Arc<[(Rank, u32)]>,
}

impl Route {
    /// Collective: checks that all members are registering a closure of type `F`, with messages of
    /// type `M`, at one place in the source and for one `object`. Here it has `index`.
    #[track_caller]
    pub fn agree<F, M>(team: &Team, object: u64, index: u32) -> Result<Self> {
        let place = Location::caller();
        let types = (type_name::<F>(), type_name::<M>(), size_of::<M>());
        let subject = digest((types, object, place.line(), place.column()));
        let mine = [index.into(), team.shared.memory.new_id(team.runtime.rank()), 0];
        let remarks = team.agree(Motion::Register, subject, &[mine]).map_err(|mut error| {
            if let Error::Mismatch { theirs, .. } = &mut error {
                *theirs += &format!(" while this one is at {place}");
            }
            error
        })?;
        let targets = team.job_ranks().zip(remarks.iter().map(|[index, ..]| *index as u32));
        let (messenger, id) = (&team.shared.messenger, remarks[0][1]);
        Ok(Self { team: team.clone(), messenger, id, targets: targets.collect() })
    }

    #[inline(always)]
    pub fn target(&self, call: &'static str, rank: Rank) -> Result<(Rank, u32)> {
        match self.targets.get(rank as usize) {
            Some(target) => Ok(*target),
            None => Err(Error::RankOutOfRange { call, rank, size: self.targets.len() as Rank }),
        }
    }
}

impl std::fmt::Debug for Route {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.team.fmt(out)
    }
}

/// The rank in `team` of a request's sender.
#[inline(always)]
pub(super) fn sender(team: &Team, request: &Request<'_>) -> Result<Rank> {
    team.rank_of(request.source())
        .ok_or_else(|| Error::Invalid("it is not in the handler's team".into()))
}

/// A closure that members of a team run on each other, with an argument `A` and a result `R`.
///
/// The closure gets the sender's rank and the argument. It runs on the progress thread, or on a
/// thread that is inside a call of this library, so it must not need a lock that is held across
/// such a call. It may use this rank's part of a [`Shared`](crate::Shared); any call that
/// communicates or waits gives it [`Error::InHandler`]. If it panics, the job ends with a line that
/// names its rank and the sender. Each message is handled once, in no promised order.
///
/// ```
/// gasline::run(|world| {
///     let square = world.handler(|_from, number: u64| number * number)?;
///     let next = (world.rank() + 1) % world.size();
///     assert_eq!(square.call(next, &12)?, 144);
///     Ok(())
/// });
/// ```
#[derive(Debug)]
pub struct Handler<A, R = ()> {
    route: Route,
    types: PhantomData<fn(A) -> R>,
}

impl<A, R> Clone for Handler<A, R> {
    fn clone(&self) -> Self {
        Self { route: self.route.clone(), types: PhantomData }
    }
}

impl Team {
    /// Collective: registers `body` on this rank, and keeps it for the rest of the job. Members
    /// that are not all at the same call in the source get [`Error::Mismatch`].
    #[track_caller]
    pub fn handler<A, R, F>(&self, body: F) -> Result<Handler<A, R>>
    where
        A: Message,
        R: Message,
        F: Fn(Rank, A) -> R + Send + Sync + 'static,
    {
        let team = self.clone();
        let index =
            self.shared.messenger.add_lasting(move |request: &mut Request<'_>, bytes: &[u8]| {
                let from = sender(&team, request)?;
                if request.is_batch() {
                    for_each(bytes, |argument| drop(body(from, argument)))?;
                    return request.reply(&[]);
                }
                let result = body(from, A::decode(bytes)?);
                if request.wants_reply() {
                    result.encode(|bytes| request.reply(bytes))
                } else {
                    Ok(())
                }
            });
        Ok(Handler { route: Route::agree::<F, (A, R)>(self, 0, index)?, types: PhantomData })
    }
}

impl<A: Message, R: Message> Handler<A, R> {
    /// Has `rank` run the closure, and does not wait for that or for its result.
    /// [`World::quiesce`](crate::World::quiesce) does.
    #[inline]
    pub fn send(&self, rank: Rank, argument: &A) -> Result<()> {
        let (rank, index) = self.route.target("send", rank)?;
        argument.encode(|bytes| self.route.messenger.send(rank, [index, NO_REPLY], bytes))
    }

    /// Has `rank` run the closure, and returns its result.
    #[inline]
    pub fn call(&self, rank: Rank, argument: &A) -> Result<R> {
        let target = self.route.target("call", rank)?;
        match self.route.messenger.caller() {
            Some(caller) => argument.encode(|bytes| caller.call(target, bytes, R::decode)),
            None => self.call_async(rank, argument)?.wait(),
        }
    }

    /// Starts a [`call`](Self::call).
    pub fn call_async(&self, rank: Rank, argument: &A) -> Result<Reply<R>> {
        let (rank, index) = self.route.target("call", rank)?;
        let (mut done, bytes) = (Event::new(), Arc::default());
        let (pending, reply) = (done.hold(), Some(Arc::clone(&bytes)));
        argument.encode(|bytes| self.route.messenger.call(rank, index, bytes, pending, reply))?;
        Ok(Reply { runtime: self.route.team.runtime, done, bytes, result: PhantomData })
    }

    /// A sender for this thread that packs many small messages into few.
    pub fn batch(&self) -> Batch<A> {
        Batch::new(self.route.clone())
    }
}

/// The result of a call under way. Wait for it, or await it on any executor. A drop discards it.
#[derive(Debug)]
#[must_use = "use `send` if the result is not wanted"]
pub struct Reply<R> {
    runtime: &'static Runtime,
    done: Event,
    bytes: Arc<Mutex<Vec<u8>>>,
    result: PhantomData<fn() -> R>,
}

impl<R: Message> Reply<R> {
    /// Whether the result is here, after making a little progress if it was not.
    pub fn is_done(&self) -> bool {
        self.done.is_done() || (self.runtime.poll().is_ok() && self.done.is_done())
    }

    /// Makes progress until the result is here.
    pub fn wait(self) -> Result<R> {
        self.runtime.wait(&self.done)?;
        R::decode(&lock(&self.bytes))
    }
}

impl<R: Message> Future for Reply<R> {
    type Output = Result<R>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<R>> {
        if self.runtime.progress_mode() == Progress::Handlers {
            std::task::ready!(Pin::new(&mut self.done).poll(context));
        } else if !self.is_done() {
            // No other thread will take the reply.
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        Poll::Ready(R::decode(&lock(&self.bytes)))
    }
}
