//! What a waiting thread does when it has found nothing: spin, then yield too, and then sleep.
//!
//! A sleeper answers late, and a put wakes nobody. So a thread spins for long while no other wants
//! its processor.

use std::time::Duration;

use super::tuning::{LONG_SPIN, LONGEST_NAP, LOOKS, NAP_SHARE, SHORT_SPIN, SPIN_POLLS, WAKE};
use super::{Client, Host};
use crate::platform::Nanos;

/// How long a rank's waiting threads spin before they sleep. While they spin, they yield to any
/// other thread that wants the processor.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum WaitMode {
    /// For a quarter of a second on a processor that nothing else wants, and otherwise for 2 ms.
    #[default]
    Adaptive,
    /// For as long as the wait lasts.
    Spin,
    /// For 2 ms.
    SpinThenBlock,
    /// For 50 µs, which is about what it costs to sleep.
    Block,
}

impl WaitMode {
    /// How long a thread with a processor to itself spins.
    pub(crate) fn spin_time(self) -> Nanos {
        match self {
            Self::Adaptive => LONG_SPIN.get(),
            Self::Spin => Nanos::MAX,
            Self::SpinThenBlock => SHORT_SPIN.get(),
            Self::Block => WAKE.get(),
        }
    }
}

/// Looks for a neighbour's store for a moment, with no poll between looks. Returns whether it has come.
#[inline(always)]
pub fn look_briefly(client: &Client, mut has_come: impl FnMut() -> bool) -> bool {
    let mut looks = 0..if client.processor.is_shared() { 0 } else { LOOKS.get() };
    // The hint keeps a look from taking the line back from a neighbour that is about to write it.
    has_come()
        || looks.any(|_| {
            std::hint::spin_loop();
            has_come()
        })
}

/// What a thread is to do before its next poll.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Idle {
    Spin,
    Yield,
    /// Until it is woken, or for this long.
    Sleep(Duration),
}

/// The state of one wait. All zero is the start.
///
/// ```
/// # use gasline_core::raw::*;
/// # let runtime = Runtime::init(&Config::default())?;
/// let mut done = Event::new();
/// runtime.barrier(runtime.world(), &mut done)?;
/// let mut wait = Wait::default();
/// while !done.is_done() {
///     runtime.wait_step(&mut wait)?;
/// }
/// # runtime.finish()?;
/// # Ok::<(), gasline_core::Error>(())
/// ```
///
/// # Errors
///
/// A step gives [`InHandler`](crate::Error::InHandler) in a handler.
#[repr(C)]
#[derive(Debug, Default, Clone, Copy)]
pub struct Wait {
    /// The thread's [effort](Client::effort) when it began its present round of spinning. It is
    /// made odd, so that 0 can mean that the wait has not begun.
    round: u32,
    /// Odd if this thread has asked to be woken; the rest is the count of wakings at that time.
    pub(crate) ticket: u32,
    /// When its first round ended, or 0.
    pub(crate) since: Nanos,
}

impl Wait {
    pub(crate) const NEW: Self = Self { round: 0, ticket: 0, since: 0 };

    /// Call it before each poll. Returns whether that is the wait's first.
    #[inline]
    pub(crate) fn begin(&mut self, client: &Client) -> bool {
        let is_first = self.round == 0;
        if is_first {
            self.round = client.effort() | 1;
        }
        is_first
    }

    /// Whether it has made a whole round of empty polls.
    #[inline]
    pub(crate) fn has_spun(&self, client: &Client) -> bool {
        client.effort().wrapping_sub(self.round - 1) >= SPIN_POLLS.get() as u32
    }

    /// Whether it is time, after an empty poll, to read the clock and [`decide`](Self::decide).
    #[inline]
    pub(crate) fn is_due(&self, client: &Client) -> bool {
        self.has_spun(client) || client.processor.is_shared()
    }

    /// Ends a round of a wait that may spin for `spin_time` on a processor of its own.
    pub(crate) fn decide(
        &mut self,
        client: &Client,
        host: &Host,
        spin_time: Nanos,
        now: Nanos,
    ) -> Idle {
        if self.since == 0 {
            self.since = now;
        }
        client.note_idle();
        let waited = now - self.since;
        let must_hurry = spin_time != Nanos::MAX && client.processor.is_wanted(host, now);
        let spin_time = if must_hurry { spin_time.min(SHORT_SPIN.get()) } else { spin_time };
        if self.ticket == 0 && waited < spin_time {
            if !client.processor.is_shared() {
                self.round = client.effort() | 1;
            }
            return if client.processor.is_yield_due(now) { Idle::Yield } else { Idle::Spin };
        }
        // From now on each poll is a whole round.
        self.round = client.effort().wrapping_sub(SPIN_POLLS.get() as u32) | 1;
        client.note_sleep();
        // Naps are stretched when ranks are so many that their waking would fill the host.
        let crowding =
            (host.ranks as u64).div_ceil(NAP_SHARE.get() * host.processors.max(1) as u64);
        let nap = (waited / NAP_SHARE.get()).min(crowding * LONGEST_NAP.get());
        Idle::Sleep(Duration::from_nanos(nap))
    }
}
