//! Passing the blocks of a gather or a scatter through a member, in a buffer of two pieces.
//!
//! A member may stand for thousands of ranks, and has no room for all their blocks. Towards its parent
//! they are one sequence of bytes, cut into pieces. Towards each child they are another, so the cuts
//! do not line up, and what is left of one piece moves to the front of the buffer.

use super::blocks::cut;
use super::{PIECE, Plan, With};
use crate::Rank;
use crate::layout::Piece;

/// The part of a member's blocks that is its own, or that a child stands for.
pub struct Share {
    pub child: Option<Rank>,
    /// For a child, only the length counts.
    pub bytes: Piece,
}

/// One piece of a share, with the tag of its message.
struct Part {
    child: Option<Rank>,
    tag: u32,
    own: *mut u8,
    len: usize,
}

fn parts(shares: &[Share]) -> impl Iterator<Item = Part> {
    shares.iter().flat_map(|&Share { child, bytes }| {
        let part =
            move |tag| cut(bytes, tag as usize).map(|(own, len)| Part { child, tag, own, len });
        (0..).map_while(part)
    })
}

fn total(shares: &[Share]) -> usize {
    shares.iter().map(|share| share.bytes.len).sum()
}

impl Plan<'_> {
    /// Collects the shares in order, and sends them to `parent`.
    pub(super) fn relay_up(&mut self, shares: &[Share], parent: Rank) {
        let buffer = self.scratch(total(shares).min(2 * PIECE));
        let mut filled = 0;
        let mut sent = 0;
        for Part { child, tag, own, len } in parts(shares) {
            self.tag = tag;
            match child {
                Some(child) => {
                    self.receive(child, buffer.wrapping_add(filled), len, With::Deferred)
                }
                None => self.copy(buffer.wrapping_add(filled), own, len),
            }
            filled += len;
            if filled >= PIECE {
                self.tag = sent;
                self.join();
                self.send(parent, buffer, PIECE);
                self.fence_before(self.steps.len());
                sent += 1;
                filled -= PIECE;
                self.copy(buffer, buffer.wrapping_add(PIECE), filled);
            }
        }
        self.tag = sent;
        self.join();
        self.send(parent, buffer, filled);
    }

    /// Receives the shares in order from `parent`, and hands each on.
    pub(super) fn relay_down(&mut self, parent: Rank, shares: &[Share]) {
        let whole = Piece { address: 0, len: total(shares) };
        let buffer = self.scratch(whole.len.min(2 * PIECE));
        let mut incoming = (0..).map_while(|tag| Some((tag, cut(whole, tag as usize)?.1)));
        // The bytes of the buffer that have come and have not been handed on.
        let mut unsent = 0..0;
        for Part { child, tag, own, len } in parts(shares) {
            while unsent.len() < len
                && let Some((tag, more)) = incoming.next()
            {
                self.fence_before(self.steps.len());
                self.copy(buffer, buffer.wrapping_add(unsent.start), unsent.len());
                self.tag = tag;
                self.receive(parent, buffer.wrapping_add(unsent.len()), more, With::Nothing);
                unsent = 0..unsent.len() + more;
            }
            self.tag = tag;
            match child {
                Some(child) => self.send(child, buffer.wrapping_add(unsent.start), len),
                None => self.copy(own, buffer.wrapping_add(unsent.start), len),
            }
            unsent.start += len;
        }
        // The last piece may be empty.
        for (tag, len) in incoming {
            self.tag = tag;
            self.receive(parent, buffer, len, With::Nothing);
        }
    }
}
