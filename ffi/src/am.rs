//! Sending active messages with fixed payloads.

use std::ffi::c_int;

use gasline_core::Rank;
use gasline_core::raw::{
    EndpointPair, Event, Local, MAX_ARGS, MAX_LONG, MAX_MEDIUM, Message, Mode, Token,
};

use crate::abi::{Array, Flags};
use crate::error::{Call, OrFail, runtime, valid};
use crate::event::{Handle, LocalOption, mode, with_implicit};
use crate::team::Tm;
use crate::{c, sanitizer};

const _: () = assert!(
    MAX_ARGS == c::GASLINEI_MAX_ARGS as usize
        && MAX_MEDIUM == c::GASLINEI_MAX_MEDIUM as usize
        && MAX_LONG == c::GASLINEI_MAX_LONG as usize
);

/// The endpoints that a request goes between.
#[inline(always)]
pub fn target(call: impl Call, tm: Option<&Tm>, rank: Rank) -> EndpointPair {
    runtime(call);
    let tm = valid(call, tm);
    EndpointPair { local: tm.local, remote: tm.locate(call, rank) }
}

/// The C result: not 0 if nothing was sent, for lack of room.
#[inline(always)]
pub fn outcome(call: impl Call, sent: gasline_core::Result<()>) -> c_int {
    sent.unless_blocked(call).is_none().into()
}

#[inline(always)]
fn request(call: &str, to: EndpointPair, message: Message<'_>, mode: Mode) -> c_int {
    let _inside = sanitizer::enter();
    outcome(call, runtime(call).request(to, message, mode))
}

/// Sends a Long, and reports its local completion as `option` asks.
pub fn send_long(
    call: impl Call,
    option: LocalOption,
    send: impl FnOnce(Local<'_>) -> gasline_core::Result<()>,
) -> c_int {
    let _inside = sanitizer::enter();
    let sent = match option {
        LocalOption::GROUP => with_implicit(c::GEX_EC_AM, |event| send(Local::Event(event))),
        _ if option.has_place() => {
            let mut event = Event::new();
            let sent = send(Local::Event(&mut event));
            option.report(event.into());
            sent
        }
        _ => send(Local::Now),
    };
    outcome(call, sent)
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_request_short(
    tm: Option<&Tm>,
    rank: Rank,
    handler: u8,
    flags: Flags,
    args: Array<u32>,
    count: usize,
) -> c_int {
    const CALL: &str = "gex_AM_RequestShort";
    let message = Message { handler, args: args.get(count), payload: None };
    request(CALL, target(CALL, tm, rank), message, mode(flags))
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_reply_short(
    token: Option<&mut Token>,
    handler: u8,
    flags: Flags,
    args: Array<u32>,
    count: usize,
) -> c_int {
    const CALL: &str = "gex_AM_ReplyShort";
    let _inside = sanitizer::enter();
    let message = Message { handler, args: args.get(count), payload: None };
    outcome(CALL, runtime(CALL).reply(valid(CALL, token), message, mode(flags)))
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
    args: Array<u32>,
    count: usize,
) -> c_int {
    const CALL: &str = "gex_AM_RequestMedium";
    let message = Message { handler, args: args.get(count), payload: Some(payload.get(len)) };
    local.report(Handle::DONE);
    request(CALL, target(CALL, tm, rank), message, mode(flags))
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_reply_medium(
    token: Option<&mut Token>,
    handler: u8,
    payload: Array<u8>,
    len: usize,
    local: LocalOption,
    flags: Flags,
    args: Array<u32>,
    count: usize,
) -> c_int {
    const CALL: &str = "gex_AM_ReplyMedium";
    let _inside = sanitizer::enter();
    let message = Message { handler, args: args.get(count), payload: Some(payload.get(len)) };
    local.report(Handle::DONE);
    outcome(CALL, runtime(CALL).reply(valid(CALL, token), message, mode(flags)))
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
    args: Array<u32>,
    count: usize,
) -> c_int {
    const CALL: &str = "gex_AM_RequestLong";
    let to = target(CALL, tm, rank);
    let message = Message { handler, args: args.get(count), payload: Some(payload.get(len)) };
    // SAFETY: the client keeps the payload until local completion.
    send_long(CALL, local, |local| unsafe {
        runtime(CALL).request_long(to, message, address, local, mode(flags))
    })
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
    args: Array<u32>,
    count: usize,
) -> c_int {
    const CALL: &str = "gex_AM_ReplyLong";
    let message = Message { handler, args: args.get(count), payload: Some(payload.get(len)) };
    // SAFETY: the client keeps the payload until local completion.
    send_long(CALL, local, |local| unsafe {
        runtime(CALL).reply_long(valid(CALL, token), message, address, local, mode(flags))
    })
}
