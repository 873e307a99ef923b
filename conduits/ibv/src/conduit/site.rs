//! What a site's administrators decide: the partition, the service level and the traffic class.

use std::fmt;

use super::settings::Settings;
use super::verbs::Device;

/// The bit of a partition key that marks a full member. Two limited members cannot talk.
const FULL_MEMBER: u16 = 0x8000;
/// DSCP 26 with ECN, which switches commonly give the lossless queue. It is UCX's default too.
const ROCE_TRAFFIC_CLASS: u8 = 106;

/// How one port marks its packets.
#[derive(Clone, Copy)]
pub struct Site {
    /// The place of the partition's key in the port's table.
    pub pkey_index: u16,
    /// That key, without the membership bit.
    pub partition: u16,
    /// The service level.
    pub service_level: u8,
    /// The traffic class.
    pub traffic_class: u8,
}

impl Site {
    /// For a port with `pkeys` entries in its table. The error follows the port's name.
    pub fn new(
        device: &Device,
        port: u8,
        pkeys: u16,
        is_roce_v2: bool,
        settings: &Settings,
    ) -> Result<Self, String> {
        let table = (0..pkeys).filter_map(|index| Some((index, device.pkey(port, index)?)));
        let table = table.filter(|(_, key)| key & !FULL_MEMBER != 0);
        let is_wanted = |key: u16| settings.partition.is_none_or(|it| it.1 == key & !FULL_MEMBER);
        let mut wanted = table.clone().filter(|(_, key)| is_wanted(*key));
        let full = wanted.clone().find(|(_, key)| key & FULL_MEMBER != 0);
        let Some((pkey_index, key)) = full.or_else(|| wanted.next()) else {
            let keys = Vec::from_iter(table.map(|(_, key)| format!("{key:#06x}"))).join(", ");
            return Err(match settings.partition {
                Some((name, key)) => {
                    format!("is not in partition {key:#06x} ({name}), only {keys}")
                }
                None => "is in no partition (ask for it to be added at the subnet manager)".into(),
            });
        };
        let of_port = || {
            let file = device.path.join(format!("tc/{port}/traffic_class"));
            let text = std::fs::read_to_string(file).ok()?;
            text.lines().find_map(|line| line.strip_prefix("Global tclass=")?.trim().parse().ok())
        };
        let default = || if is_roce_v2 { of_port().unwrap_or(ROCE_TRAFFIC_CLASS) } else { 0 };
        Ok(Self {
            pkey_index,
            partition: key & !FULL_MEMBER,
            service_level: settings.service_level,
            traffic_class: settings.traffic_class.unwrap_or_else(default),
        })
    }
}

impl fmt::Display for Site {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { partition, service_level, traffic_class, .. } = self;
        write!(
            out,
            "partition {partition:#06x}, service level {service_level}, traffic class {traffic_class}"
        )
    }
}
