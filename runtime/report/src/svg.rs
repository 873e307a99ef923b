//! Pictures.

use crate::html::escape;

/// The usual width.
pub const WIDTH: f64 = 480.0;
/// The usual height.
pub const HEIGHT: f64 = 320.0;

/// The colour of headings.
pub const INK: &str = "#1f2933";
/// The colour of axes and plain text.
pub const FAINT: &str = "#5f6b7a";
/// The colour of grid lines.
pub const GRID: &str = "#e2e6eb";
const FONT: &str = "system-ui, 'Segoe UI', Helvetica, Arial, sans-serif";

/// From Okabe and Ito's palette, which colour-blind readers can tell apart.
pub const COLOURS: [&str; 6] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"];

/// A rectangle.
#[derive(Clone, Copy)]
pub struct Area {
    /// Its left edge.
    pub x: f64,
    /// Its top.
    pub y: f64,
    /// Its width.
    pub width: f64,
    /// Its height.
    pub height: f64,
}

/// A picture under construction.
pub struct Svg {
    title: String,
    size: (f64, f64),
    body: String,
}

impl Svg {
    /// An empty one.
    pub fn new(title: &str, size: (f64, f64)) -> Self {
        Self { title: title.into(), size, body: String::new() }
    }

    /// One of the usual width, with a heading.
    pub fn titled(title: &str, subtitle: &str, height: f64) -> Self {
        let mut svg = Self::new(&format!("{title}: {subtitle}"), (WIDTH, height));
        svg.text((12.0, 22.0), &format!("font-size='15' font-weight='600' fill='{INK}'"), title);
        svg.text((12.0, 39.0), "", subtitle);
        svg
    }

    /// Text, whose `attributes` are not escaped.
    pub fn text(&mut self, (x, y): (f64, f64), attributes: &str, text: &str) {
        self.body += &format!("<text x='{x:.1}' y='{y:.1}' {attributes}>{}</text>\n", escape(text));
    }

    /// A line through `points`.
    pub fn line(&mut self, points: &[(f64, f64)], colour: &str, attributes: &str) {
        let points: Vec<_> = points.iter().map(|(x, y)| format!("{x:.1},{y:.1}")).collect();
        let points = points.join(" ");
        self.body +=
            &format!("<polyline points='{points}' fill='none' stroke='{colour}' {attributes}/>\n");
    }

    /// A filled outline, in SVG's syntax for paths. `tip` shows under the pointer, unless it is empty.
    pub fn shape(&mut self, path: &str, colour: &str, tip: &str) {
        let tip =
            if tip.is_empty() { String::new() } else { format!("<title>{}</title>", escape(tip)) };
        self.body += &format!("<path d='{path}' fill='{colour}'>{tip}</path>\n");
    }

    /// Rectangles, as one [`shape`](Self::shape).
    pub fn fill(&mut self, areas: &[Area], colour: &str, tip: &str) {
        let outline = |Area { x, y, width, height }: &Area| {
            format!("M{x:.2} {y:.2}h{width:.2}v{height:.2}h-{width:.2}z")
        };
        if !areas.is_empty() {
            self.shape(&areas.iter().map(outline).collect::<String>(), colour, tip);
        }
    }

    /// Puts another picture at `x`.
    pub fn place(&mut self, x: f64, other: &Self) {
        self.body += &format!("<g transform='translate({x} 0)'>\n{}</g>\n", other.body);
    }

    /// Its text.
    pub fn finish(&self) -> String {
        let (width, height) = self.size;
        let title = escape(&self.title);
        format!(
            "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {width} {height}' width='{width}' \
             height='{height}' role='img' aria-label='{title}' font-family=\"{FONT}\" \
             font-size='12' fill='{FAINT}'>\n\
             <rect width='100%' height='100%' rx='6' fill='#fff'/>\n{}</svg>\n",
            self.body
        )
    }

    /// Makes it as high as what has been drawn needs.
    pub fn set_height(&mut self, height: f64) {
        self.size.1 = height;
    }

    /// Its height.
    pub fn height(&self) -> f64 {
        self.size.1
    }
}
