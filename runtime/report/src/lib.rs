//! Gasline's profiles, and the pages that show them and the benchmarks.
//!
//! What is shown may come from any file or program, so every name is treated as hostile.

pub mod html;
pub mod profile;
pub mod svg;
pub mod units;

/// `text` with nothing in it that a terminal would obey or that XML forbids.
pub fn printable(text: &str) -> String {
    let is_hidden = |c: char| {
        c.is_control()
            || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{fffe}' | '\u{ffff}')
    };
    text.replace(is_hidden, "\u{fffd}")
}
