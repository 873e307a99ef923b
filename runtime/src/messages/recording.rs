//! What the profile is told of handlers, tasks and batches.

use std::panic::Location;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use gasline_core::extension::lock;
use gasline_core::extension::profile::{self, Arrived, Frame, Key, Kind, Run};

use crate::job::activity::Place;

/// A closure that the program has registered.
#[derive(Clone, Copy)]
pub struct Callee {
    /// The call that registered it, and where that is.
    pub call: &'static str,
    pub place: Place,
    /// The name of its type.
    pub closure: &'static str,
}

impl Callee {
    /// For a rank that is recording: it runs until the result is dropped.
    #[cold]
    pub fn run(&self, message: Option<Arrived>) -> Run {
        let kind = if self.call == "task" { Kind::Task } else { Kind::Handler };
        let name = || match self.closure.split_once("::{{closure}}") {
            Some((function, _)) => format!("{} in {function}", self.call),
            None => format!("{} {}", self.call, self.closure),
        };
        profile::run(Key::new(self.closure, self.place), kind, name, message)
    }
}

/// A call of the program's that adds to a batch.
#[derive(Clone, Copy)]
pub struct Caller {
    pub call: &'static str,
    pub place: Place,
}

impl Caller {
    #[inline(always)]
    #[track_caller]
    pub fn here(call: &'static str) -> Self {
        Self { call, place: Location::caller() }
    }
}

/// Counts the additions to a batch. They take a few nanoseconds, so the profile is told of many at
/// once: when the batch is sent, or when another line adds to it.
#[derive(Default)]
pub struct Additions {
    /// The writer alone changes these three. The first is the address of the caller's place.
    place: AtomicUsize,
    calls: AtomicU64,
    bytes: AtomicU64,
    told: Mutex<Told>,
}

#[derive(Default)]
struct Told {
    caller: Option<Caller>,
    calls: u64,
    bytes: u64,
}

impl Additions {
    /// For the writer. Returns false, and counts nothing, if the last was from another line.
    #[inline(always)]
    pub fn try_count(&self, caller: Caller, bytes: usize) -> bool {
        let is_same = self.place.load(Relaxed) == std::ptr::from_ref(caller.place).addr();
        if is_same {
            self.calls.store(self.calls.load(Relaxed) + 1, Relaxed);
            self.bytes.store(self.bytes.load(Relaxed) + bytes as u64, Relaxed);
        }
        is_same
    }

    /// For the writer.
    pub fn count(&self, caller: Caller, bytes: usize) {
        drop(self.tell());
        lock(&self.told).caller = Some(caller);
        self.place.store(std::ptr::from_ref(caller.place).addr(), Relaxed);
        self.try_count(caller, bytes);
    }

    /// Tells the profile of those since the last time. Until the result is dropped, the time is theirs.
    pub fn tell(&self) -> Option<Frame> {
        let mut told = profile::is_recording().then(|| lock(&self.told))?;
        let Caller { call, place } = told.caller?;
        let news = |now: &AtomicU64, before: &mut u64| {
            let now = now.load(Relaxed);
            now - std::mem::replace(before, now)
        };
        let calls = news(&self.calls, &mut told.calls);
        let bytes = news(&self.bytes, &mut told.bytes);
        Some(profile::batch(Key::new(call, place), call, calls, bytes))
    }
}

impl Drop for Additions {
    fn drop(&mut self) {
        drop(self.tell());
    }
}
