//! Packing many small messages into few.

use std::any::type_name;
use std::cell::RefCell;
use std::marker::PhantomData;
use std::rc::{Rc, Weak};
use std::sync::{Arc, Mutex};

use super::agreement::Motion;
use super::handler::{Route, sender};
use super::message::{Message, append, for_each};
use super::messenger::{BATCH, Receiver, Request};
use super::team::Team;
use crate::event::Event;
use crate::sync::lock;
use crate::thread::Thread;
use crate::{Error, Rank, Result};

/// A buffer is sent when it holds its share of this, within the two limits that follow.
const ALL_BUFFERS: usize = 4 << 20;
const SMALLEST_BUFFER: usize = 1 << 10;
const LARGEST_BUFFER: usize = 16 << 10;

thread_local! {
    static OUTBOXES: RefCell<Vec<Weak<Outbox>>> = const { RefCell::new(Vec::new()) };
}

/// One thread's buffer for each member. No borrow of a cell is held while handlers may run.
#[derive(Debug)]
pub(super) struct Outbox {
    route: Route,
    buffers: RefCell<Box<[Vec<u8>]>>,
    full: usize,
    /// Done when every batch sent so far has been handled.
    handled: RefCell<Event>,
}

impl Outbox {
    pub fn new(route: Route) -> Rc<Self> {
        let size = route.team.size() as usize;
        let outbox = Rc::new(Self {
            route,
            buffers: RefCell::new(vec![Vec::new(); size].into()),
            full: (ALL_BUFFERS / size).clamp(SMALLEST_BUFFER, LARGEST_BUFFER),
            handled: RefCell::default(),
        });
        // This fails only in a thread that is ending.
        let _ = OUTBOXES.try_with(|all| {
            all.borrow_mut().retain(|outbox| outbox.strong_count() > 0);
            all.borrow_mut().push(Rc::downgrade(&outbox));
        });
        outbox
    }

    /// Collective: an outbox for a receiver that [`finish`](Self::finish) removes. The rest is
    /// as for [`Route::agree`].
    #[track_caller]
    pub fn open<F, M>(team: &Team, object: u64, receiver: impl Receiver) -> Result<Rc<Self>> {
        let index = team.shared.messenger.add_temporary(receiver);
        let route = Route::agree::<F, M>(team, object, index);
        route.map(Self::new).inspect_err(|_| team.shared.messenger.remove_temporary(index))
    }

    /// Flushes all those of the calling thread.
    pub fn flush_all() -> Result<()> {
        let all = OUTBOXES.try_with(|all| all.borrow().clone()).unwrap_or_default();
        all.iter().filter_map(Weak::upgrade).try_for_each(|outbox| outbox.flush())
    }

    #[inline(always)]
    pub fn push(&self, rank: Rank, write: impl FnOnce(&mut Vec<u8>)) -> Result<()> {
        let mut buffers = self.buffers.borrow_mut();
        let size = buffers.len() as Rank;
        let Some(buffer) = buffers.get_mut(rank as usize) else {
            return Err(Error::RankOutOfRange { call: "send", rank, size });
        };
        write(buffer);
        if buffer.len() < self.full {
            return Ok(());
        }
        drop(buffers);
        self.ship(rank)
    }

    #[cold]
    fn ship(&self, rank: Rank) -> Result<()> {
        if self.buffers.borrow()[rank as usize].is_empty() {
            return Ok(());
        }
        Thread::client("flush")?;
        let (job_rank, index) = self.route.target("flush", rank)?;
        let mut batch = std::mem::take(&mut self.buffers.borrow_mut()[rank as usize]);
        let handled = self.handled.borrow_mut().hold();
        self.route.messenger.call(job_rank, index | BATCH, &batch, handled, None)?;
        let buffer = &mut self.buffers.borrow_mut()[rank as usize];
        if buffer.is_empty() && batch.len() < 2 * self.full {
            batch.clear();
            *buffer = batch;
        }
        Ok(())
    }

    pub fn flush(&self) -> Result<()> {
        // Each member starts after itself, so that not all send to one at once.
        let (own, size) = (self.route.team.rank(), self.route.team.size());
        (own + 1..size).chain(0..=own).try_for_each(|rank| self.ship(rank))
    }

    /// Flushes for a drop, which has no caller to tell of a failure.
    pub fn flush_or_end(&self) -> Event {
        if !std::thread::panicking()
            && let Err(error) = self.flush()
        {
            self.route.team.runtime.fatal(&format!("a dropped batch has unsent messages: {error}"));
        }
        self.handled.borrow().clone()
    }

    pub fn wait(&self) -> Result<()> {
        self.flush()?;
        let handled = self.handled.borrow().clone();
        self.route.team.runtime.wait(&handled)
    }

    pub fn quiesce(&self) -> Result<()> {
        self.wait()?;
        self.route.team.barrier()
    }

    pub fn finish(&self) -> Result<()> {
        self.wait()?;
        let Route { team, messenger, id, .. } = &self.route;
        team.confirm(Motion::Finish, *id)?;
        messenger.remove_temporary(self.route.target("finish", team.rank())?.1);
        Ok(())
    }
}

impl Drop for Outbox {
    fn drop(&mut self) {
        self.flush_or_end();
    }
}

/// One thread's sender to a [`Handler`](crate::Handler), which holds messages back until there are
/// enough for a rank. A flush, a drop or [`World::quiesce`](crate::World::quiesce) on this thread
/// sends the rest.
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
pub struct Batch<M> {
    outbox: Rc<Outbox>,
    message: PhantomData<fn(M)>,
}

impl<M: Message> Batch<M> {
    pub(super) fn new(route: Route) -> Self {
        Self { outbox: Outbox::new(route), message: PhantomData }
    }

    /// Adds a message for `rank`. The handler's result is discarded.
    #[inline(always)]
    pub fn send(&mut self, rank: Rank, message: &M) -> Result<()> {
        message.encode(|bytes| self.outbox.push(rank, |batch| append::<M>(batch, bytes)))
    }

    /// Sends what has been held back.
    pub fn flush(&mut self) -> Result<()> {
        self.outbox.flush()
    }

    /// Flushes, and waits until every message from this sender has been handled.
    pub fn wait(&mut self) -> Result<()> {
        self.outbox.wait()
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
    pub fn aggregator<M, S, F>(&self, state: S, body: F) -> Result<Aggregator<M, S>>
    where
        M: Message,
        S: Send + 'static,
        F: Fn(&mut S, Rank, M) + Send + Sync + 'static,
    {
        let state = Arc::new(Mutex::new(Some(state)));
        let (team, shared) = (self.clone(), state.clone());
        let outbox =
            Outbox::open::<F, M>(self, 0, move |request: &mut Request<'_>, batch: &[u8]| {
                let (from, mut guard) = (sender(&team, request)?, lock(&shared));
                let finished = || Error::Invalid(format!("{} is finished", type_name::<F>()));
                let state = guard.as_mut().ok_or_else(finished)?;
                for_each(batch, |message| body(state, from, message))?;
                drop(guard);
                request.reply(&[])
            })?;
        Ok(Aggregator { batch: Batch { outbox, message: PhantomData }, state })
    }
}

impl<M: Message, S> Aggregator<M, S> {
    /// Adds a message for `rank`.
    #[inline(always)]
    pub fn send(&mut self, rank: Rank, message: &M) -> Result<()> {
        self.batch.send(rank, message)
    }

    /// Sends what has been held back.
    pub fn flush(&mut self) -> Result<()> {
        self.batch.flush()
    }

    /// Collective: returns when all that any member has sent so far has been handled.
    pub fn quiesce(&mut self) -> Result<()> {
        self.batch.outbox.quiesce()
    }

    /// Runs `body` on this rank's state. Messages wait meanwhile, so it may not communicate.
    pub fn with_state<R>(&mut self, body: impl FnOnce(&mut S) -> R) -> R {
        let mut state = lock(&self.state);
        let state = state.as_mut().expect("only `finish` takes the state");
        let run = std::panic::AssertUnwindSafe(|| body(state));
        // The thread must get its context back even from a panic.
        let result = Thread::current().as_handler(|| std::panic::catch_unwind(run));
        result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// Collective: waits as [`quiesce`](Self::quiesce) does, and gives back this rank's state.
    pub fn finish(self) -> Result<S> {
        self.batch.outbox.finish()?;
        Ok(lock(&self.state).take().expect("only this takes the state"))
    }
}
