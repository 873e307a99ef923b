//! The shapes that a writer has met, and their numbers.
//!
//! Serde gives a struct's names one at a time, so the shapes are kept as trees in which each is a path.
//! The next name is nearly always a node's first child. Names are compared by address, which at worst
//! makes two shapes of one.

type Name = &'static str;

/// The index of a node.
pub type Link = usize;

/// The roots are the first nodes. They have no names, and serve as links to nothing.
const ROOTS: usize = 8;

/// It allocates nothing until it is used.
#[derive(Default)]
pub struct Shapes {
    nodes: Vec<Node>,
    /// The last node of each shape.
    ends: Vec<Link>,
}

#[derive(Clone, Copy)]
struct Node {
    name: Option<Name>,
    parent: Link,
    first_child: Link,
    next_sibling: Link,
    /// The number of the shape that ends here, or [`UNNUMBERED`].
    shape: usize,
}

const UNNUMBERED: usize = usize::MAX;

const ROOT: Node =
    Node { name: None, parent: 0, first_child: 0, next_sibling: 0, shape: UNNUMBERED };

impl Shapes {
    /// The empty path for a struct or a variant of this name. Several roots keep the siblings few.
    #[inline]
    pub fn root(name: Name) -> Link {
        (name.as_ptr().addr().wrapping_mul(0x9e37_79b9) >> 24) % ROOTS
    }

    /// The path to `parent`, and then `name`.
    #[inline]
    pub fn extend(&mut self, parent: Link, name: Name) -> Link {
        match self.nodes.get(parent) {
            Some(node) if self.is_named(node.first_child, name) => node.first_child,
            _ => self.find_or_add(parent, name),
        }
    }

    #[inline]
    fn is_named(&self, link: Link, name: Name) -> bool {
        self.nodes[link].name.is_some_and(|own| std::ptr::eq(own, name))
    }

    fn plant_roots(&mut self) {
        if self.nodes.is_empty() {
            self.nodes.reserve(2 * ROOTS);
            self.nodes.extend([ROOT; ROOTS]);
        }
    }

    fn find_or_add(&mut self, parent: Link, name: Name) -> Link {
        self.plant_roots();
        let first = self.nodes[parent].first_child;
        let mut child = first;
        while child >= ROOTS {
            if self.is_named(child, name) {
                return child;
            }
            child = self.nodes[child].next_sibling;
        }
        let link = self.nodes.len();
        self.nodes.push(Node { name: Some(name), parent, next_sibling: first, ..ROOT });
        self.nodes[parent].first_child = link;
        link
    }

    /// The number of the shape that a path is.
    #[inline]
    pub fn number(&mut self, end: Link) -> usize {
        match self.nodes.get(end) {
            Some(node) if node.shape != UNNUMBERED => node.shape,
            _ => self.add_shape(end),
        }
    }

    #[cold]
    fn add_shape(&mut self, end: Link) -> usize {
        self.plant_roots();
        self.nodes[end].shape = self.ends.len();
        self.ends.push(end);
        self.nodes[end].shape
    }

    /// The names of each shape, from its last to its first.
    pub fn all(&self) -> impl Iterator<Item = impl Iterator<Item = Name> + Clone> {
        self.ends.iter().map(|end| {
            let path = std::iter::successors(Some(*end), |link| Some(self.nodes[*link].parent));
            path.map_while(|link| self.nodes[link].name)
        })
    }
}
