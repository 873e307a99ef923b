//! Holding small messages back until there are enough for a rank.
//!
//! An outbox has one writer, who adds to a buffer with no lock and then publishes its length. Any
//! thread may take the published bytes, under the lock, and send them. So what a thread has left in
//! an outbox is delivered even if that thread never makes another call.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex, Weak};

use gasline_core::extension::{EventExtension, Locate, lock, placed, profile};

use crate::job::activity::{Place, Sending, await_senders, has_left, is_client, is_open};
use crate::job::lifecycle::Hold;
use crate::lock_free::{Buffer, Cursor, Errand, fence_all_threads};
use crate::messages::messenger::BATCH;
use crate::messages::recording::{Additions, Caller};
use crate::messages::route::Route;
use crate::raw::{Event, Runtime};
use crate::{Error, Rank, Result};

/// A buffer is sent when it holds its share of this, within the two limits that follow.
const ALL_BUFFERS: usize = 4 << 20;
const SMALLEST_BUFFER: usize = 1 << 10;
const LARGEST_BUFFER: usize = 16 << 10;

/// The reasons why there is more to do after adding a message.
const CLOSED: u8 = 1;
const RECORDED: u8 = 2;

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

/// Whether the batches for one member must be handled in the order in which they were filled.
#[derive(Clone, Copy, PartialEq)]
pub enum Order {
    Any,
    /// A batch waits until the last one has been handled.
    Kept,
}

struct Outbox {
    /// It has no hold, since the outbox may outlast its writer by the wait for an acknowledgement.
    route: Route,
    /// Where the rank's table has it: under its route's identity, and under its array's if it has one.
    keys: Vec<Key>,
    cursors: Box<[Cursor]>,
    full: usize,
    order: Order,
    /// [`CLOSED`] and [`RECORDED`].
    flags: AtomicU8,
    additions: Additions,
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
        let Route { messenger, .. } = self.route;
        let sending = Sending::begin("flush")?;
        let (target, index) = self.route.target("flush", rank)?;
        let _call = self.additions.tell();
        let mut state = lock(&self.state);
        while self.order == Order::Kept && !state.members[rank as usize].handled.is_done() {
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

    fn is_empty(&self) -> bool {
        let state = lock(&self.state);
        (0..self.route.team.size()).all(|rank| self.held(&state, rank).is_empty())
    }

    /// For one whose writer is gone: keeps it in the table until its messages have been handled.
    fn linger(self: &Arc<Self>) {
        self.unhandled().iter().for_each(|event| event.keep(Arc::clone(self)));
    }
}

impl Drop for Outbox {
    fn drop(&mut self) {
        let mut table = lock(&self.route.team.shared.outboxes.table);
        self.keys.iter().for_each(|key| _ = table.outboxes.remove(key));
    }
}

/// The one writer of an outbox. A clone has another.
pub struct Writer {
    outbox: Arc<Outbox>,
    route: Arc<Route>,
    /// The array that its messages change, if any.
    array: Option<Hold>,
}

impl Writer {
    pub fn new(route: &Arc<Route>, order: Order, array: Option<Hold>) -> Self {
        let size = route.team.size() as usize;
        let members = (0..size).map(|_| Member::default()).collect();
        let cursors = (0..size).map(|_| Cursor::default()).collect();
        let lives = std::iter::once(&route.life).chain(array.as_deref());
        let mut table = lock(&route.team.shared.outboxes.table);
        table.serial += 1;
        let is_closed = lives.clone().any(|life| life.is_freed()) || !is_open();
        let outbox = Arc::new(Outbox {
            route: route.held_by(None),
            keys: lives.map(|life| (life.id(), table.serial)).collect(),
            cursors,
            full: (ALL_BUFFERS / size).clamp(SMALLEST_BUFFER, LARGEST_BUFFER),
            order,
            flags: AtomicU8::new(
                CLOSED * u8::from(is_closed) + RECORDED * u8::from(profile::is_recording()),
            ),
            additions: Additions::default(),
            later_flush: Errand::default(),
            state: Mutex::new(State { members, is_sealed: is_closed }),
        });
        table.outboxes.extend(outbox.keys.iter().map(|key| (*key, Arc::downgrade(&outbox))));
        Self { outbox, route: Arc::clone(route), array }
    }

    pub fn route(&self) -> &Arc<Route> {
        &self.route
    }

    /// Adds the message that is in `parts`, and is not empty. It is delivered if and only if this succeeds.
    #[inline(always)]
    #[track_caller]
    pub fn push<const N: usize>(
        &mut self,
        caller: Caller,
        rank: Rank,
        parts: [&[u8]; N],
    ) -> Result<()> {
        let outbox = &*self.outbox;
        let Some(cursor) = outbox.cursors.get(rank as usize) else {
            let size = outbox.cursors.len() as Rank;
            return Err(Error::RankOutOfRange { call: placed("send"), rank, size });
        };
        let len = parts.iter().map(|part| part.len()).sum();
        let at = match cursor.room_for(len) {
            Some(at) => at,
            None => self.make_room(rank, len)?,
        };
        // SAFETY: there is room, and this is the only writer.
        unsafe { cursor.append(at, parts) };
        match outbox.flags.load(Relaxed) {
            0 if is_client() => Ok(()),
            RECORDED if is_client() && outbox.additions.try_count(caller, len) => Ok(()),
            _ => self.finish_push(caller.call, caller.place, rank, at..at + len),
        }
    }

    /// Sends a member's buffer if this thread may, or else enlarges it. Returns its new length.
    #[cold]
    #[track_caller]
    fn make_room(&self, rank: Rank, wanted: usize) -> Result<usize> {
        let outbox = &*self.outbox;
        if is_client() {
            // SAFETY: `push` has the writer to itself.
            unsafe { outbox.ship(rank, true) }?;
        }
        let buffer = &mut lock(&outbox.state).members[rank as usize].buffer;
        Ok(outbox.cursors[rank as usize].make_room(buffer, wanted, outbox.full))
    }

    /// For a message that was added at `at` in a handler, from another line than the last that
    /// was recorded, or to an outbox that is closed.
    #[cold]
    #[track_caller]
    fn finish_push(
        &self,
        call: &'static str,
        place: Place,
        rank: Rank,
        at: Range<usize>,
    ) -> Result<()> {
        if profile::is_recording() {
            self.outbox.additions.count(Caller { call, place }, at.len());
        }
        if self.outbox.flags.load(Relaxed) & CLOSED == 0 {
            if !is_client() {
                self.outbox.flush_soon();
            }
            return Ok(());
        }
        let buffer = &mut lock(&self.outbox.state).members[rank as usize].buffer;
        if !self.outbox.cursors[rank as usize].withdraw(buffer, at.start) {
            return Ok(());
        }
        self.route.life.check_open("send")?;
        if let Some(array) = &self.array {
            array.check_open("send")?;
        }
        Err(Error::Ended { call: placed("send") })
    }

    #[track_caller]
    pub fn flush(&self) -> Result<()> {
        self.outbox.flush()
    }

    /// Flushes, and waits until every message from this writer has been handled.
    #[track_caller]
    pub fn wait(&self) -> Result<()> {
        self.outbox.flush()?;
        self.outbox.wait()
    }

    /// The same for its messages to one member.
    #[track_caller]
    pub fn wait_for(&self, rank: Rank) -> Result<()> {
        let outbox = &self.outbox;
        // SAFETY: it claims nothing.
        unsafe { outbox.ship(rank, false) }?;
        let handled = lock(&outbox.state).members[rank as usize].handled.clone();
        self.route.team.runtime.wait(&handled).here()
    }

    /// Collective: returns when every message from any writer on the route has been handled.
    #[track_caller]
    pub fn quiesce(&self) -> Result<()> {
        let Route { team, life, .. } = &*self.route;
        let _turn = team.turn("quiesce")?;
        team.shared.outboxes.wait(life.id())?;
        team.barrier()
    }
}

impl Clone for Writer {
    fn clone(&self) -> Self {
        Self::new(&self.route, self.outbox.order, self.array.clone())
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        let may_send = is_client() && !std::thread::panicking();
        if self.outbox.is_empty() || (may_send && self.outbox.flush().is_ok()) || has_left() {
            return self.outbox.linger();
        }
        let outbox = Arc::clone(&self.outbox);
        let holds = (Arc::clone(&self.route), self.array.take());
        self.route.team.shared.executor.defer(async move {
            outbox.flush()?;
            outbox.linger();
            drop(holds);
            Ok(())
        });
    }
}

impl std::fmt::Debug for Writer {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.route().fmt(out)
    }
}

/// The identity of a shared thing, and a serial number.
type Key = (u64, u64);

#[derive(Default)]
struct Table {
    outboxes: BTreeMap<Key, Weak<Outbox>>,
    serial: u64,
}

/// The outboxes of a rank that have a writer, or messages that have not been handled. Its calls take
/// the identity of a closure or an array, to concern those alone whose messages go to that.
pub struct Outboxes {
    runtime: &'static Runtime,
    table: Mutex<Table>,
}

impl Outboxes {
    pub fn new(runtime: &'static Runtime) -> Self {
        Self { runtime, table: Mutex::default() }
    }

    fn of(&self, id: Option<u64>) -> Vec<Arc<Outbox>> {
        let keys = (id.unwrap_or(0), 0)..=(id.unwrap_or(u64::MAX), u64::MAX);
        lock(&self.table).outboxes.range(keys).filter_map(|(_, it)| it.upgrade()).collect()
    }

    /// Returns when all that they held is with the transport.
    pub fn flush(&self, id: Option<u64>) -> Result<()> {
        self.of(id).iter().try_for_each(|outbox| outbox.flush())?;
        await_senders(self.runtime)
    }

    /// Returns when all that they held has been handled.
    #[track_caller]
    pub fn wait(&self, id: u64) -> Result<()> {
        let all = self.of(Some(id));
        all.iter().try_for_each(|outbox| outbox.flush()).here()?;
        all.iter().try_for_each(|outbox| outbox.wait()).here()
    }

    /// A flush for those of a thing that is freed, or for all as the job closes. They then refuse
    /// further messages.
    pub fn close(&self, id: Option<u64>) -> Result<()> {
        let all = self.of(id);
        all.iter().for_each(|outbox| _ = outbox.flags.fetch_or(CLOSED, SeqCst));
        fence_all_threads()?;
        for outbox in all {
            outbox.flush()?;
            lock(&outbox.state).is_sealed = true;
        }
        await_senders(self.runtime)
    }
}
