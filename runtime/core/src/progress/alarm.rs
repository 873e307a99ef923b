//! Tells a progress thread in standby, promptly, that the client has stopped polling.
//!
//! A client that polls and finds nothing keeps putting a timer off, which costs it only idle time.
//! The timer thus rings soon after the client has gone to compute, and the thread then takes a short
//! nap to see whether it has. A client that is busy in the library, or soon back, makes the ring a
//! waste of its processor; after each such ring the alarm is left unset for twice as long.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use crate::platform::{Nanos, Platform};

/// The timer rings between half of this and all of it after the last idle poll.
const DELAY: Nanos = 120_000;

/// An absence this long repays the wakings.
const LONG_ABSENCE: Nanos = 1_000_000;

/// The least and the most time for which the alarm is left unset. A wasted ring is forgiven if it
/// is the first for as long as the most.
const PAUSES: (Nanos, Nanos) = (2_000_000, 32_000_000);

#[derive(Default)]
pub struct Alarm {
    deadline: AtomicU64,
    /// Whether the progress thread is in standby, and wants to hear it.
    is_watched: AtomicBool,
}

impl Alarm {
    /// For a client that is idle in the library.
    pub fn postpone(&self, platform: &dyn Platform, now: Nanos) {
        if self.is_watched.load(Relaxed) && self.deadline.load(Relaxed) <= now + DELAY / 2 {
            self.deadline.store(now + DELAY, Relaxed);
            platform.set_alarm(DELAY);
        }
    }
}

/// The progress thread's side of an [`Alarm`].
pub struct Watcher<'a> {
    alarm: &'a Alarm,
    /// The last deadline that has rung.
    heard: Nanos,
    /// When the thread last came to doubt that the client polls, until it sees that it does.
    doubt: Option<Nanos>,
    is_in_standby: bool,
    pause: Nanos,
    paused_until: Nanos,
}

impl<'a> Watcher<'a> {
    pub fn new(alarm: &'a Alarm) -> Self {
        Self { alarm, heard: 0, doubt: None, is_in_standby: false, pause: 0, paused_until: 0 }
    }

    /// The client has not polled since the thread last looked.
    pub fn note_absence(&mut self) {
        if std::mem::take(&mut self.is_in_standby) {
            self.alarm.is_watched.store(false, Relaxed);
        }
    }

    /// The client has. Returns whether it may have stopped since, and must be looked for soon.
    pub fn note_polls(&mut self, now: Nanos) -> bool {
        match self.doubt.take().map(|since| now - since) {
            Some(LONG_ABSENCE..) => (self.pause, self.paused_until) = (0, 0),
            Some(_) if now > self.paused_until + PAUSES.1 => {
                (self.pause, self.paused_until) = (0, now)
            }
            Some(_) => {
                self.pause = (2 * self.pause).clamp(PAUSES.0, PAUSES.1);
                self.paused_until = now + self.pause;
            }
            None => {}
        }
        let (deadline, is_wanted) = (self.alarm.deadline.load(Relaxed), now >= self.paused_until);
        let has_rung = deadline <= now && std::mem::replace(&mut self.heard, deadline) != deadline;
        self.alarm.is_watched.store(is_wanted, Relaxed);
        self.doubt = (has_rung && is_wanted).then_some(now);
        // The poll that begins standby may have been the client's last, and too brief to set it.
        let is_new = !std::mem::replace(&mut self.is_in_standby, true);
        is_wanted && (is_new || has_rung)
    }
}
