//! Sending to neighbours, through the rings of their mailboxes.
//!
//! A record that finds no room, and whose sender cannot wait, goes to a backlog for that neighbour
//! and class. Each stays short: a neighbour that is owed replies has its requests deferred, a request
//! gets here only if there was room a moment before, and control messages have their own bounds.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{Acquire, Release};

use gasline_pshm::{Class, MAX_RECORD, Neighbourhood, Reasons, Sender, Slot};
use rustc_hash::FxHashMap;

use super::doorbell::Doorbell;
use super::record::Encoded;
use crate::event::{DeferWakers, Event, Pending, Waiter};
use crate::sync::{lock, try_lock};
use crate::thread::{Thread, at_thread_end};

type Backlog = FxHashMap<(usize, u8), VecDeque<Unsent>>;

struct Unsent {
    record: Vec<u8>,
    /// The barriers that wait until it has been sent.
    followers: Vec<Pending>,
}

pub(crate) struct Shm {
    pub pshm: &'static Neighbourhood,
    doorbell: &'static Doorbell,
    /// A bit for each class that is in the backlog. Written under its lock.
    backlogged: AtomicU8,
    /// By neighbour and class. No queue in it is empty.
    backlog: Mutex<Backlog>,
    /// Those of threads that have ended, with their lanes.
    #[expect(clippy::vec_box, reason = "a thread holds its sender by a pointer")]
    idle_senders: Mutex<Vec<Box<Sender>>>,
    /// The neighbours for whose rings threads are waiting, for a hang report.
    awaited: Mutex<Vec<usize>>,
    process: u32,
}

/// Room in a ring. It takes the sender from its thread, which gets another if it must send meanwhile.
pub(crate) struct Reservation {
    pub slot: Slot<'static>,
    _sender: BorrowedSender,
}

struct BorrowedSender {
    shm: &'static Shm,
    thread: &'static Thread,
    sender: *mut Sender,
    neighbour: usize,
    class: Class,
}

impl Drop for BorrowedSender {
    #[inline]
    fn drop(&mut self) {
        self.shm.replace_sender(self.thread, self.sender);
        // Room that was not used has become padding, which only the reader can free.
        self.shm.pshm.wake(self.neighbour, Reasons::of(self.class));
    }
}

impl Reservation {
    /// Sends the first `len` bytes.
    #[inline]
    pub fn commit(self, len: usize) {
        self.slot.commit(len);
    }
}

impl Shm {
    pub fn new(pshm: &'static Neighbourhood, doorbell: &'static Doorbell) -> Self {
        Self {
            pshm,
            doorbell,
            backlogged: AtomicU8::new(0),
            backlog: Mutex::default(),
            idle_senders: Mutex::default(),
            awaited: Mutex::default(),
            process: std::process::id(),
        }
    }

    /// Valid until the thread next reserves or ends.
    #[inline(always)]
    fn sender(&'static self, thread: &Thread) -> *mut Sender {
        if thread.sender.get().is_null() {
            self.adopt_sender(thread);
        }
        thread.sender.get()
    }

    #[cold]
    fn adopt_sender(&'static self, thread: &Thread) {
        if !thread.hands_on_sender.replace(true) {
            at_thread_end(|| {
                let thread = Thread::current();
                thread.hands_on_sender.set(false);
                // In a forked child, the lock may be held by a thread that is not there.
                if self.process == std::process::id() {
                    self.replace_sender(thread, std::ptr::null_mut());
                }
            });
        }
        let idle = lock(&self.idle_senders).pop();
        thread.sender.set(Box::into_raw(idle.unwrap_or_else(|| Box::new(Sender::new(self.pshm)))));
    }

    #[inline]
    fn replace_sender(&self, thread: &Thread, sender: *mut Sender) {
        let old = thread.sender.replace(sender);
        if !old.is_null() {
            // SAFETY: the thread owned it, and borrows it only within one send.
            self.retire(unsafe { Box::from_raw(old) });
        }
    }

    #[cold]
    fn retire(&self, mut sender: Box<Sender>) {
        sender.set_streaming(false);
        lock(&self.idle_senders).push(sender);
    }

    /// Sends the `len` bytes that `fill` copies, or returns false if there is no room.
    #[inline(always)]
    pub fn try_send(
        &'static self,
        thread: &Thread,
        neighbour: usize,
        class: Class,
        len: usize,
        fill: impl FnOnce(*mut u8),
    ) -> bool {
        // SAFETY: the sender is this thread's, and `fill` sends nothing.
        unsafe { (*self.sender(thread)).try_send(neighbour, class, len, fill) }
    }

    /// See [`Sender::set_streaming`].
    #[inline]
    pub fn set_streaming(&self, thread: &Thread, is_streaming: bool) {
        // SAFETY: the sender is this thread's, and the borrow ends here.
        if let Some(sender) = unsafe { thread.sender.get().as_mut() } {
            sender.set_streaming(is_streaming);
        }
    }

    /// The thread's sender, unless the neighbour wants no active message of this class now.
    #[inline(always)]
    fn sender_unless_paused(
        &'static self,
        thread: &Thread,
        neighbour: usize,
        class: Class,
    ) -> Option<*mut Sender> {
        let sender = self.sender(thread);
        // SAFETY: the sender is this thread's, and the borrow ends with this expression.
        let is_paused = class == Class::Request && unsafe { (*sender).is_paused_by(neighbour) };
        (!is_paused).then_some(sender)
    }

    /// Sends an active message, or returns false if there is no room.
    #[inline(always)]
    pub fn try_send_message(
        &'static self,
        neighbour: usize,
        class: Class,
        message: Encoded<'_>,
    ) -> bool {
        let Some(sender) = self.sender_unless_paused(Thread::current(), neighbour, class) else {
            return false;
        };
        // SAFETY: the sender is this thread's, and the ring gives room for the length asked.
        unsafe {
            (*sender).try_send(
                neighbour,
                class,
                message.len(),
                #[inline(always)]
                move |to| message.write(to),
            )
        }
    }

    /// Sends a request once there is room for it.
    pub fn wait_to_send(
        &'static self,
        neighbour: usize,
        message: &Encoded<'_>,
        waiter: &dyn Waiter,
    ) {
        lock(&self.awaited).push(neighbour);
        waiter.wait_for_room(&mut || self.try_send_message(neighbour, Class::Request, *message));
        let mut awaited = lock(&self.awaited);
        let index = awaited.iter().position(|other| *other == neighbour);
        index.map(|index| awaited.swap_remove(index));
    }

    /// See [`Sender::reserve`].
    #[inline(always)]
    pub fn reserve(
        &'static self,
        neighbour: usize,
        class: Class,
        len: usize,
    ) -> Option<Reservation> {
        let thread = Thread::current();
        let sender = self.sender_unless_paused(thread, neighbour, class)?;
        // SAFETY: the thread gives up the sender until the slot is gone.
        let slot = unsafe { (*sender).reserve(neighbour, class, len) }?;
        thread.sender.set(std::ptr::null_mut());
        Some(Reservation {
            slot,
            _sender: BorrowedSender { shm: self, thread, sender, neighbour, class },
        })
    }

    /// Whether a record of `len` bytes could be sent at once.
    pub fn has_room(&'static self, neighbour: usize, class: Class, len: usize) -> bool {
        let sender = self.sender_unless_paused(Thread::current(), neighbour, class);
        !self.has_backlog_for(neighbour, class)
            // SAFETY: the sender is this thread's, and the borrow ends with this expression.
            && sender.is_some_and(|sender| unsafe { (*sender).has_room(neighbour, class, len) })
    }

    /// Whether the next reply would find room, however large.
    pub fn has_room_for_replies(&self, neighbour: usize) -> bool {
        !self.has_backlog_for(neighbour, Class::Reply)
            && self.pshm.has_room_in_order(neighbour, Class::Reply, 2 * MAX_RECORD)
    }

    #[inline]
    pub fn has_backlog(&self) -> bool {
        self.backlogged.load(Acquire) != 0
    }

    #[inline]
    pub fn has_backlog_of(&self, class: Class) -> bool {
        self.backlogged.load(Acquire) & 1 << class as u8 != 0
    }

    #[inline]
    fn has_backlog_for(&self, neighbour: usize, class: Class) -> bool {
        self.has_backlog_of(class) && lock(&self.backlog).contains_key(&(neighbour, class as u8))
    }

    #[cold]
    pub fn add_to_backlog(&self, neighbour: usize, class: Class, record: Vec<u8>) {
        let mut backlog = lock(&self.backlog);
        let unsent = Unsent { record, followers: Vec::new() };
        backlog.entry((neighbour, class as u8)).or_default().push_back(unsent);
        self.backlogged.fetch_or(1 << class as u8, Release);
        drop(backlog);
        self.doorbell.wake_for_retry();
    }

    /// Holds `done` until the requests in the backlog for the neighbours that are wanted have left.
    #[cold]
    pub fn follow_requests(&self, is_wanted: impl Fn(usize) -> bool, done: &mut Event) {
        for (&(neighbour, class), records) in lock(&self.backlog).iter_mut() {
            if class == Class::Request as u8 && is_wanted(neighbour) {
                records.back_mut().into_iter().for_each(|last| last.followers.push(done.hold()));
            }
        }
    }

    /// Returns whether anything left. A neighbour with no room costs one try.
    pub fn flush_backlog(&'static self, thread: &Thread) -> bool {
        let _wakers = DeferWakers::new();
        let Some(mut backlog) = try_lock(&self.backlog) else { return false };
        let mut moved = false;
        let mut classes = 0;
        backlog.retain(|&(neighbour, class), records| {
            let send = |Unsent { record, .. }: &mut Unsent| {
                // SAFETY: the ring gives room for the length asked.
                let fill = |to: *mut u8| unsafe { to.copy_from(record.as_ptr(), record.len()) };
                self.try_send(thread, neighbour, Class::ALL[class as usize], record.len(), fill)
            };
            while records.pop_front_if(send).is_some() {
                moved = true;
            }
            classes |= u8::from(!records.is_empty()) << class;
            !records.is_empty()
        });
        self.backlogged.store(classes, Release);
        moved
    }

    /// For a hang report: what lacks room, and at which neighbour.
    pub fn waiting_for(&self) -> Vec<(&'static str, usize)> {
        let awaited = try_lock(&self.awaited);
        let backlog = try_lock(&self.backlog);
        let requests = awaited.iter().flat_map(|all| all.iter()).map(|at| ("a request", *at));
        let rest = backlog.iter().flat_map(|all| all.keys()).map(|(at, _)| ("a message", *at));
        requests.chain(rest).collect()
    }
}
