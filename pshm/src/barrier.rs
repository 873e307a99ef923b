//! A barrier for a few neighbours in one cache line.
//!
//! Each rank has a word in which it marks the last barrier that it has reached. So a barrier costs
//! a rank one store, where messages would cost it a send to each of the others. A word is
//! written by one thread of its own rank at a time, and read by anyone.

use std::sync::atomic::Ordering::{Acquire, SeqCst};

use crate::sync::AtomicU64;

/// A rank's position: how many barriers it has reached, and its own name for the last of them.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Mark(pub u64);

impl Mark {
    /// The mark after this one.
    #[inline(always)]
    pub fn next(self, name: u32) -> Self {
        Self(u64::from(self.count().wrapping_add(1)) << 32 | u64::from(name))
    }

    /// The name that its rank gave the barrier.
    pub fn name(self) -> u32 {
        self.0 as u32
    }

    #[inline(always)]
    fn count(self) -> u32 {
        (self.0 >> 32) as u32
    }

    /// A rank that gives the same barrier another name has not reached it.
    #[inline(always)]
    fn has_reached(self, goal: Self) -> bool {
        self == goal || self.count().wrapping_sub(goal.count()) as i32 > 0
    }
}

/// Valid when all zero.
#[repr(C, align(128))]
#[cfg_attr(test, derive(Default))]
pub struct SharedBarrier([AtomicU64; Self::RANKS]);

impl SharedBarrier {
    /// The most ranks that it serves.
    pub const RANKS: usize = 8;

    /// Marks `rank`'s arrival. Returns whether all `size` ranks have now arrived, which is true for
    /// at least the last of them.
    #[inline(always)]
    pub fn arrive(&self, rank: usize, mark: Mark, size: usize) -> bool {
        self.0[rank].swap(mark.0, SeqCst);
        #[cfg(test)]
        crate::sync::fence(SeqCst); // Loom does not order sequentially consistent accesses.
        self.0[..size].iter().all(|word| Mark(word.load(SeqCst)).has_reached(mark))
    }

    /// Those of the first `size` ranks that have not reached `mark`.
    #[inline(always)]
    pub fn missing(&self, mark: Mark, size: usize) -> impl Iterator<Item = usize> {
        (0..size).filter(move |rank| !self.mark(*rank).has_reached(mark))
    }

    /// Those of the first `size` ranks that are at `mark`'s barrier, with their names for it.
    pub fn present(&self, mark: Mark, size: usize) -> impl Iterator<Item = (usize, u32)> {
        let marks = (0..size).map(|rank| (rank, self.mark(rank)));
        marks.filter(move |(_, it)| it.count() == mark.count()).map(|(rank, it)| (rank, it.name()))
    }

    #[inline(always)]
    fn mark(&self, rank: usize) -> Mark {
        Mark(self.0[rank].load(Acquire))
    }
}
