//! The control messages of collectives, and the credit that bounds those that come early.
//!
//! A small buffer travels in its message while its sender has credit, which the receiver gives back
//! as it uses the data. Any other goes by rendezvous, and so holds its sender's collective open until
//! the receiver has started its own. That stops a root from running ahead, on however many teams.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use gasline_pshm::MAX_RECORD;

use super::call::Call;
use super::plan::SLICE_ABOVE;
use crate::Rank;
use crate::control::{Control, Head, Offer, ReadyToSend, Staged, Topic};
use crate::transport::net::credit::{Bounds, Credits, Flow, Notice};
use crate::transport::record::Envelope;

/// The most that travels in a message to a neighbour, and to any other rank.
const NEAR_EAGER: usize = 8 << 10;
const FAR_EAGER: usize = 64 << 10;

// An allreduce that is not cut into slices overwrites a buffer as soon as it has sent it, with no
// fence. That is right only because a buffer of up to `NEAR_EAGER` bytes is copied as it is sent.
const _: () = assert!(SLICE_ABOVE <= NEAR_EAGER && NEAR_EAGER <= FAR_EAGER);

const _: () = assert!(size_of::<Envelope>() + size_of::<Header>() + FAR_EAGER <= MAX_RECORD);

/// Names a collective: its team, and its number there.
pub type Key = (u64, u32);

/// The tag of a message that only says which call its sender is waiting in.
pub const PROBE: u32 = u32::MAX;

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

/// A rendezvous that this rank has begun, with the copy that it offers, if it made one.
pub struct Unread {
    pub offer: Offer,
    _copy: Option<Box<[u8]>>,
}

/// What a message takes at its receiver if it is early. A tiny one of a collective that needs every
/// member is free, since a rendezvous would be no smaller and would hold its sender no longer.
#[inline]
fn cost(call: &Call, len: usize) -> usize {
    if len <= size_of::<ReadyToSend>() && !call.lets_members_run_ahead() { 0 } else { len + 768 }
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
        from: *const u8,
        len: usize,
        staged: &mut Option<Arc<Staged>>,
    ) -> Option<Unread> {
        let bytes = || match len {
            0 => &[],
            // SAFETY: the caller's promise.
            _ => unsafe { std::slice::from_raw_parts(from, len) },
        };
        let is_far = || self.control.transport.topology.neighbour(peer).is_none();
        let (is_small, cost) =
            (len <= NEAR_EAGER || (len <= FAR_EAGER && is_far()), cost(&header.call, len));
        if is_small && (cost == 0 || self.credits.may_send(peer)) {
            self.control.send(peer, header, bytes());
            if cost > 0 {
                let notice = self.credits.spend(peer, cost);
                self.tell(notice);
            }
            return None;
        }
        let copy: Option<Box<[u8]>> = (len <= NEAR_EAGER).then(|| bytes().into());
        if copy.is_some() {
            // An earlier copy may have had this one's address.
            *staged = None;
        }
        let address = copy.as_ref().map_or(from, |copy| copy.as_ptr()) as usize;
        let (offer, ready) = self.control.offer_staged(peer, address, len, staged);
        self.control.send(peer, Ready(header, ready), &[]);
        Some(Unread { offer, _copy: copy })
    }

    /// Notes that the `len` bytes which came in a message have been used.
    #[inline]
    pub fn repay(&mut self, peer: Rank, call: &Call, len: usize) {
        if let cost @ 1.. = cost(call, len) {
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
        if let Some((rank, flow, amount)) = notice {
            self.control.send(rank, Credit { flow: flow as u32, amount }, &[]);
        }
    }
}
