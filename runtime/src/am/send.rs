//! Sending requests and replies.

use gasline_pshm::{Class, MAX_ANSWER, Reasons, copy};

use super::dispatch::Token;
use super::record::{Encoded, MAX_LONG, MAX_MEDIUM, Message};
use crate::event::{Local, Mode};
use crate::net::{Notice, Run};
use crate::progress::{Scope, Wait};
use crate::runtime::Runtime;
use crate::segment::Place;
use crate::thread::{Context, Thread};
use crate::topology::Route;
use crate::{Error, Rank, Result};

/// A thread that only sends still runs handlers, once in this many requests.
const REQUESTS_PER_POLL: u8 = 64;

impl Runtime {
    /// Sends a Short or Medium request. The payload is copied before this returns. Unless `mode` is
    /// `Immediate`, this may run handlers.
    #[inline(always)]
    pub fn request(&'static self, rank: Rank, message: Message<'_>, mode: Mode) -> Result<()> {
        const CALL: &str = "request";
        let thread = Thread::client(CALL)?;
        message.check(CALL, MAX_MEDIUM)?;
        let route = self.topology.route(CALL, rank)?;
        self.send(thread, (rank, route), Class::Request, message.encode(self.rank), mode)?;
        self.count_request(thread, mode);
        Ok(())
    }

    /// Sends a Short or Medium reply. The payload is copied before this returns.
    #[inline(always)]
    pub fn reply(&'static self, token: &mut Token, message: Message<'_>, mode: Mode) -> Result<()> {
        const CALL: &str = "reply";
        let thread = Self::replier(CALL, token)?;
        message.check(CALL, MAX_MEDIUM)?;
        let route = self.topology.route(CALL, token.source())?;
        let message = message.encode(self.rank);
        match (route, token.answer.take_if(|_| message.len() <= MAX_ANSWER)) {
            (Route::Neighbour(place), Some(answer)) => {
                // SAFETY: the line has room for that length.
                answer.send(message.len(), move |record| unsafe { message.write(record) });
                self.pshm.wake(place, Reasons::of(Class::Reply));
            }
            _ => self.send(thread, (token.source(), route), Class::Reply, message, mode)?,
        }
        token.replied = true;
        Ok(())
    }

    /// Sends a request whose payload goes to `address` in any segment of `rank`.
    ///
    /// # Safety
    /// The payload is readable until local completion, and the owner of the target range expects
    /// it to change.
    pub unsafe fn request_long(
        &'static self,
        rank: Rank,
        message: Message<'_>,
        address: usize,
        local: Local<'_>,
        mode: Mode,
    ) -> Result<()> {
        const CALL: &str = "Long request";
        let thread = Thread::client(CALL)?;
        // SAFETY: the caller's promise.
        unsafe { self.send_long(CALL, (rank, Class::Request), message, address, local, mode) }?;
        self.count_request(thread, mode);
        Ok(())
    }

    /// Sends a reply whose payload goes to `address` in the requester's segment.
    ///
    /// # Safety
    /// As for [`request_long`](Self::request_long). A Medium's payload ends with its handler, so as
    /// a source it needs [`Local::Now`].
    pub unsafe fn reply_long(
        &'static self,
        token: &mut Token,
        message: Message<'_>,
        address: usize,
        local: Local<'_>,
        mode: Mode,
    ) -> Result<()> {
        const CALL: &str = "Long reply";
        Self::replier(CALL, token)?;
        let to = (token.source(), Class::Reply);
        // SAFETY: the caller's promise.
        unsafe { self.send_long(CALL, to, message, address, local, mode) }?;
        token.replied = true;
        Ok(())
    }

    #[inline(always)]
    pub(super) fn replier(call: &'static str, token: &Token) -> Result<&'static Thread> {
        token.check_may_reply()?;
        let thread = Thread::current();
        if thread.context.get() == Context::Prepared {
            return Err(Error::WhilePrepared { call });
        }
        Ok(thread)
    }

    #[inline(always)]
    pub(super) fn count_request(&'static self, thread: &Thread, mode: Mode) {
        thread.requests.set(thread.requests.get().wrapping_add(1));
        if thread.requests.get().is_multiple_of(REQUESTS_PER_POLL) && mode == Mode::Wait {
            self.poll_while_sending(thread);
        }
    }

    #[inline(never)]
    fn poll_while_sending(&'static self, thread: &Thread) {
        self.progress.note_poll();
        if self.progress.has_thread() {
            self.serve(thread, Scope::Sending);
        } else {
            self.make_progress(thread, Scope::All);
        }
    }

    #[inline(always)]
    fn try_post(&'static self, thread: &Thread, to: (usize, Class), message: Encoded<'_>) -> bool {
        // SAFETY: the ring gives room for the length asked.
        thread.try_send(self, to, message.len(), move |record| unsafe { message.write(record) })
    }

    #[inline(always)]
    fn send(
        &'static self,
        thread: &Thread,
        (rank, route): (Rank, Route),
        class: Class,
        message: Encoded<'_>,
        mode: Mode,
    ) -> Result<()> {
        match route {
            Route::Neighbour(place) if self.try_post(thread, (place, class), message) => Ok(()),
            Route::Neighbour(place) => {
                self.send_to_full_ring(thread, (place, class), message, mode)
            }
            Route::Network => self.net_message(rank, class, message, Some(mode)),
        }
    }

    #[cold]
    fn send_to_full_ring(
        &'static self,
        thread: &Thread,
        (place, class): (usize, Class),
        message: Encoded<'_>,
        mode: Mode,
    ) -> Result<()> {
        match (mode, class) {
            (Mode::Immediate, _) => return Err(Error::WouldBlock),
            (Mode::Wait, Class::Request) => {
                let _note = self.note_wait("room for a request", self.topology.neighbours[place]);
                let mut wait = Wait::default();
                while !self.try_post(thread, (place, class), message) {
                    self.pause(thread, Scope::All, &mut wait);
                }
            }
            (Mode::Wait, _) => self.defer(place, class, message.to_vec()),
        }
        Ok(())
    }

    /// Whether a record of `len` bytes could be sent at once.
    pub(crate) fn has_room(&'static self, rank: Rank, class: Class, len: usize) -> bool {
        match self.topology.neighbour(rank) {
            Some(place) => {
                // SAFETY: the borrow ends with this expression.
                !self.backlog.holds(class)
                    && unsafe { Thread::current().sender(self) }.has_room(place, class, len)
            }
            None => self.net_has_room(rank, class),
        }
    }

    /// Sends a checked message without waiting, for a call that is past the point of refusing.
    pub(crate) fn send_regardless(&'static self, rank: Rank, class: Class, message: Message<'_>) {
        self.post_regardless(rank, class, message.encode(self.rank));
    }

    fn post_regardless(&'static self, rank: Rank, class: Class, message: Encoded<'_>) {
        match self.topology.neighbour(rank) {
            Some(place) if self.try_post(Thread::current(), (place, class), message) => {}
            Some(place) => self.defer(place, class, message.to_vec()),
            None => self.net_message(rank, class, message, None).expect("it asked for no room"),
        }
    }

    unsafe fn send_long(
        &'static self,
        call: &'static str,
        (rank, class): (Rank, Class),
        message: Message<'_>,
        address: usize,
        local: Local<'_>,
        mode: Mode,
    ) -> Result<()> {
        message.check(call, MAX_LONG)?;
        let route = self.topology.route(call, rank)?;
        let payload = message.payload.unwrap_or_default();
        let place = [address as u64, payload.len() as u64];
        let notice = message.encode_long(self.rank, &place);
        if payload.is_empty() {
            return self.send(Thread::current(), (rank, route), class, notice, mode);
        }
        match self.place(call, self.endpoint_holding(rank, address), address, payload.len())? {
            Place::Mapped(destination) => {
                // A call that is refused must leave the target's memory as it was.
                if mode == Mode::Immediate && !self.has_room(rank, class, notice.len()) {
                    return Err(Error::WouldBlock);
                }
                // SAFETY: the range is checked, and the caller vouches that it may change.
                unsafe { copy(destination, payload.as_ptr(), payload.len()) };
                if mode == Mode::Immediate {
                    self.post_regardless(rank, class, notice);
                    return Ok(());
                }
                self.send(Thread::current(), (rank, route), class, notice, mode)
            }
            Place::Far(target, offset) => {
                let run = Run::contiguous(payload.as_ptr().cast_mut(), offset, payload.len());
                let notice = Some(Notice::Message(class, notice.to_vec()));
                let local = if let Local::WithRemote = local { Local::Now } else { local };
                // SAFETY: as above; and the caller keeps the payload until local completion.
                unsafe { self.net_transfer(target, [run], notice, None, local, mode) }
            }
        }
    }
}
