//! Results that come later.

use std::any::Any;
use std::cell::UnsafeCell;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use gasline_boot::Progress;
use gasline_core::extension::profile::{self, Kind};
use gasline_core::extension::{EventExtension, Extension, Locate, lock};

use crate::job::activity::IS_WORKER;
use crate::job::activity::client;
use crate::messages::messenger::Messenger;
use crate::raw::{Event, Runtime};
use crate::tasks::Executor;
use crate::{Rank, Result};

/// The result of a call, a collective or an atomic that is under way. Wait for it, or await it on
/// any executor. A drop never blocks: the operation goes on, and its result is discarded.
///
/// ```
/// gasline::run(|world| {
///     let double = world.handler(|_, number: u32| 2 * number)?;
///     let reply = double.call_async(0, &21)?;
///     // Work here overlaps the call.
///     assert_eq!(reply.wait()?, 42);
///     Ok(())
/// });
/// ```
///
/// # Errors
/// A handler cannot wait for one that is not here, and a result that cannot be decoded gives
/// [`Error::Encoding`](crate::Error::Encoding).
#[must_use = "the result is discarded unless it is waited for"]
pub struct Reply<R> {
    runtime: &'static Runtime,
    done: Event,
    landing: Arc<dyn Any + Send + Sync>,
    read: Reader<R>,
    /// Present if the result comes from a task, which may take any time.
    executor: Option<&'static Executor>,
}

enum Reader<R> {
    /// The landing is a `Mutex<Vec<u8>>`.
    Bytes(fn(&[u8]) -> Result<R>),
    /// The landing is a [`Lent`].
    Lent(fn(&dyn Any) -> R),
}

/// A value that an operation uses until it is done. It is then taken, once.
struct Lent<T>(UnsafeCell<Option<T>>);

// SAFETY: the operation and the one `Reply` use it in turn, and `Reply::lending` vouches for `T`.
unsafe impl<T> Sync for Lent<T> {}
// SAFETY: as above.
unsafe impl<T> Send for Lent<T> {}

impl<R> Reply<R> {
    /// A reply from `rank`, and the ticket that it must name.
    #[inline]
    pub(crate) fn expect(
        messenger: &Messenger,
        rank: Rank,
        decode: fn(&[u8]) -> Result<R>,
    ) -> (Self, u32) {
        let mut done = Event::new();
        let bytes = Arc::<Mutex<Vec<u8>>>::default();
        let ticket = messenger.ticket(rank, done.hold(), Some(Arc::clone(&bytes)));
        let runtime = messenger.runtime;
        let read = Reader::Bytes(decode);
        (Self { runtime, done, landing: bytes, read, executor: None }, ticket)
    }

    /// Lends `start` the future result, and something else that its operation needs. Both stay
    /// where they are until the operation is done.
    ///
    /// # Safety
    /// Both may be moved to another thread.
    #[track_caller]
    pub(crate) unsafe fn lending<X: 'static>(
        runtime: &'static Runtime,
        values: (R, X),
        start: impl FnOnce(&mut (R, X), &mut Event) -> Result<()>,
    ) -> Result<Self>
    where
        R: 'static,
    {
        let lent = Arc::new(Lent(UnsafeCell::new(Some(values))));
        let values = lent.0.get();
        let done = Event::new();
        let read = Reader::Lent(|landing| {
            let Lent::<(R, X)>(values) = landing.downcast_ref().expect("it has that type");
            // SAFETY: the operation is done, and the reply is borrowed exclusively.
            unsafe { &mut *values.get() }.take().expect("a future is not polled once it is ready").0
        });
        let mut reply = Self { runtime, done, landing: lent, read, executor: None };
        // SAFETY: nothing else uses the values yet.
        start(unsafe { &mut *values }.as_mut().expect("they are there"), &mut reply.done).here()?;
        Ok(reply)
    }

    pub(crate) fn of_task(mut self, executor: &'static Executor) -> Self {
        self.executor = Some(executor);
        self
    }

    /// Whether the result is here, after making a little progress if it was not.
    pub fn is_done(&self) -> bool {
        is_done(self.runtime, &self.done)
    }

    /// Makes progress until the result is here.
    #[track_caller]
    pub fn wait(mut self) -> Result<R> {
        self.block()?;
        self.result().here()
    }

    pub(crate) fn into_bytes(self) -> Result<Vec<u8>> {
        self.block()?;
        Ok(std::mem::take(&mut *lock(self.bytes())))
    }

    #[track_caller]
    fn block(&self) -> Result<()> {
        if self.done.is_done() {
            return Ok(());
        }
        client("wait")?;
        let _call = profile::call("wait", Kind::Wait);
        match self.executor {
            Some(executor) => executor.wait_for_tasks(&self.done),
            None => self.runtime.wait(&self.done),
        }
    }

    fn bytes(&self) -> &Mutex<Vec<u8>> {
        self.landing.downcast_ref().expect("a call's landing is bytes")
    }

    fn result(&mut self) -> Result<R> {
        match self.read {
            Reader::Bytes(decode) => decode(&lock(self.bytes())),
            Reader::Lent(take) => Ok(take(&*self.landing)),
        }
    }
}

impl<R> Future for Reply<R> {
    type Output = Result<R>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<R>> {
        let needs_handlers = matches!(self.read, Reader::Bytes(_));
        if !needs_handlers || self.runtime.progress_mode() == Progress::Handlers || is_task() {
            ready!(poll_event(&mut self.done, context));
        } else if !self.is_done() && !self.runtime.spin_for(&self.done) {
            // No other thread will take the reply.
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        Poll::Ready(self.result())
    }
}

impl<R> Drop for Reply<R> {
    #[inline]
    fn drop(&mut self) {
        if matches!(self.read, Reader::Lent(_)) {
            self.done.keep(Arc::clone(&self.landing));
        }
    }
}

impl<R> std::fmt::Debug for Reply<R> {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Reply").field("is_done", &self.done.is_done()).finish()
    }
}

/// Whether `event` is done, after making a little progress if it was not.
pub fn is_done(runtime: &'static Runtime, event: &Event) -> bool {
    event.is_done() || (client("poll").and_then(|()| runtime.poll()).is_ok() && event.is_done())
}

fn is_task() -> bool {
    IS_WORKER.get()
}

/// A task only leaves its waker, since its worker has other tasks to run and polls when it has none.
pub fn poll_event(event: &mut Event, context: &mut Context<'_>) -> Poll<()> {
    match is_task() {
        true if event.is_done_or_wake(context.waker()) => Poll::Ready(()),
        true => Poll::Pending,
        false => Pin::new(event).poll(context),
    }
}
