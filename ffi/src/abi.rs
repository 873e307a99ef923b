//! Pointers that come from C. Only a C caller can make these wrappers, and it vouches for them.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

use gasline_core::raw::Piece;

pub type Flags = u32;

/// Asserts the size and offsets of a type that C shares. Its twin is in `c/layout.c`.
macro_rules! layout {
    ($type:ty = $size:literal $(, $field:ident @ $offset:literal)*) => {
        const _: () = {
            assert!(size_of::<$type>() == $size);
            $(assert!(std::mem::offset_of!($type, $field) == $offset);)*
        };
    };
}

layout!(Piece = 16, len @ 8);

/// Defines C functions that each read something from an object.
macro_rules! queries {
    ($object:ident: $type:ty; $($name:ident -> $result:ty = $value:expr;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name(object: Option<&'static $type>) -> $result {
            #[allow(unused_variables, reason = "some answers are the same for every object")]
            let $object = crate::error::valid(stringify!($name), object);
            $value
        }
    )*};
}

/// Defines the C functions for the `data` field of an object.
macro_rules! client_data {
    ($type:ty, $set:ident, $query:ident) => {
        queries!(object: $type; $query -> *mut std::ffi::c_void = object.data.get(););

        #[unsafe(no_mangle)]
        extern "C" fn $set(object: Option<&$type>, data: *mut std::ffi::c_void) {
            crate::error::valid(stringify!($set), object).data.set(data);
        }
    };
}

/// The pointer that a client may keep in an object.
#[derive(Default)]
pub struct ClientData(AtomicPtr<c_void>);

impl ClientData {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(std::ptr::null_mut()))
    }

    pub fn get(&self) -> *mut c_void {
        self.0.load(Acquire)
    }

    pub fn set(&self, data: *mut c_void) {
        self.0.store(data, Release);
    }
}

/// Keeps floating-point flags and traps from the client until it is dropped. Start-up works out
/// sizes in floating point, and some clients trap even on an inexact result.
pub struct QuietFloats([u64; 8]);

unsafe extern "C" {
    safe fn feholdexcept(environment: &mut [u64; 8]) -> c_int;
    safe fn fegetexcept() -> c_int;
    safe fn fesetenv(environment: &[u64; 8]) -> c_int;
}

impl QuietFloats {
    pub fn begin() -> Self {
        let mut saved = Self([0; _]);
        feholdexcept(&mut saved.0);
        saved
    }

    /// The same where the flags may change, since saving them takes as long as a short call.
    pub fn if_trapping() -> Option<Self> {
        (fegetexcept() != 0).then(Self::begin)
    }
}

impl Drop for QuietFloats {
    fn drop(&mut self) {
        fesetenv(&self.0);
    }
}

/// Where a result goes, or null if it is not wanted.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    pub fn is_wanted(&self) -> bool {
        !self.0.is_null()
    }

    pub fn set(&self, value: T) {
        if self.is_wanted() {
            // SAFETY: the C caller gave a place for a `T`.
            unsafe { self.0.write(value) }
        }
    }

    /// Treats this as room for `room` results, and writes as many of `values` as fit. Returns how many.
    pub fn set_all(&self, room: usize, values: impl Iterator<Item = T>) -> usize {
        let fitting = values.take(if self.is_wanted() { room } else { 0 }).enumerate();
        // SAFETY: the C caller gave room for that many.
        fitting.map(|(index, value)| unsafe { self.0.add(index).write(value) }).count()
    }
}

/// An array whose length is another argument. It may be null if that is 0.
#[repr(transparent)]
pub struct Array<T>(*mut T);

impl<T> Array<T> {
    /// `len` is the length that the C caller gave.
    #[inline]
    pub fn get(&self, len: usize) -> &[T] {
        // SAFETY: the C caller gave that many elements.
        if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(self.0, len) } }
    }

    /// As `get`, for an array that may be left out.
    #[inline]
    pub fn get_unless_null(&self, len: usize) -> &[T] {
        self.get(if self.0.is_null() { 0 } else { len })
    }

    /// As `get`, for an array that the call may change.
    pub fn get_mut(&mut self, len: usize) -> &mut [T] {
        // SAFETY: the C caller gave that many elements, and lends them for the call.
        if len == 0 { &mut [] } else { unsafe { std::slice::from_raw_parts_mut(self.0, len) } }
    }
}

/// A C string, or null.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Text(*const c_char);

impl Text {
    pub fn get(&self) -> &CStr {
        // SAFETY: the C caller gave a terminated string.
        if self.0.is_null() { c"" } else { unsafe { CStr::from_ptr(self.0) } }
    }
}

impl crate::error::Call for Text {
    fn address(self) -> usize {
        self.0.addr()
    }
}

impl From<&'static CStr> for Text {
    fn from(text: &'static CStr) -> Self {
        Self(text.as_ptr())
    }
}

impl std::fmt::Display for Text {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.get().to_string_lossy().fmt(out)
    }
}
