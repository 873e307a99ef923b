//! The host buffers through which staged transfers pass.

use std::sync::{Mutex, OnceLock};

use gasline_pshm::Mapping;

use super::gpu::Device;
use super::host::Pinnable;
use crate::net::Target;
use crate::runtime::Runtime;
use crate::sync::lock;

/// Each way has its own buffers. One that goes out waits for its receiver to find one that comes
/// in, and that waits for nothing but copies, so ranks that flood each other cannot deadlock.
#[derive(Clone, Copy)]
pub(super) enum Way {
    Out,
    In,
}

pub(super) struct Pool {
    base: usize,
    len: usize,
    pinnable: Pinnable,
    /// For each way, the addresses of the buffers that are free.
    free: [Mutex<Vec<usize>>; 2],
    /// How other ranks read it.
    source: OnceLock<Target>,
}

/// The sole use of a buffer.
pub(super) struct Buffer {
    pool: &'static Pool,
    way: Way,
    pub address: usize,
}

impl Pool {
    /// `count` buffers of `size` bytes each way. The memory is kept for good.
    pub fn new(size: usize, count: usize) -> std::io::Result<Self> {
        let len = 2 * count * size;
        let base = std::mem::ManuallyDrop::new(Mapping::private(len)?).base() as usize;
        let buffers = |way: usize| (0..count).map(|i| base + (way * count + i) * size).collect();
        Ok(Self {
            base,
            len,
            // SAFETY: the memory is never unmapped.
            pinnable: unsafe { Pinnable::new(base, len) },
            free: [0, 1].map(|way| Mutex::new(buffers(way))),
            source: OnceLock::new(),
        })
    }

    /// `device` is the one that will copy to or from the buffer, if any will.
    pub fn try_take(&'static self, way: Way, device: Option<Device>) -> Option<Buffer> {
        let address = lock(&self.free[way as usize]).pop()?;
        if let Some(device) = device {
            self.pinnable.pin(address, device);
        }
        Some(Buffer { pool: self, way, address })
    }
}

impl Buffer {
    /// The region and offset at which another rank can read it.
    pub fn source(&self, runtime: &Runtime) -> (Target, usize) {
        let Pool { base, len, .. } = *self.pool;
        let target = self.pool.source.get_or_init(|| Target {
            rank: runtime.rank,
            region: runtime.net.open_window(base, len),
            // SAFETY: the memory is never unmapped. If it cannot be registered, messages serve.
            key: unsafe { runtime.net.register(base as *mut u8, len) }.ok().flatten(),
            packed: false,
        });
        (*target, self.address - base)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        lock(&self.pool.free[self.way as usize]).push(self.address);
    }
}
