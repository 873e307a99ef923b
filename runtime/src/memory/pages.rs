//! The free memory of this rank's segment, and giving its pages back to the system.

use std::ops::Range;

use gasline_core::extension::Heap;
use gasline_pshm::page_size;

/// A block of this size gives its pages back when it is freed.
const LARGE: usize = 256 << 10;

/// Smaller ones do so together: when they come to this much, and to that much for each hole to visit.
const SWEEP: (usize, usize) = (4 << 20, 16 << 10);

pub struct Pages {
    pub heap: Heap,
    /// While this holds, all free memory is zero. It does not where an adapter or a GPU may have
    /// pinned the pages, since that would go on using the old ones.
    pub are_returned: bool,
    /// How many more bytes of small blocks may be freed before a sweep.
    until_sweep: usize,
}

impl Pages {
    pub fn new(segment: Range<usize>, are_returned: bool) -> Self {
        Self { heap: Heap::new(segment), are_returned, until_sweep: SWEEP.0 }
    }

    /// Takes a block. Also returns how many of its first bytes may not be zero.
    pub fn take(&mut self, bytes: usize, align: usize) -> Option<(Range<usize>, usize)> {
        let (block, used) = self.heap.take(bytes, align)?;
        Some((block, if self.are_returned { 0 } else { used }))
    }

    /// # Safety
    /// The block came from [`take`](Self::take), and no rank will use it again.
    pub unsafe fn give_back(&mut self, block: Range<usize>) {
        self.heap.give_back(block.clone());
        if !self.are_returned {
            return;
        }
        let inner = if block.len() < LARGE { block.end..block.end } else { whole_pages(&block) };
        for edge in [block.start..inner.start, inner.end..block.end] {
            // SAFETY: the caller's promise.
            unsafe { (edge.start as *mut u8).write_bytes(0, edge.len()) };
            self.until_sweep = self.until_sweep.saturating_sub(edge.len());
        }
        // SAFETY: the caller's promise.
        self.are_returned = unsafe { discard(inner) };
        if self.until_sweep == 0 {
            // SAFETY: nobody uses a hole.
            let sweep = |hole: &Range<usize>| _ = unsafe { discard(whole_pages(hole)) };
            let holes = self.heap.holes_of(page_size()).inspect(sweep).count();
            self.until_sweep = SWEEP.0.max(holes * SWEEP.1);
        }
    }
}

fn whole_pages(range: &Range<usize>) -> Range<usize> {
    range.start.next_multiple_of(page_size())..range.end - range.end % page_size()
}

/// Returns whether the system has taken the pages, which then read as zeros.
///
/// # Safety
/// They are in the segment, and nobody uses them.
unsafe fn discard(pages: Range<usize>) -> bool {
    // SAFETY: the caller's promise.
    pages.is_empty()
        || unsafe { libc::madvise(pages.start as _, pages.len(), libc::MADV_REMOVE) } == 0
}
