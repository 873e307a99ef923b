//! A rank of `gasline run`.
//!
//! Any thread may read the control socket. Whichever does stores what it finds in [`State`], where
//! the thread that wants it looks.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use gasline_env::{ENVIRONMENT, own_variable};
use nix::errno::Errno;
use nix::poll::PollFlags;
use nix::sys::socket::{ControlMessage, MsgFlags, send, sendmsg};

use super::{Job, Launcher, ORPHANED, Order, Rounds};
use crate::ending::{Decision, Stance};
use crate::link::{Inbox, Outbox, is_own_user, wait_for};
use crate::message::{
    AGENT_VARIABLE, Answer, Identity, JOB_VARIABLE, NO_COMMENT, Notice, Request, VERSION,
};
use crate::times::Times;
use crate::{Result, error, flush_and_exit, quoted};

/// How long an exiting rank waits for a launcher that does not answer.
const EXIT_PATIENCE: Duration = Duration::from_secs(10);

/// Takes the join socket that `variable` names, or a new one if a wrapper has closed it.
pub fn inherited_join_socket(variable: &str) -> Result<OwnedFd> {
    let fields: Option<Vec<u64>> = variable.split(':').map(|field| field.parse().ok()).collect();
    let Some(&[fd, inode, version]) = fields.as_deref() else {
        return Err(error!(
            "{JOB_VARIABLE} is {}; only `gasline run` may set it",
            quoted(variable)
        ));
    };
    if version != u64::from(VERSION) {
        return Err(error!("this program and `gasline run` are of different Gasline versions"));
    }
    let held = i32::try_from(fd).ok().filter(|&fd| super::socket_inode(fd) == Some(inode));
    match held {
        // SAFETY: the descriptor is the socket that the launcher left for this call alone.
        Some(fd) => Ok(unsafe { OwnedFd::from_raw_fd(fd) }),
        None => reconnect(inode).map_err(|cause| {
            error!(
                "descriptor {fd}, which leads to `gasline run`, was closed and cannot be replaced \
                 ({cause}); a wrapper that changes the user or the network must leave it open"
            )
        }),
    }
}

/// Connects to the agent in place of the join socket `inode`.
fn reconnect(inode: u64) -> io::Result<OwnedFd> {
    let name = own_variable(AGENT_VARIABLE);
    let name = name.ok_or_else(|| io::Error::other(format!("{AGENT_VARIABLE} is not set")))?;
    let socket = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)?;
    if !is_own_user(&socket) {
        return Err(io::Error::other("the job is another user's"));
    }
    send(socket.as_raw_fd(), &inode.to_le_bytes(), MsgFlags::MSG_NOSIGNAL)?;
    Ok(socket.into())
}

pub fn join(join_socket: OwnedFd) -> Result<Job> {
    let (mine, theirs) = UnixStream::pair()
        .map_err(|cause| error!("cannot make a socket to reach `gasline run`: {cause}"))?;
    let rights = [ControlMessage::ScmRights(&[theirs.as_raw_fd()])];
    let request = [IoSlice::new(&[0])];
    let refused = || error!("`gasline run` has gone, or another program has joined as this rank");
    loop {
        match sendmsg::<()>(
            join_socket.as_raw_fd(),
            &request,
            &rights,
            MsgFlags::MSG_NOSIGNAL,
            None,
        ) {
            Ok(_) => break,
            Err(Errno::EINTR) => {}
            Err(Errno::EPIPE | Errno::ECONNRESET) => return Err(refused()),
            Err(cause) => return Err(error!("cannot reach `gasline run`: {cause}")),
        }
    }
    drop((join_socket, theirs));

    let socket = Arc::new(OwnedFd::from(mine));
    let mut inbox = Inbox::new(socket.clone());
    let identity = loop {
        match inbox.message() {
            Ok(Some(Notice::Welcome { identity })) => break identity,
            Ok(None) if !inbox.is_closed() => {
                wait_for(socket.as_fd(), PollFlags::POLLIN, None);
                inbox.fill();
            }
            _ => return Err(refused()),
        }
    };
    let state = State {
        inbox,
        gathered: None,
        finished: false,
        end: None,
        report: false,
        rounds: Rounds::default(),
        timeout: Duration::ZERO,
        exiting: false,
    };
    let outbox = Mutex::new(Outbox::new(socket.clone()));
    Ok(Job::new(identity, Native { socket, outbox, state: Mutex::new(state) }))
}

struct Native {
    socket: Arc<OwnedFd>,
    outbox: Mutex<Outbox>,
    state: Mutex<State>,
}

struct State {
    inbox: Inbox,
    gathered: Option<Vec<Vec<u8>>>,
    finished: bool,
    end: Option<i32>,
    report: bool,
    rounds: Rounds,
    /// The time that this rank has given the others to end.
    timeout: Duration,
    /// This rank is on its own way out, and needs no order to end.
    exiting: bool,
}

impl State {
    fn read(&mut self) {
        while self.inbox.fill() {}
        loop {
            match self.inbox.message() {
                Ok(Some(Notice::Gathered { all })) => self.gathered = Some(all),
                Ok(Some(Notice::Finished)) => self.finished = true,
                Ok(Some(Notice::End { status })) => self.end = Some(status),
                Ok(Some(Notice::Report)) => self.report = true,
                Ok(Some(Notice::Watch)) => self.rounds.owes_watch = true,
                Ok(Some(Notice::Decided { decision })) => self.rounds.note(decision),
                Ok(None) if !self.inbox.is_closed() => return,
                _ => return self.end = self.end.or(Some(ORPHANED)),
            }
        }
    }
}

impl Native {
    fn send(&self, request: &Request) {
        let mut outbox = self.outbox.lock().unwrap_or_else(PoisonError::into_inner);
        outbox.send(request);
        outbox.drain();
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Calls `progress` until `done`, with naps that grow so that many waiting ranks cost little.
    fn wait(&self, progress: &mut dyn FnMut(), done: impl Fn(&mut State) -> bool) {
        let started = Instant::now();
        loop {
            progress();
            let mut state = self.state();
            state.read();
            if done(&mut state) {
                return;
            }
            drop(state);
            wait_for(self.socket.as_fd(), PollFlags::POLLIN, Some(super::backoff(started)));
        }
    }
}

impl Launcher for Native {
    fn allgather(&self, mine: &[u8]) -> Result<Vec<Vec<u8>>> {
        // The lock is held throughout, so that no other thread takes the wake-up.
        let mut state = self.state();
        self.send(&Request::Gather { bytes: mine.to_vec() });
        loop {
            state.read();
            if let Some(all) = state.gathered.take() {
                return Ok(all);
            }
            if let Some(status) = state.end {
                flush_and_exit(status);
            }
            if std::mem::take(&mut state.report) {
                self.report(Answer::only("waiting for other ranks at start-up"));
            }
            wait_for(self.socket.as_fd(), PollFlags::POLLIN, None);
        }
    }

    fn exit(
        &self,
        _: &Identity,
        status: i32,
        reason: Option<&str>,
        progress: &mut dyn FnMut(),
    ) -> i32 {
        let finished = {
            let mut state = self.state();
            state.exiting = true;
            state.finished
        };
        let reason = reason.or(crate::launch::is_exit_quiet().then_some(NO_COMMENT));
        self.send(&Request::Exit { status, reason: reason.map(String::from) });
        if !finished {
            // The launcher does not answer while other ranks use their grace period.
            let grace = Times::read(&ENVIRONMENT).map(|times| times.grace).unwrap_or_default();
            let deadline = Instant::now() + EXIT_PATIENCE.max(grace);
            self.wait(progress, |it| it.end.is_some() || Instant::now() > deadline + it.timeout);
        }
        status
    }

    fn finish(&self, progress: &mut dyn FnMut()) -> Result<()> {
        self.send(&Request::Finish);
        self.wait(progress, |state| {
            if let (false, false, Some(status)) = (state.finished, state.exiting, state.end) {
                flush_and_exit(status);
            }
            state.finished
        });
        Ok(())
    }

    fn begin_exit(&self, status: i32, timeout: Duration) {
        self.state().timeout += timeout;
        let is_quiet = crate::launch::is_exit_quiet();
        self.send(&Request::Leaving { status, is_quiet, millis: timeout.as_millis() as u64 });
    }

    fn ask_for_watch(&self) {
        self.send(&Request::Watch);
    }

    fn stand(&self, stance: Stance) {
        self.send(&Request::Stand { stance });
    }

    fn decision(&self) -> Option<Decision> {
        let mut state = self.state();
        state.read();
        if state.end.is_some() {
            state.rounds.note(Decision::Exit);
        }
        state.rounds.take()
    }

    fn control_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.socket.as_fd())
    }

    fn poll_control(&self) -> Option<Order> {
        let mut state = self.state.try_lock().ok()?;
        let state = &mut *state;
        state.read();
        match state.end {
            Some(status) if !state.exiting || state.inbox.is_closed() => Some(Order::End(status)),
            _ if std::mem::take(&mut state.rounds.owes_watch) => Some(Order::Watch),
            _ => std::mem::take(&mut state.report).then_some(Order::Report),
        }
    }

    fn report(&self, answer: Answer) {
        self.send(&Request::Report { answer });
    }

    fn warn(&self, text: &str) {
        self.send(&Request::Warn { text: text.into() });
    }

    fn trace(&self, events: &[u8]) {
        self.send(&Request::Trace { events: events.to_vec() });
    }

    fn profile(&self, figures: crate::profile::Figures) {
        self.send(&Request::Profile { figures });
    }

    fn writes_files(&self) -> bool {
        true
    }
}
