//! Negotiated payloads: a sender is first told how much it may send, and writes that afterwards.
//!
//! A Medium's payload is written where its handler will read it, if there is room there at once. Any
//! other is written in the sender's own buffer or in its thread's, and the commit is an ordinary send.

use gasline_pshm::{Class, MAX_IN_PLACE_REPLY, MAX_LANE_RECORD};

use super::ActiveMessages;
use super::buffers::Buffers;
use super::dispatch::Token;
use super::long::Long;
use super::send::when_full;
use crate::event::{Local, Mode, Waiter, WhenFull};
use crate::memory::EndpointPair;
use crate::thread::{Context, Thread};
use crate::transport::Destination;
use crate::transport::record::{
    Encoded, Endpoints, Header, Kind, MAX_LONG, MAX_MEDIUM, Message, check_sizes, payload_offset,
};
use crate::{Error, Rank, Result};

/// The largest payload that a lane is sure to take. A sender that would accept this much gets no more.
const MAX_IN_LANE: usize = MAX_LANE_RECORD / 1024 * 1024;

/// Who a negotiated message is for.
///
/// ```
/// # use gasline_core::raw::*;
/// # let runtime = Runtime::init(&Config::default())?;
/// let nobody = Recipient::Rank(runtime.size());
/// assert!(runtime.negotiate(nobody, Negotiation::new(Kind::Medium, 0, 8..=8)).is_err());
/// # runtime.finish()?;
/// # Ok::<(), gasline_core::Error>(())
/// ```
///
/// # Errors
///
/// A rank that does not exist gives [`RankOutOfRange`](crate::Error::RankOutOfRange), and a requester
/// fails as a reply to its token would.
#[derive(Debug)]
#[non_exhaustive]
pub enum Recipient<'a> {
    /// It is a request to this rank.
    Rank(Rank),
    /// It is a request between these endpoints.
    Pair(EndpointPair),
    /// It is the reply to this request.
    Requester(&'a mut Token),
}

/// What a sender asks for.
///
/// ```
/// # use gasline_core::raw::*;
/// # let runtime = Runtime::init(&Config::default())?;
/// let wanted = Negotiation::new(Kind::Medium, 2, 100..=usize::MAX);
/// let message = runtime.negotiate(Recipient::Rank(0), wanted)?;
/// assert!((100..=MAX_MEDIUM).contains(&message.buffer().len()));
/// # drop(message);
/// # runtime.finish()?;
/// # Ok::<(), gasline_core::Error>(())
/// ```
///
/// # Errors
///
/// It is refused with [`PayloadTooLarge`](crate::Error::PayloadTooLarge) if its least size is over
/// the limit, and with [`TooManyArguments`](crate::Error::TooManyArguments) if its arguments are.
#[derive(Debug)]
#[non_exhaustive]
pub struct Negotiation {
    /// `Medium` or `Long`.
    pub kind: Kind,
    /// The number of arguments.
    pub args: usize,
    /// The sizes of payload that will do.
    pub sizes: std::ops::RangeInclusive<usize>,
    /// The sender's own buffer, or null to be given one.
    pub buffer: *mut u8,
    /// What to do when there is no room.
    pub mode: Mode,
}

impl Negotiation {
    /// One that waits for room, and is given a buffer.
    #[inline]
    pub fn new(kind: Kind, args: usize, sizes: std::ops::RangeInclusive<usize>) -> Self {
        Self { kind, args, sizes, buffer: std::ptr::null_mut(), mode: Mode::Wait }
    }
}

/// A message whose size has been settled. Until it is committed, or cancelled by a drop, its thread
/// makes no other call that communicates.
///
/// ```
/// # use gasline_core::raw::*;
/// # use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
/// # static RECEIVED: AtomicUsize = AtomicUsize::new(0);
/// # fn count(_: *const (), _: &mut Token, _: &[u32], _: *mut u8, len: usize) {
/// #     RECEIVED.fetch_add(len, SeqCst);
/// # }
/// # let runtime = Runtime::init(&Config::default())?;
/// # unsafe { runtime.register(128, Handler { run: count, context: std::ptr::null() }) }?;
/// // Handler 128 adds the length of each payload to `RECEIVED`.
/// let wanted = Negotiation::new(Kind::Medium, 0, 5..=1000);
/// let mut message = runtime.negotiate(Recipient::Rank(runtime.rank()), wanted)?;
/// // SAFETY: the buffer is the runtime's, and has the least size that was asked for.
/// unsafe {
///     message.buffer().cast::<u8>().copy_from(b"hello".as_ptr(), 5);
///     message.commit(128, &[], 5, 0, Local::Now, Mode::Wait)?;
/// }
/// assert_eq!(RECEIVED.load(SeqCst), 5);
/// # drop(message);
/// # runtime.finish()?;
/// # Ok::<(), gasline_core::Error>(())
/// ```
///
/// # Errors
///
/// A commit fails if the length or the arguments are not as negotiated, or if a Long would land
/// outside its segment. With [`Mode::Immediate`] it may give
/// [`WouldBlock`](crate::Error::WouldBlock).
pub struct Negotiated<'a> {
    am: &'static ActiveMessages,
    waiter: &'static dyn Waiter,
    to: Destination,
    token: Option<&'a mut Token>,
    kind: Kind,
    args: usize,
    mode: Mode,
    buffer: *mut u8,
    size: usize,
    /// None once the message has been sent.
    holding: Option<Holding>,
}

/// What the payload is written in.
#[derive(Clone, Copy, PartialEq)]
enum Room {
    /// Its record, in a neighbour's ring. The thread's buffers hold the reservation.
    Ring,
    /// Its record, in the thread's buffer for messages to this rank itself.
    Own,
    /// The thread's buffer for payloads.
    Thread,
    /// The sender's own buffer.
    Client,
}

/// Keeps a thread in [`Context::Prepared`], and its room reserved.
struct Holding {
    thread: &'static Thread,
    buffers: &'static Buffers,
    room: Room,
    outer: Context,
}

impl Holding {
    #[inline]
    fn new(thread: &'static Thread, buffers: &'static Buffers, room: Room) -> Self {
        Self { thread, buffers, room, outer: thread.context.replace(Context::Prepared) }
    }

    /// Lets the thread communicate again, and leaves any reservation to the caller.
    #[inline]
    fn end(self) {
        self.thread.context.set(self.outer);
        std::mem::forget(self);
    }
}

impl Drop for Holding {
    fn drop(&mut self) {
        self.buffers.reservation.set(None);
        self.thread.context.set(self.outer);
    }
}

#[cold]
fn invalid(cause: std::fmt::Arguments<'_>) -> Error {
    Error::invalid(cause.to_string())
}

impl ActiveMessages {
    #[inline(always)]
    pub fn negotiate<'a>(
        &'static self,
        to: Recipient<'a>,
        Negotiation { kind, args, sizes, mut buffer, mode }: Negotiation,
        waiter: &'static dyn Waiter,
    ) -> Result<Negotiated<'a>> {
        let (to, token) = match to {
            Recipient::Rank(rank) => (self.for_request("prepare request", rank.into())?, None),
            Recipient::Pair(pair) => (self.for_request("prepare request", pair)?, None),
            Recipient::Requester(token) => (self.for_reply("prepare reply", token)?, Some(token)),
        };
        let (least, most) = sizes.into_inner();
        let limit = if kind == Kind::Long && !buffer.is_null() { MAX_LONG } else { MAX_MEDIUM };
        check_sizes("prepare", args, least, limit)?;
        if most < least {
            return Err(invalid(format_args!(
                "prepare: the least payload, {} bytes, is above the most, {}",
                { least },
                { most }
            )));
        }
        let thread = Thread::current();
        let buffers = self.buffers(thread);
        let mut size = most.min(limit);
        let mut room = if buffer.is_null() { Room::Thread } else { Room::Client };
        if buffer.is_null() && kind != Kind::Long && to.endpoints == Endpoints::FIRST {
            if to.rank == self.rank {
                if let Some(record) = buffers.reserve_own(to.class) {
                    buffer = record.wrapping_add(payload_offset(args, size));
                    room = Room::Own;
                }
            } else if let Some(place) = self.places.of(to.rank) {
                let in_ring = if least <= MAX_IN_LANE { size.min(MAX_IN_LANE) } else { size };
                let offset = payload_offset(args, in_ring);
                // The reader polls a record's first line, so that is better written all at once.
                if offset + in_ring > MAX_IN_PLACE_REPLY
                    && let Some(it) = self.transport.shm.reserve(place, to.class, offset + in_ring)
                {
                    buffer = it.slot.record().wrapping_add(offset);
                    size = in_ring;
                    room = Room::Ring;
                    buffers.reservation.set(Some(it));
                }
            }
        }
        if let Room::Thread | Room::Client = room {
            if buffer.is_null() {
                buffer = buffers.payload(to.class);
            }
            if kind != Kind::Long {
                let len = payload_offset(args, size) + size;
                self.transport.refuse_now_or_never(to, len, WhenFull::new(mode, waiter))?;
            }
        }
        let holding = Some(Holding::new(thread, buffers, room));
        Ok(Negotiated { am: self, waiter, to, token, kind, args, mode, buffer, size, holding })
    }
}

impl Negotiated<'_> {
    /// Where the payload is to be written, and the most that it may be.
    #[inline]
    pub fn buffer(&self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(self.buffer, self.size)
    }

    /// Sends the first `len` bytes, for a Long to `address`. After [`Error::WouldBlock`] it may be
    /// committed again. `local` matters only for a Long from the sender's own buffer.
    ///
    /// # Safety
    /// The sender's own buffer is readable until local completion. For a Long, the owner of the
    /// target range expects it to change.
    #[inline(always)]
    pub unsafe fn commit(
        &mut self,
        handler: u8,
        args: &[u32],
        len: usize,
        address: usize,
        local: Local<'_>,
        mode: Mode,
    ) -> Result<()> {
        check_sizes("commit", args.len(), len, self.size)?;
        if args.len() != self.args {
            return Err(invalid(format_args!(
                "commit: {} arguments were given, but {} were prepared",
                args.len(),
                self.args
            )));
        }
        let Some(holding) = self.holding.take() else {
            return Err(invalid(format_args!("commit: the message has been sent already")));
        };
        let Holding { thread, buffers, room, .. } = holding;
        holding.end();
        let am = self.am;
        if let Room::Ring | Room::Own = room {
            let offset = payload_offset(args.len(), self.size);
            let header = Header::new(am.rank, handler, Kind::Medium as u8, args.len(), offset);
            if room == Room::Own {
                // SAFETY: the buffer is at that offset in the thread's room.
                unsafe { am.commit_own(thread, buffers, self.to.class, header, args, len) };
            } else if let Some(reservation) = buffers.reservation.take() {
                // SAFETY: the slot has room for the header and the arguments before the payload.
                unsafe { Encoded { header, args, payload: &[] }.write(reservation.slot.record()) };
                reservation.commit(offset + len);
                am.transport.note_sent(self.to);
            }
        } else {
            // SAFETY: the buffer has `size` bytes.
            let payload = Some(unsafe { std::slice::from_raw_parts(self.buffer, len) });
            let local = if room == Room::Client { local } else { Local::Now };
            let long = Long { message: Message { handler, args, payload }, address, local, mode };
            // SAFETY: the caller's promise; and the thread's buffer is read before this returns.
            if let Err(error) = unsafe { self.send_from_buffer(long) } {
                self.holding = Some(Holding::new(thread, buffers, room));
                return Err(error);
            }
        }
        if let Some(token) = &mut self.token {
            token.may_reply = false;
        }
        if self.to.class == Class::Request {
            let mode = if self.mode == Mode::Wait { mode } else { self.mode };
            self.waiter.count_request(mode, if self.kind == Kind::Long { 0 } else { len });
        }
        Ok(())
    }

    /// A Medium uses only the message and the mode.
    #[inline(never)]
    unsafe fn send_from_buffer(&mut self, long: Long<'_>) -> Result<()> {
        let Self { am, waiter, to, .. } = *self;
        if self.kind == Kind::Long {
            // SAFETY: the caller's promise.
            return unsafe { am.send_long(to, long, waiter) };
        }
        let when_full = match (self.mode, long.mode) {
            // There was room when it was prepared, and it may neither wait nor be refused.
            (Mode::Immediate, Mode::Wait) => WhenFull::Queue,
            _ => when_full(to.class, long.mode, waiter),
        };
        let message = long.message.encode(am.rank);
        match &mut self.token {
            Some(token) => am.send_reply(token, to, message, when_full),
            None => am.send(to, message, when_full),
        }
    }
}

/// A Medium that waits for its payload. Until it is committed, or cancelled by a drop, its thread
/// makes no other call that communicates.
///
/// ```
/// # use gasline_core::raw::*;
/// # use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
/// # static RECEIVED: AtomicUsize = AtomicUsize::new(0);
/// # fn count(_: *const (), _: &mut Token, _: &[u32], _: *mut u8, len: usize) {
/// #     RECEIVED.fetch_add(len, SeqCst);
/// # }
/// # let runtime = Runtime::init(&Config::default())?;
/// # unsafe { runtime.register(128, Handler { run: count, context: std::ptr::null() }) }?;
/// // Handler 128 adds the length of each payload to `RECEIVED`.
/// let mut message = runtime.prepare_request(runtime.rank(), 0, (5, 1000), Mode::Wait)?;
/// message.payload()[..5].copy_from_slice(b"hello");
/// message.commit(128, &[], 5)?;
/// assert_eq!(RECEIVED.load(SeqCst), 5);
/// # runtime.finish()?;
/// # Ok::<(), gasline_core::Error>(())
/// ```
///
/// # Errors
///
/// Preparing one fails if its least size is over the limit, and a commit if the length or the
/// arguments are not as prepared. With [`Mode::Immediate`], either may give
/// [`WouldBlock`](crate::Error::WouldBlock).
pub struct Prepared<'a>(pub(crate) Negotiated<'a>);

impl Prepared<'_> {
    /// The room for the payload, aligned to 16 bytes and holding anything.
    pub fn payload(&mut self) -> &mut [u8] {
        // SAFETY: the room is the runtime's, and nothing else touches it until the commit.
        unsafe { &mut *self.0.buffer() }
    }

    /// Whether a commit would find room at once.
    pub fn has_room(&self) -> bool {
        let Negotiated { am, to, args, size, ref holding, .. } = self.0;
        holding.as_ref().is_some_and(|holding| holding.room != Room::Thread)
            || am.transport.has_room(to, payload_offset(args, size) + size)
    }

    /// Sends the first `len` bytes. It waits for room only if it was prepared with [`Mode::Wait`].
    pub fn commit(mut self, handler: u8, args: &[u32], len: usize) -> Result<()> {
        super::check_unreserved("commit", handler)?;
        // SAFETY: it is a Medium in the runtime's memory.
        unsafe { self.0.commit(handler, args, len, 0, Local::Now, Mode::Wait) }
    }
}
