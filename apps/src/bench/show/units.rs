//! The benchmarks' figures as people read them.

pub use gasline_report::units::{bandwidth, rate, ratio, size, time};

use crate::bench::results::Key;

/// There must be at least one value.
pub fn geometric_mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    (values.map(f64::ln).sum::<f64>() / count).exp()
}

pub fn row_label((name, bytes): Key<'_>) -> String {
    if bytes == 0 { name.into() } else { format!("{name} {}", size(bytes)) }
}
