//! Messages to neighbours that found no room and whose senders could not wait.
//!
//! It stays short: a rank takes no more requests while it owes replies, and a request gets here
//! only if there was room a moment before.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use gasline_pshm::Class;

use crate::runtime::Runtime;
use crate::sync::{lock, try_lock};
use crate::thread::Thread;

#[derive(Default)]
pub(crate) struct Backlog {
    /// For requests and for replies, whether any wait.
    holds: [AtomicBool; 2],
    records: Mutex<VecDeque<(usize, Class, Vec<u8>)>>,
}

impl Backlog {
    #[inline(always)]
    pub fn holds(&self, class: Class) -> bool {
        self.holds[class as usize].load(Acquire)
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        !(self.holds(Class::Request) | self.holds(Class::Reply))
    }

    /// The places of the neighbours that have no room.
    pub fn waits_for(&self) -> Vec<usize> {
        let records = try_lock(&self.records);
        records
            .iter()
            .flat_map(|records| records.iter().map(|(neighbour, ..)| *neighbour))
            .collect()
    }
}

impl Runtime {
    #[cold]
    pub(super) fn defer(&self, neighbour: usize, class: Class, record: Vec<u8>) {
        let mut records = lock(&self.backlog.records);
        records.push_back((neighbour, class, record));
        self.backlog.holds[class as usize].store(true, Release);
        drop(records);
        self.rouse_progress_thread();
    }

    /// Returns whether anything left.
    pub(crate) fn flush_backlog(&'static self, thread: &Thread) -> bool {
        let Some(mut records) = try_lock(&self.backlog.records) else { return false };
        let before = records.len();
        records.retain(|(neighbour, class, record)| {
            // SAFETY: the ring gives room for the length asked.
            let fill = |to: *mut u8| unsafe { to.copy_from(record.as_ptr(), record.len()) };
            !thread.try_send(self, (*neighbour, *class), record.len(), fill)
        });
        for class in [Class::Request, Class::Reply] {
            let holds = records.iter().any(|(_, held, _)| *held == class);
            self.backlog.holds[class as usize].store(holds, Release);
        }
        records.len() != before
    }
}
