//! Memory that is registered in a device's protection domain.

use std::ffi::{c_int, c_void};
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use super::{Device, Owned, sys};

/// Registered memory, which keeps its device open.
pub struct MemoryRegion {
    object: Owned<sys::ibv_mr>,
    _device: Arc<Device>,
}

impl MemoryRegion {
    /// The key for work requests of this rank.
    pub fn local_key(&self) -> u32 {
        self.object.lkey
    }

    /// The key for peers.
    pub fn remote_key(&self) -> u32 {
        self.object.rkey
    }
}

/// `ibv_device_attr_ex`, as far as `odp_caps`. A provider fills only the size that it is given.
#[repr(C)]
#[derive(Default)]
struct Extended {
    original: sys::ibv_device_attr,
    mask: u32,
    paging: u64,
    paging_on_reliable_connections: u32,
    paging_on_others: [u32; 2],
}

type Query =
    unsafe extern "C" fn(*mut sys::ibv_context, *const c_void, *mut Extended, usize) -> c_int;

/// `ibv_query_device_ex` is inline. It calls through `verbs_context`, a table that grows downwards
/// from the context and ends with its own size. The entry lies this many bytes below the context.
const QUERY_BELOW: usize = 104;

impl Device {
    /// Registers memory with `ibv_access_flags`.
    ///
    /// # Safety
    /// The adapter may read and write the range for as long as the region lives.
    pub unsafe fn register(
        self: &Arc<Self>,
        range: *mut [u8],
        access: u32,
    ) -> io::Result<MemoryRegion> {
        let library = self.library;
        // SAFETY: the caller's promise, and the region keeps the domain alive.
        let object = unsafe {
            let made =
                library.ibv_reg_mr(self.domain.raw(), range.cast(), range.len(), access as _);
            Owned::new(made, library.ibv_dereg_mr)
        }?;
        Ok(MemoryRegion { object, _device: self.clone() })
    }

    /// Registers the bytes at `offset` of a dma-buf, which work requests name by these `addresses`.
    ///
    /// # Safety
    /// As for [`register`](Self::register).
    pub unsafe fn register_dma_buf(
        self: &Arc<Self>,
        buffer: BorrowedFd<'_>,
        offset: usize,
        addresses: Range<usize>,
        access: u32,
    ) -> io::Result<MemoryRegion> {
        type Register = unsafe extern "C" fn(
            *mut sys::ibv_pd,
            u64,
            usize,
            u64,
            c_int,
            c_int,
        ) -> *mut sys::ibv_mr;
        // SAFETY: that is its type, from rdma-core 34.
        let register = unsafe { super::optional_call::<Register>("ibv_reg_dmabuf_mr") };
        let register = register.ok_or_else(|| io::Error::other("rdma-core is older than 34"))?;
        let Range { start, end } = addresses;
        // SAFETY: the caller's promise, and the region keeps the domain alive.
        let object = unsafe {
            let made = register(
                self.domain.raw(),
                offset as u64,
                end - start,
                start as u64,
                buffer.as_raw_fd(),
                access as _,
            );
            Owned::new(made, self.library.ibv_dereg_mr)
        }?;
        Ok(MemoryRegion { object, _device: self.clone() })
    }

    /// Whether its connections can read and write pages that are not pinned, and do `atomics` there.
    pub fn pages_on_demand(&self, atomics: bool) -> bool {
        const SUPPORTED: u64 = 1;
        const WRITE: u32 = 1 << 2;
        const READ: u32 = 1 << 3;
        const ATOMIC: u32 = 1 << 4;
        let needed = WRITE | READ | if atomics { ATOMIC } else { 0 };
        self.extended().is_some_and(|it| {
            it.paging & SUPPORTED != 0 && it.paging_on_reliable_connections & needed == needed
        })
    }

    fn extended(&self) -> Option<Extended> {
        let context = self.context.raw();
        let mut found = Extended::default();
        // SAFETY: the mark shows that the table is there, and its size that it has the entry.
        let status = unsafe {
            let has_entry = self.context.abi_compat.addr() == usize::MAX
                && context.cast::<usize>().sub(1).read()
                    >= size_of::<sys::ibv_context>() + QUERY_BELOW;
            let query = has_entry
                .then(|| context.byte_sub(QUERY_BELOW).cast::<Option<Query>>().read())??;
            query(context, std::ptr::null(), &mut found, size_of::<Extended>())
        };
        (status == 0).then_some(found)
    }
}
