//! Settings that more than one conduit obeys, and the reading of a conduit's own.

use std::net::IpAddr;
use std::str::FromStr;
use std::time::Duration;

use gasline_env::{BadValue, ENVIRONMENT};

use crate::{Error, Result};

fn read<T>(
    name: &str,
    parse: impl Fn(&str) -> std::result::Result<T, BadValue>,
) -> Result<Option<T>> {
    ENVIRONMENT.get(name, parse).map_err(|why| Error::Local(why.to_string()))
}

/// The variable `name`, unless it is unset or empty. `expected` describes a good value.
pub fn variable<T: FromStr>(name: &str, expected: &str) -> Result<Option<T>> {
    read(name, |text| text.parse().map_err(|_| BadValue::new(text, expected)))
}

/// The first of the variables `names` that is set, and its value.
pub fn first_of<T>(
    names: &[&'static str],
    parse: impl Fn(&str) -> std::result::Result<T, BadValue>,
) -> Result<Option<(&'static str, T)>> {
    let get = |name: &&'static str| read(name, &parse).map(|it| it.map(|value| (*name, value)));
    names.iter().find_map(|name| get(name).transpose()).transpose()
}

/// The variable `name`, which is on or off.
pub fn switch(name: &str) -> Result<Option<bool>> {
    read(name, gasline_env::switch)
}

/// How long an RDMA conduit waits for a silent peer. The default allows a pause in a debugger.
pub fn peer_timeout() -> Result<Duration> {
    peer_timeout_or(120.0)
}

/// The same setting, for a conduit that can tell a pause from a fault and so wait fewer `seconds`.
pub fn peer_timeout_or(seconds: f64) -> Result<Duration> {
    let chosen = read("GASLINE_PEER_TIMEOUT", gasline_env::seconds)?;
    Ok(chosen.unwrap_or(Duration::from_secs_f64(seconds)))
}

/// A value of `GASLINE_IFACE`: names, stems such as `eth*`, addresses and subnets, with commas.
#[derive(Debug)]
pub struct Interfaces<'a>(Vec<Pattern<'a>>);

impl<'a> Interfaces<'a> {
    /// Reads the list.
    pub fn parse(text: &'a str) -> Result<Self> {
        text.split(',').map(Pattern::parse).collect::<Result<_>>().map(Self)
    }

    /// Whether the list takes in the interface `name` with the address `ip`.
    pub fn include(&self, name: &str, ip: Option<IpAddr>) -> bool {
        self.0.iter().any(|pattern| match (*pattern, ip) {
            (Pattern::Name(wanted), _) => name == wanted,
            (Pattern::Stem(stem), _) => name.starts_with(stem),
            (Pattern::Subnet(IpAddr::V4(net), prefix), Some(IpAddr::V4(ip))) => {
                (net.to_bits() ^ ip.to_bits()).leading_zeros() >= prefix
            }
            (Pattern::Subnet(IpAddr::V6(net), prefix), Some(IpAddr::V6(ip))) => {
                (net.to_bits() ^ ip.to_bits()).leading_zeros() >= prefix
            }
            (Pattern::Subnet(..), _) => false,
        })
    }
}

#[derive(Debug, Clone, Copy)]
enum Pattern<'a> {
    Name(&'a str),
    Stem(&'a str),
    Subnet(IpAddr, u32),
}

impl<'a> Pattern<'a> {
    fn parse(text: &'a str) -> Result<Self> {
        let text = text.trim();
        let subnet = |ip: IpAddr, prefix: Option<u32>| {
            let bits = if ip.is_ipv4() { 32 } else { 128 };
            let prefix = Some(prefix.unwrap_or(bits)).filter(|prefix| *prefix <= bits)?;
            Some(Self::Subnet(ip, prefix))
        };
        let parsed = match (text.split_once('/'), text.parse()) {
            (Some((ip, prefix)), _) => (ip.parse().ok().zip(prefix.parse().ok()))
                .and_then(|(ip, prefix)| subnet(ip, Some(prefix))),
            (None, Ok(ip)) => subnet(ip, None),
            (None, _) if text.is_empty() => None,
            (None, _) => Some(text.strip_suffix('*').map_or(Self::Name(text), Self::Stem)),
        };
        parsed.ok_or_else(|| {
            Error::Local(format!(
                "GASLINE_IFACE has {text:?}, which is neither an interface such as eth0 nor a \
                 subnet such as 10.1.0.0/16"
            ))
        })
    }
}
