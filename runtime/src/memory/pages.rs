//! The free memory of this rank's segment, and giving its pages back to the system.
//!
//! A fresh page costs a fault, which takes many times as long as zeroing one that is there. So freed
//! memory keeps its pages for a while, in case the program is about to allocate again.

use std::ops::Range;

use gasline_core::extension::{Extension, Heap};
use gasline_pshm::page_size;
use rangemap::RangeMap;

use crate::raw::Runtime;

/// Pages go back when they have been free for this many of the keeper's ticks.
const KEPT_TICKS: u32 = 5;

/// They go back at once when they are over this part of the segment, since the program may be
/// making room for memory of another kind.
const KEPT_PART: usize = 16;

/// Freed memory that the program never touched has no pages, and zeroing it would make them. The
/// kernel is asked which pieces of this size have any.
const PIECE: usize = 256 << 10;

pub struct Pages {
    runtime: &'static Runtime,
    pub heap: Heap,
    /// Not where a GPU may have pinned the pages, since that would go on using the old ones.
    pub are_returned: bool,
    /// The free memory that may not be zero, with the tick in which it was freed.
    used: RangeMap<usize, u32>,
    used_bytes: usize,
    most_kept: usize,
    now: u32,
}

impl Pages {
    pub fn new(runtime: &'static Runtime, segment: Range<usize>, are_returned: bool) -> Self {
        Self {
            runtime,
            most_kept: segment.len() / KEPT_PART,
            heap: Heap::new(segment),
            are_returned,
            used: RangeMap::new(),
            used_bytes: 0,
            now: 0,
        }
    }

    /// Takes a block. Also returns the parts of it that the caller must zero.
    pub fn take(
        &mut self,
        bytes: usize,
        align: usize,
    ) -> Option<(Range<usize>, Vec<Range<usize>>)> {
        let block = self.heap.take(bytes, align)?;
        let mut to_zero = Vec::new();
        for (used, _) in self.used.overlapping(&block) {
            let used = used.start.max(block.start)..used.end.min(block.end);
            self.used_bytes -= used.len();
            let absent = if self.are_returned { absent_pieces(&used) } else { Vec::new() };
            let mut start = used.start;
            // A page that is absent may have been swapped out, and so is not known to be zero.
            // SAFETY: nobody knows of the block yet.
            let is_cleared =
                |pages: &_| unsafe { self.runtime.clear_pages(pages, pages) } == Some(true);
            for pages in absent.into_iter().filter(is_cleared) {
                to_zero.push(start..pages.start);
                start = pages.end;
            }
            to_zero.push(start..used.end);
        }
        self.used.remove(block.clone());
        Some((block, to_zero))
    }

    /// # Safety
    /// The block came from [`take`](Self::take), and no rank will use it again.
    pub unsafe fn give_back(&mut self, block: Range<usize>) {
        self.heap.give_back(block.clone());
        self.used_bytes += block.len();
        self.used.insert(block, self.now);
        if self.used_bytes > self.most_kept {
            self.return_pages(0);
        }
    }

    /// Gives back what has lain unused. Returns whether another tick is needed.
    pub fn tick(&mut self) -> bool {
        self.now = self.now.wrapping_add(1);
        self.return_pages(KEPT_TICKS);
        self.are_returned && self.used_bytes > 0
    }

    /// Leaves the memory that was freed at least `age` ticks ago zero, and with no pages of its own.
    fn return_pages(&mut self, age: u32) {
        if !self.are_returned {
            return;
        }
        let old = self.used.iter().filter(|(_, freed)| self.now.wrapping_sub(**freed) >= age);
        for used in Vec::from_iter(old.map(|(used, _)| used.clone())) {
            let hole = whole_pages(&self.heap.hole_at(used.start).expect("it is free"));
            // The pages at its ends may hold other free memory, or blocks that are in use.
            let first = (used.start - used.start % page_size()).max(hole.start);
            let pages = first..used.end.next_multiple_of(page_size()).min(hole.end);
            // SAFETY: nobody uses a hole.
            unsafe {
                if pages.is_empty() {
                    zero(&used);
                } else {
                    match self.runtime.clear_pages(&pages, &hole) {
                        Some(true) => {}
                        Some(false) => return self.are_returned = false,
                        None => {
                            self.used.insert(used, self.now.wrapping_sub(KEPT_TICKS));
                            continue;
                        }
                    }
                    zero(&(used.start..pages.start));
                    zero(&(pages.end..used.end));
                }
            }
            self.used_bytes -= used.len();
            self.used.remove(used);
        }
    }
}

fn whole_pages(range: &Range<usize>) -> Range<usize> {
    range.start.next_multiple_of(page_size())..range.end - range.end % page_size()
}

/// The runs of pieces in `range` of which most pages are not in memory.
fn absent_pieces(range: &Range<usize>) -> Vec<Range<usize>> {
    let mut runs = Vec::<Range<usize>>::new();
    let pages = whole_pages(range);
    if pages.len() < PIECE {
        return runs;
    }
    let mut is_present = vec![0u8; pages.len() / page_size()];
    // SAFETY: the vector has a byte for each page. A failure leaves them all absent, which is only slower.
    unsafe { libc::mincore(pages.start as _, pages.len(), is_present.as_mut_ptr()) };
    for (piece, start) in is_present.chunks(PIECE / page_size()).zip(pages.step_by(PIECE)) {
        if 2 * piece.iter().filter(|page| *page & 1 == 1).count() < piece.len() {
            let end = start + piece.len() * page_size();
            match runs.last_mut() {
                Some(run) if run.end == start => run.end = end,
                _ => runs.push(start..end),
            }
        }
    }
    runs
}

/// # Safety
/// The range is in the segment, and nobody uses it.
pub unsafe fn zero(range: &Range<usize>) {
    // SAFETY: the caller's promise.
    unsafe { (range.start as *mut u8).write_bytes(0, range.len()) }
}
