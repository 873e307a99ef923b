//! `HotLock` on real threads. `tests/hot_lock.rs` has its loom model.

use std::time::Duration;

use crate::hot_lock::HotLock;

#[test]
fn it_excludes_threads_that_spin_and_threads_that_sleep() {
    let count = HotLock::from(0u64);
    let add = || {
        for turn in 0..50_000 {
            let mut guard = count.lock();
            let seen = std::hint::black_box(*guard);
            if turn % 5000 == 0 {
                std::thread::sleep(Duration::from_micros(400));
            }
            *guard = seen + 1;
        }
    };
    std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(add)));
    let held = count.lock();
    assert!(*held == 200_000 && count.lock_briefly().is_none());
}
