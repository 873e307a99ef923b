//! The one parser of environment variables, so that a kind of value is written alike in all.

use std::fmt::{self, Display};
use std::str::FromStr;
use std::time::Duration;

/// A time is cut to this, about 30 years, so that it can be added to any clock.
const MOST_SECONDS: f64 = 1e9;

/// A value that was refused. The text quotes it and says what would be accepted.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct BadValue(String);

impl BadValue {
    /// `text` was given where `expected` ("a number from 0 to 255") was wanted.
    pub fn new(text: &str, expected: &str) -> Self {
        Self(format!("expected {expected}, not {}", quoted(text)))
    }
}

impl Display for BadValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for BadValue {}

/// Where variables are looked up.
pub struct Source<'a>(pub &'a dyn Fn(&str) -> Option<String>);

/// This process's environment.
pub const ENVIRONMENT: Source<'static> = Source(&own_variable);

impl Source<'_> {
    /// Parses a variable, less the space around it. An empty one counts as unset.
    pub fn get<T, E: Display>(
        &self,
        name: &str,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<Option<T>, BadValue> {
        let value = self.0(name).filter(|value| !value.trim().is_empty());
        let parsed = value.map(|value| parse(value.trim())).transpose();
        parsed.map_err(|why| BadValue(format!("{name}: {why}")))
    }
}

/// A variable of this process, exactly as it was set.
pub fn own_variable(name: &str) -> Option<String> {
    std::env::var_os(name).map(|value| value.to_string_lossy().into_owned())
}

/// Quotes input for a message, cut short so that a huge value cannot flood it.
pub fn quoted(text: &str) -> String {
    let shown: String = text.chars().take(60).collect();
    format!("{shown:?}{}", if shown.len() < text.len() { "..." } else { "" })
}

/// Takes any text.
pub fn text(text: &str) -> Result<String, BadValue> {
    Ok(text.into())
}

/// Reads 0 or 1, or a word for either in any case.
pub fn switch(text: &str) -> Result<bool, BadValue> {
    match (text.parse::<u8>(), text.to_ascii_lowercase().as_str()) {
        (Ok(1), _) | (_, "y" | "yes" | "true" | "on") => Ok(true),
        (Ok(0), _) | (_, "n" | "no" | "false" | "off") => Ok(false),
        _ => Err(BadValue::new(text, "0 or 1 (or no or yes)")),
    }
}

/// Reads a whole number that fits `T`.
pub fn number<T: FromStr>(text: &str) -> Result<T, BadValue> {
    text.parse().map_err(|_| BadValue::new(text, "a whole number in range"))
}

/// Reads a whole number above 0.
pub fn count(text: &str) -> Result<u32, BadValue> {
    let count = text.parse().ok().filter(|&count| count > 0);
    count.ok_or_else(|| BadValue::new(text, "a count of 1 or more"))
}

/// Reads a number of seconds above 0, which may have a fraction.
pub fn seconds(text: &str) -> Result<Duration, BadValue> {
    let seconds = text.parse().ok().filter(|&seconds: &f64| seconds > 0.0 && seconds.is_finite());
    let time = seconds.map(|seconds| Duration::from_secs_f64(seconds.clamp(1e-9, MOST_SECONDS)));
    time.ok_or_else(|| BadValue::new(text, "a number of seconds above 0"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read<T>(value: &str, parse: fn(&str) -> Result<T, BadValue>) -> Result<Option<T>, String> {
        Source(&|_| Some(value.into())).get("NAME", parse).map_err(|why| why.to_string())
    }

    #[test]
    fn a_switch_is_a_number_or_a_word() {
        for (on, off) in [("1", "0"), ("01", "+0"), (" Yes ", "no"), ("y", "N"), ("on", "FALSE")] {
            assert_eq!([read(on, switch), read(off, switch)], [Ok(Some(true)), Ok(Some(false))]);
        }
        assert_eq!(read(" ", switch), Ok(None));
        assert_eq!(
            read("2", switch).unwrap_err(),
            "NAME: expected 0 or 1 (or no or yes), not \"2\""
        );
    }

    #[test]
    fn seconds_are_positive_and_finite() {
        assert_eq!(read("0.25", seconds), Ok(Some(Duration::from_millis(250))));
        assert_eq!(read("1e18", seconds), Ok(Some(Duration::from_secs(1_000_000_000))));
        assert_eq!(read("1e-12", seconds), Ok(Some(Duration::from_nanos(1))));
        for bad in ["0", "-1", "inf", "nan", "5s"] {
            assert!(read(bad, seconds).unwrap_err().contains("above 0"), "{bad}");
        }
    }
}
