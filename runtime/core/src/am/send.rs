//! Sending Shorts and Mediums, and the record of any other active message.
//!
//! A call checks its arguments, encodes them, and writes the record wherever its destination reads it.
//! The way to a neighbour with room is inlined from end to end, and every other is a call that carries on
//! from where it branches off.

use gasline_pshm::{Class, MAX_IN_PLACE_REPLY};

use super::ActiveMessages;
use super::dispatch::Token;
use crate::event::{Mode, Waiter, WhenFull};
use crate::memory::EndpointPair;
use crate::thread::{Context, Thread};
use crate::transport::Destination;
use crate::transport::record::{Encoded, Endpoints, MAX_MEDIUM, Message};
use crate::{Error, Result};

/// A reply that may not be refused is queued, since its handler must not wait for the peer.
#[inline]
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
            std::hint::cold_path();
            self.transport.regions.check_endpoint(call, to.local)?;
        }
        self.places.check(call, to.remote.rank)?;
        Ok(Destination {
            rank: to.remote.rank,
            class: Class::Request,
            endpoints: Endpoints { source: to.local, target: to.remote.endpoint },
            channel: None,
        })
    }

    /// Where the reply to `token` goes, if this thread may send one.
    #[inline(always)]
    pub(super) fn for_reply(&self, call: &'static str, token: &Token) -> Result<Destination> {
        token.check_may_reply()?;
        if Thread::current().context.get() == Context::Prepared {
            return Err(Error::WhilePrepared { call: call.into() });
        }
        Ok(Destination {
            rank: token.source(),
            class: Class::Reply,
            endpoints: Endpoints { source: token.endpoints.target, target: token.endpoints.source },
            channel: token.channel.map(usize::from),
        })
    }

    #[inline(always)]
    pub fn request(
        &self,
        to: EndpointPair,
        message: Message<'_>,
        mode: Mode,
        waiter: &dyn Waiter,
    ) -> Result<()> {
        let to = self.for_request("request", to)?;
        message.check("request", MAX_MEDIUM)?;
        self.send(to, message.encode(self.rank), WhenFull::new(mode, waiter))?;
        waiter.count_request(mode, message.payload.map_or(0, <[u8]>::len));
        Ok(())
    }

    #[inline(always)]
    pub fn reply(&self, token: &mut Token, message: Message<'_>, mode: Mode) -> Result<()> {
        let to = self.for_reply("reply", token)?;
        message.check("reply", MAX_MEDIUM)?;
        let when_full = if mode == Mode::Wait { WhenFull::Queue } else { WhenFull::Refuse };
        self.send_reply(token, to, message.encode(self.rank), when_full)
    }

    /// Sends one of several replies to a request, for a response that one Medium cannot hold.
    pub fn reply_in_part(&self, token: &mut Token, message: Message<'_>) -> Result<()> {
        token.may_reply = true;
        self.reply(token, message, Mode::Wait)
    }

    /// As [`send`](Self::send), but the reply goes over its request if it can.
    #[inline(always)]
    pub(super) fn send_reply(
        &self,
        token: &mut Token,
        to: Destination,
        message: Encoded<'_>,
        when_full: WhenFull<'_>,
    ) -> Result<()> {
        if message.len() <= MAX_IN_PLACE_REPLY
            && to.endpoints == Endpoints::FIRST
            && let Some(line) = token.in_place.take()
        {
            self.transport.reply_in_place(to.rank, line, message);
        } else {
            self.send(to, message, when_full)?;
        }
        token.may_reply = false;
        Ok(())
    }

    /// Sends a message to any rank, this one included. A reply must not be given [`WhenFull::Wait`].
    #[inline(always)]
    pub fn send(
        &self,
        to: Destination,
        message: Encoded<'_>,
        when_full: WhenFull<'_>,
    ) -> Result<()> {
        if to.endpoints != Endpoints::FIRST {
            // The call borrows copies, so that the values themselves can stay in registers.
            return self.send_naming_endpoints(&{ to }, &{ message }, &{ when_full });
        }
        if to.rank == self.rank && self.send_to_self(to.class, message) {
            return Ok(());
        }
        // This copy of the places has been checked, so the lookup needs no second test.
        self.transport.send_to(self.places.of(to.rank), to, message, when_full)
    }

    #[cold]
    #[inline(never)]
    fn send_naming_endpoints(
        &self,
        to: &Destination,
        message: &Encoded<'_>,
        &when_full: &WhenFull<'_>,
    ) -> Result<()> {
        let mut room = [0; _];
        let message = message.between(to.endpoints, &mut room);
        self.send(Destination { endpoints: Endpoints::FIRST, ..*to }, message, when_full)
    }
}
