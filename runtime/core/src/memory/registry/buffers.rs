//! Memory outside the segments, which the program may unmap whenever no transfer is using it.
//!
//! A pin of such a buffer is kept only if its mapping is [watched](crate::memory::Unmaps). It has only
//! pages that the transfer which asked for it is using, so none of them can be in the middle of a change.
//! No kept pin lies within another, so the last that starts before an address reaches furthest past it.

use std::ops::Range;

use gasline_conduit::{Access, Outside};

use super::{Kind, PinId, Place, Registry, Request};
use crate::memory::unmaps::{Mapping, Standing};
use crate::memory::{Unmaps, pages_of};
use crate::platform::Nanos;

/// The most bytes in a pin, so that the network moves one while the next is registered.
const LARGEST: usize = 4 << 20;
/// The most pins that are kept, since an adapter has only so many keys.
const MOST_KEPT: usize = 16 << 10;
/// How often to look again while some mapping is changing, which takes microseconds.
const LOOKS: usize = 64;

/// How long a mapping is remembered as one that cannot be watched. Nothing says when it goes.
const UNWATCHABLE_FOR: Nanos = 20_000_000;

/// The last such mapping. To look it up again may take longer than the transfer.
#[derive(Default)]
pub(super) struct Unwatchable {
    range: Range<usize>,
    until: Nanos,
}

/// How much of `len` bytes a pin must hold to be worth an operation of its own.
pub(crate) fn least_useful(len: usize) -> usize {
    len.min(32 << 10)
}

fn place(domain: usize, start: usize) -> Place {
    Place { segment: 0, domain, start }
}

impl Registry {
    /// # Safety
    /// As for [`request`](Self::request).
    pub(super) unsafe fn buffer_for(&mut self, request: &Request, domain: usize) -> Option<PinId> {
        let unmaps = match self.domains[domain].terms.outside {
            Outside::Never => return None,
            Outside::EachTime => None,
            Outside::Kept => self.unmaps.filter(|unmaps| unmaps.is_available()),
        };
        let mut may_keep = unmaps.is_some();
        if let Some(unmaps) = unmaps
            && let Some(id) = self.find_kept(request, domain)
        {
            let standing = self.settle(unmaps, id);
            self.review();
            match standing {
                _ if !self.kept.contains(&id) => {}
                Standing::Watched => return Some(id),
                Standing::Unsettled => may_keep = false,
                Standing::Lost => self.forget(id),
            }
        }
        let mut range = pages_of(&request.range);
        range.end = range.end.min(range.start + self.pin_size(LARGEST));
        let is_remote = request.access == Access::Remote;
        let now = self.platform.now();
        may_keep &= now >= self.unwatchable.until || !self.unwatchable.range.contains(&range.start);
        if may_keep || is_remote {
            // A provider in software would register any address that a peer had named.
            let mapping =
                Mapping::holding(range.start).filter(|it| it.is_writable || !is_remote)?;
            range.end = range.end.min(mapping.range.end);
            // A page that is pinned only for reading may be replaced when it is first written.
            let watch = |unmaps: &Unmaps| {
                mapping.is_anonymous && mapping.is_writable && unmaps.watch(&mapping)
            };
            if may_keep && !unmaps.is_some_and(watch) {
                may_keep = false;
                self.unwatchable =
                    Unwatchable { range: mapping.range, until: now + UNWATCHABLE_FOR };
            }
        }
        if !may_keep && !self.costs.favours_registering(range.len(), is_remote) {
            return None;
        }
        if !self.make_room(self.cost(domain, &range)) {
            self.sweep();
            return None;
        }
        // SAFETY: a pin that is not kept ends with its transfer, and one that is with its pages.
        unsafe {
            match may_keep {
                true => self.register_kept(domain, range, is_remote),
                false => self.register_once(domain, range, request),
            }
        }
    }

    fn find_kept(&self, Request { range, access, .. }: &Request, domain: usize) -> Option<PinId> {
        let (_, id) =
            self.places.range(place(domain, 0)..=place(domain, range.start)).next_back()?;
        let pin = &self.pins[id];
        let is_open_enough = *access != Access::Remote || pin.access == Access::Remote;
        let is_useful = pin.range.end >= range.start + least_useful(range.len());
        (is_open_enough && is_useful && !pin.is_closing).then_some(*id)
    }

    fn settle(&self, unmaps: &Unmaps, id: PinId) -> Standing {
        for _ in 0..LOOKS {
            match unmaps.standing(&self.pins[&id].range) {
                Standing::Unsettled => self.platform.yield_now(),
                settled => return settled,
            }
        }
        Standing::Unsettled
    }

    /// # Safety
    /// The range is watched, and a transfer is using all its pages.
    unsafe fn register_kept(
        &mut self,
        domain: usize,
        range: Range<usize>,
        is_remote: bool,
    ) -> Option<PinId> {
        // Otherwise a change from before this registration would end it.
        self.review();
        let later = self.places.range(place(domain, range.start)..place(domain, range.end));
        let is_replaced = |id: &PinId| {
            let other = &self.pins[id].range;
            other.start == range.start || other.end <= range.end
        };
        let replaced = Vec::from_iter(later.map(|(_, id)| *id).filter(is_replaced));
        replaced.into_iter().for_each(|id| self.forget(id));
        if self.kept.len() >= MOST_KEPT {
            self.kept.first().copied().into_iter().for_each(|oldest| self.forget(oldest));
        }
        let access = if is_remote { Access::Remote } else { Access::Local };
        // SAFETY: the caller's promise.
        let id = unsafe { self.register(place(domain, range.start), range, Kind::Kept, access) };
        id.inspect(|id| _ = self.kept.insert(*id)).inspect_err(|_| self.make_way()).ok()
    }

    /// An adapter has refused a buffer, perhaps for want of room, which later ones should then find.
    fn make_way(&mut self) {
        if !self.release_one_idle() {
            self.sweep();
        }
    }

    /// # Safety
    /// The request's transfer is using all the pages.
    unsafe fn register_once(
        &mut self,
        domain: usize,
        range: Range<usize>,
        request: &Request,
    ) -> Option<PinId> {
        let started = self.platform.now();
        let place = place(domain, range.start);
        // SAFETY: the caller's promise.
        let id =
            unsafe { self.register(place, range.clone(), Kind::Once(0), request.access) }.ok()?;
        self.pin(id).kind = Kind::Once(self.platform.now() - started);
        // SAFETY: the bytes are the transfer's own, and so readable.
        unsafe {
            self.costs
                .time_copying(request.range.start..range.end.min(request.range.end), self.platform)
        };
        Some(id)
    }

    fn forget(&mut self, id: PinId) {
        self.hide(id);
        self.close(id);
    }

    /// Ends the pins of memory that has lost its pages.
    pub fn review(&mut self) {
        let Some(unmaps) = self.unmaps.filter(|unmaps| unmaps.has_changes()) else { return };
        let changes = unmaps.take_changes();
        for changed in changes.ranges() {
            for domain in 0..self.domains.len() {
                let first = place(domain, changed.start.saturating_sub(LARGEST));
                let near = self.places.range(first..place(domain, changed.end)).map(|(_, id)| *id);
                let stale =
                    Vec::from_iter(near.filter(|id| self.pins[id].range.end > changed.start));
                stale.into_iter().for_each(|id| self.forget(id));
            }
        }
        self.reviewed = changes.serial;
    }
}
