//! The safe API.
//!
//! Its one rule: safe code never holds a reference to memory that another rank may write. Shared
//! data is plain data and is copied in and out; a real slice comes only after an [`agreement`] that
//! no member has a pointer or a transfer left. Nothing here trusts a destructor to run, the ranks
//! to make the same calls, or a message to be well formed.

mod aggregate;
mod agreement;
mod allocation;
mod array;
mod atomic;
mod block;
mod collective;
mod counter;
mod device;
mod handler;
mod message;
mod messenger;
mod pointer;
mod shared;
mod team;
mod testing;
mod transfer;
mod world;

pub use aggregate::{Aggregator, Batch};
pub use array::{DistArray, Distribution, Updater};
pub use atomic::{Atomic, Integer, Number};
pub use block::Block;
pub use counter::Counter;
pub use device::{DeviceSegment, DeviceSlice};
pub use handler::{Handler, Reply};
pub use message::{Message, Serde};
pub use pointer::{GlobalAddress, GlobalPtr, GlobalSlice};
pub use shared::{Element, Local, Shared};
pub use team::Team;
pub use testing::{Test, test};
pub use transfer::{Scope, Transfer, scope};
pub use world::{Builder, MainResult, World, run};

use std::ops::{Bound, Range, RangeBounds};

use crate::{Error, Result};

#[inline(always)]
fn check_index(call: &'static str, index: usize, len: usize) -> Result<()> {
    if index < len { Ok(()) } else { Err(Error::OutOfBounds { call, index, len }) }
}

#[inline(always)]
fn check_length(call: &'static str, given: usize, expected: usize) -> Result<()> {
    if given == expected { Ok(()) } else { Err(Error::WrongLength { call, given, expected }) }
}

#[inline]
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
        return Err(Error::BadRange { call: "slice", start, end, len });
    }
    Ok(start..end)
}
