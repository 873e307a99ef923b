//! Longs: a put to the target's segment, and then a record that says where the payload is.

use gasline_pshm::{Class, copy};

use super::ActiveMessages;
use super::dispatch::Token;
use super::send::when_full;
use crate::Result;
use crate::event::{Local, Mode, Waiter};
use crate::layout::{Direction, Piece, Run};
use crate::memory::{EndpointPair, Location};
use crate::transport::net::{MAX_COPIED_REPLY, RemoteCompletion, Target, Tracking};
use crate::transport::record::{MAX_LONG, Message};
use crate::transport::{Destination, Place};

/// A message whose payload goes to `address` in the segment of its target's endpoint.
pub(crate) struct Long<'a> {
    pub message: Message<'a>,
    pub address: usize,
    pub local: Local<'a>,
    pub mode: Mode,
}

impl Long<'_> {
    #[inline]
    fn payload(&self) -> &[u8] {
        self.message.payload.unwrap_or_default()
    }

    /// What its record holds in place of the payload.
    #[inline]
    fn range(&self) -> [u64; 2] {
        [self.address as u64, self.payload().len() as u64]
    }
}

impl ActiveMessages {
    /// # Safety
    /// As for [`send_long`](Self::send_long).
    #[inline(always)]
    pub unsafe fn request_long(
        &self,
        to: EndpointPair,
        long: Long<'_>,
        waiter: &dyn Waiter,
    ) -> Result<()> {
        let to = self.for_request("Long request", to)?;
        let mode = long.mode;
        // SAFETY: the caller's promise.
        unsafe { self.send_long(to, long, waiter) }?;
        waiter.count_request(mode, 0);
        Ok(())
    }

    /// # Safety
    /// As for [`send_long`](Self::send_long).
    #[inline(always)]
    pub unsafe fn reply_long(
        &self,
        token: &mut Token,
        long: Long<'_>,
        waiter: &dyn Waiter,
    ) -> Result<()> {
        let to = self.for_reply("Long reply", token)?;
        // SAFETY: the caller's promise.
        unsafe { self.send_long(to, long, waiter) }?;
        token.may_reply = false;
        Ok(())
    }

    /// A reply does not go over its request. The requester would keep taking that line back while the
    /// stores of the payload, which come first, wait for theirs.
    ///
    /// # Safety
    /// The payload is readable until local completion, and the target expects the range to change.
    #[inline(always)]
    pub(super) unsafe fn send_long(
        &self,
        to: Destination,
        long: Long<'_>,
        waiter: &dyn Waiter,
    ) -> Result<()> {
        let call = if to.class == Class::Request { "Long request" } else { "Long reply" };
        long.message.check(call, MAX_LONG)?;
        let transport = self.transport;
        let range = long.range();
        let record = long.message.encode_long(self.rank, &range);
        let mut when_full = when_full(to.class, long.mode, waiter);
        let source = long.payload().as_ptr();
        let len = long.payload().len();
        if len > 0 {
            let at = Location { rank: to.rank, endpoint: to.endpoints.target };
            let place = match transport.regions.mapped(at, long.address, len) {
                Some(destination) => Place::Mapped(destination),
                None => self.place(call, at, Piece { address: long.address, len }, to.channel)?,
            };
            match place {
                Place::Mapped(destination) => {
                    // A call that is refused must leave the target's memory as it was.
                    when_full = transport.refuse_now_or_never(to, record.len(), when_full)?;
                    // SAFETY: the range is checked, and the caller vouches that it may change.
                    unsafe { copy(destination, source, len) };
                }
                Place::Far(target) => {
                    // The call is given copies, so that the values themselves can stay in registers.
                    let Long { message, address, local, mode } = long;
                    let long = Long { message, address, local, mode };
                    // SAFETY: as above.
                    return unsafe { self.send_long_far(&{ to }, &{ target }, long, waiter) };
                }
            }
        }
        self.send(to, record, when_full)
    }

    /// For a range that is not in a neighbour's attached segment.
    #[inline(never)]
    fn place(
        &self,
        call: &'static str,
        at: Location,
        range: Piece,
        channel: Option<usize>,
    ) -> Result<Place> {
        self.transport.place(call, at, range, channel)
    }

    /// As [`send_long`](Self::send_long), for a checked range that is not mapped here.
    #[inline(never)]
    unsafe fn send_long_far(
        &self,
        &to: &Destination,
        target: &Target,
        long: Long<'_>,
        waiter: &dyn Waiter,
    ) -> Result<()> {
        let transport = self.transport;
        let range = long.range();
        let record = long.message.encode_long(self.rank, &range);
        let when_full = when_full(to.class, long.mode, waiter);
        let len = long.payload().len();
        let runs = [Run::contiguous(long.payload().as_ptr().cast_mut(), 0, len)];
        if long.mode == Mode::Wait
            // SAFETY: the caller's promise. A call that may be refused does not copy first.
            && unsafe { transport.try_copy_privately(Direction::Put, target, runs) }
        {
            return self.send(to, record, when_full);
        }
        let local = if let Local::WithRemote = long.local { Local::Now } else { long.local };
        let must_not_wait =
            long.mode == Mode::Immediate || (to.class == Class::Reply && len <= MAX_COPIED_REPLY);
        // However it learns of local completion, the caller of a Long soon wants its source back.
        let copy = transport.net.prefers_copy(target, len)
            || (must_not_wait && matches!(local, Local::Now));
        let record = record.between(to.endpoints, &mut [0; _]).to_vec();
        let then = Some(RemoteCompletion::message(to.class, record));
        local.track(waiter, |local| {
            let tracking = Tracking { done: None, local, copy };
            // SAFETY: as above; and the caller keeps the payload until local completion.
            let has_room = unsafe { transport.net.put(target, runs, then, tracking, when_full) }?;
            if !has_room {
                transport.pause(to.rank, 1 << target.channel);
            }
            Ok(())
        })
    }
}
