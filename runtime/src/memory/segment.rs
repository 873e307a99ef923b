//! This rank's segment, from which allocations and boxes take their blocks.

use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use gasline_core::extension::lock;

use crate::Rank;
use crate::job::team::Common;
use crate::memory::pages::{Pages, zero};
use crate::raw::Runtime;

/// The low bits of an identity, which name the rank that made it.
const RANK_BITS: u32 = 20;

pub struct Memory {
    pages: Mutex<Pages>,
    serial: AtomicU64,
}

impl Memory {
    pub fn new(runtime: &'static Runtime, segment: Range<usize>, is_pinned: bool) -> Self {
        Self { pages: Pages::new(runtime, segment, !is_pinned).into(), serial: 1.into() }
    }

    /// A number that no other rank or call gets. It is not 0.
    pub fn new_id(&self, rank: Rank) -> u64 {
        self.serial.fetch_add(1, Relaxed) << RANK_BITS | u64::from(rank)
    }

    /// The rank that got `id` from [`new_id`](Self::new_id).
    #[inline]
    pub fn maker_of(id: u64) -> Rank {
        (id % (1 << RANK_BITS)) as Rank
    }

    /// Takes a zeroed block, or else returns the size of the largest that is free.
    pub fn take(&self, bytes: usize, align: usize) -> Result<Range<usize>, usize> {
        let mut pages = lock(&self.pages);
        let (block, to_zero) = pages.take(bytes, align).ok_or_else(|| pages.heap.largest_hole())?;
        drop(pages);
        // SAFETY: the block is in this rank's segment, and nobody else knows of it yet.
        to_zero.iter().for_each(|range| unsafe { zero(range) });
        Ok(block)
    }

    /// # Safety
    /// The block came from [`take`](Self::take), and no rank will use it again.
    pub unsafe fn give_back(&self, block: Range<usize>) {
        // SAFETY: the caller's promise.
        unsafe { lock(&self.pages).give_back(block) };
        Common::get().keeper.wake();
    }

    /// For the keeper. Returns whether any are left for later.
    pub fn return_unused_pages(&self) -> bool {
        lock(&self.pages).tick()
    }

    /// Stops giving pages back to the system, before a GPU may pin them.
    pub fn keep_pages(&self) {
        lock(&self.pages).are_returned = false;
    }
}
