//! One copy of the library to a process.
//!
//! A program and its plug-ins may each hold a copy, and copies share no variables. A second that
//! started would find the launcher taken, and would become a job of one rank. So the copy that
//! starts leaves a mark that any other can see: a page with a known name in `/proc/self/maps`.
//! Neither `fork` nor `exec` keeps the page, so a program that a rank starts is a job of its own.

use std::ffi::c_void;
use std::num::NonZeroUsize;
use std::ptr::NonNull;

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap, munmap};

use crate::{Error, Result, error};

/// Copies of every version must know it.
const NAME: &str = "gasline-started";

/// This copy's right to start a job in this process. Dropping it gives that up.
pub struct Claim {
    page: NonNull<c_void>,
    process: u32,
}

impl Claim {
    /// Takes the right, unless another copy has it.
    pub fn take() -> Result<Self> {
        // Marking comes before looking, so that of two copies which start at once, both cannot win.
        let claim = Self::mark()?;
        if marks() > 1 { Err(Self::refusal()) } else { Ok(claim) }
    }

    /// Whether any copy has started in this process.
    pub fn is_taken() -> bool {
        marks() > 0
    }

    /// What a second copy is told.
    pub fn refusal() -> Error {
        error!(
            "another copy of Gasline has started in this process, and a process has one client; \
             link the program and its modules to one libgasline.so"
        )
    }

    /// Keeps the right for good. Call it after joining, which may have forked.
    pub fn keep(self) -> Result<()> {
        let claim = if self.process == std::process::id() { self } else { Self::mark()? };
        std::mem::forget(claim);
        stay_loaded();
        Ok(())
    }

    fn mark() -> Result<Self> {
        let failed = |cause| error!("cannot set up shared memory on this host: {cause}");
        let file = memfd_create(NAME, MFdFlags::MFD_CLOEXEC).map_err(failed)?;
        let length = NonZeroUsize::MIN;
        // SAFETY: the mapping is new, and can be neither read nor written.
        let page =
            unsafe { mmap(None, length, ProtFlags::PROT_NONE, MapFlags::MAP_SHARED, file, 0) };
        let claim = Self { page: page.map_err(failed)?, process: std::process::id() };
        // SAFETY: the advice concerns that mapping alone.
        unsafe { madvise(claim.page, 1, MmapAdvise::MADV_DONTFORK) }.map_err(failed)?;
        Ok(claim)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if self.process == std::process::id() {
            // SAFETY: this process mapped the page, and nothing refers to it.
            let _ = unsafe { munmap(self.page, 1) };
        }
    }
}

fn marks() -> usize {
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    String::from_utf8_lossy(&maps).matches(&format!("/memfd:{NAME} ")).count()
}

/// Keeps `dlclose` from unloading a module that holds this copy, whose threads and exit hooks last
/// as long as the process.
fn stay_loaded() {
    // SAFETY: `Dl_info` is plain data, which `dladdr` fills with a terminated name if it succeeds.
    // `RTLD_NOLOAD` runs no code.
    unsafe {
        let mut module: libc::Dl_info = std::mem::zeroed();
        let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
        if libc::dladdr(stay_loaded as *const c_void, &mut module) != 0
            && libc::dlopen(module.dli_fname, flags).is_null()
        {
            // It is the program itself. The client must not find this failure waiting.
            libc::dlerror();
        }
    }
}
