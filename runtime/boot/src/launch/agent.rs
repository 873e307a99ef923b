//! The process that minds one host's ranks.
//!
//! It has a process group of its own, so that whatever kills the launcher leaves it to clean up,
//! and it adopts orphans, so that no descendant of a rank escapes.

mod rank;

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use nix::poll::PollFlags;
use nix::sys::prctl;
use nix::sys::signal::{self, SaFlags, SigAction, SigHandler, SigSet, Signal};
use nix::unistd::{self, ForkResult, Pid};

use super::process::{self, PollSet, Reaped, Signals, expire};
use super::protocol::{BANNER, Death, Down, HEARTBEAT, LAST_OUTPUT, OUTPUT_WINDOW, Plan, Up};
use super::spawn::{Heritage, Refusal, Spawned, Spawner};
use crate::link::{Frame, Inbox, Link, Outbox, frame, wait_for};
use crate::message::{Identity, Notice, Request, VERSION};
use crate::{Result, error};
use rank::Rank;

/// A launcher's program must call [`serve_as_agent`] when this is its first argument.
pub const AGENT_ARGUMENT: &str = "--agent";

/// How long ranks that were told to end may go without one of them doing so.
const KILL_DELAY: Duration = Duration::from_millis(300);

/// However slowly they go, they are killed after this long, and a little more for each rank.
const MAX_KILL_DELAY: Duration = Duration::from_millis(1200);
const MAX_KILL_DELAY_PER_RANK: Duration = Duration::from_millis(20);

/// How long a wrapper has to pass on its program's status, and a rank's children to finish output.
const LINGER: Duration = Duration::from_millis(200);

/// Serves a launcher on another host through standard input and output.
pub fn serve_as_agent() -> Result<()> {
    let failed = |cause| error!("an agent needs the launcher on its standard streams: {cause}");
    let input = std::io::stdin().as_fd().try_clone_to_owned().map_err(failed)?;
    let output = std::io::stdout().as_fd().try_clone_to_owned().map_err(failed)?;
    // A remote shell that runs us in its own place would pass on these, which are meant for it.
    let _ = prctl::set_pdeathsig(None);
    let _ = unistd::setpgid(Pid::from_raw(0), Pid::from_raw(0));
    for ignored in [Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTSTP] {
        restore_default(ignored);
    }
    let mut link = Link { inbox: Inbox::new(input), outbox: Outbox::new(output) };
    link.outbox.push(format!("\n{BANNER}{VERSION}\n").into_bytes().into());
    let plan = loop {
        match link.inbox.message() {
            Ok(Some(Down::Start { plan })) => break plan,
            Ok(None) if !link.inbox.is_closed() => {
                wait_for(link.inbox.fd(), PollFlags::POLLIN, None);
                link.inbox.fill();
            }
            _ => {
                return Err(error!(
                    "the launcher did not speak; the remote shell must pass on standard input"
                ));
            }
        }
    };
    serve(link, plan, Heritage { mask: SigSet::empty(), group: None }).map(drop)
}

pub enum Forked {
    Launcher(Pid, Link),
    /// This process is now a rank, and here is its join socket.
    Rank(OwnedFd),
}

/// Starts the agent of the launcher's own host. `mask` is the signal mask for its ranks.
pub fn fork(plan: &Plan, mask: SigSet) -> std::io::Result<Forked> {
    let (near, far) = UnixStream::pair()?;
    // SAFETY: the C library keeps `malloc` usable in the child, which shares no other lock with
    // the parent's threads unless one of them is changing the environment.
    if let ForkResult::Parent { child } = unsafe { unistd::fork() }? {
        return Ok(Forked::Launcher(child, Link::new(OwnedFd::from(near))));
    }
    drop(near);
    if !plan.command.is_empty() {
        // SAFETY: with a command to run, this process never returns to its caller.
        unsafe { process::close_as_exec_would(far.as_raw_fd()) };
    }
    // A group led from outside our PID namespace has no number by which ranks could rejoin it.
    let group = Some(unistd::getpgrp()).filter(|group| group.as_raw() > 0);
    if group.is_some() {
        let _ = unistd::setpgid(Pid::from_raw(0), Pid::from_raw(0));
    }
    let (link, heritage) = (Link::new(OwnedFd::from(far)), Heritage { mask, group });
    let served = std::panic::catch_unwind(|| serve(link, plan.clone(), heritage));
    match served {
        Ok(Ok(Some(join_socket))) => Ok(Forked::Rank(join_socket)),
        // SAFETY: ends the process without the exit handlers, which belong to the parent.
        _ => unsafe { libc::_exit(i32::from(!matches!(served, Ok(Ok(_))))) },
    }
}

fn restore_default(signal: Signal) -> Option<SigAction> {
    let default = SigAction::new(SigHandler::SigDfl, SaFlags::empty(), SigSet::empty());
    // SAFETY: installs no handler.
    unsafe { signal::sigaction(signal, &default) }.ok()
}

/// Runs the host's part of the job. Returns a join socket if this process has become a rank.
fn serve(launcher: Link, plan: Plan, heritage: Heritage) -> Result<Option<OwnedFd>> {
    let _ = prctl::set_child_subreaper(true);
    let on_child = restore_default(Signal::SIGCHLD);
    // Signals sent to every process of this name are the launcher's to act on.
    let _ = SigSet::all().thread_block();
    let mut agent = Agent {
        signals: Signals::take(&[Signal::SIGCHLD, Signal::SIGTERM])?,
        launcher: Some(launcher),
        spawner: None,
        ranks: Vec::new(),
        input: None,
        credit: OUTPUT_WINDOW.into(),
        end: None,
        kill_at: None,
        kill_by: None,
        leave_at: None,
        heartbeat_at: plan.is_remote().then(Instant::now),
        missed_heartbeats: Some(0),
        plan,
    };
    match Spawner::new(&agent.plan, heritage) {
        Ok(spawner) => agent.spawner = Some(spawner),
        Err(refusal) => agent.fail(refusal),
    }
    let join_socket = agent.run();
    if let (Some(_), Some(action)) = (&join_socket, on_child) {
        // SAFETY: puts back the program's own action.
        let _ = unsafe { signal::sigaction(Signal::SIGCHLD, &action) };
    }
    Ok(join_socket)
}

struct Agent {
    plan: Plan,
    signals: Signals,
    launcher: Option<Link>,
    spawner: Option<Spawner>,
    ranks: Vec<Rank>,
    /// The way to a remote rank 0's standard input, and whether the launcher awaits its draining.
    input: Option<(Outbox, bool)>,
    /// The bytes of output that the launcher will take.
    credit: i64,
    end: Option<i32>,
    kill_at: Option<Instant>,
    /// The latest to which `kill_at` may be put off.
    kill_by: Option<Instant>,
    leave_at: Option<Instant>,
    heartbeat_at: Option<Instant>,
    /// `None` while the launcher is suspended.
    missed_heartbeats: Option<u32>,
}

enum Ready {
    Signal,
    Launcher,
    Input,
    Control(usize),
    Output(usize, usize),
}

impl Agent {
    fn run(mut self) -> Option<OwnedFd> {
        // Orders may have come with the plan.
        self.hear_launcher();
        loop {
            // A few at a time, so that an early end is seen.
            for _ in 0..8 {
                if let Some(join_socket) = self.start_next() {
                    return Some(join_socket);
                }
            }
            let now = Instant::now();
            if !self.is_starting() && self.ranks.iter().all(|rank| rank.pid.is_none()) {
                let leave_at = *self.leave_at.get_or_insert(now + LINGER);
                if now >= leave_at || !self.ranks.iter().any(Rank::is_connected) {
                    break;
                }
            }
            if expire(&mut self.kill_at, now) {
                break;
            }
            self.step();
        }
        process::kill_descendants();
        for index in 0..self.ranks.len() {
            for stream in 0..2 {
                while self.pass_output(index, stream) {}
            }
        }
        self.tell(&Up::Done);
        while self.launcher.as_ref().is_some_and(|launcher| !launcher.outbox.is_empty()) {
            self.ranks.clear();
            (self.kill_at, self.leave_at) = (None, None);
            self.step();
        }
        None
    }

    fn is_starting(&self) -> bool {
        self.end.is_none() && self.ranks.len() < self.plan.rank_count as usize
    }

    fn number(&self, index: usize) -> u32 {
        self.plan.first_rank + index as u32
    }

    fn start_next(&mut self) -> Option<OwnedFd> {
        if !self.is_starting() {
            return None;
        }
        let number = self.number(self.ranks.len());
        let input = if number == 0 && self.plan.input { self.open_input() } else { None };
        match self.spawner.as_ref()?.spawn(&self.plan, number, input) {
            Ok(Spawned::Parent(child)) => self.ranks.push(Rank::new(child)),
            Ok(Spawned::Rank(join_socket)) => return Some(join_socket),
            Err(refusal) => self.fail(refusal),
        }
        None
    }

    fn open_input(&mut self) -> Option<OwnedFd> {
        if !self.plan.is_remote() {
            return std::io::stdin().as_fd().try_clone_to_owned().ok();
        }
        let (reader, writer) = std::io::pipe().ok()?;
        self.input = Some((Outbox::new(OwnedFd::from(writer)), true));
        self.feed_input();
        Some(reader.into())
    }

    /// Waits for something to happen, and deals with it.
    fn step(&mut self) {
        let mut set = PollSet::new();
        if let Some(launcher) = &self.launcher {
            set.read(launcher.inbox.fd(), Ready::Launcher);
            set.write(&launcher.outbox, Ready::Launcher);
        }
        if let Some((input, _)) = &self.input {
            set.write(input, Ready::Input);
        }
        for (index, rank) in self.ranks.iter().enumerate() {
            if let Some(join_socket) = &rank.join_socket {
                set.read(join_socket.as_fd(), Ready::Control(index));
            }
            if let Some(control) = &rank.control {
                set.read(control.inbox.fd(), Ready::Control(index));
                set.write(&control.outbox, Ready::Control(index));
            }
            for (stream, lines) in rank.output.iter().enumerate() {
                if let Some(lines) = lines.as_ref().filter(|_| self.may_read_output()) {
                    set.read(lines.inbox.fd(), Ready::Output(index, stream));
                }
            }
        }
        set.read(self.signals.fd(), Ready::Signal);
        let presumed = self.ranks.iter().filter_map(|rank| rank.presumed_dead).min();
        let at_once = self.is_starting().then(Instant::now);
        for ready in set.wait(&[at_once, presumed, self.kill_at, self.leave_at, self.heartbeat_at])
        {
            match ready {
                Ready::Signal => self.hear_signals(),
                Ready::Launcher => self.hear_launcher(),
                Ready::Input => self.feed_input(),
                Ready::Control(index) => self.hear_rank(index),
                Ready::Output(index, stream) => drop(self.pass_output(index, stream)),
            }
        }
        let now = Instant::now();
        for index in 0..self.ranks.len() {
            if expire(&mut self.ranks[index].presumed_dead, now) {
                self.mourn(index, Death::Vanished);
            }
        }
        if expire(&mut self.heartbeat_at, now) {
            self.heartbeat_at = Some(now + HEARTBEAT);
            self.tell(&Up::Heartbeat);
            self.missed_heartbeats = self.missed_heartbeats.map(|heartbeats| heartbeats + 1);
            if self.missed_heartbeats > Some(self.plan.missed_heartbeats) {
                self.lose_launcher();
            }
        }
    }

    fn tell(&mut self, message: &Up) {
        if let Some(launcher) = &mut self.launcher {
            launcher.outbox.send(message);
        }
    }

    fn tell_ranks(&mut self, notice: &Frame) {
        for control in self.ranks.iter_mut().filter_map(|rank| rank.control.as_mut()) {
            control.outbox.push(notice.clone());
        }
    }

    fn fail(&mut self, Refusal { status, reason }: Refusal) {
        self.tell(&Up::Failed { status, reason });
        self.end_ranks(status, false);
    }

    fn lose_launcher(&mut self) {
        self.launcher = None;
        self.end_ranks(1, false);
    }

    fn end_ranks(&mut self, status: i32, patient: bool) {
        if self.end.is_none() {
            self.end = Some(status);
            self.tell_ranks(&frame(&Notice::End { status }));
        }
        if !patient && self.kill_at.is_none() {
            self.kill_at = Some(self.kill_deadline());
            for rank in self.ranks.iter_mut().filter(|rank| !rank.joined) {
                rank.mourned = true;
                let _ = rank.pid.map(|pid| signal::kill(pid, Signal::SIGTERM));
            }
        }
    }

    /// On a host that is overloaded by other work, a rank needs longer just to be scheduled.
    fn kill_deadline(&mut self) -> Instant {
        let now = Instant::now();
        let longest = MAX_KILL_DELAY + MAX_KILL_DELAY_PER_RANK * self.ranks.len() as u32;
        let latest = *self.kill_by.get_or_insert(now + longest);
        let cpus = self.spawner.as_ref().map_or(1, |spawner| spawner.cpus.len().max(1));
        let others = process::runnable_threads().saturating_sub(self.ranks.len());
        latest.min(now + KILL_DELAY * (others / cpus).max(1) as u32)
    }

    fn hear_launcher(&mut self) {
        let Some(launcher) = &mut self.launcher else { return };
        launcher.outbox.flush();
        if launcher.inbox.fill() {
            self.missed_heartbeats = Some(0);
        }
        while let Some(launcher) = &mut self.launcher {
            match launcher.inbox.message() {
                Ok(Some(order)) => self.obey(order),
                Ok(None) if !launcher.inbox.is_closed() => return,
                _ => self.lose_launcher(),
            }
        }
    }

    fn obey(&mut self, order: Down) {
        match order {
            Down::Tell { notice } => {
                if notice == Notice::Finished {
                    self.ranks.iter_mut().for_each(|rank| rank.said_goodbye = true);
                }
                self.tell_ranks(&frame(&notice));
            }
            Down::End { status, patient } => self.end_ranks(status, patient),
            Down::Credit { bytes } => self.credit += i64::from(bytes),
            Down::Input { bytes } if bytes.is_empty() => self.input = None,
            Down::Input { bytes } => {
                if let Some((input, awaited)) = &mut self.input {
                    input.push(bytes.into());
                    *awaited = true;
                }
                self.feed_input();
            }
            Down::Hold => self.missed_heartbeats = None,
            Down::Heartbeat | Down::Start { .. } => {}
        }
    }

    fn feed_input(&mut self) {
        let Some((input, awaited)) = &mut self.input else { return };
        input.flush();
        if !input.is_broken() && input.is_empty() && std::mem::take(awaited) {
            self.tell(&Up::InputTaken);
        }
    }

    fn hear_signals(&mut self) {
        while let Some(signal) = self.signals.next() {
            if signal == Signal::SIGTERM {
                let reason = format!("the agent on {} received SIGTERM", self.plan.host);
                self.fail(Refusal { status: 128 + libc::SIGTERM, reason });
            }
        }
        let mut any_died = false;
        while let Reaped::Child(pid, death) = process::reap(None) {
            let Some(index) = self.ranks.iter().position(|rank| rank.pid == Some(pid)) else {
                continue;
            };
            // Its last words come before the news of its death.
            self.hear_rank(index);
            self.ranks[index].pid = None;
            self.mourn(index, self.ranks[index].interpret(death));
            any_died = true;
        }
        if any_died && self.kill_at.is_some() {
            self.kill_at = Some(self.kill_deadline());
        }
    }

    fn mourn(&mut self, index: usize, death: Death) {
        let expected = self.end.is_some() && death == Death::Vanished;
        if !std::mem::replace(&mut self.ranks[index].mourned, true) && !expected {
            self.tell(&Up::Died { rank: self.number(index), death });
        }
    }

    fn welcome(&mut self, index: usize) {
        let identity = Identity {
            rank: self.number(index),
            size: self.plan.size,
            host: self.plan.host.clone(),
            secret: self.plan.secret,
            cpus: self.spawner.iter().flat_map(|s| &s.cpus).map(|&cpu| cpu as u32).collect(),
        };
        self.tell(&Up::Joined { rank: identity.rank });
        if let Some(control) = &mut self.ranks[index].control {
            control.outbox.send(&Notice::Welcome { identity });
            if let Some(status) = self.end {
                control.outbox.send(&Notice::End { status });
            }
        }
    }

    fn hear_rank(&mut self, index: usize) {
        if self.ranks[index].accept_join() {
            self.welcome(index);
        }
        let number = self.number(index);
        loop {
            let rank = &mut self.ranks[index];
            let Some(control) = &mut rank.control else { return };
            control.outbox.flush();
            match control.inbox.message() {
                Ok(Some(request)) => {
                    rank.said_goodbye |= matches!(request, Request::Exit { .. });
                    self.tell(&Up::Asked { rank: number, request });
                }
                Ok(None) if control.inbox.fill() => {}
                Ok(None) if !control.inbox.is_closed() => return,
                Ok(None) => {
                    rank.control = None;
                    if rank.wrapped && !rank.said_goodbye {
                        rank.presumed_dead = Some(Instant::now() + LINGER);
                    }
                }
                Err(cause) => {
                    rank.control = None;
                    let reason = format!("rank {number} on {} sent {cause}", self.plan.host);
                    self.fail(Refusal { status: 1, reason });
                }
            }
        }
    }

    fn may_read_output(&self) -> bool {
        let last = if self.leave_at.is_some() { LAST_OUTPUT.into() } else { 0 };
        self.credit + last > 0 || self.launcher.is_none()
    }

    /// Reads from one of a rank's pipes and passes on whole lines. Returns whether there is more.
    fn pass_output(&mut self, index: usize, stream: usize) -> bool {
        let rank = self.number(index);
        let slot = &mut self.ranks[index].output[stream];
        let Some(lines) = slot else { return false };
        let more = lines.inbox.fill();
        let prompt = rank == 0 && self.plan.prompts && !lines.inbox.unread().contains(&b'\n');
        let bytes = lines.take(!more || prompt || self.plan.size == 1);
        if lines.inbox.is_closed() {
            *slot = None;
        }
        if !bytes.is_empty() {
            self.credit -= bytes.len() as i64;
            self.tell(&Up::Output { rank, is_error: stream == 1, bytes });
        }
        more
    }
}
