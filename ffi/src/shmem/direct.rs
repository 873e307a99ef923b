//! Long collectives among a [few](super::few) neighbours, whose members write each other's results in place.
//!
//! The core's collectives take any buffers, and so must first say where the data is. A symmetric buffer is
//! known to all, which leaves a copy between two barriers. The first is not owed, since the specification
//! has a destination ready everywhere before any member calls. But programs forget that, and would
//! lose a result that they were still reading. Every member comes to the same choice of way.

use gasline_core::Rank;
use gasline_core::extension::Call;
use gasline_core::raw::{Reduction, copy};

use super::few::{Few, fold};
use super::space::Area;

/// What a root may copy in all, beyond its first copy. With more, its members had better fetch it.
const MOST_REPEATED: usize = 16 << 10;

/// The bytes that are reduced at a time, which stay in the first-level cache. Fewer make the reads of
/// another core's lines too short to stream.
const BLOCK: usize = 16384;

/// No two members write one of these.
const LINE: usize = 64;

/// A buffer that every member has, and that each maps on all the others.
#[derive(Clone, Copy)]
pub struct Shared<'a> {
    few: Few<'a>,
    area: &'static Area,
    offset: usize,
}

impl<'a> Few<'a> {
    /// The buffer of `len` bytes at `address`, if this call can go the direct way with it.
    #[inline(always)]
    pub fn shared(self, address: *const u8, len: usize) -> Option<Shared<'a>> {
        let (area, offset) = self.member.pe.space.area_of(address as usize, len)?;
        Some(Shared { few: self, area, offset })
    }
}

/// Each `unsafe` method needs a source that has the bytes which it names, and each returns when the
/// result is on every member.
impl Shared<'_> {
    #[inline(always)]
    fn on(self, rank: Rank) -> *mut u8 {
        let rank = self.few.member.team.job_rank(rank).expect("it is a member");
        (self.area.mapped(rank) + self.offset) as *mut u8
    }

    /// Returns once every member has done its writes.
    #[inline(never)]
    fn leave(self) {
        self.few.member.barrier();
    }

    /// The members from the next on, so that they do not all write to one at once.
    #[inline(always)]
    fn in_turn(self) -> impl Iterator<Item = Rank> {
        let team = self.few.member.team;
        (team.rank() + 1..team.size()).chain(0..team.rank() + 1)
    }

    /// Gives each member `len` bytes at `offset`, from `source` and `step` further for each rank. All have
    /// entered the call.
    #[inline(always)]
    pub unsafe fn deal(self, offset: usize, source: *const u8, step: usize, len: usize) {
        for rank in self.in_turn() {
            // SAFETY: the caller's promise, and no other member writes that part.
            unsafe { copy(self.on(rank).add(offset), source.add(rank as usize * step), len) };
        }
        self.leave();
    }

    /// Gives each member a block from this one. With a `step` of 0, all get the same.
    #[inline(always)]
    pub unsafe fn exchange(self, call: Call, source: *const u8, step: usize) {
        let len = call.bytes();
        self.few.enter(call);
        // SAFETY: the caller's promise, and the buffer has a block for each member.
        unsafe { self.deal(self.few.member.team.rank() as usize * len, source, step, len) };
    }

    #[inline(always)]
    pub fn suits_broadcast(&self, len: usize) -> bool {
        len * self.few.member.team.size().saturating_sub(2) as usize <= MOST_REPEATED
    }

    /// The root's `own` destination is not the buffer if that is to stay as it is.
    #[inline(always)]
    pub unsafe fn broadcast(self, call: Call, root: Rank, own: *mut u8, source: *const u8) {
        self.few.enter(call);
        if self.few.member.team.rank() == root {
            for to in self.in_turn().map(|rank| if rank == root { own } else { self.on(rank) }) {
                if to.cast_const() != source {
                    // SAFETY: the caller's promise, and every member has entered the call.
                    unsafe { copy(to, source, call.bytes()) };
                }
            }
        }
        self.leave();
    }

    /// Each member reduces a slice of every member's source, and writes the result to all.
    pub fn reduce(self, call: Call, source: Self, reduction: &Reduction) {
        let team = self.few.member.team;
        let len = call.bytes();
        let share = len.div_ceil(team.size() as usize).next_multiple_of(LINE);
        let start = len.min(team.rank() as usize * share);
        let end = len.min(start + share);
        let own = self.on(team.rank());
        // A result is built where it belongs, unless that is an operand.
        let is_in_place = own.addr().abs_diff(source.on(team.rank()).addr()) < len;
        let room = if is_in_place { BLOCK.min(share) } else { 0 };
        let mut spare = Vec::<u128>::with_capacity(room / size_of::<u128>());
        self.few.enter(call);
        for at in (start..end).step_by(BLOCK) {
            let len = BLOCK.min(end - at);
            // SAFETY: between the barriers only this member uses this slice of any source or result. The
            // size of every type divides a line's.
            unsafe {
                let out = if is_in_place { spare.as_mut_ptr().cast() } else { own.add(at) };
                fold(reduction, out, len, team.size(), |rank| source.on(rank).add(at));
                let results = self.in_turn().map(|rank| self.on(rank).add(at));
                results.filter(|to| *to != out).for_each(|to| copy(to, out, len));
            }
        }
        self.leave();
    }
}
