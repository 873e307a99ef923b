//! What the progress thread does next.
//!
//! | State | Doorbell | What it does |
//! |---|---|---|
//! | standby | off | the client is polling: it only looks in, ever more rarely, or when the alarm rings |
//! | active | off | serves messages, and spins a little after the last if it has a processor |
//! | asleep | armed | waits to be rung |
//!
//! Without standby, every sender would pay for a waking that only steals the client's processor.
//!
//! The *alarm* ends standby promptly. An idle client keeps putting a timer off, which therefore rings
//! soon after it has gone to compute. The thread then takes a short nap, to see whether it has.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use super::brief_spin;
use super::tuning::{ABSENCE, LONG_SPIN, LONGEST_NAP, NAP_SHARE, RETRY, WAKE};
use crate::platform::Nanos;

#[derive(Default)]
pub struct Alarm {
    deadline: AtomicU64,
    /// Whether the progress thread is in standby, and wants to hear it.
    is_wanted: AtomicBool,
}

impl Alarm {
    /// For an idle client: the time for which to set the timer, if it would soon ring.
    pub fn postpone(&self, now: Nanos) -> Option<Nanos> {
        let is_due =
            self.is_wanted.load(Relaxed) && self.deadline.load(Relaxed) <= now + WAKE.get();
        is_due.then(|| {
            self.deadline.store(now + ABSENCE.get(), Relaxed);
            ABSENCE.get()
        })
    }
}

/// What the thread found on one pass.
#[derive(Debug, Clone, Copy)]
pub struct Look {
    pub now: Nanos,
    /// Whether a client has polled since the last.
    pub client_has_polled: bool,
    pub has_worked: bool,
    /// Whether work waits for a peer to make room or a thread to let go, which rings no doorbell.
    pub needs_retry: bool,
    /// Whether a GPU may leave work at any moment. It rings no doorbell either, and then waits.
    pub watches_gpu: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Next {
    Look,
    Yield,
    /// Sleep for this long with the doorbell off.
    StandBy(Nanos),
    /// Arm the doorbell, and sleep for at most this long.
    Sleep(Nanos),
}

/// The progress thread's state.
pub struct Standby<'a> {
    /// None where a rank that computes owes no prompt answers, or could not give them.
    alarm: Option<&'a Alarm>,
    has_processor: bool,
    last_work: Nanos,
    watched_gpu: bool,
    /// When it last began to stand by, if it still does.
    since: Option<Nanos>,
    /// When it last had to arm the doorbell.
    armed_at: Nanos,
    /// The last of the alarm's deadlines that has rung.
    heard: Nanos,
    /// The alarm is left unset until this time.
    silent_until: Nanos,
}

impl<'a> Standby<'a> {
    pub fn new(alarm: Option<&'a Alarm>, has_processor: bool, now: Nanos) -> Self {
        Self {
            alarm,
            has_processor,
            last_work: now,
            watched_gpu: false,
            since: None,
            armed_at: now,
            heard: 0,
            silent_until: 0,
        }
    }

    pub fn next(&mut self, look: Look) -> Next {
        let Look { now, needs_retry, watches_gpu, .. } = look;
        if watches_gpu && !self.watched_gpu {
            self.last_work = now;
        }
        self.watched_gpu = watches_gpu;
        if look.client_has_polled {
            let nap = self.standby_nap(now);
            return Next::StandBy(if watches_gpu { WAKE.get() } else { nap });
        }
        if let (Some(_), Some(alarm)) = (self.since.take(), self.alarm) {
            alarm.is_wanted.store(false, Relaxed);
        }
        if look.has_worked {
            self.last_work = now;
            Next::Look
        } else if watches_gpu {
            let spin = if self.has_processor { LONG_SPIN.get() } else { brief_spin() };
            if now - self.last_work < spin { Next::Yield } else { Next::Sleep(WAKE.get()) }
        } else if (self.has_processor || needs_retry) && now - self.last_work < brief_spin() {
            Next::Yield
        } else if needs_retry {
            Next::Sleep(RETRY.get())
        } else {
            // A sender can miss the doorbell only just as it is armed, so later looks grow rare.
            Next::Sleep(((now - self.armed_at) * NAP_SHARE.get()).max(RETRY.get()))
        }
    }

    /// The doorbell was not armed as the thread wanted, and now is.
    pub fn note_armed(&mut self, now: Nanos) {
        self.armed_at = now;
    }

    /// A nap in standby was cut short, so the client may have left work.
    pub fn note_woken(&mut self, now: Nanos) {
        self.since = Some(now);
    }

    fn standby_nap(&mut self, now: Nanos) -> Nanos {
        let is_new = self.since.is_none();
        let so_far = now - *self.since.get_or_insert(now);
        // The poll that begins standby may have been the client's last, and too brief to set the alarm.
        if let Some(alarm) = self.alarm
            && self.may_have_left(alarm, is_new, now)
        {
            return WAKE.get();
        }
        // Each look costs the client microseconds, and it takes two to see that it has gone.
        (so_far / NAP_SHARE.get()).min(LONGEST_NAP.get() / 2).max(RETRY.get())
    }

    fn may_have_left(&mut self, alarm: &Alarm, is_new: bool, now: Nanos) -> bool {
        let deadline = alarm.deadline.load(Relaxed);
        let has_rung = deadline <= now && std::mem::replace(&mut self.heard, deadline) != deadline;
        let is_wanted = now >= self.silent_until;
        alarm.is_wanted.store(is_wanted, Relaxed);
        let may_have_left = is_wanted && (is_new || has_rung);
        if may_have_left {
            // A client that keeps coming back at once pays for a few rings, and then for no more
            // wakings than the looks of standby would cost it.
            let forgiven = now.saturating_sub(LONGEST_NAP.get());
            self.silent_until = self.silent_until.max(forgiven) + 2 * RETRY.get();
        }
        may_have_left
    }
}
