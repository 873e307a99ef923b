//! Segments, which are registered whole or a part at a time.

use std::ops::Range;

use gasline_conduit::{Access, LocalKey, RegionKey, Result};
use gasline_pshm::page_size;

use super::{Kind, LOCAL, PinId, Place, Registry, Request, SWEEP_EVERY};

/// A segment has about this many parts, so that its first use places few pages that nobody asked for,
/// and yet a peer needs few keys.
const PARTS: usize = 4096;
/// A part holds a huge page, and takes no more than a few milliseconds to register.
const PART_SIZES: Range<usize> = 2 << 20..64 << 20;
/// Under a tight limit pins are smaller, so that about this many fit, down to the least size.
const PINS_IN_LIMIT: usize = 16;
const LEAST_PIN: usize = 64 << 10;

pub(super) struct Segment {
    range: Range<usize>,
    serial: u32,
    /// Parts start at multiples of their size, so that no word is in two. `None` if it is whole.
    part: Option<usize>,
    /// How many times it has been added.
    users: u32,
}

/// The keys to a whole segment on one channel.
#[derive(Clone, Copy)]
pub(crate) struct WholeKeys {
    pub remote: RegionKey,
    pub local: LocalKey,
}

impl Registry {
    /// The size to give pins where `wanted` would be best. Both are powers of two.
    pub(super) fn pin_size(&self, wanted: usize) -> usize {
        let affordable = (self.capacity() / PINS_IN_LIMIT).max(LEAST_PIN).max(page_size());
        wanted.min(1 << affordable.ilog2())
    }

    fn segment(&self, range: &Range<usize>) -> Option<usize> {
        self.segments.iter().position(|segment| segment.range == *range)
    }

    /// Lets the parts of a segment be registered as they are asked for.
    ///
    /// # Safety
    /// The range stays mapped, and peers may change it, until it is [removed](Self::remove_segment).
    pub unsafe fn add_segment(&mut self, range: Range<usize>) {
        if let Some(known) = self.segment(&range) {
            self.segments[known].users += 1;
            return;
        }
        let wanted =
            (range.len() / PARTS).next_power_of_two().clamp(PART_SIZES.start, PART_SIZES.end);
        self.last_segment += 1;
        let part = Some(self.pin_size(wanted));
        self.segments.push(Segment { range, serial: self.last_segment, part, users: 1 });
    }

    /// Registers a whole segment with every domain, and gives each channel's keys. It is left in parts
    /// if an adapter or the limit refuses that.
    pub fn register_whole(
        &mut self,
        range: &Range<usize>,
        access: Access,
    ) -> Option<Vec<WholeKeys>> {
        let at = self.segment(range).filter(|_| !self.domains.is_empty())?;
        if self.segments[at].part.is_some() {
            self.last_segment += 1;
            let serial = self.last_segment;
            let is_whole = (0..self.domains.len()).all(|domain| {
                let place = Place { segment: serial, domain, start: range.start };
                let fits = access == Access::OnDemand
                    || (range.len() <= self.domains[domain].terms.largest
                        && self.make_room(self.cost(domain, range)));
                // SAFETY: `add_segment` was promised the range.
                fits && unsafe { self.register(place, range.clone(), Kind::Whole, access) }.is_ok()
            });
            let unwanted = if is_whole { self.segments[at].serial } else { serial };
            self.pins_of(unwanted).into_iter().for_each(|id| self.close(id));
            if !is_whole {
                return None;
            }
            self.segments[at].serial = serial;
            self.segments[at].part = None;
        }
        let keys = |&domain: &usize| {
            let place = Place { segment: self.segments[at].serial, domain, start: range.start };
            let registered = &self.pins[&self.places[&place]].registered;
            WholeKeys { remote: registered.remote, local: registered.local }
        };
        Some(self.domain_of.iter().map(keys).collect())
    }

    fn pins_of(&self, segment: u32) -> Vec<PinId> {
        let first = |segment| Place { segment, domain: 0, start: 0 };
        self.places.range(first(segment)..first(segment + 1)).map(|(_, id)| *id).collect()
    }

    /// Undoes one [`add_segment`](Self::add_segment). Returns whether that was the last.
    pub fn remove_segment(&mut self, range: &Range<usize>) -> bool {
        let Some(at) = self.segment(range) else { return false };
        self.segments[at].users -= 1;
        if self.segments[at].users > 0 {
            return false;
        }
        let serial = self.segments.remove(at).serial;
        for id in self.pins_of(serial) {
            // No peer uses it now. This rank may, for memory that is in another segment too.
            self.pin(id).holders.retain(|holder, _| holder.rank == LOCAL);
            self.close(id);
        }
        true
    }

    /// # Safety
    /// As for [`request`](Self::request).
    pub(super) unsafe fn part_for(
        &mut self,
        request: &Request,
        segment: &Range<usize>,
        domain: usize,
    ) -> Result<Option<PinId>> {
        let Some(at) = self.segment(segment) else { return Ok(None) };
        let range = self.segments[at].part.map_or(segment.clone(), |part| {
            let start = request.range.start - request.range.start % part;
            start.max(segment.start)..(start + part).min(segment.end)
        });
        let place = Place { segment: self.segments[at].serial, domain, start: range.start };
        if let Some(&id) = self.places.get(&place) {
            return Ok(Some(id).filter(|id| !self.pins[id].is_closing));
        }
        // SAFETY: `add_segment` was promised the range.
        let register = |this: &mut Self| unsafe {
            this.register(place, range.clone(), Kind::Part, Access::Remote)
        };
        // An adapter has limits of its own, which only a refusal shows.
        while self.make_room(self.cost(domain, &range)) {
            if self.platform.now() >= self.full_until {
                if let Ok(id) = register(self) {
                    return Ok(Some(id));
                }
                self.full_until = self.platform.now() + SWEEP_EVERY;
            }
            if !self.release_one_idle() {
                break;
            }
        }
        if !request.insists {
            self.sweep();
            return Ok(None);
        }
        let mut others = self.pins.iter().filter(|(_, pin)| pin.kind != Kind::Whole);
        let in_use = others.clone().find(|(_, pin)| !pin.is_closing);
        match in_use.or_else(|| others.next()) {
            Some((&id, _)) => self.close(id),
            None => return register(self).map(Some),
        }
        Ok(None)
    }

    /// Prepares for `pages` to be given back to the system, which an adapter would not notice. The parts
    /// that they touch end, if those lie in the `unused` memory around them.
    ///
    /// Returns the ranges that stay pinned, in order; or `None` if keys have yet to come back.
    pub fn unpin(
        &mut self,
        pages: &Range<usize>,
        unused: &Range<usize>,
    ) -> Option<Vec<Range<usize>>> {
        let touching = |this: &Self| {
            let touches = |range: &Range<usize>| range.start < pages.end && pages.start < range.end;
            let pins = this.pins.iter().filter(|(_, pin)| pin.cost > 0 && touches(&pin.range));
            Vec::from_iter(pins.map(|(id, pin)| (*id, crate::memory::pages_of(&pin.range))))
        };
        let mut staying = Vec::new();
        for (id, range) in touching(self) {
            let is_unused = unused.start <= range.start && range.end <= unused.end;
            match is_unused && self.pins[&id].kind != Kind::Whole {
                true => self.close(id),
                false => staying.push(range),
            }
        }
        staying.sort_by_key(|range| range.start);
        (touching(self).len() == staying.len()).then_some(staying)
    }

    /// The whole parts that hold `range`.
    pub fn parts_around(&self, range: &Range<usize>) -> Range<usize> {
        let segment = self.segments.iter().find(|it| it.range.contains(&range.start));
        let part = segment.and_then(|it| it.part).unwrap_or(1);
        range.start - range.start % part..range.end.next_multiple_of(part)
    }
}
