//! Shared memory between the Gasline ranks of one host.
//!
//! Each rank has a mailbox that its neighbours map. For each [`Class`] of traffic it holds a few
//! single-producer lanes, which go to the busiest sending threads, and one multi-producer inbox for
//! everyone else and for large records. Its size and the cost of polling it are therefore the same
//! however many neighbours there are.

mod answer;
mod board;
mod copy;
mod doorbell;
mod fence;
mod inbox;
mod lane;
mod lease;
mod line;
mod mailbox;
mod memory;
#[cfg(test)]
mod models;
mod neighbourhood;
mod reader;
mod sender;

pub use answer::{Answer, MAX_ANSWER};
pub use board::{Board, Mark};
pub use copy::{copy, copy_strided};
pub use doorbell::Reasons;
pub use line::Record;
pub use mailbox::{Class, MAILBOX_BYTES, MAX_RECORD};
pub use memory::{Mapping, page_size};
pub use neighbourhood::{Address, Invitation, Neighbourhood};
pub use sender::{Sender, Slot};

/// The unit tests are loom models, so there the atomics are loom's.
mod sync {
    #[cfg(test)]
    pub use loom::sync::{Mutex, MutexGuard, atomic::*};
    #[cfg(not(test))]
    pub use std::sync::{Mutex, MutexGuard, atomic::*};
}
