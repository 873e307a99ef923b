//! Presenting results. They may come from any file, so every name in them is treated as hostile.

mod against;
mod compare;
mod csv;
mod display;
mod page;
mod plot;
mod tables;
mod text;
mod units;

pub use self::compare::comparison;
pub use self::csv::csv;
pub use self::display::Display;
pub use self::page::{page, picture};
pub use self::text::text;
pub use self::units::row_label;

/// `text` with nothing in it that a terminal would obey or that XML forbids.
fn printable(text: &str) -> String {
    let is_hidden = |c: char| {
        c.is_control()
            || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
    };
    text.replace(is_hidden, "\u{fffd}")
}
