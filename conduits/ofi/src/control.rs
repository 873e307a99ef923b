//! The control endpoint, which carries the runtime's messages.
//!
//! A provider may queue any number of injected messages at the sender, and of unexpected ones at
//! the receiver. So delivery is learnt from the peer: now and then a query follows the messages, and
//! a receipt comes back. That bounds what is under way, and says when this rank is drained.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::rc::Rc;

use gasline_conduit::{
    Body, Buffers, Error, MIN_MESSAGE, Pool, Quota, Rank, Result, Setup, Sink, Watchdog,
};
use gasline_libfabric_sys::*;

use crate::domain::{Domain, Region};
use crate::endpoint::{Contexts, Endpoint};
use crate::info::Info;
use crate::library::TCP_EAGER;
use crate::order::{Codec, Kind, MAX_WINDOW, Number, Sequencer};

/// The inject space that this endpoint asks for.
const INJECT_WANTED: usize = 64;
/// The most that is injected. Above this a second copy costs more than a completion.
const INJECT_MOST: usize = 256;
/// The largest message that `ofi_rxm` ordinarily sends without a rendezvous.
const MAX_MESSAGE: usize = 16 << 10;
/// The bytes of a rank's buffers in each direction, and the least number of them.
const BUDGET: usize = 1 << 20;
const FEWEST_BUFFERS: usize = 16;
/// A rank's channels divide its buffers, but each gets this many.
const FEWEST_IN_CHANNEL: usize = 8;
/// The most send buffers, however many peers have stalled.
const MAX_SENDS: usize = 16 << 10;
/// The injected messages that may lack a receipt. Further ones take send buffers.
const INJECTED: usize = 4096;
/// A message uses one unit of its stream's window, and one more for each so many bytes.
const UNIT: usize = 4096;
/// The units in the windows of all streams to one rank, and the range of one window.
const ALL_WINDOWS: usize = 64 << 10;
const WINDOW: (usize, usize) = (128, 1024);
const _: () = assert!(WINDOW.1 < MAX_WINDOW);

/// What some messages count for until their receipt comes.
#[derive(Clone, Copy, Default)]
struct Load {
    units: u16,
    injected: u16,
}

/// The stream to one peer.
#[derive(Clone, Default)]
struct Stream {
    next: Number,
    /// What was sent before the query that awaits its receipt, if one does.
    queried: Option<Load>,
    /// What was sent since the last query.
    fresh: Load,
    /// Whether the peer is in `Control::unconfirmed`.
    listed: bool,
}

#[derive(Default)]
struct Counts {
    injected: u64,
    buffered: u64,
    refused: u64,
    queries: u64,
}

/// Operations are numbered by buffer: the receives, then the sends.
pub struct Control {
    // Registrations are closed first, by `drop`, then their endpoint, then the memory.
    receive_region: Option<Region>,
    pub endpoint: Rc<Endpoint>,
    contexts: Contexts,
    /// Its free buffers are those that are not posted.
    receives: Pool,
    owes_receive: bool,
    sends: Buffers<Region>,
    first_send: u32,
    /// Injected messages that have had no receipt, and so may still be in the provider's queue.
    injected: Quota,
    /// The units that a stream may have without a receipt.
    window: u16,
    tags: Codec,
    pub max_message: usize,
    /// Messages shorter than this are injected.
    inject_below: usize,
    streams: Vec<Stream>,
    sequencer: Sequencer,
    /// Peers that have not confirmed all that was sent, or that a send was refused for.
    unconfirmed: Vec<Rank>,
    receipts_due: Vec<Rank>,
    counts: Counts,
}

/// The offer for a control endpoint with `caps`. It asks for inject space, though never for less
/// than comes unasked, and does without if it must.
pub fn offer(device: &Info, caps: u64) -> Option<Info> {
    let unasked = device.transmit().inject_size.min(INJECT_MOST);
    device.variant(caps, INJECT_WANTED.max(unasked)).or_else(|| device.variant(caps, 0))
}

/// How much a control endpoint has under way.
pub struct Sizes {
    receives: u32,
    sends: Quota,
    injected: u16,
    window: u16,
    max_message: usize,
}

impl Sizes {
    /// For an endpoint of `info`, with `depth` entries of its transmit queue.
    pub fn new(domain: &Domain, info: &Info, depth: usize, setup: &Setup) -> Result<Self> {
        let size = if info.rules.has_large_messages.0 { TCP_EAGER } else { MAX_MESSAGE };
        let ranks = setup.hosts.len();
        let buffers = (BUDGET / size).max(FEWEST_BUFFERS) / setup.channel.count;
        let window = (ALL_WINDOWS / ranks / setup.channel.count).clamp(WINDOW.0, WINDOW.1);
        let (buffers, size, window) = match setup.small_buffers {
            true => (2, MIN_MESSAGE, 16),
            false => (buffers.max(FEWEST_IN_CHANNEL), size, window as u16),
        };
        if info.max_size() < MIN_MESSAGE {
            return Err(domain.failure("send a message of 1 KiB", -libc::EMSGSIZE as isize));
        }
        // Injected and buffered messages each get half of the provider's queue.
        let receives = buffers.min(depth / 4).min(info.receive_depth()).max(1) as u32;
        let mut sends = Quota::new(ranks, receives as u16, 1);
        sends.limit((depth / 2).min(MAX_SENDS));
        let injected = INJECTED.min(depth / 2) as u16;
        let max_message = size.min(info.max_size());
        Ok(Self { receives, sends, injected, window, max_message })
    }

    /// The most operations that can be posted at once.
    pub fn operations(&self) -> u32 {
        self.receives + self.sends.most()
    }
}

impl Control {
    pub fn new(endpoint: Rc<Endpoint>, sizes: Sizes, inject: bool, setup: &Setup) -> Result<Self> {
        let contexts = Contexts::new(sizes.operations());
        let ranks = setup.hosts.len();
        let Sizes { receives: first_send, sends, injected, window, max_message } = sizes;
        let receives = Pool::new(first_send, max_message)?;
        let registrar = |access| endpoint.registrar("the message buffers", access);
        let most_injected = endpoint.info.transmit().inject_size.min(INJECT_MOST);
        let mut control = Self {
            receive_region: Some(registrar(FI_RECV)(&receives)?),
            sends: Buffers::new(sends, max_message, &registrar(FI_SEND))?,
            tags: Codec::new(setup.rank, ranks, setup.mark("tags"), endpoint.info.tag_mask()),
            contexts,
            endpoint,
            receives,
            owes_receive: false,
            first_send,
            injected: Quota::new(ranks, injected, 0),
            window,
            max_message,
            inject_below: if inject { most_injected + 1 } else { 0 },
            streams: vec![Stream::default(); ranks],
            sequencer: Sequencer::new(ranks),
            unconfirmed: Vec::new(),
            receipts_due: Vec::new(),
            counts: Counts::default(),
        };
        control.post_receives()?;
        Ok(control)
    }

    fn post_receives(&mut self) -> Result<()> {
        while let Some(index) = self.receives.take() {
            let context = self.contexts.get(index);
            let buffer = self.receives.buffer(index);
            let descriptor = self.receive_region.as_ref().map_or(null_mut(), |it| it.descriptor);
            // SAFETY: the buffer is registered, and it and the context are unused until completion.
            if !unsafe { self.endpoint.receive(buffer, self.max_message, descriptor, context) }? {
                self.receives.give(index);
                break;
            }
        }
        Ok(())
    }

    #[inline]
    pub fn try_send(&mut self, peer: Rank, head: &[u8], body: Body<'_>) -> Result<bool> {
        let stream = &mut self.streams[peer as usize];
        let len = head.len() + body.len();
        assert!(len <= self.max_message, "a message of {len} bytes exceeds the conduit's limit");
        if !std::mem::replace(&mut stream.listed, true) {
            self.unconfirmed.push(peer);
        }
        let is_open = stream.fresh.units + stream.queried.unwrap_or_default().units < self.window;
        self.counts.refused += !is_open as u64;
        let inject = len < self.inject_below && self.injected.admits(peer);
        let tag = self.tags.encode(peer, Kind::Data, stream.next);
        let sent = is_open && self.transmit(peer, tag, inject, head, body)?;
        let stream = &mut self.streams[peer as usize];
        if sent {
            stream.next = stream.next.next();
            stream.fresh.units += 1 + (len / UNIT) as u16;
            if inject {
                stream.fresh.injected += 1;
                self.injected.take(peer);
            }
        }
        // Early, so that the receipt is back before the window closes.
        if stream.fresh.units >= self.window / 4 {
            self.query(peer)?;
        }
        Ok(sent)
    }

    /// Asks `peer` for a receipt, unless one is on its way.
    fn query(&mut self, peer: Rank) -> Result<()> {
        let Stream { next, queried, .. } = self.streams[peer as usize];
        if queried.is_none() && self.signal(peer, Kind::Query, next)? {
            let stream = &mut self.streams[peer as usize];
            (stream.next, stream.queried) = (next.next(), Some(std::mem::take(&mut stream.fresh)));
            self.counts.queries += 1;
        }
        Ok(())
    }

    /// Sends a query or a receipt. At most one of each is under way to a peer.
    fn signal(&mut self, peer: Rank, kind: Kind, number: Number) -> Result<bool> {
        self.transmit(
            peer,
            self.tags.encode(peer, kind, number),
            self.inject_below > 0,
            &[],
            Body::EMPTY,
        )
    }

    fn transmit(
        &mut self,
        peer: Rank,
        tag: u64,
        inject: bool,
        head: &[u8],
        body: Body<'_>,
    ) -> Result<bool> {
        let len = head.len() + body.len();
        let ep = self.endpoint.ep.get();
        let address = self.endpoint.address(peer);
        let sent = if inject {
            let mut joined = MaybeUninit::<[u8; INJECT_MOST]>::uninit();
            // SAFETY: the message fits in `joined`, which the provider copies before it returns.
            let status = unsafe {
                let start = join(joined.as_mut_ptr().cast(), head, body);
                call!(ep, tagged.inject(ep, start, len, address, tag))
            };
            let sent = self.endpoint.accepted(Some(peer), status)?;
            self.counts.injected += sent as u64;
            sent
        } else if let Some(index) = self.sends.take(peer) {
            let context = self.contexts.get(self.first_send + index);
            let buffer = self.sends.get(index);
            // SAFETY: the message fits in the buffer, which is registered, and which with the
            // context is unused until completion.
            let status = unsafe {
                let start = join(buffer.start, head, body);
                call!(ep, tagged.send(ep, start, len, buffer.handle, address, tag, context))
            };
            let sent = self.endpoint.accepted(Some(peer), status)?;
            match sent {
                true => self.counts.buffered += 1,
                false => self.sends.give(index),
            }
            sent
        } else {
            false
        };
        self.counts.refused += !sent as u64;
        Ok(sent)
    }

    /// The peer that the operation with `context` sends to, if it is a send of this side's.
    pub fn target(&self, context: *mut c_void) -> Option<Rank> {
        Some(self.sends.get(self.contexts.index(context)?.checked_sub(self.first_send)?).peer)
    }

    /// Acts on those of a poll's `completions` that are this side's.
    #[inline]
    pub fn handle(
        &mut self,
        completions: &[fi_cq_tagged_entry],
        sink: &mut dyn Sink,
        watchdog: &mut Watchdog,
    ) -> Result<()> {
        let first_send = self.first_send;
        for completion in completions {
            match self.contexts.index(completion.op_context) {
                Some(index) if index < first_send => {
                    self.receive(index, completion, sink, watchdog)?
                }
                Some(index) => self.sends.give(index - first_send),
                None => {}
            }
        }
        // Somebody usually waits for a lone message, so its buffer is posted again by the next poll.
        self.owes_receive = !self.owes_receive && completions.len() == 1 && first_send > 2;
        if !self.owes_receive {
            self.post_receives()?;
        }
        for at in (0..self.receipts_due.len()).rev() {
            let peer = self.receipts_due[at];
            if self.signal(peer, Kind::Receipt, self.sequencer.expected(peer))? {
                self.receipts_due.swap_remove(at);
            }
        }
        Ok(())
    }

    fn receive(
        &mut self,
        index: u32,
        completion: &fi_cq_tagged_entry,
        sink: &mut dyn Sink,
        watchdog: &mut Watchdog,
    ) -> Result<()> {
        let Some(tag) = self.tags.decode(completion.tag) else {
            self.endpoint.count_drop();
            self.receives.give(index);
            return Ok(());
        };
        if completion.len > self.max_message {
            let cause = format!("a message from it was lost{}", self.endpoint.last_fault());
            return Err(Error::Peer { rank: tag.source, cause });
        }
        watchdog.heard(tag.source);
        if tag.kind == Kind::Receipt {
            let stream = &mut self.streams[tag.source as usize];
            let mut injected = stream.queried.take().unwrap_or_default().injected;
            if stream.next == tag.number {
                injected += std::mem::take(&mut stream.fresh).injected;
                stream.listed = false;
                self.unconfirmed.retain(|peer| *peer != tag.source);
            }
            self.injected.give(tag.source, injected.into());
        } else {
            // SAFETY: the provider has written this many bytes, and is done with the buffer.
            let bytes =
                unsafe { std::slice::from_raw_parts(self.receives.buffer(index), completion.len) };
            self.sequencer.accept(tag, bytes, |kind, bytes| match kind {
                Kind::Data => sink.message(tag.source, bytes),
                _ => self.receipts_due.push(tag.source),
            });
        }
        self.receives.give(index);
        Ok(())
    }

    /// Asks each unconfirmed peer for a receipt.
    pub fn query_all(&mut self) -> Result<()> {
        (0..self.unconfirmed.len()).try_for_each(|at| self.query(self.unconfirmed[at]))
    }

    /// The peers that this rank has yet to hear from.
    pub fn unconfirmed(&self) -> &[Rank] {
        &self.unconfirmed
    }

    /// At least as many bytes as have been sent to `peer` without a receipt.
    pub fn bytes_under_way(&self, peer: Rank) -> usize {
        let stream = &self.streams[peer as usize];
        UNIT * usize::from(stream.fresh.units + stream.queried.unwrap_or_default().units)
    }

    pub fn is_drained(&self) -> bool {
        self.unconfirmed.is_empty() && self.receipts_due.is_empty()
    }

    /// No operation may be started after this.
    pub fn deregister_all(&mut self) {
        self.receive_region = None;
        self.sends.deregister();
    }

    pub fn counters(&self) -> [(&'static str, u64); 5] {
        [
            ("injected_sends", self.counts.injected),
            ("buffered_sends", self.counts.buffered),
            ("refused_sends", self.counts.refused),
            ("receipt_queries", self.counts.queries),
            ("reordered", self.sequencer.reordered),
        ]
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        self.deregister_all();
    }
}

/// Copies `head` then `body` to `start`, and returns it.
///
/// # Safety
/// There is room for both at `start`, apart from them.
#[inline]
unsafe fn join(start: *mut u8, head: &[u8], body: Body<'_>) -> *const c_void {
    // SAFETY: the caller's promise.
    unsafe {
        start.copy_from_nonoverlapping(head.as_ptr(), head.len());
        body.copy_to(start.add(head.len()));
    }
    start.cast()
}
