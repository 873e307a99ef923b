//! Buffers that all peers share, so that an idle peer holds none.

const SMALLEST: usize = 128;
const CLASSES: usize = 10;

/// Recycles buffers of under 128 KiB, and tells when too many are out.
///
/// Any peer may use the first half of the budget, so peers that have stalled can hold it all. The
/// second half is a reserve that keeps the others moving.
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

    /// Whether only the reserve is left.
    pub fn is_spent(&self) -> bool {
        self.lent >= self.budget / 2
    }

    /// The most that one peer may hold while it draws on the reserve. It is a fraction of what is
    /// left, so each peer leaves something for the next. Only a peer that could not otherwise
    /// advance may exceed it.
    pub fn share(&self) -> usize {
        self.budget.saturating_sub(self.lent) / 8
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

    /// Whether a buffer from elsewhere is of one of the sizes here, and full enough to count as its size.
    pub fn suits(buffer: &Vec<u8>) -> bool {
        (SMALLEST..SMALLEST << CLASSES).contains(&buffer.capacity())
            && buffer.len() > buffer.capacity() / 4
    }

    /// Makes a buffer that [`suits`](Self::suits) one of those that are out, and leaves an empty one
    /// in its place. That is of the same class: a smaller one would be grown and brought back, and
    /// the large ones would pile up here.
    pub fn exchange(&mut self, buffer: &mut Vec<u8>) -> Vec<u8> {
        let empty = self.take(SMALLEST << class(buffer.capacity()));
        self.lent = self.lent - empty.capacity() + buffer.capacity();
        std::mem::replace(buffer, empty)
    }

    /// Takes back a buffer that is out.
    pub fn give(&mut self, mut buffer: Vec<u8>) {
        let size = buffer.capacity();
        self.lent -= size;
        if self.spare + size <= self.budget / 4 {
            self.spare += size;
            buffer.clear();
            self.free[class(size)].push(buffer);
        }
    }
}

fn class(size: usize) -> usize {
    (size / SMALLEST).ilog2() as usize
}

#[test]
fn exchanges_leave_no_more_spare_buffers_than_were_out_at_once() {
    let (mut pool, mut buffer) = (Pool::new(16 << 20), Vec::new());
    for _ in 0..100 {
        buffer.reserve(64 << 10);
        buffer.resize(20 << 10, 0);
        let sent = pool.exchange(&mut buffer);
        pool.give(sent);
    }
    assert_eq!((pool.lent, pool.spare), (0, 64 << 10));
}
