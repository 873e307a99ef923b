//! Active messages.
//!
//! Nothing deadlocks, because requests and replies share no ring or lock, every wait outside a
//! handler takes replies, and a reply to a neighbour never waits: it goes to the [`Backlog`].

mod backlog;
mod dispatch;
mod prepare;
mod record;
mod send;

pub(crate) use backlog::Backlog;
pub(crate) use dispatch::Handlers;
pub use dispatch::{Handler, HandlerFn, Token};
pub use prepare::Prepared;
pub(crate) use record::{Encoded, Header, accept_record};
pub use record::{Kind, MAX_ARGS, MAX_LONG, MAX_MEDIUM, Message};
