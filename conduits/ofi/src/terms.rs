//! What all ranks must have alike in order to talk.
//!
//! Providers do not negotiate. `ofi_rxm`, for one, rejects each connection from a peer with another
//! eager limit, and the peer tries again for ever.

use std::collections::BTreeMap;

use gasline_conduit::nics::digest;
use gasline_conduit::{Error, Result, Setup};

use crate::info::Info;
use crate::library::is_suggested;

/// A provider's variable with one of these words in its name sets a limit or a protocol. Others,
/// which choose a device, a port or a processor, may well differ from rank to rank.
const SHARED_WORDS: [&str; 16] = [
    "SIZE",
    "SZ",
    "LIMIT",
    "MAX",
    "MIN",
    "THRESH",
    "THRESHOLD",
    "MTU",
    "PROTO",
    "PROTOCOL",
    "RETRY",
    "ENABLE",
    "USE",
    "RNDV",
    "RDZV",
    "UUID",
];
/// The one suggestion that peers see, and that hosts with different releases do not make alike.
const EAGER_LIMIT: &str = "FI_OFI_RXM_EAGER_LIMIT";

/// Whether the variable `name` must be alike on all ranks that use `provider`.
fn is_shared(name: &str, provider: &str) -> bool {
    let of_layer = |layer: &str| name.strip_prefix(&format!("FI_{}_", layer.to_uppercase()));
    let rest = provider.split(';').find_map(of_layer);
    rest.is_some_and(|rest| rest.split('_').any(|word| SHARED_WORDS.contains(&word)))
}

/// This rank's terms, as lines of the form `name=value`.
fn own(offer: &Info) -> String {
    let mut lines = vec![
        format!("provider={}", offer.provider()),
        format!("protocol={}", offer.protocol()),
        format!("tag bits={}", offer.tag_mask().count_ones()),
        format!("provider-chosen keys={}", offer.has_guessable_keys()),
    ];
    for (name, value) in std::env::vars_os() {
        let name = name.to_string_lossy();
        if is_shared(&name, &offer.provider()) && (name == EAGER_LIMIT || !is_suggested(&name)) {
            lines.push(format!("{name}={}", value.to_string_lossy().escape_debug()));
        }
    }
    lines.sort();
    lines.join("\n")
}

/// Collective: fails, and says how, if any rank's terms differ from rank 0's.
pub fn agree(offer: &Info, setup: &mut Setup<'_>) -> Result<()> {
    let mine = own(offer);
    let digests = (setup.allgather)(&digest(&mine).to_le_bytes())?;
    let Some(other) = digests.iter().position(|theirs| *theirs != digests[0]) else {
        return Ok(());
    };
    let is_compared = [0, other].contains(&(setup.rank as usize));
    let texts = (setup.allgather)(if is_compared { mine.as_bytes() } else { &[] })?;
    let [first, second] = [0, other].map(|rank| String::from_utf8_lossy(&texts[rank]));
    Err(Error::Local(explain(&first, &second, other)))
}

/// The difference between the terms of rank 0 and those of the rank `other`.
fn explain(first: &str, second: &str, other: usize) -> String {
    let [first, second] = [first, second]
        .map(|text| BTreeMap::from_iter(text.lines().filter_map(|line| line.split_once('='))));
    let names = ["provider"].iter().chain(first.keys()).chain(second.keys());
    let mut differing = names.filter(|name| first.get(*name) != second.get(*name));
    let name = differing.next().copied().unwrap_or_default();
    let remedy = match name {
        "provider" => "set FI_PROVIDER to one that every host has",
        _ => "give every rank the same FI_* variables and the same release of libfabric",
    };
    let [first, second] = [first.get(name), second.get(name)]
        .map(|value| value.map_or(format!("no {name}"), |value| format!("{name}={value}")));
    format!("in libfabric, rank 0 has {first}, but rank {other} has {second}; {remedy}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_limits_and_protocols_of_the_layers_in_use_must_be_alike() {
        for name in ["FI_OFI_RXM_BUFFER_SIZE", "FI_OFI_RXM_USE_RNDV_WRITE", "FI_TCP_MAX_INJECT"] {
            assert!(is_shared(name, "tcp;ofi_rxm") && !is_shared(name, "sockets"), "{name}");
        }
        for name in ["FI_TCP_IFACE", "FI_TCP_PORT_LOW_RANGE", "FI_LOG_LEVEL", "FI_UNIVERSE_SIZE"] {
            assert!(!is_shared(name, "tcp;ofi_rxm"), "{name}");
        }
    }
}
