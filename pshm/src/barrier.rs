//! Barriers in shared memory, each of which can carry a small value from every member.
//!
//! A member arrives by writing its [`Entry`] for the round, so a barrier costs it one store where
//! messages would cost a send to each reader. The entries of a group of neighbours are in its first
//! member's [`Barriers`].
//!
//! A group claims its place there with no messages, so every member must come to the same one. Each
//! tries the places in an order that the group's name gives, and takes the first that is free or is
//! the group's already. A place that one member has found taken must look taken to the others too,
//! however late they come. So a place is closed when its group leaves, and is opened again only once
//! every group that has begun to pass it has passed with all its members.

use std::sync::atomic::Ordering::{AcqRel, Relaxed, Release, SeqCst};

use crate::sync::{AtomicU32, AtomicU64, fence};

/// What a member can give with its arrival.
pub type Value = [u64; 3];

/// The rounds that a member may have open at once.
pub const OPEN_ROUNDS: usize = 8;

/// Twice that, so that all have finished with a round's entries before any can write them again.
const ROUNDS: usize = 2 * OPEN_ROUNDS;

pub(crate) const PLACES: usize = if cfg!(test) { 2 } else { 256 };
const ENTRIES: usize = if cfg!(test) { PLACES * ROUNDS * 4 } else { 32_000 };

/// One member's arrival in one round. One thread at a time writes it, and any may read it.
#[repr(C, align(32))]
#[cfg_attr(test, derive(Default))]
pub struct Entry {
    value: [AtomicU64; 3],
    mark: AtomicU64,
}

impl Entry {
    /// The `mark` is not zero, and differs from those of recent rounds. Of several members that
    /// write their entries and then read the others', at least one sees them all.
    #[inline(always)]
    pub fn write(&self, mark: u64, value: Value) {
        self.publish(mark, value);
        fence(SeqCst);
    }

    /// The same with no such promise, until the caller has made a sequentially consistent fence.
    #[inline(always)]
    pub fn publish(&self, mark: u64, value: Value) {
        self.value.iter().zip(value).for_each(|(word, value)| word.store(value, Relaxed));
        self.mark.store(mark, Release);
    }

    /// Whether it has been written with `mark`.
    #[inline(always)]
    pub fn has(&self, mark: u64) -> bool {
        self.mark.load(SeqCst) == mark
    }

    /// For a member that has seen the mark, and has yet to open the round that is [`OPEN_ROUNDS`] later.
    #[inline(always)]
    pub fn value(&self) -> Value {
        self.value.each_ref().map(|word| word.load(Relaxed))
    }

    /// Where that is, aligned for any type. Nobody writes it while such a member may read it.
    #[inline(always)]
    pub fn value_address(&self) -> *const u8 {
        self.value.as_ptr().cast()
    }
}

/// Valid when all zero.
#[repr(C, align(128))]
pub struct Barriers {
    entries: [Entry; ENTRIES],
    places: [Place; PLACES],
}

#[cfg_attr(test, derive(Default))]
struct Place {
    /// 0 if it is free, a group's name, which is odd, or any even number if it is closed.
    holder: AtomicU64,
    /// The wrapping sum of the [shares](Member::share) of those who have passed, and of 1 for each
    /// who is trying it. It is 0 only when no group is part of the way past.
    passing: AtomicU64,
    /// How many of its group's members have left it.
    leavers: AtomicU32,
}

/// One member of a group.
#[derive(Debug, Clone, Copy)]
pub struct Member {
    /// The group's name: an odd number, or 0 for the one that always has a place.
    pub group: u64,
    /// The number of members.
    pub of: usize,
    /// Whether it is the first of them.
    pub is_first: bool,
}

impl Member {
    /// The shares of a whole group add up to 0. Those of any part of it make a number that looks
    /// random, which other groups' shares will not cancel.
    fn share(self) -> u64 {
        const SCRAMBLE: u64 = 0x9e37_79b9_7f4a_7c15;
        let times = if self.is_first { 1u64.wrapping_sub(self.of as u64) } else { 1 };
        self.group.wrapping_mul(SCRAMBLE).wrapping_mul(times)
    }
}

impl Place {
    /// Returns whether it is the member's group's.
    fn try_claim(&self, member: Member) -> bool {
        self.open_if_unwanted();
        self.passing.fetch_add(1, SeqCst);
        fence(SeqCst);
        // Closing it anew stops a thread that is about to open it, having seen nobody passing.
        let claim = |holder: u64| match holder {
            0 => Some(member.group),
            _ => holder.is_multiple_of(2).then_some(closed_by(member.group)),
        };
        let (Ok(holder) | Err(holder)) = self.holder.fetch_update(SeqCst, SeqCst, claim);
        let is_ours = holder == 0 || holder == member.group;
        let share = if is_ours { 0 } else { member.share() };
        self.passing.fetch_add(share.wrapping_sub(1), SeqCst);
        is_ours
    }

    fn open_if_unwanted(&self) {
        let holder = self.holder.load(SeqCst);
        fence(SeqCst);
        if holder != 0 && holder.is_multiple_of(2) && self.passing.load(SeqCst) == 0 {
            let _ = self.holder.compare_exchange(holder, 0, SeqCst, Relaxed);
        }
    }
}

/// Even and not 0. It differs between groups, so that a place is never closed twice in one way.
fn closed_by(group: u64) -> u64 {
    (group | 2) - 1
}

/// One member's hold on its group's place.
pub struct SharedBarrier {
    /// The number of the place.
    pub(crate) index: usize,
    place: &'static Place,
    entries: &'static [Entry],
    member: Member,
}

/// Rounds share no pair of cache lines.
#[inline(always)]
fn stride(members: usize) -> usize {
    members.next_multiple_of(4)
}

impl Barriers {
    /// The place of the member's group. All its members ask, and get the same answer. No group here
    /// has more than `most` members.
    pub fn claim(&'static self, member: Member, most: usize) -> Option<SharedBarrier> {
        let size = ROUNDS * stride(most);
        let others = (ENTRIES / size).min(PLACES).checked_sub(1)?;
        let first = usize::from((member.group / 2) as u16);
        let mut order = (first..first + others).map(|nth| 1 + nth % others);
        let index = match member.group {
            0 => 0,
            _ => order.find(|index| self.places[*index].try_claim(member))?,
        };
        let entries = &self.entries[index * size..][..ROUNDS * stride(member.of)];
        Some(SharedBarrier { index, place: &self.places[index], entries, member })
    }
}

impl SharedBarrier {
    /// Each member's entry for the round with this number.
    #[inline(always)]
    pub fn round(&self, number: u32) -> &'static [Entry] {
        &self.entries[number as usize % ROUNDS * stride(self.member.of)..][..self.member.of]
    }

    /// For a member that has finished its last round. The last to leave gives the place back.
    pub fn leave(self) {
        let Self { place, entries, member, .. } = self;
        if place.leavers.fetch_add(1, AcqRel) as usize + 1 == member.of {
            entries.iter().for_each(|entry| entry.mark.store(0, Relaxed));
            place.leavers.store(0, Relaxed);
            place.holder.swap(closed_by(member.group), SeqCst);
        }
    }
}

#[cfg(test)]
impl Default for Barriers {
    fn default() -> Self {
        Self { entries: std::array::from_fn(|_| Entry::default()), places: Default::default() }
    }
}
