//! Memory with no name in the file system, whose pages are allocated when first touched.

use std::fs::File;
use std::io;

use memmap2::{MmapOptions, MmapRaw};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::resource::{Resource, getrlimit};
use nix::unistd::{SysconfVar, sysconf};

/// The size of a page in bytes.
pub fn page_size() -> usize {
    sysconf(SysconfVar::PAGE_SIZE).ok().flatten().map_or(4096, |size| size as usize)
}

/// Zeroed, page-aligned memory that is unmapped on drop.
#[derive(Debug)]
pub struct Mapping(MmapRaw);

impl Mapping {
    /// Memory of this process alone.
    pub fn private(len: usize) -> io::Result<Self> {
        Ok(Self(MmapOptions::new().len(len).no_reserve_swap().map_anon()?.into()))
    }

    /// Sizes `file` and maps all of it. Every sharer gives the same length, in any order.
    pub(crate) fn shared(file: &File, len: usize) -> io::Result<Self> {
        // Past this limit the kernel would respond with a signal, not an error.
        let (limit, _) = getrlimit(Resource::RLIMIT_FSIZE)?;
        if len as u64 > limit {
            return Err(io::Error::other(format!(
                "the file size limit is {limit} bytes; raise it with `ulimit -f`"
            )));
        }
        file.set_len(len as u64)?;
        Ok(Self(MmapOptions::new().len(len).map_raw(file)?))
    }

    /// The first byte.
    pub fn base(&self) -> *mut u8 {
        self.0.as_mut_ptr()
    }
}

pub(crate) fn nameless_file(label: &str) -> io::Result<File> {
    Ok(memfd_create(label, MFdFlags::MFD_CLOEXEC)?.into())
}
