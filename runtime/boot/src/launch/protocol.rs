//! What the launcher and its agents say to each other.

use std::ffi::OsString;
use std::ops::Range;
use std::time::Duration;

use super::Bind;
use crate::message::{Notice, Request};
use crate::wire::wire;

/// A remote agent's first line is this, then its version. Login scripts may print before it.
pub const BANNER: &str = "gasline agent, protocol ";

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
    /// One host's part of a job.
    struct Plan {
        host: String,
        first_rank: u32,
        rank_count: u32,
        size: u32,
        secret: [u8; 16],
        /// Empty if the ranks are to be copies of the agent's own process.
        command: Vec<OsString>,
        env: Vec<(OsString, OsString)>,
        directory: Option<OsString>,
        bind: Bind,
        /// Whether rank 0 has standard input.
        input: bool,
        /// Whether rank 0's unfinished lines, such as prompts, are passed on at once.
        prompts: bool,
        /// The silence after which the other end is taken for lost; 0 for the local host.
        missed_heartbeats: u32,
    }
}

impl Plan {
    pub fn ranks(&self) -> Range<u32> {
        self.first_rank..self.first_rank.saturating_add(self.rank_count)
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
        0 Start { plan: Plan },
        1 Tell { notice: Notice },
        /// Ends the ranks. Unless `patient`, those that linger are killed.
        2 End { status: i32, patient: bool },
        3 Credit { bytes: u32 },
        /// For rank 0. Empty at the end of the input.
        4 Input { bytes: Vec<u8> },
        5 Heartbeat,
        /// The launcher is being suspended, so its silence means nothing.
        6 Hold,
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
            host: "h".into(),
            command: vec!["a b".into(), "".into()],
            env: vec![("K".into(), "v\n".into())],
            directory: Some("/".into()),
            ..Plan::default()
        };
        let identity = Identity { cpus: vec![1, 2], ..Identity::default() };
        let exit = Request::Exit { status: -1, reason: Some("why".into()) };
        vec![
            Down::Start { plan }.encode(),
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
