//! The bytes of a message, which are the same in shared memory and on a network.
//!
//! A record always starts 8 bytes past a multiple of 16, so that its payload is aligned to 16. An
//! active message's is a [`Header`], the arguments, padding and the payload; a Long's payload is its
//! address and length. A control message's is an [`Envelope`] and what its topic calls for.

use bytemuck::{Pod, Zeroable};
use gasline_pshm::{Record, copy};
use smallvec::{SmallVec, smallvec};

use crate::memory::Endpoint;
use crate::{Error, Rank, Result};

/// The most arguments that a message takes.
pub const MAX_ARGS: usize = 16;
/// The largest payload of a Medium.
pub const MAX_MEDIUM: usize = 64 << 10;
/// The largest payload of a Long.
pub const MAX_LONG: usize = 1 << 30;

const HEADER: usize = size_of::<Header>();

/// In a header, in place of a [`Kind`]: a Medium that reports a put's arrival to its target.
pub(crate) const PEER_COMPLETION: u8 = 3;

/// In a header, with the kind: the last argument is not the client's, but names the message's
/// endpoints. Any other message is between endpoints 0.
const NAMES_ENDPOINTS: u8 = 0x80;

/// Room for a message's arguments and that one.
pub(crate) type ArgsWithEndpoints = [u32; MAX_ARGS + 1];

/// The endpoints that a message goes between.
#[repr(C)]
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
pub(crate) struct Endpoints {
    pub source: Endpoint,
    pub target: Endpoint,
}

impl Endpoints {
    pub const FIRST: Self = Self { source: 0, target: 0 };
}

/// What a message carries besides its arguments.
///
/// ```
/// # use gasline_core::raw::*;
/// let check: HandlerFn = |_, token, _, _, _| assert_eq!(token.kind(), Kind::Short);
/// # let runtime = Runtime::init(&Config::default())?;
/// # unsafe { runtime.register(128, Handler { run: check, context: std::ptr::null() }) }?;
/// runtime.request(0, Message { handler: 128, args: &[], payload: None }, Mode::Wait)?;
/// # runtime.finish()?;
/// # Ok::<(), gasline_core::Error>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Kind {
    /// Nothing.
    Short,
    /// A payload in the runtime's memory, aligned to 16 bytes, that lasts until the handler returns.
    Medium,
    /// A payload in the target's segment.
    Long,
}

/// An active message.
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
/// let message = Message { handler: 128, args: &[1, 2], payload: Some(b"hello") };
/// runtime.request(runtime.rank(), message, Mode::Wait)?;
/// assert_eq!(RECEIVED.load(SeqCst), 5);
/// # runtime.finish()?;
/// # Ok::<(), gasline_core::Error>(())
/// ```
///
/// # Errors
///
/// Sending one gives [`TooManyArguments`](crate::Error::TooManyArguments) past [`MAX_ARGS`], and
/// [`PayloadTooLarge`](crate::Error::PayloadTooLarge) past [`MAX_MEDIUM`] or, for a Long,
/// [`MAX_LONG`].
#[derive(Debug, Clone, Copy)]
pub struct Message<'a> {
    /// The index of the handler on the target.
    pub handler: u8,
    /// At most [`MAX_ARGS`].
    pub args: &'a [u32],
    /// None for a Short.
    pub payload: Option<&'a [u8]>,
}

/// One word, made in a register. If it were stored by field and then loaded whole, the load would
/// wait for the previous message's cache line.
#[repr(transparent)]
#[derive(Debug, Clone, Copy, Pod, Zeroable)]
pub(crate) struct Header(u64);

impl Header {
    #[inline(always)]
    pub fn new(source: Rank, handler: u8, kind: u8, args: usize, payload_offset: usize) -> Self {
        let shape = u32::from(handler)
            | u32::from(kind) << 8
            | (args as u32) << 16
            | (payload_offset as u32) << 24;
        Self(u64::from(shape) | u64::from(source) << 32)
    }

    #[inline]
    pub fn of(record: &[u8]) -> Self {
        bytemuck::pod_read_unaligned(&record[..HEADER])
    }

    #[inline]
    pub fn source(self) -> Rank {
        (self.0 >> 32) as Rank
    }

    #[inline]
    pub fn handler(self) -> u8 {
        self.0 as u8
    }

    #[inline]
    pub fn kind(self) -> u8 {
        (self.0 >> 8) as u8 & !NAMES_ENDPOINTS
    }

    #[inline]
    pub fn names_endpoints(self) -> bool {
        (self.0 >> 8) as u8 & NAMES_ENDPOINTS != 0
    }

    #[inline]
    pub fn args(self) -> usize {
        usize::from((self.0 >> 16) as u8)
    }

    #[inline]
    pub fn payload_offset(self) -> usize {
        usize::from((self.0 >> 24) as u8)
    }
}

/// A message that is ready to be copied.
#[derive(Clone, Copy)]
pub(crate) struct Encoded<'a> {
    pub header: Header,
    pub args: &'a [u32],
    pub payload: &'a [u8],
}

/// A large payload starts on a cache line, where it copies faster.
#[inline]
pub(crate) fn payload_offset(args: usize, len: usize) -> usize {
    let mask = if len >= 256 { 63 } else { 15 };
    ((8 + HEADER + 4 * args + mask) & !mask) - 8
}

impl<'a> Message<'a> {
    #[inline(always)]
    pub(crate) fn check(&self, call: &'static str, limit: usize) -> Result<()> {
        check_sizes(call, self.args.len(), self.payload.map_or(0, <[u8]>::len), limit)
    }

    #[inline(always)]
    pub(crate) fn encode(&self, source: Rank) -> Encoded<'a> {
        let kind = if self.payload.is_some() { Kind::Medium } else { Kind::Short };
        self.encode_as(source, kind as u8, self.payload.unwrap_or_default())
    }

    /// The record that announces a Long whose payload is at `place`: an address and a length.
    #[inline]
    pub(crate) fn encode_long(&self, source: Rank, place: &'a [u64; 2]) -> Encoded<'a> {
        self.encode_as(source, Kind::Long as u8, bytemuck::bytes_of(place))
    }

    #[inline(always)]
    pub(crate) fn encode_as(&self, source: Rank, kind: u8, payload: &'a [u8]) -> Encoded<'a> {
        let Self { handler, args, .. } = *self;
        let offset = payload_offset(args.len(), payload.len());
        Encoded { header: Header::new(source, handler, kind, args.len(), offset), args, payload }
    }
}

#[inline(always)]
pub(crate) fn check_sizes(call: &'static str, args: usize, len: usize, limit: usize) -> Result<()> {
    if args > MAX_ARGS {
        return Err(Error::TooManyArguments { call: call.into(), count: args, limit: MAX_ARGS });
    }
    if len > limit {
        return Err(Error::PayloadTooLarge { call: call.into(), len, limit });
    }
    Ok(())
}

impl<'a> Encoded<'a> {
    /// The same message, between these endpoints.
    pub fn between(self, endpoints: Endpoints, room: &'a mut ArgsWithEndpoints) -> Self {
        if endpoints == Endpoints::FIRST {
            return self;
        }
        let args = &mut room[..=self.args.len()];
        args[..self.args.len()].copy_from_slice(self.args);
        args[self.args.len()] = bytemuck::cast(endpoints);
        let message = Message { handler: self.header.handler(), args, payload: None };
        message.encode_as(self.header.source(), self.header.kind() | NAMES_ENDPOINTS, self.payload)
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.header.payload_offset() + self.payload.len()
    }

    /// # Safety
    /// `record` is writable for [`len`](Self::len) bytes.
    #[inline(always)]
    pub unsafe fn write(&self, record: *mut u8) {
        // SAFETY: all three parts lie within `len`.
        unsafe {
            // The receiver is polling the first line, so that is written last and all at once.
            let payload = record.add(self.header.payload_offset());
            if !self.payload.is_empty() {
                copy(payload, self.payload.as_ptr(), self.payload.len());
            }
            if !self.args.is_empty() {
                copy(record.add(HEADER), self.args.as_ptr().cast(), size_of_val(self.args));
            }
            record.cast::<Header>().write_unaligned(self.header);
        }
    }

    /// The same, and zeroes the padding, so that no stale byte leaves the process.
    ///
    /// # Safety
    /// As for [`write`](Self::write).
    #[inline(always)]
    pub unsafe fn write_padded(&self, record: *mut u8) {
        let start = HEADER + size_of_val(self.args);
        // SAFETY: the padding lies within the record.
        unsafe {
            let zeros = &[0; 64][..self.header.payload_offset() - start];
            copy(record.add(start), zeros.as_ptr(), zeros.len());
            self.write(record);
        }
    }

    /// Everything before the payload.
    pub fn head(&self) -> Vec<u8> {
        Self { payload: &[], ..*self }.to_vec()
    }

    pub fn to_vec(self) -> Vec<u8> {
        let mut record = vec![0; self.len()];
        // SAFETY: it has that length.
        unsafe { self.write(record.as_mut_ptr()) };
        record
    }

    pub fn to_record(self) -> OwnedRecord {
        let mut record = OwnedRecord::zeroed(self.len());
        // SAFETY: it has that length.
        unsafe { self.write(record.get().bytes) };
        record
    }
}

/// A copy of a record, aligned as in a ring.
pub(crate) struct OwnedRecord {
    words: SmallVec<[u128; 6]>,
    len: usize,
}

impl OwnedRecord {
    #[inline]
    fn zeroed(len: usize) -> Self {
        Self { words: smallvec![0; (8 + len).div_ceil(16)], len }
    }

    pub fn new(record: &[u8]) -> Self {
        let mut owned = Self::zeroed(record.len());
        bytemuck::cast_slice_mut(&mut owned.words)[8..][..record.len()].copy_from_slice(record);
        owned
    }

    pub fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[8..][..self.len]
    }

    pub fn get(&mut self) -> Record {
        Record { bytes: self.words.as_mut_ptr().cast::<u8>().wrapping_add(8), len: self.len }
    }

    /// The active message that it holds.
    pub fn message(&self) -> Encoded<'_> {
        let bytes = self.bytes();
        let header = Header::of(bytes);
        let args = bytemuck::cast_slice(&bytes[HEADER..][..4 * header.args()]);
        Encoded { header, args, payload: &bytes[header.payload_offset()..] }
    }
}

/// Every kind of control message.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Topic {
    /// Operations of a stream between neighbours. The transport serves these itself.
    Stream,
    /// The response to a call, or the end of a rendezvous.
    Response,
    /// A step of a collective, with its data.
    CollectiveData,
    /// A step of a collective, whose data is ready to be read.
    CollectiveReady,
    CollectiveCredit,
    /// A call about device memory.
    Device,
}

/// The topic and the sender of a control message. It is one word for the same reason as a [`Header`].
#[repr(transparent)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct Envelope(u64);

impl Envelope {
    #[inline]
    pub fn new(topic: Topic, source: Rank) -> Self {
        Self(u64::from(source) | (topic as u64) << 32)
    }

    /// # Safety
    /// The record holds at least an envelope, and lasts for `'a`.
    #[inline(always)]
    pub unsafe fn open<'a>(Record { bytes, len }: Record) -> (Self, &'a [u8]) {
        // SAFETY: the caller's promise; and a record is aligned to 8.
        unsafe { (bytes.cast::<Self>().read(), std::slice::from_raw_parts(bytes.add(8), len - 8)) }
    }

    #[inline]
    pub fn source(self) -> Rank {
        self.0 as Rank
    }

    #[inline(always)]
    pub fn topic(self) -> Option<Topic> {
        use Topic::*;
        let all = [Stream, Response, CollectiveData, CollectiveReady, CollectiveCredit, Device];
        all.get((self.0 >> 32) as usize).copied()
    }
}

/// Whether an active message from the network is whole, is `source`'s, and if a Long lies in a segment.
pub(crate) fn accept_record(
    record: &[u8],
    source: Rank,
    in_segment: impl Fn(u64, u64) -> bool,
) -> bool {
    let Some(header) = record.get(..HEADER).map(bytemuck::pod_read_unaligned::<Header>) else {
        return false;
    };
    let args = header.args();
    let offset = header.payload_offset();
    let Some(payload) = record.get(offset..) else { return false };
    let fits = match header.kind() {
        kind if kind == Kind::Short as u8 => payload.is_empty(),
        kind if kind == Kind::Medium as u8 || kind == PEER_COMPLETION => {
            payload.len() <= MAX_MEDIUM
        }
        kind if kind == Kind::Long as u8 => bytemuck::try_pod_read_unaligned::<[u64; 2]>(payload)
            .is_ok_and(|[address, len]| len == 0 || in_segment(address, len)),
        _ => false,
    };
    fits && header.source() == source
        && args.checked_sub(header.names_endpoints().into()).is_some_and(|args| args <= MAX_ARGS)
        && offset >= HEADER + 4 * args
        && offset % 16 == 8
}
