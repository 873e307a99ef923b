//! The example applications, which time and check themselves.

use std::time::Duration;

use super::{Bench, Case, Meter, Result, Row, Suite};
use crate::applications::{BRIEF, Run, histogram, options};

pub const SUITE: Suite = Suite {
    name: "applications",
    title: "Applications",
    about: "The examples at small sizes, in safe Rust. The rate is of all ranks together: updates \
            for gups and the histograms, reads for index-gather, cells for heat, edges for bfs, \
            keys for sort, nodes for uts, k-mers for kmers and the matrix's entries for cg. Only \
            histogram-blocking waits for each update.",
    cases: |_| all().map(|(name, _)| Case::new(name, 0, measure).collective().weight(4)).collect(),
};

fn all() -> impl Iterator<Item = (&'static str, Run)> {
    // Among more bins, so few updates would mostly time the first touch of each page.
    let blocking: Run =
        |world| histogram::run(world, &options("--blocking --updates 1000 --bins 512"));
    BRIEF.into_iter().chain([("histogram-blocking", blocking)])
}

fn measure(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let (_, run) = all().find(|(name, _)| *name == meter.name()).expect("the case came from here");
    meter.self_timed(|| {
        let outcome = run(&bench.world).map_err(|cause| cause.to_string())?;
        Ok((outcome.work, Duration::from_secs_f64(outcome.seconds)))
    })
}
