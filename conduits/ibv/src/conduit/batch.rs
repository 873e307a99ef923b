//! Work requests for one connection, gathered so that one call posts them all.

use std::io;
use std::ptr::null_mut;

use gasline_conduit::Body;

use super::link::LinkId;
use super::verbs::{QueuePair, sys};

/// The most inline bytes asked of a device. With its headers, a request then fills 256 bytes.
pub const MAX_INLINE: usize = 220;

/// The longest chain, and so the longest run of requests without a completion.
const CAPACITY: usize = 16;

/// The local side of a work request.
#[derive(Clone, Copy)]
pub enum Local {
    /// Bytes that are copied into the request: two runs, each a start and a length.
    Inline([(*const u8, usize); 2]),
    /// Registered memory.
    Registered(sys::ibv_sge),
}

impl Local {
    /// The number of bytes.
    #[inline]
    pub fn len(&self) -> usize {
        match self {
            Self::Inline([head, body]) => head.1 + body.1,
            Self::Registered(part) => part.length as usize,
        }
    }
}

/// Copies two runs of bytes end to end.
///
/// # Safety
/// The runs are readable, and `to` is writable for both and apart from them.
#[inline]
pub unsafe fn gather([head, body]: [(*const u8, usize); 2], to: *mut u8) {
    // SAFETY: the caller's promise.
    unsafe {
        Body::new(head.0, head.1).copy_to(to);
        Body::new(body.0, body.1).copy_to(to.add(head.1));
    }
}

#[derive(Clone, Copy)]
struct Slot {
    request: sys::ibv_send_wr,
    part: sys::ibv_sge,
    bytes: [u8; MAX_INLINE],
}

/// Requests that have not been posted.
pub struct Batch {
    slots: Box<[Slot; CAPACITY]>,
    len: usize,
    /// The peer and rail that they are for.
    link: LinkId,
}

impl Batch {
    /// An empty batch.
    pub fn new() -> Self {
        let slot =
            Slot { request: Default::default(), part: Default::default(), bytes: [0; MAX_INLINE] };
        Self { slots: Box::new([slot; CAPACITY]), len: 0, link: LinkId { peer: 0, rail: 0 } }
    }

    /// The peer and rail that it holds requests for, if it holds any.
    #[inline]
    pub fn link(&self) -> Option<LinkId> {
        (self.len > 0).then_some(self.link)
    }

    /// Whether a request for `link` can join it.
    #[inline]
    pub fn accepts(&self, link: LinkId) -> bool {
        self.len == 0 || self.len < CAPACITY && self.link == link
    }

    /// Adds a request that it [`accepts`](Self::accepts).
    ///
    /// # Safety
    /// Inline bytes are readable now, and at most [`MAX_INLINE`]. The adapter may use registered
    /// memory until the request completes.
    #[inline]
    pub unsafe fn push(&mut self, link: LinkId, request: sys::ibv_send_wr, local: Local) {
        let slot = &mut self.slots[self.len];
        // Some adapters read a length of zero as 2 GiB, so an empty request has no part at all.
        slot.request = sys::ibv_send_wr { num_sge: (local.len() > 0).into(), ..request };
        match local {
            Local::Registered(part) => slot.part = part,
            Local::Inline(runs) => {
                // SAFETY: the caller's promise.
                unsafe { gather(runs, slot.bytes.as_mut_ptr()) };
                slot.part.length = local.len() as u32;
                slot.request.send_flags |= sys::IBV_SEND_INLINE;
            }
        }
        self.link = link;
        self.len += 1;
    }

    /// Posts the requests to their connection. Only the last one raises a completion, which
    /// stands for them all because a connection completes in order.
    #[inline]
    pub fn post(&mut self, queue_pair: &QueuePair) -> io::Result<()> {
        let mut chain: *mut sys::ibv_send_wr = null_mut();
        for slot in self.slots[..std::mem::take(&mut self.len)].iter_mut().rev() {
            if slot.request.send_flags & sys::IBV_SEND_INLINE != 0 {
                slot.part.addr = slot.bytes.as_ptr().expose_provenance() as u64;
            }
            if chain.is_null() {
                slot.request.send_flags |= sys::IBV_SEND_SIGNALED;
            }
            slot.request.sg_list = &raw mut slot.part;
            slot.request.next = chain;
            chain = &raw mut slot.request;
        }
        // SAFETY: the chain was just linked, and `push` was promised its memory.
        unsafe { queue_pair.post_send(chain) }
    }
}
