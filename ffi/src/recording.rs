//! Entering a C call where something is looking on: the profile, `--strict` or ThreadSanitizer.
//!
//! With none of them, that costs one test.

use std::cell::Cell;
use std::ffi::{c_char, c_int};
use std::mem::ManuallyDrop;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use gasline_core::extension::Extension;
pub use gasline_core::extension::profile::Kind;
use gasline_core::extension::profile::{self, Frame, Key, Place, Site};
use gasline_core::raw::Runtime;

use crate::abi::Out;
use crate::error::Call;
use crate::event::Handle;
use crate::sanitizer::{self, Crossing};
use crate::strict::{self, Loan, Operation};

unsafe extern "C" {
    safe fn gaslinei_start_recording();
}

static IS_OBSERVED: AtomicBool = AtomicBool::new(false);

/// Where a thread's next call is made.
#[derive(Clone, Copy)]
pub struct Caller {
    /// A return address near it, or 0 once that has been used.
    address: usize,
    is_counted: bool,
    /// The line that the client has given, unless the file is null.
    file: *const c_char,
    line: u32,
    freezes: i32,
}

impl Caller {
    pub const NONE: Self =
        Self { address: 0, is_counted: true, file: std::ptr::null(), line: 0, freezes: 0 };

    fn place(self) -> Place {
        match self.file.is_null() {
            true => Place::before(self.address),
            // SAFETY: the client keeps the name.
            false => unsafe { Place::given(self.file, self.line) },
        }
    }
}

thread_local! {
    pub static CALLER: Cell<Caller> = const { Cell::new(Caller::NONE) };
    /// The last collective that this thread has started. The wait for it is part of its cost.
    static COLLECTIVE: Cell<Option<(Handle, &'static Site)>> = const { Cell::new(None) };
}

pub fn start(runtime: &'static Runtime) {
    IS_OBSERVED.store(profile::is_recording() || sanitizer::is_present(), Relaxed);
    if profile::is_recording() {
        gaslinei_start_recording();
    }
    if runtime.settings().strict {
        strict::start();
    }
}

#[inline(always)]
pub fn is_observed() -> bool {
    IS_OBSERVED.load(Relaxed)
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_note_caller(address: usize, calls: c_int) {
    note_caller(address, calls != 0);
}

pub fn note_caller(address: usize, is_counted: bool) {
    CALLER.set(Caller { address, is_counted, ..CALLER.get() });
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_set_source_line(file: *const c_char, line: u32) {
    let caller = CALLER.get();
    if caller.freezes == 0 {
        CALLER.set(Caller {
            file: if file.is_null() { caller.file } else { file },
            line,
            ..caller
        });
    }
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_get_source_line(file: Out<*const c_char>, line: Out<u32>) {
    file.set(CALLER.get().file);
    line.set(CALLER.get().line);
}

#[unsafe(no_mangle)]
extern "C" fn gaslinei_freeze_source_line(change: c_int) {
    let caller = CALLER.get();
    CALLER.set(Caller { freezes: caller.freezes.saturating_add(change).max(0), ..caller });
}

/// The place of the call that has just been marked.
pub fn take_place() -> Place {
    CALLER.replace(Caller { address: 0, is_counted: true, ..CALLER.get() }).place()
}

/// Where the call is made that this thread is in, if that is known.
pub fn current_place() -> Option<String> {
    match profile::current().filter(|site| !site.kind.is_handling()) {
        Some(site) => Some(site.place().into()),
        None => (CALLER.get().address != 0).then(|| take_place().name()),
    }
}

/// Lasts for as long as a call. What it holds is dropped out of line.
#[must_use]
pub struct Inside(ManuallyDrop<Option<Observed>>);

struct Observed {
    /// For an operation under `--strict`.
    loan: Option<Box<Loan>>,
    /// These two in the opposite order to that in which they begin.
    _frames: [Option<Frame>; 2],
    _crossing: Crossing,
}

impl Drop for Inside {
    #[inline(always)]
    fn drop(&mut self) {
        #[cold]
        #[inline(never)]
        fn leave(observed: &mut Option<Observed>) {
            *observed = None;
        }
        if self.0.is_some() {
            leave(&mut self.0);
        }
    }
}

#[cold]
#[inline(never)]
fn observe(call: impl Call, kind: Kind, awaited: Handle) -> Observed {
    let _crossing = sanitizer::enter();
    let frame = profile::is_recording().then(|| {
        call.mark();
        let calls = CALLER.get().is_counted.into();
        let key = Key { place: take_place(), name: call.address() };
        profile::enter(key, kind, calls, || call.to_string())
    });
    let collective =
        COLLECTIVE.get().filter(|(event, _)| *event == awaited && awaited != Handle::DONE);
    if collective.is_some() && kind == Kind::Wait {
        COLLECTIVE.set(None);
    }
    let charged = collective.filter(|_| kind == Kind::Wait).map(|(_, site)| profile::resume(site));
    Observed { loan: None, _frames: [charged, frame], _crossing }
}

/// Enters a call that may poll or wait.
#[inline(always)]
pub fn enter(call: impl Call, kind: Kind) -> Inside {
    wait_for(call, kind, Handle::DONE)
}

/// The same for one that is given an event.
#[inline(always)]
pub fn wait_for(call: impl Call, kind: Kind, event: Handle) -> Inside {
    #[cold]
    #[inline(never)]
    fn checked(observed: &mut Option<Observed>, call: impl Call, kind: Kind, event: Handle) {
        *observed = Some(observe(call, kind, event));
        strict::check_no_lock(call);
    }
    let mut inside = Inside::NONE;
    if is_observed() {
        checked(&mut inside.0, call, kind, event);
    }
    inside
}

/// Enters a call that only tests, which is allowed under a lock.
#[inline(always)]
pub fn test(call: impl Call) -> Inside {
    Inside(ManuallyDrop::new(is_observed().then(|| observe(call, Kind::Poll, Handle::DONE))))
}

/// Enters a call that starts an operation. Its result then goes through [`Inside::finish`].
#[inline(always)]
pub fn start_operation(
    call: impl Call,
    kind: Kind,
    describe: impl FnOnce() -> Operation,
) -> Inside {
    if !is_observed() {
        return Inside::NONE;
    }
    std::hint::cold_path();
    let mut observed = observe(call, kind, Handle::DONE);
    observed.loan = strict::is_on().then(|| strict::check(call, describe()));
    Inside(ManuallyDrop::new(Some(observed)))
}

impl Inside {
    /// For a call on which nothing is looking.
    pub const NONE: Self = Self(ManuallyDrop::new(None));

    /// Whether anything is looking on.
    #[inline(always)]
    pub fn is_observed(&self) -> bool {
        self.0.is_some()
    }

    /// Takes the event of the call's operation, and returns the one that the client gets.
    #[inline(always)]
    pub fn finish(mut self, event: Handle) -> Handle {
        #[cold]
        #[inline(never)]
        fn finish(observed: &mut Observed, event: Handle) -> Handle {
            let event = observed.loan.take().map_or(event, |loan| loan.issue(event));
            if let Some(site) = profile::current().filter(|site| site.kind == Kind::Collective) {
                COLLECTIVE.set(Some((event, site)));
            }
            event
        }
        self.0.as_mut().map_or(event, |observed| finish(observed, event))
    }
}
