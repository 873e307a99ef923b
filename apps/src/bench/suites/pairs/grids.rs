//! A grid against slices of a vector, and its exchanges against puts that are written by hand.

use std::hint::black_box;

use gasline::Boundary::{Fixed, Periodic};
use gasline::{Atomic, GridLayout, Tile, scope};

use super::{LARGE, Pair, SMALL, WORD, compare};
use crate::bench::suites::{Bench, Meter, Result, Row, expect};

/// A tile is a few faces thick.
const FACES: &[usize] = &[SMALL, 256 << 10];

pub const PAIRS: &[Pair] = &[
    Pair::new("stencil_cells", |bench, meter| stencil(bench, meter, by_cells)).sizes(&[LARGE]),
    Pair::new("stencil_rows", |bench, meter| stencil(bench, meter, by_rows)).sizes(&[LARGE]),
    Pair::new("halo_rows", halos::<0, false>).sizes(FACES),
    Pair::new("halo_columns", halos::<1, false>).sizes(FACES),
    Pair::new("accumulate", halos::<0, true>).sizes(FACES),
    Pair::new("section", section),
];

type Cube<'a> = Tile<'a, f64, 3>;

fn by_slices(now: &[f64], next: &mut [f64], side: usize) {
    let line = side + 2;
    let plane = line * line;
    for z in 1..=side {
        for y in 1..=side {
            let start = z * plane + y * line + 1;
            let row = |start: usize| &now[start..][..side];
            let [front, back] = [row(start - plane), row(start + plane)];
            let [up, down] = [row(start - line), row(start + line)];
            let [left, right] = [row(start - 1), row(start + 1)];
            for (i, cell) in next[start..][..side].iter_mut().enumerate() {
                *cell = front[i] + back[i] + up[i] + down[i] + left[i] + right[i];
            }
        }
    }
}

fn by_rows(now: &Cube<'_>, next: &mut Cube<'_>) {
    for [z, y, x] in now.row_starts() {
        let [front, back] = [now.row([z - 1, y, x]), now.row([z + 1, y, x])];
        let [up, down] = [now.row([z, y - 1, x]), now.row([z, y + 1, x])];
        let [left, right] = [now.row([z, y, x - 1]), now.row([z, y, x + 1])];
        for (i, cell) in next.row_mut([z, y, x]).iter_mut().enumerate() {
            *cell = front[i] + back[i] + up[i] + down[i] + left[i] + right[i];
        }
    }
}

fn by_cells(now: &Cube<'_>, next: &mut Cube<'_>) {
    for [z, y, x] in now.indices() {
        next[[z, y, x]] = now[[z - 1, y, x]]
            + now[[z + 1, y, x]]
            + now[[z, y - 1, x]]
            + now[[z, y + 1, x]]
            + now[[z, y, x - 1]]
            + now[[z, y, x + 1]];
    }
}

/// Each rank's tile is a cube.
fn stencil(
    bench: &Bench,
    meter: &Meter<'_>,
    step: fn(&Cube<'_>, &mut Cube<'_>),
) -> Result<Vec<Row>> {
    let side = ((meter.bytes() / WORD) as f64).cbrt() as usize;
    let ranks = bench.world.size() as usize;
    let layout = GridLayout::new([side * ranks, side, side], 1, Fixed).tiles([ranks, 1, 1]);
    bench.world.grid_with::<f64, 3>(layout)?.with_local(|now| {
        now.as_mut_slice().iter_mut().zip(0..).for_each(|(cell, at)| *cell = f64::from(at % 97));
        let mut expected = now.as_slice().to_vec();
        let mut next = now.clone();
        let plain = || {
            by_slices(black_box(now.as_slice()), &mut expected, side);
            Ok(())
        };
        let rows = compare(meter, plain, || {
            step(black_box(now), &mut next);
            Ok(())
        })?;
        expect(next.as_slice() == expected, "two stencils differ").map(|()| rows)
    })?
}

/// The ranks are a ring of tiles along `AXIS`, each two cells thick, and a face has the case's size.
fn halos<const AXIS: usize, const ACCUMULATES: bool>(
    bench: &Bench,
    meter: &Meter<'_>,
) -> Result<Vec<Row>> {
    let world = &bench.world;
    let me = world.rank();
    let len = meter.bytes() / WORD;
    let along_axis = |along, across| if AXIS == 0 { [along, across] } else { [across, along] };
    let ranks = world.size() as usize;
    let boundaries = if AXIS == 0 { [Periodic, Fixed] } else { [Fixed, Periodic] };
    let layout = GridLayout::new(along_axis(2 * ranks, len - 2), 1, Fixed).boundaries(boundaries);
    let mut grid = world.grid_with::<u64, 2>(layout.tiles(along_axis(ranks, 1)))?;

    // By hand, each side has a place for odd steps and one for even.
    let faces = world.alloc::<u64>(4 * len)?;
    let arrivals = world.alloc::<Atomic<u64>>(2)?;
    let neighbours = [(me + world.size() - 1) % world.size(), (me + 1) % world.size()];
    let place = |layer: usize, at: usize| if AXIS == 0 { layer * len + at } else { 4 * at + layer };
    let [sent, received] = if ACCUMULATES { [[0, 3], [1, 2]] } else { [[1, 2], [0, 3]] };
    let mut cells = Vec::from_iter((0..4 * len as u64).map(|at| at + u64::from(me)));
    let start = cells.clone();
    let mut packed = [vec![0; len], vec![0; len]];
    let mut step = 0;
    let by_hand = || {
        step += 1;
        let face = |rank, side: usize| {
            faces.on(rank)?.slice((2 * side + step as usize % 2) * len..)?.slice(..len)
        };
        for side in (0..2).filter(|_| AXIS != 0) {
            (0..len).for_each(|at| packed[side][at] = cells[place(sent[side], at)]);
        }
        scope(|scope| {
            (0..2).try_for_each(|side| {
                let rank = neighbours[side];
                let from =
                    if AXIS == 0 { &cells[sent[side] * len..][..len] } else { &packed[side] };
                scope.put_signal(face(rank, 1 - side)?, from, arrivals.at(rank, 1 - side)?, 1)
            })
        })?;
        for side in 0..2 {
            arrivals.at(me, side)?.wait_until(|count| count >= step)?;
            if ACCUMULATES {
                face(me, side)?.get(&mut packed[side])?;
                let edge = &mut cells[received[side] * len..][..len];
                edge.iter_mut().zip(&packed[side]).for_each(|(cell, more)| *cell += more);
                cells[sent[side] * len..][..len].fill(0);
            } else if AXIS == 0 {
                face(me, side)?.get(&mut cells[received[side] * len..][..len])?;
            } else {
                face(me, side)?.get(&mut packed[side])?;
                (0..len).for_each(|at| cells[place(received[side], at)] = packed[side][at]);
            }
        }
        Ok(())
    };
    let (rows, got) = grid.with_local(|tile| -> Result<_> {
        tile.as_mut_slice().copy_from_slice(&start);
        let rows = compare(meter, by_hand, || match ACCUMULATES {
            true => Ok(tile.accumulate_halos(|cell, more| *cell += more)?),
            false => Ok(tile.exchange_halos()?),
        })?;
        Ok((rows, tile.as_slice().to_vec()))
    })??;
    expect(got == cells, "a halo differs from one that was put by hand")?;
    grid.free()?;
    faces.free()?;
    Ok(rows)
}

/// Each rank gets a square from the next one's tile. The plain way is a get for each row.
fn section(bench: &Bench, meter: &Meter<'_>) -> Result<Vec<Row>> {
    let world = &bench.world;
    let side = (meter.bytes() / WORD).isqrt();
    let ranks = world.size() as usize;
    let layout = GridLayout::new([side * ranks, side], 1, Fixed).tiles([ranks, 1]);
    let mut grid = world.grid_with::<u64, 2>(layout)?;
    let tile = grid.with_local(|tile| {
        tile.indices().for_each(|[y, x]| tile[[y, x]] = (y << 32 | x) as u64);
        tile.as_slice().to_vec()
    })?;
    let mut tiles = world.alloc::<u64>(tile.len())?;
    tiles.with_local(|mine| mine.copy_from_slice(&tile))?;
    let next = (world.rank() + 1) % world.size();
    let square = grid.ranges(next)?;
    let mut expected = vec![0; side * side];
    let mut got = expected.clone();
    let by_rows = || {
        let far = tiles.on(next)?;
        Ok(scope(|scope| {
            expected.chunks_mut(side).zip(1..).try_for_each(|(row, y)| {
                scope.get(far.slice(y * (side + 2) + 1..)?.slice(..side)?, row)
            })
        })?)
    };
    let rows = compare(meter, by_rows, || Ok(grid.get_section(square.clone(), &mut got)?))?;
    expect(got == expected, "a section differs from its rows")?;
    tiles.free()?;
    grid.free()?;
    Ok(rows)
}
