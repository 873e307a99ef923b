//! The soft limit on open descriptors.

use std::sync::atomic::{AtomicU64, Ordering};

use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// Descriptors that a reservation leaves for the program's own use.
const SPARE: u64 = 256;

/// Raises the soft limit on open descriptors to `wanted`, or as near as the hard limit allows.
/// Returns the limit now in force.
pub fn raise_descriptor_limit(wanted: u64) -> u64 {
    let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) else { return wanted };
    let raised = wanted.min(hard);
    let done = raised > soft && setrlimit(Resource::RLIMIT_NOFILE, raised, hard).is_ok();
    if done { raised } else { soft }
}

/// Makes room for `count` more descriptors, beyond those that are open and those that earlier
/// calls reserved. Returns the limit now in force, which the hard limit may have kept too low.
///
/// A limit that is high enough is left alone, since a program that uses `select` relies on it.
pub fn reserve_descriptors(count: u64) -> u64 {
    static RESERVED: AtomicU64 = AtomicU64::new(0);
    let reserved = RESERVED.fetch_add(count, Ordering::Relaxed) + count;
    // Listing them takes one more, so a failure may mean that the limit has been reached.
    let open = std::fs::read_dir("/proc/self/fd")
        .map_or_else(|_| raise_descriptor_limit(0), |entries| entries.count() as u64);
    raise_descriptor_limit(open.saturating_add(reserved + SPARE))
}
