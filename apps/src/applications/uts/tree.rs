//! The binomial trees of the UTS benchmark. A node is a SHA-1 digest, from which its children follow.

use bytemuck::{Pod, Zeroable};
use sha1_smol::Sha1;

use super::Options;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Node {
    digest: [u8; 20],
    depth: u32,
}

impl Node {
    fn new(prefix: &[u8], number: u32, depth: u32) -> Self {
        let mut hash = Sha1::from(prefix);
        hash.update(&number.to_be_bytes());
        Self { digest: hash.digest().bytes(), depth }
    }

    /// From 0 up to 2^31.
    fn roll(&self) -> u32 {
        let [.., a, b, c, d] = self.digest;
        u32::from_be_bytes([a, b, c, d]) & (u32::MAX >> 1)
    }
}

/// What has been found in some nodes.
#[repr(C)]
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
pub struct Census {
    pub nodes: u64,
    pub leaves: u64,
    pub depth: u64,
    /// Shows a node that was counted in place of another.
    checksum: u64,
}

impl Census {
    pub fn plus(self, other: Self) -> Self {
        Self {
            nodes: self.nodes + other.nodes,
            leaves: self.leaves + other.leaves,
            depth: self.depth.max(other.depth),
            checksum: self.checksum.wrapping_add(other.checksum),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Tree {
    roots: u32,
    children: u32,
    /// A node whose roll is below this has children.
    threshold: f64,
    seed: u32,
}

impl Tree {
    pub fn new(&Options { roots, children, probability, seed }: &Options) -> Result<Self, String> {
        if !(0.0..1.0).contains(&(probability * f64::from(children))) {
            return Err(format!(
                "give a --probability from 0 to below 1/{children}, or the tree may have no end"
            ));
        }
        Ok(Self { roots, children, threshold: probability * f64::from(1u32 << 31), seed })
    }

    pub fn root(&self) -> Node {
        Node::new(&[0; 16], self.seed, 0)
    }

    /// Takes up to `limit` nodes from the stack, depth first, and leaves their children there.
    pub fn explore(&self, stack: &mut Vec<Node>, limit: usize) -> Census {
        let mut census = Census::default();
        for _ in 0..limit {
            let Some(node) = stack.pop() else { break };
            let count = match node.depth {
                0 => self.roots,
                _ if f64::from(node.roll()) < self.threshold => self.children,
                _ => 0,
            };
            let depth = node.depth.saturating_add(1);
            stack.extend((0..count).map(|child| Node::new(&node.digest, child, depth)));
            let (leaves, depth) = ((count == 0).into(), node.depth.into());
            census = census.plus(Census { nodes: 1, leaves, depth, checksum: node.roll().into() });
        }
        census
    }
}
