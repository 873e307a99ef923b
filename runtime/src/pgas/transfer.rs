//! Put and get that do not block. A guard that waits when dropped could be forgotten, so a transfer
//! either owns its buffer or happens inside a scope.

use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytemuck::Pod;
use gasline_conduit::AtomicOp;

use super::atomic::{Atomic, Number};
use super::pointer::{GlobalPtr, GlobalSlice};
use crate::Result;
use crate::event::{Event, Waiter};
use crate::runtime::Runtime;

/// An event that is waited for when dropped, even by a panic.
#[derive(Debug, Default)]
pub(super) struct Awaited(pub Event);

impl Drop for Awaited {
    #[inline]
    fn drop(&mut self) {
        if !self.0.is_done()
            && let Some(runtime) = Runtime::current()
        {
            runtime.progress.wait_for(&mut || self.0.is_done());
        }
    }
}

/// An operation under way, which gives back its buffer `B` when it is complete. Wait for it, or
/// await it on any executor. A drop waits too.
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
#[must_use = "dropping it waits at once"]
pub struct Transfer<B> {
    /// First, so that it is dropped before the buffer.
    done: Awaited,
    buffer: B,
    runtime: &'static Runtime,
}

impl<B> Transfer<B> {
    pub(super) fn new(runtime: &'static Runtime, done: Event, buffer: B) -> Self {
        Self { done: Awaited(done), buffer, runtime }
    }

    /// Whether it is complete, after making a little progress if it was not.
    pub fn is_done(&self) -> bool {
        self.done.0.is_done() || (self.runtime.poll().is_ok() && self.done.0.is_done())
    }

    /// Makes progress until it is complete.
    #[inline]
    pub fn wait(self) -> Result<B> {
        self.runtime.wait(&self.done.0)?;
        Ok(self.buffer)
    }
}

/// It must not show the buffer, which may be changing.
impl<B> std::fmt::Debug for Transfer<B> {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Transfer").field("is_done", &self.done.0.is_done()).finish()
    }
}

impl<B: Default + Unpin> Future for Transfer<B> {
    type Output = B;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<B> {
        ready!(Pin::new(&mut self.done.0).poll(context));
        Poll::Ready(std::mem::take(&mut self.buffer))
    }
}

impl<T: Pod> GlobalSlice<'_, T> {
    /// Starts to write `values`, which has the same length.
    pub fn put_owned(self, values: Vec<T>) -> Result<Transfer<Vec<T>>> {
        let mut done = Event::new();
        // SAFETY: the transfer keeps the vector, or leaks it, and the allocation tracks the event.
        unsafe { self.start_put(&values, &mut done) }?;
        self.start.allocation.track(&done);
        Ok(Transfer::new(self.start.runtime(), done, values))
    }

    /// Starts to read the elements into `buffer`, which has the same length.
    pub fn get_owned(self, mut buffer: Vec<T>) -> Result<Transfer<Vec<T>>> {
        let mut done = Event::new();
        // SAFETY: as for `put_owned`.
        unsafe { self.start_get(&mut buffer, &mut done) }?;
        self.start.allocation.track(&done);
        Ok(Transfer::new(self.start.runtime(), done, buffer))
    }
}

/// Starts transfers on borrowed buffers, in no order. See [`scope`].
#[derive(Debug)]
pub struct Scope<'env> {
    pub(super) done: Awaited,
    /// Invariant, and not `Send`.
    borrows: PhantomData<*mut &'env ()>,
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
pub fn scope<'env, R>(body: impl FnOnce(&mut Scope<'env>) -> Result<R>) -> Result<R> {
    body(&mut Scope { done: Awaited::default(), borrows: PhantomData })
}

impl<'env> Scope<'env> {
    /// Starts to write `values` to a slice of the same length, or to one element.
    #[inline(always)]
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
    pub fn get<T: Pod>(
        &mut self,
        from: impl Into<GlobalSlice<'env, T>>,
        buffer: &'env mut [T],
    ) -> Result<()> {
        // SAFETY: as for `put`.
        unsafe { from.into().start_get(buffer, &mut self.done.0) }
    }

    /// Starts a [`put_signal`](GlobalSlice::put_signal).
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
    pub fn add<T: Number>(&mut self, cell: GlobalPtr<'env, Atomic<T>>, value: T) -> Result<()> {
        // SAFETY: the cell is borrowed until the scope has waited.
        unsafe { cell.start(AtomicOp::Add, [value; 2], std::ptr::null_mut(), &mut self.done.0) }
    }
}
