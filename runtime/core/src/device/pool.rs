//! The host buffers through which staged transfers pass.

use std::sync::{Arc, Mutex};

use gasline_pshm::Mapping;

use crate::gpu::Device;
use crate::layout::Piece;
use crate::memory::{Backing, Pinnable, Region, SegmentView};
use crate::sync::lock;
use crate::transport::Transport;

/// Each way has its own buffers. One that goes out waits for its receiver to find one that comes
/// in, and that waits for nothing but copies, so ranks that flood each other cannot deadlock.
#[derive(Clone, Copy)]
pub(super) enum Way {
    Out,
    In,
}

pub(super) struct Pool {
    region: Arc<Region>,
    /// For each way, the addresses of the buffers that are free.
    free: [Mutex<Vec<usize>>; 2],
}

/// The sole use of a buffer.
pub(super) struct Buffer {
    pool: &'static Pool,
    way: Way,
    pub address: usize,
}

impl Pool {
    /// `count` buffers of `size` bytes each way. The memory is kept for good.
    pub fn new(transport: &Transport, size: usize, count: usize) -> std::io::Result<Self> {
        let len = 2 * count * size;
        let base = std::mem::ManuallyDrop::new(Mapping::private(len)?).base() as usize;
        // SAFETY: the memory is never unmapped.
        let pinnable = unsafe {
            transport.net.add_segment(Piece { address: base, len });
            Pinnable::new(base, len)
        };
        let region = Region::local(base, len, [].into(), Backing::Mapped(pinnable));
        transport.regions.add_local(Arc::clone(&region));
        let buffers = |way: usize| (0..count).map(|i| base + (way * count + i) * size).collect();
        Ok(Self { region, free: [0, 1].map(|way| Mutex::new(buffers(way))) })
    }

    /// Page-locks it, and returns whether that could be done.
    pub fn pin(&self, device: Device) -> bool {
        let SegmentView { base, len, .. } = self.region.view;
        matches!(&self.region.backing, Backing::Mapped(it) if it.pin_all(base, len, device))
    }

    /// `device` is the one that will copy to or from the buffer, if any will.
    pub fn try_take(&'static self, way: Way, device: Option<Device>) -> Option<Buffer> {
        let address = lock(&self.free[way as usize]).pop()?;
        // Copies are only slower if that fails.
        device.map(|device| self.pin(device));
        Some(Buffer { pool: self, way, address })
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        lock(&self.pool.free[self.way as usize]).push(self.address);
    }
}
