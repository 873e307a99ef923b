//! The rest of a large strided or vector transfer whose caller may not wait for room.
//!
//! To queue all of it at once would take a copy of its data: here for a put, and at the target for a
//! get. So its description is kept instead, and each flush starts as much as there is room for.

use std::iter::Peekable;

use super::scattered::Scattered;
use super::streams::{RemoteCompletion, Streams, Tracking};
use super::submit::{Putting, TRANSFER, in_region};
use super::{Net, Target};
use crate::event::{Event, Pending, WhenFull};
use crate::layout::{Direction, Run};
use crate::{Rank, Result};

/// What is still to be queued. It borrows nothing from the call that described it.
pub(crate) enum Rest {
    Runs(Peekable<Box<dyn Iterator<Item = Run>>>),
    Scattered(Box<dyn Scattered>),
}

impl Rest {
    /// There is at least one run, and none is empty.
    pub fn runs(runs: impl Iterator<Item = Run> + 'static) -> Self {
        Self::Runs((Box::new(runs) as Box<dyn Iterator<Item = Run>>).peekable())
    }
}

pub struct Remainder {
    direction: Direction,
    target: Target,
    rest: Rest,
    then: Option<RemoteCompletion>,
    done: Option<Held>,
    local: Option<Held>,
}

// SAFETY: the runs are only addresses, of buffers that the caller has given up to any thread.
unsafe impl Send for Remainder {}

/// An event that stays open, and to which more operations can be added.
struct Held {
    event: Event,
    _open: Pending,
}

impl Held {
    fn new(event: &mut Event) -> Self {
        Self { _open: event.hold(), event: event.clone() }
    }
}

impl Net {
    /// Whether a transfer of `len` bytes has more than may be queued for a peer.
    pub fn is_past_bound(&self, len: usize) -> bool {
        len > self.most_queued
    }

    /// Starts a transfer that goes on as room comes, or refuses it if there is none now.
    ///
    /// # Safety
    /// As for [`put`](Self::put) or [`get`](Self::get).
    pub unsafe fn start_gradually(
        &self,
        direction: Direction,
        target: &Target,
        rest: Rest,
        mut then: Option<RemoteCompletion>,
        tracking: Tracking<'_>,
    ) -> Result<()> {
        let Target { rank, channel, .. } = *target;
        let mut link = self.admit(rank, channel, TRANSFER, WhenFull::Refuse)?;
        then.iter_mut().for_each(|then| link.streams.accept(rank, then));
        link.streams.peer(rank).0.remainder = Some(Box::new(Remainder {
            direction,
            target: *target,
            rest,
            then,
            done: tracking.done.map(Held::new),
            local: tracking.local.map(Held::new),
        }));
        self.launch(link, rank, channel, None);
        Ok(())
    }
}

impl Streams {
    /// Queues what there is room for of the peer's remainder, if it has one.
    #[inline]
    pub fn continue_remainder(&mut self, rank: Rank) {
        if let Some(remainder) = self.peer(rank).0.remainder.take() {
            self.peer(rank).0.remainder = self.queue_more(remainder);
        }
    }

    /// Returns it unless all of it has been queued.
    #[inline(never)]
    fn queue_more(&mut self, mut remainder: Box<Remainder>) -> Option<Box<Remainder>> {
        let Remainder { direction, target, rest, then, done, local } = &mut *remainder;
        let [done, local] = [done, local].map(|it| it.as_mut().map(|held| &mut held.event));
        let mut putting = Putting::new(Tracking { done, local, copy: false }, true);
        let mut has_more = true;
        while has_more {
            if !self.has_room(target.rank, TRANSFER) {
                return Some(remainder);
            }
            let done = putting.tracking.done.as_deref_mut().expect("a remainder has an event");
            // SAFETY: `start_gradually`'s caller vouched for the rest until the events are done.
            has_more = unsafe {
                match rest {
                    Rest::Scattered(pieces) => {
                        self.queue_scattered(*direction, target, &mut **pieces, done)
                    }
                    Rest::Runs(runs) => {
                        if let Some(run) = in_region(target, &mut *runs).next() {
                            match direction {
                                Direction::Put => putting.queue(self, target, run, |run| run),
                                Direction::Get => self.get_next(target, run, done, |run| run),
                            }
                        }
                        runs.peek().is_some()
                    }
                }
            };
        }
        if let Some(then) = then.take() {
            self.follow(target, putting.ticket, then, putting.tracking.done);
        }
        None
    }
}
