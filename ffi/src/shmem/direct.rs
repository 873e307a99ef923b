//! Collectives among a few neighbours, whose members write each other's results in place.
//!
//! The core's collectives take any buffers, and so must first say where the data is. A symmetric buffer is
//! known to all, which leaves a copy between two barriers. The first is not owed, since the specification
//! has a destination ready everywhere before any member calls. But programs forget that, and would
//! lose a result that they were still reading. Every member comes to the same choice between the two ways.

use std::mem::MaybeUninit;

use gasline_core::Rank;
use gasline_core::raw::{AtomicOp, Reduction, copy};

use super::collective::Member;
use super::space::Area;

/// Each member writes to every other, so in a larger team the core's trees move fewer cache lines.
const MOST_MEMBERS: Rank = 8;

/// What a root may copy in all, beyond its first copy. With more, its members had better fetch it.
const MOST_REPEATED: usize = 16 << 10;

/// This much travels with one barrier.
const IN_BARRIER: usize = 24;

/// The bytes that are reduced at a time, which stay in the first-level cache.
const BLOCK: usize = 4096;

/// No two members write one of these.
const LINE: usize = 64;

/// A buffer that every member has, and that each maps on all the others.
#[derive(Clone, Copy)]
pub struct Shared<'a> {
    member: &'a Member,
    area: &'static Area,
    offset: usize,
}

impl Member {
    /// The buffer of `len` bytes at `address`, if this call can go the direct way with it.
    #[inline(always)]
    pub fn shared(&self, address: *const u8, len: usize) -> Option<Shared<'_>> {
        let team = self.team;
        (self.pe.space.may_go_direct && team.size() <= MOST_MEMBERS).then_some(())?;
        let (area, offset) = self.pe.space.area_of(address as usize, len)?;
        let is_near = |rank| team.job_rank(rank).is_some_and(|rank| area.mapped(rank) != 0);
        (0..team.size()).all(is_near).then_some(Shared { member: self, area, offset })
    }
}

/// Each `unsafe` method needs a source that has the bytes which it names, and each returns when the
/// result is on every member.
impl Shared<'_> {
    #[inline(always)]
    fn on(self, rank: Rank) -> *mut u8 {
        let rank = self.member.team.job_rank(rank).expect("it is a member");
        (self.area.mapped(rank) + self.offset) as *mut u8
    }

    /// The members from the next on, so that they do not all write to one at once.
    #[inline(always)]
    fn in_turn(self) -> impl Iterator<Item = Rank> {
        let team = self.member.team;
        (team.rank() + 1..team.size()).chain(0..team.rank() + 1)
    }

    /// A barrier that gives every member all that any has put in `words`, which is otherwise zero.
    #[inline(always)]
    fn merge(self, words: &mut [u64; IN_BARRIER / 8]) {
        self.member.combine(words, AtomicOp::Or);
    }

    /// For a result of `total` bytes that fits a barrier, of which this member has `len` at `offset`.
    #[inline(always)]
    unsafe fn merge_into(
        self,
        own: *mut u8,
        total: usize,
        offset: usize,
        source: *const u8,
        len: usize,
    ) {
        let mut words = [0; _];
        // SAFETY: the caller's promise.
        unsafe {
            copy((&raw mut words).cast::<u8>().add(offset), source, len);
            self.merge(&mut words);
            copy(own, (&raw const words).cast(), total);
        }
    }

    /// Gives each member `len` bytes at `offset`, from `source` and `step` further for each rank. All have
    /// entered the call.
    #[inline(always)]
    unsafe fn deal(self, offset: usize, source: *const u8, step: usize, len: usize) {
        for rank in self.in_turn() {
            // SAFETY: the caller's promise, and no other member writes that part.
            unsafe { copy(self.on(rank).add(offset), source.add(rank as usize * step), len) };
        }
        self.member.barrier();
    }

    /// Gives each member a block of `len` bytes from this one. With a `step` of 0, all get the same.
    #[inline(always)]
    pub unsafe fn exchange(self, source: *const u8, step: usize, len: usize) {
        let team = self.member.team;
        let offset = team.rank() as usize * len;
        let total = team.size() as usize * len;
        // SAFETY: the caller's promise, and the buffer has a block for each member.
        unsafe {
            if step == 0 && total <= IN_BARRIER {
                return self.merge_into(self.on(team.rank()), total, offset, source, len);
            }
            self.member.barrier();
            self.deal(offset, source, step, len);
        }
    }

    #[inline(always)]
    pub fn suits_broadcast(&self, len: usize) -> bool {
        len * self.member.team.size().saturating_sub(2) as usize <= MOST_REPEATED
    }

    /// The root's `own` destination is not the buffer if that is to stay as it is.
    #[inline(always)]
    pub unsafe fn broadcast(self, root: Rank, own: *mut u8, source: *const u8, len: usize) {
        let is_root = self.member.team.rank() == root;
        if len <= IN_BARRIER {
            let total = if is_root && own.cast_const() == source { 0 } else { len };
            // SAFETY: the caller's promise.
            return unsafe {
                self.merge_into(own, total, 0, source, if is_root { len } else { 0 })
            };
        }
        self.member.barrier();
        if is_root {
            for to in self.in_turn().map(|rank| if rank == root { own } else { self.on(rank) }) {
                if to.cast_const() != source {
                    // SAFETY: the caller's promise, and every member has entered the call.
                    unsafe { copy(to, source, len) };
                }
            }
        }
        self.member.barrier();
    }

    /// Returns false, having moved no data, if some member's block is too long for this way.
    pub unsafe fn collect(self, source: *const u8, len: usize) -> bool {
        // The lengths travel with a barrier, three to a word.
        const BITS: usize = 21;
        const TOO_LONG: usize = (1 << BITS) - 1;
        let Member { pe, team, site, .. } = *self.member;
        let own = team.rank() as usize;
        let mut words = [0; _];
        words[own / 3] = (len.min(TOO_LONG) as u64) << (own % 3 * BITS);
        self.merge(&mut words);
        let length = |rank: usize| (words[rank / 3] >> (rank % 3 * BITS)) as usize & TOO_LONG;
        let lengths = (0..team.size() as usize).map(length);
        if lengths.clone().any(|len| len == TOO_LONG) {
            return false;
        }
        pe.symmetric(site, self.area.start + self.offset, lengths.clone().sum());
        // SAFETY: the caller's promise, and the buffer has room for all the blocks.
        unsafe { self.deal(lengths.take(own).sum(), source, 0, len) };
        true
    }

    #[inline(always)]
    pub fn suits_reduction(len: usize) -> bool {
        len > IN_BARRIER
    }

    /// Each member reduces a slice of every member's source, and writes the result to all.
    pub fn reduce(self, source: Self, len: usize, reduction: &Reduction) {
        let team = self.member.team;
        let share = len.div_ceil(team.size() as usize).next_multiple_of(LINE);
        let start = len.min(team.rank() as usize * share);
        let end = len.min(start + share);
        let mut block = MaybeUninit::<[u128; BLOCK / size_of::<u128>()]>::uninit();
        let out = block.as_mut_ptr().cast::<u8>();
        self.member.barrier();
        for at in (start..end).step_by(BLOCK) {
            let len = BLOCK.min(end - at);
            // SAFETY: between the barriers only this member uses this slice of any source or result. The
            // size of every type divides a line's.
            unsafe {
                let mut total = source.on(team.size() - 1).add(at);
                for rank in (0..team.size() - 1).rev() {
                    reduction.combine(out, source.on(rank).add(at), total, len);
                    total = out;
                }
                self.in_turn().for_each(|rank| copy(self.on(rank).add(at), total, len));
            }
        }
        self.member.barrier();
    }
}
