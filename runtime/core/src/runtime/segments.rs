//! Segments and endpoints.

use std::sync::atomic::Ordering::Relaxed;

use super::Runtime;
use super::termination::Process;
use crate::Result;
use crate::collective::Team;
use crate::gpu::Device;
use crate::memory::{DeviceMemory, Endpoint, Location, SegmentView, crash};
use crate::segment::Segment;
use crate::thread::Thread;

impl Runtime {
    /// The largest segment that every rank on this host can attach at once.
    pub fn max_segment_size(&self) -> usize {
        self.segments.max_size()
    }

    /// Collective over the job, once: gives endpoint 0 of each rank a zeroed segment that its
    /// neighbours map. Sizes may differ, and are rounded up to whole pages. If any rank fails, all do.
    pub fn attach(&'static self, len: usize) -> Result<SegmentView> {
        self.attach_and_prepare(len, |_| {})
    }

    /// The same, and calls `prepare` with this rank's segment before any of its pages is placed, so that
    /// it can choose their NUMA nodes. No rank returns until every rank's `prepare` has.
    pub fn attach_and_prepare(
        &'static self,
        len: usize,
        prepare: impl FnOnce(SegmentView),
    ) -> Result<SegmentView> {
        Thread::client("attach")?;
        let own = self.segments.attach(&self.world, len, prepare)?;
        self.rma.attached.get_or_init(|| self.attached_segments());
        Ok(own)
    }

    /// Collective, in place of [`attach`](Self::attach): makes all of each rank's memory the segment of
    /// its endpoint 0. It catches `SIGSEGV` and `SIGBUS`, so that a bad address is reported.
    ///
    /// # Safety
    /// No rank names memory that its owner does not expect it to, since nothing checks that.
    pub unsafe fn attach_everything(&'static self) -> Result<()> {
        Thread::client("attach")?;
        crash::report_bad_addresses(|reason| {
            // The thread holds a channel's lock, so it can make no progress while it waits.
            gasline_boot::flush_and_exit(Process::get().job.exit(1, Some(reason), &mut || {}))
        });
        self.segments.attach_everything(&self.world)
    }

    /// Lets this rank's transfers to its own endpoint 0 name memory outside its segment.
    ///
    /// # Safety
    /// Each such range is valid, since nothing checks that.
    pub unsafe fn allow_own_memory(&self) {
        self.transport.regions.is_open_to_itself.store(true, Relaxed);
    }

    /// Each rank's attached segment; empty before [`attach`](Self::attach). It never moves.
    #[inline]
    pub fn attached_segments(&self) -> &[SegmentView] {
        self.transport.regions.attached()
    }

    /// The segment of an endpoint, if it is attached, published, or bound on this rank.
    #[inline]
    pub fn segment(&self, at: Location) -> Option<SegmentView> {
        self.transport.regions.segment(at)
    }

    /// This process's address for a range of an attached segment, if it is mapped and in bounds.
    #[inline(always)]
    pub fn mapped(&self, at: Location, address: usize, len: usize) -> Option<*mut u8> {
        self.transport.regions.mapped(at, address, len)
    }

    /// Makes another endpoint on this rank.
    pub fn create_endpoint(&self) -> Result<Endpoint> {
        self.segments.create_endpoint()
    }

    /// Makes a zeroed segment of at least `len` bytes. Neighbours map it once it is published.
    pub fn create_segment(&self, len: usize) -> Result<Segment> {
        self.segments.create(len)
    }

    /// Makes a segment of the caller's memory.
    ///
    /// # Safety
    /// The range stays writable, and other ranks may change it, until the segment is destroyed.
    pub unsafe fn adopt_segment(&self, base: *mut u8, len: usize) -> Result<Segment> {
        // SAFETY: the caller's promise.
        unsafe { self.segments.adopt(base as usize, len, None) }
    }

    /// Makes a zeroed segment of at least `len` bytes in a device's primary context.
    pub fn create_device_segment(&self, device: Device, len: usize) -> Result<Segment> {
        let (memory, base) = DeviceMemory::allocate(device, len.max(1))?;
        Ok(self.segments.add_on_device(memory, base, len.max(1)))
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
        let memory = DeviceMemory::adopt(device, base as usize, len)?;
        Ok(self.segments.add_on_device(memory, base as usize, len))
    }

    /// Binds a segment to an endpoint that has none. Peers learn of it by [`publish`](Self::publish).
    pub fn bind_segment(&self, endpoint: Endpoint, segment: &Segment) -> Result<()> {
        self.segments.bind(endpoint, segment)
    }

    /// Collective: tells `team` of the segments bound to these endpoints of this rank.
    pub fn publish(&'static self, team: &Team, endpoints: &[Endpoint]) -> Result<()> {
        self.segments.publish(team, endpoints)
    }

    /// Unbinds a segment and frees it if the runtime made it. For a device segment, it first waits
    /// until the neighbours that were told of it have unmapped it, which any poll of theirs does.
    ///
    /// # Safety
    /// No operation of any rank is using it, and none will.
    pub unsafe fn destroy_segment(&self, segment: Segment) {
        // SAFETY: the caller's promise.
        unsafe { self.segments.destroy(segment, !self.progress.has_stopped()) }
    }
}
