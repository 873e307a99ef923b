//! Knowing when operations are complete.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::panic::catch_unwind;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::task::{Context, Poll, Waker};

use atomic_waker::AtomicWaker;

use crate::runtime::Runtime;
use crate::thread::Thread;

#[derive(Debug, Default)]
struct Counter {
    /// The number of operations, and [`AWAITED`].
    pending: AtomicUsize,
    waker: AtomicWaker,
}

/// Set once a waker has been registered, so that other events never touch theirs.
const AWAITED: usize = 1 << (usize::BITS - 1);

const MAX_SPARE: usize = 16;

thread_local! {
    /// Counters kept for reuse, so that a steady run of operations allocates nothing.
    static SPARE: RefCell<Vec<Arc<Counter>>> = const { RefCell::new(Vec::new()) };
}

/// Done when every operation that was given it is complete. It costs nothing until an operation
/// outlasts its call. Dropping it cancels nothing. It can be awaited on any executor.
#[derive(Debug, Default, Clone)]
pub struct Event(Option<Arc<Counter>>);

/// Holds an event open until it is dropped.
#[derive(Debug)]
pub(crate) struct Pending(Arc<Counter>);

impl Event {
    /// An event with no operations, and so done.
    #[inline]
    pub const fn new() -> Self {
        Self(None)
    }

    /// Whether it is done. This makes no progress.
    #[inline]
    pub fn is_done(&self) -> bool {
        self.0.as_ref().is_none_or(|counter| counter.pending.load(Acquire) & !AWAITED == 0)
    }

    /// A pointer, aligned to 8, that owns the event. It is null if nothing was ever pending.
    #[inline]
    pub fn into_raw(self) -> *const () {
        let counter = ManuallyDrop::new(self).0.take();
        counter.map_or(std::ptr::null(), |counter| Arc::into_raw(counter).cast())
    }

    /// Takes an event back.
    ///
    /// # Safety
    /// `raw` is null, or came from [`into_raw`](Self::into_raw) and has not been taken back.
    #[inline]
    pub unsafe fn from_raw(raw: *const ()) -> Self {
        // SAFETY: the caller passes on the ownership that `into_raw` gave.
        Self((!raw.is_null()).then(|| unsafe { Arc::from_raw(raw.cast()) }))
    }

    pub(crate) fn hold(&mut self) -> Pending {
        let counter = self.0.get_or_insert_with(|| {
            // Checked only now, since the thread that completed it may have held it a moment longer.
            let is_unused = |counter: &Arc<Counter>| {
                Arc::strong_count(counter) == 1 && counter.pending.load(Relaxed) == 0
            };
            let spare = SPARE.try_with(|spare| spare.borrow_mut().pop());
            spare.ok().flatten().filter(is_unused).unwrap_or_default()
        });
        counter.pending.fetch_add(1, Relaxed);
        Pending(Arc::clone(counter))
    }

    pub(crate) fn is_held_by(&self, pending: &Pending) -> bool {
        self.0.as_ref().is_some_and(|counter| Arc::ptr_eq(counter, &pending.0))
    }
}

impl Drop for Event {
    #[inline]
    fn drop(&mut self) {
        if let Some(counter) = self.0.take() {
            recycle(counter);
        }
    }
}

fn recycle(counter: Arc<Counter>) {
    if counter.pending.load(Relaxed) == 0 {
        // This fails only in a thread that is ending.
        let _ = SPARE.try_with(|spare| {
            let mut spare = spare.borrow_mut();
            if spare.len() < MAX_SPARE {
                spare.push(counter);
            }
        });
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        if self.0.pending.fetch_sub(1, AcqRel) == AWAITED | 1
            && let Some(waker) = self.0.waker.take()
        {
            wake(waker);
        }
    }
}

/// A waker is the client's code, run beneath the runtime's locks while buffers are lent out. So it
/// may no more communicate than a handler may, and must not unwind.
#[cold]
fn wake(waker: Waker) {
    if Thread::current().as_handler(|| catch_unwind(|| waker.wake())).is_err() {
        std::process::abort();
    }
}

impl Future for Event {
    type Output = ();

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        let (Some(counter), Some(runtime)) = (&self.0, Runtime::current()) else {
            return Poll::Ready(());
        };
        counter.waker.register(context.waker());
        counter.pending.fetch_or(AWAITED, AcqRel);
        if !self.is_done() && !runtime.hand_over_progress() {
            // Nobody else will drive the network. In a handler the poll is refused, harmlessly.
            let _ = runtime.poll();
            context.waker().wake_by_ref();
        }
        if self.is_done() { Poll::Ready(()) } else { Poll::Pending }
    }
}

/// What a call does when there is no room to send.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// It makes progress until there is.
    Wait,
    /// It returns [`Error::WouldBlock`](crate::Error::WouldBlock).
    Immediate,
}

/// When the source of a transfer may be used again.
#[derive(Debug)]
#[non_exhaustive]
pub enum Local<'a> {
    /// When the call returns.
    Now,
    /// When the whole operation is complete. For an active message this means `Now`.
    WithRemote,
    /// When this event is done.
    Event(&'a mut Event),
}

/// How a transfer reports its completion.
#[derive(Debug)]
pub struct Completion<'a> {
    /// Done when the data has arrived.
    pub done: &'a mut Event,
    /// When the source of a put may be used again. A get ignores it.
    pub local: Local<'a>,
    /// What to do when there is no room.
    pub mode: Mode,
}

impl<'a> Completion<'a> {
    /// Waits for room, and uses the buffers until `done` is done.
    #[inline]
    pub fn new(done: &'a mut Event) -> Self {
        Self { done, local: Local::WithRemote, mode: Mode::Wait }
    }
}
