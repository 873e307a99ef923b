//! Active messages: handlers, requests and replies.
//!
//! Nothing deadlocks, because requests and replies share no ring or credit, every wait outside a
//! handler takes replies, and a reply never waits for room.

mod buffers;
mod dispatch;
mod long;
mod negotiate;
mod own;
mod reserved;
mod send;

use std::sync::Mutex;
use std::sync::atomic::AtomicPtr;

use gasline_pshm::Neighbourhood;

use self::buffers::Buffers;
pub use self::dispatch::{Handler, HandlerFn, Token};
pub(crate) use self::long::Long;
pub use self::negotiate::{Negotiated, Negotiation, Prepared, Recipient};
pub(crate) use self::reserved::check_unreserved;
pub use self::reserved::reserve_handlers;
use crate::Rank;
use crate::topology::Places;
use crate::transport::Transport;

pub(crate) struct ActiveMessages {
    transport: &'static Transport,
    // Parts of the transport that every send uses.
    rank: Rank,
    places: Places<'static>,
    pshm: &'static Neighbourhood,
    /// Entries are set once and never freed.
    handlers: [AtomicPtr<Handler>; 256],
    /// All that have been made. Those of a thread that has ended pass to another.
    buffers: Mutex<Vec<&'static Buffers>>,
}

impl ActiveMessages {
    pub fn new(transport: &'static Transport) -> Self {
        Self {
            transport,
            rank: transport.rank,
            places: transport.places,
            pshm: transport.shm.pshm,
            handlers: [const { AtomicPtr::new(std::ptr::null_mut()) }; 256],
            buffers: Mutex::default(),
        }
    }
}
