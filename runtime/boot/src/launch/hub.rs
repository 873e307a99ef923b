//! The launcher's loop, which connects hosts, signals and output to the [`Termination`].

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::signal::{Signal, raise};
use nix::unistd::{getpgrp, tcgetpgrp};

use super::agent::{self, Forked};
use super::output::Output;
use super::peer::Peer;
use super::process::{self, PollSet, Signals, expire};
use super::protocol::{Down, HEARTBEAT, OUTPUT_WINDOW, Plan, Up};
use super::termination::{Action, Termination, Verdict};
use super::{Launch, Options};
use crate::link::frame;
use crate::trace::TraceFile;
use crate::{Result, error, raise_descriptor_limit};

/// The silence after which a host is given up once the job is ending anyway.
const LAST_BEATS: u32 = 4;

/// How long remote shells may take to close, and a reader to take output that is no longer wanted.
const PARTING: Duration = Duration::from_secs(1);

pub enum Outcome {
    Over(i32),
    /// This process is now a rank, and here is its join socket.
    Rank(OwnedFd),
}

pub struct Hub {
    termination: Termination,
    peers: Vec<Peer>,
    output: Output,
    signals: Signals,
    trace: Option<TraceFile>,
    heartbeat_at: Option<Instant>,
    /// Whether a remote rank 0 has room for more standard input.
    input_wanted: bool,
    /// Whether any host went without cleaning up.
    any_lost: bool,
    interruptions: u32,
}

enum Ready {
    Signal,
    Written,
    Input,
    Peer(usize),
    Errors(usize),
}

impl Hub {
    pub fn run(
        launch: Launch,
        options: Options,
        plans: Vec<Plan>,
        warnings: Vec<String>,
    ) -> Result<Outcome> {
        let output = Output::new(launch.output)
            .map_err(|cause| error!("cannot prepare the job's output: {cause}"))?;
        let trace = options.trace.as_deref().map(TraceFile::create);
        let any_remote = plans.iter().any(Plan::is_remote);
        let hosts = plans.iter().map(|plan| (plan.first_rank, plan.host.clone())).collect();
        let now = Instant::now();
        let mut hub = Self {
            termination: Termination::new(
                plans[0].size,
                hosts,
                options.start_timeout,
                options.timeout,
                now,
            ),
            peers: Vec::new(),
            output,
            trace: trace.transpose()?,
            signals: Signals::take(&wanted_signals(launch.owns_process, any_remote))?,
            heartbeat_at: any_remote.then_some(now + HEARTBEAT),
            input_wanted: false,
            any_lost: false,
            interruptions: 0,
        };
        if launch.owns_process {
            let _ = nix::sys::prctl::set_child_subreaper(true);
        }
        if any_remote {
            raise_descriptor_limit(3 * plans.len() as u64 + 64);
        }
        for plan in plans {
            let plan =
                Plan { input: launch.owns_process, prompts: hub.output.is_terminal(), ..plan };
            let host = plan.host.clone();
            match hub.connect(plan, options.rsh.as_deref().unwrap_or("ssh"), &launch.agent_script) {
                Ok(None) => {}
                Ok(Some(join_socket)) => return Ok(Outcome::Rank(join_socket)),
                Err(cause) => {
                    hub.termination
                        .abort(Verdict::new(1, format!("cannot start ranks on {host}: {cause}")));
                    break;
                }
            }
        }
        // Only now may output start its threads: the forks are done.
        for peer in hub.peers.iter().filter(|_| launch.verbose) {
            hub.output.say(&format!("starting {}", peer.name()));
        }
        warnings.into_iter().for_each(|warning| hub.termination.warn(warning));

        hub.act();
        while hub.peers.iter().any(|peer| peer.link.is_some()) && hub.interruptions < 3 {
            hub.step();
        }
        let status = hub.conclude(launch.owns_process);
        if !launch.owns_process {
            let _ = hub.signals.old_mask.thread_set_mask();
        }
        Ok(Outcome::Over(status))
    }

    fn connect(
        &mut self,
        plan: Plan,
        shell: &str,
        script: &Option<std::ffi::OsString>,
    ) -> io::Result<Option<OwnedFd>> {
        let mask = self.signals.old_mask;
        self.peers.push(if plan.is_remote() {
            Peer::remote(
                plan,
                shell,
                &script.clone().map_or_else(super::peer::agent_script, Ok)?,
                mask,
            )?
        } else {
            match agent::fork(&plan, mask)? {
                Forked::Launcher(pid, link) => Peer::local(plan, pid, link),
                Forked::Rank(join_socket) => return Ok(Some(join_socket)),
            }
        });
        Ok(None)
    }

    /// Waits for something to happen, and deals with it.
    fn step(&mut self) {
        let mut set = PollSet::new();
        set.read(self.signals.fd(), Ready::Signal);
        set.read(self.output.news(), Ready::Written);
        // Reading the terminal from the background would stop the launcher.
        if self.input_wanted && tcgetpgrp(io::stdin()).ok().is_none_or(|group| group == getpgrp()) {
            set.read(io::stdin().as_fd(), Ready::Input);
        }
        for (index, peer) in self.peers.iter().enumerate() {
            if let Some(errors) = peer.errors.as_ref().filter(|_| self.output.has_room()) {
                set.read(errors.fd(), Ready::Errors(index));
            }
            if let Some(link) = &peer.link {
                set.read(link.inbox.fd(), Ready::Peer(index));
                set.write(&link.outbox, Ready::Peer(index));
            }
        }
        for ready in set.wait(&[self.termination.deadline(), self.heartbeat_at]) {
            match ready {
                Ready::Signal => self.hear_signals(),
                Ready::Written => self.check_output(),
                Ready::Input => self.pass_input(),
                Ready::Peer(index) => self.hear_peer(index),
                Ready::Errors(index) => self.pass_errors(index),
            }
        }
        let now = Instant::now();
        if expire(&mut self.heartbeat_at, now) {
            self.heartbeat_at = Some(now + HEARTBEAT);
            self.heartbeat();
        }
        self.termination.tick(now);
        self.act();
    }

    fn act(&mut self) {
        for action in std::mem::take(&mut self.termination.actions) {
            match action {
                Action::Broadcast(order) => self.broadcast(&order),
                Action::Say(text) => self.output.say(&text),
                Action::Trace(events) => self.write_trace(&events),
            }
        }
        let (killing, has_room) = (self.termination.is_killing(), self.output.has_room());
        for peer in &mut self.peers {
            if killing && !peer.banner_seen && peer.link.take().is_some() {
                peer.kill();
                self.any_lost = true;
            }
            if has_room && peer.owed >= OUTPUT_WINDOW as usize / 4 {
                let bytes = std::mem::take(&mut peer.owed) as u32;
                peer.push(&frame(&Down::Credit { bytes }));
            }
        }
    }

    fn broadcast(&mut self, order: &Down) {
        let order = frame(order);
        self.peers.iter_mut().for_each(|peer| peer.push(&order));
    }

    fn write_trace(&mut self, bytes: &[u8]) {
        if let Some(Err(cause)) = self.trace.as_mut().map(|file| file.add(bytes)) {
            self.trace = None;
            self.output.say(&format!("warning: {cause}"));
        }
    }

    fn hear_signals(&mut self) {
        while let Some(signal) = self.signals.next() {
            let line = format!("the launcher received {signal}, and ended the job");
            let verdict = Verdict::new(128 + signal as i32, line);
            match signal {
                Signal::SIGUSR1 => self.termination.ask_for_report(None, Instant::now()),
                Signal::SIGQUIT => self.termination.ask_for_report(Some(verdict), Instant::now()),
                Signal::SIGTSTP => {
                    self.broadcast(&Down::Hold);
                    let _ = raise(Signal::SIGSTOP);
                }
                _ => {
                    self.interruptions += 1;
                    self.termination.abort(verdict);
                }
            }
        }
    }

    fn check_output(&mut self) {
        self.output.clear_news();
        match self.output.failure() {
            None => {}
            // The reader has had enough, as `head` does. That needs no comment.
            Some(Errno::EPIPE) => self.termination.abort(Verdict::new(128 + libc::SIGPIPE, None)),
            Some(cause) => {
                let line = format!("cannot write the job's output: {}", cause.desc());
                self.termination.abort(Verdict::new(1, line));
            }
        }
    }

    fn pass_input(&mut self) {
        let mut bytes = vec![0; 64 << 10];
        match nix::unistd::read(io::stdin(), &mut bytes) {
            Err(Errno::EINTR | Errno::EAGAIN) => return,
            outcome => bytes.truncate(outcome.unwrap_or(0)),
        }
        self.input_wanted = false;
        self.peers[0].push(&frame(&Down::Input { bytes }));
    }

    fn pass_errors(&mut self, index: usize) {
        let text = self.peers[index].take_errors();
        if !text.is_empty() {
            self.output.write(None, true, text);
        }
    }

    fn hear_peer(&mut self, index: usize) {
        let peer = &mut self.peers[index];
        let Some(link) = &mut peer.link else { return };
        link.outbox.flush();
        let heard = link.inbox.fill();
        let mut noise = Vec::new();
        let banner = peer.read_banner(&mut noise);
        if heard && peer.banner_seen {
            peer.missed_heartbeats = 0;
        }
        if !noise.is_empty() && self.output.has_room() {
            self.output.write(None, true, noise);
        }
        if let Err(cause) = banner {
            return self.lose(index, 1, &cause);
        }
        loop {
            let peer = &mut self.peers[index];
            let Some(link) = &mut peer.link else { return };
            match if peer.banner_seen { link.inbox.message() } else { Ok(None) } {
                Ok(Some(news)) => self.take_news(index, news),
                Ok(None) if !link.inbox.is_closed() => return,
                Ok(None) => {
                    let (status, cause) = peer.explain_loss();
                    self.lose(index, status, &cause);
                }
                Err(cause) => self.lose(index, 1, &format!("the agent sent {cause}")),
            }
        }
    }

    fn take_news(&mut self, index: usize, news: Up) {
        let (peer, now) = (&mut self.peers[index], Instant::now());
        match news {
            Up::Joined { rank } | Up::Asked { rank, .. } | Up::Died { rank, .. }
                if !peer.plan.ranks().contains(&rank) =>
            {
                self.lose(index, 1, &format!("the agent spoke for rank {rank}"));
            }
            Up::Joined { rank } => self.termination.joined(rank, now),
            Up::Asked { rank, request } => self.termination.asked(rank, request, now),
            Up::Died { rank, death } => self.termination.died(rank, death, now),
            Up::Output { rank, is_error, bytes } => {
                peer.owed += bytes.len();
                self.output.write(Some(rank), is_error, bytes);
            }
            Up::InputTaken => self.input_wanted = true,
            Up::Failed { status, reason } => self.termination.abort(Verdict::new(status, reason)),
            Up::Heartbeat => {}
            Up::Done => peer.link = None,
        }
    }

    fn heartbeat(&mut self) {
        let heartbeat = frame(&Down::Heartbeat);
        for index in 0..self.peers.len() {
            let peer = &mut self.peers[index];
            if peer.link.is_none() || !peer.plan.is_remote() {
                continue;
            }
            peer.push(&heartbeat);
            peer.missed_heartbeats += 1;
            let limit = if self.termination.is_killing() {
                LAST_BEATS
            } else {
                peer.plan.missed_heartbeats
            };
            if peer.missed_heartbeats >= limit {
                let seconds = (HEARTBEAT * (peer.missed_heartbeats - 1)).as_secs_f64();
                let cause =
                    format!("no answer from the host for {seconds} s (GASLINE_HOST_TIMEOUT)");
                self.lose(index, 1, &cause);
            }
        }
    }

    fn lose(&mut self, index: usize, status: i32, cause: &str) {
        let peer = &mut self.peers[index];
        let verb = if peer.banner_seen { "lost" } else { "cannot start" };
        self.termination.abort(Verdict::new(status, format!("{verb} {}: {cause}", peer.name())));
        // An agent that can still hear this cleans up, and must be left to.
        peer.link = None;
        self.any_lost = true;
    }

    /// Collects the processes, says why the job ended, and returns its status.
    fn conclude(&mut self, owns_process: bool) -> i32 {
        self.input_wanted = false;
        let deadline = Instant::now() + PARTING;
        for index in 0..self.peers.len() {
            let peer = &mut self.peers[index];
            peer.link = None;
            if !peer.banner_seen || peer.reap(deadline).is_none() {
                peer.kill();
            }
            self.pass_errors(index);
        }
        if self.any_lost && owns_process {
            process::kill_descendants();
        }

        self.flush_output();
        let verdict = self.termination.verdict();
        if let Some(line) = &verdict.line {
            self.output.say(line);
            self.flush_output();
        }
        verdict.status
    }

    /// Waits for the reader, but not for long once the user has asked for the end.
    fn flush_output(&mut self) {
        let mut give_up_at = None;
        while !self.output.is_flushed() && !expire(&mut give_up_at, Instant::now()) {
            if self.interruptions > 0
                || self.termination.due().is_some_and(|due| due <= Instant::now())
            {
                give_up_at.get_or_insert(Instant::now() + PARTING / 2);
            }
            let mut set = PollSet::new();
            set.read(self.signals.fd(), ());
            set.read(self.output.news(), ());
            set.wait(&[give_up_at.or(self.termination.due())]);
            self.hear_signals();
            self.output.clear_news();
        }
        self.check_output();
    }
}

fn wanted_signals(owns_process: bool, any_remote: bool) -> Vec<Signal> {
    use Signal::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1};
    let wanted = |&signal: &Signal| match signal {
        SIGHUP => !process::is_ignored(SIGHUP), // as under nohup
        SIGTSTP => any_remote,
        _ => true,
    };
    let all = [SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGTSTP];
    all.into_iter().filter(|_| owns_process).filter(wanted).collect()
}
