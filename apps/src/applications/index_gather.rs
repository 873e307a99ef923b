//! Every rank reads random elements of a distributed table.

use gasline::{Distribution, MainResult, World};

use super::room::Room;
use super::{Outcome, check, random, random_indices, timed};

/// Every rank reads random elements of a distributed table.
#[derive(Debug, Clone, clap::Parser)]
pub struct Options {
    /// The elements that each rank reads
    #[arg(long, value_name = "N", default_value_t = 5_000_000)]
    pub reads: u64,
    /// The elements that each rank owns
    #[arg(long, value_name = "N", default_value_t = 65_536, value_parser = clap::value_parser!(u32).range(1..))]
    pub elements: u32,
}

/// Collective: runs it.
pub fn run(world: &World, options: &Options) -> MainResult<Outcome> {
    let len = options.elements as usize * world.size() as usize;
    let needs = [(len as u64, 8), (options.reads, 16 * u64::from(world.size()))];
    Room::measure().admit(&needs, "give fewer --reads or --elements")?;
    let element = |index: usize| random(index as u64);
    let mut table = world.array::<u64>(len, Distribution::Cyclic)?;
    table.for_each_local(|index, value| *value = element(index))?;

    let indices = Vec::from_iter(random_indices(world.rank(), options.reads, len));
    let (values, seconds) = timed(world, || Ok(table.gather(&indices)?))?;

    check(world, values.into_iter().eq(indices.into_iter().map(element)))?;
    table.free()?;
    let summary = format!("index-gather from {len} elements");
    Ok(Outcome { summary, seconds, work: options.reads * u64::from(world.size()), unit: "reads" })
}
