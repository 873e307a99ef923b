//! Device memory: allocating it, adopting the client's, and mapping a neighbour's.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock};

use bytemuck::{Pod, Zeroable};
use gasline_conduit::{DeviceRange, Domain, Registered};
use gasline_cuda::IpcHandle;

use super::Endpoint;
use crate::diagnostics::record;
use crate::gpu::{Device, DeviceClass, Gpu};
use crate::{Error, Rank, Result};

/// What a neighbour needs to map a segment.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
pub(crate) struct Export {
    handle: [u8; 64],
    uuid: [u8; 16],
    /// Of the segment in its allocation.
    offset: u64,
    /// 0 if the driver cannot share this memory.
    is_valid: u32,
    is_hip: u32,
}

/// How this process names a device segment to the driver.
pub(crate) struct Access {
    pub gpu: Arc<Gpu>,
    pub base: usize,
    /// Whether its kernels' atomics there are atomic with the owner's.
    pub has_atomics: bool,
}

/// The memory of a device segment of any rank.
pub(crate) struct DeviceMemory {
    pub export: Export,
    /// Set from the start in the owner, and by the first transfer in another rank.
    access: OnceLock<Option<Access>>,
    origin: Origin,
    /// The neighbours that may have mapped it, each with the endpoint that they know it by.
    pub importers: Mutex<BTreeSet<(Rank, Endpoint)>>,
    /// Whether its owner knows that this rank's kernels may add to it.
    pub is_owner_told: AtomicBool,
    /// With each adapter that reaches it.
    pub registrations: Mutex<Vec<Registered>>,
}

#[derive(PartialEq)]
enum Origin {
    Allocated,
    Adopted,
    Neighbour,
    Far,
}

impl DeviceMemory {
    /// Another rank's.
    pub fn remote(export: Export, is_neighbours: bool) -> Self {
        let origin = if is_neighbours { Origin::Neighbour } else { Origin::Far };
        Self::new(export, OnceLock::new(), origin)
    }

    fn new(export: Export, access: OnceLock<Option<Access>>, origin: Origin) -> Self {
        let is_owner_told = (origin != Origin::Neighbour).into();
        let importers = Mutex::default();
        Self { export, access, origin, importers, is_owner_told, registrations: Mutex::default() }
    }

    /// The client's memory at `base`, which is in no segment and is the local side of one transfer.
    pub fn borrowed(gpu: Arc<Gpu>, base: usize) -> Self {
        let access = Some(Access { gpu, base, has_atomics: true }).into();
        Self::new(Export::zeroed(), access, Origin::Adopted)
    }

    /// Zeroed memory in a device's primary context, and its address.
    pub fn allocate(device: Device, len: usize) -> Result<(Self, usize)> {
        let gpu = device.primary()?;
        let current = gpu.context.enter()?;
        let lease = gpu.lease()?;
        let base = current.allocate(len).map_err(|error| {
            let cause = match current.memory() {
                Ok((free, total)) if error.is_out_of_memory() || len > total => {
                    format!("it is out of memory, with {free} of {total} bytes free; ask for less")
                }
                _ => error.to_string(),
            };
            Error::resource(format!("cannot create a segment of {len} bytes on {device}: {cause}"))
        })?;
        let memory = Self::own(gpu, base, base, Origin::Allocated);
        // SAFETY: the memory is new, and this waits for the stream.
        unsafe { current.fill(base, 0, len, lease.stream()) }?;
        current.synchronize(lease.stream())?;
        Ok((memory, base))
    }

    /// The client's memory, from any context of `device`.
    pub fn adopt(device: Device, base: usize, len: usize) -> Result<Self> {
        let refused = |cause: String| {
            Error::invalid(format!("cannot make a segment of {len} bytes at {base:#x}: {cause}"))
        };
        let primary = device.primary()?;
        let Some(allocation) = primary.context.enter()?.allocation(base)? else {
            return Err(refused(
                "that is not device memory; allocate it with cuMemAlloc or hipMalloc".into(),
            ));
        };
        if allocation.device != device.number {
            let found = allocation.device;
            let named = device.number;
            return Err(refused(format!(
                "that is on {}, not {named}",
                Device { number: found, ..device }
            )));
        }
        let room = (allocation.base + allocation.len).saturating_sub(base);
        if len > room {
            return Err(refused(format!("its allocation ends after {room} bytes")));
        }
        let other = allocation.context.filter(|context| *context != primary.context);
        let gpu = other.map_or(primary, |context| Gpu::new(device, context));
        Ok(Self::own(gpu, base, allocation.base, Origin::Adopted))
    }

    fn own(gpu: Arc<Gpu>, base: usize, allocation: usize, origin: Origin) -> Self {
        let export = || -> gasline_cuda::Result<_> {
            let current = gpu.context.enter()?;
            // Or else a client's cuMemcpy could return, and a peer be told, before the data is
            // there. Memory that is not from cuMemAlloc refuses both this and the export.
            let _ = current.make_copies_synchronous(base);
            Ok(Export {
                handle: current.export(allocation)?.0,
                uuid: gpu.device.driver().device_uuid(gpu.device.number)?,
                offset: (base - allocation) as u64,
                is_valid: 1,
                is_hip: u32::from(gpu.device.class == DeviceClass::Hip),
            })
        };
        let note = |error: &_| {
            _ = record(|| tracing::info!(%error, "neighbours cannot map this device segment"))
        };
        let export = export().inspect_err(note).unwrap_or(Export::zeroed());
        Self::new(export, Some(Access { gpu, base, has_atomics: true }).into(), origin)
    }

    /// Registers the first `len` bytes of this rank's own, and says by what means.
    ///
    /// # Safety
    /// The result is dropped before this is.
    pub unsafe fn register(
        &self,
        domain: &dyn Domain,
        len: usize,
    ) -> gasline_conduit::Result<(Registered, &'static str)> {
        let Access { gpu, base, .. } = self.access().expect("an owner can reach its memory");
        let pages = super::pages_of(&(*base..base + len));
        let export = || {
            let made = gpu.context.enter().and_then(|it| it.dma_buf(pages.start, pages.len()));
            made.map(|descriptor| (descriptor, base - pages.start)).map_err(|it| it.to_string())
        };
        let is_hip = gpu.device.class == DeviceClass::Hip;
        let range =
            DeviceRange { address: *base, len, is_hip, device: gpu.device.number, export: &export };
        // SAFETY: the caller's promise.
        unsafe { domain.register_device(&range) }
    }

    /// The context that has mapped it so far, if any has. This calls no driver.
    pub fn mapped_by(&self) -> Option<&Arc<Gpu>> {
        Some(&self.access.get()?.as_ref()?.gpu)
    }

    /// None if only its owner can reach it.
    pub fn access(&self) -> Option<&Access> {
        let import = || -> Result<_> {
            let class = if self.export.is_hip != 0 { DeviceClass::Hip } else { DeviceClass::Cuda };
            let owner = Device::with_uuid(class, self.export.uuid)?;
            let device = Device::for_reaching(class, owner)?;
            let has_atomics =
                owner.is_some_and(|it| device.driver().has_peer_atomics(device.number, it.number));
            let gpu = device.primary()?;
            let allocation = gpu.context.enter()?.import(IpcHandle(self.export.handle))?;
            Ok(Access { gpu, base: allocation + self.export.offset as usize, has_atomics })
        };
        let may_map = self.origin == Origin::Neighbour && self.export.is_valid != 0;
        let note = |error: &_| {
            _ = record(|| tracing::info!(%error, "a neighbour's device segment is not mapped"))
        };
        self.access.get_or_init(|| may_map.then(import)?.inspect_err(note).ok()).as_ref()
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        crate::sync::lock(&self.registrations).clear();
        let Some(Some(Access { gpu, base, .. })) = self.access.get() else { return };
        // SAFETY: a segment leaves the table only when it is destroyed, and so no longer in use.
        let released = gpu.context.enter().and_then(|current| unsafe {
            match self.origin {
                Origin::Allocated => current.free(*base),
                Origin::Neighbour => current.close_import(base - self.export.offset as usize),
                Origin::Adopted | Origin::Far => Ok(()),
            }
        });
        drop(released.inspect_err(|error| {
            _ = record(|| tracing::warn!(%error, "device memory not released"))
        }));
    }
}
