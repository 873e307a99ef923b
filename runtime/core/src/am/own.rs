//! A request to the sender's own rank, which has been handled when its call returns.
//!
//! It passes through no ring, where it could wait behind other ranks' requests or be taken by another
//! thread. Its payload is copied to the thread's [buffers](super::buffers). So is the record of its reply,
//! which is kept until the request's handler has returned, since handlers never nest.

use std::ptr::slice_from_raw_parts_mut;
use std::sync::atomic::Ordering::Relaxed;

use gasline_pshm::{Class, Reasons, Record, copy};

use super::ActiveMessages;
use super::buffers::Buffers;
use super::dispatch::Token;
use crate::thread::{Context, Thread};
use crate::transport::Arrival;
use crate::transport::record::{Encoded, Header};

impl Buffers {
    /// Room for a record for this rank itself, unless it is a reply that is not due or not the first.
    #[inline]
    pub fn reserve_own(&self, class: Class) -> Option<*mut u8> {
        let awaits_reply = || self.is_reply_due.get() && self.reply_len.get() == 0;
        (class == Class::Request || awaits_reply()).then(|| self.own_record(class))
    }

    #[cold]
    fn keep_later_reply(&self, reply: &Encoded<'_>) -> bool {
        if self.is_reply_due.get() {
            self.later_replies.borrow_mut().push(reply.to_record());
        }
        self.is_reply_due.get()
    }

    #[inline]
    fn count(&self, class: Class) {
        let count = &self.own_counts[class as usize];
        count.store(count.load(Relaxed) + 1, Relaxed);
    }
}

impl ActiveMessages {
    /// Returns false for a reply from another thread than the one that runs the request's handler.
    #[inline(always)]
    pub(super) fn send_to_self(&self, class: Class, message: Encoded<'_>) -> bool {
        let thread = Thread::current();
        let buffers = self.buffers(thread);
        let Some(record) = buffers.reserve_own(class) else {
            return buffers.keep_later_reply(&{ message });
        };
        let Encoded { header, args, payload } = message;
        // SAFETY: the buffer has room for any record, and no other is in it.
        unsafe {
            if !payload.is_empty() {
                copy(record.add(header.payload_offset()), payload.as_ptr(), payload.len());
            }
            self.commit_own(thread, buffers, class, header, args, payload.len());
        }
        true
    }

    /// Sends a message whose payload has `len` bytes.
    ///
    /// # Safety
    /// The payload is at the header's offset in the room that [`Buffers::reserve_own`] has given.
    #[inline(always)]
    pub(super) unsafe fn commit_own(
        &self,
        thread: &Thread,
        buffers: &Buffers,
        class: Class,
        header: Header,
        args: &[u32],
        len: usize,
    ) {
        let record = buffers.own_record(class);
        if class == Class::Reply {
            // SAFETY: the buffer has room for any record.
            unsafe { Encoded { header, args, payload: &[] }.write(record) };
            return buffers.reply_len.set(header.payload_offset() + len);
        }
        buffers.count(Class::Request);
        buffers.is_reply_due.set(true);
        thread.context.set(Context::Handler);
        let payload = slice_from_raw_parts_mut(record.wrapping_add(header.payload_offset()), len);
        // SAFETY: the caller's promise.
        unsafe { self.run(Token::new(header, Class::Request), args, payload) };
        buffers.is_reply_due.set(false);
        if buffers.reply_len.get() != 0 {
            self.run_own_replies(buffers);
        }
        // Only a client sends a request.
        thread.context.set(Context::Client);
        // Another thread may be asleep, waiting for what the handlers have done.
        if self.pshm.disarm(Reasons::SIGNAL) {
            self.pshm.ring(self.pshm.index());
        }
    }

    #[inline(never)]
    fn run_own_replies(&self, buffers: &Buffers) {
        let bytes = buffers.own_record(Class::Reply);
        self.run_own_reply(buffers, Record { bytes, len: buffers.reply_len.take() });
        if !buffers.later_replies.borrow().is_empty() {
            self.run_later_replies(buffers);
        }
    }

    #[cold]
    fn run_later_replies(&self, buffers: &Buffers) {
        for mut reply in buffers.later_replies.take() {
            self.run_own_reply(buffers, reply.get());
        }
    }

    #[inline]
    fn run_own_reply(&self, buffers: &Buffers, record: Record) {
        buffers.count(Class::Reply);
        self.dispatch(Arrival { record, class: Class::Reply, channel: None, in_place: None });
    }
}
