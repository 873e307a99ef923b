//! The pieces of a vector or indexed transfer, as a [`scattered`](super::scattered) operation.
//!
//! A list has an entry for each remote piece. If they are all of one length, an entry is only an
//! offset; otherwise it has an offset above a length.

use std::collections::VecDeque;
use std::iter::once;

use gasline_pshm::{copy, for_length};

use super::peer::Destination;
use super::scattered::Scattered;
use super::serve::{MALFORMED, OUTSIDE, Refusal, segment, within};
use super::streams::Streams;
use super::wire::{At, Entries, Op};
use crate::Rank;
use crate::layout::{Cursor, Direction, MAX_PACKED_ELEMENT, Piece, Pieces, Run, Vector};

/// The bytes of an entry that is only an offset, and of one that has a length too.
const SHORT_ENTRY: usize = size_of::<u32>();
const LONG_ENTRY: usize = size_of::<u64>();

/// What is still to be queued of a transfer that goes as lists.
pub(crate) struct List<L, R> {
    local: Cursor<L>,
    remote: Cursor<R>,
    /// The remote address that offsets count from.
    base: usize,
    /// As in [`Entries`].
    each: u16,
    /// The bytes that are left on each side.
    left: usize,
}

impl<L: Pieces, R: Pieces> List<L, R> {
    /// Gives the transfer back unless it has several pieces, of at most `largest` bytes on average.
    pub fn new(vector: Vector<L, R>, largest: usize) -> Result<Self, Vector<L, R>> {
        let count = vector.local.clone().count().max(vector.remote.clone().count());
        let is_in_reach = vector.extent.len as u64 <= u64::MAX >> u16::BITS;
        if count < 2 || vector.len / count > largest || !is_in_reach {
            return Err(vector);
        }
        let Vector { local, remote, extent, len } = vector;
        let first = remote.clone().next().map_or(0, |piece| piece.len);
        let has_short_entries = first <= MAX_PACKED_ELEMENT
            && u32::try_from(extent.len).is_ok()
            && remote.clone().all(|piece| piece.len == first);
        Ok(Self {
            local: Cursor::new(local),
            remote: Cursor::new(remote),
            base: extent.address,
            each: if has_short_entries { first as u16 } else { 0 },
            left: len,
        })
    }

    /// Writes the entries of as many pieces as fit in `room`, and returns the bytes in those. The
    /// entries and the data of a put share the room, but those of a get are in different messages.
    fn write_entries(&mut self, direction: Direction, room: usize, list: &mut Vec<u8>) -> usize {
        let base = self.base;
        let is_put = direction == Direction::Put;
        if let each @ 1.. = usize::from(self.each) {
            let cost = if is_put { each + SHORT_ENTRY } else { each.max(SHORT_ENTRY) };
            let count = (self.left / each).min(room / cost);
            list.resize(count * SHORT_ENTRY, 0);
            for (entry, piece) in list.as_chunks_mut().0.iter_mut().zip(&mut self.remote.rest) {
                *entry = ((piece.address - base) as u32).to_le_bytes();
            }
            return count * each;
        }
        let mut len = 0;
        while let Some(beside_entries) = room.checked_sub(list.len() + LONG_ENTRY)
            && let most @ 1.. = if is_put { beside_entries } else { room }.saturating_sub(len)
            && let Some(piece) = self.remote.take(most.min(u16::MAX.into()))
        {
            let entry = ((piece.address - base) as u64) << u16::BITS | piece.len as u64;
            list.extend_from_slice(&entry.to_le_bytes());
            len += piece.len;
        }
        len
    }
}

impl<L: Pieces, R: Pieces> Scattered for List<L, R> {
    fn left(&self) -> usize {
        self.left
    }

    fn describe(
        &mut self,
        direction: Direction,
        at: At,
        room: usize,
        description: &mut Vec<u8>,
    ) -> (Op, usize) {
        let len = self.write_entries(direction, room, description);
        self.left -= len;
        let count = (description.len() / entry_size(self.each)) as u32;
        let entries = Entries { count, each: self.each };
        match direction {
            Direction::Put => (Op::PutList(at, entries), len),
            Direction::Get => (Op::GetList(at, entries), len),
        }
    }

    unsafe fn collect(&mut self, to: *mut u8, len: usize) {
        // SAFETY: the caller's promise; and both sides have equally many bytes.
        unsafe {
            Cursor::new(once(Piece { address: to as usize, len })).copy_from(&mut self.local)
        };
    }

    /// Joins pieces that are adjacent.
    fn destination(&mut self, len: usize) -> (Destination, usize) {
        let mut taken = Vec::new();
        let mut last = self.local.take(len).unwrap_or(Piece::EMPTY);
        let mut left = len - last.len;
        while left > 0
            && let Some(piece) = self.local.take(left)
        {
            left -= piece.len;
            if last.address + last.len == piece.address {
                last.len += piece.len;
            } else {
                taken.push(std::mem::replace(&mut last, piece));
            }
        }
        if taken.is_empty() {
            return (Destination::Run(Run::contiguous(last.address as _, 0, len)), 0);
        }
        taken.push(last);
        let size = taken.capacity() * size_of::<Piece>();
        (Destination::List(taken.into()), size)
    }
}

fn entry_size(each: u16) -> usize {
    if each == 0 { LONG_ENTRY } else { SHORT_ENTRY }
}

/// Copies the next of a get's data to the pieces that are `left`, and takes it off them.
///
/// # Safety
/// They are writable.
#[inline(never)]
pub unsafe fn scatter(data: &[u8], left: &mut VecDeque<Piece>) -> Result<(), Refusal> {
    let mut data = Cursor::new(once(Piece { address: data.as_ptr() as usize, len: data.len() }));
    let mut pieces = Cursor::new(left.make_contiguous().iter().copied());
    // SAFETY: the caller's promise.
    unsafe { pieces.copy_from(&mut data) };
    let begun = pieces.take(usize::MAX);
    let untouched = pieces.rest.len();
    left.drain(..left.len() - untouched);
    begun.into_iter().for_each(|piece| left.push_front(piece));
    data.contiguous().map_or(Ok(()), |_| Err(MALFORMED))
}

/// A list that has arrived.
struct Received<'a> {
    /// From where the offsets count to the end of the segment.
    memory: Piece,
    each: usize,
    entries: &'a [u8],
}

/// The offset and the length in each of `entries`.
fn long_entries(entries: &[u8]) -> impl Iterator<Item = Piece> {
    entries.as_chunks().0.iter().map(|entry| {
        let entry = u64::from_le_bytes(*entry);
        Piece { address: (entry >> u16::BITS) as usize, len: usize::from(entry as u16) }
    })
}

impl Received<'_> {
    /// Copies between its pieces and their `data`, and stops at one that lies outside the segment.
    ///
    /// # Safety
    /// `data` is readable for a put, or writable for a get, for all the list's bytes.
    #[inline(never)]
    unsafe fn serve<const IS_PUT: bool>(&self, mut data: *mut u8) -> Result<(), Refusal> {
        let Self { memory, each, entries } = *self;
        macro_rules! serve_piece {
            ($offset:expr, $len:expr) => {{
                // Offsets and lengths are too short for their sum to overflow.
                if $offset + $len > memory.len {
                    return Err(OUTSIDE);
                }
                let piece = (memory.address + $offset) as *mut u8;
                // SAFETY: the piece lies in a segment, and the caller vouches for the data.
                unsafe {
                    if IS_PUT {
                        copy(piece, data, $len)
                    } else {
                        copy(data, piece, $len)
                    }
                    data = data.add($len);
                }
            }};
        }
        if each == 0 {
            for Piece { address: offset, len } in long_entries(entries) {
                serve_piece!(offset, len);
            }
        } else {
            for_length!(each => for entry in entries.as_chunks().0 {
                let offset = u32::from_le_bytes(*entry) as usize;
                serve_piece!(offset, each);
            });
        }
        Ok(())
    }
}

impl Streams {
    /// Serves a list whose entries are at the front of `data`.
    pub(super) fn serve_list(
        &mut self,
        source: Rank,
        direction: Direction,
        at: At,
        Entries { count, each }: Entries,
        mut data: &[u8],
    ) -> Result<(), Refusal> {
        let segment = segment(self.regions, at.region)?;
        let address = within(segment, at.offset, 0)? as usize;
        let list = Received {
            memory: Piece { address, len: segment.len - at.offset as usize },
            each: usize::from(each),
            entries: data.split_off(..count as usize * entry_size(each)).ok_or(MALFORMED)?,
        };
        let len = match list.each {
            0 => long_entries(list.entries).map(|piece| piece.len).sum(),
            each => count as usize * each,
        };
        // SAFETY: the data has the list's length, and that of a put is only read.
        unsafe {
            match direction {
                Direction::Put if len != data.len() => Err(MALFORMED),
                Direction::Put => list.serve::<true>(data.as_ptr().cast_mut()),
                Direction::Get => self.answer(source, len, |to| list.serve::<false>(to)),
            }
        }
    }
}
