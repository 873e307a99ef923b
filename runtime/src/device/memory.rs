//! Device segments: making them, and mapping those of neighbours.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock, RwLock};

use bytemuck::{Pod, Zeroable};
use gasline_cuda::{Driver, IpcHandle};
use rustc_hash::FxHashMap;

use super::Devices;
use super::gpu::{Device, Gpu};
use crate::runtime::Runtime;
use crate::segment::{Endpoint, Location, Segment, SegmentView};
use crate::sync::{lock, read, write};
use crate::team::Team;
use crate::{Error, Rank, Result};

/// What a neighbour needs to map a segment.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct Export {
    handle: [u8; 64],
    uuid: [u8; 16],
    /// Of the segment in its allocation.
    offset: u64,
    /// 0 if the driver cannot share this memory.
    is_valid: u64,
}

/// How this process names a device segment to the driver.
pub(super) struct Access {
    pub gpu: Arc<Gpu>,
    pub base: usize,
}

/// A device segment of any rank.
pub(crate) struct DeviceMemory {
    /// At its owner's addresses.
    pub(super) view: SegmentView,
    export: Export,
    /// Set from the start in the owner, and by the first transfer in another rank.
    access: OnceLock<Option<Access>>,
    origin: Origin,
    /// The neighbours that have been told of it, each with the endpoint that they know it by.
    audience: Mutex<BTreeSet<(Rank, Endpoint)>>,
}

#[derive(PartialEq)]
enum Origin {
    Allocated,
    Adopted,
    Neighbour,
    Far,
}

impl std::fmt::Debug for DeviceMemory {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_tuple("DeviceMemory").field(&self.view).finish()
    }
}

impl DeviceMemory {
    fn new(view: SegmentView, export: Export, origin: Origin) -> Self {
        Self { view, export, access: OnceLock::new(), origin, audience: Mutex::default() }
    }

    /// None if only its owner can reach it.
    pub(super) fn access(&self) -> Option<&Access> {
        let import = || -> Result<_> {
            let gpu = Device::for_reaching(self.export.uuid)?.primary()?;
            let allocation = gpu.context.enter()?.import(IpcHandle(self.export.handle))?;
            Ok(Access { gpu, base: allocation + self.export.offset as usize })
        };
        let may_map = self.origin == Origin::Neighbour && self.export.is_valid != 0;
        let note = |error: &_| tracing::info!(%error, "a neighbour's device segment is not mapped");
        self.access.get_or_init(|| may_map.then(import)?.inspect_err(note).ok()).as_ref()
    }

    /// The context of a segment of this rank.
    pub(super) fn gpu(&self) -> &Arc<Gpu> {
        &self.access().expect("a rank can reach its own segments").gpu
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        let Some(Some(Access { gpu, base })) = self.access.get() else { return };
        // SAFETY: a segment leaves the table only when it is destroyed, and so no longer in use.
        let released = gpu.context.enter().and_then(|current| unsafe {
            match self.origin {
                Origin::Allocated => current.free(*base),
                Origin::Neighbour => current.close_import(base - self.export.offset as usize),
                Origin::Adopted | Origin::Far => Ok(()),
            }
        });
        drop(released.inspect_err(|error| tracing::warn!(%error, "device memory not released")));
    }
}

#[derive(Default)]
pub(super) struct Table {
    /// This rank's segments, bound or not.
    own: RwLock<Vec<Arc<DeviceMemory>>>,
    bound: RwLock<FxHashMap<Location, Arc<DeviceMemory>>>,
}

impl Devices {
    /// The device segment of an endpoint, if it has one.
    pub fn bound(&self, at: Location) -> Option<Arc<DeviceMemory>> {
        (at.endpoint != 0 && self.is_used()).then(|| read(&self.memory.bound).get(&at).cloned())?
    }

    /// The device segment of this rank that holds `address`. Host and device addresses never clash.
    pub(super) fn holding(&self, address: usize) -> Option<Arc<DeviceMemory>> {
        let own = read(&self.memory.own);
        own.iter().rev().find(|memory| memory.view.offset_of(address, 1).is_some()).cloned()
    }

    /// Sets or clears an endpoint's device segment.
    pub fn bind(&self, at: Location, memory: Option<Arc<DeviceMemory>>) {
        let mut bound = write(&self.memory.bound);
        let old = match memory {
            Some(memory) => {
                self.is_used.store(true, Relaxed);
                bound.insert(at, memory)
            }
            None => bound.remove(&at),
        };
        // Unmapping is slow, so it is done without the lock.
        drop(bound);
        drop(old);
    }
}

impl Runtime {
    /// Makes a zeroed segment of at least `len` bytes in a device's primary context.
    pub fn create_device_segment(&self, device: Device, len: usize) -> Result<Segment> {
        let (gpu, len) = (device.primary()?, len.max(1));
        let (current, lease) = (gpu.context.enter()?, gpu.lease()?);
        let base = current.allocate(len).map_err(|error| {
            let cause = match current.memory() {
                Ok((free, total)) if error.is_out_of_memory() || len > total => {
                    format!("it is out of memory, with {free} of {total} bytes free; ask for less")
                }
                _ => error.to_string(),
            };
            Error::Resource(format!(
                "cannot create a segment of {len} bytes on CUDA device {}: {cause}",
                device.number
            ))
        })?;
        let memory = own_memory(gpu, (base, len), base, Origin::Allocated);
        // SAFETY: the memory is new, and this waits for the stream.
        unsafe { current.fill(base, 0, len, lease.stream()) }?;
        current.synchronize(lease.stream())?;
        Ok(self.add_device_segment(memory))
    }

    /// Makes a segment of the caller's device memory, from any context of `device`.
    ///
    /// # Safety
    /// The range and its context last, and other ranks may change it, until the segment is destroyed.
    pub unsafe fn adopt_device_segment(
        &self,
        device: Device,
        base: *mut u8,
        len: usize,
    ) -> Result<Segment> {
        let base = base as usize;
        let refused = |cause: String| {
            Error::Invalid(format!("cannot make a segment of {len} bytes at {base:#x}: {cause}"))
        };
        let primary = device.primary()?;
        let Some(allocation) = primary.context.enter()?.allocation(base)? else {
            return Err(refused("that is not device memory; allocate it with cuMemAlloc".into()));
        };
        if allocation.device != device.number {
            let (found, named) = (allocation.device, device.number);
            return Err(refused(format!("that is on CUDA device {found}, not {named}")));
        }
        let room = (allocation.base + allocation.len).saturating_sub(base);
        if len > room {
            return Err(refused(format!("its allocation ends after {room} bytes")));
        }
        let other = allocation.context.filter(|context| *context != primary.context);
        let gpu = other.map_or(primary, |context| Gpu::new(device, context));
        Ok(self.add_device_segment(own_memory(gpu, (base, len), allocation.base, Origin::Adopted)))
    }

    fn add_device_segment(&self, memory: DeviceMemory) -> Segment {
        let memory = Arc::new(memory);
        write(&self.devices.memory.own).push(Arc::clone(&memory));
        self.devices.is_used.store(true, Relaxed);
        Segment::on_device(memory.view, memory)
    }

    /// Notes a segment that `at` has published. `export` is present if it is in device memory.
    pub(crate) fn learn_of_segment(&self, at: Location, view: SegmentView, export: Option<Export>) {
        let known = self.devices.bound(at);
        let is_known = |export: &Export| {
            known.as_ref().is_some_and(|known| {
                known.view == view
                    && bytemuck::bytes_of(&known.export) == bytemuck::bytes_of(export)
            })
        };
        if export.as_ref().map_or(known.is_none(), is_known) {
            return;
        }
        let origin = self.topology.neighbour(at.rank).map_or(Origin::Far, |_| Origin::Neighbour);
        self.devices
            .bind(at, export.map(|export| Arc::new(DeviceMemory::new(view, export, origin))));
    }

    /// What to tell `team` of an endpoint of this rank, in case it has a device segment.
    pub(crate) fn export(&self, at: Location, team: &Team) -> Export {
        let Some(memory) = self.devices.bound(at) else { return Export::zeroed() };
        let is_told = |rank: &&Rank| **rank != self.rank && team.rank_of(**rank).is_some();
        let told = self.neighbours().iter().filter(is_told).map(|rank| (*rank, at.endpoint));
        lock(&memory.audience).extend(told);
        memory.export
    }

    /// Releases an unbound segment. The driver forbids freeing memory that a neighbour has mapped.
    pub(crate) fn release_device_memory(&self, memory: Arc<DeviceMemory>) {
        write(&self.devices.memory.own).retain(|other| !Arc::ptr_eq(other, &memory));
        let audience = std::mem::take(&mut *lock(&memory.audience));
        if let Some(runtime) = Self::current().filter(|runtime| !runtime.progress.has_stopped()) {
            runtime.recall_segment(audience);
        }
    }
}

fn own_memory(
    gpu: Arc<Gpu>,
    (base, len): (usize, usize),
    allocation: usize,
    origin: Origin,
) -> DeviceMemory {
    let export = || -> gasline_cuda::Result<_> {
        let current = gpu.context.enter()?;
        // Or else a client's cuMemcpy could return, and a peer be told, before the data is there.
        // Memory that is not from cuMemAlloc refuses both this and the export.
        let _ = current.make_copies_synchronous(base);
        Ok(Export {
            handle: current.export(allocation)?.0,
            uuid: Driver::get()?.device_uuid(gpu.device.number)?,
            offset: (base - allocation) as u64,
            is_valid: 1,
        })
    };
    let note = |error: &_| tracing::info!(%error, "neighbours cannot map this device segment");
    let export = export().inspect_err(note).unwrap_or(Export::zeroed());
    let memory = DeviceMemory::new(SegmentView { base, len, local: 0 }, export, origin);
    memory.access.get_or_init(|| Some(Access { gpu, base }));
    memory
}
