//! What the launcher and its agents say to each other.

use std::ffi::OsString;
use std::ops::Range;
use std::time::Duration;

use nix::sys::signal::Signal::{self, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2};
use serde::{Deserialize, Serialize};

use super::Bind;
use super::rlimits::Limit;
use crate::message::{Notice, Request};

/// A remote agent's first line is this, then its version. Login scripts may print before it.
pub const BANNER: &str = "gasline agent, protocol ";

/// Changes whenever a message between the launcher and an agent does.
pub const VERSION: u32 = 4;

/// Signals that a remote shell is made to ignore. It shares the launcher's process group, and the
/// connection must outlast these to carry what the launcher makes of them.
pub const KEPT_FROM_SHELLS: [Signal; 6] = [SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2];

/// How often each end of a remote connection shows that it is alive. Silence is counted in
/// heartbeats and not by the clock, so that an end which was stopped does not blame the other.
pub const HEARTBEAT: Duration = Duration::from_millis(500);

pub fn heartbeats(span: Duration) -> u32 {
    span.div_duration_f64(HEARTBEAT).ceil() as u32 + 1
}

/// The output that an agent may send before it needs more credit.
pub const OUTPUT_WINDOW: u32 = 256 << 10;

/// The credit added once the job is ending, so that a slow reader cannot stop ranks from flushing.
pub const LAST_OUTPUT: u32 = 32 << 20;

/// The ranks of one host.
#[derive(Debug, Clone, PartialEq, Default, Serialize, Deserialize)]
pub struct Place {
    pub host: String,
    pub first_rank: u32,
    pub rank_count: u32,
}

impl Place {
    pub fn ranks(&self) -> Range<u32> {
        self.first_rank..self.first_rank.saturating_add(self.rank_count)
    }
}

/// One of a job's programs.
#[derive(Debug, Clone, PartialEq, Default, Serialize, Deserialize)]
pub struct Program {
    /// How many consecutive ranks run it.
    pub ranks: u32,
    /// The program and its arguments.
    pub command: Vec<OsString>,
    /// Variables for these ranks alone.
    pub env: Vec<(OsString, OsString)>,
}

/// A job, as an agent needs to know it.
#[derive(Debug, Clone, PartialEq, Default, Serialize, Deserialize)]
pub struct Plan {
    pub size: u32,
    pub secret: [u8; 16],
    /// Empty if the ranks are to be copies of the agent's own process.
    pub programs: Vec<Program>,
    pub env: Vec<(OsString, OsString)>,
    /// Variables for ranks to have unless the agent has others of the same names.
    pub fallback_env: Vec<(OsString, OsString)>,
    pub directory: Option<OsString>,
    pub limits: Vec<Limit>,
    pub bind: Bind,
    /// The rank that has standard input.
    pub input: Option<u32>,
    /// Whether standard output and standard error end on a terminal.
    pub terminals: (bool, bool),
    pub grace_millis: u64,
    /// The silence after which the other end is taken for lost; 0 for the local host.
    pub missed_heartbeats: u32,
    /// Whether the agents are the tasks of one Slurm step, and share its streams.
    pub is_step: bool,
}

impl Plan {
    pub fn program_of(&self, rank: u32) -> Option<&Program> {
        let mut end = 0;
        self.programs.iter().find(|program| {
            end = program.ranks.saturating_add(end);
            rank < end
        })
    }

    pub fn is_terminal(&self, stream: usize) -> bool {
        if stream == 0 { self.terminals.0 } else { self.terminals.1 }
    }

    pub fn is_remote(&self) -> bool {
        self.missed_heartbeats > 0
    }
}

/// How a rank's process ended.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Death {
    Exited {
        status: i32,
    },
    Killed {
        signal: i32,
    },
    /// The program went without a word, and its wrapper did not say how.
    Vanished,
}

/// From the launcher.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Down {
    /// `places` are those of the agents that share this connection.
    Start {
        plan: Box<Plan>,
        places: Vec<Place>,
    },
    Tell {
        notice: Notice,
    },
    /// Ends the ranks. Unless `patient`, those that linger are killed.
    End {
        status: i32,
        patient: bool,
    },
    /// For the host whose first rank is `host`, or else for all.
    Credit {
        host: Option<u32>,
        bytes: u32,
    },
    /// For the rank that has standard input. Empty at the end of the input.
    Input {
        bytes: Vec<u8>,
    },
    Heartbeat,
    /// Stops the ranks. The launcher is stopping too, so its silence means nothing.
    Suspend,
    Resume,
    /// For the ranks that catch it. SIGINT and SIGTERM end the others.
    Signal {
        signal: i32,
    },
}

/// From an agent.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Up {
    Joined {
        rank: u32,
    },
    Asked {
        rank: u32,
        request: Request,
    },
    Died {
        rank: u32,
        death: Death,
    },
    Output {
        rank: u32,
        is_error: bool,
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
    },
    InputTaken,
    Failed {
        status: i32,
        reason: String,
    },
    Heartbeat,
    /// Every process is gone and all output has been sent.
    Done,
    /// SIGINT or SIGTERM has come straight to this host.
    Signalled {
        signal: i32,
    },
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz::decoded;
    use crate::link::Wire;
    use crate::message::Identity;
    use proptest::collection::vec;
    use proptest::prelude::*;

    /// Three orders, and then two answers.
    fn samples() -> Vec<Vec<u8>> {
        let plan = Plan {
            programs: vec![Program {
                command: vec!["a b".into(), "".into()],
                ..Program::default()
            }],
            env: vec![("K".into(), "v\n".into())],
            directory: Some("/".into()),
            ..Plan::default()
        };
        let identity = Identity { cpus: vec![1, 2], ..Identity::default() };
        let exit = Request::Exit { status: -1, reason: Some("why".into()) };
        vec![
            Down::Start { plan: plan.into(), places: vec![Place::default()] }.encode(),
            Down::Tell { notice: Notice::Welcome { identity } }.encode(),
            Down::Tell { notice: Notice::Gathered { all: vec![vec![], vec![7]] } }.encode(),
            Up::Asked { rank: 3, request: exit }.encode(),
            Up::Died { rank: 1, death: Death::Killed { signal: 9 } }.encode(),
        ]
    }

    #[test]
    fn only_a_whole_message_decodes() {
        let is_order = |bytes: &[u8]| Down::decode(bytes).is_some();
        let is_answer = |bytes: &[u8]| Up::decode(bytes).is_some();
        for (index, sample) in samples().into_iter().enumerate() {
            let decodes = if index < 3 { is_order } else { is_answer };
            assert!(decodes(&sample) && !decodes(&sample[..sample.len() - 1]));
            assert!(!decodes(&[&sample[..], &[0]].concat()));
        }
    }

    proptest! {
        #[test]
        fn damaged_messages_are_read_or_refused(
            mut bytes in prop_oneof![prop::sample::select(samples()), vec(any::<u8>(), 1..40)],
            changes in vec(any::<(prop::sample::Index, u8)>(), 0..4),
        ) {
            for (place, byte) in changes {
                *place.get_mut(&mut bytes) = byte;
            }
            decoded::<Down>(&bytes);
            decoded::<Up>(&bytes);
            decoded::<Notice>(&bytes);
            decoded::<Request>(&bytes);
        }
    }
}
