//! Registers the client's memory, on any thread.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use gasline_conduit::{
    Access, DeviceRange, Error, LocalKey, Outside, RegionKey, Registered, Result, Setup, Terms,
};
use gasline_libfabric_sys::*;
use slab::Slab;

use crate::domain::{Domain, Region};
use crate::endpoint::Endpoint;
use crate::rules::Cache;

const ALL_ACCESS: u64 = FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE;

/// The regions of a device, or of one endpoint where the provider binds them to that.
#[derive(Clone)]
pub struct Memory(Arc<Shared>);

struct Shared {
    /// `None` once the endpoint is about to close, which it may not before its regions.
    regions: Mutex<Option<Slab<Region>>>,
    endpoint: *mut fid,
    domain: Arc<Domain>,
}

// SAFETY: regions are opened and closed through the control interface, as for a `Domain`.
unsafe impl Send for Shared {}
// SAFETY: as above.
unsafe impl Sync for Shared {}

/// Closes one region as it is dropped.
struct Entry {
    memory: Memory,
    index: usize,
}

impl Drop for Entry {
    fn drop(&mut self) {
        drop(self.memory.regions().as_mut().map(|regions| regions.remove(self.index)));
    }
}

impl Memory {
    /// The one for puts, gets and atomics through `endpoint`.
    pub fn of(endpoint: &Endpoint, setup: &Setup<'_>) -> Result<Arc<Self>> {
        let domain = endpoint.domain.clone();
        let is_bound = domain.info.demands(FI_MR_ENDPOINT);
        let name = format!("{:p}", Arc::as_ptr(&domain));
        let regions = Mutex::new(Some(Slab::new()));
        let new = Arc::new(Self(Arc::new(Shared { regions, endpoint: endpoint.ep.fid(), domain })));
        if is_bound { Ok(new) } else { setup.share(&name, || Ok(new)) }
    }

    fn regions(&self) -> MutexGuard<'_, Option<Slab<Region>>> {
        self.0.regions.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Closes the regions that would keep the endpoint open.
    pub fn release_endpoint(&self) {
        if self.0.domain.info.demands(FI_MR_ENDPOINT) {
            *self.regions() = None;
        }
    }
}

impl gasline_conduit::Domain for Memory {
    fn terms(&self) -> Terms {
        let info = &self.0.domain.info;
        Terms {
            adapters: 1,
            locks_memory: !info.rules.uses_sockets(),
            reserve: 0,
            largest: info.rules.largest_region.0,
            needs_local_keys: info.needs_local_keys(),
            // Only one watcher can be told of an unmapping, and such a provider has its own.
            outside: match info.rules.cache.0 {
                Cache::Unlimited => Outside::EachTime,
                Cache::Off | Cache::Default => Outside::Kept,
            },
        }
    }

    unsafe fn register(&self, range: *mut [u8], access: Access) -> Result<Registered> {
        let access = match access {
            Access::Source => FI_WRITE,
            Access::Local => FI_READ | FI_WRITE,
            Access::Remote => ALL_ACCESS,
            Access::OnDemand => return Err(Error::Local("there is no paging on demand".into())),
        };
        // SAFETY: the caller's promise.
        unsafe { self.add(range, None, access) }
    }

    fn why_no_devices(&self) -> Option<String> {
        let info = &self.0.domain.info;
        (!info.takes_device_memory()).then(|| {
            format!(
                "libfabric's {} has no FI_HMEM here; it must be built with CUDA or ROCr",
                info.provider()
            )
        })
    }

    /// The provider chooses between a dma-buf and peer memory.
    unsafe fn register_device(
        &self,
        range: &DeviceRange<'_>,
    ) -> Result<(Registered, &'static str)> {
        const HMEM_CUDA: u64 = 1;
        const HMEM_ROCR: u64 = 2;
        let gpu = [if range.is_hip { HMEM_ROCR } else { HMEM_CUDA }, range.device as u64];
        let bytes = std::ptr::slice_from_raw_parts_mut(range.address as *mut u8, range.len);
        // SAFETY: the caller's promise.
        Ok((unsafe { self.add(bytes, Some(gpu), ALL_ACCESS) }?, "FI_HMEM"))
    }
}

impl Memory {
    /// # Safety
    /// The network may use the range until the result is dropped.
    unsafe fn add(
        &self,
        range: *mut [u8],
        gpu: Option<[u64; 2]>,
        access: u64,
    ) -> Result<Registered> {
        let mut regions = self.regions();
        let regions = regions.as_mut().ok_or_else(|| Error::Local("the job has ended".into()))?;
        // SAFETY: the caller's promise. If the endpoint is needed, the lock keeps it open.
        let region =
            unsafe { self.0.domain.register_in("memory", range, gpu, access, self.0.endpoint) }?;
        Ok(Registered {
            remote: RegionKey([region.key, region.address, 0, 0]),
            local: LocalKey([region.descriptor.expose_provenance() as u64, 0]),
            object: Box::new(Entry { memory: self.clone(), index: regions.insert(region) }),
        })
    }
}

/// The descriptor that [`Memory`] has put in `key`.
#[inline]
pub fn descriptor(key: LocalKey) -> *mut std::ffi::c_void {
    std::ptr::with_exposed_provenance_mut(key.0[0] as usize)
}
