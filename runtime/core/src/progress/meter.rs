//! Measures what the client's threads do between polls, and takes [`Look`]s at the rank.
//!
//! It costs each poll five system calls, so it is on only while another rank is waiting for this
//! one to end. Otherwise a poll reads one word.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::Mutex;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use gasline_boot::Progress;
use gasline_boot::threads::{ThreadRecord, client_threads};
use gasline_pshm::{Class, Reasons};
use nix::sys::mman::{MmapAdvise, madvise};
use nix::time::ClockId;
use nix::unistd::gettid;

use super::ProgressEngine;
use super::idleness::{Gap, Gaps, Look, ThreadLook};
use crate::sync::lock;

/// The counters of the client's operations, and of all messages. An idle conduit moves none of them.
const OPERATIONS: [&str; 4] = ["requests", "replies", "emulated_ops", "rdma_ops"];
const MESSAGES: [&str; 2] = ["messages", "received_messages"];

/// The empty polls between a thread's yields while the meter is on. With fewer, one on a busy host would
/// run for too short a time to show that it computes between them.
const POLLS_PER_YIELD: u32 = 500;

#[derive(Default)]
pub struct Meter {
    /// Odd while it is on. A gap that began in an earlier period has polls in it that were not seen.
    period: AtomicU32,
    pollers: Mutex<BTreeMap<i32, Poller>>,
}

#[derive(Default, Clone, Copy)]
struct Poller {
    gaps: Gaps,
    /// When its last poll ended, unless it is in one.
    left_at: Option<Instant>,
}

/// What a thread noted as its last poll ended.
#[derive(Clone, Copy)]
struct Departure {
    period: u32,
    thread: i32,
    at: Instant,
    usage: Usage,
    call_cost: Duration,
    cpu: Duration,
}

#[derive(Clone, Copy)]
struct Usage {
    sleeps: libc::c_long,
    preemptions: libc::c_long,
    faults: libc::c_long,
}

thread_local! {
    // These have no destructors, so exit handlers may still poll.
    static DEPARTURE: Cell<Option<Departure>> = const { Cell::new(None) };
    static POLLS: Cell<u32> = const { Cell::new(0) };
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

fn cpu_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from).unwrap_or_default()
}

fn usage() -> Usage {
    // SAFETY: the structure is plain data, which the call fills.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage
    };
    Usage { sleeps: usage.ru_nvcsw, preemptions: usage.ru_nivcsw, faults: usage.ru_minflt }
}

impl Meter {
    #[inline(always)]
    pub fn is_on(&self) -> bool {
        self.period.load(Relaxed) % 2 == 1
    }

    /// Whether a poll that has found nothing may give the processor away.
    pub fn allows_yield(&self) -> bool {
        let is_due = || POLLS.get() >= POLLS_PER_YIELD && POLLS.take() != 0;
        !self.is_on() || is_due()
    }

    fn switch(&self, on: bool) {
        if on != self.is_on() {
            lock(&self.pollers).clear();
            self.period.fetch_add(1, Relaxed);
        }
    }

    /// Runs one poll, or one step of a wait.
    #[inline(always)]
    pub fn around<T>(&self, poll: impl FnOnce() -> T) -> T {
        if self.is_on() { self.measure(poll) } else { poll() }
    }

    /// Its own work is done outside the gaps that it times.
    #[cold]
    #[inline(never)]
    fn measure<T>(&self, poll: impl FnOnce() -> T) -> T {
        let cpu = cpu_time();
        if IS_INSIDE.replace(true) {
            return poll();
        }
        POLLS.set(POLLS.get().saturating_add(1));
        let period = self.period.load(Relaxed);
        let last = DEPARTURE.take().filter(|last| last.period == period);
        let thread = last.map_or_else(|| gettid().as_raw(), |last| last.thread);
        let gap = last.map(|last| {
            let now = usage();
            Gap {
                elapsed: last.at.elapsed(),
                cpu: cpu.saturating_sub(last.cpu),
                call_cost: last.call_cost,
                has_slept: now.sleeps != last.usage.sleeps,
                was_preempted: now.preemptions != last.usage.preemptions,
                has_faulted: now.faults != last.usage.faults,
            }
        });
        self.update(thread, gap, None);

        let result = poll();

        IS_INSIDE.set(false);
        let at = Instant::now();
        self.update(thread, None, Some(at));
        let usage = usage();
        let before = cpu_time();
        let cpu = cpu_time();
        let call_cost = cpu.saturating_sub(before);
        DEPARTURE.set(Some(Departure { period, thread, at, usage, call_cost, cpu }));
        result
    }

    fn update(&self, thread: i32, gap: Option<Gap>, left_at: Option<Instant>) {
        let mut pollers = lock(&self.pollers);
        let poller = pollers.entry(thread).or_default();
        gap.into_iter().for_each(|gap| poller.gaps.add(gap));
        poller.left_at = left_at;
    }

    fn look_at(&self, thread: i32) -> ThreadLook {
        let record = ThreadRecord::of(thread);
        let poller = lock(&self.pollers).get(&thread).copied();
        let since = |poller: Poller| poller.left_at.map_or(Duration::ZERO, |at| at.elapsed());
        ThreadLook { record, gaps: poller.unwrap_or_default().gaps, since_poll: poller.map(since) }
    }
}

/// Whose doings a look is to cover.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Subject {
    /// The client's threads, and the rank's messages.
    Client,
    /// The messages alone, since the program has exited.
    Messages,
    /// The same, but it has exited inside a handler, which will never return.
    Sending,
}

impl ProgressEngine {
    /// Turns the meter on or off. Only one thread calls this.
    pub fn switch_meter(&self, on: bool) {
        self.meter.switch(on);
        if on {
            // A client that rests would not see it.
            self.pshm.disarm(Reasons::NONE);
        }
    }

    /// A put, get or atomic on a neighbour's segment is a plain access, which nothing counts. This
    /// drops those segments from the page table, so that the next one shows as a page fault.
    pub fn expose_direct_access(&self) {
        let regions = self.transport.regions;
        let attached = (0..).zip(regions.attached()).filter(|(rank, _)| *rank != regions.rank);
        let created = regions.mapped_from_neighbours();
        for view in attached.map(|(_, view)| view).chain(created.iter().map(|it| &it.view)) {
            if let Some(start) = NonNull::new(view.local as *mut libc::c_void) {
                // SAFETY: another rank's segment is a shared mapping, which is permanent or is held
                // above. The advice leaves the contents of such a mapping as they are.
                let _ = unsafe { madvise(start, view.len, MmapAdvise::MADV_DONTNEED) };
            }
        }
    }

    pub fn look_at(&self, subject: Subject) -> Look {
        let transport = self.transport;
        let counters = self.counters();
        let sum = |names: &[&str]| -> u64 {
            let counts = counters.iter().flat_map(|(_, counts)| counts);
            counts.filter(|(name, _)| names.contains(name)).map(|(_, count)| count).sum()
        };
        let is_sending = !self.net.is_delivered()
            || transport.needs_retry()
            || self.devices.has_unfinished()
            || !transport.waiting_for().is_empty();
        let is_handling = subject != Subject::Sending
            && !(transport.is_drained(Class::Request) && transport.is_drained(Class::Reply));
        let threads = if subject == Subject::Client { client_threads() } else { Vec::new() };
        let runs_handlers =
            self.arrangement.mode == Progress::Handlers && self.doorbell.has_thread();
        Look {
            at: Duration::from_nanos(self.platform.now()),
            operations: sum(&OPERATIONS) + self.collectives.count_calls(),
            messages: sum(&MESSAGES),
            has_work_in_flight: is_sending || is_handling,
            serves_unaided: runs_handlers || subject != Subject::Client,
            threads: threads.into_iter().map(|it| (it, self.meter.look_at(it))).collect(),
        }
    }
}
