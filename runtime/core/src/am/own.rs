//! A request to the sender's own rank, which has been handled when its call returns.
//!
//! It passes through no ring, where it could wait behind other ranks' requests or be taken by another
//! thread. Its reply is kept until its handler has returned, since handlers never nest.

use std::sync::atomic::Ordering::Relaxed;

use gasline_pshm::{Class, Reasons};
use smallvec::SmallVec;

use super::ActiveMessages;
use crate::thread::Thread;
use crate::transport::Arrival;
use crate::transport::record::{Encoded, OwnedRecord};

/// There are several only if a reply goes in parts.
type Replies = SmallVec<[OwnedRecord; 1]>;

impl ActiveMessages {
    /// How many requests or replies have gone this way.
    pub fn own_count(&self, class: Class) -> u64 {
        self.own_counts.get(class as usize).map_or(0, |count| count.load(Relaxed))
    }

    /// The thread is in no handler.
    pub(super) fn run_own_request(&self, request: &Encoded<'_>) {
        let thread = Thread::current();
        let run = |record: &mut OwnedRecord, class| {
            self.own_counts[class as usize].fetch_add(1, Relaxed);
            self.dispatch(Arrival { record: record.get(), class, channel: None, in_place: None });
        };
        let mut replies = Replies::new();
        thread.as_handler(|| {
            thread.own_replies.set((&raw mut replies).cast());
            run(&mut request.to_record(), Class::Request);
            thread.own_replies.set(std::ptr::null_mut());
            replies.iter_mut().for_each(|reply| run(reply, Class::Reply));
        });
        // Another thread may be asleep, waiting for what the handlers have done.
        let pshm = self.transport.shm.pshm;
        pshm.wake(pshm.index(), Reasons::SIGNAL);
    }
}

/// Returns false if this is not the thread that is running the request's handler.
pub(super) fn keep_own_reply(reply: &Encoded<'_>) -> bool {
    // SAFETY: `run_own_request` points this at its replies, and leaves them alone meanwhile.
    let replies = unsafe { Thread::current().own_replies.get().cast::<Replies>().as_mut() };
    replies.map(|replies| replies.push(reply.to_record())).is_some()
}
