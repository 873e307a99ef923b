//! Jobs whose ranks are all in this process, for timing a path that a real network would hide.

#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;

use std::hash::{BuildHasher, RandomState};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Barrier, Mutex, OnceLock};
use std::time::Duration;

use gasline_boot::{Progress, Settings};
use gasline_conduit::{Body, Channel, Conduit, MEMORY_POLL, Setup, Sink, Sleep};
use gasline_pshm::{Invitation, Neighbourhood};

use crate::platform::Platform;
use crate::progress::Policy;
use crate::runtime::{Parts, Runtime, assemble};
use crate::sync::{leak, lock};
use crate::topology::Topology;
use crate::transport::net::credit::Bounds;
use crate::transport::net::{Limits, Network};
use crate::{Error, Rank, Result, conduits};

/// A message and its sender.
type Message = (Rank, Vec<u8>);

/// A conduit of queues in memory. What it has no queue for, it discards.
struct Queues {
    rank: Rank,
    outgoing: Vec<Sender<Message>>,
    incoming: Receiver<Message>,
}

impl Conduit for Queues {
    fn max_message(&self, _: Rank) -> usize {
        8 << 10
    }

    fn try_send(&mut self, to: Rank, head: &[u8], body: Body<'_>) -> gasline_conduit::Result<bool> {
        let queue = self.outgoing.get(to as usize);
        queue
            .into_iter()
            .for_each(|queue| _ = queue.send((self.rank, Body::concat(&[head.into(), body]))));
        Ok(true)
    }

    fn flush(&mut self) -> gasline_conduit::Result<()> {
        Ok(())
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> gasline_conduit::Result<bool> {
        Ok(self.incoming.try_recv().map(|(source, bytes)| sink.message(source, &bytes)).is_ok())
    }

    fn poll_time(&self) -> Duration {
        MEMORY_POLL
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

/// The real runtime, which ends the job for the others.
struct Host(&'static Runtime);

impl Platform for Host {
    fn fatal(&self, reason: &str) -> ! {
        self.0.fatal(reason)
    }
}

/// Builds the first `ranks` of a job on hosts with these `names`, from the parts that `build` gives.
pub(crate) fn connect(
    (ranks, names): (Rank, &[&str]),
    pshm_size: u32,
    build: impl Fn(Topology, Neighbourhood) -> Result<Parts> + Sync,
) -> Result<Vec<&'static Runtime>> {
    let no_sharing = |error| Error::Resource(format!("cannot set up shared memory: {error}"));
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

/// A rank that counts as having a processor to itself.
fn parts(
    host: &'static Runtime,
    mode: Progress,
    (topology, pshm): (Topology, Neighbourhood),
    conduits: Vec<Box<dyn Conduit>>,
    limits: Limits,
) -> Parts {
    let (cpus, thread_cpus) = (Vec::from_iter(0..3), host.progress.policy.cpus.clone());
    Parts {
        topology,
        pshm,
        network: Network { name: "stand-in", conduits, native_atomics: 0, limits },
        platform: leak(Host(host)),
        policy: Policy { mode, cpus, is_rationed: false, thread_cpus, core: None },
        settings: Settings::default(),
    }
}

/// For `gasline bench`: rank 0 of a job of two, whose two channels discard what they are given, and
/// the processors that `host`'s job has here. Only threads that never use `host` may use it.
#[doc(hidden)]
pub fn discarding_runtime(host: &'static Runtime) -> Result<(&'static Runtime, &'static [usize])> {
    static MADE: OnceLock<Result<&'static Runtime>> = OnceLock::new();
    let build = |topology, pshm| {
        // Nothing comes back, so the credit must never run out.
        let credit = [Bounds { base: 1 << 60, most: 1 << 60, pool: 0 }; 2];
        let open =
            |_| Box::new(Queues { rank: 0, outgoing: Vec::new(), incoming: channel().1 }) as _;
        let (conduits, limits) =
            ((0..2).map(open).collect(), Limits { credit, ..Limits::new(2, 2) });
        Ok(parts(host, Progress::Handlers, (topology, pshm), conduits, limits))
    };
    let make = || {
        let runtime = connect((1, &["here", "there"]), 1, build)?[0];
        runtime.progress.spawn_thread().map(|()| runtime)
    };
    Ok((MADE.get_or_init(make).clone()?, &host.progress.policy.cpus))
}

/// For `gasline bench`: ranks 0 and 1 of two jobs with no progress threads, and the processors that
/// `host`'s job has here. In the second job, rank 1 has a neighbour. They are on udp if `host` is,
/// and otherwise on queues in memory. Only threads that never use `host` may use them.
#[doc(hidden)]
pub fn lone_message_jobs(
    host: &'static Runtime,
) -> Result<([[&'static Runtime; 2]; 2], &'static [usize])> {
    let job = |names: &[&str]| {
        let (outgoing, incoming): (Vec<_>, Vec<_>) = names.iter().map(|_| channel()).unzip();
        let incoming = Mutex::new(Vec::from_iter(incoming.into_iter().map(Some)));
        let (given, all_there) =
            (Mutex::new(vec![Vec::new(); names.len()]), Barrier::new(names.len()));
        let keys = [0, 1].map(|half| RandomState::new().hash_one(half));
        let build = |topology: Topology, pshm| {
            let rank = topology.rank;
            let allgather = &mut |mine: &[u8]| {
                all_there.wait();
                lock(&given)[rank as usize] = mine.to_vec();
                all_there.wait();
                Ok(lock(&given).clone())
            };
            let conduit = if host.conduit() == "udp" {
                let (hosts, secret) = (&vec![0; names.len()], bytemuck::cast(keys));
                let (channel, small_buffers) = (Channel::ONLY, false);
                let setup = Setup { rank, hosts, channel, secret, small_buffers, allgather };
                (conduits::named("udp")?.open)(setup)
                    .map_err(|it| Error::Resource(it.to_string()))?
            } else {
                let incoming =
                    lock(&incoming)[rank as usize].take().expect("each rank takes its own");
                Box::new(Queues { rank, outgoing: outgoing.clone(), incoming })
            };
            Ok(parts(host, Progress::Off, (topology, pshm), vec![conduit], Limits::new(3, 1)))
        };
        connect((names.len() as Rank, names), 2, build).map(|all| [all[0], all[1]])
    };
    Ok(([job(&["a", "b"])?, job(&["a", "b", "b"])?], &host.progress.policy.cpus))
}
