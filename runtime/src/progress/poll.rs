//! One pass over everything that can advance.

use std::sync::atomic::Ordering::Relaxed;

use gasline_pshm::{Answer, Class, Record};

use super::Wait;
use crate::Result;
use crate::device::is_letter;
use crate::net::FRAME;
use crate::runtime::Runtime;
use crate::thread::{Context, Thread};

/// How often a quiet network is polled by a thread that spins on shared memory, in nanoseconds.
const QUIET_NETWORK_PERIOD: u64 = 20_000;

/// A thread whose 256 polls took longer than this, in nanoseconds, is not spinning.
const SLOW_TICK: u64 = 1_000_000;

/// What a pass may do.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Scope {
    /// The runtime's own work, and no client handler.
    Runtime,
    All,
    /// All but cutting short the packing of a burst.
    Sending,
    /// All, for a caller that will come straight back unless a reply or a collective's message ends
    /// its wait. It takes one of those from a ring, since to look for a second is a cache miss.
    Waiting,
}

impl Scope {
    /// Handlers never nest.
    pub fn allowed(thread: &Thread) -> Self {
        if thread.context.get() == Context::Client { Self::All } else { Self::Runtime }
    }
}

impl Runtime {
    /// Runs the handlers of what has arrived, and advances whatever is in flight. Returns whether
    /// there was anything to do.
    #[inline]
    pub fn poll(&'static self) -> Result<bool> {
        let thread = Thread::client("poll")?;
        self.progress.note_poll();
        // With no thread to stand in, a client that has stopped spinning must not wait for a tick.
        if !self.progress.has_thread() && self.progress.now() - thread.last_tick.get() > SLOW_TICK {
            thread.polls.set(u8::MAX);
        }
        if self.make_progress(thread, Scope::All) {
            thread.empty_polls.set(0);
            return Ok(true);
        }
        // The caller may be spinning on the processor of the rank that it waits for.
        thread.empty_polls.set(thread.empty_polls.get() + self.poll_cost());
        if thread.empty_polls.get()
            >= if thread.shares_processor.get() { 2 } else { super::wait::SPINS }
        {
            thread.empty_polls.set(0);
            self.check_meetings();
            self.yield_processor(thread, self.progress.now());
        }
        Ok(false)
    }

    /// What an empty poll counts for, in polls of shared memory alone. One of the network takes
    /// far longer than this, but the spinning must outlast a round trip.
    #[inline(always)]
    pub(super) fn poll_cost(&self) -> u32 {
        if self.net.is_open && !self.net.is_quiet.load(Relaxed) { 2 } else { 1 }
    }

    #[inline(always)]
    pub(crate) fn make_progress(&'static self, thread: &Thread, scope: Scope) -> bool {
        thread.polls.set(thread.polls.get().wrapping_add(1));
        let is_due = thread.polls.get() == 0 && self.tick(thread);
        let arrived = self.net.is_open
            && (is_due || !self.net.is_quiet.load(Relaxed) || thread.polls_rarely.get())
            && self.poll_network(thread);
        if arrived {
            self.progress.wake_waiters();
        }
        self.serve(thread, scope) | arrived
    }

    /// Does what needs a clock. Returns whether a quiet network is due a poll.
    #[inline(never)]
    fn tick(&'static self, thread: &Thread) -> bool {
        if thread.is_progress_thread.get() || (!self.net.is_open && self.progress.has_thread()) {
            return true;
        }
        let now = self.progress.now();
        let before = thread.last_tick.replace(now);
        self.progress.last_spin.store(now, Relaxed);
        thread.polls_rarely.set(now - before > SLOW_TICK);
        if !self.progress.has_thread() && now / SLOW_TICK != before / SLOW_TICK {
            self.obey_launcher();
        }
        let is_due = now - thread.last_network_poll.get() >= QUIET_NETWORK_PERIOD;
        if is_due {
            thread.last_network_poll.set(now);
        }
        is_due
    }

    /// A progress thread that never gets to sleep must still hear that the job has ended.
    #[inline(always)]
    pub(super) fn mind_launcher(&'static self, thread: &Thread) {
        #[inline(never)]
        fn mind(runtime: &'static Runtime, thread: &Thread) {
            let now = runtime.progress.now();
            if now - thread.last_tick.get() > 10 * SLOW_TICK {
                thread.last_tick.set(now);
                runtime.obey_launcher();
            }
        }
        if thread.is_progress_thread.get() {
            mind(self, thread);
        }
    }

    #[inline(always)]
    fn handle(
        &'static self,
        thread: &Thread,
        record: Record,
        class: Class,
        answer: Option<Answer>,
    ) {
        self.dispatch(record, class == Class::Request, answer);
        self.mind_launcher(thread);
    }

    /// Everything but a poll of the conduit.
    #[inline(always)]
    pub(crate) fn serve(&'static self, thread: &Thread, scope: Scope) -> bool {
        let in_batches = scope != Scope::Waiting;
        let mut worked =
            self.pshm.has_records(Class::System) && self.receive_system(thread, in_batches);
        if scope != Scope::Runtime {
            worked |= self.pshm.has_records(Class::Request) && self.receive_requests(thread);
            worked |=
                self.pshm.has_records(Class::Reply) && self.receive_replies(thread, in_batches);
        }
        worked |= self.pass_meetings();
        let is_stalled = self.collectives.is_stalled() | self.devices.is_busy();
        if self.net.has_chores() | is_stalled | !self.backlog.is_empty() {
            worked |= self.do_chores(thread, scope);
        }
        if worked {
            self.progress.wake_waiters();
        }
        worked
    }

    #[inline(never)]
    fn receive_requests(&'static self, thread: &Thread) -> bool {
        let may_reply = || !self.backlog.holds(Class::Reply);
        let take = |record, answer| {
            self.handle(thread, record, Class::Request, answer);
            may_reply()
        };
        may_reply() && thread.as_handler(|| self.pshm.receive(Class::Request, take))
    }

    #[inline(never)]
    fn receive_replies(&'static self, thread: &Thread, in_batches: bool) -> bool {
        let take = |record, _| {
            self.handle(thread, record, Class::Reply, None);
            in_batches
        };
        thread.as_handler(|| self.pshm.receive(Class::Reply, take))
    }

    #[inline(never)]
    fn receive_system(&'static self, thread: &Thread, in_batches: bool) -> bool {
        let take = |record: Record, _| {
            // SAFETY: a neighbour wrote the record, which begins with two aligned words.
            let ([kind, source], bytes) = unsafe {
                let bytes = std::slice::from_raw_parts(record.bytes, record.len);
                (record.bytes.cast::<[u32; 2]>().read(), bytes)
            };
            match kind {
                FRAME => self.receive_frame(source, &bytes[8..]),
                _ => self.deliver_to_collective(bytes),
            }
            in_batches
        };
        thread.as_handler(|| self.pshm.receive(Class::System, take))
    }

    #[inline(never)]
    fn do_chores(&'static self, thread: &Thread, scope: Scope) -> bool {
        let mut worked = false;
        thread.as_handler(|| {
            let mut take = |class, handle: &dyn Fn(Record)| {
                worked |= self.net.has_arrivals(class) && self.take_arrivals(class, handle);
            };
            take(Class::System, &|record| {
                // SAFETY: the record is ours until this returns.
                match unsafe { std::slice::from_raw_parts(record.bytes, record.len) } {
                    bytes if is_letter(bytes) => self.deliver_letter(bytes),
                    bytes => self.deliver_to_collective(bytes),
                }
            });
            if scope != Scope::Runtime {
                for class in [Class::Reply, Class::Request] {
                    take(class, &|record| self.handle(thread, record, class, None));
                }
            }
            worked |= self.collectives.is_stalled() && self.retry_collectives();
            worked |= self.devices.is_busy() && self.advance_devices(thread);
        });
        let has_thread = self.progress.has_thread();
        if self.net.has_unsent() && scope != Scope::Sending {
            worked |= self.flush_network();
        }
        worked |= !self.backlog.is_empty() && self.flush_backlog(thread);
        // With no thread to send them later, replies must leave before this poll returns.
        let mut wait = Wait::default();
        while !has_thread && scope != Scope::Runtime && self.backlog.holds(Class::Reply) {
            if self.receive_replies(thread, true) {
                wait = Wait::default();
            }
            self.pause(thread, Scope::Runtime, &mut wait);
        }
        worked
    }

    /// Whether a request or a reply waits for its handler.
    pub(crate) fn has_client_messages(&self) -> bool {
        let waits = |class| self.pshm.has_records(class) || self.net.has_arrivals(class);
        waits(Class::Request) || waits(Class::Reply)
    }

    /// Whether a poll would run one of them now.
    pub(super) fn has_takeable_messages(&self) -> bool {
        [Class::Request, Class::Reply].into_iter().any(|class| {
            let is_held_up = class == Class::Request && self.backlog.holds(Class::Reply);
            (self.pshm.has_records(class) && !self.pshm.is_receiving(class) && !is_held_up)
                || (self.net.has_arrivals(class) && !self.net.is_handling(class))
        })
    }

    /// Collective over the job: returns once every operation that any rank started before its own
    /// call is complete, and every request and its reply has been handled. Meanwhile no thread
    /// starts another.
    pub fn quiesce(&'static self) -> Result<()> {
        for class in [Class::Request, Class::Reply] {
            self.wait_until(|| self.backlog.is_empty() && !self.devices.is_busy())?;
            self.net_fence()?;
            // After this, every message of the class is in its target's memory.
            self.barrier_blocking(&self.world)?;
            self.wait_until(|| self.pshm.is_drained(class) && !self.net.has_unhandled(class))?;
        }
        self.barrier_blocking(&self.world)
    }
}
