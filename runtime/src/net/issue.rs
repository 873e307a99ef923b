//! The runtime's calls into the streams: taking the lock, waiting for room, and failing the job.

use std::sync::MutexGuard;
use std::sync::atomic::Ordering::{Relaxed, Release};

use gasline_conduit::{Atomic, Sleep};
use gasline_pshm::{Class, Record};

use super::Target;
use super::link::{Link, refused};
use super::rdma::Verb;
use super::run::Run;
use super::streams::{MAX_PACKED, Notice, Tracking};
use crate::am::{Encoded, Header};
use crate::event::{Completion, Event, Local, Mode};
use crate::progress::{Scope, Wait};
use crate::runtime::Runtime;
use crate::sync::{lock, try_lock};
use crate::thread::{Context, Thread};
use crate::{Error, Rank, Result};

type Guard = MutexGuard<'static, Link>;

impl Runtime {
    /// Publishes what is left to do and lets go of the lock. A failure ends the job.
    #[inline]
    fn release<T>(&'static self, link: Guard, result: gasline_conduit::Result<T>) -> T {
        let chores = link.chores();
        if self.net.chores.load(Relaxed) != chores {
            self.net.chores.store(chores, Release);
        }
        let is_quiet = link.is_quiet() && self.pshm.size() > 1;
        if self.net.is_quiet.load(Relaxed) != is_quiet {
            self.net.is_quiet.store(is_quiet, Relaxed);
        }
        drop(link);
        result.unwrap_or_else(|error| self.network_failed(error))
    }

    #[cold]
    fn network_failed(&'static self, error: gasline_conduit::Error) -> ! {
        self.fatal(&match error {
            gasline_conduit::Error::Peer { rank, cause } => {
                let host = self.host_name(rank).unwrap_or("an unknown host");
                format!("rank {rank} on {host} is unreachable over {}: {cause}", self.conduit)
            }
            local => local.to_string(),
        })
    }

    /// Takes the lock once there is room for an operation to `rank`.
    #[inline]
    fn admit(&'static self, rank: Rank, needs_credit: bool, mode: Mode) -> Result<Guard> {
        let link = lock(&self.net.link);
        if link.streams.has_room(rank, needs_credit) {
            return Ok(link);
        }
        drop(link);
        self.wait_for_room(rank, needs_credit, mode)
    }

    #[cold]
    fn wait_for_room(&'static self, rank: Rank, needs_credit: bool, mode: Mode) -> Result<Guard> {
        let (thread, mut wait) = (Thread::current(), Wait::default());
        loop {
            match mode {
                Mode::Wait => self.pause(thread, Scope::allowed(thread), &mut wait),
                // What is held must leave, or the room would never come.
                Mode::Immediate => drop(self.poll_network(thread) | self.flush_network()),
            }
            let link = lock(&self.net.link);
            if link.streams.has_room(rank, needs_credit) {
                return Ok(link);
            } else if mode == Mode::Immediate {
                return Err(Error::WouldBlock);
            }
        }
    }

    /// Sends or holds what was queued for `rank` under this lock.
    #[inline]
    fn launch(&'static self, mut link: Guard, rank: Rank, is_small: bool) {
        // Somebody must come back for what is held: the thread, or the poll that runs this handler.
        let thread = Thread::current();
        let will_flush = self.progress.has_thread() || thread.context.get() == Context::Handler;
        let result = link.start(self, rank, is_small && will_flush);
        self.release(link, result);
        if thread.is_progress_thread.get() {
            return;
        }
        if self.net.has_unsent() {
            // Standby keeps the thread from cutting a burst short. A lone send is no reason for it.
            self.progress.note_poll();
            self.rouse_progress_thread();
        } else {
            self.rouse_sleeping_progress_thread();
        }
    }

    pub(crate) fn net_has_room(&self, rank: Rank, class: Class) -> bool {
        lock(&self.net.link).streams.has_room(rank, class == Class::Request)
    }

    /// Sends an active message. With no `mode` it goes whether there is room or not.
    #[inline(never)]
    pub(crate) fn net_message(
        &'static self,
        rank: Rank,
        class: Class,
        message: Encoded<'_>,
        mode: Option<Mode>,
    ) -> Result<()> {
        let mut link = match mode {
            Some(mode) => self.admit(rank, class == Class::Request, mode)?,
            None => lock(&self.net.link),
        };
        message.with_head(|head| link.streams.record(rank, class, [head, message.payload]));
        self.launch(link, rank, true);
        Ok(())
    }

    /// Sends a record of the runtime's own at once, whether there is room or not.
    pub(crate) fn net_system(&'static self, rank: Rank, parts: [&[u8]; 2]) {
        let mut link = lock(&self.net.link);
        link.streams.record(rank, Class::System, parts);
        self.launch(link, rank, false);
    }

    /// # Safety
    /// The runs are in bounds, and their local sides readable until local completion.
    #[inline]
    pub(crate) unsafe fn net_put(
        &'static self,
        target: Target,
        runs: impl IntoIterator<Item = Run>,
        notice: Option<Notice>,
        Completion { done, local, mode }: Completion<'_>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.net_transfer(target, runs, notice, Some(done), local, mode) }
    }

    /// Puts `runs`, and sends `notice` after them. With a notice, at most one run goes by RDMA.
    ///
    /// # Safety
    /// As for [`net_put`](Self::net_put).
    pub(crate) unsafe fn net_transfer(
        &'static self,
        mut target: Target,
        runs: impl IntoIterator<Item = Run>,
        mut notice: Option<Notice>,
        done: Option<&mut Event>,
        local: Local<'_>,
        mode: Mode,
    ) -> Result<()> {
        let mut source_read = Event::new();
        let copy = mode == Mode::Immediate && matches!(local, Local::Now);
        let local = match local {
            Local::Now => Some(&mut source_read),
            Local::WithRemote => None,
            Local::Event(event) => Some(event),
        };
        let mut tracking = Tracking { done, local, copy };
        target.packed |= notice.is_some();
        let needs_credit = matches!(notice, Some(Notice::Message(Class::Request, _)));
        let mut link = self.admit(target.rank, needs_credit, mode)?;
        let mut is_small = true;
        for run in runs {
            link = self.keep_room(link, target.rank, mode)?;
            is_small &= run.len() <= MAX_PACKED;
            let Some(key) = target.key_for(&run).filter(|_| !copy) else {
                if run.len() > 0 {
                    // SAFETY: the caller's promise.
                    unsafe { link.streams.put(target, run, &mut tracking) };
                }
                continue;
            };
            let (local, done) = (tracking.local.as_deref_mut(), tracking.done.as_deref_mut());
            // SAFETY: the caller's promise.
            let ticket =
                unsafe { link.streams.start_rdma(Verb::Put, (target, key), run, local, done) };
            let is_ordered = |link: &mut Link| {
                link.conduit.rdma().is_some_and(|rdma| rdma.orders_message_after_put(run.len()))
            };
            if let Some(notice) = notice.take_if(|_| !is_ordered(&mut link)) {
                link.streams.notify_after(ticket, notice, tracking.done.as_deref().cloned());
            }
        }
        if let Some(notice) = notice {
            link.streams.notify(target, notice, tracking.done);
        }
        self.launch(link, target.rank, is_small);
        self.wait_in_any_context(&source_read);
        Ok(())
    }

    /// Waits for room part of the way through a transfer. One that may not wait just goes on.
    #[inline]
    fn keep_room(&'static self, link: Guard, rank: Rank, mode: Mode) -> Result<Guard> {
        if mode == Mode::Immediate || link.streams.has_room(rank, false) {
            return Ok(link);
        }
        self.launch(link, rank, false);
        self.admit(rank, false, mode)
    }

    /// # Safety
    /// The runs are in bounds, and their local sides writable until `done` is done.
    pub(crate) unsafe fn net_get(
        &'static self,
        target: Target,
        runs: impl IntoIterator<Item = Run>,
        done: &mut Event,
        mode: Mode,
    ) -> Result<()> {
        let mut link = self.admit(target.rank, false, mode)?;
        let mut is_small = true;
        for run in runs {
            link = self.keep_room(link, target.rank, mode)?;
            is_small &= run.len() <= MAX_PACKED;
            // SAFETY: the caller's promise.
            unsafe { queue_get(&mut link, target, run, done) };
        }
        self.launch(link, target.rank, is_small);
        Ok(())
    }

    /// A get for the runtime itself, which starts whether there is room or not.
    ///
    /// # Safety
    /// As for [`net_get`](Self::net_get).
    pub(crate) unsafe fn net_fetch(&'static self, target: Target, run: Run, done: &mut Event) {
        let mut link = lock(&self.net.link);
        // SAFETY: the caller's promise.
        unsafe { queue_get(&mut link, target, run, done) };
        self.launch(link, target.rank, false);
    }

    /// By the adapter if `target` has a key.
    ///
    /// # Safety
    /// The word is in bounds and aligned, and `fetched` null or writable until completion.
    #[inline(never)]
    pub(crate) unsafe fn net_atomic(
        &'static self,
        target: Target,
        offset: usize,
        atomic: Atomic,
        fetched: *mut u8,
        Completion { done, mode, .. }: Completion<'_>,
    ) -> Result<()> {
        let mut link = self.admit(target.rank, false, mode)?;
        let (streams, word) =
            (&mut link.streams, Run::contiguous(fetched, offset, atomic.ty.size()));
        // SAFETY: the caller's promise.
        unsafe {
            match target.key {
                Some(key) => {
                    streams.start_rdma(Verb::Atomic(atomic), (target, key), word, None, Some(done));
                }
                None if fetched.is_null() => streams.atomic(target, offset, atomic, Some(done)),
                None => streams.fetch_atomic(target, word, atomic, done),
            }
        }
        self.launch(link, target.rank, true);
        Ok(())
    }

    /// Waits until every peer has received, though perhaps not handled, all that clients have sent.
    pub(crate) fn net_fence(&'static self) -> Result<()> {
        // A completion may release a notice, which the fence must follow.
        self.wait_until(|| lock(&self.net.link).streams.tickets.is_empty())?;
        let (mut link, mut done) = (lock(&self.net.link), Event::new());
        link.streams.fence(&mut done);
        let result = link.flush(self);
        self.release(link, result);
        self.wait(&done)
    }

    /// Returns whether an operation advanced. If another thread is in the network, none does.
    pub(crate) fn poll_network(&'static self, thread: &Thread) -> bool {
        let Some(mut link) = try_lock(&self.net.link).filter(|_| self.net.is_open) else {
            return false;
        };
        let result = link.poll(self);
        let (worked, stirred) = self.release(link, result);
        // The conduit may have set a timer that a sleeping progress thread knows nothing of.
        if stirred && !thread.is_progress_thread.get() {
            self.rouse_sleeping_progress_thread();
        }
        worked
    }

    /// Sends what is held or was refused. Returns whether anything left.
    pub(crate) fn flush_network(&'static self) -> bool {
        let Some(mut link) = try_lock(&self.net.link) else { return false };
        let result = link.flush(self);
        let moved = self.release(link, result);
        if moved && !Thread::current().is_progress_thread.get() {
            self.rouse_sleeping_progress_thread();
        }
        moved
    }

    pub(crate) fn prepare_network_sleep(&'static self) -> Sleep {
        let mut link = lock(&self.net.link);
        let result = link.prepare_sleep();
        self.release(link, result)
    }

    /// Serves a message that a neighbour sent through shared memory.
    pub(crate) fn receive_frame(&'static self, source: Rank, frame: &[u8]) {
        let mut link = lock(&self.net.link);
        let result = link.streams.receive(source, frame);
        self.release(link, result.map_err(|refusal| refused(source, refusal)));
    }

    /// Gives `take` the queued records of a class, unless another thread is handling that class.
    pub(crate) fn take_arrivals(&'static self, class: Class, take: impl FnMut(Record)) -> bool {
        let Some(mut batch) = try_lock(&self.net.handling[class as usize]) else { return false };
        let mut link = lock(&self.net.link);
        std::mem::swap(&mut *batch, &mut link.streams.arrivals[class as usize]);
        self.release(link, Ok(()));
        batch.for_each(take);
        if class == Class::Request {
            let mut link = lock(&self.net.link);
            batch.for_each(|record| {
                // SAFETY: the record was checked as it arrived, and handlers cannot reach its header.
                let header = unsafe { record.bytes.cast::<Header>().read() };
                link.streams.repay(header.source(), record.len);
            });
            self.release(link, Ok(()));
        }
        let took = !batch.is_empty();
        batch.clear();
        took
    }
}

unsafe fn queue_get(link: &mut Link, target: Target, run: Run, done: &mut Event) {
    // SAFETY: both callers vouch for the local side.
    unsafe {
        match target.key_for(&run) {
            Some(key) => {
                link.streams.start_rdma(Verb::Get, (target, key), run, None, Some(done));
            }
            None => link.streams.get(target, run, done),
        }
    }
}
