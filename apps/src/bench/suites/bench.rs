//! What the cases share: buffers in the segment, and handlers by which rank 0 asks its peer things.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use crossbeam_utils::CachePadded;
use gasline::raw::{Handler, Message, Mode, Runtime, Token};
use gasline::{Rank, Shared, World};

use super::cuda::{self, Gpu};
use super::{Case, Result, expect, pairs, pattern};

/// The least size of a buffer, over which a stream of small transfers spreads.
pub const WINDOW: usize = 64 << 10;

/// The part of the segment that is left for cases to allocate.
const SPARE: usize = 16 << 20;

/// Handlers. Those that take a payload have its seed as their first argument, and check its ends;
/// with a second argument they check all of it.
#[derive(Clone, Copy)]
pub enum Index {
    /// Replies with `Pong`.
    Ping = 200,
    Pong,
    /// Replies with `Echoed` and the same payload.
    Echo,
    Echoed,
    /// Counts a Short.
    Count,
    /// Counts a Medium or a Long.
    Sink,
    /// Replies with `Answer`.
    Ask,
    Answer,
}

/// What rank 0 can ask of its peer.
#[derive(Clone, Copy)]
enum Question {
    Counted,
    Fill,
    Matches,
}

/// One rank's state.
pub struct Bench {
    pub world: World,
    pub runtime: &'static Runtime,
    /// The buffer and the word, to the safe API.
    pub memory: Shared<u64>,
    /// Returns its argument, through the safe API.
    pub echo: gasline::Handler<u64, u64>,
    /// The same, as a task.
    pub echo_task: gasline::Task<u64, u64>,
    /// Returns the first and last words of a slice.
    pub ends: gasline::Handler<[u64], [u64; 2]>,
    /// The other end of rank 0's traffic: the last rank, so as to be on another host if any is.
    pub peer: Rank,
    /// A buffer in this rank's segment.
    pub local: usize,
    /// The same buffer of the peer.
    pub remote: usize,
    /// A word in the peer's segment, for atomics.
    pub word: usize,
    /// Present if any case uses device memory.
    pub(super) gpu: Option<Gpu>,
    capacity: usize,
    seed: AtomicU32,
    /// What the peer should have counted.
    sent: AtomicU64,
    counts: &'static Counts,
}

#[derive(Default)]
struct Counts {
    replies: CachePadded<AtomicU32>,
    answer: AtomicU32,
    counted: CachePadded<AtomicU32>,
}

impl Bench {
    fn capacity(cases: &[Case]) -> usize {
        cases.iter().map(|case| case.bytes).fold(WINDOW, usize::max).next_multiple_of(WINDOW)
    }

    pub fn segment_size(cases: &[Case]) -> usize {
        let of_pairs = cases.iter().filter(|case| case.suite == pairs::SUITE.name);
        let largest_pair = of_pairs.map(|case| case.bytes).max().unwrap_or(0);
        Self::capacity(cases) + SPARE + pairs::COPIES * largest_pair
    }

    /// Collective.
    pub fn new(world: &World, cases: &[Case]) -> Result<Self> {
        let (runtime, capacity) = (world.raw_runtime(), Self::capacity(cases));
        let counts: &Counts = Box::leak(Box::default());
        let handlers: [(_, gasline::raw::HandlerFn); _] = [
            (Index::Ping, ping),
            (Index::Pong, pong),
            (Index::Echo, echo),
            (Index::Echoed, echoed),
            (Index::Count, count),
            (Index::Sink, sink),
            (Index::Ask, ask),
            (Index::Answer, answer),
        ];
        for (index, run) in handlers {
            let context = std::ptr::from_ref(counts).cast();
            // SAFETY: the context is never freed, and only this module's messages name the handler.
            unsafe { runtime.register(index as u8, Handler { run, context }) }?;
        }
        let memory = world.alloc::<u64>(capacity / size_of::<u64>() + 1)?;
        let echo = world.handler(|_, number: u64| number)?;
        let echo_task = world.task(|_, _, number: u64| async move { Ok(number) })?;
        let ends = world.slice_handler(|_, words: &[u64]| [words[0], words[words.len() - 1]])?;
        world.barrier()?;
        let peer = world.size() - 1;
        let ((_, local), (_, remote)) =
            (memory.at(world.rank(), 0)?.to_raw(), memory.at(peer, 0)?.to_raw());
        let on_device = cases.iter().any(|case| case.suite == cuda::SUITE.name);
        Ok(Self {
            world: world.clone(),
            runtime,
            memory,
            echo,
            echo_task,
            ends,
            peer,
            local,
            remote,
            word: remote + capacity,
            gpu: on_device.then(|| Gpu::new(runtime, peer, capacity)).transpose()?,
            capacity,
            seed: AtomicU32::new(1),
            sent: AtomicU64::new(0),
            counts,
        })
    }

    /// A seed whose pattern is in no buffer yet.
    pub fn new_seed(&self) -> u32 {
        self.seed.fetch_add(1, Relaxed)
    }

    /// The start of the local buffer, while nothing is being written to it.
    pub fn buffer(&self, len: usize) -> &[u8] {
        assert!(len <= self.capacity);
        // SAFETY: the range is in the segment, and cases drop the slice before they change it.
        unsafe { std::slice::from_raw_parts(self.local as *const u8, len) }
    }

    /// Writes a new pattern to the local buffer, and returns its seed.
    pub fn fill(&self, len: usize) -> u32 {
        assert!(len <= self.capacity);
        let seed = self.new_seed();
        // SAFETY: the range is in the segment, and no operation is under way.
        pattern::fill(unsafe { std::slice::from_raw_parts_mut(self.local as *mut u8, len) }, seed);
        seed
    }

    /// Has the peer write a new pattern to its buffer, and returns the seed.
    pub fn fill_remote(&self, len: usize) -> Result<u32> {
        let seed = self.new_seed();
        self.ask(Question::Fill, len, seed)?;
        Ok(seed)
    }

    /// Has the peer check its buffer.
    pub fn check_remote(&self, len: usize, seed: u32) -> Result<()> {
        expect(self.ask(Question::Matches, len, seed)? == 1, "the target lacks what was put")
    }

    /// Waits until the peer has counted `more` messages beyond those of earlier calls.
    pub fn await_count(&self, more: u64) -> Result<()> {
        let sent = (self.sent.fetch_add(more, Relaxed) + more) as u32;
        // The question may overtake the messages.
        loop {
            match sent.wrapping_sub(self.ask(Question::Counted, 0, 0)?) as i32 {
                ..0 => return expect(false, "more messages arrived than were sent"),
                0 => return Ok(()),
                _ => {}
            }
        }
    }

    /// The messages that this rank has counted.
    pub fn counted(&self) -> u32 {
        self.counts.counted.load(Relaxed)
    }

    #[inline(always)]
    pub fn send(&self, index: Index, args: &[u32], payload: Option<&[u8]>) -> Result<()> {
        let message = Message { handler: index as u8, args, payload };
        Ok(self.runtime.request(self.peer, message, Mode::Wait)?)
    }

    /// Sends a request and waits for its reply.
    #[inline(always)]
    pub fn call(&self, index: Index, args: &[u32], payload: Option<&[u8]>) -> Result<()> {
        let replies = &self.counts.replies;
        let before = replies.load(Relaxed);
        self.send(index, args, payload)?;
        Ok(self.runtime.wait_until(|| replies.load(Acquire) != before)?)
    }

    fn ask(&self, question: Question, len: usize, seed: u32) -> Result<u32> {
        assert!(len <= self.capacity);
        let address = self.remote as u64;
        let args = [question as u32, len as u32, seed, address as u32, (address >> 32) as u32];
        self.call(Index::Ask, &args, None)?;
        Ok(self.counts.answer.load(Relaxed))
    }
}

fn runtime() -> &'static Runtime {
    Runtime::current().expect("a handler runs after start-up")
}

#[inline(always)]
fn reply(token: &mut Token, index: Index, args: &[u32], payload: Option<&[u8]>) {
    let message = Message { handler: index as u8, args, payload };
    if let Err(cause) = runtime().reply(token, message, Mode::Wait) {
        runtime().fatal(&cause.to_string());
    }
}

/// # Safety
/// `context` is the one that [`Bench::new`] registered.
unsafe fn counts(context: *const ()) -> &'static Counts {
    // SAFETY: the caller's promise.
    unsafe { &*context.cast() }
}

/// # Safety
/// The payload is readable and not empty. With two arguments, nothing is writing to it.
#[inline(always)]
unsafe fn check_payload(args: &[u32], payload: *mut u8, len: usize) {
    // SAFETY: the caller's promise. The next Long of a stream may be writing the same values.
    let is_right = unsafe {
        match *args {
            [seed] => [0, len - 1]
                .into_iter()
                .all(|at| payload.add(at).read_volatile() == pattern::byte(seed, at)),
            [seed, sent] => {
                len == sent as usize
                    && pattern::matches(std::slice::from_raw_parts(payload, len), seed)
            }
            _ => false,
        }
    };
    if !is_right {
        runtime().fatal(&format!("wrong data: a payload of {len} bytes is not what was sent"));
    }
}

unsafe fn ping(_: *const (), token: &mut Token, _: &[u32], _: *mut u8, _: usize) {
    reply(token, Index::Pong, &[], None);
}

unsafe fn pong(context: *const (), _: &mut Token, _: &[u32], _: *mut u8, _: usize) {
    // SAFETY: the runtime passes the registered context.
    let replies = &unsafe { counts(context) }.replies;
    // One request at a time wants a reply, so this needs no locked instruction.
    replies.store(replies.load(Relaxed).wrapping_add(1), Release);
}

unsafe fn echo(_: *const (), token: &mut Token, args: &[u32], payload: *mut u8, len: usize) {
    // SAFETY: a Medium's payload is the handler's.
    reply(token, Index::Echoed, args, Some(unsafe { std::slice::from_raw_parts(payload, len) }));
}

unsafe fn echoed(context: *const (), token: &mut Token, args: &[u32], data: *mut u8, len: usize) {
    // SAFETY: as for `echo` and `pong`.
    unsafe {
        check_payload(args, data, len);
        pong(context, token, args, data, len);
    }
}

unsafe fn count(context: *const (), _: &mut Token, _: &[u32], _: *mut u8, _: usize) {
    // SAFETY: the runtime passes the registered context.
    unsafe { counts(context) }.counted.fetch_add(1, Relaxed);
}

unsafe fn sink(context: *const (), token: &mut Token, args: &[u32], data: *mut u8, len: usize) {
    // SAFETY: a message that asks for a whole check is the only one under way.
    unsafe {
        check_payload(args, data, len);
        count(context, token, args, data, len);
    }
}

unsafe fn ask(context: *const (), token: &mut Token, args: &[u32], _: *mut u8, _: usize) {
    let &[question, len, seed, low, high] = args else { panic!("a question has five arguments") };
    let address = (u64::from(high) << 32 | u64::from(low)) as *mut u8;
    // SAFETY: the range is in this rank's buffer, which rank 0 leaves alone until it is answered.
    let (buffer, counts) =
        unsafe { (std::slice::from_raw_parts_mut(address, len as usize), counts(context)) };
    if question == Question::Fill as u32 {
        pattern::fill(buffer, seed);
    }
    let answer = if question == Question::Matches as u32 {
        pattern::matches(buffer, seed).into()
    } else {
        counts.counted.load(Relaxed)
    };
    reply(token, Index::Answer, &[answer], None);
}

unsafe fn answer(context: *const (), token: &mut Token, args: &[u32], data: *mut u8, len: usize) {
    // SAFETY: the runtime passes the registered context.
    unsafe {
        counts(context).answer.store(args[0], Relaxed);
        pong(context, token, args, data, len);
    }
}
