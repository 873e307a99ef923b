//! Going through the indices of a box of cells, in row-major order.

use std::ops::Range;

/// Counts like an odometer. Its loops over axes are unrolled, so that it lives in registers.
#[derive(Debug, Clone)]
pub struct Indices<const N: usize> {
    /// At the end of a row, this is just past it.
    next: [isize; N],
    first: [isize; N],
    end: [isize; N],
}

impl<const N: usize> Indices<N> {
    #[inline]
    pub fn new(ranges: [Range<isize>; N]) -> Self {
        let first = ranges.each_ref().map(|range| range.start);
        let is_empty = ranges.iter().any(Range::is_empty);
        let end = if is_empty { first } else { ranges.map(|range| range.end) };
        Self { next: first, first, end }
    }

    /// The first index of each row.
    #[inline]
    pub fn of_rows(mut ranges: [Range<isize>; N]) -> Self {
        let last = &mut ranges[N - 1];
        last.end = last.end.min(last.start + 1);
        Self::new(ranges)
    }

    /// Moves to the start of the next row, if there is one.
    #[inline]
    fn start_next_row(&mut self) -> bool {
        let mut next = self.next;
        next[N - 1] = self.first[N - 1];
        for axis in (0..N - 1).rev() {
            next[axis] += 1;
            if next[axis] < self.end[axis] {
                self.next = next;
                return true;
            }
            next[axis] = self.first[axis];
        }
        false
    }
}

impl<const N: usize> Iterator for Indices<N> {
    type Item = [isize; N];

    #[inline]
    fn next(&mut self) -> Option<[isize; N]> {
        if self.next[N - 1] >= self.end[N - 1] {
            std::hint::cold_path();
            self.start_next_row().then_some(())?;
        }
        let index = self.next;
        self.next[N - 1] += 1;
        Some(index)
    }

    #[inline]
    fn size_hint(&self) -> (usize, Option<usize>) {
        let mut all = 1;
        let mut done = 0;
        for axis in 0..N {
            let len = self.end[axis] - self.first[axis];
            all *= len;
            done = done * len + self.next[axis] - self.first[axis];
        }
        let left = (all - done) as usize;
        (left, Some(left))
    }

    /// A plain loop along each row, which the compiler can vectorise.
    #[inline]
    fn fold<B, F: FnMut(B, [isize; N]) -> B>(mut self, mut total: B, mut op: F) -> B {
        loop {
            let mut index = self.next;
            for last in self.next[N - 1]..self.end[N - 1] {
                index[N - 1] = last;
                total = op(total, index);
            }
            if !self.start_next_row() {
                return total;
            }
        }
    }
}

impl<const N: usize> ExactSizeIterator for Indices<N> {}

#[cfg(test)]
proptest::proptest! {
    #[test]
    fn it_counts_as_nested_loops_do(ends in [-2..3isize, -2..3isize, -2..3isize], taken in 0..40usize) {
        let nested = (-1..ends[0])
            .flat_map(|z| (-1..ends[1]).flat_map(move |y| (-1..ends[2]).map(move |x| [z, y, x])));
        let mut indices = Indices::new(ends.map(|end| -1..end));
        let mut seen = Vec::from_iter(indices.by_ref().take(taken));
        assert_eq!(seen.len() + indices.len(), nested.clone().count());
        indices.for_each(|index| seen.push(index));
        assert_eq!(seen, Vec::from_iter(nested));
    }
}
