//! The seven-point Laplacian of a cube that is zero all round, on a grid with halos.

use gasline::{Boundary, MainResult, Tile, World};

use super::solver::{self, Serial, Solution};
use super::{Solved, known};
use crate::applications::room::Room;
use crate::applications::timed;

const DIAGONAL: f64 = 6.0;

pub struct Laplacian {
    pub side: usize,
}

impl Serial for Laplacian {
    fn diagonal(&self, _: usize) -> f64 {
        DIAGONAL
    }

    fn multiply(&self, x: &[f64], product: &mut [f64]) {
        let side = self.side;
        product.iter_mut().zip(x).for_each(|(product, x)| *product = DIAGONAL * x);
        for stride in [1, side, side * side] {
            let blocks = product.chunks_mut(stride * side).zip(x.chunks(stride * side));
            for (product, x) in blocks {
                product.iter_mut().zip(&x[stride..]).for_each(|(product, next)| *product -= next);
                product[stride..].iter_mut().zip(x).for_each(|(product, last)| *product -= last);
            }
        }
    }
}

/// Where each row of a tile's own cells starts, and their length.
fn rows(tile: &Tile<'_, f64, 3>) -> (impl Iterator<Item = usize> + use<>, usize) {
    let ([depth, height, width], [_, lines, line]) =
        (tile.ranges().map(|range| range.len()), tile.extents());
    let starts =
        (1..=depth).flat_map(move |z| (1..=height).map(move |y| (z * lines + y) * line + 1));
    (starts, width.max(1))
}

fn store(tile: &mut Tile<'_, f64, 3>, values: &[f64]) {
    let (starts, width) = rows(tile);
    for (start, row) in starts.zip(values.chunks(width)) {
        tile.as_mut_slice()[start..][..width].copy_from_slice(row);
    }
}

fn multiply(tile: &mut Tile<'_, f64, 3>, x: &[f64], product: &mut [f64]) -> gasline::Result<()> {
    store(tile, x);
    tile.exchange_halos()?;
    let ((starts, width), [_, lines, line]) = (rows(tile), tile.extents());
    for (start, product) in starts.zip(product.chunks_mut(width)) {
        let row = |start: usize| &tile.as_slice()[start..][..product.len()];
        let (here, steps) = (row(start), [1, line, lines * line]);
        let [[left, right], [up, down], [front, back]] =
            steps.map(|step| [row(start - step), row(start + step)]);
        for (at, cell) in product.iter_mut().enumerate() {
            let around = left[at] + right[at] + up[at] + down[at] + front[at] + back[at];
            *cell = DIAGONAL * here[at] - around;
        }
    }
    Ok(())
}

/// Collective.
pub fn solve(world: &World, side: usize, limit: u32) -> MainResult<Solved<Laplacian>> {
    let rows = side.pow(3);
    Room::measure().admit(&[(rows as u64, 88)], "give a smaller --size")?;
    let mut grid = world.grid::<f64, 3>([side; 3], 1, Boundary::Fixed)?;
    let (iterations, seconds) = grid.with_local(|tile| -> MainResult<_> {
        let row = |index: [isize; 3]| index.iter().fold(0, |row, at| row * side + *at as usize);
        let known = Vec::from_iter(tile.indices().map(row).map(known));
        let mut b = vec![0.0; known.len()];
        multiply(tile, &known, &mut b)?;
        let (Solution { x, iterations }, seconds) = timed(world, || {
            solver::solve(Some(world), &b, |_| DIAGONAL, |x, to| multiply(tile, x, to), limit)
        })?;
        store(tile, &x);
        Ok((iterations, seconds))
    })??;
    let x = (world.rank() == 0).then(|| grid.to_vec()).transpose()?;
    grid.free()?;
    let (whole, entries) = (x.map(|x| (Laplacian { side }, x)), 7 * rows - 6 * side * side);
    Ok(Solved { whole, iterations, seconds, rows, entries })
}
