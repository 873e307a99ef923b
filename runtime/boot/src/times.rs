//! The time limits of a job, under any launcher.

use std::time::Duration;

use gasline_env::{Source, seconds};

use crate::Result;

/// The status of a job that ran out of time, as `timeout` gives.
pub const TIMED_OUT: i32 = 124;

#[derive(Debug, Clone, Copy)]
pub struct Times {
    /// How long a rank may take to join.
    pub start: Duration,
    /// How long ranks have to end after SIGINT or SIGTERM. Under another launcher, how long they
    /// outlive one that has died.
    pub grace: Duration,
    pub total: Option<Duration>,
}

impl Times {
    pub fn read(source: &Source<'_>) -> Result<Self> {
        let or_zero =
            |text: &str| if text.parse() == Ok(0.0) { Ok(Duration::ZERO) } else { seconds(text) };
        Ok(Self {
            start: source.get("GASLINE_START_TIMEOUT", seconds)?.unwrap_or(Duration::from_secs(90)),
            grace: source.get("GASLINE_GRACE", or_zero)?.unwrap_or(Duration::from_secs(10)),
            total: source.get("GASLINE_TIMEOUT", seconds)?,
        })
    }
}
