//! Where each element of a distributed array is.

use std::ops::Range;

use crate::Rank;

/// How the elements of a [`DistArray`](crate::DistArray) are dealt to the members of its team.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Distribution {
    /// In runs of `len / members`, rounded up. The last members may have fewer, or none.
    Block,
    /// One at a time: element `i` is on member `i % members`.
    Cyclic,
}

#[derive(Debug, Clone, Copy)]
pub struct Layout {
    pub len: usize,
    distribution: Distribution,
    /// The length of a block, or the number of members.
    divisor: usize,
}

impl Layout {
    pub fn new(len: usize, distribution: Distribution, members: Rank) -> Self {
        let divisor = match distribution {
            Distribution::Block => len.div_ceil(members as usize).max(1),
            Distribution::Cyclic => members as usize,
        };
        Self { len, distribution, divisor }
    }

    /// The owner of an element, and its offset there.
    #[inline(always)]
    pub fn locate(&self, index: usize) -> (Rank, usize) {
        let (quotient, remainder) = if self.divisor.is_power_of_two() {
            (index >> self.divisor.trailing_zeros(), index & (self.divisor - 1))
        } else {
            (index / self.divisor, index % self.divisor)
        };
        match self.distribution {
            Distribution::Block => (quotient as Rank, remainder),
            Distribution::Cyclic => (remainder as Rank, quotient),
        }
    }

    /// The distance between the indices of one member's elements.
    pub fn stride(&self) -> usize {
        match self.distribution {
            Distribution::Block => 1,
            Distribution::Cyclic => self.divisor,
        }
    }

    pub fn indices(&self, rank: Rank) -> impl ExactSizeIterator<Item = usize> + use<> {
        let edge = |rank: usize| rank.saturating_mul(self.divisor).min(self.len);
        let range = match self.distribution {
            Distribution::Block => edge(rank as usize)..edge(rank as usize + 1),
            Distribution::Cyclic => rank as usize..self.len,
        };
        range.step_by(self.stride())
    }

    pub fn local_len(&self, rank: Rank) -> usize {
        self.indices(rank).len()
    }

    /// For each member that has elements in `range`, the index of the first and their number.
    pub fn runs(&self, range: Range<usize>) -> Vec<(usize, usize)> {
        let (Range { start, end }, divisor) = (range, self.divisor);
        match self.distribution {
            _ if start == end => Vec::new(),
            Distribution::Block => (start / divisor..end.div_ceil(divisor))
                .map(|block| (start.max(block * divisor), end.min((block + 1) * divisor)))
                .map(|(first, end)| (first, end - first))
                .collect(),
            Distribution::Cyclic => (start..end.min(start + divisor))
                .map(|first| (first, (end - first).div_ceil(divisor)))
                .collect(),
        }
    }
}

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn every_element_has_one_place_and_one_run(
        len in 0..70usize, members in 1..10u32, is_block: bool, ends in [0..70usize, 0..70usize],
    ) {
        let distribution = if is_block { Distribution::Block } else { Distribution::Cyclic };
        let layout = Layout::new(len, distribution, members);
        assert_eq!((0..members).map(|rank| layout.local_len(rank)).sum::<usize>(), len);
        for rank in 0..members {
            for (offset, index) in layout.indices(rank).enumerate() {
                assert_eq!(layout.locate(index), (rank, offset));
            }
        }
        let range = ends[0].min(ends[1]).min(len)..ends[0].max(ends[1]).min(len);
        let mut covered = Vec::new();
        for (first, count) in layout.runs(range.clone()) {
            let run = (first..).step_by(layout.stride()).take(count);
            assert!(run.clone().all(|index| layout.locate(index).0 == layout.locate(first).0));
            covered.extend(run);
        }
        covered.sort_unstable();
        assert_eq!(covered, Vec::from_iter(range));
    }
}
