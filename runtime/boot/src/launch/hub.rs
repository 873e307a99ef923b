//! The launcher's loop, which connects hosts, signals and output to the [`Termination`].

mod signals;

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::unistd::{getpgrp, tcgetpgrp};

use super::agent::{self, Forked};
use super::output::Output;
use super::peer::Peer;
use super::process::{self, PollSet, Signals, expire, signal_name};
use super::protocol::{Down, HEARTBEAT, Up};
use super::route::Route;
use super::termination::{Action, Termination, Verdict};
use super::{Launch, Options};
use crate::link::frame;
use crate::profile::{Collector, Figures};
use crate::trace::TraceFile;
use crate::{Result, raise_descriptor_limit};

/// The silence after which a host is given up once the job is ending anyway.
const LAST_BEATS: u32 = 4;

/// How long remote shells may take to close, and a reader to take output that is no longer wanted.
const PARTING: Duration = Duration::from_secs(1);

/// How long `srun` may take to close. If it is killed, Slurm records the step as cancelled.
const STEP_PARTING: Duration = Duration::from_secs(10);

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
    profile: Option<Collector>,
    /// The profile's summary, which follows the ranks' output.
    summary: Option<String>,
    heartbeat_at: Option<Instant>,
    /// The peer whose rank has room for more standard input.
    input_wanted: Option<usize>,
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
        launch: &Launch,
        options: &Options,
        output: Output,
        routes: Vec<Route>,
        warnings: Vec<String>,
    ) -> Result<Outcome> {
        let trace = options.trace.as_deref().map(TraceFile::create);
        let size = routes[0].plan.size;
        let profile = options.profile.as_deref().map(|path| Collector::create(path, size));
        let any_remote = routes.iter().any(|route| route.plan.is_remote());
        let places = routes.iter().flat_map(|route| &route.places);
        let hosts = places.map(|place| (place.first_rank, place.host.clone())).collect();
        let now = Instant::now();
        let mut hub = Self {
            termination: Termination::new(size, hosts, options.times, now),
            peers: Vec::new(),
            output,
            trace: trace.transpose()?,
            profile: profile.transpose()?,
            summary: None,
            signals: Signals::take(&if launch.owns_process { signals::wanted() } else { vec![] })?,
            heartbeat_at: any_remote.then_some(now + HEARTBEAT),
            input_wanted: None,
            any_lost: false,
            interruptions: 0,
        };
        if launch.owns_process {
            let _ = nix::sys::prctl::set_child_subreaper(true);
        }
        if any_remote {
            raise_descriptor_limit(3 * routes.len() as u64 + 64);
        }
        for route in routes {
            let host = route.places[0].host.clone();
            match hub.connect(route) {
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
            peer.live_hosts()
                .for_each(|host| hub.output.say(&format!("starting {}", peer.name(&[host]))));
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

    fn connect(&mut self, Route { plan, places, command }: Route) -> io::Result<Option<OwnedFd>> {
        let mask = self.signals.old_mask;
        self.peers.push(match command {
            Some(command) => Peer::remote(plan, places, command, mask)?,
            None => match agent::fork(&plan, &places[0], mask)? {
                Forked::Launcher(pid, link) => Peer::local(plan, places, pid, link),
                Forked::Rank(join_socket) => return Ok(Some(join_socket)),
            },
        });
        Ok(None)
    }

    /// Waits for something to happen, and deals with it.
    fn step(&mut self) {
        let mut set = PollSet::new();
        set.read(self.signals.fd(), Ready::Signal);
        set.read(self.output.news(), Ready::Written);
        // Reading the terminal from the background would stop the launcher.
        if self.input_wanted.is_some()
            && tcgetpgrp(io::stdin()).ok().is_none_or(|group| group == getpgrp())
        {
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
                Action::Profile(figures) => self.add_to_profile(figures),
                Action::Trace(events) => self.write_trace(&events),
            }
        }
        for peer in self.peers.iter_mut().filter(|_| self.termination.is_too_late_to_start()) {
            if !peer.banner_seen && peer.link.take().is_some() {
                peer.kill();
                self.any_lost = true;
            }
        }
        for peer in self.peers.iter_mut().filter(|_| self.output.has_room()) {
            peer.give_credit();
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

    fn add_to_profile(&mut self, figures: Figures) {
        match &mut self.profile {
            Some(profile) => self.summary = profile.add(figures).or(self.summary.take()),
            None => self.termination.warn(
                "only the ranks were asked for a profile, so none is written; use `gasline run --profile FILE`".into(),
            ),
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
        if let Some(index) = self.input_wanted.take() {
            self.peers[index].push(&frame(&Down::Input { bytes }));
        }
    }

    fn pass_errors(&mut self, index: usize) {
        let text = self.peers[index].take_errors();
        if !text.is_empty() {
            self.output.write(None, true, text);
        }
    }

    fn hear_peer(&mut self, index: usize) {
        self.peers[index].exchange();
        loop {
            let (peer, mut noise) = (&mut self.peers[index], Vec::new());
            let message = peer.message(&mut noise);
            if !noise.is_empty() && self.output.has_room() {
                self.output.write(None, true, noise);
            }
            let (status, cause) = match message {
                Ok(Some((host, news))) => {
                    self.take_news(index, host, news);
                    continue;
                }
                Ok(None) if peer.link.as_ref().is_some_and(|link| link.inbox.is_closed()) => {
                    peer.explain_loss()
                }
                Ok(None) => return,
                Err(cause) => (1, cause),
            };
            let hosts: Vec<_> = peer.live_hosts().collect();
            return self.lose(index, &hosts, status, &cause);
        }
    }

    fn take_news(&mut self, index: usize, host: usize, news: Up) {
        let (peer, now) = (&mut self.peers[index], Instant::now());
        let place = &peer.hosts[host].place;
        match news {
            _ if peer.hosts[host].is_done => {}
            Up::Joined { rank } | Up::Asked { rank, .. } | Up::Died { rank, .. }
                if !place.ranks().contains(&rank) =>
            {
                self.lose(index, &[host], 1, &format!("the agent spoke for rank {rank}"));
            }
            Up::Joined { rank } => self.termination.joined(rank, now),
            Up::Asked { rank, request } => self.termination.asked(rank, request, now),
            Up::Died { rank, death } => self.termination.died(rank, death, now),
            Up::Output { rank, is_error, bytes } => {
                peer.hosts[host].owed += bytes.len();
                self.output.write(Some(rank), is_error, bytes);
            }
            Up::InputTaken => self.input_wanted = Some(index),
            Up::Failed { status, reason } => self.termination.abort(Verdict::new(status, reason)),
            Up::Signalled { signal } => {
                let line = format!("the agent on {} received {}", place.host, signal_name(signal));
                self.termination.interrupt(signal, Verdict::new(128 + signal, line), now);
            }
            Up::Heartbeat => {}
            Up::Done => {
                self.termination.host_done(place.ranks());
                peer.dismiss(host);
            }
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
            peer.hosts.iter_mut().for_each(|host| host.missed_heartbeats += 1);
            let limit = if self.termination.is_killing() {
                LAST_BEATS
            } else {
                peer.plan.missed_heartbeats
            };
            let is_silent = |&host: &usize| peer.hosts[host].missed_heartbeats >= limit;
            let silent: Vec<_> = peer.live_hosts().filter(is_silent).collect();
            if !silent.is_empty() {
                let seconds = (HEARTBEAT * (limit - 1)).as_secs_f64();
                let cause =
                    format!("no answer from the host for {seconds} s (GASLINE_HOST_TIMEOUT)");
                self.lose(index, &silent, 1, &cause);
            }
        }
    }

    fn lose(&mut self, index: usize, hosts: &[usize], status: i32, cause: &str) {
        let peer = &mut self.peers[index];
        let verb = if peer.banner_seen { "lost" } else { "cannot start" };
        self.termination
            .abort(Verdict::new(status, format!("{verb} {}: {cause}", peer.name(hosts))));
        for &host in hosts {
            self.termination.host_done(peer.hosts[host].place.ranks());
            // An agent that can still hear its connection close cleans up, and must be left to.
            peer.dismiss(host);
        }
        self.any_lost = true;
    }

    /// Collects the processes, says why the job ended, and returns its status.
    fn conclude(&mut self, owns_process: bool) -> i32 {
        self.input_wanted = None;
        let (started, is_hurried) = (Instant::now(), self.any_lost || self.interruptions > 1);
        for index in 0..self.peers.len() {
            let peer = &mut self.peers[index];
            peer.link = None;
            let parting = if peer.plan.is_step && !is_hurried { STEP_PARTING } else { PARTING };
            if !peer.banner_seen || peer.reap(started + parting).is_none() {
                peer.kill();
            }
            self.pass_errors(index);
        }
        if self.any_lost && owns_process {
            process::kill_descendants();
        }

        let unfinished = self.profile.as_mut().and_then(Collector::finish);
        self.summary.take().or(unfinished).inspect(|summary| self.output.say(summary));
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
