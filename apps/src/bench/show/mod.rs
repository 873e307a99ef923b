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

use gasline_report::printable;

pub use self::compare::comparison;
pub use self::csv::csv;
pub use self::display::Display;
pub use self::page::{page, picture};
pub use self::text::text;
pub use self::units::row_label;
