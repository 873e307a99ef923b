//! Copying to and from a neighbour's private memory, which the kernel does in one step.

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

/// The kernel moves less than 2 GiB in one call.
const MOST_AT_ONCE: usize = 1 << 30;

/// A random word, by which a neighbour knows that a process id means this process to it too.
static TOKEN: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(0));

/// Another process, whose memory the kernel has let this one read.
#[derive(Debug, Clone, Copy)]
pub struct Process(libc::pid_t);

impl Process {
    /// Lets the processes that this one's parent started reach it, and returns what they must be told.
    pub fn introduce() -> [u64; 3] {
        let parent = std::os::unix::process::parent_id();
        if parent > 1 {
            // SAFETY: it touches no memory. Only a kernel with Yama needs it, and others refuse it.
            unsafe { libc::prctl(libc::PR_SET_PTRACER, libc::c_ulong::from(parent)) };
        }
        [std::process::id().into(), std::ptr::from_ref(&*TOKEN).addr() as u64, *TOKEN]
    }

    /// None across process namespaces, or where tracing is forbidden.
    pub fn reach([id, address, token]: [u64; 3]) -> Option<Self> {
        let process = Self(id as _);
        let mut seen = !token;
        // SAFETY: the word is writable.
        let is_read = unsafe { process.read((&raw mut seen).cast(), address as usize, 8) };
        (is_read && seen == token).then_some(process)
    }

    /// Returns whether all of it was copied.
    ///
    /// # Safety
    /// The `len` bytes at `local` may be overwritten.
    pub unsafe fn read(self, local: *mut u8, remote: usize, len: usize) -> bool {
        // SAFETY: the caller's promise.
        unsafe { self.copy(libc::process_vm_readv, local, remote, len) }
    }

    /// Returns whether all of it was copied.
    ///
    /// # Safety
    /// The process expects the `len` bytes at `remote` to change.
    pub unsafe fn write(self, local: *mut u8, remote: usize, len: usize) -> bool {
        // SAFETY: the caller's promise.
        unsafe { self.copy(libc::process_vm_writev, local, remote, len) }
    }

    unsafe fn copy(self, call: Call, local: *mut u8, remote: usize, len: usize) -> bool {
        (0..len).step_by(MOST_AT_ONCE).all(|offset| {
            let iov_len = MOST_AT_ONCE.min(len - offset);
            let [here, there] = [local, remote as *mut u8]
                .map(|start| libc::iovec { iov_base: start.wrapping_add(offset).cast(), iov_len });
            // SAFETY: the caller may change the side that is written, and the kernel checks both.
            unsafe { call(self.0, &here, 1, &there, 1, 0) == iov_len as isize }
        })
    }
}

type Call = unsafe extern "C" fn(
    libc::pid_t,
    *const libc::iovec,
    libc::c_ulong,
    *const libc::iovec,
    libc::c_ulong,
    libc::c_ulong,
) -> isize;
