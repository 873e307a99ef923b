//! Large allreduces and broadcasts, in which no member sends much more than twice the buffer.
//!
//! The team is split into [`levels`](super::Place::levels) of up to eight parts, and at each level a
//! part's members own equal slices of the buffer. Going up, the parts' slices are combined into the
//! smaller ones of their group: a reduce-scatter. Going down, those are gathered again. A part is
//! consecutive ranks, so rank order is kept, and the large exchanges are within a neighbourhood.
//!
//! Pieces follow each other one level apart, so that shared memory and the network work at once.

use std::ops::Range;

use super::{PIECE, Plan, Span, With, pieces};
use crate::Rank;

/// More than the levels of any team, up and down.
const TAGS_PER_PIECE: u32 = 64;

/// One piece of the call.
#[derive(Clone, Copy)]
struct Buffers {
    destination: *mut u8,
    source: *const u8,
    size: usize,
    count: usize,
    /// That of a broadcast, which is the only member to contribute and needs no result.
    root: Option<Rank>,
}

/// One piece at one level.
#[derive(Clone, Copy)]
struct Stage<'a> {
    piece: Buffers,
    parts: &'a [Span],
    is_going_up: bool,
    tag: u32,
    scratch: *mut u8,
}

/// What is done for all the stages of a turn before the next is done for any.
#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Send,
    StartGets,
    /// Work that needs none of those gets, and so overlaps them.
    Near,
    Far,
}

impl Buffers {
    /// The bytes that `rank` owns among `members`.
    fn slice(&self, members: &Span, rank: Rank) -> Range<usize> {
        let edge = |rank: Rank| self.count * (rank - members.start) as usize / members.len();
        edge(rank) * self.size..edge(rank + 1) * self.size
    }

    /// Those of `members` that own any of `bytes`, each with what it owns of them.
    fn owners(
        self,
        members: Span,
        mut bytes: Range<usize>,
    ) -> impl Iterator<Item = (Rank, Range<usize>)> {
        std::iter::from_fn(move || {
            let first = (!bytes.is_empty()).then(|| bytes.start / self.size)?;
            let owner = members.start + (((first + 1) * members.len() - 1) / self.count) as Rank;
            let end = self.slice(&members, owner).end.min(bytes.end);
            Some((owner, std::mem::replace(&mut bytes.start, end)..end))
        })
    }

    /// The room for any one slice of `members`.
    fn stride(&self, members: &Span) -> usize {
        (self.count.div_ceil(members.len()) * self.size).next_multiple_of(16)
    }
}

fn group(parts: &[Span]) -> Span {
    parts[0].start..parts[parts.len() - 1].end
}

impl Plan<'_> {
    /// An allreduce, or with a `root` a broadcast.
    pub(super) fn by_slices(
        &mut self,
        root: Option<Rank>,
        destination: *mut u8,
        source: *const u8,
        size: usize,
        count: usize,
    ) {
        let piece = |(at, len)| {
            let destination = destination.wrapping_add(at);
            let source = source.wrapping_add(at);
            Buffers { destination, source, size, count: len / size, root }
        };
        let all = Vec::from_iter(pieces(PIECE, size, count).map(piece));
        let levels = &self.place.levels;
        // For each level: a spare slice, and where the parts' slices land if they come by network.
        let mut scratch_at = vec![0];
        for parts in levels {
            let slices = if self.is_near(parts) { 1 } else { 1 + parts.len() };
            let len = if root.is_none() { slices * all[0].stride(&group(parts)) } else { 0 };
            scratch_at.push(scratch_at[scratch_at.len() - 1] + len);
        }
        let scratch = self.scratch(scratch_at[levels.len()]);
        // Turns count from when the first piece reaches the top, since members differ in depth.
        for turn in 1 - levels.len() as isize..(all.len() + levels.len()) as isize {
            let mut stages = Vec::new();
            for (depth, parts) in levels.iter().enumerate() {
                for (is_going_up, index) in
                    [(true, turn + depth as isize), (false, turn - depth as isize - 1)]
                {
                    let Some(&piece) = all.get(index as usize) else { continue };
                    let tag =
                        index as u32 * TAGS_PER_PIECE + 2 * depth as u32 + u32::from(is_going_up);
                    let scratch = scratch.wrapping_add(scratch_at[depth]);
                    stages.push(Stage { piece, parts, is_going_up, tag, scratch });
                }
            }
            let start = self.steps.len();
            for pass in [Pass::Send, Pass::StartGets, Pass::Near, Pass::Far] {
                match pass {
                    // This turn overwrites what the last one sent.
                    Pass::StartGets => self.fence_before(start),
                    Pass::Far => self.join(),
                    _ => {}
                }
                stages.iter().for_each(|stage| self.run_stage(stage, pass));
            }
        }
    }

    fn is_near(&self, parts: &[Span]) -> bool {
        group(parts).len() <= self.place.run.len()
    }

    fn run_stage(&mut self, stage: &Stage<'_>, pass: Pass) {
        let Stage { piece, parts, is_going_up, .. } = *stage;
        let rank = self.place.rank;
        let turn = parts.partition_point(|part| part.end <= rank);
        let own = &parts[turn];
        let whole = [group(parts)];
        let wide = piece.slice(own, rank);
        let narrow = piece.slice(&whole[0], rank);
        let is_in_source = piece.root.map_or(is_going_up && own.len() == 1, |root| root == rank);
        let mine = if is_in_source { piece.source } else { piece.destination.cast_const() };
        let has_data = |part: &Span| piece.root.is_none_or(|root| part.contains(&root));
        // What this member has and who wants it; and what it wants and who has that.
        let ((held, takers), (wanted, givers)) = match is_going_up {
            true => ((wide, &whole[..]), (narrow, parts)),
            false => ((narrow, parts), (wide, &whole[..])),
        };
        self.tag = stage.tag;
        if pass == Pass::Send {
            let takers = takers.iter().filter(|_| !is_going_up || has_data(own));
            for (peer, bytes) in takers.flat_map(|it| piece.owners(it.clone(), held.clone())) {
                if peer != rank && Some(peer) != piece.root {
                    self.send(peer, mine.wrapping_add(bytes.start), bytes.len());
                }
            }
        } else if is_going_up && piece.root.is_none() {
            self.reduce_slice(stage, pass, turn, mine, wanted);
        } else if pass != Pass::Far && piece.root != Some(rank) {
            let givers = givers.iter().filter(|part| !is_going_up || has_data(part));
            for (peer, bytes) in givers.flat_map(|it| piece.owners(it.clone(), wanted.clone())) {
                if peer != rank && self.place.run.contains(&peer) == (pass == Pass::Near) {
                    let to = piece.destination.wrapping_add(bytes.start);
                    self.receive(peer, to, bytes.len(), With::Deferred);
                }
            }
        }
    }

    /// Combines what each part has of `slice`. This member is in the part at `turn`, with `mine`.
    fn reduce_slice(
        &mut self,
        &Stage { piece, parts, scratch, .. }: &Stage<'_>,
        pass: Pass,
        turn: usize,
        mine: *const u8,
        slice: Range<usize>,
    ) {
        let place = self.place;
        let stride = piece.stride(&group(parts));
        let landing = |index: usize, at: usize| scratch.wrapping_add((1 + index) * stride + at);
        let givers = |index: usize| {
            let owners = piece.owners(parts[index].clone(), slice.clone());
            owners.map(|(peer, bytes)| (peer, bytes.start - slice.start, bytes.len()))
        };
        if pass == Pass::StartGets {
            for index in 0..parts.len() {
                for (peer, at, len) in givers(index).filter(|it| !place.run.contains(&it.0)) {
                    self.receive(peer, landing(index, at), len, With::Deferred);
                }
            }
        }
        if pass != if self.is_near(parts) { Pass::Near } else { Pass::Far } {
            return;
        }
        let out = piece.destination.wrapping_add(slice.start);
        let mine = mine.wrapping_add(slice.start);
        // As one of the first two operands, this member's own bytes need no pass of their own.
        let is_fused = turn < 2 && givers(turn).all(|(peer, ..)| peer == place.rank);
        let mut so_far = (is_fused && turn == 0).then_some(mine);
        for index in (0..parts.len()).filter(|index| !is_fused || *index != turn) {
            let is_in_the_way = !is_fused && index < turn && mine == out.cast_const();
            let to = if is_in_the_way { scratch } else { out };
            for (peer, at, len) in givers(index) {
                let with = match so_far {
                    Some(left) => With::Left(left.wrapping_add(at)),
                    None if is_fused => With::Right(mine.wrapping_add(at)),
                    None => With::Nothing,
                };
                let to = to.wrapping_add(at);
                match peer {
                    _ if peer == place.rank => self.take(to, mine.wrapping_add(at), len, with),
                    _ if place.run.contains(&peer) => self.receive(peer, to, len, with),
                    _ => self.take(to, landing(index, at), len, with),
                }
            }
            so_far = Some(to.cast_const());
        }
    }
}
