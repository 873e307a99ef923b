//! A page with no script, which fetches nothing.

use crate::printable;
use crate::svg::Svg;

/// Text for HTML or SVG, between tags or in quotes.
pub fn escape(text: &str) -> String {
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&quot;"), ('\'', "&#39;")];
    entities.iter().fold(printable(text), |text, (plain, entity)| text.replace(*plain, entity))
}

/// Lines of names and figures.
pub struct Table {
    /// Names over pairs of columns of figures, if they come in pairs.
    pub pairs: Vec<String>,
    /// How many cells at the start of each line are names.
    pub labels: usize,
    /// The names of the columns.
    pub head: Vec<String>,
    /// The cells.
    pub lines: Vec<Vec<String>>,
}

/// A part of a page, with a link at the top.
pub struct Section {
    /// Its heading.
    pub title: String,
    /// The paragraph under that.
    pub about: String,
    /// Whether the tables show without a click.
    pub is_open: bool,
    /// Its pictures.
    pub plots: Vec<Svg>,
    /// Its figures.
    pub tables: Vec<Table>,
}

impl Section {
    /// One whose tables show after a click.
    pub fn new(title: &str, about: &str, plots: Vec<Svg>, tables: Vec<Table>) -> Self {
        Self { title: title.into(), about: about.into(), is_open: false, plots, tables }
    }

    /// The same with its tables in sight.
    pub fn open(self) -> Self {
        Self { is_open: true, ..self }
    }
}

/// A whole page.
pub struct Page<'a> {
    /// Its heading.
    pub title: &'a str,
    /// The line under that.
    pub summary: String,
    /// Labels and their values.
    pub facts: Vec<(&'a str, String)>,
    /// Headings of lists that must not be missed.
    pub asides: Vec<(&'a str, Vec<String>)>,
    /// The rest.
    pub sections: Vec<Section>,
}

impl Page<'_> {
    /// Its text.
    pub fn finish(&self) -> String {
        let title = escape(self.title);
        let mut html = format!(
            "<!DOCTYPE html>\n<html lang='en'>\n<head>\n<meta charset='utf-8'>\n\
             <meta name='viewport' content='width=device-width, initial-scale=1'>\n\
             <meta http-equiv='Content-Security-Policy' content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
             <title>{title}</title>\n<style>\n{}</style>\n</head>\n<body>\n<h1>{title}</h1>\n<p>{}</p>\n<dl>\n",
            include_str!("page.css"),
            escape(&self.summary)
        );
        for (label, fact) in &self.facts {
            html += &format!("<dt>{}</dt><dd>{}</dd>\n", escape(label), escape(fact));
        }
        html += "</dl>\n";
        for (heading, lines) in &self.asides {
            let heading = escape(heading);
            let items: String =
                lines.iter().map(|line| format!("<li>{}</li>\n", escape(line))).collect();
            html +=
                &format!("<aside class='{heading}'><b>{heading}</b>\n<ul>\n{items}</ul></aside>\n");
        }
        html += "<nav>\n";
        for (index, section) in self.sections.iter().enumerate() {
            html += &format!("<a href='#s{index}'>{}</a>\n", escape(&section.title));
        }
        html += "</nav>\n";
        for (index, section) in self.sections.iter().enumerate() {
            let Section { title, about, is_open, plots, tables } = section;
            html += &format!(
                "<h2 id='s{index}'>{}</h2>\n<p>{}</p>\n<div class='plots'>\n{}</div>\n",
                escape(title),
                escape(about),
                plots.iter().map(Svg::finish).collect::<String>(),
            );
            if !tables.is_empty() {
                let open = if *is_open { " open" } else { "" };
                let tables: String = tables.iter().map(table).collect();
                html += &format!("<details{open}><summary>Figures</summary>\n{tables}</details>\n");
            }
        }
        html + "</body>\n</html>\n"
    }
}

fn table(table: &Table) -> String {
    let line = |tag: &str, cells: &[String]| {
        let cell = |(column, text): (usize, &String)| {
            let class = if column < table.labels { " class='label'" } else { "" };
            format!("<{tag}{class}>{}</{tag}>", escape(text))
        };
        format!("<tr>{}</tr>\n", cells.iter().enumerate().map(cell).collect::<String>())
    };
    let pair = |name: &String| format!("<th colspan='2'>{}</th>", escape(name));
    let mut pairs: String = table.pairs.iter().map(pair).collect();
    if !pairs.is_empty() {
        pairs = format!("<tr><th colspan='2'></th>{pairs}</tr>\n");
    }
    let body: String = table.lines.iter().map(|cells| line("td", cells)).collect();
    format!(
        "<table><thead>\n{pairs}{}</thead><tbody>\n{body}</tbody></table>\n",
        line("th", &table.head)
    )
}
