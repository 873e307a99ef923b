//! What a rank and its launcher say to each other.
//!
//! A rank inherits one end of a socket pair, its join socket, which [`JOB_VARIABLE`] names. It
//! joins by passing a control socket of its own through it. No wrapper script shares the control
//! socket, so its closing means that the rank itself is gone.

use serde::{Deserialize, Serialize};

use crate::ending::{Decision, Stance};
use crate::profile::Figures;

/// Holds `DESCRIPTOR:INODE:VERSION` of the join socket.
pub const JOB_VARIABLE: &str = "GASLINE_JOB";

/// Names the abstract socket at which a rank can replace a join socket that a wrapper has closed.
pub const AGENT_VARIABLE: &str = "_GASLINE_AGENT";

/// Marks the environment of a process that has joined, so that its children do not try to.
pub const JOINED_VARIABLE: &str = "GASLINE_JOINED";

/// Changes whenever a message does.
pub const VERSION: u32 = 4;

/// The reason of an exit that the program has explained itself, and of which nothing is printed.
pub const NO_COMMENT: &str = "";

/// The most that one rank may give to an allgather.
pub const MAX_CONTRIBUTION: usize = 1 << 20;

/// A rank's place in the job.
#[derive(Debug, Clone, PartialEq, Default, Serialize, Deserialize)]
pub struct Identity {
    pub rank: u32,
    pub size: u32,
    pub host: String,
    pub secret: [u8; 16],
    pub cpus: Vec<u32>,
}

/// From a rank.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Request {
    Gather {
        bytes: Vec<u8>,
    },
    Exit {
        status: i32,
        reason: Option<String>,
    },
    Finish,
    Report {
        answer: Answer,
    },
    Warn {
        text: String,
    },
    /// Events for the timeline: JSON objects, each followed by a comma.
    Trace {
        events: Vec<u8>,
    },
    Profile {
        figures: Figures,
    },
    /// The rank will exit, and the others have this long to. Its `Exit` follows.
    Leaving {
        status: i32,
        is_quiet: bool,
        millis: u64,
    },
    /// The rank has ended with 0, and has been kept waiting.
    Watch,
    Stand {
        stance: Stance,
    },
}

/// To a rank.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Notice {
    Welcome { identity: Identity },
    Gathered { all: Vec<Vec<u8>> },
    Finished,
    End { status: i32 },
    Report,
    Watch,
    Decided { decision: Decision },
}

/// A rank's part of a hang report.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Answer {
    pub lines: Vec<String>,
    /// Whether the program's lines will follow. To look them up can take seconds.
    pub has_more: bool,
}

impl Answer {
    pub fn only(line: &str) -> Self {
        Self { lines: vec![line.into()], has_more: false }
    }
}
