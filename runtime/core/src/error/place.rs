//! Where in the program an error arose.
//!
//! Programs build, match and compare the variants of [`Error`], so no field can be added to them.
//! Most have the name of the call, though, and each place in the program gets its own copy of that
//! text: equal to the others, but at an address that tells the place. For the other variants, the
//! places of the latest errors are remembered.

use std::collections::{BTreeMap, VecDeque};
use std::panic::Location;
use std::sync::Mutex;

use super::{Error, Result};
use crate::sync::lock;

type Place = &'static Location<'static>;

const REMEMBERED: usize = 32;

struct Places {
    copies: BTreeMap<(&'static str, Place), &'static str>,
    /// By the address of a copy.
    by_address: BTreeMap<usize, Place>,
    latest: VecDeque<(Error, Place)>,
}

static PLACES: Mutex<Places> = Mutex::new(Places {
    copies: BTreeMap::new(),
    by_address: BTreeMap::new(),
    latest: VecDeque::new(),
});

/// The caller's place, unless a closure hides the program and so it is in the core or the safe API.
#[track_caller]
fn in_program() -> Option<Place> {
    let place = Location::caller();
    let within = place.file().strip_prefix(file!().trim_end_matches("core/src/error/place.rs"));
    let is_ours = within.is_some_and(|path| path.starts_with("src") || path.starts_with("core"));
    (!is_ours).then_some(place)
}

/// The name of a call, for an error that is to know its caller's place.
#[cold]
#[track_caller]
pub fn placed(call: &'static str) -> &'static str {
    let Some(place) = in_program() else { return call };
    let Places { copies, by_address, .. } = &mut *lock(&PLACES);
    copies.entry((call, place)).or_insert_with(|| {
        let copy: &str = String::from(call).leak();
        by_address.insert(copy.as_ptr().addr(), place);
        copy
    })
}

fn name(error: &mut Error) -> Option<&mut &'static str> {
    use Error::*;
    match error {
        RankOutOfRange { call, .. }
        | OutsideSegment { call, .. }
        | NoSegment { call, .. }
        | PayloadTooLarge { call, .. }
        | TooManyArguments { call, .. }
        | InHandler { call }
        | WhilePrepared { call }
        | OutOfBounds { call, .. }
        | BadRange { call, .. }
        | WrongLength { call, .. }
        | Mismatch { call, .. }
        | StillLocal { call }
        | Ended { call }
        | Released { call }
        | Encoding { name: call, .. } => Some(call),
        _ => None,
    }
}

pub(super) fn of(error: &Error) -> Option<Place> {
    let places = lock(&PLACES);
    match name(&mut error.clone()) {
        Some(call) => places.by_address.get(&call.as_ptr().addr()).copied(),
        None => places.latest.iter().find(|(it, _)| it == error).map(|(_, place)| *place),
    }
}

pub(super) fn suffix(error: &Error) -> String {
    of(error).map(|place| format!(" (at {place})")).unwrap_or_default()
}

#[cold]
#[track_caller]
fn locate(error: &mut Error) {
    let is_known = of(error).is_some();
    match (name(error), in_program()) {
        (Some(call), _) if !is_known => *call = placed(call),
        (None, Some(place)) => {
            let latest = &mut lock(&PLACES).latest;
            latest.truncate(REMEMBERED - 1);
            latest.push_front((error.clone(), place));
        }
        _ => {}
    }
}

#[doc(hidden)]
pub trait Locate {
    /// Gives an error the caller's place.
    #[track_caller]
    fn here(self) -> Self;
}

impl<T> Locate for Result<T> {
    #[inline(always)]
    fn here(self) -> Self {
        match self {
            Ok(value) => Ok(value),
            Err(mut error) => {
                locate(&mut error);
                Err(error)
            }
        }
    }
}
