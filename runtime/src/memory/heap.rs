//! Which parts of a range of memory are free.

use std::collections::BTreeMap;
use std::ops::Range;

/// Blocks start and end on cache lines, so that no two share one.
const GRAIN: usize = 64;

pub struct Heap {
    /// The start and end of each hole. No two touch.
    holes: BTreeMap<usize, usize>,
    /// Nothing from here on has ever been given out, so it is zero and may have no pages yet.
    untouched: usize,
}

impl Heap {
    pub fn new(addresses: Range<usize>) -> Self {
        Self { holes: [(addresses.start, addresses.end)].into(), untouched: addresses.start }
    }

    /// Takes the lowest block that fits. Also returns how many of its first bytes may not be zero.
    pub fn take(&mut self, bytes: usize, align: usize) -> Option<(Range<usize>, usize)> {
        let bytes = bytes.max(1).checked_next_multiple_of(GRAIN)?;
        let (hole, block) = self.holes.iter().find_map(|(&start, &end)| {
            let first = start.checked_next_multiple_of(align.max(GRAIN))?;
            (end.checked_sub(first)? >= bytes).then(|| (start..end, first..first + bytes))
        })?;
        self.holes.remove(&hole.start);
        let rest = [(hole.start, block.start), (block.end, hole.end)];
        self.holes.extend(rest.into_iter().filter(|(start, end)| start < end));
        let used = self.untouched.clamp(block.start, block.end) - block.start;
        self.untouched = self.untouched.max(block.end);
        Some((block, used))
    }

    pub fn give_back(&mut self, block: Range<usize>) {
        let end = self.holes.remove(&block.end).unwrap_or(block.end);
        let before = self.holes.range(..block.start).next_back();
        let joined = before.filter(|(_, end)| **end == block.start);
        self.holes.insert(joined.map_or(block.start, |(start, _)| *start), end);
    }

    pub fn largest_hole(&self) -> usize {
        self.holes.iter().map(|(start, end)| end - start).max().unwrap_or(0)
    }
}

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn blocks_are_aligned_apart_and_all_come_back(
        steps in proptest::collection::vec((0..3000usize, 0..10u32, 0..8usize), 1..60),
    ) {
        let (mut heap, mut live) = (Heap::new(4096..20480), Vec::<Range<usize>>::new());
        let mut ever_used = [false; 20480];
        for (bytes, shift, victim) in steps {
            if victim < live.len() {
                heap.give_back(live.swap_remove(victim));
            }
            if let Some((block, used)) = heap.take(bytes, 1 << shift) {
                assert!(block.len() >= bytes && block.start % (1 << shift) == 0);
                assert!(live.iter().all(|old| old.end <= block.start || block.end <= old.start));
                assert!(!ever_used[block.start + used..block.end].contains(&true));
                ever_used[block.clone()].fill(true);
                live.push(block);
            }
        }
        live.into_iter().for_each(|block| heap.give_back(block));
        assert_eq!(heap.largest_hole(), 16384);
    }
}
