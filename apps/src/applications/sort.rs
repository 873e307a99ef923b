//! Sample sort: ranks agree on splitters, and each is sent the keys between two of them.

use gasline::{MainResult, Team, World};

use super::room::Room;
use super::{Outcome, check, random_share, timed};

/// The samples that each rank offers.
const SAMPLES: usize = 64;

/// Sorts random 64-bit keys across the ranks.
#[derive(Debug, Clone, clap::Parser)]
pub struct Options {
    /// The keys that each rank starts with
    #[arg(long, value_name = "N", default_value_t = 2_000_000)]
    pub keys: u64,
}

/// Collective: returns this member's run of all the keys. Runs are in rank order.
fn sample_sort(team: &Team, mut keys: Vec<u64>) -> gasline::Result<Vec<u64>> {
    keys.sort_unstable();
    let spaced = (0..SAMPLES).filter_map(|step| keys.get(step * keys.len() / SAMPLES).copied());
    let mut samples = team.allgather_varying(&Vec::from_iter(spaced))?.concat();
    samples.sort_unstable();

    let size = team.size() as usize;
    let edge = |rank: usize| match samples.get(rank * samples.len() / size) {
        Some(splitter) => keys.partition_point(|key| key < splitter),
        None => keys.len(),
    };
    let blocks = Vec::from_iter((0..size).map(|rank| &keys[edge(rank)..edge(rank + 1)]));
    let mut mine = team.all_to_all_varying(&blocks)?.concat();
    // The stable sort finds the sorted runs and merges them.
    mine.sort();
    Ok(mine)
}

/// Collective: runs it.
pub fn run(world: &World, options: &Options) -> MainResult<Outcome> {
    Room::measure().admit(&[(options.keys, 48 * u64::from(world.size()))], "give fewer --keys")?;
    let keys_of = |rank| random_share(rank, options.keys);
    let keys = keys_of(world.rank()).collect();
    let (mine, seconds) = timed(world, || Ok(sample_sort(world, keys)?))?;

    let serial = || {
        let mut all = Vec::from_iter((0..world.size()).flat_map(keys_of));
        all.sort_unstable();
        all
    };
    check(world, world.gather_varying(0, &mine)?.is_none_or(|runs| runs.concat() == serial()))?;
    let summary =
        format!("sample sort: the fullest rank has {} keys", world.max(mine.len() as u64)?);
    Ok(Outcome { summary, seconds, work: options.keys * u64::from(world.size()), unit: "keys" })
}
