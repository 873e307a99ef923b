//! What a library that is built on the core needs beyond [`raw`](crate::raw).
//!
//! The safe API is such a library. This interface changes with it, so `gasline` does not export it.

use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::task::Waker;

use gasline_boot::Settings;
pub use gasline_pshm::{Reasons, Spaced, statics};

pub use crate::am::reserve_handlers;
pub use crate::collective::{
    Call, Collectives, Joined, Label, Landing, Meeting, Name, Scan, Signature, Turn, Unbounded,
    Varying, combine_each, make_room,
};
pub use crate::control::{Calls, Response};
pub use crate::device::device_path;
pub use crate::error::{Locate, panic_text, placed, placed_at};
pub use crate::event::{Awaited, Pending, Waiter};
pub use crate::float::Extremes;
pub use crate::layout::Direction;
pub use crate::memory::why_unmaps_are_unseen;
pub use crate::memory::{Heap, apply_atomic};
pub use crate::platform::{Nanos, Platform};
pub use crate::policy::brief_spin;
use crate::policy::look_briefly;
pub use crate::progress::{ProgressEngine, ask_for_short_slices};
use crate::raw::{
    AtomicDomain, AtomicType, EndpointPair, Event, Handler, Message, Mode, Runtime, Segment, Team,
    Token, Wait,
};
pub use crate::rma::{Return, RmaContext};
pub use crate::stand_in::StandIn;
pub use crate::sync::{leak, lock};
pub use crate::thread::{Context, Thread, at_thread_end, spawn_own};
use crate::transport::Handling;
use crate::{Rank, Result};

/// Recording which of the program's lines each thread is in.
pub mod profile {
    pub use crate::profile::{
        Arrived, Frame, Key, Kind, Place, Run, Site, aside, batch, call, call_at, current, enter,
        is_recording, note_transfer, resume, run, transfer,
    };
}

/// More methods of a [`Runtime`].
pub trait Extension {
    /// What makes progress while a lower layer waits.
    fn waiter(&self) -> &'static ProgressEngine;
    /// The engine that runs collectives.
    fn collectives(&self) -> &'static Collectives;
    /// The clock, the scheduler and the launcher.
    fn platform(&self) -> &'static dyn Platform;
    /// The user's flags and variables.
    fn settings(&self) -> &Settings;
    /// Gives `pages` of the attached segment back to the system, and zeroes those that an adapter has
    /// pinned with memory that is in use. Returns whether they then read as zeros, or `None` if peers
    /// have yet to give their keys back.
    ///
    /// # Safety
    /// They lie in `unused`, which is whole pages of the segment that nobody uses.
    unsafe fn clear_pages(&self, pages: &Range<usize>, unused: &Range<usize>) -> Option<bool>;
    /// The processors that the job has on this host.
    fn job_cpus(&self) -> &[usize];
    /// Those on which the runtime's own threads may run.
    fn spare_cpus(&self) -> &[usize];

    /// Makes progress until `condition` holds, or for as long as a sleep would cost.
    fn spin_briefly(&self, condition: impl Fn() -> bool);
    /// Whether a thread that computes has lately taken the calling thread's processor.
    fn has_lost_slice(&self) -> bool;
    /// For a future: makes progress for a moment. Returns whether `event` is done.
    fn spin_for(&self, event: &Event) -> bool;
    /// Tells the progress thread that the caller has stopped polling. Returns whether there is one.
    fn hand_over(&self) -> bool;

    /// A [`Runtime::register`] for a handler that records its own runs in the [`profile`].
    ///
    /// # Safety
    /// As for that.
    unsafe fn register_unrecorded(&self, index: u8, handler: Handler) -> Result<()>;
    /// A [`Runtime::request`] that may name a [reserved](reserve_handlers) handler.
    fn request_any(
        &self,
        to: impl Into<EndpointPair>,
        message: Message<'_>,
        mode: Mode,
    ) -> Result<()>;
    /// The same for a [`Runtime::reply`].
    fn reply_any(&self, token: &mut Token, message: Message<'_>, mode: Mode) -> Result<()>;
    /// Sends a piece of a reply that is too long for one message.
    fn reply_in_part(&self, token: &mut Token, piece: Message<'_>) -> Result<()>;
    /// Waits until the requests that this rank has sent so far have arrived at the members of `team`.
    fn await_delivery(&'static self, team: &Team) -> Result<()>;
    /// Waits until the requests that have arrived so far from the members of `team` have been handled.
    fn await_handlers(&'static self, team: &Team) -> Result<()>;
    /// All of a [`Runtime::quiesce`] but its last barrier, for which the caller's next collective
    /// stands in.
    fn drain(&self, team: &Team) -> Result<()>;

    /// A new group of operations.
    fn context(&'static self) -> RmaContext;
    /// Makes a segment of a writable part of the executable. Neighbours map it if it has been shared.
    ///
    /// # Safety
    /// The program expects other ranks to change its variables.
    unsafe fn adopt_statics(&self, part: &statics::Part) -> Result<Segment>;
    /// The team of these different ranks, if this is one of them. Only they make it, each at most once
    /// with one `name`.
    fn team_of(&self, ranks: Box<[Rank]>, name: u64) -> Option<Team>;
    /// Makes progress until `condition` holds, which another rank's put or atomic will bring about.
    fn wait_for_write(&'static self, condition: impl FnMut() -> bool) -> Result<()>;
    /// Follows a store to a neighbour's memory, and ends its wait for that.
    fn wake_for_write(&self, rank: Rank);
    /// A word of a neighbour's. Without [`Reasons::SIGNAL_BIT`] in it, that rank needs no waking.
    fn armed_word(&self, rank: Rank) -> Option<&'static AtomicU32>;
    /// A [`Runtime::exit`] that gives the other ranks no time.
    fn end_job(&'static self, status: i32) -> !;

    /// Has a hang report include the lines that `report` gives.
    fn add_to_hang_report(&self, report: impl Fn() -> Vec<String> + Send + Sync + 'static);
    /// All ranks, as they meet once they have returned.
    fn ending_team(&self) -> Team;
    /// Makes an `exit(0)` call `finish`, which is collective and leaves the job, if `can_finish`
    /// holds on the thread that exits.
    fn finish_at_exit(&self, can_finish: fn() -> bool, finish: impl Fn() + Send + Sync + 'static);
    /// Collective: leaves the job, in which nothing is in flight.
    fn leave(&'static self) -> Result<()>;
}

impl Extension for Runtime {
    #[inline]
    fn waiter(&self) -> &'static ProgressEngine {
        self.progress
    }

    #[inline]
    fn collectives(&self) -> &'static Collectives {
        self.collectives
    }

    #[inline]
    fn platform(&self) -> &'static dyn Platform {
        self.transport.platform
    }

    fn settings(&self) -> &Settings {
        &self.segments.settings
    }

    unsafe fn clear_pages(&self, pages: &Range<usize>, unused: &Range<usize>) -> Option<bool> {
        let mapping = self.segments.attached.get().expect("the pages are of an attached segment");
        let mut is_taken = true;
        // SAFETY: the caller's promise.
        let release = |pages| is_taken &= unsafe { mapping.discard(pages) };
        // SAFETY: as above.
        let zero = |it: Range<usize>| unsafe { (it.start as *mut u8).write_bytes(0, it.len()) };
        self.transport.net.unpin(pages, unused, release, zero).then_some(is_taken)
    }

    fn job_cpus(&self) -> &[usize] {
        &self.progress.arrangement.cpus
    }

    fn spare_cpus(&self) -> &[usize] {
        &self.progress.arrangement.thread_cpus
    }

    #[inline]
    fn spin_briefly(&self, condition: impl Fn() -> bool) {
        self.progress.spin_briefly(condition);
    }

    unsafe fn register_unrecorded(&self, index: u8, handler: Handler) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.am.register(index, handler) }
    }

    fn has_lost_slice(&self) -> bool {
        Thread::current().client.processor.has_lost_slice(self.platform().now())
    }

    fn spin_for(&self, event: &Event) -> bool {
        self.progress.spin_for(event)
    }

    fn hand_over(&self) -> bool {
        self.transport.doorbell.hand_over()
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn request_any(
        &self,
        to: impl Into<EndpointPair>,
        message: Message<'_>,
        mode: Mode,
    ) -> Result<()> {
        self.am.request(to.into(), message, mode, self.progress)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn reply_any(&self, token: &mut Token, message: Message<'_>, mode: Mode) -> Result<()> {
        self.am.reply(token, message, mode)
    }

    fn reply_in_part(&self, token: &mut Token, piece: Message<'_>) -> Result<()> {
        self.am.reply_in_part(token, piece)
    }

    fn await_delivery(&'static self, team: &Team) -> Result<()> {
        self.wait(&self.transport.fence_requests(&|rank| team.rank_of(rank).is_some()))
    }

    fn await_handlers(&'static self, team: &Team) -> Result<()> {
        let Some(mut mark) = self.transport.mark_requests() else { return Ok(()) };
        let is_member = |rank| team.rank_of(rank).is_some();
        self.wait_until(|| self.transport.handling(&mut mark, is_member) == Handling::Done)
    }

    fn drain(&self, team: &Team) -> Result<()> {
        self.progress.drain(team)
    }

    fn context(&'static self) -> RmaContext {
        RmaContext::new(&self.rma)
    }

    unsafe fn adopt_statics(&self, part: &statics::Part) -> Result<Segment> {
        // SAFETY: the caller's promise, and the executable is never unmapped.
        unsafe { self.segments.adopt(part.pages.start, part.pages.len(), part.handle()) }
    }

    fn team_of(&self, ranks: Box<[Rank]>, name: u64) -> Option<Team> {
        Team::of_ranks(ranks, name, self.transport.topology)
    }

    #[inline(always)]
    fn wait_for_write(&'static self, mut condition: impl FnMut() -> bool) -> Result<()> {
        let thread = Thread::client("wait")?;
        let net = &self.transport.net;
        // An adapter's write wakes nobody.
        let may_sleep = !net.has_rdma || net.is_rdma_emulated;
        if !net.is_open && look_briefly(&thread.client, &mut condition) {
            return Ok(());
        }
        let mut wait = Wait::default();
        while !condition() {
            self.progress.wait_step(thread, &mut wait);
            if !may_sleep {
                wait.since = 0;
            }
        }
        Ok(())
    }

    #[inline]
    fn wake_for_write(&self, rank: Rank) {
        self.transport.wake_for_write(rank);
    }

    fn armed_word(&self, rank: Rank) -> Option<&'static AtomicU32> {
        Some(self.transport.shm.pshm.armed_of(self.transport.topology.neighbour(rank)?).word())
    }

    fn end_job(&'static self, status: i32) -> ! {
        self.exit_at_once(status)
    }

    fn add_to_hang_report(&self, report: impl Fn() -> Vec<String> + Send + Sync + 'static) {
        self.progress.reporter.get_or_init(|| Box::new(report));
    }

    fn ending_team(&self) -> Team {
        Team::ending(self.transport.topology)
    }

    fn finish_at_exit(&self, can_finish: fn() -> bool, finish: impl Fn() + Send + Sync + 'static) {
        self.set_finisher(can_finish, finish);
    }

    fn leave(&'static self) -> Result<()> {
        self.leave_job()
    }
}

/// More methods of an [`Event`].
pub trait EventExtension {
    /// Keeps the event from being done until the result is dropped.
    fn hold(&mut self) -> Pending;
    /// Returns whether it is done. If it is not, `waker` is woken when it is.
    fn is_done_or_wake(&self, waker: &Waker) -> bool;
    /// Drops `value` once the event is done, under the rules for a waker.
    fn keep(&self, value: impl Send + Sync + 'static);
}

impl EventExtension for Event {
    #[inline]
    fn hold(&mut self) -> Pending {
        Self::hold(self)
    }

    fn is_done_or_wake(&self, waker: &Waker) -> bool {
        Self::is_done_or_wake(self, waker)
    }

    fn keep(&self, value: impl Send + Sync + 'static) {
        Self::keep(self, value);
    }
}

/// More methods of a [`Team`], by which a mismatch is reported in the program's own count of calls.
pub trait TeamExtension {
    /// Makes the next collective count as the program's first.
    fn restart_count(&self);
}

impl TeamExtension for Team {
    fn restart_count(&self) {
        Self::restart_count(self);
    }
}

/// Has `explain` run as this rank ends, if the job has failed on any rank.
pub fn at_failure(explain: fn()) {
    crate::runtime::AT_FAILURE.get_or_init(|| explain);
}

/// A domain with every operation, done by the processor of the word's owner or of a neighbour.
#[inline]
pub fn processor_atomics(ty: AtomicType) -> AtomicDomain {
    AtomicDomain::by_processor(ty)
}
