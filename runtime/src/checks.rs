//! Checks of the indices and lengths that a program gives.

use std::ops::{Bound, Range, RangeBounds};

use gasline_core::extension::placed;

use crate::{Error, Result};

#[inline(always)]
#[track_caller]
pub fn check_index(call: &'static str, index: usize, len: usize) -> Result<()> {
    if index < len { Ok(()) } else { Err(Error::OutOfBounds { call: placed(call), index, len }) }
}

#[inline(always)]
#[track_caller]
pub fn check_length(call: &'static str, given: usize, expected: usize) -> Result<()> {
    if given == expected {
        Ok(())
    } else {
        Err(Error::WrongLength { call: placed(call), given, expected })
    }
}

#[inline]
#[track_caller]
pub fn check_range(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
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
