//! The shape of a team's collectives.
//!
//! Members are cut into clusters of consecutive ranks, first within neighbourhoods and then across
//! them. Each cluster's first member stands for it at the next level. The last level is one small
//! cluster, the top, whose members talk to each other directly: a small team needs one round. As a
//! member always stands for consecutive ranks, reductions keep rank order.

use std::ops::Range;

use crate::Rank;

/// The size of a cluster within a neighbourhood, and across the network.
pub const NEAR: usize = 8;
const FAR: usize = 4;

/// The most parts in a level of [`Place::levels`].
const PARTS: Rank = 8;

/// The ranks that a member stands for. It is the first of them.
pub type Span = Range<Rank>;

pub struct Tree {
    /// For each level, its members in order.
    levels: Vec<Vec<Rank>>,
    /// The first rank of each run, and then the team's size.
    runs: Vec<Rank>,
}

/// One member's part of the tree.
#[derive(Debug)]
pub struct Place {
    pub rank: Rank,
    pub size: Rank,
    /// One past the last rank that it stands for.
    pub end: Rank,
    /// None for a member of the top.
    pub parent: Option<Rank>,
    /// In rank order.
    pub children: Vec<Span>,
    pub top: Vec<Span>,
    /// The consecutive members around it that are its neighbours.
    pub run: Span,
    /// For large buffers: the parts of the team, then those of its own part, and so on.
    pub levels: Vec<Vec<Span>>,
}

impl Place {
    /// Whether the team is one run, so small that each member can hear from every other.
    #[inline]
    pub fn is_small_run(&self) -> bool {
        self.run.len() == self.size as usize && self.run.len() <= NEAR
    }

    /// The place of a run's first member among the others, with each named by `job_rank`.
    pub fn above_runs(&self, job_rank: impl Fn(Rank) -> Rank) -> Self {
        let alone = |span: &Span| job_rank(span.start)..job_rank(span.start) + 1;
        let run = alone(&self.run);
        let far = |child: &&Span| child.start >= self.run.end;
        Self {
            rank: run.start,
            size: self.size,
            end: run.end,
            parent: self.parent.map(&job_rank),
            children: self.children.iter().filter(far).map(alone).collect(),
            top: self.top.iter().map(alone).collect(),
            run,
            levels: Vec::new(),
        }
    }
}

/// Splits `all` again and again, down to `own`. The last splits have the most parts, so that the
/// slices which members own shrink fastest.
fn levels_of(mut all: Span, own: Rank) -> impl Iterator<Item = Vec<Span>> {
    std::iter::from_fn(move || {
        let len = all.end - all.start;
        let count = len.div_ceil(PARTS.pow((len - 1).checked_ilog(PARTS)?));
        let edge = |part| all.start + (u64::from(len) * u64::from(part) / u64::from(count)) as Rank;
        let parts = Vec::from_iter((0..count).map(|part| edge(part)..edge(part + 1)));
        all = parts.iter().find(|part| part.contains(&own))?.clone();
        Some(parts)
    })
}

impl Tree {
    /// Takes the neighbourhood of each member.
    pub fn new(neighbourhoods: &[u32]) -> Self {
        let together =
            |a: &Rank, b: &Rank| neighbourhoods[*a as usize] == neighbourhoods[*b as usize];
        let mut levels = Vec::new();
        let mut level: Vec<Rank> = (0..neighbourhoods.len() as Rank).collect();
        let starts = level.chunk_by(together).map(|run| run[0]);
        let starts = starts.chain([level.len() as Rank]).collect();
        loop {
            let runs = level.chunk_by(together).count();
            let is_top = level.len()
                <= if runs == 1 {
                    NEAR
                } else if runs == level.len() {
                    FAR
                } else {
                    0
                };
            if is_top {
                levels.push(level);
                return Self { levels, runs: starts };
            }
            let first = |cluster: &[Rank]| cluster[0];
            let next = if runs == level.len() {
                level.chunks(FAR).map(first).collect()
            } else {
                level.chunk_by(together).flat_map(|run| run.chunks(NEAR)).map(first).collect()
            };
            levels.push(std::mem::replace(&mut level, next));
        }
    }

    pub fn place(&self, rank: Rank) -> Place {
        let size = self.levels[0].len() as Rank;
        let span =
            |level: &[Rank], index: usize| level[index]..*level.get(index + 1).unwrap_or(&size);
        let top = &self.levels[self.levels.len() - 1];
        let top = (0..top.len()).map(|index| span(top, index)).collect();
        let own = self.runs.partition_point(|start| *start <= rank) as Rank - 1;
        let ranks = |runs: Span| self.runs[runs.start as usize]..self.runs[runs.end as usize];
        let far = levels_of(0..self.runs.len() as Rank - 1, own);
        let run = ranks(own..own + 1);
        let far = far.map(|it| it.into_iter().map(ranks).collect());
        let levels = far.chain(levels_of(run.clone(), rank)).collect();
        let mut place = Place {
            rank,
            size,
            end: rank + 1,
            parent: None,
            children: Vec::new(),
            top,
            run,
            levels,
        };
        for pair in self.levels.windows(2) {
            let level = &pair[0];
            let leaders = &pair[1];
            let cluster = span(leaders, leaders.partition_point(|leader| *leader <= rank) - 1);
            if cluster.start != rank {
                place.parent = Some(cluster.start);
                break;
            }
            let index = |rank| level.partition_point(|member| *member < rank);
            place.children.extend((index(rank) + 1..index(cluster.end)).map(|at| span(level, at)));
            place.end = cluster.end;
        }
        place
    }
}
