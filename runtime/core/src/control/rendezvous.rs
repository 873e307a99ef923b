//! Passing a buffer that is too large to copy into a message.
//!
//! The sender makes an [`Offer`], and sends its [`ReadyToSend`] in a message of its own. The receiver
//! reads the buffer in place if it is mapped there, gets it otherwise, and then says that it has.
//! A neighbour would get private memory slowly, by messages, so that is copied to shared memory first.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use bytemuck::{Pod, Zeroable};
use gasline_conduit::RegionKey;
use gasline_pshm::{STAGING_BYTES, copy};

use super::Control;
use crate::Rank;
use crate::event::{Event, WhenFull};
use crate::layout::Run;
use crate::memory::{Backing, Heap, Region, RegionId, Regions};
use crate::sync::lock;
use crate::transport::Place;
use crate::transport::net::Target;

/// Where a receiver finds the bytes of an offer.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct ReadyToSend {
    ticket: u32,
    /// 0 for the attached segment, or else a window.
    region: RegionId,
    offset: u64,
    pub len: u64,
    has_key: u32,
    /// Whether the offset is in the sender's staging area, not in a region.
    is_staged: u32,
    key: [u64; 4],
}

/// A buffer that a peer may read. Keep it, and the buffer, until `read` is done.
pub(crate) struct Offer {
    pub rank: Rank,
    pub read: Event,
    window: Option<(&'static Regions, RegionId)>,
    _staged: Option<Arc<Staged>>,
}

/// A copy in this rank's staging area.
pub(crate) struct Staged {
    heap: &'static Mutex<Heap>,
    block: Range<usize>,
    original: (usize, usize),
}

impl Drop for Staged {
    fn drop(&mut self) {
        lock(self.heap).give_back(self.block.clone());
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        self.window.inspect(|(regions, window)| regions.close_window(*window));
    }
}

impl Control {
    /// Lets `rank` read `len` bytes of host memory.
    pub fn offer(&self, rank: Rank, address: usize, len: usize) -> (Offer, ReadyToSend) {
        let (own, regions) = (self.transport.rank, self.transport.regions);
        let window = regions.mapped(own.into(), address, len).is_none().then(|| {
            // A window on a whole segment has its key, so RDMA can read it.
            let segment = regions.local_holding(address, len);
            let bare = || Region::local(address, len, [].into(), Backing::Host);
            (regions, regions.open_window(segment.unwrap_or_else(bare)))
        });
        let region = window.map_or(0, |(_, window)| window);
        let found = regions.lookup(own, region, 0).expect("the region has just been seen");
        let mut read = Event::new();
        let ready = ReadyToSend {
            ticket: self.calls.open(rank, read.hold(), None),
            region,
            offset: (address - found.view.base) as u64,
            len: len as u64,
            has_key: found.key.is_some().into(),
            is_staged: 0,
            key: found.key.unwrap_or_default().0,
        };
        (Offer { rank, read, window, _staged: None }, ready)
    }

    /// Like [`offer`](Self::offer), but gives a neighbour a copy of what it has not mapped, if there
    /// is room. `last` is the latest such copy, which serves again for the same bytes.
    pub fn offer_staged(
        &'static self,
        rank: Rank,
        address: usize,
        len: usize,
        last: &mut Option<Arc<Staged>>,
    ) -> (Offer, ReadyToSend) {
        let (transport, pshm) = (self.transport, self.transport.shm.pshm);
        let is_mapped = transport.regions.mapped(transport.rank.into(), address, len).is_some()
            && !transport.regions.has_everything();
        if is_mapped || transport.topology.neighbour(rank).is_none() {
            return self.offer(rank, address, len);
        }
        if last.as_ref().is_none_or(|it| it.original != (address, len)) {
            *last = None;
            let Some((block, _)) = lock(&self.staging).take(len, 1) else {
                return self.offer(rank, address, len);
            };
            // SAFETY: the caller offers the source, and the destination has just been allocated.
            unsafe { copy(pshm.staging(pshm.index()).add(block.start), address as *const u8, len) };
            *last = Some(Arc::new(Staged { heap: &self.staging, block, original: (address, len) }));
        }
        let mut read = Event::new();
        let ready = ReadyToSend {
            ticket: self.calls.open(rank, read.hold(), None),
            offset: last.as_ref().map_or(0, |it| it.block.start as u64),
            len: len as u64,
            is_staged: 1,
            ..Zeroable::zeroed()
        };
        (Offer { rank, read, window: None, _staged: last.clone() }, ready)
    }

    /// The best way to the bytes that `rank` has offered.
    pub fn locate(&self, rank: Rank, ready: &ReadyToSend) -> Place {
        let (regions, region, offset) =
            (self.transport.regions, ready.region, ready.offset as usize);
        if ready.is_staged != 0 {
            let fits = |_: &usize| ready.offset.saturating_add(ready.len) <= STAGING_BYTES as u64;
            let Some(place) = self.transport.topology.neighbour(rank).filter(fits) else {
                self.malformed(rank)
            };
            return Place::Mapped(self.transport.shm.pshm.staging(place).wrapping_add(offset));
        }
        let attached = regions.attached().get(rank as usize).filter(|_| region == 0);
        let mapped = attached.and_then(|view| {
            regions.mapped(rank.into(), view.base.wrapping_add(offset), ready.len as usize)
        });
        let uses_rdma = ready.has_key != 0 && self.transport.topology.neighbour(rank).is_none();
        let key = uses_rdma.then_some(RegionKey(ready.key));
        let target = Target { rank, channel: 0, region, offset, key, packed: false };
        mapped.map_or(Place::Far(target), Place::Mapped)
    }

    /// Starts to get offered bytes that are not mapped here.
    ///
    /// # Safety
    /// `to` is writable for `len` bytes until the event is done.
    pub unsafe fn fetch(&self, target: Target, to: *mut u8, len: usize) -> Event {
        let (runs, mut done) = ([Run::contiguous(to, 0, len)], Event::new());
        // SAFETY: the caller's promise; and the sender checks the range as it serves it.
        let started = unsafe { self.transport.net.get(&target, runs, &mut done, WhenFull::Queue) };
        started.expect("an operation that is queued is never refused");
        done
    }

    /// Tells `rank` that its offer has been read.
    pub fn finish(&self, rank: Rank, ready: &ReadyToSend) {
        self.respond(rank, ready.ticket, &[]);
    }
}
