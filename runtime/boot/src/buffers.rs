//! Flushing the output that C++ and Fortran buffer for themselves, outside C's streams.

use std::ffi::{CStr, c_void};

/// A function or object of a library that the program has loaded.
fn find(name: &CStr) -> Option<*mut c_void> {
    // SAFETY: the name is terminated.
    Some(unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }).filter(|it| !it.is_null())
}

/// It may wait for a thread that is writing.
pub(crate) fn flush_other_languages() {
    const OSTREAM_FLUSH: &CStr = c"_ZNSo5flushEv";
    const WOSTREAM_FLUSH: &CStr = c"_ZNSt13basic_ostreamIwSt11char_traitsIwEE5flushEv";
    let call = |function, argument| {
        // SAFETY: each of these functions takes one pointer, and its result can be ignored.
        unsafe {
            std::mem::transmute::<*mut c_void, unsafe extern "C" fn(*mut c_void)>(function)(
                argument,
            )
        }
    };
    for (stream, flush) in [
        (c"_ZSt4cout", OSTREAM_FLUSH),
        (c"_ZSt4clog", OSTREAM_FLUSH),
        (c"_ZSt5wcout", WOSTREAM_FLUSH),
        (c"_ZSt5wclog", WOSTREAM_FLUSH),
    ] {
        // SAFETY: a stream starts with a pointer, which is null until it has been constructed.
        let is_made = |stream: &*mut c_void| unsafe { stream.cast::<usize>().read() } != 0;
        if let Some((stream, flush)) = find(stream).filter(is_made).zip(find(flush)) {
            call(flush, stream);
        }
    }
    if let Some(flush) = find(c"_gfortran_flush_i4") {
        // With no unit, gfortran flushes all but those from `newunit=`, which count down from -10.
        call(flush, std::ptr::null_mut());
        (-4096..=-10).for_each(|mut unit: i32| call(flush, (&raw mut unit).cast()));
    }
}
