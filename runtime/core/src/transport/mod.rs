//! Moving records and bytes between ranks, within bounds.
//!
//! A neighbour is reached through [`shm`], and any other rank through a channel of [`net`]. Nothing
//! here knows what a record means: arrivals are handed to the caller, with no lock held. An
//! operation that finds no room does as its [`WhenFull`] says.

mod deferred;
mod doorbell;
pub mod net;
mod order;
mod place;
mod private;
pub mod record;
mod shm;
mod watch;

use bytemuck::Pod;
use gasline_conduit::Atomic;
use gasline_pshm::{Class, InPlaceReply, Neighbourhood, Reasons, Record, copy};

use self::deferred::{Deferred, Request};
pub(crate) use self::doorbell::Doorbell;
use self::net::{Channels, Net, Network};
pub(crate) use self::order::{Handling, Mark};
pub(crate) use self::place::Place;
use self::record::{Encoded, Endpoints, Envelope, Header, OwnedRecord, Topic};
pub(crate) use self::shm::{Reservation, Shm};
use crate::event::WhenFull;
use crate::memory::{Regions, Unmaps, apply_atomic};
use crate::platform::Platform;
use crate::sync::leak;
use crate::thread::Thread;
use crate::topology::{Places, Topology};
use crate::{Error, Rank, Result};

/// The deferred requests that one poll runs.
const DEFERRED_BATCH: usize = 64;

pub(crate) struct Transport {
    pub rank: Rank,
    pub topology: &'static Topology,
    /// A part of that which every send uses.
    pub places: Places<'static>,
    pub regions: &'static Regions,
    pub platform: &'static dyn Platform,
    pub doorbell: &'static Doorbell,
    pub shm: Shm,
    pub net: Net,
    deferred: Deferred,
}

/// Where a message goes.
#[derive(Clone, Copy)]
pub(crate) struct Destination {
    pub rank: Rank,
    pub class: Class,
    pub endpoints: Endpoints,
    /// None for the calling thread's own. A reply goes back the way that its request came.
    pub channel: Option<usize>,
}

/// How soon a control message must leave for the network.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Urgency {
    Now,
    /// Its sender may follow it with many like it, so it can be packed as a request can.
    InBurst,
}

/// An active message that has arrived. The record is the receiver's until it returns.
pub(crate) struct Arrival {
    pub record: Record,
    pub class: Class,
    pub channel: Option<usize>,
    /// Where a small reply may go, if the requester polls its own request's line.
    pub in_place: Option<InPlaceReply>,
}

impl Transport {
    pub fn new(
        topology: Topology,
        pshm: Neighbourhood,
        network: Network,
        platform: &'static dyn Platform,
    ) -> Self {
        let rank = topology.rank;
        let topology = leak(topology);
        let pshm = leak(pshm);
        let regions = leak(Regions::new(rank));
        let doorbell: &Doorbell = leak(Doorbell::new(pshm));
        let unmaps = leak(Unmaps::new(|| doorbell.wake_if_asleep()));
        let context = net::Context { topology, regions, pshm, doorbell, platform, unmaps };
        let net = Net::new(network, context);
        let shm = Shm::new(pshm, doorbell);
        let deferred = Deferred::default();
        let places = topology.places();
        Self { rank, topology, places, regions, platform, doorbell, shm, net, deferred }
    }

    /// Where a request to `rank` goes.
    #[inline]
    pub fn destination(&self, call: &'static str, rank: Rank) -> Result<Destination> {
        self.places.check(call, rank)?;
        Ok(Destination { rank, class: Class::Request, endpoints: Endpoints::FIRST, channel: None })
    }

    /// Changes a flag of `rank` that is mapped here, and wakes that rank.
    ///
    /// # Safety
    /// The flag is aligned, and changed by atomics only.
    #[inline]
    pub unsafe fn signal_mapped(&self, rank: Rank, flag: *mut u8, atomic: Atomic) {
        // SAFETY: the caller's promise.
        unsafe { apply_atomic(flag, atomic) };
        self.wake_for_write(rank);
    }

    /// Follows a store to the memory of `rank`, for which it may be waiting.
    #[inline]
    pub fn wake_for_write(&self, rank: Rank) {
        if let Some(neighbour) = self.topology.neighbour(rank) {
            self.shm.pshm.wake(neighbour, Reasons::SIGNAL);
        }
    }

    /// Sends an active message. A reply must not be given [`WhenFull::Wait`].
    #[inline(always)]
    pub fn send(
        &'static self,
        to: Destination,
        message: Encoded<'_>,
        when_full: WhenFull<'_>,
    ) -> Result<()> {
        self.send_to(self.places.of(to.rank), to, message, when_full)
    }

    /// The same, given the target's `place` among the neighbours.
    #[inline(always)]
    pub fn send_to(
        &'static self,
        place: Option<usize>,
        to: Destination,
        message: Encoded<'_>,
        when_full: WhenFull<'_>,
    ) -> Result<()> {
        // A call that is not inlined borrows copies, so that the values themselves can stay in registers.
        let Some(place) = place else {
            return self.send_far(to.rank, to.channel, to.class, &{ message }, &{ when_full });
        };
        if !self.shm.try_send_message(place, to.class, message) {
            return self.send_when_full(place, to.class, &{ message }, &{ when_full });
        }
        self.note_sent(to);
        Ok(())
    }

    /// For a message that has found no room at a neighbour.
    #[cold]
    #[inline(never)]
    fn send_when_full(
        &'static self,
        place: usize,
        class: Class,
        message: &Encoded<'_>,
        &when_full: &WhenFull<'_>,
    ) -> Result<()> {
        match when_full {
            WhenFull::Refuse => return Err(Error::WouldBlock),
            WhenFull::Wait(waiter) => self.shm.wait_to_send(place, message, waiter),
            WhenFull::Queue => self.shm.add_to_backlog(place, class, message.to_vec()),
        }
        if class == Class::Reply {
            self.pause(self.topology.neighbours[place], 0);
        }
        Ok(())
    }

    /// Follows a message that has gone into a neighbour's ring. With no thread to flush a backlog of
    /// replies, that neighbour's requests stop before there would be one.
    #[inline(always)]
    pub fn note_sent(&self, to: Destination) {
        if to.class == Class::Reply
            && !self.doorbell.has_thread()
            && let Some(place) = self.places.of(to.rank)
            && !self.shm.has_room_for_replies(place)
        {
            self.pause(to.rank, 0);
        }
    }

    #[inline(never)]
    fn send_far(
        &'static self,
        rank: Rank,
        channel: Option<usize>,
        class: Class,
        message: &Encoded<'_>,
        &when_full: &WhenFull<'_>,
    ) -> Result<()> {
        let channel = self.net.channel_or_home(channel);
        if !self.net.send_message(rank, channel, class, message, when_full)? {
            self.pause(rank, 1 << channel);
        }
        Ok(())
    }

    /// Writes a reply that fits one line over its request, which came from `rank`.
    #[inline(always)]
    pub fn reply_in_place(&self, rank: Rank, line: InPlaceReply, message: Encoded<'_>) {
        line.send(
            message.len(),
            #[inline(always)]
            // SAFETY: the line has checked that it has room for that length.
            move |record| unsafe { message.write(record) },
        );
        if let Some(place) = self.places.of(rank) {
            self.shm.pshm.wake(place, Reasons::of(Class::Reply));
        }
    }

    /// Whether a record of `len` bytes could be sent at once.
    #[inline(always)]
    pub fn has_room(&'static self, to: Destination, len: usize) -> bool {
        match self.places.of(to.rank) {
            Some(place) => self.shm.has_room(place, to.class, len),
            None => self.net.has_credit(to.rank, self.net.channel_or_home(to.channel), to.class),
        }
    }

    /// For a call that has work to do before it sends, and cannot undo it: if the call may be refused,
    /// it is refused now. Returns what the send is to do if the room has gone by then.
    #[inline(always)]
    pub fn refuse_now_or_never<'a>(
        &'static self,
        to: Destination,
        len: usize,
        when_full: WhenFull<'a>,
    ) -> Result<WhenFull<'a>> {
        match when_full {
            WhenFull::Refuse if self.has_room(to, len) => Ok(WhenFull::Queue),
            WhenFull::Refuse => Err(Error::WouldBlock),
            other => Ok(other),
        }
    }

    /// Sends a control message, or queues it. Its payload will be aligned to 16 bytes if the
    /// size of `head` is a multiple of that.
    #[inline(always)]
    pub fn send_control<H: Pod>(
        &'static self,
        rank: Rank,
        topic: Topic,
        head: H,
        payload: &[u8],
        urgency: Urgency,
    ) {
        let envelope = Envelope::new(topic, self.rank);
        let offset = size_of::<Envelope>() + size_of::<H>();
        let place = self.topology.neighbour(rank);
        // SAFETY: the ring gives room for the length asked.
        let fill = move |record: *mut u8| unsafe {
            copy(record.add(offset), payload.as_ptr(), payload.len());
            record.add(size_of::<Envelope>()).cast::<H>().write_unaligned(head);
            record.cast::<Envelope>().write(envelope);
        };
        let thread = Thread::current();
        let len = offset + payload.len();
        if !place.is_some_and(|place| self.shm.try_send(thread, place, Class::System, len, fill)) {
            self.queue_control(rank, envelope, head, payload, urgency);
        }
    }

    /// For a rank that is far, or a neighbour that has no room.
    #[inline(never)]
    fn queue_control<H: Pod>(
        &'static self,
        rank: Rank,
        envelope: Envelope,
        head: H,
        payload: &[u8],
        urgency: Urgency,
    ) {
        let parts = [bytemuck::bytes_of(&envelope), bytemuck::bytes_of(&head), payload];
        match self.topology.neighbour(rank) {
            Some(place) => self.shm.add_to_backlog(place, Class::System, parts.concat()),
            None => self.net.send_control(rank, parts, urgency),
        }
    }

    /// Sets the requests of `rank` aside until it has room for replies, in its rings and on `channels`.
    #[cold]
    pub fn pause(&self, rank: Rank, channels: u64) {
        self.deferred.pause(rank, channels, |rank, is_paused| self.tell_paused(rank, is_paused));
        self.doorbell.wake_for_retry();
    }

    fn tell_paused(&self, rank: Rank, is_paused: bool) {
        if let Some(place) = self.topology.neighbour(rank) {
            self.shm.pshm.pause_requests(place, is_paused);
        }
    }

    /// Sets a record aside if it is a request of a peer that is paused.
    #[inline(always)]
    fn is_deferred(&self, class: Class, record: Record, channel: Option<usize>) -> bool {
        class == Class::Request && self.deferred.is_active() && self.defer(record, channel)
    }

    #[cold]
    fn defer(&self, record: Record, channel: Option<usize>) -> bool {
        // SAFETY: the record is whole, and ours until it has been delivered.
        let bytes = unsafe { std::slice::from_raw_parts(record.bytes, record.len) };
        let source = Header::of(bytes).source();
        self.deferred.defer(source, || {
            channel.inspect(|channel| self.net.withhold_credit(*channel, bytes));
            Request { record: OwnedRecord::new(bytes), channel }
        })
    }

    /// Gives `handle` a batch of the requests or replies in this rank's rings, or with `just_one`
    /// the first of each ring. Returns whether there were any.
    #[inline(always)]
    pub fn receive_near(&self, class: Class, just_one: bool, handle: impl Fn(Arrival)) -> bool {
        self.shm.pshm.receive(
            class,
            #[inline(always)]
            |record, in_place| {
                if !self.is_deferred(class, record, None) {
                    handle(Arrival { record, class, channel: None, in_place });
                }
                !just_one
            },
        )
    }

    /// The same for those that have come on `channel`.
    pub fn receive_far(&self, channel: usize, class: Class, handle: impl Fn(Arrival)) -> bool {
        self.net.take_arrivals(channel, class, |record| {
            if !self.is_deferred(class, record, Some(channel)) {
                handle(Arrival { record, class, channel: Some(channel), in_place: None });
            }
        })
    }

    /// The same for the requests of peers that are no longer paused.
    pub fn receive_deferred(&self, handle: impl Fn(Arrival)) -> bool {
        let run = |Request { mut record, channel }| {
            channel.inspect(|channel| self.net.repay_credit(*channel, record.bytes()));
            handle(Arrival {
                record: record.get(),
                class: Class::Request,
                channel,
                in_place: None,
            });
        };
        let run_one = |_: &usize| self.deferred.run_one(|rank, to| self.tell_paused(rank, to), run);
        self.deferred.has_runnable() && (0..DEFERRED_BATCH).take_while(run_one).count() > 0
    }

    /// Gives `handle` the control messages in this rank's rings, and serves neighbours' streams.
    #[inline(always)]
    pub fn receive_control_near(&self, just_one: bool, handle: impl Fn(Envelope, &[u8])) -> bool {
        self.shm.pshm.receive(Class::System, |record, _| {
            // SAFETY: a neighbour wrote the record, and it is ours until this returns.
            match unsafe { Envelope::open(record) } {
                (envelope, frame) if envelope.topic() == Some(Topic::Stream) => {
                    self.net.receive_frame(envelope.source(), frame);
                }
                (envelope, body) => handle(envelope, body),
            }
            !just_one
        })
    }

    /// Gives `handle` the control messages that have come on `channel`.
    pub fn receive_control_far(&self, channel: usize, handle: impl Fn(Envelope, &[u8])) -> bool {
        self.net.take_arrivals(channel, Class::System, |record| {
            // SAFETY: the record was checked as it arrived, and is ours until this returns.
            let (envelope, body) = unsafe { Envelope::open(record) };
            handle(envelope, body);
        })
    }

    /// Whether a backlog or a paused peer waits for room, which rings no doorbell when it comes.
    #[inline]
    pub fn needs_retry(&self) -> bool {
        self.shm.has_backlog() | self.deferred.is_active()
    }

    /// Returns whether any of that got further.
    pub fn retry(&'static self, thread: &Thread) -> bool {
        let has_room = |rank, channels| {
            self.topology.neighbour(rank).is_none_or(|at| self.shm.has_room_for_replies(at))
                && Channels(channels).all(|at| self.net.has_credit(rank, at, Class::Reply))
        };
        let tell = |rank, is_paused| self.tell_paused(rank, is_paused);
        (self.shm.has_backlog() && self.shm.flush_backlog(thread))
            | (self.deferred.is_active() && self.deferred.resume(has_room, tell))
    }

    /// Whether a request or a reply is waiting for a poll to run its handler.
    pub fn has_messages(&self) -> bool {
        self.has_messages_in(|_| true)
    }

    /// The same, leaving out rings that another thread is already reading.
    pub fn has_unclaimed_messages(&self) -> bool {
        self.has_messages_in(|class| !self.shm.pshm.is_receiving(class))
    }

    fn has_messages_in(&self, counts: impl Fn(Class) -> bool) -> bool {
        let in_rings = |class| self.shm.pshm.has_records(class) && counts(class);
        (in_rings(Class::Request) || in_rings(Class::Reply))
            || self.net.with_messages().0 != 0
            || self.deferred.has_runnable()
    }

    /// Whether every message of the class that has come has been handled, on whatever thread.
    pub fn is_drained(&self, class: Class) -> bool {
        // A request moves to the deferred ones before it leaves the others, so those come last.
        self.shm.pshm.is_drained(class)
            && self.net.is_drained(class)
            && (class != Class::Request || self.deferred.is_drained())
    }

    /// The lines of a hang report.
    pub fn waiting_for(&self) -> Vec<String> {
        let mut lines = self.net.waiting_for();
        let mut rings = self.shm.waiting_for();
        rings.sort_unstable();
        rings.dedup();
        lines.extend(rings.into_iter().map(|(what, place)| {
            format!("waiting for room for {what} at rank {}", self.topology.neighbours[place])
        }));
        let paused = self.deferred.paused().into_iter();
        lines.extend(paused.map(|rank| format!("waiting for rank {rank} to poll for its replies")));
        lines
    }
}
