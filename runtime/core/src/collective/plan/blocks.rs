//! Collectives that move a block for each member, and combine nothing.

use smallvec::SmallVec;

use super::relay::Share;
use super::{PIECE, Plan, Span, With};
use crate::Rank;
use crate::collective::tree::Place;
use crate::layout::Piece;

/// Up to this size, the blocks of an all-to-all are forwarded in bundles.
pub const MAX_BUNDLED: usize = 256;

/// A team up to this size saves too few messages by that.
const MAX_DIRECT_TEAM: Rank = 8;

/// Where each member's block is in a buffer that holds them in rank order.
#[derive(Clone, Copy)]
pub enum Blocks<'a> {
    Equal(usize),
    /// Each one's offset, and then the end. A member needs only those of the ranks that it stands
    /// for, unless it is to hold every block.
    At(&'a [usize]),
    /// Each one by itself, whatever the buffer. That is only for a team that is all top.
    Apart(&'a [Piece]),
}

impl Blocks<'_> {
    /// The blocks of `span`, in a buffer that begins with the block of `origin`.
    fn of(self, span: &Span, buffer: *const u8, origin: Rank) -> Piece {
        let ranks = [origin, span.start, span.end].map(|rank| rank as usize);
        let [origin, start, end] = match self {
            Self::Equal(block) => ranks.map(|rank| rank * block),
            Self::At(offsets) => ranks.map(|rank| offsets[rank]),
            Self::Apart(pieces) => return pieces[span.start as usize],
        };
        Piece { address: buffer.expose_provenance() + start - origin, len: end - start }
    }

    /// Where the block of `rank` is in a buffer of them all.
    fn start_of(self, rank: Rank, buffer: *const u8) -> *mut u8 {
        self.of(&(rank..rank + 1), buffer, 0).address as *mut u8
    }
}

/// One of the pieces in which a buffer is sent. The last is short, even if that makes it empty, so
/// that two ends which disagree on the length find out.
pub(super) fn cut(whole: Piece, index: usize) -> Option<(*mut u8, usize)> {
    let left = whole.len.checked_sub(index * PIECE)?;
    Some(((whole.address + index * PIECE) as *mut u8, left.min(PIECE)))
}

/// One for each member, which in a small team needs no allocation.
type Few<T> = SmallVec<[T; MAX_DIRECT_TEAM as usize]>;

/// A buffer to send or receive, with its other end.
type Transfer = Option<(Rank, Piece)>;

impl Plan<'_> {
    /// Does each round's send and receive, piece by piece, with a few pieces unread at a time. Two
    /// members that send to each other do so in rounds with the same number.
    fn exchange(&mut self, rounds: impl IntoIterator<Item = [Transfer; 2]>) {
        let mut rounds = Few::from_iter(rounds);
        let mut receives = Few::new();
        let mut batch = self.steps.len();
        let mut unread = 0;
        let mut last = std::ptr::null_mut();
        let receive_all = |plan: &mut Self, receives: &mut Few<_>| {
            for (peer, index, (to, len)) in receives.drain(..) {
                plan.tag = index as u32;
                plan.receive(peer, to, len, With::Deferred);
            }
        };
        for index in 0.. {
            let piece =
                |it: Transfer| it.and_then(|(peer, whole)| Some((peer, cut(whole, index)?)));
            rounds.retain(|round| round.iter().any(|it| piece(*it).is_some()));
            for [send, receive] in rounds.iter().map(|round| round.map(piece)) {
                if let Some((peer, (from, len))) = send {
                    // Several receivers of one piece share any copy of it.
                    if std::mem::replace(&mut last, from) != from {
                        if unread >= PIECE {
                            receive_all(self, &mut receives);
                            self.fence_before(batch);
                            batch = self.steps.len();
                            unread = 0;
                        }
                        unread += len;
                    }
                    self.tag = index as u32;
                    self.send(peer, from, len);
                }
                receives.extend(receive.map(|(peer, piece)| (peer, index, piece)));
            }
            if rounds.is_empty() {
                break;
            }
        }
        receive_all(self, &mut receives);
        self.join();
    }

    fn send_each(&mut self, sends: impl IntoIterator<Item = (Rank, Piece)>) {
        self.exchange(sends.into_iter().map(|send| [Some(send), None]));
    }

    fn receive_each(&mut self, receives: impl IntoIterator<Item = (Rank, Piece)>) {
        self.exchange(receives.into_iter().map(|receive| [None, Some(receive)]));
    }

    /// Like [`send_each`](Self::send_each), but it waits for nothing. That is for a root which is not
    /// in the top: the members above it relay its own blocks back to it, and can read no more until it
    /// has received some.
    fn offer_each(&mut self, sends: impl IntoIterator<Item = (Rank, Piece)>) {
        for (peer, whole) in sends {
            for (tag, (from, len)) in (0..).zip((0..).map_while(|index| cut(whole, index))) {
                self.tag = tag;
                self.send(peer, from, len);
            }
        }
    }

    /// Receives bytes that such a root has already.
    fn discard(&mut self, peer: Rank, whole: Piece) {
        let buffer = self.scratch(whole.len.min(PIECE));
        for (tag, (_, len)) in (0..).zip((0..).map_while(|index| cut(whole, index))) {
            self.tag = tag;
            self.receive(peer, buffer, len, With::Nothing);
        }
    }

    /// This member's block at `own`, and then those of each child.
    fn shares(&self, own: *const u8, blocks: Blocks<'_>) -> Vec<Share> {
        let Place { rank, children, .. } = self.place;
        let share = |child, span: &Span| Share { child, bytes: blocks.of(span, own, *rank) };
        let children = children.iter().map(|child| share(Some(child.start), child));
        std::iter::once(share(None, &(*rank..rank + 1))).chain(children).collect()
    }

    /// Collects at `to` the blocks of the ranks that this member stands for.
    fn gather_children(&mut self, to: *mut u8, own: *const u8, blocks: Blocks<'_>) -> Piece {
        let place = self.place;
        let of = |span: &Span| blocks.of(span, to, self.place.rank);
        let first = of(&(place.rank..place.rank + 1));
        let whole = of(&(place.rank..place.end));
        let children = Vec::from_iter(place.children.iter().map(|child| (child.start, of(child))));
        self.copy(to, own, first.len);
        self.receive_each(children);
        whole
    }

    /// If `keeps`, every member has a `destination`, and is left with the blocks that it stands for.
    pub fn gather(
        &mut self,
        root: Rank,
        (destination, source): (*mut u8, *const u8),
        blocks: Blocks<'_>,
        keeps: bool,
    ) {
        let place = self.place;
        let is_root = place.rank == root;
        let above = place.parent.unwrap_or(root);
        let span = match () {
            () if is_root || keeps => blocks.start_of(place.rank, destination),
            () if place.children.is_empty() => source.cast_mut(),
            () => return self.relay_up(&self.shares(source, blocks), above),
        };
        let span = self.gather_children(span, source, blocks);
        if is_root {
            self.offer_each(place.parent.map(|parent| (parent, span)));
        } else {
            self.send_each([(above, span)]);
        }
        let top = self.top_peers().filter(|_| is_root);
        self.receive_each(top.map(|peer| (peer.start, blocks.of(peer, destination, 0))));
    }

    pub fn allgather(&mut self, (destination, source): (*mut u8, *const u8), blocks: Blocks<'_>) {
        let place = self.place;
        let of = |span: &Span| blocks.of(span, destination, 0);
        let span = blocks.start_of(place.rank, destination);
        let span = self.gather_children(span, source, blocks);
        let all = of(&(0..place.size));
        if let Some(parent) = place.parent {
            self.send_each([(parent, span)]);
            self.receive_each([(parent, all)]);
        } else {
            let top = &place.top;
            let turn = place.top.partition_point(|it| it.start < place.rank);
            self.exchange((1..top.len()).map(|distance| {
                let [to, from] =
                    [distance, top.len() - distance].map(|it| &top[(turn + it) % top.len()]);
                [Some((to.start, span)), Some((from.start, of(from)))]
            }));
        }
        self.send_each(place.children.iter().rev().map(|child| (child.start, all)));
    }

    /// If `keeps`, `destination` takes the blocks of all the ranks that this member stands for.
    pub fn scatter(
        &mut self,
        root: Rank,
        (destination, source): (*mut u8, *const u8),
        blocks: Blocks<'_>,
        keeps: bool,
    ) {
        let place = self.place;
        let own = self.place.rank..self.place.end;
        let is_root = place.rank == root;
        let top = self.top_peers().filter(|_| is_root);
        let sends = top.map(|peer| (peer.start, blocks.of(peer, source, 0)));
        let above = place.parent.unwrap_or(root);
        if place.parent.is_some() {
            self.offer_each(sends)
        } else {
            self.send_each(sends)
        }
        let span = if is_root {
            if let Some(parent) = place.parent {
                self.discard(parent, blocks.of(&own, source, 0));
            }
            blocks.start_of(root, source).cast_const()
        } else if keeps || own.len() == 1 {
            self.receive_each([(above, blocks.of(&own, destination, own.start))]);
            destination
        } else {
            return self.relay_down(above, &self.shares(destination, blocks));
        };
        let of = |ranks: &Span| blocks.of(ranks, span, own.start);
        self.send_each(place.children.iter().rev().map(|child| (child.start, of(child))));
        let kept = if keeps { own.end } else { own.start + 1 };
        self.copy(destination, span, of(&(own.start..kept)).len);
    }

    /// Sends each block straight to its member.
    pub fn all_to_all(&mut self, destinations: &[Piece], sources: &[Piece]) {
        let rank = self.place.rank;
        let size = self.place.size;
        let own = destinations[rank as usize];
        let from = sources[rank as usize].address;
        self.copy(own.address as *mut u8, from as *const u8, own.len);
        // Each member starts with its neighbour, so that not all send to one at once.
        self.exchange((1..size).map(|distance| {
            let to = (rank + distance) % size;
            let from = (rank + size - distance) % size;
            [Some((to, sources[to as usize])), Some((from, destinations[from as usize]))]
        }));
    }

    /// An all-to-all in which every member knows every block to have this size. Small blocks go by
    /// Bruck's algorithm: each moves by one binary digit of its distance in each round.
    pub fn all_to_all_equal(&mut self, (destination, source): (*mut u8, *const u8), block: usize) {
        let rank = self.place.rank as usize;
        let size = self.place.size as usize;
        if block > MAX_BUNDLED || self.place.size <= MAX_DIRECT_TEAM {
            let piece = |buffer, rank| Blocks::Equal(block).of(&(rank..rank + 1), buffer, 0);
            let cut = |buffer| Few::from_iter((0..size as Rank).map(|rank| piece(buffer, rank)));
            return self.all_to_all(&cut(destination), &cut(source));
        }
        // The blocks in transit, by distance; and room for a round's bundle each way.
        let transit = self.scratch(3 * size * block);
        let at = |index: usize| transit.wrapping_add(index * block);
        self.copy(at(0), source.wrapping_add(rank * block), (size - rank) * block);
        self.copy(at(size - rank), source, rank * block);
        for digit in (0..=(size - 1).ilog2()).map(|power| 1 << power) {
            // Each stretch of distances with that digit: its start, its place in a bundle, its bytes.
            let starts = (digit..size).step_by(2 * digit).zip((0..).step_by(digit));
            let stretches =
                starts.map(|(start, place)| (start, place, digit.min(size - start) * block));
            let len = stretches.clone().map(|(.., len)| len).sum();
            stretches
                .clone()
                .for_each(|(start, place, len)| self.copy(at(size + place), at(start), len));
            self.send(((rank + digit) % size) as Rank, at(size), len);
            self.receive(((rank + size - digit) % size) as Rank, at(2 * size), len, With::Nothing);
            stretches
                .for_each(|(start, place, len)| self.copy(at(start), at(2 * size + place), len));
            self.fence_before(self.steps.len());
        }
        for distance in 0..size {
            let from = (rank + size - distance) % size;
            self.copy(destination.wrapping_add(from * block), at(distance), block);
        }
    }
}
