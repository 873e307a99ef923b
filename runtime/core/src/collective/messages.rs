//! The control messages of collectives, and the credit that bounds those that come early.
//!
//! A small buffer travels in its message while its sender has credit, which the receiver gives back
//! as it uses the data. Any other goes by rendezvous, and so holds its sender's collective open until
//! the receiver has started its own. That stops a root from running ahead, on however many teams.
//!
//! Between those, a member that has nothing to wait for lends a neighbour a copy of its buffer, and
//! goes on. So it copies the next while the neighbour reads the last, as far as the staging area allows.

use std::ops::RangeInclusive;
use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use gasline_pshm::MAX_RECORD;

use super::call::Call;
use super::plan::SLICE_ABOVE;
use crate::Rank;
use crate::control::{Control, Head, Offer, Purpose, ReadyToSend, Staged, Topic};
use crate::thread::Thread;
use crate::transport::net::credit::{Bounds, Credits, Flow, Notice};
use crate::transport::record::Envelope;
use crate::transport::{Transport, Urgency};

/// The most that travels in a message to a neighbour, and to any other rank.
const NEAR_EAGER: usize = 8 << 10;
const FAR_EAGER: usize = 64 << 10;

/// For a rank that shares its processor, a wait for a reader costs a switch of processes. So it lends
/// a copy of any buffer of these sizes, even one that the reader has mapped or that it has no credit for.
const LENT_IF_CROWDED: RangeInclusive<usize> = 1 << 10..=128 << 10;

// An allreduce that is not cut into slices overwrites a buffer as soon as it has sent it, with no
// fence. That is right only because a buffer of up to `NEAR_EAGER` bytes is copied as it is sent.
const _: () = assert!(SLICE_ABOVE <= NEAR_EAGER && NEAR_EAGER <= FAR_EAGER);

const _: () = assert!(size_of::<Envelope>() + size_of::<Header>() + FAR_EAGER <= MAX_RECORD);

/// Names a collective: its team, and its number there.
pub type Key = (u64, u32);

/// The tag of a message that only says which call its sender is waiting in.
pub const PROBE: u32 = u32::MAX;

/// The tag of a message that describes its sender's side of a [mismatch](super::mismatch).
pub const DISPUTE: u32 = PROBE - 1;

/// Begins a message that holds its data. In a ring, this leaves 16 bytes of the first line for that.
#[repr(C)]
#[derive(Debug, Default, Clone, Copy, Pod, Zeroable)]
pub(crate) struct Header {
    pub team: u64,
    pub sequence: u32,
    pub tag: u32,
    pub call: Call,
}

impl Header {
    #[inline]
    pub fn key(&self) -> Key {
        (self.team, self.sequence)
    }
}

impl Head for Header {
    const TOPIC: Topic = Topic::CollectiveData;
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct Ready(pub Header, pub ReadyToSend);

impl Head for Ready {
    const TOPIC: Topic = Topic::CollectiveReady;
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct Credit {
    flow: u32,
    amount: u32,
}

impl Head for Credit {
    const TOPIC: Topic = Topic::CollectiveCredit;
}

/// Bytes to send.
#[derive(Clone, Copy)]
pub struct Outgoing {
    pub from: *const u8,
    pub len: usize,
    /// Whether a copy of them should bypass the cache.
    pub is_streamed: bool,
}

/// A rendezvous that this rank has begun, with the copy that it offers, if it made one.
pub struct Unread {
    pub offer: Offer,
    _copy: Option<Box<[u8]>>,
}

/// The credit that a message takes, which stands for its receiver's memory if it is early.
#[inline]
fn cost(call: &Call, len: usize, is_near: bool) -> usize {
    const OVERHEAD: usize = 768;
    match call.lets_members_run_ahead() {
        // A rendezvous would be no smaller, and would hold its sender no longer.
        false if len <= size_of::<ReadyToSend>() => 0,
        // What several neighbours send ahead should fit the receiver's rings. The rest would wait in
        // a backlog until its sender ran again.
        true if is_near => OVERHEAD + 8 * len,
        _ => OVERHEAD + len,
    }
}

pub struct Messenger {
    pub control: &'static Control,
    credits: Credits,
}

impl Messenger {
    pub fn new(control: &'static Control, small_buffers: bool) -> Self {
        let ranks = control.transport.topology.size() as usize;
        let bounds =
            if small_buffers { Bounds::SMALL } else { Bounds::new(32 << 20, 1 << 20, ranks) };
        Self { control, credits: Credits::new(bounds, ranks) }
    }

    /// # Safety
    /// `from` has `len` bytes, which stay as they are until any offer has been read, unless they are
    /// at most [`NEAR_EAGER`]. So have the bytes of `staged`, since it was made.
    #[inline]
    pub unsafe fn send(
        &mut self,
        peer: Rank,
        header: Header,
        data: Outgoing,
        staged: &mut Option<Arc<Staged>>,
    ) -> Option<Unread> {
        let Outgoing { from, len, is_streamed } = data;
        crate::profile::note_traffic(peer, len);
        let bytes = || match len {
            0 => &[],
            // SAFETY: the caller's promise.
            _ => unsafe { std::slice::from_raw_parts(from, len) },
        };
        let is_near = self.is_near(peer);
        let is_small = len <= if is_near { NEAR_EAGER } else { FAR_EAGER };
        let cost = cost(&header.call, len, is_near);
        if is_small && (cost == 0 || self.credits.may_send(peer)) {
            let runs_ahead = header.call.lets_members_run_ahead();
            let urgency = if runs_ahead { Urgency::InBurst } else { Urgency::Now };
            self.control.send_with(peer, header, bytes(), urgency);
            if cost > 0 {
                let notice = self.credits.spend(peer, cost);
                self.tell(notice);
            }
            return None;
        }
        if is_near && let Some(purpose) = self.purpose_of_copy(&header.call, from, len) {
            let original = from as usize..from as usize + len;
            staged.take_if(|last| !last.is_copy_of(&original));
            if staged.is_none() {
                // SAFETY: the caller's promise.
                *staged = unsafe { self.control.staging.stage(original, purpose, is_streamed) };
            }
            if let Some(copy) = staged {
                let (offer, ready) = self.control.offer_staged(peer, copy, len);
                self.control.send(peer, Ready(header, ready), &[]);
                return offer.map(|offer| Unread { offer, _copy: None });
            }
        }
        let copy: Option<Box<[u8]>> = (len <= NEAR_EAGER).then(|| bytes().into());
        let address = copy.as_ref().map_or(from, |copy| copy.as_ptr()) as usize;
        let (offer, ready) = self.control.offer(peer, address, len);
        self.control.send(peer, Ready(header, ready), &[]);
        Some(Unread { offer, _copy: copy })
    }

    #[inline]
    fn is_near(&self, peer: Rank) -> bool {
        self.control.transport.topology.neighbour(peer).is_some()
    }

    /// Why bytes for a neighbour should be copied to the staging area, if they should.
    fn purpose_of_copy(&self, call: &Call, from: *const u8, len: usize) -> Option<Purpose> {
        let is_crowded = Thread::current().client.processor.is_shared();
        let least = if is_crowded { *LENT_IF_CROWDED.start() } else { NEAR_EAGER };
        let may_lend = len > least && call.lets_members_run_ahead();
        let Transport { rank, regions, .. } = self.control.transport;
        let is_mapped = regions.mapped((*rank).into(), from as usize, len).is_some();
        if len <= NEAR_EAGER || !is_mapped || regions.has_everything() {
            return Some(if may_lend { Purpose::Either } else { Purpose::Offer });
        }
        (may_lend && is_crowded && call.bytes() <= *LENT_IF_CROWDED.end()).then_some(Purpose::Lend)
    }

    /// Notes that the `len` bytes which came in a message have been used.
    #[inline]
    pub fn repay(&mut self, peer: Rank, call: &Call, len: usize) {
        if let cost @ 1.. = cost(call, len, self.is_near(peer)) {
            let notice = self.credits.repay(peer, cost as i64);
            self.tell(notice);
        }
    }

    pub fn receive_credit(&mut self, peer: Rank, Credit { flow, amount }: Credit) {
        let Some(&flow) = Flow::ALL.get(flow as usize) else { self.control.malformed(peer) };
        self.credits.receive(peer, flow, amount).into_iter().for_each(|notice| self.tell(notice));
    }

    #[inline]
    fn tell(&self, notice: Option<Notice>) {
        if let Some(Notice { rank, flow, amount }) = notice {
            self.control.send(rank, Credit { flow: flow as u32, amount }, &[]);
        }
    }
}
