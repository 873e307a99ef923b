//! What is measured. To add a suite, write a module with a [`Suite`] and list it in [`SUITES`].

mod applications;
mod atomics;
mod bench;
mod busy;
mod collectives;
mod cuda;
mod messages;
mod neighbours;
mod pairs;
mod pattern;
mod safe;
mod sizes;
mod spells;
mod tasks;
mod threads;
mod transfers;
mod windows;

pub use self::bench::Bench;
use super::Result;
use super::meter::Meter;
use super::results::Row;
use super::show::row_label;

pub const SUITES: &[Suite] = &[
    sizes::LATENCY,
    sizes::BANDWIDTH,
    atomics::SUITE,
    collectives::SUITE,
    threads::SUITE,
    busy::SUITE,
    spells::SUITE,
    windows::SUITE,
    neighbours::SUITE,
    safe::SUITE,
    tasks::SUITE,
    pairs::SUITE,
    cuda::SUITE,
    applications::SUITE,
];

const MAX_SIZE: u64 = 256 << 20;
const MAX_SIZES: usize = 64;

/// Cases that belong together.
pub struct Suite {
    /// For `--only` and the results.
    pub name: &'static str,
    pub title: &'static str,
    /// What a reader of the report needs to know about its rows.
    pub about: &'static str,
    /// The driver and every rank call this, and must get the same cases.
    pub cases: fn(&Choice) -> Vec<Case>,
}

/// Times an operation and checks what it did. An error ends the job.
pub type Measure = fn(&Bench, &Meter<'_>) -> Result<Vec<Row>>;

/// One operation at one size.
pub struct Case {
    pub suite: &'static str,
    /// With `bytes`, it is unique across suites.
    pub name: &'static str,
    pub bytes: usize,
    pub run: Measure,
    /// Whether it is measured in every setup.
    pub headline: bool,
    /// Whether every rank runs it. Otherwise rank 0 does, while the others poll.
    pub collective: bool,
    /// Its share of the time.
    pub weight: u32,
}

impl Case {
    fn new(name: &'static str, bytes: usize, run: Measure) -> Self {
        Self { suite: "", name, bytes, run, headline: false, collective: false, weight: 1 }
    }

    fn headline(self, headline: bool) -> Self {
        Self { headline, ..self }
    }

    fn collective(self) -> Self {
        Self { collective: true, ..self }
    }

    fn weight(self, weight: u32) -> Self {
        Self { weight, ..self }
    }

    fn is_called(&self, word: &str) -> bool {
        word == self.suite || word == self.name
    }
}

impl std::fmt::Display for Case {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&row_label((self.name, self.bytes as u64)))
    }
}

/// The flags that choose cases.
#[derive(clap::Args)]
pub struct Choice {
    /// Measure only these suites or rows, as in latency,barrier, or put,short.rtt with --against
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub only: Vec<String>,
    /// Message sizes, as in 8,4K,1M [default: eight from 8 to 1M]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = size)]
    pub sizes: Vec<usize>,
    /// The kind of memory to measure
    #[arg(long, value_name = "KIND", value_enum, default_value_t = Memory::Host)]
    pub memory: Memory,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Memory {
    Host,
    Cuda,
}

fn size(text: &str) -> Result<usize> {
    match gasline_boot::parse_size(text)? {
        bytes @ 1..=MAX_SIZE => Ok(bytes as usize),
        _ => Err(format!("a size is from 1 byte to {} MiB", MAX_SIZE >> 20).into()),
    }
}

impl Choice {
    /// The sizes that the user chose, or else `usual`: in order, and each rounded up to `unit`.
    fn sizes(&self, usual: &[usize], unit: usize) -> Vec<usize> {
        let chosen = if self.sizes.is_empty() { usual } else { &self.sizes };
        let mut sizes: Vec<_> = chosen.iter().map(|size| size.next_multiple_of(unit)).collect();
        sizes.sort_unstable();
        sizes.dedup();
        sizes
    }

    fn all_cases(&self) -> impl Iterator<Item = Case> {
        let on_device = self.memory == Memory::Cuda;
        let suites =
            SUITES.iter().filter(move |suite| (suite.name == cuda::SUITE.name) == on_device);
        suites.flat_map(|suite| {
            (suite.cases)(self).into_iter().map(|case| Case { suite: suite.name, ..case })
        })
    }

    /// The chosen cases, or only the headline ones among them.
    pub fn cases(&self, full: bool) -> Vec<Case> {
        let is_chosen =
            |case: &Case| self.only.is_empty() || self.only.iter().any(|word| case.is_called(word));
        self.all_cases().filter(|case| (full || case.headline) && is_chosen(case)).collect()
    }

    pub fn check(&self) -> Result<()> {
        if self.sizes.len() > MAX_SIZES {
            return Err(format!("--sizes takes at most {MAX_SIZES} sizes").into());
        }
        let is_known = |word: &&String| self.all_cases().any(|case| case.is_called(word));
        let Some(word) = self.only.iter().find(|word| !is_known(word)) else { return Ok(()) };
        let mut names: Vec<_> = self.all_cases().flat_map(|case| [case.suite, case.name]).collect();
        let mut seen = std::collections::HashSet::new();
        names.retain(|name| seen.insert(*name));
        Err(format!("--only: nothing is called `{word}`; choose from {}", names.join(", ")).into())
    }
}

/// The error for data that is not what was sent.
fn expect(right: bool, what: &str) -> Result<()> {
    if right { Ok(()) } else { Err(format!("wrong data: {what}").into()) }
}
