//! One call of a Rust program's, however many collectives it takes.
//!
//! The safe API opens a [`Turn`] for each call. That keeps other threads off the team, gives the
//! call's collectives one [`Label`] and number for messages, and adds to their [`Call`] a signature,
//! so that calls on different types do not match. A C program opens none.
//!
//! [`Call`]: super::Call

use std::any::type_name;
use std::cell::Cell;
use std::hash::BuildHasher;
use std::marker::PhantomData;
use std::panic::Location;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};

use rustc_hash::FxBuildHasher;

use super::Team;
use crate::error::placed_at;
use crate::thread::Thread;
use crate::{Error, Result, profile};

/// A call as the program wrote it.
#[derive(Debug, Clone, Copy)]
#[doc(hidden)]
pub struct Label {
    pub call: &'static str,
    pub place: &'static Location<'static>,
    /// The name of the type that it was given.
    pub element: Option<&'static str>,
}

/// What the members' turns must have in common. The name of the call is no part of it, since
/// `gather` matches `gather_into`, and `sum` matches `sum_async`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[doc(hidden)]
pub struct Signature(pub(super) u32);

impl Signature {
    /// That of a barrier, and of every call that has no turn.
    pub const NONE: Self = Self(0);
    /// That of a call such as `quiesce`, whose steps must not match the program's own collectives.
    pub const COMPOUND: Self = Self(1);
    /// That of a call whose members write each other's buffers themselves.
    pub(super) const SYMMETRIC: Self = Self(4);

    /// That of a collective on `T`s. A name is the same in every build, as a `TypeId` is not.
    #[inline]
    pub fn of<T: ?Sized>() -> Self {
        Self((FxBuildHasher.hash_one(type_name::<T>()) as u32) << 2 | 2)
    }

    /// That of an `inner` turn within this one. The outermost type counts.
    #[inline]
    fn around(self, inner: Self) -> Self {
        let compound = Self::COMPOUND.0;
        if self.0 > compound { self } else { Self(self.0 | inner.0 & !compound) }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Open {
    pub label: Label,
    pub signature: Signature,
    /// That of the program's call, once it has made a collective.
    pub number: Option<u32>,
}

/// Whose turn it is on a team.
#[derive(Default)]
pub(super) struct Turns {
    /// The address of the [`Thread`] whose turn it is, or 0.
    holder: AtomicUsize,
    open: Cell<Option<Open>>,
    /// Set once two threads have wanted a turn at once. Members may then have matched one thread's
    /// call with the other's, so no later result on this team can be trusted.
    has_clashed: AtomicBool,
}

// SAFETY: only the holder uses the cell, and the holder changes by a release and an acquire.
unsafe impl Sync for Turns {}

impl std::fmt::Debug for Turns {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.debug_struct("Turns").finish_non_exhaustive()
    }
}

#[inline]
fn this_thread() -> usize {
    std::ptr::from_ref(Thread::current()).addr()
}

#[cold]
fn clash(label: Label) -> Error {
    let cause = format!(
        "{}: two threads of this rank have been in collectives of this team at once, so the members \
         cannot tell which calls belong together; give each thread a team of its own, by `split`",
        label.call
    );
    Error::Invalid(placed_at(cause, label.place))
}

impl Turns {
    #[inline]
    fn is_held_here(&self) -> bool {
        let holder = self.holder.load(Relaxed);
        holder != 0 && holder == this_thread()
    }

    /// The calling thread's turn, if it has one.
    #[inline]
    pub fn open(&self) -> Option<Open> {
        self.is_held_here().then(|| self.open.get())?
    }

    /// The same, for a collective that is starting. A turn's first one gives it its `number`.
    #[inline]
    pub fn count(&self, number: u32) -> Option<Open> {
        let mut open = self.open()?;
        open.number.get_or_insert(number);
        self.open.set(Some(open));
        Some(open)
    }

    #[inline]
    fn take(&self, open: Open) -> Result<()> {
        if self.has_clashed.load(Relaxed)
            || self.holder.compare_exchange(0, this_thread(), Acquire, Relaxed).is_err()
        {
            self.has_clashed.store(true, Relaxed);
            return Err(clash(open.label));
        }
        self.open.set(Some(open));
        Ok(())
    }
}

/// Lasts from the start of a collective call to its return. One that the same thread opens on the
/// same team meanwhile is part of it.
#[must_use = "the call ends when this is dropped"]
#[doc(hidden)]
pub struct Turn<'a> {
    turns: &'a Turns,
    /// The signature of the turn that this is part of.
    outer: Option<Signature>,
    _call: profile::Frame,
    _stays_on_its_thread: PhantomData<*const ()>,
}

impl<'a> Turn<'a> {
    /// Whether the calling thread has one open on `team`.
    #[inline]
    pub fn is_open(team: &Team) -> bool {
        team.turns.is_held_here()
    }

    #[inline]
    pub fn begin(team: &'a Team, label: Label, signature: Signature) -> Result<Self> {
        let turns = &team.turns;
        let outer = turns.open();
        match outer {
            Some(outer) => {
                let signature = outer.signature.around(signature);
                turns.open.set(Some(Open { signature, ..outer }));
            }
            None => turns.take(Open { label, signature, number: None })?,
        }
        let outer = outer.map(|outer| outer.signature);
        let _call = profile::call_at(label.call, profile::Kind::Collective, label.place);
        Ok(Self { turns, outer, _call, _stays_on_its_thread: PhantomData })
    }

    fn open(&self) -> Open {
        self.turns.open().expect("a turn is not used once it could not be taken back")
    }

    /// That of the outermost turn.
    pub fn label(&self) -> Label {
        self.open().label
    }

    /// Refuses the result of a call during which another thread has wanted a turn.
    #[inline]
    pub fn check(&self) -> Result<()> {
        if self.turns.has_clashed.load(Relaxed) { Err(clash(self.label())) } else { Ok(()) }
    }

    /// Gives the turn up, for code of the program's in the middle of the call. That code's collectives
    /// are calls of their own, and may be on any thread. Until the function that this returns has taken
    /// the turn back, the turn may only be dropped.
    pub fn suspend(&self) -> impl FnOnce() -> Result<()> + use<'a> {
        let turns = self.turns;
        let open = self.open();
        turns.holder.store(0, Release);
        move || turns.take(open)
    }
}

impl Drop for Turn<'_> {
    #[inline]
    fn drop(&mut self) {
        // It may have been suspended and never taken back.
        let Some(open) = self.turns.open() else { return };
        match self.outer {
            Some(signature) => self.turns.open.set(Some(Open { signature, ..open })),
            None => self.turns.holder.store(0, Release),
        }
    }
}
