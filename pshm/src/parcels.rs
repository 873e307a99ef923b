//! Room for what is too long to travel in a [barrier](crate::barrier)'s entries.
//!
//! A member fills its *parcel* before it writes its entry, and the others read it once they have seen
//! that. Rounds use two sets in turn. A member that fills a set again has passed the round between, which
//! the others entered only when they had finished reading.

use std::cell::UnsafeCell;

use crate::barrier::{PLACES, SharedBarrier};
use crate::copy::Spaced;

/// The parcels of one round together. With more, to copy them twice costs more than a second round.
const SET: usize = 2048;

/// No two members write one of these.
const LINE_PAIR: usize = 128;

/// Two sets for each of the places of one rank's barriers. Valid when all zero.
#[repr(C, align(4096))]
pub struct Parcels(UnsafeCell<[[[u8; SET]; 2]; PLACES]>);

// SAFETY: the bytes are reached only by raw pointers.
unsafe impl Sync for Parcels {}

impl Parcels {
    /// The bytes of each in a group of so many `members`.
    #[inline(always)]
    pub fn size(members: usize) -> usize {
        (SET as u32 / members as u32) as usize / LINE_PAIR * LINE_PAIR
    }

    /// The members' parcels, `stride` bytes apart, for the round of `barrier` with this number.
    #[inline(always)]
    pub fn round(&self, barrier: &SharedBarrier, number: u32, stride: usize) -> Spaced {
        let set = 2 * barrier.index + number as usize % 2;
        Spaced::packed(self.0.get().cast::<u8>().wrapping_add(set * SET), stride)
    }
}
