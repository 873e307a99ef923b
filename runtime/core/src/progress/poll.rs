//! One pass over everything that can advance, and the dispatch of what arrives.

use std::sync::atomic::Ordering::Relaxed;

use gasline_pshm::Class;

use super::ProgressEngine;
use crate::control::Topic;
use crate::event::Mode;
use crate::platform::Nanos;
use crate::policy::tuning::LINGER;
use crate::policy::{Idle, PollCost, Reach, Wait};
use crate::thread::{Context, Thread};
use crate::transport::Arrival;
use crate::transport::net::Channels;
use crate::transport::record::Envelope;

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

/// Lets a neighbour's stream get ahead, for a thread that spins but is not in a wait.
pub(super) fn drop_back(thread: &Thread) {
    (0..thread.client.take_steps_behind()).for_each(|_| std::hint::spin_loop());
}

impl ProgressEngine {
    /// A client's poll. Returns whether there was anything to do.
    pub fn poll(&self, thread: &Thread) -> bool {
        self.doorbell.note_poll();
        self.meter.around(|| self.poll_once(thread))
    }

    #[inline(always)]
    fn poll_once(&self, thread: &Thread) -> bool {
        let client = &thread.client;
        let now = || self.platform.now();
        self.end_stream(thread);
        if client.skims(now) {
            return self.serve(thread, Scope::Sending);
        }
        // With no progress thread, nobody else would look at the launcher or at quiet channels.
        if !self.doorbell.has_thread() {
            client.tick_if_late(now());
        }
        let mut polling = client.polling.get();
        let is_first = polling.begin(client);
        client.polling.set(polling);
        let worked = self.make_progress(thread, Scope::All);
        client.note_full_poll(now);
        // A client that has only just come back from computing is not at a stream's heels.
        if worked && !is_first {
            drop_back(thread);
        } else if !worked && polling.is_due(client) {
            self.end_round_of_polls(thread);
        }
        worked
    }

    /// Does what no other thread would for a client that only tests: runs the handlers that a barrier
    /// waits for, or with no progress thread does that thread's work.
    pub fn poll_for_test(&self, thread: &Thread) {
        if self.collectives.awaits_handlers() {
            self.poll(thread);
        } else if !self.doorbell.has_thread() {
            thread.client.tick_if_late(self.platform.now());
            self.make_progress(thread, Scope::Runtime);
        }
    }

    /// The caller may be spinning on the processor of the rank that it waits for.
    #[inline(never)]
    fn end_round_of_polls(&self, thread: &Thread) {
        let client = &thread.client;
        let now = self.platform.now();
        let mut polling = client.polling.get();
        let action = polling.decide(client, &self.host, Nanos::MAX, now);
        client.polling.set(polling);
        let yields = action == Idle::Yield && self.meter.allows_yield();
        if yields {
            self.collectives.check_shm_barriers();
        }
        self.stay_awake(thread, &polling, yields, now);
        crate::profile::answer_hang_report();
        let may_rest = !self.net.is_open && self.doorbell.has_thread() && client.wants_rest(now);
        // A resting client's polls return before they could be recorded.
        if may_rest && !crate::profile::is_recording() {
            thread.armed.set(Some(self.pshm.armed()));
            let sentinel = self.pshm.armed().set_sentinel(now);
            let has_work = Class::ALL.into_iter().any(|class| self.pshm.has_records(class))
                || self.has_pending_work(thread, Scope::All);
            if !has_work && !self.meter.is_on() {
                client.note_sentinel(sentinel);
            }
        }
    }

    /// Polls once in a while for a thread that is sending requests.
    #[inline]
    pub(super) fn note_request(&self, mode: Mode, len: usize) {
        let thread = Thread::current();
        if mode == Mode::Wait && thread.client.count_request(len) {
            self.poll_for_sender(thread);
        }
    }

    #[inline(never)]
    fn poll_for_sender(&self, thread: &Thread) {
        self.doorbell.note_poll();
        self.transport.shm.set_streaming(thread, true);
        if self.doorbell.has_thread() {
            self.serve(thread, Scope::Sending);
        } else {
            self.make_progress(thread, Scope::All);
        }
    }

    /// For a client that polls or waits, and so may need its next request answered at once.
    #[inline]
    pub(super) fn end_stream(&self, thread: &Thread) {
        if thread.client.end_stream() {
            self.transport.shm.set_streaming(thread, false);
        }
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

    /// Those of a thread's own channels that have had traffic lately.
    #[inline]
    pub(super) fn busy_channels(&self, thread: &Thread) -> Channels {
        let served = self.net.served_by(thread);
        served.filter(|channel| self.net.is_open && !self.net.is_quiet(*channel)).collect()
    }

    /// One pass over all that the `scope` allows. Returns whether there was anything to do.
    #[inline(always)]
    pub(super) fn make_progress(&self, thread: &Thread, scope: Scope) -> bool {
        let is_tick = thread.client.count_poll();
        if is_tick {
            self.tick(thread);
        }
        let arrived = self.net.is_open && self.poll_network(thread, is_tick);
        self.serve(thread, scope) | arrived
    }

    #[inline]
    fn poll_network(&self, thread: &Thread, is_tick: bool) -> bool {
        let channels = match thread.client.reach(is_tick, self.poll_cost) {
            Reach::Busy => self.busy_channels(thread),
            Reach::Own => self.net.served_by(thread),
            Reach::Quiet { turn } => {
                let mut others = Channels(thread.unattended_channels.get());
                let turn = turn.checked_rem(others.0.count_ones()).unwrap_or(0);
                self.net.served_by(thread).chain(others.nth(turn as usize)).collect()
            }
            Reach::Unattended => {
                Channels(self.net.served_by(thread).0 | thread.unattended_channels.get())
            }
            Reach::All => self.net.all(),
        };
        channels.0 != 0 && self.poll_channels(thread, channels)
    }

    #[inline(never)]
    pub(super) fn poll_channels(&self, thread: &Thread, channels: Channels) -> bool {
        let mut arrived = false;
        for channel in channels {
            if self.poll_cost != PollCost::Cheap {
                thread.client.count_channel_poll();
            }
            let worked = self.net.poll(thread, channel);
            if worked || self.net.work(channel).is_any() {
                self.net.adopt(thread, channel);
            }
            arrived |= worked;
        }
        if arrived {
            thread.client.note_busy();
            self.parking.wake_all();
        }
        arrived
    }

    /// Does what needs a clock.
    #[inline(never)]
    fn tick(&self, thread: &Thread) {
        let has_thread = self.doorbell.has_thread();
        if thread.is_progress_thread.get() || (has_thread && !self.net.is_open) {
            return;
        }
        let now = self.platform.now();
        self.net.tick(thread, now);
        if thread.client.note_tick(now) && !has_thread {
            self.platform.obey_launcher();
        }
    }

    /// A progress thread that never gets to sleep must still hear that the job has ended.
    #[inline(never)]
    pub(super) fn check_launcher(&self, thread: &Thread) {
        if thread.client.note_tick(self.platform.now()) {
            self.platform.obey_launcher();
        }
    }

    /// Whether a layer has left something for a poll to do.
    #[inline(always)]
    fn has_pending_work(&self, thread: &Thread, scope: Scope) -> bool {
        self.net.has_work_for(thread, scope != Scope::Runtime)
            | self.transport.needs_retry()
            | self.collectives.has_runnable()
            | self.devices.is_busy()
    }

    /// Everything but a poll of the conduits.
    #[inline(always)]
    pub(super) fn serve(&self, thread: &Thread, scope: Scope) -> bool {
        let pshm = self.pshm;
        let just_one = scope == Scope::Waiting;
        let mut worked = pshm.has_records(Class::System) && self.receive_control(thread, just_one);
        if scope != Scope::Runtime {
            worked |= pshm.has_records(Class::Request) && self.receive_requests(thread);
            worked |= pshm.has_records(Class::Reply) && self.receive_replies(thread, just_one);
        }
        worked |= self.collectives.pass_shm_barriers();
        if self.has_pending_work(thread, scope) {
            worked |= self.do_pending_work(thread, scope);
        }
        if worked {
            thread.client.note_busy();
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
        let Self { control, collectives, .. } = *self;
        let source = envelope.source();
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
        if self.pshm.take_caught_up(class) {
            thread.client.note_caught_up();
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
        let Self { transport, net, .. } = *self;
        let mut worked = false;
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
        if spins && self.host.is_crowded() {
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
            let set = self.linger_until.compare_exchange(0, now + LINGER.get(), Relaxed, Relaxed);
            if set.is_err_and(|until| until <= now) {
                return;
            }
            self.pause(thread, Scope::Lingering, &mut wait);
        }
    }
}
