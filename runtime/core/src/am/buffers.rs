//! A thread's room for messages that are in no ring, so that none of them allocates.
//!
//! A thread has at most one request under way, and one reply from a handler that runs meanwhile. So one
//! buffer for each of the two classes will do for each use.

use std::cell::{Cell, RefCell};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};

use gasline_pshm::{Class, MAX_RECORD};

use super::ActiveMessages;
use crate::sync::{leak, lock};
use crate::thread::{Context, Thread, at_thread_end};
use crate::transport::Reservation;
use crate::transport::record::OwnedRecord;

const LINE: usize = 64;

/// The distance between buffers. It ends in half a page, since a copy between addresses that are nearly
/// equal within their pages is slow.
const STRIDE: usize = MAX_RECORD.next_multiple_of(2048);

/// Aligned, so that no two threads' share a cache line.
#[repr(align(128))]
pub(super) struct Buffers {
    is_claimed: AtomicBool,
    /// Four buffers of zeroed pages, which take no memory until they are used.
    start: *mut u8,
    /// Whether the thread is running the handler of a request that it has sent its own rank.
    pub is_reply_due: Cell<bool>,
    /// The length of the record of that request's reply, or zero if there is none.
    pub reply_len: Cell<usize>,
    /// The parts after the first of a reply that goes in parts.
    pub later_replies: RefCell<Vec<OwnedRecord>>,
    /// The room in a ring of the message that the thread is preparing.
    pub reservation: Cell<Option<Reservation>>,
    /// The requests that have gone to this rank itself, and their replies.
    pub own_counts: [AtomicU64; 2],
}

// SAFETY: only the thread that has claimed them touches more than the atomics.
unsafe impl Sync for Buffers {}

impl Buffers {
    fn new() -> Self {
        let bytes = vec![0u8; 4 * STRIDE + LINE].leak().as_mut_ptr();
        Self {
            is_claimed: AtomicBool::new(true),
            start: bytes.map_addr(|address| address.next_multiple_of(LINE)),
            is_reply_due: Cell::new(false),
            reply_len: Cell::new(0),
            later_replies: RefCell::default(),
            reservation: Cell::new(None),
            own_counts: Default::default(),
        }
    }

    /// Room for the record of a message to this rank itself, aligned as in a ring.
    #[inline]
    pub fn own_record(&self, class: Class) -> *mut u8 {
        self.start.wrapping_add(usize::from(class == Class::Reply) * STRIDE + 8)
    }

    /// Room for a negotiated payload that cannot be written where its handler will read it.
    #[inline]
    pub fn payload(&self, class: Class) -> *mut u8 {
        self.start.wrapping_add((2 + usize::from(class == Class::Reply)) * STRIDE)
    }
}

impl ActiveMessages {
    /// Those of the current thread.
    #[inline]
    pub(super) fn buffers(&self, thread: &Thread) -> &'static Buffers {
        // SAFETY: the pointer is null, or was set by `claim_buffers`.
        let claimed = unsafe { thread.buffers.get().cast::<Buffers>().as_ref() };
        claimed.unwrap_or_else(|| self.claim_buffers(thread))
    }

    #[cold]
    fn claim_buffers(&self, thread: &Thread) -> &'static Buffers {
        let mut all = lock(&self.buffers);
        let idle = all.iter().copied().find(|it| !it.is_claimed.swap(true, Acquire));
        let buffers = idle.unwrap_or_else(|| *all.push_mut(leak(Buffers::new())));
        thread.buffers.set(std::ptr::from_ref(buffers).cast());
        at_thread_end(|| {
            let thread = Thread::current();
            // A thread that ends in any other context may have left a message in them.
            if thread.context.get() == Context::Client {
                thread.buffers.set(std::ptr::null());
                buffers.is_claimed.store(false, Release);
            }
        });
        buffers
    }

    /// How many requests or replies this rank has sent itself.
    pub fn own_count(&self, class: Class) -> u64 {
        let all = lock(&self.buffers);
        let counts = all.iter().filter_map(|buffers| buffers.own_counts.get(class as usize));
        counts.map(|count| count.load(Relaxed)).sum()
    }
}
