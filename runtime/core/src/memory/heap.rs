//! Which parts of a range of memory are free.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// Blocks start and end on cache lines, so that no two share one.
const GRAIN: usize = 64;

#[doc(hidden)]
pub struct Heap {
    /// The start and end of each hole. No two touch.
    holes: BTreeMap<usize, usize>,
    /// The length and start of each.
    by_length: BTreeSet<(usize, usize)>,
}

impl Heap {
    pub fn new(addresses: Range<usize>) -> Self {
        let mut heap = Self { holes: Default::default(), by_length: Default::default() };
        heap.add_hole(addresses);
        heap
    }

    fn add_hole(&mut self, hole: Range<usize>) {
        if !hole.is_empty() {
            self.holes.insert(hole.start, hole.end);
            self.by_length.insert((hole.len(), hole.start));
        }
    }

    /// Returns its end.
    fn remove_hole(&mut self, start: usize) -> Option<usize> {
        self.holes.remove(&start).inspect(|end| _ = self.by_length.remove(&(end - start, start)))
    }

    /// Takes a block from the smallest hole that it fits.
    pub fn take(&mut self, bytes: usize, align: usize) -> Option<Range<usize>> {
        let bytes = bytes.max(1).checked_next_multiple_of(GRAIN)?;
        let (hole, block) = self.holes_of(bytes).find_map(|hole| {
            let first = hole.start.checked_next_multiple_of(align.max(GRAIN))?;
            (hole.end.checked_sub(first)? >= bytes).then(|| (hole, first..first + bytes))
        })?;
        self.remove_hole(hole.start);
        self.add_hole(hole.start..block.start);
        self.add_hole(block.end..hole.end);
        Some(block)
    }

    /// Gives a block another size where it lies, if there is room after it.
    pub fn resize(&mut self, block: Range<usize>, bytes: usize) -> Option<Range<usize>> {
        let end = block.start.checked_add(bytes.max(1).checked_next_multiple_of(GRAIN)?)?;
        let limit = self.holes.get(&block.end).copied().unwrap_or(block.end);
        (end <= limit).then(|| {
            self.remove_hole(block.end);
            self.add_hole(end..limit);
            block.start..end
        })
    }

    pub fn give_back(&mut self, block: Range<usize>) {
        let end = self.remove_hole(block.end).unwrap_or(block.end);
        let before = self.holes.range(..block.start).next_back();
        let start = before.filter(|(_, end)| **end == block.start).map_or(block.start, |it| *it.0);
        self.remove_hole(start);
        self.add_hole(start..end);
    }

    /// The holes of at least `bytes`, from the smallest up.
    fn holes_of(&self, bytes: usize) -> impl Iterator<Item = Range<usize>> {
        self.by_length.range((bytes, 0)..).map(|&(len, start)| start..start + len)
    }

    /// The hole in which `address` lies, if it is free.
    pub fn hole_at(&self, address: usize) -> Option<Range<usize>> {
        let (&start, &end) = self.holes.range(..=address).next_back()?;
        (address < end).then_some(start..end)
    }

    pub fn largest_hole(&self) -> usize {
        self.by_length.last().map_or(0, |(len, _)| *len)
    }
}

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn blocks_are_aligned_apart_and_all_come_back(
        steps in proptest::collection::vec((0..3000usize, 0..10u32, 0..8usize), 1..60),
    ) {
        let mut heap = Heap::new(4096..20480);
        let mut live = Vec::<Range<usize>>::new();
        for (bytes, shift, victim) in steps {
            if victim < live.len() {
                heap.give_back(live.swap_remove(victim));
            }
            if let Some(block) = heap.take(bytes, 1 << shift) {
                assert!(block.len() >= bytes && block.start % (1 << shift) == 0);
                assert!(live.iter().all(|old| old.end <= block.start || block.end <= old.start));
                let resized = heap.resize(block.clone(), 3000 - bytes).unwrap_or(block);
                assert!(live.iter().all(|old| old.end <= resized.start || resized.end <= old.start));
                live.push(resized);
            }
        }
        live.into_iter().for_each(|block| heap.give_back(block));
        assert_eq!(heap.largest_hole(), 16384);
    }
}
