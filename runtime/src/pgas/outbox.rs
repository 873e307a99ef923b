//! Holding small messages back until there are enough for a rank.
//!
//! An outbox has one writer, who adds to a buffer with no lock and then publishes its length. Any
//! thread may take the published bytes, under the lock, and send them. So what a thread has left in
//! an outbox is delivered even if that thread never makes another call.

use std::borrow::Cow;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, compiler_fence};
use std::sync::{Arc, Mutex};

use gasline_core::extension::{EventExtension, Locate, lock, placed};

use super::activity::{Sending, await_senders, client, has_left, is_client, is_open};
use super::agreement::Motion;
use super::messenger::BATCH;
use super::route::Route;
use crate::raw::{Event, Runtime};
use crate::{Error, Rank, Result};

/// A buffer is sent when it holds its share of this, within the two limits that follow.
const ALL_BUFFERS: usize = 4 << 20;
const SMALLEST_BUFFER: usize = 1 << 10;
const LARGEST_BUFFER: usize = 16 << 10;

/// The writer's view of the buffer for one member. Only the writer changes it, and it takes the
/// lock for any change but to add bytes.
#[derive(Default)]
struct Cursor {
    start: AtomicPtr<u8>,
    capacity: AtomicUsize,
    len: AtomicUsize,
}

#[derive(Default)]
struct Buffer {
    /// Only its spare capacity is used, through the cursor.
    memory: Vec<u8>,
    /// How many of the cursor's bytes have been taken.
    taken: usize,
    /// Done when all of those have been handled.
    handled: Event,
}

struct State {
    buffers: Box<[Buffer]>,
    /// Set when the last batch has been taken from an outbox that is closed.
    is_sealed: bool,
}

struct Outbox {
    route: Arc<Route>,
    cursors: Box<[Cursor]>,
    full: usize,
    /// Whether a batch waits until the last one for that member has been handled.
    is_ordered: bool,
    is_closed: AtomicBool,
    /// Whether a task is going to flush it.
    is_scheduled: AtomicBool,
    state: Mutex<State>,
}

impl Outbox {
    /// The bytes for a member that have not been taken.
    fn held<'a>(&self, state: &'a State, rank: Rank) -> &'a [u8] {
        let (cursor, taken) = (&self.cursors[rank as usize], state.buffers[rank as usize].taken);
        match cursor.len.load(Acquire) - taken {
            0 => &[],
            // SAFETY: the writer has published them, and changes them only under the lock.
            len => unsafe {
                std::slice::from_raw_parts(cursor.start.load(Relaxed).add(taken), len)
            },
        }
    }

    /// # Safety
    /// With `is_writer`, the caller is the writer, so that the bytes stay in place and need no copy.
    #[track_caller]
    unsafe fn ship(&self, rank: Rank, is_writer: bool) -> Result<()> {
        let Route { messenger, .. } = *self.route;
        let (sending, (target, index)) =
            (Sending::begin("flush")?, self.route.target("flush", rank)?);
        let mut state = lock(&self.state);
        while self.is_ordered && !state.buffers[rank as usize].handled.is_done() {
            let last = state.buffers[rank as usize].handled.clone();
            drop(state);
            messenger.runtime.wait(&last)?;
            state = lock(&self.state);
        }
        if state.is_sealed || self.held(&state, rank).is_empty() {
            return Ok(());
        }
        let batch = match self.held(&state, rank) {
            // SAFETY: only the writer moves or overwrites them.
            held if is_writer => Cow::Borrowed(unsafe { &*std::ptr::from_ref(held) }),
            held => Cow::Owned(held.to_vec()),
        };
        let buffer = &mut state.buffers[rank as usize];
        buffer.taken += batch.len();
        let handled = buffer.handled.hold();
        drop(state);
        let head = [index | BATCH, messenger.ticket(target, handled, None)];
        messenger.send(&sending, target, head, &batch)
    }

    #[track_caller]
    fn flush(&self) -> Result<()> {
        let state = lock(&self.state);
        let is_due = |rank: &Rank| !self.held(&state, *rank).is_empty();
        let due = Vec::from_iter(self.route.team.in_turn().filter(is_due));
        drop(state);
        // SAFETY: it claims nothing.
        due.into_iter().try_for_each(|rank| unsafe { self.ship(rank, false) }).here()
    }

    /// For a thread that may not send.
    fn flush_soon(self: &Arc<Self>) {
        if !has_left() && !self.is_scheduled.swap(true, AcqRel) {
            let outbox = Arc::clone(self);
            self.route.team.shared.executor.defer(async move {
                outbox.is_scheduled.swap(false, AcqRel);
                outbox.flush()
            });
        }
    }

    fn unhandled(&self) -> Vec<Event> {
        let state = lock(&self.state);
        let events = state.buffers.iter().map(|buffer| &buffer.handled);
        events.filter(|event| !event.is_done()).cloned().collect()
    }

    #[track_caller]
    fn wait(&self) -> Result<()> {
        self.unhandled().iter().try_for_each(|event| self.route.team.runtime.wait(event)).here()
    }

    fn is_idle(&self) -> bool {
        let state = lock(&self.state);
        (0..)
            .zip(&state.buffers)
            .all(|(rank, buffer)| buffer.handled.is_done() && self.held(&state, rank).is_empty())
    }
}

/// The one writer of an outbox. A clone has another.
pub struct Writer(Arc<Outbox>);

impl Writer {
    pub fn new(route: &Arc<Route>, is_ordered: bool) -> Self {
        let size = route.team.size() as usize;
        let mut all = lock(&route.team.shared.outboxes.all);
        if all.len() == all.capacity() {
            Outboxes::prune(&mut all);
            // Room for as many again, so that the scan is paid for.
            let left = all.len();
            all.reserve(left);
        }
        let is_closed = route.is_released() || !is_open();
        let buffers = (0..size).map(|_| Buffer::default()).collect();
        let outbox = Arc::new(Outbox {
            route: Arc::clone(route),
            cursors: (0..size).map(|_| Cursor::default()).collect(),
            full: (ALL_BUFFERS / size).clamp(SMALLEST_BUFFER, LARGEST_BUFFER),
            is_ordered,
            is_closed: is_closed.into(),
            is_scheduled: false.into(),
            state: Mutex::new(State { buffers, is_sealed: is_closed }),
        });
        all.push(Arc::clone(&outbox));
        Self(outbox)
    }

    pub fn route(&self) -> &Arc<Route> {
        &self.0.route
    }

    /// Adds a message, which is not empty. It is delivered if and only if this succeeds.
    #[inline(always)]
    #[track_caller]
    pub fn push(&mut self, rank: Rank, message: &[u8]) -> Result<()> {
        let outbox = &*self.0;
        let Some(cursor) = outbox.cursors.get(rank as usize) else {
            let size = outbox.cursors.len() as Rank;
            return Err(Error::RankOutOfRange { call: placed("send"), rank, size });
        };
        let mut at = cursor.len.load(Relaxed);
        if at + message.len() > cursor.capacity.load(Relaxed) {
            at = self.make_room(rank, message.len())?;
        }
        // SAFETY: there is room, this is the only writer, and others read only published bytes.
        unsafe {
            cursor
                .start
                .load(Relaxed)
                .add(at)
                .copy_from_nonoverlapping(message.as_ptr(), message.len())
        };
        cursor.len.store(at + message.len(), Release);
        // Whoever closes the outbox fences this thread.
        compiler_fence(SeqCst);
        if outbox.is_closed.load(Relaxed) || !is_client() {
            return self.finish_push(rank, at);
        }
        Ok(())
    }

    /// Sends a member's buffer if this thread may, or else enlarges it. Returns its new length.
    #[cold]
    #[track_caller]
    fn make_room(&self, rank: Rank, wanted: usize) -> Result<usize> {
        let (outbox, cursor) = (&*self.0, &self.0.cursors[rank as usize]);
        if is_client() {
            // SAFETY: `push` has the writer to itself.
            unsafe { outbox.ship(rank, true) }?;
        }
        let mut state = lock(&outbox.state);
        let held = outbox.held(&state, rank);
        let (len, capacity) = (held.len(), outbox.full.max(2 * held.len() + wanted));
        if len > 0 || capacity != cursor.capacity.load(Relaxed) {
            let mut memory = Vec::with_capacity(capacity);
            memory.extend_from_slice(held);
            let kept = &mut state.buffers[rank as usize].memory;
            *kept = memory;
            cursor.start.store(kept.as_mut_ptr(), Relaxed);
            cursor.capacity.store(capacity, Relaxed);
        }
        cursor.len.store(len, Relaxed);
        state.buffers[rank as usize].taken = 0;
        Ok(len)
    }

    /// For a message that was added at `at` in a handler, or to an outbox that is closed.
    #[cold]
    #[track_caller]
    fn finish_push(&self, rank: Rank, at: usize) -> Result<()> {
        if !self.0.is_closed.load(Relaxed) {
            self.0.flush_soon();
            return Ok(());
        }
        let state = lock(&self.0.state);
        if state.buffers[rank as usize].taken > at {
            return Ok(());
        }
        self.0.cursors[rank as usize].len.store(at, Relaxed);
        self.0.route.check_open("send")?;
        Err(Error::Ended { call: placed("send") })
    }

    #[track_caller]
    pub fn flush(&self) -> Result<()> {
        self.0.flush()
    }

    /// Flushes, and waits until every message from this writer has been handled.
    #[track_caller]
    pub fn wait(&self) -> Result<()> {
        self.0.flush()?;
        self.0.wait()
    }

    /// Flushes for a drop. Returns what is done when its messages have been handled.
    pub fn flush_quietly(&self) -> Vec<Event> {
        // Whatever is left stays in the rank's list, and is sent by the next quiesce.
        if !is_client() {
            self.0.flush_soon();
        } else if !std::thread::panicking() {
            let _ = self.0.flush();
        }
        self.0.unhandled()
    }

    /// Waits until every message from this rank's writers on the route has been handled.
    #[track_caller]
    fn wait_for_all(&self, call: &'static str) -> Result<()> {
        client(call)?;
        let route = self.route();
        let all = route.team.shared.outboxes.of(Some(route.id));
        all.iter().try_for_each(|outbox| outbox.flush()).here()?;
        all.iter().try_for_each(|outbox| outbox.wait()).here()
    }

    /// Collective: returns when every message from any writer on the route has been handled.
    #[track_caller]
    pub fn quiesce(&self) -> Result<()> {
        self.wait_for_all("quiesce")?;
        self.route().team.barrier()
    }

    /// Collective: the same, and then removes the receiver.
    #[track_caller]
    pub fn finish(&self) -> Result<()> {
        let route = self.route();
        client("finish")?;
        route.check_open("finish")?;
        route.close()?;
        self.wait_for_all("finish")?;
        route.team.confirm(Motion::Finish, route.id)?;
        route.remove_receiver()
    }
}

impl Clone for Writer {
    fn clone(&self) -> Self {
        Self::new(self.route(), self.0.is_ordered)
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.flush_quietly();
    }
}

impl std::fmt::Debug for Writer {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.route().fmt(out)
    }
}

/// The outboxes of a rank that have a writer, or messages that have not been handled.
pub struct Outboxes {
    runtime: &'static Runtime,
    all: Mutex<Vec<Arc<Outbox>>>,
}

impl Outboxes {
    pub fn new(runtime: &'static Runtime) -> Self {
        Self { runtime, all: Mutex::default() }
    }

    fn prune(all: &mut Vec<Arc<Outbox>>) {
        all.retain(|outbox| Arc::strong_count(outbox) > 1 || !outbox.is_idle());
    }

    /// Those on one route, or on all.
    fn of(&self, route: Option<u64>) -> Vec<Arc<Outbox>> {
        let mut all = lock(&self.all);
        Self::prune(&mut all);
        let is_wanted = |outbox: &&Arc<Outbox>| route.is_none_or(|id| outbox.route.id == id);
        all.iter().filter(is_wanted).cloned().collect()
    }

    /// Returns when all that they held is with the transport.
    pub fn flush(&self) -> Result<()> {
        self.of(None).iter().try_for_each(|outbox| outbox.flush())?;
        await_senders(self.runtime)
    }

    /// The same for those on a route that is released, or for all as the job closes. They then
    /// refuse further messages.
    pub fn close(&self, route: Option<u64>) -> Result<()> {
        let all = self.of(route);
        all.iter().for_each(|outbox| outbox.is_closed.store(true, SeqCst));
        super::activity::fence_all_threads();
        for outbox in all {
            outbox.flush()?;
            lock(&outbox.state).is_sealed = true;
        }
        await_senders(self.runtime)
    }
}
