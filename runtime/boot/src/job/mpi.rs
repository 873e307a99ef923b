//! An MPI library in this process, with which the launcher's connection is shared.

use std::ffi::{c_char, c_int};

use gasline_env::{is_statically_linked, load_library};
use libloading::os::unix::{Library, RTLD_LAZY};

/// MPICH's, its derivatives' and Open MPI's. Python and others load them without global symbols.
const LIBRARIES: [&str; 3] = ["libmpich.so.12", "libmpi.so.12", "libmpi.so.40"];

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Mpi {
    Absent,
    Unstarted,
    Running,
    Finalized,
}

/// The library `name`, if something else has loaded it.
pub fn loaded(name: &str) -> Option<Library> {
    // SAFETY: nothing new is loaded, so no code runs.
    unsafe { load_library(name, RTLD_LAZY | libc::RTLD_NOLOAD) }.ok()
}

/// Where an MPI may be. A static program has no symbols to look up.
fn libraries() -> impl Iterator<Item = Library> {
    let all = || [Library::this()].into_iter().chain(LIBRARIES.into_iter().filter_map(loaded));
    (!is_statically_linked()).then(all).into_iter().flatten()
}

/// The major version of the process's MPI, if that is Open MPI.
pub fn open_mpi_version() -> Option<u32> {
    /// More than any MPI's `MPI_MAX_LIBRARY_VERSION_STRING`.
    const ROOM: usize = 16 << 10;
    libraries().find_map(|library| {
        let mut text = vec![0u8; ROOM];
        // SAFETY: the call has this type in every MPI, is allowed at any time, and has its room.
        unsafe {
            type Call = unsafe extern "C" fn(*mut c_char, *mut c_int) -> c_int;
            library.get::<Call>(b"MPI_Get_library_version").ok()?(text.as_mut_ptr().cast(), &mut 0)
        };
        String::from_utf8_lossy(&text).strip_prefix("Open MPI v")?.split('.').next()?.parse().ok()
    })
}

impl Mpi {
    pub fn now() -> Self {
        let ask = |library: &Library, name: &[u8]| {
            let mut flag = 0;
            // SAFETY: both calls have this type in every MPI, and are allowed at any time.
            unsafe {
                library.get::<unsafe extern "C" fn(*mut c_int) -> c_int>(name).ok()?(&mut flag)
            };
            Some(flag != 0)
        };
        let state = libraries().find_map(|library| {
            Some(match (ask(&library, b"MPI_Initialized")?, ask(&library, b"MPI_Finalized")?) {
                (_, true) => Self::Finalized,
                (true, _) => Self::Running,
                _ => Self::Unstarted,
            })
        });
        state.unwrap_or(Self::Absent)
    }
}
