//! The safe API.
//!
//! Its one rule: safe code never holds a reference to memory that another rank may write. Shared
//! data is plain data and is copied in and out; a real slice comes only after an [`agreement`] that
//! no member has a pointer or a transfer left. Nothing here trusts a destructor to run, the ranks
//! to make the same calls, or a message to be well formed.
//!
//! Any code of the client's may panic, so the guard that owns a buffer exists before its transfer starts.

mod activity;
mod aggregate;
mod agreement;
mod allocation;
mod array;
mod atomic;
mod block;
mod collective;
mod counter;
mod device;
mod global_box;
mod grid;
mod handler;
mod lock_free;
mod map;
mod message;
mod messenger;
mod object;
mod outbox;
mod pages;
mod pointer;
mod quiescence;
mod reply;
mod route;
mod shared;
mod task;
mod team;
mod testing;
mod transfer;
mod world;

pub use aggregate::{Aggregator, Batch};
pub use array::{DistArray, Distribution, ReadOnly, Updater};
pub use atomic::{Atomic, Integer, Number};
pub use block::Block;
pub use counter::Counter;
pub use device::{DeviceSegment, DeviceSlice};
pub use global_box::GlobalBox;
pub use grid::{Boundary, Grid, Tile};
pub use handler::Handler;
pub use map::DistMap;
pub use message::{Message, Serde};
pub use object::Object;
pub use pointer::{GlobalAddress, GlobalPtr, GlobalSlice};
pub use reply::Reply;
pub use shared::{Element, Local, Shared};
pub use task::Task;
pub use team::Team;
pub use testing::{Test, test};
pub use transfer::{Scope, Transfer, scope, try_scope};
pub use world::{Builder, MainResult, World, run};

use std::ops::{Bound, Range, RangeBounds};

use gasline_core::extension::placed;

use crate::{Error, Result};

#[inline(always)]
#[track_caller]
fn check_index(call: &'static str, index: usize, len: usize) -> Result<()> {
    if index < len { Ok(()) } else { Err(Error::OutOfBounds { call: placed(call), index, len }) }
}

#[inline(always)]
#[track_caller]
fn check_length(call: &'static str, given: usize, expected: usize) -> Result<()> {
    if given == expected {
        Ok(())
    } else {
        Err(Error::WrongLength { call: placed(call), given, expected })
    }
}

#[inline]
#[track_caller]
fn check_range(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(start) => start.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(end) => end.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    if start > end || end > len {
        return Err(Error::BadRange { call: placed("slice"), start, end, len });
    }
    Ok(start..end)
}
