//! Mediums whose payload the client writes straight into a neighbour's ring.

use gasline_pshm::Class;

use super::ActiveMessages;
use super::dispatch::Token;
use super::send::when_full;
use crate::event::{Mode, Waiter, WhenFull};
use crate::thread::{Context, Thread};
use crate::topology::Route;
use crate::transport::record::{
    Encoded, Header, Kind, MAX_MEDIUM, Message, check_sizes, payload_offset,
};
use crate::transport::{Destination, Reservation};
use crate::{Error, Result};

/// The largest payload that is written in place.
const MAX_IN_PLACE: usize = 16 << 10;

enum Buffer {
    /// Room in a lane, and the payload's offset in it.
    Ring(Reservation, usize),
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
    am: &'static ActiveMessages,
    waiter: &'static dyn Waiter,
    to: Destination,
    token: Option<&'a mut Token>,
    args: usize,
    size: usize,
    mode: Mode,
    buffer: Buffer,
    restore: Restore,
}

pub(super) fn check_range(
    call: &'static str,
    args: usize,
    least: usize,
    most: usize,
    limit: usize,
) -> Result<()> {
    check_sizes(call, args, least, limit)?;
    if most < least {
        return Err(Error::Invalid(format!(
            "{call}: the least payload, {least} bytes, is above the most, {most}"
        )));
    }
    Ok(())
}

pub(super) fn check_commit(
    args: usize,
    len: usize,
    prepared_args: usize,
    size: usize,
) -> Result<()> {
    check_sizes("commit", args, len, size)?;
    if args != prepared_args {
        return Err(Error::Invalid(format!(
            "commit: {args} arguments were given, but {prepared_args} were prepared"
        )));
    }
    Ok(())
}

impl ActiveMessages {
    /// Prepares a message with room for a payload whose size is in `sizes`. A reply has its `token`.
    pub fn prepare<'a>(
        &'static self,
        to: Destination,
        token: Option<&'a mut Token>,
        args: usize,
        sizes: std::ops::RangeInclusive<usize>,
        mode: Mode,
        waiter: &'static dyn Waiter,
    ) -> Result<Prepared<'a>> {
        let (transport, thread, (least, most)) =
            (self.transport, Thread::current(), sizes.into_inner());
        check_range("prepare", args, least, most, MAX_MEDIUM)?;
        let in_place = most.min(MAX_IN_PLACE);
        let offset = payload_offset(args, in_place);
        let reservation = match to.route {
            Route::Neighbour(place) if least <= MAX_IN_PLACE && self.is_usual(to) => {
                transport.shm.reserve(place, to.class, offset + in_place)
            }
            _ => None,
        };
        let (buffer, size) = match reservation {
            Some(reservation) => (Buffer::Ring(reservation, offset), in_place),
            None => {
                let size = most.min(MAX_MEDIUM);
                transport.refuse_now_or_never(to, offset + size, WhenFull::new(mode, waiter))?;
                (Buffer::Heap(vec![0; size.div_ceil(16)]), size)
            }
        };
        let restore = Restore(thread, thread.context.replace(Context::Prepared));
        Ok(Prepared { am: self, waiter, to, token, args, size, mode, buffer, restore })
    }
}

impl Prepared<'_> {
    /// The room for the payload, aligned to 16 bytes and holding anything.
    pub fn payload(&mut self) -> &mut [u8] {
        match &mut self.buffer {
            // SAFETY: the slot has this room, and its reader waits for the commit.
            Buffer::Ring(reservation, offset) => unsafe {
                std::slice::from_raw_parts_mut(reservation.slot.record().add(*offset), self.size)
            },
            Buffer::Heap(words) => &mut bytemuck::cast_slice_mut(words)[..self.size],
        }
    }

    /// Whether a commit would find room at once.
    pub fn has_room(&self) -> bool {
        let len = payload_offset(self.args, self.size) + self.size;
        matches!(self.buffer, Buffer::Ring(..)) || self.am.transport.has_room(self.to, len)
    }

    /// Sends the first `len` bytes. It waits for room only if it was prepared with [`Mode::Wait`].
    pub fn commit(self, handler: u8, args: &[u32], len: usize) -> Result<()> {
        check_commit(args.len(), len, self.args, self.size)?;
        let Self { am, waiter, to, token, mode, buffer, restore, .. } = self;
        drop(restore);
        match buffer {
            Buffer::Ring(reservation, offset) => {
                let header = Header::new(am.rank, handler, Kind::Medium as u8, args.len(), offset);
                // SAFETY: the slot has room for the header and arguments before `offset`.
                unsafe { Encoded { header, args, payload: &[] }.write(reservation.slot.record()) };
                reservation.commit(offset + len);
            }
            Buffer::Heap(words) => {
                let payload = Some(&bytemuck::cast_slice(&words)[..len]);
                let message = Message { handler, args, payload }.encode(am.rank);
                // With `Immediate` there was room at the start, and it is too late to refuse.
                let when_full = if mode == Mode::Wait {
                    when_full(to.class, mode, waiter)
                } else {
                    WhenFull::Queue
                };
                am.send(to, message, when_full)?;
            }
        }
        token.into_iter().for_each(|token| token.may_reply = false);
        if to.class == Class::Request {
            waiter.count_request(mode);
        }
        Ok(())
    }
}
