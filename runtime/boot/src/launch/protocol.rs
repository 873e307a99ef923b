//! What the launcher and its agents say to each other.

use std::ffi::OsString;
use std::ops::Range;
use std::time::Duration;

use nix::sys::signal::Signal::{self, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2};

use super::Bind;
use super::rlimits::Limit;
use crate::message::{Notice, Request};
use crate::wire::wire;

/// A remote agent's first line is this, then its version. Login scripts may print before it.
pub const BANNER: &str = "gasline agent, protocol ";

/// Changes whenever a message between the launcher and an agent does.
pub const VERSION: u32 = 3;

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

wire! {
    /// The ranks of one host.
    struct Place {
        host: String,
        first_rank: u32,
        rank_count: u32,
    }
}

impl Place {
    pub fn ranks(&self) -> Range<u32> {
        self.first_rank..self.first_rank.saturating_add(self.rank_count)
    }
}

wire! {
    /// One of a job's programs.
    struct Program {
        /// How many consecutive ranks run it.
        ranks: u32,
        /// The program and its arguments.
        command: Vec<OsString>,
        /// Variables for these ranks alone.
        env: Vec<(OsString, OsString)>,
    }
}

wire! {
    /// A job, as an agent needs to know it.
    struct Plan {
        size: u32,
        secret: [u8; 16],
        /// Empty if the ranks are to be copies of the agent's own process.
        programs: Vec<Program>,
        env: Vec<(OsString, OsString)>,
        /// Variables for ranks to have unless the agent has others of the same names.
        fallback_env: Vec<(OsString, OsString)>,
        directory: Option<OsString>,
        limits: Vec<Limit>,
        bind: Bind,
        /// The rank that has standard input.
        input: Option<u32>,
        /// Whether standard output and standard error end on a terminal.
        terminals: (bool, bool),
        grace_millis: u64,
        /// The silence after which the other end is taken for lost; 0 for the local host.
        missed_heartbeats: u32,
        /// Whether the agents are the tasks of one Slurm step, and share its streams.
        is_step: bool,
    }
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

wire! {
    /// How a rank's process ended.
    enum Death {
        0 Exited { status: i32 },
        1 Killed { signal: i32 },
        /// The program went without a word, and its wrapper did not say how.
        2 Vanished,
    }
}

wire! {
    /// From the launcher.
    enum Down {
        /// `places` are those of the agents that share this connection.
        0 Start { plan: Box<Plan>, places: Vec<Place> },
        1 Tell { notice: Notice },
        /// Ends the ranks. Unless `patient`, those that linger are killed.
        2 End { status: i32, patient: bool },
        /// For the host whose first rank is `host`, or else for all.
        3 Credit { host: Option<u32>, bytes: u32 },
        /// For the rank that has standard input. Empty at the end of the input.
        4 Input { bytes: Vec<u8> },
        5 Heartbeat,
        /// Stops the ranks. The launcher is stopping too, so its silence means nothing.
        6 Suspend,
        7 Resume,
        /// For the ranks that catch it. SIGINT and SIGTERM end the others.
        8 Signal { signal: i32 },
    }
}

wire! {
    /// From an agent.
    enum Up {
        0 Joined { rank: u32 },
        1 Asked { rank: u32, request: Request },
        2 Died { rank: u32, death: Death },
        3 Output { rank: u32, is_error: bool, bytes: Vec<u8> },
        4 InputTaken,
        5 Failed { status: i32, reason: String },
        6 Heartbeat,
        /// Every process is gone and all output has been sent.
        7 Done,
        /// SIGINT or SIGTERM has come straight to this host.
        8 Signalled { signal: i32 },
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::Identity;
    use crate::wire::Wire;
    use proptest::collection::vec;
    use proptest::prelude::*;

    /// Whatever is accepted must encode to the same bytes.
    fn check<T: Wire>(bytes: &[u8]) {
        if let Some(message) = T::decode(bytes) {
            assert_eq!(message.encode(), bytes);
        }
    }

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
        let decodes = |bytes: &[u8]| Down::decode(bytes).is_some() || Up::decode(bytes).is_some();
        for sample in samples() {
            assert!(decodes(&sample) && !decodes(&sample[..sample.len() - 1]));
        }
    }

    proptest! {
        #[test]
        fn damaged_messages_are_refused_or_read_exactly(
            mut bytes in prop_oneof![prop::sample::select(samples()), vec(any::<u8>(), 1..40)],
            changes in vec(any::<(prop::sample::Index, u8)>(), 0..4),
        ) {
            for (place, byte) in changes {
                *place.get_mut(&mut bytes) = byte;
            }
            check::<Down>(&bytes);
            check::<Up>(&bytes);
            check::<Notice>(&bytes);
            check::<Request>(&bytes);
        }
    }
}
