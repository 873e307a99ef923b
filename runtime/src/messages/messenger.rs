//! Carrying messages of any size to closures, and their replies back, over three raw handlers.
//!
//! A request has two arguments: the index of its receiver on the target, and a ticket that says who
//! waits for the reply. Both are looked up in tables, so a stray one is reported and does no harm.

use std::mem::ManuallyDrop;
use std::panic::Location;
use std::sync::Mutex;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use gasline_core::extension::profile::{self, Arrived};
use gasline_core::extension::{Calls, Extension, Pending, Response, lock};
use rustc_hash::FxHashMap;

use crate::job::activity::HAS_TAKEN_RESULT;
use crate::job::activity::{Activity, Sending};
use crate::lock_free::{Removable, SHORT_REPLY};
use crate::messages::recording::Callee;
use crate::raw::{Handler, HandlerFn, MAX_MEDIUM, Message, Mode, Runtime, Token};
use crate::{Error, Rank, Result};

pub const REQUEST: u8 = 253;
const REPLY: u8 = 254;
/// Part of a request or a reply that is too large for one Medium.
const PIECE: u8 = 255;

/// In an index: the payload is several messages, and the reply is empty.
pub const BATCH: u32 = 1 << 31;
/// With [`BATCH`]: the reply is a batch of the results.
pub const RESULTS: u32 = 1 << 29;
/// In the index of a task: it belongs to a scope.
pub const SCOPED: u32 = 1 << 28;
const POSITION: u32 = SCOPED - 1;

/// In place of an index, in the pieces of a reply.
const ANSWER: u32 = u32::MAX;

pub const NO_REPLY: u32 = u32::MAX;
/// In a ticket: it names a call that does not block, not a thread's [`Activity`].
const NONBLOCKING: u32 = 1 << 31;

/// The largest buffer that is kept for the next large request. A fresh one costs a fault a page.
const KEPT_BYTES: usize = 32 << 20;

pub trait Receiver: Fn(&mut Request<'_>, &[u8]) -> Result<()> + Send + Sync + 'static {}
impl<F: Fn(&mut Request<'_>, &[u8]) -> Result<()> + Send + Sync + 'static> Receiver for F {}

/// The receivers that every rank has, in the order in which they are added.
#[derive(Clone, Copy)]
pub enum Service {
    Boxes,
    KeepPages,
    TaskQueue,
    Census,
}

impl Service {
    pub fn index(self) -> u32 {
        self as u32
    }
}

pub struct Messenger {
    pub runtime: &'static Runtime,
    /// Entries are emptied and never removed, so that finding one takes no lock.
    receivers: boxcar::Vec<Removable<Entry>>,
    /// The positions of the empty ones.
    vacancies: Mutex<Vec<u32>>,
    calls: Calls,
    /// Numbers the messages that go in pieces.
    serial: AtomicU32,
    /// By sender and number: the messages whose pieces are arriving.
    partial: Mutex<FxHashMap<(Rank, u32), Partial>>,
    spare: Mutex<Vec<u8>>,
}

struct Entry {
    receiver: Box<dyn Receiver>,
    callee: Callee,
}

impl Entry {
    #[inline(always)]
    fn run(&self, request: &mut Request<'_>, bytes: &[u8]) -> Result<()> {
        Activity::current().in_handler(self.callee.place, || (self.receiver)(request, bytes))
    }

    #[cold]
    fn run_recorded(&self, request: &mut Request<'_>, bytes: &[u8]) -> Result<()> {
        let _run = self.callee.run(Some(Arrived { source: request.source(), bytes: bytes.len() }));
        self.run(request, bytes)
    }
}

/// Keeps a receiver in the table. It must be dropped only when no message for that is left.
pub struct Registration {
    messenger: &'static Messenger,
    pub index: u32,
}

impl Drop for Registration {
    fn drop(&mut self) {
        let Messenger { runtime, receivers, vacancies, .. } = self.messenger;
        // The receiver may still be returning from its last message. Where that cannot be waited
        // for, it is left unreachable, but not dropped.
        let wait = || runtime.await_handlers(runtime.world());
        if receivers[self.index as usize].remove(wait).is_ok() {
            lock(vacancies).push(self.index);
        }
    }
}

/// The bytes of a message so far, and how many are missing.
type Partial = (Vec<u8>, usize);

/// The request that a receiver is handling.
pub struct Request<'a> {
    messenger: &'a Messenger,
    token: &'a mut Token,
    index: u32,
    pub ticket: u32,
}

impl Request<'_> {
    /// The sender's rank in the job.
    #[inline(always)]
    pub fn source(&self) -> Rank {
        self.token.source()
    }

    /// Whether its index has a flag.
    #[inline(always)]
    pub fn has(&self, flag: u32) -> bool {
        self.index & flag != 0
    }

    #[inline(always)]
    pub fn wants_reply(&self) -> bool {
        self.ticket != NO_REPLY
    }

    #[inline(always)]
    pub fn reply(&mut self, bytes: &[u8]) -> Result<()> {
        let runtime = self.messenger.runtime;
        profile::note_transfer(self.source(), bytes.len());
        if bytes.len() <= MAX_MEDIUM {
            let message = Message { handler: REPLY, args: &[self.ticket], payload: Some(bytes) };
            return runtime.reply_any(self.token, message, Mode::Wait);
        }
        self.messenger.in_pieces([ANSWER, self.ticket], bytes, &mut |piece| {
            runtime.reply_in_part(self.token, piece)
        })
    }
}

impl Messenger {
    pub fn new(runtime: &'static Runtime) -> Self {
        Self {
            runtime,
            receivers: Default::default(),
            vacancies: Default::default(),
            calls: Default::default(),
            serial: Default::default(),
            partial: Default::default(),
            spare: Default::default(),
        }
    }

    /// Registers the raw handlers.
    pub fn open(&'static self) -> Result<()> {
        macro_rules! raw_handler {
            ($method:ident) => {
                |context, token, args, payload, len| {
                    // SAFETY: the context is this `Messenger`. A payload is a Medium's: a Long is unsafe
                    // to send, and a Short has a valid address and no length.
                    let (messenger, bytes) = unsafe {
                        (&*context.cast::<Self>(), std::slice::from_raw_parts(payload, len))
                    };
                    if let Err(error) = messenger.$method(token, args, bytes) {
                        messenger.fail(token, &error);
                    }
                }
            };
        }
        let handlers: [(u8, HandlerFn); 3] = [
            (REQUEST, raw_handler!(take_request)),
            (REPLY, raw_handler!(take_reply)),
            (PIECE, raw_handler!(take_piece)),
        ];
        let context = std::ptr::from_ref(self).cast();
        // SAFETY: `self` is `Sync` and lasts for ever, and each method checks what it is sent.
        let register = |(index, run)| unsafe {
            self.runtime.register_unrecorded(index, Handler { run, context })
        };
        handlers.into_iter().try_for_each(register)
    }

    pub fn add(&'static self, callee: Callee, receiver: impl Receiver) -> Registration {
        let entry = Entry { receiver: Box::new(receiver), callee };
        let vacancy = lock(&self.vacancies).pop();
        let index = match vacancy {
            Some(index) => {
                self.receivers[index as usize].put(entry);
                index
            }
            None => self.receivers.push(Removable::new(entry)) as u32,
        };
        Registration { messenger: self, index }
    }

    #[track_caller]
    pub fn add_service(&'static self, service: Service, receiver: impl Receiver) {
        let callee = Callee { call: "service", place: Location::caller(), closure: "" };
        assert_eq!(ManuallyDrop::new(self.add(callee, receiver)).index, service.index());
    }

    #[inline(always)]
    pub fn send(&self, _: &Sending, rank: Rank, head: [u32; 2], bytes: &[u8]) -> Result<()> {
        profile::note_transfer(rank, bytes.len());
        if bytes.len() > MAX_MEDIUM {
            let send = &mut |piece: Message<'_>| self.runtime.request_any(rank, piece, Mode::Wait);
            return self.in_pieces(head, bytes, send);
        }
        let message = Message { handler: REQUEST, args: &head, payload: Some(bytes) };
        self.runtime.request_any(rank, message, Mode::Wait)
    }

    /// Replies to a request whose handler has returned.
    #[inline]
    pub fn answer(&self, rank: Rank, ticket: u32, bytes: &[u8]) -> Result<()> {
        let sending = Sending::begin("reply")?;
        if bytes.len() > MAX_MEDIUM {
            return self.send(&sending, rank, [ANSWER, ticket], bytes);
        }
        profile::note_transfer(rank, bytes.len());
        let message = Message { handler: REPLY, args: &[ticket], payload: Some(bytes) };
        self.runtime.request_any(rank, message, Mode::Wait)
    }

    /// A ticket that holds `done` until the reply from `rank` is in `reply`.
    pub fn ticket(&self, rank: Rank, done: Pending, reply: Option<Response>) -> u32 {
        self.calls.open(rank, done, reply) | NONBLOCKING
    }

    /// Sends a request and gives its reply to `read`.
    #[inline(always)]
    pub fn call<R>(
        &self,
        sending: Sending,
        (rank, index): (Rank, u32),
        bytes: &[u8],
        read: impl FnOnce(&[u8]) -> Result<R>,
    ) -> Result<R> {
        let activity = sending.activity;
        let send = move || self.send(&sending, rank, [index, activity.ticket], bytes);
        activity.call(self.runtime, rank, send, read)
    }

    #[cold]
    fn in_pieces(
        &self,
        [index, ticket]: [u32; 2],
        bytes: &[u8],
        send: &mut dyn FnMut(Message<'_>) -> Result<()>,
    ) -> Result<()> {
        let serial = self.serial.fetch_add(1, Relaxed);
        let [low, high] = bytemuck::cast(bytes.len() as u64);
        bytes.chunks(MAX_MEDIUM).zip(0..).try_for_each(|(piece, number)| {
            let args = &[index, ticket, serial, number, low, high];
            send(Message { handler: PIECE, args, payload: Some(piece) })
        })
    }

    #[inline(always)]
    fn take_request(&self, token: &mut Token, args: &[u32], bytes: &[u8]) -> Result<()> {
        let (&[index, ticket], true) = (args, token.is_request()) else { return Err(stray()) };
        let request = &mut Request { messenger: self, token, index, ticket };
        let entry = self.receivers.get((index & POSITION) as usize).ok_or_else(stray)?;
        // SAFETY: a `Registration` frees it only after this request has been handled.
        let entry = unsafe { entry.get() }.ok_or_else(stray)?;
        if profile::is_recording() {
            entry.run_recorded(request, bytes)
        } else {
            entry.run(request, bytes)
        }
    }

    #[inline(always)]
    fn take_reply(&self, token: &mut Token, args: &[u32], bytes: &[u8]) -> Result<()> {
        let &[ticket] = args else { return Err(stray()) };
        if ticket & NONBLOCKING != 0 || bytes.len() > SHORT_REPLY {
            return self.store_reply(token.source(), ticket, bytes.to_vec());
        }
        HAS_TAKEN_RESULT.set(true);
        Activity::of(ticket).map(|caller| caller.put_short_reply(bytes)).ok_or_else(stray)
    }

    #[inline(never)]
    fn store_reply(&self, source: Rank, ticket: u32, bytes: Vec<u8>) -> Result<()> {
        // An empty one is likely to be a mere acknowledgement.
        HAS_TAKEN_RESULT.set(HAS_TAKEN_RESULT.get() || !bytes.is_empty());
        if ticket & NONBLOCKING == 0 {
            return Activity::of(ticket).map(|it| it.put_long_reply(bytes)).ok_or_else(stray);
        }
        self.calls.complete(ticket & !NONBLOCKING, source, bytes).then_some(()).ok_or_else(stray)
    }

    fn take_piece(&self, token: &mut Token, args: &[u32], piece: &[u8]) -> Result<()> {
        let &[index, ticket, serial, number, low, high] = args else { return Err(stray()) };
        let key = (token.source(), serial);
        let len = bytemuck::cast::<_, u64>([low, high]) as usize;
        let mut partial = lock(&self.partial);
        let (bytes, missing) = partial.entry(key).or_insert_with(|| {
            let mut spare = lock(&self.spare);
            let fits = index != ANSWER && spare.len() >= len;
            (if fits { std::mem::take(&mut *spare) } else { vec![0; len] }, len)
        });
        let start = number as usize * MAX_MEDIUM;
        bytes.get_mut(start..start + piece.len()).ok_or_else(stray)?.copy_from_slice(piece);
        *missing = missing.saturating_sub(piece.len());
        if *missing > 0 {
            return Ok(());
        }
        let (bytes, _) = partial.remove(&key).ok_or_else(stray)?;
        drop(partial);
        if index == ANSWER {
            return self.store_reply(token.source(), ticket, bytes);
        }
        self.take_request(token, &[index, ticket], bytes.get(..len).ok_or_else(stray)?)?;
        let mut spare = lock(&self.spare);
        if (spare.len()..=KEPT_BYTES).contains(&bytes.len()) {
            *spare = bytes;
        }
        Ok(())
    }

    #[cold]
    fn fail(&self, token: &Token, error: &Error) -> ! {
        self.runtime
            .fatal(&format!("cannot handle a message from rank {}: {error}", token.source()))
    }
}

#[cold]
pub fn stray() -> Error {
    Error::invalid("nothing here expects it")
}
