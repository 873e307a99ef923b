//! One collective on one rank: running its steps, and matching messages to them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::task::{Wake, Waker};

use gasline_pshm::{copy, copy_past_cache};
use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

use super::call::Call;
use super::messages::{Header, Key, Messenger, Outgoing, PROBE, Unread};
use super::mismatch::{History, Mismatch, Outcome};
use super::plan::{PIECE, Plan, Step, With};
use super::reduction::Reduction;
use super::team::Members;
use super::tree;
use super::window::places_for;
use super::wording::{self, Title};
use crate::Rank;
use crate::control::{Control, ReadyToSend, Staged};
use crate::diagnostics::Timing;
use crate::event::{Event, Pending};
use crate::hot_lock::HotLock;
use crate::transport::{Doorbell, Place};

/// A buffer that a large collective has grown past this is given back.
const KEPT_BYTES: usize = 2 << 20;

/// A collective that moves this much on one rank would only flush the cache by going through it.
const PAST_CACHE_FROM: usize = 16 << 20;

/// What a message brings.
#[derive(Clone, Copy)]
pub enum Contents<'a> {
    /// Aligned to 16 bytes.
    Data(&'a [u8]),
    Ready(&'a ReadyToSend),
}

/// The same, for a message that came before its step.
enum Early {
    /// Words that hold its bytes, and their length.
    Data(SmallVec<[u128; 2]>, usize),
    Ready(Box<ReadyToSend>),
}

/// The collectives that were waiting for a rendezvous, and can go on.
pub struct Runnable {
    is_any: AtomicBool,
    keys: HotLock<VecDeque<Key>>,
    doorbell: &'static Doorbell,
}

impl Runnable {
    pub fn new(doorbell: &'static Doorbell) -> Self {
        Self { is_any: AtomicBool::new(false), keys: HotLock::default(), doorbell }
    }

    #[inline]
    pub fn is_any(&self) -> bool {
        self.is_any.load(Acquire)
    }

    pub fn pop(&self) -> Option<Key> {
        let mut keys = self.is_any().then(|| self.keys.lock())?;
        self.is_any.store(keys.len() > 1, Release);
        keys.pop_front()
    }

    /// Returns whether `event` is done. If it is not, `key` becomes runnable when it is.
    fn is_done_or_resume(
        &'static self,
        event: &Event,
        key: Key,
        waker: &mut Option<Waker>,
    ) -> bool {
        event.is_done()
            || event
                .is_done_or_wake(waker.get_or_insert_with(|| Arc::new(Resume(self, key)).into()))
    }
}

struct Resume(&'static Runnable, Key);

impl Wake for Resume {
    fn wake(self: Arc<Self>) {
        let mut keys = self.0.keys.lock();
        keys.push_back(self.1);
        self.0.is_any.store(true, Release);
        drop(keys);
        self.0.doorbell.wake_if_asleep();
    }
}

#[derive(Default, PartialEq)]
pub enum Phase {
    /// Messages have come for it, but this rank has not called it.
    #[default]
    Early,
    /// It waits for earlier collectives of its team to finish.
    Queued,
    Active,
}

#[derive(Default)]
pub struct Operation {
    pub phase: Phase,
    /// What this rank's messages carry, once it has made the call.
    header: Header,
    /// The number of the program's call.
    number: u32,
    /// Here their peers are ranks in the job.
    pub steps: Vec<Step>,
    next: usize,
    reduction: Option<Reduction>,
    /// By sender and tag.
    early: FxHashMap<(Rank, u32), (Call, Early)>,
    /// What the plan needs, and from when it is active the buffer.
    scratch_len: usize,
    scratch: Vec<u128>,
    /// The bytes that its steps move.
    volume: usize,
    /// For one that follows requests: it starts once the event is done, and ends once this rank has
    /// handled those of the members.
    pub order: Option<(Event, Members)>,
    /// The gets under way, oldest first.
    fetches: VecDeque<(Event, Rank, ReadyToSend)>,
    /// Whether the current step waits for the last of those.
    is_fetching: bool,
    /// Where that puts bytes which are then to be combined.
    landing: Vec<u128>,
    /// Each with the index of its step.
    unread: VecDeque<(usize, Unread)>,
    waker: Option<Waker>,
    pub done: Option<Pending>,
    /// Whether every member hears from every other directly.
    pub is_flat: bool,
    /// Its place on the timeline.
    pub span: Option<Box<Timing>>,
}

// SAFETY: the caller gave up the buffers to any thread until the collective is done.
unsafe impl Send for Operation {}

impl Operation {
    #[inline]
    pub fn plan(&mut self, place: &tree::Place, build: impl FnOnce(&mut Plan<'_>)) {
        let mut plan = Plan::new(place, &mut self.steps);
        build(&mut plan);
        self.scratch_len = plan.scratch_len;
        self.volume = plan.volume;
    }

    /// Whether its copies bypass the cache. A reduction or a relay soon reads what it has written.
    #[inline]
    fn is_streamed(&self) -> bool {
        self.volume >= PAST_CACHE_FROM && self.reduction.is_none() && self.scratch_len == 0
    }

    /// What it takes of its team's window.
    #[inline]
    pub fn places(&self) -> usize {
        let landing =
            if self.reduction.is_some() { self.header.call.bytes().min(PIECE) } else { 0 };
        places_for(self.scratch_len + landing)
    }

    #[inline]
    pub fn activate(&mut self) {
        self.phase = Phase::Active;
        if self.scratch_len > 0 {
            let words = self.scratch.len().max(self.scratch_len.div_ceil(16));
            self.scratch.reserve_exact(words - self.scratch.len());
            self.scratch.resize(words, 0);
            let scratch = self.scratch.as_mut_ptr().cast();
            self.steps.iter_mut().for_each(|step| step.place_scratch(scratch, self.scratch_len));
        }
    }

    /// Notes this rank's call, and checks it against the messages that have come.
    #[inline]
    pub fn call(
        &mut self,
        header: Header,
        number: u32,
        reduction: Option<Reduction>,
    ) -> Outcome<()> {
        self.header = header;
        self.number = number;
        self.reduction = reduction;
        self.phase = Phase::Queued;
        let other = self.early.iter().find(|(_, (theirs, _))| *theirs != header.call);
        other.map_or(Ok(()), |((peer, _), (theirs, _))| Err(self.mismatch(*peer, *theirs)))
    }

    /// Returns whether other messages have come early.
    pub fn forget_probes(&mut self) -> bool {
        self.early.retain(|(_, tag), _| *tag != PROBE);
        !self.early.is_empty()
    }

    #[cold]
    fn mismatch(&self, peer: Rank, theirs: Call) -> Box<Mismatch> {
        Mismatch::Calls { ours: self.header, title: self.title(), peer, theirs }.into()
    }

    fn title(&self) -> Title {
        Title { team: self.header.team, number: self.number }
    }

    #[inline]
    pub fn deliver(
        &mut self,
        messenger: &mut Messenger,
        source: Rank,
        header: &Header,
        contents: Contents<'_>,
    ) -> Outcome<()> {
        if self.phase != Phase::Early && header.call != self.header.call {
            return Err(self.mismatch(source, header.call));
        }
        if let Some(&Step::Receive { peer, tag, .. }) = self.steps.get(self.next)
            && (peer, tag) == (source, header.tag)
            && self.phase == Phase::Active
        {
            return self.receive(messenger, contents);
        }
        let early = match contents {
            Contents::Ready(ready) => Early::Ready(Box::new(*ready)),
            Contents::Data(data) => {
                let mut words = smallvec![0; data.len().div_ceil(16)];
                bytemuck::cast_slice_mut(&mut words)[..data.len()].copy_from_slice(data);
                Early::Data(words, data.len())
            }
        };
        self.early.insert((source, header.tag), (header.call, early));
        Ok(())
    }

    /// Takes the message that the current step waits for.
    #[inline]
    fn receive(&mut self, messenger: &mut Messenger, contents: Contents<'_>) -> Outcome<()> {
        let Step::Receive { peer, to, len, with, .. } = self.steps[self.next] else {
            unreachable!("both callers have seen the step")
        };
        let control = messenger.control;
        let sent = match contents {
            Contents::Data(data) => data.len() as u64,
            Contents::Ready(ready) => ready.len,
        };
        if sent != len as u64 {
            let title = self.title();
            return Err(
                Mismatch::Length { ours: self.header, title, peer, sent, expected: len }.into()
            );
        }
        match contents {
            Contents::Data(data) => {
                self.combine(data.as_ptr(), to, len, with);
                messenger.repay(peer, &self.header.call, len);
            }
            Contents::Ready(ready) => match control.locate(peer, ready) {
                Place::Mapped(from) => {
                    self.combine(from, to, len, with);
                    control.finish(peer, ready);
                }
                Place::Far(target) => {
                    let mut landing = to;
                    if matches!(with, With::Left(_) | With::Right(_)) {
                        self.landing.resize(self.landing.len().max(len.div_ceil(16)), 0);
                        landing = self.landing.as_mut_ptr().cast();
                    }
                    // SAFETY: the landing has `len` bytes, and is left alone until the get is done.
                    let fetched = unsafe { control.fetch(target, landing, len) };
                    self.fetches.push_back((fetched, peer, *ready));
                    if !matches!(with, With::Deferred) {
                        self.is_fetching = true;
                        return Ok(());
                    }
                }
            },
        }
        self.next += 1;
        Ok(())
    }

    #[inline]
    fn combine(&self, from: *const u8, to: *mut u8, len: usize, with: With) {
        // SAFETY: a plan keeps within its caller's buffers, and `from` has `len` bytes.
        unsafe {
            match (with, &self.reduction) {
                (With::Left(left), Some(reduction)) => reduction.combine(to, left, from, len),
                (With::Right(right), Some(reduction)) => reduction.combine(to, from, right, len),
                _ if self.is_streamed() => copy_past_cache(to, from, len),
                _ => copy(to, from, len),
            }
        }
    }

    /// Runs as many steps as it can. Returns whether the collective is finished.
    #[inline]
    pub fn advance(
        &mut self,
        messenger: &mut Messenger,
        runnable: &'static Runnable,
    ) -> Outcome<bool> {
        if self.phase != Phase::Active {
            return Ok(false);
        }
        if let Some((delivered, _)) = &self.order
            && !runnable.is_done_or_resume(delivered, self.header.key(), &mut self.waker)
        {
            return Ok(false);
        }
        let control = messenger.control;
        let mut staged: Option<Arc<Staged>> = None;
        while let Some(&step) = self.steps.get(self.next) {
            // A copy that was made for one send serves the next, but any other step may outdate it.
            staged.take_if(|_| !matches!(step, Step::Send { .. }));
            match step {
                Step::Send { peer, tag, from, len } => {
                    let header = Header { tag, ..self.header };
                    let data = Outgoing { from, len, is_streamed: self.is_streamed() };
                    // SAFETY: a plan keeps within its caller's buffers, and fences what it reuses.
                    let unread = unsafe { messenger.send(peer, header, data, &mut staged) };
                    self.unread.extend(unread.map(|unread| (self.next, unread)));
                }
                Step::Take { from, to, len, with } => self.combine(from, to, len, with),
                Step::Fence(before) if self.is_read(before, runnable) => {}
                Step::Fence(_) => return Ok(self.block(control, runnable)),
                Step::Join if self.is_fetched(control, runnable) => {}
                Step::Join => return Ok(false),
                Step::Receive { to, len, with, .. } if self.is_fetching => {
                    if !self.is_fetched(control, runnable) {
                        return Ok(false);
                    }
                    if matches!(with, With::Left(_) | With::Right(_)) {
                        self.combine(self.landing.as_ptr().cast(), to, len, with);
                    }
                    self.is_fetching = false;
                }
                Step::Receive { peer, tag, .. } => {
                    let early = (!self.early.is_empty()).then(|| self.early.remove(&(peer, tag)));
                    let Some(Some((_, early))) = early else {
                        return Ok(self.block(control, runnable));
                    };
                    let contents = match &early {
                        Early::Data(words, len) => {
                            Contents::Data(&bytemuck::cast_slice(words)[..*len])
                        }
                        Early::Ready(ready) => Contents::Ready(ready),
                    };
                    self.receive(messenger, contents)?;
                    continue;
                }
            }
            self.next += 1;
        }
        Ok(self.is_read(usize::MAX, runnable))
    }

    /// For an operation that must wait: its senders may be waiting to hear of its gets. Returns false.
    #[inline]
    fn block(&mut self, control: &Control, runnable: &'static Runnable) -> bool {
        self.is_fetched(control, runnable);
        false
    }

    #[inline]
    fn is_fetched(&mut self, control: &Control, runnable: &'static Runnable) -> bool {
        let key = self.header.key();
        let waker = &mut self.waker;
        let mut is_done = |it: &mut (Event, _, _)| runnable.is_done_or_resume(&it.0, key, waker);
        while let Some((_, peer, ready)) = self.fetches.pop_front_if(&mut is_done) {
            control.finish(peer, &ready);
        }
        self.fetches.is_empty()
    }

    /// Whether the sends before the step with this index have been read.
    #[inline]
    fn is_read(&mut self, before: usize, runnable: &'static Runnable) -> bool {
        let key = self.header.key();
        let waker = &mut self.waker;
        let mut is_read = |(step, it): &mut (usize, Unread)| {
            *step < before && runnable.is_done_or_resume(&it.offer.read, key, waker)
        };
        while self.unread.pop_front_if(&mut is_read).is_some() {}
        self.unread.front().is_none_or(|(step, _)| *step >= before)
    }

    /// Completes a finished operation, and makes it ready for another use.
    #[inline]
    pub fn retire(&mut self) {
        self.phase = Phase::Early;
        self.next = 0;
        self.waker = None;
        self.span = None;
        self.done = None;
        self.steps.clear();
        self.early.clear();
        self.trim_buffers(KEPT_BYTES);
    }

    /// Gives back the buffers that are not in use and have more than `most` bytes.
    #[inline]
    pub fn trim_buffers(&mut self, most: usize) {
        for buffer in [&mut self.scratch, &mut self.landing] {
            if buffer.capacity() > most / 16 {
                *buffer = Vec::new();
            }
        }
        if self.steps.capacity() > most / size_of::<Step>() {
            self.steps.shrink_to_fit();
        }
    }

    /// The peers of the next run of receives, but for those whose messages are here.
    pub fn missing(&self) -> impl Iterator<Item = Rank> {
        let receives = self.steps[self.next..].iter().map_while(|step| match *step {
            Step::Receive { peer, tag, .. } => Some((peer, tag)),
            _ => None,
        });
        receives.filter(|key| !self.early.contains_key(key)).map(|(peer, _)| peer)
    }

    /// Its line in a hang report. It would have `title` if it has not been called.
    pub fn waiting_for(&self, title: Title, history: &History) -> Option<String> {
        if self.phase == Phase::Early {
            let message = self.early.iter().find(|((_, tag), _)| *tag != PROBE);
            let is_wanted = self.early.values().any(|(call, _)| *call != Call::RETURN);
            return is_wanted
                .then(|| wording::not_started(message.map(|(_, (call, _))| *call), title));
        }
        let mut missing: Vec<Rank> = self.missing().collect();
        missing.extend(self.fetches.iter().map(|(_, peer, _)| *peer));
        if missing.is_empty() {
            let offers = self.unread.iter().map(|(_, unread)| &unread.offer);
            missing.extend(offers.filter(|offer| !offer.read.is_done()).map(|offer| offer.rank));
        }
        let call = wording::call(history.label(self.header.key()), self.header.call);
        Some(wording::waiting(&call, self.title(), missing))
    }
}
