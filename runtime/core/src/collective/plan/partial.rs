//! Reductions in which each member gets a result of its own: scans, and the reduce-scatter.

use super::{PIECE, Plan, Span, With, pieces};
use crate::Rank;

/// A reduce-scatter sends each member at least this much at a time, however many there are.
const LEAST_PIECE: usize = 16 << 10;

/// Whether a member's result includes its own value. If not, the first member's is not written.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[doc(hidden)]
pub enum Scan {
    Inclusive,
    Exclusive,
}

impl Plan<'_> {
    pub fn scan(
        &mut self,
        destination: *mut u8,
        source: *const u8,
        size: usize,
        count: usize,
        kind: Scan,
    ) {
        let place = self.place;
        // The ends of a team that is all top pass nothing on, and so need no copy of their values.
        let is_flat = place.top.len() == place.size as usize;
        for (at, len) in pieces(self.rooted_piece(size * count), size, count) {
            let to = destination.wrapping_add(at);
            let own = source.wrapping_add(at);
            if is_flat && place.rank == 0 {
                self.limit_unread(len);
                (1..place.size).for_each(|peer| self.send(peer, own, len));
                if kind == Scan::Inclusive {
                    self.copy(to, own, len);
                }
            } else if is_flat && place.rank == place.size - 1 {
                let is_inclusive = kind == Scan::Inclusive;
                let is_in_the_way = is_inclusive && own == to.cast_const() && place.rank > 1;
                let spare = if is_in_the_way { self.scratch(len) } else { to };
                let members = &place.top[..place.top.len() - usize::from(!is_inclusive)];
                self.fold(members, to, spare, own, len);
            } else {
                if at > 0 {
                    self.fence_before(self.steps.len());
                }
                self.scan_piece(to, own, len, kind);
            }
            self.tag += 1;
        }
    }

    /// Totals go up the tree, and each member is then sent the total of the ranks before it.
    fn scan_piece(&mut self, destination: *mut u8, source: *const u8, len: usize, kind: Scan) {
        let place = self.place;
        let stride = len.next_multiple_of(16);
        let children = place.children.len();
        let scratch = self.scratch((children + 1) * stride);
        // Slot `n` holds the total of this member and its first `n` children.
        let slot = |index: usize| scratch.wrapping_add(index * stride);
        self.copy(slot(0), source, len);
        for (index, child) in place.children.iter().enumerate() {
            self.receive(child.start, slot(index + 1), len, With::Left(slot(index)));
        }

        // Until the end, the destination holds the total of the ranks before this one.
        if let Some(parent) = place.parent {
            self.send(parent, slot(children), len);
            self.receive(parent, destination, len, With::Nothing);
        } else {
            let is_later = |span: &&Span| span.start > place.rank;
            self.top_peers()
                .filter(is_later)
                .for_each(|peer| self.send(peer.start, slot(children), len));
            for peer in self.top_peers().filter(|peer| !is_later(peer)) {
                let with = if peer.start == 0 { With::Nothing } else { With::Left(destination) };
                self.receive(peer.start, destination, len, with);
            }
        }
        for (index, child) in place.children.iter().enumerate() {
            if place.rank > 0 {
                self.take(slot(index), slot(index), len, With::Left(destination));
            }
            self.send(child.start, slot(index), len);
        }
        let with =
            if place.rank > 0 && children == 0 { With::Left(destination) } else { With::Nothing };
        if kind == Scan::Inclusive {
            self.take(destination, slot(0), len, with);
        }
    }

    /// Each member sends every other its block of `count` elements, and combines those that it gets.
    /// The buffers are apart.
    pub fn reduce_scatter(
        &mut self,
        destination: *mut u8,
        source: *const u8,
        size: usize,
        count: usize,
    ) {
        let rank = self.place.rank;
        let ranks = self.place.size;
        let members = Vec::from_iter((0..ranks).map(|rank| rank..rank + 1));
        for (at, len) in pieces((PIECE / ranks as usize).max(LEAST_PIECE), size, count) {
            let block = |rank: Rank| source.wrapping_add(rank as usize * size * count + at);
            let first_send = self.steps.len();
            for peer in (rank + 1..ranks).chain(0..rank) {
                self.send(peer, block(peer), len);
            }
            let out = destination.wrapping_add(at);
            self.fold(&members, out, out, block(rank), len);
            self.fence_before(first_send);
            self.tag += 1;
        }
    }
}
