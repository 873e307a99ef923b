//! The GASNet-1 calls that are more than another name for a GASNet-EX one.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Acquire;

use gasline_core::Rank;
use gasline_core::raw::{Completion, Event};

use crate::abi::{Array, Out};
use crate::client::Client;
use crate::endpoint::Endpoint;
use crate::error::{OrFail, Status, bad_argument, runtime, status, valid};
use crate::event::Handle;
use crate::handler::{self, Entry, Function};
use crate::recording::{self, Kind};
use crate::segment::{self, Segment};
use crate::team::Tm;
use crate::{c, rma};

#[repr(C)]
struct LegacyEntry {
    index: u8,
    function: Option<Function>,
}
layout!(LegacyEntry = 16, function @ 8);

#[unsafe(no_mangle)]
extern "C" fn gasnet_attach(
    mut table: Array<LegacyEntry>,
    count: c_int,
    size: usize,
    _heap_offset: usize,
) -> Status {
    const CALL: &str = "gasnet_attach";
    status(CALL, || {
        let client = Client::get(CALL);
        let count = count.try_into().map_err(|_| bad_argument(format!("the count is {count}")))?;
        let table = table.get_mut(count);
        let mut entries: Vec<Entry> =
            table.iter().map(|entry| Entry::for_any_message(entry.index, entry.function)).collect();
        handler::register(client.runtime, &mut entries)?;
        table.iter_mut().zip(entries).for_each(|(entry, made)| entry.index = made.index);
        segment::attach(client, size).map(drop)
    })
}

#[unsafe(no_mangle)]
extern "C" fn gasnet_QueryGexObjects(
    client_out: Out<&Client>,
    endpoint_out: Out<&Endpoint>,
    team_out: Out<&Tm>,
    segment_out: Out<*mut Segment>,
) {
    let client = Client::get("gasnet_QueryGexObjects");
    client_out.set(client);
    endpoint_out.set(client.endpoint());
    team_out.set(&client.world);
    segment_out.set(client.endpoint().segment.load(Acquire));
}

#[unsafe(no_mangle)]
extern "C" fn gasnet_memset(rank: Rank, address: usize, value: c_int, len: usize) {
    const CALL: &str = "gasnet_memset";
    let _inside = recording::enter(CALL, Kind::BlockingPut);
    const CHUNK: usize = 64 << 10;
    let runtime = runtime(CALL);
    let pattern = vec![value as u8; len.min(CHUNK)];
    let mut done = Event::new();
    for offset in (0..len).step_by(CHUNK) {
        let at = address.wrapping_add(offset);
        let len = CHUNK.min(len - offset);
        // SAFETY: the pattern has that many bytes, and outlasts the wait.
        unsafe { runtime.put(rank.into(), at, pattern.as_ptr(), len, Completion::new(&mut done)) }
            .or_fail(CALL);
    }
    runtime.wait(&done).or_fail(CALL);
}

/// What a `gasnet_valget_handle_t` points to, if the header could not read the value.
struct ValueGet {
    value: u64,
    event: Handle,
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_start_value_get(rank: Rank, address: usize, len: usize) -> *mut ValueGet {
    const CALL: &str = "gasnet_get_nb_val";
    if len > size_of::<u64>() {
        rma::bad_value_size(CALL, len);
    }
    let world = &Client::get(CALL).world;
    let call = c"gasnet_get_nb_val".into();
    let get = Box::into_raw(Box::new(ValueGet { value: 0, event: Handle::DONE }));
    // SAFETY: the box has room for the value, and lasts until the get is waited for.
    unsafe {
        let value = (&raw mut (*get).value).cast();
        (*get).event =
            rma::gaslinei_get_far(world, value, rank, address, len, 0, c::GASLINEI_NB, call);
    }
    get
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_finish_value_get(get: Option<std::ptr::NonNull<ValueGet>>) -> u64 {
    const CALL: &str = "gasnet_wait_syncnb_valget";
    let _inside = recording::enter(CALL, Kind::Wait);
    let get = valid(CALL, get).as_ptr();
    // SAFETY: the handle came from `gasnet_get_nb_val`, and after the wait nothing else uses it.
    unsafe {
        (*get).event.wait(CALL);
        Box::from_raw(get).value
    }
}
