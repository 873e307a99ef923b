//! A loom model of `HotLock`. Its source is built here with loom's atomics, since the core's own unit
//! tests need real ones.

#[expect(dead_code, reason = "the model leaves out the way in that gives up")]
#[path = "../src/hot_lock.rs"]
mod hot_lock;

mod sync {
    pub use loom::sync::atomic::AtomicU32;
}

/// A sleep has a time limit, so it may end at any moment, and nothing depends on the wake-up.
mod platform {
    use crate::sync::AtomicU32;

    pub fn park(_: &AtomicU32, _: u32, _: std::time::Duration) {
        loom::thread::yield_now();
    }

    pub fn unpark_all(_: &AtomicU32) {}
}

use hot_lock::{Guard, HotLock};
use loom::cell::Cell;

fn add_one(count: Guard<'_, Cell<u32>>) {
    count.set(count.get() + 1);
}

#[test]
fn each_holder_is_alone_and_sees_what_the_last_one_wrote() {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(2);
    builder.check(|| {
        let count: &HotLock<_> = Box::leak(Box::new(Cell::new(0).into()));
        let other = loom::thread::spawn(|| {
            let had_turn = count.try_lock().map(add_one).is_some();
            add_one(count.lock());
            had_turn
        });
        add_one(count.lock());
        let expected = 2 + u32::from(other.join().unwrap());
        assert_eq!(count.lock().get(), expected);
    });
}
