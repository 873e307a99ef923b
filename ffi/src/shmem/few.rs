//! Short collectives among a few neighbours. Each member shows the others its source in one [`Meeting`], and
//! then writes its own result.

use gasline_core::Rank;
use gasline_core::extension::{Call, Extension, Meeting, Name, Spaced};
use gasline_core::raw::{Reduction, copy};

use super::collective::Member;
use crate::error::OrFail;

/// A member of a team that can meet.
#[derive(Clone, Copy)]
pub struct Few<'a> {
    pub member: &'a Member,
    meeting: Meeting<'a>,
}

impl Member {
    #[inline(always)]
    pub fn few(&self) -> Option<Few<'_>> {
        self.pe.space.may_go_direct.then_some(())?;
        let meeting = self.pe.runtime.collectives().meeting(self.team)?;
        Some(Few { member: self, meeting })
    }
}

/// The lengths of the members' blocks in a `collect`.
#[derive(Clone, Copy)]
pub struct Lengths {
    /// Of the blocks before this member's.
    pub before: usize,
    pub total: usize,
}

/// Each `unsafe` method needs buffers that have the bytes of its call, and a source that [fits](Self::fits).
impl Few<'_> {
    #[inline(always)]
    pub fn with_one_writer(self) -> Self {
        Self { meeting: self.meeting.with_one_writer(), ..self }
    }

    #[inline(always)]
    pub fn fits(self, len: usize) -> bool {
        len <= self.meeting.room()
    }

    /// It is kept out of line, since a round is some KiB of code.
    #[inline(never)]
    unsafe fn share(&self, call: Call, len: usize, fill: &dyn Fn(*mut u8)) -> Spaced {
        let Member { pe, site, .. } = *self.member;
        // SAFETY: the caller's promise, and every collective of OpenSHMEM's blocks.
        unsafe { self.meeting.share(call, len, fill, pe.runtime.waiter()) }.or_fail(site)
    }

    /// Returns once every member has entered `call`, and has chosen the [direct](super::direct) way.
    #[inline(always)]
    pub fn enter(self, call: Call) {
        // SAFETY: there are no bytes.
        unsafe { self.share(call.on_symmetric_buffers(), 0, &|_| ()) };
    }

    #[inline(always)]
    pub unsafe fn broadcast(self, call: Call, root: Rank, destination: *mut u8, source: *const u8) {
        let len = call.bytes();
        let is_root = self.member.team.rank() == root;
        // SAFETY: the caller's promise.
        unsafe {
            let all =
                self.share(call, len, &|own| copy(own, source, if is_root { len } else { 0 }));
            if !is_root || destination.cast_const() != source {
                copy(destination, all.at(root as usize), len);
            }
        }
    }

    /// Takes a block from each member, whose source has one every `step` bytes. With a `step` of 0, it has one
    /// for all.
    #[inline(always)]
    pub unsafe fn exchange(self, call: Call, destination: *mut u8, source: *const u8, step: usize) {
        let team = self.member.team;
        let len = call.bytes();
        let shown = len + step * (team.size() as usize - 1);
        // SAFETY: the caller's promise.
        unsafe {
            let all = self.share(call, shown, &|own| copy(own, source, shown));
            for rank in 0..team.size() as usize {
                copy(
                    destination.add(rank * len),
                    all.at(rank).add(team.rank() as usize * step),
                    len,
                );
            }
        }
    }

    /// This source need not fit. If any member's does not, no data moves, and the lengths are returned.
    pub unsafe fn collect(self, destination: *mut u8, source: &[u8]) -> Result<(), Lengths> {
        const HEAD: usize = size_of::<usize>();
        let Member { pe, team, site, .. } = *self.member;
        let call = Call::varying::<u8>(Name::Allgather, team, 0).or_fail(site);
        let fits = |len| self.fits(HEAD + len);
        // SAFETY: the caller's promise, and a parcel is aligned and has room for what fits.
        unsafe {
            let all = self.share(call, self.meeting.room(), &|own| {
                own.cast::<usize>().write(source.len());
                copy(
                    own.add(HEAD),
                    source.as_ptr(),
                    if fits(source.len()) { source.len() } else { 0 },
                );
            });
            let lengths = (0..team.size() as usize).map(|rank| all.at(rank).cast::<usize>().read());
            let total = lengths.clone().sum();
            if pe.space.area_of(destination.addr(), 0).is_some() {
                pe.symmetric(site, destination.addr(), total);
            }
            if !lengths.clone().all(fits) {
                return Err(Lengths { before: lengths.take(team.rank() as usize).sum(), total });
            }
            let mut to = destination;
            for (rank, len) in lengths.enumerate() {
                copy(to, all.at(rank).add(HEAD), len);
                to = to.add(len);
            }
        }
        Ok(())
    }

    /// Reduces the sources of the first so many `members`, if there are any.
    #[inline(always)]
    pub unsafe fn reduce(
        self,
        call: Call,
        (destination, source): (*mut u8, *const u8),
        members: Rank,
        reduction: &Reduction,
    ) {
        let len = call.bytes();
        // SAFETY: the caller's promise.
        unsafe {
            let all = self.share(call, len, &|own| copy(own, source, len));
            fold(reduction, destination, len, members, |rank| all.at(rank as usize));
        }
    }
}

/// Combines the `operand`s of the first so many `members` into `out`, from the left as a loop would.
///
/// # Safety
/// Each has `len` bytes of whole elements, and `out` is apart from the operands.
#[inline(always)]
pub unsafe fn fold(
    reduction: &Reduction,
    out: *mut u8,
    len: usize,
    members: Rank,
    operand: impl Fn(Rank) -> *mut u8,
) {
    let mut total = operand(0);
    // SAFETY: the caller's promise.
    unsafe {
        if members == 1 {
            copy(out, total, len);
        }
        for rank in 1..members {
            reduction.combine(out, total, operand(rank), len);
            total = out;
        }
    }
}
