//! Channels: their locks, which threads use which, and polling them.
//!
//! A thread sends on its home channel, which is the least used one when it first needs one. Channel
//! *n* of one rank talks to channel *n* of another, so traffic can arrive on a channel where no thread
//! is at home. A thread therefore also looks at the channels on which nobody is spinning, and adopts
//! those that are busy. It reads the state of other threads' channels only once a tick.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64};

use gasline_conduit::{Conduit, Sleep};
use gasline_pshm::CachePadded;
use gasline_pshm::{Class, Record};

use super::fence::Outstanding;
use super::limits::Limits;
use super::link::{Link, refused};
use super::{Context, Net};
use crate::event::{DeferWakers, Event};
use crate::hot_lock::{Guard, HotLock};
use crate::platform::Nanos;
use crate::policy::tuning::ABSENCE;
use crate::thread::{Thread, at_thread_end};
use crate::{Rank, diagnostics};

/// A set of channels, which iterates over their numbers.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Channels(pub u64);

impl Iterator for Channels {
    type Item = usize;

    #[inline(always)]
    fn next(&mut self) -> Option<usize> {
        let first = (self.0 != 0).then(|| self.0.trailing_zeros() as usize)?;
        self.0 &= self.0 - 1;
        Some(first)
    }
}

impl FromIterator<usize> for Channels {
    #[inline(always)]
    fn from_iter<I: IntoIterator<Item = usize>>(channels: I) -> Self {
        Self(channels.into_iter().fold(0, |set, channel| set | 1 << channel))
    }
}

/// What a channel has for its callers to do: a bit for each class of arrival, and one more.
#[derive(Clone, Copy)]
pub(crate) struct Work(u8);

impl Work {
    const UNSENT: u8 = 1 << 3;

    #[inline(always)]
    pub fn is_any(self) -> bool {
        self.0 != 0
    }

    pub fn has_arrivals(self, class: Class) -> bool {
        self.0 & 1 << class as u8 != 0
    }

    pub fn has_unsent(self) -> bool {
        self.0 & Self::UNSENT != 0
    }
}

pub(super) struct Channel {
    link: HotLock<Link>,
    /// These two are written under the lock, and read without it.
    work: AtomicU8,
    is_quiet: AtomicBool,
    /// The last tick of a thread that is at home here.
    last_tick: CachePadded<AtomicU64>,
    /// The threads that are at home here.
    threads: AtomicU32,
    pub outstanding: Arc<CachePadded<Outstanding>>,
}

/// The lock of a channel. Releasing it publishes the channel's state, and then runs any wakers.
pub(super) struct Locked<'a> {
    link: Guard<'a, Link>,
    channel: &'a Channel,
    _wakers: DeferWakers,
}

impl Deref for Locked<'_> {
    type Target = Link;

    #[inline]
    fn deref(&self) -> &Link {
        &self.link
    }
}

impl DerefMut for Locked<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Link {
        &mut self.link
    }
}

impl Drop for Locked<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        let classes = self.streams.arrivals.iter().enumerate();
        let arrivals = classes.fold(0, |bits, (class, it)| bits | u8::from(it.has_work()) << class);
        let work = arrivals | if self.has_unsent() { Work::UNSENT } else { 0 };
        self.channel.work.store(work, Release);
        self.channel.is_quiet.store(self.is_quiet(), Relaxed);
    }
}

impl Channel {
    pub fn new(conduit: Box<dyn Conduit>, index: usize, limits: Limits, context: Context) -> Self {
        let link = Link::new(conduit, index, limits, context);
        Self {
            outstanding: Arc::clone(&link.streams.outstanding),
            link: link.into(),
            work: Default::default(),
            is_quiet: Default::default(),
            last_tick: Default::default(),
            threads: Default::default(),
        }
    }

    #[inline]
    pub fn lock(&self) -> Locked<'_> {
        Locked { link: self.link.lock(), channel: self, _wakers: DeferWakers::new() }
    }

    #[inline]
    pub fn try_lock(&self) -> Option<Locked<'_>> {
        Some(Locked { link: self.link.try_lock()?, channel: self, _wakers: DeferWakers::new() })
    }

    /// For a report, which does not wait long for the lock.
    pub fn inspect<T>(&self, look: impl FnOnce(&Link) -> T) -> Option<T> {
        self.link.lock_briefly().map(|link| look(&link))
    }

    /// A thread that runs handlers as it spins may take several absences from one tick to the next.
    fn has_spinner(&self, now: Nanos) -> bool {
        self.last_tick.load(Relaxed) + 4 * ABSENCE.get() > now
    }
}

impl Net {
    #[inline]
    pub fn all(&self) -> Channels {
        Channels(u64::MAX >> (u64::BITS as usize - self.channels.len()))
    }

    #[inline(always)]
    pub fn channel_or_home(&'static self, channel: Option<usize>) -> usize {
        channel.unwrap_or_else(|| self.home(Thread::current()))
    }

    #[inline(always)]
    fn home(&'static self, thread: &Thread) -> usize {
        thread.home_channel.get().map_or_else(|| self.choose_home(thread), usize::from)
    }

    #[cold]
    fn choose_home(&'static self, thread: &Thread) -> usize {
        if thread.is_progress_thread.get() {
            return 0;
        }
        let home = loop {
            let order = (self.first_home..self.channels.len()).chain(0..self.first_home);
            let counts = order.map(|home| (self.channels[home].threads.load(Relaxed), home));
            let (count, home) = counts.min_by_key(|(count, _)| *count).expect("there is a channel");
            let threads = &self.channels[home].threads;
            if threads.compare_exchange(count, count + 1, Relaxed, Relaxed).is_ok() {
                break home;
            }
        };
        at_thread_end(move || {
            Thread::current().home_channel.set(None);
            self.channels[home].threads.fetch_sub(1, Relaxed);
        });
        thread.home_channel.set(Some(home as u8));
        home
    }

    /// The channels that `thread` serves on every poll.
    #[inline(always)]
    pub fn served_by(&'static self, thread: &Thread) -> Channels {
        if self.channels.len() == 1 || thread.is_progress_thread.get() {
            return self.all();
        }
        Channels(1 << self.home(thread) | thread.adopted_channels.get())
    }

    /// Has `thread` serve a channel until its next tick, and for as long as nobody else does.
    #[inline(always)]
    pub fn adopt(&self, thread: &Thread, channel: usize) {
        thread.adopted_channels.set(thread.adopted_channels.get() | 1 << channel);
    }

    /// For the progress thread, which may run no handlers: points clients to the waiting messages.
    pub fn publish_orphans(&self) {
        if self.channels.len() > 1 && self.with_messages().0 != 0 {
            self.orphans.fetch_or(self.with_messages().0, Release);
        }
    }

    /// Whether a channel that `thread` serves has work. One that runs handlers adopts the orphans.
    #[inline(always)]
    pub fn has_work_for(&'static self, thread: &Thread, runs_handlers: bool) -> bool {
        if let [only] = &self.channels[..] {
            return only.work.load(Acquire) != 0;
        }
        if runs_handlers && self.orphans.load(Relaxed) != 0 {
            Channels(self.orphans.swap(0, Acquire)).for_each(|channel| self.adopt(thread, channel));
        }
        self.served_by(thread).any(|channel| self.work(channel).is_any())
    }

    /// Notes that a client is spinning, and works out which other channels need it.
    pub fn tick(&'static self, thread: &Thread, now: Nanos) {
        let home = self.home(thread);
        self.channels[home].last_tick.store(now, Relaxed);
        let is_unattended =
            |other: &usize| *other != home && !self.channels[*other].has_spinner(now);
        let unattended: Channels = self.all().filter(is_unattended).collect();
        let is_busy = |other: &usize| !self.is_quiet(*other) || self.work(*other).is_any();
        thread.unattended_channels.set(unattended.0);
        thread.adopted_channels.set(unattended.filter(is_busy).collect::<Channels>().0);
    }

    #[inline(always)]
    pub fn work(&self, channel: usize) -> Work {
        Work(self.channels[channel].work.load(Acquire))
    }

    /// Whether many polls in a row have found nothing.
    #[inline(always)]
    pub fn is_quiet(&self, channel: usize) -> bool {
        self.channels[channel].is_quiet.load(Relaxed)
    }

    /// The channels that have requests or replies to be taken.
    pub fn with_messages(&self) -> Channels {
        let has = |work: Work| work.has_arrivals(Class::Request) || work.has_arrivals(Class::Reply);
        self.all().filter(|channel| has(self.work(*channel))).collect()
    }

    pub fn with_unsent(&self) -> Channels {
        self.all().filter(|channel| self.work(*channel).has_unsent()).collect()
    }

    /// Returns whether an operation advanced. If another thread is in the channel, none does.
    pub fn poll(&self, thread: &Thread, channel: usize) -> bool {
        let Some(mut link) = self.channels[channel].try_lock().filter(|_| self.is_open) else {
            return false;
        };
        let result = link.poll(thread);
        let log = std::mem::take(&mut link.log);
        let has_chores = link.has_chores();
        drop(link);
        for line in &log {
            diagnostics::record(|| tracing::debug!(conduit = self.name, channel, "{line}"));
        }
        let (worked, saw_traffic) = self.or_fail(result);
        let has_chores = has_chores || self.context.unmaps.has_changes();
        let worked = (has_chores && self.do_chores(channel)) | worked;
        if saw_traffic && !thread.is_progress_thread.get() {
            self.context.doorbell.wake_if_asleep();
        }
        worked
    }

    /// Sends what is being packed or was refused. Returns whether anything left.
    pub fn flush(&self, thread: &Thread, channel: usize) -> bool {
        let Some(mut link) = self.channels[channel].try_lock() else { return false };
        let result = link.retry_and_flush();
        let has_chores = link.has_chores();
        drop(link);
        let moved = self.or_fail(result) | (has_chores && self.do_chores(channel));
        if moved && !thread.is_progress_thread.get() {
            self.context.doorbell.wake_if_asleep();
        }
        moved
    }

    pub fn prepare_sleep(&self, channel: usize) -> Sleep {
        if self.context.unmaps.has_changes() {
            return Sleep::Busy;
        }
        let result = self.channels[channel].lock().prepare_sleep();
        self.or_fail(result)
    }

    /// Serves a message of a neighbour's stream.
    pub fn receive_frame(&self, source: Rank, frame: &[u8]) {
        let result = self.channels[0].lock().streams.receive(source, frame);
        self.or_fail(result.map_err(|refusal| refused(source, refusal)));
        self.adopt(Thread::current(), 0);
    }

    /// Gives `take` queued records of a class, one at a time, while other threads may take others.
    pub fn take_arrivals(&self, channel: usize, class: Class, take: impl FnMut(Record)) -> bool {
        let channel = &self.channels[channel];
        let Some(batch) = channel.lock().streams.start_batch(class) else { return false };
        let took = batch.take_each(take);
        let number = batch.number;
        drop(batch);
        channel.lock().streams.end_batch(class, number);
        took
    }

    /// Keeps back the credit of a request that has been taken but cannot be handled yet.
    pub fn withhold_credit(&self, channel: usize, request: &[u8]) {
        self.channels[channel].lock().streams.adjust_credit(request, -1);
    }

    pub fn repay_credit(&self, channel: usize, request: &[u8]) {
        self.channels[channel].lock().streams.adjust_credit(request, 1);
        self.adopt(Thread::current(), channel);
    }

    /// Whether all that has come of a class has been handled. This takes the locks, since an arrival
    /// is acknowledged before [`work`](Self::work) shows it.
    pub fn is_drained(&self, class: Class) -> bool {
        self.channels.iter().all(|it| it.lock().streams.arrivals[class as usize].is_drained())
    }

    /// If a channel has given its conduit everything, returns true and holds `done` until every peer
    /// has received, though perhaps not handled, all that clients have sent on it.
    pub fn try_fence(&self, channel: usize, done: &mut Event) -> bool {
        self.adopt(Thread::current(), channel);
        let mut link = self.channels[channel].lock();
        // The queues of a peer leave in any order, and an RDMA completion may release a message.
        if link.has_unsent() || !link.streams.tickets.is_empty() {
            return false;
        }
        link.streams.fence(done);
        true
    }
}
