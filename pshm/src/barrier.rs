//! Barriers in shared memory, each of which can carry a small value from every member.
//!
//! A member arrives by writing its [`Entry`] for the round, so a barrier costs it one store where
//! messages would cost a send to each reader. The entries of a group of neighbours are in its first
//! member's [`Barriers`].
//!
//! A group claims its place there with no messages, so every member must come to the same one. It
//! tries a few that the low bits of its name choose. One that it finds taken it marks as *contested*, and that place
//! is never given out again, so a member that comes later passes it by too.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};

use crate::sync::{AtomicU32, AtomicU64};

/// What a member can give with its arrival.
pub type Value = [u64; 3];

/// The rounds that a member may have open at once.
pub const OPEN_ROUNDS: usize = 8;

/// Twice that, so that all have finished with a round's entries before any can write them again.
const ROUNDS: usize = 2 * OPEN_ROUNDS;

const PLACES: usize = if cfg!(test) { 2 } else { 256 };
const ENTRIES: usize = if cfg!(test) { PLACES * ROUNDS * 4 } else { 32_000 };
const TRIES: u64 = 4;

/// A place holds 0, or a group's name, which is odd. Without its low bit, it is contested.
const CLOSED: u64 = 2;

/// One member's arrival in one round. One thread at a time writes it, and any may read it.
#[repr(C, align(32))]
#[cfg_attr(test, derive(Default))]
pub struct Entry {
    mark: AtomicU64,
    value: [AtomicU64; 3],
}

impl Entry {
    /// The `mark` is not zero, and differs from those of recent rounds. Of several members that
    /// write their entries and then read the others', at least one sees them all.
    #[inline(always)]
    pub fn write(&self, mark: u64, value: Value) {
        self.value.iter().zip(value).for_each(|(word, value)| word.store(value, Relaxed));
        self.mark.swap(mark, SeqCst);
        #[cfg(test)]
        crate::sync::fence(SeqCst); // Loom does not order sequentially consistent accesses.
    }

    /// Whether it has been written with `mark`.
    #[inline(always)]
    pub fn has(&self, mark: u64) -> bool {
        self.mark.load(SeqCst) == mark
    }

    /// For a member that has seen the mark, and has not finished the round.
    #[inline(always)]
    pub fn value(&self) -> Value {
        self.value.each_ref().map(|word| word.load(Relaxed))
    }
}

/// Valid when all zero.
#[repr(C, align(128))]
pub struct Barriers {
    entries: [Entry; ENTRIES],
    names: [AtomicU64; PLACES],
    /// How many of a place's members have left it.
    leavers: [AtomicU32; PLACES],
}

/// One member's hold on its group's place.
pub struct SharedBarrier {
    all: &'static Barriers,
    place: usize,
    entries: &'static [Entry],
    members: usize,
}

/// Rounds share no pair of cache lines.
#[inline(always)]
fn stride(members: usize) -> usize {
    members.next_multiple_of(4)
}

impl Barriers {
    /// The place of the group `name`, which is odd, or is 0 for the one group that always has a
    /// place. All its `members` get the same answer. No group here has more than `most`.
    pub fn claim(&'static self, name: u64, members: usize, most: usize) -> Option<SharedBarrier> {
        let size = ROUNDS * stride(most);
        let others = (ENTRIES / size).min(PLACES).checked_sub(1)? as u64;
        let mut tries = (0..TRIES.min(others))
            .map(|nth| 1 + ((u64::from((name / 2) as u16) + nth) % others) as usize);
        let place = if name == 0 { 0 } else { tries.find(|place| self.try_claim(*place, name))? };
        let entries = &self.entries[place * size..][..ROUNDS * stride(members)];
        Some(SharedBarrier { all: self, place, entries, members })
    }

    fn try_claim(&self, place: usize, name: u64) -> bool {
        let claim = |held: u64| match held {
            0 => Some(name),
            _ => (held & 1 == 1 && held != name).then_some(held - 1),
        };
        let (Ok(held) | Err(held)) = self.names[place].fetch_update(AcqRel, Acquire, claim);
        held == 0 || held | 1 == name
    }
}

impl SharedBarrier {
    /// Each member's entry for the round with this number.
    #[inline(always)]
    pub fn round(&self, number: u32) -> &'static [Entry] {
        &self.entries[number as usize % ROUNDS * stride(self.members)..][..self.members]
    }

    /// For a member that has finished its last round. The last to leave frees the place.
    pub fn leave(self) {
        let Self { all, place, entries, members } = self;
        if all.leavers[place].fetch_add(1, AcqRel) as usize + 1 == members {
            entries.iter().for_each(|entry| entry.mark.store(0, Relaxed));
            all.leavers[place].store(0, Relaxed);
            let free = |held| Some(if held & 1 == 1 { 0 } else { CLOSED });
            let _ = all.names[place].fetch_update(Release, Relaxed, free);
        }
    }
}

#[cfg(test)]
impl Default for Barriers {
    fn default() -> Self {
        let (names, leavers) = Default::default();
        Self { entries: std::array::from_fn(|_| Entry::default()), names, leavers }
    }
}
