//! Passing a buffer that is too large to copy into a message.
//!
//! The sender makes an [`Offer`], and sends its [`ReadyToSend`] in a message of its own. The receiver
//! reads the buffer in place if it is mapped there, gets it otherwise, and then says that it has.
//! A neighbour would get private memory slowly, by messages, so that is [staged](super::staging) first.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};

use super::{Control, Staged};
use crate::Rank;
use crate::event::{Event, WhenFull};
use crate::layout::Run;
use crate::memory::{Backing, Region, RegionId, Regions};
use crate::transport::Place;
use crate::transport::net::{Means, Target};

const OFFERED: u32 = 1;
const LENT: u32 = 2;

/// Where a receiver finds the bytes of an offer.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct ReadyToSend {
    ticket: u32,
    /// 0 for the attached segment, or else a window.
    region: RegionId,
    offset: u64,
    pub len: u64,
    /// Whether RDMA can read it.
    is_in_segment: u32,
    /// [`OFFERED`] or [`LENT`] if the offset is in the sender's staging area, and otherwise 0.
    staged: u32,
}

/// A buffer that a peer may read. Keep it, and the buffer, until `read` is done.
pub(crate) struct Offer {
    pub rank: Rank,
    pub read: Event,
    window: Option<(&'static Regions, RegionId)>,
    _staged: Option<Arc<Staged>>,
}

impl Drop for Offer {
    fn drop(&mut self) {
        self.window.inspect(|(regions, window)| regions.close_window(*window));
    }
}

impl Control {
    /// Lets `rank` read `len` bytes of host memory.
    pub fn offer(&self, rank: Rank, address: usize, len: usize) -> (Offer, ReadyToSend) {
        let own = self.transport.rank;
        let regions = self.transport.regions;
        let mut is_in_segment = true;
        let window = regions.mapped(own.into(), address, len).is_none().then(|| {
            // A window on a whole segment has its keys.
            let segment = regions.local_holding(address, len);
            is_in_segment = segment.is_some();
            let bare = || Region::local(address, len, [].into(), Backing::Host);
            (regions, regions.open_window(segment.unwrap_or_else(bare)))
        });
        let region = window.map_or(0, |(_, window)| window);
        let found = regions.lookup(own, region).expect("the region has just been seen");
        let mut read = Event::new();
        let ready = ReadyToSend {
            ticket: self.calls.open(rank, read.hold(), None),
            region,
            offset: (address - found.view.base) as u64,
            len: len as u64,
            is_in_segment: is_in_segment.into(),
            staged: 0,
        };
        (Offer { rank, read, window, _staged: None }, ready)
    }

    /// Lets the neighbour `rank` read a copy of `len` bytes. One that is lent needs no offer.
    pub fn offer_staged(
        &self,
        rank: Rank,
        copy: &Arc<Staged>,
        len: usize,
    ) -> (Option<Offer>, ReadyToSend) {
        let offset = copy.add_reader() as u64;
        let ready = ReadyToSend { offset, len: len as u64, staged: LENT, ..Zeroable::zeroed() };
        if copy.is_lent {
            return (None, ready);
        }
        let mut read = Event::new();
        let ticket = self.calls.open(rank, read.hold(), None);
        let offer = Offer { rank, read, window: None, _staged: Some(Arc::clone(copy)) };
        (Some(offer), ReadyToSend { ticket, staged: OFFERED, ..ready })
    }

    /// The best way to the bytes that `rank` has offered.
    pub fn locate(&self, rank: Rank, ready: &ReadyToSend) -> Place {
        let regions = self.transport.regions;
        let region = ready.region;
        let offset = ready.offset as usize;
        if ready.staged != 0 {
            let place = self.transport.topology.neighbour(rank);
            let is_lent = ready.staged == LENT;
            let found = place
                .and_then(|place| self.staging.find(place, offset, ready.len as usize, is_lent));
            return Place::Mapped(found.unwrap_or_else(|| self.malformed(rank)));
        }
        let attached = regions.attached().get(rank as usize).filter(|_| region == 0);
        let mapped = attached.and_then(|view| {
            regions.mapped(rank.into(), view.base.wrapping_add(offset), ready.len as usize)
        });
        let uses_rdma = ready.is_in_segment != 0
            && self.transport.net.has_rdma
            && self.transport.topology.neighbour(rank).is_none();
        let means = if uses_rdma { self.transport.means_by_rdma(region) } else { Means::Messages };
        let target = Target::new(rank, region, offset, means);
        mapped.map_or(Place::Far(target), Place::Mapped)
    }

    /// Starts to get offered bytes that are not mapped here.
    ///
    /// # Safety
    /// `to` is writable for `len` bytes until the event is done.
    pub unsafe fn fetch(&self, target: Target, to: *mut u8, len: usize) -> Event {
        let runs = [Run::contiguous(to, 0, len)];
        let mut done = Event::new();
        // SAFETY: the caller's promise; and the sender checks the range as it serves it.
        let started = unsafe { self.transport.net.get(&target, runs, &mut done, WhenFull::Queue) };
        started.expect("an operation that is queued is never refused");
        done
    }

    /// Tells `rank` that the bytes which were [located](Self::locate) have been read.
    pub fn finish(&self, rank: Rank, ready: &ReadyToSend) {
        match self.transport.topology.neighbour(rank).filter(|_| ready.staged == LENT) {
            Some(place) => self.staging.give_back(place, ready.offset as usize),
            None => self.respond(rank, ready.ticket, &[]),
        }
    }
}
