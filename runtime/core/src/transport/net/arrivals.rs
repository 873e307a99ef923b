//! Records of one class that have come by a stream and wait to be handled.
//!
//! They gather in a buffer, which then becomes a batch. Any number of threads take records from a
//! batch with no lock, so a slow handler holds up nothing but its own record.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use gasline_pshm::Record;

use crate::Rank;

/// A buffer that a burst has grown past this is given back.
const KEPT_BYTES: usize = 1 << 20;

fn words_for(len: usize) -> usize {
    (8 + len).div_ceil(16)
}

#[derive(Default)]
pub struct Batch {
    /// Laid out as in a ring: each record follows its 8-byte length, which is aligned to 16.
    words: Vec<u128>,
    /// The first word of the first record that no thread has taken.
    next: AtomicUsize,
    /// Batches are numbered in the order in which they came.
    pub number: u64,
}

impl Batch {
    /// Returns whether this thread got any.
    pub fn take_each(&self, mut take: impl FnMut(Record)) -> bool {
        let mut at = self.next.load(Relaxed);
        let mut took = false;
        while at < self.words.len() {
            // No reference is made, since handlers on other threads may write to their records.
            let start = self.words.as_ptr().wrapping_add(at).cast_mut().cast::<u64>();
            // SAFETY: a record starts here, and nothing writes to its length.
            let len = unsafe { start.read() } as usize;
            if self.next.compare_exchange(at, at + words_for(len), Relaxed, Relaxed).is_ok() {
                take(Record { bytes: start.wrapping_add(1).cast(), len });
                took = true;
            }
            at = self.next.load(Relaxed);
        }
        took
    }

    fn is_taken(&self) -> bool {
        self.next.load(Relaxed) == self.words.len()
    }
}

#[derive(Default)]
pub struct Arrivals {
    filling: Vec<u128>,
    /// What each run of records from one rank has cost it: in the buffer, and in the batch.
    filling_costs: Vec<(Rank, usize)>,
    batch_costs: Vec<(Rank, usize)>,
    batch: Arc<Batch>,
    /// For each thread that is taking records, the number of its batch.
    takers: Vec<u64>,
}

impl Arrivals {
    /// Whether there are records to be taken, or credit to be repaid for them.
    #[inline]
    pub fn has_work(&self) -> bool {
        !(self.filling.is_empty() && self.batch_costs.is_empty())
    }

    pub fn is_drained(&self) -> bool {
        !self.has_work() && self.takers.is_empty()
    }

    /// The number of the batch that has the latest record, unless every record has been handled.
    pub fn mark(&self) -> Option<u64> {
        (!self.is_drained()).then(|| self.batch.number + u64::from(!self.filling.is_empty()))
    }

    /// Whether the batches up to the mark have been handled to the end.
    pub fn has_handled(&self, mark: u64) -> bool {
        let first_untaken = self.batch.number + u64::from(self.batch.is_taken());
        first_untaken > mark && self.takers.iter().all(|number| *number > mark)
    }

    #[inline]
    pub fn push(&mut self, source: Rank, record: &[u8], cost: usize) {
        let start = self.filling.len();
        let words = words_for(record.len());
        self.filling.reserve(words);
        // SAFETY: there is room for those words, and the length, the record and the zeroes fill them.
        unsafe {
            let first = self.filling.as_mut_ptr().add(start);
            first.add(words - 1).write(0);
            first.cast::<u64>().write(record.len() as u64);
            gasline_pshm::copy(first.cast::<u8>().add(8), record.as_ptr(), record.len());
            self.filling.set_len(start + words);
        }
        match self.filling_costs.last_mut() {
            Some((last, total)) if *last == source => *total += cost,
            _ => self.filling_costs.push((source, cost)),
        }
    }

    /// One of the costs of a batch that has all been taken, though a handler may still be running.
    pub fn pop_cost(&mut self) -> Option<(Rank, usize)> {
        self.batch_costs.pop_if(|_| self.batch.is_taken())
    }

    /// A batch with records left in it, if there is one. Call [`end`](Self::end) after dropping it.
    pub fn start(&mut self) -> Option<Arc<Batch>> {
        if self.batch_costs.is_empty() {
            if self.filling.is_empty() {
                return None;
            }
            let words = std::mem::take(&mut self.filling);
            let fresh = Batch { words, next: AtomicUsize::new(0), number: self.batch.number + 1 };
            match Arc::get_mut(&mut self.batch) {
                Some(batch) => self.filling = std::mem::replace(batch, fresh).words,
                None => self.batch = Arc::new(fresh),
            }
            self.filling.clear();
            std::mem::swap(&mut self.filling_costs, &mut self.batch_costs);
        }
        self.takers.push(self.batch.number);
        Some(Arc::clone(&self.batch))
    }

    pub fn end(&mut self, number: u64) {
        let taker = self.takers.iter().position(|other| *other == number);
        self.takers.swap_remove(taker.expect("each end follows its start"));
        if self.batch.words.capacity() > KEPT_BYTES / 16 && self.batch.is_taken() {
            self.batch = Arc::new(Batch { number: self.batch.number, ..Batch::default() });
        }
    }
}
