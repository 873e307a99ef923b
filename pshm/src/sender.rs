//! One thread's way into its neighbours' mailboxes.
//!
//! A `Sender` is private to the thread that uses it. It touches a lane's writing end, or sets a
//! watch, only inside a use of the [lease](crate::lease) on it.

use std::sync::atomic::Ordering::Relaxed;

use crate::doorbell::Reasons;
use crate::in_place::{MAX_IN_PLACE_REPLY, ReplyWatch};
use crate::lane::{self, Lane, LaneWriter};
use crate::lease::{Contender, Flag, InUse, Leased, Ticket};
use crate::mailbox::{Class, Mailbox};
use crate::neighbourhood::Neighbourhood;

/// Lanes are few, so a thread asks for one only after this many records to one place.
const RECORDS_BEFORE_LANE: u32 = 8;

/// A thread that got no lane tries again after this many more.
const RECORDS_BETWEEN_TRIES: u32 = 64;

/// A thread whose open request has had no reply sends this many before it tries another.
const REQUESTS_BEFORE_REOPENING: u8 = 255;

struct Route {
    lane: Option<(&'static Lane, Ticket)>,
    mailbox: &'static Mailbox,
    /// The records to send by the inbox before the next try for a lane.
    until_try: u32,
    contender: Contender,
}

/// Sends records, in no particular order. The lanes that it wins pass to busier senders when it
/// goes quiet or is dropped.
pub struct Sender {
    neighbourhood: &'static Neighbourhood,
    /// Its rank's place there.
    index: usize,
    routes: Box<[[Route; 3]]>,
    /// The number of its flag for lanes; that for the watch is the next. If the rank has run out
    /// of flags, it uses only inboxes.
    flag_number: Option<u32>,
    lane_flag: &'static Flag,
    watch_flag: &'static Flag,
    watch: Option<(&'static ReplyWatch, Ticket)>,
    watch_contender: Contender,
    until_reopening: u8,
    is_streaming: bool,
}

/// Room in a lane, which stays with its sender meanwhile. Dropping it sends nothing.
pub struct Slot<'a> {
    writer: LaneWriter<'a>,
    record: *mut u8,
    len: usize,
    mailbox: &'static Mailbox,
    neighbourhood: &'static Neighbourhood,
    neighbour: usize,
    class: Class,
}

impl Route {
    #[inline(always)]
    fn writer<'a>(&mut self, flag: &'a Flag) -> Option<LaneWriter<'a>> {
        let (lane, ticket) = self.lane?;
        let writer = lane.writer(ticket, flag);
        if writer.is_none() {
            self.lane = None;
        }
        writer
    }
}

impl Sender {
    /// A sender with no lanes yet.
    pub fn new(neighbourhood: &'static Neighbourhood) -> Self {
        let routes = |neighbour| {
            Class::ALL.map(|_| Route {
                lane: None,
                mailbox: neighbourhood.mailbox(neighbour),
                until_try: RECORDS_BEFORE_LANE,
                contender: Contender::default(),
            })
        };
        let flag_number = neighbourhood.claim_flags();
        Self {
            neighbourhood,
            index: neighbourhood.index(),
            routes: (0..neighbourhood.size()).map(routes).collect(),
            flag_number,
            lane_flag: neighbourhood.flag(flag_number.unwrap_or(0)),
            watch_flag: neighbourhood.flag(flag_number.unwrap_or(0) + 1),
            watch: None,
            watch_contender: Contender::default(),
            until_reopening: 1,
            is_streaming: false,
        }
    }

    /// Says whether its thread sends request after request, and waits for none of them.
    #[inline]
    pub fn set_streaming(&mut self, is_streaming: bool) {
        self.is_streaming = is_streaming;
    }

    /// As [`Neighbourhood::is_paused_by`], with fewer loads.
    #[inline(always)]
    pub fn is_paused_by(&self, neighbour: usize) -> bool {
        self.routes[neighbour][Class::Request as usize].mailbox.has_paused(self.index)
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
        self.try_send_quickly(neighbour, class, len, fill)
            .map_or_else(|fill| self.try_send_slowly(neighbour, class, len, fill), |()| true)
    }

    /// The usual case of [`try_send`](Self::try_send): a record of one line, and a lane with room.
    /// Otherwise `fill` comes back.
    #[inline(always)]
    pub fn try_send_quickly<F: FnOnce(*mut u8)>(
        &mut self,
        neighbour: usize,
        class: Class,
        len: usize,
        fill: F,
    ) -> Result<(), F> {
        let Route { lane, mailbox, .. } = self.routes[neighbour][class as usize];
        let lane = lane.filter(|_| len <= MAX_IN_PLACE_REPLY);
        let quick = |(lane, ticket)| Lane::reserve_line(lane, ticket, self.lane_flag);
        let Some((mut writer, record)) = lane.and_then(quick) else { return Err(fill) };
        writer.is_streaming = class == Class::Request && self.is_streaming;
        fill(record);
        self.commit_line(writer, class, len);
        if mailbox.armed.take(Reasons::of(class)) {
            self.neighbourhood.ring(neighbour);
        }
        Ok(())
    }

    #[inline(always)]
    fn commit_line(&mut self, mut writer: LaneWriter<'_>, class: Class, len: usize) {
        if class == Class::Request {
            if self.until_reopening <= 1 {
                return self.commit_open_if_possible(writer, len);
            }
            self.until_reopening -= 1;
        }
        writer.commit_in_ring(len, 1);
    }

    #[inline(never)]
    fn commit_open_if_possible(&mut self, mut writer: LaneWriter<'_>, len: usize) {
        match self.free_watch(&mut writer) {
            Some((watch, _in_use)) => writer.commit_open(len, watch),
            None => writer.commit(len),
        }
    }

    /// The watch, if each request has lately had its reply before the next was sent. In a stream,
    /// an open line would only cost cache misses.
    #[inline(always)]
    fn free_watch(
        &mut self,
        writer: &mut LaneWriter<'_>,
    ) -> Option<(&'static ReplyWatch, InUse<'static>)> {
        if self.until_reopening == 1 {
            self.until_reopening = 0;
            self.prepare_watch();
            return None;
        }
        if let Some((watch, ticket)) = self.watch {
            match watch.lease().enter(ticket, self.watch_flag) {
                Some(in_use) if watch.is_free() && writer.may_open(watch) => {
                    return Some((watch, in_use));
                }
                Some(_) => {}
                None => self.watch = None,
            }
        }
        self.until_reopening = REQUESTS_BEFORE_REOPENING;
        None
    }

    #[cold]
    fn prepare_watch(&mut self) {
        if let (None, Some(flag)) = (self.watch, self.flag_number) {
            // A stream uses its watch once in each such run of requests, so a run counts as one.
            self.watch = self.neighbourhood.contend_for_watch(&mut self.watch_contender, flag + 1);
        }
        if let Some((watch, _)) = self.watch {
            watch.clear_if_closed();
        }
    }

    #[inline(never)]
    fn try_send_slowly(
        &mut self,
        neighbour: usize,
        class: Class,
        len: usize,
        fill: impl FnOnce(*mut u8),
    ) -> bool {
        self.try_send_generally(neighbour, class, len, fill)
    }

    /// [`try_send`](Self::try_send), for a caller that has tried the quick way or cannot use it.
    #[inline(always)]
    pub fn try_send_generally(
        &mut self,
        neighbour: usize,
        class: Class,
        len: usize,
        fill: impl FnOnce(*mut u8),
    ) -> bool {
        if let Some(Slot { mut writer, record, .. }) = self.slot(neighbour, class, len) {
            fill(record);
            if len <= MAX_IN_PLACE_REPLY {
                self.commit_line(writer, class, len);
            } else {
                writer.commit(len);
                drop(writer);
            }
            self.neighbourhood.wake(neighbour, Reasons::of(class));
            return true;
        }
        let is_sent = self.may_use_inbox(neighbour, class, len)
            && self.neighbourhood.try_send_in_order(neighbour, class, len, fill);
        if is_sent && len <= lane::MAX_RECORD {
            self.count_towards_lane(neighbour, class);
        }
        is_sent
    }

    /// For a record that found no room in a lane. A stream waits for a lane that is merely full,
    /// since the inbox would slow both ends. A reply does not, since its sender cannot wait.
    fn may_use_inbox(&mut self, neighbour: usize, class: Class, len: usize) -> bool {
        let route = &mut self.routes[neighbour][class as usize];
        let Some(writer) = route.writer(self.lane_flag).filter(|_| len <= lane::MAX_RECORD) else {
            return true;
        };
        if let Some(watch) = writer.blocking_watch() {
            self.neighbourhood.move_reply_to_inbox(watch);
            return true;
        }
        class == Class::Reply || writer.is_pinned()
    }

    fn count_towards_lane(&mut self, neighbour: usize, class: Class) {
        let route = &mut self.routes[neighbour][class as usize];
        let (None, Some(flag)) = (route.lane, self.flag_number) else { return };
        route.until_try -= 1;
        if route.until_try > 0 {
            return;
        }
        route.until_try = RECORDS_BETWEEN_TRIES;
        let (queue, traffic) = (route.mailbox.queue(class), RECORDS_BETWEEN_TRIES.into());
        if let Some((index, ticket)) =
            self.neighbourhood.contend(&mut route.contender, &queue.lanes, traffic, flag)
        {
            queue.lanes_used.fetch_max(index as u32 + 1, Relaxed);
            queue.lanes_granted.fetch_add(1, Relaxed);
            route.lane = Some((&queue.lanes[index], ticket));
        }
    }

    /// Room for up to `len` bytes that blocks no other sender while it is held, if there is any.
    #[inline(always)]
    pub fn reserve(&mut self, neighbour: usize, class: Class, len: usize) -> Option<Slot<'_>> {
        self.slot(neighbour, class, len)
    }

    /// The caller drops the result before it asks for another.
    #[inline(always)]
    fn slot(&mut self, neighbour: usize, class: Class, len: usize) -> Option<Slot<'static>> {
        let route = &mut self.routes[neighbour][class as usize];
        if len > lane::MAX_RECORD {
            return None;
        }
        let mut writer = route.writer(self.lane_flag)?;
        writer.is_streaming = class == Class::Request && self.is_streaming;
        let record = writer.reserve(len)?;
        let (mailbox, neighbourhood) = (route.mailbox, self.neighbourhood);
        Some(Slot { writer, record, len, mailbox, neighbourhood, neighbour, class })
    }

    /// Whether [`try_send`](Self::try_send) would find room now.
    pub fn has_room(&mut self, neighbour: usize, class: Class, len: usize) -> bool {
        let fits_lane = self.slot(neighbour, class, len).is_some();
        fits_lane
            || (self.may_use_inbox(neighbour, class, len)
                && self.neighbourhood.has_room_in_order(neighbour, class, len))
    }
}

impl Drop for Sender {
    /// Touches no shared memory, so that a forked child may drop its copy.
    fn drop(&mut self) {
        self.flag_number.into_iter().for_each(|flag| self.neighbourhood.release_flags(flag));
    }
}

impl Slot<'_> {
    /// Where the record goes, 8 bytes past the start of a cache line.
    pub fn record(&self) -> *mut u8 {
        self.record
    }

    /// Sends the first `len` bytes.
    #[inline(always)]
    pub fn commit(mut self, len: usize) {
        assert!(len <= self.len, "a record is longer than its slot");
        self.writer.commit(len);
        drop(self.writer);
        if self.mailbox.armed.take(Reasons::of(self.class)) {
            self.neighbourhood.ring(self.neighbour);
        }
    }
}
