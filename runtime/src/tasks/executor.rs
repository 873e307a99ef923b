//! The threads that run a rank's tasks.
//!
//! There is none until the first task comes. A worker is *busy* with a task, *searching* for one, or
//! asleep. One that searches polls the network itself, so a task that comes soon after another passes
//! through no other thread.
//!
//! As many are busy as the rank has processors. A task may block, though, or compute for long. So a
//! worker that waits for other tasks stops counting as busy, and so do all when the supervisor finds
//! that the queue has not moved; more workers then take over.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use async_task::Runnable;
use gasline_boot::{Progress, allowed_cpus};
use gasline_core::extension::{Extension, ask_for_short_slices, lock, spawn_own};
use rayon_core::{ThreadPool, ThreadPoolBuilder};

use crate::Result;
use crate::job::activity::Activity;
use crate::job::activity::{HAS_TAKEN_RESULT, IS_WORKER};
use crate::lock_free::TaskCounts;
use crate::raw::{Event, Runtime};

/// How long the queue may stand still, for each worker that is awake; and at most.
const STALL: (Duration, Duration) = (Duration::from_millis(2), Duration::from_millis(100));

/// A worker that has slept for this long ends.
const RETIRE_AFTER: Duration = Duration::from_secs(5);

const TASKS_PER_POLL: u64 = 32;

thread_local! {
    /// While this worker counts as busy, the epoch in which it began to.
    static BUSY_SINCE: Cell<Option<u64>> = const { Cell::new(None) };
}

#[derive(Default)]
struct State {
    queue: VecDeque<Runnable>,
    /// How many have been taken from it.
    taken: u64,
    workers: usize,
    busy: usize,
    /// With those that are being woken or started.
    searching: usize,
    asleep: usize,
    /// How many sleepers have been told to wake, and have not yet.
    wakings: usize,
    /// Counts the times that the supervisor has written off those that were busy.
    epoch: u64,
    has_supervisor: bool,
    is_supervised: bool,
}

pub struct Executor {
    runtime: &'static Runtime,
    state: Mutex<State>,
    /// A hint for a worker that searches, which then takes the lock.
    has_work: AtomicBool,
    /// See [`expect_wait`](Self::expect_wait).
    is_rayon_waiting: AtomicBool,
    worker_bell: Condvar,
    supervisor_bell: Condvar,
    counts: TaskCounts,
    /// The processors of the rank's main thread.
    cpus: Vec<usize>,
    width: usize,
}

/// Counts a task as finished when it is dropped.
struct Unfinished {
    executor: &'static Executor,
    has_returned: bool,
}

impl Drop for Unfinished {
    #[inline]
    fn drop(&mut self) {
        if !self.has_returned {
            self.executor.runtime.fatal("a task awaits something that can never wake it");
        }
        self.executor.counts.finish();
    }
}

impl Executor {
    pub fn new(runtime: &'static Runtime) -> Self {
        let cpus = allowed_cpus();
        let share = runtime.job_cpus().len() / runtime.host_ranks().len();
        let width = cpus.len().min(share).max(1);
        Self {
            runtime,
            state: Mutex::default(),
            has_work: AtomicBool::new(false),
            is_rayon_waiting: AtomicBool::new(false),
            worker_bell: Condvar::new(),
            supervisor_bell: Condvar::new(),
            counts: TaskCounts::default(),
            cpus,
            width,
        }
    }

    /// One that `is_awaited` goes first, so that a tree of calls is explored in depth.
    #[inline]
    pub fn spawn(&'static self, is_awaited: bool, task: impl Future<Output = ()> + Send + 'static) {
        self.counts.start();
        let unfinished = Unfinished { executor: self, has_returned: false };
        let task = async move {
            let mut unfinished = unfinished;
            task.await;
            unfinished.has_returned = true;
            drop(unfinished);
        };
        let (runnable, handle) = async_task::spawn(task, move |woken| self.push(woken, false));
        handle.detach();
        self.push(runnable, is_awaited);
    }

    /// Has a worker do what this thread may not, which has been promised to the program.
    pub fn defer(&'static self, work: impl Future<Output = Result<()>> + Send + 'static) {
        self.spawn(false, async {
            if let Err(error) = work.await {
                self.runtime.fatal(&format!("a message that was accepted cannot be sent: {error}"));
            }
        });
    }

    /// How many tasks have ever been started.
    pub fn started(&self) -> u64 {
        self.counts.started()
    }

    pub fn unfinished(&self) -> u64 {
        let unfinished = self.counts.unfinished();
        unfinished.end - unfinished.start
    }

    /// Waits until every task has finished. Returns how many had then been started.
    pub fn wait_until_idle(&self) -> Result<u64> {
        let mut unfinished = 0..0;
        self.runtime.wait_until(|| {
            unfinished = self.counts.unfinished();
            unfinished.is_empty()
        })?;
        Ok(unfinished.end)
    }

    /// Waits until no worker uses the network.
    pub fn wait_until_asleep(&self) -> Result<()> {
        self.runtime.wait_until(|| {
            let state = lock(&self.state);
            state.asleep == state.workers
        })
    }

    /// For a thread that is about to wait for tasks, which may need its place.
    #[inline]
    pub fn stand_aside(&'static self) {
        if let Some(epoch) = BUSY_SINCE.take() {
            let mut state = lock(&self.state);
            state.busy -= usize::from(epoch == state.epoch);
            self.recruit(state);
        }
    }

    /// For a thread that is about to start tasks and wait for them.
    ///
    /// If it belongs to a rayon pool, all that pool's threads may come to wait so. A task that needs
    /// the pool, here or on a rank that waits for this one, would then never end. Nor can a waiting
    /// thread run the pool's jobs, since it may hold a lock that they take. So from then on, each
    /// worker has a pool of its own.
    #[inline]
    pub fn expect_wait(&self) {
        if !self.is_rayon_waiting.load(Relaxed) && rayon_core::current_thread_index().is_some() {
            self.is_rayon_waiting.store(true, SeqCst);
        }
    }

    /// Waits for an event that tasks complete.
    pub fn wait_for_tasks(&'static self, done: &Event) -> Result<()> {
        self.expect_wait();
        self.stand_aside();
        self.runtime.wait(done)
    }

    /// Makes this worker one of the threads of a new rayon pool, which its tasks then use.
    #[cold]
    fn own_pool(&self, workers: usize) -> ThreadPool {
        // A second thread runs what a task spawns there and then waits for.
        let threads = (self.width / workers).max(2);
        let pool = ThreadPoolBuilder::new().num_threads(threads).use_current_thread().build();
        pool.unwrap_or_else(|error| self.fail_to_start(&error))
    }

    fn push(&'static self, task: Runnable, is_first: bool) {
        let mut state = lock(&self.state);
        if is_first {
            state.queue.push_front(task)
        } else {
            state.queue.push_back(task)
        }
        self.has_work.store(true, Relaxed);
        self.recruit(state);
    }

    /// Sees to it that somebody will take what is queued.
    #[inline]
    fn recruit(&'static self, mut state: MutexGuard<'_, State>) {
        let takers = state.searching.min(self.width.saturating_sub(state.busy));
        if state.queue.len() <= takers {
            return;
        }
        let wants_supervisor = !std::mem::replace(&mut state.is_supervised, true);
        let has_supervisor = std::mem::replace(&mut state.has_supervisor, true);
        let wants_worker = state.busy + state.searching < self.width;
        let has_sleeper = state.asleep > 0;
        if wants_worker {
            state.searching += 1;
            if has_sleeper {
                state.asleep -= 1;
                state.wakings += 1;
            } else {
                state.workers += 1;
            }
        }
        drop(state);
        match (wants_worker, has_sleeper) {
            (false, _) => {}
            (true, true) => self.worker_bell.notify_one(),
            (true, false) => self.start_thread("gasline-task", Self::work),
        }
        match (wants_supervisor, has_supervisor) {
            (false, _) => {}
            (true, true) => self.supervisor_bell.notify_one(),
            (true, false) => self.start_thread("gasline-tasks", Self::supervise),
        }
    }

    #[cold]
    fn start_thread(&'static self, name: &str, body: fn(&'static Self)) {
        if let Err(error) = spawn_own(name, &self.cpus, move |_| body(self)) {
            self.fail_to_start(&error);
        }
    }

    fn fail_to_start(&self, error: &dyn std::error::Error) -> ! {
        self.runtime.fatal(&format!(
            "cannot start a thread for tasks: {error}; raise `ulimit -u`, or have tasks await what \
             they now block on"
        ))
    }

    fn work(&'static self) {
        IS_WORKER.set(true);
        Activity::current().finishes_work.store(true, Relaxed);
        ask_for_short_slices();
        let mut state = lock(&self.state);
        let mut has_searched = false;
        let mut pool = None;
        loop {
            if state.busy < self.width
                && let Some(task) = state.queue.pop_front()
            {
                if self.is_rayon_waiting.load(Relaxed) && pool.is_none() {
                    pool = Some(self.own_pool(state.workers));
                }
                state = self.run(state, task);
                has_searched = false;
            } else if !has_searched && state.searching == 1 && state.busy < self.width {
                drop(state);
                has_searched = !self.search();
                state = lock(&self.state);
            } else if let Some(woken) = self.sleep(state) {
                state = woken;
                has_searched = false;
            } else {
                return;
            }
        }
    }

    #[inline]
    fn run(
        &'static self,
        mut state: MutexGuard<'_, State>,
        task: Runnable,
    ) -> MutexGuard<'static, State> {
        state.searching -= 1;
        state.busy += 1;
        state.taken += 1;
        self.has_work.store(!state.queue.is_empty(), Relaxed);
        let is_poll_due = state.taken.is_multiple_of(TASKS_PER_POLL) && !state.queue.is_empty();
        BUSY_SINCE.set(Some(state.epoch));
        self.recruit(state);
        task.run();
        if is_poll_due {
            let _ = self.runtime.poll();
        }
        let mut state = lock(&self.state);
        state.busy -= usize::from(BUSY_SINCE.take() == Some(state.epoch));
        state.searching += 1;
        state
    }

    /// Makes progress for a while. Returns whether there is a task to run.
    #[inline]
    fn search(&self) -> bool {
        let runtime = self.runtime;
        let has_work = || self.has_work.load(Relaxed);
        if runtime.progress_mode() != Progress::Handlers && self.unfinished() > 0 {
            // No other thread may be there to take the replies that tasks await.
            let _ = runtime.wait_until(|| has_work() || self.unfinished() == 0);
            return true;
        }
        // On one processor, a caller whose result is here cannot go on until this thread sleeps.
        HAS_TAKEN_RESULT.set(false);
        let is_in_the_way = || HAS_TAKEN_RESULT.get() && self.width == 1;
        // Beside a thread that computes, a worker that sleeps gets the processor back sooner.
        if !runtime.has_lost_slice() {
            runtime.spin_briefly(|| has_work() || is_in_the_way());
        }
        let has_work = has_work();
        // That caller is likely to poll again, and the progress thread would only come between.
        if !has_work && !is_in_the_way() {
            runtime.hand_over();
        }
        has_work
    }

    /// Returns nothing if this worker is to end.
    fn sleep<'a>(&self, mut state: MutexGuard<'a, State>) -> Option<MutexGuard<'a, State>> {
        state.searching -= 1;
        state.asleep += 1;
        let slept = self.worker_bell.wait_timeout_while(state, RETIRE_AFTER, |it| it.wakings == 0);
        let (mut state, _) = slept.unwrap_or_else(PoisonError::into_inner);
        if state.wakings == 0 {
            state.asleep -= 1;
            state.workers -= 1;
            return None;
        }
        state.wakings -= 1;
        Some(state)
    }

    fn supervise(&'static self) {
        loop {
            let waited = self.supervisor_bell.wait_while(lock(&self.state), |it| !it.is_supervised);
            let state = waited.unwrap_or_else(PoisonError::into_inner);
            let taken = state.taken;
            let awake = (state.workers - state.asleep).max(1);
            drop(state);
            std::thread::sleep((STALL.0 * awake as u32).min(STALL.1));
            let mut state = lock(&self.state);
            state.is_supervised = !state.queue.is_empty();
            if state.is_supervised && state.taken == taken {
                state.busy = 0;
                state.epoch += 1;
                self.recruit(state);
            }
        }
    }
}
