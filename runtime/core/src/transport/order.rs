//! What a barrier needs so that it overtakes no request: to know when this rank's requests have
//! arrived, and when those that have arrived here have been handled.

use super::Transport;
use crate::Rank;
use crate::event::Event;
use crate::platform::Nanos;

/// A member that takes no replies for this long may have left the barrier, and be waiting for this
/// rank in some way that reads none.
const STALL: Nanos = 10_000_000;

/// Stands for the requests that had arrived at some moment. Each part is cleared once it is handled.
pub(crate) struct Mark {
    rings: Option<gasline_pshm::Mark>,
    channels: Vec<(usize, u64)>,
    /// Taken after the others are cleared, since a request may move from them to the deferred ones.
    deferred: Option<u64>,
    /// How many deferred ones were left at the last look, and since when.
    left: (usize, Nanos),
}

/// How far the requests of a [`Mark`] have got.
#[derive(PartialEq)]
pub(crate) enum Handling {
    /// Some are in the queues, so this holds for any later mark too.
    Queued,
    /// Some of a member's have been deferred.
    Deferred,
    Done,
}

impl Transport {
    /// Done when each member has received the requests that this rank has sent it so far.
    #[inline(always)]
    pub fn fence_requests(&self, is_member: &dyn Fn(Rank) -> bool) -> Event {
        let mut delivered = Event::new();
        if self.shm.has_backlog() {
            let is_wanted = |place: usize| is_member(self.topology.neighbours[place]);
            self.shm.follow_requests(is_wanted, &mut delivered);
        }
        self.net.fence_requests(is_member, &mut delivered);
        delivered
    }

    pub fn has_deferred_requests(&self) -> bool {
        !self.deferred.is_drained()
    }

    /// None if every request that has arrived has been handled.
    #[inline(always)]
    pub fn mark_requests(&self) -> Option<Mark> {
        let rings = self.shm.pshm.mark_requests();
        let channels = self.net.mark_requests();
        if rings.is_none() && channels.is_empty() && self.deferred.is_drained() {
            return None;
        }
        Some(Mark { rings, channels, deferred: None, left: (0, 0) })
    }

    /// The deferred requests of others than members do not count, since they wait for their senders.
    pub fn handling(&self, mark: &mut Mark, is_member: impl Fn(Rank) -> bool) -> Handling {
        mark.rings.take_if(|rings| self.shm.pshm.has_handled_requests(rings));
        mark.channels.retain(|&(channel, mark)| !self.net.has_handled_requests(channel, mark));
        if mark.rings.is_some() || !mark.channels.is_empty() {
            return Handling::Queued;
        }
        let deferred = *mark.deferred.get_or_insert_with(|| self.deferred.mark());
        let left = self.deferred.count_before(deferred, &is_member);
        let now = self.platform.now();
        if left == 0 {
            return Handling::Done;
        } else if left != mark.left.0 {
            mark.left = (left, now);
        } else if now - mark.left.1 > STALL {
            self.deferred.force(deferred, is_member);
        }
        Handling::Deferred
    }
}
