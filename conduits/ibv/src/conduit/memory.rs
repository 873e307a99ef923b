//! Memory that is registered on the rails.

use std::os::fd::AsFd;
use std::rc::Rc;
use std::sync::Arc;

use gasline_conduit::{
    Access, DeviceRange, Domain, Error, LocalKey, Outside, Pool, RegionKey, Registered, Registrar,
    Registration, Remote, Result, Terms, memlock,
};

use super::MAX_RAILS;
use super::rail::Rail;
use super::verbs::{self, Device, MemoryRegion, sys};

/// A range's local key on each rail.
pub type Keys = [u32; MAX_RAILS];

/// A range that is registered on some rails.
pub struct Region {
    /// One for each device, however many rails it has.
    _parts: Vec<MemoryRegion>,
    local: Keys,
    remote: Keys,
}

/// Each rail's device.
fn devices(rails: &[Rail]) -> Vec<Arc<Device>> {
    rails.iter().map(|rail| rail.port.device.clone()).collect()
}

/// The first of the `rails` that has the same device as `rail`.
fn first_alike(rails: &[Arc<Device>], rail: usize) -> usize {
    rails.iter().position(|other| Arc::ptr_eq(other, &rails[rail])).unwrap_or(rail)
}

fn count_devices(rails: &[Arc<Device>]) -> usize {
    (0..rails.len()).filter(|rail| first_alike(rails, *rail) == *rail).count()
}

impl Region {
    /// Registers `range`, which is `what` to the user.
    ///
    /// # Safety
    /// The adapters may read and write the range for as long as the region lives.
    unsafe fn new(
        rails: &[Arc<Device>],
        range: *mut [u8],
        access: u32,
        what: &str,
    ) -> Result<Self> {
        Self::on_each(rails, |device, left| {
            // SAFETY: the caller's promise.
            unsafe { device.register(range, access) }.map_err(|cause| {
                // The kernel counts each device's registration against the limit.
                let need = range.len() * left;
                memlock::explain(&format!("register {what} with {}", device.name), need, cause)
            })
        })
    }

    /// `register` is given each device, and how many are left with that one.
    fn on_each(
        rails: &[Arc<Device>],
        register: impl Fn(&Arc<Device>, usize) -> Result<MemoryRegion>,
    ) -> Result<Self> {
        let mut parts = Vec::new();
        let mut local = Keys::default();
        let mut remote = Keys::default();
        for (rail, device) in rails.iter().enumerate() {
            let first = first_alike(rails, rail);
            if first < rail {
                local[rail] = local[first];
                remote[rail] = remote[first];
                continue;
            }
            let part = register(device, count_devices(rails) - parts.len())?;
            local[rail] = part.local_key();
            remote[rail] = part.remote_key();
            parts.push(part);
        }
        Ok(Self { _parts: parts, local, remote })
    }
}

impl Registration for Region {
    type Handle = Keys;

    #[inline]
    fn handle(&self) -> Keys {
        self.local
    }
}

/// Registers pools of buffers on `rails`.
pub fn registrar(rails: &[Rail]) -> Registrar<Region> {
    let devices = devices(rails);
    let access = sys::IBV_ACCESS_LOCAL_WRITE;
    // SAFETY: a pool outlives its registration, and is reached only through pointers.
    Rc::new(move |pool| unsafe { Region::new(&devices, pool.range(), access, "network buffers") })
}

/// Registers the client's memory for all the channels that have the same rails.
pub struct Rails {
    devices: Vec<Arc<Device>>,
    remote_access: u32,
    pages_on_demand: bool,
    terms: Terms,
}

impl Rails {
    /// A channel has up to `connections`. Pages are pinned unless `may_page` and every adapter can.
    pub fn new(rails: &[Rail], connections: usize, atomics: bool, may_page: bool) -> Self {
        let devices = devices(rails);
        let largest = devices.iter().map(|device| device.limits.max_mr_size as usize).min();
        let terms = Terms {
            adapters: count_devices(&devices),
            locks_memory: true,
            reserve: connections * rails[0].maker.bytes(),
            largest: largest.unwrap_or(usize::MAX),
            needs_local_keys: true,
            // Otherwise a child that was forked meanwhile would lack pages of the client's.
            outside: if verbs::is_fork_safe() { Outside::Kept } else { Outside::Never },
        };
        Self {
            pages_on_demand: may_page && devices.iter().all(|it| it.pages_on_demand(atomics)),
            remote_access: sys::IBV_ACCESS_LOCAL_WRITE | Rail::remote_access(atomics),
            devices,
            terms,
        }
    }
}

impl Domain for Rails {
    fn terms(&self) -> Terms {
        self.terms
    }

    unsafe fn register(&self, range: *mut [u8], access: Access) -> Result<Registered> {
        let access = match access {
            Access::Source => 0,
            Access::Local => sys::IBV_ACCESS_LOCAL_WRITE,
            Access::Remote => self.remote_access,
            Access::OnDemand if self.pages_on_demand => {
                self.remote_access | sys::IBV_ACCESS_ON_DEMAND
            }
            Access::OnDemand => return Err(Error::Local("there is no paging on demand".into())),
        };
        // SAFETY: the caller's promise.
        Ok(unsafe { Region::new(&self.devices, range, access, "memory") }?
            .starting_at(range.addr()))
    }

    fn why_no_devices(&self) -> Option<String> {
        None
    }

    unsafe fn register_device(
        &self,
        range: &DeviceRange<'_>,
    ) -> Result<(Registered, &'static str)> {
        let &DeviceRange { address, len, export, .. } = range;
        // An adapter's atomics do not reach a GPU.
        let access = self.remote_access & !sys::IBV_ACCESS_REMOTE_ATOMIC;
        let each = |register: &dyn Fn(&Arc<Device>) -> std::io::Result<MemoryRegion>| {
            let refused =
                |device: &Device, cause| Error::Local(format!("{}: {cause}", device.name));
            Region::on_each(&self.devices, |it, _| register(it).map_err(|cause| refused(it, cause)))
        };
        let by_dma_buf = export().map_err(Error::Local).and_then(|(buffer, offset)| {
            // SAFETY: the caller's promise. A registration holds the buffer for itself.
            each(&|device| unsafe {
                device.register_dma_buf(buffer.as_fd(), offset, address..address + len, access)
            })
        });
        let first = match by_dma_buf {
            Ok(region) => return Ok((region.starting_at(address), "dma-buf")),
            Err(cause) => cause,
        };
        let bytes = std::ptr::slice_from_raw_parts_mut(address as *mut u8, len);
        // SAFETY: the caller's promise.
        let region = each(&|device| unsafe { device.register(bytes, access) }).map_err(|second| {
            Error::Local(format!(
                "it cannot be registered by dma-buf ({first}), nor as peer memory ({second}); the first \
                 needs Linux 5.12 and NVIDIA's open driver or ROCm 7, and the second the module \
                 nvidia-peermem or AMD's own driver"
            ))
        })?;
        Ok((region.starting_at(address), "peer memory"))
    }
}

impl Region {
    fn starting_at(self, address: usize) -> Registered {
        let keys =
            |rail: usize| u64::from(self.remote[rail + 1]) << 32 | u64::from(self.remote[rail]);
        Registered {
            // The address of its start, then a 32-bit key for each rail.
            remote: RegionKey([address as u64, keys(0), keys(2), 0]),
            local: LocalKey(bytemuck::cast(self.local)),
            object: Box::new(self),
        }
    }
}

/// The keys that [`Rails`] has put in `key`.
#[inline]
pub fn local_keys(key: LocalKey) -> Keys {
    bytemuck::cast(key.0)
}

/// Names registered bytes in a work request.
#[inline]
pub fn part(start: *const u8, len: usize, lkey: u32) -> sys::ibv_sge {
    sys::ibv_sge { addr: start.expose_provenance() as u64, length: len as u32, lkey }
}

/// The address and key by which a rail reaches `place`.
#[inline]
pub fn resolve(place: &Remote, rail: usize) -> (u64, u32) {
    let words = &place.key.0;
    (words[0] + place.offset as u64, (words[1 + rail / 2] >> (rail % 2 * 32)) as u32)
}

/// A pool that belongs to one rail and to no peer, and its registration, which is dropped first.
pub struct RailPool {
    region: Region,
    /// The buffers.
    pub pool: Pool,
}

impl RailPool {
    /// Maps `count` buffers and registers them.
    pub fn new(rail: &Rail, count: u32, size: usize) -> Result<Self> {
        let pool = Pool::new(count, size)?;
        Ok(Self { region: registrar(std::slice::from_ref(rail))(&pool)?, pool })
    }

    /// Names the start of a buffer in a work request.
    #[inline]
    pub fn part(&self, index: u32, len: usize) -> sys::ibv_sge {
        part(self.pool.buffer(index), len, self.region.local[0])
    }

    /// Names a whole buffer.
    #[inline]
    pub fn whole(&self, index: u32) -> sys::ibv_sge {
        self.part(index, self.pool.buffer_size())
    }
}
