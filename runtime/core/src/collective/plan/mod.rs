//! The algorithms. Each turns a call into this member's steps, and touches no memory.
//!
//! Steps run in order, but a send may still be reading its buffer until a [`Step::Fence`] or until
//! its receiver has sent something that depends on it. A message is matched by its sender and its tag.
//!
//! The algorithms here follow the tree. See also [`slices`], [`blocks`] and [`partial`].

mod blocks;
mod partial;
mod relay;
mod slices;

use std::ops::RangeInclusive;

pub use self::blocks::{Blocks, MAX_BUNDLED};
pub use self::partial::Scan;
use super::tree::{Place, Span};
use crate::Rank;

/// Large buffers go through the tree in pieces, which overlap in time and bound the scratch space.
pub const PIECE: usize = 1 << 20;

/// Among neighbours, a broadcast or a reduction to one goes in smaller pieces, so that one is read
/// while the next is copied to shared memory. It takes about this many, within these sizes.
const NEAR_PIECES: usize = 8;
const NEAR_PIECE: RangeInclusive<usize> = 64 << 10..=256 << 10;

/// Above this, each member reduces a slice of an allreduce, not the whole.
pub const SLICE_ABOVE: usize = 8 << 10;

/// The same for passing on a broadcast, whose tree takes half as many rounds.
const SLICE_BROADCAST_ABOVE: usize = 64 << 10;

/// Where a plan supposes its scratch buffer to be, which is no address of any process. The buffer is
/// allocated only when the collective becomes active.
const SCRATCH: usize = 1 << 62;

/// What becomes of incoming bytes.
#[derive(Debug, Clone, Copy)]
pub enum With {
    Nothing,
    /// Nothing, and they need not be there until the next [`Step::Join`].
    Deferred,
    /// They are combined with this as the left operand.
    Left(*const u8),
    Right(*const u8),
}

/// Peers are ranks in the team.
#[derive(Debug, Clone, Copy)]
pub enum Step {
    Send {
        peer: Rank,
        tag: u32,
        from: *const u8,
        len: usize,
    },
    Receive {
        peer: Rank,
        tag: u32,
        to: *mut u8,
        len: usize,
        with: With,
    },
    /// Like a receive, but from local memory.
    Take {
        from: *const u8,
        to: *mut u8,
        len: usize,
        with: With,
    },
    /// Waits until every send before the step with this index has been read.
    Fence(usize),
    /// Waits until all that was deferred has come.
    Join,
}

impl Step {
    /// Points whatever is in the plan's scratch buffer at the real one.
    pub fn place_scratch(&mut self, scratch: *mut u8, len: usize) {
        let place = |at: *const u8| match at.addr().wrapping_sub(SCRATCH) {
            offset if offset <= len => scratch.wrapping_add(offset),
            _ => at.cast_mut(),
        };
        if let Self::Send { from, .. } | Self::Take { from, .. } = self {
            *from = place(*from);
        }
        if let Self::Receive { to, with, .. } | Self::Take { to, with, .. } = self {
            *to = place(*to);
            if let With::Left(operand) | With::Right(operand) = with {
                *operand = place(*operand);
            }
        }
    }
}

pub struct Plan<'a> {
    pub place: &'a Place,
    steps: &'a mut Vec<Step>,
    /// The bytes of scratch buffer that the steps need.
    pub scratch_len: usize,
    /// The bytes that the steps send, receive and take.
    pub volume: usize,
    tag: u32,
    /// The first step of the latest sends that [`limit_unread`](Self::limit_unread) counts together.
    batch: usize,
    batch_bytes: usize,
}

/// The offset and length of each piece of `count` elements. There is always one.
fn pieces(most: usize, size: usize, count: usize) -> impl Iterator<Item = (usize, usize)> {
    let total = size * count;
    let piece = if total <= most { total } else { (most / size).max(1) * size };
    let after = move |at: &usize| Some(at + piece).filter(|next| *next < total);
    std::iter::successors(Some(0), after).map(move |at| (at, piece.min(total - at)))
}

impl<'a> Plan<'a> {
    #[inline]
    pub fn new(place: &'a Place, steps: &'a mut Vec<Step>) -> Self {
        Self { place, steps, scratch_len: 0, volume: 0, tag: 0, batch: 0, batch_bytes: 0 }
    }

    #[inline]
    fn send(&mut self, peer: Rank, from: *const u8, len: usize) {
        self.volume += len;
        self.steps.push(Step::Send { peer, tag: self.tag, from, len });
    }

    #[inline]
    fn receive(&mut self, peer: Rank, to: *mut u8, len: usize, with: With) {
        self.volume += len;
        self.steps.push(Step::Receive { peer, tag: self.tag, to, len, with });
    }

    fn take(&mut self, to: *mut u8, from: *const u8, len: usize, with: With) {
        if to.cast_const() != from || !matches!(with, With::Nothing) {
            self.volume += len;
            self.steps.push(Step::Take { from, to, len, with });
        }
    }

    fn copy(&mut self, to: *mut u8, from: *const u8, len: usize) {
        self.take(to, from, len, With::Nothing);
    }

    fn fence_before(&mut self, step: usize) {
        self.steps.push(Step::Fence(step));
    }

    /// Comes before `len` more bytes are sent. It leaves at most two [`PIECE`]s unread, which bounds
    /// the copies that are made for neighbours.
    fn limit_unread(&mut self, len: usize) {
        if self.batch_bytes + len > PIECE {
            self.fence_before(self.batch);
            self.batch = self.steps.len();
            self.batch_bytes = 0;
        }
        self.batch_bytes += len;
    }

    /// The size of the pieces in which `len` bytes go to or from a root.
    fn rooted_piece(&self, len: usize) -> usize {
        let is_near = self.place.run.len() == self.place.size as usize;
        if is_near {
            (len / NEAR_PIECES).clamp(*NEAR_PIECE.start(), *NEAR_PIECE.end())
        } else {
            PIECE
        }
    }

    fn join(&mut self) {
        self.steps.push(Step::Join);
    }

    /// The plan's one scratch buffer.
    fn scratch(&mut self, len: usize) -> *mut u8 {
        self.scratch_len = self.scratch_len.max(len);
        std::ptr::without_provenance_mut(SCRATCH)
    }

    /// The other members of the top, or all of them if this member is not one.
    #[inline]
    fn top_peers(&self) -> impl Iterator<Item = &'a Span> + use<'a> {
        let rank = self.place.rank;
        self.place.top.iter().filter(move |span| span.start != rank)
    }

    fn send_down(&mut self, from: *const u8, len: usize) {
        // The last children stand for the most ranks.
        self.place.children.iter().rev().for_each(|child| self.send(child.start, from, len));
    }

    #[inline]
    pub fn barrier(&mut self) {
        let place = self.place;
        let nothing = std::ptr::null_mut();
        place
            .children
            .iter()
            .for_each(|child| self.receive(child.start, nothing, 0, With::Nothing));
        if let Some(parent) = place.parent {
            self.send(parent, nothing, 0);
            self.receive(parent, nothing, 0, With::Nothing);
        } else {
            self.top_peers().for_each(|peer| self.send(peer.start, nothing, 0));
            self.top_peers().for_each(|peer| self.receive(peer.start, nothing, 0, With::Nothing));
        }
        self.send_down(nothing, 0);
    }

    pub fn broadcast(&mut self, root: Rank, destination: *mut u8, source: *const u8, len: usize) {
        let place = self.place;
        // A few neighbours all read the root's buffer, and it sends two others no more than slices.
        let is_small_team = place.size <= 3 || place.is_small_run();
        if len > SLICE_BROADCAST_ABOVE && !is_small_team {
            self.by_slices(Some(root), destination, source, 1, len);
        } else {
            self.flood(root, destination, source, len);
        }
        if place.rank == root {
            self.copy(destination, source, len);
        }
    }

    /// Floods the tree from wherever the root is in it.
    fn flood(&mut self, root: Rank, destination: *mut u8, source: *const u8, len: usize) {
        let place = self.place;
        let holder =
            |spans: &[Span]| spans.iter().find(|span| span.contains(&root)).map(|span| span.start);
        let is_below = (place.rank..place.end).contains(&root);
        let upstream =
            if is_below { holder(&place.children) } else { place.parent.or(holder(&place.top)) };
        // A member that passes nothing on can have several pieces on their way.
        let is_last = !is_below && place.children.is_empty() && len > PIECE;
        let with = if is_last { With::Deferred } else { With::Nothing };
        for (at, len) in pieces(self.rooted_piece(len), 1, len) {
            let to = destination.wrapping_add(at);
            let from = if upstream.is_some() { to.cast_const() } else { source.wrapping_add(at) };
            upstream.into_iter().for_each(|peer| self.receive(peer, to, len, with));
            self.limit_unread(len);
            match place.parent {
                _ if !is_below => {}
                Some(parent) => self.send(parent, from, len),
                None => self.top_peers().for_each(|peer| self.send(peer.start, from, len)),
            }
            let children =
                place.children.iter().rev().filter(|child| Some(child.start) != upstream);
            children.for_each(|child| self.send(child.start, from, len));
            self.tag += 1;
        }
        if is_last {
            self.join();
        }
    }

    /// Combines `own` with what the children send, in `work`. Returns where the result is.
    #[inline]
    fn fold_children(&mut self, work: *mut u8, own: *const u8, len: usize) -> *const u8 {
        self.place.children.iter().fold(own, |so_far, child| {
            self.receive(child.start, work, len, With::Left(so_far));
            work
        })
    }

    /// Combines in `out` what `members` send, with `own` in this member's turn if it has one.
    /// `spare` is used in place of `out` until then.
    #[inline]
    fn fold(&mut self, members: &[Span], out: *mut u8, spare: *mut u8, own: *const u8, len: usize) {
        let place = self.place;
        let turn = members.iter().position(|span| span.start == place.rank);
        let (before, after) = match turn {
            Some(turn) => (&members[..turn], &members[turn + 1..]),
            None => (members, &[][..]),
        };
        match before {
            [] if after.is_empty() => self.copy(out, own, len),
            [] => {}
            [only] if turn.is_some() => self.receive(only.start, out, len, With::Right(own)),
            _ => {
                for (index, span) in before.iter().enumerate() {
                    let with = if index == 0 { With::Nothing } else { With::Left(spare) };
                    self.receive(span.start, spare, len, with);
                }
                if turn.is_some() {
                    self.take(out, own, len, With::Left(spare));
                }
            }
        }
        after.iter().fold(if before.is_empty() { own } else { out }, |so_far, span| {
            self.receive(span.start, out, len, With::Left(so_far));
            out
        });
    }

    pub fn reduce(
        &mut self,
        root: Rank,
        destination: *mut u8,
        source: *const u8,
        size: usize,
        count: usize,
    ) {
        let place = self.place;
        let is_root = place.rank == root;
        let piece = self.rooted_piece(size * count);
        let most = (size * count).min(piece.max(size)).next_multiple_of(16);
        let needs_spare = is_root && place.parent.is_none() && destination.cast_const() == source;
        let work = self.scratch(if needs_spare || !place.children.is_empty() { most } else { 0 });
        for (at, len) in pieces(piece, size, count) {
            let own = self.fold_children(work, source.wrapping_add(at), len);
            if !is_root || place.parent.is_some() {
                self.limit_unread(len);
                self.send(place.parent.unwrap_or(root), own, len);
                // What it has sent is about to be overwritten, unless it is a leaf's own source.
                if is_root || !place.children.is_empty() {
                    self.fence_before(self.steps.len());
                }
            }
            if is_root {
                let out = destination.wrapping_add(at);
                let is_in_the_way = place.parent.is_none() && own == out.cast_const();
                self.fold(&place.top, out, if is_in_the_way { work } else { out }, own, len);
            }
            self.tag += 1;
        }
    }

    #[inline]
    pub fn allreduce(
        &mut self,
        destination: *mut u8,
        source: *const u8,
        size: usize,
        count: usize,
    ) {
        let place = self.place;
        let len = size * count;
        if len > SLICE_ABOVE && place.size > 1 {
            return self.by_slices(None, destination, source, size, count);
        }
        // This much is copied as it is sent, so no fence is needed.
        let own = self.fold_children(destination, source, len);
        if let Some(parent) = place.parent {
            self.send(parent, own, len);
            self.receive(parent, destination, len, With::Nothing);
        } else {
            let is_late = place.top.iter().skip(2).any(|span| span.start == place.rank);
            let spare = (is_late && own == destination.cast_const()).then(|| self.scratch(len));
            self.top_peers().for_each(|peer| self.send(peer.start, own, len));
            self.fold(&place.top, destination, spare.unwrap_or(destination), own, len);
        }
        self.send_down(destination, len);
    }
}
