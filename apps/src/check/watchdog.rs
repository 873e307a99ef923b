//! The kinds of test, and the thread that ends the job when one of them hangs.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use gasline::Rank;
use gasline::raw::{Runtime, nics_in_use};
use serde::{Deserialize, Serialize};

/// How long a step with one peer may take. A step of all ranks gets longer, so that the rank which
/// is stuck with a peer speaks first.
const WITH_PEER: Duration = Duration::from_secs(15);
const WITH_ALL: Duration = Duration::from_secs(22);
/// Start-up has time limits of its own, which say more.
const TO_START: Duration = Duration::from_secs(50);

/// What is being tested.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Step {
    Start,
    Put,
    Get,
    Atomics,
    Messages,
    Collectives,
    Progress,
    Registration,
}

impl Step {
    pub const TESTS: [Self; 7] = [
        Self::Put,
        Self::Get,
        Self::Atomics,
        Self::Messages,
        Self::Collectives,
        Self::Progress,
        Self::Registration,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Start => "start-up",
            Self::Put => "put",
            Self::Get => "get",
            Self::Atomics => "atomics",
            Self::Messages => "active messages",
            Self::Collectives => "collectives",
            Self::Progress => "progress without polling",
            Self::Registration => "memory registration",
        }
    }

    /// What to try when it fails on `conduit`.
    pub fn remedy(self, conduit: &str) -> String {
        let of_step = match self {
            Self::Progress => {
                "leave a CPU free for the progress thread, or give it one with --progress-core; "
            }
            Self::Registration => {
                "set GASLINE_KEEP_REGISTRATIONS=0, and on ibv GASLINE_IBV_ODP=0; "
            }
            Self::Put if conduit == "ibv" => "set GASLINE_IBV_FENCED_PUTS=1; ",
            _ => "",
        };
        let of_conduit = match conduit {
            "ibv" => {
                "check the ports with ibv_devinfo; name one network's in GASLINE_IBV_PORTS, and the \
                 site's values in GASLINE_IBV_PKEY and GASLINE_IBV_TRAFFIC_CLASS; or try --conduit ofi"
            }
            "ofi" => {
                "name one network's devices in GASLINE_IFACE; FI_LOG_LEVEL=warn says more; or try \
                 another FI_PROVIDER, or --conduit udp"
            }
            "udp" => {
                "name one network in GASLINE_IFACE, and let UDP and TCP through any firewall (see \
                 GASLINE_PORTS)"
            }
            _ => "`gasline info` shows this host's limits, and GASLINE_LOG=debug says more",
        };
        format!("{of_step}{of_conduit}")
    }
}

static CURRENT: Mutex<Option<(Step, Option<Rank>, Instant)>> = Mutex::new(None);

/// Notes that this rank starts a step, with one peer or with all.
pub fn enter(step: Step, peer: Option<Rank>) {
    *CURRENT.lock().unwrap_or_else(PoisonError::into_inner) = Some((step, peer, Instant::now()));
}

/// Starts the thread.
pub fn start() -> std::io::Result<()> {
    enter(Step::Start, None);
    std::thread::Builder::new().name("gasline-check".into()).spawn(watch).map(drop)
}

fn watch() {
    loop {
        std::thread::sleep(Duration::from_millis(250));
        let current = *CURRENT.lock().unwrap_or_else(PoisonError::into_inner);
        let Some((step, peer, since)) = current else { continue };
        let limit = match (step, peer) {
            (Step::Start, _) => TO_START,
            (_, Some(_)) => WITH_PEER,
            (_, None) => WITH_ALL,
        };
        if since.elapsed() < limit {
            continue;
        }
        let failed = format!("FAILED: {} did not finish in {} s", step.name(), limit.as_secs());
        let Some(runtime) = Runtime::current() else {
            eprintln!("gasline: {failed}; {}", step.remedy(""));
            std::process::exit(1)
        };
        let host = |rank| runtime.host_name(rank).unwrap_or_default();
        let with =
            peer.map(|peer| format!(" with rank {peer} on {}", host(peer))).unwrap_or_default();
        let remedy = step.remedy(runtime.conduit());
        runtime.fatal(&format!("{failed}{with}, through {}; {remedy}", nics_in_use()))
    }
}
