//! The process that minds one host's ranks.
//!
//! It has a process group of its own, so that whatever kills the launcher leaves it to clean up,
//! and it adopts orphans, so that no descendant of a rank escapes.

mod listener;
mod output;
mod rank;
mod signals;
mod start;
mod witness;

use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::sys::signal::{self, Signal};

pub use start::{AGENT_ARGUMENT, Forked, fork, serve_as_agent};

use super::process::{self, PollSet, Signals, expire};
use super::protocol::{Death, Down, HEARTBEAT, OUTPUT_WINDOW, Place, Plan, Up};
use super::spawn::{Heritage, Refusal, Spawned, Spawner};
use super::{inspect, slurm};
use crate::link::{Frame, Link, Outbox, frame};
use crate::message::{Identity, Notice, Request};
use listener::Listener;
use rank::Rank;
use signals::{Grace, Origin};
use witness::Witness;

/// How long ranks that were told to end may go without one of them doing so.
const KILL_DELAY: Duration = Duration::from_millis(300);

/// However slowly they go, they are killed after this long, and a little more for each rank.
const MAX_KILL_DELAY: Duration = Duration::from_millis(1200);
const MAX_KILL_DELAY_PER_RANK: Duration = Duration::from_millis(20);

/// How long a wrapper has to pass on its program's status, and a rank's children to finish output.
const LINGER: Duration = Duration::from_millis(200);

struct Agent {
    plan: Plan,
    place: Place,
    /// Which of the agents on its connection this is.
    number_in_step: usize,
    signals: Signals,
    witness: Witness,
    /// The last SIGUSR1 or SIGUSR2 that was passed on.
    last_signal: Option<(Signal, Origin, Instant)>,
    grace: Option<Grace>,
    is_suspended: bool,
    /// The launcher has been told so, and has stopped listening.
    is_done: bool,
    launcher: Option<Link>,
    listener: Option<Listener>,
    spawner: Option<Spawner>,
    ranks: Vec<Rank>,
    /// The way to a remote rank's standard input, and whether the launcher awaits its draining.
    input: Option<(Outbox, bool)>,
    /// The bytes of output that the launcher will take.
    credit: i64,
    end: Option<i32>,
    kill_at: Option<Instant>,
    /// The latest to which `kill_at` may be put off.
    kill_by: Option<Instant>,
    leave_at: Option<Instant>,
    heartbeat_at: Option<Instant>,
    missed_heartbeats: u32,
}

enum Ready {
    Signal,
    Launcher,
    Listener,
    Input,
    Control(usize),
    Output(usize, usize),
}

impl Agent {
    fn new(
        launcher: Link,
        plan: Plan,
        (number_in_step, place): (usize, Place),
        signals: Signals,
        heritage: Heritage,
    ) -> Self {
        // Without a listener, only a wrapper that closes descriptors fails, and it says why.
        let listener = Listener::new().ok().filter(|_| !plan.programs.is_empty());
        let name = listener.as_ref().map(|listener| listener.name.clone());
        let spawner = Spawner::new(&plan, &place, heritage, name);
        let mut agent = Self {
            place,
            number_in_step,
            signals,
            witness: Witness::new(heritage.group),
            last_signal: None,
            grace: None,
            is_suspended: false,
            is_done: false,
            launcher: Some(launcher),
            listener,
            spawner: None,
            ranks: Vec::new(),
            input: None,
            credit: OUTPUT_WINDOW.into(),
            end: None,
            kill_at: None,
            kill_by: None,
            leave_at: None,
            heartbeat_at: plan.is_remote().then(Instant::now),
            missed_heartbeats: 0,
            plan,
        };
        match spawner {
            Ok(spawner) => {
                if let Some(text) = spawner.limits.warning.clone() {
                    agent.tell(&Up::Asked {
                        rank: agent.number(0),
                        request: Request::Warn { text },
                    });
                }
                agent.spawner = Some(spawner);
            }
            Err(refusal) => agent.fail(refusal),
        }
        agent
    }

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
            if !self.is_starting() && !self.ranks.iter().any(Rank::is_running) {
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
        self.witness.dismiss();
        process::kill_descendants();
        for index in 0..self.ranks.len() {
            for stream in 0..2 {
                while self.pass_output(index, stream, true) {}
            }
        }
        self.tell(&Up::Done);
        self.is_done = true;
        // The tasks of a step leave together, when srun's input is closed.
        while self
            .launcher
            .as_ref()
            .is_some_and(|link| self.plan.is_step || !link.outbox.is_empty())
        {
            self.ranks.clear();
            (self.kill_at, self.leave_at, self.grace) = (None, None, None);
            self.step();
        }
        None
    }

    fn is_starting(&self) -> bool {
        self.end.is_none()
            && self.grace.is_none()
            && self.ranks.len() < self.place.rank_count as usize
    }

    fn number(&self, index: usize) -> u32 {
        self.place.first_rank + index as u32
    }

    fn start_next(&mut self) -> Option<OwnedFd> {
        if !self.is_starting() || self.is_suspended {
            return None;
        }
        let number = self.number(self.ranks.len());
        let input = if self.plan.input == Some(number) { self.open_input() } else { None };
        match self.spawner.as_ref()?.spawn(&self.plan, number, input) {
            Ok(Spawned::Parent(child)) => {
                self.ranks.push(Rank::new(child));
                // It comes last, so that no rank waits for it.
                if !self.is_starting() {
                    self.witness.start();
                }
            }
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

    /// Waits for something to happen.
    fn wait(&self) -> Vec<Ready> {
        let mut set = PollSet::new();
        if let Some(launcher) = &self.launcher {
            set.read(launcher.inbox.fd(), Ready::Launcher);
            set.write(&launcher.outbox, Ready::Launcher);
        }
        for fd in self.listener.iter().flat_map(Listener::fds) {
            set.read(fd, Ready::Listener);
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
        set.wait(&[
            (self.is_starting() && !self.is_suspended).then(Instant::now),
            self.ranks.iter().filter_map(Rank::deadline).min(),
            self.grace.as_ref().map(|_| Instant::now() + signals::LOOK_AGAIN),
            self.kill_at,
            self.leave_at,
            self.heartbeat_at,
        ])
    }

    /// Waits for something to happen, and deals with it.
    fn step(&mut self) {
        for ready in self.wait() {
            match ready {
                Ready::Signal => self.hear_signals(),
                Ready::Launcher => self.hear_launcher(),
                Ready::Listener => self.replace_join_sockets(),
                Ready::Input => self.feed_input(),
                Ready::Control(index) => self.hear_rank(index),
                Ready::Output(index, stream) => drop(self.pass_output(index, stream, false)),
            }
        }
        let now = Instant::now();
        for index in 0..self.ranks.len() {
            if expire(&mut self.ranks[index].presumed_dead, now) {
                self.mourn(index, Death::Vanished);
            }
            (0..2).for_each(|stream| self.pass_prompt(index, stream, now));
        }
        self.tend_grace(now);
        if expire(&mut self.heartbeat_at, now) {
            self.heartbeat_at = Some(now + HEARTBEAT);
            if !self.is_suspended {
                self.tell(&Up::Heartbeat);
                self.missed_heartbeats += 1;
            }
            if self.missed_heartbeats > self.plan.missed_heartbeats {
                self.lose_launcher();
            }
        }
    }

    fn tell(&mut self, message: &Up) {
        match self.launcher.as_mut().filter(|_| !self.is_done) {
            Some(launcher) if self.plan.is_step => {
                launcher.outbox.push(slurm::encode(self.number_in_step, message).into());
            }
            Some(launcher) => launcher.outbox.send(message),
            None => {}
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
        match self.grace.as_ref().filter(|grace| grace.outlasts_launcher) {
            Some(grace) => self.kill_at = self.kill_at.or(Some(grace.ends_at)),
            None => self.end_ranks(1, false),
        }
    }

    fn end_ranks(&mut self, status: i32, patient: bool) {
        self.resume();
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
    fn kill_delay(&self) -> Duration {
        let cpus = self.spawner.as_ref().map_or(1, |spawner| spawner.cpus.len().max(1));
        let others = inspect::runnable_threads().saturating_sub(self.ranks.len());
        self.max_kill_delay().min(KILL_DELAY * (others / cpus).max(1) as u32)
    }

    fn max_kill_delay(&self) -> Duration {
        MAX_KILL_DELAY + MAX_KILL_DELAY_PER_RANK * self.ranks.len() as u32
    }

    fn kill_deadline(&mut self) -> Instant {
        let (now, longest) = (Instant::now(), self.max_kill_delay());
        let latest = *self.kill_by.get_or_insert(now + longest);
        latest.min(now + self.kill_delay())
    }

    fn hear_launcher(&mut self) {
        let Some(launcher) = &mut self.launcher else { return };
        launcher.outbox.flush();
        if launcher.inbox.fill() {
            self.missed_heartbeats = 0;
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
            Down::Credit { host, bytes } => {
                if host.is_none_or(|first_rank| first_rank == self.place.first_rank) {
                    self.credit += i64::from(bytes);
                }
            }
            Down::Input { bytes } if bytes.is_empty() => self.input = None,
            Down::Input { bytes } => {
                if let Some((input, awaited)) = &mut self.input {
                    input.push(bytes.into());
                    *awaited = true;
                }
                self.feed_input();
            }
            Down::Suspend => self.suspend(),
            Down::Resume => self.resume(),
            Down::Signal { signal } => {
                let signal = Signal::try_from(signal);
                signal.into_iter().for_each(|signal| self.pass_signal(signal, Origin::Launcher));
            }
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

    fn replace_join_sockets(&mut self) {
        for (inode, socket) in self.listener.as_mut().map(Listener::accept).unwrap_or_default() {
            if let Some(rank) = self.ranks.iter_mut().find(|r| r.join_inode == inode && !r.joined) {
                rank.join_socket = Some(socket);
            }
        }
    }

    fn mourn(&mut self, index: usize, death: Death) {
        if !self.ranks[index].catchers.is_empty() {
            return self.ranks[index].withheld_death = Some(death);
        }
        let expected = self.end.is_some() && death == Death::Vanished;
        if !std::mem::replace(&mut self.ranks[index].mourned, true) && !expected {
            self.tell(&Up::Died { rank: self.number(index), death });
        }
    }

    fn welcome(&mut self, index: usize) {
        let identity = Identity {
            rank: self.number(index),
            size: self.plan.size,
            host: self.place.host.clone(),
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
                    if let (None, Request::Exit { .. } | Request::Finish) =
                        (&self.launcher, &request)
                    {
                        // Nobody else is left to release it.
                        control.outbox.send(&Notice::End { status: 1 });
                    }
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
                    let reason = format!("rank {number} on {} sent {cause}", self.place.host);
                    self.fail(Refusal { status: 1, reason });
                }
            }
        }
    }
}
