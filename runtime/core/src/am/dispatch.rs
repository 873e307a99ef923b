//! Running handlers.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::slice_from_raw_parts_mut;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use gasline_pshm::{Class, InPlaceReply};

use super::ActiveMessages;
use crate::memory::Endpoint;
use crate::profile::{self, Arrived, Key, Place};
use crate::transport::Arrival;
use crate::transport::record::{Endpoints, Header, Kind, PEER_COMPLETION};
use crate::{Error, Rank, Result};

/// Handles one message. For a Short, `payload` is not to be read.
///
/// ```
/// # use gasline_core::raw::*;
/// let print: HandlerFn = |_, token, args, _, len| {
///     println!("rank {} sent {args:?} and {len} bytes", token.source());
/// };
/// # let runtime = Runtime::init(&Config::default())?;
/// // SAFETY: it reads neither its context nor its payload.
/// unsafe { runtime.register(128, Handler { run: print, context: std::ptr::null() }) }?;
/// # runtime.finish()?;
/// # Ok::<(), gasline_core::Error>(())
/// ```
pub type HandlerFn =
    unsafe fn(context: *const (), token: &mut Token, args: &[u32], payload: *mut u8, len: usize);

/// A function, and the first argument that it is given.
///
/// ```
/// # use gasline_core::raw::*;
/// use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
///
/// unsafe fn add(total: *const (), _: &mut Token, args: &[u32], _: *mut u8, _: usize) {
///     // SAFETY: it was registered with a static of this type.
///     unsafe { &*total.cast::<AtomicU32>() }.fetch_add(args[0], SeqCst);
/// }
///
/// static TOTAL: AtomicU32 = AtomicU32::new(0);
/// # let runtime = Runtime::init(&Config::default())?;
/// // SAFETY: any thread may use `TOTAL`, and every sender gives an argument.
/// unsafe { runtime.register(128, Handler { run: add, context: (&raw const TOTAL).cast() }) }?;
/// runtime.barrier_blocking(runtime.world())?;
/// runtime.request(runtime.rank(), Message { handler: 128, args: &[7], payload: None }, Mode::Wait)?;
/// assert_eq!(TOTAL.load(SeqCst), 7);
/// # runtime.finish()?;
/// # Ok::<(), gasline_core::Error>(())
/// ```
///
/// # Errors
///
/// Registering one gives [`Invalid`](crate::Error::Invalid) if its index is taken. A message for an
/// index that has none ends the job.
#[derive(Debug, Clone, Copy)]
pub struct Handler {
    /// The function. If it panics, the job ends.
    pub run: HandlerFn,
    /// Its own data.
    pub context: *const (),
}

impl Handler {
    /// The same handler, with its runs recorded. It is chosen at registration, so dispatch tests nothing.
    pub(crate) fn recorded(self) -> Self {
        unsafe fn run(
            inner: *const (),
            token: &mut Token,
            args: &[u32],
            payload: *mut u8,
            len: usize,
        ) {
            // SAFETY: the context is the handler that is leaked below.
            let inner = unsafe { inner.cast::<Handler>().read() };
            let index = token.handler();
            let key = Key { place: Place::of_function(inner.run as usize), name: index.into() };
            let message = Some(Arrived { source: token.source(), bytes: len });
            let _run =
                profile::run(key, profile::Kind::Handler, || format!("handler {index}"), message);
            // SAFETY: its registration vouched for it.
            unsafe { (inner.run)(inner.context, token, args, payload, len) };
        }
        Self { run, context: Box::into_raw(Box::new(self)).cast_const().cast() }
    }
}

/// The message that a handler is handling.
///
/// ```
/// # use gasline_core::raw::*;
/// fn echo(_: *const (), token: &mut Token, args: &[u32], _: *mut u8, _: usize) {
///     let runtime = Runtime::current().expect("it is running a handler");
///     if token.is_request() {
///         let answer = Message { handler: token.handler(), args, payload: None };
///         runtime.reply(token, answer, Mode::Wait).expect("a request takes one reply");
///     }
/// }
/// # let runtime = Runtime::init(&Config::default())?;
/// # unsafe { runtime.register(128, Handler { run: echo, context: std::ptr::null() }) }?;
/// # runtime.request(0, Message { handler: 128, args: &[7], payload: None }, Mode::Wait)?;
/// # runtime.finish()?;
/// # Ok::<(), gasline_core::Error>(())
/// ```
///
/// # Errors
///
/// A reply gives [`SecondReply`](crate::Error::SecondReply) if the request has had one, and
/// [`ReplyToReply`](crate::Error::ReplyToReply) if the message is no request.
#[derive(Debug)]
pub struct Token {
    header: Header,
    /// A peer completion travels as a request too.
    class: Class,
    pub(super) may_reply: bool,
    pub(super) endpoints: Endpoints,
    pub(super) channel: Option<u8>,
    pub(super) in_place: Option<InPlaceReply>,
}

impl Token {
    #[inline]
    pub(super) fn new(header: Header, class: Class) -> Self {
        let may_reply = class == Class::Request;
        Self {
            header,
            class,
            may_reply,
            endpoints: Endpoints::FIRST,
            channel: None,
            in_place: None,
        }
    }

    /// The sender.
    #[inline]
    pub fn source(&self) -> Rank {
        self.header.source()
    }

    /// The endpoint of this rank that the message was sent to.
    #[inline]
    pub fn endpoint(&self) -> Endpoint {
        self.endpoints.target
    }

    /// The handler's index.
    #[inline]
    pub fn handler(&self) -> u8 {
        self.header.handler()
    }

    /// The message's kind.
    #[inline]
    pub fn kind(&self) -> Kind {
        match self.header.kind() {
            kind if kind == Kind::Short as u8 => Kind::Short,
            kind if kind == Kind::Long as u8 => Kind::Long,
            _ => Kind::Medium,
        }
    }

    /// Whether it is a request, not a reply or a peer completion.
    #[inline]
    pub fn is_request(&self) -> bool {
        self.class == Class::Request && self.header.kind() != PEER_COMPLETION
    }

    #[inline(always)]
    pub(super) fn check_may_reply(&self) -> Result<()> {
        let handler = self.handler();
        match self.class {
            _ if self.may_reply => Ok(()),
            Class::Request => Err(Error::SecondReply { handler, rank: self.source() }),
            _ => Err(Error::ReplyToReply { handler }),
        }
    }
}

impl ActiveMessages {
    /// # Safety
    /// For the rest of the process, any threads may call it at once, with what any rank sends it.
    pub unsafe fn register(&self, index: u8, handler: Handler) -> Result<()> {
        let entry = Box::into_raw(Box::new(handler));
        let slot = &self.handlers[usize::from(index)];
        slot.compare_exchange(std::ptr::null_mut(), entry, AcqRel, Acquire).map(drop).map_err(
            |_| {
                // SAFETY: the entry was never shared.
                drop(unsafe { Box::from_raw(entry) });
                Error::invalid(format!("register: handler {index} is taken; choose another index"))
            },
        )
    }

    /// Runs the handler of a record. The thread is in handler context, and holds no lock.
    #[inline(always)]
    pub fn dispatch(&self, Arrival { record, class, channel, in_place }: Arrival) {
        // SAFETY: the record is whole and aligned, and ours until this returns.
        unsafe {
            let header = record.bytes.cast::<Header>().read();
            let args = record.bytes.add(size_of::<Header>()).cast();
            let args = std::slice::from_raw_parts(args, header.args());
            let offset = header.payload_offset();
            let payload = slice_from_raw_parts_mut(record.bytes.add(offset), record.len - offset);
            let mut token = Token::new(header, class);
            token.channel = channel.map(|channel| channel as u8);
            token.in_place = in_place;
            self.run(token, args, payload);
        }
    }

    /// The same for a record that is in parts.
    ///
    /// # Safety
    /// They are those of the token's header. The payload is aligned, and the handler's to write.
    #[inline(always)]
    pub(super) unsafe fn run(&self, mut token: Token, mut args: &[u32], mut payload: *mut [u8]) {
        let header = token.header;
        let entry = self.handlers[usize::from(header.handler())].load(Acquire);
        // SAFETY: entries live for ever.
        let Some(handler) = (unsafe { entry.as_ref() }) else {
            self.unregistered(header, token.class)
        };
        if header.names_endpoints() {
            (token.endpoints, args) = self.take_endpoints(header, args);
        }
        if header.kind() == Kind::Long as u8 {
            // SAFETY: a Long's record holds these in place of its payload.
            let [address, len] = unsafe { payload.cast::<[u64; 2]>().read() };
            payload = slice_from_raw_parts_mut(address as *mut u8, len as usize);
        }
        // SAFETY: the caller of `register` vouched for the function.
        let run = || unsafe {
            (handler.run)(handler.context, &mut token, args, payload.cast(), payload.len());
        };
        if let Err(panic) = catch_unwind(AssertUnwindSafe(run)) {
            self.handler_panicked(token.source(), &*panic);
        }
    }

    /// Splits a message's endpoints from its arguments. Only the target can tell whether its own exists.
    #[cold]
    #[inline(never)]
    fn take_endpoints<'a>(&self, header: Header, args: &'a [u32]) -> (Endpoints, &'a [u32]) {
        let (last, args) = args.split_last().expect("a record that names endpoints has them");
        let endpoints: Endpoints = bytemuck::cast(*last);
        if let Err(error) = self.transport.regions.check_endpoint("request", endpoints.target) {
            let source = header.source();
            self.transport.platform.fatal(&format!("rank {source} sent a bad {error}"));
        }
        (endpoints, args)
    }

    #[cold]
    fn unregistered(&self, header: Header, class: Class) -> ! {
        self.transport.platform.fatal(&format!(
            "{} from rank {} names unregistered handler {}; register it on every rank, with a \
             barrier, before the first message",
            match header.kind() {
                PEER_COMPLETION => "a peer completion",
                _ if class == Class::Request => "a request",
                _ => "a reply",
            },
            header.source(),
            header.handler(),
        ))
    }

    #[cold]
    fn handler_panicked(&self, source: Rank, panic: &(dyn std::any::Any + Send)) -> ! {
        let text = crate::error::panic_text(panic);
        self.transport
            .platform
            .fatal(&format!("the handler of a message from rank {source} panicked: {text}"))
    }
}
