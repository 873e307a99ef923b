//! The keys that a channel holds to registered memory, its peers' and its own rank's. There is no I/O
//! here.
//!
//! A key to a whole segment is simply known. Any other is a *lease* from its owner's
//! [`registry`](crate::memory::registry). Each operation that uses a lease is counted, so that one which
//! is recalled goes back only when the last of them is complete.

use std::collections::BTreeMap;
use std::ops::Range;

use gasline_conduit::{LocalKey, RegionKey};
use slab::Slab;

use crate::Rank;
use crate::memory::RegionId;
use crate::memory::registry::{LOCAL, PinId};

/// The most leases that a channel keeps, at about 150 bytes each.
const MOST_KEPT: usize = 1 << 17;
/// The leases that one [trim](Leases::trim) looks at.
const TRIMMED: usize = 4096;
/// The entries of the table that spares most operations a search.
const RECENT: usize = 4096;
/// Offsets within this power of two share an entry, as those of the smallest usual part do.
const RECENT_SHIFT: u32 = 21;

/// The regions of this rank's local sides, in which offsets are addresses.
pub const IN_SEGMENT: RegionId = 0;
pub const OUTSIDE: RegionId = 1;

/// A byte of some rank's region, or of [`LOCAL`]'s.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Spot {
    pub rank: Rank,
    pub region: RegionId,
    pub offset: usize,
}

impl Spot {
    pub fn local(region: RegionId, address: usize) -> Self {
        Self { rank: LOCAL, region, offset: address }
    }

    #[inline(always)]
    fn slot(&self) -> usize {
        ((self.offset >> RECENT_SHIFT) + self.rank as usize * 1021) % RECENT
    }
}

pub struct Lease {
    pub start: Spot,
    pub len: usize,
    pub pin: PinId,
    /// Only the one for the lease's side has a meaning.
    pub remote: RegionKey,
    pub local: LocalKey,
    /// The operations that hold it, and one more while later ones can find it.
    holds: u32,
    is_kept: bool,
    /// Whether an operation has taken it since it was last called for.
    is_used: bool,
}

impl Lease {
    /// One that is held by the operation which asked for it.
    pub fn new(start: Spot, len: usize, pin: PinId, remote: RegionKey, local: LocalKey) -> Self {
        Self { start, len, pin, remote, local, holds: 1, is_kept: false, is_used: true }
    }

    /// The bytes that it has from `offset` on, which it holds.
    #[inline(always)]
    pub fn left(&self, offset: usize) -> usize {
        self.start.offset + self.len - offset
    }

    #[inline(always)]
    fn has(&self, spot: Spot) -> bool {
        self.start.rank == spot.rank
            && self.start.region == spot.region
            && spot.offset.wrapping_sub(self.start.offset) < self.len
    }
}

/// A segment of this rank.
pub struct OwnSegment {
    pub range: Range<usize>,
    /// Present if it is registered whole.
    pub key: Option<LocalKey>,
}

pub struct Leases {
    /// By rank, the keys to the attached segments that are registered whole. It is empty if none is.
    pub attached: Box<[Option<RegionKey>]>,
    pub segments: Vec<OwnSegment>,
    all: Slab<Lease>,
    kept: BTreeMap<Spot, u32>,
    /// Guesses, each of which is checked.
    recent: Box<[u32; RECENT]>,
    /// Where the next trim begins.
    hand: Spot,
}

impl Default for Leases {
    fn default() -> Self {
        Self {
            attached: Box::default(),
            segments: Vec::new(),
            all: Slab::new(),
            kept: BTreeMap::new(),
            recent: bytemuck::zeroed_box(),
            hand: Spot::local(0, 0),
        }
    }
}

impl std::ops::Index<u32> for Leases {
    type Output = Lease;

    #[inline(always)]
    fn index(&self, index: u32) -> &Lease {
        &self.all[index as usize]
    }
}

impl Leases {
    /// The oldest segment of this rank that has all `len` bytes at `address`.
    #[inline(always)]
    pub fn segment(&self, address: usize, len: usize) -> Option<&OwnSegment> {
        self.segments.iter().find(|it| it.range.start <= address && address + len <= it.range.end)
    }

    /// Takes a hold on a kept lease that has `spot`.
    #[inline(always)]
    pub fn hold(&mut self, spot: Spot) -> Option<(u32, &Lease)> {
        let mut index = self.recent[spot.slot()];
        if !self.all.get(index as usize).is_some_and(|lease| lease.has(spot) && lease.is_kept) {
            index = self.find(spot)?;
            self.recent[spot.slot()] = index;
        }
        Some((index, self.hold_again(index)))
    }

    #[inline(always)]
    pub fn hold_again(&mut self, index: u32) -> &Lease {
        let lease = &mut self.all[index as usize];
        lease.holds += 1;
        lease.is_used = true;
        lease
    }

    /// The kept lease that reaches furthest past `spot`.
    #[inline(never)]
    pub fn find(&self, spot: Spot) -> Option<u32> {
        let (_, &index) = self.kept.range(..=spot).next_back()?;
        self[index].has(spot).then_some(index)
    }

    /// Ends a hold. Returns the lease if it must now go back to its owner.
    #[inline(always)]
    #[must_use]
    pub fn release(&mut self, index: u32) -> Option<Lease> {
        let lease = &mut self.all[index as usize];
        lease.holds -= 1;
        (lease.holds == 0).then(|| self.all.remove(index as usize))
    }

    pub fn insert(&mut self, lease: Lease) -> u32 {
        self.all.insert(lease) as u32
    }

    pub fn is_full(&self) -> bool {
        self.kept.len() >= MOST_KEPT
    }

    /// Lets later operations find a lease. Returns the one that it replaces, which is to be released.
    #[must_use]
    pub fn keep(&mut self, index: u32) -> Option<u32> {
        let start = self.hold_again(index).start;
        let replaced = self.withdraw(start);
        self.all[index as usize].is_kept = true;
        self.kept.insert(start, index);
        replaced
    }

    /// Keeps later operations from finding the lease at `start`, which is then to be released.
    #[must_use]
    fn withdraw(&mut self, start: Spot) -> Option<u32> {
        self.kept.remove(&start).inspect(|index| self.all[*index as usize].is_kept = false)
    }

    /// The same for a call from the owner of `pin`.
    #[must_use]
    pub fn recall(&mut self, start: Spot, pin: PinId, if_unused: bool) -> Option<u32> {
        let lease = &mut self.all[*self.kept.get(&start)? as usize];
        let is_spared = lease.pin != pin || (std::mem::take(&mut lease.is_used) && if_unused);
        if is_spared { None } else { self.withdraw(start) }
    }

    /// The same for all the leases in a region of `rank`.
    #[must_use]
    pub fn withdraw_region(&mut self, rank: Rank, region: RegionId) -> Vec<u32> {
        let spot = |offset| Spot { rank, region, offset };
        let starts = Vec::from_iter(self.kept.range(spot(0)..spot(usize::MAX)).map(|(it, _)| *it));
        starts.into_iter().filter_map(|start| self.withdraw(start)).collect()
    }

    /// The same for those of the next few leases that have not been used since their last turn.
    #[must_use]
    pub fn trim(&mut self) -> Vec<u32> {
        let in_turn = self.kept.range(self.hand..).chain(self.kept.range(..self.hand));
        let indices = Vec::from_iter(in_turn.take(TRIMMED).map(|(_, index)| *index));
        let recall = |index: u32| {
            self.hand = self[index].start;
            self.recall(self.hand, self[index].pin, true)
        };
        indices.into_iter().filter_map(recall).collect()
    }
}
