//! Carrying messages of any size to closures, and their replies back, over three raw handlers.
//!
//! A request has two arguments: the index of its receiver on the target, and a ticket that says who
//! waits for the reply. Both are looked up in tables, so a stray one is reported and does no harm.

use std::cell::UnsafeCell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::sync::{Arc, Mutex};

use crossbeam_utils::CachePadded;
use gasline_pshm::copy;
use rustc_hash::FxHashMap;
use slab::Slab;

use crate::control::{Calls, Response};
use crate::event::{Mode, Pending};
use crate::raw::{Handler, HandlerFn, MAX_MEDIUM, Message, Token};
use crate::runtime::Runtime;
use crate::sync::lock;
use crate::thread::Thread;
use crate::{Error, Rank, Result};

const REQUEST: u8 = 253;
const REPLY: u8 = 254;
/// Part of a request or a reply that is too large for one Medium.
const PIECE: u8 = 255;

/// In an index: the payload is several messages, and the reply is empty.
pub const BATCH: u32 = 1 << 31;
/// In an index: the receiver can be removed.
const TEMPORARY: u32 = 1 << 30;

pub const NO_REPLY: u32 = u32::MAX;
/// In a ticket: it names a call that does not block, not a [`Slot`].
const NONBLOCKING: u32 = 1 << 31;

/// The longest reply that a slot takes without a lock.
const SLOT_BYTES: usize = 64;

pub trait Receiver: Fn(&mut Request<'_>, &[u8]) -> Result<()> + Send + Sync + 'static {}
impl<F: Fn(&mut Request<'_>, &[u8]) -> Result<()> + Send + Sync + 'static> Receiver for F {}

pub struct Messenger {
    runtime: &'static Runtime,
    /// Never removed, so that finding one takes no lock.
    lasting: boxcar::Vec<Box<dyn Receiver>>,
    temporary: Mutex<Slab<Arc<dyn Receiver>>>,
    slots: boxcar::Vec<CachePadded<Slot>>,
    idle_slots: Mutex<Vec<u32>>,
    calls: Calls,
    /// Numbers the messages that go in pieces.
    serial: AtomicU32,
    /// By sender and number: the messages whose pieces are arriving.
    partial: Mutex<FxHashMap<(Rank, u32), Partial>>,
}

/// The bytes of a message so far, and how many are missing.
type Partial = (Vec<u8>, usize);

/// Where a thread gets the replies to its blocking calls, of which it makes one at a time.
struct Slot {
    /// 0 until the reply is here, and then one more than its length.
    state: AtomicUsize,
    short: UnsafeCell<[u8; SLOT_BYTES]>,
    long: Mutex<Vec<u8>>,
}

// SAFETY: `short` is used through `copy` alone, which tolerates races.
unsafe impl Sync for Slot {}

/// A thread's hold on a slot.
struct Lease(&'static Messenger, u32, &'static Slot);

impl Drop for Lease {
    fn drop(&mut self) {
        lock(&self.0.idle_slots).push(self.1);
    }
}

thread_local! {
    static LEASE: std::cell::OnceCell<Lease> = const { std::cell::OnceCell::new() };
}

/// The request that a receiver is handling.
pub struct Request<'a> {
    messenger: &'a Messenger,
    token: &'a mut Token,
    index: u32,
    ticket: u32,
}

impl Request<'_> {
    /// The sender's rank in the job.
    #[inline(always)]
    pub fn source(&self) -> Rank {
        self.token.source()
    }

    #[inline(always)]
    pub fn is_batch(&self) -> bool {
        self.index & BATCH != 0
    }

    #[inline(always)]
    pub fn wants_reply(&self) -> bool {
        self.ticket != NO_REPLY
    }

    #[inline(always)]
    pub fn reply(&mut self, bytes: &[u8]) -> Result<()> {
        let runtime = self.messenger.runtime;
        if bytes.len() <= MAX_MEDIUM {
            let message = Message { handler: REPLY, args: &[self.ticket], payload: Some(bytes) };
            return runtime.reply(self.token, message, Mode::Wait);
        }
        self.messenger.in_pieces([0, self.ticket], bytes, &mut |piece| {
            runtime.am.reply_in_part(self.token, piece)
        })
    }
}

impl Messenger {
    pub fn new(runtime: &'static Runtime) -> Self {
        Self {
            runtime,
            lasting: boxcar::Vec::new(),
            temporary: Mutex::default(),
            slots: boxcar::Vec::new(),
            idle_slots: Mutex::default(),
            calls: Calls::default(),
            serial: AtomicU32::new(0),
            partial: Mutex::default(),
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
        let register =
            |(index, run)| unsafe { self.runtime.register(index, Handler { run, context }) };
        handlers.into_iter().try_for_each(register)
    }

    /// Adds a receiver for the rest of the job, and returns its index.
    pub fn add_lasting(&self, receiver: impl Receiver) -> u32 {
        self.lasting.push(Box::new(receiver)) as u32
    }

    pub fn add_temporary(&self, receiver: impl Receiver) -> u32 {
        lock(&self.temporary).insert(Arc::new(receiver)) as u32 | TEMPORARY
    }

    pub fn remove_temporary(&self, index: u32) {
        // Its destructor is the client's code, which must not run under the lock.
        let removed = lock(&self.temporary).try_remove((index & !TEMPORARY) as usize);
        drop(removed);
    }

    #[inline(always)]
    pub fn send(&self, rank: Rank, head: [u32; 2], bytes: &[u8]) -> Result<()> {
        if bytes.len() > MAX_MEDIUM {
            let send = &mut |piece: Message<'_>| self.runtime.request(rank, piece, Mode::Wait);
            return self.in_pieces(head, bytes, send);
        }
        let message = Message { handler: REQUEST, args: &head, payload: Some(bytes) };
        self.runtime.request(rank, message, Mode::Wait)
    }

    /// Sends a request that holds `done` until its reply is in `reply`.
    pub fn call(
        &self,
        rank: Rank,
        index: u32,
        bytes: &[u8],
        done: Pending,
        reply: Option<Response>,
    ) -> Result<()> {
        Thread::client("request")?;
        self.send(rank, [index, self.calls.open(rank, done, reply) | NONBLOCKING], bytes)
    }

    /// The calling thread's means of making blocking calls, unless it is ending.
    #[inline(always)]
    pub fn caller(&'static self) -> Option<Caller> {
        let find = |lease: &std::cell::OnceCell<Lease>| {
            let &Lease(messenger, ticket, slot) = lease.get_or_init(|| self.lease());
            Caller { messenger, ticket, slot }
        };
        LEASE.try_with(find).ok()
    }

    #[cold]
    fn lease(&'static self) -> Lease {
        let ticket = lock(&self.idle_slots).pop().unwrap_or_else(|| {
            let (state, short, long) = (0.into(), [0; SLOT_BYTES].into(), Mutex::default());
            self.slots.push(Slot { state, short, long }.into()) as u32
        });
        Lease(self, ticket, &self.slots[ticket as usize])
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
        let &[index, ticket] = args else { return Err(stray()) };
        let request = &mut Request { messenger: self, token, index, ticket };
        if index & TEMPORARY == 0 {
            return self.lasting.get((index & !BATCH) as usize).ok_or_else(stray)?(request, bytes);
        }
        self.take_temporary(request, bytes)
    }

    #[inline(never)]
    fn take_temporary(&self, request: &mut Request<'_>, bytes: &[u8]) -> Result<()> {
        let key = (request.index & !(BATCH | TEMPORARY)) as usize;
        let receiver = lock(&self.temporary).get(key).cloned();
        receiver.ok_or_else(stray)?(request, bytes)
    }

    #[inline(always)]
    fn take_reply(&self, token: &mut Token, args: &[u32], bytes: &[u8]) -> Result<()> {
        let &[ticket] = args else { return Err(stray()) };
        if ticket & NONBLOCKING != 0 || bytes.len() > SLOT_BYTES {
            return self.store_reply(token.source(), ticket, bytes.to_vec());
        }
        let slot = self.slots.get(ticket as usize).ok_or_else(stray)?;
        // SAFETY: the bytes fit.
        unsafe { copy(slot.short.get().cast(), bytes.as_ptr(), bytes.len()) };
        slot.state.store(bytes.len() + 1, Release);
        Ok(())
    }

    #[inline(never)]
    fn store_reply(&self, source: Rank, ticket: u32, bytes: Vec<u8>) -> Result<()> {
        if ticket & NONBLOCKING == 0 {
            let slot = self.slots.get(ticket as usize).ok_or_else(stray)?;
            *lock(&slot.long) = bytes;
            slot.state.store(usize::MAX, Release);
            return Ok(());
        }
        self.calls.complete(ticket & !NONBLOCKING, source, bytes).then_some(()).ok_or_else(stray)
    }

    fn take_piece(&self, token: &mut Token, args: &[u32], piece: &[u8]) -> Result<()> {
        let &[index, ticket, serial, number, low, high] = args else { return Err(stray()) };
        let (key, len) = ((token.source(), serial), bytemuck::cast::<_, u64>([low, high]) as usize);
        let mut partial = lock(&self.partial);
        let (bytes, missing) = partial.entry(key).or_insert_with(|| (vec![0; len], len));
        let start = number as usize * MAX_MEDIUM;
        bytes.get_mut(start..start + piece.len()).ok_or_else(stray)?.copy_from_slice(piece);
        *missing = missing.saturating_sub(piece.len());
        if *missing > 0 {
            return Ok(());
        }
        let (bytes, _) = partial.remove(&key).ok_or_else(stray)?;
        drop(partial);
        if token.is_request() {
            self.take_request(token, &[index, ticket], &bytes)
        } else {
            self.store_reply(token.source(), ticket, bytes)
        }
    }

    #[cold]
    fn fail(&self, token: &Token, error: &Error) -> ! {
        self.runtime
            .fatal(&format!("cannot handle a message from rank {}: {error}", token.source()))
    }
}

/// A thread's means of making blocking calls.
pub struct Caller {
    messenger: &'static Messenger,
    ticket: u32,
    slot: &'static Slot,
}

impl Caller {
    /// Sends a request and gives its reply to `read`.
    #[inline(always)]
    pub fn call<R>(
        self,
        (rank, index): (Rank, u32),
        bytes: &[u8],
        read: impl FnOnce(&[u8]) -> Result<R>,
    ) -> Result<R> {
        // A handler must not disturb the call that its thread is waiting in.
        Thread::client("call")?;
        let Self { messenger, ticket, slot } = self;
        slot.state.store(0, Relaxed);
        messenger.send(rank, [index, ticket], bytes)?;
        let mut state = 0;
        messenger.runtime.wait_until(|| {
            state = slot.state.load(Acquire);
            state != 0
        })?;
        let mut short = [0; SLOT_BYTES];
        let Some(reply) = short.get_mut(..state - 1) else {
            let reply = std::mem::take(&mut *lock(&slot.long));
            return read(&reply);
        };
        // SAFETY: the reply is no longer than the slot.
        unsafe { copy(reply.as_mut_ptr(), slot.short.get().cast(), reply.len()) };
        read(reply)
    }
}

#[cold]
fn stray() -> Error {
    Error::Invalid(format!(
        "nothing here expects it; raw handlers {REQUEST} to {PIECE} belong to the safe API, and \
         an aggregator takes no messages once it is finished"
    ))
}
