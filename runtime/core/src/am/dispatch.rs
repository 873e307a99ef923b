//! Running handlers.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use gasline_pshm::{Class, InPlaceReply};

use super::ActiveMessages;
use crate::memory::Endpoint;
use crate::transport::Arrival;
use crate::transport::record::{Endpoints, Header, Kind, PEER_COMPLETION};
use crate::{Error, Rank, Result, diagnostics};

/// Handles one message. For a Short, `payload` is not to be read.
pub type HandlerFn =
    unsafe fn(context: *const (), token: &mut Token, args: &[u32], payload: *mut u8, len: usize);

/// A function, and the first argument that it is given.
#[derive(Debug, Clone, Copy)]
pub struct Handler {
    /// The function. If it panics, the job ends.
    pub run: HandlerFn,
    /// Its own data.
    pub context: *const (),
}

impl Handler {
    /// The same handler inside a span. It is chosen at registration, so dispatch tests nothing.
    fn timed(self) -> Self {
        unsafe fn run(
            inner: *const (),
            token: &mut Token,
            args: &[u32],
            payload: *mut u8,
            len: usize,
        ) {
            let (handler, source) = (token.handler(), token.source());
            let message = if token.is_request() { "request" } else { "reply" };
            let _scope = diagnostics::scope(|| {
                tracing::trace_span!("handler", message, handler, source, len)
            });
            // SAFETY: the context is the handler that is leaked below.
            unsafe {
                let inner = inner.cast::<Handler>().read();
                (inner.run)(inner.context, token, args, payload, len);
            }
        }
        Self { run, context: Box::into_raw(Box::new(self)).cast_const().cast() }
    }
}

/// The message that a handler is handling.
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
        let (handler, rank) = (self.handler(), self.source());
        match self.class {
            _ if self.may_reply => Ok(()),
            Class::Request => Err(Error::SecondReply { handler, rank }),
            _ => Err(Error::ReplyToReply { handler }),
        }
    }
}

impl ActiveMessages {
    /// # Safety
    /// For the rest of the process, any threads may call it at once, with what any rank sends it.
    pub unsafe fn register(&self, index: u8, handler: Handler) -> Result<()> {
        let handler = if diagnostics::is_tracing() { handler.timed() } else { handler };
        let entry = Box::into_raw(Box::new(handler));
        let slot = &self.handlers[usize::from(index)];
        slot.compare_exchange(std::ptr::null_mut(), entry, AcqRel, Acquire).map(drop).map_err(
            |_| {
                // SAFETY: the entry was never shared.
                drop(unsafe { Box::from_raw(entry) });
                Error::Invalid(format!("register: handler {index} is taken; choose another index"))
            },
        )
    }

    /// Runs the handler of a message. The thread is in handler context, and holds no lock.
    #[inline(always)]
    pub fn dispatch(&self, Arrival { record, class, channel, in_place }: Arrival) {
        let is_request = class == Class::Request;
        // SAFETY: the record is whole and aligned, and ours until this returns. Table entries live
        // for ever, and `register`'s caller vouched for the function.
        unsafe {
            let header = record.bytes.cast::<Header>().read();
            let Some(handler) = self.handlers[usize::from(header.handler())].load(Acquire).as_ref()
            else {
                self.unregistered(header, is_request)
            };
            let args = record.bytes.add(size_of::<Header>()).cast();
            let mut args = std::slice::from_raw_parts(args, header.args());
            let mut endpoints = Endpoints::FIRST;
            if header.names_endpoints() {
                (endpoints, args) = self.take_endpoints(header, args);
            }
            let offset = header.payload_offset();
            let (mut payload, mut len) = (record.bytes.add(offset), record.len - offset);
            if header.kind() == Kind::Long as u8 {
                let place = payload.cast::<[u64; 2]>().read();
                (payload, len) = (place[0] as *mut u8, place[1] as usize);
            }
            let channel = channel.map(|channel| channel as u8);
            let mut token =
                Token { header, class, may_reply: is_request, endpoints, channel, in_place };
            let run = || (handler.run)(handler.context, &mut token, args, payload, len);
            if let Err(panic) = catch_unwind(AssertUnwindSafe(run)) {
                self.handler_panicked(token.source(), &*panic);
            }
        }
    }

    /// Splits a message's endpoints from its arguments. Only the target can tell whether its own exists.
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
    fn unregistered(&self, header: Header, is_request: bool) -> ! {
        self.transport.platform.fatal(&format!(
            "{} from rank {} names unregistered handler {}; register it on every rank, with a \
             barrier, before the first message",
            match header.kind() {
                PEER_COMPLETION => "a peer completion",
                _ if is_request => "a request",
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
