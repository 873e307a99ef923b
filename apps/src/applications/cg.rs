//! Conjugate gradients: solving A x = b, where A is sparse, symmetric and positive definite.
//!
//! A is the seven-point Laplacian of a cube, or comes from a file, and b is made from a known x.

mod laplacian;
mod matrix;
mod rows;
mod solver;

use std::path::PathBuf;

use gasline::{MainResult, World};

use self::solver::{Serial, Solution, TOLERANCE};
use super::{Outcome, check, random};

/// Conjugate gradients on a 3-D Poisson problem, or on a matrix from a file.
#[derive(Debug, Clone, clap::Parser)]
pub struct Options {
    /// The cells along each side of the cube
    #[arg(long, value_name = "N", default_value_t = 64, value_parser = clap::value_parser!(u32).range(1..=1 << 16))]
    pub size: u32,
    /// Read the matrix from a MatrixMarket file
    #[arg(long, value_name = "FILE", conflicts_with = "size")]
    pub matrix: Option<PathBuf>,
    /// Give up after N iterations
    #[arg(long, value_name = "N", default_value_t = 100_000)]
    pub iterations: u32,
}

/// A parallel solution. Rank 0 has all of it, and the whole matrix.
struct Solved<M> {
    whole: Option<(M, Vec<f64>)>,
    iterations: u32,
    seconds: f64,
    rows: usize,
    entries: usize,
}

/// An element of the x from which b is made.
fn known(row: usize) -> f64 {
    0.5 + random(row as u64) as f64 / u64::MAX as f64
}

/// Sums are rounded in another order, so the two solutions differ. They agree if A takes their
/// difference to within a few times what either may miss b by.
fn is_right(matrix: &impl Serial, parallel: &[f64], limit: u32) -> MainResult<bool> {
    let times = |x: &mut dyn Iterator<Item = f64>| {
        let (x, mut product) = (Vec::from_iter(x), vec![0.0; parallel.len()]);
        matrix.multiply(&x, &mut product);
        product
    };
    let norm = |vector: &[f64]| vector.iter().map(|it| it * it).sum::<f64>().sqrt();
    let b = times(&mut (0..parallel.len()).map(known));
    let Solution { x, .. } = matrix.solve(&b, limit)?;
    let missed = norm(&times(&mut x.iter().enumerate().map(|(row, x)| x - known(row))));
    let apart = norm(&times(&mut x.iter().zip(parallel).map(|(serial, x)| serial - x)));
    Ok(apart <= 4.0 * missed.max(TOLERANCE * norm(&b)))
}

fn report(world: &World, solved: Solved<impl Serial>, limit: u32) -> MainResult<Outcome> {
    let Solved { whole, iterations, seconds, rows, entries } = solved;
    check(world, whole.map_or(Ok(true), |(matrix, x)| is_right(&matrix, &x, limit))?)?;
    let summary = format!(
        "conjugate gradients on {rows} rows with {entries} entries: {iterations} iterations"
    );
    Ok(Outcome { summary, seconds, work: entries as u64 * u64::from(iterations), unit: "products" })
}

/// Collective: runs it.
pub fn run(world: &World, options: &Options) -> MainResult<Outcome> {
    let limit = options.iterations;
    match &options.matrix {
        Some(path) => report(world, rows::solve(world, path, limit)?, limit),
        None => report(world, laplacian::solve(world, options.size as usize, limit)?, limit),
    }
}

#[test]
fn the_check_refuses_a_slightly_wrong_solution() {
    let (matrix, mut x) = (laplacian::Laplacian { side: 4 }, Vec::from_iter((0..64).map(known)));
    assert!(is_right(&matrix, &x, 100).unwrap());
    x[17] += 1e-6;
    assert!(!is_right(&matrix, &x, 100).unwrap());
}
