//! The tree in which the ranks of another launcher talk, and what passes along it.
//!
//! A rank's parent is its number with the lowest digit that is not zero, in base 16, made zero.
//! So a subtree is a range of ranks, and most edges stay within a host.

use serde::{Deserialize, Serialize};

use crate::ending::Decision;

const RADIX: u64 = 16;

/// The most ranks in the subtree of `rank`.
fn span(rank: u32) -> u64 {
    RADIX.pow(rank.trailing_zeros() / RADIX.ilog2())
}

pub fn parent(rank: u32) -> Option<u32> {
    (rank > 0).then(|| rank - (u64::from(rank) % (span(rank) * RADIX)) as u32)
}

/// In ascending order.
pub fn children(rank: u32, size: u32) -> Vec<u32> {
    let steps = (0..).map(|digit| RADIX.pow(digit)).take_while(|&step| step < span(rank));
    let all = steps.flat_map(|step| (1..RADIX).map(move |digit| u64::from(rank) + digit * step));
    all.take_while(|&child| child < size.into()).map(|child| child as u32).collect()
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Message {
    /// Up: what the ranks of a subtree give to a round, one after another.
    Part { bytes: Vec<u8> },
    /// Down: the same, for the whole job.
    Whole { bytes: Vec<u8> },
    /// Up: a user has asked a rank for a report.
    WantReport,
    /// Down.
    Report,
    /// Up.
    Answer { rank: u32, answer: crate::message::Answer },
    /// Up.
    Profile { figures: crate::profile::Figures },
    /// Down: ranks that have not come to an end by themselves are to end now.
    End { status: i32 },
    /// From a rank's router to the rank.
    Orphaned,
    /// From a rank to its router: the last round is over.
    Leave,
    /// Up: the stances of a subtree's ranks, one after another.
    Stances { bytes: Vec<u8> },
    /// Down.
    Decided { decision: Decision },
    /// Up, then down: a rank has ended with 0, and has been kept waiting.
    Watch,
    /// To all: a rank is ending the job, and the others have this long to end by themselves.
    Leaving { status: i32, is_fault: bool, millis: u64 },
    /// To all: a rank that has been told to end is waiting for its output to be read.
    Flushing,
    /// From a rank's router to the rank: the last round will never be over.
    GiveUp,
}

/// One rank's place in the tree, and the round that is passing through it.
pub struct Node {
    /// This rank, then its children.
    sources: Vec<u32>,
    parts: Vec<Option<Vec<u8>>>,
}

impl Node {
    pub fn new(rank: u32, size: u32) -> Self {
        let sources = [vec![rank], children(rank, size)].concat();
        Self { parts: vec![None; sources.len()], sources }
    }

    /// Takes the part of this rank or a child. The last of a round gives the subtree's.
    pub fn add(&mut self, source: u32, bytes: Vec<u8>) -> Option<Vec<u8>> {
        self.parts[self.sources.binary_search(&source).ok()?] = Some(bytes);
        let is_complete = self.parts.iter().all(Option::is_some);
        is_complete
            .then(|| self.parts.iter_mut().filter_map(Option::take).collect::<Vec<_>>().concat())
    }
}
