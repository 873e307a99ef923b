//! Graphs: making one, and finding the neighbours of a vertex.

use crate::applications::random;
use crate::applications::room::Room;

pub type Edge = [u32; 2];

/// Refuses a graph for whose search, and the serial one, there is no room.
pub fn admit(room: Room, vertices: u32, edges: u64, remedy: &str) -> Result<(), String> {
    room.admit(&[(vertices.into(), 72), (edges, 80)], remedy)
}

/// The graph of the Graph 500 benchmark, in which a few vertices have most of the edges.
pub struct Kronecker {
    pub scale: u32,
}

impl Kronecker {
    pub fn vertices(&self) -> u32 {
        1 << self.scale
    }

    pub fn edges(&self) -> u64 {
        16 << self.scale
    }

    /// Each bit of the two ends picks a quadrant, with odds of 57, 19, 19 and 5 in 100.
    pub fn edge(&self, number: u64) -> Edge {
        let ends = (0..u64::from(self.scale)).fold([0, 0], |[row, column], bit| {
            let roll = ((random(number << 5 | bit) >> 32) * 100) >> 32;
            let quadrant = [57, 76, 95].map(|edge| u32::from(roll >= edge)).iter().sum::<u32>();
            [row << 1 | quadrant >> 1, column << 1 | quadrant & 1]
        });
        ends.map(|vertex| self.scramble(vertex))
    }

    /// A permutation of the vertices, without which the busy ones would all be on rank 0.
    fn scramble(&self, vertex: u32) -> u32 {
        let mix = |vertex: u32| {
            let product = vertex.wrapping_add(1).wrapping_mul(0x9e37_79b1) & (self.vertices() - 1);
            product ^ product >> self.scale.div_ceil(2)
        };
        mix(mix(vertex))
    }
}

/// The neighbours of each vertex, in one array.
pub struct Adjacency {
    starts: Vec<usize>,
    neighbours: Vec<u32>,
}

impl Adjacency {
    /// Each arc goes from one of `vertices` to any number.
    pub fn new(vertices: usize, arcs: Vec<Edge>) -> Self {
        let mut starts = vec![0; vertices + 1];
        arcs.iter().for_each(|[from, _]| starts[*from as usize] += 1);
        (0..vertices).for_each(|vertex| starts[vertex + 1] += starts[vertex]);
        // Each entry is now the end of its run, and moves back to the start as the run is filled.
        let mut neighbours = vec![0; arcs.len()];
        for [from, to] in arcs {
            starts[from as usize] -= 1;
            neighbours[starts[from as usize]] = to;
        }
        Self { starts, neighbours }
    }

    pub fn len(&self) -> usize {
        self.starts.len() - 1
    }

    pub fn neighbours(&self, vertex: u32) -> &[u32] {
        &self.neighbours[self.starts[vertex as usize]..self.starts[vertex as usize + 1]]
    }
}
