//! Plots, as SVG. Every axis is logarithmic, since conduits differ by factors of thousands.

use gasline_report::svg::{COLOURS, FAINT, GRID, INK};
pub use gasline_report::svg::{HEIGHT, Svg, WIDTH};

/// A circle, a square, a diamond and a triangle, around the current point.
const MARKS: [&str; 4] = [
    "m-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0",
    "m-3.5-3.5h7v7h-7z",
    "m0-5l5 5-5 5-5-5z",
    "m0-5l5 8.5h-10z",
];

/// Writes a value with its unit.
pub type Unit = fn(f64) -> String;

/// How a series is drawn.
#[derive(Clone, Copy)]
pub struct Pen {
    pub colour: usize,
    pub mark: usize,
}

impl Pen {
    fn colour(self) -> &'static str {
        COLOURS[self.colour % COLOURS.len()]
    }
}

/// A value, and the 99th percentile if it is a time.
#[derive(Clone, Copy)]
pub struct Point {
    pub value: f64,
    pub tail: Option<f64>,
}

impl Point {
    fn extent(self) -> impl Iterator<Item = f64> {
        std::iter::once(self.value).chain(self.tail)
    }

    fn describe(self, unit: Unit) -> String {
        unit(self.value) + &self.tail.map_or(String::new(), |tail| format!(", p99 {}", unit(tail)))
    }
}

/// Points by size in bytes.
pub struct Series {
    pub label: String,
    pub pen: Pen,
    pub points: Vec<(u64, Point)>,
}

/// Maps values to coordinates.
struct Axis {
    logs: (f64, f64),
    ends: (f64, f64),
}

impl Axis {
    fn new(values: impl Iterator<Item = f64>, ends: (f64, f64)) -> Self {
        let logs = values.map(f64::log10);
        let (low, high) =
            logs.fold((f64::MAX, f64::MIN), |(low, high), log| (low.min(log), high.max(log)));
        Self { logs: if low <= high { (low, high.max(low + 0.01)) } else { (0.0, 1.0) }, ends }
    }

    /// Widens it to powers of ten.
    fn decades(self) -> Self {
        Self { logs: (self.logs.0.floor(), self.logs.1.ceil()), ..self }
    }

    fn at(&self, value: f64) -> f64 {
        let share = (value.log10() - self.logs.0) / (self.logs.1 - self.logs.0);
        self.ends.0 + share * (self.ends.1 - self.ends.0)
    }

    /// The powers of ten, thinned to be `apart`.
    fn ticks(&self, apart: f64) -> Vec<f64> {
        let step = (apart / (self.at(10.0) - self.at(1.0)).abs()).ceil().max(1.0) as usize;
        (self.logs.0 as i32..=self.logs.1 as i32).step_by(step).map(|log| 10f64.powi(log)).collect()
    }
}

fn mark(svg: &mut Svg, (x, y): (f64, f64), pen: Pen, tip: &str) {
    svg.shape(&format!("M{x:.1} {y:.1}{}", MARKS[pen.mark % MARKS.len()]), pen.colour(), tip);
}

/// A round value, with no needless zeros.
fn tick_label(unit: Unit, value: f64) -> String {
    let label = unit(value);
    let (number, unit) = label.split_at(label.find(' ').unwrap_or(label.len()));
    number.parse::<f64>().map_or(label.clone(), |number| format!("{number}{unit}"))
}

/// A size in a few characters: 4K is 4096, and 4k is 4000.
fn size_label(bytes: u64) -> String {
    match bytes {
        _ if bytes.is_multiple_of(1024) => super::units::size(bytes).replace([' ', 'i', 'B'], ""),
        _ if bytes.is_multiple_of(1_000_000) => format!("{}e6", bytes / 1_000_000),
        _ if bytes.is_multiple_of(1000) => format!("{}k", bytes / 1000),
        _ => bytes.to_string(),
    }
}

/// Cuts a label to the room for it.
fn shorten(label: &str, most: usize) -> String {
    match label.char_indices().nth(most) {
        Some((cut, _)) => format!("{}…", &label[..cut]),
        None => label.into(),
    }
}

/// The edges of the area in which lines are plotted.
const LEFT: f64 = 72.0;
const RIGHT: f64 = WIDTH - 16.0;
const TOP: f64 = 56.0;
const BOTTOM: f64 = HEIGHT - 66.0;

/// Draws an upright axis that holds every series, with its grid.
fn upright_axis(svg: &mut Svg, unit: Unit, all: &[Series]) -> Axis {
    let values = all.iter().flat_map(|series| &series.points).flat_map(|point| point.1.extent());
    let up = Axis::new(values, (BOTTOM, TOP)).decades();
    for value in up.ticks(22.0) {
        let y = up.at(value);
        svg.line(&[(LEFT, y), (RIGHT, y)], GRID, "");
        svg.text((LEFT - 8.0, y + 4.0), "text-anchor='end'", &tick_label(unit, value));
    }
    up
}

fn level_tick(svg: &mut Svg, x: f64, label: &str) {
    svg.line(&[(x, TOP), (x, BOTTOM + 4.0)], GRID, "");
    svg.text((x, BOTTOM + 18.0), "text-anchor='middle'", label);
}

/// Draws the frame, the name of the level axis, and the legend, which may add to the height.
fn frame(svg: &mut Svg, level_axis: &str, all: &[Series]) {
    svg.line(&[(LEFT, TOP), (LEFT, BOTTOM), (RIGHT, BOTTOM)], FAINT, "");
    svg.text(((LEFT + RIGHT) / 2.0, BOTTOM + 34.0), "text-anchor='middle'", level_axis);
    let mut x = LEFT;
    let mut y = HEIGHT - 12.0;
    for Series { label, pen, .. } in all {
        let label = shorten(label, 24);
        let room = 46.0 + 7.0 * label.chars().count() as f64;
        if x + room > WIDTH {
            x = LEFT;
            y += 18.0;
        }
        svg.line(&[(x, y - 4.0), (x + 24.0, y - 4.0)], pen.colour(), "stroke-width='2'");
        mark(svg, (x + 12.0, y - 4.0), *pen, &label);
        svg.text((x + 30.0, y), &format!("fill='{INK}'"), &label);
        x += room;
    }
    svg.set_height(y + 12.0);
}

/// Ratios against their place in their series, which takes the place of a size, with a line at 1.
pub fn ranked(title: &str, subtitle: &str, all: &[Series]) -> Svg {
    let mut svg = Svg::titled(title, subtitle, HEIGHT);
    let up = upright_axis(&mut svg, super::units::ratio, all);
    let across = |share: f64| LEFT + share * (RIGHT - LEFT - 8.0);
    for percent in [0, 25, 50, 75, 100] {
        level_tick(&mut svg, across(f64::from(percent) / 100.0), &format!("{percent}%"));
    }
    frame(&mut svg, "share of the points", all);
    if (TOP..=BOTTOM).contains(&up.at(1.0)) {
        svg.line(&[(LEFT, up.at(1.0)), (RIGHT, up.at(1.0))], INK, "stroke-dasharray='4 3'");
    }
    for Series { label, pen, points } in all {
        let last = points.len().max(2) as f64 - 1.0;
        let place = |it: &(u64, Point)| (across(it.0 as f64 / last), up.at(it.1.value));
        let curve: Vec<_> = points.iter().map(place).collect();
        svg.line(&curve, pen.colour(), "stroke-width='2' stroke-linejoin='round'");
        curve.iter().take(1).for_each(|worst| mark(&mut svg, *worst, *pen, label));
    }
    svg
}

/// Values against size, with a line for each series and a legend below.
pub fn by_size(title: &str, subtitle: &str, unit: Unit, all: &[Series]) -> Svg {
    let mut svg = Svg::titled(title, subtitle, HEIGHT);
    let points = || all.iter().flat_map(|series| &series.points);
    let across = Axis::new(points().map(|point| point.0 as f64), (LEFT + 14.0, RIGHT - 18.0));
    let up = upright_axis(&mut svg, unit, all);
    let mut sizes: Vec<u64> = points().map(|point| point.0).collect();
    sizes.sort_unstable();
    let mut free_from = 0.0;
    for bytes in sizes {
        let x = across.at(bytes as f64);
        if x >= free_from {
            level_tick(&mut svg, x, &size_label(bytes));
            free_from = x + 36.0;
        }
    }
    frame(&mut svg, "size in bytes", all);
    for Series { label, pen, points } in all {
        let place = |bytes: u64, value| (across.at(bytes as f64), up.at(value));
        let tails: Vec<_> = points.iter().filter_map(|it| Some(place(it.0, it.1.tail?))).collect();
        if !tails.is_empty() {
            svg.line(&tails, pen.colour(), "stroke-dasharray='4 3' opacity='0.6'");
        }
        let values: Vec<_> = points.iter().map(|it| place(it.0, it.1.value)).collect();
        svg.line(&values, pen.colour(), "stroke-width='2' stroke-linejoin='round'");
        for (at, (bytes, point)) in values.into_iter().zip(points) {
            mark(
                &mut svg,
                at,
                *pen,
                &format!("{label}, {}: {}", super::units::size(*bytes), point.describe(unit)),
            );
        }
    }
    svg
}

/// One value on each line, with a whisker to its tail.
pub fn dots(title: &str, subtitle: &str, unit: Unit, all: &[(String, Pen, Point)]) -> Svg {
    const PITCH: f64 = 19.0;
    const LONGEST: usize = 36;
    let longest = all.iter().map(|it| it.0.chars().count().min(LONGEST)).max().unwrap_or(0);
    let left = 30.0 + 6.8 * longest as f64;
    let right = WIDTH - 92.0;
    let top = 50.0;
    let bottom = top + PITCH * all.len() as f64 + 4.0;
    let mut svg = Svg::titled(title, subtitle, bottom + 28.0);
    let across = Axis::new(all.iter().flat_map(|it| it.2.extent()), (left, right)).decades();
    for value in across.ticks(54.0) {
        let x = across.at(value);
        svg.line(&[(x, top), (x, bottom + 4.0)], GRID, "");
        svg.text(
            (x, bottom + 18.0),
            "text-anchor='middle' font-size='11'",
            &tick_label(unit, value),
        );
    }
    svg.line(&[(left, bottom), (right, bottom)], FAINT, "");
    for ((label, pen, point), line) in all.iter().zip(0..) {
        let x = across.at(point.value);
        let y = top + PITCH * (f64::from(line) + 0.6);
        svg.line(&[(left, y), (right, y)], GRID, "stroke-dasharray='1 3'");
        if let Some(tail) = point.tail.map(|tail| across.at(tail)) {
            let whisker = [(x, y), (tail, y), (tail, y - 3.0), (tail, y + 3.0)];
            svg.line(&whisker, pen.colour(), "stroke-width='1.5' opacity='0.6'");
        }
        mark(&mut svg, (x, y), *pen, &format!("{label}: {}", point.describe(unit)));
        svg.text((12.0, y + 4.0), &format!("fill='{INK}'"), &shorten(label, LONGEST));
        svg.text(
            (WIDTH - 12.0, y + 4.0),
            &format!("text-anchor='end' fill='{INK}'"),
            &unit(point.value),
        );
    }
    svg
}
