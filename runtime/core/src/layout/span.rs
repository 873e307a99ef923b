//! The shape of one side of a transfer.

use serde::{Deserialize, Serialize};

use super::{Piece, Run};

/// Equal elements of any size, evenly spaced. There is at least one, of at least one byte.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Span {
    pub address: usize,
    pub stride: isize,
    pub element: usize,
    pub count: usize,
}

/// The two sides of some elements.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Pair {
    pub local: Span,
    /// At the owner's own addresses.
    pub remote: Span,
}

impl Span {
    pub fn contiguous(address: usize, len: usize) -> Self {
        Self { address, stride: 0, element: len, count: 1 }
    }

    pub fn len(&self) -> usize {
        self.element * self.count
    }

    /// The address of an element.
    pub fn at(&self, index: usize) -> usize {
        self.address.wrapping_add_signed(self.stride.wrapping_mul(index as isize))
    }

    /// Whether it is well formed and all inside `segment`.
    pub fn lies_in(&self, segment: Piece) -> bool {
        let last = || {
            let reach = self.stride.checked_mul(self.count.checked_sub(1)?.try_into().ok()?)?;
            self.address.checked_add_signed(reach)
        };
        let is_inside = |address| segment.offset_of(address, self.element).is_some();
        self.element > 0 && is_inside(self.address) && last().is_some_and(is_inside)
    }

    /// The same bytes as one element, if they are side by side.
    pub fn flattened(self) -> Self {
        let is_dense = self.stride == self.element as isize;
        if is_dense { Self::contiguous(self.address, self.len()) } else { self }
    }

    /// This and `next` as one span, if `next` carries on its spacing.
    fn joined(self, next: Self) -> Option<Self> {
        let gap = next.address.wrapping_sub(self.at(self.count - 1)) as isize;
        let keeps_gap = |span: Self| span.count == 1 || span.stride == gap;
        (self.element == next.element && keeps_gap(self) && keeps_gap(next)).then_some(Self {
            stride: gap,
            count: self.count + next.count,
            ..self
        })
    }
}

/// Runs as the fewest pairs, since each costs a call to the driver. Offsets count from `origin`.
pub(crate) fn pairs(runs: impl Iterator<Item = Run>, origin: usize) -> Vec<Pair> {
    let mut pairs = Vec::<Pair>::new();
    for run in runs.filter(|run| run.len() > 0) {
        let Run { element, count, .. } = run;
        let local = Span { address: run.local as usize, stride: run.local_stride, element, count };
        // The range is checked later, so it may be nonsense.
        let address = origin.wrapping_add(run.offset);
        let remote = Span { address, stride: run.remote_stride, element, count };
        let joined = pairs.last().and_then(|last| {
            Some(Pair { local: last.local.joined(local)?, remote: last.remote.joined(remote)? })
        });
        if joined.is_some() {
            pairs.pop();
        }
        pairs.push(joined.unwrap_or(Pair { local, remote }));
    }
    pairs
}

/// Each span, and its place when all are packed side by side from `start`.
pub(crate) fn packed(spans: &[Span], start: usize) -> impl Iterator<Item = (Span, Span)> {
    spans.iter().scan(start, |address, span| {
        let span = span.flattened();
        let place = Span { address: *address, stride: span.element as isize, ..span };
        *address += span.len();
        Some((span, place))
    })
}
