//! Jobs whose ranks are all in this process: for the simulator, and for a caller's own conduits.

#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;

use gasline_boot::{Progress, Settings};
use gasline_conduit::Conduit;
use gasline_pshm::{Invitation, Neighbourhood};

use crate::platform::Platform;
use crate::progress::Arrangement;
use crate::runtime::{Parts, Runtime, assemble};
use crate::sync::leak;
use crate::topology::Topology;
use crate::transport::net::credit::Bounds;
use crate::transport::net::{Limits, Network};
use crate::{Error, Rank, Result};

/// The real runtime, which ends the job for the others.
struct Host(&'static Runtime);

impl Platform for Host {
    fn fatal(&self, reason: &str) -> ! {
        self.0.fatal(reason)
    }
}

/// Builds the first `ranks` of a job on hosts with these `names`, from the parts that `build` gives.
pub(crate) fn connect(
    ranks: Rank,
    names: &[&str],
    pshm_size: u32,
    build: impl Fn(Topology, Neighbourhood) -> Result<Parts> + Sync,
) -> Result<Vec<&'static Runtime>> {
    let no_sharing = |error| Error::resource(format!("cannot set up shared memory: {error}"));
    let invitations = (0..ranks).map(|_| Invitation::new().map_err(no_sharing));
    let invitations = invitations.collect::<Result<Vec<_>>>()?;
    let addresses = Vec::from_iter(invitations.iter().map(Invitation::address));
    let connect = &|rank, invitation: Invitation| {
        let topology = Topology::new(rank, names, pshm_size);
        let neighbours = topology.neighbours.iter().map(|rank| addresses[*rank as usize]);
        let place = topology.neighbour(rank).expect("a rank is its own neighbour");
        let pshm = invitation.meet(neighbours.collect(), place).map_err(no_sharing)?;
        Ok(leak(assemble(build(topology, pshm)?)))
    };
    // Ranks wait for each other, so each needs a thread.
    std::thread::scope(|scope| {
        let spawn = |(rank, invitation)| scope.spawn(move || connect(rank, invitation));
        let threads = Vec::from_iter((0..).zip(invitations).map(spawn));
        threads.into_iter().map(|thread| thread.join().expect("it does not panic")).collect()
    })
}

/// A job inside a rank of a real one. Only threads that never use the real runtime may use it.
pub struct StandIn<'a> {
    /// The name of each rank's host. Those with the same name are neighbours.
    pub hosts: &'a [&'a str],
    /// How many of the ranks exist. The rest never answer, so then credit never runs out.
    pub ranks: Rank,
    /// What each rank's progress thread does.
    pub progress: Progress,
}

impl StandIn<'_> {
    /// Builds the ranks, each of which counts as having a processor to itself. `open` gives a rank's
    /// conduits, one for each channel. It is called for all the ranks at once.
    pub fn start(
        &self,
        real: &'static Runtime,
        open: impl Fn(Rank) -> Result<Vec<Box<dyn Conduit>>> + Sync,
    ) -> Result<Vec<&'static Runtime>> {
        let size = self.hosts.len();
        let build = |topology: Topology, pshm| {
            let conduits = open(topology.rank)?;
            let mut limits = Limits::new(size, conduits.len());
            if (self.ranks as usize) < size {
                limits.credit = [Bounds { base: 1 << 60, most: 1 << 60, pool: 0 }; 2];
            }
            let mode = self.progress;
            let cpus = Vec::from_iter(0..size + 1);
            let thread_cpus = real.progress.arrangement.cpus.clone();
            Ok(Parts {
                topology,
                pshm,
                network: Network {
                    name: "stand-in",
                    conduits,
                    native_atomics: 0,
                    limits,
                    pinning: Default::default(),
                },
                platform: leak(Host(real)),
                arrangement: Arrangement { mode, cpus, thread_cpus, core: None },
                is_rationed: false,
                settings: Settings::default(),
            })
        };
        let ranks = connect(self.ranks, self.hosts, size as u32, build)?;
        if self.progress != Progress::Off {
            ranks.iter().try_for_each(|rank| rank.progress.spawn_thread())?;
        }
        Ok(ranks)
    }
}
