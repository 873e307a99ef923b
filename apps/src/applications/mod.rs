//! Example applications in safe Rust.
//!
//! Each has `Options` and a collective `run`, which times the parallel part, has rank 0 check the
//! answer against a serial one, and gives every rank the same [`Outcome`].

#![forbid(unsafe_code)]

pub mod bfs;
pub mod cg;
pub mod gups;
pub mod heat;
pub mod hello;
pub mod histogram;
pub mod index_gather;
pub mod kmers;
pub mod sort;
pub mod uts;

mod input;
mod room;

use std::fmt;
use std::time::Instant;

use clap::Parser;
use gasline::{MainResult, World};

/// A run whose answer was right.
#[derive(Debug, Clone)]
pub struct Outcome {
    /// What was computed.
    pub summary: String,
    /// The time of the slowest rank.
    pub seconds: f64,
    /// The work of all ranks together.
    pub work: u64,
    /// What the work is counted in, as a plural.
    pub unit: &'static str,
}

impl Outcome {
    /// The work of all ranks in a second.
    pub fn rate(&self) -> f64 {
        self.work as f64 / self.seconds
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { summary, seconds, work, unit } = self;
        writeln!(out, "{summary}")?;
        write!(
            out,
            "{work} {unit} in {seconds:.4} s: {:.3} million a second; ",
            self.rate() / 1e6
        )?;
        write!(out, "the answer matches the serial one")
    }
}

/// An application with its options chosen.
pub type Run = fn(&World) -> MainResult<Outcome>;

/// The applications that have a rate worth comparing, by name, at sizes that take a moment.
pub const BRIEF: [(&str, Run); 9] = [
    ("gups", |world| gups::run(world, &gups::Options { log_size: 18 })),
    ("histogram", |world| histogram::run(world, &options("--updates 2000000"))),
    ("index-gather", |world| index_gather::run(world, &options("--reads 300000"))),
    ("heat", |world| {
        heat::run(world, &heat::Options { size: world.size().max(256), ..options("--steps 200") })
    }),
    ("bfs", |world| bfs::run(world, &options("--scale 14"))),
    ("sort", |world| sort::run(world, &options("--keys 300000"))),
    ("uts", |world| uts::run(world, &options("--roots 500 --probability 0.123"))),
    ("kmers", |world| kmers::run(world, &options("--reads 2000"))),
    ("cg", |world| cg::run(world, &options("--size 24"))),
];

/// An application's options, as its command line would give them. Bad ones end the process.
pub fn options<O: Parser>(flags: &str) -> O {
    O::parse_from(["application"].into_iter().chain(flags.split_whitespace()))
}

/// Runs an application as a program.
pub fn main<O: Parser>(run: fn(&World, &O) -> MainResult<Outcome>) {
    let options = O::parse();
    gasline::run(|world| {
        let outcome = run(world, &options)?;
        if world.rank() == 0 {
            println!("{outcome}");
        }
        Ok(())
    });
}

/// Starts `work` on all ranks together, and also returns the seconds that the slowest took.
fn timed<T>(world: &World, work: impl FnOnce() -> MainResult<T>) -> MainResult<(T, f64)> {
    world.barrier()?;
    let start = Instant::now();
    let result = work()?;
    Ok((result, world.max(start.elapsed().as_secs_f64())?))
}

/// Fails on every rank unless `is_right` holds on all.
fn check(world: &World, is_right: bool) -> MainResult {
    match world.min(u32::from(is_right))? {
        0 => Err("the answer differs from the serial one".into()),
        _ => Ok(()),
    }
}

/// Number `position` of a random sequence, so that any rank can make any part of an input.
/// This is the SplitMix64 generator.
#[inline]
fn random(position: u64) -> u64 {
    let state = position.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let state = (state ^ state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let state = (state ^ state >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    state ^ state >> 31
}

/// The `count` random numbers of `rank`.
fn random_share(rank: u32, count: u64) -> impl Iterator<Item = u64> {
    (0..count).map(move |step| random(u64::from(rank) << 44 | step))
}

/// The `count` random indices of `rank`, each below `len`.
fn random_indices(rank: u32, count: u64, len: usize) -> impl Iterator<Item = usize> {
    random_share(rank, count).map(move |number| ((u128::from(number) * len as u128) >> 64) as usize)
}
