//! The shape of a team's collectives.
//!
//! Members are cut into clusters of consecutive ranks, first within neighbourhoods and then across
//! them. Each cluster's first member stands for it at the next level. The last level is one small
//! cluster, the top, whose members talk to each other directly: a small team needs one round. As a
//! member always stands for consecutive ranks, reductions keep rank order.

use std::ops::Range;

use crate::Rank;

/// The size of a cluster within a neighbourhood, and across the network.
const NEAR: usize = 8;
const FAR: usize = 4;

/// The ranks that a member stands for. It is the first of them.
pub type Span = Range<Rank>;

/// For each level, its members in order.
pub struct Tree(Vec<Vec<Rank>>);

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
}

impl Tree {
    /// Takes the neighbourhood of each member.
    pub fn new(neighbourhoods: &[u32]) -> Self {
        let together =
            |a: &Rank, b: &Rank| neighbourhoods[*a as usize] == neighbourhoods[*b as usize];
        let mut levels = Vec::new();
        let mut level: Vec<Rank> = (0..neighbourhoods.len() as Rank).collect();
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
                return Self(levels);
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
        let size = self.0[0].len() as Rank;
        let span =
            |level: &[Rank], index: usize| level[index]..*level.get(index + 1).unwrap_or(&size);
        let top = &self.0[self.0.len() - 1];
        let top = (0..top.len()).map(|index| span(top, index)).collect();
        let mut place =
            Place { rank, size, end: rank + 1, parent: None, children: Vec::new(), top };
        for pair in self.0.windows(2) {
            let (level, leaders) = (&pair[0], &pair[1]);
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
