//! Moving the program's global variables into memory that neighbours can map.
//!
//! Their pages are copied into a file, which is then mapped in their place. A write in between would be
//! lost, so no other thread may be using them. A child of `fork` would share the file, so it is given a
//! copy instead, which is made just before the fork.

use std::cell::Cell;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::Once;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

use nix::errno::Errno;
use nix::sys::signal::{SigSet, SigmaskHow};
use nix::unistd::{Whence, lseek};

use crate::memory::{Handle, Shareable, page_size};

const LABEL: &str = "gasline-globals";

/// Whole pages of the executable.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Part {
    /// Their addresses.
    pub pages: Range<usize>,
    /// Whether they hold variables, and not code or constants.
    pub is_writable: bool,
    /// From here on, a page that has not been touched is zero.
    zero_from: usize,
}

/// The parts of the executable, in order, and not those of its libraries.
pub fn executable_parts() -> Vec<Part> {
    unsafe extern "C" fn first(
        object: *mut libc::dl_phdr_info,
        _: usize,
        parts: *mut libc::c_void,
    ) -> i32 {
        // SAFETY: the loader describes an object and its headers, and passes on the vector.
        let (shift, headers, parts) = unsafe {
            let headers =
                std::slice::from_raw_parts((*object).dlpi_phdr, (*object).dlpi_phnum.into());
            ((*object).dlpi_addr as usize, headers, &mut *parts.cast::<Vec<Part>>())
        };
        let page = page_size();
        let of_type = |kind| headers.iter().filter(move |header| header.p_type == kind);
        // The loader makes the start of a writable segment constant once it has filled in addresses.
        let constants_end = of_type(libc::PT_GNU_RELRO)
            .map(|it| (shift + (it.p_vaddr + it.p_memsz) as usize) / page * page)
            .max();
        for header in of_type(libc::PT_LOAD) {
            let address = shift + header.p_vaddr as usize;
            let start = address / page * page;
            let end = (address + header.p_memsz as usize).next_multiple_of(page);
            let zero_from = (address + header.p_filesz as usize).next_multiple_of(page);
            let variables = match header.p_flags & libc::PF_W {
                0 => end,
                _ => constants_end.unwrap_or(0).clamp(start, end),
            };
            parts.push(Part { pages: start..variables, is_writable: false, zero_from });
            parts.push(Part { pages: variables..end, is_writable: true, zero_from });
        }
        parts.retain(|part| !part.pages.is_empty());
        // The executable comes first, and this ends the listing.
        1
    }
    let mut parts = Vec::new();
    // SAFETY: the function is given the vector that it expects.
    unsafe { libc::dl_iterate_phdr(Some(first), (&raw mut parts).cast()) };
    parts
}

/// A part that has been moved, and the one that was moved before it.
struct Moved {
    pages: Range<usize>,
    memory: Shareable,
    handle: Handle,
    /// Where it is in the copy that is made for a child.
    offset: usize,
    next: Option<&'static Moved>,
}

/// The last to be moved. A lock would not do, since it may itself be among the variables.
static MOVED: AtomicPtr<Moved> = AtomicPtr::new(std::ptr::null_mut());

thread_local! {
    /// The copy for the child of a fork that is under way, or null if there was no memory for it.
    static COPY: Cell<*mut u8> = const { Cell::new(std::ptr::null_mut()) };
}

fn moved() -> impl Iterator<Item = &'static Moved> {
    // SAFETY: each is leaked.
    std::iter::successors(unsafe { MOVED.load(Acquire).as_ref() }, |it| it.next)
}

fn moved_bytes() -> usize {
    moved().map(|it| it.pages.len()).sum()
}

impl Part {
    /// What a neighbour needs to map it, if it has been moved.
    pub fn handle(&self) -> Option<Handle> {
        moved().find(|it| it.pages == self.pages).map(|it| it.handle)
    }

    /// Moves a writable part. If this fails, the part is as it was.
    ///
    /// # Safety
    /// No other thread uses it meanwhile. The C library is not in the executable, since a child of
    /// `fork` changes that library's variables before it can be given its own.
    pub unsafe fn share(&self) -> io::Result<()> {
        // Another copy of this library may have been loaded, and have come first.
        let start = format!("{:08x}-", self.pages.start);
        let maps = std::fs::read("/proc/self/maps")?;
        if String::from_utf8_lossy(&maps)
            .lines()
            .any(|it| it.starts_with(&start) && it.contains(LABEL))
        {
            return Err(io::ErrorKind::AlreadyExists.into());
        }
        let memory = Shareable::labelled(LABEL, self.pages.len())?;
        let handle = memory.handle()?;
        let page_table = File::open("/proc/self/pagemap").ok();
        watch_forks();
        let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        // SAFETY: nothing uses the part, not even a signal handler.
        let replaced = unsafe { self.replace(&memory.file, page_table.as_ref()) };
        mask.thread_set_mask()?;
        replaced?;
        let pages = self.pages.clone();
        let this = Moved { pages, memory, handle, offset: moved_bytes(), next: moved().next() };
        MOVED.store(Box::into_raw(Box::new(this)), Release);
        Ok(())
    }

    /// It allocates nothing, since the allocator's variables may be in the part.
    unsafe fn replace(&self, file: &File, page_table: Option<&File>) -> io::Result<()> {
        const IS_PRESENT_OR_SWAPPED: u64 = 0b11 << 62;
        let page = page_size();
        let mut entries = [[0; 8]; 512];
        for first in self.pages.clone().step_by(entries.len() * page) {
            let end = self.pages.end.min(first + entries.len() * page);
            let entries = &mut entries[..(end - first) / page];
            let place = (first / page * 8) as u64;
            if page_table
                .is_none_or(|it| it.read_exact_at(entries.as_flattened_mut(), place).is_err())
            {
                entries.fill([0xff; 8]);
            }
            // To copy a large array that has not been used would take all its memory at once.
            let is_used = |(address, entry): &(usize, &[u8; 8])| {
                *address < self.zero_from
                    || u64::from_ne_bytes(**entry) & IS_PRESENT_OR_SWAPPED != 0
            };
            for (address, _) in (first..end).step_by(page).zip(&*entries).filter(is_used) {
                let offset = address - self.pages.start;
                // SAFETY: the page is readable. A sanitizer would object to the C library's call,
                // which reads the guards between variables.
                let written = unsafe {
                    libc::syscall(libc::SYS_pwrite64, file.as_raw_fd(), address, page, offset)
                };
                if Errno::result(written)? != page as _ {
                    return Err(io::ErrorKind::WriteZero.into());
                }
            }
        }
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_SHARED | libc::MAP_FIXED;
        let Range { start, end } = self.pages;
        // SAFETY: the file has the same contents.
        Errno::result(unsafe {
            libc::mmap(start as _, end - start, access, flags, file.as_raw_fd(), 0)
        })?;
        Ok(())
    }
}

/// Handlers that are registered earlier run in a child before it has its own variables, so this is best
/// called as the program is loaded.
pub fn watch_forks() {
    static REGISTERED: Once = Once::new();
    REGISTERED.call_once(|| {
        // SAFETY: the handlers last as long as the library, which is never unloaded.
        unsafe { libc::pthread_atfork(Some(copy_for_child), Some(drop_copy), Some(adopt_copy)) };
    });
}

impl Moved {
    /// The next stretch that has been used, at or after `offset`.
    fn used_from(&self, offset: usize) -> Option<Range<usize>> {
        let len = self.pages.len();
        let seek = |offset: usize, whence| lseek(&self.memory.file, offset as _, whence);
        // A program may close descriptors that it did not open.
        let is_ours = self.memory.handle().is_ok_and(|handle| handle == self.handle);
        let start = is_ours.then(|| seek(offset, Whence::SeekData).ok()).flatten();
        let end = start.and_then(|start| seek(start as usize, Whence::SeekHole).ok());
        let stretch =
            start.map_or(offset, |it| it as usize)..end.map_or(len, |it| len.min(it as usize));
        (!stretch.is_empty()).then_some(stretch)
    }
}

extern "C" fn copy_for_child() {
    COPY.set(std::ptr::null_mut());
    if moved_bytes() == 0 {
        return;
    }
    let access = libc::PROT_READ | libc::PROT_WRITE;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: the kernel chooses addresses that are free.
    let copy = unsafe { libc::mmap(std::ptr::null_mut(), moved_bytes(), access, flags, -1, 0) };
    if copy == libc::MAP_FAILED {
        return;
    }
    COPY.set(copy.cast());
    for part in moved() {
        for used in std::iter::successors(part.used_from(0), |last| part.used_from(last.end)) {
            // SAFETY: the stretch is in the part, for which the copy has room.
            unsafe {
                let source = part.memory.mapping.base().add(used.start);
                crate::copy(COPY.get().add(part.offset + used.start), source, used.len());
            }
        }
    }
}

extern "C" fn drop_copy() {
    if !COPY.get().is_null() {
        // SAFETY: it is this thread's mapping, and only the child has a use for it.
        unsafe { libc::munmap(COPY.get().cast(), moved_bytes()) };
    }
}

extern "C" fn adopt_copy() {
    for Moved { pages, offset, .. } in moved() {
        let from = COPY.get().wrapping_add(*offset).cast();
        let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
        // SAFETY: the copy has the same contents, and the child has one thread. It may make only calls
        // that a signal handler may.
        unsafe {
            if COPY.get().is_null()
                || libc::mremap(from, pages.len(), pages.len(), flags, pages.start)
                    == libc::MAP_FAILED
            {
                let message = "gasline: a forked child has no memory for its own global variables; \
                               raise `ulimit -v`, or use posix_spawn\n";
                libc::write(2, message.as_ptr().cast(), message.len());
                libc::_exit(1);
            }
        }
    }
    MOVED.store(std::ptr::null_mut(), Release);
}
