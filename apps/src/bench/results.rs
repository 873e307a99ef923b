//! The results of a run, which are also the JSON format.
//!
//! Every later release must open these files. So a new field needs a default, no field may go or
//! change its meaning, and unknown fields are ignored. Only a break of that rule raises [`FORMAT`].

use std::collections::{BTreeMap, HashSet};
use std::ops::RangeInclusive;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::Result;
use crate::json::Format;

pub const FORMAT: u32 = 1;

const FILE: Format = Format { writer: "gasline bench --json", version: FORMAT, limit: 16 << 20 };
const MAX_RUNS: usize = 64;
const MAX_ROWS: usize = 2000;
const MAX_NAME: usize = 64;
const TIMES: RangeInclusive<f64> = 1e-3..=1e15;
const RATIOS: RangeInclusive<f64> = 1e-18..=1e18;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Results {
    pub format: u32,
    /// The release that measured.
    pub version: String,
    /// False for a debug build.
    pub optimised: bool,
    /// In UTC, as in RFC 3339.
    pub started: String,
    pub elapsed_seconds: f64,
    pub machine: Machine,
    pub settings: Settings,
    /// The library that the rows were timed against, and where it is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub peer: Option<String>,
    pub runs: Vec<Run>,
    pub skipped: Vec<Omission>,
    pub failed: Vec<Omission>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Machine {
    /// In the order of their ranks.
    pub hosts: Vec<Host>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Host {
    pub name: String,
    pub ranks: u32,
    pub cpu: String,
    /// How many the job may use.
    pub cpus: u32,
    pub memory_bytes: u64,
    pub system: String,
    /// The other threads that wanted a CPU just before the run.
    pub load: u32,
    pub conduits: Vec<Conduit>,
    /// The models of its GPUs, if device memory was measured.
    #[serde(default)]
    pub devices: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Conduit {
    pub name: String,
    pub usable: bool,
    /// What it found, or why it is unusable.
    pub detail: String,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub ranks: u32,
    pub seconds: u32,
    /// What followed `gasline bench`.
    pub arguments: Vec<String>,
    /// Those of Gasline, GASNet and libfabric.
    pub variables: BTreeMap<String, String>,
}

/// What differs between the jobs of a run.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Setup {
    pub conduit: String,
    pub pshm: bool,
    pub progress: String,
}

impl std::fmt::Display for Setup {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let pshm = if self.pshm { "on" } else { "off" };
        write!(f, "{}, PSHM {pshm}, progress {}", self.conduit, self.progress)
    }
}

/// One job.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Run {
    #[serde(flatten)]
    pub setup: Setup,
    /// Whether it took on every chosen row, or only the headline ones.
    pub full: bool,
    pub rows: Vec<Row>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// Each operation completes before the next starts.
    Latency,
    /// Operations overlap.
    Rate,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Row {
    pub suite: String,
    pub name: String,
    /// What one operation carries.
    pub bytes: u64,
    pub kind: Kind,
    /// For one operation, as is `p99_ns`.
    pub median_ns: f64,
    pub p99_ns: f64,
    pub samples: u64,
    /// The operations in one sample.
    pub batch: u64,
    /// The row of the same size with which it was timed in turns.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub versus: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub against: Option<Against>,
}

/// How a row compares with the same row on another library.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Against {
    /// The other library's time.
    pub median_ns: f64,
    /// The median over rounds of our time over its time.
    pub ratio: f64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub slower_than: Option<Larger>,
}

impl Against {
    /// The highest ratio that still counts as a draw.
    pub const MARGIN: f64 = 1.05;
    /// A smaller difference counts for nothing: a loop's place in memory can make as much.
    pub const FLOOR_NS: f64 = 1.0;
}

/// A larger size of a row that takes Gasline less time.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Larger {
    pub bytes: u64,
    /// The smaller size's time over this one's.
    pub ratio: f64,
}

impl Larger {
    /// The highest ratio that still counts as in order.
    pub const MARGIN: f64 = 1.1;
}

/// What makes rows of different runs the same measurement.
pub type Key<'a> = (&'a str, u64);

impl Row {
    pub fn key(&self) -> Key<'_> {
        (&self.name, self.bytes)
    }

    /// Whether it is clearly slower than on the other library.
    pub fn loses(&self) -> bool {
        // The two medians may be from rounds in which the machine's speed differed.
        let excess = |ratio: f64| self.median_ns - self.median_ns / ratio;
        let loses = |ratio| ratio > Against::MARGIN && excess(ratio) > Against::FLOOR_NS;
        self.against.as_ref().is_some_and(|against| loses(against.ratio))
    }

    pub fn per_second(&self) -> f64 {
        1e9 / self.median_ns
    }

    pub fn bytes_per_second(&self) -> f64 {
        self.per_second() * self.bytes as f64
    }
}

/// Something that was not measured.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Omission {
    pub what: String,
    pub why: String,
}

impl Omission {
    /// Of some `rows` of a setup, or of the setup itself if there are none.
    pub fn of_rows(setup: &Setup, rows: &[String], why: String) -> Self {
        let what = match rows {
            [] => setup.to_string(),
            [first, second, more @ ..] if more.len() > 1 => {
                format!("{setup}: {first}, {second} and {} more rows", more.len())
            }
            few => format!("{setup}: {}", few.join(", ")),
        };
        Self { what, why }
    }
}

impl Results {
    pub fn to_json(&self) -> String {
        serde_json::to_string_pretty(self).expect("every key is a string") + "\n"
    }

    pub fn read(path: &Path) -> Result<Self> {
        Ok(FILE.read(path, Self::parse)?)
    }

    /// The error completes a sentence that starts with the file's name.
    pub fn parse(bytes: &[u8]) -> std::result::Result<Self, String> {
        let results: Self = FILE.parse(bytes)?;
        results.check()?;
        Ok(results)
    }

    /// Refuses whatever would make a table huge, ambiguous or meaningless.
    fn check(&self) -> std::result::Result<(), String> {
        if self.runs.len() > MAX_RUNS {
            return Err(format!("has {} runs, over the limit of {MAX_RUNS}", self.runs.len()));
        }
        let mut setups = HashSet::new();
        let mut all_keys = HashSet::new();
        for (index, Run { setup, rows, .. }) in self.runs.iter().enumerate() {
            let names =
                rows.iter().flat_map(|row| [&row.suite, &row.name].into_iter().chain(&row.versus));
            if names.chain([&setup.conduit, &setup.progress]).any(|name| name.len() > MAX_NAME) {
                return Err(format!("has a name over {MAX_NAME} bytes long in runs[{index}]"));
            }
            if !setups.insert(setup) {
                return Err(format!("repeats an earlier setup in runs[{index}]"));
            }
            let mut keys = HashSet::new();
            for (place, row) in rows.iter().enumerate() {
                let place = || format!("runs[{index}].rows[{place}]");
                let against = row.against.iter();
                let mut times =
                    against.clone().map(|it| it.median_ns).chain([row.median_ns, row.p99_ns]);
                if !times.all(|time| TIMES.contains(&time)) {
                    return Err(format!("has a time outside {TIMES:?} ns in {}", place()));
                }
                let larger = against.clone().flat_map(|it| &it.slower_than).map(|it| it.ratio);
                if !against.map(|it| it.ratio).chain(larger).all(|ratio| RATIOS.contains(&ratio)) {
                    return Err(format!("has a ratio outside {RATIOS:?} in {}", place()));
                }
                if !keys.insert(row.key()) {
                    return Err(format!("repeats an earlier name and size in {}", place()));
                }
                if all_keys.insert(row.key()) && all_keys.len() > MAX_ROWS {
                    return Err(format!("is over the limit of {MAX_ROWS} different rows"));
                }
            }
        }
        Ok(())
    }
}
