//! The ports that a firewall leaves open.

use std::ops::RangeInclusive;

use crate::{BadValue, ENVIRONMENT};

/// The range in `GASLINE_PORTS`, both ends included, if it is set. It is never empty.
pub fn ports() -> Result<Option<RangeInclusive<u16>>, BadValue> {
    ENVIRONMENT.get("GASLINE_PORTS", port_range)
}

/// Reads `FIRST-LAST`, or one port.
pub fn port_range(text: &str) -> Result<RangeInclusive<u16>, BadValue> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.trim().parse(), last.trim().parse()) {
        (Ok(first @ 1..), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err(BadValue::new(text, "a rising range of ports from 1 to 65535, as in 50000-50100")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_includes_both_ends() {
        assert_eq!(port_range("50000-50100"), Ok(50000..=50100));
        assert_eq!(port_range("1 - 65535"), Ok(1..=65535));
        assert_eq!(port_range("7000"), Ok(7000..=7000));
    }

    #[test]
    fn anything_else_is_refused_with_an_example() {
        for bad in ["0-9", "9-8", "1-65536", "5-", "-5", "1-2-3", "1,2", "1:2", "any"] {
            assert!(port_range(bad).unwrap_err().to_string().contains("50000-50100"), "{bad}");
        }
    }
}
