//! Holding small messages back until there are enough for a rank.
//!
//! An outbox has one writer, who adds to a buffer with no lock and then publishes its length. Any
//! thread may take the published bytes, under the lock, and send them. So what a thread has left in
//! an outbox is delivered even if that thread never makes another call.

use std::borrow::Cow;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex};

use gasline_core::extension::{EventExtension, Locate, lock, placed};

use crate::collectives::agreement::Motion;
use crate::job::activity::{Sending, await_senders, client, has_left, is_client, is_open};
use crate::lock_free::{Buffer, Cursor, Errand, fence_all_threads};
use crate::messages::messenger::BATCH;
use crate::messages::route::Route;
use crate::raw::{Event, Runtime};
use crate::{Error, Rank, Result};

/// A buffer is sent when it holds its share of this, within the two limits that follow.
const ALL_BUFFERS: usize = 4 << 20;
const SMALLEST_BUFFER: usize = 1 << 10;
const LARGEST_BUFFER: usize = 16 << 10;

/// What is kept for one member of the team.
#[derive(Default)]
struct Member {
    buffer: Buffer,
    /// Done when all that has been taken from the buffer has been handled.
    handled: Event,
}

struct State {
    members: Box<[Member]>,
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
    /// A flush by a task, for threads that may not send.
    later_flush: Errand,
    state: Mutex<State>,
}

impl Outbox {
    /// The bytes for a member that have not been taken.
    fn held<'a>(&self, state: &'a State, rank: Rank) -> &'a [u8] {
        self.cursors[rank as usize].held(&state.members[rank as usize].buffer)
    }

    /// # Safety
    /// With `is_writer`, the caller is the writer, so that the bytes stay in place and need no copy.
    #[track_caller]
    unsafe fn ship(&self, rank: Rank, is_writer: bool) -> Result<()> {
        let Route { messenger, .. } = *self.route;
        let sending = Sending::begin("flush")?;
        let (target, index) = self.route.target("flush", rank)?;
        let mut state = lock(&self.state);
        while self.is_ordered && !state.members[rank as usize].handled.is_done() {
            let last = state.members[rank as usize].handled.clone();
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
        let member = &mut state.members[rank as usize];
        member.buffer.taken += batch.len();
        let handled = member.handled.hold();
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
        if !has_left() && self.later_flush.ask() {
            let outbox = Arc::clone(self);
            self.route.team.shared.executor.defer(async move {
                outbox.later_flush.begin();
                outbox.flush()
            });
        }
    }

    fn unhandled(&self) -> Vec<Event> {
        let state = lock(&self.state);
        let events = state.members.iter().map(|member| &member.handled);
        events.filter(|event| !event.is_done()).cloned().collect()
    }

    #[track_caller]
    fn wait(&self) -> Result<()> {
        self.unhandled().iter().try_for_each(|event| self.route.team.runtime.wait(event)).here()
    }

    fn is_idle(&self) -> bool {
        let state = lock(&self.state);
        (0..)
            .zip(&state.members)
            .all(|(rank, member)| member.handled.is_done() && self.held(&state, rank).is_empty())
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
        let members = (0..size).map(|_| Member::default()).collect();
        let outbox = Arc::new(Outbox {
            route: Arc::clone(route),
            cursors: (0..size).map(|_| Cursor::default()).collect(),
            full: (ALL_BUFFERS / size).clamp(SMALLEST_BUFFER, LARGEST_BUFFER),
            is_ordered,
            is_closed: is_closed.into(),
            later_flush: Errand::default(),
            state: Mutex::new(State { members, is_sealed: is_closed }),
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
        let at = match cursor.room_for(message.len()) {
            Some(at) => at,
            None => self.make_room(rank, message.len())?,
        };
        // SAFETY: there is room, and this is the only writer.
        unsafe { cursor.append(at, message) };
        if outbox.is_closed.load(Relaxed) || !is_client() {
            return self.finish_push(rank, at);
        }
        Ok(())
    }

    /// Sends a member's buffer if this thread may, or else enlarges it. Returns its new length.
    #[cold]
    #[track_caller]
    fn make_room(&self, rank: Rank, wanted: usize) -> Result<usize> {
        let outbox = &*self.0;
        if is_client() {
            // SAFETY: `push` has the writer to itself.
            unsafe { outbox.ship(rank, true) }?;
        }
        let buffer = &mut lock(&outbox.state).members[rank as usize].buffer;
        Ok(outbox.cursors[rank as usize].make_room(buffer, wanted, outbox.full))
    }

    /// For a message that was added at `at` in a handler, or to an outbox that is closed.
    #[cold]
    #[track_caller]
    fn finish_push(&self, rank: Rank, at: usize) -> Result<()> {
        if !self.0.is_closed.load(Relaxed) {
            self.0.flush_soon();
            return Ok(());
        }
        let buffer = &mut lock(&self.0.state).members[rank as usize].buffer;
        if !self.0.cursors[rank as usize].withdraw(buffer, at) {
            return Ok(());
        }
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
        fence_all_threads()?;
        for outbox in all {
            outbox.flush()?;
            lock(&outbox.state).is_sealed = true;
        }
        await_senders(self.runtime)
    }
}
