//! Segments, the endpoints that they are bound to, and finding an address in one.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock, RwLock};

use bytemuck::{Pod, Zeroable};
use gasline_conduit::RegionKey;
use gasline_pshm::{Mapping, page_size};
use rustc_hash::FxHashMap;

use crate::device::{DeviceMemory, Export};
use crate::net::Target;
use crate::runtime::Runtime;
use crate::sync::{lock, read, write};
use crate::team::Team;
use crate::thread::Thread;
use crate::{Error, Rank, Result};

/// One of a rank's endpoints. Every rank has endpoint 0. They share the rank's handlers.
pub type Endpoint = u16;

/// An endpoint of some rank.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Location {
    /// The rank.
    pub rank: Rank,
    /// Its endpoint.
    pub endpoint: Endpoint,
}

impl From<Rank> for Location {
    #[inline]
    fn from(rank: Rank) -> Self {
        Self { rank, endpoint: 0 }
    }
}

/// A segment as this rank sees it.
#[repr(C)]
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct SegmentView {
    /// Its first address, in its owner's address space.
    pub base: usize,
    /// Its size in bytes.
    pub len: usize,
    /// Its first address in this process, or 0 if it is not mapped here. For this rank's own device
    /// segment it is the device's address.
    pub local: usize,
}

/// Memory of this rank that can be bound to endpoints.
#[derive(Debug)]
pub struct Segment {
    base: usize,
    len: usize,
    key: Option<RegionKey>,
    /// Leaked unless the segment is destroyed, since peers may still write to it.
    mapping: std::mem::ManuallyDrop<Option<Mapping>>,
    device: Option<Arc<DeviceMemory>>,
}

impl Segment {
    pub(crate) fn on_device(view: SegmentView, memory: Arc<DeviceMemory>) -> Self {
        let SegmentView { base, len, .. } = view;
        Self { base, len, key: None, mapping: Default::default(), device: Some(memory) }
    }

    /// Whether it is in device memory, which the host cannot dereference.
    pub fn is_on_device(&self) -> bool {
        self.device.is_some()
    }

    /// Its first byte.
    pub fn base(&self) -> *mut u8 {
        self.base as *mut u8
    }

    /// Its size in bytes.
    pub fn size(&self) -> usize {
        self.len
    }
}

const NO_MEMORY: u8 = 0;
const HOST_MEMORY: u8 = 1;
const DEVICE_MEMORY: u8 = 2;

/// What a rank tells others about a segment.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
struct Notice {
    rank: Rank,
    endpoint: Endpoint,
    /// [`NO_MEMORY`], [`HOST_MEMORY`] or [`DEVICE_MEMORY`].
    memory: u8,
    has_key: u8,
    base: u64,
    len: u64,
    key: [u64; 4],
}

impl Notice {
    fn new(at: Location, base: usize, len: usize, key: Option<RegionKey>) -> Self {
        Self {
            rank: at.rank,
            endpoint: at.endpoint,
            memory: HOST_MEMORY,
            has_key: key.is_some().into(),
            base: base as u64,
            len: len as u64,
            key: key.unwrap_or_default().0,
        }
    }

    fn at(&self) -> Location {
        Location { rank: self.rank, endpoint: self.endpoint }
    }

    fn key(&self) -> Option<RegionKey> {
        (self.has_key != 0).then_some(RegionKey(self.key))
    }

    fn view(&self, local: usize) -> SegmentView {
        SegmentView { base: self.base as usize, len: self.len as usize, local }
    }
}

struct Attached {
    views: Box<[SegmentView]>,
    keys: Box<[Option<RegionKey>]>,
}

#[derive(Default)]
pub(crate) struct Segments {
    attached: OnceLock<Attached>,
    attaching: AtomicBool,
    /// This rank's bound segments, and those that others have published.
    bound: RwLock<FxHashMap<Location, Notice>>,
    last_endpoint: Mutex<Endpoint>,
}

/// Where the bytes of a checked range are.
pub(crate) enum Place {
    Mapped(*mut u8),
    /// At this offset in a segment that only messages or the network can reach.
    Far(Target, usize),
}

impl Runtime {
    /// The largest segment that every rank on this host can attach at once.
    pub fn max_segment_size(&self) -> usize {
        let lockable = self.net.largest_region.unwrap_or(usize::MAX) / page_size();
        self.memory_for_segment().min(lockable.max(1) * page_size())
    }

    fn memory_for_segment(&self) -> usize {
        gasline_boot::max_segment_bytes(&self.settings, self.topology.host_ranks.len())
    }

    /// Collective over the job, once: gives endpoint 0 of each rank a zeroed segment that its
    /// neighbours map. Sizes may differ, and are rounded up to whole pages. If any rank fails, all do.
    pub fn attach(&'static self, len: usize) -> Result<SegmentView> {
        Thread::client("attach")?;
        let _scope = crate::diagnostics::scope(|| tracing::trace_span!("attach", len));
        let own = Location::from(self.rank);
        if self.segment(own).is_some() || self.segments.attaching.swap(true, Relaxed) {
            return Err(Error::Invalid("attach: this rank has a segment already".into()));
        }
        let result = self.attach_all(len);
        self.segments.attaching.store(false, Relaxed);
        result
    }

    fn attach_all(&'static self, len: usize) -> Result<SegmentView> {
        let requests = self.allgather_values(&self.world, &[[len, self.memory_for_segment()]])?;
        if let Some(rank) = requests.iter().position(|[len, limit]| len > limit) {
            let [len, limit] = requests[rank];
            return Err(Error::Resource(format!(
                "attach: rank {rank} asked for a segment of {len} bytes, but the memory of its \
                 host allows {limit} a rank; ask for less, run fewer ranks there, or set \
                 GASLINE_MAX_SEGSIZE"
            )));
        }
        let size_of = |rank: Rank| requests[rank as usize][0].next_multiple_of(page_size());
        let mut offsets = vec![0];
        for neighbour in &self.topology.neighbours {
            offsets.push(offsets[offsets.len() - 1] + size_of(*neighbour));
        }
        let total = offsets[offsets.len() - 1].max(page_size());

        let len = size_of(self.rank);
        let mine = (self.pshm.map_segments(total))
            .map_err(|error| Error::Resource(format!("cannot map {total} bytes: {error}")))
            .and_then(|mapping| {
                let base = mapping.base() as usize + offsets[self.pshm.index()];
                // SAFETY: the mapping is kept for good, or else deregistered below.
                let key = unsafe { self.net.register(base as *mut u8, len) }?;
                self.net.open_region(0, base, len);
                Ok((mapping, Notice::new(self.rank.into(), base, len, key)))
            });
        let notice = mine.as_ref().map_or(Notice::default(), |(_, notice)| *notice);
        let notices = self.allgather_values(&self.world, &[notice])?;
        let (mapping, _) = mine.map_err(|error| Error::Resource(format!("attach: {error}")))?;
        if let Some(rank) = notices.iter().position(|notice| notice.memory == NO_MEMORY) {
            self.net.close_region(0);
            self.net.deregister(notice.key());
            return Err(Error::Resource(format!(
                "attach: rank {rank} could not map or register its segment of {} bytes; ask for \
                 less, or raise its limits on address space and locked memory",
                size_of(rank as Rank)
            )));
        }

        let shared = std::mem::ManuallyDrop::new(mapping).base() as usize;
        let local = |rank| self.topology.neighbour(rank).map_or(0, |place| shared + offsets[place]);
        let attached = self.segments.attached.get_or_init(|| Attached {
            views: notices.iter().map(|notice| notice.view(local(notice.rank))).collect(),
            keys: notices.iter().map(Notice::key).collect(),
        });
        for view in attached.views.iter().filter(|view| view.local != 0) {
            // SAFETY: the mapping is kept for good.
            unsafe { self.devices.host.add(view.local, view.len) };
        }
        // No rank may send a request whose handler needs a table that is not there yet.
        self.barrier_blocking(&self.world)?;
        Ok(attached.views[self.rank as usize])
    }

    /// Each rank's attached segment; empty before [`attach`](Self::attach). It never moves.
    #[inline]
    pub fn attached_segments(&self) -> &[SegmentView] {
        self.segments.attached.get().map_or(&[], |attached| &attached.views)
    }

    /// The segment of an endpoint, if it is attached, published, or bound on this rank.
    #[inline]
    pub fn segment(&self, at: Location) -> Option<SegmentView> {
        self.find_segment(at).map(|(view, _)| view)
    }

    #[inline]
    fn find_segment(&self, at: Location) -> Option<(SegmentView, Option<RegionKey>)> {
        if let (0, Some(attached)) = (at.endpoint, self.segments.attached.get()) {
            let rank = at.rank as usize;
            return Some((*attached.views.get(rank)?, attached.keys[rank]));
        }
        let notice = self.bound_segment(at)?;
        let local = if at.rank == self.rank { notice.base as usize } else { 0 };
        Some((notice.view(local), notice.key()))
    }

    fn bound_segment(&self, at: Location) -> Option<Notice> {
        read(&self.segments.bound).get(&at).copied()
    }

    /// An endpoint of `rank` whose segment has `address`; failing that, endpoint 0.
    pub(crate) fn endpoint_holding(&self, rank: Rank, address: usize) -> Location {
        let holds = |view: SegmentView| view.offset_of(address, 1).is_some();
        if self.segment(rank.into()).is_some_and(holds) {
            return rank.into();
        }
        let bound = read(&self.segments.bound);
        let found = bound.iter().find(|(at, notice)| at.rank == rank && holds(notice.view(0)));
        found.map_or(rank.into(), |(at, _)| *at)
    }

    fn change_bound<T>(&self, change: impl FnOnce(&mut FxHashMap<Location, Notice>) -> T) -> T {
        change(&mut write(&self.segments.bound))
    }

    /// This process's address for a range of an attached segment, if it is mapped and in bounds.
    #[inline(always)]
    pub fn mapped(&self, at: Location, address: usize, len: usize) -> Option<*mut u8> {
        let view = self.attached_segments().get(at.rank as usize).filter(|_| at.endpoint == 0)?;
        let offset = view.offset_of(address, len).filter(|_| view.local != 0)?;
        Some((view.local + offset) as *mut u8)
    }

    /// Checks a range of any kind of memory, and gives its segment.
    pub(crate) fn check_range(
        &self,
        call: &'static str,
        at: Location,
        address: usize,
        len: usize,
    ) -> Result<SegmentView> {
        self.find_range(call, at, address, len).map(|(view, ..)| view)
    }

    #[inline]
    fn find_range(
        &self,
        call: &'static str,
        at: Location,
        address: usize,
        len: usize,
    ) -> Result<(SegmentView, usize, Option<RegionKey>)> {
        let Location { rank, endpoint } = at;
        self.topology.route(call, rank)?;
        let (view, key) = self.find_segment(at).ok_or(Error::NoSegment { call, rank, endpoint })?;
        let Some(offset) = view.offset_of(address, len) else {
            let (base, size) = (view.base, view.len);
            return Err(Error::OutsideSegment { call, rank, address, len, base, size });
        };
        Ok((view, offset, key))
    }

    /// Checks a range of host memory, and says how messages or the network reach it and where it is mapped.
    pub(crate) fn locate(
        &self,
        call: &'static str,
        at: Location,
        address: usize,
        len: usize,
    ) -> Result<(Target, usize, Option<*mut u8>)> {
        let Location { rank, endpoint } = at;
        let (view, offset, key) = self.find_range(call, at, address, len)?;
        if endpoint != 0 && self.devices.bound(at).is_some() {
            return Err(Error::Invalid(format!(
                "{call}: endpoint {endpoint} of rank {rank} is in device memory, which takes only \
                 puts and gets; use a host segment"
            )));
        }
        let mapped = (view.local != 0).then(|| (view.local + offset) as *mut u8);
        Ok((Target { rank, region: endpoint.into(), key, packed: false }, offset, mapped))
    }

    /// Checks a range, and gives the best way to it.
    pub(crate) fn place(
        &self,
        call: &'static str,
        at: Location,
        address: usize,
        len: usize,
    ) -> Result<Place> {
        let (target, offset, mapped) = self.locate(call, at, address, len)?;
        Ok(match mapped {
            Some(pointer) => Place::Mapped(pointer),
            // Shared-memory messages beat a loop through the adapter.
            None if self.topology.neighbour(at.rank).is_some() => {
                Place::Far(Target { key: None, ..target }, offset)
            }
            None => Place::Far(target, offset),
        })
    }

    /// Makes another endpoint on this rank.
    pub fn create_endpoint(&self) -> Result<Endpoint> {
        let mut last = lock(&self.segments.last_endpoint);
        *last = last.checked_add(1).ok_or_else(|| {
            Error::Resource(format!("this rank has all its {} extra endpoints", Endpoint::MAX))
        })?;
        Ok(*last)
    }

    /// Makes a zeroed segment of at least `len` bytes. Neighbours reach it by messages.
    pub fn create_segment(&self, len: usize) -> Result<Segment> {
        let refused = |cause: &dyn std::fmt::Display| {
            Error::Resource(format!("cannot create a segment of {len} bytes: {cause}"))
        };
        let len = len.max(1).checked_next_multiple_of(page_size());
        let len = len.ok_or_else(|| refused(&"it is larger than the address space"))?;
        let mapping = Mapping::private(len).map_err(|error| refused(&error))?;
        // SAFETY: the segment keeps the mapping until it is destroyed.
        let mut segment = unsafe { self.adopt_segment(mapping.base(), len) }?;
        *segment.mapping = Some(mapping);
        Ok(segment)
    }

    /// Makes a segment of the caller's memory.
    ///
    /// # Safety
    /// The range stays writable, and other ranks may change it, until the segment is destroyed.
    pub unsafe fn adopt_segment(&self, base: *mut u8, len: usize) -> Result<Segment> {
        // SAFETY: the caller keeps the range until `destroy_segment` deregisters it.
        let key = unsafe { self.net.register(base, len) }?;
        // SAFETY: likewise.
        unsafe { self.devices.host.add(base as usize, len) };
        Ok(Segment { base: base as usize, len, key, mapping: Default::default(), device: None })
    }

    /// Binds a segment to an endpoint that has none. Peers learn of it by [`publish`](Self::publish).
    pub fn bind_segment(&self, endpoint: Endpoint, segment: &Segment) -> Result<()> {
        let at = Location { rank: self.rank, endpoint };
        let last = lock(&self.segments.last_endpoint);
        if endpoint > *last {
            return Err(Error::Invalid(format!("bind: this rank has no endpoint {endpoint}")));
        }
        if self.segment(at).is_some() {
            return Err(Error::Invalid(format!("bind: endpoint {endpoint} has a segment already")));
        }
        let mut notice = Notice::new(at, segment.base, segment.len, segment.key);
        match &segment.device {
            None => self.net.open_region(endpoint.into(), segment.base, segment.len),
            Some(_) if endpoint == 0 => {
                return Err(Error::Invalid(
                    "bind: endpoint 0 serves teams and collectives, and so takes only host \
                     memory; create another endpoint for the device segment"
                        .into(),
                ));
            }
            Some(memory) => {
                notice.memory = DEVICE_MEMORY;
                self.devices.bind(at, Some(Arc::clone(memory)));
            }
        }
        self.change_bound(|bound| bound.insert(at, notice));
        Ok(())
    }

    /// Collective: tells `team` of the segments bound to these endpoints of this rank.
    pub fn publish(&'static self, team: &Team, endpoints: &[Endpoint]) -> Result<()> {
        let most = self.allgather_values(team, &[endpoints.len()])?.into_iter().max().unwrap_or(0);
        let notice = |endpoint: &Endpoint| {
            self.bound_segment(Location { rank: self.rank, endpoint: *endpoint })
        };
        let mut mine: Vec<Notice> = endpoints.iter().filter_map(notice).collect();
        mine.resize(most, Notice::default());
        let all = self.allgather_values(team, &mine)?;
        let mut exports = Vec::new();
        if all.iter().any(|notice| notice.memory == DEVICE_MEMORY) {
            let export = |notice: &Notice| self.export(notice.at(), team);
            exports = self.allgather_values(team, &Vec::from_iter(mine.iter().map(export)))?;
        }
        for (index, notice) in all.into_iter().enumerate() {
            if notice.memory != NO_MEMORY && notice.rank != self.rank {
                let export: Option<Export> =
                    (notice.memory == DEVICE_MEMORY).then(|| exports[index]);
                self.learn_of_segment(notice.at(), notice.view(0), export);
                self.change_bound(|bound| bound.insert(notice.at(), notice));
            }
        }
        self.barrier_blocking(team)
    }

    /// Forgets the segment of an endpoint.
    pub(crate) fn forget_segment(&self, at: Location) {
        self.change_bound(|bound| bound.remove(&at));
        self.devices.bind(at, None);
    }

    /// Unbinds a segment and frees it if the runtime made it. For a device segment, it first waits
    /// until the neighbours that were told of it have unmapped it, which any poll of theirs does.
    ///
    /// # Safety
    /// No operation of any rank is using it, and none will.
    pub unsafe fn destroy_segment(&self, segment: Segment) {
        let mut endpoints = Vec::new();
        self.change_bound(|bound| {
            bound.retain(|at, notice| {
                let same = (notice.base as usize, notice.len as usize, notice.key())
                    == (segment.base, segment.len, segment.key);
                let unbind = at.rank == self.rank && same;
                endpoints.extend(unbind.then_some(at.endpoint));
                !unbind
            });
        });
        for endpoint in endpoints {
            self.net.close_region(endpoint.into());
            self.devices.bind(Location { rank: self.rank, endpoint }, None);
        }
        match segment.device {
            Some(memory) => self.release_device_memory(memory),
            None => self.devices.host.remove(segment.base, segment.len),
        }
        self.net.deregister(segment.key);
        drop(std::mem::ManuallyDrop::into_inner(segment.mapping));
    }
}

impl SegmentView {
    /// The offset of a range that lies inside.
    #[inline(always)]
    pub(crate) fn offset_of(&self, address: usize, len: usize) -> Option<usize> {
        let offset = address.wrapping_sub(self.base);
        (len <= self.len.checked_sub(offset)?).then_some(offset)
    }
}
