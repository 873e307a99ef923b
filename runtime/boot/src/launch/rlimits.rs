//! The soft limits, such as `ulimit -s`, that every rank gets from the launcher.

use nix::sys::resource::Resource::{self, *};
use nix::sys::resource::{getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

const RESOURCES: [Resource; 9] = [
    RLIMIT_STACK,
    RLIMIT_CORE,
    RLIMIT_NOFILE,
    RLIMIT_FSIZE,
    RLIMIT_DATA,
    RLIMIT_AS,
    RLIMIT_CPU,
    RLIMIT_MEMLOCK,
    RLIMIT_NPROC,
];

/// The launcher's limit on one resource.
#[derive(Debug, Clone, PartialEq, Default, Serialize, Deserialize)]
pub struct Limit {
    pub soft: u64,
    pub hard: u64,
}

fn own(resource: Resource) -> Limit {
    let (soft, hard) = getrlimit(resource).unwrap_or((u64::MAX, u64::MAX));
    Limit { soft, hard }
}

/// This process's limits, for the plan.
pub fn own_limits() -> Vec<Limit> {
    RESOURCES.map(own).into()
}

/// The limits for this host's ranks.
#[derive(Clone)]
pub struct RankLimits {
    limits: Vec<(Resource, Limit)>,
    pub warning: Option<String>,
}

impl RankLimits {
    /// Comes as near to the launcher's soft limits as this host's hard ones allow.
    pub fn new(launchers: &[Limit]) -> Self {
        let mut limits = Vec::new();
        let mut warning = None;
        for (resource, wanted) in RESOURCES.into_iter().zip(launchers) {
            let here = own(resource);
            let mut soft = wanted.soft.min(here.hard);
            // Login nodes keep these low, and RDMA would fail under theirs. One that is below its
            // hard limit may have been chosen.
            if matches!(resource, RLIMIT_MEMLOCK | RLIMIT_NPROC) && wanted.soft == wanted.hard {
                soft = soft.max(here.soft);
            }
            if resource == RLIMIT_STACK && soft < wanted.soft {
                let kib = soft >> 10;
                warning = Some(format!("a host's hard limit holds its ranks to `ulimit -s {kib}`"));
            }
            limits.push((resource, Limit { soft, ..here }));
        }
        Self { limits, warning }
    }

    /// Makes only system calls. A rank can run without, as in a sandbox that refuses them.
    pub fn apply(&self) {
        for (resource, limit) in &self.limits {
            let _ = setrlimit(*resource, limit.soft, limit.hard);
        }
    }
}
