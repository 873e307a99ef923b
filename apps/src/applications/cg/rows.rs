//! A matrix from a file, dealt out in blocks of rows.
//!
//! For a product, each rank reads its own part of the vector in place and gathers the few other
//! elements that its rows use.

use std::path::Path;

use gasline::{Distribution, MainResult, World};

use super::matrix::{self, Entry, Matrix};
use super::solver::{self, Solution};
use super::{Solved, known};
use crate::applications::room::Room;
use crate::applications::{input, timed};

/// Collective. Rank 0 alone reads the file, so no other host needs it.
pub fn solve(world: &World, path: &Path, limit: u32) -> MainResult<Solved<Matrix>> {
    let whole = match world.rank() {
        0 => input::read(path, |text| Matrix::parse(text, Room::measure()))?,
        _ => Matrix::default(),
    };
    let mut shape = [whole.diagonal.len(), whole.entries.len()];
    world.broadcast(0, &mut shape)?;
    let [rows, entries] = shape;
    let mut vector = world.array::<f64>(rows, Distribution::Block)?;
    let edge = |rank| {
        let is_before = |it: &Entry| vector.owner(it.row as usize).is_ok_and(|owner| owner < rank);
        whole.entries.partition_point(is_before)
    };
    let blocks = (0..world.size()).map(|rank| &whole.entries[edge(rank)..edge(rank + 1)]);
    let mut mine = world.scatter_varying(0, &Vec::from_iter(blocks))?;

    let diagonal = Vec::from_iter(mine.iter().filter(|it| it.row == it.column).map(|it| it.value));
    let mut b = vec![0.0; diagonal.len()];
    matrix::multiply(&mine, known, &mut b);
    let ghosts = renumber(&mut mine, b.len());
    let multiply = |x: &[f64], product: &mut [f64]| {
        vector.with_local(|own| own.copy_from_slice(x))?;
        vector.read_only(|all| {
            let (own, far) = (all.local(), all.gather(&ghosts)?);
            let x = |at: usize| own.get(at).copied().unwrap_or_else(|| far[at - own.len()]);
            matrix::multiply(&mine, x, product);
            Ok(())
        })?
    };
    let (Solution { x, iterations }, seconds) =
        timed(world, || solver::solve(Some(world), &b, |row| diagonal[row], multiply, limit))?;
    vector.free()?;
    let whole = world.gather_varying(0, &x)?.map(|parts| (whole, parts.concat()));
    Ok(Solved { whole, iterations, seconds, rows, entries })
}

/// Numbers the columns of a block of `rows`: first the rank's own, and then the others that it uses,
/// which it returns.
fn renumber(block: &mut [Entry], rows: usize) -> Vec<usize> {
    let first = block.first().map_or(0, |entry| entry.row as usize);
    let columns = block.iter().map(|entry| entry.column as usize);
    let mut ghosts = Vec::from_iter(columns.filter(|it| !(first..first + rows).contains(it)));
    ghosts.sort_unstable();
    ghosts.dedup();
    for entry in block {
        let column = entry.column as usize;
        let place = ghosts.binary_search(&column).map_or_else(|_| column - first, |at| rows + at);
        entry.column = place as u32;
    }
    ghosts
}
