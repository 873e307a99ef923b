//! Keeping apart the words that different processors write.

use std::ops::Deref;

/// A value that shares a cache line with no other.
///
/// An x86-64 processor fetches lines of 64 bytes in pairs. On aarch64 one binary may meet lines of any
/// size up to the A64FX's 256 bytes, which is twice what `crossbeam_utils::CachePadded` allows for.
#[derive(Debug, Default)]
#[cfg_attr(target_arch = "x86_64", repr(align(128)))]
#[cfg_attr(not(target_arch = "x86_64"), repr(align(256)))]
pub struct CachePadded<T>(T);

impl<T> CachePadded<T> {
    /// Pads `value`.
    pub const fn new(value: T) -> Self {
        Self(value)
    }
}

impl<T> Deref for CachePadded<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0
    }
}
