//! Keeping shared memory out of core files.
//!
//! The kernel would allocate and write every page of it, in each rank that maps it. So all of it is
//! left out, and a crash handler puts back the pages of the rank's own segments that exist.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crate::memory::page_size;

/// Each stretch that is put back splits a mapping, and a process may have about 65,000 of those.
const MOST_STRETCHES: usize = 8192;

/// Starts and lengths. A signal handler reads them, so there is no lock.
static OWN: [[AtomicUsize; 2]; 256] = [const { [const { AtomicUsize::new(0) }; 2] }; _];

fn advise(address: usize, len: usize, advice: i32) {
    // SAFETY: this advice changes only what a core file holds.
    unsafe { libc::madvise(address as *mut _, len, advice) };
}

pub(crate) fn leave_out(address: usize, len: usize) {
    advise(address, len, libc::MADV_DONTDUMP);
}

/// Marks whole pages of shared memory as this rank's own, until it is dropped.
#[derive(Debug)]
pub struct OwnPages(Option<&'static [AtomicUsize; 2]>);

impl OwnPages {
    /// Past a few hundred ranges, further ones are dumped whole.
    pub fn new(address: usize, len: usize) -> Self {
        let is_claimed = |[start, _]: &&[AtomicUsize; 2]| {
            start.compare_exchange(0, address, AcqRel, Relaxed).is_ok()
        };
        let slot = OWN.iter().find(is_claimed);
        match slot {
            Some([_, length]) => length.store(len, Release),
            None => advise(address, len, libc::MADV_DODUMP),
        }
        Self(slot)
    }
}

impl Drop for OwnPages {
    fn drop(&mut self) {
        self.0.into_iter().flatten().rev().for_each(|word| word.store(0, Release));
    }
}

/// Puts those [`OwnPages`] that are in memory into a core file. A signal handler may call it.
pub fn dump_used_pages() {
    for [start, len] in &OWN {
        let len = len.load(Acquire);
        let start = start.load(Acquire);
        let step = len.div_ceil(MOST_STRETCHES).max(1).next_multiple_of(page_size());
        for offset in (0..len).step_by(step) {
            let address = start + offset;
            let len = step.min(len - offset);
            if is_used(address, len) {
                advise(address, len, libc::MADV_DODUMP);
            }
        }
    }
}

fn is_used(address: usize, len: usize) -> bool {
    let mut pages = [0u8; 256];
    let most = pages.len() * page_size();
    (0..len).step_by(most).any(|offset| {
        let first = (address + offset) as *mut _;
        let len = most.min(len - offset);
        // SAFETY: it writes a byte for each page, and there is room for them.
        let found = unsafe { libc::mincore(first, len, pages.as_mut_ptr()) } == 0;
        found && pages.iter().any(|page| page & 1 != 0)
    })
}
