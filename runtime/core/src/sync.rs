//! Locks that outlive a panic. A panic under one ends the job, which still needs them.

// A loom model puts its own in the place of this.
pub use std::sync::atomic::AtomicU32;
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};

#[inline]
#[doc(hidden)]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[inline]
pub fn try_lock<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    match mutex.try_lock() {
        Ok(guard) => Some(guard),
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}

/// The layers of a rank last as long as its process, since any thread may be in one when it ends.
pub fn leak<T>(value: T) -> &'static T {
    Box::leak(Box::new(value))
}
