//! Checking that all members of a team are making the same change to what they share.
//!
//! An agreement is a kind of collective of its own, so no other call can stand in for a vote.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use bytemuck::{Pod, Zeroable};
use gasline_core::extension::{Extension, Label, Name, placed_at};

use crate::job::team::Team;
use crate::{Error, Rank, Result};

#[derive(Debug, Clone, Copy)]
pub enum Motion {
    Allocate,
    Place,
    Free,
    IntoLocal,
    IntoShared,
    Distribute,
    Register,
    Object,
    IntoReadOnly,
}

/// For each motion, the call and its subject.
const NAMES: [(&str, &str); 9] = [
    ("alloc", "element type"),
    ("alloc", "element type"),
    ("free", "handle"),
    ("the change to local mode", "allocation"),
    ("the change to shared mode", "allocation"),
    ("array", "length, shape or distribution"),
    ("the registration of a handler", "closure, message type or array"),
    ("object", "type"),
    ("the change to read-only mode", "array"),
];

/// The most bytes with which a member describes its call, once the votes have differed.
const LONGEST_LABEL: usize = 512;

/// What a member tells the others along with its vote.
pub type Remark = [u64; 3];

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Vote {
    motion: u32,
    job_rank: Rank,
    members: u64,
    subject: u64,
    remark: Remark,
}

/// A hash that is the same on every rank.
pub fn digest(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

impl Team {
    /// Returns once all members have voted alike, with their remarks in rank order. Each gives the
    /// same number of remarks, and at least one. If the votes differ, all get an error.
    #[track_caller]
    pub(crate) fn agree(
        &self,
        motion: Motion,
        subject: u64,
        remarks: &[Remark],
    ) -> Result<Vec<Remark>> {
        let (call, noun) = NAMES[motion as usize];
        let turn = self.turn(call)?;
        let job_rank = self.runtime.rank();
        let members = self.members;
        let vote = |&remark| Vote { motion: motion as u32, job_rank, members, subject, remark };
        let mine: Vec<Vote> = remarks.iter().map(vote).collect();
        let runtime = self.runtime;
        let votes = runtime.collectives().allgather_values(
            Name::Agreement,
            self.raw(),
            &mine,
            runtime.waiter(),
        )?;
        for (index, vote) in votes.iter().enumerate() {
            let rank = (index / mine.len()) as Rank;
            let other = if vote.motion != motion as u32 {
                None
            } else if Some(vote.job_rank) != self.job_rank(rank) || vote.members != members {
                Some("team")
            } else if vote.subject != subject {
                Some(noun)
            } else {
                continue;
            };
            return Err(self.disagreement(turn.label(), rank, other)?);
        }
        turn.check()?;
        Ok(votes.into_iter().map(|vote| vote.remark).collect())
    }

    /// The error for a vote of `rank`'s that has an `other` thing, or else another motion. If any two
    /// votes differ, each member has seen one that differs from its own, so all are here.
    #[cold]
    fn disagreement(&self, ours: Label, rank: Rank, other: Option<&str>) -> Result<Error> {
        let runtime = self.runtime;
        let mut mine = ours.to_string().into_bytes();
        mine.resize(LONGEST_LABEL, 0);
        // An agreement matches whatever types the members have given.
        let all = runtime.collectives().allgather_values(
            Name::Agreement,
            self.raw(),
            &mine,
            runtime.waiter(),
        )?;
        let call = String::from_utf8_lossy(&all[rank as usize * LONGEST_LABEL..][..LONGEST_LABEL]);
        let call = call.trim_end_matches('\0');
        let mut theirs = match other {
            Some(noun) => format!("has another {noun} in its {call}"),
            None => format!("is at {call}"),
        };
        if let Some(element) = ours.element {
            theirs += &format!(", where this rank gives {element}");
        }
        Ok(Error::Mismatch { call: placed_at(ours.call, ours.place), rank, theirs })
    }

    /// An agreement with nothing to tell.
    #[track_caller]
    pub(crate) fn confirm(&self, motion: Motion, subject: u64) -> Result<()> {
        self.agree(motion, subject, &[Remark::default()]).map(drop)
    }
}
