//! The rules of handler-safe locks. A handler may need any of them, so a thread that holds one must
//! not do what could run a handler or wait for one.

use std::cell::RefCell;
use std::ffi::c_int;

use gasline_core::extension::profile::Place;

use crate::abi::Text;
use crate::error::{Call, fail};
use crate::recording::{CALLER, take_place};
use crate::{c, sanitizer};

#[derive(Clone, Copy)]
struct Held {
    lock: usize,
    place: Place,
}

thread_local! {
    /// In the order in which this thread took them.
    static HELD: RefCell<Vec<Held>> = const { RefCell::new(Vec::new()) };
}

/// Where the last was taken.
fn last_held() -> Option<String> {
    let last = HELD.try_with(|held| held.borrow().last().copied()).ok()??;
    Some(last.place.name())
}

pub fn check_no_lock(call: impl Call) {
    if let Some(place) = super::is_on().then(last_held).flatten() {
        fail(
            call,
            format_args!(
                "this thread holds the handler-safe lock that it took at {place}; release that before it communicates or polls"
            ),
        );
    }
}

/// For a handler that has returned.
pub fn check_none_left(handler: impl FnOnce() -> String) {
    if let Some(place) = last_held() {
        let cause = format!(
            "it has returned with the handler-safe lock that it took at {place}; release that first"
        );
        fail(handler().as_str(), cause);
    }
}

fn change(held: &mut Vec<Held>, lock: usize, action: u32, place: Place) -> Result<(), String> {
    let own = held.iter().find(|it| it.lock == lock).map(|it| it.place);
    match (action, own, held.last()) {
        (c::GASLINEI_HSL_LOCK, None, _) => held.push(Held { lock, place }),
        (c::GASLINEI_HSL_DESTROY, None, _) => {}
        (c::GASLINEI_HSL_UNLOCK, _, Some(last)) if last.lock == lock => drop(held.pop()),
        (c::GASLINEI_HSL_UNLOCK, Some(_), Some(last)) => {
            let later = last.place.name();
            return Err(format!(
                "this thread still holds the handler-safe lock that it took later, at {later}; release locks in the opposite order"
            ));
        }
        (_, None, _) => {
            return Err(
                "this thread does not hold that handler-safe lock; only its holder may release it"
                    .into(),
            );
        }
        (_, Some(place), _) => {
            return Err(format!(
                "this thread already holds that handler-safe lock, since {}; release it first",
                place.name()
            ));
        }
    }
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_check_lock(lock: usize, action: c_int, call: Text) {
    let caller = CALLER.get();
    let place = take_place();
    if super::is_on() {
        let _inside = sanitizer::enter();
        let changed =
            HELD.try_with(|held| change(&mut held.borrow_mut(), lock, action as u32, place));
        if let Ok(Err(cause)) = changed {
            CALLER.set(caller);
            fail(call, cause);
        }
    }
}
