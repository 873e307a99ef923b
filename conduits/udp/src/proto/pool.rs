//! Buffers that all peers share, so that an idle peer holds none.

const SMALLEST: usize = 128;
const CLASSES: usize = 10;

/// Recycles buffers of up to 64 KiB, and tells when too many are out.
pub struct Pool {
    free: [Vec<Vec<u8>>; CLASSES],
    spare: usize,
    lent: usize,
    budget: usize,
}

impl Pool {
    pub fn new(budget: usize) -> Self {
        Self { free: Default::default(), spare: 0, lent: 0, budget }
    }

    /// Whether the budget is spent. Only a peer that could not otherwise advance may exceed it.
    pub fn is_spent(&self) -> bool {
        self.lent >= self.budget
    }

    /// The bytes that are out.
    pub fn lent(&self) -> usize {
        self.lent
    }

    /// An empty buffer with room for `len` bytes: the last one returned, as it may be in cache.
    pub fn take(&mut self, len: usize) -> Vec<u8> {
        let size = len.max(SMALLEST).next_power_of_two();
        let reused = self.free[class(size)].pop();
        self.spare -= reused.as_ref().map_or(0, Vec::capacity);
        let buffer = reused.unwrap_or_else(|| Vec::with_capacity(size));
        self.lent += buffer.capacity();
        buffer
    }

    /// Takes back what [`take`](Self::take) gave.
    pub fn give(&mut self, mut buffer: Vec<u8>) {
        let size = buffer.capacity();
        self.lent -= size;
        if self.spare + size <= self.budget / 2 {
            self.spare += size;
            buffer.clear();
            self.free[class(size)].push(buffer);
        }
    }
}

fn class(size: usize) -> usize {
    (size / SMALLEST).ilog2() as usize
}
