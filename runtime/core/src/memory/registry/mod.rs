//! What this rank has registered with its adapters, and who holds the keys.
//!
//! A *pin* is one registration, for all the channels of one domain. It is of a whole segment, of a
//! [part](parts) of one, or of a [buffer](buffers) outside any. A channel of this rank or of a peer asks
//! for the key to an address, and holds it until it gives it back. A pin ends only when nobody holds
//! its key, so no operation can find its registration gone.
//!
//! Where there is no room, pins that nobody holds are released. If that is not enough the request is
//! refused at once, and its data is copied instead. Holders are then asked, at a bounded rate, for the
//! keys that they no longer use. So a working set that does not fit costs few registrations, and a
//! stalled holder delays nobody.
//!
//! There is no I/O here but the registering. The caller delivers the [`Recall`]s.

mod buffers;
mod costs;
mod parts;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use gasline_conduit::{Access, Domain, LocalKey, RegionKey, Registered, Terms};

use self::buffers::Unwatchable;
pub(crate) use self::buffers::least_useful;
use self::costs::Costs;
use self::parts::Segment;
use super::{RegionId, Unmaps};
use crate::Rank;
use crate::platform::{Nanos, Platform};

/// The time between two calls for unused keys, and so the least for which such a key has been idle.
/// A channel that was refused waits as long before it asks again.
pub(crate) const SWEEP_EVERY: Nanos = 250_000_000;
/// One call adds pins until it has this many bytes, or this many holders.
const SWEPT_BYTES: usize = 128 << 20;
const SWEPT_HOLDERS: usize = 2048;

/// Pins are numbered in the order in which they are made.
pub(crate) type PinId = u64;

/// Stands for this rank where it is the local side of an operation, and not its target.
pub(crate) const LOCAL: Rank = Rank::MAX;

/// A channel that may have a key, and the region by which it knows the memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Holder {
    pub channel: usize,
    pub rank: Rank,
    pub region: RegionId,
}

/// A request for the key to the first of some bytes.
#[derive(Clone)]
pub(crate) struct Request {
    pub holder: Holder,
    /// The address from which the holder's offsets count.
    pub base: usize,
    pub range: Range<usize>,
    /// The segment that they are in, if any.
    pub segment: Option<Range<usize>>,
    pub access: Access,
    /// Whether nothing else will do, as for an atomic of the adapter's.
    pub insists: bool,
}

/// A key, which its holder must [give back](Registry::give_back).
pub(crate) struct Grant {
    pub pin: PinId,
    pub range: Range<usize>,
    pub remote: RegionKey,
    pub local: LocalKey,
    /// Whether it may serve later operations too, until it is recalled.
    pub is_kept: bool,
}

pub(crate) enum Answer {
    Granted(Grant),
    Refused,
    /// For a request that insists: make it again when a pin has lost its last holder.
    Later,
}

/// A call for a key.
pub(crate) struct Recall {
    pub holder: Holder,
    pub pin: PinId,
    /// Where the pin starts, in the holder's region.
    pub offset: usize,
    /// Whether the holder may keep it if it has used it since the last such call.
    pub if_unused: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Whole,
    Part,
    /// A buffer whose mapping is watched.
    Kept,
    /// A buffer for one transfer, and the time that it took to register.
    Once(Nanos),
}

/// Where a pin is looked for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    /// The segment's serial number, or 0 for a buffer.
    segment: u32,
    domain: usize,
    start: usize,
}

/// The keys that one holder has been given to a pin.
struct Loan {
    count: u32,
    base: usize,
}

struct Pin {
    place: Place,
    range: Range<usize>,
    kind: Kind,
    access: Access,
    /// What it counts against the limit.
    cost: usize,
    registered: Registered,
    holders: BTreeMap<Holder, Loan>,
    /// Whether it ends with its last holder, and gets no new one.
    is_closing: bool,
}

/// A domain, which one or more channels use.
struct Adapters {
    domain: Arc<dyn Domain>,
    terms: Terms,
}

#[derive(Default)]
struct Counts {
    segments_or_parts: u64,
    buffers: u64,
    bytes: u64,
    most_pinned: usize,
    released: u64,
    refused: u64,
}

pub(crate) struct Registry {
    domains: Vec<Adapters>,
    /// For each channel, its place in `domains`.
    domain_of: Vec<usize>,
    platform: &'static dyn Platform,
    /// `None` if no registration of a buffer is to be kept.
    unmaps: Option<&'static Unmaps>,
    /// The bytes that may be pinned, and those that are.
    limit: usize,
    pinned: usize,
    segments: Vec<Segment>,
    last_segment: u32,
    pins: BTreeMap<PinId, Pin>,
    last_pin: PinId,
    places: BTreeMap<Place, PinId>,
    /// The parts and buffers that nobody holds, and all the buffers that are kept.
    idle: BTreeSet<PinId>,
    kept: BTreeSet<PinId>,
    /// The pins that the last sweep added, which the next looks at again.
    suspects: Vec<PinId>,
    next_sweep: Nanos,
    /// An adapter has refused a part. It is not asked again before this, unless a pin ends.
    full_until: Nanos,
    costs: Costs,
    unwatchable: Unwatchable,
    counts: Counts,
    /// The changes that have been acted on, but for the delivery of the recalls.
    pub reviewed: u64,
    pub recalls: Vec<Recall>,
}

impl Registry {
    /// `of_channels` has each channel's domain, or is empty where there is no RDMA.
    pub fn new(
        of_channels: Vec<Arc<dyn Domain>>,
        limit: usize,
        platform: &'static dyn Platform,
        unmaps: Option<&'static Unmaps>,
    ) -> Self {
        let mut domains = Vec::<Adapters>::new();
        let mut domain_of = Vec::new();
        for domain in of_channels {
            let known = domains.iter().position(|it| Arc::ptr_eq(&it.domain, &domain));
            domain_of.push(known.unwrap_or(domains.len()));
            if known.is_none() {
                domains.push(Adapters { terms: domain.terms(), domain });
            }
        }
        Self {
            domains,
            domain_of,
            platform,
            unmaps,
            limit,
            pinned: 0,
            segments: Vec::new(),
            last_segment: 0,
            pins: BTreeMap::new(),
            last_pin: 0,
            places: BTreeMap::new(),
            idle: BTreeSet::new(),
            kept: BTreeSet::new(),
            suspects: Vec::new(),
            next_sweep: 0,
            full_until: 0,
            costs: Costs::default(),
            unwatchable: Unwatchable::default(),
            counts: Counts::default(),
            reviewed: 0,
            recalls: Vec::new(),
        }
    }

    /// Every domain, and each channel's place among them.
    pub fn domains(&self) -> (Vec<Arc<dyn Domain>>, Vec<usize>) {
        (self.domains.iter().map(|it| Arc::clone(&it.domain)).collect(), self.domain_of.clone())
    }

    /// The most memory that can be registered with every adapter at once.
    pub fn capacity(&self) -> usize {
        self.limit / self.domains.iter().map(|it| it.terms.adapters).sum::<usize>().max(1)
    }

    /// Finds or makes a pin. The error is for a request that insists, and can never be granted.
    ///
    /// # Safety
    /// An operation of the holder's is under way on the range, which is this process's own.
    pub unsafe fn request(&mut self, request: &Request) -> gasline_conduit::Result<Answer> {
        let domain = self.domain_of[request.holder.channel];
        // SAFETY: the caller's promise.
        let found = unsafe {
            match &request.segment {
                Some(segment) => self.part_for(request, segment, domain)?,
                None => self.buffer_for(request, domain),
            }
        };
        let Some(id) = found else {
            self.counts.refused += 1;
            return Ok(if request.insists { Answer::Later } else { Answer::Refused });
        };
        self.idle.remove(&id);
        let pin = self.pin(id);
        pin.holders.entry(request.holder).or_insert(Loan { count: 0, base: request.base }).count +=
            1;
        // A peer cannot be told of an unmapping in time, and a window's name is used only once.
        let is_kept = match pin.kind {
            Kind::Whole | Kind::Part => request.holder.region < super::FIRST_WINDOW,
            Kind::Kept => request.holder.rank == LOCAL,
            Kind::Once(_) => false,
        };
        let Registered { remote, local, .. } = pin.registered;
        Ok(Answer::Granted(Grant { pin: id, range: pin.range.clone(), remote, local, is_kept }))
    }

    /// Returns whether that was the pin's last holder.
    pub fn give_back(&mut self, holder: Holder, id: PinId) -> bool {
        // The pins of a segment end with it.
        let Some(pin) = self.pins.get_mut(&id) else { return false };
        let Some(loan) = pin.holders.get_mut(&holder) else { return false };
        loan.count -= 1;
        if loan.count == 0 {
            pin.holders.remove(&holder);
        }
        if !pin.holders.is_empty() {
            return false;
        }
        if pin.is_closing {
            self.release(id);
        } else if pin.kind != Kind::Whole {
            self.idle.insert(id);
        }
        true
    }

    fn pin(&mut self, id: PinId) -> &mut Pin {
        self.pins.get_mut(&id).expect("a pin leaves every table as it ends")
    }

    fn cost(&self, domain: usize, range: &Range<usize>) -> usize {
        super::pages_of(range).len() * self.domains[domain].terms.adapters
    }

    /// Releases idle pins until `cost` more bytes fit the limit. Returns whether they do.
    fn make_room(&mut self, cost: usize) -> bool {
        while self.pinned.saturating_add(cost) > self.limit {
            if !self.release_one_idle() {
                return false;
            }
        }
        true
    }

    fn release_one_idle(&mut self) -> bool {
        self.idle.first().copied().map(|id| self.release(id)).is_some()
    }

    /// Registers `range`, whatever the limit.
    ///
    /// # Safety
    /// As for [`Domain::register`], until the pin is released.
    unsafe fn register(
        &mut self,
        place: Place,
        range: Range<usize>,
        kind: Kind,
        access: Access,
    ) -> gasline_conduit::Result<PinId> {
        let bytes = std::ptr::slice_from_raw_parts_mut(range.start as *mut u8, range.len());
        // SAFETY: the caller's promise.
        let registered = unsafe { self.domains[place.domain].domain.register(bytes, access) }?;
        let cost = if access == Access::OnDemand { 0 } else { self.cost(place.domain, &range) };
        self.pinned += cost;
        self.counts.most_pinned = self.counts.most_pinned.max(self.pinned);
        self.counts.bytes += cost as u64;
        match kind {
            Kind::Whole | Kind::Part => self.counts.segments_or_parts += 1,
            Kind::Kept | Kind::Once(_) => self.counts.buffers += 1,
        }
        self.last_pin += 1;
        let is_closing = matches!(kind, Kind::Once(_));
        if !is_closing {
            self.places.insert(place, self.last_pin);
        }
        let holders = BTreeMap::new();
        let pin = Pin { place, range, kind, access, cost, registered, holders, is_closing };
        self.pins.insert(self.last_pin, pin);
        Ok(self.last_pin)
    }

    /// Ends a pin that no operation is using.
    fn release(&mut self, id: PinId) {
        self.hide(id);
        self.idle.remove(&id);
        let pin = self.pins.remove(&id).expect("a pin ends once");
        let started = self.platform.now();
        drop(pin.registered);
        if let Kind::Once(took) = pin.kind {
            self.costs.note_registration(pin.range.len(), took + self.platform.now() - started);
        }
        self.pinned -= pin.cost;
        self.counts.released += 1;
        self.full_until = 0;
    }

    /// Keeps later requests from finding a pin.
    fn hide(&mut self, id: PinId) {
        let place = self.pin(id).place;
        if self.places.get(&place) == Some(&id) {
            self.places.remove(&place);
        }
        self.kept.remove(&id);
    }

    /// Has a pin end as soon as its holders have given their keys back.
    fn close(&mut self, id: PinId) {
        let pin = self.pin(id);
        if pin.holders.is_empty() {
            self.release(id);
        } else if !std::mem::replace(&mut pin.is_closing, true) {
            self.recall(id, false);
        }
    }

    fn recall(&mut self, id: PinId, if_unused: bool) {
        let Some(pin) = self.pins.get(&id) else { return };
        for (&holder, loan) in &pin.holders {
            let offset = pin.range.start - loan.base;
            self.recalls.push(Recall { holder, pin: id, offset, if_unused });
        }
    }

    /// Calls for unused keys to the next few pins, and to those that the last sweep began on.
    fn sweep(&mut self) {
        let now = self.platform.now();
        if now < self.next_sweep {
            return;
        }
        self.next_sweep = now + SWEEP_EVERY;
        let mut called = BTreeSet::from_iter(self.suspects.iter().copied());
        let hand = self.suspects.last().map_or(0, |last| last + 1);
        self.suspects.clear();
        let mut bytes = 0;
        let mut holders = 0;
        for (id, pin) in self.pins.range(hand..).chain(self.pins.range(..hand)) {
            if bytes >= SWEPT_BYTES || holders >= SWEPT_HOLDERS {
                break;
            }
            if pin.kind != Kind::Whole && !pin.is_closing {
                bytes += pin.range.len();
                holders += pin.holders.len();
                self.suspects.push(*id);
            }
        }
        called.extend(&self.suspects);
        called.into_iter().for_each(|id| self.recall(id, true));
    }

    /// Ends every registration, once the conduits have closed.
    pub fn clear(&mut self) {
        while let Some((&id, _)) = self.pins.first_key_value() {
            self.release(id);
        }
        self.domains.clear();
    }

    /// For `--stats`.
    pub fn counters(&self) -> [(&'static str, u64); 6] {
        [
            ("registrations", self.counts.segments_or_parts),
            ("pins", self.counts.buffers),
            ("deregistrations", self.counts.released),
            ("refused_registrations", self.counts.refused),
            ("registered_bytes", self.counts.bytes),
            ("most_registered_bytes", self.counts.most_pinned as u64),
        ]
    }
}
