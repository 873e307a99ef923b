//! Active messages.

use super::Runtime;
use crate::am::{Handler, Negotiated, Negotiation, Prepared, Recipient, Token};
use crate::event::{Local, Mode};
use crate::memory::EndpointPair;
use crate::transport::record::Message;
use crate::{Rank, Result};

impl Runtime {
    /// Registers a handler on this rank. No message may name it before that: follow with a barrier.
    ///
    /// # Safety
    /// For the rest of the process, any threads may call it at once, with what any rank sends it.
    pub unsafe fn register(&self, index: u8, handler: Handler) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.am.register(index, handler) }
    }

    /// Sends a Short or Medium request. The payload is copied before this returns. Unless `mode` is
    /// `Immediate`, this may run other messages' handlers. A request of any kind to this rank has been
    /// handled when its call returns, and so has its reply.
    #[inline(always)]
    pub fn request(
        &'static self,
        to: impl Into<EndpointPair>,
        message: Message<'_>,
        mode: Mode,
    ) -> Result<()> {
        self.am.request(to.into(), message, mode, self.progress)
    }

    /// Sends a Short or Medium reply. The payload is copied before this returns.
    #[inline(always)]
    pub fn reply(&'static self, token: &mut Token, message: Message<'_>, mode: Mode) -> Result<()> {
        self.am.reply(token, message, mode)
    }

    /// Sends a request whose payload goes to `address` in the segment of the endpoint that `to` names.
    ///
    /// # Safety
    /// The payload is readable until local completion, and the owner of the target range expects
    /// it to change.
    pub unsafe fn request_long(
        &'static self,
        to: impl Into<EndpointPair>,
        message: Message<'_>,
        address: usize,
        local: Local<'_>,
        mode: Mode,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.am.request_long(to.into(), message, address, local, mode, self.progress) }
    }

    /// Sends a reply whose payload goes to `address` in the segment of the endpoint that sent the request.
    ///
    /// # Safety
    /// As for [`request_long`](Self::request_long). A Medium's payload ends with its handler, so as
    /// a source it needs [`Local::Now`].
    pub unsafe fn reply_long(
        &'static self,
        token: &mut Token,
        message: Message<'_>,
        address: usize,
        local: Local<'_>,
        mode: Mode,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.am.reply_long(token, message, address, local, mode, self.progress) }
    }

    /// Prepares a request with `args` arguments and room for between `least` and `most` bytes.
    pub fn prepare_request(
        &'static self,
        rank: Rank,
        args: usize,
        (least, most): (usize, usize),
        mode: Mode,
    ) -> Result<Prepared<'static>> {
        let to = self.am.for_request("prepare request", rank.into())?;
        self.am.prepare(to, None, args, least..=most, mode, self.progress)
    }

    /// Prepares a reply with `args` arguments and room for between `least` and `most` bytes.
    pub fn prepare_reply<'a>(
        &'static self,
        token: &'a mut Token,
        args: usize,
        (least, most): (usize, usize),
        mode: Mode,
    ) -> Result<Prepared<'a>> {
        let to = self.am.for_reply("prepare reply", token)?;
        self.am.prepare(to, Some(token), args, least..=most, mode, self.progress)
    }

    /// Settles the size of a Medium or a Long, whose payload is written before it is committed.
    pub fn negotiate<'a>(
        &'static self,
        to: Recipient<'a>,
        negotiation: Negotiation,
    ) -> Result<Negotiated<'a>> {
        self.am.negotiate(to, negotiation, self.progress)
    }
}
