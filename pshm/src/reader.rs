//! Reading one class of a rank's own mailbox.
//!
//! One thread at a time has the *turn*, takes records and runs their handlers, with one locked
//! instruction for a whole batch. If another thread finds it in the same handler for too long, that
//! thread takes the turn over. The slow handler's record is then *pinned*: its memory is kept from
//! the senders until the handler returns.
//!
//! The thread with the turn names its record in a `running` word, clears the word after the
//! handler, and then reads `must_lock`. A thread that takes over sets `must_lock`, runs a
//! [heavy fence](crate::fence), and then reads the word, all under the lock. So if it sees a
//! handler running, that handler's thread will take the lock and learn that it has lost the turn.
//!
//! | Field | Written by | Read by |
//! |---|---|---|
//! | `busy` | whoever gets or gives up the turn; a takeover leaves it set | any thread |
//! | `cursors`, `has_holes`, the counts | the thread with the turn; see also [`Reader::release`] | any thread |
//! | `running[current]` | the thread with the turn | any thread |
//! | any other `running` word | the thread that had it when it lost the turn, once | nobody |
//! | `current`, `must_lock`, `has_pins` | the holder of the lock | any thread |

mod holes;
mod mark;
mod taking;

use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::PoisonError;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64 as Counter};
use std::time::{Duration, Instant};

use self::holes::Holes;
pub use self::mark::Mark;
use self::taking::Taking;
use crate::fence::{self, Scope};
use crate::in_place::{InPlaceReply, MAX_IN_PLACE_REPLY};
use crate::lane::Lane;
use crate::line::{Record, lines_for};
use crate::mailbox::{Class, LANES, Queue};
use crate::padded::CachePadded;
use crate::sync::{AtomicBool, AtomicU64, Mutex, MutexGuard};

/// The records taken from one ring before the next is read.
const BATCH: u64 = 64;

/// Rings are numbered: the lanes, and then the inbox.
const INBOX: usize = LANES;
const RINGS: usize = LANES + 1;

/// In place of a ring, for the copies of records that were written in [holes].
const LATE: usize = RINGS;

/// The most handlers of one class that run at once.
const HANDLERS: usize = if cfg!(test) { 4 } else { 256 };

/// A handler or a sender is slow after this long. A tenth of it will do for a handler if no fence is
/// needed to take over.
const SLOW: Duration = Duration::from_micros(if cfg!(test) { 0 } else { 20 });

/// The low bits of a `running` word hold one more than the ring, and the rest the position.
const RING_BITS: u32 = 4;

/// The owner's private state for one class.
#[repr(C)]
pub struct Reader {
    busy: AtomicBool,
    must_lock: AtomicBool,
    current: AtomicU8,
    /// Set at the end of a stream, or near the end after a whole batch of one-line records. It is only a hint.
    has_caught_up: std::sync::atomic::AtomicBool,
    has_holes: AtomicBool,
    has_pins: AtomicBool,
    /// Whether this process can run heavy fences. If not, `must_lock` is always set.
    can_fence: bool,
    /// For each ring, the position of the first record that no thread has begun.
    cursors: [AtomicU64; RINGS + 1],
    /// One more than the inbox's position at which a claim was last found unwritten.
    unwritten: Counter,
    takeovers: CachePadded<Mutex<Takeovers>>,
    records: Counter,
    bytes: Counter,
    inbox_records: Counter,
    taking: Taking,
    running: [AtomicU64; HANDLERS],
}

#[derive(Default)]
struct Takeovers {
    /// The `running` word that a thread without the turn last saw, and when it first saw that.
    seen: Option<(u64, Instant)>,
    pins: Vec<Pin>,
    /// For a ring with pins, the position before which every record is handled or pinned.
    passed: [u64; RINGS + 1],
    holes: Holes,
}

/// The record that a `running` word names.
struct Running {
    ring: usize,
    position: u64,
}

impl Running {
    #[inline]
    fn to_word(&self) -> u64 {
        (self.position << RING_BITS) + self.ring as u64 + 1
    }

    fn from_word(word: u64) -> Option<Self> {
        let ring = (word % (1 << RING_BITS)).checked_sub(1)? as usize;
        Some(Self { ring, position: word >> RING_BITS })
    }
}

/// A record whose handler's thread has lost the turn.
struct Pin {
    /// That thread's place in `running`.
    handler: usize,
    ring: usize,
    lines: Range<u64>,
}

#[inline]
fn add(counter: &Counter, amount: u64) {
    counter.store(counter.load(Relaxed) + amount, Relaxed);
}

impl Reader {
    pub fn new(can_fence: bool) -> Self {
        Self {
            busy: AtomicBool::new(false),
            must_lock: AtomicBool::new(!can_fence),
            current: AtomicU8::new(0),
            has_caught_up: false.into(),
            has_holes: AtomicBool::new(false),
            has_pins: AtomicBool::new(false),
            can_fence,
            cursors: Default::default(),
            unwritten: Counter::new(0),
            takeovers: Default::default(),
            records: Counter::new(0),
            bytes: Counter::new(0),
            inbox_records: Counter::new(0),
            taking: Taking::default(),
            running: std::array::from_fn(|_| AtomicU64::new(0)),
        }
    }

    #[inline(always)]
    pub fn has_records(&self, queue: &Queue) -> bool {
        // Every ring is looked at, so that the cache misses of several arrivals overlap.
        let cursor = self.cursors[INBOX].load(Relaxed);
        let in_inbox = (queue.inbox.peek(cursor).is_some() | (queue.inbox.wanted() > cursor))
            || (self.has_holes.load(Relaxed) && self.has_late_records(&queue.inbox));
        let lanes = queue.lanes_in_use().iter().zip(&self.cursors);
        lanes.fold(in_inbox, |any, (lane, cursor)| any | lane.has(cursor.load(Relaxed)))
    }

    /// Whether a thread has the turn and is not in a handler, where it could be taken over.
    pub fn is_exclusive(&self) -> bool {
        self.busy.load(Acquire) && self.running[self.current()].load(Relaxed) == 0
    }

    /// Whether every record that has come has been handled to the end.
    pub fn is_drained(&self, queue: &Queue) -> bool {
        self.mark(queue).is_none_or(|mark| self.has_handled(queue, &mark))
    }

    #[inline(always)]
    pub fn take_caught_up(&self) -> bool {
        let has_caught_up = self.has_caught_up.load(Relaxed);
        self.has_caught_up.store(false, Relaxed);
        has_caught_up
    }

    /// The records and bytes that have been given to handlers.
    pub fn totals(&self) -> (u64, u64) {
        (self.records.load(Relaxed), self.bytes.load(Relaxed))
    }

    pub fn inbox_records(&self) -> u64 {
        self.inbox_records.load(Relaxed)
    }

    #[inline]
    fn try_get_turn(&self) -> bool {
        self.busy.compare_exchange(false, true, Acquire, Relaxed).is_ok()
    }

    #[inline]
    fn current(&self) -> usize {
        usize::from(self.current.load(Relaxed)) % HANDLERS
    }

    #[inline(always)]
    pub fn receive(
        &self,
        queue: &'static Queue,
        class: Class,
        mut take: impl FnMut(Record, Option<InPlaceReply>) -> bool,
    ) -> bool {
        let mut first = 0;
        if !self.try_get_turn() {
            let Some(ring) = self.take_over(queue) else { return false };
            first = ring;
        }
        // The runtime's own handlers never show as running, so they are never taken over.
        let running = (class != Class::System).then(|| &self.running[self.current()]);
        let before = self.records.load(Relaxed);
        let turn = Turn { reader: self, queue, class, running };
        for (ring, lane) in queue.lanes_in_use().iter().enumerate() {
            if ring >= first && turn.read_lane(ring, lane, &mut take).is_err() {
                return true;
            }
        }
        if turn.read_inbox(&mut take).is_err() {
            return true;
        }
        let took = self.records.load(Relaxed) != before;
        self.busy.store(false, Release);
        took
    }

    /// Finishes with a record, for a thread that may have lost the turn or must mind others' pins.
    #[cold]
    fn end_under_lock(&self, queue: &Queue, running: &AtomicU64, ring: usize) -> Result<(), Lost> {
        let mut takeovers = self.lock();
        let has_turn = std::ptr::eq(running, &self.running[self.current()]);
        if has_turn {
            takeovers.passed[ring] = self.cursors[ring].load(Relaxed);
        } else {
            takeovers.pins.retain(|pin| !std::ptr::eq(running, &self.running[pin.handler]));
        }
        self.release(queue, &mut takeovers, ring);
        if !has_turn {
            self.must_lock.store(self.needs_lock(&takeovers), Release);
            self.has_pins.store(!takeovers.pins.is_empty(), Release);
        }
        has_turn.then_some(()).ok_or(Lost)
    }

    /// Takes the turn from a thread whose handler is slow. Returns the ring to go on with.
    #[cold]
    fn take_over(&self, queue: &Queue) -> Option<usize> {
        if self.running[self.current()].load(Relaxed) == 0 {
            return None;
        }
        let mut takeovers = self.takeovers.try_lock().ok()?;
        let handler = self.current();
        let is_locking = self.needs_lock(&takeovers);
        let word = self.running[handler].load(Relaxed);
        let now = Instant::now();
        let seen = takeovers.seen.filter(|(seen, _)| *seen == word).unwrap_or((word, now));
        takeovers.seen = Some(seen);
        if word == 0 || now - seen.1 < if is_locking { SLOW / 10 } else { SLOW } {
            return None;
        }
        let is_free = |it: &usize| takeovers.pins.iter().all(|pin| pin.handler != *it);
        let successor = (0..HANDLERS).filter(|it| *it != handler).find(is_free)?;
        self.must_lock.store(true, Release);
        let is_fenced = is_locking || fence::heavy(Scope::Process);
        let running = Running::from_word(self.running[handler].load(Acquire));
        let Some(Running { ring, position }) = running.filter(|_| is_fenced) else {
            self.must_lock.store(is_locking, Release);
            return None;
        };
        let lines = position..self.cursors[ring].load(Relaxed);
        takeovers.passed[ring] = lines.end;
        takeovers.pins.push(Pin { handler, ring, lines });
        self.has_pins.store(true, Release);
        self.current.store(successor as u8, Relaxed);
        self.release(queue, &mut takeovers, ring);
        // Go on after this ring, or one with many slow records would starve the later ones.
        let waits = |ring: &usize| {
            let cursor = self.cursors[*ring].load(Relaxed);
            match *ring {
                INBOX => queue.inbox.peek(cursor).is_some(),
                lane => queue.lanes_in_use().get(lane).is_some_and(|lane| lane.has(cursor)),
            }
        };
        Some((ring + 1..RINGS).find(waits).unwrap_or(0))
    }

    /// Gives a ring's senders all that is passed and not pinned. This moves the inbox's cursor only
    /// while the inbox is empty, when the thread with the turn has no cause to.
    fn release(&self, queue: &Queue, takeovers: &mut Takeovers, ring: usize) {
        let Takeovers { pins, passed, holes, .. } = takeovers;
        let pinned = pins.iter().filter(|pin| pin.ring == ring).map(|pin| pin.lines.clone());
        if ring == INBOX {
            let skip_to = |position| self.cursors[INBOX].store(position, Release);
            let kept = pinned.chain(holes.lines.iter().cloned());
            passed[ring] = queue.inbox.release_around(passed[ring], kept, skip_to);
        } else if ring != LATE {
            queue.lanes[ring].release_before(passed[ring], pinned.map(|lines| lines.start).min());
        }
    }

    fn needs_lock(&self, takeovers: &Takeovers) -> bool {
        !self.can_fence || !takeovers.pins.is_empty()
    }

    fn lock(&self) -> MutexGuard<'_, Takeovers> {
        self.takeovers.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Another thread has taken the turn.
struct Lost;

/// One call of [`Reader::receive`] that has got the turn.
#[derive(Clone, Copy)]
struct Turn<'a> {
    reader: &'a Reader,
    queue: &'static Queue,
    class: Class,
    running: Option<&'a AtomicU64>,
}

impl<'a> Turn<'a> {
    #[inline(always)]
    fn read_lane(
        self,
        ring: usize,
        lane: &'static Lane,
        take: &mut impl FnMut(Record, Option<InPlaceReply>) -> bool,
    ) -> Result<(), Lost> {
        let start = self.reader.cursors[ring].load(Relaxed);
        let mut position = start;
        let mut is_stream = false;
        for _ in 0..BATCH {
            let Some(entry) = lane.peek(position) else {
                if is_stream {
                    self.reader.has_caught_up.store(true, Relaxed);
                }
                return Ok(());
            };
            let mut record = entry.record();
            let mut copy = MaybeUninit::<[u128; 4]>::uninit();
            // The handler may still read its request after it has replied over it.
            let reply = (self.class == Class::Request && entry.is_open()).then(|| {
                let bytes = copy.as_mut_ptr().cast::<u8>().wrapping_add(8);
                // SAFETY: both are the body of a line, and the lane's is ours until the reply.
                unsafe { bytes.copy_from_nonoverlapping(record.bytes, MAX_IN_PLACE_REPLY) };
                record.bytes = bytes;
                lane.in_place_reply(position)
            });
            self.count(record);
            self.begin(ring, position..entry.next());
            let go_on = take(record, reply);
            entry.clear(|lines| self.reader.taking.decide(lines, Instant::now));
            match self.end() {
                None => lane.consume(position, entry),
                Some(running) => self.reader.end_under_lock(self.queue, running, ring)?,
            }
            if !go_on {
                return Ok(());
            }
            position = entry.next();
            is_stream = entry.is_in_stream();
        }
        // A reader that is slowed by the writer's closeness may never come to the end.
        if position == start + BATCH && !lane.has(position + BATCH) {
            self.reader.has_caught_up.store(true, Relaxed);
        }
        Ok(())
    }

    #[inline(always)]
    fn read_inbox(
        self,
        take: &mut impl FnMut(Record, Option<InPlaceReply>) -> bool,
    ) -> Result<(), Lost> {
        let Self { reader, queue, .. } = self;
        for _ in 0..BATCH {
            let position = reader.cursors[INBOX].load(Relaxed);
            // Holes are searched second, so that they show all that was sent before this record.
            let next = queue.inbox.peek(position);
            let mut late =
                reader.has_holes.load(Relaxed).then(|| reader.take_late(queue)).flatten();
            let (ring, record, is_padding) = match (&mut late, next) {
                (Some(late), _) => (LATE, late.record(), late.is_padding),
                (None, Some(record)) => (INBOX, record, queue.inbox.is_padding(position)),
                _ if self.is_held_up(position) && reader.pass_stalled_sender(queue) => continue,
                _ => break,
            };
            if !is_padding {
                add(&reader.inbox_records, 1);
                self.count(record);
            }
            let start = reader.cursors[ring].load(Relaxed);
            self.begin(ring, start..start + lines_for(record.len));
            let go_on = is_padding || take(record, None);
            match self.end() {
                Some(running) => reader.end_under_lock(queue, running, ring)?,
                None if ring == LATE => {}
                None if reader.has_holes.load(Relaxed) => {
                    reader.release_inbox(queue, &mut reader.lock());
                }
                None => _ = queue.inbox.consume(start, record.len),
            }
            if !go_on {
                break;
            }
        }
        Ok(())
    }

    /// Whether an unwritten claim at `position` is in somebody's way, and was at the last look too.
    /// One look proves nothing, since busy writers overtake each other all the time.
    #[inline(always)]
    fn is_held_up(self, position: u64) -> bool {
        if self.queue.inbox.wanted() <= position {
            return false;
        }
        let is_repeat = self.reader.unwritten.load(Relaxed) == position + 1;
        self.reader.unwritten.store(position + 1, Relaxed);
        is_repeat
    }

    #[inline]
    fn count(self, record: Record) {
        add(&self.reader.records, 1);
        add(&self.reader.bytes, record.len as u64);
    }

    /// Passes a record, and from then on lets another thread take the turn.
    #[inline(always)]
    fn begin(self, ring: usize, lines: Range<u64>) {
        self.reader.cursors[ring].store(lines.end, Release);
        if let Some(running) = self.running {
            running.store(Running { ring, position: lines.start }.to_word(), Release);
        }
    }

    /// Gives the `running` word back if the record must be finished under the lock.
    #[inline(always)]
    fn end(self) -> Option<&'a AtomicU64> {
        self.running?.store(0, Relaxed);
        fence::light();
        self.running.filter(|_| self.reader.must_lock.load(Acquire))
    }
}
