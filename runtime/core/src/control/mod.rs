//! The runtime's own messages, calls that are made of them, and the [`rendezvous`].
//!
//! A control message is a [`Head`], whose type fixes its topic, and a payload. Sending one never
//! waits or fails, so each user bounds how many it has in flight. They arrive in any order, and
//! `progress` dispatches them by topic.

mod calls;
mod rendezvous;
mod staging;

use bytemuck::{Pod, Zeroable};

pub use self::calls::{Calls, Response};
pub(crate) use self::rendezvous::{Offer, ReadyToSend};
pub(crate) use self::staging::{Purpose, Staged, Staging};
use crate::Rank;
use crate::event::Event;
pub(crate) use crate::transport::record::Topic;
use crate::transport::{Transport, Urgency};

/// The fixed part of a control message.
pub(crate) trait Head: Pod {
    const TOPIC: Topic;
}

/// Begins the response to the call with this ticket.
#[repr(transparent)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(crate) struct ResponseTo(u32);

impl Head for ResponseTo {
    const TOPIC: Topic = Topic::Response;
}

pub(crate) struct Control {
    pub transport: &'static Transport,
    pub calls: Calls,
    pub staging: Staging,
}

impl Control {
    pub fn new(transport: &'static Transport) -> Self {
        Self { transport, calls: Calls::default(), staging: Staging::new(transport.shm.pshm) }
    }

    #[inline(always)]
    pub fn send<H: Head>(&self, rank: Rank, head: H, payload: &[u8]) {
        self.send_with(rank, head, payload, Urgency::Now);
    }

    #[inline(always)]
    pub fn send_with<H: Head>(&self, rank: Rank, head: H, payload: &[u8], urgency: Urgency) {
        self.transport.send_control(rank, H::TOPIC, head, payload, urgency);
    }

    /// Splits what has come from `source` into its head and payload.
    #[inline]
    pub fn decode<'a, H: Pod>(&self, source: Rank, body: &'a [u8]) -> (H, &'a [u8]) {
        match body.split_at_checked(size_of::<H>()) {
            Some((head, payload)) => (bytemuck::pod_read_unaligned(head), payload),
            None => self.malformed(source),
        }
    }

    #[cold]
    pub fn malformed(&self, source: Rank) -> ! {
        self.transport.platform.fatal(&format!(
            "a message from rank {source} is malformed; do all ranks run the same version of Gasline?"
        ))
    }

    /// Sends a message whose head has a ticket. The event is done when the response is there.
    pub fn call<H: Head>(
        &self,
        rank: Rank,
        head: fn(u32) -> H,
        payload: &[u8],
    ) -> (Event, Response) {
        let mut done = Event::new();
        let response = Response::default();
        self.send(rank, head(self.calls.open(rank, done.hold(), Some(response.clone()))), payload);
        (done, response)
    }

    pub fn respond(&self, rank: Rank, ticket: u32, payload: &[u8]) {
        self.send(rank, ResponseTo(ticket), payload);
    }

    pub fn receive_response(
        &self,
        source: Rank,
        (ResponseTo(ticket), payload): (ResponseTo, &[u8]),
    ) {
        if !self.calls.complete(ticket, source, payload.to_vec()) {
            self.malformed(source);
        }
    }
}
