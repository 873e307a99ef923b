//! Copies and signals that kernels make for the host.
//!
//! While a stream or a kernel waits for other ranks, the host cannot count on the driver to serve them:
//! any thread's `cudaFree`, or first launch of a kernel, holds its lock until the wait ends. So the host
//! posts *errands* in its own memory, and every kernel of ours that waits runs them.
//! `ffi/include/gasline/device_queues.h` has the GPU's side.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, OnceLock};
use std::thread::Thread;

use gasline_cuda::{Context, Current, Kernels};
use gasline_pshm::Mapping;

use super::Gpu;
use crate::layout::Span;
use crate::sync::lock;
use crate::{Error, Result};

const ERRANDS: usize = 4096;
/// In words: where the host's memory has the counts of errands, and the ring.
const POSTED: usize = 0;
const SERVED: usize = 16;
const RING: usize = 32;
/// In bytes: where the device's memory has its own count of those that were served.
const SERVED_ON_DEVICE: usize = 8;

/// Zeroed host memory that a context's streams and kernels can reach.
pub(crate) struct Pinned {
    mapping: Mapping,
    len: usize,
    context: Context,
    /// Its first address for them.
    pub on_device: usize,
}

impl Pinned {
    pub fn new(gpu: &Gpu, len: usize) -> Result<Self> {
        let refused = |cause: &dyn std::fmt::Display| {
            Error::resource(format!("cannot page-lock {len} bytes for {}: {cause}", gpu.device))
        };
        let mapping = Mapping::private(len).map_err(|error| refused(&error))?;
        let current = gpu.context.enter()?;
        // SAFETY: the mapping lasts until the drop, which unlocks it.
        unsafe { current.pin(mapping.base().addr(), len) }.map_err(|error| refused(&error))?;
        let mut pinned = Self { mapping, len, context: gpu.context, on_device: 0 };
        pinned.on_device = current.address_on_device(pinned.base())?;
        Ok(pinned)
    }

    pub fn base(&self) -> usize {
        self.mapping.base().expose_provenance()
    }

    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: it is aligned and this long, and atomics allow the device's stores.
        unsafe { std::slice::from_raw_parts(self.mapping.base().cast(), self.len / 8) }
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: its owner drops it when the device has finished with it.
        drop(self.context.enter().and_then(|current| unsafe { current.unpin(self.base()) }));
    }
}

/// What an errand or a kernel's request does.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Action {
    Copy = 0,
    Set = 1,
    Add = 2,
    Get = 3,
}

#[derive(Clone, Copy)]
pub(crate) struct Errand([u64; 8]);

impl Errand {
    pub fn copy(to: Span, from: Span) -> Self {
        let strides = [to.stride as usize, from.stride as usize];
        Self(
            [to.address, from.address, to.element, to.count, strides[0], strides[1], 0, 0]
                .map(|it| it as u64),
        )
    }

    pub fn signal(flag: usize, action: Action, value: u64) -> Self {
        Self([flag as u64, 0, value, 0, 0, 0, action as u64, 0])
    }
}

pub(crate) struct Service {
    pub kernels: Kernels,
    /// The address of its `gaslinei_service`.
    pub on_device: usize,
    errands: Pinned,
    posting: Mutex<()>,
    /// Its thread, which launches a kernel for errands that no other is running, and does `jobs`.
    pub helper: OnceLock<Thread>,
    pub jobs: Mutex<Vec<Box<dyn FnOnce() + Send>>>,
    /// Whether every use of the driver from before it has ended.
    pub is_ready: AtomicBool,
}

impl Service {
    /// This waits for the kernels that are running, as the driver does whenever it loads one.
    pub fn new(gpu: &std::sync::Arc<Gpu>) -> Result<Self> {
        let unfit = |cause: &dyn std::fmt::Display| {
            Error::resource(format!(
                "{} cannot communicate from its streams or kernels: {cause}; that needs compute \
                 capability 7.0, so synchronise the stream and use a plain put or get",
                gpu.device
            ))
        };
        let current = gpu.context.enter()?;
        let kernels = current.load_library_kernels(gpu.device.number).map_err(|it| unfit(&it))?;
        let errands = Pinned::new(gpu, 8 * RING + ERRANDS * size_of::<Errand>())?;
        if errands.on_device != errands.base() {
            return Err(unfit(&"it has other addresses than the host's for host memory"));
        }
        Ok(Self {
            kernels,
            on_device: upload(gpu, &current, &[errands.on_device as u64, 0, 0, 0])?,
            errands,
            posting: Mutex::default(),
            helper: OnceLock::new(),
            jobs: Mutex::default(),
            is_ready: false.into(),
        })
    }

    pub fn posted(&self) -> u64 {
        self.errands.words()[POSTED].load(Acquire)
    }

    /// How many errands are complete, and visible to the host and to every kernel.
    pub fn served(&self) -> u64 {
        self.errands.words()[SERVED].load(Acquire)
    }

    /// The device's own copy of that count.
    pub fn served_on_device(&self) -> usize {
        self.on_device + SERVED_ON_DEVICE
    }

    /// Returns what [`served`](Self::served) must reach, or `None` if there is no room yet.
    ///
    /// # Safety
    /// Until then the device can reach their memory, and may use it.
    pub unsafe fn post(&self, errands: &[Errand]) -> Option<u64> {
        let _posting = lock(&self.posting);
        let words = self.errands.words();
        let first = self.posted();
        let end = first + errands.len() as u64;
        if end - self.served() > ERRANDS as u64 {
            return None;
        }
        for (number, Errand(errand)) in (first as usize..).zip(errands) {
            let place = &words[RING + number % ERRANDS * errand.len()..];
            place.iter().zip(errand).for_each(|(word, value)| word.store(*value, Relaxed));
        }
        words[POSTED].store(end, Release);
        self.wake_helper();
        Some(end)
    }

    pub fn wake_helper(&self) {
        self.helper.get().into_iter().for_each(Thread::unpark);
    }
}

/// Puts `words` in new device memory, and returns its address.
pub(crate) fn upload(gpu: &std::sync::Arc<Gpu>, current: &Current, words: &[u64]) -> Result<usize> {
    let lease = gpu.lease()?;
    let address = current.allocate(size_of_val(words))?;
    // SAFETY: the memory is new, and this waits for the stream.
    unsafe { current.copy(address, words.as_ptr().addr(), size_of_val(words), lease.stream()) }?;
    current.synchronize(lease.stream())?;
    Ok(address)
}
