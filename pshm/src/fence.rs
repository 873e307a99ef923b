//! A full memory fence between two threads, for which only one of them pays.
//!
//! Two threads that each store and then load what the other stored need a fence between the two
//! steps, or both may read old values. Where one side runs for every record and the other rarely,
//! the frequent side calls [`light`], which costs nothing. The rare side calls [`heavy`], which is
//! `membarrier(2)`: the kernel fences every running thread in scope, and a thread that is not
//! running was fenced when it stopped.
//!
//! An old kernel may lack the call, and a sandbox may forbid it, even from the middle of a run. Within
//! one process, the rare side then stops each of the other threads in turn, by taking its processor.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release, SeqCst};

use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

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
#[must_use]
pub fn heavy(scope: Scope) -> bool {
    crate::sync::fence(SeqCst);
    cfg!(test)
        || match scope {
            Scope::Process => {
                membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED) || displace_threads().is_some()
            }
            Scope::Host => membarrier(libc::MEMBARRIER_CMD_GLOBAL_EXPEDITED),
        }
}

/// Runs for a moment on each processor that a thread of this process last used. A thread that was
/// running there has then been switched out, which fences it, and so has one that moved meanwhile.
#[cold]
fn displace_threads() -> Option<()> {
    // A listing can leave a thread out if another ends during it, but then the next one differs.
    let mut threads = list_threads()?;
    loop {
        let again = list_threads()?;
        if again == threads {
            break;
        }
        threads = again;
    }
    let mut processors = BTreeSet::new();
    for thread in threads {
        match std::fs::read(thread.join("stat")) {
            Ok(stat) => _ = processors.insert(last_processor(&stat)?),
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) => {}
            Err(_) => return None,
        }
    }
    let this_thread = Pid::from_raw(0);
    let allowed = sched_getaffinity(this_thread).ok()?;
    let visited = processors.into_iter().try_for_each(|processor| {
        let mut only = CpuSet::new();
        only.set(processor)?;
        sched_setaffinity(this_thread, &only)
    });
    visited.and(sched_setaffinity(this_thread, &allowed)).ok()
}

fn list_threads() -> Option<Vec<std::path::PathBuf>> {
    std::fs::read_dir("/proc/self/task").ok()?.map(|entry| Some(entry.ok()?.path())).collect()
}

/// Field 39 of a thread's `stat` file. The second field is its name, which may hold anything.
fn last_processor(stat: &[u8]) -> Option<usize> {
    let after_name = stat.rsplit(|byte| *byte == b')').next()?;
    str::from_utf8(after_name).ok()?.split_whitespace().nth(39 - 3)?.parse().ok()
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
