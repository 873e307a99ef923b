//! Seeded tests of the layers, on a simulated network and clock. A failure names its seed, which
//! runs the same way again.

mod adapter;
mod collectives;
mod flow;
mod hot_lock;
mod large_collectives;
mod network;
mod order;
mod packing;
mod policy;
mod progress;
mod registration;
mod remainders;
mod scheduler;
mod shapes;
mod shm_barriers;
mod transport;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use gasline_boot::Settings;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use self::adapter::Adapter;
use self::network::MemoryConduit;
use self::scheduler::{Clock, Scheduler};
use crate::platform::{Nanos, Platform};
use crate::progress::Arrangement;
use crate::raw::{Handler, Message, Runtime, Token};
use crate::runtime::Parts;
use crate::stand_in::connect;
use crate::sync::leak;
use crate::topology::Topology;
use crate::transport::net::{Limits, Network, Pinning};
use crate::{Progress, Rank, WaitMode};

const MS: Nanos = 1_000_000;
const MODES: [Progress; 3] = [Progress::Handlers, Progress::Runtime, Progress::Off];
const SEGMENT: usize = 16 << 20;

/// A job to simulate.
#[derive(Debug, Clone, Copy)]
struct Job {
    seed: u64,
    ranks: Rank,
    /// The most ranks in a neighbourhood.
    pshm_size: u32,
    channels: usize,
    progress: Progress,
    rdma: bool,
    is_rdma_emulated: bool,
    /// Whether the conduit declines one put or get in three.
    declines_rdma: bool,
    pinning: Pinning,
    /// A rank that can send only shorter messages than the others.
    narrow_rank: Option<Rank>,
    /// The longest message of any other.
    max_message: usize,
    small_buffers: bool,
    /// The processors of the host, if fewer or more than the ranks.
    processors: Option<usize>,
    is_rationed: bool,
    /// The size of job for which credit is shared out.
    credit_as_for: usize,
}

impl Job {
    /// One on the network alone.
    fn new(ranks: Rank, progress: Progress) -> Self {
        let credit_as_for = ranks as usize;
        Self {
            seed: 0,
            ranks,
            pshm_size: 1,
            channels: 1,
            progress,
            rdma: false,
            is_rdma_emulated: false,
            declines_rdma: false,
            pinning: Pinning { is_in_advance: true, ..Pinning::default() },
            narrow_rank: None,
            max_message: 8 << 10,
            small_buffers: false,
            processors: None,
            is_rationed: false,
            credit_as_for,
        }
    }

    /// One of a shape that the seed chooses.
    fn random(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        Self {
            seed,
            pshm_size: random.u32(1..=3),
            channels: random.usize(1..=3),
            rdma: random.bool(),
            is_rdma_emulated: seed % 4 == 3,
            declines_rdma: seed % 3 == 1,
            pinning: Pinning {
                is_in_advance: seed.is_multiple_of(5),
                most: (seed % 5 > 2).then_some(256 << 10),
                ..Pinning::default()
            },
            small_buffers: random.bool(),
            credit_as_for: [4, 100_000][random.usize(..2)],
            ..Self::new(random.u32(2..=5), MODES[seed as usize % 3])
        }
    }

    /// Runs `body` on every rank, each with a segment, and then quiesces.
    #[track_caller]
    fn run(self, body: impl Fn(Node) + Send + Sync + 'static) {
        // The descriptors of a rank are never closed.
        let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
        setrlimit(Resource::RLIMIT_NOFILE, hard, hard).unwrap();
        let scheduler = leak(Scheduler::new(self.seed));
        let body = leak(body);
        let runtimes = self.connect(scheduler);
        for &runtime in &runtimes {
            let node = Node { runtime, rank: runtime.rank(), job: self, scheduler };
            // To simulate long spinning takes as long as to do it.
            runtime.set_wait_mode(WaitMode::SpinThenBlock);
            if self.progress != Progress::Off {
                scheduler.spawn(node.rank, || runtime.run_progress_thread());
            }
            scheduler.spawn(node.rank, move || {
                runtime.attach(SEGMENT).unwrap();
                body(node);
                runtime.quiesce().unwrap();
                node.finish();
            });
        }
        if let Err(failure) = scheduler.run() {
            let reports: Vec<_> = runtimes.iter().map(|it| it.progress.waiting_for()).collect();
            panic!("{failure}\nin {self:?}\nwith the ranks at {reports:#?}");
        }
    }

    fn connect(self, scheduler: &'static Scheduler) -> Vec<&'static Runtime> {
        let build = |topology: Topology, pshm| {
            let rank = topology.rank;
            let channels = if topology.neighbourhood_count > 1 { self.channels } else { 1 };
            // The first and third channels share one.
            let adapters = [0, 1]
                .map(|network| Arc::new(Adapter { network, is_emulated: self.is_rdma_emulated }));
            let open = |channel: usize| {
                let adapter = adapters[channel % 2].clone();
                Box::new(MemoryConduit::new(scheduler, rank, channel, self, adapter)) as _
            };
            let limits = if self.small_buffers {
                Limits::SMALL
            } else {
                Limits::new(self.credit_as_for, channels)
            };
            let conduits = (0..channels).map(open).collect();
            Ok(Parts {
                topology,
                pshm,
                network: Network {
                    name: "memory",
                    conduits,
                    native_atomics: 0,
                    limits,
                    pinning: self.pinning,
                },
                platform: leak(Clock { scheduler, rank }),
                is_rationed: self.is_rationed,
                arrangement: Arrangement {
                    mode: self.progress,
                    cpus: (0..self.processors.unwrap_or(self.ranks as usize)).collect(),
                    thread_cpus: Vec::new(),
                    core: None,
                },
                settings: Settings { small_buffers: self.small_buffers, ..Settings::default() },
            })
        };
        connect(self.ranks, &vec!["host"; self.ranks as usize], self.pshm_size, build).unwrap()
    }
}

/// One rank of a simulated job.
#[derive(Clone, Copy)]
struct Node {
    runtime: &'static Runtime,
    rank: Rank,
    job: Job,
    scheduler: &'static Scheduler,
}

impl Node {
    fn clock(&self) -> Clock {
        Clock { scheduler: self.scheduler, rank: self.rank }
    }

    fn now(&self) -> Nanos {
        self.clock().now()
    }

    /// Lets time pass with no call to the library.
    fn compute(&self, time: Nanos) {
        self.scheduler.block(time, |_| false);
    }

    fn compute_until(&self, condition: impl Fn() -> bool) {
        while !condition() {
            self.compute(MS / 10);
        }
    }

    /// Starts another thread of this rank. The result is 1 once that has ended.
    fn spawn(&self, body: impl FnOnce() + Send + 'static) -> &'static AtomicU64 {
        let ended = counter();
        self.scheduler.spawn(self.rank, || {
            body();
            ended.store(1, SeqCst);
        });
        ended
    }

    /// Collective.
    fn register<F: Fn(&mut Token, &[u32], &[u8]) + Sync + 'static>(&self, index: u8, body: F) {
        unsafe fn run<F: Fn(&mut Token, &[u32], &[u8])>(
            body: *const (),
            token: &mut Token,
            args: &[u32],
            payload: *mut u8,
            len: usize,
        ) {
            // SAFETY: the context is the leaked closure, and the tests leave a payload alone meanwhile.
            unsafe { (*body.cast::<F>())(token, args, std::slice::from_raw_parts(payload, len)) }
        }
        let handler = Handler { run: run::<F>, context: std::ptr::from_ref(leak(body)).cast() };
        // SAFETY: the closure is `Sync` and never freed.
        unsafe { self.runtime.register(index, handler) }.unwrap();
        self.barrier();
    }

    /// Collective: registers a handler that counts its messages.
    fn register_counter(&self, index: u8) -> &'static AtomicU64 {
        let count = counter();
        self.register(index, |_, _, _| _ = count.fetch_add(1, SeqCst));
        count
    }

    fn barrier(&self) {
        self.runtime.barrier_blocking(self.runtime.world()).unwrap();
    }

    fn wait_for(&self, counter: &AtomicU64, count: u64) {
        self.runtime.wait_until(|| counter.load(SeqCst) >= count).unwrap();
    }

    fn address(&self, rank: Rank, offset: usize) -> usize {
        self.runtime.attached_segments()[rank as usize].base + offset
    }

    /// One of the network's counters, if none of its channels is locked.
    fn counted(&self, name: &str) -> Option<u64> {
        self.counted_on("memory", name)
    }

    fn counted_on(&self, path: &str, name: &str) -> Option<u64> {
        let (_, counters) = self.runtime.counters().into_iter().find(|it| it.0 == path)?;
        Some(counters.iter().find(|counter| counter.0 == name)?.1)
    }

    /// Serves the other ranks until all are here.
    fn finish(&self) {
        self.scheduler.finished.fetch_add(1, SeqCst);
        self.wait_for(&self.scheduler.finished, self.job.ranks.into());
        self.runtime.progress.stop_thread(Nanos::MAX);
    }
}

fn counter() -> &'static AtomicU64 {
    leak(AtomicU64::new(0))
}

fn short(handler: u8) -> Message<'static> {
    Message { handler, args: &[], payload: None }
}

fn medium(handler: u8, payload: &[u8]) -> Message<'_> {
    Message { handler, args: &[], payload: Some(payload) }
}

/// Random bytes that any rank can make again.
fn pattern(seed: u32, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed.into()).fill(&mut bytes);
    bytes
}
