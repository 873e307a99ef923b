//! Vector and indexed transfers: a list of pieces on each side, which may be cut differently.

use std::vec::IntoIter;

use super::{Piece, Run};
use crate::{Error, Result};

/// Pieces that can be gone through more than once.
pub(crate) trait Pieces: Iterator<Item = Piece> + Clone {}

impl<T: Iterator<Item = Piece> + Clone> Pieces for T {}

/// A place in the bytes of a list, taken end to end.
pub(crate) struct Cursor<I> {
    /// What is left of the current piece.
    piece: Piece,
    /// The pieces after that.
    pub rest: I,
}

impl<I: Iterator<Item = Piece>> Cursor<I> {
    pub fn new(pieces: I) -> Self {
        Self { piece: Piece::EMPTY, rest: pieces }
    }

    /// How many of the next bytes are contiguous, unless the list has ended.
    #[inline]
    pub fn contiguous(&mut self) -> Option<usize> {
        while self.piece.len == 0 {
            self.piece = self.rest.next()?;
        }
        Some(self.piece.len)
    }

    /// Takes as many of the next `most` bytes as are contiguous.
    #[inline]
    pub fn take(&mut self, most: usize) -> Option<Piece> {
        let taken = Piece { len: self.contiguous()?.min(most), ..self.piece };
        self.piece.address += taken.len;
        self.piece.len -= taken.len;
        Some(taken)
    }

    /// Gives `each` the pieces that hold the next `len` bytes, and how many of those come before each.
    #[inline(always)]
    pub fn take_each(&mut self, len: usize, mut each: impl FnMut(Piece, usize)) {
        let mut done = 0;
        while done < len
            && let Some(piece) = self.take(len - done)
        {
            each(piece, done);
            done += piece.len;
        }
    }
}

/// The two sides of a vector transfer, which have been checked to hold equally many bytes.
#[derive(Clone)]
pub(crate) struct Vector<L, R> {
    pub local: L,
    pub remote: R,
    /// A range that holds the remote pieces. It is empty if they all are.
    pub extent: Piece,
    /// The bytes on each side.
    pub len: usize,
}

impl<L: Pieces, R: Pieces> Vector<L, R> {
    /// The extent is `likely` if that holds the remote pieces, which is quicker to check than the
    /// least extent is to find.
    #[inline]
    pub fn new(call: &str, local: L, remote: R, likely: Option<Piece>) -> Result<Self> {
        let len = local.clone().fold(0, |total: usize, piece| total.wrapping_add(piece.len));
        let extent = match likely {
            Some(range) if len > 0 && total_within(range, remote.clone()) == Some(len) => range,
            _ => least_extent(call, remote.clone(), len)?,
        };
        Ok(Self { local, remote, extent, len })
    }

    /// The runs that pair the two sides, with offsets from the start of the extent.
    pub fn runs(self) -> impl Iterator<Item = Run> {
        let mut local = Cursor::new(self.local);
        let mut remote = Cursor::new(self.remote);
        std::iter::from_fn(move || {
            let there = remote.take(local.contiguous()?)?;
            let here = local.take(there.len)?;
            Some(Run::contiguous(here.address as _, there.address - self.extent.address, here.len))
        })
    }

    /// The same with copies of both lists, which a caller need not keep.
    pub fn to_owned_lists(&self) -> Vector<IntoIter<Piece>, IntoIter<Piece>> {
        Vector {
            local: Vec::from_iter(self.local.clone()).into_iter(),
            remote: Vec::from_iter(self.remote.clone()).into_iter(),
            extent: self.extent,
            len: self.len,
        }
    }
}

/// The sum of their lengths, if all the pieces lie in `range`. It has no branches, so it vectorises:
/// each way for a piece to lie outside makes some term negative.
#[inline]
fn total_within(range: Piece, pieces: impl Pieces) -> Option<usize> {
    let mut total = 0usize;
    let mut signs = 0;
    for Piece { address, len } in pieces {
        let offset = address.wrapping_sub(range.address);
        let end = offset.wrapping_add(len);
        signs |= offset | len | end | range.len.wrapping_sub(end);
        total = total.wrapping_add(len);
    }
    (signs as isize >= 0).then_some(total)
}

/// The least range that holds the `remote` pieces, which must have `len` bytes in all.
#[inline(never)]
fn least_extent(call: &str, remote: impl Pieces, len: usize) -> Result<Piece> {
    let mut total = 0usize;
    let mut start = usize::MAX;
    let mut end = 0;
    for piece in remote.filter(|piece| piece.len > 0) {
        total = total.saturating_add(piece.len);
        start = start.min(piece.address);
        end = end.max(piece.address.saturating_add(piece.len));
    }
    if total != len {
        return Err(Error::Invalid(format!(
            "{call}: the local pieces have {len} bytes and the remote ones {total}; make them equal"
        )));
    }
    // A piece at the very last address still needs an extent that is not empty, to be refused.
    Ok(if len == 0 { Piece::EMPTY } else { Piece { address: start, len: (end - start).max(1) } })
}
