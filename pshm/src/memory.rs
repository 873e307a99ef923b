//! Memory with no name in the file system, whose pages are allocated when first touched.

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, mmap_anonymous, mprotect, munmap};
use nix::sys::resource::{Resource, getrlimit};
use nix::unistd::{SysconfVar, sysconf};

use crate::core_file::{self, OwnPages};

const READ_WRITE: ProtFlags = ProtFlags::PROT_READ.union(ProtFlags::PROT_WRITE);

/// From Linux 6.1. Not every C library names it.
const MADV_COLLAPSE: i32 = 25;

/// The size of a page in bytes.
pub fn page_size() -> usize {
    sysconf(SysconfVar::PAGE_SIZE).ok().flatten().map_or(4096, |size| size as usize)
}

/// The size of a transparent huge page, which is what one page of page-table entries maps.
pub fn huge_page_size() -> usize {
    page_size() * (page_size() / size_of::<u64>())
}

/// What the start and the length of a segment are multiples of. It is the C API's `GASNET_PAGESIZE`,
/// which is fixed when a client is compiled, and so is the largest page of the architecture.
pub fn segment_alignment() -> usize {
    page_size().max(if cfg!(target_arch = "x86_64") { 4 << 10 } else { 64 << 10 })
}

/// Where the pages of a mapping come from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Supply {
    Private,
    Shared,
    /// The huge pages that the site has set aside for hugetlbfs.
    Pool,
}

/// Zeroed memory that is unmapped on drop. It starts on a huge page if it is as long as one.
#[derive(Debug)]
pub struct Mapping {
    /// Addresses that hold it, with room to align it.
    reserved: (NonNull<c_void>, usize),
    base: *mut u8,
    len: NonZeroUsize,
    supply: Supply,
}

// SAFETY: it owns its addresses, and only gives out a raw pointer to them.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the addresses are this value's own.
        let _ = unsafe { munmap(self.reserved.0, self.reserved.1) };
    }
}

impl Mapping {
    /// Memory of this process alone.
    pub fn private(len: usize) -> io::Result<Self> {
        let mapping = Self::reserve(len, Supply::Private)?;
        let base = NonNull::new(mapping.base.cast()).expect("no mapping is at 0");
        // SAFETY: the addresses were just reserved, and nothing uses them.
        unsafe { mprotect(base, len, READ_WRITE) }?;
        Ok(mapping)
    }

    fn reserve(len: usize, supply: Supply) -> io::Result<Self> {
        let align = if len >= huge_page_size() { huge_page_size() } else { segment_alignment() };
        let len = NonZeroUsize::new(len).ok_or(io::ErrorKind::InvalidInput)?;
        let padded = len.saturating_add(align - page_size());
        let flags = MapFlags::MAP_PRIVATE | MapFlags::MAP_NORESERVE;
        // SAFETY: the kernel chooses addresses that are free.
        let start = unsafe { mmap_anonymous(None, padded, ProtFlags::PROT_NONE, flags) }?;
        let base = start.as_ptr().map_addr(|start| start.next_multiple_of(align)).cast();
        Ok(Self { reserved: (start, padded.get()), base, len, supply })
    }

    /// Sizes `file` and maps all of it. Every sharer gives the same length, in any order.
    pub(crate) fn shared(file: &File, len: usize) -> io::Result<Self> {
        set_len(file, len)?;
        let mapping = Self::reserve(len, Supply::Shared)?;
        let flags = MapFlags::MAP_SHARED | MapFlags::MAP_FIXED;
        let at = NonZeroUsize::new(mapping.base.addr());
        // SAFETY: it replaces addresses that were just reserved, and that nothing uses.
        if let Err(error) = unsafe { mmap(at, mapping.len, READ_WRITE, flags, file, 0) } {
            // The kernel may have freed the addresses before it failed, and another thread have them now.
            std::mem::forget(mapping);
            return Err(error.into());
        }
        core_file::leave_out(mapping.base.addr(), len);
        Ok(mapping)
    }

    /// The same for a [`pool_file`]. It fails unless the pool can set all the pages aside.
    pub(crate) fn pooled(file: &File, len: usize) -> io::Result<Self> {
        let page = file.metadata()?.blksize() as usize;
        let len = NonZeroUsize::new(len.next_multiple_of(page)).filter(|_| len >= page);
        let len = len.ok_or(io::Error::other("it would take more of the pool than it needs"))?;
        set_len(file, len.get())?;
        // SAFETY: the kernel chooses addresses that are free, and aligns them to the file's pages.
        let start = unsafe { mmap(None, len, READ_WRITE, MapFlags::MAP_SHARED, file, 0) }?;
        core_file::leave_out(start.addr().get(), len.get());
        Ok(Self {
            reserved: (start, len.get()),
            base: start.as_ptr().cast(),
            len,
            supply: Supply::Pool,
        })
    }

    /// The first byte.
    pub fn base(&self) -> *mut u8 {
        self.base
    }

    /// Has it use huge pages as it is touched, where the system is set to give them on request.
    pub fn ask_for_huge_pages(&self) {
        // SAFETY: the contents stay. A kernel with no such pages refuses, and small ones serve.
        unsafe { libc::madvise(self.base.cast(), self.len.get(), libc::MADV_HUGEPAGE) };
    }

    /// Allocates huge pages for these of its bytes at once, whatever the system's default is.
    pub fn insist_on_huge_pages(&self, bytes: Range<usize>) -> io::Result<()> {
        assert!(bytes.end <= self.len.get());
        if self.supply == Supply::Pool {
            // SAFETY: the contents stay. Where a touch would raise SIGBUS, this gives an error.
            return unsafe { self.advise(bytes, libc::MADV_POPULATE_WRITE) };
        }
        for page in bytes.step_by(huge_page_size()).map(|at| self.base().wrapping_add(at)) {
            // SAFETY: the page is in the mapping, and keeps its contents. The kernel collapses only
            // what has been touched.
            let collapse = || unsafe {
                match self.supply {
                    // To read private memory places no page.
                    Supply::Private => _ = libc::madvise(page.cast(), 1, libc::MADV_POPULATE_WRITE),
                    _ => _ = page.read_volatile(),
                }
                nix::Error::result(libc::madvise(page.cast(), huge_page_size(), MADV_COLLAPSE))
            };
            // It gives up on a page that is in use for a moment.
            let mut tries = std::iter::repeat_with(collapse).take(100);
            tries.find(|it| *it != Err(nix::Error::EAGAIN)).unwrap_or_else(collapse)?;
        }
        Ok(())
    }

    /// Gives the pages at these addresses back to the system, after which they read as zeros. Returns
    /// false if they must stay.
    ///
    /// # Safety
    /// They are whole pages of it, which nobody uses.
    pub unsafe fn discard(&self, pages: Range<usize>) -> bool {
        let advice = match self.supply {
            Supply::Private => libc::MADV_DONTNEED,
            Supply::Shared => libc::MADV_REMOVE,
            // Another process could take them from the pool, and the next touch would be fatal.
            Supply::Pool => return false,
        };
        let bytes = pages.start - self.base.addr()..pages.end - self.base.addr();
        // SAFETY: the caller's promise.
        unsafe { self.advise(bytes, advice) }.is_ok()
    }

    /// # Safety
    /// These of its bytes start on a page, and may have done to them what `advice` does.
    unsafe fn advise(&self, bytes: Range<usize>, advice: i32) -> io::Result<()> {
        let start = self.base.wrapping_add(bytes.start).cast();
        // SAFETY: the caller's promise.
        Ok(nix::Error::result(unsafe { libc::madvise(start, bytes.len(), advice) }).map(drop)?)
    }
}

fn set_len(file: &File, len: usize) -> io::Result<()> {
    // Past this limit the kernel would respond with a signal, not an error.
    let (limit, _) = getrlimit(Resource::RLIMIT_FSIZE)?;
    if len as u64 > limit {
        return Err(io::Error::other(format!(
            "the file size limit is {limit} bytes; raise it with `ulimit -f`"
        )));
    }
    file.set_len(len as u64)
}

/// Memory that another process of the same user can map, given its [`Handle`].
#[derive(Debug)]
pub struct Shareable {
    /// It, in this process.
    pub mapping: Mapping,
    pub(crate) file: File,
    _dumped: OwnPages,
}

/// Another process's [`Shareable`], mapped here.
#[derive(Debug)]
pub struct Shared {
    mapping: Mapping,
    len: usize,
}

/// A word in an extra page after the `len` bytes, which is not 0 for as long as the owner keeps the memory. Freeing
/// the pages clears it.
fn life_sign(mapping: &Mapping, len: usize) -> &AtomicU32 {
    assert!(len < mapping.len.get());
    // SAFETY: the page is in the mapping, and is only ever used through this word.
    unsafe { AtomicU32::from_ptr(mapping.base.add(len).cast()) }
}

/// The length of the file for `len` bytes.
fn with_life_sign(len: usize) -> io::Result<usize> {
    let pages = len.checked_add(1).and_then(|len| len.checked_next_multiple_of(page_size()));
    pages.filter(|_| len.is_multiple_of(page_size())).ok_or(io::ErrorKind::InvalidInput.into())
}

impl Shared {
    /// The first byte.
    pub fn base(&self) -> *mut u8 {
        self.mapping.base
    }

    /// Whether its owner still has it.
    pub fn is_alive(&self) -> bool {
        life_sign(&self.mapping, self.len).load(Relaxed) != 0
    }
}

/// A process, its descriptor of a file, and that file's inode.
pub type Handle = [u64; 3];

impl Shareable {
    /// Makes `len` bytes of it, which are whole pages.
    pub fn new(len: usize) -> io::Result<Self> {
        Self::labelled("gasline-segment", len)
    }

    pub(crate) fn labelled(label: &str, len: usize) -> io::Result<Self> {
        // A clone is not given the number of a standard stream that the program lacks.
        let file = nameless_file(label)?.try_clone()?;
        let mapping = Mapping::shared(&file, with_life_sign(len)?)?;
        life_sign(&mapping, len).store(1, Relaxed);
        Ok(Self { _dumped: OwnPages::new(mapping.base.addr(), len), mapping, file })
    }

    /// What another process must be told.
    pub fn handle(&self) -> io::Result<Handle> {
        Ok([std::process::id().into(), self.file.as_raw_fd() as u64, self.file.metadata()?.ino()])
    }

    /// Maps another process's. This fails across process namespaces, or if it cannot be traced.
    pub fn open([process, descriptor, inode]: Handle, len: usize) -> io::Result<Shared> {
        let file_len = with_life_sign(len)?;
        let path = format!("/proc/{process}/fd/{descriptor}");
        // In another namespace the path could lead to any file, which must not even be opened.
        let found = std::fs::metadata(&path)?;
        if (found.ino(), found.len(), found.nlink()) != (inode, file_len as u64, 0) {
            return Err(io::ErrorKind::NotFound.into());
        }
        let file = File::options().read(true).write(true).open(path)?;
        Ok(Shared { mapping: Mapping::shared(&file, file_len)?, len })
    }
}

impl Drop for Shareable {
    /// Frees the pages, though others may have them mapped still.
    fn drop(&mut self) {
        let flags = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        let _ = fallocate(&self.file, flags, 0, self.mapping.len.get() as _);
    }
}

/// Maps all the pages of `shared` now. Reading maps many at a time, and leaves them writable.
pub(crate) fn populate<T>(shared: &T) {
    let start = std::ptr::from_ref(shared).addr();
    let first = start - start % page_size();
    let len = start + size_of::<T>() - first;
    // SAFETY: it changes no contents. Before Linux 5.14 it is refused, which costs only speed.
    unsafe { libc::madvise(first as *mut c_void, len, libc::MADV_POPULATE_READ) };
}

/// Has the pages of `shared` come from a NUMA node, whichever process touches them first.
pub(crate) fn prefer_node<T>(shared: &T, node: usize) {
    let start = std::ptr::from_ref(shared).addr();
    let first = start.next_multiple_of(page_size());
    let end = start + size_of::<T>();
    let len = (end - first) / page_size() * page_size();
    let mut nodes = vec![0u64; node / 64 + 2];
    nodes[node / 64] = 1 << (node % 64);
    // SAFETY: it changes no contents, and reads that many bits. A refusal costs only speed.
    unsafe {
        let bits = 64 * nodes.len();
        libc::syscall(libc::SYS_mbind, first, len, libc::MPOL_PREFERRED, nodes.as_ptr(), bits, 0)
    };
}

pub(crate) fn nameless_file(label: &str) -> io::Result<File> {
    Ok(memfd_create(label, MFdFlags::MFD_CLOEXEC)?.into())
}

/// One whose pages come from hugetlbfs's default pool.
pub(crate) fn pool_file() -> io::Result<File> {
    Ok(memfd_create("gasline-pool", MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_HUGETLB)?.into())
}
