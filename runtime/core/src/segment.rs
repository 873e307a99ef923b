//! Making segments, binding them to endpoints, and telling other ranks of them.

mod pages;

use std::mem::ManuallyDrop;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, OnceLock};

use bytemuck::{Pod, Zeroable};
use gasline_boot::Settings;
use gasline_conduit::RegionKey;
use gasline_pshm::{Handle, Mapping, OwnPages, Process, Shareable, segment_alignment};

use crate::collective::{Collectives, Name, Team};
use crate::device::Devices;
use crate::event::{Event, Waiter};
use crate::layout::Piece;
use crate::memory::{
    Backing, DeviceMemory, Endpoint, Export, Location, Named, Pinnable, Region, RegionId,
    SegmentView, check_mapped, crash,
};
use crate::sync::lock;
use crate::transport::Transport;
use crate::{Error, Rank, Result, diagnostics};

/// Memory of this rank that can be bound to endpoints.
///
/// ```
/// # use gasline_core::raw::*;
/// # let runtime = Runtime::init(&Config::default())?;
/// let segment = runtime.create_segment(4096)?;
/// let endpoint = runtime.create_endpoint()?;
/// runtime.bind_segment(endpoint, &segment)?;
/// runtime.publish(runtime.world(), &[endpoint])?;
/// let seen = runtime.segment(Location { rank: runtime.rank(), endpoint });
/// assert_eq!(seen.map(|view| view.len), Some(segment.size()));
/// // SAFETY: no rank has started an operation on it.
/// unsafe { runtime.destroy_segment(segment) };
/// # runtime.finish()?;
/// # Ok::<(), gasline_core::Error>(())
/// ```
///
/// # Errors
///
/// Creating one gives [`Resource`](crate::Error::Resource) if the memory cannot be had.
/// Binding gives [`Invalid`](crate::Error::Invalid) if the endpoint has a segment, or is endpoint 0
/// and the memory a device's.
pub struct Segment {
    region: Arc<Region>,
    /// Leaked unless the segment is destroyed, since peers may still write to it.
    mapping: ManuallyDrop<Option<Allocation>>,
}

/// The memory of a segment that the runtime has created.
enum Allocation {
    Shareable(Shareable),
    Private(Mapping),
}

impl std::fmt::Debug for Segment {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_tuple("Segment").field(&self.region.view).finish()
    }
}

impl Segment {
    /// Whether it is in device memory, which the host cannot dereference.
    pub fn is_on_device(&self) -> bool {
        self.region.device().is_some()
    }

    /// Its first byte.
    pub fn base(&self) -> *mut u8 {
        self.region.view.base as *mut u8
    }

    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.region.view.len
    }
}

/// What a rank tells others about a segment. All zero is no segment.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
struct Descriptor {
    rank: Rank,
    endpoint: Endpoint,
    exists: u8,
    is_on_device: u8,
    id: RegionId,
    /// Whether it is registered whole, and so has keys.
    has_keys: u32,
    base: usize,
    len: usize,
    /// All zero if neighbours cannot map it.
    handle: Handle,
}

impl Descriptor {
    fn new(Location { rank, endpoint }: Location, id: RegionId, region: &Region) -> Self {
        let SegmentView { base, len, .. } = region.view;
        let is_on_device = region.device().is_some();
        Self {
            rank,
            endpoint,
            exists: 1,
            is_on_device: is_on_device.into(),
            id,
            has_keys: u32::from(!region.keys.is_empty()),
            base,
            len,
            handle: region.handle.unwrap_or_default(),
        }
    }

    fn view(&self, local: usize) -> SegmentView {
        SegmentView { base: self.base, len: self.len, local }
    }
}

pub(crate) struct Segments {
    pub transport: &'static Transport,
    pub collectives: &'static Collectives,
    pub devices: &'static Devices,
    pub waiter: &'static dyn Waiter,
    pub settings: Settings,
    pub attaching: AtomicBool,
    /// Holds the attached segments of the neighbourhood.
    pub attached: OnceLock<Mapping>,
}

impl Segments {
    pub fn max_size(&self) -> usize {
        let net = &self.transport.net;
        let lockable = if net.pinning.is_in_advance { net.capacity } else { usize::MAX };
        let most = self.memory_for_segment().min(lockable);
        (most / segment_alignment()).max(1) * segment_alignment()
    }

    fn memory_for_segment(&self) -> usize {
        let ranks = self.transport.topology.host_ranks.len();
        gasline_boot::max_segment_bytes(&self.settings, ranks).max(segment_alignment())
    }

    fn allgather<T: Pod>(&self, team: &Team, mine: &[T]) -> Result<Vec<T>> {
        self.collectives.allgather_values(Name::Allgather, team, mine, self.waiter)
    }

    /// Collective: every member's keys for `count` regions, one for each channel; or none.
    fn allgather_keys(
        &self,
        team: &Team,
        mine: &[&[RegionKey]],
        count: usize,
    ) -> Result<Vec<RegionKey>> {
        if !self.transport.net.has_rdma {
            return Ok(Vec::new());
        }
        let channels = self.transport.net.all().count();
        let mut keys = vec![[0; 4]; count * channels];
        for (slots, own) in keys.chunks_mut(channels).zip(mine) {
            slots.iter_mut().zip(*own).for_each(|(slot, key)| *slot = key.0);
        }
        Ok(self.allgather(team, &keys)?.into_iter().map(RegionKey).collect())
    }

    /// Collective over `world`. `prepare` is given the segment before any of its pages is placed.
    pub fn attach(
        &self,
        world: &Team,
        len: usize,
        prepare: impl FnOnce(SegmentView),
    ) -> Result<SegmentView> {
        let _scope = diagnostics::scope(|| tracing::trace_span!("attach", len));
        let own = self.once(|| self.attach_all(world, &self.agree_on_sizes(world, len)?))?;
        prepare(own);
        self.register_attached(world, own)?;
        Ok(own)
    }

    /// Collective over `world`. No rank leaves before all have come.
    fn register_attached(&self, world: &Team, own: SegmentView) -> Result<()> {
        const WHOLE: u8 = 1;
        const TOO_LARGE: u8 = 2;
        let net = &self.transport.net;
        let keys = net.register_segment(own.range());
        let mine = match keys.is_empty() {
            false => WHOLE,
            true if own.len > net.capacity => TOO_LARGE,
            true => 0,
        };
        let all = self.allgather(world, &[mine])?;
        net.is_short_of_memory.store(all.contains(&TOO_LARGE), Relaxed);
        if all.contains(&WHOLE) {
            let keys = self.allgather_keys(world, &[&keys], 1)?;
            let channels = net.all().count();
            net.learn_attached_keys(|rank, channel| {
                (all[rank as usize] == WHOLE).then(|| keys[rank as usize * channels + channel])
            });
        }
        Ok(())
    }

    /// Collective over `world`.
    pub fn attach_everything(&self, world: &Team) -> Result<()> {
        self.once(|| {
            let Transport { topology, regions, .. } = *self.transport;
            let all = (0..).zip(self.allgather(world, &[Process::introduce()])?);
            let reach = |(rank, it)| topology.neighbour(rank).and_then(|_| Process::reach(it));
            regions.attach_everything(all.map(reach).collect());
            self.collectives.barrier_blocking(world, self.waiter)
        })
    }

    fn once<T>(&self, attach: impl FnOnce() -> Result<T>) -> Result<T> {
        let has_one = self.transport.regions.segment(self.transport.rank.into()).is_some();
        if has_one || self.attaching.swap(true, Relaxed) {
            return Err(Error::invalid("attach: this rank has a segment already"));
        }
        let result = attach();
        self.attaching.store(false, Relaxed);
        result
    }

    fn agree_on_sizes(&self, world: &Team, len: usize) -> Result<Vec<usize>> {
        let requests = self.allgather(world, &[[len, self.memory_for_segment()]])?;
        if let Some(rank) = requests.iter().position(|[len, limit]| len > limit) {
            let [len, limit] = requests[rank];
            return Err(Error::resource(format!(
                "attach: rank {rank} asked for a segment of {len} bytes, but the memory of its \
                 host allows {limit} a rank; ask for less, run fewer ranks there, or set \
                 GASLINE_MAX_SEGSIZE; `ulimit -f` and `ulimit -v` limit it too"
            )));
        }
        Ok(requests.iter().map(|[len, _]| len.next_multiple_of(segment_alignment())).collect())
    }

    fn attach_all(&self, world: &Team, sizes: &[usize]) -> Result<SegmentView> {
        let Transport { rank, topology, regions, ref net, ref shm, .. } = *self.transport;
        let (offsets, total) =
            pages::lay_out(topology.neighbours.iter().map(|it| sizes[*it as usize]));
        let len = sizes[rank as usize];
        let mine = self.map_attached(world, total)?.and_then(|mapping| {
            self.use_huge_pages(&mapping, offsets[shm.pshm.index()], len)?;
            let address = mapping.base() as usize + offsets[shm.pshm.index()];
            Ok((mapping, Region::local(address, len, [].into(), Backing::Host)))
        });
        let descriptor = mine.as_ref().map(|(_, region)| Descriptor::new(rank.into(), 0, region));
        let all = self.allgather(world, &[descriptor.unwrap_or_default()])?;
        let (mapping, own) = mine.map_err(|error| Error::resource(format!("attach: {error}")))?;
        if let Some(rank) = all.iter().position(|descriptor| descriptor.exists == 0) {
            return Err(Error::resource(format!(
                "attach: rank {rank} could not map its segment of {} bytes; ask for \
                 less, or raise its limit on address space",
                sizes[rank]
            )));
        }

        let shared = self.attached.get_or_init(|| mapping).base() as usize;
        std::mem::forget(OwnPages::new(own.view.base, len));
        crash::dump_used_pages();
        let local = |rank| topology.neighbour(rank).map_or(0, |place| shared + offsets[place]);
        let views = all.iter().map(|descriptor| descriptor.view(local(descriptor.rank))).collect();
        // SAFETY: the mapping is kept for good.
        unsafe { net.add_segment(own.view.range()) };
        regions.attach(views);
        for &SegmentView { local, len, .. } in regions.attached().iter().filter(|it| it.local != 0)
        {
            // SAFETY: the mapping is kept for good.
            let backing = Backing::Mapped(unsafe { Pinnable::new(local, len) });
            regions.add_local(Region::local(local, len, [].into(), backing));
        }
        // No rank may send a request whose handler needs a table that is not there yet.
        self.collectives.barrier_blocking(world, self.waiter)?;
        Ok(own.view)
    }

    pub fn create_endpoint(&self) -> Result<Endpoint> {
        self.transport.regions.add_endpoint().ok_or_else(|| {
            Error::resource(format!("this rank has all its {} extra endpoints", Endpoint::MAX))
        })
    }

    pub fn create(&self, len: usize) -> Result<Segment> {
        let refused = |cause: &dyn std::fmt::Display| {
            Error::resource(format!("cannot create a segment of {len} bytes: {cause}"))
        };
        // Pages are allocated as they are touched, so the kernel itself would agree to almost any size.
        static MEMORY: LazyLock<u64> = LazyLock::new(gasline_boot::memory_bytes);
        if len as u64 > *MEMORY {
            let cause =
                format!("this job has only {} bytes of memory on its host; ask for less", *MEMORY);
            return Err(refused(&cause));
        }
        let len = len.max(1).next_multiple_of(segment_alignment());
        // Where descriptors or the file size limit run out, neighbours reach it by messages.
        let shareable = (self.transport.shm.pshm.size() > 1).then(|| Shareable::new(len).ok());
        let allocation = match shareable.flatten() {
            Some(shareable) => Allocation::Shareable(shareable),
            None => Allocation::Private(Mapping::private(len).map_err(|error| refused(&error))?),
        };
        let (mapping, handle) = match &allocation {
            Allocation::Shareable(it) => (&it.mapping, it.handle().ok()),
            Allocation::Private(mapping) => (mapping, None),
        };
        self.use_huge_pages(mapping, 0, len)?;
        crash::dump_used_pages();
        // SAFETY: the segment keeps the mapping until it is destroyed.
        let mut segment = unsafe { self.adopt(mapping.base() as usize, len, handle) }?;
        *segment.mapping = Some(allocation);
        Ok(segment)
    }

    /// # Safety
    /// The range stays writable, and other ranks may change it, until the segment is destroyed.
    pub unsafe fn adopt(
        &self,
        address: usize,
        len: usize,
        handle: Option<Handle>,
    ) -> Result<Segment> {
        if handle.is_none() {
            check_mapped("create segment", Piece { address, len })?;
        }
        // SAFETY: the caller keeps the range until `destroy` releases it.
        let pinnable = unsafe {
            self.transport.net.add_segment(Piece { address, len });
            Pinnable::new(address, len)
        };
        let keys = self.transport.net.register_segment(Piece { address, len });
        let view = SegmentView { base: address, len, local: address };
        Ok(self.add(Arc::new(Region { view, keys, backing: Backing::Mapped(pinnable), handle })))
    }

    pub fn add_on_device(&self, memory: DeviceMemory, base: usize, len: usize) -> Segment {
        let keys = self.devices.register(&memory, Piece { address: base, len });
        self.add(Region::local(base, len, keys, Backing::Device(memory)))
    }

    fn add(&self, region: Arc<Region>) -> Segment {
        self.transport.regions.add_local(Arc::clone(&region));
        Segment { region, mapping: ManuallyDrop::default() }
    }

    pub fn bind(&self, endpoint: Endpoint, segment: &Segment) -> Result<()> {
        let regions = self.transport.regions;
        regions.check_endpoint("bind", endpoint)?;
        if endpoint == 0 && segment.is_on_device() {
            return Err(Error::invalid(
                "bind: endpoint 0 serves teams and collectives, and so takes only host memory; \
                 create another endpoint for the device segment",
            ));
        }
        let is_attached = endpoint == 0 && !regions.attached().is_empty();
        if is_attached || !regions.bind_own(endpoint, Arc::clone(&segment.region)) {
            return Err(Error::invalid(format!("bind: endpoint {endpoint} has a segment already")));
        }
        Ok(())
    }

    /// Collective over `team`.
    pub fn publish(&self, team: &Team, endpoints: &[Endpoint]) -> Result<()> {
        let Transport { rank, regions, .. } = *self.transport;
        endpoints.iter().try_for_each(|endpoint| regions.check_endpoint("publish", *endpoint))?;
        let most = self.allgather(team, &[endpoints.len()])?.into_iter().max().unwrap_or(0);
        let places = endpoints.iter().map(|&endpoint| Location { rank, endpoint });
        let bound: Vec<_> = places.filter_map(|at| Some((at, regions.bound(at)?))).collect();
        let mut mine: Vec<_> =
            bound.iter().map(|(at, it)| Descriptor::new(*at, it.id, &it.region)).collect();
        mine.resize(most, Descriptor::default());
        let all = self.allgather(team, &mine)?;
        let keys = self.allgather_keys(
            team,
            &Vec::from_iter(bound.iter().map(|(_, it)| &*it.region.keys)),
            most,
        )?;
        let mut exports = Vec::new();
        if all.iter().any(|descriptor| descriptor.is_on_device != 0) {
            exports.extend(bound.iter().map(|(at, it)| self.export(team, at.endpoint, &it.region)));
            exports.resize(most, Export::zeroed());
            exports = self.allgather(team, &exports)?;
        }
        let channels = keys.len() / all.len().max(1);
        for (index, descriptor) in all.iter().enumerate() {
            if descriptor.exists != 0 && descriptor.rank != rank {
                let export = (descriptor.is_on_device != 0).then(|| exports[index]);
                let count = if descriptor.has_keys != 0 { channels } else { 0 };
                self.learn(descriptor, &keys[index * channels..][..count], export);
            }
        }
        self.collectives.barrier_blocking(team, self.waiter)
    }

    /// What to tell `team` of a segment, in case it is in device memory.
    fn export(&self, team: &Team, endpoint: Endpoint, region: &Region) -> Export {
        let Some(memory) = region.device() else { return Export::zeroed() };
        let is_told =
            |rank: &&Rank| **rank != self.transport.rank && team.rank_of(**rank).is_some();
        let told = self.transport.topology.neighbours.iter().filter(is_told);
        lock(&memory.importers).extend(told.map(|rank| (*rank, endpoint)));
        memory.export
    }

    fn learn(&self, descriptor: &Descriptor, keys: &[RegionKey], export: Option<Export>) {
        let at = Location { rank: descriptor.rank, endpoint: descriptor.endpoint };
        let Transport { topology, regions, .. } = *self.transport;
        let mut view = descriptor.view(0);
        let is_near = topology.neighbour(at.rank).is_some();
        let handle = Some(descriptor.handle).filter(|handle| is_near && *handle != [0; _]);
        // Memory that is published again may be mapped here, and in use.
        let id = descriptor.id;
        let is_same = |Named { id: known_id, region: known }| {
            let names = (known.handle, known.device().map(|it| it.export));
            SegmentView { local: 0, ..known.view } == view
                && names == (handle, export)
                && known_id == id
        };
        if (handle.is_some() || export.is_some()) && regions.bound(at).is_some_and(is_same) {
            return;
        }
        regions.bound(at).inspect(|old| self.transport.net.forget_keys(at.rank, old.id));
        let backing = match (export, handle.map(|handle| Shareable::open(handle, view.len))) {
            (Some(export), _) => Backing::Device(DeviceMemory::remote(export, is_near)),
            (None, Some(Ok(shared))) => {
                view.local = shared.base() as usize;
                Backing::Neighbour(shared)
            }
            (None, _) => Backing::Host,
        };
        let region = Arc::new(Region { view, keys: keys.into(), backing, handle });
        regions.bind(at, Some(Named { id, region }));
    }

    /// `is_in_job` is false once this rank has finished, and can ask nothing of its neighbours.
    ///
    /// # Safety
    /// No operation of any rank is using it, and none will.
    pub unsafe fn destroy(&self, Segment { region, mapping }: Segment, is_in_job: bool) {
        self.transport.regions.remove_local(&region);
        let range = region.view.range();
        match region.device() {
            Some(memory) => self.transport.net.release_device(range, &lock(&memory.registrations)),
            None => self.transport.net.release(range),
        }
        // The driver forbids freeing memory that a neighbour has mapped.
        if let Some(memory) = region.device().filter(|_| is_in_job) {
            let importers = std::mem::take(&mut *lock(&memory.importers));
            let mut forgotten = Event::new();
            for (rank, endpoint) in importers {
                self.devices.ask_to_forget(rank, endpoint, &mut forgotten);
            }
            self.waiter.wait_for(&mut || forgotten.is_done());
        }
        // The pages are unlocked before they are unmapped.
        drop(region);
        drop(ManuallyDrop::into_inner(mapping));
    }
}
