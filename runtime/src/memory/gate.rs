//! Who may reach an allocation, apart from those who have borrowed its first handle.
//!
//! The compiler keeps such borrowers out of `with_local` and `free`. A [`Proxy`](crate::Proxy) and a
//! detached [`Updater`](crate::Updater) borrow nothing, so they pass through this gate instead.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex};

use gasline_core::extension::{lock, placed};
use slab::Slab;

use crate::job::activity::{Activity, is_client};
use crate::job::lifecycle::Life;
use crate::job::phase::pay_own_debts;
use crate::lendable::Lendable;
use crate::{Error, Result};

#[derive(Debug)]
pub struct Gate {
    /// The right of updaters' messages to change this rank's part.
    pub updates: Lendable<()>,
    /// Whether this rank has ever made a proxy or detached an updater.
    is_used: AtomicBool,
    /// Changed under the lock.
    is_open: AtomicBool,
    /// Whether it is closed, and nothing is left that could open it.
    is_abandoned: AtomicBool,
    threads: Mutex<Threads>,
}

/// Each is named by the ticket of its [`Activity`].
#[derive(Debug, Default)]
struct Threads {
    /// Those that have passed, and have not left.
    inside: Slab<u32>,
    /// The one that is to open the gate again.
    closer: Option<u32>,
}

/// Keeps the gate from closing.
#[derive(Debug)]
pub struct Pass<'a> {
    gate: &'a Gate,
    key: usize,
}

/// Goes with the handle that alone can open a closed gate, so that nobody waits there once it is gone.
#[derive(Debug)]
pub struct Keyholder(Arc<Gate>);

impl Keyholder {
    pub fn new(gate: &Arc<Gate>) -> Self {
        Self(Arc::clone(gate))
    }
}

impl Drop for Keyholder {
    fn drop(&mut self) {
        self.0.is_abandoned.store(!self.0.is_open(), Relaxed);
    }
}

impl Gate {
    pub fn new() -> Self {
        Self {
            updates: Lendable::new(()),
            is_used: AtomicBool::new(false),
            is_open: AtomicBool::new(true),
            is_abandoned: AtomicBool::new(false),
            threads: Mutex::default(),
        }
    }

    pub fn note_use(&self) {
        self.is_used.store(true, Relaxed);
    }

    pub fn is_used(&self) -> bool {
        self.is_used.load(Relaxed)
    }

    pub fn is_open(&self) -> bool {
        self.is_open.load(Acquire)
    }

    /// Waits while the gate is closed, unless that would never end.
    #[track_caller]
    pub fn pass(&self, call: &'static str, life: &Life) -> Result<Pass<'_>> {
        let thread = Activity::current().ticket;
        loop {
            life.check_open(call)?;
            if self.is_abandoned.load(Relaxed) {
                return Err(Error::Released { call: placed(call) });
            }
            let mut threads = lock(&self.threads);
            if self.is_open() {
                return Ok(Pass { gate: self, key: threads.inside.insert(thread) });
            }
            let is_closer = threads.closer == Some(thread);
            drop(threads);
            pay_own_debts()?;
            if !self.is_open() && (is_closer || !is_client()) {
                return Err(Error::StillLocal { call: placed(call) });
            }
            life.team.shared.executor.stand_aside();
            life.team.runtime.wait_until(|| {
                self.is_open() || life.is_freed() || self.is_abandoned.load(Relaxed)
            })?;
        }
    }

    /// Whether the calling thread has a pass, and so must not wait for all to be given up.
    pub fn has_passed(&self) -> bool {
        let thread = Activity::current().ticket;
        lock(&self.threads).inside.iter().any(|(_, inside)| *inside == thread)
    }

    /// Closes the gate if nobody is inside, and returns whether it did.
    pub fn try_close(&self) -> bool {
        let mut threads = lock(&self.threads);
        if threads.inside.is_empty() {
            threads.closer = Some(Activity::current().ticket);
            self.is_open.store(false, Release);
        }
        threads.inside.is_empty()
    }

    pub fn open(&self) {
        let mut threads = lock(&self.threads);
        threads.closer = None;
        self.is_open.store(true, Release);
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        lock(&self.gate.threads).inside.remove(self.key);
    }
}
