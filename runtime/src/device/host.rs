//! The host segments that are mapped here, each page-locked when a device first copies to or from it.

use std::sync::{Arc, OnceLock, RwLock};

use super::gpu::{Device, Gpu};
use crate::segment::SegmentView;
use crate::sync::{read, write};

/// Locking a segment backs all of it with memory, which a larger one may be counting on to avoid.
/// It is locked whole because the driver refuses a copy that spans two locked ranges.
const MAX_PINNED: usize = 16 << 30;

/// Host memory, and the context that has locked it, once that has been tried.
pub(super) struct Pinnable {
    base: usize,
    len: usize,
    pinned_by: OnceLock<Option<Arc<Gpu>>>,
}

impl Pinnable {
    /// # Safety
    /// The range stays mapped until this is dropped, and by then no copy uses it.
    pub unsafe fn new(base: usize, len: usize) -> Self {
        Self { base, len, pinned_by: OnceLock::new() }
    }

    /// Memory that cannot be locked, or that the client has locked, is copied all the same.
    pub fn pin(&self, device: Device) {
        let pin = || -> crate::Result<_> {
            let gpu = device.primary()?;
            // SAFETY: `new`'s caller keeps the range mapped.
            unsafe { gpu.context.enter()?.pin(self.base, self.len) }?;
            Ok(gpu)
        };
        self.pinned_by.get_or_init(|| {
            let note = |error: &_| tracing::info!(self.len, %error, "host memory not page-locked");
            (self.len <= MAX_PINNED).then(pin)?.inspect_err(note).ok()
        });
    }
}

impl Drop for Pinnable {
    fn drop(&mut self) {
        if let Some(Some(gpu)) = self.pinned_by.get() {
            // SAFETY: `new`'s caller vouched that no copy uses it. A failure leaves it locked.
            drop(gpu.context.enter().and_then(|current| unsafe { current.unpin(self.base) }));
        }
    }
}

#[derive(Default)]
pub(crate) struct Table(RwLock<Vec<Arc<Pinnable>>>);

impl Table {
    /// # Safety
    /// The range stays mapped until it is removed, and by then no transfer uses it.
    pub unsafe fn add(&self, base: usize, len: usize) {
        // SAFETY: the caller's promise.
        write(&self.0).push(Arc::new(unsafe { Pinnable::new(base, len) }));
    }

    pub fn remove(&self, base: usize, len: usize) {
        let mut segments = write(&self.0);
        let found = segments.iter().rposition(|segment| (segment.base, segment.len) == (base, len));
        let removed = found.map(|index| segments.remove(index));
        // Unlocking pages is slow, so it is done without the lock.
        drop(segments);
        drop(removed);
    }

    /// Page-locks the segment that holds `address`, if there is one.
    pub(super) fn pin(&self, address: usize, device: Device) {
        let holds = |segment: &&Arc<Pinnable>| {
            let view = SegmentView { base: segment.base, len: segment.len, local: 0 };
            view.offset_of(address, 1).is_some()
        };
        let found = read(&self.0).iter().find(holds).cloned();
        found.inspect(|segment| segment.pin(device));
    }
}
