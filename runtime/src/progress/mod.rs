//! Making progress: polling, waiting, and the thread that does both when the client does neither.

mod poll;
mod sleep;
mod thread;
mod wait;

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Condvar, Mutex};
use std::time::Instant;

use crossbeam_utils::CachePadded;
use gasline_boot::Progress;

pub(crate) use self::poll::Scope;
pub use self::wait::Wait;
use crate::Rank;
use crate::sync::lock;

/// What the client's threads and the progress thread tell each other.
pub(crate) struct Shared {
    pub mode: Progress,
    /// The processors that the job has on this host.
    cpus: Vec<usize>,
    /// Whether ranks outnumber those, so that spinning may keep another rank from running.
    crowded: bool,
    /// Stretches the naps of waiting ranks when they are so many that waking would fill the host.
    nap_scale: u32,
    /// Whether there is a processor for each progress thread as well.
    roomy: bool,
    started: Instant,
    has_thread: AtomicBool,
    stop: AtomicBool,
    /// Set by the client's polls and cleared by the progress thread, which stands by while it is.
    polled: CachePadded<AtomicBool>,
    /// When a client last finished 256 polls with the network open.
    last_spin: CachePadded<AtomicU64>,
    /// Set by a thread that is about to park, and cleared by whoever wakes it.
    wake_wanted: AtomicBool,
    /// Counts wakings. Written under `parking`.
    generation: AtomicU32,
    parking: Mutex<()>,
    parked: Condvar,
    /// What threads are blocked on, where nothing else records it, for a hang report.
    pub notes: Mutex<Vec<(&'static str, Rank)>>,
}

impl Shared {
    pub fn new(mode: Progress, ranks_on_host: usize, cpus: Vec<usize>) -> Self {
        Self {
            mode,
            crowded: ranks_on_host > cpus.len(),
            nap_scale: ranks_on_host.div_ceil(8 * cpus.len().max(1)) as u32,
            roomy: 2 * ranks_on_host <= cpus.len(),
            cpus,
            started: Instant::now(),
            has_thread: AtomicBool::new(false),
            stop: AtomicBool::new(false),
            polled: CachePadded::default(),
            last_spin: CachePadded::default(),
            wake_wanted: AtomicBool::new(false),
            generation: AtomicU32::new(0),
            parking: Mutex::new(()),
            parked: Condvar::new(),
            notes: Mutex::default(),
        }
    }

    #[inline(always)]
    pub fn has_thread(&self) -> bool {
        self.has_thread.load(Relaxed)
    }

    /// Whether this rank has left the job.
    pub fn has_stopped(&self) -> bool {
        self.stop.load(SeqCst)
    }

    pub fn is_crowded(&self) -> bool {
        self.crowded
    }

    #[inline(always)]
    pub fn note_poll(&self) {
        // A load first, so that threads which all poll do not fight over the line.
        if !self.polled.load(Relaxed) {
            self.polled.store(true, Relaxed);
        }
    }

    /// Nanoseconds since start-up, from 1.
    fn now(&self) -> u64 {
        self.started.elapsed().as_nanos() as u64 + 1
    }

    /// Tells parked threads that what they wait for may have come.
    #[inline(always)]
    fn wake_waiters(&self) {
        if self.wake_wanted.load(Relaxed) {
            self.wake_waiters_now();
        }
    }

    #[cold]
    fn wake_waiters_now(&self) {
        if self.wake_wanted.swap(false, SeqCst) {
            let parking = lock(&self.parking);
            self.generation.fetch_add(1, SeqCst);
            drop(parking);
            self.parked.notify_all();
        }
    }
}
