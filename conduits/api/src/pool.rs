//! Equal buffers in one mapping, which a conduit registers once: for messages and for bounces.

use std::num::NonZeroUsize;
use std::ptr::NonNull;

use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous, munmap};

use crate::{Error, Result};

/// Buffers start on cache lines, so that the adapter and the CPU never share one.
const ALIGN: usize = 64;

/// A fixed number of equal buffers, named by index.
///
/// The pool has its pages to itself, so a registration that hides them from a forked child hides
/// nothing else. It hands out pointers, not slices, because an adapter also writes to them.
/// Deregister it before it is dropped.
#[derive(Debug)]
pub struct Pool {
    base: NonNull<u8>,
    stride: usize,
    count: u32,
    free: Vec<u32>,
}

// SAFETY: the pool owns its mapping, which is tied to no thread.
unsafe impl Send for Pool {}

impl Pool {
    /// Maps `count` zeroed buffers of at least `size` bytes, all of them free.
    pub fn new(count: u32, size: usize) -> Result<Self> {
        let stride = size.next_multiple_of(ALIGN);
        let fail = |cause: &dyn std::fmt::Display| {
            Error::Local(format!("cannot map {count} network buffers of {size} bytes: {cause}"))
        };
        let len = stride.checked_mul(count as usize).and_then(NonZeroUsize::new);
        let len = len.ok_or_else(|| fail(&"the size is out of range"))?;
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: a new anonymous mapping, at an address of the kernel's choice, aliases nothing.
        let base = unsafe { mmap_anonymous(None, len, access, MapFlags::MAP_PRIVATE) };
        let base = base.map_err(|errno| fail(&errno))?.cast();
        Ok(Self { base, stride, count, free: (0..count).rev().collect() })
    }

    /// The whole mapping, to register: its start and its length.
    pub fn range(&self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.base.as_ptr(), self.stride * self.count as usize)
    }

    /// The size of each buffer.
    #[inline]
    pub fn buffer_size(&self) -> usize {
        self.stride
    }

    /// The number of free buffers.
    #[inline]
    pub fn available(&self) -> usize {
        self.free.len()
    }

    /// Takes the free buffer that was used last, and so is likeliest to be in cache.
    #[inline]
    pub fn take(&mut self) -> Option<u32> {
        self.free.pop()
    }

    /// Frees a buffer that [`take`](Self::take) gave.
    #[inline]
    pub fn give(&mut self, index: u32) {
        debug_assert!(index < self.count && !self.free.contains(&index));
        self.free.push(index);
    }

    /// The start of a buffer.
    #[inline]
    pub fn buffer(&self, index: u32) -> *mut u8 {
        assert!(index < self.count);
        self.base.as_ptr().wrapping_add(index as usize * self.stride)
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made, and nothing may use it after the pool.
        let _ = unsafe { munmap(self.base.cast(), self.range().len()) };
    }
}

#[cfg(test)]
mod tests {
    use super::Pool;

    #[test]
    fn buffers_are_apart_aligned_and_reused() {
        let mut pool = Pool::new(3, 100).unwrap();
        let taken: Vec<_> = std::iter::from_fn(|| pool.take()).collect();
        let offsets = taken.iter().map(|index| pool.buffer(*index).addr() - pool.range().addr());
        assert_eq!(offsets.collect::<Vec<_>>(), [0, 128, 256]);
        assert_eq!((pool.range().len(), pool.available()), (384, 0));
        pool.give(taken[1]);
        assert_eq!(pool.take(), Some(taken[1]));
        assert!(Pool::new(0, 100).is_err());
    }
}
