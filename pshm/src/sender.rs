//! One thread's way into its neighbours' mailboxes.

use crate::answer::{MAX_ANSWER, Watch};
use crate::doorbell::Reasons;
use crate::lane::{self, LaneWriter};
use crate::mailbox::{Class, Mailbox};
use crate::neighbourhood::Neighbourhood;

/// Lanes are few, so a thread asks for one only after this many records to one place.
const RECORDS_BEFORE_LANE: u32 = 8;

/// A thread whose open request has not been answered sends this many before it tries another.
const REQUESTS_BEFORE_REOPENING: u8 = 255;

struct Route {
    lane: Option<LaneWriter>,
    mailbox: &'static Mailbox,
    records: u32,
}

/// Sends records, in no particular order. It keeps the lanes that it wins, so hand it on when its
/// thread ends.
pub struct Sender {
    neighbourhood: &'static Neighbourhood,
    routes: Box<[[Route; 3]]>,
    /// Asked for with the first lane for requests.
    watch: Option<&'static Watch>,
    until_reopening: u8,
}

/// Room in a lane. Dropping it sends nothing.
pub struct Slot<'a> {
    lane: &'a mut LaneWriter,
    record: *mut u8,
    len: usize,
    mailbox: &'static Mailbox,
    neighbourhood: &'static Neighbourhood,
    neighbour: usize,
    class: Class,
}

impl Sender {
    /// A sender with no lanes yet.
    pub fn new(neighbourhood: &'static Neighbourhood) -> Self {
        let routes = |neighbour| {
            let mailbox = neighbourhood.mailbox(neighbour);
            Class::ALL.map(|_| Route { lane: None, mailbox, records: 0 })
        };
        Self {
            neighbourhood,
            routes: (0..neighbourhood.size()).map(routes).collect(),
            watch: None,
            until_reopening: 0,
        }
    }

    /// Sends the `len` bytes that `fill` writes, or returns false if there is no room.
    #[inline(always)]
    pub fn try_send(
        &mut self,
        neighbour: usize,
        class: Class,
        len: usize,
        fill: impl FnOnce(*mut u8),
    ) -> bool {
        let route = &mut self.routes[neighbour][class as usize];
        if route.lane.is_none() || len > lane::MAX_RECORD {
            return self.try_send_without_lane(neighbour, class, len, fill);
        }
        let watch =
            if class == Class::Request && len <= MAX_ANSWER { self.free_watch() } else { None };
        let Some(slot) = self.reserve(neighbour, class, len) else { return false };
        fill(slot.record);
        match watch {
            Some(watch) => slot.lane.commit_open(len, watch),
            None => slot.lane.commit(len),
        }
        slot.wake();
        true
    }

    /// The watch, if requests have lately been answered before the next was sent. In a stream, an
    /// open line would only cost cache misses.
    #[inline(always)]
    fn free_watch(&mut self) -> Option<&'static Watch> {
        let watch = self.watch?;
        if self.until_reopening > 0 {
            self.until_reopening -= 1;
            if self.until_reopening == 0 {
                watch.clear_if_closed();
            }
        } else if watch.is_free() {
            return Some(watch);
        } else {
            self.until_reopening = REQUESTS_BEFORE_REOPENING;
        }
        None
    }

    #[inline(never)]
    fn try_send_without_lane(
        &mut self,
        neighbour: usize,
        class: Class,
        len: usize,
        fill: impl FnOnce(*mut u8),
    ) -> bool {
        let route = &mut self.routes[neighbour][class as usize];
        if route.records < RECORDS_BEFORE_LANE && len <= lane::MAX_RECORD {
            route.records += 1;
            if route.records == RECORDS_BEFORE_LANE {
                route.lane = route.mailbox.claim_lane(class);
                if class == Class::Request && route.lane.is_some() && self.watch.is_none() {
                    self.watch = self.neighbourhood.claim_watch();
                }
            }
        }
        self.neighbourhood.try_send_in_order(neighbour, class, len, fill)
    }

    /// Room for up to `len` bytes that blocks no other sender while it is held, if there is any.
    #[inline(always)]
    pub fn reserve(&mut self, neighbour: usize, class: Class, len: usize) -> Option<Slot<'_>> {
        let Route { lane, mailbox, .. } = &mut self.routes[neighbour][class as usize];
        let lane = lane.as_mut().filter(|_| len <= lane::MAX_RECORD)?;
        let record = lane.reserve(len)?;
        let neighbourhood = self.neighbourhood;
        Some(Slot { lane, record, len, mailbox, neighbourhood, neighbour, class })
    }

    /// Whether [`try_send`](Self::try_send) would find room now.
    pub fn has_room(&mut self, neighbour: usize, class: Class, len: usize) -> bool {
        let route = &mut self.routes[neighbour][class as usize];
        match &mut route.lane {
            Some(lane) if len <= lane::MAX_RECORD => lane.reserve(len).is_some(),
            _ => route.mailbox.inbox(class).has_room(len),
        }
    }
}

impl Slot<'_> {
    /// Where the record goes, 8 bytes past the start of a cache line.
    pub fn record(&self) -> *mut u8 {
        self.record
    }

    /// Sends the first `len` bytes.
    #[inline(always)]
    pub fn commit(self, len: usize) {
        assert!(len <= self.len, "a record is longer than its slot");
        self.lane.commit(len);
        self.wake();
    }

    #[inline(always)]
    fn wake(&self) {
        if self.mailbox.armed.take(Reasons::of(self.class)) {
            self.neighbourhood.ring(self.neighbour);
        }
    }
}
