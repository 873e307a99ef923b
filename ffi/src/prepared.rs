//! `gex_AM_SrcDesc_t`: active messages with negotiated payloads.

use std::cell::{Cell, UnsafeCell};
use std::ffi::c_int;
use std::mem::MaybeUninit;

use gasline_core::Rank;
use gasline_core::raw::{EndpointPair, Kind, Message, Negotiated, Negotiation, Recipient, Token};

use crate::abi::Flags;
use crate::am::{Args, Sending, requester, send_long, target};
use crate::error::{OrFail, Status, fail, no_flags, runtime, status, valid};
use crate::event::{LocalOption, mode};
use crate::recording;
use crate::team::Tm;

struct Draft {
    /// A token lasts until its handler returns, and the client commits or cancels before that.
    message: Negotiated<'static>,
    args: usize,
    local: LocalOption,
    kind: Kind,
    is_request: bool,
    to: EndpointPair,
    /// The call that must follow.
    commit: &'static str,
}

impl Draft {
    #[cold]
    fn refuse(&self, len: usize, args: usize) -> ! {
        let size = self.message.buffer().len();
        let given = format!("{len} bytes and {args} arguments were given");
        let prepared = format!("{size} bytes and {} arguments were prepared", self.args);
        fail(self.commit, format_args!("{given}, but {prepared}"))
    }
}

/// A descriptor. It has no destructor, so a thread may end the job while it holds one.
struct Source {
    buffer: Cell<*mut [u8]>,
    /// Whether it has a draft that no call is using.
    is_open: Cell<bool>,
    draft: UnsafeCell<MaybeUninit<Draft>>,
}

thread_local! {
    /// A thread prepares one message at a time. But the commit of a request may run a handler, which may
    /// prepare a reply. So it has a descriptor for requests, and then one for replies.
    static SOURCES: [Source; 2] = const { [Source::CLOSED; 2] };
}

impl Source {
    #[expect(clippy::declare_interior_mutable_const, reason = "it only initialises")]
    const CLOSED: Self = Self {
        buffer: Cell::new(std::ptr::slice_from_raw_parts_mut(std::ptr::null_mut(), 0)),
        is_open: Cell::new(false),
        draft: UnsafeCell::new(MaybeUninit::uninit()),
    };

    /// Closes it, and gives the caller its draft.
    #[inline]
    fn close(&self, call: &str) -> *mut Draft {
        let is_own = SOURCES.with(|own| own.as_ptr_range().contains(&std::ptr::from_ref(self)));
        if !(is_own && self.is_open.replace(false)) {
            fail(call, "this thread has not prepared that message, or has used it");
        }
        self.draft.get().cast()
    }
}

/// The arguments that every Prepare call has.
struct Wish {
    buffer: *mut u8,
    least: usize,
    most: usize,
    local: LocalOption,
    flags: Flags,
    args: u32,
}

impl Wish {
    #[inline(always)]
    fn prepare(
        self,
        calls: Calls,
        to: Recipient<'static>,
        ends: EndpointPair,
        kind: Kind,
    ) -> *const Source {
        let _inside = recording::enter(calls.prepare, recording::Kind::Message);
        let Self { buffer, least, most, local, flags, args } = self;
        let args = args as usize;
        let is_reply = matches!(to, Recipient::Requester(_));
        let mut negotiation = Negotiation::new(kind, args, least..=most);
        negotiation.buffer = buffer;
        negotiation.mode = mode(flags);
        let negotiated = runtime(calls.prepare).negotiate(to, negotiation);
        let Some(message) = negotiated.unless_blocked(calls.prepare) else {
            return std::ptr::null();
        };
        let local = if buffer.is_null() { LocalOption::NOW } else { local };
        let source = SOURCES.with(|own| &raw const own[usize::from(is_reply)]);
        // SAFETY: it is this thread's, and has no draft: the runtime refuses a thread a second message
        // of a class until the commit of the first has returned.
        unsafe {
            (*source).buffer.set(message.buffer());
            (*source).is_open.set(true);
            let draft = Draft {
                message,
                args,
                local,
                kind,
                is_request: !is_reply,
                to: ends,
                commit: calls.commit,
            };
            (*source).draft.get().cast::<Draft>().write(draft);
        }
        source
    }
}

/// The names of a pair of C calls.
#[derive(Clone, Copy)]
struct Calls {
    prepare: &'static str,
    commit: &'static str,
}

/// Defines the two Prepare calls of one kind. A Long's has one more argument, which is a hint.
macro_rules! prepare {
    ($kind:ident, $request:ident, $reply:ident $(, $hint:ident)?) => {
        #[unsafe(no_mangle)]
        extern "C" fn $request(
            tm: Option<&Tm>,
            rank: Rank,
            buffer: *mut u8,
            least: usize,
            most: usize,
            $($hint: usize,)?
            local: LocalOption,
            flags: Flags,
            args: u32,
        ) -> *const Source {
            let commit = concat!("gex_AM_CommitRequest", stringify!($kind));
            let calls = Calls { prepare: stringify!($request), commit };
            runtime(calls.prepare);
            let ends = target(calls.prepare, tm, rank);
            let to = Recipient::Pair(ends);
            Wish { buffer, least, most, local, flags, args }.prepare(calls, to, ends, Kind::$kind)
        }

        #[unsafe(no_mangle)]
        extern "C" fn $reply(
            token: Option<&'static mut Token>,
            buffer: *mut u8,
            least: usize,
            most: usize,
            $($hint: usize,)?
            local: LocalOption,
            flags: Flags,
            args: u32,
        ) -> *const Source {
            let commit = concat!("gex_AM_CommitReply", stringify!($kind));
            let calls = Calls { prepare: stringify!($reply), commit };
            let token = valid(calls.prepare, token);
            let ends = requester(token);
            let to = Recipient::Requester(token);
            Wish { buffer, least, most, local, flags, args }.prepare(calls, to, ends, Kind::$kind)
        }
    };
}
prepare!(Medium, gex_AM_PrepareRequestMedium, gex_AM_PrepareReplyMedium);
prepare!(Long, gex_AM_PrepareRequestLong, gex_AM_PrepareReplyLong, _destination);

queries! { source: Source;
    gex_AM_SrcDescAddr -> *mut u8 = source.buffer.get().cast();
    gex_AM_SrcDescSize -> usize = source.buffer.get().len();
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_cancel(source: Option<&Source>, flags: Flags) -> Status {
    const CALL: &str = "gex_AM_Cancel";
    status(CALL, || {
        no_flags(flags)?;
        // SAFETY: the descriptor has given up its draft.
        unsafe { valid(CALL, source).close(CALL).drop_in_place() };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_commit(
    source: Option<&Source>,
    handler: u8,
    len: usize,
    address: usize,
    flags: Flags,
    args: Args,
    count: usize,
) -> c_int {
    let source = valid("gex_AM_Commit", source);
    // SAFETY: the descriptor has given up its draft.
    let draft = unsafe { &mut *source.close("gex_AM_Commit") };
    if len > draft.message.buffer().len() || count != draft.args {
        draft.refuse(len, count);
    }
    let args = args.get(count);
    let Draft { kind, is_request, to, local, commit, .. } = *draft;
    // SAFETY: the buffer has that many bytes, and they are looked at only before they are sent.
    let payload = Some(unsafe { std::slice::from_raw_parts(draft.message.buffer().cast(), len) });
    let sending =
        Sending { message: Message { handler, args, payload }, kind, is_request, to, local, flags };
    let refused = sending.by(
        commit,
        #[inline(always)]
        || {
            send_long(
                commit,
                local,
                #[inline(always)]
                // SAFETY: the client keeps its buffer until local completion.
                |local| unsafe {
                    draft.message.commit(handler, args, len, address, local, mode(flags))
                },
            )
        },
    );
    // A message that has been sent holds nothing that needs to be dropped.
    source.is_open.set(refused != 0);
    refused
}
