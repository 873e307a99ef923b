//! Negotiated-payload Mediums, which the client writes straight into a neighbour's ring.

use gasline_pshm::{Class, Slot};

use super::dispatch::Token;
use super::record::{Encoded, Header, Kind, MAX_MEDIUM, Message, check_sizes, payload_offset};
use crate::event::Mode;
use crate::runtime::Runtime;
use crate::thread::{Context, Thread};
use crate::topology::Route;
use crate::{Error, Rank, Result};

/// The largest payload that is written in place.
const MAX_IN_PLACE: usize = 16 << 10;

enum Buffer {
    /// A slot, and the payload's offset in it.
    Ring(Slot<'static>, usize),
    /// For a rank that is far, a large payload, or a thread that has no lane with room.
    Heap(Vec<u128>),
}

/// Puts a thread back in the context that it had before it prepared.
struct Restore(&'static Thread, Context);

impl Drop for Restore {
    fn drop(&mut self) {
        self.0.context.set(self.1);
    }
}

/// A Medium that waits for its payload. Until it is committed, or cancelled by a drop, its thread
/// makes no other call that communicates.
pub struct Prepared<'a> {
    runtime: &'static Runtime,
    rank: Rank,
    token: Option<&'a mut Token>,
    args: usize,
    size: usize,
    mode: Mode,
    buffer: Buffer,
    restore: Restore,
}

impl Runtime {
    /// Prepares a request with `args` arguments and room for between `least` and `most` bytes.
    pub fn prepare_request(
        &'static self,
        rank: Rank,
        args: usize,
        (least, most): (usize, usize),
        mode: Mode,
    ) -> Result<Prepared<'static>> {
        let thread = Thread::client("prepare request")?;
        self.prepare(thread, rank, None, args, (least, most), mode)
    }

    /// Prepares a reply with `args` arguments and room for between `least` and `most` bytes.
    pub fn prepare_reply<'a>(
        &'static self,
        token: &'a mut Token,
        args: usize,
        (least, most): (usize, usize),
        mode: Mode,
    ) -> Result<Prepared<'a>> {
        let thread = Self::replier("prepare reply", token)?;
        self.prepare(thread, token.source(), Some(token), args, (least, most), mode)
    }

    fn prepare<'a>(
        &'static self,
        thread: &'static Thread,
        rank: Rank,
        token: Option<&'a mut Token>,
        args: usize,
        (least, most): (usize, usize),
        mode: Mode,
    ) -> Result<Prepared<'a>> {
        const CALL: &str = "prepare";
        check_sizes(CALL, args, least, MAX_MEDIUM)?;
        if most < least {
            return Err(Error::Invalid(format!(
                "{CALL}: the least payload, {least} bytes, is above the most, {most}"
            )));
        }
        let class = if token.is_some() { Class::Reply } else { Class::Request };
        let in_place = most.min(MAX_IN_PLACE);
        let offset = payload_offset(args, in_place);
        let slot = match self.topology.route(CALL, rank)? {
            Route::Neighbour(place) if least <= MAX_IN_PLACE => {
                // SAFETY: until the slot is dropped, the thread's context refuses every other send.
                unsafe { thread.sender(self) }.reserve(place, class, offset + in_place)
            }
            _ => None,
        };
        let (buffer, size) = match slot {
            Some(slot) => (Buffer::Ring(slot, offset), in_place),
            None => {
                let size = most.min(MAX_MEDIUM);
                if mode == Mode::Immediate && !self.has_room(rank, class, offset + size) {
                    return Err(Error::WouldBlock);
                }
                (Buffer::Heap(vec![0; size.div_ceil(16)]), size)
            }
        };
        let restore = Restore(thread, thread.context.replace(Context::Prepared));
        Ok(Prepared { runtime: self, rank, token, args, size, mode, buffer, restore })
    }
}

impl Prepared<'_> {
    /// The room for the payload, aligned to 16 bytes and holding anything.
    pub fn payload(&mut self) -> &mut [u8] {
        match &mut self.buffer {
            // SAFETY: the slot has this room, and its reader waits for the commit.
            Buffer::Ring(slot, offset) => unsafe {
                std::slice::from_raw_parts_mut(slot.record().add(*offset), self.size)
            },
            Buffer::Heap(words) => &mut bytemuck::cast_slice_mut(words)[..self.size],
        }
    }

    /// Whether a commit would find room at once.
    pub fn has_room(&self) -> bool {
        let class = if self.token.is_some() { Class::Reply } else { Class::Request };
        let len = payload_offset(self.args, self.size) + self.size;
        matches!(self.buffer, Buffer::Ring(..)) || self.runtime.has_room(self.rank, class, len)
    }

    /// Sends the first `len` bytes. It waits for room only if it was prepared with [`Mode::Wait`].
    pub fn commit(self, handler: u8, args: &[u32], len: usize) -> Result<()> {
        let Self { runtime, rank, token, size, mode, buffer, restore, .. } = self;
        check_sizes("commit", args.len(), len, size)?;
        if args.len() != self.args {
            return Err(Error::Invalid(format!(
                "commit: {} arguments were given, but {} were prepared",
                args.len(),
                self.args
            )));
        }
        let class = if token.is_some() { Class::Reply } else { Class::Request };
        match buffer {
            Buffer::Ring(slot, offset) => {
                let header = Header::new(runtime.rank, handler, Kind::Medium, args.len(), offset);
                let head = Encoded { header, args, payload: &[] };
                // SAFETY: the slot has room for the header and arguments before `offset`.
                unsafe { head.write(slot.record()) };
                slot.commit(offset + len);
            }
            Buffer::Heap(words) => {
                drop(restore);
                let payload = Some(&bytemuck::cast_slice(&words)[..len]);
                let message = Message { handler, args, payload };
                match (mode, token) {
                    (Mode::Wait, Some(token)) => return runtime.reply(token, message, mode),
                    (Mode::Wait, None) => return runtime.request(rank, message, mode),
                    (Mode::Immediate, token) => {
                        runtime.send_regardless(rank, class, message);
                        token.into_iter().for_each(|token| token.replied = true);
                        return Ok(());
                    }
                }
            }
        }
        let thread = restore.0;
        drop(restore);
        match token {
            Some(token) => token.replied = true,
            None => runtime.count_request(thread, mode),
        }
        Ok(())
    }
}
