//! Many small pieces of a vector or indexed transfer, as one operation.
//!
//! A list has an 8-byte entry for each piece, with its offset above its length. In a put, each entry
//! is followed by its data. A get's data comes back side by side.

use std::collections::VecDeque;

use gasline_pshm::copy;

use super::Target;
use super::serve::{MALFORMED, OUTSIDE, Refusal, segment};
use super::streams::{Destination, MAX_MESSAGE, Streams};
use super::wire::{Op, Queue};
use crate::Rank;
use crate::event::Event;
use crate::layout::{MAX_PACKED_ELEMENT, Piece, Run};
use crate::memory::RegionId;

const ENTRY: usize = 8;
const LENGTH_BITS: u32 = 16;

/// Whether a run can be an entry.
#[inline(always)]
pub fn is_listable(run: &Run) -> bool {
    run.count == 1 && run.element <= MAX_PACKED_ELEMENT && run.offset >> (64 - LENGTH_BITS) == 0
}

#[inline(always)]
fn entry(run: &Run) -> [u8; ENTRY] {
    ((run.offset as u64) << LENGTH_BITS | run.element as u64).to_le_bytes()
}

/// Where an entry's piece is, if that is within `segment`.
#[inline(always)]
fn locate(segment: Piece, entry: [u8; ENTRY]) -> Result<(*mut u8, usize), Refusal> {
    let entry = u64::from_le_bytes(entry);
    let (offset, len) = ((entry >> LENGTH_BITS) as usize, usize::from(entry as u16));
    (offset + len <= segment.len).then(|| ((segment.address + offset) as _, len)).ok_or(OUTSIDE)
}

/// Gives `add` `first`, and the runs after it for as long as it takes them. Returns the next one.
#[inline(always)]
fn fill(
    first: Run,
    runs: &mut impl Iterator<Item = Run>,
    mut add: impl FnMut(&Run) -> bool,
) -> Option<Run> {
    let mut run = first;
    while is_listable(&run) && add(&run) {
        run = runs.next()?;
    }
    Some(run)
}

/// Copies the next of a get's data to the pieces that are `left`, and takes it off them.
///
/// # Safety
/// They are writable.
pub unsafe fn scatter(mut data: &[u8], left: &mut VecDeque<Piece>) -> Result<(), Refusal> {
    while !data.is_empty() {
        let piece = left.front_mut().ok_or(MALFORMED)?;
        let bytes;
        (bytes, data) = data.split_at(piece.len.min(data.len()));
        // SAFETY: the caller's promise.
        unsafe { copy(piece.address as *mut u8, bytes.as_ptr(), bytes.len()) };
        *piece = Piece { address: piece.address + bytes.len(), len: piece.len - bytes.len() };
        left.pop_front_if(|piece| piece.len == 0);
    }
    Ok(())
}

/// # Safety
/// `from` has `len` readable bytes.
#[inline(always)]
unsafe fn append(bytes: &mut Vec<u8>, from: *const u8, len: usize) {
    bytes.reserve(len);
    // SAFETY: the caller's promise, and there is room.
    unsafe {
        copy(bytes.as_mut_ptr().add(bytes.len()), from, len);
        bytes.set_len(bytes.len() + len);
    }
}

impl Streams {
    /// Queues a put of `first` and of as many of the next `runs` as fit. Returns the one after those.
    ///
    /// # Safety
    /// Their local sides are readable.
    #[inline(never)]
    pub unsafe fn put_list(
        &mut self,
        target: &Target,
        first: Run,
        runs: &mut impl Iterator<Item = Run>,
        done: Option<&mut Event>,
    ) -> Option<Run> {
        self.counts.emulated += 1;
        let (mut list, (peer, pool)) = (self.take_list(), self.peer_to_fence(target.rank));
        let most = peer.outbox.max_data();
        let next = fill(first, runs, |run| {
            let fits = list.len() + ENTRY + run.element <= most;
            if fits {
                list.extend_from_slice(&entry(run));
                // SAFETY: the caller's promise.
                unsafe { append(&mut list, run.local, run.element) };
            }
            fits
        });
        let (op, acknowledge) = (Op::PutList(target.region), peer.expect_acknowledgement(done));
        peer.outbox.pack(pool, Queue::Transfers, op, acknowledge, &[&list]);
        self.list = list;
        next
    }

    /// The same for a get.
    ///
    /// # Safety
    /// Their local sides are writable until `done` is done.
    #[inline(never)]
    pub unsafe fn get_list(
        &mut self,
        target: &Target,
        first: Run,
        runs: &mut impl Iterator<Item = Run>,
        done: &mut Event,
    ) -> Option<Run> {
        self.counts.emulated += 1;
        let (mut list, (peer, pool)) = (self.take_list(), self.peer_to_fence(target.rank));
        let (most, mut pieces, mut len) = (peer.outbox.max_data(), Vec::new(), 0);
        list.reserve(most);
        let (room, mut count) = (list.spare_capacity_mut()[..most].as_chunks_mut::<ENTRY>().0, 0);
        let (mut start, mut end) = (first.local as usize, first.local as usize);
        let next = fill(first, runs, |run| {
            let Some(slot) = room.get_mut(count).filter(|_| len + run.element <= most) else {
                return false;
            };
            slot.write_copy_of_slice(&entry(run));
            if end != run.local as usize {
                pieces.push(Piece { address: start, len: end - start });
                start = run.local as usize;
            }
            (count, len, end) = (count + 1, len + run.element, run.local as usize + run.element);
            true
        });
        pieces.push(Piece { address: start, len: end - start });
        // SAFETY: that many entries have been written.
        unsafe { list.set_len(count * ENTRY) };
        peer.outbox.pack(pool, Queue::Transfers, Op::GetList(target.region), false, &[&list]);
        let cost = 64 + len + size_of_val(&pieces[..]);
        peer.expect(Destination::List(pieces.into()), cost, done);
        self.list = list;
        next
    }

    pub(super) fn take_list(&mut self) -> Vec<u8> {
        self.list.clear();
        std::mem::take(&mut self.list)
    }

    /// Sends the data for a list, and keeps its buffer. The list was cut to fit the messages that its
    /// sender can send, which may be longer than this rank's.
    pub(super) fn send_list_data(&mut self, rank: Rank, data: Vec<u8>) {
        let (peer, pool) = self.peer(rank);
        for part in data.chunks(peer.outbox.max_data()) {
            peer.outbox.pack(pool, Queue::Transfers, Op::Data, false, &[part]);
        }
        self.list = data;
    }

    pub(super) fn serve_put_list(&self, region: RegionId, mut list: &[u8]) -> Result<(), Refusal> {
        let segment = segment(self.regions, region)?;
        while let Some((entry, rest)) = list.split_first_chunk() {
            let (to, len) = locate(segment, *entry)?;
            let data;
            (data, list) = rest.split_at_checked(len).ok_or(MALFORMED)?;
            // SAFETY: the piece lies in a segment.
            unsafe { copy(to, data.as_ptr(), len) };
        }
        Ok(())
    }

    pub(super) fn serve_get_list(
        &mut self,
        source: Rank,
        region: RegionId,
        list: &[u8],
    ) -> Result<(), Refusal> {
        let (segment, mut data) = (segment(self.regions, region)?, self.take_list());
        for entry in list.as_chunks().0 {
            let (from, len) = locate(segment, *entry)?;
            if data.len() + len > MAX_MESSAGE {
                return Err(MALFORMED);
            }
            // SAFETY: the piece lies in a segment.
            unsafe { append(&mut data, from, len) };
        }
        self.send_list_data(source, data);
        Ok(())
    }
}
