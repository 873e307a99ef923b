//! Every rank adds one to random bins of a distributed table.

use gasline::{Atomic, Distribution, MainResult, World};

use super::room::Room;
use super::{Outcome, check, random_indices, timed};

/// Every rank adds one to random bins of a distributed table.
#[derive(Debug, Clone, clap::Parser)]
pub struct Options {
    /// The updates that each rank makes
    #[arg(long, value_name = "N", default_value_t = 20_000_000)]
    #[arg(default_value_if("blocking", "true", "200000"))]
    pub updates: u64,
    /// The bins that each rank owns
    #[arg(long, value_name = "N", default_value_t = 65_536, value_parser = clap::value_parser!(u32).range(1..))]
    pub bins: u32,
    /// Wait for each update, as a remote atomic, in place of aggregating; by default, 200000 of them
    #[arg(long)]
    pub blocking: bool,
}

/// Collective: runs it.
pub fn run(world: &World, options: &Options) -> MainResult<Outcome> {
    let len = options.bins as usize * world.size() as usize;
    Room::measure().admit(&[(len as u64, 32)], "give fewer --bins")?;
    let bins_of = |rank| random_indices(rank, options.updates, len);
    let count = if options.blocking { one_at_a_time } else { aggregated };
    let (mine, seconds) = count(world, len, bins_of(world.rank()))?;

    let serial = || {
        let mut counts = vec![0; len];
        (0..world.size()).flat_map(bins_of).for_each(|bin| counts[bin] += 1);
        counts
    };
    check(world, world.gather(0, &mine)?.is_none_or(|counts| counts == serial()))?;
    let how = if options.blocking { "blocking" } else { "aggregated" };
    let each = options.updates as f64 / seconds / 1e6;
    let summary =
        format!("histogram of {len} bins: {each:.3} million {how} updates a second a rank");
    Ok(Outcome {
        summary,
        seconds,
        work: options.updates * u64::from(world.size()),
        unit: "updates",
    })
}

/// Returns this rank's block of counts, and the time taken.
fn aggregated(
    world: &World,
    len: usize,
    mut bins: impl Iterator<Item = usize>,
) -> MainResult<(Vec<u64>, f64)> {
    let mut counts = world.array::<u64>(len, Distribution::Block)?;
    let mut increment = counts.updater(|count, ()| *count += 1)?;
    let ((), seconds) = timed(world, || {
        bins.try_for_each(|bin| increment.update(bin, ()))?;
        Ok(increment.finish()?)
    })?;
    Ok((counts.with_local(|mine| mine.to_vec())?, seconds))
}

fn one_at_a_time(
    world: &World,
    len: usize,
    mut bins: impl Iterator<Item = usize>,
) -> MainResult<(Vec<u64>, f64)> {
    let mut counts = world.array::<Atomic<u64>>(len, Distribution::Block)?;
    let ((), seconds) =
        timed(world, || Ok(bins.try_for_each(|bin| counts.at(bin)?.fetch_add(1).map(drop))?))?;
    Ok((counts.with_local(|mine| mine.to_vec())?, seconds))
}
