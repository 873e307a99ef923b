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

/// `values` has the cells that this rank owns, in row-major order.
fn store(tile: &mut Tile<'_, f64, 3>, mut values: &[f64]) {
    for start in tile.row_starts() {
        let row = tile.row_mut(start);
        row.copy_from_slice(values.split_off(..row.len()).expect("there is one for each cell"));
    }
}

fn multiply(tile: &mut Tile<'_, f64, 3>, x: &[f64], product: &mut [f64]) -> gasline::Result<()> {
    store(tile, x);
    tile.exchange_halos()?;
    let width = tile.ranges()[2].len().max(1);
    for ([z, y, x], product) in tile.row_starts().zip(product.chunks_mut(width)) {
        let here = tile.row([z, y, x]);
        let [left, right] = [tile.row([z, y, x - 1]), tile.row([z, y, x + 1])];
        let [up, down] = [tile.row([z, y - 1, x]), tile.row([z, y + 1, x])];
        let [front, back] = [tile.row([z - 1, y, x]), tile.row([z + 1, y, x])];
        for (at, cell) in product[..here.len()].iter_mut().enumerate() {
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
    let whole = x.map(|x| (Laplacian { side }, x));
    let entries = 7 * rows - 6 * side * side;
    Ok(Solved { whole, iterations, seconds, rows, entries })
}
