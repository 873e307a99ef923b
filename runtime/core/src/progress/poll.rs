//! One pass over everything that can advance, and the dispatch of what arrives.

use std::sync::atomic::Ordering::Relaxed;

use gasline_pshm::Class;

use super::wait::SPINS;
use super::{ProgressEngine, Wait};
use crate::control::Topic;
use crate::event::Mode;
use crate::platform::Nanos;
use crate::thread::{Context, Thread};
use crate::transport::Arrival;
use crate::transport::net::Channels;
use crate::transport::record::Envelope;

/// A network whose polls take no longer than this hardly delays neighbours.
pub(super) const CHEAP_POLL: Nanos = 100;

/// The empty polls between yields while the meter is on. With fewer, a thread on a busy host would
/// run for too short a time to show that it computes between them.
const METERED_POLLS: u32 = 500;

/// A thread that is busy with its neighbours spends one part in this many on a quiet network.
const QUIET_NETWORK_SHARE: Nanos = 32;

/// The polls of shared memory between ticks, and what a poll of the network counts for.
const POLLS_PER_TICK: i32 = 256;
const NETWORK_POLL: i32 = 8;

/// A thread whose ticks are further apart than this is not spinning.
const SLOW_TICK: Nanos = 1_000_000;

/// A thread that spins on the network looks at one idle channel of others' once in this many polls.
const POLLS_PER_VISIT: u8 = 4;

/// A thread that only sends still runs handlers, once in this many requests.
const REQUESTS_PER_POLL: u8 = 64;

/// After this many of those polls, and none of the client's own, its requests are a stream.
const POLLS_OF_STREAM: u8 = 2;

/// A reader that has caught up with a stream drops back by this many empty polls: a microsecond or two.
const STEPS_BEHIND: u8 = 96;

/// With no progress thread, how long a poll waits for a neighbour that takes none of its replies.
const LINGER: Nanos = 100_000_000;

/// What a pass may do.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Scope {
    /// The runtime's own work, and no client handler.
    Runtime,
    All,
    /// All, but a burst that is being packed is left to grow.
    Sending,
    /// All, but only one reply or control message from each ring. That one may end the caller's
    /// wait, and to look for a second would cost a cache miss.
    Waiting,
    /// All, for a pass that is itself waiting for the backlog to empty.
    Lingering,
}

/// Lets a stream get ahead, for a thread that spins but is not in a wait.
pub(super) fn drop_back(thread: &Thread) {
    (0..thread.steps_behind.take()).for_each(|_| std::hint::spin_loop());
}

impl ProgressEngine {
    /// A client's poll. Returns whether there was anything to do.
    #[inline]
    pub fn poll(&self, thread: &Thread) -> bool {
        if self.meter.is_on() {
            return self.meter.measure(|| self.poll_once(thread));
        }
        self.poll_once(thread)
    }

    #[inline(always)]
    fn poll_once(&self, thread: &Thread) -> bool {
        self.doorbell.note_poll();
        self.end_stream(thread);
        // With no progress thread, a client that polls rarely must tick on every poll.
        if !self.doorbell.has_thread() && self.platform.now() - thread.last_tick.get() > SLOW_TICK {
            thread.until_tick.set(0);
        }
        if self.make_progress(thread, Scope::All) {
            // A client that has only just come back from computing is not at a stream's heels.
            if thread.empty_polls.replace(0) != 0 {
                drop_back(thread);
            }
            return true;
        }
        // The caller may be spinning on the processor of the rank that it waits for.
        thread.empty_polls.set(thread.empty_polls.get() + self.poll_cost(thread));
        let spins = thread.empty_polls.get();
        if spins >= if thread.shares_processor.get() { 2 } else { SPINS }
            && (!self.meter.is_on() || spins >= METERED_POLLS * self.poll_cost(thread))
        {
            thread.empty_polls.set(0);
            self.collectives.check_shm_barriers();
            thread.is_idle.set(true);
            self.yield_processor(thread, self.platform.now(), 0);
        }
        false
    }

    /// Polls once in a while for a thread that is sending requests.
    #[inline(always)]
    pub(super) fn note_request(&self, mode: Mode) {
        #[inline(never)]
        fn poll(engine: &ProgressEngine, thread: &Thread) {
            engine.doorbell.note_poll();
            thread.sending_polls.set(thread.sending_polls.get().saturating_add(1));
            if thread.sending_polls.get() >= POLLS_OF_STREAM {
                engine.transport.shm.set_streaming(thread, true);
            }
            if engine.doorbell.has_thread() {
                engine.serve(thread, Scope::Sending);
            } else {
                engine.make_progress(thread, Scope::All);
            }
        }
        let thread = Thread::current();
        thread.requests.set(thread.requests.get().wrapping_add(1));
        if thread.requests.get().is_multiple_of(REQUESTS_PER_POLL) && mode == Mode::Wait {
            poll(self, thread);
        }
    }

    /// For a client that polls or waits, and so may need its next request answered at once.
    #[inline(always)]
    pub(super) fn end_stream(&self, thread: &Thread) {
        if thread.sending_polls.get() != 0 {
            thread.sending_polls.set(0);
            self.transport.shm.set_streaming(thread, false);
        }
    }

    /// The scope for a step of a wait, which runs no handlers while it lets a stream get ahead.
    #[inline(always)]
    pub(super) fn keep_distance(&self, thread: &Thread, scope: Scope) -> Scope {
        if thread.steps_behind.get() == 0 {
            return scope;
        }
        let cost = if self.poll_cost(thread) > 1 { STEPS_BEHIND / 4 } else { 1 };
        thread.steps_behind.set(thread.steps_behind.get().saturating_sub(cost));
        Scope::Runtime
    }

    /// Keeps this rank's messages moving and serves its peers, with no client handler.
    pub fn poll_while_ending(&self) {
        let thread = Thread::current();
        self.poll_channels(thread, self.net.all());
        // A handler or a reduction operator may hold a lock that serving needs.
        if thread.context.get() == Context::Handler {
            self.transport.shm.flush_backlog(thread);
        } else {
            self.net.all().for_each(|channel| self.net.adopt(thread, channel));
            self.serve(thread, Scope::Runtime);
        }
    }

    /// What an empty poll counts for, in polls of shared memory alone. One of the network takes
    /// far longer than this, but the spinning must outlast a round trip.
    #[inline(always)]
    pub(super) fn poll_cost(&self, thread: &Thread) -> u32 {
        if self.net.is_open && self.channels_to_spin_on(thread).0 != 0 { 2 } else { 1 }
    }

    /// Whether the thread can poll quiet channels without delaying its neighbours.
    #[inline(always)]
    fn can_afford_network(&self, thread: &Thread) -> bool {
        self.always_polls_network || thread.is_idle.get()
    }

    #[inline(always)]
    pub(super) fn channels_to_spin_on(&self, thread: &Thread) -> Channels {
        let is_wanted = |at: &usize| self.can_afford_network(thread) || !self.net.is_quiet(*at);
        self.net.served_by(thread).filter(is_wanted).collect()
    }

    #[inline(always)]
    pub(super) fn make_progress(&self, thread: &Thread, scope: Scope) -> bool {
        thread.until_tick.set(thread.until_tick.get() - 1);
        let is_due = thread.until_tick.get() < 0 && self.tick(thread);
        let arrived = self.net.is_open && self.poll_network(thread, is_due);
        self.serve(thread, scope) | arrived
    }

    #[inline(always)]
    fn poll_network(&self, thread: &Thread, is_due: bool) -> bool {
        let (polls, unattended) = (thread.polls.get(), thread.unattended_channels.get());
        let is_visiting =
            || polls.is_multiple_of(POLLS_PER_VISIT) && self.can_afford_network(thread);
        let channels = if thread.polls_rarely.get() {
            self.net.all().0
        } else if is_due {
            self.net.served_by(thread).0 | unattended
        } else if unattended != 0 && is_visiting() {
            let turn = u32::from(polls / POLLS_PER_VISIT) % unattended.count_ones();
            self.net.served_by(thread).0
                | Channels(unattended).nth(turn as usize).map_or(0, |at| 1 << at)
        } else {
            self.channels_to_spin_on(thread).0
        };
        if channels == 0 {
            return false;
        }
        thread.polls.set(polls.wrapping_add(1));
        thread.until_tick.set(thread.until_tick.get() - NETWORK_POLL);
        self.poll_channels(thread, Channels(channels))
    }

    #[inline(never)]
    pub(super) fn poll_channels(&self, thread: &Thread, channels: Channels) -> bool {
        let mut arrived = false;
        for channel in channels {
            let worked = self.net.poll(thread, channel);
            if worked || self.net.work(channel).is_any() {
                self.net.adopt(thread, channel);
            }
            arrived |= worked;
        }
        if arrived {
            thread.is_idle.set(false);
            self.parking.wake_all();
        }
        arrived
    }

    /// Does what needs a clock. Returns whether quiet channels are due a poll.
    #[inline(never)]
    fn tick(&self, thread: &Thread) -> bool {
        thread.until_tick.set(POLLS_PER_TICK);
        let has_thread = self.doorbell.has_thread();
        let needs_clock =
            self.net.is_open || !has_thread || (self.alarm.is_some() && thread.is_idle.get());
        if thread.is_progress_thread.get() || !needs_clock {
            return true;
        }
        let now = self.platform.now();
        let before = thread.last_tick.replace(now);
        // Polls that find nothing may still be serving a peer's RDMA, until the channel is quiet.
        let is_quiet = |at| !self.net.is_open || self.net.is_quiet(at);
        let is_idle = || thread.is_idle.get() && self.net.served_by(thread).all(is_quiet);
        if let Some(alarm) = self.alarm.as_ref().filter(|_| is_idle()) {
            alarm.postpone(self.platform, now);
        }
        self.net.tick(thread, now);
        thread.polls_rarely.set(now - before > SLOW_TICK);
        if !has_thread && now / SLOW_TICK != before / SLOW_TICK {
            self.platform.obey_launcher();
        }
        let is_due = now - thread.last_full_poll.get() >= QUIET_NETWORK_SHARE * self.net.poll_time;
        if is_due {
            thread.last_full_poll.set(now);
        }
        is_due
    }

    /// A progress thread that never gets to sleep must still hear that the job has ended.
    #[inline(never)]
    pub(super) fn check_launcher(&self, thread: &Thread) {
        let now = self.platform.now();
        if now - thread.last_tick.get() > 10 * SLOW_TICK {
            thread.last_tick.set(now);
            self.platform.obey_launcher();
        }
    }

    /// Everything but a poll of the conduits.
    #[inline(always)]
    pub(super) fn serve(&self, thread: &Thread, scope: Scope) -> bool {
        let (pshm, just_one) = (self.pshm, scope == Scope::Waiting);
        let mut worked = pshm.has_records(Class::System) && self.receive_control(thread, just_one);
        if scope != Scope::Runtime {
            worked |= pshm.has_records(Class::Request) && self.receive_requests(thread);
            worked |= pshm.has_records(Class::Reply) && self.receive_replies(thread, just_one);
        }
        worked |= self.collectives.pass_shm_barriers();
        let has_pending_work = self.net.has_work_for(thread, scope != Scope::Runtime)
            | self.transport.needs_retry()
            | self.collectives.has_runnable()
            | self.devices.is_busy();
        if has_pending_work {
            worked |= self.do_pending_work(thread, scope);
        }
        if worked {
            thread.is_idle.set(false);
            self.parking.wake_all();
        }
        worked
    }

    #[inline(always)]
    fn run_handler(&self, thread: &Thread, arrival: Arrival) {
        self.am.dispatch(arrival);
        if thread.is_progress_thread.get() {
            self.check_launcher(thread);
        }
    }

    /// The one dispatcher of control messages.
    #[inline(always)]
    fn dispatch_control(&self, envelope: Envelope, body: &[u8]) {
        let (control, collectives, source) = (self.control, self.collectives, envelope.source());
        match envelope.topic() {
            Some(Topic::CollectiveData) => {
                collectives.receive_data(source, control.decode(source, body))
            }
            Some(Topic::CollectiveReady) => {
                collectives.receive_ready(source, control.decode(source, body))
            }
            Some(Topic::CollectiveCredit) => {
                collectives.receive_credit(source, control.decode(source, body))
            }
            Some(Topic::Response) => control.receive_response(source, control.decode(source, body)),
            Some(Topic::Device) => self.devices.receive(source, control.decode(source, body)),
            Some(Topic::Stream) | None => control.malformed(source),
        }
    }

    #[inline(never)]
    fn receive_requests(&self, thread: &Thread) -> bool {
        self.receive_near(thread, Class::Request, false)
    }

    #[inline(never)]
    fn receive_replies(&self, thread: &Thread, just_one: bool) -> bool {
        self.receive_near(thread, Class::Reply, just_one)
    }

    #[inline(always)]
    fn receive_near(&self, thread: &Thread, class: Class, just_one: bool) -> bool {
        let took = thread.as_handler(
            #[inline(always)]
            || {
                self.transport.receive_near(
                    class,
                    just_one,
                    #[inline(always)]
                    |arrival| self.run_handler(thread, arrival),
                )
            },
        );
        if self.pshm.take_caught_up(class) && !thread.shares_processor.get() {
            thread.steps_behind.set(STEPS_BEHIND);
        }
        took
    }

    #[inline(never)]
    fn receive_control(&self, thread: &Thread, just_one: bool) -> bool {
        let handle = |envelope, body: &[u8]| self.dispatch_control(envelope, body);
        thread.as_handler(|| self.transport.receive_control_near(just_one, handle))
    }

    #[inline(never)]
    fn do_pending_work(&self, thread: &Thread, scope: Scope) -> bool {
        let (transport, net, mut worked) = (self.transport, self.net, false);
        let handle = |arrival| self.run_handler(thread, arrival);
        if transport.needs_retry() && transport.retry(thread) {
            self.linger_until.store(0, Relaxed);
            worked = true;
        }
        thread.as_handler(|| {
            for channel in net.served_by(thread) {
                let control = |envelope, body: &[u8]| self.dispatch_control(envelope, body);
                worked |= net.work(channel).has_arrivals(Class::System)
                    && transport.receive_control_far(channel, control);
                for class in [Class::Reply, Class::Request] {
                    worked |= scope != Scope::Runtime
                        && net.work(channel).has_arrivals(class)
                        && transport.receive_far(channel, class, handle);
                }
            }
            worked |= scope != Scope::Runtime && transport.receive_deferred(handle);
            worked |= self.collectives.has_runnable() && self.collectives.resume();
            worked |= self.devices.is_busy() && self.advance_devices(thread);
        });
        for channel in net.served_by(thread).filter(|_| scope != Scope::Sending) {
            worked |= net.work(channel).has_unsent() && net.flush(thread, channel);
        }
        if !matches!(scope, Scope::Runtime | Scope::Lingering) && !self.doorbell.has_thread() {
            self.linger(thread);
        }
        worked
    }

    /// Returns whether the caller should poll again at once.
    fn advance_devices(&self, thread: &Thread) -> bool {
        let worked = self.devices.advance();
        // A client that waits for the GPU spins, as the driver would: a nap would outlast the copy.
        let spins = !worked && !thread.is_progress_thread.get() && self.devices.is_copying();
        if spins && self.crowded {
            self.platform.yield_now();
        }
        worked || spins
    }

    /// With no thread to send them later, replies should leave before a poll returns. A neighbour
    /// that has stalled is given up on, so that it holds up nothing else.
    fn linger(&self, thread: &Thread) {
        let mut wait = Wait::default();
        while self.transport.shm.has_backlog_of(Class::Reply) {
            let now = self.platform.now();
            let set = self.linger_until.compare_exchange(0, now + LINGER, Relaxed, Relaxed);
            if set.is_err_and(|until| until <= now) {
                return;
            }
            self.pause(thread, Scope::Lingering, &mut wait);
        }
    }
}
