//! Active messages.
//!
//! A send is inlined whole, which folds away what its caller knows. A debugging build leaves that out,
//! since it is much code for each call.

use std::ops::RangeInclusive;

use super::Runtime;
use crate::am::{
    Handler, Long, Negotiated, Negotiation, Prepared, Recipient, Token, check_unreserved,
};
use crate::event::{Local, Mode};
use crate::memory::EndpointPair;
use crate::profile;
use crate::transport::record::{Kind, Message};
use crate::{Rank, Result};

#[inline(always)]
#[track_caller]
fn record(call: &'static str, peer: Rank, message: &Message<'_>) -> profile::Frame {
    profile::transfer(call, profile::Kind::Message, peer, || message.payload.map_or(0, <[u8]>::len))
}

impl Runtime {
    /// Registers a handler on this rank. No message may name it before that: follow with a barrier.
    ///
    /// # Safety
    /// For the rest of the process, any threads may call it at once, with what any rank sends it.
    pub unsafe fn register(&self, index: u8, handler: Handler) -> Result<()> {
        let handler = if profile::is_recording() { handler.recorded() } else { handler };
        // SAFETY: the caller's promise.
        unsafe { self.am.register(index, handler) }
    }

    /// Sends a Short or Medium request. The payload is copied before this returns. Unless `mode` is
    /// `Immediate`, this may run other messages' handlers. A request of any kind to this rank has been
    /// handled when its call returns, and so has its reply.
    #[cfg_attr(not(debug_assertions), inline(always))]
    #[track_caller]
    pub fn request(
        &'static self,
        to: impl Into<EndpointPair>,
        message: Message<'_>,
        mode: Mode,
    ) -> Result<()> {
        check_unreserved("request", message.handler)?;
        let to = to.into();
        let _call = record("request", to.remote.rank, &message);
        self.am.request(to, message, mode, self.progress)
    }

    /// Sends a Short or Medium reply. The payload is copied before this returns.
    #[cfg_attr(not(debug_assertions), inline(always))]
    #[track_caller]
    pub fn reply(&'static self, token: &mut Token, message: Message<'_>, mode: Mode) -> Result<()> {
        check_unreserved("reply", message.handler)?;
        let _call = record("reply", token.source(), &message);
        self.am.reply(token, message, mode)
    }

    /// Sends a request whose payload goes to `address` in the segment of the endpoint that `to` names.
    ///
    /// # Safety
    /// The payload is readable until local completion, and the owner of the target range expects
    /// it to change.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub unsafe fn request_long(
        &'static self,
        to: impl Into<EndpointPair>,
        message: Message<'_>,
        address: usize,
        local: Local<'_>,
        mode: Mode,
    ) -> Result<()> {
        let long = Long { message, address, local, mode };
        // SAFETY: the caller's promise.
        unsafe { self.am.request_long(to.into(), long, self.progress) }
    }

    /// Sends a reply whose payload goes to `address` in the segment of the endpoint that sent the request.
    ///
    /// # Safety
    /// As for [`request_long`](Self::request_long). A Medium's payload ends with its handler, so as
    /// a source it needs [`Local::Now`].
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub unsafe fn reply_long(
        &'static self,
        token: &mut Token,
        message: Message<'_>,
        address: usize,
        local: Local<'_>,
        mode: Mode,
    ) -> Result<()> {
        let long = Long { message, address, local, mode };
        // SAFETY: the caller's promise.
        unsafe { self.am.reply_long(token, long, self.progress) }
    }

    /// Prepares a request with `args` arguments and room for a payload. `sizes` gives the least
    /// and the most bytes that will do.
    pub fn prepare_request(
        &'static self,
        rank: Rank,
        args: usize,
        sizes: (usize, usize),
        mode: Mode,
    ) -> Result<Prepared<'static>> {
        self.prepare(Recipient::Rank(rank), args, sizes.0..=sizes.1, mode)
    }

    /// Prepares a reply with `args` arguments and room for a payload. `sizes` gives the least
    /// and the most bytes that will do.
    pub fn prepare_reply<'a>(
        &'static self,
        token: &'a mut Token,
        args: usize,
        sizes: (usize, usize),
        mode: Mode,
    ) -> Result<Prepared<'a>> {
        self.prepare(Recipient::Requester(token), args, sizes.0..=sizes.1, mode)
    }

    fn prepare<'a>(
        &'static self,
        to: Recipient<'a>,
        args: usize,
        sizes: RangeInclusive<usize>,
        mode: Mode,
    ) -> Result<Prepared<'a>> {
        let negotiation = Negotiation { mode, ..Negotiation::new(Kind::Medium, args, sizes) };
        self.negotiate(to, negotiation).map(Prepared)
    }

    /// Settles the size of a Medium or a Long, whose payload is written before it is committed.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn negotiate<'a>(
        &'static self,
        to: Recipient<'a>,
        negotiation: Negotiation,
    ) -> Result<Negotiated<'a>> {
        self.am.negotiate(to, negotiation, self.progress)
    }
}
