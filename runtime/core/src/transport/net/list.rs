//! Many small pieces of a vector or indexed transfer, as one operation for each message.
//!
//! A list has an entry for each remote piece. If they are all of one length, an entry is only an
//! offset; otherwise it has an offset above a length. Their data travels end to end: after the entries
//! in a put, and in the answer to a get. So the two sides need not be cut alike, and a side that is one
//! piece costs one copy.

use std::collections::VecDeque;
use std::iter::once;

use gasline_pshm::{copy, for_length};

use super::serve::{MALFORMED, OUTSIDE, Refusal, segment, within};
use super::streams::{Destination, MAX_MESSAGE, MAX_PACKED, Need, RemoteCompletion, Streams};
use super::submit::TRANSFER;
use super::wire::{At, Entries, Op, Queue};
use super::{Net, Target};
use crate::Rank;
use crate::event::{Event, WhenFull};
use crate::layout::{Cursor, Direction, MAX_PACKED_ELEMENT, Piece, Pieces, Run, Vector};
use crate::policy::Traffic;

/// The bytes of an entry that is only an offset, and of one that has a length too.
const SHORT_ENTRY: usize = size_of::<u32>();
const LONG_ENTRY: usize = size_of::<u64>();

/// A long transfer leaves after about this much data at a time, so that its target serves one part
/// while the next is written. It is enough to pay for a system call.
const BATCH: usize = 32 << 10;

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
    /// Gives the transfer back unless it has several pieces, and they are small on average.
    pub fn new(vector: Vector<L, R>) -> Result<Self, Vector<L, R>> {
        let count = vector.local.clone().count().max(vector.remote.clone().count());
        let is_in_reach = vector.extent.len as u64 <= u64::MAX >> u16::BITS;
        if count < 2 || vector.len / count > MAX_PACKED_ELEMENT || !is_in_reach {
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
    #[inline(never)]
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

    /// Queues as much as one message holds. Returns whether any is left.
    ///
    /// # Safety
    /// The local pieces are readable for a put, or writable until `done` is done for a get.
    pub(super) unsafe fn queue(
        &mut self,
        streams: &mut Streams,
        direction: Direction,
        target: &Target,
        done: &mut Event,
    ) -> bool {
        streams.counts.emulated += 1;
        let mut list = streams.take_list();
        let (peer, pool) = streams.peer_to_fence(target.rank);
        let len = self.write_entries(direction, peer.outbox.max_data().min(2 * BATCH), &mut list);
        let at = At { region: target.region, offset: target.offset as u64 };
        let entries =
            Entries { count: (list.len() / entry_size(self.each)) as u32, each: self.each };
        if direction == Direction::Put {
            let op = Op::PutList(at, entries);
            let acknowledge = peer.expect_acknowledgement(Some(done));
            let total = list.len() + len;
            // SAFETY: the entries and the data fill the total, since both sides have equally many bytes.
            unsafe {
                peer.outbox.pack_with(pool, Queue::Transfers, op, acknowledge, total, |to| {
                    copy(to, list.as_ptr(), list.len());
                    collect(&mut self.local, to.add(list.len()), len);
                });
            }
        } else {
            peer.outbox.pack(pool, Queue::Transfers, Op::GetList(at, entries), false, &[&list]);
            let (to, size) = destination(&mut self.local, len);
            peer.expect(to, size + len, done);
        }
        streams.list = list;
        self.left -= len;
        self.left > 0
    }
}

fn entry_size(each: u16) -> usize {
    if each == 0 { LONG_ENTRY } else { SHORT_ENTRY }
}

/// Copies the next `len` bytes of `pieces` end to end.
///
/// # Safety
/// They are readable, and `to` has room.
#[inline(never)]
unsafe fn collect(pieces: &mut Cursor<impl Pieces>, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe { Cursor::new(once(Piece { address: to as usize, len })).copy_from(pieces) };
}

/// Takes the next `len` bytes of `pieces` for a get to fill, and joins those that are adjacent. Also
/// returns the memory that this takes.
#[inline(never)]
fn destination(pieces: &mut Cursor<impl Pieces>, len: usize) -> (Destination, usize) {
    let mut taken = Vec::new();
    let mut last = pieces.take(len).unwrap_or(Piece::EMPTY);
    let mut left = len - last.len;
    while left > 0
        && let Some(piece) = pieces.take(left)
    {
        left -= piece.len;
        if last.address + last.len == piece.address {
            last.len += piece.len;
        } else {
            taken.push(std::mem::replace(&mut last, piece));
        }
    }
    if taken.is_empty() {
        let whole = Run::contiguous(last.address as _, 0, len);
        return (Destination::Run(whole), size_of::<Destination>());
    }
    taken.push(last);
    let size = size_of::<Destination>() + taken.capacity() * size_of::<Piece>();
    (Destination::List(taken.into()), size)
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

impl Net {
    /// Starts a transfer as lists, and sends `then` after a put. The source of a put is free on return.
    ///
    /// # Safety
    /// As for [`put`](Self::put) or [`get`](Self::get).
    pub unsafe fn start_list(
        &self,
        direction: Direction,
        target: &Target,
        mut list: List<impl Pieces, impl Pieces>,
        then: Option<RemoteCompletion>,
        done: &mut Event,
        when_full: WhenFull<'_>,
    ) -> crate::Result<()> {
        let credit = then.as_ref().and_then(RemoteCompletion::class);
        let traffic = if credit.is_some() { Traffic::Requests } else { Traffic::Transfers };
        let Target { rank, channel, .. } = *target;
        let is_small = list.left <= MAX_PACKED;
        let may_wait = matches!(when_full, WhenFull::Wait(_));
        let mut link = self.admit(rank, channel, Need { transfer: true, credit }, when_full)?;
        let mut left_when_sent = list.left;
        // SAFETY: the caller's promise.
        while unsafe { list.queue(&mut link.streams, direction, target, done) } {
            let is_batch = left_when_sent - list.left >= BATCH;
            if may_wait && (is_batch || !link.streams.has_room(rank, TRANSFER)) {
                self.launch(link, rank, channel, None);
                link = self.admit(rank, channel, TRANSFER, when_full)?;
                left_when_sent = list.left;
            }
        }
        if let Some(then) = then {
            link.streams.follow(target, None, then, Some(done));
        }
        self.launch(link, rank, channel, is_small.then_some(traffic));
        Ok(())
    }
}

/// A list that has arrived.
struct Received<'a> {
    /// From where the offsets count to the end of the segment.
    memory: Piece,
    each: usize,
    entries: &'a [u8],
    /// The bytes in all its pieces.
    len: usize,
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
        let Self { memory, each, entries, .. } = *self;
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
    fn take_list(&mut self) -> Vec<u8> {
        self.list.clear();
        std::mem::take(&mut self.list)
    }

    /// Takes a list's entries off the front of an operation's `data`.
    fn receive_list<'a>(
        &self,
        at: At,
        Entries { count, each }: Entries,
        data: &mut &'a [u8],
    ) -> Result<Received<'a>, Refusal> {
        let segment = segment(self.regions, at.region)?;
        let address = within(segment, at.offset, 0)? as usize;
        let memory = Piece { address, len: segment.len - at.offset as usize };
        let entries = data.split_off(..count as usize * entry_size(each)).ok_or(MALFORMED)?;
        let each = usize::from(each);
        let len = match each {
            0 => long_entries(entries).map(|piece| piece.len).sum(),
            _ => count as usize * each,
        };
        Ok(Received { memory, each, entries, len })
    }

    pub(super) fn serve_put_list(
        &self,
        at: At,
        entries: Entries,
        mut data: &[u8],
    ) -> Result<(), Refusal> {
        let list = self.receive_list(at, entries, &mut data)?;
        if list.len != data.len() {
            return Err(MALFORMED);
        }
        // SAFETY: the data has the list's length, and is only read.
        unsafe { list.serve::<true>(data.as_ptr().cast_mut()) }
    }

    pub(super) fn serve_get_list(
        &mut self,
        source: Rank,
        at: At,
        entries: Entries,
        mut data: &[u8],
    ) -> Result<(), Refusal> {
        let list = self.receive_list(at, entries, &mut data)?;
        if list.len > MAX_MESSAGE {
            return Err(MALFORMED);
        }
        let mut answer = self.take_list();
        answer.reserve(list.len);
        // SAFETY: there is room for the list's length, which is then written.
        unsafe {
            list.serve::<false>(answer.as_mut_ptr())?;
            answer.set_len(list.len);
        }
        // The list was cut to fit its sender's messages, which may be longer than this rank's.
        let (peer, pool) = self.peer(source);
        for part in answer.chunks(peer.outbox.max_data()) {
            peer.outbox.pack(pool, Queue::Transfers, Op::Data, false, &[part]);
        }
        self.list = answer;
        Ok(())
    }
}
