//! Checking a remote range, and finding the best way to it.

use super::Transport;
use super::net::{Means, Target};
use crate::layout::Piece;
use crate::memory::{Location, RegionId, SegmentView};
use crate::{Error, Rank, Result};

/// Where the bytes of a checked range are.
pub(crate) enum Place {
    Mapped(*mut u8),
    Far(Target),
}

impl Transport {
    /// Checks a range of host memory. With no `channel`, a far one is reached on the thread's own.
    #[inline(always)]
    pub fn place(
        &'static self,
        call: &'static str,
        at: Location,
        range: Piece,
        channel: Option<usize>,
    ) -> Result<Place> {
        self.place_with(self.regions.attached(), call, at, range, channel)
    }

    /// The same for a caller that has the table of attached segments at hand.
    #[inline(always)]
    pub fn place_with(
        &'static self,
        attached: &[SegmentView],
        call: &'static str,
        at: Location,
        range: Piece,
        channel: Option<usize>,
    ) -> Result<Place> {
        if let Some(found) = self.regions.lookup_with(attached, at.rank, at.endpoint.into())
            && let Some(offset) = found.view.offset_of(range.address, range.len)
            && !found.is_on_device
        {
            return Ok(match found.view.local {
                0 => Place::Far(self.target(at.rank, found.region, offset, channel)),
                local => Place::Mapped((local + offset) as *mut u8),
            });
        }
        self.place_outside(call, at, range).map(Place::Mapped)
    }

    /// Inlined, since moving a target out of a call would cost as much as finding it.
    #[inline(always)]
    fn target(
        &'static self,
        rank: Rank,
        region: RegionId,
        offset: usize,
        channel: Option<usize>,
    ) -> Target {
        let mut target = Target::new(rank, region, offset, Means::Messages);
        // One ring carries a neighbour's stream, so one channel does, and that beats a loop through
        // the adapter.
        if self.topology.neighbour(rank).is_none() {
            target.channel = self.net.channel_or_home(channel);
            if self.net.has_rdma {
                target.means = self.means_by_rdma(region);
            }
        }
        target
    }

    /// The means to a region that RDMA can reach.
    #[inline(always)]
    pub fn means_by_rdma(&self, region: RegionId) -> Means {
        if self.regions.has_everything() && region == 0 { Means::RdmaIfLarge } else { Means::Rdma }
    }

    /// For a range that is in no host segment: says why, unless it is this rank's own memory and may
    /// be named. One that starts in a segment and runs past its end is a mistake even then.
    #[cold]
    fn place_outside(&self, call: &'static str, at: Location, range: Piece) -> Result<*mut u8> {
        let Location { rank, endpoint } = at;
        self.topology.check_rank(call, rank)?;
        let outside = match self.regions.find(call, at, range) {
            Ok(found) if found.is_on_device => {
                return Err(Error::invalid(format!(
                    "{call}: endpoint {endpoint} of rank {rank} is in device memory, which takes \
                     only puts and gets; use a host segment"
                )));
            }
            // It has been published only since the first look.
            Ok(_) => Error::NoSegment { call: call.into(), rank, endpoint },
            Err(outside) => outside,
        };
        let segment = self.regions.segment(at);
        let is_overrun = segment.is_some_and(|view| view.offset_of(range.address, 1).is_some());
        self.regions.own_memory(at, range).filter(|_| !is_overrun).ok_or(outside)
    }

    /// The same as [`place`](Self::place) for the `extent` of many pieces, which on this rank may lie on
    /// both sides of its segment's end.
    #[inline]
    pub fn place_pieces(
        &'static self,
        call: &'static str,
        at: Location,
        extent: Piece,
    ) -> Result<Place> {
        match self.regions.own_memory(at, extent) {
            Some(start) => Ok(Place::Mapped(start)),
            None => self.place(call, at, extent, None),
        }
    }
}
