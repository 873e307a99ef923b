//! Host memory that is page-locked when a device first copies to or from it.

use std::sync::{Arc, OnceLock};

use crate::diagnostics::record;
use crate::gpu::{Device, Gpu};
use crate::layout::Span;

/// A segment up to this size is locked whole, since the driver refuses a copy that crosses the end
/// of a locked range, and the client may make copies of its own.
const MAX_WHOLE: usize = 1 << 30;

/// A larger segment is locked in parts of this size: it may count on not being backed with memory.
const PART: usize = 64 << 20;

/// The context that has locked a part, once that has been tried.
type Attempt = OnceLock<Option<Arc<Gpu>>>;

/// Host memory that can be page-locked.
pub(crate) struct Pinnable {
    base: usize,
    len: usize,
    part: usize,
    pinned_by: OnceLock<Box<[Attempt]>>,
}

impl Pinnable {
    /// # Safety
    /// The range stays mapped until this is dropped, and by then no copy uses it.
    pub unsafe fn new(base: usize, len: usize) -> Self {
        let part = if len <= MAX_WHOLE { len } else { PART };
        Self { base, len, part, pinned_by: OnceLock::new() }
    }

    fn holds(&self, address: usize) -> bool {
        address.wrapping_sub(self.base) < self.len
    }

    /// Locks the part that holds `address`, and returns its end. Memory that cannot be locked, or
    /// that the client has locked, is copied all the same.
    pub fn pin(&self, address: usize, device: Device) -> usize {
        let index = (address - self.base) / self.part;
        let start = self.base + index * self.part;
        let len = self.part.min(self.base + self.len - start);
        let pin = || -> crate::Result<_> {
            let gpu = device.primary()?;
            // SAFETY: `new`'s caller keeps the range mapped.
            unsafe { gpu.context.enter()?.pin(start, len) }?;
            Ok(gpu)
        };
        let note = |error: &_| {
            _ = record(|| tracing::info!(len, %error, "host memory is not page-locked"))
        };
        let untried = || (0..self.len.div_ceil(self.part)).map(|_| OnceLock::new()).collect();
        self.pinned_by.get_or_init(untried)[index].get_or_init(|| pin().inspect_err(note).ok());
        start + len
    }

    /// Locks the part that holds `address`. Returns whether all `len` bytes are then locked.
    pub fn pin_all(&self, address: usize, len: usize, device: Device) -> bool {
        let end = self.pin(address, device);
        let part =
            self.pinned_by.get().and_then(|all| all[(address - self.base) / self.part].get());
        len <= end - address && part.is_some_and(Option::is_some)
    }

    /// Locks a span, and gives it to `take` with its `other` side, in pieces within one part each.
    pub fn cut(&self, span: Span, other: Span, device: Device, take: &mut impl FnMut(Span, Span)) {
        let first = span.address;
        let last = span.at(span.count - 1);
        let low = first.min(last);
        let high = first.max(last) + span.element;
        let end = if self.holds(low) { self.pin(low, device) } else { high };
        if high <= end {
            return take(span, other);
        }
        let halves =
            |span: Span| match span.count {
                1 => [(0, end - low), (end - low, high - end)]
                    .map(|(offset, len)| Span::contiguous(span.address + offset, len)),
                count => [(0, count / 2), (count / 2, count - count / 2)]
                    .map(|(first, count)| Span { address: span.at(first), count, ..span }),
            };
        for (span, other) in halves(span).into_iter().zip(halves(other)) {
            self.cut(span, other, device, take);
        }
    }
}

impl Drop for Pinnable {
    fn drop(&mut self) {
        for (index, part) in self.pinned_by.get().into_iter().flatten().enumerate() {
            if let Some(Some(gpu)) = part.get() {
                let start = self.base + index * self.part;
                // SAFETY: `new`'s caller vouched that no copy uses it. A failure leaves it locked.
                drop(gpu.context.enter().and_then(|current| unsafe { current.unpin(start) }));
            }
        }
    }
}
