//! Active messages: handlers, requests and replies.
//!
//! Nothing deadlocks, because requests and replies share no ring or credit, every wait outside a
//! handler takes replies, and a reply never waits for room.

mod dispatch;
mod negotiate;
mod own;
mod prepare;
mod send;

use std::sync::atomic::{AtomicPtr, AtomicU64};

use crossbeam_utils::CachePadded;

pub use self::dispatch::{Handler, HandlerFn, Token};
pub use self::negotiate::{Negotiated, Negotiation, Recipient};
pub use self::prepare::Prepared;
use crate::Rank;
use crate::topology::Places;
use crate::transport::Transport;

pub(crate) struct ActiveMessages {
    transport: &'static Transport,
    // Parts of the transport that every send uses.
    rank: Rank,
    places: Places<'static>,
    /// Entries are set once and never freed.
    handlers: [AtomicPtr<Handler>; 256],
    /// The requests that this rank has sent itself, and their replies.
    own_counts: CachePadded<[AtomicU64; 2]>,
}

impl ActiveMessages {
    pub fn new(transport: &'static Transport) -> Self {
        let (rank, places) = (transport.rank, transport.topology.places());
        Self {
            transport,
            rank,
            places,
            own_counts: CachePadded::default(),
            handlers: [const { AtomicPtr::new(std::ptr::null_mut()) }; 256],
        }
    }
}
