//! One collective call of the program's, however many of the core's collectives it takes.

use std::any::type_name;
use std::panic::Location;

pub use gasline_core::extension::Turn;
use gasline_core::extension::{Label, Signature};

use crate::Result;
use crate::job::activity::{Place, client};
use crate::job::team::Team;
use crate::memory::transfer::complete_dropped_puts;

impl Team {
    /// Begins the collective that the program knows as `call`. Those that this thread makes on the
    /// team until the result is dropped are part of it, except while it is [suspended](Turn::suspend).
    #[inline]
    #[track_caller]
    pub(crate) fn turn(&self, call: &'static str) -> Result<Turn<'_>> {
        self.turn_at(call, Location::caller())
    }

    /// The same, for a call that the program made at `place`.
    #[inline]
    #[track_caller]
    pub(crate) fn turn_at(&self, call: &'static str, place: Place) -> Result<Turn<'_>> {
        self.begin_turn(Label { call, place, element: None }, Signature::COMPOUND)
    }

    /// The same, for a call to which all members must give the type `T`. Messages name it.
    #[inline]
    #[track_caller]
    pub(crate) fn turn_of<T: ?Sized>(&self, call: &'static str) -> Result<Turn<'_>> {
        let label = Label { call, place: Location::caller(), element: Some(type_name::<T>()) };
        self.begin_turn(label, Signature::of::<T>())
    }

    /// The same, for a call that is just a barrier, and so matches one of the layer underneath.
    #[inline]
    #[track_caller]
    pub(super) fn barrier_turn(&self, call: &'static str) -> Result<Turn<'_>> {
        self.begin_turn(Label { call, place: Location::caller(), element: None }, Signature::NONE)
    }

    /// Every turn begins here. It is the outermost unless [`Turn::is_open`].
    #[inline]
    #[track_caller]
    fn begin_turn(&self, label: Label, signature: Signature) -> Result<Turn<'_>> {
        client(label.call)?;
        if !Turn::is_open(self.raw()) {
            self.pay_debts()?;
            complete_dropped_puts(self.runtime)?;
        }
        Turn::begin(self.raw(), label, signature)
    }
}
