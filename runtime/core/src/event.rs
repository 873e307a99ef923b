//! Knowing when operations are complete.

use std::cell::RefCell;
use std::io::Write;
use std::mem::ManuallyDrop;
use std::panic::catch_unwind;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::{Arc, Mutex};
use std::task::{Wake, Waker};

use rustc_hash::FxHashMap;

use crate::Result;
use crate::error::panic_text;
use crate::sync::lock;
use crate::thread::{Thread, at_thread_end};

#[derive(Debug, Default)]
struct Counter {
    /// The number of operations, and [`AWAITED`].
    pending: AtomicUsize,
    wakers: Mutex<Wakers>,
}

/// One for each task that awaits a clone of an event.
#[derive(Debug, Default)]
struct Wakers {
    first: Option<Waker>,
    /// Keyed by a waker's two pointers.
    others: FxHashMap<(usize, usize), Waker>,
}

impl Wakers {
    /// Returns the same task's earlier waker, if there is one.
    fn insert(&mut self, waker: Waker) -> Option<Waker> {
        if self.first.as_ref().is_none_or(|first| first.will_wake(&waker)) {
            return self.first.replace(waker);
        }
        self.others.insert((waker.data().addr(), std::ptr::from_ref(waker.vtable()).addr()), waker)
    }
}

/// Set once a waker has been registered, so that other events never touch theirs.
const AWAITED: usize = 1 << (usize::BITS - 1);

/// Enough for the windows of operations that clients keep in flight, each with an event of its own.
const MAX_SPARE: usize = 256;

thread_local! {
    /// Counters kept for reuse, so that a steady run of operations allocates nothing.
    static SPARE: RefCell<ManuallyDrop<Vec<Arc<Counter>>>> =
        const { RefCell::new(ManuallyDrop::new(Vec::new())) };
    /// Wakers that became due while this thread held a lock. See [`DeferWakers`].
    static DEFERRED: RefCell<ManuallyDrop<Vec<Waker>>> =
        const { RefCell::new(ManuallyDrop::new(Vec::new())) };
}

/// Done when every operation that was given it is complete. It costs nothing until an operation
/// outlasts its call. Dropping it cancels nothing. It can be awaited on any executor.
///
/// ```
/// # use gasline_core::raw::*;
/// # let runtime = Runtime::init(&Config::default())?;
/// let mut done = Event::new();
/// runtime.barrier(runtime.world(), &mut done)?;
/// runtime.barrier(runtime.world(), &mut done)?;
/// runtime.wait(&done)?;
/// assert!(done.is_done());
/// # runtime.finish()?;
/// # Ok::<(), gasline_core::Error>(())
/// ```
///
/// # Errors
///
/// Waiting for one gives [`InHandler`](crate::Error::InHandler) in a handler. An operation that has
/// started cannot fail.
#[derive(Debug, Default, Clone)]
pub struct Event(Option<Arc<Counter>>);

/// Holds an event open until it is dropped.
#[derive(Debug)]
pub struct Pending(Arc<Counter>);

impl Pending {
    /// The event that it holds.
    pub fn event(&self) -> Event {
        Event(Some(Arc::clone(&self.0)))
    }
}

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
            SPARE.with_borrow_mut(|spare| spare.pop()).filter(is_unused).unwrap_or_default()
        });
        counter.pending.fetch_add(1, Relaxed);
        Pending(Arc::clone(counter))
    }

    /// Returns whether it is done. If it is not, `waker` is woken when it is.
    pub(crate) fn is_done_or_wake(&self, waker: &Waker) -> bool {
        let Some(counter) = self.0.as_ref().filter(|_| !self.is_done()) else { return true };
        // Cloning and dropping a waker run the client's code, so both stay outside the lock.
        let waker = waker.clone();
        let replaced = lock(&counter.wakers).insert(waker);
        drop(replaced);
        let is_done = counter.pending.fetch_or(AWAITED, AcqRel) & !AWAITED == 0;
        if is_done {
            // If the waker stayed, its destructor would run wherever the last clone is dropped.
            wake_all(counter);
        }
        is_done
    }

    /// Drops `value` once this is done, under the rules for a waker.
    pub(crate) fn keep(&self, value: impl Send + Sync + 'static) {
        struct Kept<T>(T);

        impl<T> Wake for Kept<T> {
            fn wake(self: Arc<Self>) {}
        }

        if !self.is_done() {
            self.is_done_or_wake(&Arc::new(Kept(value)).into());
        }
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
        SPARE.with_borrow_mut(|spare| {
            if spare.capacity() == 0 {
                at_thread_end(|| drop(ManuallyDrop::into_inner(SPARE.take())));
            }
            if spare.len() < MAX_SPARE {
                spare.push(counter);
            }
        });
    }
}

impl Pending {
    /// Has the tasks that await the event poll it again, though it is not done.
    pub fn wake_early(&self) {
        if self.0.pending.load(Relaxed) & AWAITED != 0 {
            wake_all(&self.0);
        }
    }
}

impl Drop for Pending {
    #[inline]
    fn drop(&mut self) {
        if self.0.pending.fetch_sub(1, AcqRel) == AWAITED | 1 {
            wake_all(&self.0);
        }
    }
}

#[cold]
fn wake_all(counter: &Counter) {
    let thread = Thread::current();
    let wakers = std::mem::take(&mut *lock(&counter.wakers));
    let wakers = wakers.first.into_iter().chain(wakers.others.into_values());
    if thread.locks_held.get() == 0 {
        return wakers.for_each(|waker| wake(thread, waker));
    }
    DEFERRED.with_borrow_mut(|deferred| deferred.extend(wakers));
    thread.has_deferred_wakers.set(true);
}

#[cold]
fn wake_deferred(thread: &Thread) {
    thread.has_deferred_wakers.set(false);
    let wakers = DEFERRED.with_borrow_mut(|deferred| std::mem::take(&mut **deferred));
    wakers.into_iter().for_each(|waker| wake(thread, waker));
}

/// A waker is the client's code, run in the middle of a call that may have lent out buffers. So it
/// may no more communicate than a handler may, and must not unwind.
fn wake(thread: &Thread, waker: Waker) {
    if let Err(panic) = thread.as_handler(|| catch_unwind(|| waker.wake())) {
        let text = panic_text(&*panic);
        let _ =
            writeln!(std::io::stderr(), "gasline: a waker panicked, so its task is lost: {text}");
        std::process::abort();
    }
}

/// Made before taking a lock under which events complete, and dropped after releasing it. Their
/// wakers run when the thread drops its last one.
pub(crate) struct DeferWakers(&'static Thread);

impl DeferWakers {
    #[inline]
    pub fn new() -> Self {
        let thread = Thread::current();
        thread.locks_held.set(thread.locks_held.get() + 1);
        Self(thread)
    }
}

impl Drop for DeferWakers {
    #[inline]
    fn drop(&mut self) {
        self.0.locks_held.set(self.0.locks_held.get() - 1);
        if self.0.has_deferred_wakers.get() && self.0.locks_held.get() == 0 {
            wake_deferred(self.0);
        }
    }
}

/// The means to make progress, which a layer that must wait is handed by its caller.
pub trait Waiter: Sync {
    /// Makes what progress the thread's context allows, until `condition` holds.
    fn wait_for(&self, condition: &mut dyn FnMut() -> bool);

    /// The same for room to send, which does not end a stream of requests.
    fn wait_for_room(&self, condition: &mut dyn FnMut() -> bool) {
        self.wait_for(condition);
    }

    /// Notes a request whose record has `len` bytes of payload, so that a thread that only sends still
    /// runs handlers now and then.
    fn count_request(&self, mode: Mode, len: usize);
}

/// An event whose operations use borrowed buffers. Dropping it waits for them, so that no error and
/// no panic can leave one in flight. It must exist before the first of them starts.
#[doc(hidden)]
pub struct Awaited<'a>(pub Event, &'a dyn Waiter);

impl<'a> Awaited<'a> {
    #[inline]
    pub fn new(waiter: &'a dyn Waiter) -> Self {
        Self(Event::new(), waiter)
    }
}

impl Drop for Awaited<'_> {
    #[inline]
    fn drop(&mut self) {
        if !self.0.is_done() {
            self.1.wait_for(&mut || self.0.is_done());
        }
    }
}

/// What a layer does with an operation that finds no room.
#[derive(Clone, Copy)]
pub(crate) enum WhenFull<'a> {
    Wait(&'a dyn Waiter),
    Refuse,
    /// It is queued past the bound. The caller sees to it that there are few such operations.
    Queue,
}

impl<'a> WhenFull<'a> {
    #[inline]
    pub fn new(mode: Mode, waiter: &'a dyn Waiter) -> Self {
        if mode == Mode::Wait { Self::Wait(waiter) } else { Self::Refuse }
    }
}

/// What a call does when there is no room to send.
///
/// ```
/// # use gasline_core::raw::*;
/// # use gasline_core::Error;
/// # use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
/// # static RECEIVED: AtomicUsize = AtomicUsize::new(0);
/// # fn count(_: *const (), _: &mut Token, _: &[u32], _: *mut u8, len: usize) {
/// #     RECEIVED.fetch_add(len, SeqCst);
/// # }
/// # let runtime = Runtime::init(&Config::default())?;
/// # unsafe { runtime.register(128, Handler { run: count, context: std::ptr::null() }) }?;
/// // Handler 128 adds the length of each payload to `RECEIVED`.
/// let message = Message { handler: 128, args: &[], payload: Some(b"hello") };
/// loop {
///     match runtime.request(runtime.rank(), message, Mode::Immediate) {
///         Err(Error::WouldBlock) => runtime.poll()?,
///         sent => break sent?,
///     };
/// }
/// assert_eq!(RECEIVED.load(SeqCst), 5);
/// # runtime.finish()?;
/// # Ok::<(), gasline_core::Error>(())
/// ```
///
/// # Errors
///
/// With `Immediate`, a call that would have to wait gives [`WouldBlock`](crate::Error::WouldBlock),
/// and has sent nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// It makes progress until there is.
    Wait,
    /// It returns [`Error::WouldBlock`](crate::Error::WouldBlock).
    Immediate,
}

/// When the source of a transfer may be used again.
///
/// ```
/// # use gasline_core::raw::*;
/// # let runtime = Runtime::init(&Config::default())?;
/// let segment = runtime.attach(4096)?;
/// let mut done = Event::new();
/// let mut source = [0u8; 8];
/// for index in 0..4 {
///     source.fill(index as u8);
///     let completion = Completion { done: &mut done, local: Local::Now, mode: Mode::Wait };
///     let address = segment.base + 8 * index;
///     // SAFETY: the source is free when the call returns, and nothing else uses the segment.
///     unsafe { runtime.put(runtime.rank().into(), address, source.as_ptr(), 8, completion) }?;
/// }
/// runtime.wait(&done)?;
/// # runtime.finish()?;
/// # Ok::<(), gasline_core::Error>(())
/// ```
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

impl Local<'_> {
    /// Gives `start` the event for the source, if one is wanted, and for `Now` waits for it.
    #[inline]
    pub(crate) fn track<T>(
        self,
        waiter: &dyn Waiter,
        start: impl FnOnce(Option<&mut Event>) -> Result<T>,
    ) -> Result<T> {
        let mut source_read = Awaited::new(waiter);
        start(match self {
            Self::Now => Some(&mut source_read.0),
            Self::WithRemote => None,
            Self::Event(event) => Some(event),
        })
    }
}

/// How a transfer reports its completion.
///
/// ```
/// # use gasline_core::raw::*;
/// # let runtime = Runtime::init(&Config::default())?;
/// let segment = runtime.attach(4096)?;
/// let mut done = Event::new();
/// let to = runtime.rank().into();
/// // SAFETY: the source is static, and nothing else uses the segment.
/// unsafe { runtime.put(to, segment.base, b"hello".as_ptr(), 5, Completion::new(&mut done)) }?;
/// runtime.wait(&done)?;
/// # runtime.finish()?;
/// # Ok::<(), gasline_core::Error>(())
/// ```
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
