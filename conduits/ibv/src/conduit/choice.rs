//! Chooses a channel's rails among the host's ports.

use gasline_conduit::nics::{Nic, Survey, Sysfs};
use gasline_conduit::{Placement, Result, Setup};

use super::MAX_RAILS;
use super::ports::{self, Port, Usable};
use super::settings::{Ports, Settings};

/// The ports of one channel.
pub struct Choice {
    /// Port `n` reaches port `n` of the same channel on every rank.
    pub ports: Vec<Port>,
    /// The one that this rank would like its messages on.
    pub home: usize,
    /// How many ports the job uses on a host, on all channels together.
    pub total: usize,
    /// How many ports this host has up, whether or not the job uses them.
    pub active: usize,
    /// The channel's place among the others.
    pub placement: Placement,
}

impl Choice {
    /// Collective. More ports than a channel can have are dealt to several channels.
    pub fn new(settings: &Settings, setup: &mut Setup<'_>) -> Result<Self> {
        let Usable { allowed: ports, active } = ports::usable(settings)?;
        let sysfs = Sysfs::here();
        let channel = setup.channel;
        let nic = |(place, port): (usize, &Port)| {
            let distance = sysfs.distance(&port.device.path.join("device"));
            match settings.ports {
                // The user's order says what reaches what.
                Ports::Listed(_) => {
                    Nic::new(&place.to_string(), &place.to_string(), None, 0, distance)
                }
                _ => Nic::new(&port.to_string(), &port.network(), None, port.grade(), distance),
            }
        };
        let survey = Survey::take(setup, &Vec::from_iter(ports.iter().enumerate().map(nic)), true)?;
        let rails = survey.rails();
        let share = survey.own_share();
        let sets = rails.len().div_ceil(MAX_RAILS);
        // Names follow the PCI bus, so each set has ports near each socket.
        let mine = Vec::from_iter(rails.iter().copied().skip(channel.index % sets).step_by(sets));
        let places_in = |list: &[usize]| {
            Vec::from_iter(share.iter().filter_map(|own| list.iter().position(|it| it == own)))
        };
        let homes = places_in(&mine);
        let ports = Vec::from_iter(mine.iter().map(|at| ports[*at].clone()));
        let placement = Placement {
            nics: ports.iter().map(Port::to_string).collect(),
            stripes: sets.min(channel.count),
            home: places_in(&rails).first().map_or(0, |rail| rail % sets % channel.count),
        };
        let home = homes.iter().copied().cycle().nth(channel.index / sets).unwrap_or(0);
        Ok(Self { ports, home, total: rails.len(), active, placement })
    }
}
