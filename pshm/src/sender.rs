//! One thread's way into its neighbours' mailboxes.
//!
//! Every record is sent in the same three steps: reserve a [`Slot`], write it, and commit it. The
//! slot is in the thread's lane if it has one with room, and otherwise in the inbox.
//!
//! A `Sender` is private to the thread that uses it. It touches a lane's writing end, or sets a
//! watch, only inside a use of the [lease](crate::lease) on it.

use std::sync::atomic::Ordering::Relaxed;

use crate::doorbell::Reasons;
use crate::in_place::{MAX_IN_PLACE_REPLY, ReplyWatch};
use crate::inbox::{Claim, Inbox};
use crate::lane::{self, Lane, LaneWriter};
use crate::lease::{Contender, Flag, Leased, Ticket};
use crate::mailbox::{Class, Mailbox, PauseBit};
use crate::memory::populate;
use crate::neighbourhood::Neighbourhood;

/// Lanes are few, so a thread asks for one only after this many records to one place.
const RECORDS_BEFORE_LANE: u32 = 8;

/// A thread that got no lane tries again after this many more.
const RECORDS_BETWEEN_TRIES: u32 = 64;

/// An open request only costs cache misses unless its reply comes before the next is sent. So a thread
/// that finds its last one still open sends this many plainly before it tries again.
const REQUESTS_BEFORE_REOPENING: u8 = 255;

/// The way to one class of one neighbour's mailbox.
struct Route {
    lane: Option<(&'static Lane, Ticket)>,
    mailbox: &'static Mailbox,
    /// The records to send by the inbox before the next try for a lane.
    until_try: u32,
    contender: Contender,
    /// Whether all the pages of the inbox have been mapped.
    is_populated: bool,
}

/// Sends records, in no particular order. The lanes that it wins pass to busier senders when it
/// goes quiet or is dropped.
pub struct Sender {
    neighbourhood: &'static Neighbourhood,
    pause_bit: PauseBit,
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

/// Room for one record. Dropping it sends nothing.
pub struct Slot<'a> {
    sender: &'a mut Sender,
    room: Room,
    len: usize,
    neighbour: usize,
    class: Class,
}

struct Room<R = Ring> {
    mailbox: &'static Mailbox,
    ring: R,
    record: *mut u8,
}

enum Ring {
    Lane(LaneWriter<'static>),
    Inbox(Claim<'static>),
}

impl Route {
    #[inline(always)]
    fn writer(&mut self, flag: &'static Flag) -> Option<LaneWriter<'static>> {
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
                is_populated: false,
            })
        };
        let flag_number = neighbourhood.claim_flags();
        Self {
            neighbourhood,
            pause_bit: PauseBit::of(neighbourhood.index()),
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

    #[inline]
    fn is_streaming(&self, class: Class) -> bool {
        class == Class::Request && self.is_streaming
    }

    /// Whether `neighbour` has asked this rank to send it no requests.
    #[inline]
    pub fn is_paused_by(&self, neighbour: usize) -> bool {
        self.routes[neighbour][Class::Request as usize].mailbox.has_paused(self.pause_bit)
    }

    /// Sends the `len` bytes that `fill` writes, or returns false if there is no room. A slow `fill`
    /// may slow other senders, so it only copies.
    #[inline(always)]
    pub fn try_send(
        &mut self,
        neighbour: usize,
        class: Class,
        len: usize,
        fill: impl FnOnce(*mut u8),
    ) -> bool {
        // This way makes no `Slot`. Code that would drop one in a panic would keep it out of registers.
        if let Some(Room { mailbox, ring, record }) = self.room_in_lane(neighbour, class, len) {
            fill(record);
            self.commit_to_lane(ring, class, len, len);
            self.wake(mailbox, neighbour, class);
            return true;
        }
        std::hint::cold_path();
        let Some(claim) = self.claim_in_inbox(neighbour, class, len) else { return false };
        let room = self.room_in_inbox(neighbour, claim);
        fill(room.record);
        self.slot(room, neighbour, class, len).commit(len);
        true
    }

    /// Room for up to `len` bytes that may be held for any time, if there is any. It is in the inbox
    /// only if no lane would take such a record.
    #[inline(always)]
    pub fn reserve(&mut self, neighbour: usize, class: Class, len: usize) -> Option<Slot<'_>> {
        let room = match self.room_in_lane(neighbour, class, len) {
            Some(Room { mailbox, ring, record }) => {
                Room { mailbox, ring: Ring::Lane(ring), record }
            }
            None if len <= lane::MAX_RECORD => return None,
            None => {
                let claim = self.inbox(neighbour, class, len).lend(len)?;
                self.room_in_inbox(neighbour, claim)
            }
        };
        Some(self.slot(room, neighbour, class, len))
    }

    /// Whether [`try_send`](Self::try_send) would find room now.
    pub fn has_room(&mut self, neighbour: usize, class: Class, len: usize) -> bool {
        let fits_lane = self.room_in_lane(neighbour, class, len).is_some();
        fits_lane
            || (self.may_use_inbox(neighbour, class, len)
                && self.neighbourhood.has_room_in_order(neighbour, class, len))
    }

    #[inline(always)]
    fn room_in_lane(
        &mut self,
        neighbour: usize,
        class: Class,
        len: usize,
    ) -> Option<Room<LaneWriter<'static>>> {
        let is_streaming = self.is_streaming(class);
        let route = &mut self.routes[neighbour][class as usize];
        let mut writer = route.writer(self.lane_flag)?;
        let record = writer.reserve(len, is_streaming)?;
        Some(Room { mailbox: route.mailbox, ring: writer, record })
    }

    #[inline]
    fn room_in_inbox(&self, neighbour: usize, claim: Claim<'static>) -> Room {
        let mailbox = self.neighbourhood.mailbox(neighbour);
        Room { mailbox, record: claim.record(), ring: Ring::Inbox(claim) }
    }

    #[inline]
    fn slot(&mut self, room: Room, neighbour: usize, class: Class, len: usize) -> Slot<'_> {
        Slot { sender: self, room, len, neighbour, class }
    }

    #[inline(never)]
    fn claim_in_inbox(
        &mut self,
        neighbour: usize,
        class: Class,
        len: usize,
    ) -> Option<Claim<'static>> {
        let inbox = self.inbox(neighbour, class, len);
        self.may_use_inbox(neighbour, class, len).then(|| inbox.claim(len))?
    }

    /// The inbox for a record of `len` bytes. Those that are too long for a lane soon go round it, and
    /// would fault on each of its pages at both ends, so the first has them all mapped.
    fn inbox(&mut self, neighbour: usize, class: Class, len: usize) -> &'static Inbox {
        let route = &mut self.routes[neighbour][class as usize];
        let inbox = &route.mailbox.queue(class).inbox;
        if len > lane::MAX_RECORD && !std::mem::replace(&mut route.is_populated, true) {
            populate(inbox);
        }
        inbox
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

    /// Notes a record that has gone by the inbox, and now and then tries for a lane.
    #[inline(never)]
    fn count_towards_lane(&mut self, neighbour: usize, class: Class, len: usize) {
        let route = &mut self.routes[neighbour][class as usize];
        let Some(flag) = self.flag_number else { return };
        if route.lane.is_some() || len > lane::MAX_RECORD {
            return;
        }
        route.until_try -= 1;
        if route.until_try > 0 {
            return;
        }
        route.until_try = RECORDS_BETWEEN_TRIES;
        let queue = route.mailbox.queue(class);
        let traffic = RECORDS_BETWEEN_TRIES.into();
        if let Some((index, ticket)) =
            self.neighbourhood.contend(&mut route.contender, &queue.lanes, traffic, flag)
        {
            queue.lanes_used.fetch_max(index as u32 + 1, Relaxed);
            queue.lanes_granted.fetch_add(1, Relaxed);
            route.lane = Some((&queue.lanes[index], ticket));
        }
    }

    /// Publishes the first `len` of the `reserved` bytes.
    #[inline(always)]
    fn commit_to_lane(
        &mut self,
        mut writer: LaneWriter<'_>,
        class: Class,
        len: usize,
        reserved: usize,
    ) {
        let may_open = class == Class::Request && reserved <= MAX_IN_PLACE_REPLY;
        if !(may_open && self.try_commit_open(&mut writer, len)) {
            writer.commit(len, reserved, self.is_streaming(class));
        }
    }

    #[inline(always)]
    fn wake(&self, mailbox: &Mailbox, neighbour: usize, class: Class) {
        if mailbox.armed.take(Reasons::of(class)) {
            self.neighbourhood.ring(neighbour);
        }
    }

    /// Publishes a request of one line as an open one, if its thread has been making round trips.
    /// Returns false if it has done nothing.
    #[inline(always)]
    fn try_commit_open(&mut self, writer: &mut LaneWriter<'_>, len: usize) -> bool {
        if self.until_reopening != 0 {
            self.until_reopening -= 1;
            if self.until_reopening == 0 {
                self.prepare_watch();
            }
            return false;
        }
        if let Some((watch, ticket)) = self.watch {
            match watch.lease().enter(ticket, self.watch_flag) {
                Some(_in_use) if watch.is_free() && writer.may_open(watch) => {
                    writer.commit_open(len, watch);
                    return true;
                }
                Some(_) => {}
                None => self.watch = None,
            }
        }
        self.until_reopening = REQUESTS_BEFORE_REOPENING;
        false
    }

    #[cold]
    fn prepare_watch(&mut self) {
        if self.watch.is_none()
            && let Some(flag) = self.flag_number
        {
            // A stream uses its watch once in each such run of requests, so a run counts as one.
            self.watch = self.neighbourhood.contend_for_watch(&mut self.watch_contender, flag + 1);
        }
        if let Some((watch, _)) = self.watch {
            watch.clear_if_closed();
        }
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
    #[inline]
    pub fn record(&self) -> *mut u8 {
        self.room.record
    }

    /// Sends the first `len` bytes.
    #[inline(always)]
    pub fn commit(self, len: usize) {
        assert!(len <= self.len, "a record is longer than its slot");
        let Self { sender, room: Room { ring, mailbox, .. }, neighbour, class, .. } = self;
        match ring {
            Ring::Lane(writer) => sender.commit_to_lane(writer, class, len, self.len),
            Ring::Inbox(claim) => {
                claim.commit(len);
                sender.count_towards_lane(neighbour, class, len);
            }
        }
        sender.wake(mailbox, neighbour, class);
    }
}
