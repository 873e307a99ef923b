//! Packing many small messages into few.

use std::any::type_name_of_val;
use std::marker::PhantomData;
use std::sync::{Arc, Mutex};

use gasline_core::extension::{Locate, Thread, lock};

use crate::job::team::Team;
use crate::messages::message::{Message, append, for_each, with_scratch};
use crate::messages::messenger::{Request, stray};
use crate::messages::outbox::Writer;
use crate::messages::route::{Route, sender};
use crate::{Rank, Result};

/// A sender to a [`Handler`](crate::Handler) or an [`Aggregator`], which holds messages back until
/// there are enough for a rank. A flush or a drop sends the rest, and so do
/// [`World::quiesce`](crate::World::quiesce) and the end of the job, on whatever thread they are.
///
/// A clone is another sender, with buffers of its own: give one to each thread.
///
/// ```
/// use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
///
/// static TOTAL: AtomicU64 = AtomicU64::new(0);
///
/// gasline::run(|world| {
///     let mut batch = world.handler(|_, amount| TOTAL.fetch_add(amount, Relaxed))?.batch();
///     (1..=100).try_for_each(|amount| batch.send(world.rank(), &amount))?;
///     world.quiesce()?;
///     assert_eq!(TOTAL.load(Relaxed), 5050);
///     Ok(())
/// });
/// ```
#[derive(Debug)]
pub struct Batch<M: ?Sized> {
    writer: Writer,
    message: PhantomData<fn(Box<M>)>,
}

impl<M: ?Sized> Clone for Batch<M> {
    fn clone(&self) -> Self {
        Self::new(self.writer.route())
    }
}

impl<M: ?Sized> Batch<M> {
    pub(crate) fn new(route: &Arc<Route>) -> Self {
        Self { writer: Writer::new(route, false), message: PhantomData }
    }

    /// Adds a message for `rank`, even from a handler. The result of handling it is discarded.
    #[inline(always)]
    #[track_caller]
    pub fn send<K>(&mut self, rank: Rank, message: &M) -> Result<()>
    where
        M: Message<K>,
    {
        match M::SIZE {
            0 => with_scratch(|bytes| {
                append(message, bytes)?;
                self.writer.push(rank, bytes)
            }),
            _ => message.encode(
                #[inline(always)]
                |bytes| self.writer.push(rank, bytes),
            ),
        }
        .here()
    }

    /// Sends what has been held back.
    #[track_caller]
    pub fn flush(&mut self) -> Result<()> {
        self.writer.flush()
    }

    /// Flushes, and waits until every message from this sender has been handled.
    #[track_caller]
    pub fn wait(&mut self) -> Result<()> {
        self.writer.wait()
    }
}

/// State `S` on each member, which all members change by sending small messages `M` in batches.
///
/// The closure has the state to itself, so it needs no atomics, and the lock is taken once a batch.
/// Otherwise it is like a [`Handler`](crate::Handler).
///
/// ```
/// gasline::run(|world| {
///     let mut inbox = world.aggregator(Vec::new(), |seen, _from, key: u32| seen.push(key))?;
///     (0..1000).try_for_each(|key| inbox.send(key % world.size(), &key))?;
///     assert!(inbox.finish()?.iter().all(|key| key % world.size() == world.rank()));
///     Ok(())
/// });
/// ```
#[derive(Debug)]
pub struct Aggregator<M, S> {
    batch: Batch<M>,
    /// Present until `finish`.
    state: Arc<Mutex<Option<S>>>,
}

impl Team {
    /// Collective: makes an aggregator, in which `body` gets this rank's `state`, the sender's rank
    /// and a message.
    #[track_caller]
    pub fn aggregator<M: Message<K>, S: Send + 'static, K>(
        &self,
        state: S,
        body: impl Fn(&mut S, Rank, M) + Send + Sync + 'static,
    ) -> Result<Aggregator<M, S>> {
        let name = type_name_of_val(&body);
        let state = Arc::new(Mutex::new(Some(state)));
        let team = self.clone();
        let shared = state.clone();
        let index =
            self.shared.messenger.add_temporary(move |request: &mut Request<'_>, batch: &[u8]| {
                let from = sender(&team, request)?;
                let mut guard = lock(&shared);
                let state = guard.as_mut().ok_or_else(stray)?;
                for_each(batch, |message| body(state, from, message))?;
                drop(guard);
                request.reply(&[])
            });
        Ok(Aggregator { batch: Batch::new(&Route::agree::<M>(self, name, 0, index)?), state })
    }
}

impl<M, S> Aggregator<M, S> {
    /// Adds a message for `rank`.
    #[inline(always)]
    #[track_caller]
    pub fn send<K>(&mut self, rank: Rank, message: &M) -> Result<()>
    where
        M: Message<K>,
    {
        self.batch.send(rank, message)
    }

    /// A sender for another thread. [`quiesce`](Self::quiesce) and [`finish`](Self::finish) cover
    /// its messages too.
    pub fn batch(&self) -> Batch<M> {
        self.batch.clone()
    }

    /// Sends what has been held back.
    #[track_caller]
    pub fn flush(&mut self) -> Result<()> {
        self.batch.flush()
    }

    /// Collective: returns when all that any member has sent so far has been handled.
    #[track_caller]
    pub fn quiesce(&mut self) -> Result<()> {
        self.batch.writer.quiesce()
    }

    /// Runs `body` on this rank's state. Messages wait meanwhile, so it may not communicate.
    pub fn with_state<R>(&mut self, body: impl FnOnce(&mut S) -> R) -> R {
        let mut state = lock(&self.state);
        let state = state.as_mut().expect("only `finish` takes the state");
        without_communication(|| body(state))
    }

    /// Collective: waits as [`quiesce`](Self::quiesce) does, and gives back this rank's state.
    #[track_caller]
    pub fn finish(self) -> Result<S> {
        self.batch.writer.finish()?;
        Ok(lock(&self.state).take().expect("only this takes the state"))
    }
}

/// Runs the client's code under a lock that handlers take. It is refused what they are, and so none
/// can run on this thread meanwhile.
pub(crate) fn without_communication<R>(body: impl FnOnce() -> R) -> R {
    let run = std::panic::AssertUnwindSafe(body);
    // The thread must get its context back even from a panic.
    let result = Thread::current().as_handler(|| std::panic::catch_unwind(run));
    result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
