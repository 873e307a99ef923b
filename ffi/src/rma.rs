//! The puts and gets that the headers do not do inline.

use std::sync::atomic::Ordering::Acquire;

use gasline_core::Rank;
use gasline_core::raw::{AtomicOp, Signal};

use crate::abi::{Flags, Text};
use crate::c;
use crate::client::Client;
use crate::error::{Call, fail, runtime};
use crate::event::{Form, Handle, LocalOption, Request};
use crate::team::Tm;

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
    let (runtime, to) = (runtime(call), tm.locate(call, rank));
    Request { form, category: c::GEX_EC_PUT, local, flags }.start(call, |completion| {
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
    })
}

/// # Safety
/// `destination` is writable until the get is complete.
#[inline(always)]
pub unsafe fn get(
    call: impl Call,
    destination: *mut u8,
    (tm, rank, address): (&Tm, Rank, usize),
    len: usize,
    (flags, form): (Flags, Form),
) -> Handle {
    let (runtime, from) = (runtime(call), tm.locate(call, rank));
    let request = Request { form, category: c::GEX_EC_GET, local: LocalOption::DEFER, flags };
    // SAFETY: the caller's promise.
    request.start(call, |completion| unsafe {
        match tm.local {
            0 => runtime.get(destination, from, address, len, completion),
            _ => {
                check_local(call, tm, destination, len);
                runtime.get_into_any(destination, from, address, len, completion)
            }
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_get_far(
    tm: &Tm,
    destination: *mut u8,
    rank: Rank,
    address: usize,
    len: usize,
    flags: Flags,
    form: Form,
    call: Text,
) -> Handle {
    // SAFETY: the client keeps the destination until completion.
    unsafe { get(call, destination, (tm, rank, address), len, (flags, form)) }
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
    let (runtime, to) = (runtime(call), tm.locate(call, rank));
    let op = match op {
        c::GEX_OP_SET => AtomicOp::Set,
        c::GEX_OP_ADD => AtomicOp::Add,
        _ => fail(call, format_args!("the operation is {op:#x}; give GEX_OP_SET or GEX_OP_ADD")),
    };
    let signal = Signal { address: flag, op, value };
    Request { form, category: c::GEX_EC_PUT, local, flags }.start(call, |completion| {
        // SAFETY: the client keeps the source until local completion.
        unsafe { runtime.put_signal(to, address, (source, len), signal, completion) }
    })
}
