//! Breadth-first search of an undirected graph, a level at a time.
//!
//! Vertex `v` belongs to rank `v % ranks`. A rank tells the owner of each neighbour of its
//! frontier, through an aggregator, and the owner keeps the first parent that it hears of.

mod edge_list;
mod graph;

use std::collections::VecDeque;
use std::path::PathBuf;

use gasline::{MainResult, World};

use self::edge_list::EdgeList;
use self::graph::{Adjacency, Edge, Kronecker, admit};
use super::room::Room;
use super::{Outcome, check, input, timed};

const UNREACHED: u32 = u32::MAX;

/// Breadth-first search of a Kronecker graph, or of a graph from a file.
#[derive(Debug, Clone, clap::Parser)]
pub struct Options {
    /// Generate 2^N vertices, with 16 edges for each
    #[arg(long, value_name = "N", default_value_t = 18, value_parser = clap::value_parser!(u32).range(1..=31))]
    pub scale: u32,
    /// Read the graph from a MatrixMarket file, or one with two vertex numbers on each line
    #[arg(long, value_name = "FILE", conflicts_with = "scale")]
    pub edges: Option<PathBuf>,
    /// The vertex to start from [default: the first of the first edge]
    #[arg(long, value_name = "VERTEX")]
    pub root: Option<u64>,
}

/// The edges that this rank contributes, and on rank 0 what every rank must know.
struct Input {
    edges: Vec<Edge>,
    vertices: u32,
    root: u32,
}

impl Input {
    fn generated(world: &World, options: &Options) -> MainResult<Self> {
        let graph = Kronecker { scale: options.scale };
        let (vertices, root) = (graph.vertices(), options.root.unwrap_or(graph.edge(0)[0].into()));
        if root >= vertices.into() {
            return Err(format!("there is no vertex {root}; give a --root below {vertices}").into());
        }
        admit(Room::measure(), vertices, graph.edges(), "give a smaller --scale")?;
        let mine = (world.rank().into()..graph.edges()).step_by(world.size() as usize);
        Ok(Self {
            edges: mine.map(|number| graph.edge(number)).collect(),
            vertices,
            root: root as u32,
        })
    }

    /// Rank 0 alone reads the file, so no other host needs it.
    fn read(world: &World, path: &std::path::Path, root: Option<u64>) -> MainResult<Self> {
        if world.rank() != 0 {
            return Ok(Self { edges: Vec::new(), vertices: 0, root: 0 });
        }
        let list = input::read(path, |text| EdgeList::parse(text, Room::measure()))?;
        let find = |label| {
            list.vertex(label).ok_or(format!("no edge of {} has vertex {label}", path.display()))
        };
        let root = root.map_or(Ok(0), find)?;
        Ok(Self { vertices: list.vertices(), root, edges: list.edges })
    }
}

/// What a rank knows of the search.
struct Visits {
    /// For each of its vertices, the parent and the depth.
    found: Vec<[u32; 2]>,
    /// Its vertices at `depth`, by their places in `found`.
    frontier: Vec<u32>,
    depth: u32,
}

/// Collective: gives each rank the neighbours of its own vertices.
fn distribute(world: &World, edges: &[Edge], own_vertices: usize) -> MainResult<Adjacency> {
    let size = world.size();
    let mut arcs = world.aggregator(Vec::new(), |arcs, _, arc: Edge| arcs.push(arc))?;
    for [from, to] in edges.iter().flat_map(|&[one, other]| [[one, other], [other, one]]) {
        arcs.send(from % size, &[from / size, to])?;
    }
    Ok(Adjacency::new(own_vertices, arcs.finish()?))
}

/// Collective: returns the parent and depth of each of this rank's vertices.
fn search(world: &World, graph: &Adjacency, root: u32) -> MainResult<Vec<[u32; 2]>> {
    let (me, size) = (world.rank(), world.size());
    let start = Visits { found: vec![[UNREACHED; 2]; graph.len()], frontier: Vec::new(), depth: 0 };
    let mut visits = world.aggregator(start, |visits, _, [place, parent]: [u32; 2]| {
        let found = &mut visits.found[place as usize];
        if found[0] == UNREACHED {
            *found = [parent, visits.depth];
            visits.frontier.push(place);
        }
    })?;
    if me == 0 {
        visits.send(root % size, &[root / size, root])?;
    }
    loop {
        let frontier = visits.between_rounds(|visits, _| {
            visits.depth += 1;
            std::mem::take(&mut visits.frontier)
        })?;
        if world.sum(frontier.len() as u64)? == 0 {
            return Ok(visits.finish()?.found);
        }
        for place in frontier {
            for neighbour in graph.neighbours(place) {
                visits.send(neighbour % size, &[neighbour / size, place * size + me])?;
            }
        }
    }
}

/// Whether every depth is that of a serial search, and every parent a neighbour one level up.
fn is_right(edges: Vec<Edge>, root: u32, found: &[[u32; 2]]) -> bool {
    let arcs = edges.into_iter().flat_map(|[one, other]| [[one, other], [other, one]]);
    let graph = Adjacency::new(found.len(), arcs.collect());
    let (mut depths, mut queue) = (vec![UNREACHED; found.len()], VecDeque::from([root]));
    depths[root as usize] = 0;
    while let Some(vertex) = queue.pop_front() {
        for &neighbour in graph.neighbours(vertex) {
            if depths[neighbour as usize] == UNREACHED {
                depths[neighbour as usize] = depths[vertex as usize] + 1;
                queue.push_back(neighbour);
            }
        }
    }
    (0..).zip(found).all(|(vertex, &[parent, depth])| {
        let is_child =
            || graph.neighbours(vertex).contains(&parent) && depths[parent as usize] == depth - 1;
        depth == depths[vertex as usize] && (depth == 0 || depth == UNREACHED || is_child())
    })
}

/// Collective: runs it.
pub fn run(world: &World, options: &Options) -> MainResult<Outcome> {
    let input = match &options.edges {
        Some(path) => Input::read(world, path, options.root),
        None => Input::generated(world, options),
    }?;
    let mut shape = [input.vertices, input.root];
    world.broadcast(0, &mut shape)?;
    let ([vertices, root], size) = (shape, world.size());
    let own_vertices = (world.rank()..vertices).step_by(size as usize).len();
    let graph = distribute(world, &input.edges, own_vertices)?;
    let (found, seconds) = timed(world, || search(world, &graph, root))?;

    let all = world.gather_varying(0, &input.edges)?.zip(world.gather_varying(0, &found)?);
    check(
        world,
        all.is_none_or(|(edges, found)| {
            let of = |vertex: u32| found[(vertex % size) as usize][(vertex / size) as usize];
            is_right(edges.concat(), root, &Vec::from_iter((0..vertices).map(of)))
        }),
    )?;
    let reached = || (0..).zip(&found).filter(|(_, [parent, _])| *parent != UNREACHED);
    let count = world.sum(reached().count() as u64)?;
    let deepest = world.max(reached().map(|(_, [_, depth])| *depth).max().unwrap_or(0))?;
    let arcs =
        world.sum(reached().map(|(at, _)| graph.neighbours(at).len() as u64).sum::<u64>())?;
    let summary =
        format!("breadth-first search: {count} of {vertices} vertices, to depth {deepest}");
    Ok(Outcome { summary, seconds, work: arcs / 2, unit: "edges" })
}

#[test]
fn the_check_refuses_a_wrong_depth_or_parent() {
    let check = |last| is_right(vec![[0, 1], [0, 2], [2, 3]], 0, &[[0, 0], [0, 1], [0, 1], last]);
    assert!(check([2, 2]));
    assert!(!check([2, 3]) && !check([1, 2]) && !check([UNREACHED; 2]));
}
