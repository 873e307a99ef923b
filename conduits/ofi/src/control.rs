//! The control endpoint, which carries the runtime's messages.
//!
//! An injected message has no completion, and may sit in the provider until someone drives it. So
//! delivery is learnt from the peer: now and then a query follows the messages, and a receipt comes
//! back. That says when this rank is drained, and shows that the peer is alive.

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::rc::Rc;

use gasline_conduit::{Error, MIN_MESSAGE, Pool, Rank, Result, Setup, Sink};
use gasline_libfabric_sys::*;

use crate::domain::{Domain, Region};
use crate::endpoint::{Batch, Endpoint};
use crate::info::{Info, MESSAGES};
use crate::library::TCP_EAGER;
use crate::order::{Kind, Number, Sequencer, TAG_BITS, Tag};
use crate::provider;
use crate::watch::Watch;

/// The inject space that this endpoint asks for.
const INJECT_WANTED: usize = 64;
/// The most that is injected. Above this a second copy costs more than a completion.
const INJECT_MOST: usize = 256;
/// The largest message that `ofi_rxm` ordinarily sends without a rendezvous.
const MAX_MESSAGE: usize = 16 << 10;
/// The bytes of buffers in each direction, and the least number of them.
const BUDGET: usize = 1 << 20;
const FEWEST_BUFFERS: usize = 16;
const ANY_SOURCE: fi_addr_t = u64::MAX;

/// The stream to one peer.
#[derive(Clone, Default)]
struct Stream {
    next: Number,
    /// Send buffers in use.
    buffers: u16,
    /// Whether the peer is in `Control::unconfirmed`.
    listed: bool,
    /// Whether a query has gone and its receipt has not come.
    queried: bool,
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
    // The order is that of closing: regions, their endpoint, then the memory.
    receive_region: Region,
    send_region: Region,
    pub endpoint: Endpoint,
    /// Its free buffers are those that are not posted.
    receives: Pool,
    sends: Pool,
    /// The destination of each send buffer.
    targets: Vec<Rank>,
    rank: Rank,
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

impl Control {
    /// Collective.
    pub fn open(domain: &Rc<Domain>, inject: bool, setup: &mut Setup) -> Result<Self> {
        let info = Self::offer(&domain.info).ok_or_else(|| {
            domain.failure("find an endpoint for messages", -libc::ENODATA as isize)
        })?;
        // Over tcp each message is a system call, so bulk data needs large ones.
        let size = if provider::core(&info.provider()) == "tcp" { TCP_EAGER } else { MAX_MESSAGE };
        let (buffers, size) = match setup.small_buffers {
            true => (2, MIN_MESSAGE),
            false => ((BUDGET / size).max(FEWEST_BUFFERS), size),
        };
        if info.max_size() < MIN_MESSAGE {
            return Err(domain.failure("send a message of 1 KiB", -libc::EMSGSIZE as isize));
        }
        let buffers = buffers.min(info.transmit().size).min(info.receive_depth()).max(1) as u32;
        let max_message = size.min(info.max_size());
        let (receives, sends) =
            (Pool::new(buffers, max_message)?, Pool::new(buffers, max_message)?);
        let endpoint = Endpoint::open(domain, &info, 2 * buffers, setup)?;
        // SAFETY: the regions are dropped before the pools.
        let register = |pool: &Pool, access| unsafe {
            domain.register("the message buffers", pool.range(), access, &endpoint.ep)
        };
        let mut control = Self {
            receive_region: register(&receives, FI_RECV)?,
            send_region: register(&sends, FI_SEND)?,
            endpoint,
            receives,
            sends,
            targets: vec![0; buffers as usize],
            rank: setup.rank,
            max_message,
            inject_below: if inject { info.transmit().inject_size.min(INJECT_MOST) + 1 } else { 0 },
            streams: vec![Stream::default(); setup.hosts.len()],
            sequencer: Sequencer::new(setup.hosts.len()),
            unconfirmed: Vec::new(),
            receipts_due: Vec::new(),
            counts: Counts::default(),
        };
        control.post_receives()?;
        Ok(control)
    }

    /// Asks for inject space, though never for less than comes unasked, and does without if it must.
    fn offer(device: &Info) -> Option<Info> {
        let unasked = device.transmit().inject_size.min(INJECT_MOST);
        device.variant(MESSAGES, INJECT_WANTED.max(unasked)).or_else(|| device.variant(MESSAGES, 0))
    }

    fn post_receives(&mut self) -> Result<()> {
        while let Some(index) = self.receives.take() {
            let (ep, context) = (self.endpoint.ep.get(), self.endpoint.context(index));
            let (buffer, len) = (self.receives.buffer(index).cast(), self.max_message);
            let descriptor = self.receive_region.descriptor;
            // SAFETY: the buffer is registered, and it and the context are unused until completion.
            let status = unsafe {
                call!(
                    ep,
                    tagged.recv(ep, buffer, len, descriptor, ANY_SOURCE, 0, TAG_BITS, context)
                )
            };
            if !self.endpoint.accepted(None, status)? {
                self.receives.give(index);
                break;
            }
        }
        Ok(())
    }

    #[inline]
    pub fn try_send(&mut self, peer: Rank, head: &[u8], body: &[u8]) -> Result<bool> {
        if !std::mem::replace(&mut self.streams[peer as usize].listed, true) {
            self.unconfirmed.push(peer);
        }
        self.append(peer, Kind::Data, head, body)
    }

    /// Sends the next message of the stream to `peer`.
    fn append(&mut self, peer: Rank, kind: Kind, head: &[u8], body: &[u8]) -> Result<bool> {
        let number = self.streams[peer as usize].next;
        let sent = self.transmit(peer, Tag { kind, source: self.rank, number }, head, body)?;
        if sent {
            self.streams[peer as usize].next = number.next();
        }
        Ok(sent)
    }

    fn transmit(&mut self, peer: Rank, tag: Tag, head: &[u8], body: &[u8]) -> Result<bool> {
        let len = head.len() + body.len();
        assert!(len <= self.max_message, "a message of {len} bytes exceeds the conduit's limit");
        let (ep, address, tag) =
            (self.endpoint.ep.get(), self.endpoint.address(peer), tag.encode());
        let sent = if len < self.inject_below {
            let mut joined = MaybeUninit::<[u8; INJECT_MOST]>::uninit();
            // SAFETY: the message fits in `joined`, which the provider copies before it returns.
            let status = unsafe {
                let start = join(joined.as_mut_ptr().cast(), head, body);
                call!(ep, tagged.inject(ep, start, len, address, tag))
            };
            let sent = self.endpoint.accepted(Some(peer), status)?;
            self.counts.injected += sent as u64;
            sent
        } else if let Some(index) = self.take_send_buffer(peer) {
            let context = self.endpoint.context(self.targets.len() as u32 + index);
            let descriptor = self.send_region.descriptor;
            // SAFETY: the message fits in the buffer, which is registered, and which with the
            // context is unused until completion.
            let status = unsafe {
                let start = join(self.sends.buffer(index), head, body);
                call!(ep, tagged.send(ep, start, len, descriptor, address, tag, context))
            };
            let sent = self.endpoint.accepted(Some(peer), status)?;
            match sent {
                true => self.counts.buffered += 1,
                false => self.free_send_buffer(index),
            }
            sent
        } else {
            false
        };
        self.counts.refused += !sent as u64;
        Ok(sent)
    }

    /// A peer gets at most half of the buffers, so that a stalled one holds up no other.
    fn take_send_buffer(&mut self, peer: Rank) -> Option<u32> {
        let stream = &mut self.streams[peer as usize];
        if stream.buffers as usize >= self.targets.len().div_ceil(2) {
            return None;
        }
        let index = self.sends.take()?;
        stream.buffers += 1;
        self.targets[index as usize] = peer;
        Some(index)
    }

    fn free_send_buffer(&mut self, index: u32) {
        self.streams[self.targets[index as usize] as usize].buffers -= 1;
        self.sends.give(index);
    }

    /// Returns whether anything completed.
    pub fn poll(&mut self, sink: &mut dyn Sink, watch: &mut Watch) -> Result<bool> {
        let mut batch: Batch = [MaybeUninit::uninit(); _];
        let first_send = self.targets.len() as u32;
        let target = |index: u32| Some(self.targets[index.checked_sub(first_send)? as usize]);
        let completions = self.endpoint.poll(&mut batch, target)?;
        for completion in completions {
            match self.endpoint.index(completion.op_context) {
                Some(index) if index < first_send => {
                    self.receive(index, completion, sink, watch)?
                }
                Some(index) => self.free_send_buffer(index - first_send),
                None => {}
            }
        }
        self.post_receives()?;
        for _ in 0..self.receipts_due.len() {
            let peer = self.receipts_due.remove(0);
            let number = self.sequencer.expected(peer);
            if !self.transmit(
                peer,
                Tag { kind: Kind::Receipt, source: self.rank, number },
                &[],
                &[],
            )? {
                self.receipts_due.push(peer);
            }
        }
        Ok(!completions.is_empty())
    }

    fn receive(
        &mut self,
        index: u32,
        completion: &fi_cq_tagged_entry,
        sink: &mut dyn Sink,
        watch: &mut Watch,
    ) -> Result<()> {
        let tag = Tag::decode(completion.tag).filter(|tag| {
            (tag.source as usize) < self.streams.len() && completion.len <= self.max_message
        });
        let tag = tag.ok_or_else(|| {
            Error::Local("a libfabric message came from outside this job; check the network".into())
        })?;
        if tag.kind == Kind::Receipt {
            watch.heard(tag.source);
            let stream = &mut self.streams[tag.source as usize];
            stream.queried = false;
            if stream.next == tag.number {
                stream.listed = false;
                self.unconfirmed.retain(|peer| *peer != tag.source);
            }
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

    /// Asks each unconfirmed peer for a receipt, unless one is on its way.
    pub fn query(&mut self) -> Result<()> {
        for place in 0..self.unconfirmed.len() {
            let peer = self.unconfirmed[place];
            if !self.streams[peer as usize].queried && self.append(peer, Kind::Query, &[], &[])? {
                self.streams[peer as usize].queried = true;
                self.counts.queries += 1;
            }
        }
        Ok(())
    }

    /// The peers that this rank has yet to hear from.
    pub fn unconfirmed(&self) -> &[Rank] {
        &self.unconfirmed
    }

    pub fn is_drained(&self) -> bool {
        self.unconfirmed.is_empty() && self.receipts_due.is_empty()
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

/// Copies `head` then `body` to `start`, and returns it.
///
/// # Safety
/// There is room for both at `start`, apart from them.
#[inline]
unsafe fn join(start: *mut u8, head: &[u8], body: &[u8]) -> *const c_void {
    // SAFETY: the caller's promise.
    unsafe {
        start.copy_from_nonoverlapping(head.as_ptr(), head.len());
        start.add(head.len()).copy_from_nonoverlapping(body.as_ptr(), body.len());
    }
    start.cast()
}
