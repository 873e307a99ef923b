//! `gex_AM_SrcDesc_t`: active messages with negotiated payloads.

use std::cell::Cell;
use std::ffi::c_int;
use std::mem::ManuallyDrop;

use gasline_core::raw::{Kind, Negotiated, Negotiation, Recipient, Token};
use gasline_core::{Error, Rank};

use crate::abi::{Array, Flags};
use crate::am::{send_long, target};
use crate::error::{OrFail, Status, fail, no_flags, runtime, status, valid};
use crate::event::{LocalOption, mode};
use crate::sanitizer;
use crate::team::Tm;

struct Draft {
    /// A token lasts until its handler returns, and the client commits or cancels before that.
    message: Negotiated<'static>,
    args: usize,
    local: LocalOption,
    /// The call that must follow.
    commit: &'static str,
}

/// A thread prepares one message at a time, so each has one descriptor.
struct Source {
    buffer: Cell<*mut [u8]>,
    /// With no destructor, a thread may end the job while it holds one.
    draft: Cell<ManuallyDrop<Option<Draft>>>,
}

thread_local! {
    static SOURCE: Source = const {
        Source {
            buffer: Cell::new(std::ptr::slice_from_raw_parts_mut(std::ptr::null_mut(), 0)),
            draft: Cell::new(ManuallyDrop::new(None)),
        }
    };
}

impl Source {
    fn replace(&self, draft: Option<Draft>) -> Option<Draft> {
        ManuallyDrop::into_inner(self.draft.replace(ManuallyDrop::new(draft)))
    }

    fn take(&self, call: &str) -> Draft {
        let own = SOURCE.with(|own| std::ptr::eq(own, self));
        (own.then(|| self.replace(None)).flatten()).unwrap_or_else(|| {
            fail(call, "this thread has not prepared that message, or has used it")
        })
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
        [call, commit]: [&'static str; 2],
        to: Recipient<'static>,
        kind: Kind,
    ) -> *const Source {
        let _inside = sanitizer::enter();
        let Self { buffer, least, most, local, flags, args } = self;
        let args = args as usize;
        let mut negotiation = Negotiation::new(kind, args, least..=most);
        (negotiation.buffer, negotiation.mode) = (buffer, mode(flags));
        let Some(message) = runtime(call).negotiate(to, negotiation).unless_blocked(call) else {
            return std::ptr::null();
        };
        SOURCE.with(|source| {
            source.buffer.set(message.buffer());
            let local = if buffer.is_null() { LocalOption::NOW } else { local };
            if source.replace(Some(Draft { message, args, local, commit })).is_some() {
                Err(Error::WhilePrepared { call }).or_fail(call)
            }
            std::ptr::from_ref(source)
        })
    }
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
            let calls = [stringify!($request), concat!("gex_AM_CommitRequest", stringify!($kind))];
            let to = Recipient::Pair(target(calls[0], tm, rank));
            Wish { buffer, least, most, local, flags, args }.prepare(calls, to, Kind::$kind)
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
            let calls = [stringify!($reply), concat!("gex_AM_CommitReply", stringify!($kind))];
            let to = Recipient::Requester(valid(calls[0], token));
            Wish { buffer, least, most, local, flags, args }.prepare(calls, to, Kind::$kind)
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
    status(CALL, || no_flags(flags).map(|()| drop(valid(CALL, source).take(CALL))))
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_commit(
    source: Option<&Source>,
    handler: u8,
    len: usize,
    address: usize,
    flags: Flags,
    args: Array<u32>,
    count: usize,
) -> c_int {
    let _inside = sanitizer::enter();
    // Sending may run a handler, which may prepare a reply: so the descriptor is emptied first.
    let source = valid("gex_AM_Commit", source);
    let mut draft = source.take("gex_AM_Commit");
    let (call, mode, args) = (draft.commit, mode(flags), args.get(count));
    let size = draft.message.buffer().len();
    if len > size || count != draft.args {
        let prepared = format!("{size} bytes and {} arguments were prepared", draft.args);
        fail(call, format_args!("{len} bytes and {count} arguments were given, but {prepared}"));
    }
    // SAFETY: the client keeps its buffer until local completion.
    let refused = send_long(call, draft.local, |local| unsafe {
        draft.message.commit(handler, args, len, address, local, mode)
    });
    if refused != 0 {
        source.buffer.set(draft.message.buffer());
        source.replace(Some(draft));
    }
    refused
}
