//! Communication on a GPU's streams, and from its kernels.

use std::ffi::c_void;

use gasline_core::Rank;

use crate::abi::{Out, QuietFloats};
use crate::error::{Status, runtime, status};
use crate::recording::{self, Kind};
use crate::rma::signal;
use crate::team::Tm;

/// Runs a call that may enter the driver.
fn on_gpu(call: &'static str, body: impl FnOnce() -> gasline_core::Result<()>) -> Status {
    let _inside = recording::enter(call, Kind::Transfer);
    let _quiet = QuietFloats::if_trapping();
    status(call, || Ok(body()?))
}

#[unsafe(no_mangle)]
extern "C" fn gasline_put_on_stream(
    tm: &Tm,
    rank: Rank,
    address: usize,
    source: *const u8,
    len: usize,
    stream: *mut c_void,
) -> Status {
    const CALL: &str = "gasline_put_on_stream";
    // SAFETY: the client keeps the source and the stream.
    on_gpu(CALL, || unsafe {
        runtime(CALL).put_on_stream(tm.locate(CALL, rank), address, (source, len), None, stream)
    })
}

#[unsafe(no_mangle)]
extern "C" fn gasline_get_on_stream(
    tm: &Tm,
    destination: *mut u8,
    rank: Rank,
    address: usize,
    len: usize,
    stream: *mut c_void,
) -> Status {
    const CALL: &str = "gasline_get_on_stream";
    // SAFETY: the client keeps the destination and the stream.
    on_gpu(CALL, || unsafe {
        runtime(CALL).get_on_stream((destination, len), tm.locate(CALL, rank), address, stream)
    })
}

#[unsafe(no_mangle)]
extern "C" fn gasline_put_signal_on_stream(
    tm: &Tm,
    rank: Rank,
    address: usize,
    source: *const u8,
    len: usize,
    flag: usize,
    op: u32,
    value: u64,
    stream: *mut c_void,
) -> Status {
    const CALL: &str = "gasline_put_signal_on_stream";
    on_gpu(CALL, || {
        let signal = Some(signal(CALL, flag, op, value));
        // SAFETY: the client keeps the source and the stream.
        unsafe {
            runtime(CALL).put_on_stream(
                tm.locate(CALL, rank),
                address,
                (source, len),
                signal,
                stream,
            )
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn gasline_signal_wait_on_stream(
    flag: usize,
    value: u64,
    stream: *mut c_void,
) -> Status {
    const CALL: &str = "gasline_signal_wait_on_stream";
    // SAFETY: the client keeps the flag's segment and the stream.
    on_gpu(CALL, || unsafe { runtime(CALL).signal_wait_on_stream(flag, value, stream) })
}

#[unsafe(no_mangle)]
extern "C" fn gasline_device_pointer(tm: &Tm, rank: Rank, address: usize) -> usize {
    const CALL: &str = "gasline_device_pointer";
    let mut found = None;
    on_gpu(CALL, || {
        runtime(CALL).device_pointer(tm.locate(CALL, rank), address).map(|it| found = it)
    });
    found.unwrap_or(0)
}

#[unsafe(no_mangle)]
extern "C" fn gasline_device_open(out: Out<usize>, tm: &Tm) -> Status {
    const CALL: &str = "gasline_device_open";
    on_gpu(CALL, || {
        let targets = Vec::from_iter((0..tm.reachable()).map(|rank| tm.locate(CALL, rank)));
        runtime(CALL).open_to_kernels(tm.local, &targets).map(|handle| out.set(handle))
    })
}

#[unsafe(no_mangle)]
extern "C" fn gasline_device_close(handle: usize) -> Status {
    const CALL: &str = "gasline_device_close";
    // SAFETY: the client has finished with it.
    on_gpu(CALL, || unsafe { runtime(CALL).close_to_kernels(handle) })
}
