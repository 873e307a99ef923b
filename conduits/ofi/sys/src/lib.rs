//! Bindings to libfabric's 1.17 interface, which later releases keep. Nothing is linked: the few
//! exported functions come from [`Library::new`], and the rest from each object's own tables.

#[rustfmt::skip]
#[allow(missing_docs, non_camel_case_types, clippy::all, clippy::undocumented_unsafe_blocks)]
mod bindings;

use std::ffi::{c_char, c_int, c_void};

pub use bindings::*;

/// The library's file. Releases 1.x and 2.x share the name.
pub const SONAME: &str = "libfabric.so.1";

/// The functions that libfabric exports, less their `fi_` prefix.
#[expect(missing_docs, reason = "each has a manual page")]
pub struct Library {
    pub version: unsafe extern "C" fn() -> u32,
    pub getinfo: unsafe extern "C" fn(
        version: u32,
        node: *const c_char,
        service: *const c_char,
        flags: u64,
        hints: *const fi_info,
        info: *mut *mut fi_info,
    ) -> c_int,
    pub dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    pub freeinfo: unsafe extern "C" fn(*mut fi_info),
    pub fabric:
        unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> c_int,
    pub strerror: unsafe extern "C" fn(c_int) -> *const c_char,
}

impl Library {
    /// Finds the functions of `library`, which then stays loaded for the rest of the process's life.
    ///
    /// # Safety
    /// It is libfabric.
    pub unsafe fn new(library: libloading::os::unix::Library) -> Result<Self, libloading::Error> {
        let library = std::mem::ManuallyDrop::new(library);
        // SAFETY: the types are those of the manual, and the library is never unloaded.
        unsafe {
            Ok(Self {
                version: *library.get(b"fi_version")?,
                getinfo: *library.get(b"fi_getinfo")?,
                dupinfo: *library.get(b"fi_dupinfo")?,
                freeinfo: *library.get(b"fi_freeinfo")?,
                fabric: *library.get(b"fi_fabric")?,
                strerror: *library.get(b"fi_strerror")?,
            })
        }
    }
}

/// Calls an entry of an object's table, as the inline functions of the C headers do:
/// `call!(ep, tagged.inject(ep, ...))` is `fi_tinject`. A missing entry gives `-FI_ENOSYS`.
#[macro_export]
macro_rules! call {
    ($object:expr, $table:ident.$entry:ident($($argument:expr),* $(,)?)) => {
        match (*(*$object).$table).$entry {
            Some(entry) => entry($($argument),*) as isize,
            None => -38,
        }
    };
}
