//! Which of the program's lines each thread is in, for the profile, the timeline and `--strict`.
//!
//! A call that is recorded finds its [`Site`], adds to that site's counts, and publishes it as the
//! thread's current one. It reads no clock, which would take longer than many calls do. Instead the
//! [sampler](sampler) looks at every thread from time to time.
//!
//! What a call does by other calls is part of it. A handler is not, and nor is the program's own
//! code inside a call, such as a kernel.

mod hang;
mod ledger;
mod place;
mod sampler;

use std::panic::Location;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

pub use gasline_report::profile::Kind;

pub(crate) use self::hang::{answer as answer_hang_report, calls_under_way};
use self::ledger::Ledger;
pub use self::ledger::Site;
pub use self::place::Place;
pub(crate) use self::sampler::{Sampler, finish};
use crate::Rank;
use crate::diagnostics::{self, Scope};
use crate::platform::Nanos;

/// It is set during start-up, and never changes afterwards. So a [`Frame`] need not hold it.
static IS_RECORDING: AtomicBool = AtomicBool::new(false);

/// Begins to record, on the thread that starts the runtime.
pub(crate) fn start(ranks: Rank) {
    Ledger::start(ranks);
    IS_RECORDING.store(true, Relaxed);
}

/// Whether calls are recorded.
#[inline(always)]
pub fn is_recording() -> bool {
    IS_RECORDING.load(Relaxed)
}

/// What tells one site from another.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key {
    /// Where the call is made, or the handler defined.
    pub place: Place,
    /// Stands for its name, as the name's address does.
    pub name: usize,
}

impl Key {
    /// For a call of the Rust API.
    #[inline(always)]
    pub fn new(call: &'static str, place: &'static Location<'static>) -> Self {
        Self { place: place.into(), name: call.as_ptr() as usize }
    }
}

/// Lasts for as long as its thread is in a call. Frames end in the opposite order to that in which
/// they begin, so none lasts across an `await`.
#[must_use]
pub struct Frame(());

impl Drop for Frame {
    #[inline(always)]
    fn drop(&mut self) {
        #[cold]
        #[inline(never)]
        fn leave() {
            Ledger::own().leave();
        }
        if is_recording() {
            leave();
        }
    }
}

/// Records the program's call of the function that calls this.
#[inline(always)]
#[track_caller]
pub fn call(name: &'static str, kind: Kind) -> Frame {
    call_at(name, kind, Location::caller())
}

/// The same for a call that the program made at `place`.
#[inline(always)]
pub fn call_at(name: &'static str, kind: Kind, place: &'static Location<'static>) -> Frame {
    #[cold]
    #[inline(never)]
    fn enter(name: &'static str, kind: Kind, place: &'static Location<'static>) {
        Ledger::own().enter_call(Key::new(name, place), kind, 1, || name.into());
    }
    if is_recording() {
        enter(name, kind, place);
    }
    Frame(())
}

/// A [`call`] that moves data between this rank and `peer`.
#[inline(always)]
#[track_caller]
pub fn transfer(
    name: &'static str,
    kind: Kind,
    peer: Rank,
    bytes: impl FnOnce() -> usize,
) -> Frame {
    #[cold]
    #[inline(never)]
    #[track_caller]
    fn enter(name: &'static str, kind: Kind, peer: Rank, bytes: usize) {
        let ledger = Ledger::own();
        ledger.enter_call(Key::new(name, Location::caller()), kind, 1, || name.into());
        ledger.note_transfer(peer, bytes);
    }
    if is_recording() {
        enter(name, kind, peer, bytes());
    }
    Frame(())
}

/// The general form of [`call`], for a rank that is recording. `calls` is 0 if this goes on with
/// a call that has been counted.
#[inline]
pub fn enter(key: Key, kind: Kind, calls: u64, name: impl FnOnce() -> String) -> Frame {
    Ledger::own().enter_call(key, kind, calls, name);
    Frame(())
}

/// For a rank that is recording: charges to `site` the time of a wait for what its call started.
pub fn resume(site: &'static Site) -> Frame {
    Ledger::own().resume(site);
    Frame(())
}

/// For a rank that is recording: counts calls that only added to a batch. Until the result is
/// dropped the time is theirs, but no more bytes are.
pub fn batch(key: Key, name: &'static str, calls: u64, bytes: u64) -> Frame {
    Ledger::own().enter_batch(key, name, calls, bytes);
    Frame(())
}

/// Notes that the current call has moved data between this rank and `peer`.
#[inline(always)]
pub fn note_transfer(peer: Rank, bytes: usize) {
    #[cold]
    #[inline(never)]
    fn note(peer: Rank, bytes: usize) {
        Ledger::own().note_transfer(peer, bytes);
    }
    if is_recording() {
        note(peer, bytes);
    }
}

/// Notes the size of the current call's collective.
#[inline(always)]
pub(crate) fn note_bytes(bytes: impl FnOnce() -> usize) {
    if is_recording() {
        std::hint::cold_path();
        Ledger::own().note_bytes(bytes());
    }
}

/// Notes a message of a collective, which any call may send.
#[inline(always)]
pub(crate) fn note_traffic(peer: Rank, bytes: usize) {
    if is_recording() {
        std::hint::cold_path();
        Ledger::own().note_traffic(peer, bytes);
    }
}

/// For a thread that has found nothing to do from `since` to `now`.
pub(crate) fn note_idle(since: Nanos, now: impl FnOnce() -> Nanos) {
    if is_recording() {
        Ledger::own().note_idle(since, now());
    }
    hang::answer();
}

/// Until the result is dropped, the thread runs the program's own code inside a call.
#[inline]
pub fn aside() -> Frame {
    if is_recording() {
        Ledger::own().enter_program();
    }
    Frame(())
}

/// A run of a handler or a task, with its span on the timeline.
pub struct Run {
    _span: Option<Scope>,
    _frame: Frame,
}

/// For a rank that is recording: a handler, or one step of a task, runs until the result is dropped.
/// `message` has the sender and the size of the message that starts it, if this is its start.
pub fn run(key: Key, kind: Kind, name: impl FnOnce() -> String, message: Option<Arrived>) -> Run {
    let site = Ledger::own().enter_run(key, kind, message.map(|it| it.bytes), name);
    let frame = Frame(());
    let source = message.map(|it| it.source);
    let len = message.map(|it| it.bytes);
    let span = diagnostics::scope(|| {
        tracing::trace_span!("handler", message = site.name, place = site.place(), source, len)
    });
    Run { _span: span, _frame: frame }
}

/// A message that starts a handler or a task.
#[derive(Clone, Copy)]
pub struct Arrived {
    /// Its sender.
    pub source: Rank,
    /// Its payload.
    pub bytes: usize,
}

/// The call, handler or task that this thread is in.
pub fn current() -> Option<&'static Site> {
    is_recording().then(|| Ledger::own().current())?
}
