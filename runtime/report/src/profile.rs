//! Where a job's time went. docs/profile.md describes the JSON format, which these types are.

mod findings;
mod merge;
mod page;
mod plots;

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub use self::findings::summary;
pub use self::merge::{Snapshot, merge};
pub use self::page::page;

/// The version of the JSON format.
pub const FORMAT: u32 = 1;

/// The matrix has at most so many rows. In a larger job, each stands for several ranks.
const MATRIX_ROWS: u32 = 128;

/// What a call does, or what kind of code is run.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// A put that returns when its data is there.
    BlockingPut,
    /// A get that returns when its data is here.
    BlockingGet,
    /// An atomic that returns when it is done.
    BlockingAtomic,
    /// A message, and a wait for its answer.
    BlockingCall,
    /// A put or get that returns at once, or that has many pieces.
    #[default]
    Transfer,
    /// An atomic that returns at once.
    Atomic,
    /// A message that returns at once.
    Message,
    /// An addition to a batch of messages.
    Batched,
    /// A collective.
    Collective,
    /// A wait for operations, or for a condition.
    Wait,
    /// A poll or a test, which a program may repeat in order to wait.
    Poll,
    /// The running of a handler.
    Handler,
    /// The running of a task.
    Task,
}

impl Kind {
    /// Whether it is the program's own code, which the library runs.
    #[inline]
    pub fn is_handling(self) -> bool {
        matches!(self, Self::Handler | Self::Task)
    }
}

/// A whole job.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Profile {
    /// The version of this format.
    pub format: u32,
    /// The command of the first rank that has reported.
    pub program: String,
    /// The job's conduit.
    pub conduit: String,
    /// In order.
    pub ranks: Vec<Rank>,
    /// The program's calls, dearest first.
    pub sites: Vec<Site>,
    /// Its handlers and tasks, dearest first.
    pub handlers: Vec<Site>,
    /// Who sent how much to whom.
    pub matrix: Matrix,
}

/// One rank's time. Its four parts add up those of all its threads.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Rank {
    /// The name of its host.
    pub host: String,
    /// Whether its figures reach its end. Those of a rank that was killed stop earlier.
    pub is_complete: bool,
    /// From its start to these figures.
    pub seconds: f64,
    /// Outside the library.
    pub computing: f64,
    /// Moving data.
    pub communicating: f64,
    /// In waits and polls, and in collectives with nothing to do.
    pub waiting: f64,
    /// In handlers and tasks.
    pub handling: f64,
}

impl Rank {
    /// Its four parts.
    pub fn parts(&self) -> [f64; 4] {
        [self.computing, self.communicating, self.waiting, self.handling]
    }
}

/// The calls of one function from one place, or the runs of one handler.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Site {
    /// `file:line`, or else the name of the function that it is in.
    pub place: String,
    /// The function that it is in, if that is known.
    pub function: String,
    /// The name of the call, handler or task.
    pub call: String,
    /// What that does.
    pub kind: Kind,
    /// How many there were.
    pub calls: u64,
    /// The data that they moved.
    pub bytes: u64,
    /// Their time, less that of the handlers which ran inside them.
    pub seconds: f64,
    /// The part of that which counts as waiting.
    pub waiting: f64,
    /// How many calls moved how much.
    pub sizes: Vec<Size>,
    /// How many ranks made any.
    pub ranks: u32,
    /// For a collective: how many ranks came late.
    pub late_ranks: u32,
    /// The latest few of those.
    pub late: Vec<Late>,
}

/// The calls that moved over half of `up_to` bytes, and at most that.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Size {
    /// A power of two, or 0.
    pub up_to: u64,
    /// How many.
    pub calls: u64,
}

/// A rank that others waited for.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Late {
    /// Its rank in the job.
    pub rank: u32,
    /// How much less it waited than the rank that waited most.
    pub seconds: f64,
}

/// Traffic, with a row for the ranks that started it and a column for their targets.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Matrix {
    /// The consecutive ranks in each row and column.
    pub group: u32,
    /// Bytes put, got or sent.
    pub bytes: Vec<Vec<u64>>,
    /// Transfers, atomics and messages.
    pub operations: Vec<Vec<u64>>,
}

impl Matrix {
    /// The `group` for a job of so many ranks.
    pub fn group_for(ranks: u32) -> u32 {
        ranks.div_ceil(MATRIX_ROWS).max(1)
    }
}

impl Profile {
    /// The text of its JSON file.
    pub fn json(&self) -> String {
        let fitting = |power: u32| {
            let mut text = vec![0; 1 << power];
            let len = serde_json_core::to_slice(self, &mut text).ok()?;
            Some(String::from_utf8_lossy(&text[..len]).into_owned())
        };
        (20..).find_map(fitting).expect("it fails only for want of room") + "\n"
    }

    /// The time of all ranks, in the order of [`Rank::parts`].
    fn parts(&self) -> [f64; 4] {
        std::array::from_fn(|part| self.ranks.iter().map(|rank| rank.parts()[part]).sum())
    }

    /// `seconds` as a share of the time of all ranks.
    fn share(&self) -> impl Fn(f64) -> f64 + use<> {
        let in_sites = self.sites.iter().chain(&self.handlers).map(|site| site.seconds).sum();
        let total = self.parts().iter().sum::<f64>().max(in_sites).max(f64::MIN_POSITIVE);
        move |seconds| seconds / total
    }
}

/// The names of the four parts of a rank's time.
const PARTS: [&str; 4] = ["computing", "communicating", "waiting", "handling"];

/// The name of the file with this `extension`, for the `FILE` that a user gave.
pub fn file_name(given: &Path, extension: &str) -> PathBuf {
    match given.extension() {
        Some(own) if own == "json" || own == "html" => given.with_extension(extension),
        _ => given.with_added_extension(extension),
    }
}

fn dearest_first(sites: &[Site]) -> Vec<&Site> {
    let mut sorted = Vec::from_iter(sites);
    sorted.sort_by(|a, b| b.seconds.total_cmp(&a.seconds).then(b.calls.cmp(&a.calls)));
    sorted
}

/// The end of a name of any length, which is the part that tells most.
fn shortened(name: &str, most: usize) -> String {
    match name.char_indices().nth_back(most) {
        Some((at, c)) => format!("…{}", &name[at + c.len_utf8()..]),
        None => name.into(),
    }
}

#[cfg(test)]
mod tests;
