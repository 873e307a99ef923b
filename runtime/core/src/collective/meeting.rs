//! Blocking collectives among a few neighbours, in which each member shows the others a few bytes.
//!
//! A meeting takes one round of the team's [barrier](super::shm_barrier) and no plan. It has a [`Call`], and
//! so a mismatch is found as in any collective.

use gasline_pshm::{Parcels, Spaced};

use super::mismatch::Mismatch;
use super::shm_barrier::{Round, Run};
use super::{Call, Collectives, Team};
use crate::Result;
use crate::event::{Awaited, Waiter};
use crate::thread::Thread;

const TWO_THREADS: &str =
    "two threads of this rank are in collectives of one team at once; give each a team of its own";

/// A team that can meet.
#[derive(Clone, Copy)]
#[doc(hidden)]
pub struct Meeting<'a> {
    collectives: &'static Collectives,
    team: &'a Team,
    room: usize,
    /// From one member's parcel to the next.
    stride: usize,
}

impl Collectives {
    /// Every member gets the same answer.
    #[inline(always)]
    pub fn meeting<'a>(&'static self, team: &'a Team) -> Option<Meeting<'a>> {
        (team.place.is_small_run() && self.has_shm_barrier(team)).then(|| {
            let room = Parcels::size(team.size() as usize);
            Meeting { collectives: self, team, room, stride: room }
        })
    }
}

impl Meeting<'_> {
    /// For a call in which only one member writes, and so has the room of all.
    #[inline(always)]
    pub fn with_one_writer(self) -> Self {
        Self { room: Parcels::size(1), stride: 0, ..self }
    }

    /// The most bytes that a member can show.
    #[inline(always)]
    pub fn room(self) -> usize {
        self.room
    }

    /// Has `fill` write up to `len` bytes, and returns every member's, by rank. They are aligned for any type,
    /// and may be read until this member's next collective on the team.
    ///
    /// # Safety
    /// `len` is the same on every member, and at most the [room](Self::room). No member has another collective of
    /// the team in flight.
    #[inline(always)]
    pub unsafe fn share(
        self,
        call: Call,
        len: usize,
        fill: impl FnOnce(*mut u8),
        waiter: &dyn Waiter,
    ) -> Result<Spaced> {
        Thread::client(call.name())?;
        let mut all = Spaced::packed(std::ptr::null(), 0);
        let mut done = Awaited::new(waiter);
        self.collectives.start_shared(
            self.team,
            &mut Round::new(call, None, None),
            #[inline(always)]
            |run: &Run, round: &mut Round| {
                if !run.is_idle() {
                    return Err(Mismatch::Worded(TWO_THREADS.into()).into());
                }
                let own;
                (own, all) = run.parcels(round, len, self.stride);
                fill(own);
                Ok(())
            },
            &mut done.0,
        );
        drop(done);
        Ok(all)
    }
}
