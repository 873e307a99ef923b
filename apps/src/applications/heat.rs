//! Heat spreads over a square plate with cold edges, by a five-point stencil.
//!
//! Each rank has a strip of rows. In each step it puts its outer rows into its neighbours' halos,
//! with a signal, and updates its inner rows while those travel. There is no barrier.

use std::fs::File;
use std::io::BufWriter;
use std::ops::Range;
use std::path::{Path, PathBuf};

use gasline::{Atomic, MainResult, World, scope};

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

/// Some rows of the plate, between two more for the rows above and below.
struct Strip {
    width: usize,
    rows: usize,
    now: Vec<f64>,
    next: Vec<f64>,
}

impl Strip {
    /// At the start, a ring and a bar across it are hot.
    fn new(width: usize, rows: Range<usize>) -> Self {
        let mut now = vec![0.0; (rows.len() + 2) * width];
        for (cells, row) in now.chunks_mut(width).skip(1).zip(rows.clone()) {
            for (column, cell) in cells.iter_mut().enumerate().take(width - 1).skip(1) {
                let [x, y] = [column, row].map(|at| at as f64 / width as f64 - 0.5);
                let is_hot = (0.25..0.33).contains(&x.hypot(y)) || (x + y).abs() < 0.04;
                *cell = f64::from(is_hot);
            }
        }
        Self { width, rows: rows.len(), next: vec![0.0; now.len()], now }
    }

    /// Its own rows.
    fn temperatures(&self) -> &[f64] {
        &self.now[self.width..][..self.rows * self.width]
    }
}

/// Computes `rows` of `next`. The first and last columns stay cold.
fn relax(now: &[f64], next: &mut [f64], width: usize, rows: impl IntoIterator<Item = usize>) {
    for row in rows {
        let [up, down, left, here, right] = [1, 2 * width + 1, width, width + 1, width + 2]
            .map(|offset| &now[(row - 1) * width + offset..][..width - 2]);
        for (at, cell) in next[row * width + 1..][..width - 2].iter_mut().enumerate() {
            *cell = 0.2 * (here[at] + up[at] + down[at] + left[at] + right[at]);
        }
    }
}

fn serial(width: usize, steps: u32) -> Strip {
    let mut plate = Strip::new(width, 0..width);
    for _ in 0..steps {
        relax(&plate.now, &mut plate.next, width, 1..=width);
        std::mem::swap(&mut plate.now, &mut plate.next);
    }
    plate
}

/// Collective: runs it.
pub fn run(world: &World, options: &Options) -> MainResult<Outcome> {
    let (me, size, width) = (world.rank(), world.size(), options.size as usize);
    if options.size < size {
        return Err(format!("{size} ranks need a row each; give a --size of {size} or more").into());
    }
    Room::measure().admit(&[((width * width) as u64, 48)], "give a smaller --size")?;
    let edge = |rank: u32| width * rank as usize / size as usize;
    let mut strip = Strip::new(width, edge(me)..edge(me + 1));
    let last = strip.rows;
    // For the sides above and below: the neighbour, the row that it needs, and the row it fills.
    let sides = [(me.checked_sub(1), 1, 0), (Some(me + 1).filter(|n| *n < size), last, last + 1)];

    // A neighbour can be one step ahead, so each side has a halo for odd steps and one for even.
    let (halos, arrivals) = (world.alloc::<f64>(4 * width)?, world.alloc::<Atomic<u64>>(2)?);
    let ((), seconds) = timed(world, || {
        for step in 0..options.steps {
            let halo = |rank, side: usize| {
                let start = (2 * side + step as usize % 2) * width;
                halos.on(rank)?.slice(start..start + width)
            };
            scope(|scope| {
                for (side, (neighbour, outer, _)) in sides.into_iter().enumerate() {
                    let Some(rank) = neighbour else { continue };
                    let row = &strip.now[outer * width..][..width];
                    scope.put_signal(
                        halo(rank, 1 - side)?,
                        row,
                        arrivals.at(rank, 1 - side)?,
                        1,
                    )?;
                }
                relax(&strip.now, &mut strip.next, width, 2..last);
                Ok(())
            })?;
            for (side, (neighbour, _, border)) in sides.into_iter().enumerate() {
                if neighbour.is_some() {
                    arrivals.at(me, side)?.wait_until(|count| count > step.into())?;
                    halo(me, side)?.get(&mut strip.now[border * width..][..width])?;
                }
            }
            relax(&strip.now, &mut strip.next, width, [1, last]);
            std::mem::swap(&mut strip.now, &mut strip.next);
        }
        Ok(())
    })?;

    let plate = world.gather_varying(0, strip.temperatures())?.map(|strips| strips.concat());
    check(
        world,
        plate.as_ref().is_none_or(|it| it == serial(width, options.steps).temperatures()),
    )?;
    let hottest = world.max(strip.temperatures().iter().copied().fold(0.0, f64::max))?;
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
