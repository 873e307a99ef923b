//! What the cases share.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU8, AtomicU64};

use gasline::Rank;
use gasline::raw::{Handler, Message, Runtime, Token};

pub const SEGMENT: usize = 8 << 20;

/// Lengths on both sides of each point at which a path changes.
pub const LENGTHS: [usize; 14] =
    [0, 1, 7, 8, 33, 256, 257, 1000, 4096, 8193, 16385, 65536, 200_003, (1 << 20) + 5];

pub struct Job {
    pub runtime: &'static Runtime,
    pub rank: Rank,
    pub size: Rank,
    next_handler: AtomicU8,
}

impl Job {
    pub fn new(runtime: &'static Runtime) -> Self {
        Self { runtime, rank: runtime.rank(), size: runtime.size(), next_handler: AtomicU8::new(0) }
    }

    /// Every rank sends to the rank this far after it, for each distance in turn: itself, the next
    /// and the furthest, which in a mixed job are on different paths.
    pub fn pairings(&self) -> Vec<(Rank, Rank)> {
        let mut distances = vec![0, 1 % self.size, self.size / 2];
        distances.sort_unstable();
        distances.dedup();
        let pair = |distance| {
            ((self.rank + distance) % self.size, (self.rank + self.size - distance) % self.size)
        };
        distances.into_iter().map(pair).collect()
    }

    pub fn next(&self) -> Rank {
        (self.rank + 1) % self.size
    }

    pub fn address(&self, rank: Rank, offset: usize) -> usize {
        self.runtime.attached_segments()[rank as usize].base + offset
    }

    pub fn own_len(&self) -> usize {
        self.runtime.attached_segments()[self.rank as usize].len
    }

    /// A copy of part of this rank's segment.
    pub fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        assert!(offset + len <= self.own_len());
        let mut bytes = vec![0; len];
        // SAFETY: both ranges are in bounds.
        unsafe {
            gasline::raw::copy(bytes.as_mut_ptr(), self.address(self.rank, offset) as _, len)
        };
        bytes
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= self.own_len());
        // SAFETY: both ranges are in bounds.
        unsafe {
            gasline::raw::copy(self.address(self.rank, offset) as _, bytes.as_ptr(), bytes.len())
        };
    }

    /// A word of this rank's segment.
    pub fn word(&self, offset: usize) -> &'static AtomicU64 {
        assert!(offset < self.own_len() && offset.is_multiple_of(8));
        // SAFETY: it is aligned and in a segment that lasts for ever.
        unsafe { AtomicU64::from_ptr(self.address(self.rank, offset) as _) }
    }

    pub fn put(&self, rank: Rank, offset: usize, bytes: &[u8]) {
        let address = self.address(rank, offset);
        // SAFETY: the source outlasts the call, and the cases hold no references into segments.
        unsafe { self.runtime.put_blocking(rank.into(), address, bytes.as_ptr(), bytes.len()) }
            .unwrap();
    }

    pub fn get(&self, rank: Rank, offset: usize, len: usize) -> Vec<u8> {
        let (mut bytes, address) = (vec![0xEE; len], self.address(rank, offset));
        // SAFETY: the destination outlasts the call.
        unsafe { self.runtime.get_blocking(bytes.as_mut_ptr(), rank.into(), address, len) }
            .unwrap();
        bytes
    }

    /// Collective: registers a handler, and returns its index.
    pub fn handler<F: Fn(&mut Token, &[u32], &[u8]) + Sync + 'static>(&self, body: F) -> u8 {
        unsafe fn run<F: Fn(&mut Token, &[u32], &[u8])>(
            body: *const (),
            token: &mut Token,
            args: &[u32],
            payload: *mut u8,
            len: usize,
        ) {
            // SAFETY: the context is the leaked closure, and the cases leave a payload alone while
            // its handler runs.
            unsafe {
                (*body.cast::<F>())(
                    token,
                    args,
                    if len == 0 { &[] } else { std::slice::from_raw_parts(payload, len) },
                )
            }
        }
        let index = self.next_handler.fetch_add(1, SeqCst);
        let handler = Handler { run: run::<F>, context: Box::into_raw(Box::new(body)).cast() };
        // SAFETY: the closure is `Sync` and never freed.
        unsafe { self.runtime.register(index, handler) }.unwrap();
        self.barrier();
        index
    }

    /// One of the network's counters.
    pub fn counted(&self, name: &str) -> u64 {
        let (_, counters) = self.runtime.counters().pop().unwrap();
        counters.iter().find(|counter| counter.0 == name).expect(name).1
    }

    pub fn barrier(&self) {
        self.runtime.barrier_blocking(self.runtime.world()).unwrap();
    }

    pub fn quiesce(&self) {
        self.runtime.quiesce().unwrap();
    }

    pub fn wait_for(&self, counter: &AtomicU64, count: u64) {
        self.runtime.wait_until(|| counter.load(SeqCst) >= count).unwrap();
    }
}

pub fn counter() -> &'static AtomicU64 {
    Box::leak(Box::default())
}

pub fn short(handler: u8, args: &[u32]) -> Message<'_> {
    Message { handler, args, payload: None }
}

/// Random bytes that any rank can make again from the seed.
pub fn pattern(seed: impl Into<u64>, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed.into() << 32 | len as u64).fill(&mut bytes);
    bytes
}

/// Like `assert_eq!`, without printing megabytes.
#[track_caller]
pub fn assert_same(got: &[u8], expected: &[u8]) {
    if got != expected {
        let at = got.iter().zip(expected).position(|(a, b)| a != b);
        panic!("{} bytes differ at {at:?} from the {} expected", got.len(), expected.len());
    }
}

/// The KiB on a line of `/proc/self/status`.
pub fn kibibytes(field: &str) -> u64 {
    kibibytes_in("/proc/self/status", field)
}

pub fn kibibytes_in(file: &str, field: &str) -> u64 {
    let status = std::fs::read_to_string(file).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.split_whitespace().next().unwrap().parse().unwrap()
}
