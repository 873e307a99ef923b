//! Reading past a sender that has stalled between claiming room in the inbox and filling it.
//!
//! The inbox is read in the order of the claims, so such a sender would hold up all the others.
//! The reader therefore passes its lines, and remembers them as a *hole*. The senders are kept out
//! of a hole as they are out of a pinned record. Once a record is written there, the reader takes a
//! copy of it, before any record that was sent later.

use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::Instant;

use super::{INBOX, Reader, SLOW, Takeovers};
use crate::inbox::Inbox;
use crate::line::{Record, lines_for};
use crate::mailbox::Queue;

#[derive(Default)]
pub struct Holes {
    /// In the order of their positions. One may span the claims of several senders.
    pub lines: Vec<Range<u64>>,
    /// A position at which the reader has been waiting, and since when.
    waiting: Option<(u64, Instant)>,
}

/// A copy of a record that was written in a hole.
pub struct Late {
    words: Vec<u128>,
    len: usize,
    pub is_padding: bool,
}

impl Late {
    pub fn record(&mut self) -> Record {
        Record { bytes: self.words.as_mut_ptr().cast::<u8>().wrapping_add(8), len: self.len }
    }
}

impl Holes {
    /// The position of a record before `end` that has been written.
    pub fn written_before(&self, inbox: &Inbox, end: u64) -> Option<u64> {
        let positions = self.lines.iter().cloned().flatten();
        positions.take_while(|at| *at < end).find(|at| inbox.peek(*at).is_some())
    }

    /// Takes out the first record that has been written.
    fn take(&mut self, inbox: &Inbox) -> Option<Late> {
        // A search may pass a record just before it is written, and then find its sender's next one.
        let earlier = |found: &u64| self.written_before(inbox, *found);
        let start = std::iter::successors(earlier(&u64::MAX), earlier).last()?;
        let Record { bytes, len } = inbox.peek(start)?;
        let is_padding = inbox.is_padding(start);
        let mut late = Late { words: vec![0; (8 + len).div_ceil(16)], len, is_padding };
        if !is_padding {
            // SAFETY: the record is written, its lines are still in the hole, and the copy has room.
            unsafe { late.record().bytes.copy_from_nonoverlapping(bytes, len) };
        }

        let index = self.lines.iter().position(|hole| hole.contains(&start))?;
        let hole = self.lines[index].clone();
        let rest = [hole.start..start, start + lines_for(len)..hole.end];
        self.lines.splice(index..=index, rest.into_iter().filter(|part| !part.is_empty()));
        Some(late)
    }
}

/// Except for the first, these are for the thread with the turn, between handlers.
impl Reader {
    #[cold]
    pub(super) fn has_late_records(&self, inbox: &Inbox) -> bool {
        let Ok(takeovers) = self.takeovers.try_lock() else { return true };
        takeovers.holes.written_before(inbox, u64::MAX).is_some()
    }

    /// Makes a hole of the next lines if they have long been claimed. Returns whether it did.
    #[cold]
    pub(super) fn pass_stalled_sender(&self, queue: &Queue) -> bool {
        let mut takeovers = self.lock();
        let start = self.cursors[INBOX].load(Relaxed);
        let waiting = takeovers.holes.waiting.filter(|(position, _)| *position == start);
        let (_, since) =
            *takeovers.holes.waiting.insert(waiting.unwrap_or((start, Instant::now())));
        if since.elapsed() < SLOW {
            return false;
        }
        let claimed = queue.inbox.claimed();
        let end = (start..claimed).find(|at| queue.inbox.peek(*at).is_some()).unwrap_or(claimed);
        if end > start {
            takeovers.holes.lines.push(start..end);
            self.has_holes.store(true, Release);
            self.cursors[INBOX].store(end, Release);
            self.release_inbox(queue, &mut takeovers);
        }
        end > start
    }

    #[cold]
    pub(super) fn take_late(&self, queue: &Queue) -> Option<Late> {
        let mut takeovers = self.lock();
        let late = takeovers.holes.take(&queue.inbox)?;
        self.has_holes.store(!takeovers.holes.lines.is_empty(), Release);
        self.release_inbox(queue, &mut takeovers);
        Some(late)
    }

    /// Finishes with all that has been passed, but for holes and pins.
    #[cold]
    pub(super) fn release_inbox(&self, queue: &Queue, takeovers: &mut Takeovers) {
        takeovers.passed[INBOX] = self.cursors[INBOX].load(Relaxed);
        self.release(queue, takeovers, INBOX);
    }
}
