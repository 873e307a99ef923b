//! Shared memory between the Gasline ranks of one host.
//!
//! Each rank has a mailbox that its neighbours map. For each [`Class`] of traffic it holds a few
//! single-producer lanes, which go to the busiest sending threads, and one multi-producer inbox for
//! everyone else and for large records. Its size and the cost of polling it are therefore the same
//! however many neighbours there are.
//!
//! | Module | Job |
//! |---|---|
//! | `neighbourhood`, `mailbox`, `memory`, `padded` | meeting, and the layout of what is shared |
//! | `sender`, `reader` | choosing a ring for a record; running handlers on any polling thread |
//! | `lane`, `inbox`, `line` | the two kinds of ring |
//! | `in_place` | a reply that is written over its request |
//! | `lease`, `fence` | passing a lane from one thread to another |
//! | `doorbell`, `barrier`, `parcels`, `copy` | waking a rank; barriers that carry a value, or more; a copy that tolerates races |
//! | `process`, `core_file`, `statics` | a neighbour's private memory; what a core file holds; sharing global variables |

mod barrier;
mod copy;
mod core_file;
mod doorbell;
pub mod fence;
mod in_place;
mod inbox;
mod lane;
mod lease;
mod line;
mod mailbox;
mod memory;
#[cfg(test)]
mod models;
mod neighbourhood;
mod padded;
mod parcels;
mod process;
mod reader;
mod sender;
pub mod statics;
mod streaming;

pub use barrier::{Barriers, Entry, Member, OPEN_ROUNDS, SharedBarrier, Value};
pub use copy::{Spaced, copy, copy_strided};
pub use core_file::{OwnPages, dump_used_pages};
pub use doorbell::{Armed, Reasons};
pub use in_place::{InPlaceReply, MAX_IN_PLACE_REPLY};
pub use lane::MAX_RECORD as MAX_LANE_RECORD;
pub use line::Record;
pub use mailbox::{Class, MAILBOX_BYTES, MAX_RECORD, STAGING_BYTES};
pub use memory::{
    Handle, Mapping, Shareable, Shared, huge_page_size, page_size, segment_alignment,
};
pub use neighbourhood::{Address, Invitation, Neighbourhood};
pub use padded::CachePadded;
pub use parcels::Parcels;
pub use process::Process;
pub use reader::Mark;
pub use sender::{Sender, Slot};
pub use streaming::copy_past_cache;

/// The unit tests are loom models, so there the atomics are loom's.
mod sync {
    #[cfg(test)]
    pub use loom::sync::{Mutex, MutexGuard, atomic::*};
    #[cfg(not(test))]
    pub use std::sync::{Mutex, MutexGuard, atomic::*};
}
