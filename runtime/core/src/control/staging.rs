//! The shared memory in which a rank leaves copies of buffers for its neighbours to read.
//!
//! A copy is *lent* if its maker goes on without waiting for it to be read. The line before the copy
//! then counts its readers, each of which counts itself out, so no message has to come back.

use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex};

use gasline_pshm::{Neighbourhood, STAGING_BYTES, copy, copy_past_cache};

use crate::memory::Heap;
use crate::sync::lock;

/// The line before a lent copy.
const COUNT: usize = 64;

/// The most that is lent at once, which bounds how far a rank runs ahead of its readers. The rest of
/// the area is for copies whose makers wait.
const MOST_LENT: usize = STAGING_BYTES / 3;

pub(crate) struct Staging {
    pshm: &'static Neighbourhood,
    blocks: Mutex<Blocks>,
}

struct Blocks {
    free: Heap,
    /// Those that only their readers may still need.
    lent: Vec<Range<usize>>,
    lent_bytes: usize,
}

/// A copy in this rank's staging area.
pub(crate) struct Staged {
    staging: &'static Staging,
    block: Range<usize>,
    offset: usize,
    original: Range<usize>,
    pub is_lent: bool,
}

impl Staging {
    pub fn new(pshm: &'static Neighbourhood) -> Self {
        let blocks = Blocks { free: Heap::new(0..STAGING_BYTES), lent: Vec::new(), lent_bytes: 0 };
        Self { pshm, blocks: blocks.into() }
    }

    /// The readers that have yet to read the copy at `offset` in the area of the neighbour at `place`.
    fn readers(&self, place: usize, offset: usize) -> &AtomicU32 {
        // SAFETY: every offset here is that of a line after the first, and the area is never unmapped.
        unsafe { AtomicU32::from_ptr(self.pshm.staging(place).add(offset - COUNT).cast()) }
    }

    /// Frees the lent blocks that have been read.
    fn reclaim(&self, blocks: &mut Blocks) {
        let is_read = |block: &mut Range<usize>| {
            self.readers(self.pshm.index(), block.start + COUNT).load(Acquire) == 0
        };
        for block in blocks.lent.extract_if(.., is_read) {
            blocks.lent_bytes -= block.len();
            blocks.free.give_back(block);
        }
    }

    /// Copies `original`, if there is room for `purpose`. A copy that `is_streamed` bypasses the cache.
    ///
    /// # Safety
    /// `original` is readable.
    pub unsafe fn stage(
        &'static self,
        original: Range<usize>,
        purpose: Purpose,
        is_streamed: bool,
    ) -> Option<Arc<Staged>> {
        let lent_len = COUNT + original.len().next_multiple_of(COUNT);
        let mut blocks = lock(&self.blocks);
        let may_lend = |blocks: &Blocks| {
            purpose != Purpose::Offer && blocks.lent_bytes + lent_len <= MOST_LENT
        };
        // This is put off, since a line that its reader has just used is the slowest to write again.
        if !may_lend(&blocks) {
            self.reclaim(&mut blocks);
        }
        let is_lent = may_lend(&blocks);
        if purpose == Purpose::Lend && !is_lent {
            return None;
        }
        let block = blocks.free.take(if is_lent { lent_len } else { original.len() }, COUNT)?;
        let own = self.pshm.index();
        let mut offset = block.start;
        if is_lent {
            offset += COUNT;
            blocks.lent_bytes += block.len();
            self.readers(own, offset).store(0, Relaxed);
        }
        drop(blocks);
        let copy = if is_streamed { copy_past_cache } else { copy };
        // SAFETY: the caller's promise, and the destination has just been allocated.
        unsafe { copy(self.pshm.staging(own).add(offset), original.start as _, original.len()) };
        Some(Arc::new(Staged { staging: self, block, offset, original, is_lent }))
    }

    /// Where the neighbour at `place` has left `len` bytes, unless no copy can be at that `offset`.
    pub fn find(&self, place: usize, offset: usize, len: usize, is_lent: bool) -> Option<*mut u8> {
        let is_start = offset.is_multiple_of(COUNT) && (offset > 0 || !is_lent);
        let fits = offset.checked_add(len)? <= STAGING_BYTES;
        (is_start && fits).then(|| self.pshm.staging(place).wrapping_add(offset))
    }

    /// For a reader that has finished with a lent copy, which it has [found](Self::find).
    pub fn give_back(&self, place: usize, offset: usize) {
        self.readers(place, offset).fetch_sub(1, Release);
    }
}

/// What a copy is wanted for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    /// Its maker will wait until it has been read.
    Offer,
    /// It is worth making only if it can be lent.
    Lend,
    /// It is needed anyway, and is lent if it can be.
    Either,
}

impl Staged {
    pub fn is_copy_of(&self, original: &Range<usize>) -> bool {
        self.original == *original
    }

    /// Returns the offset at which one more reader is to find it.
    pub fn add_reader(&self) -> usize {
        if self.is_lent {
            self.staging.readers(self.staging.pshm.index(), self.offset).fetch_add(1, Relaxed);
        }
        self.offset
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        let mut blocks = lock(&self.staging.blocks);
        match self.is_lent {
            true => blocks.lent.push(self.block.clone()),
            false => blocks.free.give_back(self.block.clone()),
        }
    }
}
