//! What the environment may override. A `GASLINE_*` variable beats its GASNet twin.

use std::ops::RangeInclusive;
use std::time::Duration;

use gasline_conduit::Result;
use gasline_conduit::settings::{first_of, peer_timeout};
use gasline_env::{BadValue, switch, text};

/// Which ports to use.
pub enum Ports {
    /// The best that there are.
    Any,
    /// These devices or `device:port`s, in rail order.
    Listed(Vec<String>),
    /// The best of these, which need not exist, as in `GASNET_IBV_PORTS`.
    Among(Vec<String>),
}

/// The conduit's settings.
pub struct Settings {
    /// Which ports to use.
    pub ports: Ports,
    /// The entry of each port's GID table to use.
    pub gid_index: Option<u8>,
    /// The partition, without the membership bit, and the variable that names it.
    pub partition: Option<(&'static str, u16)>,
    /// The service level, which on RoCE is the VLAN priority.
    pub service_level: u8,
    /// The traffic class of packets that have a global header.
    pub traffic_class: Option<u8>,
    /// Whether every put is read back before it counts as complete.
    pub fenced_puts: Option<bool>,
    /// Whether adapters that can page on demand are to.
    pub pages_on_demand: bool,
    /// The most connections of a channel.
    pub max_connections: Option<usize>,
    /// An adapter waits 4.096 µs times 2 to this power for an acknowledgement.
    pub ack_timeout: u8,
    /// It tries this many times more.
    pub retries: u8,
    /// How long to go on trying to connect.
    pub peer_timeout: Duration,
}

/// The first of `names` that is set, which is a decimal or hexadecimal number in `range`.
fn number(
    names: &[&'static str],
    range: RangeInclusive<u32>,
) -> Result<Option<(&'static str, u32)>> {
    first_of(names, |text| {
        let number = match text.to_ascii_lowercase().strip_prefix("0x") {
            Some(digits) => u32::from_str_radix(digits, 16),
            None => text.parse(),
        };
        let expected = format!("a number from {} to {}", range.start(), range.end());
        number.ok().filter(|it| range.contains(it)).ok_or_else(|| BadValue::new(text, &expected))
    })
}

/// Spells out a list such as `mlx5_0+mlx5_1:1,2`.
fn gasnet_ports(list: &str) -> Vec<String> {
    let each = |entry: &str| match entry.trim().split_once(':') {
        Some((device, ports)) => ports.split(',').map(|port| format!("{device}:{port}")).collect(),
        None => vec![entry.trim().to_owned()],
    };
    list.split('+').flat_map(each).collect()
}

impl Settings {
    /// Reads the environment.
    pub fn read() -> Result<Self> {
        let byte = |name, most| Result::Ok(number(&[name], 0..=most)?.map(|(_, it)| it as u8));
        let ports = match first_of(&["GASLINE_IBV_PORTS", "GASNET_IBV_PORTS"], text)? {
            None => Ports::Any,
            Some(("GASNET_IBV_PORTS", list)) => Ports::Among(gasnet_ports(&list)),
            Some((_, list)) => {
                Ports::Listed(list.split_terminator(',').map(|it| it.trim().to_owned()).collect())
            }
        };
        let partition = number(&["GASLINE_IBV_PKEY", "GASNET_IBV_PKEY"], 1..=0xffff)?;
        let fenced_puts = first_of(&["GASLINE_IBV_FENCED_PUTS", "GASNET_USE_FENCED_PUTS"], switch)?;
        let odp = first_of(&["GASLINE_IBV_ODP", "GASNET_USE_ODP"], switch)?;
        // With one, two ranks that each wait for a third could not accept each other.
        let max_connections = number(&["GASLINE_IBV_MAX_CONNECTIONS"], 2..=1 << 24)?;
        Ok(Self {
            ports,
            gid_index: byte("GASLINE_IBV_GID_INDEX", 255)?,
            partition: partition.map(|(name, key)| (name, key as u16 & 0x7fff)),
            service_level: byte("GASLINE_IBV_SERVICE_LEVEL", 15)?.unwrap_or(0),
            traffic_class: byte("GASLINE_IBV_TRAFFIC_CLASS", 255)?,
            fenced_puts: fenced_puts.map(|(_, is_on)| is_on),
            pages_on_demand: odp.is_none_or(|(_, is_on)| is_on),
            max_connections: max_connections.map(|(_, count)| count as usize),
            // About a second.
            ack_timeout: byte("GASNET_QP_TIMEOUT", 31)?.unwrap_or(18),
            // Soft-RoCE reads 7 as "for ever".
            retries: byte("GASNET_QP_RETRY_COUNT", 7)?.unwrap_or(6),
            peer_timeout: peer_timeout()?,
        })
    }
}
