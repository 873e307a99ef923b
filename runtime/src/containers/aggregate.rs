//! State on each rank, which batches of small messages change.

use std::sync::Arc;

use crate::job::lifecycle::{Birth, Revival};
use crate::job::team::Team;
use crate::lendable::Lendable;
use crate::messages::batch::Batch;
use crate::messages::message::{Message, for_each};
use crate::messages::messenger::Request;
use crate::messages::route::{Route, Signature, sender};
use crate::{Rank, Result};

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
///
/// # Errors
/// Messages are refused as a [`Batch`]'s are.
#[derive(Debug)]
pub struct Aggregator<M, S> {
    batch: Batch<M>,
    state: Arc<Lendable<S>>,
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
        let signature = Signature::of::<M, _>(&body);
        let body = Arc::new(body);
        let state = Arc::new(Lendable::new(state));
        let team = self.clone();
        let shared = Arc::clone(&state);
        let receiver = move |request: &mut Request<'_>, batch: &[u8]| {
            let from = sender(&team, request)?;
            let body = Arc::clone(&body);
            shared.change(batch, move |state, batch| {
                for_each(batch, |message| body(state, from, message))
            })?;
            request.reply(&[])
        };
        let birth = Birth::new(self, Revival::Never);
        let route = Route::register(birth, "aggregator", signature, receiver)?;
        Ok(Aggregator { batch: Batch::new(&route), state })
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

    /// Collective: gives `body` this rank's state with all that any member has sent before this call,
    /// and with nothing that any sends later. So it marks the end of a round. `body` also gets a
    /// sender, whose messages belong to the next one.
    ///
    /// ```
    /// gasline::run(|world| {
    ///     let next = (world.rank() + 1) % world.size();
    ///     let mut relay = world.aggregator(0, |total, _, amount: u32| *total += amount)?;
    ///     relay.send(next, &1)?;
    ///     for round in 1..10 {
    ///         relay.between_rounds(|total, sender| {
    ///             assert_eq!(*total, round);
    ///             sender.send(next, &1)
    ///         })??;
    ///     }
    ///     Ok(())
    /// });
    /// ```
    #[track_caller]
    pub fn between_rounds<R>(
        &mut self,
        body: impl FnOnce(&mut S, &mut Batch<M>) -> R,
    ) -> Result<R> {
        let team = &self.batch.writer.route().team;
        let turn = team.turn("between_rounds")?;
        self.batch.writer.quiesce()?;
        let mut loan = self.state.lend();
        // No member begins the next round before all have their states.
        team.barrier()?;
        drop(turn);
        Ok(body(loan.state(), &mut self.batch))
    }

    /// Runs `body` on this rank's state as it is now, which after a [`quiesce`](Self::quiesce) may have
    /// messages from a rank that has gone on. Those that come meanwhile take effect when it returns.
    pub fn with_state<R>(&mut self, body: impl FnOnce(&mut S) -> R) -> R {
        body(self.state.lend().state())
    }

    /// Collective: waits as [`quiesce`](Self::quiesce) does, and drops the state and the closure.
    /// Senders that remain get [`Error::Released`](crate::Error::Released).
    #[track_caller]
    pub fn free(self) -> Result<()> {
        self.batch.writer.route().free("free")
    }

    /// Collective: a [`free`](Self::free) that gives back this rank's state.
    #[track_caller]
    pub fn finish(self) -> Result<S> {
        self.batch.writer.route().free("finish")?;
        Ok(self.state.take().expect("no loan outlasts its call"))
    }
}
