//! The algorithms. Each turns a call into this member's steps, and touches no memory.
//!
//! Steps run in order, but a send may still be reading its buffer until the next [`Step::Fence`]
//! or until its receiver has sent something that depends on it. A message is matched by its sender and its tag.

use super::tree::{Place, Span};
use crate::Rank;
use crate::layout::Piece;

/// Large buffers go through the tree in pieces, which overlap in time and bound the scratch space.
const PIECE: usize = 1 << 20;

/// Above this, the members of the top each reduce a slice, not the whole.
pub const SLICE_ABOVE: usize = 8 << 10;

/// What becomes of incoming bytes.
#[derive(Debug, Clone, Copy)]
pub enum With {
    Nothing,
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
    /// Waits until every earlier send has been read.
    Fence,
}

pub struct Plan<'a> {
    pub place: &'a Place,
    pub steps: &'a mut Vec<Step>,
    pub scratch: &'a mut Vec<u128>,
    pub tag: u32,
}

/// The offset and length of each piece of `count` elements. There is always one.
fn pieces(size: usize, count: usize) -> impl Iterator<Item = (usize, usize)> {
    let total = size * count;
    let piece = if total <= PIECE { total } else { (PIECE / size).max(1) * size };
    let after = move |at: &usize| Some(at + piece).filter(|next| *next < total);
    std::iter::successors(Some(0), after).map(move |at| (at, piece.min(total - at)))
}

/// The offset from `origin`'s block, and the length, of the blocks of `span`.
fn blocks(span: &Span, origin: Rank, block: usize) -> (usize, usize) {
    ((span.start - origin) as usize * block, span.len() * block)
}

impl<'a> Plan<'a> {
    #[inline]
    fn send(&mut self, peer: Rank, from: *const u8, len: usize) {
        self.steps.push(Step::Send { peer, tag: self.tag, from, len });
    }

    #[inline]
    fn receive(&mut self, peer: Rank, to: *mut u8, len: usize, with: With) {
        self.steps.push(Step::Receive { peer, tag: self.tag, to, len, with });
    }

    fn copy(&mut self, to: *mut u8, from: *const u8, len: usize) {
        if to.cast_const() != from {
            self.steps.push(Step::Take { from, to, len, with: With::Nothing });
        }
    }

    /// The plan's one scratch buffer. Ask once, since growing it would move it.
    fn scratch(&mut self, len: usize) -> *mut u8 {
        if self.scratch.len() < len.div_ceil(16) {
            self.scratch.resize(len.div_ceil(16), 0);
        }
        self.scratch.as_mut_ptr().cast()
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
        let (place, nothing) = (self.place, std::ptr::null_mut());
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

    /// Floods the tree from wherever the root is in it.
    pub fn broadcast(&mut self, root: Rank, destination: *mut u8, source: *const u8, len: usize) {
        let place = self.place;
        let holder =
            |spans: &[Span]| spans.iter().find(|span| span.contains(&root)).map(|span| span.start);
        let is_below = (place.rank..place.end).contains(&root);
        let upstream =
            if is_below { holder(&place.children) } else { place.parent.or(holder(&place.top)) };
        for (at, len) in pieces(1, len) {
            let to = destination.wrapping_add(at);
            let from = if upstream.is_some() { to.cast_const() } else { source.wrapping_add(at) };
            upstream.into_iter().for_each(|peer| self.receive(peer, to, len, With::Nothing));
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
        if place.rank == root {
            self.copy(destination, source, len);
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

    /// Combines in `out` what the top sends, with `own` in this member's turn if it has one.
    /// `spare` is used in place of `out` until then.
    #[inline]
    fn fold_top(&mut self, (out, spare): (*mut u8, *mut u8), own: *const u8, len: usize) {
        let place = self.place;
        let turn = place.top.iter().position(|span| span.start == place.rank);
        let (before, after) = match turn {
            Some(turn) => (&place.top[..turn], &place.top[turn + 1..]),
            None => (&place.top[..], &[][..]),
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
                    self.steps.push(Step::Take {
                        from: own,
                        to: out,
                        len,
                        with: With::Left(spare),
                    });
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
        let most = (size * count).min(PIECE.max(size)).next_multiple_of(16);
        let needs_spare = is_root && place.parent.is_none() && destination.cast_const() == source;
        let work = self.scratch(if needs_spare || !place.children.is_empty() { most } else { 0 });
        for (at, len) in pieces(size, count) {
            let own = self.fold_children(work, source.wrapping_add(at), len);
            if !is_root || place.parent.is_some() {
                self.send(place.parent.unwrap_or(root), own, len);
                self.steps.push(Step::Fence);
            }
            if is_root {
                let out = destination.wrapping_add(at);
                let is_in_the_way = place.parent.is_none() && own == out.cast_const();
                self.fold_top((out, if is_in_the_way { work } else { out }), own, len);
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
        let turn = place.top.iter().position(|span| span.start == place.rank);
        let overwrites_own = destination.cast_const() == source || !place.children.is_empty();
        let needs_spare = overwrites_own && turn.is_some_and(|turn| turn > 1);
        let spare = needs_spare.then(|| self.scratch((size * count).min(PIECE.max(size))));
        for (at, len) in pieces(size, count) {
            let (out, tag) = (destination.wrapping_add(at), self.tag);
            let own = self.fold_children(out, source.wrapping_add(at), len);
            match (place.parent, turn) {
                // The parent answers only when it has read what was sent, so no fence is needed.
                (Some(parent), _) => {
                    self.send(parent, own, len);
                    self.receive(parent, out, len, With::Nothing);
                }
                (None, Some(turn)) if len > SLICE_ABOVE => {
                    self.reduce_by_slices(turn, (out, spare), own, size, len / size);
                }
                // This much is copied as it is sent.
                (None, _) => {
                    self.top_peers().for_each(|peer| self.send(peer.start, own, len));
                    self.fold_top((out, spare.unwrap_or(out)), own, len);
                }
            }
            self.tag = tag;
            self.send_down(out, len);
            self.tag = tag + 2;
        }
    }

    /// Each member of the top reduces one slice, and then gives it to the others.
    fn reduce_by_slices(
        &mut self,
        turn: usize,
        (out, spare): (*mut u8, Option<*mut u8>),
        own: *const u8,
        size: usize,
        count: usize,
    ) {
        let top = &self.place.top;
        let edge = |index: usize| count * index / top.len() * size;
        let slice = |index: usize| (edge(index), edge(index + 1) - edge(index));
        let others = || {
            (0..top.len())
                .filter(|index| *index != turn)
                .map(|index| (top[index].start, slice(index)))
        };
        others().for_each(|(peer, (at, len))| self.send(peer, own.wrapping_add(at), len));
        let (at, len) = slice(turn);
        let mine = out.wrapping_add(at);
        self.fold_top((mine, spare.unwrap_or(mine)), own.wrapping_add(at), len);
        self.tag += 1;
        others().for_each(|(peer, _)| self.send(peer, mine, len));
        others().for_each(|(peer, (at, len))| {
            self.receive(peer, out.wrapping_add(at), len, With::Nothing)
        });
    }

    /// Totals go up the tree, and each member is then sent the total of the ranks before it.
    pub fn scan(&mut self, destination: *mut u8, source: *const u8, len: usize) {
        let place = self.place;
        let (stride, children) = (len.next_multiple_of(16), place.children.len());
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
                let (from, to) = (slot(index), slot(index));
                self.steps.push(Step::Take { from, to, len, with: With::Left(destination) });
            }
            self.send(child.start, slot(index), len);
        }
        let with =
            if place.rank > 0 && children == 0 { With::Left(destination) } else { With::Nothing };
        self.steps.push(Step::Take { from: slot(0), to: destination, len, with });
    }

    /// Collects this member's span at `to`. Returns its length.
    fn gather_children(&mut self, to: *mut u8, own: *const u8, block: usize) -> usize {
        let place = self.place;
        self.copy(to, own, block);
        for child in &place.children {
            let (at, len) = blocks(child, place.rank, block);
            self.receive(child.start, to.wrapping_add(at), len, With::Nothing);
        }
        (place.end - place.rank) as usize * block
    }

    fn gather_top(&mut self, destination: *mut u8, block: usize) {
        for peer in self.top_peers() {
            let (at, len) = blocks(peer, 0, block);
            self.receive(peer.start, destination.wrapping_add(at), len, With::Nothing);
        }
    }

    pub fn gather(&mut self, root: Rank, destination: *mut u8, source: *const u8, block: usize) {
        let place = self.place;
        let is_root = place.rank == root;
        let span = match () {
            () if is_root => destination.wrapping_add(root as usize * block),
            () if place.children.is_empty() => source.cast_mut(),
            () => self.scratch((place.end - place.rank) as usize * block),
        };
        let len = self.gather_children(span, source, block);
        if !is_root || place.parent.is_some() {
            self.send(place.parent.unwrap_or(root), span, len);
        }
        if is_root {
            self.gather_top(destination, block);
        }
    }

    pub fn allgather(&mut self, destination: *mut u8, source: *const u8, block: usize) {
        let place = self.place;
        let (span, all) =
            (destination.wrapping_add(place.rank as usize * block), place.size as usize * block);
        let len = self.gather_children(span, source, block);
        if let Some(parent) = place.parent {
            self.send(parent, span, len);
            self.receive(parent, destination, all, With::Nothing);
        } else {
            self.top_peers().for_each(|peer| self.send(peer.start, span, len));
            self.gather_top(destination, block);
        }
        self.send_down(destination, all);
    }

    pub fn scatter(&mut self, root: Rank, destination: *mut u8, source: *const u8, block: usize) {
        let place = self.place;
        let is_root = place.rank == root;
        for peer in self.top_peers().filter(|_| is_root) {
            let (at, len) = blocks(peer, 0, block);
            self.send(peer.start, source.wrapping_add(at), len);
        }
        let span = if is_root && place.parent.is_none() {
            source.wrapping_add(root as usize * block)
        } else {
            let len = (place.end - place.rank) as usize * block;
            let span = if place.children.is_empty() { destination } else { self.scratch(len) };
            self.receive(place.parent.unwrap_or(root), span, len, With::Nothing);
            span
        };
        for child in place.children.iter().rev() {
            let (at, len) = blocks(child, place.rank, block);
            self.send(child.start, span.wrapping_add(at), len);
        }
        self.copy(destination, span, block);
    }

    pub fn all_to_all(&mut self, destinations: &[Piece], sources: &[Piece]) {
        let Place { rank, size, .. } = *self.place;
        // Each member starts with its neighbour, so that not all send to one at once.
        for peer in (1..size).map(|distance| (rank + distance) % size) {
            self.send(
                peer,
                sources[peer as usize].address as *const u8,
                sources[peer as usize].len,
            );
        }
        let (own, from) = (destinations[rank as usize], sources[rank as usize].address);
        self.copy(own.address as *mut u8, from as *const u8, own.len);
        for peer in (1..size).map(|distance| (rank + size - distance) % size) {
            let Piece { address, len } = destinations[peer as usize];
            self.receive(peer, address as *mut u8, len, With::Nothing);
        }
    }
}
