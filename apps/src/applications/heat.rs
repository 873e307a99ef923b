//! Heat spreads over a square plate with cold edges, by a five-point stencil.
//!
//! Each rank has a tile of a grid and a clone of it, which take turns as the next step. There is no
//! barrier between steps.

use std::fs::File;
use std::io::BufWriter;
use std::path::{Path, PathBuf};

use gasline::{Boundary, MainResult, Tile, World};

use super::room::Room;
use super::{Outcome, check, timed};

/// Heat spreads over a square plate.
#[derive(Debug, Clone, clap::Parser)]
pub struct Options {
    /// The cells along each side
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = clap::value_parser!(u32).range(3..=1 << 20))]
    pub size: u32,
    /// The steps in time
    #[arg(long, value_name = "N", default_value_t = 1000)]
    pub steps: u32,
    /// Write the final temperatures as a PNG picture
    #[arg(long, value_name = "FILE")]
    pub picture: Option<PathBuf>,
}

/// At the start, a ring and a bar across it are hot.
fn initial(width: usize, row: usize, column: usize) -> f64 {
    let [x, y] = [column, row].map(|at| at as f64 / width as f64 - 0.5);
    // With `hypot`, a package of the command would need a newer glibc than Red Hat 9 has.
    f64::from((0.25..0.33).contains(&(x * x + y * y).sqrt()) || (x + y).abs() < 0.04)
}

/// Computes a row from those of its cells and of their four neighbours.
fn relax(next: &mut [f64], [here, up, down, left, right]: [&[f64]; 5]) {
    for (at, cell) in next.iter_mut().enumerate() {
        *cell = 0.2 * (here[at] + up[at] + down[at] + left[at] + right[at]);
    }
}

/// The whole plate, on vectors that have a cold row above it and below.
fn serial(width: usize, steps: u32) -> Vec<f64> {
    let mut now = vec![0.0; (width + 2) * width];
    let mut next = now.clone();
    for row in 0..width {
        (1..width - 1).for_each(|at| now[(row + 1) * width + at] = initial(width, row, at));
    }
    for _ in 0..steps {
        for start in (1..=width).map(|row| row * width + 1) {
            let starts = [start, start - width, start + width, start - 1, start + 1];
            relax(&mut next[start..][..width - 2], starts.map(|start| &now[start..]));
        }
        std::mem::swap(&mut now, &mut next);
    }
    now[width..][..width * width].to_vec()
}

fn spread(now: &mut Tile<'_, f64, 2>, steps: u32) -> gasline::Result<()> {
    let mut next = now.clone();
    for _ in 0..steps {
        now.exchange_halos()?;
        for [y, x] in now.row_starts() {
            let starts = [[y, x], [y - 1, x], [y + 1, x], [y, x - 1], [y, x + 1]];
            relax(next.row_mut([y, x]), starts.map(|start| now.row(start)));
        }
        std::mem::swap(now, &mut next);
    }
    Ok(())
}

/// Collective: runs it.
pub fn run(world: &World, options: &Options) -> MainResult<Outcome> {
    let width = options.size as usize;
    Room::measure().admit(&[((width * width) as u64, 48)], "give a smaller --size")?;
    // The first and last columns stay cold, so they are the halo.
    let mut grid = world.grid::<f64, 2>([width, width - 2], 1, Boundary::Fixed)?;
    let ((), seconds) = grid.with_local(|tile| {
        for [y, x] in tile.indices() {
            tile[[y, x]] = initial(width, y as usize, x as usize + 1);
        }
        timed(world, || Ok(spread(tile, options.steps)?))
    })??;

    let inside = (world.rank() == 0).then(|| grid.to_vec()).transpose()?;
    grid.free()?;
    let plate = inside.map(|cells| {
        Vec::from_iter(cells.chunks(width - 2).flat_map(|row| [&[0.0], row, &[0.0]].concat()))
    });
    check(world, plate.as_ref().is_none_or(|plate| *plate == serial(width, options.steps)))?;
    let hottest = world.max(plate.iter().flatten().copied().fold(0.0, f64::max))?;
    if let (Some(plate), Some(path)) = (&plate, &options.picture) {
        draw(path, options.size, plate, hottest)
            .map_err(|cause| format!("cannot write {}: {cause}", path.display()))?;
    }
    let summary = format!("heat on {width} x {width} cells: the hottest ends at {hottest:.4}");
    let work = (width * width) as u64 * u64::from(options.steps);
    Ok(Outcome { summary, seconds, work, unit: "cell updates" })
}

/// From black through red and yellow to white.
fn draw(path: &Path, side: u32, plate: &[f64], hottest: f64) -> MainResult {
    let colour =
        |heat: &f64| [0.0, 1.0, 2.0].map(|from| ((3.0 * heat / hottest - from) * 255.0) as u8);
    let mut encoder = png::Encoder::new(BufWriter::new(File::create(path)?), side, side);
    encoder.set_color(png::ColorType::Rgb);
    let mut writer = encoder.write_header()?;
    writer.write_image_data(&Vec::from_iter(plate.iter().flat_map(colour)))?;
    Ok(writer.finish()?)
}
