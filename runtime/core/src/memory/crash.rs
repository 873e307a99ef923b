//! What a rank does as it crashes: it names the peer whose address was bad, or else trims its core file.
//!
//! The handler runs once for each signal. It then puts back what the program had, which gets the
//! same signal. It is installed only in a job that needs it.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use nix::sys::resource::{Resource, getrlimit};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, raise, sigaction};

use crate::Rank;

/// The processor raises these, and does so again if the handler returns.
const FAULTS: [Signal; 4] = [Signal::SIGSEGV, Signal::SIGBUS, Signal::SIGILL, Signal::SIGFPE];
const OTHER_DUMPS: [Signal; 3] = [Signal::SIGABRT, Signal::SIGQUIT, Signal::SIGXCPU];

/// By signal number.
static PREVIOUS: [OnceLock<SigAction>; 32] = [const { OnceLock::new() }; _];
static END_JOB: OnceLock<fn(&str) -> !> = OnceLock::new();

thread_local! {
    /// The rank whose operation this thread is serving, and the operation's name.
    static SERVING: Cell<Option<(Rank, &'static str)>> = const { Cell::new(None) };
}

/// Runs `serve`, which touches addresses that `source` gave and that nothing has checked.
#[inline(always)]
pub(crate) fn on_behalf_of<T>(source: Rank, what: &'static str, serve: impl FnOnce() -> T) -> T {
    SERVING.set(Some((source, what)));
    let result = serve();
    SERVING.set(None);
    result
}

/// Has a fault in [`on_behalf_of`] call `end_job`, which must take no lock of the transport.
pub(crate) fn report_bad_addresses(end_job: fn(&str) -> !) {
    END_JOB.get_or_init(|| end_job);
    [Signal::SIGSEGV, Signal::SIGBUS].into_iter().for_each(catch);
}

/// Has a core file hold the pages of this rank's segments that are in use, if there can be one.
pub(crate) fn dump_used_pages() {
    if getrlimit(Resource::RLIMIT_CORE).is_ok_and(|(limit, _)| limit > 0) {
        FAULTS.into_iter().chain(OTHER_DUMPS).for_each(catch);
    }
}

fn catch(signal: Signal) {
    let flags = SaFlags::SA_SIGINFO | SaFlags::SA_ONSTACK;
    let ours = SigAction::new(SigHandler::SigAction(on_crash), flags, SigSet::empty());
    // SAFETY: the handler is safe wherever a thread can crash, and the program's own is put back.
    let set = |action: &SigAction| unsafe { sigaction(signal, action) }.expect("it can be caught");
    PREVIOUS[signal as usize].get_or_init(|| {
        let previous = set(&ours);
        if previous.handler() == SigHandler::SigIgn {
            set(&previous);
        }
        previous
    });
}

extern "C" fn on_crash(number: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    let Ok(signal) = Signal::try_from(number) else { return };
    // SAFETY: the kernel passes it. A positive code means that no process sent the signal.
    let is_fault = FAULTS.contains(&signal) && unsafe { (*info).si_code } > 0;
    if let (true, Some(end_job), Some((source, what))) = (is_fault, END_JOB.get(), SERVING.take()) {
        // SAFETY: a fault has an address. It stopped a copy, so this thread may allocate.
        let place = match unsafe { (*info).si_addr() }.addr() {
            0 => "an address that no process can have".into(),
            address => format!("address {address:#x}, which this rank has not mapped for that"),
        };
        end_job(&format!("{what} from rank {source} names {place}; was the memory freed?"));
    }
    gasline_pshm::dump_used_pages();
    let default = SigAction::new(SigHandler::SigDfl, SaFlags::empty(), SigSet::empty());
    // SAFETY: it is the action that the program had.
    let _ = unsafe { sigaction(signal, PREVIOUS[signal as usize].get().unwrap_or(&default)) };
    if !is_fault {
        let _ = raise(signal);
    }
}
