//! A rank of another launcher.
//!
//! The launcher's store serves only to connect the ranks in a tree, which carries all the rest. So
//! a rank makes a few requests of the launcher whatever the size of the job, and MPI's use of the
//! launcher never meets ours.
//!
//! Start-up and ending are done in rounds: each rank gives one [`Entry`], and each gets all of
//! them. So ranks that are at different steps still agree on what happened.

mod connect;
mod countdown;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod reports;
mod router;
mod sign_off;
#[cfg(test)]
mod simulation;
mod timer;
mod tree;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};

use nix::poll::PollFlags;
use nix::sys::signal::{SigSet, SigmaskHow};
use serde::{Deserialize, Serialize};

use super::store::{Session, Store};
use super::{Job, Launcher, ORPHANED, Order, Rounds, backoff, local_identity, lock};
use crate::ending::{AFTER_EXIT, AFTER_FAULT, Decision, Stance};
use crate::link::{Link, Wire, wait_for};
use crate::message::Answer;
use crate::message::Identity;
use crate::stdio::{BEFORE_EXIT, say, try_flush_rust_stdout};
use crate::threads::{as_library, as_own_thread};
use crate::{Result, error, flush_and_exit};
use router::Router;
use timer::{Limits, StartTimer, exit_timeout};
use tree::Message;

static FOREIGN: OnceLock<Foreign> = OnceLock::new();

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Entry {
    Gather { bytes: Vec<u8> },
    Finish,
    Exit { status: i32, has_reason: bool },
}

/// How the job came out for this rank.
#[derive(Clone, Copy)]
enum Ending {
    Finished,
    Exited { status: i32 },
}

/// Joins the job of the launcher that `open` connects to.
pub fn join(open: impl FnOnce() -> Result<Session>) -> Result<Job> {
    let limits = Limits::read()?;
    let timer = StartTimer::start(limits)?;
    let session = open()?;
    let rank = session.rank;
    let size = session.size;
    let store = session.store.clone();
    if rank >= size {
        return Err(error!("the launcher made this process rank {rank} of {size}"));
    }
    timer.connected(rank, store.clone());
    let mut identity = local_identity(rank, size)?;
    let (edges, secret) =
        connect::connect(&session, identity.secret, &timer).inspect_err(|cause| {
            // The others would wait for this rank until their time ran out.
            if size > 1 {
                say(&format!("rank {rank} on {}: {cause}", identity.host));
                timer::abandon(Some(&*store), 1);
            }
        })?;
    drop(timer);
    identity.secret = secret;

    let (socket, routers) =
        UnixStream::pair().map_err(|why| error!("cannot make a socket: {why}"))?;
    let router = Router::new(session, limits, Link::new(OwnedFd::from(routers)), edges);
    spawn("gasline-router", || router.run())?;
    let socket = Arc::new(OwnedFd::from(socket));
    let state = Mutex::new(State::new(Link::new(socket.clone())));
    let process = std::process::id();
    let launcher = FOREIGN.get_or_init(|| Foreign { store, rank, size, process, socket, state });
    let _ = BEFORE_EXIT.set(before_exit);

    // The launcher may have bound each rank to a few of the CPUs.
    for bytes in launcher.allgather(&(identity.host.clone(), identity.cpus.clone()).encode())? {
        let other = <(String, Vec<u32>)>::decode(&bytes).filter(|(host, _)| *host == identity.host);
        identity.cpus.extend(other.into_iter().flat_map(|(_, cpus)| cpus));
    }
    launcher.store.rest();
    identity.cpus.sort_unstable();
    identity.cpus.dedup();
    Ok(Job::new(identity, launcher))
}

/// Starts a thread that takes none of the program's signals.
fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK);
    let work = || as_library(|| as_own_thread(work));
    let spawned = std::thread::Builder::new().name(name.into()).spawn(work);
    let _ = mask.and_then(|mask| mask.thread_set_mask());
    spawned.map(drop).map_err(|cause| error!("cannot start a thread: {cause}; raise `ulimit -u`"))
}

/// A rank that was ordered to end leaves with the others too, or the launcher would kill them
/// before they had flushed their output.
fn before_exit(status: i32) {
    if let Some(launcher) = FOREIGN.get().filter(|it| it.process == std::process::id()) {
        let settled = launcher.leave(status, None, &mut || {});
        sign_off::complete();
        if settled != status {
            flush_and_exit(settled);
        }
    }
}

struct Foreign {
    store: Arc<dyn Store>,
    rank: u32,
    size: u32,
    process: u32,
    /// To the router.
    socket: Arc<OwnedFd>,
    state: Mutex<State>,
}

/// Any thread may read from the router. Whichever does stores what it finds here.
struct State {
    link: Link,
    in_round: bool,
    /// The result of that round.
    whole: Option<Vec<u8>>,
    owes_report: bool,
    /// The status with which the router has ordered this rank to end.
    order: Option<i32>,
    /// Whether the launcher or another rank has gone, so that the last round will never be over.
    is_abandoned: bool,
    rounds: Rounds,
    /// The status with which this rank has begun to exit, if it is not 0.
    failure: Option<i32>,
    /// The line that this rank prints if its exit is the one that decides the job's status.
    reason: Option<String>,
    ending: Option<Ending>,
}

impl State {
    fn new(link: Link) -> Self {
        Self {
            link,
            in_round: false,
            whole: None,
            owes_report: false,
            order: None,
            is_abandoned: false,
            rounds: Rounds::default(),
            failure: None,
            reason: None,
            ending: None,
        }
    }

    fn send(&mut self, message: &Message) {
        self.link.outbox.send(message);
        self.link.outbox.drain();
    }

    fn read(&mut self) {
        while self.link.inbox.fill() {}
        while let Ok(Some(message)) = self.link.inbox.message() {
            match message {
                Message::Whole { bytes } => self.whole = Some(bytes),
                Message::Report => self.owes_report = true,
                Message::End { status } => self.order = Some(status),
                Message::Orphaned => (self.order, self.is_abandoned) = (Some(ORPHANED), true),
                Message::GiveUp => self.is_abandoned = true,
                Message::Watch => self.rounds.owes_watch = true,
                Message::Decided { decision } => self.rounds.note(decision),
                _ => {}
            }
        }
    }

    /// Enters the next round, unless another call is already in one. Gives the round's result once
    /// it is over.
    fn take_part(&mut self, entry: &Entry) -> Option<Vec<u8>> {
        if !std::mem::replace(&mut self.in_round, true) {
            self.send(&Message::Part { bytes: entry.encode() });
        }
        self.read();
        self.whole.take().inspect(|_| self.in_round = false)
    }
}

impl Foreign {
    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    fn wait(&self, limit: Option<Duration>) {
        wait_for(self.socket.as_fd(), PollFlags::POLLIN, limit);
    }

    /// Gives the bytes that ranks gathered in a round. If any did otherwise, it ends the job.
    fn settle(&self, state: &mut State, mut whole: &[u8]) -> Result<Vec<Vec<u8>>> {
        let mut gathered = Vec::new();
        let mut exits = Vec::new();
        for rank in 0..self.size {
            match Entry::take(&mut whole) {
                Some(Entry::Gather { bytes }) => gathered.push(bytes),
                Some(Entry::Finish) => {}
                Some(Entry::Exit { status, has_reason }) => exits.push((rank, status, has_reason)),
                None => return Err(error!("rank {rank} sent a malformed start-up message")),
            }
        }
        if gathered.len() < self.size as usize {
            let first = exits.into_iter().min_by_key(|&(_, status, why)| (status == 0, !why));
            let ending = first.map(|(_, status, _)| Ending::Exited { status });
            state.ending = Some(ending.unwrap_or(Ending::Finished));
            if let Some((reporter, status, true)) = first {
                self.await_reason(state, reporter, status);
            }
            state.send(&Message::Leave);
            sign_off::begin(self.store.clone());
        }
        Ok(gathered)
    }

    /// Holds every rank until `reporter` has printed why the job ends, since the launcher may kill
    /// the rest as soon as one leaves.
    fn await_reason(&self, state: &mut State, reporter: u32, status: i32) {
        if let Some(reason) = state.reason.take().filter(|_| reporter == self.rank) {
            say(&reason);
        }
        let started = Instant::now();
        while state.take_part(&Entry::Finish).is_none() {
            if started.elapsed() > exit_timeout(self.size) {
                timer::abandon(Some(&*self.store), status);
            }
            self.wait(Some(backoff(started)));
        }
    }

    /// Takes part in the last round. Gives `None` if `give_up` says so before that is over.
    fn end(
        &self,
        entry: &Entry,
        mut give_up: impl FnMut(&mut State) -> bool,
        progress: &mut dyn FnMut(),
    ) -> Result<Option<Ending>> {
        let started = Instant::now();
        loop {
            let mut state = self.state();
            if state.ending.is_none()
                && let Some(whole) = state.take_part(entry)
            {
                self.settle(&mut state, &whole)?;
            }
            if state.ending.is_some() || give_up(&mut state) {
                return Ok(state.ending);
            }
            if matches!(entry, Entry::Finish) {
                self.answer(&mut state, "at its end, waiting for the other ranks");
            }
            drop(state);
            progress();
            self.wait(Some(backoff(started)));
        }
    }

    /// Gives `line` as this rank's report, if one is owed.
    fn answer(&self, state: &mut State, line: &str) {
        if std::mem::take(&mut state.owes_report) {
            state.send(&Message::Answer { rank: self.rank, answer: Answer::only(line) });
        }
    }

    /// Ends the job, unless it has ended, and gives the status to exit with.
    fn leave(&self, status: i32, reason: Option<String>, progress: &mut dyn FnMut()) -> i32 {
        let failure = self.state().failure;
        let status = failure.filter(|_| status == 0).unwrap_or(status);
        let is_fault = reason.is_some();
        let entry = Entry::Exit { status, has_reason: is_fault };
        let has_ended = self.state().ending.is_some();
        if !has_ended {
            let millis = if is_fault { AFTER_FAULT } else { AFTER_EXIT }.as_millis() as u64;
            self.state().send(&Message::Leaving { status, is_fault, millis });
            // Once any rank has exited with a failure, the launcher may kill the rest at once.
            try_flush_rust_stdout();
        }
        if reason.is_some() {
            self.state().reason = reason;
        }
        let ending = self.end(&entry, |state| state.is_abandoned, progress);
        // Launchers combine statuses in different ways, so all ranks give the same one.
        if let Ok(Some(Ending::Exited { status })) = ending {
            return status;
        }
        let mut state = self.state();
        state.reason.take().inspect(|reason| say(reason));
        if state.ending.is_none() {
            state.ending = Some(Ending::Exited { status });
            // An abort may call `exit`, and so come here again.
            drop(state);
            timer::abort(&*self.store, status);
        }
        status
    }
}

impl Launcher for &'static Foreign {
    fn allgather(&self, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        // The lock is held throughout, so that no other thread takes the wake-up.
        let mut state = self.state();
        let entry = Entry::Gather { bytes: mine.to_vec() };
        while state.ending.is_none() {
            if let Some(whole) = state.take_part(&entry) {
                let gathered = self.settle(&mut state, &whole)?;
                if state.ending.is_none() {
                    return Ok(gathered);
                }
            } else if state.order.is_none() {
                self.answer(&mut state, "waiting for other ranks at start-up");
                self.wait(None);
            } else {
                break;
            }
        }
        let ending = state.ending;
        let order = state.order;
        drop(state);
        match (ending, order) {
            (Some(Ending::Exited { status }), _) | (None, Some(status)) => flush_and_exit(status),
            _ => Err(error!("some ranks have finished while this one is still starting")),
        }
    }

    fn exit(
        &self,
        me: &Identity,
        status: i32,
        reason: Option<&str>,
        progress: &mut dyn FnMut(),
    ) -> i32 {
        let reason = reason.map(|why| format!("rank {} on {}: {why}", me.rank, me.host));
        self.leave(status, reason, progress)
    }

    fn finish(&self, progress: &mut dyn FnMut()) -> Result<()> {
        let ending = self.end(&Entry::Finish, |state| state.order.is_some(), progress)?;
        let order = self.state().order;
        match (ending, order) {
            (Some(Ending::Exited { status }), _) | (None, Some(status)) => flush_and_exit(status),
            _ => Ok(()),
        }
    }

    fn begin_exit(&self, status: i32, timeout: Duration) {
        let mut state = self.state();
        state.failure = state.failure.or((status != 0).then_some(status));
        let millis = timeout.as_millis() as u64;
        state.send(&Message::Leaving { status, is_fault: false, millis });
    }

    fn ask_for_watch(&self) {
        self.state().send(&Message::Watch);
    }

    fn stand(&self, stance: Stance) {
        self.state().send(&Message::Stances { bytes: stance.encode() });
    }

    fn decision(&self) -> Option<Decision> {
        let mut state = self.state();
        state.read();
        if state.order.is_some() || state.ending.is_some() {
            state.rounds.note(Decision::Exit);
        }
        state.rounds.take()
    }

    fn sign_off(&self) {
        sign_off::complete();
    }

    fn control_fd(&self) -> Option<BorrowedFd<'_>> {
        let over = self.state.try_lock().is_ok_and(|state| state.ending.is_some());
        (!over).then(|| self.socket.as_fd())
    }

    fn poll_control(&self) -> Option<Order> {
        let mut state = self.state.try_lock().ok().filter(|state| state.ending.is_none())?;
        let state = &mut *state;
        state.read();
        match state.order {
            Some(status) => Some(Order::End(status)),
            None if std::mem::take(&mut state.rounds.owes_watch) => Some(Order::Watch),
            None => std::mem::take(&mut state.owes_report).then_some(Order::Report),
        }
    }

    fn report(&self, answer: Answer) {
        self.state().send(&Message::Answer { rank: self.rank, answer });
    }

    fn profile(&self, figures: crate::profile::Figures) {
        self.state().send(&Message::Profile { figures });
    }

    fn may_kill(&self) -> bool {
        true
    }
}
