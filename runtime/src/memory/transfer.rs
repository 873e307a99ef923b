//! Put and get that do not block. A guard that waits when dropped could be forgotten, so a transfer
//! either owns its buffer or happens inside a scope.

use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};

use bytemuck::Pod;
use gasline_core::extension::profile::{self, Kind};
use gasline_core::extension::{Awaited, EventExtension, Extension, Locate, Waiter, lock};

use crate::Result;
use crate::job::activity::client;
use crate::memory::atomic::{Atomic, Number};
use crate::memory::pointer::{GlobalPtr, GlobalSlice};
use crate::raw::{AtomicOp, Event, Mode, Runtime};
use crate::reply::{is_done, poll_event};

/// Starts an operation and waits for it, however this call ends. So buffers that outlive the call
/// outlive the operation.
#[inline(always)]
#[track_caller]
pub(crate) fn complete(
    call: &'static str,
    kind: Kind,
    runtime: &'static Runtime,
    start: impl FnOnce(&mut Event) -> Result<()>,
) -> Result<()> {
    client(call)?;
    let _call = profile::call(call, kind);
    let mut done = Awaited::new(runtime.waiter());
    start(&mut done.0).here()?;
    runtime.wait(&done.0)
}

/// The progress engine, for a scope, which may be opened before there is one.
struct ThisRank;

impl Waiter for ThisRank {
    fn wait_for(&self, condition: &mut dyn FnMut() -> bool) {
        Runtime::current().expect("it has started an operation").waiter().wait_for(condition);
    }

    fn count_request(&self, _: Mode, _: usize) {}
}

/// An operation under way, which gives back its buffer `B` when it is complete. Wait for it, or
/// await it on any executor.
///
/// A drop never blocks, so a time-out may cancel the wait. The operation goes on and keeps its buffer.
/// A put that is dropped is complete before the rank's next collective begins.
///
/// # Errors
/// A handler cannot wait for one that is not complete.
///
/// ```
/// gasline::run(|world| {
///     let shared = world.alloc::<u8>(3)?;
///     let sending = shared.local().put_owned(vec![1, 2, 3])?;
///     let buffer = sending.wait()?;
///     assert_eq!(shared.local().get_owned(vec![0; 3])?.wait()?, buffer);
///     Ok(())
/// });
/// ```
#[must_use = "it may not be complete until it is waited for"]
pub struct Transfer<B> {
    done: Event,
    /// Present until it is given back.
    buffer: Option<B>,
    runtime: &'static Runtime,
    /// Drops a buffer once an event is done.
    keep: fn(&Event, B),
}

/// The buffer of a transfer that has been dropped.
struct Buffer<B>(B);

// SAFETY: the caller of `Transfer::start` has promised it.
unsafe impl<B> Send for Buffer<B> {}
// SAFETY: nothing can be done with a reference to it.
unsafe impl<B> Sync for Buffer<B> {}

impl<B: 'static> Transfer<B> {
    /// # Safety
    /// `buffer` may be dropped on any thread. What `start` lends of it stays in place when it moves.
    #[inline]
    #[track_caller]
    pub(crate) unsafe fn start(
        runtime: &'static Runtime,
        buffer: B,
        start: impl FnOnce(&mut B, &mut Event) -> Result<()>,
    ) -> Result<Self> {
        let keep = |done: &Event, buffer| done.keep(Buffer(buffer));
        let mut transfer = Self { done: Event::new(), buffer: None, runtime, keep };
        start(transfer.buffer.insert(buffer), &mut transfer.done).here()?;
        Ok(transfer)
    }
}

/// Done when the puts whose transfers were dropped are.
static DROPPED_PUTS: Mutex<Event> = Mutex::new(Event::new());
static HAS_DROPPED_PUTS: AtomicBool = AtomicBool::new(false);

impl<T: Pod> Transfer<Vec<T>> {
    /// Has a drop leave it for the next collective to complete. A program that puts, drops and
    /// enters a barrier expects the others to see the data.
    pub(crate) fn of_put(mut self) -> Self {
        self.keep = |done, buffer| {
            let mut dropped = lock(&DROPPED_PUTS);
            HAS_DROPPED_PUTS.store(true, Relaxed);
            let pending = dropped.hold();
            drop(dropped);
            done.keep((Buffer(buffer), pending));
        };
        self
    }
}

/// Waits for the puts whose transfers have been dropped. It costs one load if there are none.
#[inline]
pub fn complete_dropped_puts(runtime: &'static Runtime) -> Result<()> {
    #[cold]
    fn wait(runtime: &'static Runtime) -> Result<()> {
        let dropped = lock(&DROPPED_PUTS).clone();
        runtime.wait(&dropped)?;
        let dropped = lock(&DROPPED_PUTS);
        HAS_DROPPED_PUTS.store(!dropped.is_done(), Relaxed);
        Ok(())
    }
    if HAS_DROPPED_PUTS.load(Relaxed) { wait(runtime) } else { Ok(()) }
}

impl<B> Transfer<B> {
    /// Whether it is complete, after making a little progress if it was not.
    pub fn is_done(&self) -> bool {
        is_done(self.runtime, &self.done)
    }

    /// Makes progress until it is complete.
    #[inline]
    #[track_caller]
    pub fn wait(mut self) -> Result<B> {
        self.runtime.wait(&self.done).here()?;
        Ok(self.buffer.take().expect("a future leaves a buffer"))
    }
}

impl<B> Drop for Transfer<B> {
    #[inline]
    fn drop(&mut self) {
        if let Some(buffer) = self.buffer.take_if(|_| !self.done.is_done()) {
            (self.keep)(&self.done, buffer);
        }
    }
}

/// It must not show the buffer, which may be changing.
impl<B> std::fmt::Debug for Transfer<B> {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Transfer").field("is_done", &self.done.is_done()).finish()
    }
}

impl<B: Default + Unpin> Future for Transfer<B> {
    type Output = B;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<B> {
        ready!(poll_event(&mut self.done, context));
        Poll::Ready(self.buffer.as_mut().map(std::mem::take).unwrap_or_default())
    }
}

impl<T: Pod> GlobalSlice<'_, T> {
    /// Starts to write `values`, which has the same length.
    #[track_caller]
    pub fn put_owned(self, values: Vec<T>) -> Result<Transfer<Vec<T>>> {
        let _call = profile::call("put_owned", Kind::Transfer);
        // SAFETY: the transfer keeps the vector, or leaks it, and the allocation tracks the event.
        let transfer = unsafe {
            Transfer::start(self.start.runtime(), values, |values, done| {
                self.start_put(values, done).map(|()| self.start.allocation.track(done))
            })
        };
        transfer.map(Transfer::of_put)
    }

    /// Starts to read the elements into `buffer`, which has the same length.
    #[track_caller]
    pub fn get_owned(self, buffer: Vec<T>) -> Result<Transfer<Vec<T>>> {
        let _call = profile::call("get_owned", Kind::Transfer);
        // SAFETY: as for `put_owned`.
        unsafe {
            Transfer::start(self.start.runtime(), buffer, |buffer, done| {
                self.start_get(buffer, done).map(|()| self.start.allocation.track(done))
            })
        }
    }
}

/// Starts transfers on borrowed buffers, in no order. See [`scope`].
///
/// ```
/// gasline::run(|world| {
///     let shared = world.alloc::<u8>(2)?;
///     let mut copy = [1; 2];
///     gasline::scope(|scope| scope.get(shared.on(0)?, &mut copy))?;
///     assert_eq!(copy, [0; 2]);
///     Ok(())
/// });
/// ```
///
/// # Errors
/// A buffer of the wrong length is refused, and so is another rank's memory in a handler.
pub struct Scope<'env> {
    pub(crate) done: Awaited<'static>,
    /// Invariant, and not `Send`.
    borrows: PhantomData<*mut &'env ()>,
}

impl std::fmt::Debug for Scope<'_> {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Scope").field("is_done", &self.done.0.is_done()).finish()
    }
}

/// Runs `body`, and returns when every transfer that it started is complete.
///
/// ```
/// gasline::run(|world| {
///     let shared = world.alloc::<u32>(world.size() as usize)?;
///     let (me, greeting) = (world.rank() as usize, [7]);
///     gasline::scope(|scope| {
///         (0..world.size()).try_for_each(|rank| scope.put(shared.at(rank, me)?, &greeting))
///     })?;
///     world.barrier()?;
///     assert!(shared.local().to_vec()?.iter().all(|word| *word == 7));
///     Ok(())
/// });
/// ```
#[inline]
#[track_caller]
pub fn scope<'env, R>(body: impl FnOnce(&mut Scope<'env>) -> Result<R>) -> Result<R> {
    try_scope(body)
}

/// A [`scope`] whose body has an error type of its own.
///
/// ```
/// gasline::run(|world| {
///     let (shared, ones) = (world.alloc::<u8>(2)?, [1, 1]);
///     gasline::try_scope(|scope| {
///         scope.put(shared.on("0".parse()?)?, &ones)?;
///         Ok(())
///     })
/// });
/// ```
#[inline]
#[track_caller]
pub fn try_scope<'env, R, E>(
    body: impl FnOnce(&mut Scope<'env>) -> std::result::Result<R, E>,
) -> std::result::Result<R, E> {
    let mut scope = Scope { done: Awaited::new(&ThisRank), borrows: PhantomData };
    let result = body(&mut scope);
    if !scope.done.0.is_done() {
        let _call = profile::call("scope", Kind::Wait);
        drop(scope);
    }
    result
}

impl<'env> Scope<'env> {
    /// Starts to write `values` to a slice of the same length, or to one element.
    #[inline(always)]
    #[track_caller]
    pub fn put<T: Pod>(
        &mut self,
        to: impl Into<GlobalSlice<'env, T>>,
        values: &'env [T],
    ) -> Result<()> {
        // SAFETY: both are borrowed until the scope has waited.
        unsafe { to.into().start_put(values, &mut self.done.0) }
    }

    /// Starts to read a slice, or one element, into a buffer of the same length.
    #[inline(always)]
    #[track_caller]
    pub fn get<T: Pod>(
        &mut self,
        from: impl Into<GlobalSlice<'env, T>>,
        buffer: &'env mut [T],
    ) -> Result<()> {
        // SAFETY: as for `put`.
        unsafe { from.into().start_get(buffer, &mut self.done.0) }
    }

    /// Starts a [`put_signal`](GlobalSlice::put_signal).
    #[track_caller]
    pub fn put_signal<T: Pod>(
        &mut self,
        to: impl Into<GlobalSlice<'env, T>>,
        values: &'env [T],
        signal: GlobalPtr<'env, Atomic<u64>>,
        amount: u64,
    ) -> Result<()> {
        // SAFETY: as for `put`.
        unsafe { to.into().start_put_signal(values, (signal, amount), &mut self.done.0) }
    }

    /// Starts to add `value` to an atomic cell.
    #[inline(always)]
    #[track_caller]
    pub fn add<T: Number>(&mut self, cell: GlobalPtr<'env, Atomic<T>>, value: T) -> Result<()> {
        // SAFETY: the cell is borrowed until the scope has waited.
        unsafe { cell.start(AtomicOp::Add, [value; 2], std::ptr::null_mut(), &mut self.done.0) }
    }
}
