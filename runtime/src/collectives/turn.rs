//! One collective call of the program's, however many of the core's collectives it takes.

use std::panic::Location;

use crate::Result;
use crate::job::activity::{Place, client};
use crate::job::team::Team;

/// Lasts from the start of a collective call to its return.
pub struct Turn<'a> {
    _team: &'a Team,
}

impl Team {
    /// Begins the collective that the program knows as `call`. Those that this thread makes on the
    /// team until the result is dropped are part of it.
    #[inline]
    #[track_caller]
    pub(crate) fn turn(&self, call: &'static str) -> Result<Turn<'_>> {
        self.turn_at(call, Location::caller())
    }

    /// The same, for a call that the program made at `place`.
    #[inline]
    #[track_caller]
    pub(crate) fn turn_at(&self, call: &'static str, _place: Place) -> Result<Turn<'_>> {
        client(call)?;
        Ok(Turn { _team: self })
    }
}
