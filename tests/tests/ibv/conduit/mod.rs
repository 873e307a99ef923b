//! The conduit without the runtime. All ranks are in one process and one thread drives them, so a
//! test decides exactly who polls when.

mod channels;
mod costs;
mod faults;
mod load;
mod messages;
mod ofi;
mod transfers;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Barrier, Mutex};
use std::time::{Duration, Instant};

use gasline_conduit::{
    Access, Channel, Conduit, Driver, LocalKey, Pool, Posted, Rank, Rdma, Registered, Remote,
    Result, Setup, Sink, Ticket,
};
use gasline_conduit_ibv::DRIVER;

const PATIENCE: Duration = Duration::from_secs(120);

/// What a rank's polls have found.
#[derive(Default)]
struct Inbox {
    messages: VecDeque<(Rank, Vec<u8>)>,
    tickets: Vec<Ticket>,
    log: Vec<String>,
}

impl Sink for Inbox {
    fn message(&mut self, source: Rank, bytes: &[u8]) {
        self.messages.push_back((source, bytes.to_vec()));
    }

    fn completed(&mut self, ticket: Ticket) {
        self.tickets.push(ticket);
    }

    fn log(&mut self, line: String) {
        self.log.push(line);
    }
}

pub struct Node {
    pub conduit: Box<dyn Conduit>,
    inbox: Inbox,
    segments: Vec<(Range<usize>, Registered)>,
}

impl Node {
    pub fn poll(&mut self) -> Result<bool> {
        self.conduit.poll(&mut self.inbox)
    }

    pub fn rdma(&mut self) -> &mut dyn Rdma {
        self.conduit.rdma().unwrap()
    }

    /// # Safety
    /// The memory outlives the node.
    unsafe fn register(&mut self, rank: usize, start: *mut u8, len: usize) -> Result<Segment> {
        let range = std::ptr::slice_from_raw_parts_mut(start, len);
        // SAFETY: the caller's promise.
        let registered = unsafe { self.rdma().domain().register(range, Access::Remote) }?;
        let place = Remote { rank: rank as Rank, key: registered.remote, offset: 0 };
        self.segments.push((start.addr()..start.addr() + len, registered));
        Ok(Segment { start, place })
    }

    /// The key to bytes that start in one of its segments.
    fn key(&self, start: *const u8) -> Option<LocalKey> {
        Some(self.segments.iter().find(|(range, _)| range.contains(&start.addr()))?.1.local)
    }

    pub fn count(&self, name: &str) -> u64 {
        self.conduit.counters().iter().find(|(it, _)| *it == name).expect(name).1
    }
}

/// Registered memory.
#[derive(Clone, Copy)]
pub struct Segment {
    start: *mut u8,
    place: Remote,
}

impl Segment {
    pub fn at(&self, offset: usize) -> Remote {
        Remote { offset, ..self.place }
    }

    pub fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        // SAFETY: tests stay within the segment, and look only when no transfer is under way.
        unsafe { std::slice::from_raw_parts(self.start.add(offset), len) }.to_vec()
    }

    fn write(&self, bytes: &[u8]) {
        // SAFETY: as for `read`.
        unsafe { self.start.copy_from(bytes.as_ptr(), bytes.len()) };
    }
}

pub struct Job {
    pub nodes: Vec<Node>,
    memory: Vec<Pool>,
}

impl Job {
    /// Opens ranks that believe they share a host, and so take turns on the rails.
    pub fn open(ranks: usize, small_buffers: bool) -> Self {
        Self::open_channel(&DRIVER, ranks, small_buffers, Channel::ONLY)
    }

    fn open_channel(driver: &Driver, ranks: usize, small_buffers: bool, channel: Channel) -> Self {
        let gathered = Mutex::new(vec![Vec::new(); ranks]);
        let barrier = Barrier::new(ranks);
        let open = |rank: usize| {
            let allgather = &mut |mine: &[u8]| {
                gathered.lock().unwrap()[rank] = mine.to_vec();
                barrier.wait();
                let all = gathered.lock().unwrap().clone();
                barrier.wait();
                Ok(all)
            };
            let rank = rank as Rank;
            let hosts = &vec![0; ranks];
            let secret = *b"a secret of ours";
            let setup = Setup { channel, rank, hosts, secret, small_buffers, allgather };
            Node {
                conduit: (driver.open)(setup).unwrap(),
                inbox: Inbox::default(),
                segments: Vec::new(),
            }
        };
        let nodes = std::thread::scope(|scope| {
            let threads: Vec<_> = (0..ranks).map(|rank| scope.spawn(move || open(rank))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        Self { nodes, memory: Vec::new() }
    }

    fn try_segment(&mut self, rank: usize, len: usize) -> Result<Segment> {
        self.memory.push(Pool::new(1, len)?);
        let start = self.memory.last().unwrap().buffer(0);
        // SAFETY: the memory is dropped after the conduits.
        unsafe { self.nodes[rank].register(rank, start, len) }
    }

    pub fn segment(&mut self, rank: usize, len: usize) -> Segment {
        self.try_segment(rank, len).unwrap()
    }

    /// Polls every rank until `done`.
    pub fn until(&mut self, mut done: impl FnMut(&mut [Node]) -> bool) {
        let start = Instant::now();
        while !done(&mut self.nodes) {
            for node in &mut self.nodes {
                node.poll().unwrap();
            }
            let waits = || self.nodes.iter().map(|node| node.conduit.waiting_for());
            assert!(start.elapsed() < PATIENCE, "stuck: {:?}", waits().collect::<Vec<_>>());
        }
    }

    pub fn send(&mut self, from: usize, to: Rank, bytes: &[u8]) {
        let (head, body) = bytes.split_at(bytes.len() / 3);
        self.until(|nodes| nodes[from].conduit.try_send(to, head, body.into()).unwrap());
        self.nodes[from].conduit.flush().unwrap();
    }

    pub fn receive(&mut self, at: usize) -> (Rank, Vec<u8>) {
        self.until(|nodes| !nodes[at].inbox.messages.is_empty());
        self.nodes[at].inbox.messages.pop_front().unwrap()
    }

    /// Tries an operation until it is taken.
    fn start(&mut self, at: usize, operation: impl Fn(&mut dyn Rdma) -> Result<Posted>) -> Posted {
        let mut posted = Posted::Retry;
        self.until(|nodes| {
            posted = operation(nodes[at].rdma()).unwrap();
            posted != Posted::Retry
        });
        self.nodes[at].conduit.flush().unwrap();
        posted
    }

    /// Waits for tickets `0..count`, each of which must come once.
    pub fn finish(&mut self, at: usize, count: Ticket) {
        self.until(|nodes| nodes[at].conduit.is_drained());
        let tickets = &mut self.nodes[at].inbox.tickets;
        tickets.sort_unstable();
        assert!(tickets.iter().copied().eq(0..count), "{tickets:?}");
        tickets.clear();
    }

    /// A whole put by rank 0.
    pub fn put(&mut self, to: Remote, source: *const u8, len: usize) -> Posted {
        let key = self.nodes[0].key(source);
        // SAFETY: callers pass `len` readable bytes, and this waits.
        let posted = self.start(0, |rdma| unsafe { rdma.try_put(to, source, len, key, 0) });
        self.finish(0, 1);
        posted
    }

    /// A whole get by rank 0.
    fn get(&mut self, from: Remote, destination: *mut u8, len: usize) {
        let key = self.nodes[0].key(destination);
        // SAFETY: callers pass `len` writable bytes, and this waits.
        self.start(0, |rdma| unsafe { rdma.try_get(from, destination, len, key, 0) });
        self.finish(0, 1);
    }
}

/// Bytes that differ with `seed`, and do not repeat at any power of two.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    (0..len).map(|at| ((seed * 7 + at) % 251) as u8).collect()
}
