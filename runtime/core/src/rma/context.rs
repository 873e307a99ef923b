//! Groups of operations that complete together, and that a fence can order.
//!
//! A fence sends nothing, and waits for no other host. A context keeps to one channel, whose stream to
//! each peer is in order. So a write that follows a fence goes on that stream, for as long as anything
//! before the fence is incomplete. It waits only where the stream cannot give the order: behind RDMA
//! that messages may overtake, or if it must itself go by the adapter.
//!
//! A program that signals with flags may never wait for its writes. They then go unacknowledged, until
//! a wait asks each of their peers once.

use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, fence};

use gasline_conduit::Atomic;
use rustc_hash::FxHashSet;
use smallvec::SmallVec;

use super::shape::Shape;
use super::{AtomicDomain, Rma, Signal, Transfer};
use crate::event::{Awaited, Completion, Event, Local, Mode, WhenFull};
use crate::hot_lock::{Guard, HotLock};
use crate::layout::{Block, Direction, Piece, Run, Strided};
use crate::memory::{Location, apply_atomic};
use crate::policy::tuning::UNAWAITED;
use crate::thread::Thread;
use crate::transport::Place;
use crate::transport::net::{AtomicRequest, MAX_COPIED, Means, RemoteCompletion, Target, Tracking};
use crate::{Rank, Result};

/// What a write needs in order to follow earlier ones to its peer, from the least to the most.
#[derive(Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Need {
    #[default]
    Nothing,
    /// To go on the stream.
    Stream,
    /// To go on the stream once the conduit has taken them.
    Posting,
    /// To wait until they are complete.
    Completion,
}

#[derive(Default)]
struct State {
    channel: Option<usize>,
    /// The operations since a thread last began to wait for them.
    latest: Event,
    /// Those before. They are kept apart so that its wait ends though other threads go on sending.
    earlier: SmallVec<[Event; 2]>,
    /// The writes since then, and the peers of those that hold no event.
    unawaited: u64,
    unacknowledged: FxHashSet<Rank>,
    /// For the writes before the last fence, and for all.
    fenced: Need,
    unfenced: Need,
    /// Whether a write to a neighbour is under way, which a plain store could overtake.
    has_near_write: bool,
}

/// The operations of one context, on host memory. Any thread may use it, and it shares no lock with
/// another, except that of a channel which both have chosen.
///
/// Each `unsafe` method has the contract of the [`Runtime`](crate::raw::Runtime) call of its name.
/// Buffers that are not freed on return are in use until a [`complete`](Self::complete).
pub struct RmaContext {
    rma: &'static Rma,
    /// Whether the state may have anything in it. It is written under the lock.
    is_busy: AtomicBool,
    state: HotLock<State>,
}

/// When a call on a context returns.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Return {
    /// When its local buffer is free: a source has been read, or a result has come.
    WhenFree,
    /// As soon as it can.
    AtOnce,
}

/// What decides the ways that a write may take.
#[derive(Clone, Copy)]
enum Write {
    Put(usize),
    Signalled(usize),
    Strided(usize),
    Atomic { fetches: bool },
}

impl RmaContext {
    pub(crate) fn new(rma: &'static Rma) -> Self {
        Self { rma, is_busy: AtomicBool::new(false), state: HotLock::default() }
    }

    /// The state, which starts afresh if nothing is incomplete.
    #[inline]
    fn lock(&self) -> Guard<'_, State> {
        let mut state = self.state.lock();
        if state.unacknowledged.is_empty()
            && state.latest.is_done()
            && state.earlier.iter().all(Event::is_done)
        {
            state.earlier.clear();
            state.channel = None;
            state.fenced = Need::Nothing;
            state.unfenced = Need::Nothing;
            state.has_near_write = false;
            self.is_busy.store(false, Release);
        }
        state
    }

    #[inline]
    fn lock_for_use(&self) -> Guard<'_, State> {
        let state = self.lock();
        self.is_busy.store(true, Release);
        state
    }

    /// Returns when every operation that has been started is complete.
    #[inline]
    pub fn complete(&self) {
        if self.is_busy.load(Acquire) {
            self.wait_for_all(self.lock());
        }
    }

    fn wait_for_all(&self, mut state: Guard<'_, State>) {
        let State { channel, latest, unawaited, unacknowledged, .. } = &mut *state;
        *unawaited = 0;
        for rank in unacknowledged.drain() {
            self.rma.transport.net.follow_transfers(rank, channel.expect("they have one"), latest);
        }
        if !state.latest.is_done() {
            let latest = std::mem::take(&mut state.latest);
            state.earlier.retain(|event| !event.is_done());
            state.earlier.push(latest);
        }
        let awaited = state.earlier.clone();
        let channel = state.channel;
        drop(state);
        if !awaited.is_empty() {
            channel.inspect(|channel| self.rma.transport.net.adopt(Thread::current(), *channel));
            self.rma.waiter.wait_for(&mut || awaited.iter().all(Event::is_done));
        }
    }

    /// Has the puts and atomics that follow reach each peer after those that have been started.
    #[inline]
    pub fn fence(&self) {
        if self.is_busy.load(Acquire) {
            let mut state = self.lock();
            state.fenced = state.unfenced;
            if state.has_near_write {
                self.wait_for_all(state);
            }
        }
        fence(Release);
    }

    /// Chooses the way for a write, and has `start` begin it with the context's event. One that is
    /// given none must copy its source.
    #[inline(always)]
    fn write(
        &self,
        mut target: Target,
        write: Write,
        start: impl FnOnce(&Target, Option<&mut Event>) -> Result<()>,
    ) -> Result<()> {
        let net = &self.rma.transport.net;
        let is_native = matches!(write, Write::Atomic { .. }) && target.means == Means::Rdma;
        let (is_large, needs_event) = match write {
            Write::Put(len) | Write::Signalled(len) => (len > MAX_COPIED, len > MAX_COPIED),
            Write::Strided(len) => (len > MAX_COPIED, true),
            Write::Atomic { fetches } => (false, fetches),
        };
        let suits_stream = target.means == Means::Messages || !(is_native || is_large);
        let mut state = self.lock_for_use();
        if self.rma.transport.topology.neighbour(target.rank).is_some() {
            state.has_near_write = true;
        } else {
            if state.fenced == Need::Completion || (state.fenced > Need::Nothing && !suits_stream) {
                self.wait_for_all(state);
                state = self.lock_for_use();
            }
            if !is_native {
                target.channel = *state.channel.get_or_insert(target.channel);
            }
            target.is_fenced = state.fenced > Need::Nothing;
            // The target of a signal is looking for it, and so answers at once.
            let gains_nothing = net.is_rdma_emulated || matches!(write, Write::Signalled(_));
            if suits_stream && (target.is_fenced || gains_nothing) {
                target.means = Means::Messages;
            }
            if state.fenced == Need::Posting {
                self.rma.waiter.wait_for_room(&mut || net.has_posted(&target));
            }
            state.unfenced = state.unfenced.max(match target.means {
                Means::Messages => Need::Stream,
                _ if suits_stream && net.orders_messages_after_puts => Need::Posting,
                _ => Need::Completion,
            });
            state.unawaited += 1;
            if state.unawaited > UNAWAITED.get() && !needs_event && target.means == Means::Messages
            {
                state.unacknowledged.insert(target.rank);
                return start(&target, None);
            }
        }
        start(&target, Some(&mut state.latest))
    }

    /// Starts a contiguous put, which `then` follows, and waits for its source with the lock free.
    #[inline(always)]
    unsafe fn put_far(
        &self,
        target: Target,
        run: Run,
        then: Option<RemoteCompletion>,
        returns: Return,
    ) -> Result<()> {
        let Rma { transport, waiter, .. } = *self.rma;
        let len = run.len();
        let write = if then.is_some() { Write::Signalled(len) } else { Write::Put(len) };
        let mut source_read = Awaited::new(waiter);
        self.write(target, write, |target, done| {
            let waits = returns == Return::WhenFree;
            let copy = done.is_none() || (waits && transport.net.prefers_copy(target, len));
            let tracking = Tracking { done, local: waits.then_some(&mut source_read.0), copy };
            // SAFETY: the caller's promise.
            unsafe { transport.net.put(target, Some(run), then, tracking, WhenFull::Wait(waiter)) }
                .map(drop)
        })
    }

    /// # Safety
    /// See the type.
    pub unsafe fn put(
        &self,
        to: Location,
        range: Piece,
        source: *const u8,
        returns: Return,
    ) -> Result<()> {
        let source = source.cast_mut();
        let len = range.len;
        // SAFETY: the remote range is checked, and the caller vouches for the local one.
        unsafe {
            match self.rma.transport.place("put", to, range, None)? {
                Place::Mapped(remote) => Direction::Put.copy(source, remote, len),
                Place::Far(target) => {
                    return self.put_far(target, Run::contiguous(source, 0, len), None, returns);
                }
            }
        }
        self.rma.transport.wake_for_write(to.rank);
        Ok(())
    }

    /// The flag is in the segment of `flag_at`, which is an endpoint of the same rank.
    ///
    /// # Safety
    /// See the type.
    pub unsafe fn put_signal(
        &self,
        to: Location,
        range: Piece,
        source: *const u8,
        flag_at: Location,
        signal: Signal,
        returns: Return,
    ) -> Result<()> {
        const CALL: &str = "put with signal";
        let (flag, atomic) = signal.checked(CALL)?;
        let transport = self.rma.transport;
        let places =
            (transport.place(CALL, to, range, None)?, transport.place(CALL, flag_at, flag, None)?);
        // SAFETY: both remote ranges are checked, and the caller vouches for the rest.
        unsafe {
            if let (Place::Far(target), Place::Far(Target { region, offset, .. })) = places {
                let run = Run::contiguous(source.cast_mut(), 0, range.len);
                let then = RemoteCompletion::Signal { region, offset, atomic };
                return self.put_far(target, run, Some(then), returns);
            }
            self.put(to, range, source, returns)?;
            self.fence();
            let domain = AtomicDomain::by_processor(atomic.ty);
            self.atomic(domain, flag_at, flag.address, atomic, std::ptr::null_mut(), returns)
        }
    }

    /// # Safety
    /// See the type.
    pub unsafe fn get(
        &self,
        destination: *mut u8,
        from: Location,
        range: Piece,
        returns: Return,
    ) -> Result<()> {
        let transfer = Transfer::get("get", from);
        // SAFETY: the caller's promise.
        let start = |done: &mut Event| unsafe {
            self.rma.between_hosts(transfer, destination, range, Completion::new(done))
        };
        if returns == Return::WhenFree {
            return start(&mut Awaited::new(self.rma.waiter).0);
        }
        start(&mut self.lock_for_use().latest)
    }

    /// A strided get that returns when its data is here.
    ///
    /// # Safety
    /// See the type.
    pub unsafe fn get_strided(&self, from: Location, strided: &Strided<'_>) -> Result<()> {
        let transfer = Transfer::get("strided get", from);
        let mut arrived = Awaited::new(self.rma.waiter);
        // SAFETY: the caller's promise.
        unsafe { self.rma.strided(transfer, strided, None, Completion::new(&mut arrived.0)) }
    }

    /// A strided put that returns when its source is free.
    ///
    /// # Safety
    /// See the type.
    pub unsafe fn put_strided(&self, to: Location, strided: &Strided<'_>) -> Result<()> {
        let transfer = Transfer::put("strided put", to);
        let mut block = Block::new();
        block.set(transfer.call, strided)?;
        // SAFETY: the extent is checked, and the caller vouches for the local side.
        unsafe {
            match self.rma.transport.place(transfer.call, to, block.extent(), None)? {
                Place::Mapped(start) => Shape::copy(&mut block, Direction::Put, start),
                Place::Far(target) => {
                    let mut source_read = Awaited::new(self.rma.waiter);
                    return self.write(target, Write::Strided(block.len()), |target, done| {
                        let done = done.expect("such a write has an event");
                        let local = Local::Event(&mut source_read.0);
                        let completion = Completion { done, local, mode: Mode::Wait };
                        self.rma.move_far(transfer, target, &block, None, completion).map(drop)
                    });
                }
            }
        }
        self.rma.transport.wake_for_write(to.rank);
        Ok(())
    }

    /// # Safety
    /// See the type.
    pub unsafe fn atomic(
        &self,
        domain: AtomicDomain,
        at: Location,
        address: usize,
        atomic: Atomic,
        fetched: *mut u8,
        returns: Return,
    ) -> Result<()> {
        let waiter = self.rma.waiter;
        match self.rma.place_atomic(domain, at, address, atomic)? {
            Place::Mapped(word) => {
                // SAFETY: the word is checked, and the caller vouches for `fetched`.
                unsafe { super::atomic::deliver(apply_atomic(word, atomic), atomic.ty, fetched) };
                self.rma.transport.wake_for_write(at.rank);
                Ok(())
            }
            Place::Far(target) => {
                let mut answered = Awaited::new(waiter);
                let waits = returns == Return::WhenFree && !fetched.is_null();
                self.write(
                    target,
                    Write::Atomic { fetches: !fetched.is_null() },
                    |target, latest| {
                        let done = if waits { Some(&mut answered.0) } else { latest };
                        let net = &self.rma.transport.net;
                        let request = AtomicRequest { atomic, fetched };
                        // SAFETY: as above.
                        unsafe { net.atomic(target, request, done, WhenFull::Wait(waiter)) }
                    },
                )
            }
        }
    }
}
