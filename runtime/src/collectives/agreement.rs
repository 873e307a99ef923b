//! Checking that all members of a team are making the same change to what they share.
//!
//! An agreement is a kind of collective of its own, so no other call can stand in for a vote.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};

use bytemuck::{Pod, Zeroable};
use gasline_core::extension::{Extension, Name, placed};

use crate::job::activity::client;
use crate::job::team::Team;
use crate::{Error, Rank, Result};

#[derive(Debug, Clone, Copy)]
pub enum Motion {
    Allocate,
    Reclaim,
    Place,
    Free,
    IntoLocal,
    IntoShared,
    Distribute,
    Register,
    Finish,
    Release,
    Object,
    IntoReadOnly,
}

/// For each motion, the call and its subject.
const NAMES: [(&str, &str); 12] = [
    ("alloc", "element type"),
    ("alloc", "element type"),
    ("alloc", "element type"),
    ("free", "allocation"),
    ("the change to local mode", "allocation"),
    ("the change to shared mode", "allocation"),
    ("array", "length, shape or distribution"),
    ("the registration of a handler", "closure, message type or array"),
    ("finish", "aggregator or updater"),
    ("the release of a handler, task or object", "one"),
    ("object", "type"),
    ("the change to read-only mode", "array"),
];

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
        client(call)?;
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
            let theirs = if vote.motion != motion as u32 {
                let name = NAMES.get(vote.motion as usize).map_or("another call", |names| names.0);
                format!("is at {name}")
            } else if (Some(vote.job_rank), vote.members) != (self.job_rank(rank), members) {
                "has another team".into()
            } else if vote.subject != subject {
                format!("has another {noun}")
            } else {
                continue;
            };
            return Err(Error::Mismatch { call: placed(call), rank, theirs });
        }
        Ok(votes.into_iter().map(|vote| vote.remark).collect())
    }

    /// An agreement with nothing to tell.
    #[track_caller]
    pub(crate) fn confirm(&self, motion: Motion, subject: u64) -> Result<()> {
        self.agree(motion, subject, &[Remark::default()]).map(drop)
    }
}
