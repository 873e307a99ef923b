//! The tests that one rank makes of another. All data is checked.

use std::num::NonZeroUsize;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use gasline::raw::{
    Atomic, AtomicDomain, AtomicOp, AtomicType, Completion, Event, Handler, Local, MAX_MEDIUM,
    Message, Mode, Runtime, Token,
};
use gasline::{MainResult, Progress, Rank, Shared, World};
use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap_anonymous, munmap};

/// The largest transfer, which is large enough to be registered and striped.
const LARGE: usize = 1 << 20;
/// Sizes that are inline, copied, and neither.
const SIZES: [usize; 3] = [8, 5000, LARGE];

/// The parts of a rank's memory: a pattern for peers to read, a place for one peer to write, the
/// local side of transfers, and words.
const PATTERN: usize = 0;
const INBOX: usize = LARGE;
const SCRATCH: usize = 2 * LARGE;
const WORDS: usize = 3 * LARGE;
/// Each domain has a word for one peer and a word for many. A fifth lets a waiting rank go.
const RELEASED: usize = WORDS + 32;

/// Long enough for a progress thread to have gone to sleep.
const SETTLE: Duration = Duration::from_millis(20);

const HANDLER: u8 = 200;
/// The last reply: 0 until it comes, then one of these.
static ANSWER: AtomicU32 = AtomicU32::new(0);
const RIGHT: u32 = 1;
const WRONG: u32 = 2;

/// `len` bytes, a multiple of 8, that differ with `seed`.
fn pattern(seed: u32, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    for (index, word) in (u64::from(seed) << 32..).zip(bytes.chunks_exact_mut(8)) {
        word.copy_from_slice(&index.wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes());
    }
    bytes
}

/// # Safety
/// `len` bytes at `start` are readable. They may race.
unsafe fn read(start: *const u8, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    // SAFETY: the caller's promise.
    unsafe { gasline::raw::copy(bytes.as_mut_ptr(), start, len) };
    bytes
}

/// Answers whether a request's payload, or else the inbox, has the pattern that its arguments name.
///
/// # Safety
/// `inbox` is this rank's, and the payload is readable.
unsafe fn inspect(inbox: *const (), token: &mut Token, args: &[u32], payload: *mut u8, len: usize) {
    let (&[seed, expected], Some(runtime)) = (args, Runtime::current()) else {
        return ANSWER.store(args[0], SeqCst);
    };
    let expected = (expected as usize).min(LARGE);
    // SAFETY: the caller's promise.
    let found = unsafe { if len > 0 { read(payload, len) } else { read(inbox.cast(), expected) } };
    let args = &[if found == pattern(seed, expected) { RIGHT } else { WRONG }];
    if let Err(error) =
        runtime.reply(token, Message { handler: HANDLER, args, payload: None }, Mode::Wait)
    {
        runtime.fatal(&error.to_string());
    }
}

fn ensure(is_right: bool, otherwise: impl FnOnce() -> String) -> MainResult {
    if is_right { Ok(()) } else { Err(otherwise().into()) }
}

/// Waits without calling the library.
fn doze_until(condition: impl Fn() -> bool) {
    while !condition() {
        std::thread::sleep(Duration::from_micros(100));
    }
}

/// A rank's part in the tests.
pub struct Tester {
    runtime: &'static Runtime,
    memory: Shared<u64>,
    /// One that an adapter may serve, and one that processors do.
    domains: [AtomicDomain; 2],
}

impl Tester {
    /// Collective.
    pub fn new(world: &World) -> MainResult<Self> {
        let runtime = world.raw_runtime();
        let ops = [AtomicOp::Get, AtomicOp::Add, AtomicOp::CompareSwap];
        let domain = runtime.atomic_domain(AtomicType::U64, &ops)?;
        let domains = [domain, domain.on_processors()];
        let this = Self { runtime, memory: world.alloc(RELEASED / 8 + 1)?, domains };
        // SAFETY: the memory is this rank's own, and is not freed while the job lasts.
        unsafe {
            this.own(PATTERN).copy_from(pattern(world.rank(), LARGE).as_ptr(), LARGE);
            runtime.register(HANDLER, Handler { run: inspect, context: this.own(INBOX).cast() })?;
        }
        world.barrier()?;
        Ok(this)
    }

    pub fn has_adapter_atomics(&self) -> bool {
        self.domains[0].is_native()
    }

    fn address(&self, rank: Rank, offset: usize) -> usize {
        self.memory.at(rank, offset / 8).expect("every rank has all the parts").to_raw().1
    }

    fn own(&self, offset: usize) -> *mut u8 {
        self.address(self.runtime.rank(), offset) as *mut u8
    }

    /// Reads one of this rank's words as a program would, with a load.
    fn load(&self, offset: usize) -> u64 {
        // SAFETY: the word is aligned, and lasts as long as the memory.
        unsafe { AtomicU64::from_ptr(self.own(offset).cast()) }.load(SeqCst)
    }

    fn start_request(&self, peer: Rank, args: [u32; 2], payload: Option<&[u8]>) -> MainResult {
        ANSWER.store(0, SeqCst);
        Ok(self.runtime.request(
            peer,
            Message { handler: HANDLER, args: &args, payload },
            Mode::Wait,
        )?)
    }

    fn is_answer_right(&self) -> MainResult<bool> {
        self.runtime.wait_until(|| ANSWER.load(SeqCst) != 0)?;
        Ok(ANSWER.load(SeqCst) == RIGHT)
    }

    /// Puts from the heap and from the segment. The peer's own processor checks what came.
    pub fn put(&self, peer: Rank, seed: u32) -> MainResult {
        for (seed, (len, in_segment)) in (seed..).zip(cases()) {
            let (data, scratch) = (pattern(seed, len), self.own(SCRATCH));
            let source = if in_segment { scratch.cast_const() } else { data.as_ptr() };
            // SAFETY: both sources have `len` bytes, and only this thread uses the scratch.
            unsafe {
                scratch.copy_from(data.as_ptr(), len);
                self.runtime.put_blocking(peer.into(), self.address(peer, INBOX), source, len)?;
            }
            self.start_request(peer, [seed, len as u32], None)?;
            ensure(self.is_answer_right()?, || format!("{len} bytes were wrong at the target"))?;
        }
        Ok(())
    }

    /// Gets into the heap and into the segment.
    pub fn get(&self, peer: Rank) -> MainResult {
        for (len, in_segment) in cases() {
            let mut heap = vec![0; len];
            let to = if in_segment { self.own(SCRATCH) } else { heap.as_mut_ptr() };
            // SAFETY: both destinations have `len` bytes, and only this thread uses the scratch.
            let found = unsafe {
                to.write_bytes(0, len);
                self.runtime.get_blocking(to, peer.into(), self.address(peer, PATTERN), len)?;
                read(to, len)
            };
            ensure(found == pattern(peer, len), || format!("{len} bytes came back wrong"))?;
        }
        Ok(())
    }

    /// Puts from one buffer while it keeps its pages, and after it has been given others in two ways.
    pub fn remapped(&self, peer: Rank, seed: u32) -> MainResult {
        let len = const { NonZeroUsize::new(LARGE).unwrap() };
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        let send = |buffer: NonNull<u8>, seed, when: &str| {
            // SAFETY: the buffer is this function's own.
            unsafe {
                buffer.as_ptr().copy_from(pattern(seed, LARGE).as_ptr(), LARGE);
                self.runtime.put_blocking(
                    peer.into(),
                    self.address(peer, INBOX),
                    buffer.as_ptr(),
                    LARGE,
                )?;
            }
            self.start_request(peer, [seed, LARGE as u32], None)?;
            ensure(self.is_answer_right()?, || format!("a buffer's old bytes were sent {when}"))
        };
        // SAFETY: only the buffer is changed, between transfers.
        unsafe {
            let buffer = mmap_anonymous(None, len, access, MapFlags::MAP_PRIVATE)?;
            send(buffer.cast(), seed, "at first")?;
            send(buffer.cast(), seed + 1, "a second time")?;
            madvise(buffer, LARGE, MmapAdvise::MADV_DONTNEED)?;
            send(buffer.cast(), seed + 2, "after madvise")?;
            mmap_anonymous(
                Some(buffer.addr()),
                len,
                access,
                MapFlags::MAP_PRIVATE | MapFlags::MAP_FIXED,
            )?;
            send(buffer.cast(), seed + 3, "after mmap")?;
            Ok(munmap(buffer, LARGE)?)
        }
    }

    /// Applies an atomic of domain `kind` to one of its two words, and has `wait` wait for it.
    fn fetch(
        &self,
        (peer, kind, word): (Rank, usize, usize),
        (op, operand, comparand): (AtomicOp, u64, u64),
        wait: impl Fn(&Event) -> gasline::Result<()>,
    ) -> MainResult<u64> {
        let (mut old, mut done) = (0u64, Event::new());
        let at = (peer.into(), self.address(peer, WORDS + 16 * kind + 8 * word));
        let atomic = Atomic { ty: AtomicType::U64, op, operand, comparand };
        // SAFETY: `old` outlasts the wait, and the word belongs to this domain alone.
        unsafe {
            let fetched = (&raw mut old).cast();
            self.runtime.atomic(
                self.domains[kind],
                at,
                atomic,
                fetched,
                Completion::new(&mut done),
            )?;
        }
        wait(&done)?;
        Ok(old)
    }

    pub fn atomics(&self, peer: Rank) -> MainResult {
        use AtomicOp::{Add, CompareSwap, Get};
        for kind in 0..2 {
            let fetch = |step| self.fetch((peer, kind, 0), step, |done| self.runtime.wait(done));
            let first = fetch((Add, 5, 0))?;
            let [five, nine] = [5, 9].map(|more| first.wrapping_add(more));
            let steps = [(CompareSwap, 0, first), (CompareSwap, nine, five), (Get, 0, 0)];
            let seen = steps.into_iter().map(fetch).collect::<MainResult<Vec<_>>>()?;
            ensure(seen == [five, five, nine], || format!("after {first} they fetched {seen:?}"))?;
        }
        Ok(())
    }

    /// One of each small operation, none of which changes the peer's memory.
    pub fn glance(&self, peer: Rank) -> MainResult {
        let mut found = [0; 8];
        let from = self.address(peer, PATTERN);
        // SAFETY: `found` has that many bytes.
        unsafe { self.runtime.get_blocking(found.as_mut_ptr(), peer.into(), from, found.len()) }?;
        ensure(found[..] == pattern(peer, 8), || "a get came back wrong".into())?;
        self.fetch((peer, 0, 0), (AtomicOp::Get, 0, 0), |done| self.runtime.wait(done))?;
        self.start_request(peer, [peer, 4096], Some(&pattern(peer, 4096)))?;
        ensure(self.is_answer_right()?, || "a Medium was wrong".into())
    }

    /// Adds 1 to the words of `peer` that many ranks change at once.
    pub fn count_at(&self, peer: Rank) -> MainResult {
        let add =
            |kind| self.fetch((peer, kind, 1), (AtomicOp::Add, 1, 0), |it| self.runtime.wait(it));
        (0..2).try_for_each(|kind| add(kind).map(drop))
    }

    /// Checks this rank's own such words.
    pub fn check_counts(&self, expected: u64) -> MainResult {
        let found = [8, 24].map(|offset| self.load(WORDS + offset));
        ensure(found == [expected; 2], || format!("{expected} additions came to {found:?}"))
    }

    pub fn medium(&self, peer: Rank, seed: u32) -> MainResult {
        for len in [0, 64, MAX_MEDIUM / 8 * 8] {
            self.start_request(peer, [seed, len as u32], Some(&pattern(seed, len)))?;
            ensure(self.is_answer_right()?, || format!("a Medium of {len} bytes was wrong"))?;
        }
        Ok(())
    }

    pub fn long(&self, peer: Rank, seed: u32) -> MainResult {
        const LEN: usize = 100_000;
        let (payload, inbox) = (pattern(seed, LEN), self.address(peer, INBOX));
        let message =
            Message { handler: HANDLER, args: &[seed, LEN as u32], payload: Some(&payload) };
        ANSWER.store(0, SeqCst);
        // SAFETY: no other rank writes the peer's inbox now.
        unsafe { self.runtime.request_long(peer, message, inbox, Local::Now, Mode::Wait) }?;
        ensure(self.is_answer_right()?, || format!("a Long of {LEN} bytes was wrong"))
    }

    /// The best times of a round trip and of a large put, which other work disturbs the least.
    pub fn speed(&self, peer: Rank) -> MainResult<(Duration, f64)> {
        let best = |tries, work: &dyn Fn() -> MainResult| {
            (0..tries).try_fold(Duration::MAX, |best, _| {
                let start = Instant::now();
                work().map(|()| best.min(start.elapsed()))
            })
        };
        let round_trip = best(50, &|| {
            self.start_request(peer, [0, 0], None)?;
            self.is_answer_right().map(drop)
        })?;
        let (source, inbox) = (self.own(PATTERN), self.address(peer, INBOX));
        let put = best(5, &|| {
            // SAFETY: the pattern has that many bytes, and the put blocks.
            Ok(unsafe { self.runtime.put_blocking(peer.into(), inbox, source, LARGE) }?)
        })?;
        Ok((round_trip, LARGE as f64 / put.as_secs_f64().max(1e-9)))
    }

    /// Works on a peer that is in [`await_release`](Self::await_release), while neither polls.
    /// Returns how long the first answer took.
    pub fn progress(&self, peer: Rank, seed: u32) -> MainResult<Duration> {
        let doze = |done: &Event| {
            doze_until(|| done.is_done());
            Ok(())
        };
        std::thread::sleep(SETTLE);
        let (start, mut done, mut found) = (Instant::now(), Event::new(), [0; 64]);
        let (to, from) = (found.as_mut_ptr(), self.address(peer, PATTERN));
        // SAFETY: `found` outlasts the wait.
        unsafe { self.runtime.get(to, peer.into(), from, 64, Completion::new(&mut done)) }?;
        doze(&done)?;
        let delay = start.elapsed();
        ensure(found[..] == pattern(peer, 64), || "a get came back wrong".into())?;
        for kind in 0..2 {
            self.fetch((peer, kind, 0), (AtomicOp::Add, 1, 0), doze)?;
        }
        if self.runtime.progress_mode() == Progress::Handlers {
            self.start_request(peer, [seed, 64], Some(&pattern(seed, 64)))?;
            doze_until(|| ANSWER.load(SeqCst) != 0);
            ensure(ANSWER.load(SeqCst) == RIGHT, || "a Medium was wrong".into())?;
        }
        Ok(delay)
    }

    /// Lets `peer` go on from round `round`, without polling.
    pub fn release(&self, peer: Rank, round: usize) -> MainResult {
        let (word, mut done) = ((round as u64 + 1).to_ne_bytes(), Event::new());
        let flag = self.address(peer, RELEASED);
        // SAFETY: `word` outlasts the wait.
        unsafe {
            self.runtime.put(peer.into(), flag, word.as_ptr(), 8, Completion::new(&mut done))
        }?;
        doze_until(|| done.is_done());
        Ok(())
    }

    /// Makes no call until a peer has released this rank.
    pub fn await_release(&self, round: usize) {
        doze_until(|| self.load(RELEASED) == round as u64 + 1);
    }
}

/// Each size, outside the segment and in it.
fn cases() -> impl Iterator<Item = (usize, bool)> {
    SIZES.into_iter().flat_map(|len| [(len, false), (len, true)])
}

/// Collective: reads memory of `peer` before and after that has freed it, and so has called for its keys
/// and given its pages back.
pub fn freed_memory(world: &World, peer: Rank) -> MainResult {
    /// It has whole parts of the segment wherever it lies, and one of them has its middle.
    const LEN: usize = 5 * LARGE;
    const READ: usize = 4096;
    /// Pages that peers have used go back at the second look.
    const TWO_LOOKS: Duration = Duration::from_millis(250);
    let mut is_right = true;
    for seed in 0..2 {
        std::thread::sleep(TWO_LOOKS * seed);
        let memory = world.alloc::<u8>(LEN)?;
        let middle = |rank| memory.at(rank, LEN / 2).map(|it| it.to_raw().1);
        let expected = pattern(seed, READ);
        let mut found = vec![0; READ];
        // SAFETY: both ranges are in the allocation, and a barrier parts the write from the reads.
        unsafe {
            (middle(world.rank())? as *mut u8).copy_from(expected.as_ptr(), READ);
            world.barrier()?;
            world.raw_runtime().get_blocking(
                found.as_mut_ptr(),
                peer.into(),
                middle(peer)?,
                READ,
            )?;
        }
        is_right &= found == expected;
        memory.free()?;
    }
    ensure(is_right, || format!("memory that rank {peer} had freed and allocated again was wrong"))
}

/// Collective: a broadcast, reductions and a gather, each small and large where that differs.
pub fn collectives(world: &World) -> MainResult {
    let (rank, size) = (u64::from(world.rank()), u64::from(world.size()));
    let (root, expected) = (world.size() - 1, pattern(7, 200_000));
    let mut bytes = if world.rank() == root { expected.clone() } else { vec![0; expected.len()] };
    world.broadcast(root, &mut bytes)?;
    let sum = world.sum(rank)?;
    let mut sums = Vec::from_iter(rank..rank + 4096);
    world.allreduce_slice(&mut sums, |one, other| one.wrapping_add(other))?;
    let ranks = world.allgather(&[rank])?;
    // Every rank has made every call by now, so one may stop.
    ensure(bytes == expected, || "a broadcast was wrong".into())?;
    let are_right = (0..).zip(sums).all(|(index, found)| found == sum + index * size);
    ensure(sum == size * (size - 1) / 2 && are_right, || "a reduction was wrong".into())?;
    ensure(ranks.into_iter().eq(0..size), || "an allgather was wrong".into())
}
