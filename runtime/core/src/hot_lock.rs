//! A lock for the fast paths, whose release is a plain store.
//!
//! An ordinary mutex is released by a locked instruction, which waits for all the stores made under
//! it, and is a fifth of the cost of a packed message. Without that, a release can miss a thread that
//! is going to sleep at that very moment. So a sleeper tries again after a short time.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::compiler_fence;
use std::time::Duration;

use crate::platform::{park, unpark_all};
use crate::sync::AtomicU32;

/// Tries before a sleep. Tests make few, so that they reach the sleep.
const SPINS: u32 = if cfg!(test) { 1 } else { 100 };
/// What a missed wake-up costs at most.
const LONGEST_SLEEP: Duration = Duration::from_micros(200);

#[derive(Default)]
pub struct HotLock<T> {
    is_held: AtomicU32,
    has_sleepers: AtomicU32,
    value: UnsafeCell<T>,
}

// SAFETY: only the thread that holds it reaches the value.
unsafe impl<T: Send> Sync for HotLock<T> {}

/// The marker makes it as shareable as the reference that it stands for.
pub struct Guard<'a, T>(&'a HotLock<T>, PhantomData<&'a mut T>);

impl<T> From<T> for HotLock<T> {
    fn from(value: T) -> Self {
        Self { is_held: 0.into(), has_sleepers: 0.into(), value: value.into() }
    }
}

impl<T> HotLock<T> {
    #[inline]
    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        self.is_held.compare_exchange(0, 1, Acquire, Relaxed).ok().map(|_| Guard(self, PhantomData))
    }

    #[inline]
    pub fn lock(&self) -> Guard<'_, T> {
        self.try_lock().unwrap_or_else(|| self.wait(u32::MAX).expect("it is not held for days"))
    }

    /// For a report, which does not wait long.
    pub fn lock_briefly(&self) -> Option<Guard<'_, T>> {
        self.wait(400)
    }

    #[cold]
    fn wait(&self, sleeps: u32) -> Option<Guard<'_, T>> {
        for _ in 0..sleeps {
            for _ in 0..SPINS {
                if self.is_held.load(Relaxed) == 0
                    && let Some(guard) = self.try_lock()
                {
                    return Some(guard);
                }
                std::hint::spin_loop();
            }
            self.has_sleepers.swap(1, SeqCst);
            park(&self.is_held, 1, LONGEST_SLEEP);
        }
        None
    }

    #[cold]
    fn wake_sleepers(&self) {
        self.has_sleepers.swap(0, SeqCst);
        unpark_all(&self.is_held);
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.0.is_held.store(0, Release);
        compiler_fence(SeqCst);
        if self.0.has_sleepers.load(Relaxed) != 0 {
            self.0.wake_sleepers();
        }
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: this guard holds the lock.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this guard holds the lock.
        unsafe { &mut *self.0.value.get() }
    }
}
