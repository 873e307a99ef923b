//! Telling ThreadSanitizer what it cannot see, in a client that is built with it.
//!
//! It sees this library's calls to the C library, such as `memmove`, but none of its locks and atomics.
//! So those calls are hidden from it, and each thread that leaves the library is said to follow every
//! thread that has entered it. Races in the client's own code, handlers included, are still found.

use std::cell::Cell;
use std::ffi::c_int;

use gasline_boot::threads::LIBRARY_WRAPPER;

unsafe extern "C" {
    safe static gaslinei_has_thread_sanitizer: Option<&'static ()>;
    safe fn gaslinei_sanitizer_hide(hide: c_int);
}

thread_local! {
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

#[inline(always)]
pub fn is_present() -> bool {
    gaslinei_has_thread_sanitizer.is_some()
}

/// Crosses back when it is dropped, to the side that it holds.
#[must_use]
pub struct Crossing(Option<bool>);

/// This thread is in the library for as long as the result lasts.
#[inline(always)]
pub fn enter() -> Crossing {
    Crossing(is_present().then(|| cross(true)))
}

/// This thread is in a client's handler for as long as the result lasts.
pub fn leave() -> Crossing {
    Crossing(Some(cross(false)))
}

impl Drop for Crossing {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.map(cross);
    }
}

/// Returns the side that the thread was on.
#[cold]
fn cross(is_inside: bool) -> bool {
    let was_inside = IS_INSIDE.replace(is_inside);
    if was_inside != is_inside {
        gaslinei_sanitizer_hide(is_inside.into());
    }
    if is_inside {
        // The library's exit hooks and threads come through no call of the client's.
        LIBRARY_WRAPPER.get_or_init(|| {
            |body| {
                let _inside = enter();
                body();
            }
        });
    }
    was_inside
}
