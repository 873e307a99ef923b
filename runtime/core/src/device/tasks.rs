//! Steps of a transfer that follow one another, written as futures that every poll looks at.
//!
//! A task runs on whichever thread polls, in handler context. It never waits but by [`Devices::until`].

use std::pin::Pin;
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::task::{Context, Poll, Waker};

use super::Devices;
use crate::event::DeferWakers;
use crate::sync::{lock, try_lock};
use crate::thread::Thread;

type Task = Pin<Box<dyn Future<Output = ()> + Send>>;

#[derive(Default)]
pub(super) struct Tasks {
    fresh: Mutex<Vec<Task>>,
    /// Oldest first, so that buffers go to tasks in turn.
    running: Mutex<Vec<Task>>,
    /// Whether a task has got past a wait in this pass.
    advanced: AtomicBool,
}

impl Devices {
    pub(super) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.unfinished.fetch_add(1, Relaxed);
        lock(&self.tasks.fresh).push(Box::pin(task));
    }

    /// Waits until `test` gives something.
    pub(super) async fn until_some<T>(&self, mut test: impl FnMut() -> Option<T>) -> T {
        let value = std::future::poll_fn(|_| test().map_or(Poll::Pending, Poll::Ready)).await;
        self.tasks.advanced.store(true, Relaxed);
        value
    }

    pub(super) async fn until(&self, mut test: impl FnMut() -> bool) {
        self.until_some(|| test().then_some(())).await;
    }

    /// Runs the tasks until all wait. Returns whether any got further.
    pub(super) fn run_tasks(&self) -> bool {
        let _wakers = DeferWakers::new();
        let Some(mut running) = try_lock(&self.tasks.running) else { return false };
        let mut context = Context::from_waker(Waker::noop());
        let mut worked = false;
        loop {
            let waiting = running.len();
            running.append(&mut lock(&self.tasks.fresh));
            let all = running.len();
            Thread::current().as_handler(|| {
                running.retain_mut(|task| task.as_mut().poll(&mut context).is_pending());
            });
            if running.len() < all {
                self.unfinished.fetch_sub(all - running.len(), Release);
            }
            if !self.tasks.advanced.swap(false, Relaxed) && waiting == all {
                return worked;
            }
            worked = true;
        }
    }
}
