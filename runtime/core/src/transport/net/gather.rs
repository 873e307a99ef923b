//! A get of equal, small pieces into one buffer, which is the usual indexed get.
//!
//! It needs only an offset for each piece, mostly of 4 bytes, and its loops are far simpler than those
//! of a [`list`](super::list). The data comes back side by side.

use gasline_pshm::copy;

use super::packing::Traffic;
use super::serve::{MALFORMED, OUTSIDE, Refusal, segment, within};
use super::streams::{Destination, MAX_MESSAGE, Streams};
use super::submit::TRANSFER;
use super::wire::{At, Op, Pieces, Queue};
use super::{Net, Target};
use crate::Rank;
use crate::event::{Event, WhenFull};
use crate::layout::{Piece, Run};

impl Net {
    /// Fills `local` with pieces of `len` bytes, at `offsets` of less than `reach` from the target's.
    ///
    /// # Safety
    /// There is an offset for each piece, and `len` is at most
    /// [`MAX_PACKED_ELEMENT`](crate::layout::MAX_PACKED_ELEMENT). `local` is writable until `done` is done.
    pub unsafe fn gather(
        &self,
        target: &Target,
        (local, len): (Piece, usize),
        (mut offsets, reach): (impl Iterator<Item = usize>, usize),
        done: &mut Event,
        when_full: WhenFull<'_>,
    ) -> crate::Result<()> {
        let pieces = Pieces { len: len as u16, is_wide: reach > u32::MAX as usize };
        let whole = std::iter::once(Run::contiguous(local.address as *mut u8, 0, local.len));
        let queue = |streams: &mut Streams, left, _: &mut _| {
            streams.gather(target, left, pieces, &mut offsets, done)
        };
        let (link, is_small) = self.queue_runs(target, whole, TRANSFER, when_full, queue)?;
        self.launch(link, target.rank, target.channel, is_small.then_some(Traffic::Transfers));
        Ok(())
    }
}

/// As a function of its own, it keeps the state of `offsets` in registers.
#[inline(never)]
fn write_offsets<const N: usize>(room: &mut [u8], offsets: &mut impl Iterator<Item = usize>) {
    for (entry, offset) in room.as_chunks_mut::<N>().0.iter_mut().zip(offsets) {
        entry.copy_from_slice(&(offset as u64).to_le_bytes()[..N]);
    }
}

fn read_offsets<const N: usize>(list: &[u8]) -> impl ExactSizeIterator<Item = u64> {
    list.as_chunks::<N>().0.iter().map(|entry| {
        let mut bytes = [0; 8];
        bytes[..N].copy_from_slice(entry);
        u64::from_le_bytes(bytes)
    })
}

/// Copies pieces of `source` side by side. Returns false at one that lies outside it.
///
/// # Safety
/// `source` is readable, and `to` has room for all the pieces.
#[inline(always)]
unsafe fn collect(
    to: *mut u8,
    source: Piece,
    offsets: impl Iterator<Item = u64>,
    len: usize,
) -> bool {
    let Some(last) = source.len.checked_sub(len) else { return false };
    for (index, offset) in offsets.enumerate() {
        if offset > last as u64 {
            return false;
        }
        // SAFETY: the caller's promise, and the piece is within the source.
        unsafe { copy(to.add(index * len), (source.address + offset as usize) as _, len) };
    }
    true
}

impl Streams {
    /// Queues a gather of as much of the buffer that is `left` as one message holds. Returns the rest.
    fn gather(
        &mut self,
        target: &Target,
        left: Run,
        pieces: Pieces,
        offsets: &mut impl Iterator<Item = usize>,
        done: &mut Event,
    ) -> Option<Run> {
        self.counts.emulated += 1;
        let (mut list, (peer, pool)) = (self.take_list(), self.peer_to_fence(target.rank));
        let (each, width) = (usize::from(pieces.len), if pieces.is_wide { 8 } else { 4 });
        let count = (left.len() / each).min(peer.outbox.max_data() / each.max(width));
        list.resize(count * width, 0);
        match pieces.is_wide {
            true => write_offsets::<8>(&mut list, offsets),
            false => write_offsets::<4>(&mut list, offsets),
        }
        let op = Op::Gather(At { region: target.region, offset: target.offset as u64 }, pieces);
        peer.outbox.pack(pool, Queue::Transfers, op, false, &[&list]);
        let len = count * each;
        let to = Destination::Run(Run::contiguous(left.local, 0, len));
        peer.expect(to, 64 + len, done);
        self.list = list;
        (len < left.len())
            .then(|| Run::contiguous(left.local.wrapping_add(len), 0, left.len() - len))
    }

    pub(super) fn serve_gather(
        &mut self,
        source: Rank,
        at: At,
        Pieces { len, is_wide }: Pieces,
        list: &[u8],
    ) -> Result<(), Refusal> {
        let segment = segment(self.regions, at.region)?;
        let address = within(segment, at.offset, 0)? as usize;
        let rest = Piece { address, len: segment.len - at.offset as usize };
        match is_wide {
            true => self.send_pieces(source, rest, read_offsets::<8>(list), len.into()),
            false => self.send_pieces(source, rest, read_offsets::<4>(list), len.into()),
        }
    }

    #[inline(never)]
    fn send_pieces(
        &mut self,
        rank: Rank,
        source: Piece,
        offsets: impl ExactSizeIterator<Item = u64>,
        len: usize,
    ) -> Result<(), Refusal> {
        let (mut data, total) = (self.take_list(), offsets.len() * len);
        if total > MAX_MESSAGE {
            return Err(MALFORMED);
        }
        data.reserve(total);
        // SAFETY: the source is in a segment, and there is room for the total, which is then written.
        unsafe {
            // With a constant length, the copy of a piece is two instructions.
            let is_within = match len {
                8 => collect(data.as_mut_ptr(), source, offsets, 8),
                _ => collect(data.as_mut_ptr(), source, offsets, len),
            };
            is_within.then(|| data.set_len(total)).ok_or(OUTSIDE)?;
        }
        self.send_list_data(rank, data);
        Ok(())
    }
}
