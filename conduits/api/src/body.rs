//! Bytes to send that another rank may be writing.

use std::hint::black_box;
use std::io::IoSlice;
use std::marker::PhantomData;

use nix::libc;

/// Bytes that stay readable for `'a`, but may change at any moment, as a segment's do.
///
/// A `&[u8]` would promise the compiler that they do not change. These can only be copied, by the
/// C library, the kernel or an adapter, so a race mixes old and new bytes and does no other harm.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Body<'a>(libc::iovec, PhantomData<&'a ()>);

// SAFETY: it is only ever read, by means that tolerate other threads.
unsafe impl Send for Body<'_> {}

impl<'a> From<&'a [u8]> for Body<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        // SAFETY: the slice is readable for its lifetime.
        unsafe { Self::new(bytes.as_ptr(), bytes.len()) }
    }
}

impl Body<'_> {
    /// No bytes.
    // SAFETY: nothing is read.
    pub const EMPTY: Self = unsafe { Self::new(std::ptr::dangling(), 0) };

    /// The `len` bytes at `start`.
    ///
    /// # Safety
    /// They are readable for as long as the result is used.
    #[inline]
    pub const unsafe fn new(start: *const u8, len: usize) -> Self {
        Self(libc::iovec { iov_base: start.cast_mut().cast(), iov_len: len }, PhantomData)
    }

    /// The first byte.
    #[inline]
    pub fn as_ptr(self) -> *const u8 {
        self.0.iov_base.cast()
    }

    /// The number of bytes.
    #[inline]
    pub fn len(self) -> usize {
        self.0.iov_len
    }

    /// Whether there are none.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    /// Copies the bytes to memory that may itself be in use.
    ///
    /// # Safety
    /// `destination` is writable for all of them.
    #[inline]
    pub unsafe fn copy_to(self, destination: *mut u8) {
        if !self.is_empty() {
            // Hidden from the compiler, which would otherwise assume that nothing races with it.
            let opaque: unsafe extern "C" fn(_, _, _) -> _ = black_box(libc::memmove);
            // SAFETY: the bytes are readable, and the caller vouches for the destination.
            unsafe { opaque(destination.cast(), self.0.iov_base, self.len()) };
        }
    }

    /// Copies the bytes to the end of `buffer`.
    #[inline]
    pub fn append_to(self, buffer: &mut Vec<u8>) {
        buffer.reserve(self.len());
        // SAFETY: there is room, and it is filled.
        unsafe {
            self.copy_to(buffer.as_mut_ptr().add(buffer.len()));
            buffer.set_len(buffer.len() + self.len());
        }
    }

    /// A copy of `parts`, end to end.
    pub fn concat(parts: &[Self]) -> Vec<u8> {
        let mut whole = Vec::with_capacity(parts.iter().map(|part| part.len()).sum());
        parts.iter().for_each(|part| part.append_to(&mut whole));
        whole
    }

    /// The same parts, for a system call that gathers them.
    ///
    /// # Safety
    /// The result is given to the kernel, and never dereferenced.
    #[inline]
    pub unsafe fn for_kernel(parts: &[Self]) -> &[IoSlice<'_>] {
        // SAFETY: an `IoSlice` is guaranteed to be laid out as an `iovec`, as this type is.
        unsafe { std::slice::from_raw_parts(parts.as_ptr().cast(), parts.len()) }
    }
}

#[test]
fn a_body_shows_what_was_written_after_it_was_made() {
    let mut memory = *b"before";
    let start = memory.as_mut_ptr();
    // SAFETY: the memory outlasts the body, and is used through one pointer.
    let copies = unsafe {
        let body = Body::new(start, 6);
        let first = Body::concat(&[body, Body::EMPTY, b"!"[..].into()]);
        Body::from(&b"after."[..]).copy_to(start);
        [first, Body::concat(&[body])]
    };
    assert_eq!(copies, [&b"before!"[..], b"after."]);
}
