//! Finding out whether the records that had come by some moment have been handled, however many
//! have come since.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use super::{INBOX, LATE, RINGS, Reader, Running};
use crate::lease::Leased;
use crate::mailbox::Queue;

/// How far each ring of one class had been written at some moment.
#[derive(Debug, Clone, Copy)]
pub struct Mark([u64; RINGS]);

impl Reader {
    /// None if every record that has come has been handled, and that is quick to see.
    #[inline]
    pub fn mark(&self, queue: &Queue) -> Option<Mark> {
        let is_read = |(ring, end): (usize, u64)| self.cursors[ring].load(Acquire) >= end;
        if ends(queue).all(is_read) && self.is_at_rest() {
            return None;
        }
        // A writer publishes a record before it moves its own position, so the reader can be ahead.
        let mut mark = Mark(std::array::from_fn(|ring| self.cursors[ring].load(Relaxed)));
        ends(queue).for_each(|(ring, end)| mark.0[ring] = mark.0[ring].max(end));
        queue.inbox.want(mark.0[INBOX]);
        Some(mark)
    }

    /// Whether no record that has been passed is unfinished. A record goes from a hole to the thread
    /// with the turn, and from there to a pin, so the loads are in that order.
    #[inline]
    fn is_at_rest(&self) -> bool {
        !self.has_holes.load(Acquire) && !self.busy.load(Acquire) && !self.has_pins.load(Acquire)
    }

    /// True only if every record that had been written at the mark has been handled to the end.
    pub fn has_handled(&self, queue: &Queue, Mark(ends): &Mark) -> bool {
        if self.cursors.iter().zip(ends).any(|(cursor, end)| cursor.load(Acquire) < *end) {
            return false;
        }
        let takeovers = self.lock();
        let is_later = |ring: usize, position: u64| ring != LATE && position >= ends[ring];
        // A thread that is between handlers may have passed a record that it has yet to name.
        let running = || Running::from_word(self.running[self.current()].load(Acquire));
        takeovers.holes.written_before(&queue.inbox, ends[INBOX]).is_none()
            && takeovers.pins.iter().all(|pin| is_later(pin.ring, pin.lines.start))
            && (!self.busy.load(Acquire)
                || running().is_some_and(|it| is_later(it.ring, it.position)))
    }
}

/// Each ring that is in use, with the position after its last record.
#[inline]
fn ends(queue: &Queue) -> impl Iterator<Item = (usize, u64)> {
    let lanes = queue.lanes_in_use().iter().map(|lane| lane.lease().progress.load(Relaxed));
    lanes.enumerate().chain([(INBOX, queue.inbox.claimed())])
}
