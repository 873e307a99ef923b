//! Numbers as people read them.

/// `value` to three figures, in the first of `units` in which it is under 1000.
fn scaled(mut value: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= 999.5 && unit + 1 < units.len() {
        value /= 1e3;
        unit += 1;
    }
    let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
    format!("{value:.decimals$} {}", units[unit])
}

/// A time, from nanoseconds.
pub fn time(nanoseconds: f64) -> String {
    scaled(nanoseconds, &["ns", "µs", "ms", "s"])
}

/// Operations a second.
pub fn rate(per_second: f64) -> String {
    scaled(per_second, &["/s", "k/s", "M/s", "G/s"])
}

/// Bytes a second.
pub fn bandwidth(bytes_per_second: f64) -> String {
    scaled(bytes_per_second, &["B/s", "kB/s", "MB/s", "GB/s", "TB/s"])
}

/// A ratio, to three figures.
pub fn ratio(ratio: f64) -> String {
    let decimals = (2.0 - ratio.log10().floor()).clamp(0.0, 9.0) as usize;
    format!("{ratio:.decimals$}")
}

/// A time, from seconds.
pub fn seconds(seconds: f64) -> String {
    if seconds > 0.0 { time(seconds * 1e9) } else { "0".into() }
}

/// Bytes, to three figures.
pub fn amount(bytes: u64) -> String {
    match bytes {
        ..1000 => format!("{bytes} B"),
        _ => scaled(bytes as f64, &["B", "kB", "MB", "GB", "TB", "PB"]),
    }
}

/// An exact number, with commas.
pub fn count(count: u64) -> String {
    match count {
        ..1000 => count.to_string(),
        _ => format!("{},{:03}", self::count(count / 1000), count % 1000),
    }
}

/// A share of 1.
pub fn percent(share: f64) -> String {
    // The sum of no numbers is -0.
    format!("{:.0}%", 100.0 * share.abs())
}

/// An exact size.
pub fn size(bytes: u64) -> String {
    let power = if bytes == 0 { 0 } else { (bytes.trailing_zeros() / 10).min(3) };
    format!("{} {}", bytes >> (10 * power), ["B", "KiB", "MiB", "GiB"][power as usize])
}

#[test]
fn numbers_keep_three_figures_at_the_edges_of_units() {
    let times = [0.5, 9.996, 99.96, 999.4, 999.6, 12_345.0, 4e12].map(time);
    assert_eq!(times, ["0.50 ns", "10.0 ns", "100 ns", "999 ns", "1.00 µs", "12.3 µs", "4000 s"]);
    assert_eq!([0, 1000, 1536, 1 << 20].map(size), ["0 B", "1000 B", "1536 B", "1 MiB"]);
}
