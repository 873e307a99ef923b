//! Keeping a barrier behind the requests that were sent before it.
//!
//! A member enters only once its requests have reached the other members. So when all have entered,
//! every such request is in its target's memory, and each member completes the barrier once it has
//! handled all that has arrived by then. With nothing outstanding, both steps are a few loads.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::team::{Members, Team};
use crate::event::{DeferWakers, Event, Pending};
use crate::sync::{lock, try_lock};
use crate::thread::Thread;
use crate::transport::{Handling, Mark, Transport};

/// Whether a collective waits for its members' earlier requests.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Requests {
    Follow,
    Ignore,
}

/// The barriers that every member has entered, and that wait for handlers on this rank.
pub struct Order {
    pub transport: &'static Transport,
    /// Written under the lock.
    is_any: AtomicBool,
    /// Oldest first.
    barriers: Mutex<Vec<Barrier>>,
}

struct Barrier {
    mark: Mark,
    members: Members,
    done: Pending,
}

impl Order {
    pub fn new(transport: &'static Transport) -> Self {
        Self { transport, is_any: AtomicBool::new(false), barriers: Mutex::default() }
    }

    /// For a collective that follows requests: what must be done before this rank enters it.
    #[inline(always)]
    pub fn await_delivery(&self, team: &Team, requests: Requests) -> Option<Event> {
        let is_member = |rank| team.members.contains(rank);
        (requests == Requests::Follow).then(|| self.transport.fence_requests(&is_member))
    }

    /// For one that all have entered: keeps what `hold` gives while requests wait to be handled.
    #[inline(always)]
    pub fn await_handlers(&self, members: &Members, hold: impl FnOnce() -> Option<Pending>) {
        if let Some(mark) = self.transport.mark_requests()
            && let Some(done) = hold()
        {
            self.add_leaving(Barrier { mark, members: members.clone(), done });
        }
    }

    #[cold]
    fn add_leaving(&self, barrier: Barrier) {
        let mut barriers = lock(&self.barriers);
        barriers.push(barrier);
        self.is_any.store(true, Release);
        drop(barriers);
        self.transport.doorbell.wake_if_asleep();
    }

    /// Whether a barrier will complete only once this rank has run some handlers.
    #[inline]
    pub fn awaits_handlers(&self) -> bool {
        self.is_any.load(Acquire)
    }

    /// Completes those whose requests have been handled. Returns whether there were any.
    pub fn leave_barriers(&self) -> bool {
        let _wakers = DeferWakers::new();
        let Some(mut barriers) = try_lock(&self.barriers) else { return false };
        let before = barriers.len();
        let mut handling = Handling::Done;
        barriers.retain_mut(|Barrier { mark, members, .. }| {
            if handling != Handling::Queued {
                handling = self.transport.handling(mark, |rank| members.contains(rank));
            }
            handling != Handling::Done
        });
        self.is_any.store(!barriers.is_empty(), Release);
        // This thread may be one that runs no handlers. A future that is polled again does run them.
        if Thread::current().is_progress_thread.get() {
            barriers.iter().for_each(|barrier| barrier.done.wake_early());
        }
        barriers.len() < before
    }
}
