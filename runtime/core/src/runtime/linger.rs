//! A rank that has ended with status 0 stays, and serves the others, until none of them will do
//! any more. The launcher's rounds decide when that is; see [`Decision`].
//!
//! Ranks that end together need nothing else. One that is kept waiting has every rank start a
//! *watcher*: a thread that looks at what its rank is doing, and enters the rounds for it.

use std::sync::{Mutex, MutexGuard, Once};
use std::time::{Duration, Instant};

use gasline_boot::threads::as_library;
use gasline_boot::{Decision, Job, Stance, flush_and_exit, flush_c_streams};
use nix::unistd::{Pid, gettid};

use super::Runtime;
use super::termination::Process;
use crate::event::Waiter;
use crate::policy::Wait;
use crate::progress::{Conduct, Idleness, Subject};
use crate::sync::lock;
use crate::thread::spawn_own;
use crate::thread::{Context, Thread};
use crate::transport::Handling;

/// The time between a watcher's looks, and for which a rank waits before it asks for watchers.
const LOOK: Duration = Duration::from_millis(100);

/// A watcher that keeps finding work leaves its rank alone for up to this long between looks.
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// A request's handler may need what the program's destructors will destroy, so they are put off
/// while other ranks run. But one of those may be waiting for an exit handler in a way that looks
/// like work. So they are put off for only this long after the last message.
const HOLD: Duration = Duration::from_secs(5);

/// What a rank that is at work in its exit handlers asks for, at each look, once the job is ending.
const RENEWAL: Duration = Duration::from_secs(3);

/// How far a rank has got.
#[derive(Debug, Default, Clone, Copy, PartialEq)]
pub enum Phase {
    /// It is in the program's code, which exit handlers are too.
    #[default]
    Running,
    /// It has called `exit(0)`, and has exit handlers and destructors yet to run.
    Returned,
    /// It has run them all.
    Ended,
}

#[derive(Default)]
pub struct Linger(Mutex<State>);

#[derive(Default)]
struct State {
    phase: Phase,
    has_returned: bool,
    /// Whether some handler has exited, and so will never return.
    is_in_handler: bool,
    /// The thread that is serving for one that has exited in a handler, until it does so too.
    server: Option<Pid>,
    is_server_lost: bool,
    /// See [`Stance`].
    has_requests: bool,
    /// Whether the program has exited, and only waits for the other ranks to finish with it.
    is_finishing: bool,
    /// The phase in which it last entered a round, and whether that round is still open.
    entered_as: Option<Phase>,
    is_in_round: bool,
    /// Whether nothing has happened here since then.
    is_settled: bool,
    /// Whether the watcher has had a look since the last round closed. Only a look after that one
    /// can show what the other ranks' doings before the round have led to.
    has_looked: bool,
    last_work: Option<Instant>,
    is_released: bool,
    /// The decision that has ended the rounds.
    last: Option<Decision>,
}

impl State {
    fn hear(&mut self, job: &Job) {
        match job.decision() {
            None => {}
            Some(last @ (Decision::Over | Decision::Exit)) => self.last = Some(last),
            Some(decision) => {
                self.is_in_round = false;
                self.has_looked = false;
                self.is_released = decision == Decision::Release;
            }
        }
    }

    fn enter_round(&mut self, job: &Job) {
        let is_settled = std::mem::replace(&mut self.is_settled, true);
        self.entered_as = Some(self.phase);
        self.is_in_round = true;
        let has_requests = self.has_requests;
        job.stand(match self.phase {
            Phase::Running => Stance::Idle { is_settled },
            Phase::Returned => Stance::Returned { is_settled, has_requests },
            Phase::Ended => Stance::Ended { is_settled, has_requests },
        });
    }

    fn move_to(&mut self, phase: Phase) {
        self.phase = phase;
        self.has_returned |= phase == Phase::Returned;
        self.is_settled = false;
        self.is_released = false;
        self.last_work = Some(Instant::now());
    }

    fn subject(&self) -> Subject {
        match self.phase {
            Phase::Running => Subject::Client,
            _ if self.is_in_handler => Subject::Sending,
            _ => Subject::Messages,
        }
    }

    /// Whether the rank is to go on from its phase.
    fn may_go_on(&self) -> bool {
        let is_overdue = self.last_work.is_some_and(|at| at.elapsed() > HOLD);
        self.last.is_some() || self.phase == Phase::Returned && (self.is_released || is_overdue)
    }
}

impl Linger {
    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.0)
    }

    /// Serves the other ranks until this one is to go on from `phase`.
    pub fn serve(&'static self, runtime: &'static Runtime, phase: Phase) {
        flush_c_streams();
        if Thread::current().context.get() == Context::Client {
            return self.serve_here(runtime, phase);
        }
        // Handlers never nest, so another thread has to run them.
        self.state().is_in_handler = true;
        let start = || {
            let serve = move || {
                self.state().server = Some(gettid());
                as_library(|| self.serve_here(runtime, phase));
            };
            let spawned = std::thread::Builder::new().spawn(serve);
            spawned.unwrap_or_else(|error| no_thread(runtime, &error))
        };
        let mut server = start();
        while !server.is_finished() {
            std::thread::sleep(LOOK / 10);
            if std::mem::take(&mut self.state().is_server_lost) {
                server = start();
            }
        }
    }

    /// For a handler that has called `exit(0)` after another thread, and will sleep for ever.
    pub fn abandon_handler(&self) {
        let mut state = self.state();
        state.is_in_handler = true;
        state.is_server_lost |= state.server == Some(gettid());
    }

    fn serve_here(&'static self, runtime: &'static Runtime, phase: Phase) {
        let job = Process::get().job;
        let mut wait = Wait::default();
        let mut check_at = Instant::now() + LOOK;
        let mut has_announced = false;
        let delivered = runtime.transport.fence_requests(&|_| true);
        let mut state = self.state();
        state.has_requests = true;
        state.move_to(phase);
        loop {
            state.hear(job);
            if state.may_go_on() {
                break;
            }
            let has_deferred = !state.is_in_handler && runtime.transport.has_deferred_requests();
            state.has_requests = !delivered.is_done() || has_deferred;
            // The watcher enters for a rank whose requests are slow.
            if !state.is_in_round && state.entered_as != Some(phase) && !state.has_requests {
                state.enter_round(job);
            }
            drop(state);
            if Instant::now() >= check_at {
                check_at = Instant::now() + LOOK;
                // An order that was read along with a decision wakes no other thread.
                runtime.transport.platform.obey_launcher();
                if !std::mem::replace(&mut has_announced, true) {
                    job.ask_for_watch();
                    if phase == Phase::Ended {
                        runtime.collectives.announce_return();
                    }
                }
                if phase == Phase::Ended {
                    runtime.collectives.check_uncalled();
                }
            }
            runtime.progress.wait_step(Thread::current(), &mut wait);
            state = self.state();
        }
        let is_exit = state.last == Some(Decision::Exit);
        drop(state);
        if !is_exit {
            self.handle_last_messages(runtime);
        } else if phase == Phase::Returned {
            self.start_watcher(runtime);
        }
        self.state().move_to(if phase == Phase::Ended { phase } else { Phase::Running });
    }

    /// Handles what has come since this rank entered the round.
    fn handle_last_messages(&self, runtime: &Runtime) {
        let transport = runtime.transport;
        if let Some(mut mark) = transport.mark_requests() {
            runtime.progress.wait_for(&mut || {
                let is_in_handler = self.state().is_in_handler;
                is_in_handler || transport.handling(&mut mark, |_| false) == Handling::Done
            });
        }
        let until = Instant::now() + LOOK;
        while runtime.progress.poll(Thread::current()) && Instant::now() < until {}
    }

    /// Runs `finish`, which is collective and leaves the job, for a program that has exited. If the
    /// other ranks only poll, the process ends meanwhile.
    pub fn finish(&self, runtime: &'static Runtime, finish: &(dyn Fn() + Sync)) {
        self.state().is_finishing = true;
        Process::get().job.ask_for_watch();
        // This thread's own storage has been destroyed.
        std::thread::scope(|scope| {
            if let Err(error) = std::thread::Builder::new().spawn_scoped(scope, finish) {
                no_thread(runtime, &error);
            }
        });
    }

    /// The line of a hang report.
    pub fn waiting_for(&self) -> Option<String> {
        let has_ended = self.0.try_lock().is_ok_and(|state| state.phase != Phase::Running);
        has_ended
            .then(|| "has ended, and waits for the ranks that are running their own code".into())
    }

    pub fn start_watcher(&'static self, runtime: &'static Runtime) {
        static STARTED: Once = Once::new();
        let mut spawned = Ok(());
        STARTED.call_once(|| {
            let cpus = &runtime.progress.arrangement.thread_cpus;
            spawned = spawn_own("gasline-ending", cpus, move |_| self.watch(runtime));
        });
        if let Err(error) = spawned {
            no_thread(runtime, &error);
        }
    }

    fn watch(&self, runtime: &'static Runtime) {
        let job = Process::get().job;
        let progress = runtime.progress;
        let mut idleness = Idleness::default();
        let mut pause = Duration::ZERO;
        while !progress.has_stopped() && !Process::get().is_leaving() {
            let mut state = self.state();
            state.hear(job);
            let subject = state.subject();
            let last = state.last.clone();
            let has_returned = state.has_returned;
            drop(state);
            // An order that was read along with a decision wakes no other thread.
            runtime.transport.platform.obey_launcher();
            match last {
                None => {}
                Some(Decision::Exit) if has_returned && idleness.only_polls() => {}
                Some(Decision::Exit) if has_returned => job.begin_exit(0, RENEWAL),
                Some(Decision::Exit) => {
                    progress.switch_meter(false);
                    std::thread::sleep(LOOK);
                    continue;
                }
                Some(_) => break,
            }

            if subject == Subject::Client && !progress.meter.is_on() {
                progress.switch_meter(true);
                idleness.restart(progress.look_at(subject));
                std::thread::sleep(LOOK);
            }
            progress.switch_meter(subject == Subject::Client);
            let conduct = idleness.observe(progress.look_at(subject));
            self.note(job, conduct, idleness.only_polls());

            // The meter slows the polls of a rank that has work to do.
            if conduct == Conduct::Working && subject == Subject::Client {
                progress.switch_meter(false);
                std::thread::sleep(pause);
                pause = LONGEST_PAUSE.min(pause + LOOK / 4);
            } else {
                // This costs a rank that is at work its page faults, so it is the last thing tried.
                if subject == Subject::Client {
                    progress.expose_direct_access();
                }
                std::thread::sleep(LOOK);
            }
        }
        progress.switch_meter(false);
        self.end_if_idle(runtime);
    }

    fn note(&self, job: &Job, conduct: Conduct, only_polls: bool) {
        let mut state = self.state();
        match conduct {
            Conduct::Unknown => return,
            Conduct::Idle(_) => {}
            Conduct::Stirred => state.is_settled = false,
            Conduct::Working => {
                state.is_settled = false;
                state.last_work = Some(Instant::now());
            }
        }
        let is_ready = state.phase != Phase::Running || only_polls;
        let is_open = !state.is_in_round && state.last.is_none();
        if std::mem::replace(&mut state.has_looked, true) && is_ready && is_open {
            state.enter_round(job);
        }
    }

    /// Ends this rank, if the rounds have found that it would only poll for ever.
    fn end_if_idle(&self, runtime: &'static Runtime) {
        let state = self.state();
        let is_idle = state.phase == Phase::Running && state.entered_as == Some(Phase::Running);
        if state.last != Some(Decision::Over) || !is_idle {
            return;
        }
        let is_finishing = state.is_finishing;
        drop(state);
        if !is_finishing && !runtime.collectives.is_idle() {
            runtime.fatal(&runtime.collectives.explain_stranding());
        }
        let process = Process::get();
        flush_and_exit(process.leave(runtime, process.explicit_exit(0)))
    }
}

fn no_thread(runtime: &'static Runtime, error: &std::io::Error) -> ! {
    runtime.fatal(&format!("cannot start a thread for the job's end: {error}; raise `ulimit -u`"))
}
