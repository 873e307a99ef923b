//! Loads shared libraries, which a statically linked program cannot do safely.
//!
//! There `dlopen` succeeds, but brings in a second C library that was never started. The first
//! call that makes a thread or reads the environment then crashes.

use std::ffi::c_int;
use std::fmt::{self, Display};

use libloading::os::unix::Library;
use nix::libc;

#[cfg(target_pointer_width = "32")]
type ProgramHeader = libc::Elf32_Phdr;
#[cfg(target_pointer_width = "64")]
type ProgramHeader = libc::Elf64_Phdr;

/// Why a shared library was not loaded.
#[derive(Debug)]
pub enum LoadError {
    /// The program is statically linked. The text names the library and gives the remedy.
    StaticProgram(String),
    /// The dynamic loader's own account, to which the caller adds a remedy.
    Loader(libloading::Error),
}

impl LoadError {
    /// The whole message, where `explain` words a failure of the dynamic loader.
    pub fn message(self, explain: impl FnOnce(libloading::Error) -> String) -> String {
        match self {
            Self::StaticProgram(_) => self.to_string(),
            Self::Loader(cause) => explain(cause),
        }
    }
}

impl From<libloading::Error> for LoadError {
    fn from(cause: libloading::Error) -> Self {
        Self::Loader(cause)
    }
}

impl Display for LoadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::StaticProgram(name) => write!(
                f,
                "a statically linked program cannot load {name}; link it without -static (it can \
                 still use libgasline.a)"
            ),
            Self::Loader(cause) => cause.fmt(f),
        }
    }
}

impl std::error::Error for LoadError {}

/// Whether the program was linked with `-static` or `-static-pie`, and so names no dynamic loader.
pub fn is_statically_linked() -> bool {
    // SAFETY: the kernel gives every process the place and number of its program's headers, which
    // stay mapped.
    let headers = unsafe {
        let first = libc::getauxval(libc::AT_PHDR) as *const ProgramHeader;
        std::slice::from_raw_parts(first, libc::getauxval(libc::AT_PHNUM) as usize)
    };
    !headers.iter().any(|header| header.p_type == libc::PT_INTERP)
}

/// Loads the library `name` with the `flags` of `dlopen`.
///
/// # Safety
/// This runs the initialisers of the library and of those that it needs.
pub unsafe fn load_library(name: &str, flags: c_int) -> Result<Library, LoadError> {
    if is_statically_linked() {
        return Err(LoadError::StaticProgram(name.into()));
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { Library::open(Some(name), flags) }?)
}
