//! The unit that rings are made of.
//!
//! Any thread may load a header. A body belongs to one thread at a time, as its ring decides.

use std::cell::UnsafeCell;

use crate::sync::AtomicU64;

/// The largest that a processor of this architecture has, so that two records never share one.
pub const LINE: usize = if cfg!(any(target_arch = "x86_64", test)) { 64 } else { 256 };
const HEADER: usize = 8;

/// A cache line. A record starts after the header of one line and runs on over whole lines.
#[repr(C)]
#[cfg_attr(any(target_arch = "x86_64", test), repr(align(64)))]
#[cfg_attr(not(any(target_arch = "x86_64", test)), repr(align(256)))]
#[derive(Debug)]
pub struct Line {
    pub header: AtomicU64,
    body: UnsafeCell<[u8; LINE - HEADER]>,
}

// SAFETY: the rings give each body to one thread at a time, by release and acquire.
unsafe impl Sync for Line {}

#[cfg(test)]
impl Default for Line {
    fn default() -> Self {
        Self { header: AtomicU64::new(0), body: UnsafeCell::new([0; LINE - HEADER]) }
    }
}

/// The lines that a record of `len` bytes takes.
#[inline]
#[expect(clippy::manual_div_ceil, reason = "the method takes twice the instructions")]
pub const fn lines_for(len: usize) -> u64 {
    ((len + HEADER + LINE - 1) / LINE) as u64
}

/// The longest record that fits this many lines.
#[inline]
pub const fn room_in(lines: u64) -> usize {
    lines as usize * LINE - HEADER
}

/// The first byte of the record that starts at line `index`.
#[inline]
pub fn body(lines: &[Line], index: usize) -> *mut u8 {
    // Derived from the whole slice, since the record may run on past its first line.
    body_at(lines.as_ptr().wrapping_add(index))
}

#[inline]
pub fn body_at(line: *const Line) -> *mut u8 {
    line.cast::<u8>().wrapping_add(HEADER).cast_mut()
}

#[inline(always)]
pub fn prefetch_for_write(line: *const Line) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a hint, which changes no memory and which older processors ignore.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, preserves_flags));
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = line;
}

/// A received record, which the receiver may read and write until it returns.
#[derive(Debug, Clone, Copy)]
pub struct Record {
    /// Its first byte, 8 bytes past a multiple of 16.
    pub bytes: *mut u8,
    /// Its length.
    pub len: usize,
}
