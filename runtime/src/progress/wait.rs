//! Waiting: spin, then yield the processor, then sleep.

use std::sync::PoisonError;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use super::poll::Scope;
use super::sleep::EVERYTHING;
use crate::event::Event;
use crate::runtime::Runtime;
use crate::sync::lock;
use crate::thread::{Context, Thread};
use crate::{Rank, Result};

/// Empty polls before the first yield: a few microseconds.
pub(super) const SPINS: u32 = 256;

/// A yield that takes longer than this, in nanoseconds, has let another thread run.
const SWITCH: u64 = 1000;

/// One that takes longer than this has given a whole time slice to a thread that computes.
const SLICE: u64 = 500_000;

/// How long a thread then goes without yielding, or each round trip could cost a slice. It lets a
/// peer wake and answer, yet is well under a slice, so two waiters never take each other for busy.
const GRACE: u64 = 200_000;

/// A wait this long, in nanoseconds, goes to sleep.
const PATIENCE: u64 = 2_000_000;

/// Some changes wake nobody, such as a put or a store by another thread. So a sleeper looks again
/// after an eighth of the time that it has waited, and at least this often.
const LONGEST_NAP: Duration = Duration::from_millis(10);

/// The state of one wait. All zero is the start.
#[repr(C)]
#[derive(Debug, Default, Clone, Copy)]
pub struct Wait {
    spins: u32,
    /// Odd if this thread has asked to be woken; the rest is the generation at that time.
    ticket: u32,
    /// When it began to yield.
    since: u64,
}

/// Names a wait in hang reports until it is dropped.
pub(crate) struct Note<'a>(&'a Runtime, (&'static str, Rank));

impl Drop for Note<'_> {
    fn drop(&mut self) {
        let mut notes = lock(&self.0.progress.notes);
        if let Some(index) = notes.iter().position(|note| *note == self.1) {
            notes.swap_remove(index);
        }
    }
}

impl Runtime {
    /// Makes progress until `event` is done.
    #[inline(always)]
    pub fn wait(&'static self, event: &Event) -> Result<()> {
        if event.is_done() { Ok(()) } else { self.wait_for_pending(event) }
    }

    #[inline(never)]
    fn wait_for_pending(&'static self, event: &Event) -> Result<()> {
        let _scope = crate::diagnostics::scope(|| tracing::trace_span!("wait"));
        self.wait_until(|| event.is_done())
    }

    /// Makes progress until `condition` holds.
    #[inline]
    pub fn wait_until(&'static self, mut condition: impl FnMut() -> bool) -> Result<()> {
        let (thread, mut wait) = (Thread::client("wait")?, Wait::default());
        while !condition() {
            self.pause(thread, Scope::Waiting, &mut wait);
        }
        Ok(())
    }

    /// One step of a wait, for a caller that tests its own condition between steps.
    #[inline]
    pub fn wait_step(&'static self, wait: &mut Wait) -> Result<()> {
        self.pause(Thread::client("wait")?, Scope::Waiting, wait);
        Ok(())
    }

    /// For an event that needs no handler to run, and so may be awaited inside one.
    #[inline]
    pub(crate) fn wait_in_any_context(&'static self, event: &Event) {
        let (thread, mut wait) = (Thread::current(), Wait::default());
        while !event.is_done() {
            // A destructor may wait while a message is prepared, and must keep off its lane.
            if thread.context.get() == Context::Prepared {
                self.poll_network(thread);
                self.pass_meetings();
                self.obey_launcher();
                std::thread::yield_now();
            } else {
                self.pause(thread, Scope::allowed(thread), &mut wait);
            }
        }
    }

    pub(crate) fn note_wait(&self, what: &'static str, rank: Rank) -> Note<'_> {
        lock(&self.progress.notes).push((what, rank));
        Note(self, (what, rank))
    }

    #[inline(always)]
    pub(crate) fn pause(&'static self, thread: &Thread, scope: Scope, wait: &mut Wait) {
        // A thread that sleeps leaves the work to the progress thread.
        if wait.ticket == 0 && !thread.is_progress_thread.get() {
            self.progress.note_poll();
        }
        if self.make_progress(thread, scope) {
            *wait = Wait::default();
        } else if wait.spins < SPINS && !thread.shares_processor.get() {
            wait.spins += self.poll_cost();
            // A pause would delay an answer that is on its way, but later it spares a sibling thread.
            if wait.spins > SPINS / 2 {
                std::hint::spin_loop();
            }
        } else {
            self.give_way(thread, scope, wait);
        }
    }

    /// Where ranks outnumber processors, most may still be asleep. A yield that comes straight back
    /// shows that nobody wants this one, so that the next wait may spin.
    pub(super) fn yield_processor(&self, thread: &Thread, now: u64) {
        if now < thread.next_yield.get() {
            return;
        }
        std::thread::yield_now();
        let back = self.progress.now();
        if self.progress.crowded {
            thread.shares_processor.set(back - now > SWITCH);
            self.pshm.note_processor();
        } else if back - now > SLICE {
            thread.next_yield.set(back + GRACE);
        }
    }

    #[inline(never)]
    fn give_way(&'static self, thread: &Thread, scope: Scope, wait: &mut Wait) {
        // The last rank of a processor to reach a barrier gains nothing by waking the others there.
        let elsewhere = |rank| {
            self.topology.neighbour(rank).is_some_and(|at| !self.pshm.shares_processor_with(at))
        };
        if wait.spins < SPINS && self.collective_waits_only_for(elsewhere) {
            wait.spins += 2;
            return;
        }
        let now = self.progress.now();
        if wait.since == 0 {
            wait.since = now;
        }
        let waited = now - wait.since;
        if waited < PATIENCE {
            // These polls may be serving a peer's RDMA unseen, so spin again between yields.
            if self.net.is_open {
                wait.spins = 0;
            }
            return self.yield_processor(thread, now);
        }
        self.check_meetings();
        let nap = Duration::from_nanos(waited / 8).min(LONGEST_NAP * self.progress.nap_scale);
        if scope == Scope::Runtime {
            // Inside a handler, which may be on the progress thread: the doorbell is not ours.
            self.obey_launcher();
            std::thread::sleep(nap.min(Duration::from_millis(1)));
        } else if self.progress.has_thread() {
            self.park(nap, wait);
        } else if !self.pshm.arm(EVERYTHING) {
            self.sleep(true, nap);
        }
        thread.polls_rarely.set(true);
    }

    /// Sleeps until another thread has done some work, then asks to be woken again. The caller
    /// tests its condition between the asking and the next sleep, so no waking is missed.
    fn park(&self, nap: Duration, wait: &mut Wait) {
        let shared = &self.progress;
        let ticket = || shared.generation.load(SeqCst) << 1 | 1;
        if wait.ticket != 0 {
            let asleep = |(): &mut ()| ticket() == wait.ticket;
            let woken = shared.parked.wait_timeout_while(lock(&shared.parking), nap, asleep);
            if !woken.unwrap_or_else(PoisonError::into_inner).1.timed_out() {
                *wait = Wait::default();
                return;
            }
        }
        wait.ticket = ticket();
        if !shared.wake_wanted.swap(true, SeqCst) {
            shared.polled.store(false, Relaxed);
            self.pshm.ring(self.pshm.index());
        }
    }
}
