//! Strided and vector transfers. Both come down to runs of equal, evenly spaced elements.

use super::{MAX_PACKED_ELEMENT, Piece, Run};
use crate::{Error, Result};

/// The most elements in one run, so that a long one cannot overfill a queue.
const RUN_ELEMENTS: usize = 4096;

/// A block of elements in any number of dimensions. Strides are in bytes, of any sign and order.
#[derive(Debug, Clone, Copy)]
pub struct Strided<'a> {
    /// The first element here.
    pub local: *mut u8,
    /// For each dimension, the distance between elements here.
    pub local_strides: &'a [isize],
    /// The first element in the remote segment.
    pub address: usize,
    /// For each dimension, the distance between elements there.
    pub remote_strides: &'a [isize],
    /// The size of an element in bytes.
    pub element: usize,
    /// For each dimension, the number of elements.
    pub counts: &'a [usize],
}

#[derive(Clone, Copy)]
struct Dimension {
    count: usize,
    local: isize,
    remote: isize,
}

/// Joins what is contiguous on both sides. Returns the larger element and what is left.
fn simplify(block: &Strided<'_>) -> (usize, Vec<Dimension>) {
    let (mut element, mut dimensions) = (block.element, Vec::<Dimension>::new());
    for (index, &count) in block.counts.iter().enumerate().filter(|(_, count)| **count != 1) {
        let (local, remote) = (block.local_strides[index], block.remote_strides[index]);
        let follows =
            |stride: isize, count: usize, next| stride.checked_mul(count as isize) == Some(next);
        match dimensions.last_mut() {
            None if local == element as isize && remote == local => element *= count,
            Some(last)
                if follows(last.local, last.count, local)
                    && follows(last.remote, last.count, remote) =>
            {
                last.count *= count;
            }
            _ => dimensions.push(Dimension { count, local, remote }),
        }
    }
    (element, dimensions)
}

/// The runs of a block, with offsets from the address `base`.
pub(crate) fn strided_runs(block: &Strided<'_>, base: usize) -> impl Iterator<Item = Run> + use<> {
    let (element, mut outer) = simplify(block);
    let inner = if outer.is_empty() || element > MAX_PACKED_ELEMENT {
        Dimension { count: 1, local: 0, remote: 0 }
    } else {
        outer.remove(0)
    };
    let rows = outer.iter().map(|dimension| dimension.count).product();
    let (first, origin) = (block.local, block.address - base);
    (0..rows).flat_map(move |mut row: usize| {
        let (mut local, mut offset) = (first, origin);
        for dimension in &outer {
            let index = (row % dimension.count) as isize;
            row /= dimension.count;
            local = local.wrapping_offset(dimension.local.wrapping_mul(index));
            offset = offset.wrapping_add_signed(dimension.remote * index);
        }
        let (local_stride, remote_stride) = (inner.local, inner.remote);
        let whole = Run { local, local_stride, offset, remote_stride, element, count: inner.count };
        whole.chunks(RUN_ELEMENTS)
    })
}

/// The runs that pair two lists of pieces, with offsets from `base`.
#[inline(always)]
pub(crate) fn vector_runs(
    mut local: impl Iterator<Item = Piece>,
    mut remote: impl Iterator<Item = Piece>,
    base: usize,
) -> impl Iterator<Item = Run> {
    let [mut here, mut there] = [Piece { address: 0, len: 0 }; 2];
    std::iter::from_fn(
        #[inline(always)]
        move || {
            if there.len == 0 {
                there = remote.next()?;
                // The usual gather or scatter, for which this compiles to a loop of its own.
                if there.len.wrapping_sub(1) < here.len {
                    let run = Run::contiguous(here.address as _, there.address - base, there.len);
                    here = Piece { address: here.address + there.len, len: here.len - there.len };
                    there.len = 0;
                    return Some(run);
                }
            }
            while here.len == 0 {
                here = local.next()?;
            }
            while there.len == 0 {
                there = remote.next()?;
            }
            let len = here.len.min(there.len);
            let run = Run::contiguous(here.address as *mut u8, there.address - base, len);
            [here, there] =
                [here, there].map(|it| Piece { address: it.address + len, len: it.len - len });
            Some(run)
        },
    )
}

/// If equal, small remote pieces go to one local piece: that, and the length of each.
#[inline(always)]
pub(crate) fn as_gather(
    mut local: impl Iterator<Item = Piece>,
    mut remote: impl Iterator<Item = Piece>,
) -> Option<(Piece, usize)> {
    let (whole, len) = (local.next()?, remote.next()?.len);
    let is_small = (1..=MAX_PACKED_ELEMENT).contains(&len);
    (is_small && local.next().is_none() && remote.all(|piece| piece.len == len))
        .then_some((whole, len))
}

/// The least range that holds a block's remote elements, or `None` if it has none.
pub(crate) fn strided_extent(call: &str, block: &Strided<'_>) -> Result<Option<Piece>> {
    let levels = block.counts.len();
    if block.local_strides.len() != levels || block.remote_strides.len() != levels {
        return Err(Error::Invalid(format!("{call}: give one stride a side for each count")));
    }
    if block.element == 0 || block.counts.contains(&0) {
        return Ok(None);
    }
    let extent = || {
        let (mut address, mut len, mut total) = (block.address, block.element, block.element);
        for (&count, &stride) in block.counts.iter().zip(block.remote_strides) {
            let reach = stride.unsigned_abs().checked_mul(count - 1)?;
            address = address.checked_sub(if stride < 0 { reach } else { 0 })?;
            len = len.checked_add(reach)?;
            total = total.checked_mul(count).filter(|total| *total <= isize::MAX as usize)?;
        }
        Some(Piece { address, len })
    };
    extent().map(Some).ok_or_else(|| {
        Error::Invalid(format!(
            "{call}: counts {:?} with strides {:?} from address {:#x} reach outside any segment",
            block.counts, block.remote_strides, block.address
        ))
    })
}

/// The sum of their lengths, if all the pieces lie in `range`. It has no branches, so it vectorises.
#[inline(always)]
fn total_within(range: Piece, pieces: impl Iterator<Item = Piece>) -> Option<usize> {
    let (total, signs) = pieces.fold((0usize, 0), |(total, signs), Piece { address, len }| {
        let offset = address.wrapping_sub(range.address);
        let end = offset.wrapping_add(len);
        (total.wrapping_add(len), signs | offset | len | end | range.len.wrapping_sub(end))
    });
    (signs as isize >= 0).then_some(total)
}

/// A range that holds the remote pieces, or `None` if they are all empty. It is `likely` if that
/// holds them, and otherwise the least.
#[inline(never)]
pub(crate) fn vector_extent(
    call: &str,
    likely: Option<Piece>,
    local: impl Iterator<Item = Piece>,
    remote: impl Iterator<Item = Piece> + Clone,
) -> Result<Option<Piece>> {
    let here = local.fold(0, |total: usize, piece| total.saturating_add(piece.len));
    if here > 0 && likely.is_some_and(|range| total_within(range, remote.clone()) == Some(here)) {
        return Ok(likely);
    }
    let (mut there, mut start, mut end) = (0usize, usize::MAX, 0);
    for piece in remote.filter(|piece| piece.len > 0) {
        there = there.saturating_add(piece.len);
        start = start.min(piece.address);
        end = end.max(piece.address.saturating_add(piece.len));
    }
    if here != there {
        return Err(Error::Invalid(format!(
            "{call}: the local pieces have {here} bytes and the remote ones {there}; make them equal"
        )));
    }
    Ok((there > 0).then(|| Piece { address: start, len: end - start }))
}
