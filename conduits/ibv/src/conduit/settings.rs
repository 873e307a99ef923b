//! What the environment may override.

use std::str::FromStr;
use std::time::Duration;

use gasline_conduit::{Error, Result};

/// Long enough for a peer that is stopped in a debugger for a minute.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(120);

/// The conduit's settings.
pub struct Settings {
    /// Devices or `device:port`s to use, in rail order. Empty to choose.
    pub ports: Vec<String>,
    /// The entry of each port's GID table to use.
    pub gid_index: Option<u8>,
    /// Whether every put is read back before it counts as complete.
    pub fenced_puts: Option<bool>,
    /// How long a peer may take to answer a request to connect.
    pub connect_timeout: Duration,
}

impl Settings {
    /// Reads the environment.
    pub fn read() -> Result<Self> {
        let ports = variable("GASLINE_IBV_PORTS", "a list")?.unwrap_or_else(String::new);
        let fenced: Option<Switch> = variable("GASLINE_IBV_FENCED_PUTS", "0 or 1")?;
        let timeout: Option<Seconds> = variable("GASLINE_PEER_TIMEOUT", "seconds above 0")?;
        Ok(Self {
            ports: ports.split_terminator(',').map(|name| name.trim().to_owned()).collect(),
            gid_index: variable("GASLINE_IBV_GID_INDEX", "a number from 0 to 255")?,
            fenced_puts: fenced.map(|switch| switch.0),
            connect_timeout: timeout.map_or(CONNECT_TIMEOUT, |seconds| seconds.0),
        })
    }
}

struct Switch(bool);

impl FromStr for Switch {
    type Err = ();

    fn from_str(text: &str) -> std::result::Result<Self, ()> {
        ["0", "1"].contains(&text).then_some(Self(text == "1")).ok_or(())
    }
}

struct Seconds(Duration);

impl FromStr for Seconds {
    type Err = ();

    fn from_str(text: &str) -> std::result::Result<Self, ()> {
        let time = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        time.filter(|time| !time.is_zero()).map(Self).ok_or(())
    }
}

fn variable<T: FromStr>(name: &str, expected: &str) -> Result<Option<T>> {
    let Some(value) = std::env::var_os(name).filter(|value| !value.is_empty()) else {
        return Ok(None);
    };
    let parsed = value.to_str().and_then(|text| text.parse().ok());
    parsed
        .map(Some)
        .ok_or_else(|| Error::Local(format!("{name} is {value:?}; expected {expected}")))
}
