//! Which setups to measure.

use gasline::Progress;

use super::Result;
use super::results::{Host, Omission, Run, Setup};
use crate::run::Flags;

const SMP: &str = "smp";
const MODES: [(&str, Progress); 3] =
    [("handlers", Progress::Handlers), ("runtime", Progress::Runtime), ("off", Progress::Off)];

/// What the user has fixed, by a flag or its variable. Whatever is left open gets compared.
#[derive(Debug, Default)]
pub struct Fixed {
    pub conduits: Option<Vec<String>>,
    pub progress: Option<Progress>,
    pub pshm_size: Option<u32>,
}

impl Fixed {
    pub fn new(flags: &Flags) -> Result<Self> {
        let variables = gasline_boot::Settings::from_env()?;
        let names = |list: &str| list.split(',').map(|name| name.trim().to_lowercase()).collect();
        Ok(Self {
            conduits: flags.conduit.as_deref().or(variables.conduit.as_deref()).map(names),
            progress: flags.progress.as_deref().map(str::parse).transpose()?.or(variables.progress),
            pshm_size: flags.no_pshm.then_some(1).or(flags.pshm_size).or(variables.pshm_size),
        })
    }

    /// The runs to make, still without rows, and the conduits that are left out.
    pub fn plan(&self, hosts: &[Host], all_full: bool) -> Result<(Vec<Run>, Vec<Omission>)> {
        let known: Vec<&str> = hosts[0].conduits.iter().map(|it| it.name.as_str()).collect();
        if let Some(name) = self.conduits.iter().flatten().find(|it| !known.contains(&it.as_str()))
        {
            let known = known.join(", ");
            return Err(format!("there is no conduit `{name}`; choose from {known}").into());
        }
        let is_chosen =
            |name: &&str| self.conduits.as_ref().is_none_or(|all| all.iter().any(|it| it == name));
        let mut runs = Vec::new();
        let mut skipped = Vec::new();
        for conduit in known.into_iter().filter(is_chosen) {
            if let Some(why) = self.obstacle(conduit, hosts) {
                skipped.push(Omission { what: conduit.into(), why });
                continue;
            }
            // The first setup gets every row, so it is one in which the conduit carries traffic.
            let sharing: &[bool] = match self.pshm_size {
                Some(size) => &[size > 1],
                None if conduit == SMP => &[true],
                None if hosts.len() > 1 => &[true, false],
                None => &[false, true],
            };
            let first = runs.len();
            for &pshm in sharing {
                for (name, mode) in MODES {
                    if self.progress.is_none_or(|fixed| fixed == mode) {
                        let setup = Setup { conduit: conduit.into(), pshm, progress: name.into() };
                        let full = all_full || runs.len() == first;
                        runs.push(Run { setup, full, rows: Vec::new() });
                    }
                }
            }
        }
        if runs.is_empty() {
            let reasons = skipped.iter().map(|it| format!("cannot use {}: {}", it.what, it.why));
            return Err(reasons.collect::<Vec<_>>().join("; ").into());
        }
        Ok((runs, skipped))
    }

    fn obstacle(&self, conduit: &str, hosts: &[Host]) -> Option<String> {
        if conduit == SMP && hosts.len() > 1 {
            return Some(format!("it needs one host, and the ranks are on {}", hosts.len()));
        }
        if conduit == SMP && self.pshm_size.is_some_and(|size| size < hosts[0].ranks) {
            return Some("it needs PSHM between all ranks".into());
        }
        hosts.iter().find_map(|host| {
            let why = &host.conduits.iter().find(|it| it.name == conduit && !it.usable)?.detail;
            Some(if hosts.len() > 1 { format!("on {}: {why}", host.name) } else { why.clone() })
        })
    }
}
