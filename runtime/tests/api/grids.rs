//! Grids, checked against plain vectors.

use std::array::from_fn;
use std::ops::Range;
use std::time::Duration;

use gasline::Boundary::{Fixed, Periodic};
use gasline::{Boundary, Error, Grid, GridLayout, MainResult, Test, Tile, World};

use crate::{everywhere, network};

/// A grid as a vector in row-major order would hold it.
#[derive(Clone, Copy)]
struct Model<const N: usize> {
    shape: [usize; N],
    halo: usize,
    boundaries: [Boundary; N],
    tiles: [usize; N],
}

impl<const N: usize> Model<N> {
    fn new(shape: [usize; N], halo: usize, boundaries: [Boundary; N]) -> Self {
        Self { shape, halo, boundaries, tiles: [0; N] }
    }

    fn grid(&self, world: &World) -> gasline::Result<Grid<usize, N>> {
        let layout = GridLayout::new(self.shape, self.halo, Fixed);
        world.grid_with(layout.boundaries(self.boundaries).tiles(self.tiles))
    }

    /// The place in the vector of the cell for which `index` stands.
    fn place(&self, index: [isize; N]) -> Option<usize> {
        (0..N).try_fold(0, |place, axis| {
            let len = self.shape[axis];
            let wrapped = index[axis].rem_euclid(len as isize);
            let is_inside = wrapped == index[axis] || self.boundaries[axis] == Periodic;
            is_inside.then_some(place * len + wrapped as usize)
        })
    }

    /// The index of each cell of a tile, with its halo.
    fn with_halo(&self, tile: &Tile<'_, usize, N>) -> Vec<[isize; N]> {
        let halo = self.halo as isize;
        let all = indices(tile.ranges().map(|range| range.start - halo..range.end + halo));
        if tile.as_slice().is_empty() { Vec::new() } else { all }
    }

    /// Three rounds, so that each mailbox is used again.
    fn check_exchange(&self, world: &World) -> MainResult {
        let mut grid = self.grid(world)?;
        grid.with_local(|tile| {
            for round in [3, 2, 1] {
                let number = |index| self.place(index).map_or(0, |place| place + round);
                tile.indices().for_each(|index| tile[index] = number(index));
                tile.exchange_halos()?;
                let expected = Vec::from_iter(self.with_halo(tile).into_iter().map(number));
                assert_eq!(tile.as_slice(), expected, "in {:?}", self.shape);
            }
            gasline::Result::Ok(())
        })??;
        let cells = self.shape.iter().product();
        assert_eq!(grid.to_vec()?, Vec::from_iter(1..=cells));
        assert_eq!(grid.at(self.shape.map(|len| len - 1))?.get()?, cells);
        assert!(grid.at(self.shape).is_err());
        Ok(grid.free()?)
    }

    /// Every cell of every tile and halo has its own amount. A second round must add nothing.
    fn check_accumulation(&self, world: &World) -> MainResult {
        let mut grid = self.grid(world)?;
        let mut mine = vec![0; self.shape.iter().product()];
        grid.with_local(|tile| {
            for (index, amount) in self.with_halo(tile).into_iter().zip(1..) {
                tile[index] = amount * (1 + world.rank() as usize);
                self.place(index).into_iter().for_each(|place| mine[place] += tile[index]);
            }
            (0..2).try_for_each(|_| tile.accumulate_halos(|cell, more| *cell += more))
        })??;
        let all = world.allgather(&mine)?;
        let total = |place| all.iter().skip(place).step_by(mine.len()).sum::<usize>();
        assert_eq!(grid.to_vec()?, Vec::from_iter((0..mine.len()).map(total)));
        Ok(grid.free()?)
    }

    fn check(&self, world: &World) -> MainResult {
        self.check_exchange(world)?;
        self.check_accumulation(world)
    }
}

fn indices<const N: usize>(ranges: [Range<isize>; N]) -> Vec<[isize; N]> {
    let index = |mut rest: usize| {
        let mut index = [0; N];
        for axis in (0..N).rev() {
            index[axis] = ranges[axis].start + (rest % ranges[axis].len()) as isize;
            rest /= ranges[axis].len();
        }
        index
    };
    (0..ranges.iter().map(Range::len).product()).map(index).collect()
}

#[test]
fn halos_are_filled_from_the_cells_that_they_stand_for_and_emptied_into_them() {
    everywhere(|world| {
        for [first, last] in [[Fixed; 2], [Periodic; 2], [Fixed, Periodic], [Periodic, Fixed]] {
            Model::new([11, 9], 2, [first, last]).check(world)?;
            Model::new([5, 4, 7], 1, [first, last, last]).check(world)?;
            Model::new([1, 2], 1, [first, last]).check(world)?;
            Model { tiles: [1, 0], ..Model::new([3, 10], 3, [first, last]) }.check(world)?;
        }
        Model { tiles: [1, 0], ..Model::new([5000, 4], 1, [Periodic; 2]) }.check(world)?;
        Model::new([9], 0, [Periodic]).check(world)
    });
}

#[test]
fn tiles_are_cut_as_chosen_and_know_their_owners() {
    gasline::test(4, |world| {
        let layout = GridLayout::new([8, 6, 12], 2, Fixed).boundaries([Periodic, Fixed, Fixed]);
        for (tiles, last) in [
            ([0, 1, 1], [6..8, 0..6, 0..12]),
            ([2, 0, 1], [4..8, 3..6, 0..12]),
            ([1, 1, 4], [0..8, 0..6, 9..12]),
            ([1, 3, 1], [0..0, 0..0, 0..0]),
        ] {
            let mut grid = world.grid_with::<u32, 3>(layout.tiles(tiles))?;
            assert_eq!(grid.ranges(3)?, last);
            let me = world.rank();
            grid.with_local(|tile| {
                assert!(tile.indices().all(|[z, y, x]| tile.owner([z - 16, y, x]) == Some(me)));
                assert_eq!([tile.owner([0, -1, 0]), tile.owner([0, 0, 12])], [None; 2]);
                tile.indices().for_each(|index| tile[index] = me);
            })?;
            let owner = |index: [isize; 3]| grid.owner(index.map(|at| at as usize)).unwrap();
            assert!(indices([0..8, 0..6, 0..12]).into_iter().map(owner).eq(grid.to_vec()?));
            assert!(grid.owner([8, 0, 0]).is_err() && grid.ranges(4).is_err());
        }
        for tiles in [[5, 1, 1], [2, 0, 3], [1, 4, 1], [usize::MAX; 3]] {
            let error = world.grid_with::<u8, 3>(layout.tiles(tiles)).unwrap_err().to_string();
            assert!(error.contains("cannot cut") && error.contains("grids.rs"), "{error}");
        }
        let differing = layout.tiles([1 + world.rank() as usize % 2, 1, 1]);
        assert!(matches!(world.grid_with::<u8, 3>(differing), Err(Error::Mismatch { .. })));
        assert!(world.grid::<u8, 2>([9, 1], 2, Fixed).is_err());
        assert!(world.grid::<u8, 2>([usize::MAX; 2], 0, Fixed).is_err());
        Ok(())
    });
}

#[test]
fn a_section_is_the_same_box_of_the_whole() {
    everywhere(|world| {
        let model = Model::new([7, 9, 8], 1, [Fixed; 3]);
        let grid = model.grid(world)?;
        let mut whole = vec![0; 7 * 9 * 8];
        let sections =
            [[0..7, 0..9, 0..8], [1..6, 2..8, 3..7], [0..7, 4..5, 7..8], [2..2, 0..9, 0..8]];
        for (section, round) in sections.into_iter().zip(1..) {
            let signed = section.clone().map(|range| range.start as isize..range.end as isize);
            let places = Vec::from_iter(indices(signed).into_iter().flat_map(|at| model.place(at)));
            let values = Vec::from_iter(places.iter().map(|place| 1000 * round + place));
            places.iter().zip(&values).for_each(|(place, value)| whole[*place] = *value);
            if world.rank() == round as u32 % world.size() {
                grid.put_section(section.clone(), &values)?;
            }
            world.barrier()?;
            let mut got = vec![0; values.len()];
            grid.get_section(section, &mut got)?;
            assert!(got == values && grid.to_vec()? == whole);
            world.barrier()?;
        }
        let outside = grid.put_section([0..1, 0..1, 7..9], &[0; 2]);
        assert!(matches!(outside, Err(Error::BadRange { end: 9, len: 8, .. })));
        let short = grid.put_section([0..1, 0..2, 0..1], &[0]);
        assert!(matches!(short, Err(Error::WrongLength { given: 1, expected: 2, .. })));

        // A handler reaches its own rank's cells, and is refused a section with any others.
        let own = grid.ranges(world.rank())?;
        let mut expected = vec![0; own.iter().map(Range::len).product()];
        grid.get_section(own.clone(), &mut expected)?;
        let read = world.handler(move |_, len: usize| {
            assert!(matches!(grid.to_vec(), Err(Error::InHandler { .. })));
            let mut cells = vec![0; len];
            grid.get_section(own.clone(), &mut cells).map(|()| cells)
        })?;
        assert_eq!(read.call(world.rank(), &expected.len())??, expected);
        Ok(())
    });
}

#[test]
fn a_stencil_on_rows_of_swapped_tiles_is_left_in_the_grid() {
    everywhere(|world| {
        let model = Model::new([6, 10], 1, [Periodic, Fixed]);
        let mut grid = model.grid(world)?;
        let mut whole = Vec::from_iter(0..60);
        grid.put_section([0..6, 0..10], &whole)?;
        for steps in [3, 2, 1] {
            grid.with_local(|now| {
                let mut next = now.clone();
                for _ in 0..steps {
                    now.exchange_halos()?;
                    for [y, x] in now.row_starts() {
                        let [up, right] = [[y - 1, x - 1], [y, x + 1]].map(|at| now.row(at));
                        for (at, cell) in next.row_mut([y, x]).iter_mut().enumerate() {
                            *cell = 3 * up[at] + right[at];
                        }
                    }
                    std::mem::swap(now, &mut next);
                }
                gasline::Result::Ok(())
            })??;
            for _ in 0..steps {
                let cell = |index| model.place(index).map_or(0, |place| whole[place]);
                let next = |[y, x]: [isize; 2]| 3 * cell([y - 1, x - 1]) + cell([y, x + 1]);
                whole = indices([0..6, 0..10]).into_iter().map(next).collect();
            }
            assert_eq!(grid.to_vec()?, whole);
        }
        Ok(())
    });
}

#[test]
fn a_cell_or_row_outside_the_halo_panics() {
    gasline::test(1, |world| {
        world.grid::<u8, 2>([3, 4], 1, Fixed)?.with_local(|tile| {
            let tile = std::panic::AssertUnwindSafe(&*tile);
            for index in indices([-2..5, -2..6]).into_iter().chain([from_fn(|_| isize::MIN)]) {
                let [y, x] = index;
                let has_cell = std::panic::catch_unwind(|| tile[index]).is_ok();
                let has_row = std::panic::catch_unwind(|| tile.row(index).len()).is_ok();
                assert_eq!(has_cell, (-1..4).contains(&y) && (-1..5).contains(&x));
                assert_eq!(has_row, (-1..4).contains(&y) && (-1..2).contains(&x));
            }
        })?;
        Ok(())
    });
}

fn one_rank_stops_early(world: &World) -> MainResult {
    let model = Model::new([8], 1, [Periodic]);
    let mut grid = model.grid(world)?;
    let start = std::time::Instant::now();
    grid.with_local(|tile| {
        (0..3).for_each(|_| tile.exchange_halos().unwrap());
        if world.rank() == 0 {
            let error = tile.exchange_halos().unwrap_err().to_string();
            assert!(start.elapsed() >= Duration::from_secs(2));
            let cause = "rank 1 has returned from its kernel without making exchange number 4";
            assert!(error.contains(cause) && error.contains("grids.rs"), "{error}");
            assert!(tile.exchange_halos().unwrap_err().to_string().contains("has failed"));
        }
    })?;
    // The next kernel starts afresh, and takes no face that the last one left.
    grid.with_local(|tile| {
        tile.as_mut_slice().fill(7);
        tile.exchange_halos()?;
        tile.as_mut_slice().fill(8);
        tile.exchange_halos().map(|()| assert_eq!(tile.as_slice(), [8; 6]))
    })??;
    grid.with_local(|tile| {
        let result = match world.rank() {
            0 => tile.exchange_halos(),
            _ => tile.accumulate_halos(|cell, more| *cell += more),
        };
        assert!(matches!(result, Err(Error::Mismatch { rank, .. }) if rank != world.rank()));
    })?;
    Ok(())
}

#[test]
fn a_rank_that_makes_other_exchanges_is_named() {
    Test::new(2).run(one_rank_stops_early);
    network(2, "udp").env("GASLINE_PROGRESS", "off").run(one_rank_stops_early);
}
