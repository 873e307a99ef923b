//! The one table of memory regions.
//!
//! A region is a range of host or device memory of some rank. Peers name it by its owner and a
//! [`RegionId`]. The attached segments never change once they are there, and are read with no lock.
//! Everything else is behind a sharded lock, so that readers on different threads write no common
//! cache line. Nothing else is locked while that is held, and regions are dropped after it.

mod atomic;
pub(crate) mod crash;
mod device;
mod heap;
mod pinned;
pub(crate) mod registry;
mod unmaps;

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU16};
use std::sync::{Arc, OnceLock, PoisonError};

use crossbeam_utils::sync::ShardedLock;
use gasline_conduit::RegionKey;
use gasline_pshm::{Handle, Process, Shared};

pub use self::atomic::apply_atomic;
pub(crate) use self::device::{Access, DeviceMemory, Export};
pub use self::heap::Heap;
pub(crate) use self::pinned::Pinnable;
pub use self::unmaps::why_unmaps_are_unseen;
pub(crate) use self::unmaps::{Unmaps, pages_of};
use crate::gpu::{Device, Gpu};
use crate::layout::{Piece, Span};
use crate::{Error, Rank, Result};

/// One of a rank's endpoints. Every rank has endpoint 0. They share the rank's handlers.
///
/// ```
/// # use gasline_core::raw::*;
/// # let runtime = Runtime::init(&Config::default())?;
/// let endpoint: Endpoint = runtime.create_endpoint()?;
/// assert_ne!(endpoint, 0);
/// # runtime.finish()?;
/// # Ok::<(), gasline_core::Error>(())
/// ```
///
/// # Errors
///
/// Creating one gives [`Resource`](crate::Error::Resource) when the rank has them all.
pub type Endpoint = u16;

/// 0 for an attached segment. A bound one has its endpoint's number in the low half, and above that
/// a count of its owner's bindings, so that a peer which missed a change of segment finds nothing.
/// The ids from [`FIRST_WINDOW`] are windows, each of which lets peers read a buffer for the length of
/// one rendezvous.
pub(crate) type RegionId = u32;

pub(crate) const FIRST_WINDOW: RegionId = 1 << 31;

/// The bits of a bound segment's id that are its endpoint.
const ENDPOINT: RegionId = Endpoint::MAX as RegionId;

/// Every address that a process can have, less the first page, so that a null pointer is refused.
pub(crate) const ALL_MEMORY: Piece = Piece { address: 4096, len: isize::MAX as usize - 4095 };

/// An endpoint of some rank.
///
/// ```
/// # use gasline_core::raw::*;
/// # let runtime = Runtime::init(&Config::default())?;
/// let segment = runtime.attach(4096)?;
/// let here = Location { rank: runtime.rank(), endpoint: 0 };
/// assert_eq!(here, runtime.rank().into());
/// assert_eq!(runtime.segment(here), Some(segment));
/// # runtime.finish()?;
/// # Ok::<(), gasline_core::Error>(())
/// ```
///
/// # Errors
///
/// A transfer gives [`RankOutOfRange`](crate::Error::RankOutOfRange) if there is no such rank, and
/// [`NoSegment`](crate::Error::NoSegment) if this rank knows of no segment there.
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

/// The two ends of a request. A Long's payload goes to the segment of the `remote` endpoint, and that
/// of its Long reply to the segment of the `local` one. A rank stands for endpoint 0 at both ends.
///
/// ```
/// # use gasline_core::raw::*;
/// let check: HandlerFn = |_, token, _, _, _| assert_eq!(token.endpoint(), 1);
/// # let runtime = Runtime::init(&Config::default())?;
/// # unsafe { runtime.register(128, Handler { run: check, context: std::ptr::null() }) }?;
/// let remote = Location { rank: runtime.rank(), endpoint: runtime.create_endpoint()? };
/// let message = Message { handler: 128, args: &[], payload: None };
/// runtime.request(EndpointPair { local: 0, remote }, message, Mode::Wait)?;
/// # runtime.finish()?;
/// # Ok::<(), gasline_core::Error>(())
/// ```
///
/// # Errors
///
/// A request gives [`RankOutOfRange`](crate::Error::RankOutOfRange) if there is no such rank, and a
/// Long gives [`NoSegment`](crate::Error::NoSegment) if its endpoint has none.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct EndpointPair {
    /// An endpoint of this rank.
    pub local: Endpoint,
    /// The target.
    pub remote: Location,
}

impl From<Location> for EndpointPair {
    #[inline]
    fn from(remote: Location) -> Self {
        Self { local: 0, remote }
    }
}

impl From<Rank> for EndpointPair {
    #[inline]
    fn from(rank: Rank) -> Self {
        Location::from(rank).into()
    }
}

/// A segment as this rank sees it.
///
/// ```
/// # use gasline_core::raw::*;
/// # let runtime = Runtime::init(&Config::default())?;
/// let own = runtime.attach(100)?;
/// assert!(own.len >= 100);
/// assert_eq!(runtime.attached_segments()[runtime.rank() as usize], own);
/// # runtime.finish()?;
/// # Ok::<(), gasline_core::Error>(())
/// ```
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

impl SegmentView {
    /// Its range in its owner's address space.
    #[inline]
    pub(crate) fn range(&self) -> Piece {
        Piece { address: self.base, len: self.len }
    }

    #[inline]
    pub(crate) fn offset_of(&self, address: usize, len: usize) -> Option<usize> {
        self.range().offset_of(address, len)
    }
}

pub(crate) struct Region {
    pub view: SegmentView,
    /// One for each channel if it is registered whole, and otherwise none.
    pub keys: Box<[RegionKey]>,
    pub backing: Backing,
    /// For a segment that was created to be mapped by neighbours.
    pub handle: Option<Handle>,
}

pub(crate) enum Backing {
    /// Host memory that is not mapped here, or not for long.
    Host,
    Mapped(Pinnable),
    /// A segment that a neighbour has created, and that is mapped here for as long as this lasts.
    Neighbour(Shared),
    Device(DeviceMemory),
}

impl Region {
    /// Memory of this process.
    pub fn local(base: usize, len: usize, keys: Box<[RegionKey]>, backing: Backing) -> Arc<Self> {
        Arc::new(Self { view: SegmentView { base, len, local: base }, keys, backing, handle: None })
    }

    pub fn device(&self) -> Option<&DeviceMemory> {
        if let Backing::Device(memory) = &self.backing { Some(memory) } else { None }
    }

    /// The context through which this process reaches it, if it is device memory.
    pub fn gpu(&self) -> Option<&Arc<Gpu>> {
        Some(&self.device()?.access()?.gpu)
    }
}

/// Where a checked range is.
pub(crate) struct Found {
    pub region: RegionId,
    pub view: SegmentView,
    pub offset: usize,
    pub is_on_device: bool,
}

/// A region, and the id by which peers name it.
#[derive(Clone)]
pub(crate) struct Named {
    pub id: RegionId,
    pub region: Arc<Region>,
}

#[derive(Default)]
struct Entries {
    /// This rank's bound segments and windows, and the segments that others have published. A segment
    /// is under its endpoint's number alone.
    named: BTreeMap<(Rank, RegionId), Named>,
    /// The segments that this process can address, bound or not, oldest first.
    local: Vec<Arc<Region>>,
    last_window: RegionId,
    bindings: u32,
}

#[derive(Default)]
pub(crate) struct Regions {
    pub rank: Rank,
    attached: OnceLock<Box<[SegmentView]>>,
    /// Set if the attached segments are [`ALL_MEMORY`]. It has, by rank, the neighbours whose memory
    /// the kernel copies.
    processes: OnceLock<Box<[Option<Process>]>>,
    /// Whether this rank's own transfers may name any of its memory.
    pub is_open_to_itself: AtomicBool,
    has_devices: AtomicBool,
    last_endpoint: AtomicU16,
    entries: ShardedLock<Entries>,
}

impl Regions {
    pub fn new(rank: Rank) -> Self {
        Self { rank, ..Self::default() }
    }

    /// Makes another endpoint of this rank, if any numbers are left.
    pub fn add_endpoint(&self) -> Option<Endpoint> {
        let next = |last: Endpoint| last.checked_add(1);
        self.last_endpoint.fetch_update(Relaxed, Relaxed, next).ok().and_then(next)
    }

    /// Refuses an endpoint that this rank has not made.
    pub fn check_endpoint(&self, call: &str, endpoint: Endpoint) -> Result<()> {
        let last = self.last_endpoint.load(Relaxed);
        if endpoint > last {
            return Err(Error::invalid(format!(
                "{call}: rank {} has no endpoint {endpoint}, since its last is {last}; create it first",
                self.rank
            )));
        }
        Ok(())
    }

    fn read<T>(&self, look: impl FnOnce(&Entries) -> T) -> T {
        look(&self.entries.read().unwrap_or_else(PoisonError::into_inner))
    }

    fn write<T>(&self, change: impl FnOnce(&mut Entries) -> T) -> T {
        change(&mut self.entries.write().unwrap_or_else(PoisonError::into_inner))
    }

    /// Whether this rank has had a device segment, or heard of one.
    #[inline]
    pub fn has_devices(&self) -> bool {
        self.has_devices.load(Relaxed)
    }

    /// Enters every rank's attached segment, once.
    pub fn attach(&self, views: Box<[SegmentView]>) {
        self.attached.get_or_init(|| views);
    }

    /// Makes [`ALL_MEMORY`] every rank's attached segment.
    pub fn attach_everything(&self, processes: Box<[Option<Process>]>) {
        let Piece { address: base, len } = ALL_MEMORY;
        let view =
            |rank| SegmentView { base, len, local: if rank == self.rank { base } else { 0 } };
        let ranks = self.processes.get_or_init(|| processes).len() as Rank;
        self.attach((0..ranks).map(view).collect());
    }

    /// Whether peers may name any address, so that only a fault shows a bad one.
    #[inline]
    pub fn has_everything(&self) -> bool {
        self.processes.get().is_some()
    }

    #[inline]
    pub fn process(&self, rank: Rank) -> Option<Process> {
        *self.processes.get()?.get(rank as usize)?
    }

    /// The start of a range of this rank's own, if it may be named though no segment holds it.
    #[inline]
    pub fn own_memory(&self, at: Location, Piece { address, len }: Piece) -> Option<*mut u8> {
        let is_own = at == self.rank.into() && self.is_open_to_itself.load(Relaxed);
        ALL_MEMORY.offset_of(address, len).filter(|_| is_own).map(|_| address as *mut u8)
    }

    /// Empty before [`attach`](Self::attach).
    #[inline]
    pub fn attached(&self) -> &[SegmentView] {
        self.attached.get().map_or(&[], |views| views)
    }

    /// This process's address for a range of an attached segment, if it is mapped and in bounds.
    #[inline]
    pub fn mapped(&self, at: Location, address: usize, len: usize) -> Option<*mut u8> {
        let view = self.attached().get(at.rank as usize).filter(|_| at.endpoint == 0)?;
        let offset = view.offset_of(address, len).filter(|_| view.local != 0)?;
        Some((view.local + offset) as *mut u8)
    }

    /// Enters a segment that this process can address.
    pub fn add_local(&self, region: Arc<Region>) {
        self.has_devices.fetch_or(region.device().is_some(), Relaxed);
        self.write(|entries| entries.local.push(region));
    }

    /// The newest such segment that holds the range.
    pub fn local_holding(&self, address: usize, len: usize) -> Option<Arc<Region>> {
        let holds = |region: &&Arc<Region>| region.view.offset_of(address, len).is_some();
        self.read(|entries| entries.local.iter().rfind(holds).cloned())
    }

    /// Page-locks a `host` span if it is in a segment. `take` gets it and its `other` side, in
    /// pieces that the driver will copy.
    pub fn pin(&self, host: Span, other: Span, device: Device, mut take: impl FnMut(Span, Span)) {
        match self.to_pin(host.address).as_ref().map(|region| &region.backing) {
            Some(Backing::Mapped(pinnable)) => pinnable.cut(host, other, device, &mut take),
            _ => take(host, other),
        }
    }

    /// Page-locks host memory if it is in a segment. Returns whether a device can then reach it all.
    pub fn pin_all(&self, Piece { address, len }: Piece, device: Device) -> bool {
        self.to_pin(address).is_some_and(|region| {
            matches!(&region.backing, Backing::Mapped(it) if it.pin_all(address, len, device))
        })
    }

    /// The oldest, so that memory which is in two segments is always locked through the same one.
    fn to_pin(&self, address: usize) -> Option<Arc<Region>> {
        let holds = |region: &&Arc<Region>| region.view.offset_of(address, 1).is_some();
        self.read(|entries| entries.local.iter().find(holds).cloned())
    }

    /// An endpoint of `rank` whose segment holds `range`. In one process, host and device addresses
    /// never clash.
    pub fn endpoint_holding(&self, rank: Rank, Piece { address, len }: Piece) -> Option<Location> {
        let holds = |view: &SegmentView| view.offset_of(address, len).is_some();
        let bound = self.read(|entries| {
            let mut segments = entries.named.range((rank, 0)..(rank, FIRST_WINDOW));
            segments.find(|(_, it)| holds(&it.region.view)).map(|((_, id), _)| *id as Endpoint)
        });
        let is_attached = self.attached().get(rank as usize).is_some_and(holds);
        // The attached segment may be all of memory.
        let is_on_device =
            |endpoint: &_| self.bound_on_device(Location { rank, endpoint: *endpoint }).is_some();
        let endpoint = bound.filter(is_on_device).or(is_attached.then_some(0)).or(bound)?;
        Some(Location { rank, endpoint })
    }

    /// Takes a segment of this rank out of the table, and off its endpoints.
    pub fn remove_local(&self, region: &Arc<Region>) {
        self.write(|entries| {
            entries.local.retain(|other| !Arc::ptr_eq(other, region));
            let own = (self.rank, 0)..(self.rank, FIRST_WINDOW);
            entries
                .named
                .extract_if(own, |_, other| Arc::ptr_eq(&other.region, region))
                .for_each(drop);
        });
    }

    /// Binds a segment to an endpoint of this rank. Returns false if that has one already.
    pub fn bind_own(&self, endpoint: Endpoint, region: Arc<Region>) -> bool {
        self.write(|Entries { named, bindings, .. }| {
            let Entry::Vacant(entry) = named.entry((self.rank, endpoint.into())) else {
                return false;
            };
            *bindings = *bindings % (FIRST_WINDOW / (ENDPOINT + 1) - 1) + 1;
            entry.insert(Named {
                id: *bindings << Endpoint::BITS | RegionId::from(endpoint),
                region,
            });
            true
        })
    }

    /// Sets or clears what is known of the segment of another rank's endpoint.
    pub fn bind(&self, at: Location, segment: Option<Named>) {
        self.has_devices.fetch_or(segment.iter().any(|it| it.region.device().is_some()), Relaxed);
        let name = (at.rank, at.endpoint.into());
        drop(self.write(|entries| match segment {
            Some(segment) => entries.named.insert(name, segment),
            None => entries.named.remove(&name),
        }));
    }

    /// The segment of an endpoint, unless it is an attached one.
    pub fn bound(&self, at: Location) -> Option<Named> {
        self.read(|entries| entries.named.get(&(at.rank, at.endpoint.into())).cloned())
    }

    /// The segment of an endpoint, if it is in device memory.
    pub fn bound_on_device(&self, at: Location) -> Option<Arc<Region>> {
        let Named { region, .. } = (at.endpoint != 0).then(|| self.bound(at))??;
        region.device().is_some().then_some(region)
    }

    /// The segments that neighbours have created, and that are mapped here.
    pub fn mapped_from_neighbours(&self) -> Vec<Arc<Region>> {
        let is_mapped = |region: &Arc<Region>| matches!(region.backing, Backing::Neighbour(_));
        self.read(|it| {
            it.named.values().map(|it| Arc::clone(&it.region)).filter(is_mapped).collect()
        })
    }

    /// A window's number is not used again for a long time, so a stale one finds nothing.
    pub fn open_window(&self, region: Arc<Region>) -> RegionId {
        self.write(|Entries { named, last_window, .. }| {
            loop {
                *last_window = last_window.wrapping_add(1).max(FIRST_WINDOW);
                if let Entry::Vacant(entry) = named.entry((self.rank, *last_window)) {
                    entry.insert(Named { id: *last_window, region });
                    return *last_window;
                }
            }
        })
    }

    pub fn close_window(&self, window: RegionId) {
        drop(self.write(|entries| entries.named.remove(&(self.rank, window))));
    }

    /// A whole region. An endpoint's number alone finds its latest segment.
    #[inline(always)]
    pub fn lookup(&self, rank: Rank, id: RegionId) -> Option<Found> {
        self.lookup_with(self.attached(), rank, id)
    }

    /// The same for a caller that has the table of [`attached`](Self::attached) segments at hand.
    #[inline(always)]
    pub fn lookup_with(&self, attached: &[SegmentView], rank: Rank, id: RegionId) -> Option<Found> {
        if let (0, Some(&view)) = (id, attached.get(rank as usize)) {
            return Some(Found { region: 0, view, offset: 0, is_on_device: false });
        }
        // If the call's `Found` were passed on whole, that of the way above would go through memory too.
        let Found { region, view, is_on_device, .. } = self.lookup_named(rank, id)?;
        Some(Found { region, view, offset: 0, is_on_device })
    }

    #[inline(never)]
    fn lookup_named(&self, rank: Rank, id: RegionId) -> Option<Found> {
        self.read(|entries| {
            let name = if id < FIRST_WINDOW { id & ENDPOINT } else { id };
            let is_meant = |found: &&Named| id == name || id == found.id;
            let Named { id, region } = entries.named.get(&(rank, name)).filter(is_meant)?;
            if matches!(&region.backing, Backing::Neighbour(shared) if !shared.is_alive()) {
                return None;
            }
            let is_on_device = region.device().is_some();
            Some(Found { region: *id, view: region.view, offset: 0, is_on_device })
        })
    }

    /// The key on `channel` to a bound segment that is registered whole.
    pub fn key(&self, rank: Rank, id: RegionId, channel: usize) -> Option<RegionKey> {
        self.read(|entries| {
            let named = entries.named.get(&(rank, id & ENDPOINT)).filter(|named| named.id == id)?;
            named.region.keys.get(channel).copied()
        })
    }

    pub fn segment(&self, at: Location) -> Option<SegmentView> {
        self.lookup(at.rank, at.endpoint.into()).map(|found| found.view)
    }

    /// Checks that a range lies in the segment of an endpoint.
    #[inline]
    pub fn find(
        &self,
        call: &'static str,
        Location { rank, endpoint }: Location,
        Piece { address, len }: Piece,
    ) -> Result<Found> {
        let found = self.lookup(rank, endpoint.into());
        let found = found.ok_or(Error::NoSegment { call: call.into(), rank, endpoint })?;
        let Some(offset) = found.view.offset_of(address, len) else {
            let SegmentView { base, len: size, .. } = found.view;
            return Err(Error::OutsideSegment {
                call: call.into(),
                rank,
                address,
                len,
                base,
                size,
            });
        };
        Ok(Found { offset, ..found })
    }

    /// Whether a range is in a segment that is attached or bound on this rank.
    pub fn is_in_own_segment(&self, address: usize, len: usize) -> bool {
        let own = self.attached().get(self.rank as usize);
        own.is_some_and(|view| view.offset_of(address, len).is_some())
            || self.endpoint_holding(self.rank, Piece { address, len }).is_some()
    }
}

/// Refuses a range of this process's addresses that has anything but memory in it.
pub(crate) fn check_mapped(call: &str, Piece { address, len }: Piece) -> Result<()> {
    const PAGES_AT_ONCE: usize = 1 << 16;
    let page = gasline_pshm::page_size();
    let is_mapped = |end: usize| {
        let step = PAGES_AT_ONCE * page;
        let mut residence = vec![0u8; PAGES_AT_ONCE.min(len / page + 2)];
        (address - address % page..end).step_by(step).all(|start| {
            // SAFETY: the call only writes a byte for each page, for which there is room.
            let status =
                unsafe { libc::mincore(start as _, step.min(end - start), residence.as_mut_ptr()) };
            nix::Error::result(status) != Err(nix::Error::ENOMEM)
        })
    };
    if address.checked_add(len).is_some_and(is_mapped) {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "{call}: this process has no {len} bytes of memory at {address:#x}; check the size and the address"
    )))
}
