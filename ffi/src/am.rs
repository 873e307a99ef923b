//! Sending active messages with fixed payloads.

use std::ffi::c_int;

use gasline_core::Rank;
use gasline_core::extension::{Extension, profile};
use gasline_core::raw::{
    EndpointPair, Event, Kind, Local, MAX_ARGS, MAX_LONG, MAX_MEDIUM, Message, Token,
};

use crate::abi::{Array, Flags};
use crate::c;
use crate::error::{Call, OrFail, runtime, valid};
use crate::event::{Handle, LocalOption, mode, with_implicit};
use crate::recording::{self, Inside};
use crate::rma::one_piece;
use crate::strict::{Operation, Signature};
use crate::team::Tm;

const _: () = assert!(
    MAX_ARGS == c::GASLINEI_MAX_ARGS as usize
        && MAX_MEDIUM == c::GASLINEI_MAX_MEDIUM as usize
        && MAX_LONG == c::GASLINEI_MAX_LONG as usize
);

/// The arguments of a message, from the headers' inline calls. Those never pass null.
#[repr(transparent)]
pub struct Args(*const u32);

impl Args {
    /// `count` is the number that the C caller gave.
    #[inline]
    pub fn get(&self, count: usize) -> &[u32] {
        // SAFETY: the C caller gave that many.
        unsafe { std::slice::from_raw_parts(self.0, count) }
    }
}

/// The endpoints that a request goes between.
#[inline(always)]
pub fn target(call: impl Call, tm: Option<&Tm>, rank: Rank) -> EndpointPair {
    let tm = valid(call, tm);
    EndpointPair { local: tm.local, remote: tm.locate(call, rank) }
}

/// The C result: not 0 if nothing was sent, for lack of room.
#[inline(always)]
pub fn outcome(call: impl Call, sent: gasline_core::Result<()>) -> c_int {
    sent.unless_blocked(call).is_none().into()
}

/// A message, as the profile and `--strict` see it.
#[derive(Clone, Copy)]
pub struct Sending<'a> {
    pub message: Message<'a>,
    pub kind: Kind,
    pub is_request: bool,
    pub to: EndpointPair,
    pub local: LocalOption,
    pub flags: Flags,
}

impl<'a> Sending<'a> {
    #[inline(always)]
    fn request(
        to: EndpointPair,
        kind: Kind,
        message: Message<'a>,
        local: LocalOption,
        flags: Flags,
    ) -> Self {
        Self { message, kind, is_request: true, to, local, flags }
    }

    #[inline(always)]
    fn reply(
        token: &Token,
        kind: Kind,
        message: Message<'a>,
        local: LocalOption,
        flags: Flags,
    ) -> Self {
        Self { message, kind, is_request: false, to: requester(token), local, flags }
    }

    /// Makes the call: `send` returns its result.
    #[inline(always)]
    pub fn by(self, call: &'static str, send: impl FnOnce() -> c_int) -> c_int {
        let inside = if recording::is_observed() { self.enter(call) } else { Inside::NONE };
        let refused = send();
        inside.finish(if refused == 0 { Handle::DONE } else { Handle::NO_OP });
        refused
    }

    #[cold]
    #[inline(never)]
    fn enter(self, call: &'static str) -> Inside {
        let Self { message, kind, is_request, to, local, flags } = self;
        let payload = message.payload.unwrap_or_default();
        let inside = recording::start_operation(call, recording::Kind::Message, || Operation {
            form: c::GASLINEI_NBI,
            category: c::GEX_EC_AM,
            local,
            flags,
            ends: Some((to.local, to.remote)),
            pieces: one_piece(payload.as_ptr(), payload.len()),
            signature: Some(Signature::new(message.handler, kind, is_request, message.args.len())),
        });
        profile::note_transfer(to.remote.rank, payload.len());
        inside
    }
}

#[inline(always)]
pub fn requester(token: &Token) -> EndpointPair {
    EndpointPair { local: token.endpoint(), remote: token.source().into() }
}

/// Sends a Long, and reports its local completion as `option` asks.
#[inline(always)]
pub fn send_long(
    call: impl Call,
    option: LocalOption,
    send: impl FnOnce(Local<'_>) -> gasline_core::Result<()>,
) -> c_int {
    let mut event = Event::new();
    let is_tracked = option == LocalOption::GROUP || option.has_place();
    if option == LocalOption::GROUP {
        // The send may run handlers, which have no implicit operations, so the event can be borrowed.
        with_implicit(c::GEX_EC_AM, |implicit| std::mem::swap(implicit, &mut event));
    }
    let sent = send(if is_tracked { Local::Event(&mut event) } else { Local::Now });
    let refused = outcome(call, sent);
    if option == LocalOption::GROUP {
        with_implicit(c::GEX_EC_AM, |implicit| std::mem::swap(implicit, &mut event));
    } else if is_tracked {
        option.report(event.into());
    }
    refused
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_request_short(
    tm: Option<&Tm>,
    rank: Rank,
    handler: u8,
    flags: Flags,
    args: Args,
    count: usize,
) -> c_int {
    const CALL: &str = "gex_AM_RequestShort";
    let message = Message { handler, args: args.get(count), payload: None };
    let runtime = runtime(CALL);
    let to = target(CALL, tm, rank);
    Sending::request(to, Kind::Short, message, LocalOption::NOW, flags).by(
        CALL,
        #[inline(always)]
        || outcome(CALL, runtime.request_any(to, message, mode(flags))),
    )
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_reply_short(
    token: Option<&mut Token>,
    handler: u8,
    flags: Flags,
    args: Args,
    count: usize,
) -> c_int {
    const CALL: &str = "gex_AM_ReplyShort";
    let message = Message { handler, args: args.get(count), payload: None };
    let runtime = runtime(CALL);
    let token = valid(CALL, token);
    Sending::reply(token, Kind::Short, message, LocalOption::NOW, flags).by(
        CALL,
        #[inline(always)]
        || outcome(CALL, runtime.reply_any(token, message, mode(flags))),
    )
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_request_medium(
    tm: Option<&Tm>,
    rank: Rank,
    handler: u8,
    payload: Array<u8>,
    len: usize,
    local: LocalOption,
    flags: Flags,
    args: Args,
    count: usize,
) -> c_int {
    const CALL: &str = "gex_AM_RequestMedium";
    let message = Message { handler, args: args.get(count), payload: Some(payload.get(len)) };
    let runtime = runtime(CALL);
    let to = target(CALL, tm, rank);
    local.report(Handle::DONE);
    Sending::request(to, Kind::Medium, message, local, flags).by(
        CALL,
        #[inline(always)]
        || outcome(CALL, runtime.request_any(to, message, mode(flags))),
    )
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_reply_medium(
    token: Option<&mut Token>,
    handler: u8,
    payload: Array<u8>,
    len: usize,
    local: LocalOption,
    flags: Flags,
    args: Args,
    count: usize,
) -> c_int {
    const CALL: &str = "gex_AM_ReplyMedium";
    let message = Message { handler, args: args.get(count), payload: Some(payload.get(len)) };
    let runtime = runtime(CALL);
    let token = valid(CALL, token);
    local.report(Handle::DONE);
    Sending::reply(token, Kind::Medium, message, local, flags).by(
        CALL,
        #[inline(always)]
        || outcome(CALL, runtime.reply_any(token, message, mode(flags))),
    )
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_request_long(
    tm: Option<&Tm>,
    rank: Rank,
    handler: u8,
    payload: Array<u8>,
    len: usize,
    address: usize,
    local: LocalOption,
    flags: Flags,
    args: Args,
    count: usize,
) -> c_int {
    const CALL: &str = "gex_AM_RequestLong";
    let runtime = runtime(CALL);
    let to = target(CALL, tm, rank);
    let message = Message { handler, args: args.get(count), payload: Some(payload.get(len)) };
    Sending::request(to, Kind::Long, message, local, flags).by(
        CALL,
        #[inline(always)]
        || {
            send_long(
                CALL,
                local,
                #[inline(always)]
                // SAFETY: the client keeps the payload until local completion.
                |local| unsafe { runtime.request_long(to, message, address, local, mode(flags)) },
            )
        },
    )
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_reply_long(
    token: Option<&mut Token>,
    handler: u8,
    payload: Array<u8>,
    len: usize,
    address: usize,
    local: LocalOption,
    flags: Flags,
    args: Args,
    count: usize,
) -> c_int {
    const CALL: &str = "gex_AM_ReplyLong";
    let message = Message { handler, args: args.get(count), payload: Some(payload.get(len)) };
    let token = valid(CALL, token);
    Sending::reply(token, Kind::Long, message, local, flags).by(
        CALL,
        #[inline(always)]
        || {
            send_long(
                CALL,
                local,
                #[inline(always)]
                // SAFETY: the client keeps the payload until local completion.
                |local| unsafe {
                    runtime(CALL).reply_long(token, message, address, local, mode(flags))
                },
            )
        },
    )
}
