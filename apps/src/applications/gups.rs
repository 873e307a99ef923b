//! RandomAccess, by the rules of the HPC Challenge.
//!
//! A table of 2^n words starts with each equal to its index. Each of 4 × 2^n numbers of a fixed
//! sequence is XORed into the word that its low bits name. The rules let a rank hold back at most
//! 1,024 updates, and let 1% of the words come out wrong; here none may. A figure for publication
//! also needs a table that fills about half of memory.

use gasline::{Distribution, MainResult, World};

use super::room::Room;
use super::{Outcome, check, timed};

const LOOK_AHEAD: u64 = 1024;

/// RandomAccess (GUPS), by the rules of the HPC Challenge.
#[derive(Debug, Clone, clap::Parser)]
pub struct Options {
    /// The table has 2^N words, over all ranks
    #[arg(long, value_name = "N", default_value_t = 22, value_parser = clap::value_parser!(u32).range(..=48))]
    pub log_size: u32,
}

/// The sequence is the powers of x, as polynomials over GF(2) modulo x^64 + x^2 + x + 1.
#[inline]
fn times_x(number: u64) -> u64 {
    number << 1 ^ if number >> 63 == 1 { 7 } else { 0 }
}

fn multiply(left: u64, right: u64) -> u64 {
    (0..64).rev().fold(0, |sum, bit| times_x(sum) ^ if right >> bit & 1 == 1 { left } else { 0 })
}

/// The numbers of the sequence that follow the first `skipped`.
fn sequence(skipped: u64) -> impl Iterator<Item = u64> {
    let start = (0..64).rev().fold(1, |power, bit| {
        let square = multiply(power, power);
        if skipped >> bit & 1 == 1 { times_x(square) } else { square }
    });
    std::iter::successors(Some(times_x(start)), |number| Some(times_x(*number)))
}

/// Collective: runs it.
pub fn run(world: &World, options: &Options) -> MainResult<Outcome> {
    let len = 1usize << options.log_size;
    Room::measure().admit(&[(len as u64, 24)], "give a smaller --log-size")?;
    let (updates, index_of) = (4 * len as u64, |number: u64| number as usize & (len - 1));
    let mut table = world.array::<u64>(len, Distribution::Block)?;
    table.for_each_local(|index, word| *word = index as u64)?;

    let edge =
        |rank: u32| (u128::from(updates) * u128::from(rank) / u128::from(world.size())) as u64;
    let (first, end) = (edge(world.rank()), edge(world.rank() + 1));
    let mut xor = table.updater(|word, number: u64| *word ^= number)?;
    let ((), seconds) = timed(world, || {
        for (count, number) in (1..=end - first).zip(sequence(first)) {
            xor.update(index_of(number), number)?;
            if count % LOOK_AHEAD == 0 {
                xor.flush()?;
            }
        }
        Ok(xor.finish()?)
    })?;

    let serial = || {
        let mut table = Vec::from_iter(0..len as u64);
        sequence(0).take(updates as usize).for_each(|number| table[index_of(number)] ^= number);
        table
    };
    check(world, world.rank() != 0 || table.to_vec()? == serial())?;
    table.free()?;
    let gups = updates as f64 / seconds / 1e9;
    let summary = format!("RandomAccess on 2^{} words: {gups:.6} GUPS", options.log_size);
    Ok(Outcome { summary, seconds, work: updates, unit: "updates" })
}

#[test]
fn a_jump_lands_where_stepping_does() {
    assert_eq!(sequence(0).nth(63), Some(7));
    for skipped in [1, 63, 64, 100_003] {
        assert_eq!(sequence(skipped).next(), sequence(0).nth(skipped as usize));
    }
    // The period that the rules give.
    assert_eq!(sequence(1_317_624_576_693_539_401).next(), sequence(0).next());
}
