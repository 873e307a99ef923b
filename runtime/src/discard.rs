//! A runtime whose network discards what it is given, for timing the send path by itself.

use std::sync::OnceLock;

use gasline_boot::{Progress, Settings};
use gasline_conduit::{Conduit, Sink, Sleep};
use gasline_pshm::Invitation;

use crate::platform::Platform;
use crate::progress::Policy;
use crate::runtime::{Parts, Runtime, assemble};
use crate::sync::leak;
use crate::topology::Topology;
use crate::transport::net::credit::Bounds;
use crate::transport::net::{Limits, Network};
use crate::{Error, Rank, Result};

struct Discard;

impl Conduit for Discard {
    fn max_message(&self, _: Rank) -> usize {
        8 << 10
    }

    fn try_send(&mut self, _: Rank, _: &[u8], _: &[u8]) -> gasline_conduit::Result<bool> {
        Ok(true)
    }

    fn flush(&mut self) -> gasline_conduit::Result<()> {
        Ok(())
    }

    fn poll(&mut self, _: &mut dyn Sink) -> gasline_conduit::Result<bool> {
        Ok(false)
    }

    fn prepare_sleep(&mut self) -> gasline_conduit::Result<Sleep> {
        Ok(Sleep::Until { readable: Vec::new(), timeout: None })
    }

    fn is_drained(&self) -> bool {
        true
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        Vec::new()
    }
}

/// The real runtime, which ends the job for the one that discards.
struct Host(&'static Runtime);

impl Platform for Host {
    fn fatal(&self, reason: &str) -> ! {
        self.0.fatal(reason)
    }
}

/// For `gasline bench`: rank 0 of a job of two, with two channels and a progress thread, and the
/// processors that `host`'s job has here. Only threads that never use `host` may use it.
#[doc(hidden)]
pub fn discarding_runtime(host: &'static Runtime) -> Result<(&'static Runtime, &'static [usize])> {
    static MADE: OnceLock<Result<&'static Runtime>> = OnceLock::new();
    let cpus = &host.progress.policy.cpus;
    let make = || {
        let pshm = Invitation::new().and_then(|it| {
            let addresses = vec![it.address()];
            it.meet(addresses, 0)
        });
        // Nothing comes back, so the credit must never run out.
        let credit = [Bounds { base: 1 << 60, most: 1 << 60, pool: 0 }; 2];
        let (conduits, limits) =
            (vec![Box::new(Discard) as _, Box::new(Discard) as _], Limits::new(2, 2));
        let runtime = leak(assemble(Parts {
            topology: Topology::new(0, &["here", "there"], 1),
            pshm: pshm.map_err(|error| {
                Error::Resource(format!("cannot set up shared memory: {error}"))
            })?,
            network: Network {
                name: "discard",
                conduits,
                native_atomics: 0,
                limits: Limits { credit, ..limits },
            },
            platform: leak(Host(host)),
            policy: Policy { mode: Progress::Handlers, cpus: cpus.clone(), core: None },
            settings: Settings::default(),
        }));
        runtime.progress.spawn_thread().map(|()| runtime)
    };
    Ok((MADE.get_or_init(make).clone()?, cpus))
}
