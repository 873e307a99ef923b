//! How the client's threads tell the progress thread whether it is needed.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use gasline_pshm::CachePadded;
use gasline_pshm::{Class, Neighbourhood, Reasons};

use super::watch::Watch;
use crate::platform::Platform;
use crate::policy::tuning::ABSENCE;

pub(crate) struct Doorbell {
    pshm: &'static Neighbourhood,
    has_thread: AtomicBool,
    pub watch: Watch,
    /// Set by the client's polls and cleared by the progress thread, which stands by while it is.
    polled: CachePadded<AtomicBool>,
}

impl Doorbell {
    pub fn new(pshm: &'static Neighbourhood) -> Self {
        Self {
            pshm,
            has_thread: AtomicBool::new(false),
            watch: Watch::new(),
            polled: CachePadded::default(),
        }
    }

    /// Whether a progress thread is running.
    #[inline]
    pub fn has_thread(&self) -> bool {
        self.has_thread.load(Relaxed)
    }

    /// Returns what it was.
    pub fn set_has_thread(&self, has_thread: bool) -> bool {
        self.has_thread.swap(has_thread, SeqCst)
    }

    #[inline]
    pub fn note_poll(&self) {
        // A load first, so that threads which all poll do not fight over the line.
        if !self.polled.load(Relaxed) {
            self.polled.store(true, Relaxed);
        }
    }

    /// Whether a client has polled since the last call.
    pub fn take_polled(&self) -> bool {
        self.polled.swap(false, Relaxed)
    }

    /// Work has been left that must be retried within a millisecond.
    #[inline]
    pub fn wake_for_retry(&self) {
        self.wake(Reasons::TIMER);
    }

    /// The conduit may have a new timer. A thread in standby looks in soon enough, and is left be.
    #[inline]
    pub fn wake_if_asleep(&self) {
        self.wake(Reasons::of(Class::System));
    }

    /// Either of those, for a client that has sent on `channel`. A waking now, by this call or by an
    /// answer, would interrupt its burst or its wait.
    #[inline]
    pub fn wake_soon(&self, platform: &dyn Platform, channel: usize, reason: Reasons) {
        if self.has_thread() && self.pshm.disarm(reason) {
            match platform.alarm() {
                Some(_) => {
                    // In this order, the thread always wakes afterwards and watches it again.
                    self.watch.remove(|(of, _)| of == channel);
                    platform.set_alarm(ABSENCE.get());
                }
                None => self.pshm.ring(self.pshm.index()),
            }
        }
    }

    #[inline]
    fn wake(&self, reason: Reasons) {
        if self.has_thread() {
            self.pshm.wake(self.pshm.index(), reason);
        }
    }

    /// Ends standby, for a client that will not poll. Returns whether there is a progress thread.
    pub fn hand_over(&self) -> bool {
        if self.has_thread() {
            self.polled.store(false, Relaxed);
            self.pshm.ring(self.pshm.index());
        }
        self.has_thread()
    }
}
