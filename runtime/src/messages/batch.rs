//! Packing many small messages into few.

use std::marker::PhantomData;
use std::sync::Arc;

use gasline_core::extension::Locate;
use gasline_core::extension::profile::{self, Kind};

use crate::messages::message::{Message, encode_item};
use crate::messages::outbox::{Order, Writer};
use crate::messages::recording::Caller;
use crate::messages::route::Route;
use crate::{Rank, Result};

/// A sender to a [`Handler`](crate::Handler) or an [`Aggregator`](crate::Aggregator), which holds
/// messages back until there are enough for a rank. A flush or a drop sends the rest, and so do
/// [`quiesce`](crate::Team::quiesce) and the end of the job, on whatever thread they are.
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
///
/// # Errors
/// A message is refused if its rank is out of range, it cannot be encoded, or its receiver has been
/// freed. One that is accepted is delivered. A handler may add messages, but not flush or wait.
#[derive(Debug)]
pub struct Batch<M: ?Sized> {
    pub(crate) writer: Writer,
    message: PhantomData<fn(Box<M>)>,
}

impl<M: ?Sized> Clone for Batch<M> {
    fn clone(&self) -> Self {
        Self { writer: self.writer.clone(), message: PhantomData }
    }
}

impl<M: ?Sized> Batch<M> {
    pub(crate) fn new(route: &Arc<Route>) -> Self {
        Self { writer: Writer::new(route, Order::Any, None), message: PhantomData }
    }

    /// Adds a message for `rank`, even from a handler. The result of handling it is discarded.
    #[inline(always)]
    #[track_caller]
    pub fn send<K>(&mut self, rank: Rank, message: &M) -> Result<()>
    where
        M: Message<K>,
    {
        let caller = Caller::here("send");
        encode_item(
            message,
            #[inline(always)]
            |parts| self.writer.push(caller, rank, parts),
        )
        .here()
    }

    /// Sends what has been held back.
    #[track_caller]
    pub fn flush(&mut self) -> Result<()> {
        let _call = profile::call("flush", Kind::Message);
        self.writer.flush()
    }

    /// Flushes, and waits until every message from this sender has been handled.
    #[track_caller]
    pub fn wait(&mut self) -> Result<()> {
        let _call = profile::call("wait", Kind::Wait);
        self.writer.wait()
    }
}
