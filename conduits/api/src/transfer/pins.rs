//! Registrations of the caller's own memory, for the length of a piece.
//!
//! Nothing tells a library that memory has been unmapped, so a registration that outlived its
//! pieces could name pages that the address no longer has. Pieces under way on the very same bytes
//! share one, since each of them keeps all those bytes mapped.

use slab::Slab;

use super::Span;
use crate::{Quota, Rank, Registration};

/// Registers a range on one rail, for reading alone if the flag is set. The registration is dropped
/// before the range can be unmapped. `None` leaves the range to the bounce buffers.
pub type Pinner<R> = Box<dyn Fn(*mut [u8], usize, bool) -> Option<R>>;

struct Pin<R> {
    /// The start, the length, the rail, and whether it is a put's.
    identity: (usize, usize, usize, bool),
    registration: R,
    pieces: usize,
}

/// The registrations of the pieces under way.
pub struct Pins<R> {
    pinner: Pinner<R>,
    live: Slab<Pin<R>>,
    /// Pieces, by peer.
    pub(super) quota: Quota,
    /// How many registrations have been made.
    pub(super) made: u64,
}

impl<R: Registration> Pins<R> {
    /// The least transfer that is worth registering: about 50 µs of copying.
    pub const FROM: usize = 256 << 10;
    /// The most bytes in one registration, which is made under the channel's lock.
    pub const PIECE: usize = 4 << 20;

    /// Up to `pieces` are registered at once, and one more for each peer that has stalled.
    pub fn new(ranks: usize, pieces: u16, pinner: Pinner<R>) -> Self {
        Self { pinner, live: Slab::new(), quota: Quota::new(ranks, pieces, 1), made: 0 }
    }

    /// Registers a piece that the quota admits. The index goes to [`release`](Self::release).
    pub(super) fn hold(&mut self, piece: Span, rail: usize) -> Option<(u32, R::Handle)> {
        let identity = (piece.local.addr(), piece.len, rail, piece.is_put);
        let index = match self.live.iter().find(|(_, pin)| pin.identity == identity) {
            Some((index, _)) => index,
            None => {
                let range = std::ptr::slice_from_raw_parts_mut(piece.local, piece.len);
                let registration = (self.pinner)(range, rail, piece.is_put)?;
                self.made += 1;
                self.live.insert(Pin { identity, registration, pieces: 0 })
            }
        };
        self.quota.take(piece.remote.rank);
        self.live[index].pieces += 1;
        Some((index as u32, self.live[index].registration.handle()))
    }

    pub(super) fn release(&mut self, index: u32, peer: Rank) {
        self.quota.give(peer, 1);
        self.live[index as usize].pieces -= 1;
        if self.live[index as usize].pieces == 0 {
            self.live.remove(index as usize);
        }
    }
}
