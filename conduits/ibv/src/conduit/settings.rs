//! What the environment may override.

use gasline_conduit::Result;
use gasline_conduit::settings::{peer_timeout, switch, variable};

/// The conduit's settings.
pub struct Settings {
    /// Devices or `device:port`s to use, in rail order. Empty to choose.
    pub ports: Vec<String>,
    /// The entry of each port's GID table to use.
    pub gid_index: Option<u8>,
    /// Whether every put is read back before it counts as complete.
    pub fenced_puts: Option<bool>,
}

impl Settings {
    /// Reads the environment.
    pub fn read() -> Result<Self> {
        // The watchdog reads this too, but a probe should report a bad value.
        peer_timeout()?;
        let ports = variable("GASLINE_IBV_PORTS", "a list")?.unwrap_or_else(String::new);
        Ok(Self {
            ports: ports.split_terminator(',').map(|name| name.trim().to_owned()).collect(),
            gid_index: variable("GASLINE_IBV_GID_INDEX", "a number from 0 to 255")?,
            fenced_puts: switch("GASLINE_IBV_FENCED_PUTS")?,
        })
    }
}
