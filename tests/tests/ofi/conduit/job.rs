//! Ranks as threads on a real provider, so that a test can look straight into a peer's memory.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Barrier, Mutex};
use std::time::{Duration, Instant};

use gasline_conduit::{
    Access, Channel, Conduit, LocalKey, Posted, Rank, Rdma, Registered, Remote, Result, Setup,
    Sink, Sleep, Ticket,
};
use gasline_tests::Job;
use nix::poll::{PollFd, PollFlags, ppoll};

const CHILD: &str = "GASLINE_TEST_OFI_CHILD";
const PATIENCE: Duration = Duration::from_secs(100);
pub const SEGMENT: usize = 1 << 20;

/// Runs the calling test again in a process of its own, since libfabric reads its settings once.
pub fn with_environment(settings: &[(&str, &str)], body: impl FnOnce()) {
    with_each(&[settings], body);
}

/// The same, once for each of several sets of variables.
pub fn with_each<'a>(sets: &[impl AsRef<[(&'a str, &'a str)]>], body: impl FnOnce()) {
    if std::env::var_os(CHILD).is_some() {
        // The other ranks would wait for one that has failed.
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |info| {
            report(info);
            // SAFETY: `_exit` has no preconditions.
            unsafe { nix::libc::_exit(1) }
        }));
        return body();
    }
    let name = std::thread::current().name().expect("tests have names").to_owned();
    let child = Job::bare(std::env::current_exe().unwrap()).args(["--exact", &name, "--nocapture"]);
    for settings in sets {
        let job =
            settings.as_ref().iter().fold(child.clone(), |job, (name, value)| job.env(name, value));
        job.env(CHILD, "1").run().succeeded().printed(" 1 passed", 1);
    }
}

#[derive(Default)]
pub struct Seen {
    pub messages: VecDeque<(Rank, Vec<u8>)>,
    pub tickets: Vec<Ticket>,
}

impl Sink for Seen {
    fn message(&mut self, source: Rank, bytes: &[u8]) {
        self.messages.push_back((source, bytes.to_vec()));
    }

    fn completed(&mut self, ticket: Ticket) {
        self.tickets.push(ticket);
    }
}

pub struct Node<'a> {
    pub rank: Rank,
    pub conduit: Box<dyn Conduit>,
    pub seen: Seen,
    own: Registered,
    /// Each rank's segment, for the network and for the CPU.
    segments: Vec<(Remote, usize)>,
    arrivals: &'a AtomicUsize,
    meetings: usize,
}

impl Node<'_> {
    pub fn rdma(&mut self) -> &mut dyn Rdma {
        self.conduit.rdma().unwrap()
    }

    /// The key to this rank's segment.
    pub fn own_key(&self) -> Option<LocalKey> {
        Some(self.own.local)
    }

    pub fn remote(&self, rank: Rank, offset: usize) -> Remote {
        Remote { offset, ..self.segments[rank as usize].0 }
    }

    pub fn pointer(&self, rank: Rank, offset: usize) -> *mut u8 {
        (self.segments[rank as usize].1 + offset) as *mut u8
    }

    /// What a CPU sees in a rank's segment.
    pub fn peek(&self, rank: Rank, offset: usize, len: usize) -> Vec<u8> {
        assert!(offset + len <= SEGMENT);
        // SAFETY: segments are never freed, and tests read only what is not being written.
        unsafe { std::slice::from_raw_parts(self.pointer(rank, offset), len) }.to_vec()
    }

    pub fn counter(&self, name: &str) -> u64 {
        self.conduit.counters().into_iter().find(|(key, _)| *key == name).unwrap().1
    }

    /// Polls once, and sleeps as the runtime would if that finds nothing.
    pub fn step(&mut self) -> Result<()> {
        self.conduit.flush()?;
        if !self.conduit.poll(&mut self.seen)?
            && let Sleep::Until { readable, timeout } = self.conduit.prepare_sleep()?
        {
            // SAFETY: the descriptors last as long as the conduit.
            let watch =
                |fd: &_| PollFd::new(unsafe { BorrowedFd::borrow_raw(*fd) }, PollFlags::POLLIN);
            let mut fds: Vec<_> = readable.iter().map(watch).collect();
            let _ = ppoll(&mut fds, timeout.map(Into::into), None);
        }
        Ok(())
    }

    pub fn until(&mut self, mut done: impl FnMut(&mut Self) -> bool) {
        let start = Instant::now();
        while !done(self) {
            assert!(start.elapsed() < PATIENCE, "stuck: {:?}", self.conduit.waiting_for());
            self.step().unwrap();
        }
    }

    pub fn send(&mut self, peer: Rank, bytes: &[u8]) {
        let (head, body) = bytes.split_at(bytes.len() / 3);
        self.until(|node| node.conduit.try_send(peer, head, body.into()).unwrap());
    }

    /// Repeats `post` until it is taken.
    pub fn post(&mut self, mut post: impl FnMut(&mut dyn Rdma) -> Result<Posted>) -> Posted {
        let mut posted = Posted::Retry;
        self.until(|node| {
            posted = post(node.rdma()).unwrap();
            posted != Posted::Retry
        });
        posted
    }

    /// Waits for the tickets below `count`, each exactly once.
    pub fn complete(&mut self, count: u64) {
        self.until(|node| node.seen.tickets.len() as u64 >= count);
        self.seen.tickets.sort();
        assert!(self.seen.tickets.drain(..).eq(0..count));
    }

    /// A barrier that keeps serving peers.
    pub fn meet(&mut self) {
        self.arrive();
        self.until(|node| node.arrivals.load(Ordering::SeqCst) >= node.meetings);
    }

    /// The same barrier, in which this rank serves nobody.
    pub fn meet_stopped(&mut self) {
        self.arrive();
        while self.arrivals.load(Ordering::SeqCst) < self.meetings {
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    fn arrive(&mut self) {
        self.meetings += self.segments.len();
        self.arrivals.fetch_add(1, Ordering::SeqCst);
    }
}

/// Runs `body` on each of `ranks` ranks, each with a registered segment.
pub fn run(ranks: usize, small_buffers: bool, body: impl Fn(Node) + Sync) {
    run_channel(&segments(ranks), small_buffers, Channel::ONLY, body);
}

/// The addresses of new segments, which are never freed.
pub fn segments(ranks: usize) -> Vec<usize> {
    (0..ranks).map(|_| vec![0u64; SEGMENT / 8].leak().as_mut_ptr() as usize).collect()
}

/// Runs `body` on one channel of each of the ranks that own the segments at `bases`.
pub fn run_channel(
    bases: &[usize],
    small_buffers: bool,
    channel: Channel,
    body: impl Fn(Node) + Sync,
) {
    run_ranks(bases, small_buffers, channel, None, body);
}

/// As [`run`], but the last rank has another job's secret.
pub fn run_with_stranger(ranks: usize, body: impl Fn(Node) + Sync) {
    run_ranks(&segments(ranks), false, Channel::ONLY, Some(ranks - 1), body);
}

fn run_ranks(
    bases: &[usize],
    small_buffers: bool,
    channel: Channel,
    stranger: Option<usize>,
    body: impl Fn(Node) + Sync,
) {
    let ranks = bases.len();
    let barrier = Barrier::new(ranks);
    let board = Mutex::new(vec![Vec::new(); ranks]);
    let arrivals = AtomicUsize::new(0);
    let rank_main = |rank: usize| {
        let mut allgather = |mine: &[u8]| {
            board.lock().unwrap()[rank] = mine.to_vec();
            barrier.wait();
            let all = board.lock().unwrap().clone();
            barrier.wait();
            Ok(all)
        };
        let secret = [u8::from(stranger == Some(rank)); 16];
        let rank = rank as Rank;
        let hosts = &vec![0; ranks];
        let setup =
            Setup { channel, rank, hosts, secret, small_buffers, allgather: &mut allgather };
        let mut conduit = (gasline_conduit_ofi::DRIVER.open)(setup).unwrap();
        let base = bases[rank as usize] as *mut u64;
        let range = std::ptr::slice_from_raw_parts_mut(base.cast(), SEGMENT);
        // SAFETY: the segment is never freed.
        let own =
            unsafe { conduit.rdma().unwrap().domain().register(range, Access::Remote) }.unwrap();
        let cards = allgather(bytemuck::cast_slice(&[own.remote.0, [base as u64; 4]])).unwrap();
        let segment = |(rank, card): (usize, &Vec<u8>)| {
            let [key, [base, ..]]: [[u64; 4]; 2] = bytemuck::pod_read_unaligned(card);
            let key = gasline_conduit::RegionKey(key);
            (Remote { rank: rank as Rank, key, offset: 0 }, base as usize)
        };
        let segments = cards.iter().enumerate().map(segment).collect();
        body(Node {
            rank,
            conduit,
            seen: Seen::default(),
            own,
            segments,
            arrivals: &arrivals,
            meetings: 0,
        });
    };
    std::thread::scope(|scope| {
        for rank in 0..ranks {
            scope.spawn(move || rank_main(rank));
        }
    });
}
