//! Sending requests and replies.

use gasline_pshm::{Class, InPlaceReply, MAX_IN_PLACE_REPLY, copy};

use super::ActiveMessages;
use super::dispatch::Token;
use super::own::keep_own_reply;
use crate::event::{Local, Mode, Waiter, WhenFull};
use crate::layout::{Direction, Piece, Run};
use crate::memory::{EndpointPair, Location};
use crate::thread::{Context, Thread};
use crate::transport::net::{MAX_COPIED_REPLY, RemoteCompletion, Tracking};
use crate::transport::record::{Encoded, Endpoints, MAX_LONG, MAX_MEDIUM, Message};
use crate::transport::{Destination, Place};
use crate::{Error, Rank, Result};

/// A reply that may not be refused is queued, since its handler must not wait for the peer.
#[inline(always)]
pub(super) fn when_full(class: Class, mode: Mode, waiter: &dyn Waiter) -> WhenFull<'_> {
    match (class, mode) {
        (Class::Reply, Mode::Wait) => WhenFull::Queue,
        _ => WhenFull::new(mode, waiter),
    }
}

impl ActiveMessages {
    /// Where a request goes, if this thread may send one.
    #[inline(always)]
    pub fn for_request(&self, call: &'static str, to: EndpointPair) -> Result<Destination> {
        Thread::client(call)?;
        if to.local != 0 {
            self.transport.regions.check_endpoint(call, to.local)?;
        }
        let endpoints = Endpoints { source: to.local, target: to.remote.endpoint };
        Ok(Destination { endpoints, ..self.transport.destination(call, to.remote.rank)? })
    }

    /// Where the reply to `token` goes, if this thread may send one.
    #[inline(always)]
    pub fn for_reply(&self, call: &'static str, token: &Token) -> Result<Destination> {
        token.check_may_reply()?;
        if Thread::current().context.get() == Context::Prepared {
            return Err(Error::WhilePrepared { call });
        }
        let back = self.transport.destination(call, token.source())?;
        let endpoints =
            Endpoints { source: token.endpoints.target, target: token.endpoints.source };
        let channel = token.channel.map(usize::from);
        Ok(Destination { class: Class::Reply, endpoints, channel, ..back })
    }

    /// Whether a message's record goes to the transport as it is.
    #[inline(always)]
    pub(super) fn is_usual(&self, to: Destination) -> bool {
        to.rank != self.rank && to.endpoints == Endpoints::FIRST
    }

    /// Sends a message to any rank, this one included. A reply must not be given [`WhenFull::Wait`].
    #[inline(always)]
    pub fn send(
        &self,
        to: Destination,
        message: Encoded<'_>,
        when_full: WhenFull<'_>,
    ) -> Result<()> {
        if self.is_usual(to) {
            return self.transport.send(to, message, when_full);
        }
        self.send_unusually(to, &message, when_full)
    }

    #[inline(never)]
    fn send_unusually(
        &self,
        to: Destination,
        message: &Encoded<'_>,
        when_full: WhenFull<'_>,
    ) -> Result<()> {
        let mut room = [0; _];
        let message = message.between(to.endpoints, &mut room);
        match to.class {
            Class::Request if to.rank == self.rank => self.run_own_request(&message),
            Class::Reply if to.rank == self.rank && keep_own_reply(&message) => {}
            _ => return self.transport.send(to, message, when_full),
        }
        Ok(())
    }

    /// Returns false if the call needs the general path, be it only to fail there.
    #[inline(always)]
    fn try_quickly(
        &self,
        rank: Rank,
        class: Class,
        line: &mut Option<InPlaceReply>,
        message: Message<'_>,
    ) -> bool {
        let (thread, Some(place)) = (Thread::current(), self.places.of(rank)) else { return false };
        let usual = if class == Class::Request { Context::Client } else { Context::Handler };
        thread.context.get() == usual
            && rank != self.rank
            && message.fits(MAX_IN_PLACE_REPLY)
            && self.transport.try_send_quickly(
                thread,
                place,
                class,
                line,
                message.encode(self.rank),
            )
    }

    #[inline(always)]
    pub fn request(
        &self,
        to: EndpointPair,
        message: Message<'_>,
        mode: Mode,
        waiter: &dyn Waiter,
    ) -> Result<()> {
        let is_plain = to.local | to.remote.endpoint == 0;
        if !(is_plain && self.try_quickly(to.remote.rank, Class::Request, &mut None, message)) {
            self.request_generally(
                to,
                message.handler,
                message.args,
                message.payload,
                mode,
                waiter,
            )?;
        }
        waiter.count_request(mode);
        Ok(())
    }

    // These two take a message in parts, or the quick path would have to store it for them.
    #[inline(never)]
    fn request_generally(
        &self,
        to: EndpointPair,
        handler: u8,
        args: &[u32],
        payload: Option<&[u8]>,
        mode: Mode,
        waiter: &dyn Waiter,
    ) -> Result<()> {
        let (to, message) = (self.for_request("request", to)?, Message { handler, args, payload });
        message.check("request", MAX_MEDIUM)?;
        let (message, when_full) =
            (message.encode(self.transport.rank), WhenFull::new(mode, waiter));
        self.send(to, message, when_full)
    }

    #[inline(never)]
    fn reply_generally(
        &self,
        token: &Token,
        handler: u8,
        args: &[u32],
        payload: Option<&[u8]>,
        mode: Mode,
    ) -> Result<()> {
        let (to, message) = (self.for_reply("reply", token)?, Message { handler, args, payload });
        message.check("reply", MAX_MEDIUM)?;
        let when_full = if mode == Mode::Wait { WhenFull::Queue } else { WhenFull::Refuse };
        self.send(to, message.encode(self.transport.rank), when_full)
    }

    #[inline(always)]
    pub fn reply(&self, token: &mut Token, message: Message<'_>, mode: Mode) -> Result<()> {
        if !(token.may_reply
            && token.endpoints == Endpoints::FIRST
            && self.try_quickly(token.source(), Class::Reply, &mut token.in_place, message))
        {
            self.reply_generally(token, message.handler, message.args, message.payload, mode)?;
        }
        token.may_reply = false;
        Ok(())
    }

    /// Sends one of several replies to a request, for a response that one Medium cannot hold.
    pub fn reply_in_part(&self, token: &mut Token, message: Message<'_>) -> Result<()> {
        token.may_reply = true;
        self.reply(token, message, Mode::Wait)
    }

    /// # Safety
    /// As for [`send_long`](Self::send_long).
    pub unsafe fn request_long(
        &self,
        to: EndpointPair,
        message: Message<'_>,
        address: usize,
        local: Local<'_>,
        mode: Mode,
        waiter: &dyn Waiter,
    ) -> Result<()> {
        let to = self.for_request("Long request", to)?;
        // SAFETY: the caller's promise.
        unsafe { self.send_long(to, message, address, local, mode, waiter) }?;
        waiter.count_request(mode);
        Ok(())
    }

    /// # Safety
    /// As for [`send_long`](Self::send_long).
    pub unsafe fn reply_long(
        &self,
        token: &mut Token,
        message: Message<'_>,
        address: usize,
        local: Local<'_>,
        mode: Mode,
        waiter: &dyn Waiter,
    ) -> Result<()> {
        let to = self.for_reply("Long reply", token)?;
        // SAFETY: the caller's promise.
        unsafe { self.send_long(to, message, address, local, mode, waiter) }?;
        token.may_reply = false;
        Ok(())
    }

    /// Sends a message whose payload goes to `address` in the segment of its target's endpoint.
    ///
    /// # Safety
    /// The payload is readable until local completion, and the target expects the range to change.
    unsafe fn send_long(
        &self,
        to: Destination,
        message: Message<'_>,
        address: usize,
        local: Local<'_>,
        mode: Mode,
        waiter: &dyn Waiter,
    ) -> Result<()> {
        let call = if to.class == Class::Request { "Long request" } else { "Long reply" };
        message.check(call, MAX_LONG)?;
        let (transport, payload) = (self.transport, message.payload.unwrap_or_default());
        let (place, len) = ([address as u64, payload.len() as u64], payload.len());
        let record = message.encode_long(transport.rank, &place);
        let when_full = when_full(to.class, mode, waiter);
        if payload.is_empty() {
            return self.send(to, record, when_full);
        }
        let at = Location { rank: to.rank, endpoint: to.endpoints.target };
        let runs = [Run::contiguous(payload.as_ptr().cast_mut(), 0, len)];
        match transport.place(call, at, Piece { address, len }, to.channel)? {
            Place::Mapped(destination) => {
                // A call that is refused must leave the target's memory as it was.
                let when_full = transport.refuse_now_or_never(to, record.len(), when_full)?;
                // SAFETY: the range is checked, and the caller vouches that it may change.
                unsafe { copy(destination, payload.as_ptr(), len) };
                self.send(to, record, when_full)
            }
            Place::Far(target)
                // SAFETY: as above. A call that may be refused does not copy first.
                if mode == Mode::Wait
                    && unsafe { transport.try_copy_privately(Direction::Put, &target, runs) } =>
            {
                self.send(to, record, when_full)
            }
            Place::Far(target) => {
                let local = if let Local::WithRemote = local { Local::Now } else { local };
                let must_not_wait = mode == Mode::Immediate
                    || (to.class == Class::Reply && len <= MAX_COPIED_REPLY);
                let copy = (must_not_wait || transport.net.prefers_copy(&target, len))
                    && matches!(local, Local::Now);
                let record = record.between(to.endpoints, &mut [0; _]).to_vec();
                let then = Some(RemoteCompletion::message(to.class, record));
                local.track(waiter, |local| {
                    let tracking = Tracking { done: None, local, copy };
                    // SAFETY: as above; and the caller keeps the payload until local completion.
                    let has_room =
                        unsafe { transport.net.put(&target, runs, then, tracking, when_full) }?;
                    if !has_room {
                        transport.pause(to.rank, 1 << target.channel);
                    }
                    Ok(())
                })
            }
        }
    }
}
