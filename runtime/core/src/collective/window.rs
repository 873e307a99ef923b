//! How many of a team's collectives are active at once, which bounds the memory that they hold and
//! the messages that they send early.
//!
//! Members call a team's collectives in one order, and they become active in that order. So the
//! oldest that is unfinished anywhere is active on all that have called it.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::messages::Key;

/// Another collective may become active while the team's take fewer places than this.
const PLACES: usize = 64;

/// A collective takes one place, and one more for this many bytes of its own buffers.
const BYTES_PER_PLACE: usize = 512 << 10;

pub fn places_for(buffer_bytes: usize) -> usize {
    1 + buffer_bytes / BYTES_PER_PLACE
}

#[derive(Default)]
struct Window {
    taken: usize,
    /// The number of each that waits, oldest first, with the places that it will take.
    queued: VecDeque<(u32, usize)>,
}

#[derive(Default)]
pub struct Windows {
    /// By team, while it has active collectives.
    teams: FxHashMap<u64, Window>,
    /// One that was called while no other was active. That is the usual case, and needs no window.
    lone: Option<Key>,
}

impl Windows {
    pub fn is_empty(&self) -> bool {
        self.lone.is_none() && self.teams.is_empty()
    }

    /// Returns whether a collective that has just been called may be active. If not, it is queued.
    #[inline]
    pub fn enter(&mut self, (team, sequence): Key, places: usize) -> bool {
        if self.is_empty() {
            self.lone = Some((team, sequence));
            return true;
        }
        let window = self.teams.entry(team).or_default();
        let has_room = window.taken < PLACES && window.queued.is_empty();
        if has_room {
            window.taken += places;
        } else {
            window.queued.push_back((sequence, places));
        }
        has_room
    }

    /// Frees the places of a collective that has finished. Returns whether any may be queued behind it.
    #[inline]
    pub fn leave(&mut self, key: Key, places: usize) -> bool {
        if self.lone.take_if(|lone| *lone == key).is_some() {
            return false;
        }
        self.teams.get_mut(&key.0).expect("an active collective has a window").taken -= places;
        true
    }

    /// The next of the team's collectives that there is room for, which is then active.
    pub fn admit(&mut self, team: u64) -> Option<Key> {
        let window = self.teams.get_mut(&team)?;
        let Some((sequence, places)) = window.queued.pop_front_if(|_| window.taken < PLACES) else {
            if window.taken == 0 {
                self.teams.remove(&team);
            }
            return None;
        };
        window.taken += places;
        Some((team, sequence))
    }
}
