//! How a C call fails: with a code where the specification has one, and otherwise by ending the job.

use std::ffi::{CStr, c_char, c_int};
use std::fmt::Display;
use std::io::Write;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use gasline_core::Error;
use gasline_core::extension::profile::Site;
use gasline_core::raw::Runtime;

use crate::{c, recording, sanitizer};

/// `GASNET_OK` or a `GASNET_ERR_*`.
pub type Status = u32;

/// The name of a C call: one of ours, or the `__func__` of an inline one.
pub trait Call: Display + Copy {
    /// Where the name is, which tells it from others at less cost than reading it.
    fn address(self) -> usize;

    /// Notes where it is made, if it knows. The headers do that for the others.
    fn mark(self) {}
}

impl Call for &str {
    fn address(self) -> usize {
        self.as_ptr().addr()
    }
}

static VERBOSE: AtomicBool = AtomicBool::new(true);

unsafe extern "C" {
    safe fn gaslinei_debug_failure();
}

/// Ends the job.
#[cold]
pub fn fail(call: impl Call, cause: impl Display) -> ! {
    call.mark();
    match recording::current_place() {
        Some(place) => end(&format!("{call} at {place}: {cause}")),
        None => end(&format!("{call}: {cause}")),
    }
}

/// The same, for the fault of an earlier call.
pub fn fail_at(site: Option<&Site>, cause: impl Display) -> ! {
    match site {
        Some(site) => end(&format!("{} at {}: {cause}", site.name, site.place())),
        None => end(&cause.to_string()),
    }
}

fn end(message: &str) -> ! {
    gaslinei_debug_failure();
    match Runtime::current() {
        Some(runtime) => runtime.fatal(message),
        None => {
            say(message);
            std::process::exit(1)
        }
    }
}

pub fn say(message: &str) {
    let rank = Runtime::current().map(|runtime| format!("rank {}: ", runtime.rank()));
    let line = format!("gasline: {}{message}\n", rank.unwrap_or_default());
    // With standard error closed there is nobody to tell.
    let _ = std::io::stderr().write_all(line.as_bytes());
}

/// Why a call returns an error.
pub struct Refusal(pub Status, pub String);

pub fn bad_argument(cause: impl Into<String>) -> Refusal {
    Refusal(c::GASNET_ERR_BAD_ARG, cause.into())
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        let lacks_resource = matches!(error, Error::Resource(_));
        let status = if lacks_resource { c::GASNET_ERR_RESOURCE } else { c::GASNET_ERR_BAD_ARG };
        Self(status, cause_of(error))
    }
}

/// Runs the body of a call that returns a status.
pub fn status(call: &str, body: impl FnOnce() -> Result<(), Refusal>) -> Status {
    let _inside = sanitizer::enter();
    let Err(Refusal(status, cause)) = body() else { return c::GASNET_OK };
    if VERBOSE.load(Relaxed) {
        say(&format!("{call}: {cause}"));
    }
    status
}

pub fn no_flags(flags: u32) -> Result<(), Refusal> {
    if flags == 0 { Ok(()) } else { Err(bad_argument(format!("flags is {flags:#x}; give 0"))) }
}

/// The message, less the runtime's own name for the call.
fn cause_of(error: Error) -> String {
    let message = error.to_string();
    match error {
        Error::RankOutOfRange { call, .. }
        | Error::OutsideSegment { call, .. }
        | Error::NoSegment { call, .. }
        | Error::PayloadTooLarge { call, .. }
        | Error::TooManyArguments { call, .. }
        | Error::InHandler { call }
        | Error::WhilePrepared { call } => message.replacen(&format!("{call}: "), "", 1),
        _ => message,
    }
}

#[cold]
pub fn fail_with(call: impl Call, error: Error) -> ! {
    fail(call, cause_of(error))
}

pub trait OrFail<T> {
    /// The value; or else the job ends.
    fn or_fail(self, call: impl Call) -> T;

    /// The same, but `None` if the call did nothing because it would have blocked.
    fn unless_blocked(self, call: impl Call) -> Option<T>;
}

impl<T> OrFail<T> for gasline_core::Result<T> {
    #[inline(always)]
    fn or_fail(self, call: impl Call) -> T {
        self.unwrap_or_else(|error| fail_with(call, error))
    }

    #[inline(always)]
    fn unless_blocked(self, call: impl Call) -> Option<T> {
        match self {
            Ok(value) => Some(value),
            Err(Error::WouldBlock) => None,
            Err(error) => fail_with(call, error),
        }
    }
}

/// An object whose handle must not be the invalid one.
#[inline(always)]
pub fn valid<T>(call: impl Call, object: Option<T>) -> T {
    object.unwrap_or_else(|| fail(call, "the handle is null; give one that the library made"))
}

/// The runtime; or else the process ends, since the job has not started.
#[inline(always)]
pub fn runtime(call: impl Call) -> &'static Runtime {
    Runtime::current().unwrap_or_else(|| fail(call, "call gex_Client_Init or gasnet_init first"))
}

#[unsafe(no_mangle)]
extern "C" fn gex_System_GetVerboseErrors() -> c_int {
    VERBOSE.load(Relaxed).into()
}

#[unsafe(no_mangle)]
extern "C" fn gex_System_SetVerboseErrors(enable: c_int) {
    VERBOSE.store(enable != 0, Relaxed);
}

fn describe(status: Status) -> (&'static CStr, &'static CStr) {
    match status {
        c::GASNET_OK => (c"GASNET_OK", c"no error"),
        c::GASNET_ERR_NOT_INIT => (c"GASNET_ERR_NOT_INIT", c"start-up calls are out of order"),
        c::GASNET_ERR_RESOURCE => (c"GASNET_ERR_RESOURCE", c"a resource is not available"),
        c::GASNET_ERR_BAD_ARG => (c"GASNET_ERR_BAD_ARG", c"an argument is not valid"),
        c::GASNET_ERR_NOT_READY => (c"GASNET_ERR_NOT_READY", c"the operation is not complete"),
        c::GASNET_ERR_BARRIER_MISMATCH => {
            (c"GASNET_ERR_BARRIER_MISMATCH", c"the barrier's names do not match")
        }
        _ => (c"*unknown*", c"not an error code of GASNet"),
    }
}

#[unsafe(no_mangle)]
extern "C" fn gasnet_ErrorName(status: Status) -> *const c_char {
    describe(status).0.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn gasnet_ErrorDesc(status: Status) -> *const c_char {
    describe(status).1.as_ptr()
}
