//! The table of a client's handlers, and `gex_Token_t`.

use std::ffi::{CStr, c_int};
use std::sync::{Mutex, OnceLock, PoisonError};

use gasline_core::Rank;
use gasline_core::extension::Extension;
use gasline_core::extension::profile::{self, Arrived, Key, Place};
use gasline_core::raw::{Handler, Kind, MAX_ARGS, Runtime, Token};

use crate::abi::{Array, Flags, Out};
use crate::client::Client;
use crate::endpoint::Endpoint;
use crate::error::{Refusal, Status, bad_argument, runtime, status, valid};
use crate::recording::{self, CALLER, Caller};
use crate::strict::{self, Signature};
use crate::{c, sanitizer};

/// A `gex_AM_Fn_t`. Only the C code below knows how to call one.
pub type Function = unsafe extern "C" fn();

#[expect(improper_ctypes, reason = "to C a token is opaque")]
unsafe extern "C" {
    fn gaslinei_run_short(function: *const (), token: *mut Token, args: *const u32, count: usize);
    fn gaslinei_run_with_payload(
        function: *const (),
        token: *mut Token,
        args: *const u32,
        count: usize,
        payload: *mut u8,
        len: usize,
    );
}

const ANY_KIND: Flags = c::GEX_FLAG_AM_SHORT | c::GEX_FLAG_AM_MEDIUM | c::GEX_FLAG_AM_LONG;
const ANY_ROLE: Flags = c::GEX_FLAG_AM_REQUEST | c::GEX_FLAG_AM_REPLY;

/// A `gex_AM_Entry_t`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Entry {
    pub index: u8,
    pub function: Option<Function>,
    pub flags: Flags,
    pub args: u32,
    data: usize,
    name: usize,
}
layout!(Entry = 40, function @ 8, flags @ 16, args @ 20, data @ 24, name @ 32);

static ENTRIES: [OnceLock<Entry>; 256] = [const { OnceLock::new() }; 256];

impl Entry {
    pub fn for_any_message(index: u8, function: Option<Function>) -> Self {
        Self { index, function, flags: ANY_KIND | ANY_ROLE, args: 0, data: 0, name: 0 }
    }

    pub fn at(index: u8) -> Option<&'static Self> {
        ENTRIES[usize::from(index)].get()
    }

    /// Whether it is of the kind that GASNet-1 registers, which says nothing of its messages.
    pub fn takes_any_message(&self) -> bool {
        self.flags & ANY_KIND == ANY_KIND
    }

    /// The name that the client gave it, or else its index.
    pub fn name(&self) -> String {
        match self.name {
            0 => format!("handler {}", self.index),
            // SAFETY: the client keeps the name, as the specification asks.
            name => unsafe { CStr::from_ptr(name as _) }.to_string_lossy().into(),
        }
    }

    fn fault(&self) -> Option<String> {
        Some(match *self {
            Self { index: 1.., .. } if u32::from(self.index) < c::GEX_AM_INDEX_BASE => {
                format!("has index {}; give 0, or {} to 255", self.index, c::GEX_AM_INDEX_BASE)
            }
            Self { function: None, .. } => "has no function".into(),
            Self { args, .. } if args as usize > MAX_ARGS => {
                format!("has {args} arguments, over the limit of {MAX_ARGS}")
            }
            Self { flags, .. } if flags & ANY_KIND == 0 || flags & ANY_ROLE == 0 => {
                "needs one of GEX_FLAG_AM_{SHORT,MEDIUM,LONG,MEDLONG} and one of \
                 GEX_FLAG_AM_{REQUEST,REPLY,REQREP}"
                    .into()
            }
            _ => return None,
        })
    }
}

/// Calls a client's handler with the arguments that the message has, as GASNet-1 requires.
///
/// # Safety
/// `function` takes those arguments.
unsafe fn run(function: *const (), token: &mut Token, args: &[u32], payload: *mut u8, len: usize) {
    let count = args.len();
    let args = args.as_ptr();
    // SAFETY: the caller's promise.
    unsafe {
        match token.kind() {
            Kind::Short => gaslinei_run_short(function, token, args, count),
            _ => gaslinei_run_with_payload(function, token, args, count, payload, len),
        }
    }
}

/// The same, where something is [looking on](crate::recording).
unsafe fn run_observed(
    function: *const (),
    token: &mut Token,
    args: &[u32],
    payload: *mut u8,
    len: usize,
) {
    let index = token.handler();
    let name = || Entry::at(index).map(Entry::name).unwrap_or_default();
    let _run = profile::is_recording().then(|| {
        let key = Key { place: Place::of_function(function.addr()), name: index.into() };
        let message = Arrived { source: token.source(), bytes: len };
        profile::run(key, profile::Kind::Handler, name, Some(message))
    });
    // The line that the thread's own code has given is not the handler's.
    let outer = CALLER.replace(Caller::NONE);
    if strict::is_on() {
        Signature::check_arrived(token, args.len());
    }
    let outside = sanitizer::is_present().then(sanitizer::leave);
    // SAFETY: the caller's promise.
    unsafe { run(function, token, args, payload, len) };
    drop(outside);
    if strict::is_on() {
        strict::check_none_left(name);
    }
    CALLER.set(outer);
}

/// Registers all of `table` or none of it, and fills in the indices that are 0.
pub fn register(runtime: &Runtime, table: &mut [Entry]) -> Result<(), Refusal> {
    static REGISTERING: Mutex<()> = Mutex::new(());
    let _alone = REGISTERING.lock().unwrap_or_else(PoisonError::into_inner);

    let mut taken = ENTRIES.each_ref().map(|entry| entry.get().is_some());
    for (place, entry) in table.iter().enumerate() {
        let index = usize::from(entry.index);
        let clashes = index != 0 && std::mem::replace(&mut taken[index], true);
        let clash = || clashes.then(|| format!("has index {index}, which is taken already"));
        if let Some(fault) = entry.fault().or_else(clash) {
            return Err(bad_argument(format!("entry {place} {fault}")));
        }
    }
    let mut free: Vec<u8> = (c::GEX_AM_INDEX_BASE as u8..=u8::MAX).collect();
    free.retain(|index| !taken[usize::from(*index)]);
    let wanted = table.iter().filter(|entry| entry.index == 0).count();
    if wanted > free.len() {
        let cause = format!("{wanted} handlers need an index, but only {} are free", free.len());
        return Err(Refusal(c::GASNET_ERR_RESOURCE, cause));
    }

    let run = if recording::is_observed() { run_observed } else { run };
    for entry in table {
        if entry.index == 0 {
            entry.index = free.pop().expect("there are enough");
        }
        ENTRIES[usize::from(entry.index)].get_or_init(|| *entry);
        let context = entry.function.map_or(std::ptr::null(), |function| function as *const ());
        // SAFETY: the client vouches that its handler suits the messages that it sends there.
        unsafe { runtime.register_unrecorded(entry.index, Handler { run, context }) }?;
    }
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn gex_EP_RegisterHandlers(
    endpoint: Option<&Endpoint>,
    mut table: Array<Entry>,
    count: usize,
) -> Status {
    const CALL: &str = "gex_EP_RegisterHandlers";
    status(CALL, || match valid(CALL, endpoint).index {
        0 => register(runtime(CALL), table.get_mut(count)),
        index => Err(bad_argument(format!(
            "endpoint {index} runs the handlers of endpoint 0; register them there"
        ))),
    })
}

#[repr(C)]
struct TokenInfo {
    source: Rank,
    endpoint: Option<&'static Endpoint>,
    entry: Option<&'static Entry>,
    is_request: c_int,
    is_long: c_int,
}
layout!(TokenInfo = 32, endpoint @ 8, entry @ 16, is_request @ 24, is_long @ 28);

#[unsafe(no_mangle)]
extern "C" fn gex_Token_Info(token: Option<&Token>, out: Out<TokenInfo>, _mask: u32) -> u32 {
    const CALL: &str = "gex_Token_Info";
    let token = valid(CALL, token);
    out.set(TokenInfo {
        source: token.source(),
        endpoint: Client::get(CALL)
            .endpoints
            .get(usize::from(token.endpoint()))
            .and_then(OnceLock::get),
        entry: Entry::at(token.handler()),
        is_request: token.is_request().into(),
        is_long: (token.kind() == Kind::Long).into(),
    });
    c::GEX_TI_ALL
}
