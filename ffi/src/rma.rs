//! The puts and gets that the headers do not do inline.

use std::sync::atomic::Ordering::Acquire;

use gasline_core::Rank;
use gasline_core::raw::{AtomicOp, Piece, Signal, copy};

use crate::abi::{Flags, Text};
use crate::client::Client;
use crate::error::{Call, fail, runtime};
use crate::event::{Form, Handle, LocalOption, Request};
use crate::recording::Kind;
use crate::team::Tm;
use crate::{c, sanitizer};

#[unsafe(no_mangle)]
extern "C" fn gaslinei_copy_long(destination: *mut u8, source: *const u8, len: usize) {
    /// Out of line, so that without a sanitizer its caller needs no stack frame.
    #[cold]
    #[inline(never)]
    unsafe fn copy_hidden(destination: *mut u8, source: *const u8, len: usize) {
        let _inside = sanitizer::enter();
        // SAFETY: the caller's promise.
        unsafe { copy(destination, source, len) };
    }
    // SAFETY: the header has checked the length and the remote range, and the client vouches for the
    // local one.
    unsafe {
        std::hint::assert_unchecked(len > c::GASLINEI_LONG_COPY as usize);
        match sanitizer::is_present() {
            true => copy_hidden(destination, source, len),
            false => copy(destination, source, len),
        }
    }
}

pub fn one_piece(start: *const u8, len: usize) -> Vec<Piece> {
    vec![Piece { address: start as usize, len }]
}

/// For a pair whose local endpoint may have a device segment.
#[inline(never)]
fn check_local(call: impl Call, tm: &Tm, local: *const u8, len: usize) {
    let endpoint = Client::get(call).endpoints[usize::from(tm.local)].get();
    // SAFETY: a segment is unbound before it is freed, and is not destroyed while it is in use.
    let segment = endpoint.and_then(|endpoint| unsafe { endpoint.segment.load(Acquire).as_ref() });
    if let Some(segment) = segment.filter(|_| len > 0) {
        segment.check_local(call, local as usize);
    }
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_put_far(
    tm: &Tm,
    rank: Rank,
    address: usize,
    source: *const u8,
    len: usize,
    local: LocalOption,
    flags: Flags,
    form: Form,
    call: Text,
) -> Handle {
    let runtime = runtime(call);
    let to = tm.locate(call, rank);
    let request = Request { form, category: c::GEX_EC_PUT, local, flags };
    let kind = if form == c::GASLINEI_BLOCKING { Kind::BlockingPut } else { Kind::Transfer };
    request.start(
        call,
        kind,
        (tm.local, to),
        || one_piece(source, len),
        |completion| {
            // SAFETY: the client keeps the source until local completion.
            unsafe {
                match tm.local {
                    0 => runtime.put(to, address, source, len, completion),
                    _ => {
                        check_local(call, tm, source, len);
                        runtime.put_from_any(to, address, source, len, completion)
                    }
                }
            }
        },
    )
}

/// # Safety
/// `destination` is writable until the get is complete.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gaslinei_get_far(
    tm: &Tm,
    destination: *mut u8,
    rank: Rank,
    address: usize,
    len: usize,
    flags: Flags,
    form: Form,
    call: Text,
) -> Handle {
    let runtime = runtime(call);
    let from = tm.locate(call, rank);
    let request = Request { form, category: c::GEX_EC_GET, local: LocalOption::DEFER, flags };
    let kind = if form == c::GASLINEI_BLOCKING { Kind::BlockingGet } else { Kind::Transfer };
    // SAFETY: the client keeps the destination until completion.
    request.start(
        call,
        kind,
        (tm.local, from),
        || one_piece(destination, len),
        |completion| unsafe {
            match tm.local {
                0 => runtime.get(destination, from, address, len, completion),
                _ => {
                    check_local(call, tm, destination, len);
                    runtime.get_into_any(destination, from, address, len, completion)
                }
            }
        },
    )
}

pub fn bad_value_size(call: impl Call, len: usize) -> ! {
    fail(call, format_args!("a value has at most 8 bytes, not {len}"))
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_bad_value_size(len: usize, call: Text) -> ! {
    bad_value_size(call, len)
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_put_signal(
    tm: &Tm,
    rank: Rank,
    address: usize,
    source: *const u8,
    len: usize,
    flag: usize,
    op: u32,
    value: u64,
    local: LocalOption,
    flags: Flags,
    form: Form,
    call: Text,
) -> Handle {
    let runtime = runtime(call);
    let to = tm.locate(call, rank);
    let signal = signal(call, flag, op, value);
    let request = Request { form, category: c::GEX_EC_PUT, local, flags };
    let kind = if form == c::GASLINEI_BLOCKING { Kind::BlockingPut } else { Kind::Transfer };
    request.start(
        call,
        kind,
        (tm.local, to),
        || one_piece(source, len),
        |completion| {
            // SAFETY: the client keeps the source until local completion.
            unsafe { runtime.put_signal(to, address, (source, len), signal, completion) }
        },
    )
}

pub fn signal(call: impl Call, flag: usize, op: u32, value: u64) -> Signal {
    let op = match op {
        c::GEX_OP_SET => AtomicOp::Set,
        c::GEX_OP_ADD => AtomicOp::Add,
        _ => fail(call, format_args!("the operation is {op:#x}; give GEX_OP_SET or GEX_OP_ADD")),
    };
    Signal { address: flag, op, value }
}
