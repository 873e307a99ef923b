//! Counting the k-mers of DNA, its substrings of k bases, in a distributed hash map.
//!
//! A k-mer and its reverse complement count as one, and those with an unknown base are skipped.

mod reads;

use std::path::PathBuf;

use gasline::{DistMap, MainResult, World};
use needletail::Sequence;
use needletail::bitkmer::bitmer_to_bytes;

use super::room::Room;
use super::{Outcome, check, input, timed};

/// The k-mers that the check looks up at once.
const LOOK_UPS: usize = 1 << 16;

/// Counts the k-mers of generated reads, or of a FASTA or FASTQ file.
#[derive(Debug, Clone, clap::Parser)]
pub struct Options {
    /// A FASTA or FASTQ file, which gzip or bgzip may have packed
    pub file: Option<PathBuf>,
    /// The bases in a k-mer
    #[arg(short, value_name = "N", default_value_t = 21, value_parser = clap::value_parser!(u8).range(1..=31))]
    pub k: u8,
    /// Generate N reads of 100 bases, which cover a random genome ten times
    #[arg(long, value_name = "N", default_value_t = 100_000, conflicts_with = "file")]
    pub reads: u32,
}

/// The canonical k-mers, at two bits a base.
fn kmers(bases: &[u8], k: u8) -> impl Iterator<Item = u64> {
    bases.bit_kmers(k, true).map(|(_, (kmer, _), _)| kmer)
}

/// Collective: deals out rank 0's `bases`, with an overlap so that each k-mer is in one part.
fn scatter(world: &World, bases: &[u8], k: u8) -> gasline::Result<Vec<u8>> {
    let size = world.size() as usize;
    let edge = |rank: usize| rank * bases.len().div_ceil(size);
    let part = |rank| {
        let end = (edge(rank + 1) + usize::from(k) - 1).min(bases.len());
        &bases[edge(rank).min(end)..end]
    };
    world.scatter_varying(0, &Vec::from_iter((0..size).map(part)))
}

/// Whether the map, which has `len` entries, has what sorting all the k-mers finds.
fn is_right(counts: &DistMap<u64, u64>, len: usize, bases: &[u8], k: u8) -> gasline::Result<bool> {
    let mut all = Vec::with_capacity(bases.len());
    all.extend(kmers(bases, k));
    all.sort_unstable();
    let mut runs = all.chunk_by(u64::eq).map(|run| (run[0], Some(run.len() as u64)));
    let mut seen = 0;
    loop {
        let (keys, serial): (Vec<_>, Vec<_>) = runs.by_ref().take(LOOK_UPS).unzip();
        if keys.is_empty() || counts.get_many(&keys)? != serial {
            return Ok(keys.is_empty() && seen == len);
        }
        seen += keys.len();
    }
}

/// Collective: runs it. Rank 0 alone reads the file, so no other host needs it.
pub fn run(world: &World, options: &Options) -> MainResult<Outcome> {
    let k = options.k;
    let bases = match &options.file {
        _ if world.rank() != 0 => Vec::new(),
        Some(path) => input::read(path, |text| reads::parse(text, k, Room::measure()))?,
        None => reads::generate(options.reads, k, Room::measure())?,
    };
    let mine = scatter(world, &bases, k)?;

    let mut counts = world.hash_map(|count: &mut u64, more| *count += more)?;
    let ((), seconds) = timed(world, || {
        kmers(&mine, k).try_for_each(|kmer| counts.update(&kmer, &1))?;
        Ok(counts.quiesce()?)
    })?;

    let distinct = counts.len()?;
    check(world, world.rank() != 0 || is_right(&counts, distinct, &bases, k)?)?;
    // Of those that are equally common, the first in the alphabet is named.
    let (mut total, mut once, mut commonest) = (0, 0u64, [0; 2]);
    for (kmer, count) in counts.finish()? {
        (total, once) = (total + count, once + u64::from(count == 1));
        commonest = commonest.max([count, !kmer]);
    }
    let mut summary = format!("{distinct} distinct {k}-mers, {} seen once", world.sum(once)?);
    if let [count @ (1..), kmer] = world.allreduce(commonest, Ord::max)? {
        let letters = String::from_utf8(bitmer_to_bytes((!kmer, k)))?;
        summary += &format!("; the commonest is {letters}, with a count of {count}");
    }
    Ok(Outcome { summary, seconds, work: world.sum(total)?, unit: "k-mers" })
}

#[test]
fn the_check_refuses_a_wrong_count_and_a_stray_entry() {
    gasline::test(1, |world| {
        let mut counts = world.hash_map(|count: &mut u64, more| *count += more)?;
        counts.insert(&0, &3)?;
        assert!(is_right(&counts, 1, b"AAANTT", 2)?);
        assert!(!is_right(&counts, 1, b"AAA", 2)? && !is_right(&counts, 2, b"AAANTT", 2)?);
        Ok(())
    });
}
