//! Remote tasks: async closures that may communicate, and that run on threads of their own.

mod executor;
mod scope;

use std::cell::Cell;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, Location, catch_unwind};
use std::pin::pin;
use std::sync::{Arc, OnceLock, Weak};

pub use self::executor::Executor;
use gasline_core::extension::profile::{self, Kind};
use gasline_core::extension::{Locate, panic_text, placed};

use self::scope::Engagement;
pub use self::scope::Scopes;
use crate::job::activity::IS_WORKER;
use crate::job::activity::{Sending, has_left, is_client};
use crate::job::lifecycle::{Birth, Hold, Life, Revival, Use, with_uses};
use crate::job::team::{Common, Team};
use crate::job::world::{MainResult, with_causes};
use crate::messages::message::{Message, with_scratch};
use crate::messages::messenger::{NO_REPLY, Request, SCOPED, Service, stray};
use crate::messages::recording::Callee;
use crate::messages::route::{Route, Signature, sender};
use crate::reply::Reply;
use crate::{Error, Rank, Result};

/// After this many spawns, a thread of the program's waits until the last has started, so that
/// queues stay short. It is prime, so that the turn comes to every rank of a cycle.
const SPAWNS_AHEAD: u32 = 4093;

/// Follows the argument of a task that belongs to a scope: the scope, and the ticket for the result.
type Trailer = [u64; 2];

/// An async closure that members of a team run on each other, with an argument `A` and a result `R`.
///
/// The closure gets this handle, the sender's rank and the argument. Unlike a
/// [`Handler`](crate::Handler), it may send, call, spawn, transfer, await, block and use rayon,
/// though it calls no collective. It runs on a thread that the rank keeps for tasks, beside the main
/// thread. If it fails or panics, the job ends with a line that names its rank and the sender.
///
/// [`Team::task_scope`] and [`quiesce`](crate::Team::quiesce) wait for whole trees of tasks,
/// and so does the end of the job.
///
/// ```
/// gasline::run(|world| {
///     let (me, size) = (world.rank(), world.size());
///     let fibonacci = world.task(move |this, _from, n: u64| async move {
///         if n < 2 {
///             return Ok(n);
///         }
///         let far = this.call_async((me + 1) % size, &(n - 1))?;
///         let near: u64 = this.call_async(me, &(n - 2))?.await?;
///         Ok(near + far.await?)
///     })?;
///     assert_eq!(fibonacci.call(0, &10)?, 55);
///     Ok(())
/// });
/// ```
///
/// # Errors
/// A spawn or a call is refused if its rank is out of range, its argument cannot be encoded, or the
/// closure has been freed. A handler may spawn, but not call.
pub struct Task<A, R = ()> {
    route: Arc<Route>,
    /// In the handle that a task is given, that task's scope.
    scope: Weak<Engagement>,
    types: PhantomData<fn(A) -> R>,
}

impl<A, R> Clone for Task<A, R> {
    fn clone(&self) -> Self {
        Self { route: self.route.clone(), scope: self.scope.clone(), types: PhantomData }
    }
}

impl<A, R> std::fmt::Debug for Task<A, R> {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_tuple("Task").field(&self.route).finish()
    }
}

/// A rank's closure for a task.
struct Body<F> {
    closure: F,
    callee: Callee,
    life: Arc<Life>,
    /// Another member may start a task just before this one has them.
    routes: OnceLock<Routes>,
}

/// Neither keeps the closure alive, or it would keep itself.
struct Routes {
    /// The one that the program's handles share.
    held: Weak<Route>,
    bare: Route,
}

/// What keeps the closure alive while a task of it is queued or runs.
enum Tether {
    Route(Arc<Route>),
    /// The program has no handle on this rank.
    Hold(Hold),
}

impl<F> Body<F> {
    /// Counts a task that has arrived.
    #[inline]
    fn tether(&self) -> Tether {
        let held = self.routes.get().and_then(|routes| routes.held.upgrade());
        let tether = held.map_or_else(|| Tether::Hold(self.life.hold()), Tether::Route);
        self.life.uses.start();
        tether
    }

    #[inline]
    fn route(&self, tether: Tether) -> Arc<Route> {
        match tether {
            Tether::Route(route) => route,
            Tether::Hold(hold) => Arc::new(self.routes.wait().bare.held_by(Some(hold))),
        }
    }
}

/// Who has started a task.
struct Origin {
    /// In the team, and in the job.
    ranks: (Rank, Rank),
    /// The ticket for the result.
    ticket: u32,
    scope: Option<Arc<Engagement>>,
}

impl Origin {
    /// Also returns the argument's bytes.
    #[inline]
    fn of<'a>(team: &Team, request: &mut Request<'_>, bytes: &'a [u8]) -> Result<(Self, &'a [u8])> {
        let ranks = (sender(team, request)?, request.source());
        if !request.has(SCOPED) {
            return Ok((Self { ranks, ticket: request.ticket, scope: None }, bytes));
        }
        let (bytes, trailer) =
            bytes.split_last_chunk::<{ size_of::<Trailer>() }>().ok_or_else(stray)?;
        let [id, ticket]: Trailer = bytemuck::cast(*trailer);
        let scope = Some(Engagement::join(team.shared, id, request)?);
        Ok((Self { ranks, ticket: ticket as u32, scope }, bytes))
    }

    /// Runs a task in its scope, and ends the job if it fails or panics.
    #[inline]
    async fn supervise(
        &self,
        common: &Common,
        callee: &Callee,
        task: impl Future<Output = MainResult>,
    ) {
        let fail = |what: String| -> ! {
            let from = self.ranks.1;
            let place = callee.place;
            common
                .messenger
                .runtime
                .fatal(&format!("the task at {place}, started by rank {from}, {what}"))
        };
        let mut task = pin!(task);
        let watched = std::future::poll_fn(|context| {
            let _run = profile::is_recording().then(|| callee.run(None));
            let mut poll = || catch_unwind(AssertUnwindSafe(|| task.as_mut().poll(context)));
            let outcome = match &self.scope {
                Some(scope) => scope.enter(poll),
                None => poll(),
            };
            let state =
                outcome.unwrap_or_else(|it| fail(format!("panicked: {}", panic_text(&*it))));
            state.map(|it| {
                it.unwrap_or_else(|error| fail(format!("failed: {}", with_causes(&*error))))
            })
        });
        watched.await
    }
}

impl Team {
    /// Collective: registers `body` as a task on this rank, and keeps it for as long as any member
    /// has a handle or a task of it. Members that are not all at the same call in the source get
    /// [`Error::Mismatch`].
    #[track_caller]
    pub fn task<A, R, F, X, Y>(
        &self,
        body: impl Fn(Task<A, R>, Rank, A) -> F + Send + Sync + 'static,
    ) -> Result<Task<A, R>>
    where
        A: Message<X> + Send,
        R: Message<Y>,
        F: Future<Output = MainResult<R>> + Send + 'static,
    {
        let signature = Signature::of::<Task<A, R>, _>(&body);
        let birth = Birth::new(self, Revival::ByMessage);
        let body = Arc::new(Body {
            closure: body,
            callee: Callee { call: "task", place: Location::caller(), closure: signature.closure },
            life: Arc::clone(birth.life()),
            routes: OnceLock::new(),
        });
        let registered = Arc::clone(&body);
        let common = self.shared;
        let receiver = move |request: &mut Request<'_>, bytes: &[u8]| {
            let (origin, bytes) = Origin::of(&body.life.team, request, bytes)?;
            let (argument, objects) = with_uses(|| A::decode(bytes));
            let argument = argument?;
            let tether = body.tether();
            let body = Arc::clone(&body);
            common.executor.spawn(origin.ticket != NO_REPLY, async move {
                let Origin { ranks: (from, source), ticket, ref scope } = origin;
                let scope = scope.as_ref().map_or_else(Weak::new, Arc::downgrade);
                let route = body.route(tether);
                let this = Task { route: Arc::clone(&route), scope, types: PhantomData };
                let task = async {
                    let result = (body.closure)(this, from, argument).await?;
                    if ticket != NO_REPLY {
                        result.encode(|bytes| common.messenger.answer(source, ticket, bytes))?;
                    }
                    Ok(())
                };
                origin.supervise(common, &body.callee, task).await;
                // Whoever frees the closure or an object expects to have the last reference to it.
                drop(body);
                drop(objects);
                route.life.uses.finish();
            });
            Ok(())
        };
        let route = Route::register(birth, "task", signature, receiver)?;
        let routes = || Routes { held: Arc::downgrade(&route), bare: route.held_by(None) };
        registered.routes.get_or_init(routes);
        Ok(Task { route, scope: Weak::new(), types: PhantomData })
    }
}

impl<A, R> Task<A, R> {
    /// Has `rank` run the closure, and does not wait for that or for its result. A handler may call
    /// this too.
    #[track_caller]
    pub fn spawn<K>(&self, rank: Rank, argument: &A) -> Result<()>
    where
        A: Message<K>,
    {
        let _call = profile::call("spawn", Kind::Message);
        let route = &self.route;
        let target = self.route.target("spawn", rank)?;
        if !is_client() {
            let (bytes, objects) = with_uses(|| argument.encode(|bytes| Ok(bytes.to_vec())));
            return self.spawn_later(target, bytes.here()?, objects);
        }
        let sending = route.admit("spawn")?;
        let send = |bytes: &[u8]| start(route, &sending, self.scope(), (target, NO_REPLY), bytes);
        argument.encode(send).here()?;
        drop(sending);
        self.keep_pace(target.0);
        Ok(())
    }

    /// Has `rank` run the closure, and returns its result. In a task, prefer to await
    /// [`call_async`](Self::call_async), which holds no thread.
    #[track_caller]
    pub fn call<X, Y>(&self, rank: Rank, argument: &A) -> Result<R>
    where
        A: Message<X>,
        R: Message<Y>,
    {
        let _call = profile::call("call", Kind::BlockingCall);
        if self.scope().is_some() {
            return self.call_async(rank, argument)?.wait();
        }
        let route = &*self.route;
        let target = route.target("call", rank)?;
        let sending = route.admit("call")?;
        route.team.shared.executor.expect_wait();
        route.team.shared.executor.stand_aside();
        argument.encode(|bytes| route.messenger.call(sending, target, bytes, R::decode)).here()
    }

    /// Starts a [`call`](Self::call).
    #[track_caller]
    pub fn call_async<X, Y>(&self, rank: Rank, argument: &A) -> Result<Reply<R>>
    where
        A: Message<X>,
        R: Message<Y>,
    {
        let _call = profile::call("call_async", Kind::Message);
        let route = &*self.route;
        let target = route.target("call", rank)?;
        let sending = route.admit("call")?;
        route.team.shared.executor.expect_wait();
        let send = |bytes: &[u8]| {
            let (reply, ticket) = Reply::expect(route.messenger, target.0, R::decode);
            start(route, &sending, self.scope(), (target, ticket), bytes)?;
            Ok(reply.of_task(&route.team.shared.executor))
        };
        argument.encode(send).here()
    }

    /// Collective: waits until every task of this closure has ended, and for no others. It then drops
    /// the closure with all that it captured. Clones that remain get [`Error::Released`].
    #[track_caller]
    pub fn free(self) -> Result<()> {
        self.route.free("free")
    }

    /// Collective: a [`quiesce`](Team::quiesce) and then a [`free`](Self::free), for when other tasks may still start this one.
    #[track_caller]
    pub fn release(self) -> Result<()> {
        self.route.release()
    }

    /// What a new task belongs to: the scope of this thread, and that of this handle.
    #[inline]
    fn scope(&self) -> Option<Arc<Engagement>> {
        match (Engagement::current(), self.scope.upgrade()) {
            (Some(threads), Some(handles)) => Some(threads.and(handles)),
            (threads, handles) => threads.or(handles),
        }
    }

    /// For a thread that may not send.
    #[track_caller]
    fn spawn_later(
        &self,
        target: (Rank, u32),
        argument: Vec<u8>,
        mut uses: Vec<Use>,
    ) -> Result<()> {
        uses.push(self.route.life.begin_use());
        self.route.life.check_open("spawn")?;
        if has_left() {
            return Err(Error::Ended { call: placed("spawn") });
        }
        let route = Arc::clone(&self.route);
        let scope = self.scope();
        self.route.team.shared.executor.defer(async move {
            start(&route, &Sending::begin("spawn")?, scope, (target, NO_REPLY), &argument)?;
            drop(uses);
            Ok(())
        });
        Ok(())
    }

    /// A task is not held back, since the queue that it would wait for may be waiting for it.
    fn keep_pace(&self, rank: Rank) {
        thread_local!(static SPAWNS: Cell<u32> = const { Cell::new(0) });
        SPAWNS.set((SPAWNS.get() + 1) % SPAWNS_AHEAD);
        if SPAWNS.get() == 0
            && !IS_WORKER.get()
            && let Ok(sending) = Sending::begin("spawn")
        {
            let Common { messenger, executor, .. } = self.route.team.shared;
            let (reply, ticket) = Reply::expect(messenger, rank, |_| Ok(()));
            let sent = messenger.send(&sending, rank, [Service::TaskQueue.index(), ticket], &[]);
            drop(sending);
            // It fails only as the job closes, which then waits for the queue.
            let _ = sent.and_then(|()| {
                executor.stand_aside();
                reply.wait()
            });
        }
    }
}

/// Sends a task, whose result is for `ticket`.
#[inline]
fn start(
    route: &Route,
    sending: &Sending,
    scope: Option<Arc<Engagement>>,
    ((rank, index), ticket): ((Rank, u32), u32),
    argument: &[u8],
) -> Result<()> {
    let Some(scope) = scope else {
        return route.messenger.send(sending, rank, [index, ticket], argument);
    };
    let trailer: Trailer = [scope.id, ticket.into()];
    with_scratch(|bytes| {
        bytes.extend_from_slice(argument);
        bytes.extend_from_slice(bytemuck::bytes_of(&trailer));
        route.messenger.send(sending, rank, [index | SCOPED, scope.ticket(rank)], bytes)
    })
}

/// Answers once the tasks that were queued before have started.
pub fn serve_queue(common: &'static Common, request: &Request<'_>) -> Result<()> {
    let rank = request.source();
    let ticket = request.ticket;
    common.executor.defer(async move { common.messenger.answer(rank, ticket, &[]) });
    Ok(())
}
