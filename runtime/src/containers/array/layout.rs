//! Where each element of a distributed array is.

use std::ops::Range;

use crate::Rank;

/// How the elements of a [`DistArray`](crate::DistArray) are dealt to the members of its team.
///
/// ```
/// gasline::run(|world| {
///     let array = world.array::<u8>(10, gasline::Distribution::Cyclic)?;
///     assert_eq!(array.owner(7)?, 7 % world.size());
///     Ok(())
/// });
/// ```
///
/// # Errors
/// Members that give different ones for an array get [`Error::Mismatch`](crate::Error::Mismatch).
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Distribution {
    /// In runs of `len / members`, rounded up. The last members may have fewer, or none.
    Block,
    /// One at a time: element `i` is on member `i % members`.
    Cyclic,
}

/// Divides a number below 2^63 by multiplying and shifting, as Granlund and Montgomery showed.
#[derive(Debug, Clone, Copy)]
struct Divisor {
    value: usize,
    multiplier: u64,
    shift: u32,
}

impl Divisor {
    fn new(value: usize) -> Self {
        let shift = (value as u128).next_power_of_two().ilog2();
        let multiplier = ((1u128 << (63 + shift)) / value as u128 + 1) as u64;
        Self { value, multiplier, shift }
    }

    #[inline]
    fn divide(self, number: usize) -> usize {
        let product = u128::from((number as u64) << 1) * u128::from(self.multiplier);
        ((product >> 64) as usize).wrapping_shr(self.shift)
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Layout {
    pub len: usize,
    distribution: Distribution,
    /// The length of a block, or the number of members.
    divisor: Divisor,
}

/// Elements that are side by side on one member. Their indices are [`Layout::stride`] apart.
#[derive(Debug, Clone, Copy)]
pub struct Run {
    /// The index of the first.
    pub first: usize,
    pub count: usize,
}

/// Evenly spaced indices. Unlike with `step_by`, a loop over them and a slice is vectorised.
#[derive(Debug, Clone)]
pub struct Indices {
    next: usize,
    stride: usize,
    left: usize,
}

impl Indices {
    /// The next, for a caller that counts them itself.
    #[inline]
    pub fn step(&mut self) -> usize {
        let index = self.next;
        self.next = index.wrapping_add(self.stride);
        index
    }
}

impl Iterator for Indices {
    type Item = usize;

    #[inline]
    fn next(&mut self) -> Option<usize> {
        self.left = self.left.checked_sub(1)?;
        Some(self.step())
    }

    #[inline]
    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.left, Some(self.left))
    }
}

impl ExactSizeIterator for Indices {}

impl Layout {
    pub fn new(len: usize, distribution: Distribution, members: Rank) -> Self {
        let divisor = match distribution {
            Distribution::Block => len.div_ceil(members as usize).max(1),
            Distribution::Cyclic => members as usize,
        };
        Self { len, distribution, divisor: Divisor::new(divisor) }
    }

    /// The owner of an element, and its offset there.
    #[inline]
    pub fn locate(&self, index: usize) -> (Rank, usize) {
        let quotient = self.divisor.divide(index);
        let remainder = index - quotient * self.divisor.value;
        match self.distribution {
            Distribution::Block => (quotient as Rank, remainder),
            Distribution::Cyclic => (remainder as Rank, quotient),
        }
    }

    /// The owner of an element, and its offset there plus the owner's [`bias`](Self::bias). That saves
    /// a multiplication, for a caller that has taken the bias from each part's address.
    #[inline]
    pub fn locate_biased(&self, index: usize) -> (usize, usize) {
        let quotient = self.divisor.divide(index);
        match self.distribution {
            Distribution::Block => (quotient, index),
            Distribution::Cyclic => (index - quotient * self.divisor.value, quotient),
        }
    }

    #[inline]
    pub fn bias(&self, rank: usize) -> usize {
        match self.distribution {
            Distribution::Block => rank * self.divisor.value,
            Distribution::Cyclic => 0,
        }
    }

    /// Gives `body` the layout, in a copy of its code for each distribution. So a loop in it tests
    /// the distribution only once.
    #[inline(always)]
    pub fn specialise<R>(self, body: impl FnOnce(Self) -> R) -> R {
        match self.distribution {
            Distribution::Block => body(Self { distribution: Distribution::Block, ..self }),
            Distribution::Cyclic => body(Self { distribution: Distribution::Cyclic, ..self }),
        }
    }

    /// The distance between the indices of one member's elements.
    #[inline]
    pub fn stride(&self) -> usize {
        match self.distribution {
            Distribution::Block => 1,
            Distribution::Cyclic => self.divisor.value,
        }
    }

    /// The indices of a member's elements.
    #[inline]
    pub fn indices(&self, rank: Rank) -> Indices {
        let rank = rank as usize;
        let divisor = self.divisor.value;
        match self.distribution {
            Distribution::Block => {
                let next = rank.saturating_mul(divisor).min(self.len);
                Indices { next, stride: 1, left: divisor.min(self.len - next) }
            }
            Distribution::Cyclic => {
                let left = self.len.saturating_sub(rank).div_ceil(divisor);
                Indices { next: rank, stride: divisor, left }
            }
        }
    }

    pub fn local_len(&self, rank: Rank) -> usize {
        self.indices(rank).len()
    }

    /// The elements in `range`, as a run for each member that has any.
    #[inline]
    pub fn runs(self, range: Range<usize>) -> impl Iterator<Item = Run> {
        let Range { start, end } = range;
        let divisor = self.divisor;
        let firsts_end = match self.distribution {
            Distribution::Block => end,
            Distribution::Cyclic => end.min(start + divisor.value),
        };
        let mut next = start;
        std::iter::from_fn(move || {
            let first = Some(next).filter(|first| *first < firsts_end)?;
            let count;
            match self.distribution {
                Distribution::Block => {
                    next = end.min((divisor.divide(first) + 1) * divisor.value);
                    count = next - first;
                }
                Distribution::Cyclic => {
                    next += 1;
                    count = divisor.divide(end - first - 1) + 1;
                }
            }
            Some(Run { first, count })
        })
    }
}

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn a_divisor_is_exact_on_both_sides_of_every_multiple(
        bits in 1..64u32, random: [usize; 2], near_a_power in -1..3isize,
    ) {
        let power = 1usize << (bits - 1);
        let value = match near_a_power {
            2 => power | random[0] >> (64 - bits),
            step => power.wrapping_add_signed(step).max(1),
        };
        let divisor = Divisor::new(value);
        for number in [random[1] >> 1, isize::MAX as usize, value, 0] {
            let multiple = number / value * value;
            for number in [number, multiple, multiple.saturating_sub(1)] {
                assert_eq!(divisor.divide(number), number / value, "{number} / {value}");
            }
        }
    }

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
                let rank = rank as usize;
                assert_eq!(layout.locate_biased(index), (rank, offset + layout.bias(rank)));
            }
        }
        let range = ends[0].min(ends[1]).min(len)..ends[0].max(ends[1]).min(len);
        let mut covered = Vec::new();
        for Run { first, count } in layout.runs(range.clone()) {
            let run = (first..).step_by(layout.stride()).take(count);
            assert!(run.clone().all(|index| layout.locate(index).0 == layout.locate(first).0));
            covered.extend(run);
        }
        covered.sort_unstable();
        assert_eq!(covered, Vec::from_iter(range));
    }
}
