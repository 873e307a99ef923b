//! Starting operations: finding room, queueing, and sending at once or leaving them to be packed.

use gasline_conduit::{Atomic, Ticket};
use gasline_pshm::{Class, Reasons};

use super::channel::Locked;
use super::limits::Need;
use super::rdma::Verb;
use super::streams::{RemoteCompletion, Streams, Tracking};
use super::stripe::Stripes;
use super::wire::Queue;
use super::{Means, Net, Target};
use crate::event::{Event, WhenFull};
use crate::layout::Run;
use crate::policy::Traffic;
use crate::thread::{Context, Thread};
use crate::transport::Urgency;
use crate::transport::record::Encoded;
use crate::{Error, Rank, Result};

pub(super) const TRANSFER: Need = Need { transfer: true, credit: None };

/// The runs that are not empty, with offsets that count from the start of the target's region.
#[inline(always)]
pub(super) fn in_region<R: IntoIterator<Item = Run>>(
    target: &Target,
    runs: R,
) -> impl Iterator<Item = Run> + use<R> {
    let start = target.offset;
    let moved = move |run: Run| {
        assert!(run.count == 1, "small elements travel as blocks");
        Run { offset: start + run.offset, ..run }
    };
    runs.into_iter().filter(|run| run.len() > 0).map(moved)
}

/// A put whose runs are being queued.
pub(super) struct Putting<'a> {
    pub tracking: Tracking<'a>,
    /// Whether the smallest runs go in messages even where there is RDMA.
    packed: bool,
    /// That of the last run to go by RDMA.
    pub ticket: Option<Ticket>,
    /// Whether a large run has left bytes in a frame, which may gain by waiting to be packed.
    is_copied: bool,
}

impl<'a> Putting<'a> {
    #[inline(always)]
    pub fn new(tracking: Tracking<'a>, packed: bool) -> Self {
        Self { is_copied: tracking.copy, tracking, packed, ticket: None }
    }

    /// Queues `run`. `cut` may take stripes out of one that goes by RDMA.
    ///
    /// # Safety
    /// As for [`Net::put`].
    #[inline(always)]
    pub unsafe fn queue(
        &mut self,
        streams: &mut Streams,
        target: &Target,
        run: Run,
        cut: impl FnOnce(Run) -> Run,
    ) {
        let Tracking { done, local, copy } = &mut self.tracking;
        // SAFETY: the caller's promise.
        unsafe {
            if streams.uses_rdma(target, &run, self.packed) && !*copy {
                let local = local.as_deref_mut();
                let done = done.as_deref_mut();
                self.ticket = Some(streams.start_rdma(Verb::Put, target, cut(run), local, done));
            } else {
                self.is_copied |= streams.put(target, run, &mut self.tracking);
            }
        }
    }
}

impl Streams {
    /// The same as [`Putting::queue`] for a get.
    ///
    /// # Safety
    /// As for [`Net::get`].
    #[inline(always)]
    pub(super) unsafe fn get_next(
        &mut self,
        target: &Target,
        run: Run,
        done: &mut Event,
        cut: impl FnOnce(Run) -> Run,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            if self.rdma_serves_gets && self.uses_rdma(target, &run, target.packed) {
                self.start_rdma(Verb::Get, target, cut(run), None, Some(done));
            } else {
                self.get(target, run, done);
            }
        }
    }
}

/// An atomic, and where the old value goes. It holds a copy, so the caller's own `Atomic` stays in
/// registers on its way to a neighbour.
pub(crate) struct AtomicRequest {
    pub atomic: Atomic,
    pub fetched: *mut u8,
}

impl Net {
    /// Takes the lock once there is room for an operation to `rank`.
    #[inline(always)]
    pub(super) fn admit(
        &self,
        rank: Rank,
        channel: usize,
        need: Need,
        when_full: WhenFull<'_>,
    ) -> Result<Locked<'_>> {
        loop {
            let link = self.channels[channel].lock();
            if matches!(when_full, WhenFull::Queue) || link.streams.has_room(rank, need) {
                return Ok(link);
            }
            drop(link);
            if !self.wait_for_room(rank, channel, need, when_full) {
                return Err(Error::WouldBlock);
            }
        }
    }

    /// Returns whether there was room.
    #[cold]
    fn wait_for_room(
        &self,
        rank: Rank,
        channel: usize,
        need: Need,
        when_full: WhenFull<'_>,
    ) -> bool {
        let thread = Thread::current();
        let mut has_room = || {
            self.adopt(thread, channel);
            self.channels[channel].lock().streams.has_room(rank, need)
        };
        if let WhenFull::Wait(waiter) = when_full {
            waiter.wait_for_room(&mut has_room);
            return true;
        }
        // What is being packed must leave, or the room would never come.
        self.poll(thread, channel);
        self.flush(thread, channel);
        has_room()
    }

    /// Sends what was queued for `rank` under this lock, unless it is `small` and part of a burst.
    #[inline(always)]
    pub(super) fn launch(
        &self,
        link: Locked<'_>,
        rank: Rank,
        channel: usize,
        small: Option<Traffic>,
    ) {
        let thread = Thread::current();
        let doorbell = self.context.doorbell;
        // Somebody must come back for what is kept: the thread, or the poll that runs this handler.
        let packable = match thread.context.get() {
            Context::Handler => small.and(Some(Traffic::Replies)),
            _ => small.filter(|_| doorbell.has_thread()).inspect(|_| thread.client.note_packable()),
        };
        self.launch_packable(link, rank, channel, packable);
    }

    /// The same, for a caller that knows that somebody will come back for what is `packable`.
    #[inline(always)]
    fn launch_packable(
        &self,
        mut link: Locked<'_>,
        rank: Rank,
        channel: usize,
        packable: Option<Traffic>,
    ) {
        let thread = Thread::current();
        let doorbell = self.context.doorbell;
        let result = link.start(rank, packable);
        let has_unsent = link.has_unsent();
        let has_chores = has_unsent && link.has_chores();
        drop(link);
        self.or_fail(result);
        if has_chores {
            self.do_chores(channel);
        }
        if thread.is_progress_thread.get() {
            return;
        }
        self.adopt(thread, channel);
        if has_unsent {
            // Standby keeps the thread from cutting a burst short. A lone send is no reason for it.
            doorbell.note_poll();
            doorbell.wake_soon(self.context.platform, channel, Reasons::TIMER);
        } else {
            doorbell.wake_soon(self.context.platform, channel, Reasons::of(Class::System));
        }
    }

    pub fn has_credit(&self, rank: Rank, channel: usize, class: Class) -> bool {
        let need = Need { transfer: false, credit: Some(class) };
        self.channels[channel].lock().streams.has_room(rank, need)
    }

    /// Sends an active message. Returns false for a reply that leaves no room for another.
    #[inline(always)]
    pub fn send_message(
        &self,
        rank: Rank,
        channel: usize,
        class: Class,
        message: &Encoded<'_>,
        when_full: WhenFull<'_>,
    ) -> Result<bool> {
        let need = Need { transfer: false, credit: Some(class) };
        let mut link = self.admit(rank, channel, need, when_full)?;
        let has_credit = link.streams.message(rank, class, message);
        self.launch(link, rank, channel, Some(Traffic::Requests));
        Ok(has_credit)
    }

    /// Sends the envelope, head and payload of a control message, whether there is room or not.
    pub fn send_control(&self, rank: Rank, parts: [&[u8]; 3], urgency: Urgency) {
        let mut link = self.channels[0].lock();
        // The queue for control is never held back.
        if urgency == Urgency::InBurst && self.context.doorbell.has_thread() {
            link.streams.control(rank, Queue::Messages, parts);
            self.launch_packable(link, rank, 0, Some(Traffic::Collectives));
        } else {
            link.streams.control(rank, Queue::Control, parts);
            self.launch(link, rank, 0, None);
        }
    }

    /// Gives `queue` the next run of a transfer and the rest, until it returns no next one. A caller
    /// that may wait does so between runs too; any other goes on once it has begun, and so leaves a long
    /// transfer to [`start_gradually`](Self::start_gradually). Returns the lock, and whether all the runs were small.
    #[inline(always)]
    pub(super) fn queue_runs<R: Iterator<Item = Run>>(
        &self,
        target: &Target,
        mut runs: R,
        need: Need,
        when_full: WhenFull<'_>,
        mut queue: impl FnMut(&mut Streams, Run, &mut R) -> Option<Run>,
    ) -> Result<(Locked<'_>, bool)> {
        let Target { rank, channel, .. } = *target;
        let mut link = self.admit(rank, channel, need, when_full)?;
        let mut is_small = true;
        let mut next = runs.next();
        while let Some(run) = next {
            is_small &= link.streams.is_small(target, run.len());
            next = queue(&mut link.streams, run, &mut runs);
            let may_wait = next.is_some() && matches!(when_full, WhenFull::Wait(_));
            if may_wait && !link.streams.has_room(rank, TRANSFER) {
                self.launch(link, rank, channel, None);
                link = self.admit(rank, channel, TRANSFER, when_full)?;
            }
        }
        Ok((link, is_small))
    }

    /// Puts `runs`, and sends `then` after them, in which case at most one run goes by RDMA. Returns
    /// false if that is a reply which leaves no room for another.
    ///
    /// # Safety
    /// The runs are in bounds, and their local sides readable until local completion.
    #[inline(always)]
    pub unsafe fn put(
        &self,
        target: &Target,
        runs: impl IntoIterator<Item = Run>,
        then: Option<RemoteCompletion>,
        tracking: Tracking<'_>,
        when_full: WhenFull<'_>,
    ) -> Result<bool> {
        let mut putting = Putting::new(tracking, target.packed || then.is_some());
        let credit = then.as_ref().and_then(RemoteCompletion::class);
        // A reply is bounded by its credit alone, so that this rank's own puts cannot refuse it.
        let need = Need { transfer: credit != Some(Class::Reply), credit };
        let traffic = if credit.is_some() { Traffic::Requests } else { Traffic::Transfers };
        let mut stripes = Stripes::new();
        // What follows the data must follow all of it, and so needs it on one channel.
        let may_stripe = then.is_none();
        // SAFETY: the caller's promise.
        let queue = |streams: &mut Streams, run: Run, rest: &mut _| unsafe {
            let cut =
                |run| if may_stripe { self.cut_stripes(target, run, &mut stripes) } else { run };
            putting.queue(streams, target, run, cut);
            Iterator::next(rest)
        };
        let (mut link, is_small) =
            self.queue_runs(target, in_region(target, runs), need, when_full, queue)?;
        let Putting { mut tracking, ticket, is_copied, .. } = putting;
        let done = tracking.done.as_deref_mut();
        let has_credit = then.is_none_or(|it| link.streams.follow(target, ticket, it, done));
        self.launch(link, target.rank, target.channel, (is_small || is_copied).then_some(traffic));
        if !stripes.is_empty() {
            // SAFETY: the caller's promise.
            unsafe { self.start_stripes(Verb::Put, stripes, tracking, when_full) };
        }
        Ok(has_credit)
    }

    /// # Safety
    /// The runs are in bounds, and their local sides writable until `done` is done.
    #[inline]
    pub unsafe fn get(
        &self,
        target: &Target,
        runs: impl IntoIterator<Item = Run>,
        done: &mut Event,
        when_full: WhenFull<'_>,
    ) -> Result<()> {
        let mut stripes = Stripes::new();
        // SAFETY: the caller's promise.
        let queue = |streams: &mut Streams, run: Run, rest: &mut _| unsafe {
            streams.get_next(target, run, done, |run| self.cut_stripes(target, run, &mut stripes));
            Iterator::next(rest)
        };
        let (link, is_small) =
            self.queue_runs(target, in_region(target, runs), TRANSFER, when_full, queue)?;
        // The runtime's own gets are never part of a burst.
        let may_pack = is_small && !matches!(when_full, WhenFull::Queue);
        self.launch(link, target.rank, target.channel, may_pack.then_some(Traffic::Transfers));
        if !stripes.is_empty() {
            let tracking = Tracking { done: Some(done), local: None, copy: false };
            // SAFETY: the caller's promise.
            unsafe { self.start_stripes(Verb::Get, stripes, tracking, when_full) };
        }
        Ok(())
    }

    /// Holds `done` until `rank` has served all the transfers that are on its stream.
    pub fn follow_transfers(&self, rank: Rank, channel: usize, done: &mut Event) {
        let mut link = self.channels[channel].lock();
        link.streams.follow_transfers(rank, done);
        self.launch(link, rank, channel, Some(Traffic::Transfers));
    }

    /// By the adapter if `target` is to be reached by RDMA.
    ///
    /// # Safety
    /// The word is in bounds and aligned, and `fetched` null, or else writable until `done` is done.
    #[inline(never)]
    pub unsafe fn atomic(
        &self,
        target: &Target,
        AtomicRequest { atomic, fetched }: AtomicRequest,
        done: Option<&mut Event>,
        when_full: WhenFull<'_>,
    ) -> Result<()> {
        let mut link = self.admit(target.rank, target.channel, TRANSFER, when_full)?;
        let word = Run::contiguous(fetched, target.offset, atomic.ty.size());
        // SAFETY: the caller's promise.
        unsafe {
            if target.means == Means::Rdma {
                link.streams.start_rdma(Verb::Atomic(atomic), target, word, None, done);
            } else {
                link.streams.atomic(target, word, atomic, done);
            }
        }
        self.launch(link, target.rank, target.channel, Some(Traffic::Transfers));
        Ok(())
    }
}
