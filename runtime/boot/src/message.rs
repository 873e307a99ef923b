//! What a rank and its launcher say to each other.
//!
//! A rank inherits one end of a socket pair, its join socket, which [`JOB_VARIABLE`] names. It
//! joins by passing a control socket of its own through it. No wrapper script shares the control
//! socket, so its closing means that the rank itself is gone.

use crate::ending::{Decision, Stance};
use crate::wire::wire;

/// Holds `DESCRIPTOR:INODE:VERSION` of the join socket.
pub const JOB_VARIABLE: &str = "GASLINE_JOB";

/// Names the abstract socket at which a rank can replace a join socket that a wrapper has closed.
pub const AGENT_VARIABLE: &str = "_GASLINE_AGENT";

/// Marks the environment of a process that has joined, so that its children do not try to.
pub const JOINED_VARIABLE: &str = "GASLINE_JOINED";

/// Changes whenever a message does.
pub const VERSION: u32 = 2;

/// The reason of an exit that the program has explained itself, and of which nothing is printed.
pub const NO_COMMENT: &str = "";

/// The most that one rank may give to an allgather.
pub const MAX_CONTRIBUTION: usize = 1 << 20;

wire! {
    /// A rank's place in the job.
    struct Identity {
        rank: u32,
        size: u32,
        host: String,
        secret: [u8; 16],
        cpus: Vec<u32>,
    }
}

wire! {
    /// From a rank.
    enum Request {
        0 Gather { bytes: Vec<u8> },
        1 Exit { status: i32, reason: Option<String> },
        2 Finish,
        3 Report { lines: Vec<String> },
        4 Warn { text: String },
        /// Events for the timeline: JSON objects, each followed by a comma.
        5 Trace { events: Vec<u8> },
        /// The rank will exit, and the others have this long to. Its `Exit` follows.
        6 Leaving { status: i32, is_quiet: bool, millis: u64 },
        /// The rank has ended with 0, and has been kept waiting.
        7 Watch,
        8 Stand { stance: Stance },
    }
}

wire! {
    /// To a rank.
    enum Notice {
        0 Welcome { identity: Identity },
        1 Gathered { all: Vec<Vec<u8>> },
        2 Finished,
        3 End { status: i32 },
        4 Report,
        5 Watch,
        6 Decided { decision: Decision },
    }
}
