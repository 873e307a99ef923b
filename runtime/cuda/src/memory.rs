//! Allocating, page-locking and sharing memory.

use std::ffi::{c_int, c_uint, c_void};
use std::os::fd::{FromRawFd, OwnedFd};

use crate::context::{Context, Current};
use crate::driver::Result;

pub(crate) const POINTER_CONTEXT: c_int = 1;
pub(crate) const POINTER_MEMORY_TYPE: c_int = 2;
const POINTER_SYNC_MEMOPS: c_int = 6;
const POINTER_DEVICE_ORDINAL: c_int = 9;
const POINTER_RANGE_START: c_int = 11;
const POINTER_RANGE_SIZE: c_int = 12;
pub(crate) const MEMORY_TYPE_DEVICE: c_uint = 2;
const REGISTER_PORTABLE_AND_MAPPED: c_uint = 1 | 2;
const HANDLE_DMA_BUF: c_int = 1;
const IPC_LAZY_PEER_ACCESS: c_uint = 1;

/// Names an allocation to another process of this host.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct IpcHandle(pub [u8; 64]);

/// An allocation of device memory.
pub struct Allocation {
    /// Its first address.
    pub base: usize,
    /// Its size in bytes.
    pub len: usize,
    /// The device that holds it.
    pub device: i32,
    /// The context that made it. Memory from a pool or a virtual mapping has none.
    pub context: Option<Context>,
}

impl Current {
    /// Allocates device memory, whose contents are unspecified.
    pub fn allocate(&self, len: usize) -> Result<usize> {
        let mut address = 0;
        // SAFETY: it writes one address.
        unsafe { call!(self.driver, cuMemAlloc_v2(&mut address, len)) }.map(|()| address)
    }

    /// Frees device memory.
    ///
    /// # Safety
    /// It came from [`allocate`](Self::allocate), and nothing uses it.
    pub unsafe fn free(&self, address: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.driver, cuMemFree_v2(address)) }
    }

    /// The device's free bytes and all its bytes.
    pub fn memory(&self) -> Result<(usize, usize)> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: it writes two sizes.
        unsafe { call!(self.driver, cuMemGetInfo_v2(&mut free, &mut total)) }?;
        Ok((free, total))
    }

    /// The allocation that holds `address`, if that is in device memory.
    pub fn allocation(&self, address: usize) -> Result<Option<Allocation>> {
        let (mut handle, mut kind, mut device, mut base, mut len) = (0usize, 0, 0, 0usize, 0usize);
        let names = [
            POINTER_CONTEXT,
            POINTER_MEMORY_TYPE,
            POINTER_DEVICE_ORDINAL,
            POINTER_RANGE_START,
            POINTER_RANGE_SIZE,
        ];
        let values: [*mut c_void; 5] = [
            (&raw mut handle).cast(),
            (&raw mut kind).cast(),
            (&raw mut device).cast(),
            (&raw mut base).cast(),
            (&raw mut len).cast(),
        ];
        // SAFETY: each value has the type of its attribute, and any address may be asked about.
        unsafe {
            call!(self.driver, cuPointerGetAttributes(5, names.as_ptr(), values.as_ptr(), address))
        }?;
        let context = (handle != 0).then_some(Context { driver: self.driver, handle });
        Ok(MEMORY_TYPE_DEVICE.eq(&kind).then_some(Allocation { base, len, device, context }))
    }

    /// Makes `cuMemcpy` and its like on this allocation finish before they return.
    pub fn make_copies_synchronous(&self, address: usize) -> Result<()> {
        // SAFETY: it reads one integer, and checks the address.
        unsafe { call!(self.driver, cuPointerSetAttribute(&1, POINTER_SYNC_MEMOPS, address)) }
    }

    /// Page-locks host memory for every context.
    ///
    /// # Safety
    /// It stays mapped until [`unpin`](Self::unpin).
    pub unsafe fn pin(&self, address: usize, len: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            call!(self.driver, cuMemHostRegister_v2(address, len, REGISTER_PORTABLE_AND_MAPPED))
        }
    }

    /// Undoes [`pin`](Self::pin).
    ///
    /// # Safety
    /// No copy is using the memory.
    pub unsafe fn unpin(&self, address: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.driver, cuMemHostUnregister(address)) }
    }

    /// The address at which this context's kernels and streams reach page-locked memory.
    pub fn address_on_device(&self, address: usize) -> Result<usize> {
        let mut found = 0;
        // SAFETY: it writes one address, and checks the other.
        unsafe { call!(self.driver, cuMemHostGetDevicePointer_v2(&mut found, address, 0)) }?;
        Ok(found)
    }

    /// A dma-buf for device memory, which an adapter can register. The range is whole pages of the host's.
    pub fn dma_buf(&self, address: usize, len: usize) -> Result<OwnedFd> {
        let mut descriptor = -1;
        // SAFETY: it checks the range, and writes a new descriptor if it succeeds.
        unsafe {
            call!(
                self.driver,
                cuMemGetHandleForAddressRange(&mut descriptor, address, len, HANDLE_DMA_BUF, 0)
            )?;
            Ok(OwnedFd::from_raw_fd(descriptor))
        }
    }

    /// The handle of the allocation that starts at `base`.
    pub fn export(&self, base: usize) -> Result<IpcHandle> {
        let mut handle = IpcHandle([0; 64]);
        // SAFETY: it writes one handle, and checks the address.
        unsafe { call!(self.driver, cuIpcGetMemHandle(&mut handle, base)) }.map(|()| handle)
    }

    /// Maps another process's allocation, and returns its first address here.
    pub fn import(&self, handle: IpcHandle) -> Result<usize> {
        let mut base = 0;
        // SAFETY: it writes one address, and checks the handle.
        unsafe {
            call!(self.driver, cuIpcOpenMemHandle_v2(&mut base, handle, IPC_LAZY_PEER_ACCESS))
        }
        .map(|()| base)
    }

    /// Undoes [`import`](Self::import).
    ///
    /// # Safety
    /// Nothing in this process uses the mapping.
    pub unsafe fn close_import(&self, base: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { call!(self.driver, cuIpcCloseMemHandle(base)) }
    }
}
