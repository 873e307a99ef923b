//! `gex_AM_SrcDesc_t`: active messages with negotiated payloads.

use std::cell::Cell;
use std::ffi::c_int;
use std::mem::ManuallyDrop;

use gasline::raw::{MAX_LONG, MAX_MEDIUM, Message, Mode, Prepared, Token};
use gasline::{Error, Rank};

use crate::abi::{Array, Flags};
use crate::am::{after_request, send_long, target};
use crate::error::{OrFail, Status, fail, no_flags, runtime, status, valid};
use crate::event::{Handle, LocalOption, mode};
use crate::team::Tm;

/// A token lasts until its handler returns, and the client commits or cancels before that.
enum To {
    Rank(Rank),
    Token(&'static mut Token),
}

enum Plan {
    /// A Medium that has its room.
    Reserved(Prepared<'static>),
    /// An ordinary send at the commit, from the client's buffer or from this one.
    Later { to: To, _buffer: Vec<u128> },
}

struct Draft {
    plan: Plan,
    /// Where it goes, if it is a request.
    target: Option<Rank>,
    is_long: bool,
    args: usize,
    local: LocalOption,
    /// The call that must follow.
    commit: &'static str,
}

/// A thread prepares one message at a time, so each has one descriptor.
struct Source {
    address: Cell<*mut u8>,
    size: Cell<usize>,
    /// With no destructor, a thread may end the job while it holds one.
    draft: Cell<ManuallyDrop<Option<Draft>>>,
}

thread_local! {
    static SOURCE: Source = const {
        Source {
            address: Cell::new(std::ptr::null_mut()),
            size: Cell::new(0),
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
    fn prepare(self, [call, commit]: [&'static str; 2], to: To, is_long: bool) -> *const Source {
        let Self { buffer, least, most, local, flags, args } = self;
        let (runtime, args, mode) = (runtime(call), args as usize, mode(flags));
        let target = if let To::Rank(rank) = to { Some(rank) } else { None };
        let (plan, ours, size) = if !is_long && (buffer.is_null() || mode == Mode::Immediate) {
            let prepared = match to {
                To::Rank(rank) => runtime.prepare_request(rank, args, (least, most), mode),
                To::Token(token) => runtime.prepare_reply(token, args, (least, most), mode),
            };
            let Some(mut prepared) = prepared.unless_blocked(call) else { return std::ptr::null() };
            let (address, size) = (prepared.payload().as_mut_ptr(), prepared.payload().len());
            (Plan::Reserved(prepared), address, size)
        } else {
            let limit = if is_long && !buffer.is_null() { MAX_LONG } else { MAX_MEDIUM };
            if least > limit {
                Err(Error::PayloadTooLarge { call, len: least, limit }).or_fail(call)
            } else if least > most {
                fail(
                    call,
                    format_args!("the least payload, {least} bytes, is above the most, {most}"),
                );
            }
            let size = most.min(limit);
            let mut words = vec![0; if buffer.is_null() { size.div_ceil(16) } else { 0 }];
            let address = words.as_mut_ptr().cast();
            (Plan::Later { to, _buffer: words }, address, size)
        };
        SOURCE.with(|source| {
            source.address.set(if buffer.is_null() { ours } else { buffer });
            source.size.set(size);
            let local = if buffer.is_null() { LocalOption::NOW } else { local };
            if source.replace(Some(Draft { plan, target, is_long, args, local, commit })).is_some()
            {
                Err(Error::WhilePrepared { call }).or_fail(call)
            }
            std::ptr::from_ref(source)
        })
    }
}

/// Defines the two Prepare calls of one kind. A Long's has one more argument, which is a hint.
macro_rules! prepare {
    ($kind:literal, $request:ident, $reply:ident, $is_long:literal $(, $hint:ident)?) => {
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
            let calls = [stringify!($request), concat!("gex_AM_CommitRequest", $kind)];
            let to = To::Rank(target(calls[0], tm, rank));
            Wish { buffer, least, most, local, flags, args }.prepare(calls, to, $is_long)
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
            let calls = [stringify!($reply), concat!("gex_AM_CommitReply", $kind)];
            let to = To::Token(valid(calls[0], token));
            Wish { buffer, least, most, local, flags, args }.prepare(calls, to, $is_long)
        }
    };
}
prepare!("Medium", gex_AM_PrepareRequestMedium, gex_AM_PrepareReplyMedium, false);
prepare!("Long", gex_AM_PrepareRequestLong, gex_AM_PrepareReplyLong, true, _destination);

queries! { source: Source;
    gex_AM_SrcDescAddr -> *mut u8 = source.address.get();
    gex_AM_SrcDescSize -> usize = source.size.get();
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
    // Sending may run a handler, which may prepare a reply: so the descriptor is emptied first.
    let source = valid("gex_AM_Commit", source);
    let mut draft = source.take("gex_AM_Commit");
    let (call, mode, args) = (draft.commit, mode(flags), args.get(count));
    let (from, size) = (source.address.get(), source.size.get());
    if len > size || count != draft.args {
        let prepared = format!("{size} bytes and {} arguments were prepared", draft.args);
        fail(call, format_args!("{len} bytes and {count} arguments were given, but {prepared}"));
    }
    let refused = match draft.plan {
        Plan::Reserved(ref prepared) if mode == Mode::Immediate && !prepared.has_room() => 1,
        Plan::Reserved(mut prepared) => {
            let room = prepared.payload().as_mut_ptr();
            if room != from {
                // SAFETY: the client's buffer and the room both have `size` bytes.
                unsafe { room.copy_from_nonoverlapping(from, len) };
            }
            draft.local.report(Handle::DONE);
            prepared.commit(handler, args, len).or_fail(call);
            draft.target.inspect(|rank| after_request(call, *rank, mode));
            return 0;
        }
        Plan::Later { ref mut to, .. } => {
            // SAFETY: the buffer has `size` bytes.
            let payload = Some(unsafe { std::slice::from_raw_parts(from, len) });
            let (runtime, message) = (runtime(call), Message { handler, args, payload });
            // SAFETY: the client keeps its buffer until local completion; with ours that is now.
            send_long(call, draft.local, |local| unsafe {
                match (to, draft.is_long) {
                    (To::Rank(rank), false) => runtime.request(*rank, message, mode),
                    (To::Token(token), false) => runtime.reply(token, message, mode),
                    (To::Rank(rank), true) => {
                        runtime.request_long(*rank, message, address, local, mode)
                    }
                    (To::Token(token), true) => {
                        runtime.reply_long(token, message, address, local, mode)
                    }
                }
            })
        }
    };
    if refused != 0 {
        source.address.set(from);
        source.size.set(size);
        source.replace(Some(draft));
    } else if let Some(rank) = draft.target {
        after_request(call, rank, mode);
    }
    refused
}
