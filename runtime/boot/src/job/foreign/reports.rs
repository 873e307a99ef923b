//! Hang reports under another launcher. A signal to any rank asks for one, and rank 0 prints it.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

use crate::launch::report::Report;
use crate::message::Answer;
use crate::stdio::say;

/// How long ranks may go without one of them answering.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);

/// A launcher signals every rank, so requests that follow a report this closely are for the same one.
const ECHO: Duration = Duration::from_millis(500);

static SIGNALLED: OnceLock<EventFd> = OnceLock::new();

extern "C" fn on_signal(_: libc::c_int) {
    let errno = Errno::last();
    let _ = SIGNALLED.get().map(|event| event.write(1));
    errno.set();
}

/// Catches SIGUSR1, if it would otherwise kill the process. Gives a descriptor that is readable
/// until [`take_signal`].
pub fn catch_signal() -> Option<BorrowedFd<'static>> {
    let mut old = std::mem::MaybeUninit::uninit();
    // SAFETY: with no new action the call only fills `old`, which it does when it succeeds.
    let is_free = unsafe {
        libc::sigaction(libc::SIGUSR1, std::ptr::null(), old.as_mut_ptr()) == 0
            && old.assume_init().sa_sigaction == libc::SIG_DFL
    };
    let event =
        is_free.then(|| EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK));
    let event = event?.ok().map(|event| SIGNALLED.get_or_init(|| event))?;
    let action =
        SigAction::new(SigHandler::Handler(on_signal), SaFlags::SA_RESTART, SigSet::empty());
    // SAFETY: the handler makes one `write`.
    unsafe { sigaction(Signal::SIGUSR1, &action) }.ok().map(|_| event.as_fd())
}

/// Whether the signal has come since the last call.
pub fn take_signal() -> bool {
    SIGNALLED.get().is_some_and(|event| event.read().is_ok())
}

/// Rank 0's part.
#[derive(Default)]
pub struct Collector {
    /// The answers so far, and when to stop waiting for more.
    pending: Option<(Report, Instant)>,
    printed_at: Option<Instant>,
}

impl Collector {
    pub fn is_echo(&self) -> bool {
        self.printed_at.is_some_and(|then| then.elapsed() < ECHO)
    }

    /// Returns whether the ranks have to be asked, which they do not if a report is under way.
    pub fn begin(&mut self, size: u32) -> bool {
        let is_new = self.pending.is_none();
        self.pending.get_or_insert_with(|| {
            let mut report = Report::default();
            report.awaited.extend(0..size);
            (report, Instant::now() + ANSWER_TIMEOUT)
        });
        is_new
    }

    pub fn add(&mut self, rank: u32, answer: &Answer) {
        let Some((report, deadline)) = &mut self.pending else { return };
        if report.answer(rank, answer) {
            *deadline = Instant::now() + report.patience(ANSWER_TIMEOUT);
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.pending.as_ref().map(|(_, deadline)| *deadline)
    }

    /// Prints the report if it is due, and says whether it did.
    pub fn print(&mut self, now: Instant) -> bool {
        let Some((report, _)) = self.pending.take_if(|(_, due)| *due <= now) else { return false };
        say(&format!("what the ranks are waiting for:\n  {}", report.merge().join("\n  ")));
        self.printed_at = Some(now);
        true
    }
}
