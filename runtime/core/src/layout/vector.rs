//! Vector and indexed transfers: a list of pieces on each side, which may be cut differently.

use std::vec::IntoIter;

use gasline_pshm::{copy, for_length};

use super::{Piece, Run};
use crate::{Error, Result};

/// Pieces that can be gone through more than once.
#[doc(hidden)]
pub trait Pieces: Iterator<Item = Piece> + Clone {}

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

    /// Goes past `len` contiguous bytes. Returns false if they were the last of the list.
    #[inline(always)]
    fn advance(&mut self, len: usize) -> bool {
        if self.piece.len > len {
            self.piece.address += len;
            self.piece.len -= len;
            return true;
        }
        let next = self.rest.next();
        self.piece = next.unwrap_or(Piece::EMPTY);
        next.is_some()
    }

    /// Copies bytes from `source` to this list until either ends. Copies of one length in a row share
    /// a tight loop.
    ///
    /// # Safety
    /// Both lists have this process's addresses, of memory that may be written and read.
    #[inline(always)]
    pub unsafe fn copy_from(&mut self, source: &mut Cursor<impl Iterator<Item = Piece>>) {
        if self.contiguous().is_none() || source.contiguous().is_none() {
            return;
        }
        loop {
            let len = self.piece.len.min(source.piece.len);
            for_length!(len => loop {
                // SAFETY: the caller's promise.
                unsafe { copy(self.piece.address as _, source.piece.address as _, len) };
                if !self.advance(len) {
                    source.advance(len);
                    return;
                }
                if !source.advance(len) {
                    return;
                }
                if self.piece.len.min(source.piece.len) != len {
                    break;
                }
            });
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
    /// With `extent` as the extent, if the remote pieces lie in it and the transfer is valid and not
    /// empty. That is quicker to check than the least extent is to find.
    #[inline(always)]
    pub fn within(extent: Piece, local: L, remote: R) -> Option<Self> {
        let len = total(local.clone());
        let is_valid = len > 0 && total_within(extent, remote.clone()) == Some(len);
        is_valid.then_some(Self { local, remote, extent, len })
    }

    /// With the least extent.
    #[inline]
    pub fn new(call: &str, local: L, remote: R) -> Result<Self> {
        let len = total(local.clone());
        Ok(Self { extent: least_extent(call, remote.clone(), len)?, local, remote, len })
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

#[inline]
fn total(pieces: impl Pieces) -> usize {
    pieces.fold(0, |total, piece| total.wrapping_add(piece.len))
}

/// The sum of their lengths, if all the pieces lie in `range`. It has no branches, so it vectorises:
/// each way for a piece to lie outside makes some term negative.
#[inline(always)]
fn total_within(range: Piece, pieces: impl Pieces) -> Option<usize> {
    let mut total = 0usize;
    // Two words, so that a loop that is not vectorised has no long chain of dependencies.
    let (mut starts, mut ends) = (0, 0);
    for Piece { address, len } in pieces {
        let offset = address.wrapping_sub(range.address);
        let end = offset.wrapping_add(len);
        starts |= offset | len;
        ends |= end | range.len.wrapping_sub(end);
        total = total.wrapping_add(len);
    }
    ((starts | ends) as isize >= 0).then_some(total)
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
        return Err(Error::invalid(format!(
            "{call}: the local pieces have {len} bytes and the remote ones {total}; make them equal"
        )));
    }
    // A piece at the very last address still needs an extent that is not empty, to be refused.
    Ok(if len == 0 { Piece::EMPTY } else { Piece { address: start, len: (end - start).max(1) } })
}
