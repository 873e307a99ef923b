//! A full memory fence between two threads, for which only one of them pays.
//!
//! Two threads that each store and then load what the other stored need a fence between the two
//! steps, or both may read old values. Where one side runs for every record and the other rarely,
//! the frequent side calls [`light`], which costs nothing. The rare side calls [`heavy`], which is
//! `membarrier(2)`: the kernel fences every running thread in scope, and a thread that is not
//! running was fenced when it stopped.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Release, SeqCst};

use crate::sync::AtomicU64;

/// The threads that a heavy fence reaches.
#[derive(Clone, Copy)]
pub enum Scope {
    /// Those of this process.
    Process,
    /// Those of every process that has registered for it.
    Host,
}

fn membarrier(command: libc::c_int) -> bool {
    // SAFETY: the call takes no pointer.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
}

/// Returns whether heavy fences now reach this process. An old kernel or a sandbox may refuse.
pub fn register(scope: Scope) -> bool {
    membarrier(match scope {
        Scope::Process => libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED,
        Scope::Host => libc::MEMBARRIER_CMD_REGISTER_GLOBAL_EXPEDITED,
    })
}

/// The frequent side. To loom, both sides are ordinary fences.
#[inline(always)]
pub fn light() {
    if cfg!(test) { crate::sync::fence(SeqCst) } else { std::sync::atomic::compiler_fence(SeqCst) }
}

/// The rare side. Returns whether the kernel did it.
pub fn heavy(scope: Scope) -> bool {
    crate::sync::fence(SeqCst);
    cfg!(test)
        || membarrier(match scope {
            Scope::Process => libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED,
            Scope::Host => libc::MEMBARRIER_CMD_GLOBAL_EXPEDITED,
        })
}

/// Counts the heavy fences of a neighbourhood. Each interrupts every rank, so one serves all who
/// need one. Valid when all zero.
#[cfg_attr(test, derive(Default))]
pub struct HostFences {
    started: AtomicU64,
    finished: AtomicU64,
}

impl HostFences {
    /// The number of the first fence that will follow all that the caller has stored or seen.
    pub fn next(&self) -> u64 {
        // A write, so that whoever starts that fence synchronises with the caller.
        self.started.fetch_add(0, AcqRel) + 1
    }

    /// Whether that fence, or a later one, is complete.
    pub fn has_finished(&self, number: u64) -> bool {
        self.finished.load(Acquire) >= number
    }

    /// Runs a fence, if the kernel allows.
    pub fn run(&self) {
        let number = self.started.fetch_add(1, AcqRel) + 1;
        if heavy(Scope::Host) {
            self.finished.fetch_max(number, Release);
        }
    }
}
