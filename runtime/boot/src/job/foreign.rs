//! A rank of another launcher, which offers only a key-value store, a fence and an abort.
//!
//! Everything is done in rounds: each rank publishes one [`Entry`], all fence, and each reads all
//! the entries. So ranks that are at different steps still agree on what happened.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use nix::poll::PollFlags;

use super::{Job, Launcher, ORPHANED, Order, backoff, local_identity};
use crate::link::wait_for;
use crate::message::Identity;
use crate::stdio::{say, try_flush_rust_stdout};
use crate::wire::{Wire, wire};
use crate::{Result, error, flush_and_exit};

/// How long an exiting rank waits for the others before it has the launcher kill them.
fn exit_timeout(ranks: u32) -> Duration {
    Duration::from_millis(800) + Duration::from_millis(5) * ranks
}

/// What a launcher offers.
pub trait Store: Send {
    /// Publishes this rank's value for `round`, and enters the fence.
    fn publish(&mut self, round: u32, value: &[u8]) -> Result<()>;
    /// Whether every rank has entered the fence. With `block`, waits until they have.
    fn fenced(&mut self, block: bool) -> Result<bool>;
    fn fetch(&mut self, round: u32, rank: u32) -> Result<Vec<u8>>;
    /// Whether the launcher has gone. Never blocks.
    fn is_lost(&mut self) -> bool;
    /// Tells the launcher that this process is ending in good order.
    fn finalize(&mut self);
    /// Has the launcher kill every rank.
    fn abort(&mut self, status: i32);
}

/// A connection to a launcher.
pub struct Session {
    pub store: Box<dyn Store>,
    pub rank: u32,
    pub size: u32,
    /// Readable when the launcher has gone, and perhaps at other times.
    pub socket: Option<Arc<OwnedFd>>,
}

wire! {
    enum Entry {
        0 Gather { bytes: Vec<u8> },
        1 Finish,
        2 Exit { status: i32, has_reason: bool },
    }
}

/// How the ranks' last round came out.
#[derive(Clone, Copy)]
enum Ending {
    Finished,
    Exited { status: i32 },
}

pub fn join(Session { store, rank, size, socket }: Session) -> Result<Job> {
    if rank >= size {
        return Err(error!("the launcher made this process rank {rank} of {size}"));
    }
    let state = State { store, rank, size, round: 0, in_round: false, reason: None, ending: None };
    let launcher = Foreign { state: Mutex::new(state), socket };
    let mut identity = local_identity(rank, size)?;
    // Only rank 0's secret is used. The launcher may have bound each rank to a few of the CPUs.
    let all = launcher.allgather(&identity.encode())?;
    for other in all.iter().map(|bytes| Identity::decode(bytes)) {
        let other = other.ok_or_else(|| error!("the ranks are of different Gasline versions"))?;
        if other.rank == 0 {
            identity.secret = other.secret;
        }
        if other.host == identity.host {
            identity.cpus.extend(other.cpus);
        }
    }
    identity.cpus.sort_unstable();
    identity.cpus.dedup();
    Ok(Job::new(identity, launcher))
}

struct Foreign {
    state: Mutex<State>,
    socket: Option<Arc<OwnedFd>>,
}

struct State {
    store: Box<dyn Store>,
    rank: u32,
    size: u32,
    round: u32,
    in_round: bool,
    /// The line that this rank prints if its exit is the one that decides the job's status.
    reason: Option<String>,
    /// Set once the store has been finalised.
    ending: Option<Ending>,
}

impl State {
    /// Enters the next round, unless another call is already in one.
    fn enter(&mut self, entry: &Entry) -> Result<()> {
        if self.ending.is_none() && !std::mem::replace(&mut self.in_round, true) {
            self.round += 1;
            self.store.publish(self.round, &entry.encode())?;
        }
        Ok(())
    }

    /// Reads a round that has been fenced, and returns the bytes that ranks gathered in it.
    fn read_round(&mut self) -> Result<Vec<Vec<u8>>> {
        self.in_round = false;
        let (mut gathered, mut exits) = (Vec::new(), Vec::new());
        for rank in 0..self.size {
            match Entry::decode(&self.store.fetch(self.round, rank)?) {
                Some(Entry::Gather { bytes }) => gathered.push(bytes),
                Some(Entry::Finish) => {}
                Some(Entry::Exit { status, has_reason }) => exits.push((rank, status, has_reason)),
                None => return Err(error!("rank {rank} published a malformed start-up message")),
            }
        }
        if gathered.len() < self.size as usize {
            let first = exits.into_iter().min_by_key(|&(_, status, why)| (status == 0, !why));
            if let Some((reporter, status, true)) = first {
                self.await_reason(reporter, status)?;
            }
            let ending = first.map(|(_, status, _)| Ending::Exited { status });
            self.ending = Some(ending.unwrap_or(Ending::Finished));
            self.store.finalize();
        }
        Ok(gathered)
    }

    /// Holds every rank until `reporter` has printed why the job ends, since the launcher may kill
    /// the rest as soon as one leaves.
    fn await_reason(&mut self, reporter: u32, status: i32) -> Result<()> {
        if let Some(reason) = self.reason.take().filter(|_| reporter == self.rank) {
            say(&reason);
        }
        self.enter(&Entry::Finish)?;
        let started = Instant::now();
        while !self.store.fenced(false)? {
            if started.elapsed() > exit_timeout(self.size) {
                self.store.abort(status);
                flush_and_exit(status);
            }
            std::thread::sleep(backoff(started));
        }
        Ok(())
    }
}

impl Foreign {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes part in the last round. Gives `None` if it is not over within `limit`.
    fn end(
        &self,
        entry: &Entry,
        limit: Duration,
        progress: &mut dyn FnMut(),
    ) -> Result<Option<Ending>> {
        let started = Instant::now();
        loop {
            let mut state = self.state();
            state.enter(entry)?;
            if state.ending.is_none() && state.store.fenced(false)? {
                state.read_round()?;
            }
            if state.ending.is_some() || started.elapsed() > limit {
                return Ok(state.ending);
            }
            drop(state);
            progress();
            match &self.socket {
                Some(fd) => wait_for(fd.as_fd(), PollFlags::POLLIN, Some(backoff(started))),
                None => std::thread::sleep(backoff(started)),
            }
        }
    }
}

impl Launcher for Foreign {
    fn allgather(&self, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        let mut state = self.state();
        if state.ending.is_none() {
            state.enter(&Entry::Gather { bytes: mine.to_vec() })?;
            state.store.fenced(true)?;
            let gathered = state.read_round()?;
            if state.ending.is_none() {
                return Ok(gathered);
            }
        }
        match state.ending {
            Some(Ending::Exited { status }) => flush_and_exit(status),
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
        // Once any rank has exited with a failure, the launcher may kill the rest at once.
        try_flush_rust_stdout();
        let entry = Entry::Exit { status, has_reason: reason.is_some() };
        self.state().reason = reason.map(|why| format!("rank {} on {}: {why}", me.rank, me.host));
        let ending = self.end(&entry, exit_timeout(me.size), progress);
        // Launchers combine statuses in different ways, so all ranks give the same one.
        if let Ok(Some(Ending::Exited { status })) = ending {
            return status;
        }
        let mut state = self.state();
        if let Some(reason) = state.reason.take() {
            say(&reason);
        }
        if !matches!(ending, Ok(Some(_))) {
            state.store.abort(status);
        }
        status
    }

    fn finish(&self, progress: &mut dyn FnMut()) -> Result<()> {
        match self.end(&Entry::Finish, Duration::MAX, progress)? {
            Some(Ending::Exited { status }) => flush_and_exit(status),
            _ => Ok(()),
        }
    }

    fn control_fd(&self) -> Option<BorrowedFd<'_>> {
        let over = self.state.try_lock().is_ok_and(|state| state.ending.is_some());
        self.socket.as_ref().filter(|_| !over).map(|fd| fd.as_fd())
    }

    fn poll_control(&self) -> Option<Order> {
        let mut state = self.state.try_lock().ok()?;
        (state.ending.is_none() && state.store.is_lost()).then_some(Order::End(ORPHANED))
    }

    fn ends_ranks(&self) -> bool {
        false
    }
}
