//! What the layers need from outside: a clock, the scheduler, the launcher and a way to end the job.
//!
//! A rank has the real ones. Tests put a simulator in their place.

use std::os::fd::BorrowedFd;
use std::sync::LazyLock;
use std::sync::atomic::AtomicU32;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, ppoll};
use nix::time::ClockId;

/// A time since start-up, or a span of time, in nanoseconds.
pub type Nanos = u64;

/// The time since the host started, on which its ranks agree.
pub(crate) fn host_time() -> Nanos {
    let time = ClockId::CLOCK_MONOTONIC.now().expect("Linux has this clock");
    Duration::from(time).as_nanos() as Nanos
}

#[doc(hidden)]
pub trait Platform: Sync {
    /// Never 0.
    fn now(&self) -> Nanos {
        static STARTED: LazyLock<Instant> = LazyLock::new(Instant::now);
        STARTED.elapsed().as_nanos() as Nanos + 1
    }

    fn yield_now(&self) {
        std::thread::yield_now();
    }

    /// Sleeps until a descriptor is ready. Returns whether `limit` passed first.
    fn sleep(&self, watched: &mut [PollFd<'_>], limit: Duration) -> bool {
        // An error can only be a signal, which is a waking like any other.
        ppoll(watched, Some(limit.into()), None) == Ok(0)
    }

    /// Sleeps for at most `limit` while `word` holds `seen`. [`unpark_all`] ends it early.
    fn park(&self, word: &AtomicU32, seen: u32, limit: Duration) {
        park(word, seen, limit);
    }

    /// Sets the one alarm, whether or not it is set already.
    fn set_alarm(&self, _after: Nanos) {}

    /// Notes that the alarm has rung, if it has.
    fn hear_alarm(&self) {}

    /// Readable from when the alarm rings until it is heard or set again.
    fn alarm(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Readable when the launcher has an order.
    fn launcher(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Carries out the launcher's orders, which may end the process.
    fn obey_launcher(&self) {}

    /// Ends the job. This makes progress, so the caller holds no lock of the transport.
    fn fatal(&self, reason: &str) -> !;
}

/// What [`Platform::park`] does outside a simulation.
pub fn park(word: &AtomicU32, seen: u32, limit: Duration) {
    futex(word, libc::FUTEX_WAIT, seen, nix::sys::time::TimeSpec::from(limit).as_ref());
}

/// Wakes the threads that are parked on `word`, which the caller has changed.
pub fn unpark_all(word: &AtomicU32) {
    futex(word, libc::FUTEX_WAKE, i32::MAX as u32, std::ptr::null());
}

fn futex(word: &AtomicU32, op: i32, value: u32, limit: *const libc::timespec) {
    // SAFETY: the kernel only reads the word, and the time if there is one.
    unsafe {
        libc::syscall(libc::SYS_futex, word.as_ptr(), op | libc::FUTEX_PRIVATE_FLAG, value, limit)
    };
}
