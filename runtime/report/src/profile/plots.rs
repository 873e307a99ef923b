//! A profile's pictures.

use super::{MATRIX_ROWS, PARTS, Profile, dearest_first, shortened};
use crate::svg::{Area, COLOURS, GRID, HEIGHT, Svg, WIDTH};
use crate::units::{percent, seconds};

/// In the order of [`PARTS`].
const PART_COLOURS: [&str; 4] = [COLOURS[5], COLOURS[1], COLOURS[4], COLOURS[2]];

/// From few to many.
const SHADES: [&str; 6] = ["#dbe9f6", "#b0d2e7", "#77b5d9", "#3e8ec4", "#1764ab", "#08306b"];

/// The name of `len` consecutive ranks.
fn ranks_from(first: usize, len: usize) -> String {
    match len {
        0 | 1 => format!("rank {first}"),
        _ => format!("ranks {first}–{}", first + len - 1),
    }
}

fn legend(svg: &mut Svg, y: f64, step: f64, keys: impl Iterator<Item = (String, &'static str)>) {
    for (index, (name, colour)) in keys.enumerate() {
        let x = 12.0 + step * index as f64;
        svg.fill(&[Area { x, y: y - 10.0, width: 11.0, height: 11.0 }], colour, "");
        svg.text((x + 15.0, y), "font-size='11'", &name);
    }
}

fn parts_legend(svg: &mut Svg) {
    legend(svg, HEIGHT - 10.0, 112.0, PARTS.map(String::from).into_iter().zip(PART_COLOURS));
}

/// A column for each rank, or for the mean of each group of ranks.
pub fn ranks(profile: &Profile) -> Svg {
    let area = Area { x: 60.0, y: 52.0, width: WIDTH - 72.0, height: HEIGHT - 100.0 };
    let group = profile.ranks.len().div_ceil(MATRIX_ROWS as usize).max(1);
    let subtitle = if group == 1 { String::new() } else { format!("means of {group} ranks") };
    let mut svg = Svg::titled("Each rank's time", &subtitle, HEIGHT);
    let mean = |ranks: &[super::Rank]| -> [f64; 4] {
        let sum = |part| ranks.iter().map(|rank| rank.parts()[part]).sum::<f64>();
        std::array::from_fn(|part| sum(part) / ranks.len() as f64)
    };
    let columns = Vec::from_iter(profile.ranks.chunks(group).map(mean));
    let top = columns.iter().map(|parts| parts.iter().sum()).fold(1e-9, f64::max);
    let bottom = area.y + area.height;
    for share in [0.0, 0.5, 1.0] {
        let y = bottom - share * area.height;
        svg.line(&[(area.x, y), (area.x + area.width, y)], GRID, "");
        svg.text((area.x - 5.0, y + 4.0), "text-anchor='end'", &seconds(share * top));
    }
    let step = area.width / columns.len() as f64;
    let width = if step > 6.0 { step * 0.85 } else { step };
    for (index, parts) in columns.iter().enumerate() {
        let x = area.x + step * index as f64;
        let first = index * group;
        let who = ranks_from(first, group.min(profile.ranks.len() - first));
        let mut y = bottom;
        for ((time, name), colour) in parts.iter().zip(PARTS).zip(PART_COLOURS) {
            let height = time / top * area.height;
            y -= height;
            svg.fill(
                &[Area { x, y, width, height }],
                colour,
                &format!("{who}: {} {name}", seconds(*time)),
            );
        }
        if index % columns.len().div_ceil(8) == 0 {
            svg.text((x + width / 2.0, bottom + 15.0), "text-anchor='middle'", &first.to_string());
        }
    }
    parts_legend(&mut svg);
    svg
}

/// A bar for each of the dearest calls and handlers.
pub fn sites(profile: &Profile) -> Svg {
    const BARS: usize = 7;
    let mut svg =
        Svg::titled("The dearest calls and handlers", "as shares of all ranks' time", HEIGHT);
    let mut sites = [dearest_first(&profile.sites), dearest_first(&profile.handlers)].concat();
    sites.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    let share = profile.share();
    let scale = (WIDTH - 74.0) / sites.first().map_or(1.0, |site| site.seconds.max(1e-9));
    for (index, site) in sites.iter().take(BARS).enumerate() {
        let y = 60.0 + 34.0 * index as f64;
        let name = format!("{}  {}", shortened(&site.place, 34), shortened(&site.call, 30));
        svg.text((12.0, y), "xml:space='preserve'", &name);
        let waiting = site.waiting.min(site.seconds);
        let working = if site.kind.is_handling() { 3 } else { 1 };
        let mut x = 12.0;
        for (time, part) in [(site.seconds - waiting, working), (waiting, 2)] {
            let bar = Area { x, y: y + 4.0, width: time * scale, height: 12.0 };
            svg.fill(&[bar], PART_COLOURS[part], &format!("{} {}", seconds(time), PARTS[part]));
            x += bar.width;
        }
        svg.text((x + 5.0, y + 14.0), "", &percent(share(site.seconds)));
    }
    parts_legend(&mut svg);
    svg
}

/// Each shade stands for a quarter of the last, so that light traffic shows beside heavy.
pub fn matrix(title: &str, group: u32, cells: &[Vec<u64>], unit: fn(u64) -> String) -> Svg {
    /// In a larger matrix the cells are too small to point at, and those of a shade are one shape.
    const MOST_WITH_TIPS: usize = 32;
    let area = Area { x: 60.0, y: 68.0, width: WIDTH - 80.0, height: WIDTH - 80.0 };
    let group = group.max(1) as usize;
    let subtitle = match group {
        1 => "from row to column".into(),
        _ => format!("from row to column, in groups of {group} ranks"),
    };
    let mut svg = Svg::titled(title, &subtitle, area.y + area.height + 34.0);
    let rows = cells.len().min(MATRIX_ROWS as usize);
    let step = area.width / rows as f64;
    let most = cells.iter().flatten().copied().max().unwrap_or(0);
    let limits: [u64; SHADES.len()] =
        std::array::from_fn(|shade| most >> (2 * (SHADES.len() - 1 - shade)));
    svg.fill(&[area], "#f8f9fb", "");
    let mut by_shade = [const { Vec::new() }; SHADES.len()];
    for (row, line) in cells.iter().take(rows).enumerate() {
        let offset = step * row as f64;
        if row % rows.div_ceil(8) == 0 {
            let rank = (row * group).to_string();
            svg.text(
                (area.x - 5.0, area.y + offset + step / 2.0 + 4.0),
                "text-anchor='end'",
                &rank,
            );
            svg.text((area.x + offset + step / 2.0, area.y - 6.0), "text-anchor='middle'", &rank);
        }
        for (column, value) in line.iter().take(rows).enumerate().filter(|(_, value)| **value > 0) {
            let cell = Area {
                x: area.x + step * column as f64,
                y: area.y + offset,
                width: step,
                height: step,
            };
            let shade = limits.partition_point(|limit| limit < value);
            if rows <= MOST_WITH_TIPS {
                let [from, to] = [row, column].map(|index| ranks_from(index * group, group));
                svg.fill(&[cell], SHADES[shade], &format!("{from} to {to}: {}", unit(*value)));
            } else {
                by_shade[shade].push(cell);
            }
        }
    }
    by_shade.iter().zip(SHADES).for_each(|(cells, colour)| svg.fill(cells, colour, ""));
    let keys = limits.into_iter().zip(SHADES).filter(|(limit, _)| *limit > 0);
    let keys = keys.map(|(limit, colour)| (format!("≤ {}", unit(limit)), colour));
    legend(&mut svg, area.y + area.height + 22.0, 77.0, keys);
    svg
}
