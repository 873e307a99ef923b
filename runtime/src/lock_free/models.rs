//! Loom models of each type, used as the safe API uses it.

use std::sync::atomic::Ordering::Relaxed;

use loom::cell::UnsafeCell;
use loom::sync::Mutex;
use loom::sync::atomic::AtomicBool;
use loom::thread::{spawn, yield_now};

use super::*;

/// To loom, both sides of the asymmetric fence are ordinary fences.
pub mod fence {
    pub use gasline_pshm::fence::Scope;

    pub fn light() {
        loom::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
    }

    pub fn heavy(_: Scope) -> bool {
        light();
        true
    }
}

/// Plain memory, on which loom reports any race. It also stands for bytes that loom cannot see.
#[derive(Default)]
struct Plain(UnsafeCell<u32>);

// SAFETY: loom fails the model if accesses are not ordered.
unsafe impl Sync for Plain {}

impl Plain {
    fn set(&self, value: u32) {
        // SAFETY: as above.
        self.0.with_mut(|place| unsafe { *place = value });
    }

    fn get(&self) -> u32 {
        // SAFETY: as above.
        self.0.with(|place| unsafe { *place })
    }
}

fn model(body: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(2);
    builder.check(body);
}

fn shared<T: Default>() -> &'static T {
    Box::leak(Box::default())
}

fn until(mut condition: impl FnMut() -> bool) {
    while !condition() {
        yield_now();
    }
}

#[test]
fn a_send_is_either_refused_or_waited_for() {
    model(|| {
        let count = shared::<SendCount>();
        let is_closed = shared::<AtomicBool>();
        let sent = shared::<Plain>();
        let sender = spawn(move || {
            for number in 1..=2 {
                let _send = count.begin();
                // As from a handler that runs during the send.
                drop(count.begin());
                if !is_closed.load(Relaxed) {
                    sent.set(number);
                }
            }
        });
        is_closed.store(true, Relaxed);
        fence_all_threads().unwrap();
        until(count.end_of_send());
        let seen = sent.get();
        sender.join().unwrap();
        assert_eq!(sent.get(), seen);
    });
}

#[test]
fn a_caller_sees_the_whole_of_each_reply() {
    model(|| {
        let slot = shared::<ReplySlot>();
        let bytes = shared::<Plain>();
        for reply in [&[7, 8][..], &[]] {
            slot.clear();
            let handler = spawn(move || {
                bytes.set(reply.len() as u32);
                slot.put(reply);
            });
            until(|| slot.arrived().is_some());
            let mut read = vec![0; bytes.get() as usize];
            slot.read(&mut read);
            assert_eq!(slot.arrived(), Some(reply.len()));
            assert_eq!(read, reply);
            handler.join().unwrap();
        }
    });
}

/// A buffer of one byte, whose messages are their own numbers.
#[derive(Default)]
struct Batch {
    cursor: Cursor,
    buffer: Mutex<Buffer>,
    bytes: [Plain; 2],
}

impl Batch {
    fn push(&self, message: u8) -> usize {
        let make_room = || self.cursor.make_room(&mut self.buffer.lock().unwrap(), 1, 1);
        let at = self.cursor.room_for(1).unwrap_or_else(make_room);
        self.bytes[message as usize].set(1);
        // SAFETY: each model has one writer.
        unsafe { self.cursor.append(at, [&[message]]) };
        at
    }

    fn flush(&self) -> Vec<u8> {
        let mut buffer = self.buffer.lock().unwrap();
        let held = self.cursor.held(&buffer).to_vec();
        assert!(held.iter().all(|message| self.bytes[*message as usize].get() == 1));
        buffer.taken += held.len();
        held
    }
}

#[test]
fn any_thread_takes_whole_messages_once_while_the_buffer_moves() {
    model(|| {
        let batch = shared::<Batch>();
        let writer = spawn(move || [0, 1].map(|message| batch.push(message)));
        let mut taken = batch.flush();
        writer.join().unwrap();
        taken.extend(batch.flush());
        assert_eq!(taken, [0, 1]);
    });
}

#[test]
fn a_message_for_a_batch_that_closes_is_delivered_just_if_it_is_accepted() {
    model(|| {
        let batch = shared::<Batch>();
        let is_closed = shared::<AtomicBool>();
        batch.push(0);
        batch.cursor.make_room(&mut batch.buffer.lock().unwrap(), 1, 1);
        let writer = spawn(move || {
            let at = batch.push(1);
            !(is_closed.load(Relaxed)
                && batch.cursor.withdraw(&mut batch.buffer.lock().unwrap(), at))
        });
        is_closed.store(true, Relaxed);
        fence_all_threads().unwrap();
        let delivered = batch.flush();
        let is_accepted = writer.join().unwrap();
        assert_eq!(delivered, if is_accepted { &[0, 1][..] } else { &[0] });
    });
}

#[test]
fn whoever_need_not_start_a_task_is_served_by_the_one_that_is_due() {
    model(|| {
        let errand = shared::<Errand>();
        let has_message = shared::<AtomicBool>();
        assert!(errand.ask());
        let task = spawn(move || {
            errand.begin();
            has_message.load(Relaxed)
        });
        has_message.store(true, Relaxed);
        let must_start_another = errand.ask();
        assert!(task.join().unwrap() || must_start_another);
    });
}

#[test]
fn a_rank_is_not_idle_between_a_task_and_the_one_that_it_starts() {
    model(|| {
        let counts = shared::<TaskCounts>();
        let result = shared::<Plain>();
        counts.start();
        let worker = spawn(move || {
            counts.start();
            counts.finish();
            result.set(1);
            counts.finish();
        });
        until(|| counts.unfinished().is_empty());
        assert_eq!(result.get(), 1);
        worker.join().unwrap();
    });
}

#[test]
fn a_closure_is_not_dropped_under_its_handler() {
    struct Closure(&'static Plain);

    impl Drop for Closure {
        fn drop(&mut self) {
            self.0.set(1);
        }
    }

    model(|| {
        let state = shared::<Plain>();
        let closure: &_ = Box::leak(Box::new(Removable::new(Closure(state))));
        // This stands for the transport's record of a running handler, which has no fence.
        let is_running = shared::<AtomicBool>();
        let handler = spawn(move || {
            is_running.store(true, Release);
            // SAFETY: the remover waits while `is_running` is set.
            if unsafe { closure.get() }.is_some() {
                assert_eq!(state.get(), 0);
            }
            is_running.store(false, Release);
        });
        let wait = || {
            until(|| !is_running.load(Acquire));
            Ok(())
        };
        closure.remove(wait).unwrap();
        handler.join().unwrap();
    });
}
