//! Signals, children and polling, for the launcher and its agents.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::time::{Duration, Instant};

use nix::poll::PollFlags;
use nix::sys::signal::{SigSet, SigmaskHow, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{Pid, getpid};

use super::inspect::{children, numbered_entries};
use super::protocol::Death;
use crate::{Result, error};

/// How long a sender is given to finish. Batch systems signal a job's processes one by one, and
/// `timeout` signals its child and then their group; each means a single signal.
pub const SIGNALLING_TIME: Duration = Duration::from_millis(20);

/// Signals that are read from a descriptor, so that no handler is needed.
pub struct Signals {
    fd: SignalFd,
    /// The calling thread's mask before, which children must be given back.
    pub old_mask: SigSet,
}

impl Signals {
    /// Blocks `signals` in this thread, and SIGPIPE too, so that a write just fails.
    pub fn take(signals: &[Signal]) -> Result<Self> {
        let set: SigSet = signals.iter().copied().collect();
        let failed = |cause| error!("cannot watch for signals: {cause}");
        let fd = SignalFd::with_flags(&set, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC);
        let fd = fd.map_err(failed)?;
        let old_mask = (set | Signal::SIGPIPE).thread_swap_mask(SigmaskHow::SIG_BLOCK);
        Ok(Self { fd, old_mask: old_mask.map_err(failed)? })
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }

    pub fn next(&self) -> Option<Signal> {
        Signal::try_from(self.fd.read_signal().ok()??.ssi_signo as i32).ok()
    }
}

pub fn is_ignored(signal: Signal) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and with no new action the call only reads.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal as i32, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

pub fn signal_name(number: i32) -> String {
    Signal::try_from(number).map_or_else(|_| format!("signal {number}"), |s| s.as_str().into())
}

/// What [`reap`] found.
pub enum Reaped {
    Child(Pid, Death),
    Running,
    NoChildren,
}

/// Collects `child`, or any child, without waiting.
pub fn reap(child: Option<Pid>) -> Reaped {
    let mut status = 0;
    // SAFETY: `status` is writable. nix's wrapper loses a death by a real-time signal.
    match unsafe { libc::waitpid(child.map_or(-1, Pid::as_raw), &mut status, libc::WNOHANG) } {
        0 => Reaped::Running,
        ..0 => Reaped::NoChildren,
        pid if libc::WIFSIGNALED(status) => {
            Reaped::Child(Pid::from_raw(pid), Death::Killed { signal: libc::WTERMSIG(status) })
        }
        pid => {
            Reaped::Child(Pid::from_raw(pid), Death::Exited { status: libc::WEXITSTATUS(status) })
        }
    }
}

/// Kills every descendant of this process, which must be a subreaper: as each generation dies, the
/// next becomes its children. Gives up on any that the kernel will not let go.
pub fn kill_descendants() {
    let deadline = Instant::now() + Duration::from_secs(10);
    while Instant::now() < deadline {
        match reap(None) {
            Reaped::Child(..) => {}
            Reaped::NoChildren => return,
            Reaped::Running => {
                for child in children(getpid()) {
                    let _ = kill(child, Signal::SIGKILL);
                }
                std::thread::sleep(Duration::from_millis(2));
            }
        }
    }
}

/// Closes what `exec` would, but for `keep`, so that a forked process holds open none of its
/// parent's pipes.
///
/// # Safety
/// The owners of those descriptors must never run again.
pub unsafe fn close_as_exec_would(keep: RawFd) {
    for fd in numbered_entries("/proc/self/fd").collect::<Vec<_>>() {
        // SAFETY: both calls accept any number, and the caller vouches for the owners.
        unsafe {
            if fd != keep && libc::fcntl(fd, libc::F_GETFD) == libc::FD_CLOEXEC {
                libc::close(fd);
            }
        }
    }
}

/// Descriptors to wait on, each with a tag that says what to do when it is ready.
pub struct PollSet<Tag> {
    fds: Vec<libc::pollfd>,
    tags: Vec<Tag>,
}

impl<Tag> PollSet<Tag> {
    pub fn new() -> Self {
        Self { fds: Vec::new(), tags: Vec::new() }
    }

    pub fn read(&mut self, fd: BorrowedFd<'_>, tag: Tag) {
        self.add(fd, PollFlags::POLLIN, tag);
    }

    /// Waits for room in `outbox`, if it has something to write.
    pub fn write(&mut self, outbox: &crate::link::Outbox, tag: Tag) {
        if !outbox.is_empty() {
            self.add(outbox.fd(), PollFlags::POLLOUT, tag);
        }
    }

    fn add(&mut self, fd: BorrowedFd<'_>, events: PollFlags, tag: Tag) {
        self.fds.push(libc::pollfd { fd: fd.as_raw_fd(), events: events.bits(), revents: 0 });
        self.tags.push(tag);
    }

    /// The tags of the descriptors that are ready by the earliest of `deadlines`.
    pub fn wait(mut self, deadlines: &[Option<Instant>]) -> Vec<Tag> {
        let millis = deadlines.iter().flatten().min().map_or(-1, |deadline| {
            let left = deadline.saturating_duration_since(Instant::now());
            left.as_micros().div_ceil(1000).min(i32::MAX as u128) as i32
        });
        // SAFETY: the pointer and count describe `fds`.
        unsafe { libc::poll(self.fds.as_mut_ptr(), self.fds.len() as libc::nfds_t, millis) };
        let ready = self.fds.iter().zip(self.tags).filter(|(fd, _)| fd.revents != 0);
        ready.map(|(_, tag)| tag).collect()
    }
}

/// Clears `deadline` and returns true if it has passed.
pub fn expire(deadline: &mut Option<Instant>, now: Instant) -> bool {
    deadline.take_if(|deadline| *deadline <= now).is_some()
}
