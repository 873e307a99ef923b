//! Negotiated payloads: Mediums and Longs, from the runtime's buffer or from the client's.

use super::ActiveMessages;
use super::dispatch::Token;
use super::prepare::{Prepared, check_commit, check_range};
use crate::event::{Local, Mode, Waiter};
use crate::memory::EndpointPair;
use crate::transport::record::{Kind, MAX_LONG, MAX_MEDIUM, Message};
use crate::{Error, Rank, Result};

/// Who a negotiated message is for.
#[derive(Debug)]
#[non_exhaustive]
pub enum Recipient<'a> {
    /// It is a request to this rank.
    Rank(Rank),
    /// It is a request between these endpoints.
    Pair(EndpointPair),
    /// It is the reply to this request.
    Requester(&'a mut Token),
}

/// What a sender asks for.
#[derive(Debug)]
#[non_exhaustive]
pub struct Negotiation {
    /// `Medium` or `Long`.
    pub kind: Kind,
    /// The number of arguments.
    pub args: usize,
    /// The sizes of payload that will do.
    pub sizes: std::ops::RangeInclusive<usize>,
    /// The sender's own buffer, or null to be given one.
    pub buffer: *mut u8,
    /// What to do when there is no room.
    pub mode: Mode,
}

impl Negotiation {
    /// One that waits for room, and is given a buffer.
    pub fn new(kind: Kind, args: usize, sizes: std::ops::RangeInclusive<usize>) -> Self {
        Self { kind, args, sizes, buffer: std::ptr::null_mut(), mode: Mode::Wait }
    }
}

/// A [`Recipient`], with one way to name a request's.
enum To<'a> {
    Request(EndpointPair),
    Reply(&'a mut Token),
}

enum Plan<'a> {
    /// A Medium that has its room.
    Reserved(Prepared<'a>),
    /// An ordinary send at the commit, from the client's buffer or from this one.
    Later {
        to: To<'a>,
        is_long: bool,
        words: Vec<u128>,
    },
    Sent,
}

/// A message whose size has been settled. Until it is committed, or cancelled by a drop, its thread
/// makes no other call that communicates.
pub struct Negotiated<'a> {
    am: &'static ActiveMessages,
    waiter: &'static dyn Waiter,
    plan: Plan<'a>,
    args: usize,
    buffer: *mut u8,
    size: usize,
}

impl ActiveMessages {
    pub fn negotiate<'a>(
        &'static self,
        to: Recipient<'a>,
        Negotiation { kind, args, sizes, buffer, mode }: Negotiation,
        waiter: &'static dyn Waiter,
    ) -> Result<Negotiated<'a>> {
        let to = match to {
            Recipient::Rank(rank) => To::Request(rank.into()),
            Recipient::Pair(pair) => To::Request(pair),
            Recipient::Requester(token) => To::Reply(token),
        };
        let is_long = kind == Kind::Long;
        let (plan, ours, size) = if !is_long && (buffer.is_null() || mode == Mode::Immediate) {
            let (to, token) = match to {
                To::Request(pair) => (self.for_request("prepare request", pair)?, None),
                To::Reply(token) => (self.for_reply("prepare reply", token)?, Some(token)),
            };
            let mut prepared = self.prepare(to, token, args, sizes, mode, waiter)?;
            let (ours, size) = (prepared.payload().as_mut_ptr(), prepared.payload().len());
            (Plan::Reserved(prepared), ours, size)
        } else {
            let limit = if is_long && !buffer.is_null() { MAX_LONG } else { MAX_MEDIUM };
            check_range("prepare", args, *sizes.start(), *sizes.end(), limit)?;
            let size = limit.min(*sizes.end());
            let mut words = vec![0; if buffer.is_null() { size.div_ceil(16) } else { 0 }];
            let ours = words.as_mut_ptr().cast();
            (Plan::Later { to, is_long, words }, ours, size)
        };
        let buffer = if buffer.is_null() { ours } else { buffer };
        Ok(Negotiated { am: self, waiter, plan, args, buffer, size })
    }
}

impl Negotiated<'_> {
    /// Where the payload is to be written, and the most that it may be.
    pub fn buffer(&self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.buffer, self.size)
    }

    /// Sends the first `len` bytes, for a Long to `address`. After [`Error::WouldBlock`] it may be
    /// committed again. `local` matters only for a Long from the sender's own buffer.
    ///
    /// # Safety
    /// The sender's own buffer is readable until local completion. For a Long, the owner of the
    /// target range expects it to change.
    pub unsafe fn commit(
        &mut self,
        handler: u8,
        args: &[u32],
        len: usize,
        address: usize,
        local: Local<'_>,
        mode: Mode,
    ) -> Result<()> {
        check_commit(args.len(), len, self.args, self.size)?;
        if matches!(&self.plan, Plan::Reserved(it) if mode == Mode::Immediate && !it.has_room()) {
            return Err(Error::WouldBlock);
        }
        let (am, waiter, mut plan) =
            (self.am, self.waiter, std::mem::replace(&mut self.plan, Plan::Sent));
        let sent = match plan {
            Plan::Sent => Err(Error::Invalid("commit: the message has been sent already".into())),
            Plan::Reserved(mut prepared) => {
                let room = prepared.payload().as_mut_ptr();
                if room != self.buffer {
                    // SAFETY: the sender's buffer and the room both have `size` bytes.
                    unsafe { room.copy_from_nonoverlapping(self.buffer, len) };
                }
                return prepared.commit(handler, args, len);
            }
            Plan::Later { ref mut to, is_long, ref words } => {
                // SAFETY: the buffer has `size` bytes.
                let payload = Some(unsafe { std::slice::from_raw_parts(self.buffer, len) });
                let message = Message { handler, args, payload };
                let local = if words.is_empty() { local } else { Local::Now };
                // SAFETY: the caller's promise; and our own buffer is read before this returns.
                unsafe {
                    match (to, is_long) {
                        (To::Request(pair), false) => am.request(*pair, message, mode, waiter),
                        (To::Reply(token), false) => am.reply(token, message, mode),
                        (To::Request(pair), true) => {
                            am.request_long(*pair, message, address, local, mode, waiter)
                        }
                        (To::Reply(token), true) => {
                            am.reply_long(token, message, address, local, mode, waiter)
                        }
                    }
                }
            }
        };
        if sent.is_err() {
            self.plan = plan;
        }
        sent
    }
}
