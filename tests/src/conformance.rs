//! The suite that every conduit must pass. Its cases are in the program `conformance`.

use crate::{Ended, Job, program};

impl Job {
    /// A job of the conformance program: the whole suite, or the cases given as arguments.
    pub fn conformance(ranks: u32) -> Self {
        Self::new(ranks, program("conformance")).flags(["--stats"])
    }
}

impl Ended {
    /// Asserts that a conformance job passed every case.
    #[track_caller]
    pub fn conformed(&self) -> &Self {
        self.succeeded().printed("conformed", 1)
    }

    /// A counter of `--stats`, summed over the ranks that have the path.
    pub fn counted(&self, path: &str, counter: &str) -> u64 {
        let lines =
            self.stderr.lines().filter_map(|line| line.split_once(&format!(" stats: {path} ")));
        let counts = lines
            .flat_map(|(_, counts)| counts.split(' ').filter_map(|count| count.split_once('=')));
        counts
            .filter(|(name, _)| *name == counter)
            .map(|(_, n)| n.parse::<u64>().expect("a count"))
            .sum()
    }
}
